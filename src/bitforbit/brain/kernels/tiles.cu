// One busy trial on the whole GPU.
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

constexpr int TILE_WARPS = TILE_THREADS / 32;
constexpr int PIECES = 2048;  // of up to 32 edges
constexpr int LOADS = 14;     // in flight for each warp; more would spill registers
constexpr int MOST_POLLS = 1 << 26;  // tens of seconds: a bug ends the kernel and does not hang the GPU

__device__ __forceinline__ int peek(const int* word) {
    int value;
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(word));
    return value;
}

__device__ __forceinline__ long long peek(const long long* word) {
    long long value;
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(word));
    return value;
}

// Move 16 bytes of sums to the ring, and clear them.
__device__ __forceinline__ void publish(int* ring, int* sums, int tag) {
    const int4 x = *(int4*)sums;
    *(int4*)sums = make_int4(0, 0, 0, 0);
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(ring), "r"(x.x | tag), "r"(x.y | tag),
                 "r"(x.z | tag), "r"(x.w | tag));
}

__device__ __forceinline__ void publish(long long* ring, long long* sums, int tag) {
    const longlong2 x = *(longlong2*)sums;
    *(longlong2*)sums = make_longlong2(0, 0);
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(ring), "l"(x.x | tag), "l"(x.y | tag));
}

// A mask word is `tag << 32 | a bit for each of 32 cells`. Returns the bits of two words.
__device__ __forceinline__ Bits await_masks(const Bits* pair, unsigned tag) {
    for (int polls = 0; polls < MOST_POLLS; ++polls) {
        Bits low, high;
        asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(pair));
        if (low >> 32 == tag && high >> 32 == tag) return high << 32 | (unsigned)low;
    }
    __trap();
}

// A cell's input for a window. The tag is the parity of the ring's lap.
__device__ __forceinline__ void await_input(const Edge* column, int row, int steps, int tag, int (&arriving)[WINDOW]) {
    Edge words[WINDOW];
#pragma unroll
    for (int slot = 0; slot < WINDOW; ++slot) words[slot] = slot < steps ? tag ^ 1 : tag;
    for (int polls = 0;; ++polls) {
#pragma unroll
        for (int slot = 0; slot < WINDOW; ++slot)
            if ((words[slot] ^ tag) & 1) words[slot] = peek(column + (Int)slot * row);
        int late = 0;
#pragma unroll
        for (int slot = 0; slot < WINDOW; ++slot) late |= (int)words[slot] ^ tag;
        if (!(late & 1)) break;
        if (polls == MOST_POLLS) __trap();
    }
#pragma unroll
    for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = (int)(words[slot] >> 1);
}

struct Tile {
    int spikes[TILE_THREADS];
    int2 pieces[PIECES];  // first edge, edges
    int spike_count, piece_count;
    unsigned logged_at;
};

