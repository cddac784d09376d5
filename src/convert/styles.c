/* Overrides the session settings that affect input and output functions. See value.h. */
#include "postgres.h"

#include "miscadmin.h"
#include "pgtime.h"
#include "utils/bytea.h"
#include "utils/float.h"

#include "convert/value.h"

typedef struct StyleSettings
{
    int date_style;
    int date_order;
    int interval_style;
    int extra_float_digits;
    int bytea_output;
    pg_tz *time_zone;
} StyleSettings;

/*
 * Applies styles and returns the previous settings. It assigns the GUC variables directly, because
 * set_config_option would cost more than converting a row.
 */
static StyleSettings
swap_styles(StyleSettings styles)
{
    StyleSettings previous_styles = {DateStyle,          DateOrder,    IntervalStyle,
                                     extra_float_digits, bytea_output, session_timezone};

    DateStyle = styles.date_style;
    DateOrder = styles.date_order;
    IntervalStyle = styles.interval_style;
    extra_float_digits = styles.extra_float_digits;
    bytea_output = styles.bytea_output;
    session_timezone = styles.time_zone;
    return previous_styles;
}

void
run_with_fixed_styles(void (*callback)(void *), void *callback_argument)
{
    static pg_tz *utc_zone;

    if (utc_zone == NULL)
        utc_zone = pg_tzset("GMT");

    const StyleSettings previous_styles = swap_styles((StyleSettings){
        USE_ISO_DATES, DATEORDER_MDY, INTSTYLE_POSTGRES, 1, BYTEA_OUTPUT_HEX, utc_zone});

    PG_TRY();
    {
        callback(callback_argument);
    }
    PG_FINALLY();
    {
        swap_styles(previous_styles);
    }
    PG_END_TRY();
}
