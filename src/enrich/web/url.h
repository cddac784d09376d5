/*
 * Parses the URLs in access logs, which are either a path with a query string or an absolute URL.
 */
#pragma once

/* A part that is absent is NULL. The scheme and the host are in lower case. */
typedef struct Url
{
    char *scheme;
    char *host; /* without userinfo or port */
    char *path;
    char *query;
    char *fragment;
} Url;

/* Splits url_text into its components, modifying it in place. Accepts any input. */
Url url_split(char *url_text);
