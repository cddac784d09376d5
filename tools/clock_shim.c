/*
 * An LD_PRELOAD library that shifts CLOCK_REALTIME by the number of seconds stored in the file
 * CLOCK_OFFSET_FILE. Absolute timeouts are shifted back, because the kernel's clock is unchanged.
 * Unlike a real clock step, changing the offset does not extend a wait that is in progress.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *offset_seconds = &(int64_t){0};
static typeof(clock_gettime) *real_clock_gettime;

[[gnu::constructor]] static void
map_offset_file(void)
{
    const char *path = getenv("CLOCK_OFFSET_FILE");
    int descriptor = path ? open(path, O_RDONLY) : -1;

    real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    if (descriptor < 0)
        abort();
    offset_seconds = mmap(NULL, sizeof(int64_t), PROT_READ, MAP_SHARED, descriptor, 0);
    close(descriptor);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved. */
int
clock_gettime(clockid_t clock, struct timespec *now)
{
    int result = real_clock_gettime ? real_clock_gettime(clock, now)
                                    : (int) syscall(SYS_clock_gettime, clock, now);

    if (clock == CLOCK_REALTIME)
        now->tv_sec += *offset_seconds;
    return result;
}

int
gettimeofday(struct timeval *now, void *time_zone)
{
    struct timespec current_time;

    clock_gettime(CLOCK_REALTIME, &current_time);
    *now = (struct timeval){current_time.tv_sec, current_time.tv_nsec / 1000};
    return 0;
}

int
timespec_get(struct timespec *now, int base)
{
    return clock_gettime(CLOCK_REALTIME, now) == 0 ? base : 0;
}

int
cnd_timedwait(cnd_t *condition, mtx_t *mutex, const struct timespec *deadline)
{
    static typeof(cnd_timedwait) *real_function;

    if (real_function == NULL)
        real_function = dlsym(RTLD_NEXT, "cnd_timedwait");
    return real_function(condition, mutex,
                         &(struct timespec){deadline->tv_sec - *offset_seconds, deadline->tv_nsec});
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
