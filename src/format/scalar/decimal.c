#include <stdio.h>
#include <string.h>

#include "format/scalar/decimal.h"

static const char base64_alphabet[] =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

int
base64_decode(Bytes base64_text, unsigned char *decoded_bytes)
{

    unsigned bit_buffer = 0;
    int byte_count = 0;

    if (base64_text.length % 4 != 0)
        return -1;
    for (int padding_count = 0; padding_count < 2 && base64_text.length > 0 &&
                                base64_text.data[base64_text.length - 1] == '=';
         padding_count++)
        base64_text.length--;
    for (int i = 0; i < base64_text.length; i++)
    {
        const char *alphabet_entry =
            memchr(base64_alphabet, base64_text.data[i], sizeof base64_alphabet - 1);

        if (alphabet_entry == NULL)
            return -1;
        bit_buffer = (bit_buffer << 6 | (unsigned) (alphabet_entry - base64_alphabet)) & 0xFFFF;
        if (i % 4 != 0)
            decoded_bytes[byte_count++] = (unsigned char) (bit_buffer >> (6 - i % 4 * 2));
    }
    return byte_count;
}

static void
negate_integer(unsigned char *integer_bytes, int byte_count)
{
    for (int i = byte_count - 1, carry = 1; i >= 0; i--)
    {
        carry += (unsigned char) ~integer_bytes[i];
        integer_bytes[i] = (unsigned char) carry;
        carry >>= 8;
    }
}

/*
 * Converts integer_bytes to decimal digits by long division, writing backward from output_end.
 * Returns a pointer to the first digit.
 */
static char *
write_digits(unsigned char *integer_bytes, int byte_count, char *output_end)
{
    int first_nonzero_index = 0;

    do
    {
        unsigned remainder = 0;

        for (int i = first_nonzero_index; i < byte_count; i++)
        {
            remainder = remainder << 8 | integer_bytes[i];
            integer_bytes[i] = (unsigned char) (remainder / 10);
            remainder %= 10;
        }
        *--output_end = (char) ('0' + remainder);
        while (first_nonzero_index < byte_count && integer_bytes[first_nonzero_index] == 0)
            first_nonzero_index++;
    } while (first_nonzero_index < byte_count);
    return output_end;
}

bool
decode_base64_decimal(Bytes base64_text, int scale, char *decimal_text)
{
    unsigned char integer_bytes[MAX_DECIMAL_BASE64];
    char digit_buffer[MAX_DECIMAL_BASE64 * 2];
    int byte_count =
        base64_text.length <= MAX_DECIMAL_BASE64 ? base64_decode(base64_text, integer_bytes) : -1;

    if (byte_count <= 0)
        return false;
    if (integer_bytes[0] & 0x80)
    {
        negate_integer(integer_bytes, byte_count);
        *decimal_text++ = '-';
    }

    const char *digits_start =
        write_digits(integer_bytes, byte_count, digit_buffer + sizeof digit_buffer);
    int digit_count = (int) (digit_buffer + sizeof digit_buffer - digits_start);

    if (scale > 0 && scale < digit_count)
        (void) sprintf(decimal_text, "%.*s.%.*s", digit_count - scale, digits_start, scale,
                       digits_start + digit_count - scale);
    else
        (void) sprintf(decimal_text, scale == 0 ? "%.*s" : "%.*se%ld", digit_count, digits_start,
                       -(long) scale);
    return true;
}

void
base64_encode(Bytes input_bytes, char *base64_text)
{
    for (int i = 0; i < input_bytes.length; i += 3)
    {
        int remaining_bytes = input_bytes.length - i;
        unsigned bit_buffer = 0;

        for (int k = 0; k < 3; k++)
            bit_buffer = bit_buffer << 8 |
                         (k < remaining_bytes ? (unsigned char) input_bytes.data[i + k] : 0);
        for (int k = 0; k < 4; k++)
            *base64_text++ =
                (char) (k <= remaining_bytes ? base64_alphabet[bit_buffer >> (18 - 6 * k) & 63]
                                             : '=');
    }
    *base64_text = '\0';
}

/* Multiplies the integer in integer_bytes by 10 and adds digit. Returns false on overflow. */
static bool
append_digit(unsigned char *integer_bytes, int byte_count, unsigned digit)
{
    for (int i = byte_count - 1; i >= 0; i--)
    {
        digit += integer_bytes[i] * 10U;
        integer_bytes[i] = (unsigned char) digit;
        digit >>= 8;
    }
    return digit == 0 && integer_bytes[0] < 0x80;
}

bool
encode_decimal(const char *decimal_text, int scale, int precision, unsigned char *integer_bytes,
               int byte_count)
{
    bool is_negative = *decimal_text == '-';
    size_t integer_digits = strspn(decimal_text += is_negative, "0123456789");
    const char *fraction_start =
        decimal_text + integer_digits + (decimal_text[integer_digits] == '.');
    size_t fraction_digits = strspn(fraction_start, "0123456789");
    int significant_digits = 0;

    memset(integer_bytes, 0, byte_count);
    if (integer_digits == 0 || byte_count == 0 || fraction_start[fraction_digits] != '\0' ||
        (fraction_digits > (size_t) scale &&
         fraction_start[scale + strspn(fraction_start + scale, "0")] != '\0'))
        return false;
    for (size_t i = 0; i < integer_digits + scale; i++)
    {
        int digit = i < integer_digits ? decimal_text[i] - '0'
                    : i - integer_digits < fraction_digits
                        ? fraction_start[i - integer_digits] - '0'
                        : 0;

        significant_digits += significant_digits > 0 || digit > 0;
        if (significant_digits > precision || !append_digit(integer_bytes, byte_count, digit))
            return false;
    }
    if (is_negative)
        negate_integer(integer_bytes, byte_count);
    return true;
}
