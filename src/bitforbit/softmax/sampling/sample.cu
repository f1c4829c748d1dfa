// A block, or on Hopper a cluster of blocks, draws one row's token. It reads the row once for its best rank,
// once for each digit of each filter's threshold, and once for the draw. Later reads mostly hit the L2 cache.
// The blocks of a cluster share the reading. Each then reads all their sums, and comes to the same answer.

using Mass = long long;

constexpr int WARPS = THREADS / 32, READERS = CLUSTER * THREADS;
constexpr int DIGIT_BITS = THREADS > 32 ? 11 : 8, BINS = 1 << DIGIT_BITS;
constexpr int WORD_BITS = 8 * sizeof(Rank);
constexpr int UNROLL = THREADS > 32 ? 8 : 2;  // Loads in flight for each thread.

INLINE int reader() { return blockIdx.x % CLUSTER * THREADS + threadIdx.x; }

INLINE void sync_readers() {
#if CLUSTER > 1
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#else
    __syncthreads();
#endif
}

// A shared variable as a block of the cluster has it. That block must not have ended.
template <class T> INLINE const T& in_block(const T& shared, int block) {
#if CLUSTER > 1
    return *(const T*)__cluster_map_shared_rank(&shared, block);
#else
    return shared;
#endif
}

struct Logits {
    const char* first;
    long long step;
    int width;

    INLINE X stored(int i) const { return *(const X*)(first + i * step); }

    static INLINE Rank rank_of(X word) {
        Rank own;
#if HALF
        rank(widened<false>(word), own);
#else
        rank(word, own);
#endif
        return own;
    }

    // Visits the ranks of every STRIDE-th logit in a range.
    template <int STRIDE, class Visit> INLINE void for_each(int start, int stop, Visit visit) const {
        for (; start + (UNROLL - 1) * STRIDE < stop; start += UNROLL * STRIDE) {
            X words[UNROLL];
#pragma unroll
            for (int j = 0; j < UNROLL; j++) words[j] = stored(start + j * STRIDE);
#pragma unroll
            for (int j = 0; j < UNROLL; j++) visit(rank_of(words[j]));
        }
#pragma unroll 1
        for (; start < stop; start += STRIDE) visit(rank_of(stored(start)));
    }
};

INLINE Rank warp_min(Rank value) {
#pragma unroll
    for (int offset = 16; offset; offset /= 2) value = min(value, __shfl_xor_sync(~0u, value, offset));
    return value;
}

INLINE Rank best_rank(const Logits& logits) {
    __shared__ Rank bests[WARPS];
    Rank best = MASKED;
    logits.for_each<READERS>(reader(), logits.width, [&](Rank own) { best = min(best, own); });
    best = warp_min(best);
    if (threadIdx.x % 32 == 0) bests[threadIdx.x / 32] = best;
    sync_readers();
    for (int block = 0; block < CLUSTER; block++)
        best = min(best, in_block(bests[threadIdx.x % WARPS], block));
    sync_readers();
    return warp_min(best);
}

INLINE Mass warp_running_sum(Mass value) {
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
        const Mass earlier = __shfl_up_sync(~0u, value, offset);
        if (threadIdx.x % 32 >= offset) value += earlier;
    }
    return value;
}

struct Found { int index; Mass rest; };  // `rest` is the target less the masses before the index.

// The first of `count` items at which the running sum of their masses exceeds `target_of(their total)`.
template <class MassAt, class TargetOf> INLINE Found search(int count, MassAt mass_at, TargetOf target_of) {
    __shared__ Mass sums[WARPS];
    __shared__ Found found;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, each = (count + THREADS - 1) / THREADS;
    int index = threadIdx.x * each;
    Mass own = 0;
    for (int i = index; i < min(count, index + each); i++) own += mass_at(i);
    const Mass in_warp = warp_running_sum(own);
    if (lane == 31) sums[warp] = in_warp;
    __syncthreads();
    const Mass in_block = warp_running_sum(lane < WARPS ? sums[lane] : 0);
    const Mass before = __shfl_sync(~0u, in_block, warp) - sums[warp] + in_warp - own;
    Mass rest = target_of(__shfl_sync(~0u, in_block, 31)) - before;
    if (rest >= 0 && rest < own) {
        for (Mass next; rest >= (next = mass_at(index)); index++) rest -= next;
        found = {index, rest};
    }
    __syncthreads();
    return found;
}

// Shared memory adds 32 bits in one instruction, but 64 only in a loop of compare-and-swap.
struct Bins {
    unsigned low[BINS], high[BINS];

    INLINE void add(unsigned bin, Mass amount) {
        const unsigned part = amount, old = atomicAdd(&low[bin], part);
        const unsigned carried = (amount >> 32) + (old + part < part);
        if (carried) atomicAdd(&high[bin], carried);
    }

    INLINE Mass total(int bin) const {
        Mass sum = 0;
#pragma unroll
        for (int block = 0; block < CLUSTER; block++)
            sum += (Mass)in_block(high[bin], block) << 32 | in_block(low[bin], block);
        return sum;
    }
};

