#include "postgres.h"

#include "foreign/foreign.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/memutils.h"

#include "util/clock.h"
#include "util/errors.h"
#include "kafka/cluster.h"
#include "kafka/consumer.h"
#include "fdw/table.h"
#include "catalog/pipelines.h"
#include "launcher/failure.h"
#include "launcher/process.h"
#include "launcher/transaction.h"
#include "publisher/recovery/recovery.h"
#include "publisher/refresh.h"
#include "publisher/scheduler.h"
#include "publisher/sender.h"

/* The estimated dead tuple size of a claim, excluding its payloads. */
#define CLAIM_OVERHEAD_BYTES 16384

/* An idle producer is closed, so the next claim follows a recovery and a fresh checkpoint. */
#define PRODUCER_IDLE_TIMEOUT_MS 60000

/* Each producer uses threads and file descriptors. */
#define MAX_OPEN_PRODUCERS 32

/* An outer queue's Kafka transaction stays open until all nested calls return. */
#define MAX_NESTING_DEPTH 6

#define LEADER_CHECK_INTERVAL_MS 500

/* A healthy queue waits this long for a broker before other queues are served. */
#define NESTING_DELAY_MS 200

/* The maximum wait of a nested queue while it suspends a healthy outer queue. */
#define NESTED_WAIT_TIMEOUT_MS 5000

typedef struct QueueState
{
    QueueKey key;
    Sender sender;
    MonotonicTime served_at;
    MonotonicTime retry_at;
    MonotonicTime leaders_checked_at;
    bool is_active;         /* a call of serve_queue for this queue is on the stack */
    bool is_failing;        /* the last attempt failed */
    bool is_leader_missing; /* the last attempt waited while a partition had no leader */
    bool needs_refresh;
} QueueState;

typedef struct Scheduler
{
    const char *server;
    Oid mapped_role;
    MemoryContext context;
    Connection connection;
    char *fingerprint; /* of connection; NULL until connection is loaded */
    MemoryContext metadata_context;
    Client *metadata_client; /* for leader checks, which a waiting producer cannot make */
    List *queues;
    QueueState *current_queue; /* the innermost active queue */
    int nesting_depth;
} Scheduler;

static Scheduler scheduler;

SchedulerStats scheduler_stats;

static Connection
load_connection(void)
{
    const ForeignServer *server = GetForeignServerByName(scheduler.server, true);

    if (server == NULL)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                errmsg("server \"%s\" does not exist", scheduler.server),
                errhint("Recreate the server, or delete its rows from weblog_ingest.outbox."));
    return get_server_connection(server->serverid, scheduler.mapped_role);
}

/* Loads the connection settings on the first call. Later, exits if they have changed. */
static void
check_connection(void)
{
    if (scheduler.fingerprint == NULL)
    {
        MemoryContext previous_context = MemoryContextSwitchTo(scheduler.context);

        scheduler.connection = load_connection();
        scheduler.fingerprint = connection_get_fingerprint(&scheduler.connection);
        MemoryContextSwitchTo(previous_context);
        report_process_healthy();
    }
    else if (process_consume_invalidation())
    {
        Connection connection = load_connection();

        if (strcmp(connection_get_fingerprint(&connection), scheduler.fingerprint) != 0)
            process_exit_normally();
    }
}

static QueueState *
get_queue_state(const char *topic_name)
{
    ListCell *cell;

    foreach (cell, scheduler.queues)
        if (strcmp(((QueueState *) lfirst(cell))->key.topic, topic_name) == 0)
            return lfirst(cell);

    MemoryContext previous_context = MemoryContextSwitchTo(scheduler.context);
    QueueState *queue_state = palloc(sizeof(QueueState));

    *queue_state = (QueueState){{scheduler.server, scheduler.mapped_role, pstrdup(topic_name)},
                                sender_create()};
    scheduler.queues = lappend(scheduler.queues, queue_state);
    MemoryContextSwitchTo(previous_context);
    return queue_state;
}

/*
 * Closes idle producers, and one more if opening one for next_queue would exceed
 * MAX_OPEN_PRODUCERS. Queues are served round-robin, so the most recently used producer is the last
 * to be needed again.
 */
static void
close_excess_producers(const QueueState *next_queue)
{
    QueueState *last_served_queue = NULL;
    int open_count = 0;

    for (int i = 0; i < list_length(scheduler.queues); i++)
    {
        QueueState *queue_state = list_nth(scheduler.queues, i);
        Producer *producer = &queue_state->sender.producer;

        if (!queue_state->is_active &&
            is_older_than(queue_state->served_at, PRODUCER_IDLE_TIMEOUT_MS))
            producer_close(producer);
        if (producer->client == NULL)
            continue;
        open_count++;
        if (!queue_state->is_active &&
            (!last_served_queue || queue_state->served_at > last_served_queue->served_at))
            last_served_queue = queue_state;
    }
    if (next_queue->sender.producer.client == NULL && open_count >= MAX_OPEN_PRODUCERS &&
        last_served_queue != NULL)
        producer_close(&last_served_queue->sender.producer);
}

