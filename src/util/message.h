/* The Kafka message type shared by all layers. A Message does not own the memory it points to. */
#pragma once

#include <stdint.h>

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define NO_PARTITION (-1)
#define NO_TIMESTAMP (-1)

typedef struct Bytes
{
    const char *data; /* NULL for a Kafka null, which is distinct from an empty value */
    int32_t length;
} Bytes;

typedef struct Header
{
    const char *name;
    Bytes value;
} Header;

typedef struct Message
{
    const char *topic;
    int32_t partition;
    int32_t index; /* index of the partition in the reader's assignment */
    int64_t offset;
    int64_t timestamp; /* milliseconds since 1970 */
    Bytes key;
    Bytes value;
    int32_t header_bytes; /* total size of the headers of a fetched message */

    /* Loads the headers from origin on demand, because few queries read them. Returns the count. */
    int (*load_headers)(const struct Message *message, Header **headers);
    void *origin;
} Message;

/* Sets *headers and returns the header count. */
static inline int
message_get_headers(const Message *message, Header **headers)
{
    return message->load_headers ? message->load_headers(message, headers) : 0;
}

static inline int64_t
message_get_size(const Message *message)
{
    return (int64_t) message->key.length + message->value.length + message->header_bytes;
}
