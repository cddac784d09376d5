#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/rel.h"

#include "util/errors.h"
#include "compat.h"
#include "convert/encode.h"
#include "fdw/insert.h"
#include "fdw/packed.h"
#include "fdw/table.h"

#define FLUSH_BYTES (1 << 20)

/* Upper bound on the bytes that Kafka adds to a record batch with one record. */
#define RECORD_OVERHEAD 100

typedef struct InsertState
{
    Destination destination;
    Encoder *encoder;
    int size_limit;
    StringInfoData packed;
    int message_count;
} InsertState;

static InsertSink sink;

void
insert_set_sink(InsertSink new_sink)
{
    sink = new_sink;
}

static const char *
get_single_topic(const TopicTable *table)
{
    topic_table_require_topic(table);
    if (list_length(table->topics) != 1)
        ereport(
            ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("cannot insert into foreign table \"%s\" because it has multiple topics or a "
                   "topic pattern",
                   table->name),
            errhint(
                "Insert into a foreign table whose option \"topic\" specifies exactly one topic."));
    return linitial(table->topics);
}

static void
begin_insert(ModifyTableState *modify_state, ResultRelInfo *result_relation)
{
    require_preload();

    const TopicTable *table =
        topic_table_describe(RelationGetRelid(result_relation->ri_RelationDesc));
    Oid checked_user = get_insert_check_as_user(result_relation, modify_state->ps.state);
    Oid user_oid = checked_user ? checked_user : GetUserId();
    Connection connection = get_server_connection(table->server, user_oid);
    InsertState *insert = result_relation->ri_FdwState = palloc0(sizeof(InsertState));

    insert->destination = (Destination){table->server, get_mapped_role(table->server, user_oid),
                                        get_single_topic(table)};
    insert->encoder = encoder_create(&table->format, &connection, insert->destination.topic);
    insert->size_limit = connection_get_max_message_bytes(&connection) - RECORD_OVERHEAD;
    initStringInfo(&insert->packed);
    sink.open(&insert->destination);
}

static void
begin_foreign_modify(ModifyTableState *modify_state, ResultRelInfo *result_relation,
                     List *fdw_private, int subplan_index, int executor_flags)
{
    if (!(executor_flags & EXEC_FLAG_EXPLAIN_ONLY))
        begin_insert(modify_state, result_relation);
}

static void
flush_messages(InsertState *insert)
{
    if (insert == NULL || insert->message_count == 0)
        return;
    sink.append(&insert->destination, &insert->packed, insert->message_count);
    resetStringInfo(&insert->packed);
    insert->message_count = 0;
}

static TupleTableSlot *
insert_row(EState *executor_state, ResultRelInfo *result_relation, TupleTableSlot *row_slot,
           TupleTableSlot *plan_row)
{
    InsertState *insert = result_relation->ri_FdwState;
    MemoryContext previous_context =
        MemoryContextSwitchTo(GetPerTupleMemoryContext(executor_state));
    Message message = encode_row(insert->encoder, row_slot);
    int start_length = insert->packed.len;

    pack_message(&insert->packed, &message);
    if (insert->packed.len - start_length > insert->size_limit)
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("message of %d bytes is too large for topic \"%s\" (maximum %d bytes)",
                       insert->packed.len - start_length, insert->destination.topic,
                       insert->size_limit),
                errhint("If the topic accepts larger messages, increase message.max.bytes in "
                        "kafka_properties."));
    insert->message_count++;
    if (insert->packed.len >= FLUSH_BYTES)
        flush_messages(insert);
    MemoryContextSwitchTo(previous_context);
    return row_slot;
}

static void
end_insert(EState *executor_state, ResultRelInfo *result_relation)
{
    flush_messages(result_relation->ri_FdwState);
}

void
insert_add_routines(FdwRoutine *routines)
{
    routines->BeginForeignModify = begin_foreign_modify;
    routines->BeginForeignInsert = begin_insert;
    routines->ExecForeignInsert = insert_row;
    routines->EndForeignModify = end_insert;
    routines->EndForeignInsert = end_insert;
}
