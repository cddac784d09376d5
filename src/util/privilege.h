/*
 * The privilege that grant_pipelines gives: USAGE on the domain weblog_ingest.pipeline_privilege.
 *
 * The functions that need it are executable by PUBLIC and check it themselves. pg_dump writes a
 * grant on a function with its argument types, which would prevent any change of that signature.
 */
#pragma once

#include "fmgr.h"

/* Returns the OID of the domain, or InvalidOid if the installed extension is older than 0.3.0. */
Oid get_pipeline_privilege_type(void);

/* Raises an error that names the function of fcinfo, unless the current user has the privilege. */
void require_pipeline_privilege(FunctionCallInfo fcinfo);

/* The privilege check for the functions behind the status views, which pg_monitor may also call. */
void require_monitor_privilege(FunctionCallInfo fcinfo);
