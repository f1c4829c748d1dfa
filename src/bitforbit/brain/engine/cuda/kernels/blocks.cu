// Quiet trials. A block owns a part of one trial's cells, a thread for each, with its state in registers and
// its input in shared memory. It reads all the trial's spikes and delivers those edges that end in its part.
//
// In a large batch a part is the whole trial, and a window costs two block barriers. A lone trial is spread
// thin, since stepping is bound by one multiprocessor's rate of issue. Its blocks then exchange a word for
// each cell, `lap << 31 | steps on which it fired`, and poll for the lap as the tiles do. Words alternate
// between two buffers, for the reason given there. Where no cell can fire twice in a window, four share a word:
// a byte each, which is 0 or one more than the step.
//
// A lone trial can also watch the bounds, which spares it most trips to the host. On an alarm it ends with the
// state after the last leg that passed, but with the later peaks, which show the host what cells to add. If no
// leg has passed, it ends where it is.

constexpr int WORDS = 4;  // that a thread polls at once

__device__ __forceinline__ void announce(int* words, int cell, unsigned fired, int lap) {
    if (ONCE) {
        fired = 32 - __clz(fired) << cell % 4 * 8;
        fired |= __shfl_xor_sync(WARP, fired, 1);
        fired |= __shfl_xor_sync(WARP, fired, 2);
    }
    if (!ONCE || cell % 4 == 0) poke(words + (ONCE ? cell / 4 : cell), (int)(lap | fired));
}

// Queue the spikes in words `first`, `first + blockDim.x` and so on, which have lost their lap.
__device__ __forceinline__ void enqueue(const int (&words)[WORDS], int first, uint2* queue, int* size) {
    unsigned left = 0;  // bit 8 * byte + i, for each byte of word i that is not 0
#pragma unroll
    for (int i = 0; i < WORDS; ++i) left |= (ONCE ? (words[i] + 0x7f7f7f7fu) >> 7 & 0x01010101 : words[i] != 0) << i;
    if (!left) return;
#pragma unroll 1
    for (int next = atomicAdd(size, __popc(left)); left; left &= left - 1) {
        const unsigned bit = 31 - __clz(left & -left), index = first + bit % 8 * blockDim.x;
        unsigned word = words[0];
#pragma unroll
        for (int i = 1; i < WORDS; ++i) word = bit % 8 == i ? words[i] : word;
        const unsigned step = (word >> bit / 8 * 8 & 31) - 1;
        queue[next++] = ONCE ? make_uint2(4 * index + bit / 8, 1u << step) : make_uint2(index, word);
    }
}

