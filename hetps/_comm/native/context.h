/* One rank's state in a process group, which runs one call at a time, and how that call waits. */

#pragma once

#include <sched.h>

#include "endpoint.h"

#define EACH_PEER(ctx, peer)                                                  \
    for (int peer = ((ctx)->rank + 1) % (ctx)->size; peer != (ctx)->rank; \
         peer = peer + 1 < (ctx)->size ? peer + 1 : 0)

enum {
    GIL_BYTES = 32 << 10, /* Smaller calls are over sooner than the GIL changes hands. */
    SPINS = 1000,         /* Tens of microseconds. */
    LANES = 3,            /* As in executor.py. */
};

static const double SLOW_POLL = 5e-6, PROBE_AFTER = 200e-6, LONGEST_NAP = 1e-3; /* Seconds. */

/* In the order of KINDS in collective.py. */
typedef enum {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, SCATTER, GATHER, ALL_GATHER, ALL_TO_ALL, KINDS
} Kind;

typedef enum { FAILED = -1, DISAGREED, AGREED } Outcome;

typedef struct {
    size_t start, bytes;
} Span;

/* Of a handshake by messages, and of a lowered plan. lowering.py has the same list. */
typedef enum { SEND, RECEIVE, COMBINE, WAIT, COPY, WIDEN, NARROW, DIVIDE, ACQUIRE, RELEASE } Verb;

typedef struct {
    int64_t verb, peer;
} Step;

static PyObject *hetps_error;

typedef struct Context Context;
typedef struct Lane Lane;
typedef struct Scratch Scratch;
typedef struct Work Work;
typedef bool Condition(Context *);

/* The Python type `_native.Context`.
 *
 * Whatever outlasts a wait is kept here and not on the stack, which a greenlet may move. */
struct Context {
    PyObject_HEAD
    int rank, size;
    Endpoint *endpoint; /* NULL if there is none; then only the boxes work. */
    int64_t *ranks;     /* The endpoint's number for each rank. */
    int tags[1 + LANES];

    /* The handshake: by messages if there are steps, and otherwise through boxes. */
    Py_buffer memory;
    Step *steps;
    size_t step_count, capacity;
    bool single_copy;

    /* The call in progress. */
    const Kernel *kernel;
    const char *x;
    char *out;
    uint64_t digest, round;
    bool streams; /* Whether `out` is written past the caches. */
    Span *spans;  /* Room for two for each rank. */
    const char **operands;
    Transfer *receive, **sends;
    size_t send_count;
    const void *program;
    Lane *lanes;
    Scratch *spare;
    size_t scratch_bytes;

    /* The wait in progress. */
    int spins;
    double patience;       /* After so many seconds, Python takes over. */
    Condition *condition;
    _Atomic int awaited;   /* A rank, or -1 for those that have not posted `round`. */
    _Atomic uint64_t meeting, waits; /* The number of the handshake by messages that waits, or 0. */
    PyThreadState *thread; /* Set while the GIL is released. */
    const char *failure;

    /* The background thread. */
    pthread_t background;
    pid_t background_process; /* 0 until it has started. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Work *first, *last;
    bool in_background, halted;
    double nap;
    _Atomic bool cancelled;

    PyObject *wait;    /* wait(context) returns once `context.ready()`, or raises. */
    PyObject *recipes; /* recipes[collective][op][dtype] is a packed Recipe. */
    PyObject *plans;   /* plans[digest ^ in_place] is a packed Operation. */
    PyObject *general; /* general(the shortcut's arguments, opened) makes any call. */
    PyObject *fail;    /* fail(kind, error) raises. */
};

static void release_gil(Context *ctx) {
    if (!ctx->thread && !ctx->in_background)
        ctx->thread = PyEval_SaveThread();
}

static void take_gil(Context *ctx) {
    if (ctx->thread)
        PyEval_RestoreThread(ctx->thread);
    ctx->thread = NULL;
}

static const char *failure_of(const Context *ctx) {
    return ctx->failure ? ctx->failure : ctx->endpoint ? ctx->endpoint->failure : NULL;
}

/* Python has the deadline, the signals and the event loop. */
static bool wait_in_python(Context *ctx, Condition *condition) {
    take_gil(ctx);
    ctx->condition = condition;
    PyObject *result = PyObject_CallFunctionObjArgs(ctx->wait, ctx, NULL);
    ctx->condition = NULL;
    Py_XDECREF(result);
    release_gil(ctx);
    return result;
}

/* Every poll takes the core from the rank's computation, so a nap is about as long as the last few
 * waits were. Yielding would be worse: it gives up a whole time slice. */
static bool wait_in_background(Context *ctx, Condition *condition) {
    for (double start = now(); !failure_of(ctx) && !ctx->cancelled;) {
        nap(ctx->nap);
        if (condition(ctx)) {
            ctx->nap *= 0.8;
            return true;
        }
        ctx->nap = MIN(MAX(ctx->nap, now() - start), LONGEST_NAP);
    }
    return false;
}

static bool wait_at_length(Context *ctx, Condition *condition) {
    ctx->waits++;
    if (ctx->in_background)
        return wait_in_background(ctx, condition);
    release_gil(ctx);
    for (double start = now(), before = start; !failure_of(ctx);) {
        if (condition(ctx))
            return true;
        double time = now();
        if (time - start > ctx->patience)
            return wait_in_python(ctx, condition);
        /* A poll that took long has yielded inside MPI, and a second turn would be lost. */
        if (time - before < SLOW_POLL)
            sched_yield();
        /* The awaited rank may be stuck on a send of ours or the user's that needs MPI to run. */
        int found;
        if (ctx->endpoint && time - start > PROBE_AFTER)
            mpi_probe(&ctx->endpoint->mpi, ctx->endpoint->rank, ctx->endpoint->slot_tag, &found);
        before = now();
    }
    return false;
}

/* Spins, then yields, and then lets Python wait. False if the wait failed. */
static inline bool wait_until(Context *ctx, Condition *condition) {
    for (int spins = ctx->spins; !condition(ctx); spins--) {
        if (!spins)
            return wait_at_length(ctx, condition);
        RELAX();
    }
    return true;
}

/* Also sees to the oldest send, which the awaited rank may be waiting for in turn. */
static bool has_received(Context *ctx) {
    for (size_t index = 0; index < ctx->send_count && retire(ctx->endpoint, &ctx->sends[index]);)
        index++;
    return retire(ctx->endpoint, &ctx->receive);
}

static bool receive_from(Context *ctx, int peer, int tag, char *data, size_t bytes) {
    ctx->receive = start_receive(ctx->endpoint, data, bytes, (int)ctx->ranks[peer], tag);
    atomic_store_explicit(&ctx->awaited, peer, memory_order_relaxed);
    if (wait_until(ctx, has_received))
        return true;
    abandon(ctx->endpoint, &ctx->receive);
    return false;
}

/* The part of a span from `skipped` bytes on, and no longer than `most`. */
static Span part(Span span, size_t skipped, size_t most) {
    skipped = MIN(skipped, span.bytes);
    return (Span){span.start + skipped, MIN(most, span.bytes - skipped)};
}
