// One trial of the whole brain, for as long as its windows have few spikes. The delay must be one window.
//
// A block owns a run of cells, and keeps their state and input in shared memory. A cell *sleeps*, at no cost, while
// a step would leave it as it is. Its first input wakes it and gives it the next *place*, so the cells that are awake
// fill whole warps. Nothing is skipped that could change, so there is no bound to check and nothing to replay.
//
// After each window a block posts its spikes in a mailbox, behind a word with their number. Every block reads all
// mailboxes and delivers the edges into its own cells. Words are tagged with their window and alternate between two
// buffers, as in step_dense.cu. The launch ends after a window with more than `max_spikes`, which loses nothing, since
// the next one takes its first input from the spike log.

constexpr int ASLEEP = -1, WAKING = -2;
constexpr int RECORD_BITS = 32 + EFFICACY_BITS + 1;  // of a word, below its tag

struct Places {
    int *of_cell, *cells, *count;  // The first two count cells from the block's first.

    __device__ __forceinline__ int wake(int cell) const {
        int place = ASLEEP;
        while (place < 0)
            if ((place = atomicCAS(&of_cell[cell], ASLEEP, WAKING)) == ASLEEP) {
                cells[place = atomicAdd(count, 1)] = cell;
                atomicExch(&of_cell[cell], place);
            }
        return place;
    }
};

__device__ __forceinline__ Int bits_of(float value) { return __float_as_int(value); }

__device__ __forceinline__ Int bits_of(double value) { return __double_as_longlong(value); }

// Whether a step without input leaves every bit of a cell's variables as it is. Then so does each later one.
__device__ __forceinline__ bool is_at_rest(const Real* state, int row, int now, int refractory,
                                           const Constants& constants) {
    const Cell before(state, row);
    Cell after = before;
    const int nothing[WINDOW] = {};
    bool rests = !TRIAL && !(COLUMN && before.column) && before.refractory_end <= now &&
                 !after.advance<false>(nothing, 0, now, 1, refractory, constants) && !after.fault;
#pragma unroll
    for (int i = 0; i < N_VARIABLES; ++i) rests &= bits_of(after.x[i]) == bits_of(before.x[i]);
    return rests;
}

__device__ __forceinline__ Int await_word(const Int* word, Int tag) {
#pragma unroll 1
    for (int polls = 0; polls < MAX_POLLS; ++polls)
        if (const Bits value = load_relaxed(word) - tag; value >> RECORD_BITS == 0) return value;
    __trap();
}

// `cuts` has a part for every `blocks_in_part` blocks. `last_starts` points at the bounds of the window before the
// first in `last_records`, if there is one. `report` gets the windows taken, the spikes, and those of the last window.
extern "C" __global__ void __launch_bounds__(QUIET_THREADS, 1)
    step_quiet(STEPPING, Int cell_count, Int block_cells, const Int* __restrict__ silences, Int silence_count,
               const Edge* __restrict__ edges, Int shift, const int2* __restrict__ cuts, Int blocks_in_part,
               const Int* __restrict__ last_starts, const Record* __restrict__ last_records, Int* mailboxes,
               Int mailbox_words, Int max_spikes, Int* __restrict__ starts, Record* __restrict__ records, Int full,
               Int* __restrict__ report) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ int awake, posted, gathered[2];
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, size = block_cells, first = blockIdx.x * size;
    const int owned = min(size, (int)cell_count - first), windows = (stop - start + WINDOW - 1) / WINDOW;
    const bool logs = blockIdx.x == gridDim.x - 1;  // It has the fewest cells.
    Real* const own_states = (Real*)dynamic;        // [row, place], as are the sums
    int* const sums = (int*)(own_states + ROWS * size);
    int* const drive = sums + WINDOW * size;
    unsigned* const stimuli = (unsigned*)drive + size;
    const Places places{drive + 2 * size, drive + 3 * size, &awake};
    Record* const queue = (Record*)(drive + 4 * size);
    states += first, cuts += blockIdx.x / (int)blocks_in_part * padded;

    for (int i = thread; i < WINDOW * size; i += QUIET_THREADS) sums[i] = 0;
    if (thread == 0) awake = posted = gathered[0] = gathered[1] = 0;
    __syncthreads();