static void
record_failure(QueueState *queue_state, const ErrorData *error)
{
    queue_state->is_failing = true;
    queue_state->retry_at = get_deadline(QUEUE_RETRY_DELAY_MS);
    transaction_begin();
    queue_record_failure(queue_state->key, format_public_reason(error),
                         error->sqlerrcode == ERRCODE_INTERVENTION_REQUIRED);
    transaction_commit();
    if (should_log_error(error))
        log_public_error(error);
}

/*
 * Sets queue_state->is_leader_missing, and records a partition without a leader as the queue's
 * failure.
 */
static void
check_leaders(QueueState *queue_state)
{
    if (scheduler.metadata_client == NULL)
    {
        MemoryContext previous_context = MemoryContextSwitchTo(scheduler.metadata_context);

        scheduler.metadata_client = consumer_open_for_requests(&scheduler.connection, NULL);
        MemoryContextSwitchTo(previous_context);
    }
    queue_state->is_leader_missing = false;

    PartitionList partitions = cluster_fetch_partitions(
        scheduler.metadata_client, list_make1((char *) queue_state->key.topic));

    queue_state->leaders_checked_at = get_monotonic_time();
    for (int i = 0; i < partitions.count && !queue_state->is_leader_missing; i++)
    {
        if (partitions.items[i].leader != NO_LEADER)
            continue;
        queue_state->is_leader_missing = true;
        record_failure(
            queue_state,
            &(ErrorData){.sqlerrcode = ERRCODE_CONNECTION_FAILURE,
                         .message = psprintf("partition %d of topic \"%s\" has no leader", i,
                                             queue_state->key.topic),
                         .hint = "Start a broker that has a replica of the partition."});
    }
}

static void
publish_queue(QueueState *queue_state)
{
    Producer *producer = &queue_state->sender.producer;
    bool needs_recovery = queue_state->needs_refresh || !producer->is_recovered;

    pgstat_report_activity(STATE_RUNNING, psprintf("publishing to %s", queue_state->key.topic));
    queue_state->needs_refresh = false;
    if (queue_state->is_leader_missing)
        check_leaders(queue_state);
    if (queue_state->is_leader_missing)
        return;
    producer->connection = scheduler.connection;
    if (needs_recovery)
        recovery_resume_queue(producer, queue_state->key);
    if (!producer->is_recovered)
        return;

    int64 published_bytes = sender_publish_next_claim(&queue_state->sender, queue_state->key);

    if (published_bytes > 0)
        scheduler_stats.unvacuumed_bytes += published_bytes + CLAIM_OVERHEAD_BYTES;
    queue_state->is_failing = queue_state->is_leader_missing = false;
    queue_state->retry_at = 0;
    if (producer->client != NULL)
        refresh_update_interval(producer->client);
}

/*
 * A client must not be reused after an error, which may be from the producer or the metadata
 * client.
 */
static void
handle_queue_error(QueueState *queue_state, const ErrorData *error)
{
    transaction_abort();
    process_is_committing = false;
    producer_close(&queue_state->sender.producer);
    scheduler.metadata_client = NULL;
    MemoryContextReset(scheduler.metadata_context);
    if (error->sqlerrcode == ERRCODE_INTERVENTION_REQUIRED)
        queue_state->is_leader_missing = false;

    /* Keep a recorded missing leader as the reason, because it causes the later timeout. */
    if (!queue_state->is_leader_missing)
        record_failure(queue_state, error);
}

static void
serve_queue(QueueState *queue_state)
{
    MemoryContext previous_context = CurrentMemoryContext;
    MemoryContext context =
        AllocSetContextCreate(previous_context, "outbox queue", ALLOCSET_DEFAULT_SIZES);
    QueueState *outer_queue = scheduler.current_queue;

    close_excess_producers(queue_state);
    queue_state->is_active = true;
    scheduler.current_queue = queue_state;
    scheduler.nesting_depth++;
    MemoryContextSwitchTo(context);
    PG_TRY();
    {
        publish_queue(queue_state);
    }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);

        ErrorData *error = CopyErrorData();

        FlushErrorState();
        handle_queue_error(queue_state, error);
    }
    PG_END_TRY();
    MemoryContextSwitchTo(previous_context);
    MemoryContextDelete(context);
    scheduler.nesting_depth--;
    scheduler.current_queue = outer_queue;
    queue_state->is_active = false;
    queue_state->served_at = get_monotonic_time();
    record_heartbeat();
}

