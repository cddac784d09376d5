/*
 * Serializes messages into the byte string that the outbox stores. This is a persistent format: a
 * change needs a new version, and older versions must remain readable.
 *
 * In version 1, each message is: partition (int32, -1 for none), timestamp (int64, -1 for none),
 * key, value, the number of headers (int32), and a name and a value for each. A string is its
 * length (int32, -1 for null) and its bytes; a name includes its NUL. Integers are big-endian.
 */
#pragma once

#include "lib/stringinfo.h"

#include "util/message.h"

/* The version that pack_message writes. It is stored in outbox.format_version. */
#define PACKED_VERSION 1

/* Appends message to out. */
void pack_message(StringInfo buffer, const Message *message);

/*
 * Reads the message at packed_messages->cursor into *message, which then points into
 * packed_messages. Returns false at the end of the data.
 */
bool unpack_message(StringInfo packed_messages, Message *message);