#pragma unroll 1
    for (int cell = thread; cell < size; cell += QUIET_THREADS) {
        const int drive_index = cell < owned ? drive_indices[first + cell] : -1;
        const bool wakes =
            cell < owned && (drive_index >= 0 || !is_at_rest(states + cell, row, start, refractory, constants));
        const int place = reserve(&awake, wakes);
        places.of_cell[cell] = wakes ? place : ASLEEP;
        if (!wakes) continue;
        places.cells[place] = cell, drive[place] = drive_index;
        stimuli[place] = drive_index >= 0 ? events[drive_index] : 0;
    }
    __syncthreads();
    const int first_awake = awake;  // These include the driven cells.
    __syncthreads();

    const Record* spikes = last_starts ? last_records + last_starts[0] : queue;
    int count = last_starts ? last_starts[1] - last_starts[0] : 0, loaded = 0, window = 0, logged = 0;
    for (int now = start;; now += WINDOW) {
        // The fewer spikes there are, the more lanes share one, since then the longest row sets the time.
        const int lane_bits = max(1, min(5, __clz(count) - __clz(QUIET_THREADS - 1)));
#pragma unroll 1
        for (int i = thread >> lane_bits; i < count; i += QUIET_THREADS >> lane_bits) {
            const Record spike = spikes[i];
            const int source = spike & (1 << CELL_BITS) - 1, slot = (unsigned)spike >> CELL_BITS;
            const int efficacy = HAS_EFFICACY ? (Bits)spike >> 32 : 1;
            const int2 range = cuts[source];
            if (silenced(silences, silence_count, source, now - WINDOW + slot)) continue;
#pragma unroll 1
            for (int e = (range.x & -VECTOR) + (thread & (1 << lane_bits) - 1) * VECTOR; e < range.y;
                 e += VECTOR << lane_bits) {
                if (range.x == range.y) break;
                const Edges vector = *(const Edges*)(edges + e);
                unsigned cells[VECTOR];
                int found[VECTOR];
#pragma unroll
                for (int j = 0; j < VECTOR; ++j) {
                    cells[j] = vector.each[j] ? target_of(vector.each[j], shift) - first : owned;
                    found[j] = cells[j] < owned ? *(volatile int*)&places.of_cell[cells[j]] : 0;
                }
#pragma unroll
                for (int j = 0; j < VECTOR; ++j) {
                    if (found[j] < 0) found[j] = places.wake(cells[j]);
                    if (cells[j] < owned)
                        atomicAdd(&sums[slot * size + found[j]], (int)(vector.each[j] >> shift) * efficacy);
                }
            }
        }
        __syncthreads();

        const Int tag = (Int)(window + 1) << RECORD_BITS;
        Int* const boxes = mailboxes + (window & 1) * gridDim.x * mailbox_words;
        Int* const own_box = boxes + blockIdx.x * mailbox_words;
        const int now_awake = awake, steps = min(WINDOW, (int)stop - now);
#pragma unroll 1
        for (int place = thread; place < now_awake; place += QUIET_THREADS) {
            const int at = places.cells[place];
            if (place >= loaded)
#pragma unroll
                for (int i = 0; i < ROWS; ++i) own_states[i * size + place] = states[i * row + at];
            Cell cell(own_states + place, size);
            cell.draw_noise(now, constants);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = sums[slot * size + place];
            auto post = [&](int slot, int efficacy) {
                store_relaxed(own_box + 1 + atomicAdd(&posted, 1), tag + record_of(slot, first + at, efficacy));
            };
            const unsigned fired = cell.advance(arriving, place < first_awake ? stimuli[place] : 0, now, steps,
                                                refractory, constants, post);
#pragma unroll 1
            for (unsigned slots = HAS_EFFICACY ? 0 : fired; slots; slots &= slots - 1) post(__ffs(slots) - 1, 1);
            cell.track_psp(fired, constants);
            cell.store(own_states + place, size);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) sums[slot * size + place] = 0;
        }
        loaded = now_awake;
        __syncthreads();

        if (thread == 0) store_relaxed(own_box, tag + posted), posted = gathered[~window & 1] = 0;
        for (int place = thread; driven && place < first_awake && window + 1 < windows; place += QUIET_THREADS)
            if (drive[place] >= 0) stimuli[place] = events[(window + 1) * (int)driven + drive[place]];

        // A lane's first load fetches its spike along with their number.
        if ((thread & ~31) < READERS * gridDim.x) {
            const int lane = thread % READERS, leader = thread % 32 - lane;
            const bool reads = thread / READERS < gridDim.x;
            const Int* const box = boxes + thread / READERS * mailbox_words;
            Bits word = reads ? ~0ull : 0;
            int in_box;
#pragma unroll 1
            for (int polls = 0;; ++polls) {
                if (polls == MAX_POLLS) __trap();
                if (word >> RECORD_BITS) word = load_relaxed(box + lane) - tag;
                in_box = __shfl_sync(WARP, word >> RECORD_BITS ? NEVER : (int)word, leader);
                if (!__any_sync(WARP, lane <= in_box && word >> RECORD_BITS)) break;
            }
            const int before = __shfl_sync(WARP, reserve(&gathered[window & 1], lane ? 0 : in_box), leader) - 1;
#pragma unroll 1
            for (int i = lane ? lane : READERS; i <= in_box; i += READERS) {
                const Record spike = i < READERS ? word : await_word(box + i, tag);
                if (before + i < max_spikes) queue[before + i] = spike;
                if (logs) records[logged + before + i] = spike;
            }
        }
        __syncthreads();

        spikes = queue, count = gathered[window & 1], logged += count;
        if (logs && thread == 0) starts[window] = logged - count, starts[window + 1] = logged;
        if (++window == windows || count > max_spikes || logged > full) break;
    }

    for (int place = thread; place < loaded; place += QUIET_THREADS)
#pragma unroll
        for (int i = 0; i < ROWS; ++i) states[i * row + places.cells[place]] = own_states[i * size + place];
    if (logs && thread == 0) report[0] = window, report[1] = logged, report[2] = count;
}