// The first rank at which the running sum of masses, in order of rank, exceeds `target_of(their total)`.
// Each pass sums the masses of the candidates by their next digit. No rank beyond `limit` counts.
template <class MassOf, class TargetOf>
INLINE Rank threshold(const Logits& logits, Bins& bins, Rank limit, MassOf mass_of, TargetOf target_of) {
    Rank lowest = 0, span = limit;  // The candidates' ranks.
    Mass rest = 0;
#pragma unroll 1
    for (int known = 0; known < RANK_BITS; known += DIGIT_BITS) {
        const int shift = max(WORD_BITS - known - DIGIT_BITS, WORD_BITS - RANK_BITS);
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins.low[bin] = bins.high[bin] = 0;
        __syncthreads();
        logits.for_each<READERS>(reader(), logits.width, [&](Rank own) {
            if (own - lowest > span) return;
            if (const Mass amount = mass_of(own)) bins.add((own - lowest) >> shift, amount);
        });
        sync_readers();
        const auto mass_at = [&](int bin) { return bins.total(bin); };
        const auto target = [&](Mass total) { return known ? rest : target_of(total); };
        const Found found = search(BINS, mass_at, target);
        sync_readers();
        lowest += (Rank)found.index << shift, rest = found.rest;
        span = min((Rank(1) << shift) - 1, limit - lowest);
    }
    return lowest + span;
}

// The first logit at which the running sum of masses exceeds `target_of(their total)`.
template <class MassOf, class TargetOf>
INLINE int token_at(const Logits& logits, MassOf mass_of, TargetOf target_of) {
    int first = 0, count = logits.width;
    Mass rest = 0;
    if constexpr (WARPS > 1) {  // Each warp sums a part of the row, and the block then searches one part.
        __shared__ Mass parts[WARPS];
        const int share = (logits.width + READERS - 1) / READERS * 32, start = reader() / 32 * share;
        Mass own = 0;
        const int stop = min(logits.width, start + share);
        logits.for_each<32>(start + threadIdx.x % 32, stop, [&](Rank rank) { own += mass_of(rank); });
        own = warp_running_sum(own);
        if (threadIdx.x % 32 == 31) parts[threadIdx.x / 32] = own;
        sync_readers();
        const auto part_at = [&](int warp) { return in_block(parts[warp % WARPS], warp / WARPS); };
        const Found part = search(CLUSTER * WARPS, part_at, target_of);
        sync_readers();
        first = part.index * share, count = min(share, logits.width - first), rest = part.rest;
    }
    const auto mass_at = [&](int i) { return mass_of(Logits::rank_of(logits.stored(first + i))); };
    const auto target = [&](Mass total) { return WARPS > 1 ? rest : target_of(total); };
    return first + search(count, mass_at, target).index;
}

template <class T, class Number> INLINE T setting(const T* array, Number number, long long row) {
    return array ? array[row] : (T)number;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample(const char* x, long long* out, const long long* seeds, long long one_seed, const long long* positions,
       long long one_position, const Real* temperatures, double one_temperature, const long long* top_ks,
       long long one_top_k, const Real* top_ps, double one_top_p, const Real* min_ps, double one_min_p,
       long long width, long long step, AXIS_PARAMETERS) {
    const struct { long long size, stride, per_row; } axes[] = {AXIS_ARGUMENTS};  // The fastest first.
    long long row = 0;
    unsigned rest = blockIdx.x / CLUSTER;
#pragma unroll
    for (int i = 0; i < AXES; i++) {
        const unsigned size = axes[i].size, index = i + 1 < AXES ? rest % size : rest;
        x += index * axes[i].stride, row += index * axes[i].per_row, rest /= size;
    }
    const Logits logits = {x, step, (int)width};
    const Real temperature = setting(temperatures, one_temperature, row);
    const Real top_p = setting(top_ps, one_top_p, row), min_p = setting(min_ps, one_min_p, row);
    const long long top_k = setting(top_ks, one_top_k, row);
    const bool greedy = temperature == 0;

    const Rank best = best_rank(logits);
    const bool usable = greedy || (temperature >= MIN_TEMPERATURE && temperature <= MAX_TEMPERATURE);
    const bool filters_usable = top_k >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
    if (!(usable && filters_usable && best > INFINITE && best < MASKED)) {
        if (reader() == 0) out[row] = NO_TOKEN;
        return;
    }

    Real log2_scale, cutoff;
    Mass least;
    row_constants(temperature, min_p, log2_scale, cutoff, least);
    const auto mass_of = [&](Rank own) {
        Mass amount;
        mass(own, best, log2_scale, cutoff, amount);
        return amount;
    };
    __shared__ Bins bins;
    Rank limit = greedy ? best : MASKED - 1;
    if (!greedy && top_k > 0 && top_k < width) {
        const auto last = [&](Mass unmasked) { return min(top_k, unmasked) - 1; };
        limit = threshold(logits, bins, limit, [](Rank) { return Mass(1); }, last);
    }
    if (!greedy && top_p < 1) {
        limit = threshold(logits, bins, limit, mass_of, [&](Mass total) {
            nucleus(total, top_p, total);
            return total;
        });
    }
    const auto kept = [&](Rank own) {
        const Mass amount = own <= limit ? mass_of(own) : 0;
        return amount >= least ? amount : 0;
    };
    const int token = token_at(logits, kept, [&](Mass total) {
        draw(total, setting(seeds, one_seed, row), setting(positions, one_position, row), total);
        return greedy ? 0 : total;
    });
    if (reader() == 0) out[row] = token;
}
