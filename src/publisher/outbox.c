#include "postgres.h"

#include "foreign/foreign.h"

#include "catalog/outbox_marks.h"
#include "catalog/version.h"
#include "executor/pipeline_query.h"
#include "launcher/wake.h"
#include "publisher/checkpoint.h"
#include "publisher/outbox.h"

int64 outbox_appended_bytes;

int64
outbox_append(const Destination *destination, StringInfo packed_messages, int message_count)
{
    /* This lock prevents a rename of the server until the transaction ends. */
    outbox_lock_table(RowExclusiveLock);

    const char *server_name = GetForeignServer(destination->server_id)->servername;
    JobKey publisher_key = make_publisher_key(server_name, destination->mapped_role);
    QueueKey key = {server_name, destination->mapped_role, destination->topic};
    int64 row_id = outbox_insert_row(key, running_pipeline ? running_pipeline->name : NULL,
                                     packed_messages, message_count);

    outbox_appended_bytes += packed_messages->len;
    wake_publisher_at_commit(&publisher_key);
    return row_id;
}

static void
open_destination(const Destination *destination)
{
    require_extension_version();
}

static void
append_to_destination(const Destination *destination, StringInfo packed_messages, int message_count)
{
    outbox_append(destination, packed_messages, message_count);
}

void
outbox_init(void)
{
    insert_set_sink((InsertSink){open_destination, append_to_destination});
}

void
outbox_rename_server(const char *old_name, const char *new_name)
{
    require_extension_version();
    outbox_lock_table(ShareRowExclusiveLock);

    /* Checkpoint names derive from the server name, and 0.1.0 did not store them. */
    List *checkpoints = outbox_marks_list_unnamed_checkpoints(old_name);

    for (int i = 0; i < list_length(checkpoints); i++)
    {
        const UnnamedCheckpoint *checkpoint = list_nth(checkpoints, i);
        const char *checkpoint_name = checkpoint_make_name(
            DEFAULT_ID_PREFIX, checkpoint->writer_identity, old_name, checkpoint->mapped_role);

        outbox_marks_store_checkpoint_name(old_name, checkpoint, checkpoint_name);
    }
    outbox_marks_rename_server(old_name, new_name);
    wake_launcher_at_commit();
}
