#include "postgres.h"

#include "common/hashfn.h"
#include "lib/stringinfo.h"

#include "kafka/producer.h"
#include "publisher/checkpoint.h"
#include "publisher/published_offsets.h"

/* offset.metadata.max.bytes is 4096 by default, and a page can exceed this by one entry. */
#define MAX_PAGE_BYTES 3900

typedef struct PartitionOffset
{
    uint64 topic;
    int32 partition;
    int64 epoch;
    int64 offset;
} PartitionOffset;

PublishedOffsets *
published_offsets_create(const char *pipeline_id)
{
    PublishedOffsets *published_offsets = palloc0(sizeof(PublishedOffsets));

    published_offsets->pipeline_id = pipeline_id;
    return published_offsets;
}

static PartitionOffset
make_offset_entry(TopicPartition partition, int64 epoch, int64 offset)
{
    return (PartitionOffset){hash_bytes_extended((const unsigned char *) partition.topic,
                                                 (int) strlen(partition.topic), 0),
                             partition.partition, epoch, offset};
}

static PartitionOffset *
find_offset_entry(PublishedOffsets *published_offsets, PartitionOffset search_key)
{
    int entry_count = list_length(published_offsets->entries);

    for (int probe_distance = 1; probe_distance <= entry_count; probe_distance++)
    {
        int entry_index = (published_offsets->last_found_index + probe_distance) % entry_count;
        PartitionOffset *offset_entry = list_nth(published_offsets->entries, entry_index);

        if (offset_entry->topic == search_key.topic &&
            offset_entry->partition == search_key.partition)
        {
            published_offsets->last_found_index = entry_index;
            return offset_entry;
        }
    }
    return NULL;
}

/* A database that was restored to before a seek continues in the higher epoch that Kafka has. */
static void
add_offset_entry(PublishedOffsets *published_offsets, PartitionOffset new_entry)
{
    PartitionOffset *offset_entry = find_offset_entry(published_offsets, new_entry);

    if (offset_entry == NULL)
        published_offsets->entries =
            lappend(published_offsets->entries,
                    memcpy(palloc(sizeof new_entry), &new_entry, sizeof new_entry));
    else if (new_entry.epoch > offset_entry->epoch)
        *offset_entry = new_entry;
    else
        offset_entry->offset = Max(offset_entry->offset, new_entry.offset);
}

void
published_offsets_advance(PublishedOffsets *published_offsets, TopicPartition partition,
                          int64 epoch, int64 offset)
{
    add_offset_entry(published_offsets, make_offset_entry(partition, epoch, offset));
}

void
published_offsets_merge(PublishedOffsets *published_offsets, const PublishedOffsets *other_offsets)
{
    for (int i = 0; i < list_length(other_offsets->entries); i++)
        add_offset_entry(published_offsets,
                         *(PartitionOffset *) list_nth(other_offsets->entries, i));
}

static int64
get_entry_offset(PublishedOffsets *published_offsets, PartitionOffset search_key)
{
    const PartitionOffset *offset_entry = find_offset_entry(published_offsets, search_key);

    return offset_entry != NULL && offset_entry->epoch >= search_key.epoch ? offset_entry->offset
                                                                           : 0;
}

int64
published_offsets_get(PublishedOffsets *published_offsets, TopicPartition partition, int64 epoch)
{
    return get_entry_offset(published_offsets, make_offset_entry(partition, epoch, 0));
}

bool
published_offsets_cover(PublishedOffsets *published_offsets, const PublishedOffsets *other_offsets)
{
    for (int i = 0; i < list_length(other_offsets->entries); i++)
    {
        const PartitionOffset *offset_entry = list_nth(other_offsets->entries, i);

        if (get_entry_offset(published_offsets, *offset_entry) < offset_entry->offset)
            return false;
    }
    return other_offsets->entries != NIL;
}

bool
published_offsets_exceed(PublishedOffsets *published_offsets, const PublishedOffsets *other_offsets)
{
    for (int i = 0; i < list_length(other_offsets->entries); i++)
    {
        const PartitionOffset *offset_entry = list_nth(other_offsets->entries, i);

        if (get_entry_offset(published_offsets, *offset_entry) > offset_entry->offset)
            return true;
    }
    return false;
}

[[noreturn]] static void
report_invalid_text(const PublishedOffsets *published_offsets)
{
    ereport(
        ERROR, errcode(ERRCODE_DATA_CORRUPTED),
        errmsg("invalid published offsets for pipeline ID \"%s\"", published_offsets->pipeline_id));
    pg_unreachable();
}

