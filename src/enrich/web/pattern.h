/* A wrapper of PCRE2 that matches untrusted text in bounded time. */
#pragma once

#include "util/message.h"

typedef struct Pattern Pattern;

/*
 * Compiles expression in the current memory context. If it is invalid, returns NULL and sets
 * *error_message.
 */
Pattern *pattern_compile(const char *expression, bool ignore_case, const char **error_message);

/* Returns false also if matching exceeds the PCRE2 match limit. */
bool pattern_matches(const Pattern *pattern, Bytes subject_text);

/*
 * Returns a capture group of the last pattern_matches call, which must have had the same
 * subject_text. data is NULL if the group is unset.
 */
Bytes pattern_get_group(Bytes subject_text, int group_number);
