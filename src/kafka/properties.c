#include "postgres.h"

#include <librdkafka/rdkafka.h>

#include "util/text.h"
#include "kafka/properties.h"

#define MIN_IDLE_TIMEOUT_MS 5000
#define BLANKS " \t"
#define SEPARATORS ",; \t\r\n"

/*
 * An allow-list, because other properties load libraries, run commands, read files, hold secrets
 * or would break exactly-once, and each release of librdkafka adds more.
 */
static const char *const allowed_properties[] = {"batch.num.messages",
                                                 "batch.size",
                                                 "broker.address.family",
                                                 "broker.address.ttl",
                                                 "check.crcs",
                                                 "client.id",
                                                 "client.rack",
                                                 "compression.codec",
                                                 "compression.level",
                                                 "compression.type",
                                                 "connections.max.idle.ms",
                                                 "enable.ssl.certificate.verification",
                                                 "fetch.max.bytes",
                                                 "fetch.min.bytes",
                                                 "fetch.wait.max.ms",
                                                 "linger.ms",
                                                 "max.partition.fetch.bytes",
                                                 "message.max.bytes",
                                                 "metadata.max.age.ms",
                                                 "queued.max.messages.kbytes",
                                                 "queued.min.messages",
                                                 "reconnect.backoff.max.ms",
                                                 "reconnect.backoff.ms",
                                                 "socket.connection.setup.timeout.ms",
                                                 "socket.keepalive.enable",
                                                 "socket.receive.buffer.bytes",
                                                 "socket.send.buffer.bytes",
                                                 "socket.timeout.ms",
                                                 "ssl.cipher.suites",
                                                 "ssl.curves.list",
                                                 "ssl.endpoint.identification.algorithm",
                                                 "topic.metadata.refresh.interval.ms",
                                                 "transaction.timeout.ms"};

List *
property_add(List *properties, const char *property_name, const char *property_value)
{
    if (!is_nonempty(property_value))
        return properties;

    Property *property = palloc(sizeof(Property));

    *property = (Property){property_name, property_value};
    return lappend(properties, property);
}

const char *
property_get(List *properties, const char *property_name)
{
    for (int i = list_length(properties) - 1; i >= 0; i--)
        if (strcmp(((Property *) list_nth(properties, i))->name, property_name) == 0)
            return ((Property *) list_nth(properties, i))->value;
    return NULL;
}

static char *
validate_property_name(const char *property_name)
{
    StringInfoData supported_names;

    initStringInfo(&supported_names);
    for (int i = 0; i < lengthof(allowed_properties); i++)
    {
        if (strcmp(property_name, allowed_properties[i]) == 0)
            return NULL;
        append_list_item(&supported_names, allowed_properties[i]);
    }
    return psprintf("Property \"%s\" cannot be set. Valid properties are %s.", property_name,
                    supported_names.data);
}

static char *
validate_property_value(const char *property_name, const char *property_value)
{
    char error_message[256];
    rd_kafka_conf_t *configuration = rd_kafka_conf_new();
    rd_kafka_conf_res_t conf_result = rd_kafka_conf_set(
        configuration, property_name, property_value, error_message, sizeof error_message);

    rd_kafka_conf_destroy(configuration);
    return conf_result == RD_KAFKA_CONF_OK ? NULL : psprintf("%s.", error_message);
}

static char *
read_token(const char **cursor, const char *delimiters)
{
    size_t token_length = strcspn(*cursor, delimiters);

    *cursor += token_length;
    return pnstrdup(*cursor - token_length, token_length);
}

char *
properties_parse(const char *properties_text, List **properties)
{
    *properties = NIL;
    while (*(properties_text += strspn(properties_text, SEPARATORS)) != '\0')
    {
        char *property_name = read_token(&properties_text, "=" SEPARATORS);

        properties_text += strspn(properties_text, BLANKS);
        if (*properties_text != '=')
            return "Write the properties as name=value, separated by commas.";
        properties_text += 1 + strspn(properties_text + 1, BLANKS);

        char *property_value = read_token(&properties_text, SEPARATORS);
        char *error_message = validate_property_name(property_name);

        if (error_message != NULL ||
            (error_message = validate_property_value(property_name, property_value)) != NULL)
            return error_message;
        *properties = property_add(*properties, property_name, property_value);
    }
    return NULL;
}

double
property_get_number(List *properties, const char *property_name, double default_value)
{
    const char *property_value = property_get(properties, property_name);

    return property_value ? strtod(property_value, NULL) : default_value;
}

List *
property_add_number(List *properties, const char *property_name, double property_value)
{
    return property_add(properties, property_name, psprintf("%d", (int) property_value));
}

/* The rules are those of rd_kafka_conf_finalize. */
List *
properties_reconcile(List *properties)
{
    double initial_backoff_ms = property_get_number(properties, "reconnect.backoff.ms", 100);
    double fetch_wait_ms = property_get_number(properties, "fetch.wait.max.ms", 0);
    double idle_timeout_ms = property_get_number(properties, "connections.max.idle.ms", 0);
    double transaction_timeout_ms =
        property_get_number(properties, "transaction.timeout.ms", 60000);

    /* The idle timeout must exceed the delay between opening a client and its first request. */
    if (idle_timeout_ms > 0 && idle_timeout_ms < MIN_IDLE_TIMEOUT_MS)
        properties =
            property_add_number(properties, "connections.max.idle.ms", MIN_IDLE_TIMEOUT_MS);
    if (initial_backoff_ms > property_get_number(properties, "reconnect.backoff.max.ms", 0))
        properties =
            property_add_number(properties, "reconnect.backoff.max.ms", initial_backoff_ms);

    /* socket.timeout.ms must exceed fetch.wait.max.ms, or an empty fetch would time out. */
    if (property_get(properties, "transactional.id") == NULL)
        return property_add_number(
            properties, "socket.timeout.ms",
            Min(Max(property_get_number(properties, "socket.timeout.ms", 60000),
                    fetch_wait_ms + 1000),
                300000));
    if (property_get_number(properties, "socket.timeout.ms", 0) > transaction_timeout_ms)
        properties = property_add_number(properties, "socket.timeout.ms", transaction_timeout_ms);
    if (property_get_number(properties, "linger.ms", 0) > transaction_timeout_ms / 2)
        properties = property_add_number(properties, "linger.ms", transaction_timeout_ms / 2);
    return properties;
}
