// A launch for each phase, for rows too long to stay on chip. Tiles leave their partials in global memory,
// and `parts` blocks share a row, or INTERLEAVED rows. No block waits for another.

enum Phase { TILE_SUMS, TILE_WEIGHTS, WRITE_RESULTS };

template <Phase PHASE> INLINE void stream(const Arguments& args) {
    const int tiles = (int)max(1ll, (args.width + TILE - 1) / TILE);
    const unsigned parts = PER_ROW && PHASE == WRITE_RESULTS ? 1 : args.parts;
    const long long first_row = (long long)(blockIdx.x / parts) * INTERLEAVED;
    const auto sums_of = [&](long long row) { return args.partials + row * tiles; };
    const auto weights_of = [&](long long row) { return sums_of(SUMS ? args.rows + row : row); };
    follow_earlier_kernels(args.release_next);

    Partial sums = {}, weights = {};
    if constexpr (PHASE == WRITE_RESULTS || (PHASE == TILE_WEIGHTS && SUMS)) {
        __shared__ Partial reduced[INTERLEAVED][2];
        const unsigned warp = threadIdx.x / 32;
        if (warp < INTERLEAVED) {
            const long long number = min(first_row + warp, args.rows - 1);
            if (SUMS) sums = Reducer<0>{sums_of(number), tiles}.sums();
            if (EXPONENTIAL && PHASE == WRITE_RESULTS)
                weights = Reducer<0>{weights_of(number), tiles}.weights(Row(args, number).scale(args, sums));
            if (threadIdx.x % 32 == 0) reduced[warp][0] = sums, reduced[warp][1] = weights;
        }
        __syncthreads();
        sums = reduced[threadIdx.x % INTERLEAVED][0], weights = reduced[threadIdx.x % INTERLEAVED][1];
    }

    const long long number = first_row + threadIdx.x % INTERLEAVED;
    const Row row(args, number);
    const Scales scale = row.scale(args, sums);
    const Constants row_constants(args, row, scale, sums, weights);
    const unsigned group = threadIdx.x / (INTERLEAVED * GROUP_SIZE);
    const bool is_leader = row.exists && rank_in_group() == 0;
    if constexpr (PER_ROW && PHASE == WRITE_RESULTS) {
        if (is_leader && group == 0) write_row_result(args, row, row_constants);
        return;
    }
    for (int index = blockIdx.x % parts * GROUPS + group; index < tiles; index += parts * GROUPS) {
        // The last phase goes backwards, to begin with the tiles that the cache still holds.
        const int tile = PHASE == WRITE_RESULTS ? tiles - 1 - index : index;
        const Extent extent((long long)tile, row.width);
        TileState state;
        state.load(args, row, extent);
        if constexpr (PHASE == WRITE_RESULTS) {
            Real tile_scale = 1;
            if (WEIGHTED) {
                state.maximum = row.exists ? weights_of(number)[tile].first : 0;
                state.compute_weights(scale);
                tile_scale = weight_of(state.maximum, weights.first, scale);
            }
            state.write(args, row, extent, tile_scale, row_constants);
        } else {
            const Partial partial = PHASE == TILE_SUMS ? state.sums() : state.exponentials(extent, scale);
            if (is_leader) (PHASE == TILE_SUMS ? sums_of(number) : weights_of(number))[tile] = partial;
        }
    }
}

#if SUMS
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) tile_sums(PARAMETERS) {
    stream<TILE_SUMS>({ARGUMENTS});
}
#endif
#if EXPONENTIAL
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) tile_weights(PARAMETERS) {
    stream<TILE_WEIGHTS>({ARGUMENTS});
}
#endif
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) write_results(PARAMETERS) {
    stream<WRITE_RESULTS>({ARGUMENTS});
}
