/*
 * Builds the result rows of SQL functions. The installed SQL declarations may be from a different
 * version than this library, and returning a row of the wrong type would crash the server.
 */
#pragma once

#include "access/htup.h"
#include "access/tupdesc.h"
#include "fmgr.h"

/*
 * Returns the function's declared result type, cached in fn_extra. Raises an error unless its
 * column types are a prefix of the type_count entries of type_oids. A prefix is accepted because
 * new versions only append columns.
 */
TupleDesc result_get_row_type(FunctionCallInfo fcinfo, int type_count, const Oid *type_oids);

/* Builds a row from text_count nullable texts, and boolean_value if row_type has that column. */
HeapTuple result_build_text_row(TupleDesc row_type, const char *const *column_texts, int text_count,
                                bool boolean_value);
