/* Non-blocking sends and receives: through a queue to a rank on this host, and by MPI to others.
 *
 * As in MPI, messages between two ranks with one tag match in order, and a receive may be longer
 * than its message. Any thread may start transfers, and moves its own along by testing them.
 * Nothing here needs the GIL.
 */

#pragma once

#include <pthread.h>

#include "kernels.h"
#include "mpi.h"
#include "queue.h"

enum {
    EAGER_BYTES = 32 << 10, /* Longer messages wait for their receive. */
    FRAGMENT_BYTES = 32 << 10,
    READ_BYTES = 256 << 10,
};

static const double ATTENTIVE_SECONDS = 30e-6;

enum { FRAGMENT_TAG = -1 };

typedef enum { UNMATCHED, WITH_MPI, COPYING, DONE } State;

typedef struct Transfer {
    struct Transfer *next;
    _Atomic State state;
    bool sending;
    int peer, tag;
    char *data;
    size_t bytes, streamed;
    void *owned; /* Freed with the transfer. */
    Offer *offer;
    int pending;
    Handle requests[2]; /* For the data, and for a slot that goes by MPI. */
    Entry entry;
} Transfer;

typedef struct {
    Transfer *first, *last;
} List;

/* Another rank on this host. */
typedef struct {
    int rank;
    pid_t process;
    Writer out;
    Reader in;
    List posted, unexpected;
    Transfer *slot_by_mpi;
} Neighbor;

/* The Python type `_native.Endpoint`. */
typedef struct {
    PyObject_HEAD
    Mpi mpi;
    Py_buffer memory;
    int rank, size, slot_tag, data_tag_offset;
    size_t ring_bytes;
    bool single_copy;
    Neighbor **neighbors; /* By rank; NULL for the ranks of other hosts. */
    pthread_mutex_t lock; /* For the neighbors, and for `detached`. */
    List detached;        /* Transfers that nobody waits for. */
    const char *_Atomic failure;
} Endpoint;

static void append(List *list, Transfer *transfer) {
    transfer->next = NULL;
    *(list->first ? &list->last->next : &list->first) = transfer;
    list->last = transfer;
}

static Transfer *take_out(List *list, Transfer *transfer) {
    Transfer *before = NULL;
    for (Transfer *each = list->first; transfer && each != transfer; each = each->next)
        before = each;
    if (transfer)
        *(before ? &before->next : &list->first) = transfer->next;
    if (transfer && transfer == list->last)
        list->last = before;
    return transfer;
}

static Transfer *first_with(const List *list, int tag) {
    Transfer *each = list->first;
    while (each && each->tag != tag)
        each = each->next;
    return each;
}

static Transfer *new_transfer(bool sending, const char *data, size_t bytes, int peer, int tag) {
    Transfer *transfer = allocate_small(sizeof *transfer);
    memset(transfer, 0, offsetof(Transfer, requests));
    transfer->sending = sending, transfer->peer = peer, transfer->tag = tag;
    transfer->data = (char *)data, transfer->bytes = bytes;
    return transfer;
}

static void free_transfer(Transfer *transfer) {
    free(transfer->owned);
    free(transfer);
}

static void set_state(Transfer *transfer, State state) {
    atomic_store_explicit(&transfer->state, state, memory_order_release);
}

/* A transfer that fails never finishes. Whoever waits for one looks at `failure`. */
static bool succeeded(Endpoint *end, int mpi_error) {
    if (mpi_error)
        end->failure = "the MPI library reported an error; see what it printed";
    return !mpi_error;
}

static bool access_neighbor(Endpoint *end, int rank, Access access, char *here, char *there,
                            size_t bytes) {
    if (copy_across(end->neighbors[rank]->process, access, here, there, bytes))
        return true;
    if (errno == ESRCH)
        nap(2); /* The rank has died. Its launcher is about to end the job, and knows why. */
    end->failure = "the memory of another rank on this host could not be reached; "
                   "if that rank is alive, set HETPS_SINGLE_COPY=0";
    return false;
}

static void hand_to_mpi(Endpoint *end, Transfer *transfer, void *data, size_t bytes, int tag) {
    Handle *request = &transfer->requests[transfer->pending++];
    succeeded(end,
              mpi_start(&end->mpi, transfer->sending, data, bytes, transfer->peer, tag, request));
    set_state(transfer, WITH_MPI);
}

