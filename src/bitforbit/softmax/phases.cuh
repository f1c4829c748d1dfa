// The three phases of an operation on one tile, and the reduction over a row's tiles.

struct Axis { long long size, x, g, out, per_row; };

struct Arguments {
    char *x, *g, *out;
    const Real* temperatures;
    const long long* tokens;
    const Real* upstream;
    Pair* partials;
    double temperature;
    long long rows, width, parts, release_next, x_step, g_step, out_step;
    Axis axes[RANK];  // The fastest first.
};

struct Scales { Real inverse, log2_scale, cutoff; };

struct Row {
    char *x, *g, *out;
    long long per_row, width;
    bool exists;  // False for the rows that pad the last block, which only take part in its barriers.

    INLINE Row(const Arguments& args, long long number) : x(args.x), g(args.g), out(args.out), per_row(0) {
        exists = INTERLEAVED * ROWS_PER_BLOCK == 1 || number < args.rows;
        width = exists ? args.width : 0;
        unsigned long long rest = exists ? number : 0;
#pragma unroll
        for (int i = 0; i < RANK; i++) {
            const Axis& axis = args.axes[i];
            const unsigned long long outer = i + 1 < RANK ? rest / axis.size : 0;
            const long long index = rest - outer * axis.size;
            x += index * axis.x, g += index * axis.g, out += index * axis.out;
            per_row += index * axis.per_row;
            rest = outer;
        }
    }

    // A temperature or a token out of range makes the whole row NaN.
    INLINE Scales scale(const Arguments& args, Pair sums) const {
        Real temperature = args.temperatures ? args.temperatures[per_row] : (Real)args.temperature;
        if (!(temperature >= MIN_TEMPERATURE && temperature <= MAX_TEMPERATURE)) temperature = 0;
        if (TOKENS && token(args) < 0) temperature = 0;
        Scales scale;
        scales(temperature, (Real)args.width, sums.first, scale.inverse, scale.log2_scale, scale.cutoff);
        return scale;
    }

    INLINE long long token(const Arguments& args) const {
        const long long index = TOKENS ? args.tokens[per_row] : -1;
        return index >= 0 && index < width ? index : -1;
    }
};

INLINE Real weight_of(Real x, Real maximum, const Scales& scale) {
    Real shifted, weight;
    shift(x, maximum, shifted);
    exponentiate(at_least(shifted, scale.cutoff), scale.log2_scale, weight);
    return weight;
}

struct Constants {
    Real a, b, c;

    // `weights` are the row's maximum and its total weight.
    INLINE Constants(const Arguments& args, const Row& row, const Scales& scale, Pair sums, Pair weights) {
        const Real upstream = UPSTREAM ? args.upstream[row.per_row] : 0;
        constants(scale.inverse, (Real)args.width, sums.first, sums.second, weights.first, weights.second,
                  upstream, a, b, c);
    }
};

// What a tile keeps between phases. The compiler drops the members that an operation never reads again.
struct TileState {
    Tile x, g;
    Real weights[VALUES], maximum;

    INLINE void load(const Arguments& args, const Row& row, const Extent& extent) {
        x.load(row.x, args.x_step, extent, SUMS ? Word(0) : MASKED);
        if (ARRAYS == 2) g.load(row.g, args.g_step, extent, Word(0));
    }

    INLINE Pair terms_at(int i) const {
        Pair pair;
        terms(x[i], ARRAYS == 2 ? g[i] : 0, pair.first, pair.second);
        return pair;
    }

    INLINE Pair sums() const {
        const Real first = tile_sum([&](int i) { return terms_at(i).first; });
        return {first, SUMS == 2 ? tile_sum([&](int i) { return terms_at(i).second; }) : 0};
    }

    INLINE void compute_weights(const Scales& scale) {
#pragma unroll
        for (int i = 0; i < VALUES; i++) weights[i] = weight_of(x[i], maximum, scale);
    }

    INLINE Pair exponentials(const Extent& extent, const Scales& scale) {
        if (SUMS) x.pad(extent, MASKED);
        maximum = tile_max(x);
        return {maximum, tile_sum([&](int i) { return weights[i] = weight_of(x[i], maximum, scale); })};
    }

    INLINE void write(const Arguments& args, const Row& row, const Extent& extent, Real tile_scale,
                      const Constants& k) const {
        const int chosen = (int)max(-1ll, min(row.token(args) - extent.first, (long long)SPAN));
        Tile tile;
#pragma unroll
        for (int c = 0; c < CHUNKS; c++) {
            Real results[CHUNK];
#pragma unroll
            for (int j = 0; j < CHUNK; j++) {
                const int i = c * CHUNK + j;
                result(x[i], ARRAYS == 2 ? g[i] : 0, WEIGHTED ? weights[i] : 0, tile_scale,
                       TOKENS && chosen == c * STRIDE + j, k.a, k.b, k.c, results[j]);
            }
            tile.chunks[c] = chunk_of(results);
        }
        tile.store(row.out, args.out_step, extent);
    }
};

// For an operation with one result per row.
INLINE void write_row_result(const Arguments& args, const Row& row, const Constants& k) {
    const long long token = row.token(args);
    const Stored stored = token < 0 ? 0 : *(const Stored*)(row.x + token * args.x_step);
    Real value;
    result(value_in(filled(stored), 0), 0, 0, 0, false, k.a, k.b, k.c, value);
#if HALF
    *(Stored*)row.out = narrowed(value, 0.0f);
#else
    *(Stored*)row.out = value;
#endif
}

// One warp reduces a row's pairs, with an accumulator in each lane. There are COUNT pairs, or if 0, `count`.
template <int COUNT> struct Reducer {
    // With few tiles, each set of LANES lanes reduces them all, in fewer steps.
    static constexpr int LANES =
        COUNT == 0 || COUNT > 16 ? ACCUMULATORS : COUNT > 8 ? 16 : COUNT > 4 ? 8 : COUNT > 2 ? 4 : 2;
    const Pair* pairs;
    int count;

    template <class Visit> INLINE void for_each(Visit visit) const {
        const int lane = threadIdx.x % LANES;
        if constexpr (COUNT > 0) {
#pragma unroll
            for (int first = 0; first < COUNT; first += LANES)
                if (first + LANES <= COUNT || first + lane < COUNT) visit(pairs[first + lane]);
        } else {
#pragma unroll 4
            for (int tile = lane; tile < count; tile += LANES) visit(pairs[tile]);
        }
    }

    template <class Term> INLINE Real sum(Term term) const {
        Real value = 0;
        if constexpr (COUNT > 0 && COUNT <= ACCUMULATORS) {
            for_each([&](Pair pair) { value = term(pair); });
        } else {
            double accumulator = 0;
            for_each([&](Pair pair) { accumulator = sum_of(accumulator, (double)term(pair)); });
            value = (Real)accumulator;
        }
#pragma unroll
        for (int distance = LANES / 2; distance; distance /= 2)
            value = sum_of(value, __shfl_xor_sync(~0u, value, distance));
        return value;
    }

    INLINE Pair sums() const {
        const Real first = sum([](Pair pair) { return pair.first; });
        return {first, SUMS == 2 ? sum([](Pair pair) { return pair.second; }) : 0};
    }

    INLINE Pair weights(const Scales& scale) const {
        Real maximum = LOWEST;
        for_each([&](Pair pair) { maximum = fmax(maximum, pair.first); });
        maximum = warp_max(maximum);
        return {maximum, sum([&](Pair pair) { return pair.second * weight_of(pair.first, maximum, scale); })};
    }
};
