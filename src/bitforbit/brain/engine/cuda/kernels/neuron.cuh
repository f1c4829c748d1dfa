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

// `arrivals` only ever counts up. Words that other blocks wrote before it are read with `load_relaxed`.
__device__ __forceinline__ void grid_barrier(Int* arrivals) {
    __syncthreads();
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
        __threadfence();
        const Int everyone = (atomicAdd((Bits*)arrivals, 1) / gridDim.x + 1) * gridDim.x;
        for (int polls = 0; load_relaxed(arrivals) < everyone; ++polls)
            if (polls == MAX_POLLS) __trap();
        __threadfence();
    }
    __syncthreads();
}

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
        if (min(min(words[0], words[1]), min(words[2], words[3])) >= limit) continue;  // Events are rare.
        for (int i = 0, t = 4 * quad; i < 4; ++i, ++t) bits[i] = from <= t && t < to ? 1u << t - now : 0;
        draw(events, words, limit, bits, events);
    }
}

// A driven cell's events from `now` up to `end`, from the tables of `Drive`. `limits` begins at the cell's column.
__device__ __forceinline__ unsigned events_of(int drive_index, const unsigned* id_low, const unsigned* id_high,
                                              unsigned trial, const unsigned (&key)[2], int now, int end,
                                              const Int* stops, int segments, const Int* limits, Int columns,
                                              const Int* timed, int timed_count) {
    unsigned word = STIMULATED;
    for (int segment = rank(stops, segments, (Int)now + 1), from = now; from < end; ++segment) {
        const int to = min((Int)end, stops[segment]);
        if (const Int limit = limits[segment * columns])
            draw_events(word, id_low, id_high, trial, key, limit, now, from, to);
        from = to;
    }
    const Int first = (Int)drive_index << 32 | now;
    for (int at = rank(timed, timed_count, first); at < timed_count && timed[at] < first + end - now; ++at)
        word |= 1u << timed[at] - first;
    return word;
}

// What `Cell::advance` needs besides the cell. The tables are those of `Currents`, and the key is the noise's.
struct Constants {
    Real model[MODEL_CONSTANTS], bound[4];
    const Int* stops;
    const Real* currents;
    Int segments, columns, key_low, key_high;
};

#define CONSTANT_PARAMETERS                                                                                   \
    REAL_PARAMETERS, const Int *current_stops, const Real *currents, Int current_segments, Int current_columns, \
        Int key_low, Int key_high
#define CONSTANTS {REALS, current_stops, currents, current_segments, current_columns, key_low, key_high}

// The first arguments of every stepping kernel. As parameters, the constants cost no registers.
// Variants of one trial share its events, and draws[variant] says whose they are.
#define STEPPING                                                                                                       \
    Real *__restrict__ states, Int padded, const int *__restrict__ drive_indices, const unsigned *__restrict__ events, \
        const Int *__restrict__ draws, Int driven, Int start, Int stop, Int refractory, CONSTANT_PARAMETERS

// The next arguments of those that deliver spikes. cuts[part, source] holds the row's edges into that part.
#define DELIVERING                                                                                          \
    const int *__restrict__ cells, const Int *__restrict__ silences, Int silence_count, Int delay,          \
        const Edge *__restrict__ edges, Int shift, const int2 *__restrict__ cuts, Int parts, Int part_size, \
        Int *starts, Record *__restrict__ records, Int capacity, int *efficacies

__device__ __forceinline__ Record record_of(int slot, int cell, int efficacy) {
    return (HAS_EFFICACY ? (Bits)efficacy << 32 : 0) | (unsigned)slot << CELL_BITS | cell;
}

// Where spikes travel as bits, their efficacies wait in [window % 2, slot, cell], as `window + 1` above the
// efficacy. A reader polls for that tag. Two buffers suffice for the reason given in step_dense.cu.
constexpr int EFFICACY_SLOTS = FIRES_ONCE ? 1 : WINDOW, EFFICACY_TAG = 2 << EFFICACY_BITS;

struct Efficacies {
    int* table;
    int row, window;

    __device__ __forceinline__ int* word(int slot, int at) const {
        return table + (Int)((window & 1) * EFFICACY_SLOTS + (FIRES_ONCE ? 0 : slot)) * row + at;
    }

    __device__ __forceinline__ void publish(int slot, int at, int efficacy) const {
        store_relaxed(word(slot, at), (window + 1) * EFFICACY_TAG + efficacy);
    }

    __device__ __forceinline__ int await(int slot, int at) const {
        if (!HAS_EFFICACY) return 1;
#pragma unroll 1
        for (int polls = 0; polls < MAX_POLLS; ++polls)
            if (const unsigned efficacy = load_relaxed(word(slot, at)) - (window + 1) * EFFICACY_TAG;
                efficacy < EFFICACY_TAG)
                return efficacy;
        __trap();
    }
};
