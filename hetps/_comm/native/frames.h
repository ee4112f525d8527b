/* The users' `send` and `recv`. point_to_point/frames.py explains frames, and makes the same. */

#pragma once

#include "arrays.h"
#include "context.h"

enum { FRAME_BYTES = 8 << 10, PIECE_BYTES = 4 << 20, FRAME_TAG = 0, BODY_TAG = 1 };
enum { POSTED = 8 }; /* In a kind: the frame only describes an array that is on a GPU. */

typedef struct {
    uint16_t bytes, data_bytes; /* Of the envelope, and of the data that follows it in the frame. */
    uint8_t kind, ndim;
    uint16_t unused;
    int64_t tag;
    int64_t shape[]; /* The dtype's name follows. */
} Envelope;

/* Writes the envelope for an array. False unless the array is plain, and its dtype is known:
 * `recipes[dtype]` is its item size in one byte, and then its name. */
static bool describe(const Context *ctx, PyObject *array, int flags, long tag, long kind,
                     View *view, Envelope *envelope) {
    PyObject *dtype = dtype_of(array), *recipe = dtype ? PyDict_GetItem(ctx->recipes, dtype) : NULL;
    char *known;
    Py_ssize_t length;
    if (!recipe || tag < 0 || PyBytes_AsStringAndSize(recipe, &known, &length) < 0 ||
        !look_at(array, flags, (size_t)known[0], view))
        return false;
    size_t bytes = sizeof *envelope + view->ndim * sizeof(int64_t) + (size_t)length - 1;
    size_t data_bytes = bytes + view->bytes <= FRAME_BYTES ? view->bytes : 0;
    *envelope = (Envelope){bytes, data_bytes, kind, view->ndim, 0, tag};
    for (int axis = 0; axis < view->ndim; axis++)
        envelope->shape[axis] = view->shape[axis];
    memcpy(envelope->shape + view->ndim, known + 1, (size_t)length - 1);
    return true;
}

static bool keep_a_copy(Context *ctx, Transfer *send) {
    if (!(send->owned = malloc(send->bytes))) {
        ctx->failure = "there is too little memory for a copy of the array; free some";
        return false;
    }
    send->data = memcpy(send->owned, send->data, send->bytes);
    return true;
}

/* Sends from the caller's buffer if the queue takes it, and otherwise from a copy. What is only
 * offered stays in `sends`, and must be settled before the caller has its buffer back. */
static bool lend(Context *ctx, const char *data, size_t bytes, int dest, int tag) {
    Transfer *send = new_transfer(true, data, bytes, dest, tag);
    if (!enqueue(ctx->endpoint, send)) {
        if (!keep_a_copy(ctx, send)) {
            free_transfer(send);
            return false;
        }
        send_by_mpi(ctx->endpoint, send);
    }
    if (send->state == COPYING)
        ctx->sends[ctx->send_count++] = send;
    else if (!retire(ctx->endpoint, &send))
        detach(ctx->endpoint, send);
    return true;
}

static bool loan_is_over(Context *ctx) { return retire(ctx->endpoint, &ctx->receive); }

/* Ends the loans. A receiver that is waiting copies straight from the caller's buffer. One that
 * does not come within about the time of a copy will find its message in a copy. */
static bool settle_loans(Context *ctx) {
    if (!ctx->send_count)
        return true;
    bool fine = true;
    double until = now() + 5e-6;
    for (size_t index = 0; index < ctx->send_count; index++)
        until += ctx->sends[index] ? (double)ctx->sends[index]->bytes / 20e9 : 0;
    for (size_t index = 0; index < ctx->send_count; index++) {
        Transfer *send = ctx->receive = ctx->sends[index];
        if (!send)
            continue;
        Offer *offer = send->offer;
        release_gil(ctx);
        while (fine && offer->state == OPEN && (offer->tested = now()) < until)
            if (!ctx->spins)
                sched_yield();
        if (fine && change(offer, OPEN, MOVING)) {
            fine = keep_a_copy(ctx, send);
            offer->from = send->data;
            offer->state = OPEN;
            if (fine)
                detach(ctx->endpoint, send), ctx->receive = NULL;
        } else if (fine) {
            ctx->awaited = send->peer;
            fine = wait_until(ctx, loan_is_over);
            until = MAX(until, now() + PROBE_AFTER); /* The receiver is on to the next piece. */
        }
        abandon(ctx->endpoint, &ctx->receive);
    }
    ctx->send_count = 0;
    return fine;
}

static bool send_array(Context *ctx, Envelope *frame, const View *x, int dest) {
    if (x->bytes > GIL_BYTES)
        release_gil(ctx);
    memcpy((char *)frame + frame->bytes, x->data, frame->data_bytes);
    bool fine =
        lend(ctx, (char *)frame, frame->bytes + frame->data_bytes, dest, ctx->tags[FRAME_TAG]);
    for (size_t at = frame->data_bytes; fine && at < x->bytes; at += PIECE_BYTES)
        fine = lend(ctx, x->data + at, MIN(PIECE_BYTES, x->bytes - at), dest, ctx->tags[BODY_TAG]);
    reap(ctx->endpoint, 2);
    return fine;
}

static bool receive_body(Context *ctx, char *data, size_t bytes, int source) {
    bool fine = true;
    if (bytes > GIL_BYTES)
        release_gil(ctx);
    for (size_t at = 0; fine && at < bytes; at += PIECE_BYTES)
        fine =
            receive_from(ctx, source, ctx->tags[BODY_TAG], data + at, MIN(PIECE_BYTES, bytes - at));
    return fine;
}
