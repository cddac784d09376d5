#include "postgres.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "util/result.h"

static bool
matches_type_prefix(TupleDesc row_type, int type_count, const Oid *type_oids)
{
    for (int i = 0; i < row_type->natts; i++)
        if (i == type_count || TupleDescAttr(row_type, i)->atttypid != type_oids[i])
            return false;
    return true;
}

TupleDesc
result_get_row_type(FunctionCallInfo fcinfo, int type_count, const Oid *type_oids)
{
    if (fcinfo->flinfo->fn_extra != NULL)
        return fcinfo->flinfo->fn_extra;

    MemoryContext old_context = MemoryContextSwitchTo(fcinfo->flinfo->fn_mcxt);
    TupleDesc row_type;

    if (get_call_result_type(fcinfo, NULL, &row_type) != TYPEFUNC_COMPOSITE ||
        !matches_type_prefix(row_type, type_count, type_oids))
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("declared result type of function \"%s\" does not match library version %s",
                       get_func_name(fcinfo->flinfo->fn_oid), EXTENSION_VERSION),
                errhint("Restart the server if newer files have been installed, and run ALTER "
                        "EXTENSION weblog_ingest UPDATE."));
    fcinfo->flinfo->fn_extra = BlessTupleDesc(row_type);
    MemoryContextSwitchTo(old_context);
    return row_type;
}

HeapTuple
result_build_text_row(TupleDesc row_type, const char *const *column_texts, int text_count,
                      bool boolean_value)
{
    Datum *column_values = palloc0((text_count + 1) * sizeof(Datum));
    bool *null_flags = palloc0((text_count + 1) * sizeof(bool));

    for (int i = 0; i < text_count; i++)
    {
        null_flags[i] = column_texts[i] == NULL;
        column_values[i] = null_flags[i] ? 0 : CStringGetTextDatum(column_texts[i]);
    }
    column_values[text_count] = BoolGetDatum(boolean_value);
    return heap_form_tuple(row_type, column_values, null_flags);
}
