/*
 * Executor callbacks for scans of topic tables. In a pipeline, a scan returns the rows of the
 * active batch range. Otherwise it reads from Kafka (direct_scan.h).
 */
#pragma once

#include "foreign/fdwapi.h"

#include "convert/batch.h"

#define NO_POSITION (-1)

/*
 * The messages [start_index, end_index) of a batch that are visible to one execution of a
 * pipeline's SQL.
 *
 * The range and its batch are freed after the execution, but a cursor that a function left open
 * survives it. A scan therefore stores the range's serial number, and compares it with the active
 * range before each access to the batch.
 */
typedef struct BatchRange
{
    List *relids;       /* OIDs of the topic tables */
    const Batch *batch; /* NULL to scan no rows, and only collect the referenced columns */
    int start_index;
    int end_index;

    /* Set by batch_range_begin. */
    uint64 serial;
    struct PortalData *portal; /* the portal that runs the pipeline's statements */

    /* Set by the scans. */
    Bitmapset **columns; /* referenced column numbers, for each entry of relids */
    MemoryContext columns_context;
    int position; /* index of the last returned row's message; NO_POSITION after the scan ends */
} BatchRange;

/*
 * Activate and deactivate range. While it is active, scans of the tables in range->relids return
 * its rows, and a scan of any other topic table raises an error.
 */
void batch_range_begin(BatchRange *range);
void batch_range_end(void);

/*
 * Sets the active range's position to NO_POSITION. Call it before processing buffered rows, so that
 * their errors are not attributed to the last scanned message.
 */
void batch_range_reset_position(void);

/* Indexes into ForeignScan.fdw_private. */
enum
{
    PLAN_COLUMNS,
    PLAN_CONDITIONS,
    PLAN_LIMIT
};

void scan_add_routines(FdwRoutine *routines);
