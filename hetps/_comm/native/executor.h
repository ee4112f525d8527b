/* Runs a plan that backends/lowering.py has turned into a flat array of instructions.
 *
 * As in backends/executor.py, the plan runs once for each slice, and a few slices are under way at
 * once, each in its own lane.
 */

#pragma once

#include "context.h"

enum { IN_X = -1, IN_OUT = -2, KEPT_SCRATCH_BYTES = 4 << 20 };

typedef struct {
    int64_t space; /* IN_X, IN_OUT, or the number of a register, which holds a scratch buffer. */
    int64_t offset;
} Place;

typedef struct {
    int64_t verb, number; /* A peer, the index of a send, or a divisor. */
    int64_t count;        /* Bytes, or the elements of a conversion. */
    Place to, a, b;
} Instruction;

/* Slices in a row that have the same sizes, and so the same instructions. */
typedef struct {
    int64_t stop_slice, first_instruction, stop_instruction;
} Stretch;

typedef struct {
    int64_t stride; /* The bytes of x and of out from one slice to the next. */
    int64_t scratch_bytes, registers, sends, stretch_count;
    Stretch stretches[]; /* The instructions follow. */
} Program;

struct Scratch {
    Scratch *next;
    size_t sends_before; /* It is free once so many of its lane's sends have finished. */
    _Alignas(CACHE_LINE) char data[];
};

struct Lane {
    int64_t slice;
    const Instruction *next, *stop; /* NULL once the lane has no slice left. */
    Transfer *receive, **sends;
    size_t sent, settled;
    int *dests;
    Scratch **registers, *first_released, *last_released;
};

static void free_spare_scratch(Context *ctx) {
    for (Scratch *each; (each = ctx->spare); free(each))
        ctx->spare = each->next;
}

static void begin_slice(const Program *program, Lane *lane) {
    const Stretch *stretch = program->stretches, *end = stretch + program->stretch_count;
    while (stretch < end && lane->slice >= stretch->stop_slice)
        stretch++;
    lane->next = stretch < end ? (const Instruction *)end + stretch->first_instruction : NULL;
    lane->stop = stretch < end ? (const Instruction *)end + stretch->stop_instruction : NULL;
    lane->sent = lane->settled = 0;
}

/* Tests the lane's oldest sends, and frees the scratch buffers that only they were reading. */
static void settle(Context *ctx, Lane *lane) {
    while (lane->settled < lane->sent && retire(ctx->endpoint, &lane->sends[lane->settled]))
        lane->settled++;
    for (Scratch *each; (each = lane->first_released) && each->sends_before <= lane->settled;) {
        lane->first_released = each->next;
        each->next = ctx->spare;
        ctx->spare = each;
    }
}

static char *address_of(const Context *ctx, const Lane *lane, Place place) {
    if (place.space >= 0)
        return lane->registers[place.space]->data + place.offset;
    int64_t skipped = lane->slice * ((const Program *)ctx->program)->stride;
    return (place.space == IN_X ? (char *)ctx->x : ctx->out) + skipped + place.offset;
}

