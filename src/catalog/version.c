#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/rel.h"

#include "catalog/query.h"
#include "catalog/version.h"

void
version_define_setting(void)
{
    static char *version;

    DefineCustomStringVariable("weblog_ingest.library_version",
                               "Shows the version of the loaded library.", NULL, &version,
                               EXTENSION_VERSION, PGC_INTERNAL,
                               GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, NULL, NULL, NULL);
}

/* Returns pg_extension.extversion, or NULL if the extension has been dropped. */
static char *
get_installed_version(Oid extension_oid)
{
    Relation extension_catalog = table_open(ExtensionRelationId, AccessShareLock);
    char *installed_version = NULL;
    ScanKeyData scan_key;
    bool is_null;

    ScanKeyInit(&scan_key, Anum_pg_extension_oid, BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(extension_oid));

    SysScanDesc scan =
        systable_beginscan(extension_catalog, ExtensionOidIndexId, true, NULL, 1, &scan_key);
    HeapTuple extension_tuple = systable_getnext(scan);

    if (extension_tuple != NULL)
        installed_version =
            TextDatumGetCString(heap_getattr(extension_tuple, Anum_pg_extension_extversion,
                                             RelationGetDescr(extension_catalog), &is_null));
    systable_endscan(scan);
    table_close(extension_catalog, AccessShareLock);
    return installed_version;
}

char *
get_version_mismatch(void)
{
    Oid extension_oid = get_extension_oid(EXTENSION_NAME, true);

    /* DROP EXTENSION takes this lock before the table locks, so the same order avoids deadlocks. */
    if (OidIsValid(extension_oid))
        LockDatabaseObject(ExtensionRelationId, extension_oid, 0, AccessShareLock);

    const char *installed_version = get_installed_version(extension_oid);

    if (installed_version == NULL)
        return "the extension weblog_ingest is not installed in this database";
    if (strcmp(installed_version, EXTENSION_VERSION) == 0)
        return NULL;
    return psprintf(
        "the extension is at version %s in this database, but its library is at " EXTENSION_VERSION,
        installed_version);
}

bool
catalog_try_open(void)
{
    return get_version_mismatch() == NULL;
}

void
require_extension_version(void)
{
    const char *mismatch_message = get_version_mismatch();

    if (mismatch_message != NULL)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("%s", mismatch_message), errhint(EXTENSION_UPDATE_HINT));
}
