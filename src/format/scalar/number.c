#include <string.h>

#include "format/scalar/number.h"

/* The maximum number of significant digits whose product with UNIT_DAYS fits in 128 bits. */
#define MAX_DIGITS 23
#define SATURATION_LIMIT ((Microseconds) 1 << 124)

typedef struct Decimal
{
    Microseconds digits;
    int exponent; /* base 10 */
} Decimal;

static bool
is_digit(const char *cursor, const char *text_end)
{
    return cursor < text_end && *cursor >= '0' && *cursor <= '9';
}

/* Parses digits with an optional decimal point. Returns their end, or NULL if there is no digit. */
static const char *
read_digits(const char *cursor, const char *text_end, Decimal *decimal)
{
    bool has_point = false;
    bool has_digit = false;

    *decimal = (Decimal){0};
    for (int significant_digits = 0;
         is_digit(cursor, text_end) || (cursor < text_end && *cursor == '.' && !has_point);
         cursor++)
    {
        has_point = has_point || *cursor == '.';
        if (*cursor == '.')
            continue;
        has_digit = true;
        if (significant_digits < MAX_DIGITS)
            decimal->digits = decimal->digits * 10 + (*cursor - '0');
        decimal->exponent += (significant_digits >= MAX_DIGITS) - has_point;
        significant_digits += decimal->digits != 0;
    }
    return has_digit ? cursor : NULL;
}

static const char *
read_exponent(const char *cursor, const char *text_end, Decimal *decimal)
{
    if (cursor == text_end || (*cursor != 'e' && *cursor != 'E'))
        return cursor;

    bool is_negative = ++cursor < text_end && *cursor == '-';
    int exponent = 0;

    cursor += cursor < text_end && (*cursor == '-' || *cursor == '+');
    if (!is_digit(cursor, text_end))
        return NULL;
    for (; is_digit(cursor, text_end); cursor++)
        exponent = exponent < 1000 ? exponent * 10 + (*cursor - '0') : exponent;
    decimal->exponent += is_negative ? -exponent : exponent;
    return cursor;
}

/* Returns decimal multiplied by unit_nanoseconds. Sets *is_truncated if a fractional part was
 * discarded. */
static Microseconds
scale_decimal(Decimal decimal, int64_t unit_nanoseconds, bool *is_truncated)
{
    Microseconds scaled_value = decimal.digits * unit_nanoseconds;
    Microseconds divisor = 1;

    for (; decimal.exponent > 0 && scaled_value != 0; decimal.exponent--)
    {
        if (scaled_value > SATURATION_LIMIT / 10)
            return SATURATION_LIMIT;
        scaled_value *= 10;
    }
    for (; decimal.exponent < 0 && divisor <= scaled_value; decimal.exponent++)
        divisor *= 10;
    *is_truncated = scaled_value % divisor != 0;
    return scaled_value / divisor;
}

bool
parse_number_as_microseconds(const char *text, size_t text_length, int64_t unit_nanoseconds,
                             Microseconds *microseconds)
{
    const char *text_end = text + text_length;
    Decimal decimal;
    bool is_truncated = false;

    while (text < text_end && *text == ' ')
        text++;
    while (text < text_end && text_end[-1] == ' ')
        text_end--;

    bool is_negative = text < text_end && *text == '-';

    text += text < text_end && (*text == '-' || *text == '+');
    if ((text = read_digits(text, text_end, &decimal)) == NULL ||
        read_exponent(text, text_end, &decimal) != text_end)
        return false;
    decimal.exponent -= 3;
    *microseconds = scale_decimal(decimal, unit_nanoseconds, &is_truncated);
    if (is_negative)
        *microseconds = -*microseconds - is_truncated;
    return true;
}

/* Parses a unit suffix into *unit_nanoseconds. Returns the end of the suffix, or NULL if it is
 * unknown. */
static const char *
read_go_unit(const char *cursor, const char *text_end, int64_t *unit_nanoseconds)
{
    static const struct
    {
        const char *name;
        int64_t unit;
    } units[] = {{"ns", UNIT_NANOSECONDS},         {"us", UNIT_MICROSECONDS},
                 {"\xC2\xB5s", UNIT_MICROSECONDS}, {"\xCE\xBCs", UNIT_MICROSECONDS},
                 {"ms", UNIT_MILLISECONDS},        {"s", UNIT_SECONDS},
                 {"m", 60 * UNIT_SECONDS},         {"h", 3600 * UNIT_SECONDS}};

    for (size_t i = 0; i < sizeof units / sizeof *units; i++)
    {
        size_t name_length = strlen(units[i].name);

        *unit_nanoseconds = units[i].unit;
        if ((size_t) (text_end - cursor) >= name_length &&
            memcmp(cursor, units[i].name, name_length) == 0)
            return cursor + name_length;
    }
    return NULL;
}

bool
parse_go_duration(const char *text, size_t text_length, Microseconds *microseconds)
{
    const char *text_end = text + text_length;
    const char *cursor = text + (text_length > 0 && (*text == '-' || *text == '+'));
    Microseconds nanoseconds = 0;

    do
    {
        Decimal decimal;
        int64_t unit_nanoseconds;
        bool is_truncated;

        if ((cursor = read_digits(cursor, text_end, &decimal)) == NULL ||
            (cursor = read_go_unit(cursor, text_end, &unit_nanoseconds)) == NULL)
            return false;
        nanoseconds += nanoseconds < SATURATION_LIMIT
                           ? scale_decimal(decimal, unit_nanoseconds, &is_truncated)
                           : 0;
    } while (cursor < text_end);
    *microseconds = (*text == '-' ? -nanoseconds : nanoseconds) / UNIT_MICROSECONDS;
    return true;
}
