// One launch that reads and writes each element once. A row stays in the registers of part of a warp, of a
// block, or of a cluster of blocks, and each group of threads holds TILES_PER_GROUP tiles of it.

constexpr int SLOTS = CLUSTER * GROUPS * TILES_PER_GROUP;  // Those past the row's end hold padding.
constexpr int EXCHANGES = (SUMS > 0) + EXPONENTIAL;

// Shared memory through which a row's groups exchange a partial for each tile. Every block gets them all.
struct Exchange {
    Partial partials[SLOTS], reduced;
#if CLUSTER > 1
    Mbarrier barrier;
#endif

    template <class Reduce>
    INLINE Partial exchange(const Partial (&local)[TILES_PER_GROUP], int first_tile, Reduce reduce) {
        if constexpr (SLOTS == 1) return local[0];
        const unsigned lane = threadIdx.x % 32;
#pragma unroll
        for (int h = 0; h < TILES_PER_GROUP; h++) {
            Partial* slot = &partials[first_tile + h];
#if CLUSTER > 1
            if (lane < CLUSTER && MBARRIER) send(local[h], slot, &barrier, lane);
            if (lane < CLUSTER && !MBARRIER) *(Partial*)__cluster_map_shared_rank(slot, lane) = local[h];
#else
            if (lane == 0) *slot = local[h];
#endif
        }
        // Every warp reduces a short row. For a long one that would cost a fifth of all instructions.
        constexpr bool ALL_REDUCE = SLOTS <= ACCUMULATORS;
        const bool reduces = ALL_REDUCE || threadIdx.x < 32;
#if CLUSTER > 1
        if (!MBARRIER) __cluster_barrier_arrive(), __cluster_barrier_wait();
        else if (reduces) while (!has_arrived(&barrier)) {}
#else
        __syncthreads();
#endif
        if constexpr (ALL_REDUCE) return reduce(Reducer<SLOTS>{partials});
        if (reduces) {
            const Partial partial = reduce(Reducer<SLOTS>{partials});
            if (lane == 0) reduced = partial;
        }
        __syncthreads();
        return reduced;
    }
};

// A block's shared memory may be written only once it has started. This wait comes late, so it is short.
INLINE void await_cluster() {
#if CLUSTER > 1
    __cluster_barrier_wait();
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) resident(PARAMETERS) {
    const Arguments args = {ARGUMENTS};
    __shared__ Exchange shared[EXCHANGES];
#if CLUSTER > 1
    if (MBARRIER && threadIdx.x == 0)
        for (int i = 0; i < EXCHANGES; i++) init_mbarrier(&shared[i].barrier, SLOTS * sizeof(Partial));
    __cluster_barrier_arrive_relaxed();
#endif
    const unsigned group = threadIdx.x / (INTERLEAVED * GROUP_SIZE);
    const long long first_row = (long long)(blockIdx.x / CLUSTER) * ROWS_PER_BLOCK;
    const long long row_group = first_row + (ROWS_PER_BLOCK > 1 ? group : 0);
    const Row row(args, row_group * INTERLEAVED + threadIdx.x % INTERLEAVED);
    const int first_tile = (blockIdx.x % CLUSTER * GROUPS + group % GROUPS) * TILES_PER_GROUP;
    const auto extent = [&](int h) { return Extent(first_tile + h, (int)row.width); };
    // Always true. It makes the compiler load the arguments before the wait, not after it.
    if ((long long)row.x + row.width >= 0) follow_earlier_kernels(args.release_next);

    TileState state[TILES_PER_GROUP];
    Partial local[TILES_PER_GROUP], sums = {}, weights = {};
#pragma unroll
    for (int h = 0; h < TILES_PER_GROUP; h++) state[h].load(args, row, extent(h));

    if constexpr (SUMS > 0) {
#pragma unroll
        for (int h = 0; h < TILES_PER_GROUP; h++) local[h] = state[h].sums();
        await_cluster();
        sums = shared[0].exchange(local, first_tile, [](Reducer<SLOTS> reducer) { return reducer.sums(); });
    }
    const Scales scale = row.scale(args, sums);

    if constexpr (EXPONENTIAL) {
#pragma unroll
        for (int h = 0; h < TILES_PER_GROUP; h++) local[h] = state[h].exponentials(extent(h), scale);
        if (SUMS == 0) await_cluster();
        const auto reduce = [&](Reducer<SLOTS> reducer) { return reducer.weights(scale); };
        weights = shared[EXCHANGES - 1].exchange(local, first_tile, reduce);
    }

    if constexpr (PER_ROW) {
        if (row.exists && first_tile == 0 && rank_in_group() == 0)
            write_row_result(args, row, Constants(args, row, scale, sums, weights));
    } else {
        const Constants row_constants(args, row, scale, sums, weights);
#pragma unroll
        for (int h = 0; h < TILES_PER_GROUP; h++) {
            const Real tile_scale =
                WEIGHTED && SLOTS > 1 ? weight_of(state[h].maximum, weights.first, scale) : 1;
            state[h].write(args, row, extent(h), tile_scale, row_constants);
        }
    }
}
