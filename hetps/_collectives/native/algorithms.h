/* The collectives within a host. None writes to `out` before its first round has agreed. */

#pragma once

#include "rounds.h" /* First, as Python.h must be. */

#include <errno.h>
#include <sys/uio.h>

/* In the order of KINDS in collective.py. */
typedef enum {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, SCATTER, GATHER, ALL_GATHER, ALL_TO_ALL, KINDS
} Kind;

#ifndef P1
#define P1 32
#endif
#ifndef P2
#define P2 16
#endif
#ifndef P3
#define P3 64
#endif
enum {
    BLOCK_BYTES = 8 << 10,         /* Stays in the first-level cache. */
    GIL_BYTES = 32 << 10,          /* Smaller calls are over sooner than the GIL changes hands. */
    ONE_ROUND_BYTES = P1 << 10,    /* Sent to all peers; above it, two rounds move less. */
    ONE_WAY_REACH_BYTES = P2 << 10, /* From here one copy by the kernel beats two through a box. */
    TWO_WAY_REACH_BYTES = P3 << 10, /* Boxes are quicker when they are full in both directions. */
};

/* Combines the board's operands in rank order, so that every rank gets the same bits. The result
 * goes to `out` and, if given, to `copy`; either may be one of the operands. */
static void fold(const Call *call, char *out, char *copy, size_t bytes) {
    const Kernel *kernel = call->kernel;
    const char **operands = call->board->operands;
    int ranks = call->board->size;
    _Alignas(CACHE_LINE) char total[2 * BLOCK_BYTES], wide[2 * BLOCK_BYTES];
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES) {
        size_t length = MIN(BLOCK_BYTES, bytes - at);
        if (kernel->widen) {
            kernel->widen(total, operands[0] + at, length / 2);
            for (int rank = 1; rank < ranks; rank++) {
                kernel->widen(wide, operands[rank] + at, length / 2);
                kernel->combine(total, total, wide, 2 * length);
            }
            if (kernel->divide)
                kernel->divide(total, ranks, 2 * length);
            kernel->narrow(out + at, total, length / 2);
        } else {
            for (int rank = 1; rank < ranks; rank++)
                kernel->combine(rank == ranks - 1 ? out + at : total,
                                rank == 1 ? operands[0] + at : total, operands[rank] + at, length);
            if (kernel->divide)
                kernel->divide(out + at, ranks, length);
        }
        if (copy)
            copy_bytes(copy + at, out + at, length);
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
        copy_bytes(call->out + span.start, payload(call, peer, span.bytes), span.bytes);
}

static void keep_own(const Call *call, Span from, Span to) {
    if (to.bytes && call->out + to.start != call->x + from.start)
        copy_bytes(call->out + to.start, call->x + from.start, to.bytes);
}

static void gather_operands(const Call *call, Span own) {
    const Board *board = call->board;
    board->operands[board->rank] = call->x + own.start;
    EACH_PEER(board, peer)
        board->operands[peer] = payload(call, peer, own.bytes);
}

