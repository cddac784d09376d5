#include "postgres.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "enrich/web/pattern.h"

#define MAX_GROUPS 32
#define MATCH_LIMIT 20000

struct Pattern
{
    pcre2_code *code;
    bool is_jit_compiled;
    MemoryContextCallback cleanup;
};

static pcre2_match_data *match_data;
static pcre2_match_context *match_context;
static int matched_group_count;

static void
free_code(void *compiled_code)
{
    pcre2_code_free(compiled_code);
}

static void
init_match_state(void)
{
    if (match_data == NULL)
        match_data = pcre2_match_data_create(MAX_GROUPS, NULL);
    if (match_context == NULL)
        match_context = pcre2_match_context_create(NULL);
    if (match_data == NULL || match_context == NULL)
        ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY),
                errmsg("out of memory while allocating regular expression match data"));
    pcre2_set_match_limit(match_context, MATCH_LIMIT);
}

Pattern *
pattern_compile(const char *expression, bool ignore_case, const char **error_message)
{
    Pattern *pattern = palloc(sizeof(Pattern));
    PCRE2_UCHAR message[200];
    PCRE2_SIZE error_offset;
    int error_code;

    init_match_state();
    pattern->code =
        pcre2_compile((PCRE2_SPTR) expression, PCRE2_ZERO_TERMINATED,
                      ignore_case ? PCRE2_CASELESS : 0, &error_code, &error_offset, NULL);
    if (pattern->code == NULL)
    {
        pcre2_get_error_message(error_code, message, sizeof message);
        *error_message = pstrdup((const char *) message);
        return NULL;
    }
    pattern->cleanup = (MemoryContextCallback){free_code, pattern->code};
    MemoryContextRegisterResetCallback(CurrentMemoryContext, &pattern->cleanup);

    /* If the operating system prohibits JIT compilation, PCRE2 interprets the pattern. */
    pattern->is_jit_compiled = pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE) == 0;
    return pattern;
}

bool
pattern_matches(const Pattern *pattern, Bytes subject_text)
{
    matched_group_count = (pattern->is_jit_compiled ? pcre2_jit_match : pcre2_match)(
        pattern->code, (PCRE2_SPTR) subject_text.data, subject_text.length, 0, 0, match_data,
        match_context);

    /* PCRE2 returns 0 for a match with more than MAX_GROUPS groups. */
    if (matched_group_count == 0)
        matched_group_count = MAX_GROUPS;
    return matched_group_count > 0;
}

Bytes
pattern_get_group(Bytes subject_text, int group_number)
{
    if (group_number >= matched_group_count)
        return (Bytes){0};

    const PCRE2_SIZE *group_offsets =
        pcre2_get_ovector_pointer(match_data) + (ptrdiff_t) 2 * group_number;

    if (group_offsets[0] == PCRE2_UNSET || group_offsets[1] < group_offsets[0])
        return (Bytes){0};
    return (Bytes){subject_text.data + group_offsets[0],
                   (int32) (group_offsets[1] - group_offsets[0])};
}
