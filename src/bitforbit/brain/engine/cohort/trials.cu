// Whole trials of small networks, from rest to their end. A block takes one task after another, and nothing leaves it
// but counts and peaks. tables.py describes the arguments.
//
// A window has two phases. The warps step the cells, 32 at a time, and queue their spikes. Then the first threads
// deliver those, while the last ones count them. The state lies in shared memory and not in registers, so that a block
// needs few threads: a multiprocessor then holds several blocks, of which one steps while another waits for its edges.
// The state of a network that leaves no room for it lies in `spare`.

constexpr int ROW_LOADS = 4;  // edges in flight for each thread
constexpr int SLOT_BITS = 5;  // A queued spike is its efficacy, its slot and its cell's position.

// What the threads of a block know about its task. In shared memory it costs them no registers.
struct Current {
    int of[Of::SIZE], task, trial, stop;
    const int* table;  // from the network's first cell on
    int positions;     // in a row of that
    const Int* integers;
    Real constants[MODEL_CONSTANTS + 5];

    __device__ __forceinline__ int entry(int row, int at) const { return table[row * positions + at]; }
};

// The bits of a window's steps that come before a step.
__device__ __forceinline__ unsigned before(int step, int now) { return (1u << max(0, min(step - now, WINDOW))) - 1; }

__device__ __forceinline__ int position_of(unsigned spike) { return spike % (1 << POSITION_BITS); }

__device__ __forceinline__ int slot_of(unsigned spike) { return (spike >> POSITION_BITS) % (1 << SLOT_BITS); }

// Fill stimuli[window, driven cell]. One window's would take as long as many, since few threads would work.
__device__ __noinline__ void draw_stimuli(const Current& current, unsigned* stimuli, int start, int windows,
                                          unsigned key_low, unsigned key_high) {
    const int *const of = current.of, driven = of[Of::DRIVEN_COUNT];
    const Int* const integers = current.integers;
    const unsigned key[2] = {key_low, key_high};
#pragma unroll 1
    for (int i = threadIdx.x; i < windows * driven; i += blockDim.x) {
        const int at = i % driven, now = start + i / driven * WINDOW;
        const unsigned id_low = current.entry(Row::ID_LOW, at), id_high = current.entry(Row::ID_HIGH, at);
        stimuli[i] = events_of(at, &id_low, &id_high, current.trial, key, now, now + WINDOW, integers + of[Of::STOPS],
                               of[Of::SEGMENT_COUNT], integers + of[Of::LIMITS] + current.entry(Row::COLUMN, at),
                               of[Of::COLUMN_COUNT], integers + of[Of::EVENTS], of[Of::EVENT_COUNT]);
    }
}

