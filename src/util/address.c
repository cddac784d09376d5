#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

#include "util/address.h"

#define IPV6_GROUPS 8

typedef struct Span
{
    const char *start;
    const char *end;
} Span;

static const char *
find_char(Span span, char character)
{
    return memchr(span.start, character, span.end - span.start);
}

static Span
get_span_before(Span span, char delimiter)
{
    const char *cursor = find_char(span, delimiter);

    return (Span){span.start, cursor ? cursor : span.end};
}

static bool
is_padding(char character)
{
    return character == ' ' || character == '\t' || character == '\r' || character == '\n' ||
           character == '"';
}

static Span
trim_span(Span span)
{
    while (span.start < span.end && is_padding(span.start[0]))
        span.start++;
    while (span.start < span.end && is_padding(span.end[-1]))
        span.end--;
    return span;
}

/* Returns the "for=" value of an element of a Forwarded header (RFC 7239), or else
 * forwarded_element. */
static Span
extract_forwarded_for(Span forwarded_element)
{
    for (Span unparsed_pairs = forwarded_element; unparsed_pairs.start < unparsed_pairs.end;)
    {
        Span parameter_pair = get_span_before(unparsed_pairs, ';');
        Span trimmed_pair = trim_span(parameter_pair);

        if (trimmed_pair.end - trimmed_pair.start > 4 &&
            strncasecmp(trimmed_pair.start, "for=", 4) == 0)
            return trim_span((Span){trimmed_pair.start + 4, trimmed_pair.end});
        if (parameter_pair.end == unparsed_pairs.end)
            break;
        unparsed_pairs.start = parameter_pair.end + 1;
    }
    return forwarded_element;
}

/* Returns true if span is empty, or is a colon followed by a port number. */
static bool
is_port_suffix(Span span)
{
    int port_number = 0;

    if (span.start == span.end)
        return true;
    if (span.start[0] != ':' || span.end - span.start < 2 || span.end - span.start > 6)
        return false;
    for (const char *cursor = span.start + 1; cursor < span.end; cursor++)
    {
        if (*cursor < '0' || *cursor > '9')
            return false;
        port_number = port_number * 10 + (*cursor - '0');
    }
    return port_number <= UINT16_MAX;
}

/* Unlike getaddrinfo, inet_pton rejects abbreviated, octal and hexadecimal IPv4 notation. */
static bool
parse_host(Span host, int address_family, Address *address)
{
    char host_text[INET6_ADDRSTRLEN];
    uint8_t address_bytes[IPV6_BYTES];
    size_t host_length = host.end - host.start;

    if (host_length >= sizeof host_text || find_char(host, '\0'))
        return false;
    memcpy(host_text, host.start, host_length);
    host_text[host_length] = '\0';
    if (inet_pton(address_family, host_text, address_bytes) != 1)
        return false;
    *address = make_address(address_bytes, address_family == AF_INET ? IPV4_BYTES : IPV6_BYTES);
    return true;
}

static bool
parse_ipv6(Span host, Address *address)
{
    return parse_host(get_span_before(host, '%'), AF_INET6, address);
}

/*
 * Returns the start of the port suffix of an address without brackets, or span.end. A port is
 * recognized after dotted notation, and after eight IPv6 groups if it has five digits.
 */
static const char *
find_unbracketed_port(Span span)
{
    const char *first_dot = find_char(span, '.');
    const char *cursor = span.start;

    if (first_dot != NULL)
        return get_span_before((Span){first_dot, span.end}, ':').end;
    for (int group_count = 0; group_count < IPV6_GROUPS && cursor < span.end; group_count++)
        cursor = get_span_before((Span){cursor + 1, span.end}, ':').end;
    return span.end - cursor > (int) strlen(":ffff") ? cursor : span.end;
}

/* Removes the "/32" or "/128" that PostgreSQL's cast from inet to text appends. */
static Span
strip_host_mask(Span span)
{
    const char *slash = find_char(span, '/');

    if (slash == NULL)
        return span;

    const char *host_mask = find_char(span, ':') ? "/128" : "/32";
    bool is_host = span.end - slash == (int) strlen(host_mask) &&
                   memcmp(slash, host_mask, strlen(host_mask)) == 0;

    return is_host ? (Span){span.start, slash} : span;
}

static bool
parse_endpoint(Span span, Address *address)
{
    if (span.start < span.end && span.start[0] == '[')
    {
        const char *closing_bracket = find_char(span, ']');

        if (closing_bracket == NULL || !is_port_suffix((Span){closing_bracket + 1, span.end}))
            return false;
        Span host = {span.start + 1, closing_bracket};
        return parse_ipv6(host, address) || parse_host(host, AF_INET, address);
    }

    const char *first_colon = find_char(span, ':');
    const char *port_start = find_unbracketed_port(span);
    Span host = {span.start, port_start};

    if (!is_port_suffix((Span){port_start, span.end}))
        return false;
    return first_colon && first_colon < port_start ? parse_ipv6(host, address)
                                                   : parse_host(host, AF_INET, address);
}

bool
address_parse(const char *text, size_t text_length, Address *address)
{
    bool is_json_list =
        text_length > 2 && text[0] == '[' && text[1] == '"' && text[text_length - 1] == ']';

    Span unparsed_list = {text + is_json_list, text + text_length - is_json_list};

    /* The client is the first element of a forwarded list that is not "unknown". */
    for (;;)
    {
        Span list_element = get_span_before(unparsed_list, ',');
        Span endpoint = trim_span(list_element);

        if (find_char(endpoint, '=') != NULL)
            endpoint = extract_forwarded_for(endpoint);
        if (list_element.end == unparsed_list.end || endpoint.end - endpoint.start != 7 ||
            strncasecmp(endpoint.start, "unknown", 7) != 0)
            return parse_endpoint(strip_host_mask(endpoint), address);
        unparsed_list.start = list_element.end + 1;
    }
}

Address
make_address(const uint8_t *address_bytes, int byte_count)
{
    static const uint8_t ipv4_mapped_prefix[IPV6_BYTES - IPV4_BYTES] = {[10] = 0xff, [11] = 0xff};
    Address address = {.length = byte_count};

    if (byte_count == IPV6_BYTES &&
        memcmp(address_bytes, ipv4_mapped_prefix, sizeof ipv4_mapped_prefix) == 0)
    {
        address_bytes += sizeof ipv4_mapped_prefix;
        address.length = IPV4_BYTES;
    }
    memcpy(address.bytes, address_bytes, address.length);
    return address;
}
