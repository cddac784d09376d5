/*
 * INSERT and COPY into a topic table. Rows are encoded as messages and passed to an InsertSink;
 * this module does not connect to Kafka.
 */
#pragma once

#include "foreign/fdwapi.h"
#include "lib/stringinfo.h"

typedef struct Destination
{
    Oid server_id;
    Oid mapped_role; /* role whose user mapping has the credentials, or InvalidOid */
    const char *topic;
} Destination;

/* Both callbacks run in the inserting transaction. */
typedef struct InsertSink
{
    /* Called before a statement writes to destination, even if it then inserts no rows. */
    void (*open)(const Destination *destination);

    /* Receives message_count messages in the format of packed.h. */
    void (*append)(const Destination *destination, StringInfo packed, int message_count);
} InsertSink;

void insert_set_sink(InsertSink new_sink);
void insert_add_routines(FdwRoutine *routines);
