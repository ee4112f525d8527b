/* The algorithm "direct" within a host. Nothing is written to `out` before a round has agreed. */

#pragma once

#include "boxes.h"

/* What goes from x to one rank, and what comes from that rank to out. */
typedef struct {
    Span send, receive;
} Route;

enum {
    BLOCK_BYTES = 8 << 10,         /* Stays in the first-level cache. */
    ONE_ROUND_BYTES = 32 << 10,    /* If more goes to all peers together, two rounds move less. */
    STREAM_BYTES = 8 << 20,        /* On one route; the ranks' arrays then overflow most caches. */
    SINGLE_COPY_BYTES = 32 << 10,  /* From here on, one copy is worth its system call. */
    SHARED_COPY_BYTES = 512 << 10, /* What one of two ranks takes of a copy at a time. */
};

static void deliver(const Context *ctx, char *to, const char *from, size_t bytes) {
    (ctx->streams ? stream_bytes : copy_bytes)(to, from, bytes);
}

/* Combines the context's operands in rank order, so that every rank gets the same bits. The result
 * goes to `out` and to `box`, where they are given; either may be one of the operands. */
static void fold(const Context *ctx, char *out, char *box, size_t bytes) {
    const Kernel *kernel = ctx->kernel;
    const char **operands = ctx->operands;
    int ranks = ctx->size;
    _Alignas(CACHE_LINE) char total[2 * BLOCK_BYTES], wide[2 * BLOCK_BYTES], block[BLOCK_BYTES];
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES) {
        size_t length = MIN(BLOCK_BYTES, bytes - at);
        char *result = box ? box + at : ctx->streams ? block : out + at;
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
            deliver(ctx, out + at, result, length);
    }
}

static void post(const Context *ctx, int peer, Span span) {
    if (span.bytes)
        copy_bytes(payload(ctx, peer, span.bytes), ctx->x + span.start, span.bytes);
}

static void take(const Context *ctx, int peer, Span span) {
    if (span.bytes)
        deliver(ctx, ctx->out + span.start, payload(ctx, peer, span.bytes), span.bytes);
}

static void keep_own(const Context *ctx, Span from, Span to) {
    if (to.bytes && ctx->out + to.start != ctx->x + from.start)
        deliver(ctx, ctx->out + to.start, ctx->x + from.start, to.bytes);
}

static void gather_operands(const Context *ctx, Span own) {
    ctx->operands[ctx->rank] = ctx->x + own.start;
    EACH_PEER(ctx, peer)
        ctx->operands[peer] = payload(ctx, peer, own.bytes);
}

/* Follows the routes, a boxful per round. With a kernel, what arrives is reduced. */
static Outcome exchange(Context *ctx, const Route *routes, size_t longest) {
    size_t capacity = ctx->capacity, done = 0;
    do {
        EACH_PEER(ctx, peer)
            post(ctx, peer, part(routes[peer].send, done, capacity));
        Outcome outcome = meet_in_boxes(ctx);
        if (outcome != AGREED)
            return outcome;
        Span from = part(routes[ctx->rank].send, done, capacity);
        Span to = part(routes[ctx->rank].receive, done, capacity);
        if (!ctx->kernel) {
            EACH_PEER(ctx, peer)
                take(ctx, peer, part(routes[peer].receive, done, capacity));
            keep_own(ctx, from, to);
        } else if (to.bytes) {
            gather_operands(ctx, from);
            fold(ctx, ctx->out + to.start, NULL, to.bytes);
        }
    } while ((done += capacity) < longest);
    return AGREED;
}

/* Every rank reduces one piece, and sends it back in the boxes that the operands came in.
 * A `root` below 0 stands for all ranks. */
static Outcome reduce_in_pieces(Context *ctx, size_t bytes, int root) {
    size_t stride = ctx->capacity * ctx->size;
    bool wanted = root < 0 || root == ctx->rank;
    for (size_t done = 0; done < bytes; done += stride) {
        Span whole = {done, MIN(stride, bytes - done)};
        size_t piece = ((whole.bytes - 1) / (CACHE_LINE * ctx->size) + 1) * CACHE_LINE;
        EACH_PEER(ctx, peer)
            post(ctx, peer, part(whole, peer * piece, piece));
        Outcome outcome = meet_in_boxes(ctx);
        if (outcome != AGREED)
            return outcome;

        Span own = part(whole, ctx->rank * piece, piece);
        int first = root < 0 ? (ctx->rank + 1) % ctx->size : root;
        char *kept = wanted ? ctx->out + own.start : NULL;
        gather_operands(ctx, own);
        char *result = first == ctx->rank ? NULL : payload(ctx, first, own.bytes);
        fold(ctx, kept, result, own.bytes);
        EACH_PEER(ctx, peer)
            if (root < 0 && peer != first)
                copy_bytes(payload(ctx, peer, own.bytes), result, own.bytes);
        if ((outcome = meet_in_boxes(ctx)) != AGREED)
            return outcome;

        EACH_PEER(ctx, peer)
            if (wanted)
                take(ctx, peer, part(whole, peer * piece, piece));
    }
    return AGREED;
}

