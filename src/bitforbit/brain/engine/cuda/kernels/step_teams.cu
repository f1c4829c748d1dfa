// Several trials with dense activity at once, each on a team of blocks.
//
// Alone on the GPU, a trial spends most of a window waiting for its exchanges. Here a block has many times the cells,
// so it has enough work to make one exchange a window cheap. It keeps its part's input in shared memory, steps those
// cells, and lists their spikes in its mailbox. It then reads all of its team's, and adds the edges into its part.
//
// A mailbox's header is `window + 1` above the number of spikes. Two buffers suffice for the reason given in
// step_dense.cu.

constexpr int ROUNDS = 4;  // vectors in flight for each thread
constexpr int SOURCE_MASK = (1 << CELL_BITS) - 1;

__device__ __forceinline__ unsigned or_of_warp(unsigned bits) {
#if __CUDA_ARCH__ >= 800
    return __reduce_or_sync(WARP, bits);
#else
    for (int distance = 16; distance; distance /= 2) bits |= __shfl_xor_sync(WARP, bits, distance);
    return bits;
#endif
}

__device__ __forceinline__ int sum_up_to_lane(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int below = __shfl_up_sync(WARP, value, distance);
        if (threadIdx.x % 32 >= distance) value += below;
    }
    return value;
}

// Add each lane's range of edges to ring[base + target - first]. The ranges differ much in length, so the warp deals
// their vectors out evenly. Each takes at least one turn, so that counting the ranges begun finds a turn's lane.
__device__ __forceinline__ void deliver_ranges(const Edge* __restrict__ edges, int shift, int2 range, int base,
                                               int efficacy, int first, int size, int* ring) {
    const int lane = threadIdx.x % 32, begin = range.x / VECTOR;
    const int count = range.x < range.y ? (range.y + VECTOR - 1) / VECTOR - begin : 1;
    const int end = sum_up_to_lane(count), total = __shfl_sync(WARP, end, 31);
    const int own_offset = begin - (end - count), own_row = range.x < range.y ? base << 11 | efficacy : -1;
#pragma unroll 1
    for (int turn = 0, begun = 0; turn < total; turn += 32 * ROUNDS) {
        Edges loaded[ROUNDS];
        int rows[ROUNDS];
#pragma unroll
        for (int i = 0, from = turn; i < ROUNDS; ++i, from += 32) {
            rows[i] = -1;
            if (from >= total) continue;
            const unsigned ahead = end - count - from, heads = or_of_warp(ahead < 32 ? 1u << ahead : 0);
            const int owner = begun + __popc(heads << 31 - lane) - 1;
            const int offset = __shfl_sync(WARP, own_offset, owner), row = __shfl_sync(WARP, own_row, owner);
            begun += __popc(heads);
            if (from + lane < total && row >= 0) rows[i] = row, loaded[i] = ((const Edges*)edges)[offset + from + lane];
        }
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i) {
            if (rows[i] < 0) continue;
            int* const sums = ring + (rows[i] >> 11);
            const int factor = HAS_EFFICACY ? rows[i] & 2047 : 1;
            // A vector may reach into another part. Adding 0 for those edges costs less than a branch.
#pragma unroll
            for (const Edge edge : loaded[i].each) {
                const unsigned target = target_of(edge, shift) - first;
                atomicAdd(sums + (target < size ? target : lane), target < size ? (int)(edge >> shift) * factor : 0);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 1)
    step_teams(STEPPING, DELIVERING, const Edge* __restrict__ in_flight, Int ring_windows, Int first_trial,
               Int* headers, Record* mailboxes, Int mailbox_size) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ int listed, next_spike, begins[MAX_TEAM + 1];
    int* const ring = (int*)dynamic;  // [window, slot, cell]
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, size = part_size, team = parts;
    const int windows = (stop - start + WINDOW - 1) / WINDOW, ring_steps = ring_windows * WINDOW;
    const int part = blockIdx.x % team, first = part * size, owned = min(size, row - first);

    const Int trial = first_trial + blockIdx.x / team;
    states += trial * ROWS * row + first, drive_indices += first, cuts += (Int)part * row;
    starts += trial * (windows + 1), records += trial * capacity;
    headers += trial * 2 * team, mailboxes += blockIdx.x / team * 2 * team * mailbox_size;
    events += (VARIANTS ? draws[trial] : trial) * windows * driven;
    CHOOSE_SILENCES(trial);

    for (int at = thread; at < owned; at += TILE_THREADS)
        for (int late = 0; late < ring_steps; ++late)
            ring[late * size + at] =
                (int)(in_flight[input_at(trial * ring_windows + late / WINDOW, late % WINDOW, first + at, row)] >> 1);
    if (thread == 0) listed = begins[0] = 0;
    __syncthreads();

    int ring_step = 0, logged = 0;
    for (int window = 0, now = start; window < windows; ++window, now += WINDOW) {
        Record* const boxes = mailboxes + (window & 1) * team * mailbox_size;
        Record* const own_box = boxes + part * mailbox_size;
#pragma unroll 1
        for (int at = thread; at < owned; at += TILE_THREADS) {
            const int drive_index = drive_indices[at];
            Cell cell(states + at, row);
            const unsigned stimuli = drive_index >= 0 ? events[window * (int)driven + drive_index] : 0;
            cell.draw_noise(now, constants);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0, index = ring_step * size + at; slot < WINDOW; ++slot, index += size)
                arriving[slot] = ring[index], ring[index] = 0;
            auto send = [&](int slot, int efficacy) {
                __stcg(own_box + atomicAdd(&listed, 1), record_of(slot, first + at, efficacy));
            };
            const int steps = min(WINDOW, (int)stop - now);
            const unsigned fired = cell.advance(arriving, stimuli, now, steps, refractory, constants, send);
            for (unsigned slots = HAS_EFFICACY ? 0 : fired; slots; slots &= slots - 1) send(__ffs(slots) - 1, 1);
            cell.track_psp(fired, constants);
            cell.store(states + at, row);
        }
        __syncthreads();

        if (thread < 32) {
            Int* const own_headers = headers + (window & 1) * team;
            if (thread == 0) {
                __threadfence();
                store_relaxed(own_headers + part, (Int)(window + 1) << 32 | listed);
                listed = next_spike = 0;
            }
            for (int base = 0, before = 0; base < team; base += 32) {
                Int header = 0;
#pragma unroll 1
                for (int polls = 0; base + thread < team && header >> 32 != window + 1; ++polls) {
                    if (polls == MAX_POLLS) __trap();
                    header = load_relaxed(own_headers + base + thread);
                }
                const int end = before + sum_up_to_lane((int)header);
                if (base + thread < team) begins[base + thread + 1] = end;
                before = __shfl_sync(WARP, end, 31);
            }
            __threadfence();
        }
        __syncthreads();

        const int count = begins[team];
        if (logged + count > capacity) {  // The host will repeat the windows that fit.
            for (int i = window + thread; i < windows && part == 0; i += TILE_THREADS) starts[i + 1] = logged + count;
            return;
        }
        for (int i = thread; i < begins[part + 1] - begins[part]; i += TILE_THREADS) {
            const Record spike = __ldcg(own_box + i);
            records[logged + begins[part] + i] = spike - (spike & SOURCE_MASK) + cells[spike & SOURCE_MASK];
        }
        logged += count;
        if (part == 0 && thread == 0) starts[window + 1] = logged;

        while (true) {
            const int taken = __shfl_sync(WARP, thread % 32 ? 0 : atomicAdd(&next_spike, 32), 0), i = taken + thread % 32;
            if (taken >= count) break;
            int2 range = make_int2(0, 0);
            int arrival = 0, efficacy = 1;
            if (i < count) {
                const int box = rank(begins + 1, team, i + 1);
                const Record spike = __ldcg(boxes + box * mailbox_size + i - begins[box]);
                const int source = spike & SOURCE_MASK, slot = (unsigned)spike >> CELL_BITS;
                if (!(silence_count && silenced(silences, silence_count, cells[source], now + slot))) range = cuts[source];
                arrival = ring_step + slot + (int)delay;
                if (arrival >= ring_steps) arrival -= ring_steps;
                if (HAS_EFFICACY) efficacy = (Bits)spike >> 32;
            }
            deliver_ranges(edges, shift, range, arrival * size, efficacy, first, size, ring);
        }
        ring_step = ring_step + WINDOW < ring_steps ? ring_step + WINDOW : 0;
        __syncthreads();
    }
}
