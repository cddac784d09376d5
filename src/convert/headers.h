/*
 * Converts between the headers of a Kafka message and the JSON object that represents them in SQL.
 */
#pragma once

#include "util/message.h"

/*
 * Returns the headers of message as a JSON object in the server encoding. A binary value becomes
 * {"base64": "..."}, and the values of a repeated name become an array. headers_set_from_jsonb
 * reverses both.
 */
char *format_headers_as_json(const Message *message);

/*
 * Sets the headers of message, which keeps a pointer to jsonb_datum. Raises an error unless
 * jsonb_datum is an object.
 */
void headers_set_from_jsonb(Message *message, Datum jsonb_datum);
