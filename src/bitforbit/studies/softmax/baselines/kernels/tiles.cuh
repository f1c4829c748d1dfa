// What all variants share: a block's tile, the one order of addition, and the stamps of a tracing build.
// TILE, THREADS, TRACING and the planes of `stats` come from variants.py.

constexpr int QUADS = TILE / THREADS / 4, WARPS = THREADS / 32;
constexpr float LOG2_E = 1.44269504f;
#define MINUS_INFINITY __uint_as_float(0xFF800000u)
#define DEVICE __device__ __forceinline__
#define EACH_QUAD _Pragma("unroll") for (int q = 0; q < QUADS; ++q)

// Registers are capped so that 32 rows of 131,072 are resident at once on an H100, with either tile.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int BLOCKS_WANTED = 32768 / TILE;
#else
constexpr int BLOCKS_WANTED = 4;
#endif
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_WANTED)

struct Job {
    const float* x;
    float *out, *stats;  // stats: [plane, row, tile]
    float* spare;        // as large as x: cuDNN's input, or a tracing build's exponentials
    unsigned *barriers, *stamps;
    int rows, columns, tiles, phase, option;
};

struct Values { float4 quad[QUADS]; };
struct Row { float maximum, scale; };

DEVICE bool aligned(const float* at) { return (unsigned long long)at % 16 == 0; }

// A thread holds the same elements whether it loads them by 16 bytes or one by one, so the sums do not differ.
struct Tile {
    const Job& job;
    int row, index;

    DEVICE long long start() const { return (long long)row * job.columns + index * TILE + 4 * threadIdx.x; }
    DEVICE int left() const { return job.columns - index * TILE - 4 * (int)threadIdx.x; }
    DEVICE bool whole() const { return job.columns - index * TILE >= TILE; }
    DEVICE bool wide(const float* first) const { return whole() && aligned(first); }
    DEVICE float* stats(int plane) const { return job.stats + (plane * job.rows + row) * job.tiles; }

    // `fresh` goes past the L1 cache, as a new kernel's load would.
    template <bool fresh = false> DEVICE Values load(const float* array, float padding) const {
        const float* first = array + start();
        Values v;
        if (wide(first)) {
            EACH_QUAD v.quad[q] = get<fresh>((const float4*)first + q * THREADS);
        } else {
            const auto one = [&](int at) { return at < left() ? get<fresh>(first + at) : padding; };
            EACH_QUAD {
                const int at = 4 * q * THREADS;
                v.quad[q] = make_float4(one(at), one(at + 1), one(at + 2), one(at + 3));
            }
        }
        return v;
    }

    DEVICE void store(float* array, const Values& v) const {
        float* first = array + start();
        if (wide(first)) {
            EACH_QUAD __stwb((float4*)first + q * THREADS, v.quad[q]);
        } else {
            const auto one = [&](int at, float value) { if (at < left()) first[at] = value; };
            EACH_QUAD {
                const int at = 4 * q * THREADS;
                one(at, v.quad[q].x), one(at + 1, v.quad[q].y), one(at + 2, v.quad[q].z), one(at + 3, v.quad[q].w);
            }
        }
    }

    // Past the row's end, the squares want 0 and everything after them minus infinity.
    DEVICE void pad(Values& v) const {
        if (whole()) return;
        const auto one = [&](int at, float& value) { if (at >= left()) value = MINUS_INFINITY; };
        EACH_QUAD {
            const int at = 4 * q * THREADS;
            one(at, v.quad[q].x), one(at + 1, v.quad[q].y), one(at + 2, v.quad[q].z), one(at + 3, v.quad[q].w);
        }
    }

    DEVICE void publish(int plane, float value) const { if (threadIdx.x == 0) stats(plane)[index] = value; }

    // A tracing build records what each block went on to use.
    DEVICE void record_used(int plane, float value) const { if (TRACING) publish(plane, value); }

    template <bool fresh, class T> static DEVICE T get(const T* at) { return fresh ? __ldcg(at) : __ldg(at); }
};

DEVICE Tile own_tile(const Job& job) { return {job, (int)blockIdx.y, (int)blockIdx.x}; }

// Stamps a phase with tickets from one counter, which orders them exactly where a clock would tie.
struct Phase {
    unsigned *clock, *stamp;  // [runs, start, end]
    DEVICE Phase(const Tile& tile, int phase) : clock(tile.job.stamps) {
        if (!TRACING) return;
        stamp = clock + 1 + 3 * ((phase * tile.job.rows + tile.row) * tile.job.tiles + tile.index);
        if (threadIdx.x == 0) atomicAdd(stamp, 1u), stamp[1] = atomicAdd(clock, 1u) + 1;
        __syncthreads();
    }
    DEVICE ~Phase() {
        if (!TRACING) return;
        __syncthreads();
        if (threadIdx.x == 0) stamp[2] = atomicAdd(clock, 1u) + 1;
    }
};

