/* Element-wise reductions that give NumPy's results, for the compiler to vectorise. */

#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

/* One copy of each loop per instruction set; the loader picks the best that the CPU has. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define PER_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define PER_CPU
#endif

/* `out` may be exactly one of the inputs, which must not cost the loop its vectors. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* `rep movsb` writes whole cache lines without first fetching them from the core that last read
 * them, which makes filling a box several times faster. But on some CPUs it crawls between nearly
 * equal offsets in a page, as two large arrays often have, and so may memcpy, which uses it. */
PER_CPU static void copy_bytes(char *to, const char *from, size_t bytes) {
    typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));
    if (bytes < 2048) {
        memcpy(to, from, bytes);
        return;
    }
    size_t at = -(uintptr_t)to % 64;
    memcpy(to, from, 64);
#ifdef __x86_64__
    if (((uintptr_t)to - (uintptr_t)from) % 4096 >= 64) {
        to += at, from += at, bytes -= at;
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
        return;
    }
#endif
    for (; at + 64 <= bytes; at += 64) {
        Vector low = *(const Vector *)(from + at), high = *(const Vector *)(from + at + 32);
        __asm__ volatile("" ::: "memory"); /* Or the compiler would call memcpy after all. */
        *(Vector *)(to + at) = low;
        *(Vector *)(to + at + 32) = high;
    }
    memcpy(to + bytes - 64, from + bytes - 64, 64);
}

/* Copies with non-temporal stores, for a result that is too large to stay in the caches. */
static void stream_bytes(char *to, const char *from, size_t bytes) {
    size_t at = 0;
#ifdef __x86_64__
    if (bytes >= 64) {
        at = -(uintptr_t)to % 64;
        memcpy(to, from, at);
        for (; at + 64 <= bytes; at += 64)
            for (size_t part = at; part < at + 64; part += 16)
                _mm_stream_si128((void *)(to + part), _mm_loadu_si128((const void *)(from + part)));
    }
#endif
    memcpy(to + at, from + at, bytes - at);
}

typedef void Combine(void *out, const void *left, const void *right, size_t bytes);
typedef void Divide(void *values, int divisor, size_t bytes);
typedef void Convert(void *to, const void *from, size_t count);

/* The functions for one op and dtype. */
typedef struct {
    const char *op, *dtype;
    size_t itemsize;
    Combine *combine;
    Divide *divide;          /* Only the mean has one. */
    Convert *widen, *narrow; /* Only 16-bit floats have them, and are combined as float32. */
} Kernel;

/* Integers wrap as in NumPy; in C only unsigned arithmetic may. min and max keep a NaN. */
#define FLOAT_OPS(X, dtype, T)             \
    X(sum, dtype, T, a + b)                \
    X(prod, dtype, T, a * b)               \
    X(min, dtype, T, a < b || a != a ? a : b) \
    X(max, dtype, T, a > b || a != a ? a : b)
#define INTEGER_OPS(X, dtype, T)                 \
    X(sum, dtype, T, (uint64_t)a + (uint64_t)b)  \
    X(prod, dtype, T, (uint64_t)a * (uint64_t)b) \
    X(min, dtype, T, a < b ? a : b)              \
    X(max, dtype, T, a > b ? a : b)              \
    X(bor, dtype, T, a | b)                      \
    X(band, dtype, T, a & b)                     \
    X(bxor, dtype, T, a ^ b)
#define EVERY_KERNEL(X)                                             \
    FLOAT_OPS(X, float32, float) FLOAT_OPS(X, float64, double)      \
    INTEGER_OPS(X, int8, int8_t) INTEGER_OPS(X, uint8, uint8_t)     \
    INTEGER_OPS(X, int16, int16_t) INTEGER_OPS(X, uint16, uint16_t) \
    INTEGER_OPS(X, int32, int32_t) INTEGER_OPS(X, uint32, uint32_t) \
    INTEGER_OPS(X, int64, int64_t) INTEGER_OPS(X, uint64, uint64_t)

