/* The handshake by messages, and the algorithm "direct" that rides on it.
 *
 * backends/handshake.py explains it. Ranks may take either version, so the messages are the same.
 */

#pragma once

#include "context.h"

typedef struct {
    uint64_t digest, differs;
    uint64_t start, stop; /* The bytes of the payload that `data` holds. */
    char data[];
} Message;

/* The memory has the count of handshakes, and then room for a message and two for each step. */
static Message *message_at(const Context *ctx, size_t index) {
    return (Message *)((char *)ctx->memory.buf + CACHE_LINE + index * (CACHE_LINE + ctx->capacity));
}

/* Merges two messages, of which `a` is from the lower rank. It writes only to `theirs`, which is
 * one of the two, and to `spare`, since the other may still be on its way to some rank. */
static Message *merge(const Context *ctx, Message *a, Message *b, Message *theirs, Message *spare) {
    if (a->differs || b->differs || a->digest != b->digest) {
        *theirs = (Message){.differs = true};
        return theirs;
    }
    if (a->start == a->stop || b->start == b->stop)
        return a->start == a->stop ? b : a;
    if (ctx->kernel) {
        ctx->kernel->combine(theirs->data, a->data, b->data, a->stop);
        return theirs;
    }
    size_t start = MIN(a->start, b->start), stop = MAX(a->stop, b->stop);
    *spare = (Message){a->digest, false, start, stop};
    if (a->start > b->start) {
        Message *first = b;
        b = a, a = first;
    }
    size_t known = a->stop - start,
           shared = a->stop > b->start ? MIN(a->stop, b->stop) - b->start : 0;
    char *later = spare->data + (b->start - start);
    copy_bytes(spare->data, a->data, known);
    memset(spare->data + known, 0, MAX(a->stop, b->start) - a->stop);
    bor_uint8(later, later, b->data, shared);
    copy_bytes(later + shared, b->data + shared, b->stop - b->start - shared);
    return spare;
}

static bool has_sent(Context *ctx) {
    while (ctx->send_count && retire(ctx->endpoint, &ctx->sends[ctx->send_count - 1]))
        ctx->send_count--;
    return !ctx->send_count;
}

/* Takes the steps, from the first message. Returns the last, or NULL if a wait failed. */
static Message *circulate(Context *ctx) {
    Message *mine = message_at(ctx, 0);
    bool fine = true;
    ctx->meeting = ++*(uint64_t *)ctx->memory.buf;
    for (size_t index = 0; fine && index < ctx->step_count; index++) {
        Step step = ctx->steps[index];
        if (step.verb == SEND) {
            size_t bytes = sizeof *mine + mine->stop - mine->start;
            ctx->sends[ctx->send_count++] = start_send(ctx->endpoint, (char *)mine, bytes,
                                                       (int)ctx->ranks[step.peer], ctx->tags[0]);
            continue;
        }
        Message *theirs = message_at(ctx, 2 * index + 1), *spare = message_at(ctx, 2 * index + 2);
        fine = receive_from(ctx, (int)step.peer, ctx->tags[0], (char *)theirs,
                            sizeof *theirs + ctx->capacity);
        if (fine && step.verb == COMBINE)
            mine = step.peer < ctx->rank ? merge(ctx, theirs, mine, theirs, spare)
                                         : merge(ctx, mine, theirs, theirs, spare);
        else
            mine = theirs;
    }
    fine = fine && wait_until(ctx, has_sent);
    ctx->meeting = 0;
    /* They are not withdrawn: a rank that is only late may still finish this call. */
    for (; ctx->send_count; ctx->send_count--)
        if (ctx->sends[ctx->send_count - 1])
            detach(ctx->endpoint, ctx->sends[ctx->send_count - 1]);
    return fine ? mine : NULL;
}

static Span within(Span span, Span window) {
    size_t start = MAX(span.start, window.start);
    size_t stop = MIN(span.start + span.bytes, window.start + window.bytes);
    return start < stop ? (Span){start, stop - start} : (Span){window.start, 0};
}

/* Runs a collective as an all-reduce of all of its chunks, `total` bytes, a messageful at a time.
 * The first span is x's place among them, and the others, one after another, are out's. */
static Outcome direct_by_messages(Context *ctx, const Span *spans, size_t count, size_t total) {
    const Kernel *kernel = ctx->kernel;
    size_t growth = kernel && kernel->widen ? 2 : 1;
    Span window = {0, ctx->capacity / growth};
    do {
        Message *message = message_at(ctx, 0);
        Span given = within(spans[0], window);
        size_t start = (given.start - window.start) * growth;
        *message = (Message){ctx->digest, false, start, start + given.bytes * growth};
        if (given.bytes && growth > 1)
            kernel->widen(message->data, ctx->x + (given.start - spans[0].start), given.bytes / 2);
        else if (given.bytes)
            copy_bytes(message->data, ctx->x + (given.start - spans[0].start), given.bytes);
        if (!(message = circulate(ctx)))
            return FAILED;
        if (message->differs)
            return DISAGREED;

        size_t filled = 0;
        for (const Span *span = spans + 1; span < spans + count; filled += span++->bytes) {
            Span taken = within(*span, window);
            if (!taken.bytes)
                continue;
            char *from = message->data + ((taken.start - window.start) * growth - message->start);
            char *to = ctx->out + filled + (taken.start - span->start);
            if (kernel && kernel->divide)
                kernel->divide(from, ctx->size, taken.bytes * growth);
            if (growth > 1)
                kernel->narrow(to, from, taken.bytes / 2);
            else
                copy_bytes(to, from, taken.bytes);
        }
    } while ((window.start += window.bytes) < total);
    return AGREED;
}
