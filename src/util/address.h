/* Parses client IP addresses from access logs and proxy headers. Thread-safe. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define IPV4_BYTES 4
#define IPV6_BYTES 16

typedef struct Address
{
    uint8_t bytes[IPV6_BYTES];
    int length; /* IPV4_BYTES or IPV6_BYTES */
} Address;

/*
 * Parses an IPv4 or IPv6 address, with optional quotes, brackets, port or zone, or the client
 * address of an X-Forwarded-For or Forwarded header. Returns false if text is invalid.
 */
bool address_parse(const char *text, size_t text_length, Address *address);

/* byte_count is IPV4_BYTES or IPV6_BYTES. An IPv4-mapped IPv6 address is converted to IPv4. */
Address make_address(const uint8_t *address_bytes, int byte_count);
