/* Reads location fields from an MMDB record in the layout of MaxMind, DB-IP or IPinfo. */
#pragma once

#include <maxminddb.h>

#include "util/message.h"

/* In the order of the columns of weblog_ingest.geoip(). */
typedef enum GeoField
{
    GEO_COUNTRY_CODE,
    GEO_COUNTRY_NAME,
    GEO_STATE,
    GEO_CITY,
    GEO_POSTAL_CODE,
    GEO_LATITUDE,
    GEO_LONGITUDE,
    GEO_TIME_ZONE,
    GEO_ASN,
    GEO_ORGANISATION,
    GEO_FIELD_COUNT
} GeoField;

/* Returns UTF-8 that points into the mapped file, or an empty string if the field is missing. */
Bytes record_get_text(MMDB_entry_s *record, GeoField field);

/* Sets *parsed_number. Returns false if the field is missing or not numeric. */
bool record_get_number(MMDB_entry_s *record, GeoField field, double *parsed_number);