/* Carries out the lane's next instruction. False if that has to wait. */
static bool perform(Context *ctx, Lane *lane) {
    const Instruction *it = lane->next;
    const Kernel *kernel = ctx->kernel;
    int tag = ctx->tags[1 + (lane - ctx->lanes)];
    size_t count = (size_t)it->count;
    Scratch *scratch;
#define AT(place) address_of(ctx, lane, it->place)
    switch ((Verb)it->verb) {
    case SEND:
        lane->dests[lane->sent] = (int)it->number;
        lane->sends[lane->sent++] =
            start_send(ctx->endpoint, AT(a), count, (int)ctx->ranks[it->number], tag);
        break;
    case RECEIVE:
        if (!lane->receive)
            lane->receive =
                start_receive(ctx->endpoint, AT(to), count, (int)ctx->ranks[it->number], tag);
        return retire(ctx->endpoint, &lane->receive);
    case WAIT:
        return retire(ctx->endpoint, &lane->sends[it->number]);
    case COMBINE:
        kernel->combine(AT(to), AT(a), AT(b), count);
        break;
    case COPY:
        copy_bytes(AT(to), AT(a), count);
        break;
    case WIDEN:
        kernel->widen(AT(to), AT(a), count);
        break;
    case NARROW:
        kernel->narrow(AT(to), AT(a), count);
        break;
    case DIVIDE:
        kernel->divide(AT(to), (int)it->number, count);
        break;
    case ACQUIRE:
        if (!ctx->spare)
            settle(ctx, lane);
        if ((scratch = ctx->spare))
            ctx->spare = scratch->next;
        else if (!(scratch = aligned_alloc(CACHE_LINE, sizeof *scratch + ctx->scratch_bytes)))
            ctx->failure = "there is too little memory; free some";
        return (lane->registers[it->to.space] = scratch);
    case RELEASE:
        scratch = lane->registers[it->to.space];
        scratch->next = NULL, scratch->sends_before = lane->sent;
        *(lane->first_released ? &lane->last_released->next : &lane->first_released) = scratch;
        lane->last_released = scratch;
        break;
    }
#undef AT
    return true;
}

/* Takes every lane as far as it can go. True if anything has happened. */
static bool advance(Context *ctx) {
    bool moved = false;
    for (Lane *lane = ctx->lanes; lane < ctx->lanes + LANES; lane++) {
        while (lane->next && (lane->next == lane->stop || perform(ctx, lane))) {
            moved = true;
            if (lane->next != lane->stop && ++lane->next != lane->stop)
                continue;
            settle(ctx, lane); /* A slice ends by waiting for all of its sends. */
            lane->slice += LANES;
            begin_slice(ctx->program, lane);
        }
        if (lane->next && lane->next->verb == RECEIVE) {
            settle(ctx, lane);
            ctx->awaited = (int)lane->next->number;
        } else if (lane->next && lane->next->verb == WAIT) {
            ctx->awaited = lane->dests[lane->next->number];
        }
    }
    return moved;
}

static bool is_running(const Context *ctx) {
    for (int lane = 0; lane < LANES; lane++)
        if (ctx->lanes[lane].next)
            return true;
    return false;
}

static Outcome execute(Context *ctx, const Program *program) {
    if ((size_t)program->scratch_bytes > ctx->scratch_bytes) {
        free_spare_scratch(ctx);
        ctx->scratch_bytes = ROUND_UP((size_t)program->scratch_bytes, PAGE);
    }
    size_t sends = (size_t)program->sends, pointers = 2 * sends + (size_t)program->registers;
    ctx->program = program;
    ctx->lanes = allocate_small(LANES * (sizeof(Lane) + pointers * sizeof(void *)));
    for (int index = 0; index < LANES; index++) {
        void **room = (void **)(ctx->lanes + LANES) + index * pointers;
        ctx->lanes[index] = (Lane){.slice = index,
                                   .sends = (Transfer **)room,
                                   .dests = (int *)(room + sends),
                                   .registers = (Scratch **)(room + 2 * sends)};
        begin_slice(program, &ctx->lanes[index]);
    }
    bool fine = true;
    while (fine && is_running(ctx))
        fine = wait_until(ctx, advance);
    /* Scratch buffers that are in use are never freed, since MPI may still touch them. */
    for (Lane *lane = ctx->lanes; !fine && lane < ctx->lanes + LANES; lane++) {
        abandon(ctx->endpoint, &lane->receive);
        while (lane->sent)
            abandon(ctx->endpoint, &lane->sends[--lane->sent]);
    }
    free(ctx->lanes);
    if (ctx->scratch_bytes > KEPT_SCRATCH_BYTES) {
        free_spare_scratch(ctx);
        ctx->scratch_bytes = 0;
    }
    return fine ? AGREED : FAILED;
}
