/* The table weblog_ingest.unpublished, which stores the messages that Kafka has rejected. */
#pragma once

#include "util/message.h"
#include "catalog/outbox.h"

typedef struct UnpublishedMessage
{
    const char *pipeline; /* NULL for an INSERT outside a pipeline */
    Message message;
    const char *rejection_reason;
} UnpublishedMessage;

/* messages is a list of UnpublishedMessage, and may be empty. */
void unpublished_insert_messages(QueueKey key, const List *messages);