static uint64
parse_number(const PublishedOffsets *published_offsets, const char **cursor, char separator,
             int radix)
{
    char *number_end;

    if (**cursor != separator)
        report_invalid_text(published_offsets);

    uint64 parsed_number = strtoull(*cursor + 1, &number_end, radix);

    *cursor = number_end;
    return parsed_number;
}

/*
 * Adds the entries of offsets_text to published_offsets, and returns the header, the text before
 * the first space.
 */
static char *
parse_offset_entries(PublishedOffsets *published_offsets, const char *offsets_text)
{
    const char *cursor = offsets_text + strcspn(offsets_text, " ");
    char *header_text = pnstrdup(offsets_text, cursor - offsets_text);

    while (*cursor != '\0')
    {
        PartitionOffset offset_entry = {parse_number(published_offsets, &cursor, ' ', 16)};

        offset_entry.partition = (int32) parse_number(published_offsets, &cursor, ':', 10);
        offset_entry.epoch = (int64) parse_number(published_offsets, &cursor, ':', 10);
        offset_entry.offset = (int64) parse_number(published_offsets, &cursor, ':', 10);
        add_offset_entry(published_offsets, offset_entry);
    }
    return header_text;
}

PublishedOffsets *
published_offsets_parse(const char *offsets_text)
{
    PublishedOffsets *published_offsets =
        published_offsets_create(pnstrdup(offsets_text, strcspn(offsets_text, " ")));

    parse_offset_entries(published_offsets, offsets_text);
    return published_offsets;
}

/*
 * Formats header_text and the entries from *next_entry_index until max_length is reached, and
 * advances *next_entry_index.
 */
static char *
format_offset_entries(const PublishedOffsets *published_offsets, const char *header_text,
                      int *next_entry_index, int max_length)
{
    StringInfoData offsets_text;

    initStringInfo(&offsets_text);
    appendStringInfoString(&offsets_text, header_text);
    while (*next_entry_index < list_length(published_offsets->entries) &&
           offsets_text.len < max_length)
    {
        const PartitionOffset *offset_entry =
            list_nth(published_offsets->entries, (*next_entry_index)++);

        appendStringInfo(&offsets_text, " %llx:%d:%lld:%lld",
                         (unsigned long long) offset_entry->topic, offset_entry->partition,
                         (long long) offset_entry->epoch, (long long) offset_entry->offset);
    }
    return offsets_text.data;
}

char *
published_offsets_format(const PublishedOffsets *published_offsets)
{
    int entry_index = 0;

    return format_offset_entries(published_offsets, published_offsets->pipeline_id, &entry_index,
                                 PG_INT32_MAX);
}

static char *
make_page_group_name(const char *id_prefix, const char *pipeline_id, int page_index)
{
    return psprintf("%s%s-published-%d", id_prefix, pipeline_id, page_index);
}

/* The group offset of each page is the page count. */
PublishedOffsets *
published_offsets_read(const Connection *connection, const char *id_prefix, const char *pipeline_id,
                       const char *topic_name, char **writer_identity)
{
    PublishedOffsets *published_offsets = published_offsets_create(pipeline_id);
    int64 page_count = 1;

    for (int page_index = 0; page_index < page_count; page_index++)
    {
        GroupOffset group_offset = checkpoint_read(
            connection, make_page_group_name(id_prefix, pipeline_id, page_index), topic_name);

        if (group_offset.offset == NO_OFFSET)
            return NULL;
        page_count = Max(page_count, group_offset.offset);
        *writer_identity = parse_offset_entries(published_offsets, group_offset.metadata);
    }
    return published_offsets;
}

void
published_offsets_send(Client *producer, const PublishedOffsets *published_offsets,
                       const char *writer_identity)
{
    List *page_texts = NIL;

    for (int entry_index = 0; entry_index < list_length(published_offsets->entries);)
        page_texts = lappend(page_texts, format_offset_entries(published_offsets, writer_identity,
                                                               &entry_index, MAX_PAGE_BYTES));
    for (int page_index = 0; page_index < list_length(page_texts); page_index++)
        producer_send_offset(
            producer,
            make_page_group_name(kafka_id_prefix, published_offsets->pipeline_id, page_index),
            list_length(page_texts), list_nth(page_texts, page_index));
}
