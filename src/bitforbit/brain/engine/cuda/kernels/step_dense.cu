// One trial with dense activity, on the whole GPU.
//
// Scattered global atomics are too slow, so input is summed in shared memory: a tile is one step of the
// window and one part of the targets. Each block steps its own cells and publishes their spikes as bit masks,
// then sums its tiles from everybody's masks and publishes those in the ring.
//
// There is no grid barrier. Every published word carries a tag that says which window it belongs to, and a
// reader polls the data itself, which saves a trip to L2 and a fence at each exchange. No word is overwritten
// too soon, because every block has both cells and a tile:
// - a tile's sums follow the masks of its step, which follow every read of the ring row that they replace;
// - masks alternate between two buffers, and a block writes those of window w + 2 only after it has seen
//   everybody's masks of w + 1, which follow their reads of w.

constexpr int VECTOR = 16 / sizeof(Edge);
constexpr int PIECE_LANES = 4, PIECE = PIECE_LANES * VECTOR;  // Each lane loads one vector of a piece.
constexpr int PIECES = 2048;
constexpr int LOADS = 2;  // vectors in flight for each thread

struct __align__(16) Edges {
    Edge each[VECTOR];
};

// Move 16 bytes of sums to the ring, and clear them.
__device__ __forceinline__ void publish(int* ring, int* sums, int tag) {
    const int4 x = *(int4*)sums;
    *(int4*)sums = make_int4(0, 0, 0, 0);
    store_relaxed((int4*)ring, make_int4(2 * x.x + tag, 2 * x.y + tag, 2 * x.z + tag, 2 * x.w + tag));
}

__device__ __forceinline__ void publish(long long* ring, long long* sums, int tag) {
    const longlong2 x = *(longlong2*)sums;
    *(longlong2*)sums = make_longlong2(0, 0);
    store_relaxed((longlong2*)ring, make_longlong2(2 * x.x + tag, 2 * x.y + tag));
}

// A mask word is `tag << 32 | a bit for each of 32 cells`. Returns the bits of two words.
__device__ __forceinline__ Bits await_masks(const Bits* pair, unsigned tag) {
#pragma unroll 1
    for (int polls = 0; polls < MAX_POLLS; ++polls) {
        const auto [low, high] = load_relaxed((const ulonglong2*)pair);
        if (low >> 32 == tag && high >> 32 == tag) return high << 32 | (unsigned)low;
    }
    __trap();
}

// A cell's input for a window. The tag is a phase bit, which flips each time the ring wraps around.
__device__ __forceinline__ void await_input(const Edge* column, int tag, int (&arriving)[WINDOW]) {
    Edge words[WINDOW];
#pragma unroll 1
    for (int polls = 0;; ++polls) {
        if (polls == MAX_POLLS) __trap();
        int late = 0;
#pragma unroll
        for (int slot = 0; slot < WINDOW; ++slot) words[slot] = load_relaxed(column + slot * 32);
#pragma unroll
        for (int slot = 0; slot < WINDOW; ++slot) late = or_differing(late, (int)words[slot], tag);
        if (!__any_sync(WARP, late & 1)) break;
    }
#pragma unroll
    for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = (int)(words[slot] >> 1);
}

// Bit j of lane i becomes bit i of lane j.
__device__ __forceinline__ unsigned transposed(unsigned bits) {
    unsigned low = 0xffff;
#pragma unroll
    for (int distance = 16; distance; distance /= 2, low ^= low << distance) {
        const bool upper = threadIdx.x & distance;
        const unsigned theirs = __shfl_xor_sync(WARP, bits, distance), own = upper ? ~low : low;
        bits = bits & own | __funnelshift_l(theirs, theirs, upper ? 32 - distance : distance) & ~own;
    }
    return bits;
}

// Where each lane's `count` entries begin in a shared list. Atomics on one address go one lane at a time.
__device__ __forceinline__ int reserve(int* size, int count) {
    if (!__any_sync(WARP, count)) return 0;
    int sum = count;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int below = __shfl_up_sync(WARP, sum, distance);
        if (threadIdx.x % 32 >= distance) sum += below;
    }
    return __shfl_sync(WARP, threadIdx.x % 32 == 31 ? atomicAdd(size, sum) : 0, 31) + sum - count;
}

struct Tile {
    int spikes[TILE_THREADS];
    int2 pieces[PIECES];  // first edge, edges left in the row's part; see `deliver` for efficacies
    int spike_count, piece_count;
    unsigned logged_at;
};