static bool finished_in_mpi(Endpoint *end, Transfer *transfer) {
    int done = 1;
    while (transfer->pending && !end->failure &&
           succeeded(end, mpi_test(&end->mpi, &transfer->requests[transfer->pending - 1], &done)) &&
           done)
        transfer->pending--;
    return !transfer->pending;
}

/* Sends without MPI, if there is room. False if nothing was sent. */
static bool enqueue(Endpoint *end, Transfer *send) {
    Neighbor *neighbor = end->neighbors[send->peer];
    if (!neighbor)
        return false;
    pthread_mutex_lock(&end->lock);
    Writer *out = &neighbor->out;
    Slot *slot = free_slot(out);
    size_t bytes = send->bytes, eager = end->single_copy ? EAGER_BYTES : end->ring_bytes / 2;
    Carrier carrier = BY_MPI;
    uint64_t place = 0;
    if (slot && bytes <= INLINE_BYTES) {
        carrier = INLINE;
        memcpy(slot->entry.data, send->data, bytes);
    } else if (slot && bytes <= eager && reserve(out, end->ring_bytes, bytes, &place)) {
        carrier = IN_RING;
        copy_bytes(out->queue->ring + place % end->ring_bytes, send->data, bytes);
        slot->entry.position = place;
    } else if (slot && end->single_copy && (send->offer = free_offer(out->queue))) {
        carrier = OFFERED;
        *send->offer = (Offer){.state = OPEN, .users = 2, .from = send->data, .tested = now()};
        slot->entry.offer = (uint64_t)(send->offer - out->queue->offers);
    }
    if (carrier != BY_MPI) {
        slot->entry.tag = send->tag, slot->entry.bytes = bytes, slot->entry.carrier = carrier;
        publish(out, slot);
        set_state(send, carrier == OFFERED ? COPYING : DONE);
    }
    pthread_mutex_unlock(&end->lock);
    return carrier != BY_MPI;
}

static void send_by_mpi(Endpoint *end, Transfer *send) {
    Neighbor *neighbor = end->neighbors[send->peer];
    if (!neighbor) {
        hand_to_mpi(end, send, send->data, send->bytes, send->tag);
        return;
    }
    pthread_mutex_lock(&end->lock);
    Writer *out = &neighbor->out;
    Slot *slot = free_slot(out);
    send->entry = (Entry){.tag = send->tag, .bytes = send->bytes, .carrier = BY_MPI};
    if (slot) {
        slot->entry = send->entry;
        publish(out, slot);
    } else {
        hand_to_mpi(end, send, &send->entry, sizeof send->entry, end->slot_tag);
        out->messages++;
        out->queue->slots_by_mpi++;
    }
    hand_to_mpi(end, send, send->data, send->bytes, send->tag + end->data_tag_offset);
    pthread_mutex_unlock(&end->lock);
}

static Transfer *start_send(Endpoint *end, const char *data, size_t bytes, int peer, int tag) {
    Transfer *send = new_transfer(true, data, bytes, peer, tag);
    if (!enqueue(end, send))
        send_by_mpi(end, send);
    return send;
}

/* `data` is where an INLINE or IN_RING message's bytes are. */
static void match(Endpoint *end, Transfer *receive, const Entry *entry, const char *data) {
    if (entry->bytes > receive->bytes) {
        end->failure = "a message was longer than its buffer, which is a bug in hetps";
        receive->pending = 1;
        set_state(receive, WITH_MPI);
    } else if (entry->carrier == OFFERED) {
        receive->offer = &end->neighbors[receive->peer]->in.queue->offers[entry->offer];
        receive->offer->to = receive->data;
        receive->bytes = entry->bytes;
        set_state(receive, COPYING);
    } else if (entry->carrier == BY_MPI) {
        hand_to_mpi(end, receive, receive->data, entry->bytes, entry->tag + end->data_tag_offset);
    } else {
        copy_bytes(receive->data, data, entry->bytes);
        set_state(receive, DONE);
    }
}

