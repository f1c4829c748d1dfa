// One cooperative launch, in which a tile stays in shared memory. Rows that do not fit at once go in waves.

#ifdef __CUDACC_RTC__
DEVICE unsigned add_releasing(unsigned* word, unsigned amount) {
    unsigned old;
    asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(old) : "l"(word), "r"(amount) : "memory");
    return old;
}
DEVICE unsigned acquire(unsigned* word) {
    unsigned value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}
#else
DEVICE unsigned add_releasing(unsigned* word, unsigned amount) { return atomicAdd(word, amount); }
DEVICE unsigned acquire(unsigned* word) { return __ldcv(word); }
#endif

constexpr unsigned TOP_BIT = 0x80000000u, MAX_POLLS = 1 << 25;  // some tens of seconds

// The arrivals add up to the top bit, which flips and leaves the rest at 0, so no launch has to reset the word.
// Thread 0 alone writes what other blocks read, so the block need not synchronise before it arrives.
template <bool by_row> DEVICE void grid_barrier(const Job& job) {
    if (threadIdx.x == 0) {
        unsigned* word = job.barriers + (by_row ? blockIdx.y * BARRIER_WORDS : 0);
        const unsigned blocks = gridDim.x * (by_row ? 1 : gridDim.y);
        const bool first_block = blockIdx.x == 0 && (by_row || blockIdx.y == 0);
        const unsigned before = add_releasing(word, first_block ? TOP_BIT - (blocks - 1) : 1);
        for (unsigned polls = 0; ((before ^ acquire(word)) & TOP_BIT) == 0; ++polls)
            if (polls == MAX_POLLS) __trap();
    }
    __syncthreads();
}

// `mask` is a constant 0 in all but one kernel, so the others hold no code for the extra traffic.
template <bool by_row> DEVICE void persist(const Job& job, int mask) {
    __shared__ float4 kept[QUADS][THREADS];
    const auto keep = [&](const Values& v) { EACH_QUAD kept[q][threadIdx.x] = v.quad[q]; };
    const auto from_shared = [&] {
        Values v;
        EACH_QUAD v.quad[q] = kept[q][threadIdx.x];
        return v;
    };
    for (int first = 0; first < job.rows; first += gridDim.y) {
        const Tile tile{job, first + (int)blockIdx.y, (int)blockIdx.x};
        if (tile.row >= job.rows) {
            if (!by_row) grid_barrier<by_row>(job), grid_barrier<by_row>(job);
            return;
        }
        {
            const Phase phase(tile, 0);
            Values v = tile.load(job.x, 0);
            tile_statistics(tile, v);
            keep(v);
        }
        grid_barrier<by_row>(job);
        {
            const Phase phase(tile, 1);
            const Values v = mask & RELOAD ? tile.load<true>(job.x, MINUS_INFINITY) : from_shared();
            const Values e = own_exponentials(tile, v, merged_row(tile));
            if (mask & ROUND_TRIP) tile.store(job.out, e);
            keep(e), publish_sum(tile, e);
        }
        grid_barrier<by_row>(job);
        const Phase phase(tile, 2);
        const Values e = mask & ROUND_TRIP ? tile.load<true>(job.out, 0) : from_shared();
        divide(tile, e, merged<Sum>(tile, TILE_SUM));
    }
}

// Eight blocks would leave 32 registers, and spill.
#define PERSISTENT_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_WANTED > 6 ? 6 : BLOCKS_WANTED)

PERSISTENT_KERNEL retained(const Job job) { persist<false>(job, 0); }
PERSISTENT_KERNEL row_retained(const Job job) { persist<true>(job, 0); }
PERSISTENT_KERNEL masked(const Job job) { persist<false>(job, job.option); }
