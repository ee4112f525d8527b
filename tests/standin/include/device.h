// What the kernels need of CUDA, so that a C++ compiler can run them on the host.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define __device__
#define __global__
#define __launch_bounds__(...)

typedef unsigned long long Word;
typedef void Kernel(Word, Word, Word, Word);

struct Block {
    pthread_barrier_t barrier;
    int votes[3];
    alignas(16) char shared[4096];
};

static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static thread_local Block *this_block;
static thread_local unsigned ballots;

inline void __syncthreads() { pthread_barrier_wait(&this_block->barrier); }

inline int __syncthreads_or(int vote) {
    int *votes = this_block->votes, turn = ballots++ % 3;
    __atomic_fetch_or(&votes[turn], vote, __ATOMIC_RELAXED);
    __atomic_store_n(&votes[(turn + 1) % 3], 0, __ATOMIC_RELAXED);
    __syncthreads();
    return __atomic_load_n(&votes[turn], __ATOMIC_RELAXED);
}

inline Word load_relaxed(const Word *flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }
inline void store_relaxed(Word *flag, Word to) { __atomic_store_n(flag, to, __ATOMIC_RELAXED); }
inline void store_release(Word *flag, Word to) { __atomic_store_n(flag, to, __ATOMIC_RELEASE); }

inline Word load_acquire(const Word *flag) {
    static thread_local unsigned loads;
    if (++loads % 128 == 0) // There are more spinning threads than cores.
        sched_yield();
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

inline Word nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

template <class T> T *in_global_memory(Word address) { return (T *)address; }

// For a kernel whose threads never wait for each other.
extern "C" void run_in_turn(Kernel *kernel, int blocks, int threads, Word *with) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            kernel(with[0], with[1], with[2], with[3]);
}

struct Thread {
    pthread_t handle;
    Kernel *kernel;
    Word *with;
    Block *block;
    int number, blocks, threads;
};

// Each thread of each block is a thread of the host.
extern "C" void run_at_once(Kernel *kernel, int blocks, int threads, Word *with) {
    Block *grid = new Block[blocks]();
    Thread *all = new Thread[blocks * threads];
    for (Block *block = grid; block < grid + blocks; block++) {
        pthread_barrier_init(&block->barrier, nullptr, threads);
        memset(block->shared, 0x5A, sizeof block->shared);
    }
    for (int number = 0; number < blocks * threads; number++) {
        all[number] = {{}, kernel, with, grid + number / threads, number, blocks, threads};
        auto run = [](void *argument) -> void * {
            Thread &it = *(Thread *)argument;
            threadIdx.x = it.number % it.threads, blockIdx.x = it.number / it.threads;
            blockDim.x = it.threads, gridDim.x = it.blocks, this_block = it.block;
            it.kernel(it.with[0], it.with[1], it.with[2], it.with[3]);
            return nullptr;
        };
        if (pthread_create(&all[number].handle, nullptr, run, all + number))
            abort();
    }
    for (int number = 0; number < blocks * threads; number++)
        pthread_join(all[number].handle, nullptr);
    for (Block *block = grid; block < grid + blocks; block++)
        pthread_barrier_destroy(&block->barrier);
    delete[] grid;
    delete[] all;
}
