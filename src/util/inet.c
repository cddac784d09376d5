#include "postgres.h"

#include <sys/socket.h>

#include "utils/inet.h"

#include "util/inet.h"
#include "compat.h"

Datum
make_inet_datum(const Address *address)
{
    inet *inet_value = palloc0(sizeof(inet));

    ip_family(inet_value) = address->length == IPV4_BYTES ? PGSQL_AF_INET : PGSQL_AF_INET6;
    ip_bits(inet_value) = address->length * BITS_PER_BYTE;
    memcpy(ip_addr(inet_value), address->bytes, address->length);
    SET_INET_VARSIZE(inet_value);
    return InetPGetDatum(inet_value);
}
