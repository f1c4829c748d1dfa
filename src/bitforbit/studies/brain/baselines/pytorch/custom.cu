// The custom backends' step: `force`, `update`, `fan_out` and `tick`. model.py puts the constants
// before it.
//
// A CUDA graph fixes its kernels' arguments, so all that changes between steps or calls is read from `Run`.

typedef long long Int;

struct Run {
    const Int* event_starts;  // Step t has events for the cells from event_starts[t] up to event_starts[t + 1].
    const Int* event_cells;
    Int step;
    Int chunk_step;  // This and the next are zeroed whenever the host has taken the log.
    unsigned long long logged;
};

// Input waits out the delay in a ring [DELAY][cell]. A step empties its slot, then fills it for DELAY steps later.
__device__ float* slot(float* ring, Int cells, const Run* run) { return ring + run->step % DELAY * cells; }

extern "C" __global__ void force(const Run* __restrict__ run, bool* __restrict__ forced) {
    const Int first = run->event_starts[run->step], stop = run->event_starts[run->step + 1];
    for (Int at = first + blockIdx.x * blockDim.x + threadIdx.x; at < stop; at += gridDim.x * blockDim.x)
        forced[run->event_cells[at]] = true;
}

extern "C" __global__ void update(Run* run, Int cells, float* __restrict__ vs, float* __restrict__ gs,
                                  int* __restrict__ waits, float* __restrict__ ring, bool* __restrict__ forced,
                                  int* __restrict__ spike_log) {
    const Int cell = (Int)blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= cells) return;
    float* const arriving = slot(ring, cells, run);
    const int wait = waits[cell];
    const bool event = forced[cell], responsive = wait == 0;

    float v = vs[cell], g = gs[cell] + arriving[cell];
    v = responsive ? v + LEAK * ((REST - v) + g) : RESET;
    g *= DECAY;
    const bool fired = responsive && (v >= THRESHOLD || event);

    vs[cell] = fired ? RESET : v;
    gs[cell] = fabsf(g) < TINY ? 0.0f : g;
    waits[cell] = fired ? REFRACTORY : max(wait - 1, 0);
    arriving[cell] = 0.0f;
    if (event) forced[cell] = false;
    if (fired) spike_log[atomicAdd(&run->logged, 1ull)] = cell;
}

// A block for each of this step's spikes, which are the end of the log.
extern "C" __global__ void fan_out(const Run* __restrict__ run, Int cells, const int* __restrict__ spike_log,
                                   const Int* __restrict__ log_starts, const Int* __restrict__ row_starts,
                                   const int* __restrict__ targets, const float* __restrict__ weights,
                                   float* __restrict__ ring) {
    float* const arriving = slot(ring, cells, run);
    const Int logged = run->logged;
    for (Int spike = log_starts[run->chunk_step] + blockIdx.x; spike < logged; spike += gridDim.x) {
        const int source = spike_log[spike];
        const Int stop = row_starts[source + 1];
        for (Int edge = row_starts[source] + threadIdx.x; edge < stop; edge += blockDim.x)
            atomicAdd(&arriving[targets[edge]], weights[edge]);
    }
}

extern "C" __global__ void tick(Run* __restrict__ run, Int* __restrict__ log_starts) {
    ++run->step;
    log_starts[++run->chunk_step] = run->logged;
}
