#include "postgres.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <unistd.h>

#include "storage/ipc.h"

#include "kafka/exit_guard.h"

/* OPENSSL_INIT_LOAD_CRYPTO_STRINGS. With no option, OPENSSL_init_crypto() returns early. */
#define LOAD_CRYPTO_STRINGS 0x2

static atomic_int open_client_count;

/* After a direct call of exit(), PostgreSQL's own atexit handler still has to run its callbacks. */
static void
skip_library_cleanup(int exit_code, void *unused)
{
    if (atomic_load(&open_client_count) == 0 || !proc_exit_inprogress)
        return;
    (void) fflush(NULL);
    _exit(exit_code);
}

/* The symbol is resolved as librdkafka resolves it, and is absent in a build without TLS. */
static void
register_openssl_cleanup(void)
{
    int (*init_crypto)(uint64_t, const void *) = dlsym(RTLD_DEFAULT, "OPENSSL_init_crypto");

    if (init_crypto != NULL)
        init_crypto(LOAD_CRYPTO_STRINGS, NULL);
}

/* Handlers run in reverse order of registration, so OpenSSL has to register first. */
void
exit_guard_init(void)
{
    register_openssl_cleanup();
    if (on_exit(skip_library_cleanup, NULL) != 0)
        ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY),
                errmsg("could not register the on_exit handler for Kafka clients"));
}

void
exit_guard_add_client(void)
{
    atomic_fetch_add(&open_client_count, 1);
}

void
exit_guard_remove_client(void)
{
    atomic_fetch_sub(&open_client_count, 1);
}
