/*
 * User agent parsing. user_agent.c has the SQL function and its cache, user_agent_rules.c
 * identifies the browser and operating system with the rules of uap-core, and user_agent_device.c
 * detects bots and the device type.
 */
#pragma once

#include "nodes/pg_list.h"

#include "enrich/web/pattern.h"

/* The family, and up to four parts of its version. */
#define MAX_RULE_PARTS 5

typedef struct Rule
{
    Pattern *pattern;
    const char *
        replacements[MAX_RULE_PARTS]; /* may contain $1 to $9; NULL means capture group index + 1 */
    int part_count;
} Rule;

typedef struct Rules
{
    List *browsers;
    List *operating_systems;
} Rules;

typedef struct Product
{
    const char *family;
    const char *version; /* or NULL */
} Product;

#define RULES_HINT                                                                                 \
    "Install the package uap-core, or set weblog_ingest.user_agent_rules to the path of the "      \
    "regexes.yaml of the uap-core project."

/*
 * Reads uap-core's regexes.yaml at path into the current memory context. Raises an error if the
 * file is unreadable or invalid.
 */
Rules rules_read_file(const char *path);

/* Returns the product of the first rule that matches user_agent, or the family "Other" if none
 * does. */
Product rules_match_product(List *rules, Bytes user_agent);

typedef struct ClientClass
{
    const char *device;
    bool is_bot;
} ClientClass;

/* Classifies user_agent. browser_family is the family returned by rules_match_product. */
ClientClass classify_user_agent(Bytes user_agent, const char *browser_family);

void user_agent_define_settings(void);
