/*
 * Prevents a topic table's definition from changing while a batch is in use.
 *
 * A batch contains Datums of the types that the columns had at conversion time. If the type of a
 * column or of a composite's attribute changed afterwards, the executor would misinterpret them.
 */
#pragma once

#include "lib/stringinfo.h"

#include "fdw/table.h"

/*
 * Appends to description a fingerprint of everything that affects how table's messages are
 * converted. Adds the OIDs of the table and of its composite types to *relations; locking those
 * blocks DDL in other sessions.
 */
void table_definition_describe(StringInfo description, const TopicTable *table, List **relations);

/*
 * Opens the same relations, appends them to pinned and returns that list. A lock does not block DDL
 * in the current session, but PostgreSQL rejects ALTER on an open relation. The caller must unpin
 * them before the transaction ends.
 */
List *table_definition_pin(const TopicTable *table, List *pinned_relations);
void table_definition_unpin(List *pinned_relations);
