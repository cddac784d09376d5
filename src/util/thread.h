/*
 * Helper threads, and blocking library calls that run on one so that the backend can still process
 * interrupts. These threads must not call PostgreSQL functions, including palloc and ereport.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#define NO_WAKEUP_FD (-1)

/* Must be zero-initialized in malloc memory, because the thread can outlive any memory context. */
typedef struct BlockingCall
{
    void (*function)(void *);
    void (*cleanup)(void *);
    void *argument;
    int wakeup_fd;
    pthread_t thread;
    bool is_active; /* started and not yet joined */
    atomic_int state;
} BlockingCall;

/* Starts a thread with all signals blocked. Returns 0 on success, or an errno value. */
int thread_start(pthread_t *thread, void *(*start_routine)(void *), void *thread_argument);

/*
 * Runs callback(callback_argument) on a new thread, which then writes a byte to the non-blocking
 * pipe wakeup_fd, unless that is NO_WAKEUP_FD. Returns 0 on success, or an errno value.
 */
int blocking_call_start(BlockingCall *call, void (*callback)(void *), void *callback_argument,
                        int wakeup_fd);

/* Does not block. If the function has returned, joins its thread and returns true. */
bool blocking_call_try_join(BlockingCall *call);

/* Waits for an active call, ignoring interrupts. Must not be called on the main thread. */
void blocking_call_join(BlockingCall *call);

/*
 * Abandons a call without waiting. cleanup_callback(call->argument), which may free call, runs
 * once the function has returned: immediately, or later on the call's thread.
 */
void blocking_call_release(BlockingCall *call, void (*cleanup_callback)(void *));

/*
 * Waits until the latch is set, the non-blocking pipe wakeup_fd is readable, or timeout_ms elapses.
 * Then drains the pipe and processes interrupts, which can raise an error.
 */
void wait_for_wakeup(int wakeup_fd, long timeout_ms);
