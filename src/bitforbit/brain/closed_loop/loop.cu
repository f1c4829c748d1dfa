// A closed loop: blocks of steps that may begin on any step, in one launch. See backend.py.
//
// A call is short, so what counts is that there is one launch and no copy: `given_rates`, `given_currents`,
// `voltages` and `host_report` lie on the host. Input is summed with global atomics, which serves any number of
// cells. A few thousand take one block, and then no grid barrier.
//
// The log is a ring of `log_mask + 1` spikes. Where the host needs all of it, the launch ends once it is `full`.

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    loop(Real* states, Int padded, Int count, const int* __restrict__ drive_indices, const int* __restrict__ cells,
         const int* __restrict__ local, const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift,
         Int delay, Int refractory, const unsigned* __restrict__ id_low, const unsigned* __restrict__ id_high,
         const int* __restrict__ input_places, Int input_count, double dt_s, Int* limits, Int trial,
         const Real* __restrict__ given_currents, Real* current_table, const int* __restrict__ probed,
         Int probed_count, Int voltage_row, RealBits* __restrict__ voltages, Int* log,
         Int log_mask, Int full, Int* logged_at, int* inputs, const int2* __restrict__ graph_rows,
         const Edge* __restrict__ graph_edges, Real* counted, Bits* sums, double scale,
         const Real* __restrict__ psp_constants, const int2* __restrict__ outputs, Int output_count, Int* report,
         Int* __restrict__ host_report, Int* arrivals, CONSTANT_PARAMETERS, Int start, Int stop,
         const int* __restrict__ silenced_cells, Int silenced_count, const double* __restrict__ given_rates,
         Int rate_count) {
    Constants constants = CONSTANTS;
    const int thread = thread_index(), threads = gridDim.x * blockDim.x, row = padded, marks = delay + WINDOW;
    const unsigned key[2] = {(unsigned)key_low, (unsigned)key_high};

    // The rates are one for all inputs, or one for each. If there are none, the limits stay.
    __shared__ double only_rate;
    if (threadIdx.x == 0 && rate_count == 1) only_rate = *given_rates;
    __syncthreads();
#pragma unroll 4
    for (int i = thread; rate_count && i < input_count; i += threads)
        limits[input_places[i]] = min((rate_count == 1 ? only_rate : given_rates[i]) * dt_s, 1.0) * 4294967296.0;
    for (int at = thread; COLUMN && at < count; at += threads)  // Each is read by the thread that writes it.
        if (const int column = *(const int*)&states[COLUMN * row + at]) current_table[column] = given_currents[column - 1];
    const int lanes = gridDim.x > 1 ? 32 : SPIKE_LANES;  // Rows are long where cells are many.

    int now = start;
    while (now < stop) {
        const Int logged = load_relaxed(report + LOGGED);
        if (logged > full) break;
        const int steps = min(WINDOW, (int)stop - now);

        for (int at = thread; scale > 0 && at < row; at += threads) {  // Whole warps, since `row` is padded.
            const Real to = states[PEAK * row + at], from = at < count ? counted[cells[at]] : to;
            if (raise_from(graph_rows, graph_edges, shift, cells + at, from * scale, to * scale, local, sums))
                report[ALARMED] = 1;
            if (to > from) counted[cells[at]] = to;
        }
        const Int tail = now >= delay ? load_relaxed(logged_at + (now - (int)delay) % marks) : 0;
        for (Int at = tail + thread / lanes; at < logged; at += threads / lanes) {
            const Int spike = load_relaxed(log + (at & log_mask));
            const int slot = (spike >> 32) + delay - now;
            if (slot < 0 || slot >= steps) continue;
            const int efficacy = HAS_EFFICACY ? (unsigned)spike >> KEY_CELL_BITS : 1;
            const int2 range = rows[local[HAS_EFFICACY ? (int)spike & (1 << KEY_CELL_BITS) - 1 : (int)spike]];
            constexpr int AT_ONCE = 8;  // The longest row sets the time, so its loads overlap.
#pragma unroll 1
            for (int e = range.x + thread % lanes; e < range.y; e += AT_ONCE * lanes) {
                Edge loaded[AT_ONCE];
#pragma unroll
                for (int i = 0; i < AT_ONCE; ++i) loaded[i] = e + i * lanes < range.y ? edges[e + i * lanes] : 0;
#pragma unroll
                for (const Edge edge : loaded)
                    if (edge)
                        atomicAdd(inputs + input_at(0, slot, target_of(edge, shift), row),
                                  (int)(edge >> shift) * efficacy);
            }
        }
        if (thread < steps) logged_at[(now + thread) % marks] = logged;
        grid_barrier(arrivals);
        if (load_relaxed(report + ALARMED)) break;

#pragma unroll
        for (int i = 0; i < 4; ++i) constants.bound[i] = psp_constants[4 * steps + i];
        for (int at = thread; at < count; at += threads) {
            int* const column = inputs + input_at(0, 0, at, row);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = slot < steps ? load_relaxed(column + slot * 32) : 0;
            Cell cell(states + at, row);
            const int drive_index = drive_indices[at];
            unsigned events = drive_index >= 0 ? STIMULATED : 0;
            if (const Int limit = drive_index >= 0 ? load_relaxed(limits + drive_index) : 0)
                draw_events(events, id_low + drive_index, id_high + drive_index, trial, key, limit, now, now, now + steps);
            cell.draw_noise(now, constants);
            unsigned sent[WINDOW];
            unsigned fired = cell.advance(arriving, events, now, steps, refractory, constants,
                                          [&](int slot, unsigned efficacy) { sent[slot] = efficacy << KEY_CELL_BITS; });
            if (cell.fault) report[FAULTED] = 1;
            cell.track_psp(fired, constants);
            cell.store(states + at, row);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot)
                if (arriving[slot]) column[slot * 32] = 0;

            if (!fired) continue;
            const int source = cells[at], before = rank(silenced_cells, silenced_count, source);
            if (before < silenced_count && silenced_cells[before] == source) continue;
            for (Int next = atomicAdd((Bits*)report + LOGGED, __popc(fired)); fired; fired &= fired - 1)
                log[next++ & log_mask] =
                    (Int)(now + __ffs(fired) - 1) << 32 | (HAS_EFFICACY ? sent[__ffs(fired) - 1] : 0) | source;
        }
        grid_barrier(arrivals);
        now += steps;
    }

    for (int i = thread; i < output_count; i += threads)  // x: its index among the outputs; y: in the group
        host_report[TOTALS + outputs[i].x] = load_relaxed((const int*)&states[SPIKES * row + outputs[i].y]);
    for (int i = thread; i < probed_count; i += threads)
        voltages[i] = load_relaxed((const RealBits*)&states[voltage_row * row + probed[i]]);
    if (thread < TOTALS) host_report[thread] = thread == NOW ? now : load_relaxed(report + thread);
}
