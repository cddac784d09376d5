/* Reads uap-core's regexes.yaml with libyaml, and applies its rules. */
#include "postgres.h"

#include <yaml.h>

#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"

#include "util/encoding.h"
#include "enrich/web/user_agent.h"

typedef struct RulesFile
{
    const char *path;
    yaml_document_t document;
    MemoryContextCallback cleanup;
} RulesFile;

[[noreturn]] static void
raise_rules_error(const RulesFile *file, const char *error_message)
{
    ereport(ERROR, errcode(ERRCODE_CONFIG_FILE_ERROR),
            errmsg("could not load user agent rules file \"%s\": %s", file->path, error_message),
            errhint(RULES_HINT));
    pg_unreachable();
}

static void
delete_document(void *document)
{
    yaml_document_delete(document);
}

static void
load_document(RulesFile *file)
{
    FILE *stream = AllocateFile(file->path, PG_BINARY_R);
    yaml_parser_t parser;

    if (stream == NULL)
        raise_rules_error(file, psprintf("%m"));
    if (!yaml_parser_initialize(&parser))
        raise_rules_error(file, "out of memory");
    yaml_parser_set_input_file(&parser, stream);

    bool is_loaded = yaml_parser_load(&parser, &file->document);
    const char *error_message = parser.problem; /* static, so it outlives the parser */
    size_t line_number = parser.problem_mark.line + 1;

    yaml_parser_delete(&parser);
    FreeFile(stream);
    if (!is_loaded)
        raise_rules_error(file,
                          psprintf("%s at line %zu",
                                   error_message ? error_message : "out of memory", line_number));
    file->cleanup = (MemoryContextCallback){delete_document, &file->document};
    MemoryContextRegisterResetCallback(CurrentMemoryContext, &file->cleanup);
}

static const char *
get_scalar_value(const yaml_node_t *node)
{
    return node != NULL && node->type == YAML_SCALAR_NODE ? (const char *) node->data.scalar.value
                                                          : NULL;
}

static const yaml_node_t *
get_mapping_value(RulesFile *file, const yaml_node_t *mapping, const char *key_name)
{
    if (mapping == NULL || mapping->type != YAML_MAPPING_NODE)
        return NULL;
    for (yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++)
    {
        const char *pair_key = get_scalar_value(yaml_document_get_node(&file->document, pair->key));

        if (pair_key != NULL && strcmp(pair_key, key_name) == 0)
            return yaml_document_get_node(&file->document, pair->value);
    }
    return NULL;
}

static Rule *
read_rule(RulesFile *file, const yaml_node_t *node, const char *const *part_names)
{
    const char *expression = get_scalar_value(get_mapping_value(file, node, "regex"));
    const char *regex_flag = get_scalar_value(get_mapping_value(file, node, "regex_flag"));
    const char *error_message = "missing key \"regex\"";
    Rule *rule = palloc0(sizeof(Rule));

    if (expression != NULL)
        rule->pattern =
            pattern_compile(expression, regex_flag != NULL && regex_flag[0] == 'i', &error_message);
    if (rule->pattern == NULL)
        raise_rules_error(
            file, psprintf("%s in the rule at line %zu", error_message, node->start_mark.line + 1));
    for (; part_names[rule->part_count] != NULL; rule->part_count++)
    {
        const char *replacement_text =
            get_scalar_value(get_mapping_value(file, node, part_names[rule->part_count]));

        if (replacement_text != NULL)
            rule->replacements[rule->part_count] =
                convert_from_utf8_lossy((Bytes){replacement_text, (int) strlen(replacement_text)});
    }
    return rule;
}

static List *
read_section(RulesFile *file, const char *section_name, const char *const *part_names)
{
    const yaml_node_t *sequence_node =
        get_mapping_value(file, yaml_document_get_root_node(&file->document), section_name);
    List *rules = NIL;

    if (sequence_node == NULL || sequence_node->type != YAML_SEQUENCE_NODE)
        raise_rules_error(file,
                          psprintf("key \"%s\" is missing or is not a sequence", section_name));
    for (yaml_node_item_t *item = sequence_node->data.sequence.items.start;
         item < sequence_node->data.sequence.items.top; item++)
        rules = lappend(
            rules, read_rule(file, yaml_document_get_node(&file->document, *item), part_names));
    return rules;
}

Rules
rules_read_file(const char *path)
{
    static const char *const browser_parts[] = {"family_replacement", "v1_replacement",
                                                "v2_replacement", "v3_replacement", NULL};
    static const char *const system_parts[] = {"os_replacement",    "os_v1_replacement",
                                               "os_v2_replacement", "os_v3_replacement",
                                               "os_v4_replacement", NULL};
    RulesFile *file = palloc0(sizeof(RulesFile));

    file->path = path;
    load_document(file);
    return (Rules){read_section(file, "user_agent_parsers", browser_parts),
                   read_section(file, "os_parsers", system_parts)};
}

/* Patterns match bytes, so a group may end inside a character. */
static void
append_group(StringInfo output, Bytes user_agent, int group_number)
{
    Bytes group_text = pattern_get_group(user_agent, group_number);

    if (group_text.data != NULL)
        appendBinaryStringInfo(
            output, group_text.data,
            pg_encoding_verifymbstr(GetDatabaseEncoding(), group_text.data, group_text.length));
}

static const char *
expand_rule_part(const Rule *rule, int part_index, Bytes user_agent)
{
    StringInfo expanded_text = makeStringInfo();
    const char *cursor = rule->replacements[part_index];

    if (cursor == NULL)
        append_group(expanded_text, user_agent, part_index + 1);
    for (; cursor != NULL && *cursor != '\0'; cursor++)
        if (cursor[0] == '$' && cursor[1] >= '1' && cursor[1] <= '9')
            append_group(expanded_text, user_agent, *++cursor - '0');
        else
            appendStringInfoChar(expanded_text, *cursor);
    while (expanded_text->len > 0 && expanded_text->data[expanded_text->len - 1] == ' ')
        expanded_text->data[--expanded_text->len] = '\0';
    return expanded_text->data + strspn(expanded_text->data, " ");
}

static Product
build_product(const Rule *rule, Bytes user_agent)
{
    Product product = {expand_rule_part(rule, 0, user_agent)};

    for (int part_index = 1; part_index < rule->part_count; part_index++)
    {
        const char *version_part = expand_rule_part(rule, part_index, user_agent);

        if (version_part[0] == '\0')
            break;
        product.version =
            product.version ? psprintf("%s.%s", product.version, version_part) : version_part;
    }
    return product.family[0] != '\0' ? product : (Product){"Other"};
}

Product
rules_match_product(List *rules, Bytes user_agent)
{
    ListCell *cell;

    foreach (cell, rules)
    {
        const Rule *rule = lfirst(cell);

        CHECK_FOR_INTERRUPTS();
        if (pattern_matches(rule->pattern, user_agent))
            return build_product(rule, user_agent);
    }
    return (Product){"Other"};
}
