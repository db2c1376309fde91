/* Preloaded, it moves a process's wall clock by the seconds in the file OFFSET, and leaves its steady clocks alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*true_time)(clockid_t, struct timespec *);
static const volatile int64_t *offset;

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!true_time) {
        int file = open(OFFSET, O_RDONLY);
        offset = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
        close(file);
        true_time = dlsym(RTLD_NEXT, "clock_gettime");
    }
    int failed = true_time(clock, now);
    if (!failed && clock == CLOCK_REALTIME && offset != MAP_FAILED)
        now->tv_sec += *offset;
    return failed;
}
