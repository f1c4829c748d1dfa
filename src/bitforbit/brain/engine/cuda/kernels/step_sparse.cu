// Trials with sparse activity. A block owns a part of one trial's cells, a thread for each, with its state in
// registers and its input in shared memory. It reads all the trial's spikes and delivers the edges into its part.
//
// In a large batch a part is the whole trial, and a window costs two block barriers. A single trial is spread over
// many blocks, since stepping is bound by one multiprocessor's issue rate. The blocks then exchange a word for each
// cell, `phase bit << 31 | steps on which it fired`, and poll until the phase bit is the current one. Words alternate
// between two buffers, for the reason given in step_dense.cu. Where no cell can fire twice in a window, four cells
// share a word: a byte each, which is 0 or one more than the step.
//
// A single trial also checks the voltage bounds every `check_windows` windows, which saves most trips to the host. If
// a check fails, the kernel leaves the state of the last check that passed, but with the later peaks, from which the
// host sees what cells to add. If the first check fails, it leaves the current state.

constexpr int WORDS = 4;  // that a thread polls at once

__device__ __forceinline__ void publish_spikes(int* words, int cell, unsigned fired, int phase) {
    if (FIRES_ONCE) {
        fired = 32 - __clz(fired) << cell % 4 * 8;
        fired |= __shfl_xor_sync(WARP, fired, 1);
        fired |= __shfl_xor_sync(WARP, fired, 2);
    }
    if (!FIRES_ONCE || cell % 4 == 0) store_relaxed(words + (FIRES_ONCE ? cell / 4 : cell), (int)(phase | fired));
}

// Queue the spikes in words `first`, `first + blockDim.x` and so on, whose phase bit has been cleared.
__device__ __forceinline__ void enqueue(const int (&words)[WORDS], int first, uint2* queue, int* size) {
    unsigned left = 0;  // bit 8 * byte + i, for each byte of word i that is not 0
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
        left |= (FIRES_ONCE ? (words[i] + 0x7f7f7f7fu) >> 7 & 0x01010101 : words[i] != 0) << i;
    if (!left) return;
#pragma unroll 1
    for (int next = atomicAdd(size, __popc(left)); left; left &= left - 1) {
        const unsigned bit = 31 - __clz(left & -left), index = first + bit % 8 * blockDim.x;
        unsigned word = words[0];
#pragma unroll
        for (int i = 1; i < WORDS; ++i) word = bit % 8 == i ? words[i] : word;
        const unsigned step = (word >> bit / 8 * 8 & 31) - 1;
        queue[next++] = FIRES_ONCE ? make_uint2(4 * index + bit / 8, 1u << step) : make_uint2(index, word);
    }
}

