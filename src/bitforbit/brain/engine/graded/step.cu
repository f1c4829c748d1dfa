// Graded and spiking cells together, for many graded steps in one launch. See backend.py.
//
// A block of steps has two phases, with a grid barrier after each. The first sums all input with integer atomics:
// the spikes that arrive and, at the start of a graded step, the release. The second steps the cells.
// The release is bound by reading its edges from memory, six bytes each. Their sources would be a random read of
// L2 each, so a thread block first copies the tile that it needs to shared memory.
// What other blocks wrote is read with `__ldcg`, which passes by the multiprocessor's own cache.

struct Slices {
    const Int* __restrict__ starts;
    const int *__restrict__ tiles, *__restrict__ rows;
    const uint2* __restrict__ sources;  // four of 16 bits
    const int4* __restrict__ weights;
};

// Add the slices [first, last) to `sums`. A warp takes one at a time, and each of its lanes one piece.
__device__ __forceinline__ void sum_slices(const Slices& slices, int first, int last,
                                           const int* __restrict__ tile_ends, const int* sources, int source_count,
                                           int tile_size, int* tile, Int* sums) {
    const int lane = threadIdx.x % 32;
    while (first < last) {
        const int base = slices.tiles[first] * tile_size, end = min(last, tile_ends[slices.tiles[first]]);
        const int vectors = min(tile_size, source_count - base) / 4;
#pragma unroll 4
        for (int i = threadIdx.x; i < vectors; i += THREADS) ((int4*)tile)[i] = __ldcg((const int4*)(sources + base) + i);
        __syncthreads();
        for (int slice = first + threadIdx.x / 32; slice < end; slice += THREADS / 32) {
            const Int stop = slices.starts[slice + 1] / 4;
            const int row = slices.rows[slice * 32 + lane];
            Int total = 0;
#pragma unroll 1
            for (Int at = slices.starts[slice] / 4 + lane; at < stop; at += 32 * LOADS) {
                uint2 from[LOADS];
                int4 weight[LOADS];
#pragma unroll
                for (int i = 0; i < LOADS; ++i) {
                    const bool is_there = at + 32 * i < stop;
                    from[i] = is_there ? __ldcs(slices.sources + at + 32 * i) : make_uint2(0, 0);
                    weight[i] = is_there ? __ldcs(slices.weights + at + 32 * i) : make_int4(0, 0, 0, 0);
                }
#pragma unroll
                for (int i = 0; i < LOADS; ++i)
                    total += (Int)weight[i].x * tile[from[i].x & 0xffff] + (Int)weight[i].y * tile[from[i].x >> 16] +
                             (Int)weight[i].z * tile[from[i].y & 0xffff] + (Int)weight[i].w * tile[from[i].y >> 16];
            }
            if (total) add(sums + row, total);
        }
        first = end;
        if (first < last) __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) step_graded(
    // The circuit.
    const Int* __restrict__ slice_starts, const int* __restrict__ slice_tiles, const int* __restrict__ slice_rows,
    const uint2* __restrict__ slice_sources, const int4* __restrict__ slice_weights,
    const int* __restrict__ shares, const int* __restrict__ tile_ends, Int tile_size,
    const double* __restrict__ scales, const Int* __restrict__ fanout_starts, const int2* __restrict__ fanout,
    const int* __restrict__ spiking_cells, const int* __restrict__ graded_cells, Int spiking_count, Int graded_count,
    Int spiking_rows, Int graded_rows,
    // The run.
    const float* __restrict__ rates, const float* __restrict__ biases, const float* __restrict__ per_spike,
    const int* __restrict__ light_columns, const int* __restrict__ current_columns_of_graded,
    const int* __restrict__ drive_indices, const int* __restrict__ trace_indices, Int traced_spiking,
    Int traced_graded, const int* __restrict__ variables, Int variable_count, Int period, Int delay, Int refractory,
    int* sources, int* inputs, Int* arrivals,
    // The state.
    Real* states, int* fluxes, int* phases, float* voltages, const int* __restrict__ levels, Int* sums, Int* arrived,
    // The call.
    Int start, Int stop, Int spikes, Int trial, const unsigned* __restrict__ id_low,
    const unsigned* __restrict__ id_high, const int* __restrict__ drive_columns, const Int* __restrict__ drive_stops,
    const Int* __restrict__ limits, const Int* __restrict__ timed, Int segments, Int limits_width, Int timed_count,
    const Int* __restrict__ silences, Int silence_count,
    const float* __restrict__ light, Int light_width, const float* __restrict__ injected,
    Int injected_width, Int* report, Int* log, Int full, int* marks, float* __restrict__ graded_traces,
    Real* __restrict__ spiking_traces, CONSTANT_PARAMETERS) {
    extern __shared__ __align__(16) char dynamic[];
    const Constants constants = CONSTANTS;
    const int threads = gridDim.x * THREADS, row = spiking_rows;
    // Consecutive warps lie on different multiprocessors, so that all of them share a few cells.
    const int thread = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * 32 + threadIdx.x % 32;
    const int stepped = spikes ? spiking_count : 0, window = stepped ? WINDOW : period;

    auto send = [&](int at, float v, int step) {
        int release, above;
        release_of(v, levels[at], release, above);
        const bool is_silent = silence_count && silenced(silences, silence_count, graded_cells[at], step);
        sources[at] = is_silent ? 0 : release, sources[graded_rows + at] = is_silent ? 0 : above;
    };

    int now = start, into = now % (int)period, index = 0;  // `into` the graded step, which has that `index`
    if (!into) {
        for (int at = threads - 1 - thread; at < graded_count; at += threads) send(at, voltages[at], now);
        grid_barrier(arrivals);
    }
    while (now < stop) {
        const int since = now - start, logged = __ldcg(report + LOGGED);
        const int tail = stepped && since >= delay ? __ldcg(marks + since - delay) : 0;
        if (__ldcg(report + DIVERGED) || logged > full) break;
        const int steps = min(min(window, (int)stop - now), (int)period - into);

        if (stepped && thread < steps) marks[since + thread] = logged;
        // The fewer the spikes, the more threads share one, since a long row would keep all the others waiting.
        const int lanes = min(THREADS, max(8, 1 << 31 - __clz(threads / max(1, logged - tail) | 1)));
        for (int at = tail + thread / lanes; at < logged; at += threads / lanes) {
            const Int key = __ldcg(log + at);
            const int step = key >> 32, slot = step + delay - now, source = key & (1 << KEY_CELL_BITS) - 1;
            if (slot < 0 || slot >= steps) continue;
            if (step >= start && silence_count && silenced(silences, silence_count, spiking_cells[source], step))
                continue;
            const int efficacy = (unsigned)key >> KEY_CELL_BITS;
            const Int end = fanout_starts[source + 1];
#pragma unroll 1
            for (Int e = fanout_starts[source] + thread % lanes; e < end; e += lanes * FANOUT_LOADS) {
                int2 edges[FANOUT_LOADS];
#pragma unroll
                for (int i = 0; i < FANOUT_LOADS; ++i)
                    edges[i] = e + i * lanes < end ? __ldg(fanout + e + i * lanes) : make_int2(0, 0);
#pragma unroll
                for (const auto [target, weight] : edges) {
                    if (!weight) continue;
                    if (target < row) add(inputs + input_at(0, slot, target, row), weight * efficacy);
                    else add(arrived + (target - row), (Int)weight * efficacy);
                }
            }
        }
        if (!into)
            sum_slices({slice_starts, slice_tiles, slice_rows, slice_sources, slice_weights}, shares[blockIdx.x],
                       shares[blockIdx.x + 1], tile_ends, sources, 2 * graded_rows, tile_size, (int*)dynamic, sums);
        grid_barrier(arrivals);

#pragma unroll 1
        for (int at = thread; at < stepped; at += threads) {
            int* const column = inputs + input_at(0, 0, at, row);
            int arriving[WINDOW], flux = fluxes[at], phase = phases[at];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = __ldcg(column + slot * 32);
            if (!into) flux_of(__ldcg(sums + at), scales[at], flux), fluxes[at] = flux, sums[at] = 0;
            Cell cell(states + at, row);
            const int drive_index = drive_indices[at], traced = TRACES ? trace_indices[at] : -1;
            const unsigned key[2] = {(unsigned)key_low, (unsigned)key_high};
            unsigned stimuli = 0;
            if (drive_index >= 0)
                stimuli = events_of(drive_index, id_low + drive_index, id_high + drive_index, trial, key, now,
                                    now + steps, drive_stops, segments, limits + drive_columns[drive_index],
                                    limits_width, timed, timed_count);
            cell.draw_noise(now, constants);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) {
                if (arriving[slot]) column[slot * 32] = 0;
                activate(arriving[slot], phase, slot < steps ? flux : 0, HAS_EFFICACY ? 1 << EFFICACY_BITS : 1,
                         arriving[slot], phase);
            }
            phases[at] = phase;

            unsigned sent[WINDOW];
            auto keep = [&](int slot, unsigned efficacy) { sent[slot] = efficacy; };
            auto trace = [&](int slot) {
                for (int i = 0; traced >= 0 && i < variable_count; ++i)
                    variable(cell.x, variables[i],
                             spiking_traces[(i * (stop - start) + since + slot) * traced_spiking + traced]);
            };
            unsigned fired = TRACES ? cell.advance<false>(arriving, stimuli, now, steps, refractory, constants, keep, trace)
                                    : cell.advance(arriving, stimuli, now, steps, refractory, constants, keep);
            cell.spikes += __popc(fired);
            cell.store(states + at, row);
            if (!fired) continue;
            for (Int next = atomicAdd((Bits*)report + LOGGED, __popc(fired)); fired; fired &= fired - 1) {
                const int slot = __ffs(fired) - 1;
                log[next++] = (Int)(now + slot) << 32 | (HAS_EFFICACY ? sent[slot] : 1u) << KEY_CELL_BITS | at;
            }
        }

        now += steps, into += steps;
        if (into == period) {
            // Counted from the other end, the graded cells fall to threads that had no spiking one.
            for (int at = threads - 1 - thread; at < graded_count; at += threads) {
                float v;
                int diverged;
                relax(voltages[at], rates[at], biases[at], __ldcg(sums + row + at), scales[row + at],
                      __ldcg(arrived + at), per_spike[at], light[index * light_width + light_columns[at]],
                      injected[index * injected_width + current_columns_of_graded[at]], v, diverged);
                voltages[at] = v, sums[row + at] = arrived[at] = 0;
                send(at, v, now);
                if (diverged) report[DIVERGED] = 1;
                if (const int traced = traced_graded ? trace_indices[row + at] : -1; traced >= 0)
                    graded_traces[index * traced_graded + traced] = v;
            }
            into = 0, ++index;
        }
        grid_barrier(arrivals);
    }
    if (thread == 0) report[NOW] = now;
}
