// Instructions that only some GPUs have. Each has a fallback in plain C++, for other GPUs and the emulator.

#define INLINE __device__ __forceinline__

#if HALF && defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
template <bool UPPER> INLINE float widened(unsigned word) {
    if (BFLOAT) return __uint_as_float(UPPER ? word & 0xFFFF0000u : word << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(UPPER ? word >> 16 : word)));
    return value;
}

INLINE unsigned narrowed(float lower, float upper) {
    unsigned word;
    if (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(upper), "f"(lower));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(upper), "f"(lower));
    return word;
}
#elif HALF
template <bool UPPER> INLINE float widened(unsigned word) {
    float value;
    widen(UPPER ? word >> 16 : word & 0xFFFFu, value);
    return value;
}

INLINE unsigned narrowed(float lower, float upper) {
    unsigned low, high;
    narrow(lower, low), narrow(upper, high);
    return low | high << 16;
}
#endif

// The larger of each half of two words. As in fmax, a NaN is ignored.
#if HALF && defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
INLINE unsigned packed_max(unsigned a, unsigned b) {
    if (BFLOAT) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
#define PACKED_MAX 1
#endif

// The larger of the two, except that a NaN value stays NaN.
INLINE Real at_least(Real value, Real cutoff) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800 && !DOUBLE
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(cutoff));
    return value;
#else
    return cutoff > value ? cutoff : value;
#endif
}

// The maximum over a warp. No value may be NaN.
INLINE Real warp_max(Real value) {
#if __CUDA_ARCH__ >= 800 && !DOUBLE
    // Integers reduce in one instruction, and sort as the floats do once a negative's low bits are flipped.
    const int bits = __float_as_int(value);
    const int maximum = __reduce_max_sync(~0u, bits ^ (bits >> 31 & 0x7FFFFFFF));
    return __int_as_float(maximum ^ (maximum >> 31 & 0x7FFFFFFF));
#else
#pragma unroll
    for (int offset = 16; offset; offset /= 2) value = fmax(value, __shfl_xor_sync(~0u, value, offset));
    return value;
#endif
}