/* What a rank tells another of its arrays, so that either can copy between the two. */
typedef struct {
    char *from, *to;      /* The part of its x that the other wants, and the reverse. */
    bool in_place;        /* Its x would be overwritten before the others had read it. */
    _Atomic size_t taken; /* The bytes of `from` that either rank has begun to copy. */
} Exposure;

static Exposure *exposure_in(Box *box) { return (Exposure *)box->small; }

/* Reads what comes from a peer, or writes what goes to it, except what the peer has taken on. */
static bool copy_route(Context *ctx, int peer, Access access, Span span, size_t step) {
    Exposure *theirs = exposure_in(inbox(ctx, peer));
    Exposure *sender = access == READ ? theirs : exposure_in(outbox(ctx, peer));
    char *here = access == READ ? ctx->out : (char *)ctx->x;
    char *there = access == READ ? theirs->from : theirs->to;
    size_t at;
    while (sender->taken < span.bytes && (at = atomic_fetch_add(&sender->taken, step)) < span.bytes)
        if (!access_neighbor(ctx->endpoint, (int)ctx->ranks[peer], access, here + span.start + at,
                             there + at, MIN(step, span.bytes - at)))
            return false;
    return true;
}

/* The ranks post addresses. Each reads what it wants, and then helps the others by writing what
 * they want. `*done` is false if some rank's x is its out. */
static Outcome exchange_in_one_copy(Context *ctx, Kind kind, const Route *routes, size_t longest,
                                    bool *done) {
    *done = kind != ALL_TO_ALL || ctx->x != ctx->out;
    EACH_PEER(ctx, peer) {
        Span from = routes[peer].send, to = routes[peer].receive;
        *exposure_in(inbox(ctx, peer)) = (Exposure){
            .from = from.bytes ? (char *)ctx->x + from.start : NULL,
            .to = to.bytes ? ctx->out + to.start : NULL,
            .in_place = !*done,
        };
    }
    Outcome outcome = meet_in_boxes(ctx);
    if (outcome != AGREED)
        return outcome;
    EACH_PEER(ctx, peer)
        *done = *done && !exposure_in(inbox(ctx, peer))->in_place;
    if (!*done)
        return AGREED;

    bool all_are_busy = kind == ALL_GATHER || kind == ALL_TO_ALL;
    size_t step = all_are_busy ? longest : MIN(ROUND_UP(longest / 2, PAGE), SHARED_COPY_BYTES);
    keep_own(ctx, routes[ctx->rank].send, routes[ctx->rank].receive);
    EACH_PEER(ctx, peer)
        if (!copy_route(ctx, peer, READ, routes[peer].receive, step))
            return FAILED;
    EACH_PEER(ctx, peer)
        if (!copy_route(ctx, peer, WRITE, routes[peer].send, step))
            return FAILED;
    return meet_in_boxes(ctx); /* No rank may leave while another is still using its arrays. */
}

/* Chooses a way and takes it. `longest` is the most bytes on any route of any rank, so all ranks
 * choose alike. */
static Outcome direct_in_boxes(Context *ctx, Kind kind, int root, const Route *routes,
                               size_t longest) {
    resume_rounds(ctx);
    /* In place, the lines of `out` have just been read, and are in the cache anyway. */
    bool just_read = ctx->x == ctx->out && (ctx->kernel || kind == ALL_TO_ALL);
    ctx->streams = longest >= STREAM_BYTES && !just_read;
    bool whole = kind == ALL_REDUCE || kind == REDUCE, done = false;
    Outcome outcome = AGREED;
    /* A reduction gains nothing from one copy: it brings each operand through the cache anyway. */
    if (ctx->single_copy && !ctx->kernel && longest >= SINGLE_COPY_BYTES)
        outcome = exchange_in_one_copy(ctx, kind, routes, longest, &done);
    if (outcome == AGREED && !done)
        outcome = whole && longest * (ctx->size - 1) > ONE_ROUND_BYTES
                      ? reduce_in_pieces(ctx, longest, kind == REDUCE ? root : -1)
                      : exchange(ctx, routes, longest);
    if (ctx->streams)
        atomic_thread_fence(memory_order_seq_cst); /* Nothing else orders streamed stores. */
    return outcome;
}