static void arrive(Endpoint *end, Neighbor *from, const Entry *entry) {
    const char *data = entry->data;
    if (entry->carrier == IN_RING || entry->carrier == FRAGMENT)
        data = from->in.queue->ring + entry->position % end->ring_bytes;
    if (entry->carrier == FRAGMENT) {
        Offer *offer = &from->in.queue->offers[entry->offer];
        copy_bytes(offer->to + entry->offset, data, entry->bytes);
        offer->streamed += entry->bytes;
        return;
    }
    Transfer *receive = take_out(&from->posted, first_with(&from->posted, entry->tag));
    if (receive) {
        match(end, receive, entry, data);
        return;
    }
    Transfer *early = new_transfer(false, NULL, 0, from->rank, entry->tag);
    early->entry = *entry;
    early->data = early->entry.data;
    if (entry->carrier == IN_RING)
        early->data = early->owned = memcpy(allocate_small(entry->bytes), data, entry->bytes);
    append(&from->unexpected, early);
}

/* Takes in a neighbor's messages, up to the first with this tag. The caller holds the lock. */
static bool drain(Endpoint *end, Neighbor *from, int tag) {
    Reader *in = &from->in;
    for (bool found = false; !found;) {
        /* Read first: if the slot is then missing, it is the next that went by MPI. */
        bool by_mpi =
            atomic_load_explicit(&in->queue->slots_by_mpi, memory_order_acquire) > in->slots_by_mpi;
        const Slot *slot = next_slot(in);
        if (slot) {
            found = slot->entry.tag == tag;
            arrive(end, from, &slot->entry);
            consume(in, &slot->entry);
            continue;
        }
        if (!by_mpi)
            return false;
        Transfer *late = from->slot_by_mpi;
        if (!late) {
            late = from->slot_by_mpi = new_transfer(false, NULL, 0, from->rank, end->slot_tag);
            hand_to_mpi(end, late, &late->entry, sizeof late->entry, end->slot_tag);
        }
        if (!finished_in_mpi(end, late))
            return false;
        found = late->entry.tag == tag;
        arrive(end, from, &late->entry);
        in->messages++, in->slots_by_mpi++;
        free_transfer(late);
        from->slot_by_mpi = NULL;
    }
    return true;
}

static Transfer *start_receive(Endpoint *end, char *data, size_t bytes, int peer, int tag) {
    Transfer *receive = new_transfer(false, data, bytes, peer, tag);
    Neighbor *from = end->neighbors[peer];
    if (!from) {
        hand_to_mpi(end, receive, data, bytes, tag);
        return receive;
    }
    pthread_mutex_lock(&end->lock);
    Transfer *early = take_out(&from->unexpected, first_with(&from->unexpected, tag));
    if (early) {
        match(end, receive, &early->entry, early->data);
        free_transfer(early);
    } else {
        append(&from->posted, receive);
    }
    pthread_mutex_unlock(&end->lock);
    return receive;
}

/* Whether a message from a neighbor is waiting for its receive. */
static bool has_message(Endpoint *end, Neighbor *from, int tag) {
    pthread_mutex_lock(&end->lock);
    while (!first_with(&from->unexpected, tag) && drain(end, from, tag))
        ;
    bool found = first_with(&from->unexpected, tag);
    pthread_mutex_unlock(&end->lock);
    return found;
}

/* Takes the next bytes of an offer, which both of its ends do. Returns how many. */
static size_t take_part(const Transfer *transfer, size_t most, uint64_t *offset) {
    if (transfer->offer->begun >= transfer->bytes)
        return 0;
    *offset = atomic_fetch_add(&transfer->offer->begun, most);
    return *offset < transfer->bytes ? MIN(most, transfer->bytes - *offset) : 0;
}

static bool feed_offer(Endpoint *end, Transfer *send) {
    Offer *offer = send->offer;
    Writer *out = &end->neighbors[send->peer]->out;
    atomic_store_explicit(&offer->tested, now(), memory_order_relaxed);
    if (offer->state != CLAIMED)
        return false;
    pthread_mutex_lock(&end->lock);
    /* At most a ringful, so that the caller can also see to what it receives. */
    for (size_t fed = 0; fed < end->ring_bytes && offer->begun < send->bytes;
         fed += FRAGMENT_BYTES) {
        Slot *slot = free_slot(out);
        uint64_t before = out->ring_written;
        if (!slot || !reserve(out, end->ring_bytes, FRAGMENT_BYTES, &slot->entry.position))
            break;
        Entry *entry = &slot->entry;
        if (!(entry->bytes = take_part(send, FRAGMENT_BYTES, &entry->offset))) {
            out->ring_written = before;
            break;
        }
        entry->tag = FRAGMENT_TAG, entry->carrier = FRAGMENT,
        entry->offer = (uint64_t)(offer - out->queue->offers);
        copy_bytes(out->queue->ring + entry->position % end->ring_bytes,
                   offer->from + entry->offset, entry->bytes);
        send->streamed += entry->bytes;
        publish(out, slot);
    }
    pthread_mutex_unlock(&end->lock);
    return send->streamed + offer->read == send->bytes;
}

