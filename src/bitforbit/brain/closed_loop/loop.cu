// A stepped run: blocks of steps that may begin anywhere, in one launch. See stepper.py.
//
// A call is short, so what counts is that there is one launch and no copy: `given_limits` and `host_report` lie on
// the host. Input is summed with global atomics, which serves any number of cells. A few thousand take one block,
// and then no grid barrier.

// `arrivals` only ever counts up. Words that other blocks wrote before it are read with `peek`.
__device__ __forceinline__ void meet(Int* arrivals) {
    __syncthreads();
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
        __threadfence();
        const Int everyone = (atomicAdd((Bits*)arrivals, 1) / gridDim.x + 1) * gridDim.x;
        for (int polls = 0; peek(arrivals) < everyone; ++polls)
            if (polls == MAX_POLLS) __trap();
        __threadfence();
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    loop(Real* states, Int padded, Int count, const int* __restrict__ numbers, const int* __restrict__ cells,
         const int* __restrict__ place, const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift,
         Int delay, Int refractory, const unsigned* __restrict__ id_low, const unsigned* __restrict__ id_high,
         const Int* __restrict__ given_limits, Int* __restrict__ limits, Int trial, Int key_low, Int key_high, Int* log,
         Int full, Int* logged_at, int* inputs, const int2* __restrict__ whole_rows,
         const Edge* __restrict__ whole_edges, Real* counted, Bits* sums, double scale,
         const Real* __restrict__ tracking, const int2* __restrict__ outputs, Int output_count, Int* report,
         Int* __restrict__ host_report, Int* arrivals, CONSTANT_PARAMETERS, Int start, Int stop,
         const int* __restrict__ muted, Int muted_count) {
    Constants constants = CONSTANTS;
    const int thread = thread_index(), threads = gridDim.x * blockDim.x, row = padded, marks = delay + WINDOW;
    const unsigned key[2] = {(unsigned)key_low, (unsigned)key_high};

    for (int at = thread; at < count; at += threads)  // Each is read by the thread that writes it.
        if (const int number = numbers[at]; number >= 0) limits[number] = given_limits[number];

    int now = start;
    while (now < stop) {
        const Int logged = peek(report + LOGGED);
        if (logged > full) break;
        const int steps = min(WINDOW, (int)stop - now);

        for (int at = thread; scale > 0 && at < row; at += threads) {  // Whole warps, since `row` is padded.
            const Real to = states[PEAK * row + at], from = at < count ? counted[cells[at]] : to;
            if (raise_from(whole_rows, whole_edges, shift, cells + at, from * scale, to * scale, place, sums))
                report[ALARMED] = 1;
            if (to > from) counted[cells[at]] = to;
        }
        const Int tail = now >= delay ? peek(logged_at + (now - (int)delay) % marks) : 0;
        for (Int at = tail + thread / SPIKE_LANES; at < logged; at += threads / SPIKE_LANES) {
            const Int spike = peek(log + at);
            const int slot = (spike >> 32) + delay - now;
            if (slot < 0 || slot >= steps) continue;
            const int2 range = rows[place[(int)spike]];
            for (int e = range.x + thread % SPIKE_LANES; e < range.y; e += SPIKE_LANES)
                atomicAdd(inputs + input_at(0, slot, target_of(edges[e], shift), row), (int)(edges[e] >> shift));
        }
        if (thread < steps) logged_at[(now + thread) % marks] = logged;
        meet(arrivals);
        if (peek(report + ALARMED)) break;

#pragma unroll
        for (int i = 0; i < 4; ++i) constants.bound[i] = tracking[4 * steps + i];
        for (int at = thread; at < count; at += threads) {
            int* const column = inputs + input_at(0, 0, at, row);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = peek(column + slot * 32);
            Cell cell(states + at, row);
            const int number = numbers[at];
            unsigned events = number >= 0 ? STIMULATED : 0;
            if (number >= 0 && limits[number])
                draw_events(events, id_low + number, id_high + number, trial, key, limits[number], now, now, now + steps);
            unsigned fired = cell.advance(arriving, events, now, steps, refractory, constants, Unseen());
            cell.account(fired, constants);
            cell.store(states + at, row);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot)
                if (arriving[slot]) column[slot * 32] = 0;

            if (!fired) continue;
            const int source = cells[at], before = rank(muted, muted_count, source);
            if (before < muted_count && muted[before] == source) continue;
            for (Int next = atomicAdd((Bits*)report + LOGGED, __popc(fired)); fired; fired &= fired - 1)
                log[next++] = (Int)(now + __ffs(fired) - 1) << 32 | source;
        }
        meet(arrivals);
        now += steps;
    }

    for (int i = thread; i < output_count; i += threads)  // its place among the outputs, and among the cells
        host_report[TOTALS + outputs[i].x] = peek((const int*)&states[SPIKES * row + outputs[i].y]);
    if (thread < TOTALS) host_report[thread] = thread == NOW ? now : peek(report + thread);
}
