/* The MMDB files listed in weblog_ingest.geoip_database, as opened by this backend. */
#pragma once

#include "nodes/pg_list.h"

#include "util/address.h"
#include "enrich/geoip/store.h"

typedef struct GeoFile
{
    char *path;
    PrivateCopy copy;
    FileVersion opened_version; /* version of the copy that is mapped in database */
    bool is_open;
    MMDB_s database;
} GeoFile;

/* Incremented when a file is opened or closed, which invalidates all pointers into the files. */
extern uint64 geoip_generation;

void geoip_define_settings(void);
bool geoip_is_disabled(void);

/*
 * Rereads the setting and reopens the files that have changed. Returns a list of GeoFile, including
 * those that could not be opened.
 */
List *geoip_refresh_files(void);

/* Calls geoip_refresh_files once per statement. Returns false if GeoIP is disabled. */
bool geoip_prepare_files(void);

/*
 * Returns the GeoFile list of the last refresh. Raises an error if the list is empty or a file is
 * not open.
 */
List *geoip_get_open_files(void);

/* found_entry is false in the result if file has no record for address, or if the lookup fails. */
MMDB_lookup_result_s geoip_lookup_address(const GeoFile *file, const Address *address);

#define GEOIP_NOT_FOUND_MESSAGE                                                                    \
    "could not find a GeoIP database in \"/var/lib/GeoIP\" or \"/usr/share/GeoIP\""
#define GEOIP_HINT                                                                                 \
    "Install a City database in MMDB format (with \"make geoip\" in the source tree, or "          \
    "geoipupdate) and set weblog_ingest.geoip_database to its path, or set it to \"off\"."
