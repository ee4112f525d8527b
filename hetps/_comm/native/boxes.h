/* The handshake through shared memory. backends/shared_memory.py explains its boxes and rounds. */

#pragma once

#include "context.h"

/* What one rank posts to another in a round. */
typedef struct {
    _Atomic uint64_t round;
    uint64_t digest;
    char small[CACHE_LINE - 2 * sizeof(uint64_t)]; /* Arrives in the same line as `round`. */
    char large[];
} Box;

static Box *box_at(const Context *ctx, size_t row, size_t column) {
    size_t box_bytes = sizeof(Box) + ctx->capacity;
    return (Box *)((char *)ctx->memory.buf + (row * ctx->size + column) * box_bytes);
}

/* What `peer` posted in the latest round. This rank's next post to it goes in the same place. */
static Box *inbox(const Context *ctx, int peer) {
    return ctx->round % 2 ? box_at(ctx, ctx->rank, peer) : box_at(ctx, peer, ctx->rank);
}

/* What this rank posted to `peer` in the latest round. */
static Box *outbox(const Context *ctx, int peer) {
    return ctx->round % 2 ? box_at(ctx, peer, ctx->rank) : box_at(ctx, ctx->rank, peer);
}

static char *payload(const Context *ctx, int peer, size_t bytes) {
    Box *held = inbox(ctx, peer);
    return bytes <= sizeof held->small ? held->small : held->large;
}

/* Python may have run rounds too. */
static void resume_rounds(Context *ctx) {
    ctx->round = atomic_load_explicit(&inbox(ctx, ctx->rank)->round, memory_order_relaxed);
}

static bool has_posted(const Context *ctx, int peer) {
    return atomic_load_explicit(&inbox(ctx, peer)->round, memory_order_acquire) == ctx->round;
}

static bool all_have_posted(Context *ctx) {
    EACH_PEER(ctx, peer)
        if (!has_posted(ctx, peer))
            return false;
    return true;
}

/* Posts the next round, whose payloads are in place, and waits for everyone else's. */
static Outcome meet_in_boxes(Context *ctx) {
    EACH_PEER(ctx, peer) {
        Box *outgoing = inbox(ctx, peer);
        outgoing->digest = ctx->digest;
        atomic_store_explicit(&outgoing->round, ctx->round + 1, memory_order_release);
    }
    Box *own = inbox(ctx, ctx->rank);
    atomic_store_explicit(&own->round, ++ctx->round, memory_order_relaxed);
    atomic_store_explicit(&ctx->awaited, -1, memory_order_relaxed);
    if (!wait_until(ctx, all_have_posted))
        return FAILED;
    EACH_PEER(ctx, peer)
        if (inbox(ctx, peer)->digest != ctx->digest)
            return DISAGREED;
    return AGREED;
}
