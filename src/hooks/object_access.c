#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/objectaccess.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_class.h"
#include "catalog/pg_foreign_data_wrapper.h"
#include "catalog/pg_foreign_server.h"
#include "catalog/pg_foreign_table.h"
#include "catalog/pg_user_mapping.h"
#include "commands/extension.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "fdw/table.h"
#include "catalog/system_catalogs.h"
#include "launcher/job_control.h"
#include "launcher/wake.h"
#include "publisher/outbox.h"
#include "hooks/object_access.h"

/* The delay before the next probe. If DROP DATABASE takes longer, the probe waits for its lock. */
#define DROP_DATABASE_DELAY_MS 1000

static object_access_hook_type next_hook;

/*
 * Returns the row of object_oid as this command wrote it, which the caches do not have yet, or
 * NULL.
 */
static const void *
get_updated_catalog_row(Oid catalog_oid, Oid object_oid)
{
    Relation catalog_relation = table_open(catalog_oid, AccessShareLock);
    ScanKeyData scan_key;

    ScanKeyInit(&scan_key, get_object_attnum_oid(catalog_oid), BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(object_oid));

    SysScanDesc scan = systable_beginscan(catalog_relation, get_object_oid_index(catalog_oid), true,
                                          SnapshotSelf, 1, &scan_key);
    HeapTuple catalog_tuple = heap_copytuple(systable_getnext(scan));

    systable_endscan(scan);
    table_close(catalog_relation, AccessShareLock);
    return catalog_tuple ? GETSTRUCT(catalog_tuple) : NULL;
}

static bool
is_built_in_object(Oid catalog_oid, Oid object_oid)
{
    if (catalog_oid == RelationRelationId || catalog_oid == ForeignTableRelationId)
        return is_extension_relation(object_oid, "events");
    if (catalog_oid == ForeignServerRelationId)
        return object_oid == get_foreign_server_oid(BUILT_IN_NAME, true);
    return catalog_oid == ForeignDataWrapperRelationId &&
           object_oid == get_foreign_data_wrapper_oid(BUILT_IN_NAME, true);
}

static void
reject_built_in_change(Oid catalog_oid, Oid object_oid)
{
    if (creating_extension || IsBinaryUpgrade || !is_built_in_object(catalog_oid, object_oid) ||
        (ActivePortal != NULL && ActivePortal->commandTag == CMDTAG_REASSIGN_OWNED))
        return;
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("cannot change a built-in object of weblog_ingest"),
            errdetail("pg_dump does not dump changes to the objects of an extension."),
            errhint("Create your own foreign table or server, and call alter_pipeline to use it."));
}

static void
reject_built_in_user_mapping(Oid mapping_oid)
{
    const FormData_pg_user_mapping *mapping_row =
        get_updated_catalog_row(UserMappingRelationId, mapping_oid);

    if (mapping_row != NULL)
        reject_built_in_change(ForeignServerRelationId, mapping_row->umserver);
}

/* DROP DATABASE has checked permissions, and would now fail because of our connections. */
static void
handle_database_drop(Oid database_oid)
{
    terminate_database_processes(database_oid, DROP_DATABASE_DELAY_MS);
}

static bool
table_has_rows(Oid relid)
{
    Relation table = table_open(relid, NoLock);
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    TableScanDesc scan = table_beginscan(table, snapshot, 0, NULL);
    TupleTableSlot *slot = table_slot_create(table, NULL);
    bool has_row = table_scan_getnextslot(scan, ForwardScanDirection, slot);

    ExecDropSingleTupleTableSlot(slot);
    table_endscan(scan);
    UnregisterSnapshot(snapshot);
    table_close(table, NoLock);
    return has_row;
}

/* Raises an error if relid is the table outbox or unpublished, and is not empty. */
static void
handle_table_drop(Oid relid)
{
    if (!is_extension_relation(relid, "outbox") && !is_extension_relation(relid, "unpublished"))
        return;
    if (get_rel_relkind(relid) == RELKIND_RELATION && table_has_rows(relid))
        ereport(
            ERROR, errcode(ERRCODE_OBJECT_IN_USE),
            errmsg("cannot drop table \"weblog_ingest.%s\" because it contains messages that are "
                   "not published",
                   get_rel_name(relid)),
            errhint("Wait until weblog_ingest.outbox_status shows no messages. To discard them, "
                    "run: DELETE FROM weblog_ingest.%s;",
                    get_rel_name(relid)));
    wake_launcher_at_commit();
}

/* If one of our servers has been renamed, updates its name in the outbox. */
static void
handle_server_rename(Oid server_oid)
{
    const ForeignServer *old_server = GetForeignServerExtended(server_oid, FSV_MISSING_OK);
    const FormData_pg_foreign_server *server_row =
        get_updated_catalog_row(ForeignServerRelationId, server_oid);
    const char *new_name = server_row ? NameStr(server_row->srvname) : NULL;

    if (old_server != NULL && new_name != NULL && strcmp(old_server->servername, new_name) != 0 &&
        old_server->fdwid == get_foreign_data_wrapper_oid(BUILT_IN_NAME, true))
        outbox_rename_server(old_server->servername, new_name);
}

static void
handle_object_access(ObjectAccessType access_type, Oid catalog_oid, Oid object_oid, int sub_id,
                     void *access_argument)
{
    bool is_column_change =
        sub_id != 0 && (access_type == OAT_POST_CREATE || access_type == OAT_DROP);

    if (next_hook != NULL)
        next_hook(access_type, catalog_oid, object_oid, sub_id, access_argument);
    if (access_type == OAT_POST_ALTER || is_column_change)
        reject_built_in_change(catalog_oid, object_oid);
    else if (access_type == OAT_POST_CREATE && catalog_oid == UserMappingRelationId)
        reject_built_in_user_mapping(object_oid);
    else if (access_type == OAT_DROP && catalog_oid == DatabaseRelationId)
        handle_database_drop(object_oid);
    else if (access_type == OAT_DROP && catalog_oid == RelationRelationId)
        handle_table_drop(object_oid);
    if (access_type == OAT_POST_ALTER && catalog_oid == ForeignServerRelationId)
        handle_server_rename(object_oid);
}

void
install_object_access_hook(void)
{
    next_hook = object_access_hook;
    object_access_hook = handle_object_access;
}
