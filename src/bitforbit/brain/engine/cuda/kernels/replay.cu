// Input that is known beforehand: the stimuli's events, and spikes that have been logged.

// events[one of `trials`, window, driven cell] gets a bit for each step that has one. A thread takes a `run` of
// windows, which spreads the cost of finding its cell and its rate.
extern "C" __global__ void stimulate(unsigned* __restrict__ events, Int threads, const Int* __restrict__ trials,
                                     Int windows, Int run, Int driven, Int start, Int stop,
                                     const unsigned* __restrict__ id_low, const unsigned* __restrict__ id_high,
                                     const int* __restrict__ columns, const Int* __restrict__ stops, Int segments,
                                     const Int* __restrict__ limits, Int column_count, const Int* __restrict__ timed,
                                     Int timed_count, Int key_low, Int key_high) {
    if (thread_index() >= threads) return;
    const unsigned index = thread_index(), row = index / (unsigned)driven;  // 64-bit division is many times slower.
    const unsigned runs = (unsigned)(windows + run - 1) / (unsigned)run, draw_index = row / runs;
    const int drive_index = index - row * (unsigned)driven, first_window = (row - draw_index * runs) * (int)run;
    const int begin = start + first_window * WINDOW, end = min(begin + run * WINDOW, stop);
    const unsigned trial = trials[draw_index], low = id_low[drive_index], high = id_high[drive_index];
    const unsigned key[2] = {(unsigned)key_low, (unsigned)key_high};
    events += (draw_index * windows + first_window) * driven + drive_index;
    limits += columns[drive_index];

    for (int now = begin; now < end; now += WINDOW) events[(now - begin) / WINDOW * driven] = STIMULATED;
    auto add_event = [&](int step) { events[(step - begin) / WINDOW * driven] |= 1u << (step - begin) % WINDOW; };
#pragma unroll 1
    for (int segment = rank(stops, segments, (Int)begin + 1), from = begin; from < end; ++segment) {
        const int to = min((Int)end, stops[segment]);
        const Int limit = limits[segment * column_count];
#pragma unroll 1
        for (int quad = from / 4; limit && 4 * quad < to; ++quad) {
            const unsigned counter[4] = {low, high, (unsigned)quad, trial}, bits[4] = {1, 2, 4, 8};
            unsigned words[4], found;
            philox(counter, key, words[0], words[1], words[2], words[3]);
            if (min(min(words[0], words[1]), min(words[2], words[3])) >= limit) continue;  // Events are rare.
            for (draw(0, words, limit, bits, found); found; found &= found - 1)
                if (const int step = 4 * quad + __ffs(found) - 1; from <= step && step < to) add_event(step);
        }
        from = to;
    }
    const Int first = (Int)drive_index << 32 | begin;
    for (int at = rank(timed, timed_count, first); at < timed_count && timed[at] < first + end - begin; ++at)
        add_event((int)timed[at]);
}

// Clear a ring of input. Its steps beyond one delay have yet to arrive, so they get the other phase bit.
extern "C" __global__ void clear_ring(Edge* __restrict__ ring, Int count, Int padded, Int ring_windows, Int delay) {
    const Int index = thread_index();
    if (index < count) ring[index] = index / (padded * WINDOW) % ring_windows * WINDOW + index / 32 % WINDOW >= delay;
}

