#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/builtins.h"

#include "util/result.h"
#include "enrich/web/url.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

PG_FUNCTION_INFO_V1(weblog_url_parts);

/* Terminates text at the first delimiter. Returns the remainder, or NULL if there is none. */
static char *
split_at_delimiter(char *text, char delimiter)
{
    char *cursor = strchr(text, delimiter);

    if (cursor != NULL)
        *cursor++ = '\0';
    return cursor;
}

static char *
copy_lowercase_string(const char *text, size_t text_length)
{
    char *lowercase_copy = pnstrdup(text, text_length);

    for (char *cursor = lowercase_copy; *cursor != '\0'; cursor++)
        *cursor = (char) pg_ascii_tolower(*cursor);
    return lowercase_copy;
}

static char *
extract_host(const char *authority, size_t authority_length)
{
    const char *userinfo_end = memrchr(authority, '@', authority_length);
    const char *host_start = userinfo_end ? userinfo_end + 1 : authority;
    char *host = copy_lowercase_string(host_start, authority + authority_length - host_start);
    char *host_end =
        host[0] == '[' && strchr(host, ']') ? strchr(host, ']') + 1 : host + strcspn(host, ":");

    /* Strip the trailing dot of a fully qualified domain name. */
    host_end[host_end > host && host_end[-1] == '.' ? -1 : 0] = '\0';
    return host[0] != '\0' ? host : NULL;
}

/* Returns 0 if url_text has no scheme. In "example.com:8080/a", the colon precedes a port. */
static size_t
get_scheme_length(const char *url_text)
{
    size_t scheme_length =
        strspn(url_text, LETTERS) > 0 ? strspn(url_text, LETTERS "0123456789+-.") : 0;

    return url_text[scheme_length] == ':' &&
                   (url_text[scheme_length + 1] < '0' || url_text[scheme_length + 1] > '9')
               ? scheme_length
               : 0;
}

/* A host is parsed only after a scheme, because the request target "//a/b" is a path. */
Url
url_split(char *url_text)
{
    Url url = {.path = url_text + strspn(url_text, " \t\r\n")};
    size_t scheme_length = get_scheme_length(url.path);

    for (char *path_end = url.path + strlen(url.path);
         path_end > url.path && strchr(" \t\r\n", path_end[-1]);)
        *--path_end = '\0';
    url.fragment = split_at_delimiter(url.path, '#');
    url.query = split_at_delimiter(url.path, '?');
    if (scheme_length > 0)
    {
        url.scheme = copy_lowercase_string(url.path, scheme_length);
        url.path += scheme_length + 1;
    }
    if (scheme_length > 0 && strncmp(url.path, "//", 2) == 0)
    {
        scheme_length = strcspn(url.path + 2, "/\\");
        url.host = extract_host(url.path + 2, scheme_length);
        url.path =
            url.path[2 + scheme_length] != '\0' ? url.path + 2 + scheme_length : pstrdup("/");
    }
    if (url.path[0] == '\0')
        url.path = NULL;
    return url;
}

static bool
is_asset(const char *url_path)
{
    static const char *const asset_extensions[] = {
        "js",   "css", "png", "jpg",  "svg",  "ico", "gif", "jpeg", "webp", "woff2", "woff", "avif",
        "apng", "bmp", "tif", "tiff", "heic", "jxl", "mjs", "cjs",  "wasm", "ttf",   "otf",  "eot"};
    const char *last_segment =
        url_path && strrchr(url_path, '/') ? strrchr(url_path, '/') : url_path;
    char *file_name = last_segment ? pnstrdup(last_segment, strcspn(last_segment, ";")) : NULL;
    const char *last_dot = file_name ? strrchr(file_name, '.') : NULL;

    for (int i = 0; last_dot != NULL && i < lengthof(asset_extensions); i++)
        if (pg_strcasecmp(last_dot + 1, asset_extensions[i]) == 0)
            return true;
    return false;
}

Datum
weblog_url_parts(PG_FUNCTION_ARGS)
{
    static const Oid column_types[] = {TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, BOOLOID};
    TupleDesc row_type = result_get_row_type(fcinfo, lengthof(column_types), column_types);
    Url url = url_split(text_to_cstring(PG_GETARG_TEXT_PP(0)));
    const char *column_texts[] = {url.scheme, url.host, url.path, url.query, url.fragment};

    return HeapTupleGetDatum(
        result_build_text_row(row_type, column_texts, lengthof(column_texts), is_asset(url.path)));
}
