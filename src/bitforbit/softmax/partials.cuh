// What a tile hands to its row's reduction, and how the blocks of a cluster send that to each other.

struct alignas(2 * sizeof(Real)) Pair { Real first, second; };

// Two sums; or the maximum and the total weight, and then the moment if the operation needs it.
#if MOMENT
struct alignas(16) Partial { Real first, second, moment, unused; };
#else
using Partial = Pair;
#endif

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

INLINE void send(const Partial& partial, Partial* slot, Mbarrier* barrier, unsigned rank) {
    send_pair({partial.first, partial.second}, (Pair*)slot, barrier, rank);
#if MOMENT
    send_pair({partial.moment, 0}, (Pair*)slot + 1, barrier, rank);
#endif
}
#endif