// Add to the inputs of steps [from, to) what some windows of a log deliver.
// A row of blocks takes one window of one trial, and `sharing` threads take one spike.
extern "C" __global__ void scatter(Edge* __restrict__ inputs, Int padded, Int input_windows, Int from, Int to,
                                   const Int* __restrict__ starts, const Record* __restrict__ records,
                                   Int log_start, Int log_windows, Int first_window, Int windows,
                                   const int* __restrict__ local, const int2* __restrict__ rows,
                                   const Edge* __restrict__ edges, Int shift, const Int* __restrict__ silences,
                                   Int silence_count, Int delay, Int sharing) {
    const int trial = blockIdx.x / (int)windows, window = first_window + blockIdx.x % (int)windows;
    const Int* const bounds = starts + trial * log_windows + window;
    CHOOSE_SILENCES(trial);
    const int lanes = sharing, together = blockDim.x / lanes;
    for (Int at = bounds[0] + blockIdx.y * together + threadIdx.x / lanes; at < bounds[1];
         at += gridDim.y * together) {
        const int cell = records[at] & (1 << CELL_BITS) - 1;
        const int emitted = log_start + window * WINDOW + ((unsigned)records[at] >> CELL_BITS);
        const int arrival = emitted + delay, efficacy = HAS_EFFICACY ? (Bits)records[at] >> 32 : 1;
        if (arrival < from || arrival >= to || silenced(silences, silence_count, cell, emitted)) continue;
        const int offset = arrival - from;
        Edge* const sums = inputs + input_at(trial * input_windows + offset / WINDOW, offset % WINDOW, 0, padded);
        const int2 range = rows[local[cell]];
#pragma unroll 4
        for (int e = range.x + threadIdx.x % lanes; e < range.y; e += lanes)
            add(sums + input_at(0, 0, target_of(edges[e], shift), 0), doubled_weight(edges[e], shift) * efficacy);
    }
}

// Step cells through their inputs, and fill traces[trial, step - start, cell], if given, with one variable.
extern "C" __global__ void __launch_bounds__(64)
    replay(STEPPING, Int cell_count, const Edge* __restrict__ inputs, Real* __restrict__ traces, Int traced) {
    const Int trial = thread_index() / padded;
    const int at = thread_index() % padded, row = padded, windows = (stop - start + WINDOW - 1) / WINDOW;
    if (at >= cell_count) return;
    Real* const state = states + trial * ROWS * row + at;
    const Edge* column = inputs + input_at(trial * windows, 0, at, row);
    const Constants constants = CONSTANTS;
    const int drive_index = drive_indices[at];
    const Int draw = VARIANTS && drive_index >= 0 ? draws[trial] : trial;
    Cell cell(state, row);

    // Few cells are replayed, so only loading a window ahead can hide the latency.
    Edge next[WINDOW];
    unsigned next_events;
    auto fetch = [&](int window) {
#pragma unroll
        for (int slot = 0; slot < WINDOW; ++slot) next[slot] = column[slot * 32];
        column += (Int)row * WINDOW;
        next_events = drive_index >= 0 ? events[(draw * windows + window) * driven + drive_index] : 0;
    };
    fetch(0);
    for (int window = 0, now = start; window < windows; ++window, now += WINDOW) {
        cell.draw_noise(now, constants);
        int arriving[WINDOW];
#pragma unroll
        for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = (int)(next[slot] >> 1);
        const unsigned stimuli = next_events;
        if (window + 1 < windows) fetch(window + 1);

        const int steps = min(WINDOW, (int)stop - now);
        auto trace = [&](int slot) {
            variable(cell.x, traced, traces[(trial * (stop - start) + now - start + slot) * cell_count + at]);
        };
        const unsigned fired =
            traces ? cell.advance<false>(arriving, stimuli, now, steps, refractory, constants, Ignore(), trace)
                   : cell.advance(arriving, stimuli, now, steps, refractory, constants);
        cell.track_psp(fired, constants);
    }
    cell.store(state, row);
}

// Join the trials' logs, which lie `capacity` apart. offsets[trial] is where each begins, and one more ends them.
extern "C" __global__ void pack(const Int* __restrict__ starts, const Record* __restrict__ records, Int capacity,
                                Int windows, const Int* __restrict__ offsets, Int* __restrict__ packed_starts,
                                Record* __restrict__ packed) {
    const Int trial = blockIdx.x, offset = offsets[trial];
    for (int window = threadIdx.x; window < windows + (trial + 1 == gridDim.x); window += blockDim.x)
        packed_starts[trial * windows + window] = offset + starts[trial * (windows + 1) + window];
    for (Int i = threadIdx.x; i < offsets[trial + 1] - offset; i += blockDim.x)
        packed[offset + i] = records[trial * capacity + i];
}