// rows[position] becomes twice its first edge, plus one if the cell is ever silenced. A row ends where the next begins.
__device__ __noinline__ void start_at_rest(const Current& current, const Real* initial, Real* state, int* rows) {
    const int size = current.of[Of::CELL_COUNT], padded = (size + 31) / 32 * 32, keys = current.of[Of::SILENCE_COUNT];
    const Int* const silences = current.integers + current.of[Of::SILENCES];
#pragma unroll 1
    for (int at = threadIdx.x; at < padded; at += blockDim.x) {
        for (int i = 0; i < ROWS; ++i)
            state[i * padded + at] = i < VARIABLES || at >= size ? 0 : initial[(i - VARIABLES) * current.positions + at];
        if (at >= size) {
            *(int*)&state[REFRACTORY_END * padded + at] = NEVER;
            continue;
        }
        const Int cell = current.entry(Row::CELL, at);
        const bool has_keys = rank(silences, keys, cell << 32) < rank(silences, keys, cell + 1 << 32);
        rows[at] = 2 * current.entry(Row::FIRST_EDGE, at) + has_keys;
        if (at + 1 == size) rows[size] = 2 * current.entry(Row::LAST_EDGE, at);
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    trials(const Int* __restrict__ conditions, const Int* __restrict__ integers, const Real* __restrict__ reals,
           const int* __restrict__ table, const Real* __restrict__ initial, Int positions,
           const Edge* __restrict__ edges, Int shift, const int* __restrict__ members,
           const int2* __restrict__ windows, Int readouts, Int delay, Int steps, Int g_row, Int key_low, Int key_high,
           const Int* __restrict__ tasks, int* totals, int* counts, unsigned* first_steps, float* __restrict__ peaks,
           const int* __restrict__ order, Int task_count, int* taken, Int patience, Int most_cells, Int queue_size,
           Int stimuli_size, Real* spare) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ Current current;
    __shared__ Int began;
    __shared__ int queued[2], spikes;
    const int thread = threadIdx.x, threads = blockDim.x, ring_windows = ((int)delay + WINDOW - 1) / WINDOW;
    const int* const of = current.of;
    int* const ring = (int*)dynamic;  // [window, cell, slot]
    int* const rows = ring + ring_windows * (int)most_cells * STRIDE;
    unsigned* const queue = (unsigned*)rows + (int)most_cells + 2;
    unsigned* const stimuli = queue + (int)queue_size;
    Real* const state = HAS_SPARE ? spare + blockIdx.x * ROWS * most_cells : (Real*)(stimuli + (int)stimuli_size);
    if (thread == 0) began = -1;

    while (true) {
        __syncthreads();
        if (thread == 0) {
            // A launch must end soon. The host starts another for the tasks that are left.
            const int next = began < 0 || clock64() - began < patience ? atomicAdd(taken, 1) : (int)task_count;
            if (began < 0) began = clock64();
            current.task = next < (int)task_count ? order[next] : -1;
            queued[0] = queued[1] = spikes = 0;
        }
        __syncthreads();
        if (current.task < 0) return;
        const Int* const task = tasks + current.task * Task::SIZE;
        const Int* const condition = conditions + task[Task::CONDITION] * Of::SIZE;
        const int padded = ((int)condition[Of::CELL_COUNT] + 31) / 32 * 32;
        if (thread < Of::SIZE) current.of[thread] = condition[thread];
        if (thread == 0) {
            current.trial = task[Task::TRIAL], current.stop = task[Task::STOP], current.integers = integers;
            current.table = table + condition[Of::CELLS], current.positions = positions;
        }
        for (int i = thread; i < MODEL_CONSTANTS + 5; i += threads)
            current.constants[i] = reals[condition[Of::PARAMETERS] + i];
        for (int i = thread; i < ring_windows * padded * STRIDE; i += threads) ring[i] = 0;
        __syncthreads();
        start_at_rest(current, initial + of[Of::CELLS], state, rows);

        int ring_window = 0, idle = ring_windows, parity = 0, drawn = stimuli_size;
#pragma unroll 1
        for (int now = 0; now < current.stop; now += WINDOW, parity ^= 1, drawn += of[Of::DRIVEN_COUNT]) {
            if (drawn + of[Of::DRIVEN_COUNT] > (int)stimuli_size) {
                const int fitting = min((int)stimuli_size / of[Of::DRIVEN_COUNT], (current.stop - now) / WINDOW + 1);
                draw_stimuli(current, stimuli, now, fitting, key_low, key_high);
                drawn = 0;
            }
            __syncthreads();

            bool is_excited = false;
#pragma unroll 1
            for (int at = thread; at < padded; at += threads) {
                Constants constants;
#pragma unroll
                for (int i = 0; i < MODEL_CONSTANTS; ++i) constants.model[i] = current.constants[i];
                constants.stops = integers + of[Of::CURRENT_STOPS], constants.segments = of[Of::CURRENT_SEGMENT_COUNT];
                constants.currents = reals + of[Of::CURRENTS], constants.columns = of[Of::CURRENT_COLUMN_COUNT];
                int2* const pairs = (int2*)(ring + (ring_window * padded + at) * STRIDE);
                int arriving[WINDOW];
#pragma unroll
                for (int slot = 0; slot < WINDOW; slot += 2) {
                    const int2 pair = pairs[slot / 2];
                    pairs[slot / 2] = make_int2(0, 0), arriving[slot] = pair.x;
                    if (slot + 1 < WINDOW) arriving[slot + 1] = pair.y;
                }
                auto send = [&](int slot, int efficacy) {
                    const int index = atomicAdd(&queued[parity], 1);
                    if (index < (int)queue_size)
                        queue[index] = ((unsigned)efficacy << SLOT_BITS | slot) << POSITION_BITS | at;
                };
                Cell cell(state + at, padded);
                const unsigned events = at < of[Of::DRIVEN_COUNT] ? stimuli[drawn + at] : 0;
                const int refractory = of[Of::REFRACTORY];
                // As on the CPU, only the vectors that could fire twice take whole steps.
                const bool defers =
                    DEFERS_RESET && WINDOW <= refractory + 1 && !(DRIVEN_FIRE_FREELY && __any_sync(WARP, events));
                const unsigned fired =
                    defers ? cell.advance<(bool)DEFERS_RESET>(arriving, events, now, WINDOW, refractory, constants)
                           : cell.advance<false>(arriving, events, now, WINDOW, refractory, constants, send);
                for (unsigned slots = HAS_EFFICACY ? 0 : fired; slots; slots &= slots - 1) send(__ffs(slots) - 1, 1);
                if (!cell.spikes && fired & before(steps, now))
                    atomicAdd(totals + current.task * Total::SIZE + Total::ACTIVE, 1);
#pragma unroll
                for (int i = 0; i < 4; ++i) constants.bound[i] = current.constants[MODEL_CONSTANTS + i];
                cell.track_psp(fired, constants);
                cell.store(state + at, padded);
                if (now + WINDOW > of[Of::STIMULUS_STOP] && at < of[Of::CELL_COUNT])
                    is_excited |= !(state[(int)g_row * padded + at] < current.constants[MODEL_CONSTANTS + 4]);
            }
            is_excited = __syncthreads_or(is_excited);

            const int count = queued[parity];
            idle = count ? 0 : idle + 1;
            if (count > (int)queue_size) {
                totals[current.task * Total::SIZE + Total::ABANDONED] = 1;
                break;
            }
            if (!is_excited && idle >= ring_windows && now + WINDOW > of[Of::STIMULUS_STOP]) break;
            if (thread == 0) queued[parity ^ 1] = 0;

#pragma unroll 1
            for (int i = thread / SPIKE_LANES; i < count; i += threads / SPIKE_LANES) {
                const int source = position_of(queue[i]), slot = slot_of(queue[i]);
                const int efficacy = HAS_EFFICACY ? queue[i] >> POSITION_BITS + SLOT_BITS : 1, end = rows[source + 1] / 2;
                if (rows[source] & 1 && silenced(integers + of[Of::SILENCES], of[Of::SILENCE_COUNT],
                                                 current.entry(Row::CELL, source), now + slot))
                    continue;
                const unsigned late = slot + (int)delay;
                int arrival = ring_window + late / WINDOW;
                if (arrival >= ring_windows) arrival -= ring_windows;
                int* const sums = ring + arrival * padded * STRIDE + late % WINDOW;
#pragma unroll 1
                for (int e = rows[source] / 2 + thread % SPIKE_LANES; e < end; e += ROW_LOADS * SPIKE_LANES) {
                    Edge loaded[ROW_LOADS];
#pragma unroll
                    for (int j = 0; j < ROW_LOADS; ++j)
                        loaded[j] = e + j * SPIKE_LANES < end ? edges[e + j * SPIKE_LANES] : 0;
#pragma unroll
                    for (const Edge edge : loaded)
                        if (edge) atomicAdd(sums + target_of(edge, shift) * STRIDE, (int)(edge >> shift) * efficacy);
                }
            }
            if (thread == threads - 1 && now + WINDOW <= (int)steps) spikes += count;
#pragma unroll 1
            for (int i = threads - 1 - thread; i < count; i += threads) {
                const int source = position_of(queue[i]), step = now + slot_of(queue[i]);
                int* const total = totals + current.task * Total::SIZE;
                if (step < (int)steps && now + WINDOW > (int)steps) atomicAdd(total + Total::SPIKES, 1);
                if (of[Of::LATE_START] <= step && step < of[Of::LAST_STOP]) atomicAdd(total + Total::LATE, 1);
                const int last = current.entry(Row::LAST_READOUT, source);
#pragma unroll 1
                for (int at = current.entry(Row::FIRST_READOUT, source); at < last; ++at) {
                    const int readout = members[at];
                    if (step < windows[readout].x || step >= windows[readout].y) continue;
                    atomicAdd(counts + current.task * readouts + readout, 1);
                    if (first_steps) atomicMin(first_steps + current.task * readouts + readout, (unsigned)step);
                }
            }
            if (++ring_window == ring_windows) ring_window = 0;
        }

        int* const total = totals + current.task * Total::SIZE;
        if (thread == threads - 1) atomicAdd(total + Total::SPIKES, spikes);
        for (int at = thread; at < of[Of::CELL_COUNT]; at += threads) {
            peaks[tasks[current.task * Task::SIZE + Task::PEAKS] + at] = state[PEAK * padded + at];
            if (FAULT && *(int*)&state[FAULT * padded + at]) total[Total::ABANDONED] = 1;
        }
    }
}