// Where trials queue for the multiprocessors, one block can step while another waits for its edges. That is worth
// half the registers, and going without the watch, which needs many. A card too small for two ignores the wish.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, CROWDED ? 2 : 1)
    blocks(STEPPING, DELIVERING, const Edge* __restrict__ under_way, Int ring_windows, int* exchange,
           Int first_trial, WATCHING) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ int queued[2], logged;
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, size = part_size, ring_size = ring_windows * WINDOW * size;
    const int windows = (stop - start + WINDOW - 1) / WINDOW;
    const int part = blockIdx.x % (int)parts, first = part * size, at = first + thread;
    const bool owns = thread < size && at < row, logs = part == (int)parts - 1;
    const int word_count = ONCE ? row / 4 : row;
    uint2* const queue = (uint2*)dynamic;  // cell, and the steps on which it fired
    int* const ring = (int*)(queue + row);

    const Int trial = first_trial + blockIdx.x / (int)parts;
    states += trial * ROWS * row + (owns ? at : 0), exchange += trial * 2 * row, cuts += (Int)part * row;
    starts += trial * (windows + 1), records += trial * room;
    CHOOSE_SILENCES(trial);
    const int number = owns ? numbers[at] : -1;
    events += (VARIANTS ? draws[trial] : trial) * windows * driven + number;
    Cell cell(states, row);
    unsigned stimuli = number >= 0 ? *events : 0;

    if (owns)
        for (int late = 0; late < ring_windows * WINDOW; ++late)
            ring[input_at(late / WINDOW, late % WINDOW, thread, size)] =
                (int)(under_way[input_at(trial * ring_windows + late / WINDOW, late % WINDOW, at, row)] >> 1);
    if (thread == 0) queued[0] = queued[1] = logged = 0;
    __syncthreads();

    int ring_window = 0, next_check = leg ? min((int)leg, windows) : -1;
    Real counted = cell.peak;
    for (int window = 0, now = start; window < windows; ++window, now += WINDOW) {
        int* const words = exchange + (window & 1) * row;
        const int lap = (~window & 2) << 30;
        if (owns) {
            int* const column = ring + (int)input_at(ring_window, 0, thread, size);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = column[slot * 32];
            const int steps = min(WINDOW, (int)stop - now);
            const unsigned fired = cell.advance(arriving, stimuli, now, steps, refractory, constants, Unseen());
            if (parts > 1) announce(words, at, fired, lap);
            else if (fired) queue[atomicAdd(&queued[window & 1], 1)] = make_uint2(at, fired);

            if (number >= 0 && window + 1 < windows) stimuli = events[(window + 1) * (int)driven];
            cell.account(fired, constants);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) column[slot * 32] = 0;
        }
        if (parts > 1) {
            __syncthreads();  // Idle warps that polled already would slow the busy ones.
#pragma unroll 1
            for (int base = thread; base < word_count; base += WORDS * blockDim.x) {
                int found[WORDS];
#pragma unroll 1
                for (int polls = 0, late = -1; late < 0; ++polls) {
                    if (polls == MAX_POLLS) __trap();
#pragma unroll
                    for (int i = 0, source = base; i < WORDS; ++i, source += blockDim.x)
                        found[i] = source < word_count ? peek(words + source) : lap;
                    late = 0;
#pragma unroll
                    for (int i = 0; i < WORDS; ++i) late |= found[i] ^= lap;
                }
                enqueue(found, base, queue, &queued[window & 1]);
            }
        }
        __syncthreads();

        const int count = queued[window & 1];
        if (thread == 0) queued[~window & 1] = 0;
#pragma unroll 1
        for (int i = thread / SPIKE_LANES; i < count; i += blockDim.x / SPIKE_LANES) {
            const uint2 spike = queue[i];
            const int2 range = cuts[spike.x];
#pragma unroll 1
            for (unsigned slots = spike.y; slots; slots &= slots - 1) {
                const int slot = __ffs(slots) - 1;
                if (silence_count && silenced(silences, silence_count, cells[spike.x], now + slot)) continue;
                const unsigned late = ring_window * WINDOW + slot + (int)delay;
                int base = late / WINDOW * WINDOW * size + late % WINDOW * 32;
                if (base >= ring_size) base -= ring_size;
#pragma unroll 1
                for (int e = range.x + thread % SPIKE_LANES; e < range.y; e += 2 * SPIKE_LANES) {
                    const Edge one = edges[e], other = e + SPIKE_LANES < range.y ? edges[e + SPIKE_LANES] : 0;
                    auto deliver = [&](Edge edge) {
                        const int target = target_of(edge, shift) - first;
                        atomicAdd(&ring[base + (target & ~31) * WINDOW + (target & 31)], (int)(edge >> shift));
                    };
                    deliver(one);
                    if (other) deliver(other);
                }
            }
        }
        if (logs) {  // by the last threads, which have least to deliver
#pragma unroll 1
            for (int i = blockDim.x - 1 - thread; i < count; i += blockDim.x) {
                const int source = cells[queue[i].x];
                int next = atomicAdd(&logged, __popc(queue[i].y));
                for (unsigned slots = queue[i].y; slots && next < room; slots &= slots - 1)
                    records[next++] = __ffs(slots) - 1 << CELL_BITS | source;
            }
        }
        __syncthreads();
        if (logs && thread == blockDim.x - 1) starts[window + 1] = logged;
        if (++ring_window == (int)ring_windows) ring_window = 0;

        if (!CROWDED && window + 1 == next_check) {
            const double from = counted * scale, to = owns ? cell.peak * scale : 0;
            if (alarmed(whole_rows, whole_edges, shift, cells + at, from, to, place, sums, verdicts + window / (int)leg,
                        parts)) {
                if (window < leg) break;
                if (owns) states[PEAK * row] = cell.peak;
                return;
            }
            if (owns) cell.store(states, row);
            counted = cell.peak, next_check = min(next_check + (int)leg, windows);
        }
    }
    if (owns) cell.store(states, row);
}
