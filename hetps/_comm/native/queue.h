/* The queue in shared memory that carries one rank's messages to another rank on its host.
 *
 * Every message takes one slot. Where its data is depends on its size:
 *
 *     INLINE    in the slot
 *     IN_RING   in the queue's ring of bytes, from which the receiver copies it a second time
 *     OFFERED   still in the sender's buffer, from which the receiver can copy it by itself
 *     BY_MPI    in an MPI message, if none of those has room or is allowed
 *
 * If no slot is free either, the slot itself goes by MPI. So a send never waits for room, and what
 * a rank has sent needs no further call to hetps in order to arrive.
 */

#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "system.h"

enum { SLOTS = 64, OFFERS = 64, INLINE_BYTES = 112 };

typedef enum { INLINE, IN_RING, OFFERED, BY_MPI, FRAGMENT } Carrier;

typedef struct {
    int32_t tag;
    uint32_t bytes : 29, carrier : 3;
    union {
        char data[INLINE_BYTES];
        struct {
            uint64_t position;      /* In the ring. */
            uint64_t offer, offset; /* The index of an offer, and a FRAGMENT's place in it. */
        };
    };
} Entry;

typedef struct {
    _Atomic uint64_t number; /* Counts the queue's messages from 1, and is written last. */
    Entry entry;
} Slot;

/* MOVING: the sender is putting the data elsewhere, so that its caller can have the buffer back. */
typedef enum { OPEN, MOVING, CLAIMED, WITHDRAWN } OfferState;

/* A message that waits in its sender's memory until the receiver claims it.
 *
 * A sender that is only waiting then feeds it through the ring in FRAGMENTs, so that both cores
 * copy at the speed of the cache. From a busy sender the receiver reads it directly, in one copy.
 */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int state, users;
    char *from, *to;
    _Atomic double tested;                /* When the sender last looked. */
    _Atomic size_t begun, read, streamed; /* Bytes: taken by either, and arrived in each way. */
} Offer;

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t slots_read, ring_read; /* Written by the receiver. */
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t slots_by_mpi;
    _Alignas(2 * CACHE_LINE) Slot slots[SLOTS];
    Offer offers[OFFERS];
    char ring[];
} Queue;

/* The sender's end. It looks at the receiver's counts only when the queue seems to be full. */
typedef struct {
    Queue *queue;
    uint64_t messages, slots_written, ring_written, slots_read, ring_read;
} Writer;

typedef struct {
    Queue *queue;
    uint64_t messages, slots_read, slots_by_mpi;
} Reader;

static Slot *free_slot(Writer *out) {
    if (out->slots_written - out->slots_read == SLOTS)
        out->slots_read = atomic_load_explicit(&out->queue->slots_read, memory_order_acquire);
    bool full = out->slots_written - out->slots_read == SLOTS;
    return full ? NULL : &out->queue->slots[out->slots_written % SLOTS];
}

static void publish(Writer *out, Slot *slot) {
    out->slots_written++;
    atomic_store_explicit(&slot->number, ++out->messages, memory_order_release);
}

/* Reserves adjacent bytes of the ring. Positions count all the bytes that ever went through it. */
static bool reserve(Writer *out, size_t ring_bytes, size_t bytes, uint64_t *position) {
    uint64_t start = out->ring_written;
    if (start % ring_bytes + bytes > ring_bytes)
        start = ROUND_UP(start, ring_bytes);
    if (start + bytes - out->ring_read > ring_bytes)
        out->ring_read = atomic_load_explicit(&out->queue->ring_read, memory_order_acquire);
    if (start + bytes - out->ring_read > ring_bytes)
        return false;
    out->ring_written = ROUND_UP(start + bytes, CACHE_LINE);
    *position = start;
    return true;
}

static Offer *free_offer(Queue *queue) {
    for (Offer *offer = queue->offers; offer < queue->offers + OFFERS; offer++)
        if (!atomic_load_explicit(&offer->users, memory_order_acquire))
            return offer;
    return NULL;
}

static bool change(Offer *offer, int from, int to) {
    return atomic_compare_exchange_strong(&offer->state, &from, to);
}

/* The slot of the next message, or NULL if it has not come or went by MPI. */
static const Slot *next_slot(const Reader *in) {
    const Slot *slot = &in->queue->slots[in->slots_read % SLOTS];
    return atomic_load_explicit(&slot->number, memory_order_acquire) == in->messages + 1 ? slot
                                                                                         : NULL;
}

/* Gives the next slot and its part of the ring back to the sender. */
static void consume(Reader *in, const Entry *entry) {
    if (entry->carrier == IN_RING || entry->carrier == FRAGMENT)
        atomic_store_explicit(&in->queue->ring_read, entry->position + entry->bytes,
                              memory_order_release);
    in->messages++;
    atomic_store_explicit(&in->queue->slots_read, ++in->slots_read, memory_order_release);
}
