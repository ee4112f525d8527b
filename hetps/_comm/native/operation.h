/* An operation: all that the extension needs to run a collective, except its arrays.
 *
 * backends/native.py packs one into bytes.
 */

#pragma once

#include "direct.h"
#include "executor.h"
#include "handshake.h"

enum { PLAN = -1 };

typedef struct {
    int64_t kind; /* PLAN, which a Program follows, or the Kind of a "direct" call. */
    int64_t kernel, root;
    int64_t bytes; /* The longest route in the boxes; otherwise all chunks together. */
    int64_t span_count;
    Span spans[];
} Operation;

static const Kernel *kernel_at(int64_t index) {
    return index < 0 ? NULL : &KERNELS[(size_t)index % KERNEL_COUNT];
}

static Outcome direct(Context *ctx, Kind kind, int root, const Span *spans, size_t count,
                      size_t bytes) {
    if (bytes > GIL_BYTES)
        release_gil(ctx);
    return ctx->steps ? direct_by_messages(ctx, spans, count, bytes)
                      : direct_in_boxes(ctx, kind, root, (const Route *)spans, bytes);
}

static Outcome meet(Context *ctx, uint64_t digest) {
    ctx->digest = digest;
    ctx->kernel = NULL;
    if (ctx->steps)
        return direct_by_messages(ctx, &(Span){0, 0}, 1, 0);
    resume_rounds(ctx);
    return meet_in_boxes(ctx);
}

/* Runs an operation on the context's arrays. Unless `checked`, a plan runs without a handshake. */
static Outcome operate(Context *ctx, const Operation *it, uint64_t digest, bool checked) {
    Outcome outcome = it->kind == PLAN && checked ? meet(ctx, digest) : AGREED;
    if (outcome != AGREED)
        return outcome;
    ctx->digest = digest;
    ctx->kernel = kernel_at(it->kernel);
    if (it->kind != PLAN)
        return direct(ctx, (Kind)it->kind, (int)it->root, it->spans, (size_t)it->span_count,
                      (size_t)it->bytes);
    if (it->bytes > GIL_BYTES)
        release_gil(ctx);
    return execute(ctx, (const Program *)it->spans);
}

/* Returns to Python: True if the ranks agreed, False if not, and NULL with an exception.
 *
 * After a failure, MPI or another rank may yet touch the arrays or the handshake's messages. So
 * their owners, `x` and `out`, are never freed. */
static PyObject *conclude(Context *ctx, Outcome outcome, PyObject *x, PyObject *out) {
    take_gil(ctx);
    if (outcome != FAILED)
        return PyBool_FromLong(outcome == AGREED);
    Py_XINCREF(x);
    Py_XINCREF(out);
    if (ctx->steps)
        Py_INCREF(ctx->memory.obj);
    if (!PyErr_Occurred())
        PyErr_SetString(hetps_error, failure_of(ctx) ? failure_of(ctx) : "it was cancelled");
    return NULL;
}
