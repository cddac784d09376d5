#include "postgres.h"

#include <glob.h>
#include <netinet/in.h>

#include "access/xact.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "util/text.h"
#include "enrich/geoip/files.h"

#define DEFAULT_FILE_PATTERN "{/var/lib/GeoIP,/usr/share/GeoIP}/*[Cc]ity*.mmdb"

uint64 geoip_generation = 1;

static char *geoip_database;
static List *files;
static TimestampTz prepared_statement_start;

static void
assign_geoip_database(const char *new_value, void *extra_data)
{
    prepared_statement_start = 0;
}

void
geoip_define_settings(void)
{
    DefineCustomStringVariable(
        "weblog_ingest.geoip_database", "MMDB files for get_location, separated by commas, or off.",
        NULL, &geoip_database, "", PGC_SUSET, 0, NULL, assign_geoip_database, NULL);
}

bool
geoip_is_disabled(void)
{
    return pg_strcasecmp(geoip_database, "off") == 0;
}

/* Returns every match, because DB-IP has separate files for IPv4 and IPv6. */
static List *
find_default_paths(void)
{
    List *paths = NIL;
    glob_t glob_result;

    if (glob(DEFAULT_FILE_PATTERN, GLOB_BRACE, NULL, &glob_result) == 0)
        for (size_t i = 0; i < glob_result.gl_pathc; i++)
            paths = lappend(paths, pstrdup(glob_result.gl_pathv[i]));
    globfree(&glob_result);
    return paths;
}

static bool
matches_current_paths(List *paths)
{
    if (list_length(paths) != list_length(files))
        return false;
    for (int i = 0; i < list_length(paths); i++)
        if (strcmp(list_nth(paths, i), ((GeoFile *) list_nth(files, i))->path) != 0)
            return false;
    return true;
}

static void
close_file(GeoFile *file)
{
    if (file->is_open)
        MMDB_close(&file->database);
    file->is_open = false;
    geoip_generation++;
}

static void
replace_files(List *paths)
{
    MemoryContext old_context = MemoryContextSwitchTo(TopMemoryContext);
    ListCell *cell;

    foreach (cell, files)
    {
        close_file(lfirst(cell));
        pfree(((GeoFile *) lfirst(cell))->path);
    }
    list_free_deep(files);
    files = NIL;
    foreach (cell, paths)
    {
        GeoFile *file = palloc0(sizeof(GeoFile));

        file->path = pstrdup(lfirst(cell));
        files = lappend(files, file);
    }
    MemoryContextSwitchTo(old_context);
}

static void
refresh_file(GeoFile *file)
{
    store_refresh_copy(file->path, &file->copy);
    if (file->copy.version.size == 0 ||
        (file->is_open &&
         memcmp(&file->opened_version, &file->copy.version, sizeof(FileVersion)) == 0))
        return;

    close_file(file);
    int mmdb_status = MMDB_open(file->copy.path, MMDB_MODE_MMAP, &file->database);

    file->is_open = mmdb_status == MMDB_SUCCESS;
    file->opened_version = file->copy.version;
    if (!file->is_open)
        strlcpy(file->copy.error_message, MMDB_strerror(mmdb_status),
                sizeof file->copy.error_message);
}

List *
geoip_refresh_files(void)
{
    List *paths = NIL;
    ListCell *cell;

    if (!geoip_is_disabled())
        paths =
            is_nonempty(geoip_database) ? split_list(geoip_database, ",") : find_default_paths();
    if (!matches_current_paths(paths))
        replace_files(paths);
    foreach (cell, files)
        refresh_file(lfirst(cell));
    return files;
}

bool
geoip_prepare_files(void)
{
    TimestampTz statement_start = GetCurrentStatementStartTimestamp();

    if (prepared_statement_start != statement_start)
    {
        geoip_refresh_files();
        prepared_statement_start = statement_start;
    }
    return files != NIL || !geoip_is_disabled();
}

List *
geoip_get_open_files(void)
{
    ListCell *cell;

    if (files == NIL)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_FILE), errmsg(GEOIP_NOT_FOUND_MESSAGE),
                errhint(GEOIP_HINT));
    foreach (cell, files)
    {
        const GeoFile *file = lfirst(cell);

        if (!file->is_open)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_FILE),
                    errmsg("could not load GeoIP database \"%s\": %s", file->path,
                           file->copy.error_message),
                    errhint(GEOIP_HINT));
    }
    return files;
}

MMDB_lookup_result_s
geoip_lookup_address(const GeoFile *file, const Address *address)
{
    union
    {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket_address = {.any.sa_family = address->length == IPV4_BYTES ? AF_INET : AF_INET6};
    int mmdb_status;

    if (address->length == IPV4_BYTES)
        memcpy(&socket_address.v4.sin_addr, address->bytes, IPV4_BYTES);
    else if (file->database.metadata.ip_version == 6)
        memcpy(&socket_address.v6.sin6_addr, address->bytes, IPV6_BYTES);
    else
        return (MMDB_lookup_result_s){0};

    MMDB_lookup_result_s lookup_result =
        MMDB_lookup_sockaddr(&file->database, &socket_address.any, &mmdb_status);

    return mmdb_status == MMDB_SUCCESS ? lookup_result : (MMDB_lookup_result_s){0};
}
