// A block for each trial, when few cells are kept. State and ring live in shared memory, and a window costs
// two block barriers.

extern "C" __global__ void __launch_bounds__(1024, 1)
    blocks(Real* __restrict__ states, Int padded, const int* __restrict__ cells, const int* __restrict__ numbers,
           const unsigned* __restrict__ events, Int driven, const Constants* __restrict__ given,
           const Int* __restrict__ silences, Int silence_count, Int start, Int stop, Int delay, Int refractory,
           const Edge* __restrict__ edges, Int shift, const int2* __restrict__ rows,
           const Edge* __restrict__ under_way, Int ring_windows, Int* __restrict__ starts,
           unsigned* __restrict__ records, Int room) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ int queued[2], logged;
    const int thread = threadIdx.x, lane = thread % 32, row = padded, ring_rows = ring_windows * WINDOW;
    const int windows = (stop - start + WINDOW - 1) / WINDOW;
    uint2* const queue = (uint2*)dynamic;  // cell, and the steps on which it fired
    Real* const state = (Real*)(queue + row);
    int* const ring = (int*)(state + ROWS * row);
    unsigned* const stimuli = (unsigned*)(ring + ring_rows * row);

    const Int trial = blockIdx.x;
    states += trial * ROWS * row, under_way += trial * ring_rows * row, events += trial * windows * driven;
    starts += trial * (windows + 1), records += trial * room;
    const Constants constants = *given;

    for (int i = thread; i < ROWS * row; i += blockDim.x) state[i] = states[i];
    for (int i = thread; i < ring_rows * row; i += blockDim.x) ring[i] = (int)(under_way[i] >> 1);
    for (int at = thread; at < row; at += blockDim.x) stimuli[at] = numbers[at] >= 0 ? events[numbers[at]] : 0;
    if (thread == 0) queued[0] = queued[1] = logged = 0;
    __syncthreads();

    int ring_row = 0;
    for (int window = 0, now = start; window < windows; ++window, now += WINDOW) {
        for (int at = thread; at < row; at += blockDim.x) {
            // The next window's events load while this one is stepped.
            const int number = numbers[at];
            const unsigned next = number >= 0 && window + 1 < windows ? events[(window + 1) * driven + number] : 0;
            Cell cell(state + at, row);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) {
                int& waiting = ring[(ring_row + slot) * row + at];
                arriving[slot] = waiting, waiting = 0;
            }
            const int steps = min(WINDOW, (int)stop - now);
            const unsigned fired = cell.advance(arriving, stimuli[at], now, steps, refractory, constants, Unseen());
            if (fired) queue[atomicAdd(&queued[window & 1], 1)] = make_uint2(at, fired);
            cell.account(fired, constants);
            cell.store(state + at, row);
            stimuli[at] = next;
        }
        __syncthreads();

        const int count = queued[window & 1];
        if (thread == 0) queued[~window & 1] = 0;
        for (int i = thread / 32; i < count; i += blockDim.x / 32) {
            const uint2 spike = queue[i];
            const int2 range = rows[spike.x];
            const int cell = cells[spike.x];
            int at = lane == 0 ? atomicAdd(&logged, __popc(spike.y)) : 0;
            for (unsigned slots = spike.y; slots; slots &= slots - 1) {
                const int slot = __ffs(slots) - 1;
                if (lane == 0) records[at++] = slot << CELL_BITS | cell;
                if (silenced(silences, silence_count, cell, now + slot)) continue;
                int arrival = ring_row + slot + (int)delay;
                while (arrival >= ring_rows) arrival -= ring_rows;
                for (int e = range.x + lane; e < range.y; e += 32)
                    atomicAdd(&ring[arrival * row + target_of(edges[e], shift)], (int)(edges[e] >> shift));
            }
        }
        __syncthreads();
        if (thread == 0) starts[window + 1] = logged;
        if ((ring_row += WINDOW) == ring_rows) ring_row = 0;
    }
    for (int i = thread; i < ROWS * row; i += blockDim.x) states[i] = state[i];
}
