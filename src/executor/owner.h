/*
 * Runs code as another role, usually a pipeline's owner, with a fixed search_path, TimeZone and
 * DateStyle. No other module switches to a pipeline's owner.
 *
 * In another role's session, that code must leave nothing that could later run with the privileges
 * of the session: no setting, deferred trigger, prepared statement, cursor or temporary object.
 * Planning, opening an index and loading a domain's constraints evaluate immutable functions, so
 * those steps belong between switch_to_owner and restore_caller too.
 */
#pragma once

#include "catalog/pipelines.h"

/* The state that restore_caller restores and verifies. */
typedef struct CallerState
{
    Oid user;
    int security_context;
    int guc_nest_level;
    bool protects_session; /* true for the outermost switch in another role's session */
    int temporary_object_count;
} CallerState;

/*
 * Each switch must be followed by restore_caller, unless an error is raised: the rollback then
 * restores the state. Switches may nest. switch_to_owner raises an error if the owner does not
 * exist.
 */
CallerState switch_to_role(Oid role_oid, const char *search_path);
CallerState switch_to_owner(const Pipeline *pipeline);
void restore_caller(CallerState caller_state);

/* Sets a parameter until the current GUC nest level ends, as it does in restore_caller. */
void set_local_guc(const char *guc_name, const char *guc_value);
