// Instructions that only some GPUs have. Each has a fallback in plain C++, for other GPUs and the emulator.

#define INLINE __device__ __forceinline__

struct alignas(2 * sizeof(Real)) Pair { Real first, second; };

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

// An mbarrier counts the bytes that the cluster's blocks send to this one. A cluster barrier would do, but
// its release also waits for the thread's accesses to global memory.
#if CLUSTER > 1
using Mbarrier = unsigned long long;

#ifdef __CUDACC_RTC__
INLINE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

INLINE unsigned remote_address(const void* pointer, unsigned rank) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

INLINE void init_mbarrier(Mbarrier* barrier, unsigned bytes) {
    const unsigned address = shared_address(barrier);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(address) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(address), "r"(bytes) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void send_pair(Pair pair, Pair* slot, Mbarrier* barrier, unsigned rank) {
    const unsigned to = remote_address(slot, rank), counter = remote_address(barrier, rank);
#if DOUBLE
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];"
                 :: "r"(to), "d"(pair.first), "d"(pair.second), "r"(counter) : "memory");
#else
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                 :: "r"(to), "f"(pair.first), "f"(pair.second), "r"(counter) : "memory");
#endif
}

INLINE bool has_arrived(Mbarrier* barrier) {
    unsigned full;
    asm volatile("{\n.reg .pred p;\n"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;\n"
                 "selp.u32 %0, 1, 0, p;\n}"
                 : "=r"(full) : "r"(shared_address(barrier)) : "memory");
    return full;
}
#else
INLINE void init_mbarrier(Mbarrier* barrier, unsigned bytes) { *barrier = bytes; }

INLINE void send_pair(Pair pair, Pair* slot, Mbarrier* barrier, unsigned rank) {
    *(Pair*)__cluster_map_shared_rank(slot, rank) = pair;
    atomicAdd((Mbarrier*)__cluster_map_shared_rank(barrier, rank), -(Mbarrier)sizeof(Pair));
}

INLINE bool has_arrived(Mbarrier* barrier) { return atomicAdd(barrier, 0) == 0; }
#endif
#endif