// Where trials queue for the multiprocessors, one block can step while another waits for its edges. That is worth
// halving the registers, and leaving out the check of the bounds, which needs many. A card that cannot hold two
// blocks ignores the hint.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, OVERSUBSCRIBED ? 2 : 1)
    step_sparse(STEPPING, DELIVERING, const Edge* __restrict__ in_flight, Int ring_windows, int* exchange,
                Int first_trial, MONITORING) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ int queued[2], logged;
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, size = part_size, ring_size = ring_windows * WINDOW * size;
    const int windows = (stop - start + WINDOW - 1) / WINDOW;
    const int part = blockIdx.x % (int)parts, first = part * size, at = first + thread;
    const bool owns = thread < size && at < row, logs = part == (int)parts - 1;
    const int word_count = FIRES_ONCE ? row / 4 : row;
    uint2* const queue = (uint2*)dynamic;  // cell, and the steps on which it fired
    int* const ring = (int*)(queue + row);

    const Int trial = first_trial + blockIdx.x / (int)parts;
    states += trial * ROWS * row + (owns ? at : 0), exchange += trial * 2 * row, cuts += (Int)part * row;
    starts += trial * (windows + 1), records += trial * capacity, efficacies += trial * 2 * EFFICACY_SLOTS * row;
    CHOOSE_SILENCES(trial);
    const int drive_index = owns ? drive_indices[at] : -1;
    events += (VARIANTS ? draws[trial] : trial) * windows * driven + drive_index;
    Cell cell(states, row);
    unsigned stimuli = drive_index >= 0 ? *events : 0;

    if (owns)
        for (int late = 0; late < ring_windows * WINDOW; ++late)
            ring[input_at(late / WINDOW, late % WINDOW, thread, size)] =
                (int)(in_flight[input_at(trial * ring_windows + late / WINDOW, late % WINDOW, at, row)] >> 1);
    if (thread == 0) queued[0] = queued[1] = logged = 0;
    __syncthreads();

    int ring_window = 0, next_check = check_windows ? min((int)check_windows, windows) : -1;
    Real counted = cell.peak;
    for (int window = 0, now = start; window < windows; ++window, now += WINDOW) {
        int* const words = exchange + (window & 1) * row;
        const int phase = (~window & 2) << 30;
        const Efficacies sent{efficacies, row, window};
        if (owns) {
            int* const column = ring + (int)input_at(ring_window, 0, thread, size);
            cell.draw_noise(now, constants);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = column[slot * 32];
            const int steps = min(WINDOW, (int)stop - now);
            const unsigned fired = cell.advance(arriving, stimuli, now, steps, refractory, constants,
                                                [&](int slot, int efficacy) { sent.publish(slot, at, efficacy); });
            if (parts > 1) publish_spikes(words, at, fired, phase);
            else if (fired) queue[atomicAdd(&queued[window & 1], 1)] = make_uint2(at, fired);

            if (drive_index >= 0 && window + 1 < windows) stimuli = events[(window + 1) * (int)driven];
            cell.track_psp(fired, constants);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) column[slot * 32] = 0;
        }
        if (parts > 1) {
            __syncthreads();  // Idle warps that polled already would slow the busy ones.
#pragma unroll 1
            for (int base = thread; base < word_count; base += WORDS * blockDim.x) {
                int polled[WORDS];
#pragma unroll 1
                for (int polls = 0, late = -1; late < 0; ++polls) {
                    if (polls == MAX_POLLS) __trap();
#pragma unroll
                    for (int i = 0, source = base; i < WORDS; ++i, source += blockDim.x)
                        polled[i] = source < word_count ? load_relaxed(words + source) : phase;
                    late = 0;
#pragma unroll
                    for (int i = 0; i < WORDS; ++i) late |= polled[i] ^= phase;
                }
                enqueue(polled, base, queue, &queued[window & 1]);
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
                const int efficacy = sent.await(slot, spike.x);
                const unsigned late = ring_window * WINDOW + slot + (int)delay;
                int base = late / WINDOW * WINDOW * size + late % WINDOW * 32;
                if (base >= ring_size) base -= ring_size;
#pragma unroll 1
                for (int e = range.x + thread % SPIKE_LANES; e < range.y; e += 2 * SPIKE_LANES) {
                    const Edge one = edges[e], other = e + SPIKE_LANES < range.y ? edges[e + SPIKE_LANES] : 0;
                    auto deliver = [&](Edge edge) {
                        const int target = target_of(edge, shift) - first;
                        atomicAdd(&ring[base + (target & ~31) * WINDOW + (target & 31)],
                                  (int)(edge >> shift) * efficacy);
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
                for (unsigned slots = queue[i].y; slots && next < capacity; slots &= slots - 1)
                    records[next++] = record_of(__ffs(slots) - 1, source, sent.await(__ffs(slots) - 1, queue[i].x));
            }
        }
        __syncthreads();
        if (logs && thread == blockDim.x - 1) starts[window + 1] = logged;
        if (++ring_window == (int)ring_windows) ring_window = 0;

        if (!OVERSUBSCRIBED && window + 1 == next_check) {
            const double from = counted * scale, to = owns ? cell.peak * scale : 0;
            if (bound_reached(graph_rows, graph_edges, shift, cells + at, from, to, local, sums,
                              checks + window / (int)check_windows, parts)) {
                if (window < check_windows) break;
                if (owns) states[PEAK * row] = cell.peak;
                return;
            }
            if (owns) cell.store(states, row);
            counted = cell.peak, next_check = min(next_check + (int)check_windows, windows);
        }
    }
    if (owns) cell.store(states, row);
}
