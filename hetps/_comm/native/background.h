/* The thread that runs a context's non-blocking calls, in order. It never takes the GIL. */

#pragma once

#include <signal.h>

#include "operation.h"

/* From SKIPPED to BROKEN, work has stopped short, and Python has to carry on from there. `Ending`
 * in backends/native.py has the same list. */
typedef enum { PENDING, SKIPPED, OPENING_DIFFERS, CALL_DIFFERS, BROKEN, COMPLETE } Ending;

/* The Python type `_native.Work`. */
struct Work {
    PyObject_HEAD
    Context *ctx;
    Work *next;
    PyObject *packed;
    const Operation *operation;
    Py_buffer x, out;
    uint64_t opening, digest; /* With an opening, both are compared in handshakes. */
    _Atomic Ending ending;
};

static Ending carry_out(Context *ctx, const Work *work) {
    ctx->x = work->x.buf, ctx->out = work->out.buf;
    Outcome outcome = work->opening ? meet(ctx, work->opening) : AGREED;
    if (outcome == DISAGREED)
        return OPENING_DIFFERS;
    if (outcome == AGREED)
        outcome = operate(ctx, work->operation, work->digest, work->opening);
    return outcome == AGREED ? COMPLETE : outcome == DISAGREED ? CALL_DIFFERS : BROKEN;
}

static void *serve(void *context) {
    Context *ctx = context;
    pthread_mutex_lock(&ctx->lock);
    while (ctx->first || !ctx->cancelled) {
        Work *work = ctx->first;
        if (!work) {
            pthread_cond_wait(&ctx->changed, &ctx->lock);
            continue;
        }
        Ending ending = SKIPPED;
        if (!ctx->halted && !ctx->cancelled) {
            ctx->in_background = true;
            pthread_mutex_unlock(&ctx->lock);
            ending = carry_out(ctx, work);
            pthread_mutex_lock(&ctx->lock);
            ctx->in_background = false;
            ctx->halted = ending != COMPLETE;
        }
        ctx->first = work->next;
        work->ending = ending;
        pthread_cond_broadcast(&ctx->changed);
    }
    pthread_mutex_unlock(&ctx->lock);
    return NULL;
}

/* With `afresh`, Python has dealt with all earlier work, so this one may run whatever its fate. */
static bool submit(Context *ctx, Work *work, bool afresh) {
    if (!ctx->background_process) {
        sigset_t all, before; /* Signals are for Python's threads. */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        errno = pthread_create(&ctx->background, NULL, serve, ctx);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (errno)
            return false;
        ctx->background_process = getpid();
    }
    pthread_mutex_lock(&ctx->lock);
    ctx->halted = ctx->halted && !afresh;
    work->ending = ctx->halted || ctx->cancelled ? SKIPPED : PENDING;
    if (work->ending == PENDING) {
        *(ctx->first ? &ctx->last->next : &ctx->first) = work;
        ctx->last = work;
    }
    pthread_mutex_unlock(&ctx->lock);
    pthread_cond_broadcast(&ctx->changed);
    return true;
}

/* Sleeps until the work has ended, or for so long. */
static void await(Work *work, double seconds) {
    Context *ctx = work->ctx;
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time = as_timespec((double)time.tv_sec + (double)time.tv_nsec * 1e-9 + seconds);
    pthread_mutex_lock(&ctx->lock);
    while (work->ending == PENDING && !pthread_cond_timedwait(&ctx->changed, &ctx->lock, &time))
        ;
    pthread_mutex_unlock(&ctx->lock);
}

/* Cuts short whatever is pending, and ends the thread for good. A forked child has none. */
static void stop_background(Context *ctx) {
    if (ctx->background_process != getpid() || ctx->cancelled)
        return;
    pthread_mutex_lock(&ctx->lock);
    ctx->cancelled = true;
    pthread_cond_broadcast(&ctx->changed);
    pthread_mutex_unlock(&ctx->lock);
    pthread_join(ctx->background, NULL);
}
