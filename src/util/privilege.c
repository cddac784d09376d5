#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "util/privilege.h"

Oid
get_pipeline_privilege_type(void)
{
    return GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("pipeline_privilege"),
                           ObjectIdGetDatum(get_namespace_oid("weblog_ingest", true)));
}

static bool
has_pipeline_privilege(Oid function_oid)
{
    Oid privilege_type_oid = get_pipeline_privilege_type();

    if (OidIsValid(privilege_type_oid))
        return DatumGetBool(DirectFunctionCall2(has_type_privilege_id,
                                                ObjectIdGetDatum(privilege_type_oid),
                                                CStringGetTextDatum("USAGE")));

    /* Before ALTER EXTENSION UPDATE, PostgreSQL has checked EXECUTE, which PUBLIC does not have. */
    return superuser() || !DatumGetBool(DirectFunctionCall3(
                              has_function_privilege_name_id, CStringGetDatum("public"),
                              ObjectIdGetDatum(function_oid), CStringGetTextDatum("EXECUTE")));
}

void
require_pipeline_privilege(FunctionCallInfo fcinfo)
{
    Oid function_oid = fcinfo->flinfo->fn_oid;

    if (!has_pipeline_privilege(function_oid))
        ereport(
            ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("permission denied for function %s", get_func_name(function_oid)),
            errhint("A superuser can run: SELECT weblog_ingest.grant_pipelines(%s);",
                    quote_literal_cstr(quote_identifier(GetUserNameFromId(GetUserId(), false)))));
}

void
require_monitor_privilege(FunctionCallInfo fcinfo)
{
    if (!has_privs_of_role(GetUserId(), ROLE_PG_MONITOR))
        require_pipeline_privilege(fcinfo);
}
