#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/syscache.h"

#include "util/errors.h"
#include "util/text.h"
#include "catalog/system_catalogs.h"
#include "executor/owner.h"

void
set_local_guc(const char *guc_name, const char *guc_value)
{
    set_config_option(guc_name, guc_value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
                      false);
}

static int
count_temporary_objects(void)
{
    Oid schema_oid;
    Oid toast_schema;

    GetTempNamespaceState(&schema_oid, &toast_schema);
    return OidIsValid(schema_oid) ? system_catalogs_count_schema_objects(schema_oid) : 0;
}

/* Returns the Portals whose creation time is the start of the client's current statement. */
static List *
find_new_cursors(void)
{
    List *cursor_names = system_catalogs_find_new_cursor_names();
    List *cursors = NIL;

    for (int i = 0; i < list_length(cursor_names); i++)
        cursors = lappend(cursors, SPI_cursor_find(list_nth(cursor_names, i)));
    return cursors;
}

/*
 * Excludes the caller's cursors from find_new_cursors. Their names would not identify them, because
 * the role's code can close a cursor and open another with the same name.
 */
static void
backdate_new_cursors(void)
{
    List *cursors = find_new_cursors();

    for (int i = 0; i < list_length(cursors); i++)
        ((Portal) list_nth(cursors, i))->creation_time--;
}

/*
 * Closes the cursors that the role's code has opened, and raises an error if it has created a
 * temporary object. A security-restricted operation permits a cursor, whose query runs as the role
 * that fetches from it. Older minor releases also permit a temporary domain, which shadows the
 * built-in type of the same name.
 */
static void
clean_up_session(CallerState caller_state)
{
    List *cursors = find_new_cursors();

    for (int i = 0; i < list_length(cursors); i++)
        SPI_cursor_close(list_nth(cursors, i));
    if (count_temporary_objects() > caller_state.temporary_object_count)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("cannot create temporary object within security-restricted operation"),
                errdetail("The code of role \"%s\" runs in the session of another role.",
                          GetUserNameFromId(GetUserId(), false)),
                errhint("Connect as that role, and call the function again."));
}

CallerState
switch_to_role(Oid role_oid, const char *search_path)
{
    bool is_restricted = role_oid != GetSessionUserId() && !superuser_arg(role_oid);
    CallerState caller_state = {.guc_nest_level = NewGUCNestLevel(),
                                .protects_session =
                                    is_restricted && !InSecurityRestrictedOperation()};

    if (caller_state.protects_session)
    {
        backdate_new_cursors();
        caller_state.temporary_object_count = count_temporary_objects();
    }
    GetUserIdAndSecContext(&caller_state.user, &caller_state.security_context);
    SetUserIdAndSecContext(role_oid, caller_state.security_context | SECURITY_LOCAL_USERID_CHANGE |
                                         (is_restricted ? SECURITY_RESTRICTED_OPERATION : 0));
    set_local_guc("search_path",
                  is_nonempty(search_path) ? psprintf("%s, pg_temp", search_path) : "pg_temp");
    set_local_guc("TimeZone", "UTC");
    set_local_guc("DateStyle", "ISO, MDY");
    return caller_state;
}

CallerState
switch_to_owner(const Pipeline *pipeline)
{
    if (!SearchSysCacheExists1(AUTHOID, ObjectIdGetDatum(pipeline->owner)))
        ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED),
                errmsg("owner of pipeline \"%s\" has been dropped", pipeline->name),
                errhint("Run: %s",
                        pipeline_format_call(pipeline, "alter_pipeline", "owner => '<role>'")));
    return switch_to_role(pipeline->owner, pipeline->search_path);
}

void
restore_caller(CallerState caller_state)
{
    if (caller_state.protects_session)
        clean_up_session(caller_state);
    AtEOXact_GUC(false, caller_state.guc_nest_level);
    SetUserIdAndSecContext(caller_state.user, caller_state.security_context);
}
