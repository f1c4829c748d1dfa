// Whole trials of small networks, from rest to their end. A block takes one task after another, and nothing leaves it
// but counts and peaks. tables.py describes the arguments.
//
// A window has two phases. The warps step the cells, 32 at a time, and queue their spikes. Then the first threads
// deliver those, while the last ones count them and draw the next window's events. The state lies in shared memory
// and not in registers, so that a block needs few threads: a multiprocessor then holds several blocks, of which one
// steps while another waits for its edges. The state of a network that leaves no room for it lies in `spare`.

constexpr int ROW_LANES = 16, ROW_LOADS = 4;  // threads that share a spike, and the edges that each loads at once
constexpr int SLOT_BITS = 5;

// The bits of a window's steps that come before a step.
__device__ __forceinline__ unsigned before(int step, int now) { return (1u << max(0, min(step - now, WINDOW))) - 1; }

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    trials(const Int* __restrict__ conditions, const Int* __restrict__ integers, const Real* __restrict__ reals,
           const int* __restrict__ table, const Real* __restrict__ initial, Int positions,
           const Edge* __restrict__ edges, Int shift, const int* __restrict__ members,
           const int2* __restrict__ windows, Int readouts, Int delay, Int steps, Int g_row, Int key_low, Int key_high,
           const Int* __restrict__ tasks, int* totals, int* counts, unsigned* first_steps, float* __restrict__ peaks,
           const int* __restrict__ order, Int task_count, int* taken, Int patience, Int most_cells, Int queue_size,
           Int most_driven, Real* spare) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ int next, queued[2], of[Of::SIZE];
    __shared__ Real shared_constants[MODEL_CONSTANTS + 5];
    const int thread = threadIdx.x, threads = blockDim.x, ring_windows = ((int)delay + WINDOW - 1) / WINDOW;
    int* const ring = (int*)dynamic;  // [window, cell, slot]
    unsigned* const queue = (unsigned*)ring + ring_windows * (int)most_cells * STRIDE;
    unsigned* const stimuli = queue + (int)queue_size;
    Real* const state = spare ? spare + blockIdx.x * ROWS * most_cells : (Real*)(stimuli + (int)most_driven);
    const Int began = clock64();

    for (bool is_first = true;; is_first = false) {
        __syncthreads();
        // A launch must end soon. The host starts another for the tasks that are left.
        if (thread == 0) {
            next = is_first || clock64() - began < patience ? atomicAdd(taken, 1) : (int)task_count;
            queued[0] = queued[1] = 0;
        }
        __syncthreads();
        if (next >= (int)task_count) return;
        const int task = order[next];
        const Int* const condition = conditions + tasks[task * Task::SIZE + Task::CONDITION] * Of::SIZE;
        const int size = condition[Of::CELL_COUNT], row = (size + 31) / 32 * 32;
        const int stop = tasks[task * Task::SIZE + Task::STOP];
        auto entry = [&](int index, int at) { return table[index * (int)positions + of[Of::CELLS] + at]; };

        if (thread < Of::SIZE) of[thread] = condition[thread];
        for (int i = thread; i < MODEL_CONSTANTS + 5; i += threads)
            shared_constants[i] = reals[condition[Of::PARAMETERS] + i];
        for (int i = thread; i < ring_windows * row * STRIDE; i += threads) ring[i] = 0;
        for (int at = thread; at < row; at += threads) {
            for (int i = 0; i < ROWS; ++i)
                state[i * row + at] =
                    i < VARIABLES || at >= size ? 0 : initial[(i - VARIABLES) * positions + condition[Of::CELLS] + at];
            if (at >= size) *(int*)&state[REFRACTORY_END * row + at] = NEVER;
        }
        __syncthreads();

        auto draw_stimuli = [&](int now) {
            const unsigned key[2] = {(unsigned)key_low, (unsigned)key_high};
#pragma unroll 1
            for (int at = threads - 1 - thread; at < of[Of::DRIVEN_COUNT]; at += threads) {
                const unsigned id_low = entry(Row::ID_LOW, at), id_high = entry(Row::ID_HIGH, at);
                stimuli[at] = events_of(at, &id_low, &id_high, tasks[task * Task::SIZE + Task::TRIAL], key, now,
                                        now + WINDOW, integers + of[Of::STOPS], of[Of::SEGMENT_COUNT],
                                        integers + of[Of::LIMITS] + entry(Row::COLUMN, at), of[Of::COLUMN_COUNT],
                                        integers + of[Of::EVENTS], of[Of::EVENT_COUNT]);
            }
        };

        int* const total = totals + task * Total::SIZE;
        int spikes = 0, ring_window = ring_windows - 1, idle = ring_windows, parity = 0;
        // The first turn only draws the events of the first window.
#pragma unroll 1
        for (int now = -WINDOW; now < stop; now += WINDOW, parity ^= 1) {
            bool is_excited = false;
#pragma unroll 1
            for (int at = thread; at < (now < 0 ? 0 : row); at += threads) {
                Constants constants;
#pragma unroll
                for (int i = 0; i < MODEL_CONSTANTS; ++i) constants.model[i] = shared_constants[i];
                constants.stops = integers + of[Of::CURRENT_STOPS], constants.segments = of[Of::CURRENT_SEGMENT_COUNT];
                constants.currents = reals + of[Of::CURRENTS], constants.columns = of[Of::CURRENT_COLUMN_COUNT];
                int2* const pairs = (int2*)(ring + (ring_window * row + at) * STRIDE);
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
                Cell cell(state + at, row);
                const unsigned events = at < of[Of::DRIVEN_COUNT] ? stimuli[at] : 0;
                const int refractory = of[Of::REFRACTORY];
                // As on the CPU, only the vectors that could fire twice take whole steps.
                const bool defers =
                    DEFERS_RESET && WINDOW <= refractory + 1 && !(DRIVEN_FIRE_FREELY && __any_sync(WARP, events));
                const unsigned fired =
                    defers ? cell.advance<(bool)DEFERS_RESET>(arriving, events, now, WINDOW, refractory, constants)
                           : cell.advance<false>(arriving, events, now, WINDOW, refractory, constants, send);
                if (fired) {
                    for (unsigned slots = HAS_EFFICACY ? 0 : fired; slots; slots &= slots - 1) send(__ffs(slots) - 1, 1);
                    const unsigned within = fired & before(steps, now);
                    const unsigned late = fired & before(of[Of::LAST_STOP], now) & ~before(of[Of::LATE_START], now);
                    spikes += __popc(within);
                    if (within && !cell.spikes) atomicAdd(total + Total::ACTIVE, 1);
                    if (late) atomicAdd(total + Total::LATE, __popc(late));
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) constants.bound[i] = shared_constants[MODEL_CONSTANTS + i];
                cell.track_psp(fired, constants);
                cell.store(state + at, row);
                if (now + WINDOW > of[Of::STIMULUS_STOP] && at < size)
                    is_excited |= !(state[(int)g_row * row + at] < shared_constants[MODEL_CONSTANTS + 4]);
            }
            is_excited = __syncthreads_or(is_excited);

            const int count = queued[parity];
            idle = count ? 0 : idle + 1;
            if (count > (int)queue_size) total[Total::ABANDONED] = 1;
            if (count > (int)queue_size) break;
            if (!is_excited && idle >= ring_windows && now + WINDOW > of[Of::STIMULUS_STOP]) break;
            if (thread == 0) queued[parity ^ 1] = 0;

#pragma unroll 1
            for (int i = thread / ROW_LANES; i < count; i += threads / ROW_LANES) {
                const int source = queue[i] % (1 << POSITION_BITS), slot = (queue[i] >> POSITION_BITS) % (1 << SLOT_BITS);
                const int efficacy = HAS_EFFICACY ? queue[i] >> POSITION_BITS + SLOT_BITS : 1;
                const int begin = entry(Row::FIRST_EDGE, source), end = entry(Row::LAST_EDGE, source);
                if (silenced(integers + of[Of::SILENCES], of[Of::SILENCE_COUNT], entry(Row::CELL, source), now + slot))
                    continue;
                const unsigned late = slot + (int)delay;
                int arrival = ring_window + late / WINDOW;
                if (arrival >= ring_windows) arrival -= ring_windows;
                int* const sums = ring + arrival * row * STRIDE + late % WINDOW;
#pragma unroll 1
                for (int e = begin + thread % ROW_LANES; e < end; e += ROW_LOADS * ROW_LANES) {
                    Edge loaded[ROW_LOADS];
#pragma unroll
                    for (int j = 0; j < ROW_LOADS; ++j) loaded[j] = e + j * ROW_LANES < end ? edges[e + j * ROW_LANES] : 0;
#pragma unroll
                    for (const Edge edge : loaded)
                        if (edge) atomicAdd(sums + target_of(edge, shift) * STRIDE, (int)(edge >> shift) * efficacy);
                }
            }
#pragma unroll 1
            for (int i = (3 * threads - 33 - thread) % threads; i < count; i += threads) {  // the last warp but one
                const int source = queue[i] % (1 << POSITION_BITS);
                const int step = now + (queue[i] >> POSITION_BITS) % (1 << SLOT_BITS);
                for (int at = entry(Row::FIRST_READOUT, source); at < entry(Row::LAST_READOUT, source); ++at) {
                    const int readout = members[at];
                    if (step < windows[readout].x || step >= windows[readout].y) continue;
                    atomicAdd(counts + task * readouts + readout, 1);
                    if (first_steps) atomicMin(first_steps + task * readouts + readout, (unsigned)step);
                }
            }
            draw_stimuli(now + WINDOW);
            if (++ring_window == ring_windows) ring_window = 0;
            __syncthreads();
        }

        if (spikes) atomicAdd(total + Total::SPIKES, spikes);
        for (int at = thread; at < size; at += threads) {
            peaks[tasks[task * Task::SIZE + Task::PEAKS] + at] = state[PEAK * row + at];
            if (FAULT && *(int*)&state[FAULT * row + at]) total[Total::ABANDONED] = 1;
        }
    }
}
