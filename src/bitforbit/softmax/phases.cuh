// The three phases of an operation on one tile, and the reduction over a row's tiles.

struct Axis { long long size, x, g, out, per_row; };

struct Arguments {
    char *x, *g, *out;
    const Real* temperatures;
    const long long* tokens;
    const Real* upstream;
    char* entropies;  // Results of the type of out, or their gradients.
    Partial* partials;
    double temperature;
    long long ignore_index, rows, width, parts, release_next, x_step, g_step, out_step;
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
    INLINE Scales scale(const Arguments& args, Partial sums) const {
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

    INLINE bool is_ignored(const Arguments& args) const {
        return TOKENS && args.tokens[per_row] == args.ignore_index;
    }
};

// x - maximum, clamped at the cutoff, and its weight.
struct Weight {
    Real shifted, value;

    INLINE Weight(Real x, Real maximum, const Scales& scale) {
        shift(x, maximum, shifted);
        shifted = at_least(shifted, scale.cutoff);
        exponentiate(shifted, scale.log2_scale, value);
    }
};

INLINE Real weight_of(Real x, Real maximum, const Scales& scale) { return Weight(x, maximum, scale).value; }

struct Constants {
    Real k[CONSTANTS];
    bool ignored;

    INLINE Constants(const Arguments& args, const Row& row, const Scales& scale, Partial sums,
                     Partial weights) {
        const Real upstream = UPSTREAM ? args.upstream[row.per_row] : 0;
        const Real entropy_upstream = UPSTREAM && ENTROPIES ? ((const Real*)args.entropies)[row.per_row] : 0;
#if MOMENT
        const Real moment = weights.moment;
#else
        const Real moment = 0;
#endif
        constants(scale.inverse, (Real)args.width, sums.first, sums.second, weights.first, weights.second,
                  moment, upstream, entropy_upstream, k[0], k[1], k[2], k[3], k[4], k[5]);
        ignored = row.is_ignored(args);
    }
};

// What a tile keeps between phases. The compiler drops the members that an operation never reads again.
struct TileState {
    Tile<X> x;
    Tile<G> g;
    Real weights[VALUES], maximum;

    INLINE void load(const Arguments& args, const Row& row, const Extent& extent) {
        x.load(row.x, args.x_step, extent, SUMS == 0);
        if (ARRAYS == 2) g.load(row.g, args.g_step, extent, false);
    }

    INLINE Pair terms_at(int i) const {
        Pair pair;
        terms(x[i], ARRAYS == 2 ? g[i] : 0, pair.first, pair.second);
        return pair;
    }

    INLINE Partial sums() const {
        const Real first = tile_sum([&](int i) { return terms_at(i).first; });
        return {first, SUMS == 2 ? tile_sum([&](int i) { return terms_at(i).second; }) : 0};
    }

    INLINE void compute_weights(const Scales& scale) {
#pragma unroll
        for (int i = 0; i < VALUES; i++) weights[i] = weight_of(x[i], maximum, scale);
    }

    INLINE Partial exponentials(const Extent& extent, const Scales& scale) {
        if (SUMS) x.mask_padding(extent);
        maximum = tile_max(x);
#if MOMENT
        const Pair both = tile_sum([&](int i) {
            const Weight weight(x[i], maximum, scale);
            return Pair{weights[i] = weight.value, weight.value * weight.shifted};
        });
        return {maximum, both.first, both.second};
#else
        return {maximum, tile_sum([&](int i) { return weights[i] = weight_of(x[i], maximum, scale); })};
#endif
    }

    INLINE void write(const Arguments& args, const Row& row, const Extent& extent, Real tile_scale,
                      const Constants& known) const {
        const int chosen = (int)max(-1ll, min(row.token(args) - extent.first, (long long)SPAN));
        Tile<Out> tile;
#pragma unroll
        for (int c = 0; c < CHUNKS; c++) {
            Real results[CHUNK], unused;
#pragma unroll
            for (int j = 0; j < CHUNK; j++) {
                const int i = c * CHUNK + j;
                result(x[i], ARRAYS == 2 ? g[i] : 0, WEIGHTED ? weights[i] : 0, tile_scale,
                       TOKENS && chosen == c * STRIDE + j, known.ignored, known.k, results[j], unused);
            }
            tile.chunks[c].set(results);
        }
        tile.store(row.out, args.out_step, extent);
    }
};

// For an operation with one result per row.
INLINE void write_row_result(const Arguments& args, const Row& row, const Constants& known) {
    const long long token = row.token(args);
    const X stored = token < 0 ? 0 : *(const X*)(row.x + token * args.x_step);
    Real value[2] = {}, entropy[2] = {};  // A word may hold two.
    result(Format<X>::value(stored, 0), 0, 0, 0, false, known.ignored, known.k, value[0], entropy[0]);
    *(Out*)row.out = Format<Out>::word(value);
    if (ENTROPIES) ((Out*)args.entropies)[row.per_row] = Format<Out>::word(entropy);
}

// One warp reduces a row's partials, with an accumulator in each lane. There are COUNT, or if 0, `count`.
template <int COUNT> struct Reducer {
    // With few tiles, each set of LANES lanes reduces them all, in fewer steps.
    static constexpr int LANES =
        COUNT == 0 || COUNT > 16 ? ACCUMULATORS : COUNT > 8 ? 16 : COUNT > 4 ? 8 : COUNT > 2 ? 4 : 2;
    const Partial* partials;
    int count;

    template <class Visit> INLINE void for_each(Visit visit) const {
        const int lane = threadIdx.x % LANES;
        if constexpr (COUNT > 0) {
#pragma unroll
            for (int first = 0; first < COUNT; first += LANES)
                if (first + LANES <= COUNT || first + lane < COUNT) visit(partials[first + lane]);
        } else {
#pragma unroll 4
            for (int i = lane; i < count; i += LANES) visit(partials[i]);
        }
    }

    template <class Term> INLINE Real sum(Term term) const {
        Real value = 0;
        if constexpr (COUNT > 0 && COUNT <= ACCUMULATORS) {
            for_each([&](Partial tile) { value = term(tile); });
        } else {
            double accumulator = 0;
            for_each([&](Partial tile) { accumulator = sum_of(accumulator, (double)term(tile)); });
            value = (Real)accumulator;
        }
#pragma unroll
        for (int distance = LANES / 2; distance; distance /= 2)
            value = sum_of(value, __shfl_xor_sync(~0u, value, distance));
        return value;
    }

    INLINE Partial sums() const {
        const Real first = sum([](Partial tile) { return tile.first; });
        return {first, SUMS == 2 ? sum([](Partial tile) { return tile.second; }) : 0};
    }

    INLINE Partial weights(const Scales& scale) const {
        Real maximum = LOWEST;
        for_each([&](Partial tile) { maximum = fmax(maximum, tile.first); });
        maximum = warp_max(maximum);
        const Real total =
            sum([&](Partial tile) { return tile.second * weight_of(tile.first, maximum, scale); });
#if MOMENT
        const auto moment = [&](Partial tile) {
            const Weight weight(tile.first, maximum, scale);
            return sum_of(tile.second * weight.shifted, tile.moment) * weight.value;
        };
        return {maximum, total, sum(moment)};
#else
        return {maximum, total};
#endif
    }
};
