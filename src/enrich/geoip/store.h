/*
 * Verified private copies of the GeoIP files, shared by all backends.
 *
 * libmaxminddb maps its file, so overwriting that file in place would crash the server with SIGBUS.
 * Therefore only immutable copies are mapped. A copy is replaced by rename(), and only after the
 * new copy has been fully verified, so the last valid version stays in use.
 */
#pragma once

#include <maxminddb.h>

/* Identifies a version of a file. All fields are zero if the file is missing. */
typedef struct FileVersion
{
    int64 inode;
    int64 size;
    int64 mtime_ns;
    int64 ctime_ns;
} FileVersion;

typedef struct PrivateCopy
{
    char path[MAXPGPATH];
    FileVersion version;
    char error_message[256]; /* why the current source is not in use, or empty */
} PrivateCopy;

/*
 * Copies and verifies the file at source_path if it has changed, and fills *copy. copy->version is
 * zero if no valid copy exists. Raises an error if the status file cannot be opened.
 */
void store_refresh_copy(const char *source_path, PrivateCopy *copy);
