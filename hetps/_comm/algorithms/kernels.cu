// Element-wise reductions and conversions that give NumPy's results. kernels.py appends a line
// of COMBINE or CONVERT for each kernel.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef unsigned long long Count;

template <class T> struct alignas(2 * sizeof(T)) Complex { T real, imaginary; };
template <class T, int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };

// The type in which to do T's arithmetic. Integers wrap in NumPy; in C++ only unsigned ones may.
template <class T> struct Exact { typedef Count Type; };
template <> struct Exact<float> { typedef float Type; };
template <> struct Exact<double> { typedef double Type; };

template <class T> __device__ T add(T a, T b) { return T(typename Exact<T>::Type(a) + b); }
template <class T> __device__ T multiply(T a, T b) { return T(typename Exact<T>::Type(a) * b); }
template <class T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ T bitwise_or(T a, T b) { return a | b; }
template <class T> __device__ T bitwise_and(T a, T b) { return a & b; }
template <class T> __device__ T bitwise_xor(T a, T b) { return a ^ b; }

template <class T> __device__ Complex<T> add(Complex<T> a, Complex<T> b) {
    return {a.real + b.real, a.imaginary + b.imaginary};
}

template <class T> __device__ Complex<T> multiply(Complex<T> a, Complex<T> b) {
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
}

template <class T> __device__ T widen(T value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T> __device__ T divide(T value, int) { return value; }
__device__ inline float divide(float value, int by) { return by == 1 ? value : value / by; }
__device__ inline double divide(double value, int by) { return by == 1 ? value : value / by; }
template <class T> __device__ Complex<T> divide(Complex<T> value, int by) {
    return by == 1 ? value : Complex<T>{value.real * (T(1) / by), value.imaginary * (T(1) / by)};
}

template <class To, class T> __device__ void store(To &to, T value) { to = To(value); }
template <class T> __device__ void store(__half &to, T value) { to = __float2half_rn(value); }
template <class T> __device__ void store(__nv_bfloat16 &to, T value) {
    to = __float2bfloat16_rn(value);
}
template <class T> __device__ void store(Complex<T> &to, bool value) { to = {T(value), 0}; }
template <class T> __device__ void store(bool &to, Complex<T> value) {
    to = value.real != 0 || value.imaginary != 0;
}

// Runs `op(out[i], a[i], b[i])`, 16 bytes at a time if the arrays are aligned for that. A thread
// reads its elements before it writes them, so `out` may be exactly `a` or `b`.
template <class Out, class In, class Op>
__device__ void each(Out *out, const In *a, const In *b, Count count, Op op) {
    constexpr int N = 16 / (sizeof(Out) > sizeof(In) ? sizeof(Out) : sizeof(In));
    typedef Pack<In, N> Ins;
    typedef Pack<Out, N> Outs;
    bool aligned = (Count(a) | Count(b)) % sizeof(Ins) == 0 && Count(out) % sizeof(Outs) == 0;
    Count packs = aligned ? count / N : 0;
    Count first = Count(blockIdx.x) * blockDim.x + threadIdx.x, step = Count(gridDim.x) * blockDim.x;
    for (Count i = first; i < packs; i += step) {
        Ins left = ((const Ins *)a)[i], right = ((const Ins *)b)[i];
        Outs results;
#pragma unroll
        for (int k = 0; k < N; k++)
            op(results.at[k], left.at[k], right.at[k]);
        ((Outs *)out)[i] = results;
    }
    for (Count i = packs * N + first; i < count; i += step)
        op(out[i], a[i], b[i]);
}

#define COMBINE(name, op, T)                                                       \
    extern "C" __global__ void name(T *out, const T *a, const T *b, Count count) { \
        each(out, a, b, count, [](T &to, T x, T y) { to = op(x, y); });            \
    }

#define CONVERT(name, To, From)                                                                 \
    extern "C" __global__ void name(To *out, const From *a, int divisor, Count count) {         \
        each(out, a, a, count, [=](To &to, From x, From) { store(to, divide(widen(x), divisor)); }); \
    }
