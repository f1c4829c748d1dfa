// A tile in the registers of a group of threads, which take its chunks in turn. A chunk is one memory access.
//
// Accesses are coalesced: neighbouring threads belong to one group where a row is contiguous, and to
// INTERLEAVED different rows where rows interleave in memory.

constexpr int VALUES = SPAN / GROUP_SIZE, CHUNKS = VALUES / CHUNK;  // in a thread
constexpr int STRIDE = GROUP_SIZE * CHUNK;  // elements from one of a thread's chunks to its next
constexpr int THREADS = INTERLEAVED * GROUP_SIZE * GROUPS * ROWS_PER_BLOCK;
constexpr int PACKED = HALF && CHUNK > 1 ? 2 : 1;  // values in a word

struct alignas(CHUNK * sizeof(Stored) < 16 ? sizeof(Word) * (CHUNK / PACKED) : 16) Chunk {
    Word words[CHUNK / PACKED];
};

INLINE int rank_in_group() { return threadIdx.x / INTERLEAVED % GROUP_SIZE; }

// This thread's part of a tile in memory.
struct Extent {
    long long first;  // its first position in the row
    int left;         // elements from there to the row's end, or at least to the tile's
    bool full;

    template <class Index> INLINE Extent(Index tile, Index width) {
        // Clamped at -1, not 0: for Hopper, CUDA 13.0 miscompiles a comparison with a value clamped at 0.
        const Index rest = width - tile * TILE;
        const int count = (int)max(Index(-1), min(rest, Index(SPAN)));
        const int offset = rank_in_group() * CHUNK;
        first = tile * TILE + offset, left = count - offset, full = rest >= SPAN;
    }
    INLINE bool has(int chunk) const { return chunk * STRIDE < left; }
};

INLINE char* advance(char* address, long long elements, long long step) {
    return address + elements * (DENSE ? (long long)sizeof(Stored) : step);
}

INLINE Chunk read_chunk(const char* address) {
    if constexpr (CHUNK == 1) return {{*(const Stored*)address}};
    else return *(const Chunk*)address;
}

INLINE Real value_in(const Chunk& chunk, int index) {
#if HALF
    const Word word = chunk.words[index / PACKED];
    return index % PACKED ? widened<true>(word) : widened<false>(word);
#else
    return chunk.words[index];
#endif
}

INLINE Chunk chunk_of(const Real* values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < CHUNK / PACKED; i++) {
#if HALF
        chunk.words[i] = narrowed(values[PACKED * i], PACKED > 1 ? values[PACKED * i + 1] : 0.0f);
#else
        chunk.words[i] = values[i];
#endif
    }
    return chunk;
}

INLINE void write_chunk(char* address, const Chunk& chunk) {
    if constexpr (CHUNK == 1) *(Stored*)address = chunk.words[0];
    else *(Chunk*)address = chunk;
}

INLINE Chunk filled(Word word) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < CHUNK / PACKED; i++) chunk.words[i] = word;
    return chunk;
}

// 16-bit floats stay packed until they are used, so that all loads are in flight together.
struct Tile {
    Chunk chunks[CHUNKS];

    INLINE void load(char* row, long long step, const Extent& extent, Word padding) {
        char* first = advance(row, extent.first, step);
        if (extent.full) {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) chunks[c] = read_chunk(advance(first, c * STRIDE, step));
        } else {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) {
                chunks[c] = filled(padding);
                if (extent.has(c)) chunks[c] = read_chunk(advance(first, c * STRIDE, step));
            }
        }
    }
    INLINE void store(char* row, long long step, const Extent& extent) const {
        char* first = advance(row, extent.first, step);
        if (CHUNK == 1 && extent.full) {  // With wider chunks, testing each costs too little to avoid.
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) write_chunk(advance(first, c * STRIDE, step), chunks[c]);
        } else {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++)
                if (extent.has(c)) write_chunk(advance(first, c * STRIDE, step), chunks[c]);
        }
    }
    INLINE void pad(const Extent& extent, Word padding) {
        if (extent.full) return;
#pragma unroll
        for (int c = 0; c < CHUNKS; c++)
            if (!extent.has(c)) chunks[c] = filled(padding);
    }
    INLINE Real operator[](int index) const { return value_in(chunks[index / CHUNK], index % CHUNK); }
};

// The value of the thread whose rank in the group differs in this bit.
template <int BIT> INLINE Real shuffle_xor(Real value) {
    if constexpr (BIT * INTERLEAVED < 32) {
        return __shfl_xor_sync(~0u, value, BIT * INTERLEAVED);
    } else {
        __shared__ Real swapped[THREADS];
        __syncthreads();
        swapped[threadIdx.x] = value;
        __syncthreads();
        return swapped[threadIdx.x ^ BIT * INTERLEAVED];
    }
}

template <int BIT = GROUP_SIZE / 2> INLINE Real group_max(Real value) {
    if constexpr (GROUP_SIZE == 32 && INTERLEAVED == 1) return warp_max(value);
    else if constexpr (BIT == 0) return value;
    else return group_max<BIT / 2>(fmax(value, shuffle_xor<BIT>(value)));
}

// fmax ignores NaN, which reaches the result through the sum.
INLINE Real tile_max(const Tile& tile) {
    Real maxima[4] = {LOWEST, tile[1 % VALUES], tile[2 % VALUES], tile[3 % VALUES]};
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        if (i == 0 || i > 3) maxima[i % 4] = fmax(maxima[i % 4], tile[i]);
    return group_max(fmax(fmax(maxima[0], maxima[1]), fmax(maxima[2], maxima[3])));
}

INLINE float sum_of(float a, float b) { return __fadd_rn(a, b); }
INLINE double sum_of(double a, double b) { return __dadd_rn(a, b); }

// The sum of `term(i)` over the group's values, depth first so that few partial sums are alive at once.
// Each distance lies either within a thread or between two.
template <int STEP = sizeof(DISTANCES) / sizeof(int) - 1, int INDEX = 0, class Term>
INLINE Real tile_sum(Term term) {
    if constexpr (STEP < 0) {
        return term(INDEX);
    } else if constexpr (DISTANCES[STEP] >= SPAN) {
        return tile_sum<STEP - 1, INDEX>(term);
    } else if constexpr (DISTANCES[STEP] >= CHUNK && DISTANCES[STEP] < STRIDE) {
        const Real local = tile_sum<STEP - 1, INDEX>(term);
        return sum_of(local, shuffle_xor<DISTANCES[STEP] / CHUNK>(local));
    } else {
        constexpr int OFFSET = DISTANCES[STEP] < CHUNK ? DISTANCES[STEP] : DISTANCES[STEP] / GROUP_SIZE;
        const Real first = tile_sum<STEP - 1, INDEX>(term);
        return sum_of(first, tile_sum<STEP - 1, INDEX + OFFSET>(term));
    }
}
