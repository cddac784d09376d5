#include "postgres.h"

#include "catalog/query.h"
#include "catalog/unpublished.h"

void
unpublished_insert_messages(QueueKey key, const List *messages)
{
    Rowset rowset = {0};

    for (int i = 0; i < list_length(messages); i++)
    {
        const UnpublishedMessage *unpublished_message = list_nth(messages, i);
        const Message *message = &unpublished_message->message;

        rowset_add_row(&rowset, ARGS(make_text_arg(unpublished_message->pipeline),
                                     set_null_if(message->partition == NO_PARTITION,
                                                 make_int32_arg(message->partition)),
                                     MESSAGE_ARGS(message),
                                     make_text_arg(unpublished_message->rejection_reason)));
    }
    catalog_execute_for_rowset(
        "INSERT INTO weblog_ingest.unpublished"
        " (server, topic, pipeline, partition, \"timestamp\", key, headers, payload, error)"
        " SELECT $1, $2, * FROM unnest($3, $4, $5, $6, $7, $8, $9)",
        &rowset, ARGS(make_text_arg(key.server), make_text_arg(key.topic)));
}