struct Sum {
    static DEVICE float none() { return 0; }
    static DEVICE float of(float a, float b) { return a + b; }
};
struct Max {
    static DEVICE float none() { return MINUS_INFINITY; }
    static DEVICE float of(float a, float b) { return fmaxf(a, b); }
};

template <class Change> DEVICE Values mapped(Values v, Change change) {
    EACH_QUAD {
        const float4 each = v.quad[q];
        v.quad[q] = make_float4(change(each.x), change(each.y), change(each.z), change(each.w));
    }
    return v;
}

template <class Op> DEVICE float thread_reduce(const Values& v) {
    float total = Op::none();
    EACH_QUAD {
        const float4 each = v.quad[q];
        const float four = Op::of(Op::of(each.x, each.y), Op::of(each.z, each.w));
        total = q ? Op::of(total, four) : four;
    }
    return total;
}

template <class Op> DEVICE float warp_reduce(float value) {
#pragma unroll
    for (int lanes = 16; lanes; lanes /= 2) value = Op::of(value, __shfl_xor_sync(~0u, value, lanes));
    return value;
}

// `post`, a barrier, `total`: so that two reductions can share the barrier.
template <class Op> struct BlockReduction {
    float warps[WARPS];
    DEVICE void post(float value) {
        value = warp_reduce<Op>(value);
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    }
    DEVICE float total() const {
        float value = warps[0];
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) value = Op::of(value, warps[warp]);
        return value;
    }
};

template <class Op> DEVICE float block_reduce(float value) {
    __shared__ BlockReduction<Op> reduction;
    reduction.post(value);
    __syncthreads();
    return reduction.total();
}

DEVICE float2 block_reduce(float maximum, float squares) {
    __shared__ BlockReduction<Max> maxima;
    __shared__ BlockReduction<Sum> sums;
    maxima.post(maximum), sums.post(squares);
    __syncthreads();
    return make_float2(maxima.total(), sums.total());
}

// Every warp merges the row's tiles for itself, which costs no barrier.
template <class Op> DEVICE float merged(const Tile& tile, int plane) {
    const float* tiles = tile.stats(plane);
    const int lane = threadIdx.x % 32;
    float value = lane < tile.job.tiles ? __ldcg(tiles + lane) : Op::none();
#pragma unroll 1
    for (int index = lane + 32; index < tile.job.tiles; index += 32) value = Op::of(value, __ldcg(tiles + index));
    return warp_reduce<Op>(value);
}

DEVICE float scale_of(const Job& job, float squares) { return rsqrtf(squares / job.columns + EPSILON); }

DEVICE Row merged_row(const Tile& tile) {
    // Both loads are in flight before either is used, which `merged` twice would not give.
    const float *maxima = tile.stats(TILE_MAX), *sums = tile.stats(TILE_SQUARES);
    float maximum = MINUS_INFINITY, squares = 0;
#pragma unroll 1
    for (int index = threadIdx.x % 32; index < tile.job.tiles; index += 32)
        maximum = fmaxf(maximum, __ldcg(maxima + index)), squares += __ldcg(sums + index);
    return {warp_reduce<Max>(maximum), scale_of(tile.job, warp_reduce<Sum>(squares))};
}

DEVICE Values squared(const Values& v) { return mapped(v, [](float x) { return x * x; }); }
DEVICE Values times(const Values& v, float factor) { return mapped(v, [=](float x) { return x * factor; }); }

DEVICE Values exponentials(const Values& v, Row row) {
    const float rate = row.scale * LOG2_E;
    return mapped(v, [=](float x) { return exp2f((x - row.maximum) * rate); });
}

DEVICE Values own_exponentials(const Tile& tile, const Values& v, Row row) {
    const Values e = exponentials(v, row);
    tile.record_used(USED_MAX, row.maximum), tile.record_used(USED_SCALE, row.scale);
    if (TRACING) tile.store(tile.job.spare, e);
    return e;
}

// Phase A. Leaves the values padded.
DEVICE void tile_statistics(const Tile& tile, Values& v) {
    const float squares = thread_reduce<Sum>(squared(v));
    tile.pad(v);
    const float2 totals = block_reduce(thread_reduce<Max>(v), squares);
    tile.publish(TILE_MAX, totals.x), tile.publish(TILE_SQUARES, totals.y);
}

// The end of phase B.
DEVICE void publish_sum(const Tile& tile, const Values& e) { tile.publish(TILE_SUM, block_reduce<Sum>(thread_reduce<Sum>(e))); }

// The end of phase C. One reciprocal a thread, since a division takes ten instructions.
DEVICE void divide(const Tile& tile, const Values& e, float sum) {
    tile.record_used(USED_SUM, sum);
    tile.store(tile.job.out, times(e, 1 / sum));
}
