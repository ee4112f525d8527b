/* The handshake through shared memory. backends/shared_memory.py explains its boxes and rounds. */

#pragma once

#include <Python.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "kernels.h"

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
#else
#define RELAX()
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define EACH_PEER(ctx, peer)                                                           \
    for (int peer = ((ctx)->rank + 1) % (ctx)->size; peer != (ctx)->rank;          \
         peer = peer + 1 < (ctx)->size ? peer + 1 : 0)

enum {
    CACHE_LINE = 64,
    SPINS = 1000, /* Tens of microseconds, where every rank has a core. */
};

/* What one rank posts to another in a round. */
typedef struct {
    _Atomic uint64_t round;
    uint64_t digest;
    char small[CACHE_LINE - 2 * sizeof(uint64_t)]; /* Arrives in the same line as `round`. */
    char large[];
} Box;

typedef struct {
    size_t start, bytes;
} Span;

/* What goes from x to one rank, and what comes from that rank to out. */
typedef struct {
    Span send, receive;
} Route;

/* One rank's view of a communicator's shared memory: the Python type `_native.Context`. */
typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    int rank, size;
    int spins, yields;   /* After so many of each, Python takes over a wait. */
    size_t box_bytes;
    Route *routes;       /* Scratch space with one entry per rank, as is `operands`. */
    const char **operands;
    PyObject *wait;      /* wait(round) returns when every rank has posted it, or raises. */
    PyObject *recipes;   /* recipes[collective][op][dtype] is a packed Recipe. */
    PyObject *general;   /* general(the shortcut's arguments, opened) makes any call. */
    PyObject *fail;      /* fail(kind, error) raises. */
    PyObject *ndarray, *empty, *automatic;
} Context;

typedef enum { FAILED = -1, DISAGREED, AGREED } Outcome;

/* One collective in progress. */
typedef struct {
    Context *ctx;
    const Kernel *kernel;
    const char *x;
    char *out;
    uint64_t digest, round;
    bool streams;          /* Whether `out` is written past the caches. */
    PyThreadState *thread; /* Set while the GIL is released. */
} Call;

static Box *box(const Context *ctx, int writer, int reader, uint64_t round) {
    size_t row = round % 2 ? reader : writer, column = round % 2 ? writer : reader;
    return (Box *)((char *)ctx->memory.buf + (row * ctx->size + column) * ctx->box_bytes);
}

/* What `peer` posted in the latest round. This rank's next post to it goes in the same place. */
static Box *inbox(const Call *call, int peer) {
    return box(call->ctx, peer, call->ctx->rank, call->round);
}

static char *payload(const Call *call, int peer, size_t bytes) {
    Box *held = inbox(call, peer);
    return bytes <= sizeof held->small ? held->small : held->large;
}

static void release_gil(Call *call) {
    if (!call->thread)
        call->thread = PyEval_SaveThread();
}

static void take_gil(Call *call) {
    if (call->thread)
        PyEval_RestoreThread(call->thread);
    call->thread = NULL;
}

static bool wait_in_python(Call *call) {
    take_gil(call);
    PyObject *result = PyObject_CallFunction(call->ctx->wait, "K", (unsigned long long)call->round);
    if (!result)
        return false;
    Py_DECREF(result);
    release_gil(call);
    return true;
}

/* Posts the next round, whose payloads are in place, and waits for everyone else's. */
static Outcome meet(Call *call) {
    const Context *ctx = call->ctx;
    EACH_PEER(ctx, peer) {
        Box *outgoing = inbox(call, peer);
        outgoing->digest = call->digest;
        atomic_store_explicit(&outgoing->round, call->round + 1, memory_order_release);
    }
    atomic_store_explicit(&inbox(call, ctx->rank)->round, ++call->round, memory_order_relaxed);

    Outcome outcome = AGREED;
    int tries = 0;
    EACH_PEER(ctx, peer) {
        Box *incoming = inbox(call, peer);
        while (atomic_load_explicit(&incoming->round, memory_order_acquire) != call->round) {
            if (++tries <= ctx->spins) {
                RELAX();
            } else if (tries <= ctx->spins + ctx->yields) {
                release_gil(call);
                sched_yield();
            } else if (!wait_in_python(call)) {
                return FAILED;
            }
        }
        if (incoming->digest != call->digest)
            outcome = DISAGREED;
    }
    return outcome;
}
