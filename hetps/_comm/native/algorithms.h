/* The collectives within a host. None writes to `out` before its first round has agreed. */

#pragma once

#include "rounds.h"

/* In the order of KINDS in collective.py. */
typedef enum {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, SCATTER, GATHER, ALL_GATHER, ALL_TO_ALL, KINDS
} Kind;

enum {
    BLOCK_BYTES = 8 << 10,      /* Stays in the first-level cache. */
    GIL_BYTES = 32 << 10,       /* Smaller calls are over sooner than the GIL changes hands. */
    ONE_ROUND_BYTES = 32 << 10, /* If more goes to all peers together, two rounds move less. */
    STREAM_BYTES = 8 << 20,     /* On one route; the ranks' arrays then overflow most caches. */
};

static void deliver(const Call *call, char *to, const char *from, size_t bytes) {
    (call->streams ? stream_bytes : copy_bytes)(to, from, bytes);
}

/* Combines the context's operands in rank order, so that every rank gets the same bits. The result
 * goes to `out` and to `box`, where they are given; either may be one of the operands. */
static void fold(const Call *call, char *out, char *box, size_t bytes) {
    const Kernel *kernel = call->kernel;
    const char **operands = call->ctx->operands;
    int ranks = call->ctx->size;
    _Alignas(CACHE_LINE) char total[2 * BLOCK_BYTES], wide[2 * BLOCK_BYTES], block[BLOCK_BYTES];
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES) {
        size_t length = MIN(BLOCK_BYTES, bytes - at);
        char *result = box ? box + at : call->streams ? block : out + at;
        if (kernel->widen) {
            kernel->widen(total, operands[0] + at, length / 2);
            for (int rank = 1; rank < ranks; rank++) {
                kernel->widen(wide, operands[rank] + at, length / 2);
                kernel->combine(total, total, wide, 2 * length);
            }
            if (kernel->divide)
                kernel->divide(total, ranks, 2 * length);
            kernel->narrow(result, total, length / 2);
        } else {
            for (int rank = 1; rank < ranks; rank++)
                kernel->combine(rank == ranks - 1 ? result : total,
                                rank == 1 ? operands[0] + at : total, operands[rank] + at, length);
            if (kernel->divide)
                kernel->divide(result, ranks, length);
        }
        if (out && result != out + at)
            deliver(call, out + at, result, length);
    }
}

/* The part of a span from `skipped` bytes on, and no longer than `most`. */
static Span part(Span span, size_t skipped, size_t most) {
    skipped = MIN(skipped, span.bytes);
    return (Span){span.start + skipped, MIN(most, span.bytes - skipped)};
}

static void post(const Call *call, int peer, Span span) {
    if (span.bytes)
        copy_bytes(payload(call, peer, span.bytes), call->x + span.start, span.bytes);
}

static void take(const Call *call, int peer, Span span) {
    if (span.bytes)
        deliver(call, call->out + span.start, payload(call, peer, span.bytes), span.bytes);
}

static void keep_own(const Call *call, Span from, Span to) {
    if (to.bytes && call->out + to.start != call->x + from.start)
        deliver(call, call->out + to.start, call->x + from.start, to.bytes);
}

static void gather_operands(const Call *call, Span own) {
    const Context *ctx = call->ctx;
    ctx->operands[ctx->rank] = call->x + own.start;
    EACH_PEER(ctx, peer)
        ctx->operands[peer] = payload(call, peer, own.bytes);
}

/* Follows the routes, a boxful per round. With a kernel, what arrives is reduced. */
static Outcome exchange(Call *call, const Route *routes, size_t longest) {
    const Context *ctx = call->ctx;
    size_t capacity = ctx->box_bytes - sizeof(Box), done = 0;
    do {
        EACH_PEER(ctx, peer)
            post(call, peer, part(routes[peer].send, done, capacity));
        Outcome outcome = meet(call);
        if (outcome != AGREED)
            return outcome;
        Span from = part(routes[ctx->rank].send, done, capacity);
        Span to = part(routes[ctx->rank].receive, done, capacity);
        if (!call->kernel) {
            EACH_PEER(ctx, peer)
                take(call, peer, part(routes[peer].receive, done, capacity));
            keep_own(call, from, to);
        } else if (to.bytes) {
            gather_operands(call, from);
            fold(call, call->out + to.start, NULL, to.bytes);
        }
    } while ((done += capacity) < longest);
    return AGREED;
}

/* Every rank reduces one piece, and sends it back in the boxes that the operands came in.
 * A `root` below 0 stands for all ranks. */
static Outcome reduce_in_pieces(Call *call, size_t bytes, int root) {
    const Context *ctx = call->ctx;
    size_t stride = (ctx->box_bytes - sizeof(Box)) * ctx->size;
    bool wanted = root < 0 || root == ctx->rank;
    for (size_t done = 0; done < bytes; done += stride) {
        Span whole = {done, MIN(stride, bytes - done)};
        size_t piece = ((whole.bytes - 1) / (CACHE_LINE * ctx->size) + 1) * CACHE_LINE;
        EACH_PEER(ctx, peer)
            post(call, peer, part(whole, peer * piece, piece));
        Outcome outcome = meet(call);
        if (outcome != AGREED)
            return outcome;

        Span own = part(whole, ctx->rank * piece, piece);
        int first = root < 0 ? (ctx->rank + 1) % ctx->size : root;
        char *kept = wanted ? call->out + own.start : NULL;
        gather_operands(call, own);
        char *result = first == ctx->rank ? NULL : payload(call, first, own.bytes);
        fold(call, kept, result, own.bytes);
        EACH_PEER(ctx, peer)
            if (root < 0 && peer != first)
                copy_bytes(payload(call, peer, own.bytes), result, own.bytes);
        if ((outcome = meet(call)) != AGREED)
            return outcome;

        EACH_PEER(ctx, peer)
            if (wanted)
                take(call, peer, part(whole, peer * piece, piece));
    }
    return AGREED;
}

/* Chooses an algorithm and runs it. `longest` is the most bytes on any route of any rank, so all
 * ranks choose alike. */
static Outcome run(Call *call, Kind kind, int root, const Route *routes, size_t longest) {
    Context *ctx = call->ctx;
    call->round = atomic_load_explicit(&inbox(call, ctx->rank)->round, memory_order_relaxed);
    if (longest > GIL_BYTES)
        release_gil(call);
    /* In place, the lines of `out` have just been read, and are in the cache anyway. */
    bool just_read = call->x == call->out && (call->kernel || kind == ALL_TO_ALL);
    call->streams = longest >= STREAM_BYTES && !just_read;
    bool whole = kind == ALL_REDUCE || kind == REDUCE;
    Outcome outcome = whole && longest * (ctx->size - 1) > ONE_ROUND_BYTES
                          ? reduce_in_pieces(call, longest, kind == REDUCE ? root : -1)
                          : exchange(call, routes, longest);
    if (call->streams)
        atomic_thread_fence(memory_order_seq_cst); /* Nothing else orders streamed stores. */
    take_gil(call);
    return outcome;
}
