#include "postgres.h"

#include "access/xlog.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "util/clock.h"
#include "util/errors.h"
#include "kafka/producer.h"
#include "launcher/process.h"
#include "launcher/transaction.h"
#include "launcher/wake.h"
#include "publisher/checkpoint.h"
#include "publisher/recovery/ownership.h"

#define REQUEST_TIMEOUT_MS 10000
#define REQUEST_POLL_INTERVAL_MS 20

static char *
get_owner_group_name(const OutboxQueue *queue)
{
    return psprintf("%s-owner", queue->kafka_name);
}

static bool
is_instance_superseded(const OutboxQueue *queue, GroupOffset owner_record)
{
    if (owner_record.offset == NO_OFFSET ||
        strcmp(owner_record.metadata, queue->instance_id) == 0 ||
        (queue->owner != NULL && strcmp(owner_record.metadata, queue->owner) == 0))
        return false;

    /* After a rename, a record under the new name is older than this instance's own. */
    return owner_record.offset > GetWALInsertionTimeLine() ||
           (queue->is_owned && strcmp(linitial(queue->checkpoint_names), queue->kafka_name) == 0);
}

/*
 * Stores the other server instance in the column "owner", so that after resume_publishing this
 * instance may acquire the queue from it.
 */
static void
stop_queue_if_superseded(const OutboxQueue *queue, GroupOffset owner_record)
{
    if (!is_instance_superseded(queue, owner_record))
        return;

    const char *message =
        psprintf("another server has taken over publishing to topic \"%s\" (its timeline is %lld, "
                 "the local timeline is %u)",
                 queue->key.topic, (long long) owner_record.offset, GetWALInsertionTimeLine());
    const char *hint =
        psprintf("The other server is a promoted standby or a copy of this data "
                 "directory. After a failover, shut down this server. To publish "
                 "from this server instead, stop the other server and run as a superuser: "
                 "SELECT weblog_ingest.resume_publishing(%s);",
                 quote_literal_cstr(queue->key.topic));

    transaction_begin();
    outbox_marks_store_superseding_owner(queue->key, owner_record.metadata);
    queue_record_failure(queue->key, psprintf("%s. %s", message, hint), true);
    transaction_commit();
    ereport(ERROR, errcode(ERRCODE_INTERVENTION_REQUIRED), errmsg("%s", message),
            errhint("%s", hint));
}

void
ownership_check_record(const Connection *connection, const OutboxQueue *queue)
{
    stop_queue_if_superseded(
        queue, checkpoint_read(connection, get_owner_group_name(queue), queue->key.topic));
}

void
ownership_open_producer(Producer *producer, const OutboxQueue *queue)
{
    producer_connect(producer, queue->key.topic);
    stop_queue_if_superseded(queue,
                             checkpoint_read_nowait(&producer->connection,
                                                    get_owner_group_name(queue), queue->key.topic));
    producer_init_transactions(producer);
}

void
ownership_send_record(Client *producer, const OutboxQueue *queue)
{
    producer_send_offset(producer, get_owner_group_name(queue), GetWALInsertionTimeLine(),
                         queue->instance_id);
}

void
ownership_start_term(const OutboxQueue *queue)
{
    outbox_marks_store_owner(queue->key, queue->instance_id);
}

static void
store_ownership_request(QueueKey key)
{
    transaction_begin();

    const OutboxQueue *queue = queue_load(key);

    if (!queue->is_owned && !queue->is_stopped)
        outbox_marks_request_ownership(key, queue->instance_id);
    transaction_commit();
}

/* Wakes the publisher on each call, because an exiting publisher misses the first wakeup. */
static bool
is_request_pending(QueueKey key)
{
    JobKey publisher_key = make_publisher_key(key.server, key.mapped_role);

    transaction_begin();

    const OutboxQueue *queue = queue_load(key);
    bool is_pending = queue->is_requested && !queue->is_owned && !queue->is_stopped;

    if (is_pending)
        wake_publisher_at_commit(&publisher_key);
    transaction_commit();
    return is_pending;
}

OutboxQueue *
ownership_request_queue(QueueKey key)
{
    MonotonicTime deadline = get_deadline(REQUEST_TIMEOUT_MS);
    MemoryContext context =
        AllocSetContextCreate(CurrentMemoryContext, "ownership", ALLOCSET_DEFAULT_SIZES);
    MemoryContext previous_context = MemoryContextSwitchTo(context);

    store_ownership_request(key);
    while (is_request_pending(key) && !is_deadline_reached(deadline))
    {
        if (process_must_stop())
            process_exit_normally();
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
                  REQUEST_POLL_INTERVAL_MS, PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        MemoryContextReset(context);
    }
    MemoryContextSwitchTo(previous_context);
    MemoryContextDelete(context);
    transaction_begin();

    OutboxQueue *queue = queue_load(key);

    transaction_commit();
    return queue;
}

/*
 * While the queue is not owned, the row lock makes ownership_start_term wait for this transaction,
 * so that the publisher's overlap check sees its batch.
 */
bool
ownership_is_current(const Destination *destination, OwnershipTerm term)
{
    QueueKey key = {GetForeignServer(destination->server_id)->servername, destination->mapped_role,
                    destination->topic};

    return outbox_marks_is_current_term(key, term.number, !term.is_owned);
}
