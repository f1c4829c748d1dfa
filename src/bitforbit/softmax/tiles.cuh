// A tile in the registers of a group of threads, which take its chunks in turn. A chunk is one memory access.
//
// Accesses are coalesced: neighbouring threads belong to one group where a row is contiguous, and to
// INTERLEAVED different rows where rows interleave in memory.

constexpr int VALUES = SPAN / GROUP_SIZE, CHUNKS = VALUES / CHUNK;  // in a thread
constexpr int STRIDE = GROUP_SIZE * CHUNK;  // elements from one of a thread's chunks to its next
constexpr int THREADS = INTERLEAVED * GROUP_SIZE * GROUPS * ROWS_PER_BLOCK;

// How an array's type lies in registers. Two 16-bit floats share a word.
template <class Stored> struct Format {
    using Word = Stored;
    static constexpr int PACKED = 1;
    static INLINE Word masked() { return __uint_as_float(0xFF800000); }
    static INLINE Real value(Word word, int) { return word; }
    static INLINE Word word(const Real* values) { return values[0]; }
};

#if HALF
template <> struct Format<unsigned short> {
    using Word = unsigned;
    static constexpr int PACKED = CHUNK > 1 ? 2 : 1;
    static INLINE Word masked() { return BFLOAT ? 0xFF80FF80 : 0xFC00FC00; }
    static INLINE Real value(Word word, int upper) {
        return upper ? widened<true>(word) : widened<false>(word);
    }
    static INLINE Word word(const Real* values) { return narrowed(values[0], PACKED > 1 ? values[1] : 0); }
};
#endif

template <class Stored> struct alignas(CHUNK * sizeof(Stored) < 4 ? 4 : CHUNK * sizeof(Stored)) Chunk {
    using Word = typename Format<Stored>::Word;
    static constexpr int PACKED = Format<Stored>::PACKED, WORDS = CHUNK / PACKED;
    Word words[WORDS];

    INLINE void read(const char* address) {
        if constexpr (CHUNK == 1) words[0] = *(const Stored*)address;
        else *this = *(const Chunk*)address;
    }
    INLINE void write(char* address) const {
        if constexpr (CHUNK == 1) *(Stored*)address = words[0];
        else *(Chunk*)address = *this;
    }
    // With -inf, or else with 0.
    INLINE void fill(bool masked) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) words[i] = masked ? Format<Stored>::masked() : Word(0);
    }
    INLINE void set(const Real* values) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) words[i] = Format<Stored>::word(values + PACKED * i);
    }
    INLINE Real operator[](int i) const { return Format<Stored>::value(words[i / PACKED], i % PACKED); }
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

// 16-bit floats stay packed until they are used, so that all loads are in flight together.
template <class Stored> struct Tile {
    Chunk<Stored> chunks[CHUNKS];

    static INLINE char* advance(char* address, long long elements, long long step) {
        return address + elements * (DENSE ? (long long)sizeof(Stored) : step);
    }
    INLINE void load(char* row, long long step, const Extent& extent, bool masked) {
        char* first = advance(row, extent.first, step);
        if (extent.full) {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) chunks[c].read(advance(first, c * STRIDE, step));
        } else {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) {
                chunks[c].fill(masked);
                if (extent.has(c)) chunks[c].read(advance(first, c * STRIDE, step));
            }
        }
    }
    INLINE void store(char* row, long long step, const Extent& extent) const {
        char* first = advance(row, extent.first, step);
        if (CHUNK == 1 && extent.full) {  // With wider chunks, testing each costs too little to avoid.
#pragma unroll
            for (int c = 0; c < CHUNKS; c++) chunks[c].write(advance(first, c * STRIDE, step));
        } else {
#pragma unroll
            for (int c = 0; c < CHUNKS; c++)
                if (extent.has(c)) chunks[c].write(advance(first, c * STRIDE, step));
        }
    }
    INLINE void mask_padding(const Extent& extent) {
        if (extent.full) return;
#pragma unroll
        for (int c = 0; c < CHUNKS; c++)
            if (!extent.has(c)) chunks[c].fill(true);
    }
    INLINE Real operator[](int index) const { return chunks[index / CHUNK][index % CHUNK]; }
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

template <int BIT> INLINE Pair shuffle_xor(Pair pair) {
    return {shuffle_xor<BIT>(pair.first), shuffle_xor<BIT>(pair.second)};
}

template <int BIT = GROUP_SIZE / 2> INLINE Real group_max(Real value) {
    if constexpr (GROUP_SIZE == 32 && INTERLEAVED == 1) return warp_max(value);
    else if constexpr (BIT == 0) return value;
    else return group_max<BIT / 2>(fmax(value, shuffle_xor<BIT>(value)));
}

// fmax ignores NaN, which reaches the result through the sum.
template <class Stored> INLINE Real tile_max(const Tile<Stored>& tile) {
#ifdef PACKED_MAX
    // An operation that writes no rows is compute-bound, and this takes half the instructions.
    if constexpr (PER_ROW && Format<Stored>::PACKED == 2) {
        unsigned word = tile.chunks[0].words[0];
#pragma unroll
        for (int i = 1; i < VALUES / 2; i++)
            word = packed_max(word, tile.chunks[2 * i / CHUNK].words[2 * i % CHUNK / 2]);
        return group_max(fmax(LOWEST, (Real)fmax(widened<false>(word), widened<true>(word))));
    }
#endif
    Real maxima[4] = {LOWEST, tile[1 % VALUES], tile[2 % VALUES], tile[3 % VALUES]};
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        if (i == 0 || i > 3) maxima[i % 4] = fmax(maxima[i % 4], tile[i]);
    return group_max(fmax(fmax(maxima[0], maxima[1]), fmax(maxima[2], maxima[3])));
}

INLINE float sum_of(float a, float b) { return __fadd_rn(a, b); }
INLINE double sum_of(double a, double b) { return __dadd_rn(a, b); }
INLINE Pair sum_of(Pair a, Pair b) { return {sum_of(a.first, b.first), sum_of(a.second, b.second)}; }

// The sum of `term(i)` over the group's values, depth first so that few partial sums are alive at once.
// Each distance lies either within a thread or between two.
template <int STEP = sizeof(DISTANCES) / sizeof(int) - 1, int INDEX = 0, class Term>
INLINE auto tile_sum(Term term) -> decltype(term(0)) {
    if constexpr (STEP < 0) {
        return term(INDEX);
    } else if constexpr (DISTANCES[STEP] >= SPAN) {
        return tile_sum<STEP - 1, INDEX>(term);
    } else if constexpr (DISTANCES[STEP] >= CHUNK && DISTANCES[STEP] < STRIDE) {
        const auto local = tile_sum<STEP - 1, INDEX>(term);
        return sum_of(local, shuffle_xor<DISTANCES[STEP] / CHUNK>(local));
    } else {
        constexpr int OFFSET = DISTANCES[STEP] < CHUNK ? DISTANCES[STEP] : DISTANCES[STEP] / GROUP_SIZE;
        const auto first = tile_sum<STEP - 1, INDEX>(term);
        return sum_of(first, tile_sum<STEP - 1, INDEX + OFFSET>(term));
    }
}
