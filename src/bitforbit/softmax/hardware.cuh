// Instructions that only some GPUs have. Each has a twin in plain C++, for the others or for an emulator.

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

// NaN stays NaN.
INLINE Real at_least(Real value, Real floor) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800 && !DOUBLE
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
    return value;
#else
    return floor > value ? floor : value;
#endif
}

// Of values that are not NaN.
INLINE Real warp_top(Real value) {
#if __CUDA_ARCH__ >= 800 && !DOUBLE
    // One instruction for integers, which sort as the floats do once a negative's digits are flipped.
    const int bits = __float_as_int(value), top = __reduce_max_sync(~0u, bits ^ (bits >> 31 & 0x7FFFFFFF));
    return __int_as_float(top ^ (top >> 31 & 0x7FFFFFFF));
#else
#pragma unroll
    for (int apart = 16; apart; apart /= 2) value = fmax(value, __shfl_xor_sync(~0u, value, apart));
    return value;
#endif
}

// A mailbox counts the bytes that the blocks of a cluster send to this one. A cluster barrier would do, but
// its release also waits for the thread's traffic with global memory.
#if CLUSTER > 1
using Mailbox = unsigned long long;

#ifdef __CUDACC_RTC__
INLINE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

INLINE unsigned remote_address(const void* pointer, unsigned rank) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

INLINE void open_mailbox(Mailbox* box, unsigned bytes) {
    const unsigned address = shared_address(box);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(address) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(address), "r"(bytes) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

INLINE void mail(Pair pair, Pair* slot, Mailbox* box, unsigned rank) {
    const unsigned to = remote_address(slot, rank), counter = remote_address(box, rank);
#if DOUBLE
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];"
                 :: "r"(to), "d"(pair.first), "d"(pair.second), "r"(counter) : "memory");
#else
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                 :: "r"(to), "f"(pair.first), "f"(pair.second), "r"(counter) : "memory");
#endif
}

INLINE bool is_full(Mailbox* box) {
    unsigned full;
    asm volatile("{\n.reg .pred p;\n"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;\n"
                 "selp.u32 %0, 1, 0, p;\n}"
                 : "=r"(full) : "r"(shared_address(box)) : "memory");
    return full;
}
#else
INLINE void open_mailbox(Mailbox* box, unsigned bytes) { *box = bytes; }

INLINE void mail(Pair pair, Pair* slot, Mailbox* box, unsigned rank) {
    *(Pair*)__cluster_map_shared_rank(slot, rank) = pair;
    atomicAdd((Mailbox*)__cluster_map_shared_rank(box, rank), -(Mailbox)sizeof(Pair));
}

INLINE bool is_full(Mailbox* box) { return atomicAdd(box, 0) == 0; }
#endif
#endif