/* Follows the routes, a boxful per round. With a kernel, what arrives is reduced. */
static Outcome exchange(Call *call, const Route *routes, size_t longest) {
    const Board *board = call->board;
    size_t capacity = board->box_bytes - sizeof(Box), done = 0;
    do {
        EACH_PEER(board, peer)
            post(call, peer, part(routes[peer].send, done, capacity));
        Outcome outcome = meet(call);
        if (outcome != AGREED)
            return outcome;
        Span from = part(routes[board->rank].send, done, capacity);
        Span to = part(routes[board->rank].receive, done, capacity);
        if (!call->kernel) {
            EACH_PEER(board, peer)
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
    const Board *board = call->board;
    size_t stride = (board->box_bytes - sizeof(Box)) * board->size;
    bool wanted = root < 0 || root == board->rank;
    for (size_t done = 0; done < bytes; done += stride) {
        Span whole = {done, MIN(stride, bytes - done)};
        size_t piece = ((whole.bytes - 1) / (CACHE_LINE * board->size) + 1) * CACHE_LINE;
        EACH_PEER(board, peer)
            post(call, peer, part(whole, peer * piece, piece));
        Outcome outcome = meet(call);
        if (outcome != AGREED)
            return outcome;

        Span own = part(whole, board->rank * piece, piece);
        int first = root < 0 ? (board->rank + 1) % board->size : root;
        char *kept = wanted ? call->out + own.start : NULL;
        gather_operands(call, own);
        if (first == board->rank)
            fold(call, kept, NULL, own.bytes);
        else
            fold(call, payload(call, first, own.bytes), kept, own.bytes);
        EACH_PEER(board, peer)
            if (root < 0 && peer != first)
                copy_bytes(payload(call, peer, own.bytes), kept, own.bytes);
        if ((outcome = meet(call)) != AGREED)
            return outcome;

        EACH_PEER(board, peer)
            if (wanted)
                take(call, peer, part(whole, peer * piece, piece));
    }
    return AGREED;
}

/* Where a rank's peer may read what is meant for it, and write what it has to give. */
typedef struct {
    char *send, *receive;
    pid_t pid; /* 0 declines. */
    bool busy; /* It has a piece of its own to copy. */
    int error; /* In the second round. */
} Offer;

static int copy_across(pid_t pid, char *local, char *remote, size_t bytes, bool push) {
    for (size_t done = 0; done < bytes;) {
        struct iovec here = {local + done, bytes - done}, there = {remote + done, bytes - done};
        ssize_t moved = (push ? process_vm_writev : process_vm_readv)(pid, &here, 1, &there, 1, 0);
        if (moved <= 0)
            return moved ? errno : EFAULT;
        done += (size_t)moved;
    }
    return 0;
}

/* How much of a transfer its sender makes. A root takes its share only if it would be idle. */
static size_t pushed(Kind kind, size_t bytes, int ranks, bool sender_busy, bool receiver_busy) {
    if (kind == GATHER)
        return receiver_busy ? bytes : bytes - bytes / ranks;
    return (kind == BROADCAST || kind == SCATTER) && !sender_busy ? bytes / ranks : 0;
}

/* Copies straight between the ranks' arrays. Clears `*reached` on all ranks if any could not. */
static Outcome reach_across(Call *call, Kind kind, const Route *routes, bool *reached) {
    Board *board = call->board;
    /* In place, an all-to-all would overwrite what others have yet to read. */
    bool willing = kind != ALL_TO_ALL || call->x != call->out;
    Route own = routes[board->rank];
    bool busy = own.receive.bytes && call->x + own.send.start != call->out + own.receive.start;
    EACH_PEER(board, peer)
        *(Offer *)inbox(call, peer)->small = (Offer){(char *)call->x + routes[peer].send.start,
                                                     call->out + routes[peer].receive.start,
                                                     willing ? board->pid : 0, busy, 0};
    Outcome outcome = meet(call);
    *reached = willing;
    EACH_PEER(board, peer)
        *reached &= outcome == AGREED && ((Offer *)inbox(call, peer)->small)->pid != 0;
    if (!*reached)
        return outcome;

    int error = 0;
    EACH_PEER(board, peer) {
        Offer offer = *(Offer *)inbox(call, peer)->small;
        Span send = routes[peer].send, receive = routes[peer].receive;
        size_t given = pushed(kind, receive.bytes, board->size, offer.busy, busy);
        if (!error)
            error = copy_across(offer.pid, (char *)call->x + send.start, offer.receive,
                                pushed(kind, send.bytes, board->size, busy, offer.busy), true);
        if (!error)
            error = copy_across(offer.pid, call->out + receive.start + given, offer.send + given,
                                receive.bytes - given, false);
    }
    keep_own(call, own.send, own.receive);

    EACH_PEER(board, peer)
        ((Offer *)inbox(call, peer)->small)->error = error;
    outcome = meet(call);
    *reached = !error;
    EACH_PEER(board, peer)
        *reached &= outcome == AGREED && !((Offer *)inbox(call, peer)->small)->error;
    if (!*reached)
        board->pid = 0; /* Most often the system forbids it, and will again. */
    return outcome;
}

/* `longest` is the most bytes on any route of any rank, so all ranks choose alike. */
static Outcome run(Call *call, Kind kind, int root, const Route *routes, size_t longest) {
    Board *board = call->board;
    call->round = atomic_load_explicit(&inbox(call, board->rank)->round, memory_order_relaxed);
    if (longest > GIL_BYTES)
        release_gil(call);
    bool one_way = kind == BROADCAST || kind == SCATTER || kind == GATHER, done = false;
    Outcome outcome = AGREED;
    if ((kind == ALL_REDUCE || kind == REDUCE) && longest * (board->size - 1) > ONE_ROUND_BYTES) {
        outcome = reduce_in_pieces(call, longest, kind == REDUCE ? root : -1);
        done = true;
    } else if (!call->kernel && board->pid &&
               longest >= (one_way ? ONE_WAY_REACH_BYTES : TWO_WAY_REACH_BYTES)) {
        outcome = reach_across(call, kind, routes, &done);
    }
    if (!done && outcome == AGREED)
        outcome = exchange(call, routes, longest);
    take_gil(call);
    return outcome;
}