static bool collect_offer(Endpoint *end, Transfer *receive) {
    Offer *offer = receive->offer;
    if (offer->state != CLAIMED && !change(offer, OPEN, CLAIMED))
        return false;
    pthread_mutex_lock(&end->lock);
    for (size_t taken = 0; taken < end->ring_bytes &&
                           offer->streamed + offer->read < receive->bytes &&
                           drain(end, end->neighbors[receive->peer], FRAGMENT_TAG);)
        taken += FRAGMENT_BYTES;
    pthread_mutex_unlock(&end->lock);
    uint64_t offset;
    for (size_t bytes; now() - offer->tested > ATTENTIVE_SECONDS &&
                       (bytes = take_part(receive, READ_BYTES, &offset));
         offer->read += bytes)
        if (!access_neighbor(end, receive->peer, READ, offer->to + offset, offer->from + offset,
                                bytes))
            return false;
    return offer->streamed + offer->read == receive->bytes;
}

/* Moves a transfer along. True once its buffer is free. */
static bool finished(Endpoint *end, Transfer *transfer) {
    if (transfer->state == UNMATCHED) {
        pthread_mutex_lock(&end->lock);
        while (transfer->state == UNMATCHED &&
               drain(end, end->neighbors[transfer->peer], transfer->tag))
            ;
        pthread_mutex_unlock(&end->lock);
    }
    State state = transfer->state;
    if (state == WITH_MPI && finished_in_mpi(end, transfer))
        set_state(transfer, state = DONE);
    if (state == COPYING && (transfer->sending ? feed_offer : collect_offer)(end, transfer)) {
        transfer->offer->users--;
        set_state(transfer, state = DONE);
    }
    return state == DONE;
}

/* Withdraws what has not begun. It calls MPI only `with_mpi`, since MPI may have ended. */
static void cancel(Endpoint *end, Transfer *transfer, bool with_mpi) {
    pthread_mutex_lock(&end->lock);
    State state = transfer->state;
    if (state == UNMATCHED)
        take_out(&end->neighbors[transfer->peer]->posted, transfer);
    if (state == UNMATCHED || (state == COPYING && (change(transfer->offer, OPEN, WITHDRAWN) ||
                                                    transfer->offer->state == WITHDRAWN)))
        set_state(transfer, DONE);
    pthread_mutex_unlock(&end->lock);
    if (state == WITH_MPI && with_mpi && !transfer->sending && !end->failure)
        mpi_cancel(&end->mpi, &transfer->requests[0]);
}

static void detach(Endpoint *end, Transfer *transfer) {
    pthread_mutex_lock(&end->lock);
    append(&end->detached, transfer);
    pthread_mutex_unlock(&end->lock);
}

/* Frees the detached transfers that have finished, until it has met so many that have not. */
static void reap(Endpoint *end, size_t most_unfinished) {
    while (most_unfinished && end->detached.first) {
        pthread_mutex_lock(&end->lock);
        Transfer *transfer = take_out(&end->detached, end->detached.first);
        pthread_mutex_unlock(&end->lock);
        if (transfer && finished(end, transfer)) {
            free_transfer(transfer);
        } else if (transfer) {
            detach(end, transfer);
            most_unfinished--;
        }
    }
}

/* Gives up a transfer, which may be NULL. Its buffer must then be kept for ever. */
static void abandon(Endpoint *end, Transfer **transfer) {
    if (*transfer) {
        cancel(end, *transfer, true);
        if (finished(end, *transfer))
            free_transfer(*transfer);
        else
            detach(end, *transfer);
    }
    *transfer = NULL;
}

/* Frees a transfer once it has finished. True if it has, or is NULL. */
static bool retire(Endpoint *end, Transfer **transfer) {
    if (*transfer && !finished(end, *transfer))
        return false;
    if (*transfer)
        free_transfer(*transfer);
    *transfer = NULL;
    return true;
}
