/*
 * The SQL function referrer_source, and the per-process cache of the table weblog_ingest.referrers.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "funcapi.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "util/result.h"
#include "enrich/web/url.h"

#define MAX_HOST_BYTES 256

typedef struct Referrer
{
    char host[MAX_HOST_BYTES];
    char *source;
    char *channel;
} Referrer;

enum
{
    COLUMN_HOST,
    COLUMN_SOURCE,
    COLUMN_CHANNEL,
    COLUMN_BUILT_IN,
    COLUMN_COUNT
};

PG_FUNCTION_INFO_V1(weblog_referrer_source);
PG_FUNCTION_INFO_V1(weblog_referrers_changed);

static MemoryContext cache_context;
static HTAB *referrers;
static Oid table_id;
static uint64 invalidation_count = 1;
static uint64 loaded_invalidation_count;

static void
invalidate_referrers(Datum unused, Oid relid)
{
    if (relid == table_id || !OidIsValid(relid))
        invalidation_count++;
}

/*
 * The trigger on weblog_ingest.referrers. Sends a relcache invalidation, which other processes
 * receive at commit, including those on a standby.
 */
Datum
weblog_referrers_changed(PG_FUNCTION_ARGS)
{
    if (CALLED_AS_TRIGGER(fcinfo))
        CacheInvalidateRelcache(((TriggerData *) fcinfo->context)->tg_relation);
    PG_RETURN_POINTER(NULL);
}

static void
check_columns(TupleDesc row_type)
{
    for (int i = 0; i < COLUMN_COUNT; i++)
        if (i >= row_type->natts || !TupleDescAttr(row_type, i)->attnotnull ||
            TupleDescAttr(row_type, i)->atttypid != (i == COLUMN_BUILT_IN ? BOOLOID : TEXTOID))
            ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("invalid definition of column %d of table \"weblog_ingest.referrers\"",
                           i + 1),
                    errhint("The first columns must be host text, source text, channel text and "
                            "built_in boolean, all NOT NULL."));
}

static void
cache_referrer_row(HeapTuple referrer_tuple, TupleDesc row_type)
{
    Datum *column_values = palloc(row_type->natts * sizeof(Datum));
    bool is_duplicate;

    heap_deform_tuple(referrer_tuple, row_type, column_values,
                      palloc(row_type->natts * sizeof(bool)));

    Referrer *referrer = hash_search(referrers, TextDatumGetCString(column_values[COLUMN_HOST]),
                                     HASH_ENTER, &is_duplicate);

    if (is_duplicate && DatumGetBool(column_values[COLUMN_BUILT_IN]))
        return;
    referrer->source =
        MemoryContextStrdup(cache_context, TextDatumGetCString(column_values[COLUMN_SOURCE]));
    referrer->channel =
        MemoryContextStrdup(cache_context, TextDatumGetCString(column_values[COLUMN_CHANNEL]));
}

/* Scans the table like a system catalog, which is also allowed in a parallel worker. */
static void
load_referrers(void)
{
    Relation table = table_openrv(makeRangeVar("weblog_ingest", "referrers", -1), AccessShareLock);
    HASHCTL hash_options = {
        .keysize = MAX_HOST_BYTES, .entrysize = sizeof(Referrer), .hcxt = cache_context};
    uint64 initial_invalidation_count = invalidation_count;

    table_id = RelationGetRelid(table);
    check_columns(RelationGetDescr(table));
    MemoryContextReset(cache_context);
    referrers =
        hash_create("referrers", 256, &hash_options, HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);

    SysScanDesc scan = systable_beginscan(table, InvalidOid, false, NULL, 0, NULL);

    for (HeapTuple referrer_tuple; (referrer_tuple = systable_getnext(scan)) != NULL;)
        cache_referrer_row(referrer_tuple, RelationGetDescr(table));
    systable_endscan(scan);
    table_close(table, AccessShareLock);
    loaded_invalidation_count = initial_invalidation_count;
}

/* Reloads the cache if the table has changed, which invalidates all Referrer pointers. */
static void
refresh_referrers(void)
{
    if (cache_context == NULL)
    {
        cache_context =
            AllocSetContextCreate(TopMemoryContext, "referrers", ALLOCSET_DEFAULT_SIZES);
        CacheRegisterRelcacheCallback(invalidate_referrers, 0);
    }
    if (loaded_invalidation_count != invalidation_count)
        load_referrers();
}

/* Returns the entry for host, or NULL. A user-defined row overrides a built-in one. */
static const Referrer *
find_exact_host(const char *host)
{
    return strlen(host) < MAX_HOST_BYTES ? hash_search(referrers, host, HASH_FIND, NULL) : NULL;
}

static bool
has_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/*
 * Finds the wildcard entry for host. "google.*" matches google.com, google.de and google.co.uk, but
 * neither google.example.com nor google.xyz.
 */
static const Referrer *
find_wildcard_host(const char *host)
{
    char *base_domain = pstrdup(host + (has_prefix(host, "www.") ? 4
                                        : has_prefix(host, "m.") ? 2
                                                                 : 0));
    char *top_level_domain = strrchr(base_domain, '.');

    if (top_level_domain == NULL ||
        (strlen(top_level_domain) != strlen(".de") && strcmp(top_level_domain, ".com") != 0))
        return NULL;
    *top_level_domain = '\0';

    char *second_level_domain = strrchr(base_domain, '.');

    if (second_level_domain != NULL && strlen(top_level_domain + 1) == 2 &&
        (strcmp(second_level_domain, ".co") == 0 || strcmp(second_level_domain, ".com") == 0))
        *second_level_domain = '\0';
    return find_exact_host(psprintf("%s.*", base_domain));
}

/* Uses the longest matching suffix of host, so mail.google.com is not classified as a search. */
static const Referrer *
find_referrer(const char *host)
{
    const Referrer *referrer = NULL;

    if (strlen(host) >= MAX_HOST_BYTES)
        return NULL;
    for (const char *host_suffix = host; referrer == NULL && host_suffix != NULL;)
    {
        referrer = find_exact_host(host_suffix);
        host_suffix = strchr(host_suffix, '.') ? strchr(host_suffix, '.') + 1 : NULL;
    }
    return referrer ? referrer : find_wildcard_host(host);
}

/* Some clients send a referrer with no scheme. */
static const char *
extract_referrer_host(char *referrer_url)
{
    Url url = url_split(referrer_url);

    if (url.scheme != NULL || url.path == NULL)
        return url.host;
    url = url_split(psprintf("http:%s%s", has_prefix(url.path, "//") ? "" : "//", url.path));
    return url.host != NULL && strchr(url.host, '.') != NULL && strchr(url.host, ' ') == NULL
               ? url.host
               : NULL;
}

Datum
weblog_referrer_source(PG_FUNCTION_ARGS)
{
    static const Oid column_types[] = {TEXTOID, TEXTOID};
    TupleDesc row_type = result_get_row_type(fcinfo, lengthof(column_types), column_types);
    const char *host = extract_referrer_host(text_to_cstring(PG_GETARG_TEXT_PP(0)));

    if (host == NULL)
        PG_RETURN_NULL();
    refresh_referrers();

    const Referrer *referrer = find_referrer(host);
    const char *column_texts[] = {referrer ? referrer->source : host,
                                  referrer ? referrer->channel : "referral"};

    return HeapTupleGetDatum(
        result_build_text_row(row_type, column_texts, lengthof(column_texts), false));
}
