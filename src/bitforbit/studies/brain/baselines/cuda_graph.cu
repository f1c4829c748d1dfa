// The GPU baseline: `update` and then `deliver`, once a step. cuda_graph_source.py puts the constants, the type
// of an edge and the lanes programs before it.
//
// Spikes wait out the delay in a ring of queues, so input needs one array, which stays in L2. A graph fixes
// its kernels' arguments, so the time lives in `Clock`, and a graph's length is a multiple of the ring's.

typedef long long Int;

struct Clock {
    Int now, logged;
};

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
    T of[N];
};

// A state's rows are v, g, the end of the refractory period and the arriving input, each `padded` long.
template <int N>
__device__ __forceinline__ void update(float* __restrict__ state, Int padded, const bool* __restrict__ driven,
                                       const Int* __restrict__ ids, Int limit, Int seed_low, Int seed_high,
                                       const int2* __restrict__ rows, int2* __restrict__ queue,
                                       int* __restrict__ queued, const Clock* __restrict__ clock,
                                       unsigned* __restrict__ records, Int capacity) {
    typedef Vector<float, N> Floats;
    typedef Vector<int, N> Ints;
    const int thread = blockIdx.x * blockDim.x + threadIdx.x;
    Floats* const v_at = (Floats*)state + thread;
    Floats* const g_at = (Floats*)(state + padded) + thread;
    Ints* const ready_at = (Ints*)(state + 2 * padded) + thread;
    Ints* const arriving_at = (Ints*)(state + 3 * padded) + thread;

    Floats v = *v_at, g = *g_at;
    Ints ready = *ready_at;
    const Ints arriving = *arriving_at;
    const Vector<bool, N> draws = ((const Vector<bool, N>*)driven)[thread];
    const Clock time = *clock;
    const int now = time.now;
    const float constants[] = {MODEL_CONSTANTS};

    unsigned events = 0, fired = 0;
    int any_input = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if (draws.of[i]) {
            const Int id = ids[thread * N + i];
            const unsigned counter[] = {(unsigned)id, (unsigned)(id >> 32), (unsigned)now / 4, 0};
            const unsigned key[] = {(unsigned)seed_low, (unsigned)seed_high};
            unsigned a, b, c, d;
            philox(counter, key, a, b, c, d);
            if ((now & 2 ? (now & 1 ? d : c) : (now & 1 ? b : a)) < limit) events |= 1u << i;
        }
        const float x[] = {v.of[i], g.of[i]};
        unsigned no_faults;
        int full_efficacy;
        step(x, ready.of[i], fired, 0, arriving.of[i], 0, 0, events, now, REFRACTORY, 1u << i, constants, v.of[i],
             g.of[i], ready.of[i], fired, no_faults, full_efficacy);
        any_input |= arriving.of[i];
    }
    *v_at = v, *g_at = g;
    if (any_input) *arriving_at = Ints{};
    if (!fired) return;

    *ready_at = ready;
    for (int at = atomicAdd(queued, __popc(fired)); fired; fired &= fired - 1, ++at) {
        const int cell = thread * N + __ffs(fired) - 1;
        queue[at] = rows[cell];  // It saves `deliver` a trip to memory.
        if (time.logged + at < capacity) records[time.logged + at] = cell;
    }
}

#define UPDATE(N)                                                                                              \
    extern "C" __global__ void update_##N(float* state, Int padded, const bool* driven, const Int* ids,        \
                                          Int limit, Int seed_low, Int seed_high, const int2* rows,            \
                                          int2* queue, int* queued, const Clock* clock, unsigned* records,     \
                                          Int capacity) {                                                          \
        update<N>(state, padded, driven, ids, limit, seed_low, seed_high, rows, queue, queued, clock, records, \
                  capacity);                                                                                       \
    }
UPDATE(1)
UPDATE(2)
UPDATE(4)

constexpr int LOADS_IN_FLIGHT = 4;

// A block for each spike that arrives on the next step. The last block only moves the clock on.
extern "C" __global__ void deliver(const int2* __restrict__ queue, const int* due, const Edge* __restrict__ edges,
                                   Int shift, int* __restrict__ arriving, const int* fired_now, int* fired_next,
                                   Clock* __restrict__ clock, Int* __restrict__ starts) {
    const int blocks = gridDim.x - 1, threads = blockDim.x;
    if (blockIdx.x == blocks) {
        if (threadIdx.x == 0) {
            const Clock next = {clock->now + 1, clock->logged + *fired_now};
            *clock = next, starts[next.now] = next.logged, *fired_next = 0;
        }
        return;
    }
    int2 row = queue[blockIdx.x];  // Asked for before the count is known, so that the two loads overlap.
    const int count = *due;
    for (int spike = blockIdx.x; spike < count;) {
        for (int first = row.x + threadIdx.x; first < row.y; first += LOADS_IN_FLIGHT * threads) {
            Edge loaded[LOADS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
                loaded[i] = first + i * threads < row.y ? edges[first + i * threads] : 0;
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
                if (loaded[i]) atomicAdd(&arriving[loaded[i] & (((Edge)1 << shift) - 1)], (int)(loaded[i] >> shift));
        }
        if ((spike += blocks) < count) row = queue[spike];
    }
}