/*
 * An outer queue is suspended until its nested calls return. So a failing queue is nested only in
 * another failing queue, and may use only half of MAX_NESTING_DEPTH.
 */
static bool
can_serve_queue(const QueueState *queue_state, const PendingQueue *pending_queue)
{
    const QueueState *outer_queue = scheduler.current_queue;

    if (queue_state->is_active || !is_deadline_reached(queue_state->retry_at))
        return false;
    if (!pending_queue->is_failing)
        return scheduler.nesting_depth < MAX_NESTING_DEPTH;
    return outer_queue == NULL ||
           (outer_queue->is_failing && scheduler.nesting_depth < MAX_NESTING_DEPTH / 2);
}

static List *
list_pending_queues(void)
{
    record_heartbeat();
    transaction_begin();

    List *pending_queues = scheduler.fingerprint != NULL || can_run_publishers()
                               ? outbox_list_pending_queues(scheduler.server, scheduler.mapped_role)
                               : NIL;

    if (pending_queues != NIL && scheduler.current_queue == NULL)
        check_connection();
    transaction_commit();
    return pending_queues;
}

/* The list is read again on each call, because nested calls make it stale. */
bool
scheduler_serve_next_queue(void)
{
    List *pending_queues = list_pending_queues();
    const PendingQueue *next_pending_queue = NULL;
    QueueState *next_queue = NULL;

    for (int i = 0; i < list_length(pending_queues); i++)
    {
        const PendingQueue *pending_queue = list_nth(pending_queues, i);
        QueueState *queue_state = get_queue_state(pending_queue->topic);

        scheduler_stats.last_pending_at = get_monotonic_time();
        if (can_serve_queue(queue_state, pending_queue) &&
            (next_queue == NULL || queue_state->served_at < next_queue->served_at))
        {
            next_pending_queue = pending_queue;
            next_queue = queue_state;
        }
    }
    if (next_queue == NULL)
        return false;
    next_queue->is_failing = next_pending_queue->is_failing;
    next_queue->needs_refresh |= next_pending_queue->needs_recovery;
    serve_queue(next_queue);
    return true;
}

/*
 * Raises an error if queue_state suspends a healthy outer queue and has no leader or has timed out.
 * The retry is not nested in a healthy queue.
 */
static void
check_nested_wait(const QueueState *queue_state, long waited_ms)
{
    if (!queue_state->is_leader_missing && waited_ms < NESTED_WAIT_TIMEOUT_MS)
        return;
    for (int i = 0; i < list_length(scheduler.queues); i++)
    {
        const QueueState *other_queue = list_nth(scheduler.queues, i);

        if (other_queue != queue_state && other_queue->is_active && !other_queue->is_failing)
            ereport(ERROR, errcode(ERRCODE_CONNECTION_FAILURE),
                    errmsg("no response from the Kafka brokers for topic \"%s\" within %ld ms",
                           queue_state->key.topic, waited_ms),
                    errhint("Check that the leaders of the topic's partitions are running."));
    }
}

/* The producer_wait_hook. No database transaction is open while a producer waits. */
static void
serve_queues_during_wait(long waited_ms)
{
    QueueState *queue_state = scheduler.current_queue;

    if (!queue_state->is_failing && waited_ms < NESTING_DELAY_MS)
        return;

    MemoryContext context =
        AllocSetContextCreate(CurrentMemoryContext, "wait", ALLOCSET_DEFAULT_SIZES);
    MemoryContext previous_context = MemoryContextSwitchTo(context);

    if (waited_ms >= LEADER_CHECK_INTERVAL_MS &&
        is_older_than(queue_state->leaders_checked_at, LEADER_CHECK_INTERVAL_MS))
        check_leaders(queue_state);
    check_nested_wait(queue_state, waited_ms);
    scheduler_serve_next_queue();
    MemoryContextSwitchTo(previous_context);
    MemoryContextDelete(context);
}

bool
scheduler_refresh_next_queue(void)
{
    for (int i = 0; i < list_length(scheduler.queues); i++)
    {
        QueueState *queue_state = list_nth(scheduler.queues, i);

        if (!queue_state->needs_refresh || !is_deadline_reached(queue_state->retry_at))
            continue;
        transaction_begin();
        check_connection();
        transaction_commit();
        serve_queue(queue_state);
        return true;
    }
    return false;
}

void
scheduler_request_refresh(const char *topic_name)
{
    get_queue_state(topic_name)->needs_refresh = true;
}

void
scheduler_init(const char *server_name, Oid mapped_role)
{
    scheduler = (Scheduler){server_name, mapped_role, CurrentMemoryContext};
    scheduler.metadata_context =
        AllocSetContextCreate(scheduler.context, "metadata", ALLOCSET_SMALL_SIZES);
    producer_wait_hook = serve_queues_during_wait;
}
