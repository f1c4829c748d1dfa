// What all kernels share. source.py puts the constants, the types and the lanes programs before it.

typedef long long Int;  // every integer argument
typedef unsigned long long Bits;

constexpr unsigned WARP = 0xffffffffu;

constexpr int SPIKE_LANES = 8;  // that share one row of edges, which is short among few simulated cells

constexpr int MAX_POLLS = 1 << 26;  // tens of seconds: a bug ends the kernel and does not hang the GPU

__device__ __forceinline__ Int thread_index() { return (Int)blockIdx.x * blockDim.x + threadIdx.x; }

// Input waits in global memory as [window, cell / 32, slot, cell % 32], so a cell's window is at fixed offsets.
__device__ __forceinline__ Int input_at(Int window, int slot, int cell, int padded) {
    return (window * padded + (cell & ~31)) * WINDOW + slot * 32 + (cell & 31);
}

// Input in global memory is doubled, which frees its lowest bit for the phase bit of step_dense.cu.
__device__ __forceinline__ Edge doubled_weight(Edge edge, int shift) { return (edge >> shift) * 2; }

__device__ __forceinline__ int target_of(Edge edge, int shift) { return (int)(edge & (((Edge)1 << shift) - 1)); }

__device__ __forceinline__ void add(int* sum, int value) { atomicAdd(sum, value); }

__device__ __forceinline__ void add(long long* sum, long long value) { atomicAdd((Bits*)sum, (Bits)value); }

// How many of the ascending keys are below this one.
template <class Key>
__device__ __forceinline__ int rank(const Key* __restrict__ keys, int count, Key key) {
    int low = 0;
    while (low < count) {
        const int middle = low + (count - low) / 2;
        if (keys[middle] < key) low = middle + 1;
        else count = middle;
    }
    return low;
}

__device__ __forceinline__ bool silenced(const Int* __restrict__ silences, int count, int cell, int step) {
    return count && rank(silences, count, ((Int)cell << 32 | step) + 1) & 1;
}

// Variants are given a pair for each trial instead: the offset of its own keys, and their number.
#define CHOOSE_SILENCES(trial) \
    if (VARIANTS) silences += 2 * (trial), silence_count = silences[1], silences += silences[0]

// Add a cell's random events of the steps [from, to), as bits counted from the step `now`.
__device__ __forceinline__ void draw_events(unsigned& events, const unsigned* id_low, const unsigned* id_high,
                                            unsigned trial, const unsigned (&key)[2], Int limit, int now, int from,
                                            int to) {
    for (int quad = from / 4; 4 * quad < to; ++quad) {
        const unsigned counter[4] = {*id_low, *id_high, (unsigned)quad, trial};
        unsigned words[4], bits[4];
        philox(counter, key, words[0], words[1], words[2], words[3]);
        for (int i = 0, t = 4 * quad; i < 4; ++i, ++t) bits[i] = from <= t && t < to ? 1u << t - now : 0;
        draw(events, words, limit, bits, events);
    }
}

struct Constants {
    Real model[MODEL_CONSTANTS], bound[4];
};

// The first arguments of every stepping kernel. As parameters, the constants cost no registers.
// Variants of one trial share its events, and draws[variant] says whose they are.
#define STEPPING                                                                                                       \
    Real *__restrict__ states, Int padded, const int *__restrict__ drive_indices, const unsigned *__restrict__ events, \
        const Int *__restrict__ draws, Int driven, Int start, Int stop, Int refractory, CONSTANT_PARAMETERS

// The next arguments of those that deliver spikes. cuts[part, source] holds the row's edges into that part.
#define DELIVERING                                                                                          \
    const int *__restrict__ cells, const Int *__restrict__ silences, Int silence_count, Int delay,          \
        const Edge *__restrict__ edges, Int shift, const int2 *__restrict__ cuts, Int parts, Int part_size, \
        Int *starts, unsigned *__restrict__ records, Int capacity

// One cell's column of a state, whose rows are `row` apart.
struct Cell {
    Real v, g, psp_v, psp_g, peak;
    int refractory_end, spikes;

    __device__ __forceinline__ Cell(const Real* state, int row)
        : v(state[V * row]), g(state[G * row]), psp_v(state[PSP_V * row]), psp_g(state[PSP_G * row]),
          peak(state[PEAK * row]), refractory_end(*(const int*)&state[REFRACTORY_END * row]),
          spikes(*(const int*)&state[SPIKES * row]) {}

    __device__ __forceinline__ void store(Real* state, int row) const {
        state[V * row] = v, state[G * row] = g, state[PSP_V * row] = psp_v;
        state[PSP_G * row] = psp_g, state[PEAK * row] = peak;
        *(int*)&state[REFRACTORY_END * row] = refractory_end, *(int*)&state[SPIKES * row] = spikes;
    }

    // Returns a bit for each step on which it fired. `trace(slot, v)` is called after each step. With DEFERS_RESET
    // the reset is applied once, after the window, so v is wrong between a spike and then.
    template <bool DEFERS_RESET = FIRES_ONCE, class Trace>
    __device__ __forceinline__ unsigned advance(const int (&arriving)[WINDOW], unsigned events, int now, int steps,
                                                int refractory, const Constants& constants, Trace trace) {
        unsigned fired = 0;
        refractory_end -= now;  // Counted from the window's start, a step's time is a literal.
        auto step_once = [&](int slot) {
            if (DEFERS_RESET)
                subthreshold(v, g, refractory_end, events, arriving[slot], slot, 1u << slot, constants.model, v, g,
                             events);
            else
                step(v, g, refractory_end, fired, arriving[slot], events, slot, slot + refractory + 1, 1u << slot,
                     constants.model, v, g, refractory_end, fired);
            trace(slot, v);
        };
        if (steps == WINDOW) {  // Without branches, one step's g overlaps the last one's v.
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) step_once(slot);
        } else {
#pragma unroll
            for (int slot = 0; slot < WINDOW - 1; ++slot)
                if (slot < steps) step_once(slot);
        }
        if (DEFERS_RESET)
            apply_reset(v, g, refractory_end, events, 0, refractory, constants.model, v, g, refractory_end, fired);
        refractory_end += now;
        return fired;
    }

    __device__ __forceinline__ void track_psp(unsigned fired, const Constants& constants) {
        track(psp_v, psp_g, peak, spikes, fired, constants.bound, psp_v, psp_g, peak, spikes);
    }
};

struct NoTrace {
    __device__ __forceinline__ void operator()(int, Real) const {}
};