// Add edges [begin, end) of every thread to sums[target]. Cut into pieces, long rows spread over all warps.
__device__ __forceinline__ void deliver(Tile& tile, const Edge* __restrict__ edges, int shift, int begin, int end,
                                        Edge* sums) {
    const int lane = threadIdx.x % 32;
    bool more;
    do {
        if (begin < end) {
            int at = atomicAdd(&tile.piece_count, (end - begin + 31) / 32);
            for (; begin < end && at < PIECES; begin += 32) tile.pieces[at++] = make_int2(begin, end - begin);
        }
        more = __syncthreads_or(begin < end);
        const int count = min(tile.piece_count, PIECES);
        if (threadIdx.x == 0) tile.spike_count = 0;

        for (int first = threadIdx.x / 32; first < count; first += LOADS * TILE_WARPS) {
            Edge loaded[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                const int at = first + i * TILE_WARPS;
                const int2 piece = at < count ? tile.pieces[at] : make_int2(0, 0);
                loaded[i] = lane < piece.y ? edges[piece.x + lane] : 0;  // No edge has weight 0.
            }
#pragma unroll
            for (int i = 0; i < LOADS; ++i)
                if (loaded[i]) add(&sums[target_of(loaded[i], shift)], doubled_weight(loaded[i], shift));
        }
        __syncthreads();
        if (threadIdx.x == 0) tile.piece_count = 0;
        if (more) __syncthreads();
    } while (more);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 1)
    tiles(Real* __restrict__ state, Int padded, const int* __restrict__ cells, const int* __restrict__ numbers,
          const unsigned* __restrict__ events, Int driven, const Constants* __restrict__ given,
          const Int* __restrict__ silences, Int silence_count, Int start, Int stop, Int delay, Int refractory,
          const Edge* __restrict__ edges, Int shift, const int* __restrict__ cuts, Int parts, Int part_size,
          Edge* ring, Int ring_windows, Bits* masks, Int first_tag, unsigned* logged, Int* starts,
          unsigned* __restrict__ records) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ Tile tile;
    Edge* const sums = (Edge*)dynamic;
    const int thread = threadIdx.x, row = padded, words = row / 32;
    const int first_cell = (Int)words * blockIdx.x / gridDim.x * 32;
    const int last_cell = (Int)words * (blockIdx.x + 1) / gridDim.x * 32;

    for (int i = thread; i < part_size; i += TILE_THREADS) sums[i] = 0;
    if (thread == 0) tile.spike_count = tile.piece_count = 0;

    int ring_row = 0, lap = 0;
    const int ring_rows = ring_windows * WINDOW;
    for (int window = 0, now = start; now < (int)stop; ++window, now += WINDOW) {
        const int steps = min(WINDOW, (int)stop - now);
        const unsigned tag = first_tag + window;
        Bits* const own_masks = masks + (Int)(window & 1) * WINDOW * words;

        for (int at = first_cell + thread; at < last_cell; at += TILE_THREADS) {
            const Constants constants = *given;
            const int number = numbers[at];
            Cell cell(state + at, row);
            const unsigned stimuli = number >= 0 ? events[window * driven + number] : 0;
            int arriving[WINDOW];
            await_input(ring + (Int)ring_row * row + at, row, steps, lap, arriving);
            const unsigned fired = cell.advance(arriving, stimuli, now, steps, refractory, constants, Unseen());

            __syncwarp();
            unsigned mask = 0;
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) {
                const unsigned ballot = __ballot_sync(WARP, fired & 1u << slot);
                if (thread % 32 == slot) mask = ballot;
            }
            if (thread % 32 < steps)
                asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(own_masks + thread % 32 * words + at / 32),
                             "l"((Bits)tag << 32 | mask));
            cell.account(fired, constants);
            cell.store(state + at, row);
        }
        __syncthreads();  // Idle warps that polled already would slow the busy ones' loads.

        for (int task = blockIdx.x; task < steps * (int)parts; task += gridDim.x) {
            const int slot = task / (int)parts, part = task - slot * (int)parts, first = part * (int)part_size;
            for (int base = 0; base < words; base += 2 * TILE_THREADS) {
                const int word = base + 2 * thread;
                Bits bits = word < words ? await_masks(own_masks + slot * words + word, tag) : 0;
                bool more;
                do {
                    if (bits) {
                        int at = atomicAdd(&tile.spike_count, __popcll(bits));
                        for (; bits && at < TILE_THREADS; bits &= bits - 1)
                            tile.spikes[at++] = word * 32 + __ffsll(bits) - 1;
                    }
                    more = __syncthreads_or(bits != 0);
                    if (!more && base + 2 * TILE_THREADS < words) break;

                    const int count = min(tile.spike_count, TILE_THREADS);
                    int begin = 0, end = 0, cell = 0;
                    if (thread < count) {
                        const int source = tile.spikes[thread];
                        const int* const cut = cuts + (Int)source * (parts + 1) + part;
                        begin = cut[0], end = cut[1];
                        if (part == 0 || silence_count) cell = cells[source];
                        if (silenced(silences, silence_count, cell, now + slot)) end = begin;
                    }
                    if (part == 0 && thread == TILE_THREADS - 1) {
                        const unsigned at = tile.logged_at = atomicAdd(logged, count);
                        atomicMax(&starts[window + 1], (Int)at + count);
                    }
                    deliver(tile, edges, shift, begin, end, sums - first);
                    if (part == 0 && thread < count) records[tile.logged_at + thread] = slot << CELL_BITS | cell;
                } while (more);
            }

            int arrival = ring_row + slot + (int)delay, arrival_lap = lap;
            for (; arrival >= ring_rows; arrival -= ring_rows) arrival_lap ^= 1;
            constexpr int VECTOR = 16 / sizeof(Edge);
            for (int i = thread * VECTOR; i < min((int)part_size, row - first); i += TILE_THREADS * VECTOR)
                publish(ring + (Int)arrival * row + first + i, sums + i, arrival_lap);
        }
        if ((ring_row += WINDOW) == ring_rows) ring_row = 0, lap ^= 1;
    }
}
