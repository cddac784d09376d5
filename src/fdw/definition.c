#include "postgres.h"

#include "access/relation.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "fdw/definition.h"

/*
 * Appends type_oid to description, recursing into elements and attributes, which ALTER TYPE can
 * add, drop or rename. Adds the relation OID of each composite type to *relations.
 */
static void
describe_type(StringInfo description, Oid type_oid, List **relations)
{
    Oid base_type = getBaseType(type_oid);
    Oid element_type = get_element_type(base_type);

    check_stack_depth();
    appendStringInfo(description, "%u ", type_oid);
    if (OidIsValid(element_type))
        describe_type(description, element_type, relations);
    if (get_typtype(base_type) != TYPTYPE_COMPOSITE)
        return;

    TupleDesc row_type = lookup_rowtype_tupdesc_copy(base_type, -1);

    *relations = list_append_unique_oid(*relations, get_typ_typrelid(base_type));
    for (int i = 0; i < row_type->natts; i++)
    {
        Form_pg_attribute attribute = TupleDescAttr(row_type, i);

        appendStringInfo(description, "%s %d ", NameStr(attribute->attname), attribute->atttypmod);
        if (!attribute->attisdropped)
            describe_type(description, attribute->atttypid, relations);
    }
}

void
table_definition_describe(StringInfo description, const TopicTable *table, List **relations)
{
    ListCell *cell;

    *relations = list_append_unique_oid(*relations, table->relid);
    appendStringInfo(description, "%u|", table->relid);
    for (const Option *option = table->format.options; option->name != NULL; option++)
        appendStringInfo(description, "%s=%s|", option->name, option->value);
    foreach (cell, table->topics)
        appendStringInfo(description, "%s|", (char *) lfirst(cell));
    foreach (cell, table->format.columns)
    {
        const Column *column = lfirst(cell);

        describe_type(description, column->type, relations);
        appendStringInfo(description, "%d %s %d %d %s|", column->number, column->name,
                         column->typmod, column->metadata, column->field ? column->field : "");
        appendStringInfo(description, "%lld %d %d %d|", (long long) column->unit, column->is_in_key,
                         column->is_event_time, column->is_required);
    }
}

List *
table_definition_pin(const TopicTable *table, List *pinned_relations)
{
    List *relations = NIL;
    ListCell *cell;

    table_definition_describe(makeStringInfo(), table, &relations);
    foreach (cell, relations)
        pinned_relations =
            lappend(pinned_relations, relation_open(lfirst_oid(cell), AccessShareLock));
    return pinned_relations;
}

void
table_definition_unpin(List *pinned_relations)
{
    ListCell *cell;

    foreach (cell, pinned_relations)
        relation_close(lfirst(cell), NoLock);
}
