/* Element-wise reductions that give NumPy's results, for the compiler to vectorise. */

#include <stddef.h>
#include <stdint.h>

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

typedef void Combine(void *out, const void *left, const void *right, size_t bytes);
typedef void Divide(void *values, int divisor, size_t bytes);

typedef struct {
    const char *op, *dtype;
    size_t itemsize;
    Combine *combine;
    Divide *divide; /* Only the mean has one. */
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

#define LIST_KERNEL(op, dtype, T, expression) {#op, #dtype, sizeof(T), op##_##dtype, NULL},
static const Kernel KERNELS[] = {
    EVERY_KERNEL(LIST_KERNEL)
    {"mean", "float32", sizeof(float), sum_float32, divide_float32},
    {"mean", "float64", sizeof(double), sum_float64, divide_float64},
};
#define KERNEL_COUNT (sizeof KERNELS / sizeof *KERNELS)
