/*
 * Checks that the extension's SQL objects have the same version as this library.
 *
 * They are older after new files are installed, until ALTER EXTENSION UPDATE has run. No code may
 * then access the extension's tables. GeoIP lookups and SELECT from a topic table use none of them,
 * and continue to work.
 */
#pragma once

#define EXTENSION_NAME "weblog_ingest"
#define EXTENSION_UPDATE_HINT "Run: ALTER EXTENSION weblog_ingest UPDATE;"

/* Defines weblog_ingest.library_version, which the SQL scripts use to detect an older library. */
void version_define_setting(void);

/*
 * Returns true if the extension is installed at the library's version. Locks the extension against
 * DROP EXTENSION until the end of the transaction.
 */
bool catalog_try_open(void);

/* Like catalog_try_open, but raises an error with a hint if the versions differ. */
void require_extension_version(void);

/* Like catalog_try_open, but returns an error message, or NULL if the versions match. */
char *get_version_mismatch(void);
