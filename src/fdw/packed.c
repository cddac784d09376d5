#include "postgres.h"

#include "libpq/pqformat.h"
#include "nodes/pg_list.h"

#include "fdw/packed.h"

static void
pack_bytes(StringInfo buffer, Bytes bytes)
{
    pq_sendint32(buffer, bytes.data ? bytes.length : -1);
    if (bytes.data != NULL)
        appendBinaryStringInfo(buffer, bytes.data, bytes.length);
}

void
pack_message(StringInfo buffer, const Message *message)
{
    Header *headers = NULL;
    int header_count = message_get_headers(message, &headers);

    pq_sendint32(buffer, message->partition);
    pq_sendint64(buffer, message->timestamp);
    pack_bytes(buffer, message->key);
    pack_bytes(buffer, message->value);
    pq_sendint32(buffer, header_count);
    for (int i = 0; i < header_count; i++)
    {
        pack_bytes(buffer, (Bytes){headers[i].name, (int) strlen(headers[i].name) + 1});
        pack_bytes(buffer, headers[i].value);
    }
}

static Bytes
unpack_bytes(StringInfo packed_messages)
{
    int32 byte_count = (int32) pq_getmsgint(packed_messages, 4);

    return byte_count < 0 ? (Bytes){0}
                          : (Bytes){pq_getmsgbytes(packed_messages, byte_count), byte_count};
}

static int
load_headers(const Message *message, Header **headers)
{
    List *header_list = message->origin;

    *headers = palloc(list_length(header_list) * sizeof(Header));
    for (int i = 0; i < list_length(header_list); i++)
        (*headers)[i] = *(Header *) list_nth(header_list, i);
    return list_length(header_list);
}

bool
unpack_message(StringInfo packed_messages, Message *message)
{
    if (packed_messages->cursor == packed_messages->len)
        return false;
    *message = (Message){.partition = (int32) pq_getmsgint(packed_messages, 4)};
    message->timestamp = pq_getmsgint64(packed_messages);
    message->key = unpack_bytes(packed_messages);
    message->value = unpack_bytes(packed_messages);
    for (int header_count = (int) pq_getmsgint(packed_messages, 4); header_count > 0;
         header_count--)
    {
        Header *header = palloc(sizeof(Header));
        Bytes header_name = unpack_bytes(packed_messages);

        *header = (Header){pnstrdup(header_name.data ? header_name.data : "", header_name.length),
                           unpack_bytes(packed_messages)};
        message->origin = lappend(message->origin, header);
        message->load_headers = load_headers;
    }
    return true;
}
