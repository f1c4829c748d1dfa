// A tile in the registers of a TEAM of threads, each with every TEAM-th CHUNK of it.
//
// Neighbouring threads read neighbouring memory: they are one team's members where a row is contiguous, and
// the same member for ABREAST rows where the rows interleave.

constexpr int VALUES = SPAN / TEAM, CHUNKS = VALUES / CHUNK;
constexpr int THREADS = ABREAST * TEAM * TEAMS * STACK;
constexpr int PACKED = HALF && CHUNK > 1 ? 2 : 1;  // values in a word

struct alignas(CHUNK * sizeof(Stored) < 16 ? sizeof(Word) * (CHUNK / PACKED) : 16) Chunk {
    Word words[CHUNK / PACKED];
};

INLINE int member() { return threadIdx.x / ABREAST % TEAM; }

// This thread's part of a tile in memory.
struct Extent {
    long long first;  // its first position in the row
    int left;         // elements from there to the row's end, or at least to the tile's
    bool whole;

    template <class Index> INLINE Extent(Index tile, Index width) {
        // On Hopper, CUDA 13.0 clamps at zero in one instruction, and then compares the result wrongly.
        const Index rest = width - tile * TILE;
        const int count = (int)max(Index(-1), min(rest, Index(SPAN)));
        first = tile * TILE + member() * CHUNK, left = count - member() * CHUNK, whole = rest >= SPAN;
    }
    INLINE bool has(int chunk) const { return chunk * TEAM * CHUNK < left; }
};

INLINE char* beyond(char* address, long long elements, long long step) {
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

// Halves stay packed until they are used, so that all loads are in flight together.
struct Tile {
    Chunk chunks[CHUNKS];

    INLINE void load(char* row, long long step, const Extent& extent, Word padding) {
        char* first = beyond(row, extent.first, step);
        if (extent.whole) {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) chunks[c] = read_chunk(beyond(first, c * TEAM * CHUNK, step));
        } else {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) {
                chunks[c] = filled(padding);
                if (extent.has(c)) chunks[c] = read_chunk(beyond(first, c * TEAM * CHUNK, step));
            }
        }
    }
    INLINE void store(char* row, long long step, const Extent& extent) const {
        char* first = beyond(row, extent.first, step);
        if (CHUNK == 1 && extent.whole) {  // Only then does a test for each chunk cost much.
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) write_chunk(beyond(first, c * TEAM * CHUNK, step), chunks[c]);
        } else {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++)
                if (extent.has(c)) write_chunk(beyond(first, c * TEAM * CHUNK, step), chunks[c]);
        }
    }
    INLINE void pad(const Extent& extent, Word padding) {
        if (extent.whole) return;
#pragma unroll
        for (int c = 0; c < CHUNKS; c++)
            if (!extent.has(c)) chunks[c] = filled(padding);
    }
    INLINE Real operator[](int index) const { return value_in(chunks[index / CHUNK], index % CHUNK); }
};

// The value of the member whose number differs in one bit.
template <int BIT> INLINE Real partners(Real value) {
    if constexpr (BIT * ABREAST < 32) {
        return __shfl_xor_sync(~0u, value, BIT * ABREAST);
    } else {
        __shared__ Real swapped[THREADS];
        __syncthreads();
        swapped[threadIdx.x] = value;
        __syncthreads();
        return swapped[threadIdx.x ^ BIT * ABREAST];
    }
}

template <int BIT = TEAM / 2> INLINE Real team_top(Real value) {
    if constexpr (TEAM == 32 && ABREAST == 1) return warp_top(value);
    else if constexpr (BIT == 0) return value;
    else return team_top<BIT / 2>(fmax(value, partners<BIT>(value)));
}

// NaN is passed over here, and reaches the result through the sum.
INLINE Real tile_top(const Tile& tile) {
    Real tops[4] = {LOWEST, tile[1 % VALUES], tile[2 % VALUES], tile[3 % VALUES]};
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        if (i == 0 || i > 3) tops[i % 4] = fmax(tops[i % 4], tile[i]);
    return team_top(fmax(fmax(tops[0], tops[1]), fmax(tops[2], tops[3])));
}

INLINE float sum_of(float a, float b) { return __fadd_rn(a, b); }
INLINE double sum_of(double a, double b) { return __dadd_rn(a, b); }

// The sum of `term(i)` over the team's values, depth first so that few partial sums are alive at once.
// Each distance lies either within a thread or between two.
template <int STEP = sizeof(DISTANCES) / sizeof(int) - 1, int INDEX = 0, class Term>
INLINE Real tile_sum(Term term) {
    if constexpr (STEP < 0) {
        return term(INDEX);
    } else if constexpr (DISTANCES[STEP] >= SPAN) {
        return tile_sum<STEP - 1, INDEX>(term);
    } else if constexpr (DISTANCES[STEP] >= CHUNK && DISTANCES[STEP] < CHUNK * TEAM) {
        const Real own = tile_sum<STEP - 1, INDEX>(term);
        return sum_of(own, partners<DISTANCES[STEP] / CHUNK>(own));
    } else {
        constexpr int APART = DISTANCES[STEP] < CHUNK ? DISTANCES[STEP] : DISTANCES[STEP] / TEAM;
        const Real first = tile_sum<STEP - 1, INDEX>(term);
        return sum_of(first, tile_sum<STEP - 1, INDEX + APART>(term));
    }
}
