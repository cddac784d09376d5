/*
 * Lets a process exit while librdkafka's threads are running.
 *
 * Destroying a handle can block without a timeout, so an exit does not wait for it. But OpenSSL's
 * atexit handler and the destructors of shared libraries free state that those threads use, and a
 * segmentation fault would restart the whole server. So a process with an open client calls _exit()
 * immediately before them: after all of PostgreSQL's exit callbacks, and after every atexit handler
 * that was registered since this library was preloaded.
 */
#pragma once

/* Registers the exit handler, during preloading. Child processes inherit the handler. */
void exit_guard_init(void);

/* Thread-safe. A client counts as open until all its threads have been joined. */
void exit_guard_add_client(void);
void exit_guard_remove_client(void);
