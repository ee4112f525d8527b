/* The clock, and access to the memory of another process. */

#pragma once

#include <Python.h>
#include <errno.h>
#include <stdbool.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
#else
#define RELAX()
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))

enum { CACHE_LINE = 64, PAGE = 4096 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static struct timespec as_timespec(double seconds) {
    return (struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
}

static void nap(double seconds) {
    struct timespec time = as_timespec(seconds);
    nanosleep(&time, NULL);
}

/* For bookkeeping, of some kilobytes at most. Without that much, Python could not report it. */
static void *allocate_small(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory)
        Py_FatalError("hetps: out of memory");
    return memory;
}

typedef enum { READ, WRITE } Access;

/* Copies from or to another process's memory in one pass: Linux's cross-memory attach. */
static bool copy_across(pid_t process, Access access, char *here, char *there, size_t bytes) {
#ifdef __linux__
    for (ssize_t moved; bytes; here += moved, there += moved, bytes -= (size_t)moved) {
        struct iovec local = {here, bytes}, remote = {there, bytes};
        moved = (access == READ ? process_vm_readv : process_vm_writev)(process, &local, 1,
                                                                        &remote, 1, 0);
        if (moved <= 0)
            break;
    }
#endif
    return !bytes;
}
