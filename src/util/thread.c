#include "postgres.h"

#include <signal.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/wait_event.h"

#include "util/thread.h"

enum
{
    CALL_RUNNING,
    CALL_FINISHED,
    CALL_ABANDONED
};

int
thread_start(pthread_t *thread, void *(*start_routine)(void *), void *thread_argument)
{
    sigset_t all_signals;
    sigset_t old_mask;

    /* The thread inherits the signal mask, so PostgreSQL's signal handlers never run on it. */
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &old_mask);
    int error_number = pthread_create(thread, NULL, start_routine, thread_argument);
    pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
    return error_number;
}

static void *
run_blocking_call(void *call_pointer)
{
    BlockingCall *call = call_pointer;

    call->function(call->argument);
    if (atomic_exchange(&call->state, CALL_FINISHED) == CALL_ABANDONED)
        call->cleanup(call->argument);
    else if (call->wakeup_fd != NO_WAKEUP_FD)
    {
        /* The write fails if the pipe is full, and a full pipe also wakes the reader. */
        [[maybe_unused]] ssize_t written_bytes = write(call->wakeup_fd, "!", 1);
    }
    return NULL;
}

int
blocking_call_start(BlockingCall *call, void (*callback)(void *), void *callback_argument,
                    int wakeup_fd)
{
    Assert(!call->is_active);
    call->function = callback;
    call->argument = callback_argument;
    call->wakeup_fd = wakeup_fd;
    atomic_store(&call->state, CALL_RUNNING);

    int error_number = thread_start(&call->thread, run_blocking_call, call);

    call->is_active = error_number == 0;
    return error_number;
}

void
blocking_call_join(BlockingCall *call)
{
    if (call->is_active)
        pthread_join(call->thread, NULL);
    call->is_active = false;
}

bool
blocking_call_try_join(BlockingCall *call)
{
    Assert(call->is_active);
    if (atomic_load(&call->state) != CALL_FINISHED)
        return false;
    blocking_call_join(call);
    return true;
}

void
blocking_call_release(BlockingCall *call, void (*cleanup_callback)(void *))
{
    /* After the exchange, the thread can free call at any time. */
    pthread_t thread = call->thread;

    call->cleanup = cleanup_callback;
    if (call->is_active && atomic_exchange(&call->state, CALL_ABANDONED) == CALL_RUNNING)
    {
        pthread_detach(thread);
        return;
    }
    blocking_call_join(call);
    cleanup_callback(call->argument);
}

void
wait_for_wakeup(int wakeup_fd, long timeout_ms)
{
    char drain_buffer[64];
    int wait_events = WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH;

    if (wakeup_fd == NO_WAKEUP_FD)
        wait_events = WaitLatch(MyLatch, wait_events, timeout_ms, PG_WAIT_EXTENSION);
    else
        wait_events = WaitLatchOrSocket(MyLatch, wait_events | WL_SOCKET_READABLE, wakeup_fd,
                                        timeout_ms, PG_WAIT_EXTENSION);
    if (wait_events & WL_LATCH_SET)
        ResetLatch(MyLatch);
    if (wakeup_fd != NO_WAKEUP_FD && (wait_events & WL_SOCKET_READABLE))
        while (read(wakeup_fd, drain_buffer, sizeof drain_buffer) == sizeof drain_buffer)
            ;
    CHECK_FOR_INTERRUPTS();
}
