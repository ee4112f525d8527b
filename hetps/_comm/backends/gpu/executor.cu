// Runs one rank's primitives, on the GPUs of one host. executor.py puts algorithms/kernels.cu and
// the constants in front, and a line of EXECUTE after.
//
// Each block is a channel, with its own slices of every chunk and its own FIFO to every peer. A
// sender writes into the receiver's memory, so a rank only ever spins on its own:
//
//   sender     wait for `taken`  | barrier | write the slot | barrier | release `posted`
//   receiver   wait for `posted` | barrier | read the slot  | barrier | release `taken`
//
// One thread waits and releases for the whole block. The barriers extend its ordering to the rest.

typedef long long Index;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

#ifdef __CUDA_ARCH__
__device__ inline Count load_acquire(const Count *flag) {
    Count value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

__device__ inline void store_release(Count *flag, Count value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

__device__ inline Count load_relaxed(const Count *flag) { return *(const volatile Count *)flag; }
__device__ inline void store_relaxed(Count *flag, Count value) { *(volatile Count *)flag = value; }

__device__ inline Count nanoseconds() {
    Count time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Or the compiler would allow for shared memory at every access.
template <class T> __device__ T *in_global_memory(Count address) {
    asm("cvta.to.global.u64 %0, %0;" : "+l"(address));
    return (T *)__cvta_global_to_generic(address);
}
#endif

// One channel's state with one peer. The slots that the peer writes to come after it.
struct Connection {
    alignas(128) Count posted; // By the peer: the messages that it has put in the slots.
    alignas(128) Count taken;  // By the peer: this rank's messages that it has read.
    alignas(128) Count sent;   // By this rank, in its earlier launches.
    Count received;
    alignas(128) Count launches; // Of the channel, in the connection of a rank to itself.
    Count broken;
};
static_assert(sizeof(Connection) == CONNECTION_BYTES);

// In the host's memory.
struct Status {
    Count abort;
    Count gave_up;
    Count awaited; // A bit for each rank that a long wait blames.
};

struct Operand {
    Index space;
    Index number; // A peer, a scratch buffer, or where the chunk starts in x or in out.
    Index goes_first;
};

// Its operands follow it, the sources first.
struct Primitive {
    Index length; // Of the chunk.
    Index skew;   // Slices start this much earlier, which puts them on a multiple of 16 bytes.
    Index sources, operands;
};

// Its primitives follow it.
struct Program {
    Index rank, ranks, channels, slot_bytes;
    Index width, slices, divisor, primitives;
    Index status, memory[MOST_RANKS]; // Addresses: of the `Status`, and of each rank's connections.
};

// A block's shared memory.
struct Channel {
    Program program; // Every acquire empties the cache, so the original would be slow to read.
    Count sent[MOST_RANKS], received[MOST_RANKS];
    struct {
        Count address; // Of the slice's first element.
        Count *flag, step;
        bool is_users, goes_first;
    } operands[2 * MOST_RANKS + 1];
};

__device__ inline Connection *connection(const Program &program, Index owner, int channel,
                                         Index peer) {
    Index stride = sizeof(Connection) + SLOTS * program.slot_bytes;
    return (Connection *)(program.memory[owner] + (channel * program.ranks + peer) * stride);
}

__device__ inline Status *status(const Program &program) { return (Status *)program.status; }

__device__ inline Count slot(const Program &program, Connection *in, Count step) {
    return Count(in + 1) + step % SLOTS * program.slot_bytes;
}

// The ranks that have not begun this launch. In a ring, the awaited peer may be waiting too.
__device__ inline Count absent(const Program &program, int channel) {
    Count ours = load_relaxed(&connection(program, program.rank, channel, program.rank)->launches);
    Count ranks = 0;
#pragma unroll 1
    for (Index rank = 0; rank < program.ranks; rank++)
        if (load_relaxed(&connection(program, rank, channel, rank)->launches) < ours)
            ranks |= Count(1) << rank;
    return ranks;
}

// Spins until `*flag + lead` reaches `step`. False if the time is up, or the host says to stop.
__device__ inline bool wait_for(const Count *flag, Count lead, Count step, const Program &program,
                                int channel, Index peer, Count patience) {
    Count start = 0;
    for (unsigned spins = 1; load_acquire(flag) + lead < step; spins++) {
        if (spins % SPINS_PER_LOOK)
            continue;
        Count now = nanoseconds(), blamed = absent(program, channel);
        store_relaxed(&status(program)->awaited, blamed ? blamed : Count(1) << peer);
        start = start ? start : now;
        if (Index(now - start) > Index(patience) || load_relaxed(&status(program)->abort))
            return false;
    }
    return true;
}

// Does a primitive's work on the elements from `first` to `stop`, N at a time. A thread loads
// UNROLL packs before it uses any, to hide the memory's latency. It reads its elements before it
// writes them, so out may be x.
template <int N, int UNROLL, class T, class Wire, class Op>
__device__ void reduce_copy(const Channel &channel, int sources, int operands, int first, int stop,
                            int divisor, Op op) {
    typedef Pack<T, N> Users;
    typedef Pack<Wire, N> Wires;
    int packs = stop / N, threads = blockDim.x;
#define EACH_PACK _Pragma("unroll") for (int u = 0, at = start; u < UNROLL; u++, at += threads)
#define EACH_ELEMENT _Pragma("unroll") for (int k = 0; k < N; k++)
#pragma unroll 1
    for (int start = first / N + threadIdx.x; start < packs; start += UNROLL * threads) {
        auto load = [&](Wires *values, int index) {
            Count address = channel.operands[index].address;
            if (is_same<T, Wire> || !channel.operands[index].is_users) {
                EACH_PACK if (at < packs) values[u] = in_global_memory<Wires>(address)[at];
                return;
            }
            Users given[UNROLL] = {};
            EACH_PACK if (at < packs) given[u] = in_global_memory<Users>(address)[at];
            EACH_PACK EACH_ELEMENT store(values[u].at[k], widen(given[u].at[k]));
        };
        Wires totals[UNROLL] = {};
        load(totals, 0);
#pragma unroll 1
        for (int index = 1; index < sources; index++) {
            Wires values[UNROLL] = {};
            load(values, index);
            bool goes_first = channel.operands[index].goes_first;
            EACH_PACK EACH_ELEMENT {
                Wire total = totals[u].at[k], value = values[u].at[k];
                totals[u].at[k] = op(goes_first ? value : total, goes_first ? total : value);
            }
        }
#pragma unroll 1
        for (int index = sources; index < operands; index++) {
            Count address = channel.operands[index].address;
            if (!channel.operands[index].is_users) {
                EACH_PACK if (at < packs) in_global_memory<Wires>(address)[at] = totals[u];
                continue;
            }
            if (divisor > 1) // Out is the last target.
                EACH_PACK EACH_ELEMENT totals[u].at[k] = divide(totals[u].at[k], divisor);
            EACH_PACK if (at < packs) {
                Users results;
                EACH_ELEMENT store(results.at[k], totals[u].at[k]);
                in_global_memory<Users>(address)[at] = results;
            }
        }
    }
#undef EACH_PACK
#undef EACH_ELEMENT
}

// Runs a primitive on one slice. False if a wait has failed. `turn` is the slice's place among
// those in flight.
template <class T, class Wire, class Op>
__device__ bool perform(Channel &channel, int number, Primitive primitive, const Operand *given,
                        Index slice, int turn, const T *x, T *out, Count patience, Op op) {
    const Program &program = channel.program;
    Index origin = slice * program.width - primitive.skew, left = primitive.length - origin;
    int first = slice ? 0 : primitive.skew, stop = left < program.width ? left : program.width;
    if (left <= first)
        return true;

    int me = program.rank, sources = primitive.sources, operands = primitive.operands;
    bool failed = false;
    for (int index = threadIdx.x; index < operands; index += blockDim.x) {
        Operand it = given[index];
        auto &found = channel.operands[index];
        found.flag = nullptr;
        found.is_users = it.space == X || it.space == OUT;
        found.goes_first = it.goes_first;
        if (found.is_users) {
            found.address = Count(it.space == X ? x : out) + (it.number + origin) * sizeof(T);
        } else if (it.space == SCRATCH) {
            Connection *own = connection(program, me, number, me);
            found.address = slot(program, own, it.number * IN_FLIGHT + turn);
        } else {
            Connection *ours = connection(program, me, number, it.number);
            Connection *theirs = connection(program, it.number, number, me);
            bool sends = it.space == TO_PEER, receives = it.space == FROM_PEER;
            found.step = ++(receives ? channel.received : channel.sent)[it.number];
            found.address = slot(program, sends ? theirs : ours, found.step);
            found.flag = sends ? &theirs->posted : &theirs->taken;
            failed |= !wait_for(sends ? &ours->taken : &ours->posted, sends ? SLOTS : 0, found.step,
                                program, number, it.number, patience);
        }
    }
    if (__syncthreads_or(failed))
        return false;

    constexpr int N = 16 / (sizeof(T) > sizeof(Wire) ? sizeof(T) : sizeof(Wire));
    constexpr int UNROLL = (is_same<T, Wire> ? 32 : 16) / (N > 4 ? N : 4); // As registers allow.
    bool aligned = true;
    for (int index = 0; index < operands; index++)
        aligned &= channel.operands[index].address % sizeof(Pack<T, N>) == 0 ||
                   !channel.operands[index].is_users;
    int head = (first + N - 1) / N * N, tail = stop / N * N, divisor = program.divisor;
    if (!aligned || head > tail)
        head = tail = stop;
    reduce_copy<N, UNROLL, T, Wire>(channel, sources, operands, head, tail, divisor, op);
#pragma unroll 1
    for (int is_tail = 0; is_tail < 2; is_tail++)
        reduce_copy<1, 4, T, Wire>(channel, sources, operands, is_tail ? tail : first,
                                   is_tail ? stop : head, divisor, op);
    __syncthreads();

    for (int index = threadIdx.x; index < operands; index += blockDim.x)
        if (channel.operands[index].flag)
            store_release(channel.operands[index].flag, channel.operands[index].step);
    return true;
}

template <class T, class Wire, class Op>
__device__ void execute(Channel &channel, int number, const Program *given, const T *x, T *out,
                        Count patience, Op op) {
    for (int word = threadIdx.x; word < sizeof(Program) / sizeof(Index); word += blockDim.x)
        ((Index *)&channel.program)[word] = ((const Index *)given)[word];
    __syncthreads();
    const Program &program = channel.program;
    Connection *own = connection(program, program.rank, number, program.rank);
    // After a failure the counts are off, and a late peer would take these messages for others.
    if (own->broken)
        return;
    if (threadIdx.x == 0)
        store_relaxed(&own->launches, load_relaxed(&own->launches) + 1);
    for (int peer = threadIdx.x; peer < program.ranks; peer += blockDim.x) {
        Connection *ours = connection(program, program.rank, number, peer);
        channel.sent[peer] = ours->sent;
        channel.received[peer] = ours->received;
    }
    __syncthreads();

    Index stride = program.channels * IN_FLIGHT;
    for (Index slice = number * IN_FLIGHT; slice < program.slices; slice += stride) {
        const Primitive *next = (const Primitive *)(given + 1);
        for (int index = 0; index < program.primitives; index++) {
            Primitive primitive = *next;
            const Operand *operands = (const Operand *)(next + 1);
#pragma unroll 1
            for (int turn = 0; turn < IN_FLIGHT; turn++) {
                if (perform<T, Wire>(channel, number, primitive, operands, slice + turn, turn, x, out,
                                     patience, op))
                    continue;
                if (threadIdx.x == 0) {
                    own->broken = true;
                    store_relaxed(&status(program)->gave_up, true);
                    store_relaxed(&status(program)->abort, true);
                }
                return;
            }
            next = (const Primitive *)(operands + primitive.operands);
        }
    }
    for (int peer = threadIdx.x; peer < program.ranks; peer += blockDim.x) {
        Connection *ours = connection(program, program.rank, number, peer);
        ours->sent = channel.sent[peer];
        ours->received = channel.received[peer];
    }
}

#define EXECUTE(name, op, T, Wire)                                                               \
    extern "C" __global__ void __launch_bounds__(THREADS, 1)                                     \
        name(const Program *program, const T *x, T *out, Count patience) {                       \
        __shared__ Channel channel;                                                              \
        execute<T, Wire>(channel, blockIdx.x, program, x, out, patience,                         \
                         [](Wire a, Wire b) { return op(a, b); });                               \
    }