// Add every thread's range of edges to sums[target - first]. Cut into pieces, long rows spread over all warps.
// A vector may reach into another part. Those edges go to 32 spare sums, which costs less than a branch.
// A spike's efficacy rides in its pieces, above their lowest byte.
__device__ __forceinline__ void deliver(Tile& tile, const Edge* __restrict__ edges, int shift, int2 range,
                                        int efficacy, int first, int part_size, Edge* sums) {
    const int offset = threadIdx.x % PIECE_LANES * VECTOR, end = range.y;
    const unsigned spare = part_size + threadIdx.x % 32;
    int begin = range.x < end ? range.x & -VECTOR : end;
    bool more;
    do {
        int at = reserve(&tile.piece_count, begin < end ? (end - begin + PIECE - 1) / PIECE : 0);
#pragma unroll 1
        for (; begin < end && at < PIECES; begin += PIECE)
            tile.pieces[at++] = make_int2(begin, HAS_EFFICACY ? efficacy << 8 | min(end - begin, PIECE) : end - begin);
        more = __syncthreads_or(begin < end);
        const int count = min(tile.piece_count, PIECES);
        if (threadIdx.x == 0) tile.spike_count = 0;

        constexpr int TOGETHER = TILE_THREADS / PIECE_LANES;
#pragma unroll 1
        for (int base = threadIdx.x / PIECE_LANES; base < count; base += LOADS * TOGETHER) {
            Edges loaded[LOADS];
            bool wanted[LOADS];
            int factor[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                const int2 piece = base + i * TOGETHER < count ? tile.pieces[base + i * TOGETHER] : make_int2(0, 0);
                wanted[i] = offset < (HAS_EFFICACY ? piece.y & 255 : piece.y);
                factor[i] = HAS_EFFICACY ? piece.y >> 8 : 1;
                loaded[i] = *(const Edges*)(edges + (wanted[i] ? piece.x + offset : 0));
            }
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                if (!wanted[i]) continue;
#pragma unroll
                for (const Edge edge : loaded[i].each)
                    add(&sums[min((unsigned)(target_of(edge, shift) - first), spare)], (edge >> shift) * factor[i]);
            }
        }
        __syncthreads();
        if (threadIdx.x == 0) tile.piece_count = 0;
        if (more) __syncthreads();
    } while (more);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 1)
    step_dense(STEPPING, DELIVERING, Edge* ring, Int ring_windows, Bits* masks, Int first_tag, unsigned* logged) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ Tile tile;
    Edge* const sums = (Edge*)dynamic;
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, words = row / 32;
    const int first_cell = (Int)words * blockIdx.x / gridDim.x * 32;
    const int last_cell = (Int)words * (blockIdx.x + 1) / gridDim.x * 32;

    for (int i = thread; i < (int)part_size; i += TILE_THREADS) sums[i] = 0;
    if (thread == 0) tile.spike_count = tile.piece_count = 0;

    int ring_window = 0, phase = 0;
    for (int window = 0, now = start; now < (int)stop; ++window, now += WINDOW) {
        const int steps = min(WINDOW, (int)stop - now);
        const unsigned tag = (int)first_tag + window;
        Bits* const own_masks = masks + (window & 1) * WINDOW * words;
        const Efficacies sent{efficacies, row, window};

#pragma unroll 1
        for (int at = first_cell + thread; at < last_cell; at += TILE_THREADS) {
            const int drive_index = drive_indices[at];
            Cell cell(states + at, row);
            const unsigned stimuli = drive_index >= 0 ? events[window * (int)driven + drive_index] : 0;
            cell.draw_noise(now, constants);
            int arriving[WINDOW];
            await_input(ring + input_at(ring_window, 0, at, row), phase, arriving);
            const unsigned fired = cell.advance(arriving, stimuli, now, steps, refractory, constants,
                                                [&](int slot, int efficacy) { sent.publish(slot, at, efficacy); });
            const unsigned mask = transposed(fired);
            if (thread % 32 < steps)
                store_relaxed((Int*)own_masks + (thread % 32 * words + at / 32), (Int)tag << 32 | mask);
            cell.track_psp(fired, constants);
            cell.store(states + at, row);
        }
        __syncthreads();  // Idle warps that polled already would slow the busy ones' loads.

#pragma unroll 1
        for (int task = blockIdx.x; task < WINDOW * (int)parts; task += gridDim.x) {
            const int part = task / WINDOW, slot = task % WINDOW, first = part * (int)part_size;
            if (slot >= steps) continue;
            const bool logs = part == (int)parts - 1;  // The last part is the smallest.
#pragma unroll 1
            for (int base = 0; base < words; base += 2 * TILE_THREADS) {
                const int word = base + 2 * thread;
                Bits bits = word < words ? await_masks(own_masks + (slot * words + word), tag) : 0;
                bool more;
                do {
                    int at = reserve(&tile.spike_count, __popcll(bits));
#pragma unroll 1
                    for (; bits && at < TILE_THREADS; bits &= bits - 1)
                        tile.spikes[at++] = word * 32 + __ffsll(bits) - 1;
                    more = __syncthreads_or(bits != 0);
                    if (!more && base + 2 * TILE_THREADS < words) break;

                    const int count = min(tile.spike_count, TILE_THREADS);
                    int2 range = make_int2(0, 0);
                    int cell = 0, efficacy = 1;
                    if (thread < count) {
                        const int source = tile.spikes[thread];
                        range = cuts[(Int)part * row + source];
                        efficacy = sent.await(slot, source);
                        if (logs || silence_count) cell = cells[source];
                        if (silenced(silences, silence_count, cell, now + slot)) range.y = range.x;
                    }
                    if (logs && thread == TILE_THREADS - 1) {
                        tile.logged_at = atomicAdd(logged, count);
                        atomicMax(&starts[window + 1], (Int)tile.logged_at + count);
                    }
                    deliver(tile, edges, shift, range, efficacy, first, part_size, sums);
                    if (logs && thread < count && tile.logged_at + thread < capacity)
                        records[tile.logged_at + thread] = record_of(slot, cell, efficacy);
                } while (more);
            }

            const int late = slot + (int)delay;
            int arrival = ring_window + late / WINDOW, arrival_phase = phase;
            if (arrival >= (int)ring_windows) arrival -= ring_windows, arrival_phase ^= 1;
            Edge* const inputs = ring + input_at(arrival, late % WINDOW, first, row);
#pragma unroll 2
            for (int i = thread * VECTOR; i < min((int)part_size, row - first); i += TILE_THREADS * VECTOR)
                publish(inputs + ((i & ~31) * WINDOW + (i & 31)), sums + i, arrival_phase);
        }
        if (++ring_window == (int)ring_windows) ring_window = 0, phase ^= 1;
    }
}