#define DEFINE_COMBINE(op, dtype, T, expression)                                        \
    PER_CPU static void op##_##dtype(void *out, const void *left, const void *right,    \
                                     size_t bytes) {                                    \
        INDEPENDENT for (size_t i = 0; i < bytes / sizeof(T); i++) {                    \
            T a = ((const T *)left)[i], b = ((const T *)right)[i];                      \
            ((T *)out)[i] = (T)(expression);                                            \
        }                                                                               \
    }
EVERY_KERNEL(DEFINE_COMBINE)

#define DEFINE_DIVIDE(dtype, T)                                                  \
    PER_CPU static void divide_##dtype(void *values, int divisor, size_t bytes) { \
        for (size_t i = 0; i < bytes / sizeof(T); i++)                           \
            ((T *)values)[i] /= (T)divisor;                                      \
    }
DEFINE_DIVIDE(float32, float)
DEFINE_DIVIDE(float64, double)

static inline float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Without a branch, which would keep a loop from being vectorised. */
static inline uint32_t choose(int condition, uint32_t yes, uint32_t no) {
    return no ^ ((yes ^ no) & -(uint32_t)condition);
}

/* Drops the low bits, rounding to the nearest and on a tie to even. */
static inline uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline float from_bfloat16(uint32_t bits) { return as_float(bits << 16); }

static inline uint32_t to_bfloat16(float value) {
    return choose(value != value, 0x7FC0, round_off(as_bits(value), 16));
}

/* A float16's exponent is biased by 112 less than a float32's. Its subnormals count in 2^-24, as
 * do the last bits of a float32 between 0.5 and 1. */
static inline float from_float16(uint32_t bits) {
    uint32_t size = bits & 0x7FFF, subnormal = as_bits((float)(int32_t)size * 0x1p-24f);
    uint32_t normal = (size << 13) + choose(size >= 0x7C00, 224u << 23, 112u << 23);
    return as_float((bits & 0x8000) << 16 | choose(size < 0x400, subnormal, normal));
}

static inline uint32_t to_float16(float value) {
    uint32_t size = as_bits(value) & 0x7FFFFFFF;
    uint32_t subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
    uint32_t finite = choose(size < 113u << 23, subnormal, round_off(size - (112u << 23), 13));
    uint32_t beyond = choose(value != value, 0x7E00, 0x7C00);
    return (as_bits(value) >> 16 & 0x8000) | choose(size < 143u << 23, finite, beyond);
}

#define DEFINE_CONVERSIONS(dtype)                                                  \
    PER_CPU static void widen_##dtype(void *to, const void *from, size_t count) {  \
        for (size_t i = 0; i < count; i++)                                         \
            ((float *)to)[i] = from_##dtype(((const uint16_t *)from)[i]);          \
    }                                                                              \
    PER_CPU static void narrow_##dtype(void *to, const void *from, size_t count) { \
        for (size_t i = 0; i < count; i++)                                         \
            ((uint16_t *)to)[i] = (uint16_t)to_##dtype(((const float *)from)[i]);  \
    }
DEFINE_CONVERSIONS(float16)
DEFINE_CONVERSIONS(bfloat16)

#define LIST_KERNEL(op, dtype, T, expression)                                                      \
    {#op, #dtype, sizeof(T), op##_##dtype, NULL, NULL, NULL},
#define LIST_NARROW(op, dtype, T, expression) \
    {#op, #dtype, 2, op##_float32, NULL, widen_##dtype, narrow_##dtype},
static const Kernel KERNELS[] = {
    EVERY_KERNEL(LIST_KERNEL)
    FLOAT_OPS(LIST_NARROW, float16, float)
    FLOAT_OPS(LIST_NARROW, bfloat16, float)
    {"mean", "float32", 4, sum_float32, divide_float32, NULL, NULL},
    {"mean", "float64", 8, sum_float64, divide_float64, NULL, NULL},
    {"mean", "float16", 2, sum_float32, divide_float32, widen_float16, narrow_float16},
    {"mean", "bfloat16", 2, sum_float32, divide_float32, widen_bfloat16, narrow_bfloat16},
};
#define KERNEL_COUNT (sizeof KERNELS / sizeof *KERNELS)
