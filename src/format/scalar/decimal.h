/*
 * Base64, and the decimal encoding of Kafka Connect and Avro: a big-endian two's complement integer
 * with a separate scale.
 */
#pragma once

#include <stddef.h>

#include "util/message.h"

/* The buffer size for decode_base64_decimal, including the terminator, given the base64 length. */
#define DECIMAL_TEXT_BYTES(length) ((size_t) (length) * 2 + 24)

/* The maximum base64 length, over 9,000 digits. Conversion time is quadratic in the length. */
#define MAX_DECIMAL_BASE64 5000

/* Writes the decimal to decimal_text as a JSON number. Returns false if base64_text is invalid or
 * too long. */
bool decode_base64_decimal(Bytes base64_text, int scale, char *decimal_text);

/* Returns the number of bytes written, at most base64_text.length, or -1 if the input is
 * invalid. */
int base64_decode(Bytes base64_text, unsigned char *decoded_bytes);

/* The encoded length. The buffer for base64_encode needs one more byte, for the terminator. */
#define BASE64_LENGTH(bytes) (((size_t) (bytes) + 2) / 3 * 4)
void base64_encode(Bytes input_bytes, char *base64_text);

/*
 * Encodes decimal_text, a decimal number without an exponent, in exactly byte_count bytes. Returns
 * false if decimal_text is invalid, or does not fit scale, precision or byte_count.
 */
bool encode_decimal(const char *decimal_text, int scale, int precision,
                    unsigned char *integer_bytes, int byte_count);
