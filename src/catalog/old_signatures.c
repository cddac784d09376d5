#include "postgres.h"

#include "catalog/query.h"
#include "catalog/old_signatures.h"

bool
is_old_signature(const char *function_name, const char *argument_types)
{
    Rows rows = execute_catalog_query("SELECT FROM weblog_ingest.get_old_signatures()"
                                      " WHERE function_name = $1 AND argument_types = $2",
                                      make_text_arg(function_name), make_text_arg(argument_types));

    return rows.count > 0;
}

void
migrate_function_grants(void)
{
    catalog_execute("SELECT weblog_ingest.migrate_function_grants()", 0, NULL);
}
