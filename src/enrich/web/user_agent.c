#include "postgres.h"

#include <sys/stat.h>

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "util/result.h"
#include "compat.h"
#include "enrich/web/user_agent.h"

/* Longer user agents are truncated to this length. */
#define MAX_AGENT_BYTES 1024

/* The cache is reset when it reaches either limit. Frequent user agents are soon cached again. */
#define MAX_CACHED_AGENTS 32768
#define MAX_CACHED_BYTES (8 << 20)
#define CACHE_SLOTS (2 * MAX_CACHED_AGENTS)

PG_FUNCTION_INFO_V1(weblog_user_agent);

/* A cached result. bytes contains the result tuple, followed by the user agent. */
typedef struct CacheEntry
{
    uint32 hash;
    int agent_length;
    uint32 row_length;
    char bytes[];
} CacheEntry;

/* The compiled rules and cached results for one rules file and one result type. */
typedef struct Parser
{
    MemoryContext context;
    char *path;
    struct stat file_stat;
    Oid row_type;
    Rules rules;
    MemoryContext cache_context;
    int cached_agent_count;
    size_t cached_bytes;
    CacheEntry *slots[CACHE_SLOTS]; /* hash table with linear probing */
} Parser;

static char *rules_path;
static Parser *parser;
static TimestampTz checked_statement_start;

static void
assign_rules_path(const char *new_path, void *extra_data)
{
    checked_statement_start = 0;
}

void
user_agent_define_settings(void)
{
    DefineCustomStringVariable("weblog_ingest.user_agent_rules",
                               "Path of the uap-core regexes.yaml file used by user_agent.", NULL,
                               &rules_path, "/usr/share/uap-core/regexes.yaml", PGC_SUSET, 0, NULL,
                               assign_rules_path, NULL);
}

static void
replace_parser(const struct stat *file_stat, Oid row_type)
{
    /* The context is reparented only on success, so that an error frees it. */
    MemoryContext context =
        AllocSetContextCreate(CurrentMemoryContext, "user agents", ALLOCSET_DEFAULT_SIZES);
    MemoryContext old_context = MemoryContextSwitchTo(context);
    Parser *new_parser = palloc0(sizeof(Parser));

    new_parser->context = context;
    new_parser->cache_context =
        AllocSetContextCreate(context, "known user agents", ALLOCSET_DEFAULT_SIZES);
    new_parser->path = pstrdup(rules_path);
    new_parser->file_stat = *file_stat;
    new_parser->row_type = row_type;
    new_parser->rules = rules_read_file(new_parser->path);
    MemoryContextSwitchTo(old_context);
    MemoryContextSetParent(context, TopMemoryContext);
    if (parser != NULL)
        MemoryContextDelete(parser->context);
    parser = new_parser;
}

/* Reloads the rules if the file or row_type has changed. Checks the file once per statement. */
static void
prepare_parser(Oid row_type)
{
    struct stat file_stat;

    if (checked_statement_start == GetCurrentStatementStartTimestamp() && parser != NULL &&
        parser->row_type == row_type)
        return;
    if (stat(rules_path, &file_stat) != 0 || !S_ISREG(file_stat.st_mode))
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_FILE),
                errmsg("could not find user agent rules file \"%s\"", rules_path),
                errhint(RULES_HINT));
    if (parser == NULL || parser->row_type != row_type || strcmp(parser->path, rules_path) != 0 ||
        parser->file_stat.st_ino != file_stat.st_ino ||
        parser->file_stat.st_size != file_stat.st_size ||
        parser->file_stat.st_ctime != file_stat.st_ctime)
        replace_parser(&file_stat, row_type);
    checked_statement_start = GetCurrentStatementStartTimestamp();
}

static HeapTuple
parse_user_agent(TupleDesc row_type, Bytes user_agent)
{
    Product browser = rules_match_product(parser->rules.browsers, user_agent);
    Product operating_system = rules_match_product(parser->rules.operating_systems, user_agent);
    ClientClass client = classify_user_agent(user_agent, browser.family);
    const char *column_texts[] = {browser.family, browser.version, operating_system.family,
                                  operating_system.version, client.device};

    return result_build_text_row(row_type, column_texts, lengthof(column_texts), client.is_bot);
}

static CacheEntry *
create_cache_entry(HeapTuple result_tuple, Bytes user_agent, uint32 agent_hash)
{
    size_t size = sizeof(CacheEntry) + result_tuple->t_len + user_agent.length;
    CacheEntry *entry = MemoryContextAlloc(parser->cache_context, size);

    parser->cached_agent_count++;
    parser->cached_bytes += size;

    *entry = (CacheEntry){agent_hash, user_agent.length, result_tuple->t_len};
    memcpy(mempcpy(entry->bytes, result_tuple->t_data, result_tuple->t_len), user_agent.data,
           user_agent.length);
    return entry;
}

static bool
is_entry_for_agent(const CacheEntry *entry, Bytes user_agent, uint32 agent_hash)
{
    return entry->hash == agent_hash && entry->agent_length == user_agent.length &&
           memcmp(entry->bytes + entry->row_length, user_agent.data, user_agent.length) == 0;
}

static void
reset_cache(void)
{
    memset(parser->slots, 0, sizeof parser->slots);
    MemoryContextReset(parser->cache_context);
    parser->cached_agent_count = 0;
    parser->cached_bytes = 0;
}

static const CacheEntry *
get_cache_entry(TupleDesc row_type, Bytes user_agent)
{
    uint32 agent_hash = hash_bytes((const unsigned char *) user_agent.data, user_agent.length);
    uint32 slot_index = agent_hash % CACHE_SLOTS;

    if (parser->cached_agent_count >= MAX_CACHED_AGENTS || parser->cached_bytes >= MAX_CACHED_BYTES)
        reset_cache();
    while (parser->slots[slot_index] != NULL &&
           !is_entry_for_agent(parser->slots[slot_index], user_agent, agent_hash))
        slot_index = (slot_index + 1) % CACHE_SLOTS;
    if (parser->slots[slot_index] == NULL)
        parser->slots[slot_index] =
            create_cache_entry(parse_user_agent(row_type, user_agent), user_agent, agent_hash);
    return parser->slots[slot_index];
}

Datum
weblog_user_agent(PG_FUNCTION_ARGS)
{
    static const Oid column_types[] = {TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, BOOLOID};
    TupleDesc row_type = result_get_row_type(fcinfo, lengthof(column_types), column_types);
    const text *user_agent = PG_GETARG_TEXT_PP(0);

    prepare_parser(row_type->tdtypeid);

    const CacheEntry *entry =
        get_cache_entry(row_type, (Bytes){VARDATA_ANY(user_agent),
                                          Min(VARSIZE_ANY_EXHDR(user_agent), MAX_AGENT_BYTES)});

    PG_RETURN_POINTER(memcpy(palloc(entry->row_length), entry->bytes, entry->row_length));
}
