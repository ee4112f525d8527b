// What the kernels need of CUDA, so that a C++ compiler can run them one thread after another.
#pragma once

#define __device__
#define __global__

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

typedef unsigned long long Word;
extern "C" void launch(void (*kernel)(Word, Word, Word, Word), int blocks, int threads, Word *with) {
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            kernel(with[0], with[1], with[2], with[3]);
}

struct __half { _Float16 value; };
inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {(_Float16)value}; }
