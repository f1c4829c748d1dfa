// Upper bounds on the voltage of the cells that are not simulated. See voltage_bound.py.

// What one edge adds to its target's bound. The peak is in the bound's unit.
__device__ __forceinline__ Bits contribution(double peak, Edge edge, int shift) {
    return peak > 0 ? (Bits)min(peak * (int)(edge >> shift), (double)(1 << UNIT_BITS)) + 1 : 0;
}

// A warp raises the bounds of one row's targets, as its source's peak rises from `from` to `to`.
// Given `local`, a lane returns whether it brought the bound of a cell that is not simulated to threshold.
template <int AT_ONCE>  // The longest row sets the time, so its loads overlap as far as registers allow.
__device__ __forceinline__ bool raise_bounds(const Edge* __restrict__ edges, int shift, int2 range, double from,
                                             double to, const int* __restrict__ local, Bits* sums) {
    bool reached = false;
#pragma unroll 1
    for (int base = range.x + threadIdx.x % 32; base < range.y; base += 32 * AT_ONCE) {
        Edge loaded[AT_ONCE];
        Bits before[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) loaded[i] = base + 32 * i < range.y ? edges[base + 32 * i] : 0;
        if (loaded[0] < 0) break;  // A cell's edges all have its sign.
        auto rise = [&](int i) { return contribution(to, loaded[i], shift) - contribution(from, loaded[i], shift); };
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (loaded[i] > 0) before[i] = atomicAdd(&sums[target_of(loaded[i], shift)], rise(i));
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (local && loaded[i] > 0 && before[i] + rise(i) >> UNIT_BITS)
                reached |= local[target_of(loaded[i], shift)] < 0;
    }
    return reached;
}

// A warp for each source, whose peak is the highest of all trials.
extern "C" __global__ void bounds(const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift,
                                  const int* __restrict__ cells, Int count, const Real* __restrict__ states,
                                  Int trials, Int padded, double min_peak, double scale, Bits* sums) {
    const Int source = thread_index() / 32;
    if (source >= count) return;
    double peak = min_peak;
    for (Int trial = threadIdx.x % 32; trial < trials; trial += 32)
        peak = max(peak, (double)states[(trial * ROWS + PEAK) * padded + source]);
    for (int distance = 16; distance; distance /= 2) peak = max(peak, __shfl_xor_sync(WARP, peak, distance));
    if (peak > 0) raise_bounds<8>(edges, shift, rows[cells[source]], 0, peak * scale, nullptr, sums);
}

extern "C" __global__ void levels(const Bits* __restrict__ sums, Int count, unsigned char* __restrict__ result) {
    const Int cell = thread_index();
    if (cell < count) result[cell] = min(sums[cell] >> UNIT_BITS - LEVEL_BITS, 255ull);
}

// Sets flags[trial] if any cell has reached a level in a row of the state.
extern "C" __global__ void excited(const Real* __restrict__ states, Int trials, Int count, Int padded, Int row,
                                   double level, int* flags) {
    const Int trial = thread_index() / padded, at = thread_index() % padded;
    if (trial < trials && at < count && !(states[(trial * ROWS + row) * padded + at] < level)) flags[trial] = 1;
}

// The arguments with which a kernel checks the bounds itself, every `check_windows`. `sums` holds them at its start.
#define MONITORING                                                                                \
    Int check_windows, const int2 *__restrict__ graph_rows, const Edge *__restrict__ graph_edges, \
        const int *__restrict__ local, double scale, Bits *sums, int *checks

// All lanes of a warp call this, each with a cell whose peak may have risen. Returns what `raise_bounds` does.
__device__ __forceinline__ bool raise_from(const int2* rows, const Edge* edges, int shift, const int* cell, double from,
                                           double to, const int* local, Bits* sums) {
    const int2 own_row = to > from ? rows[*cell] : make_int2(0, 0);
    bool reached = false;
    for (unsigned lanes = __ballot_sync(WARP, to > from); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const int2 range = make_int2(__shfl_sync(WARP, own_row.x, lane), __shfl_sync(WARP, own_row.y, lane));
        reached |= raise_bounds<4>(edges, shift, range, __shfl_sync(WARP, from, lane), __shfl_sync(WARP, to, lane),
                                   local, sums);
    }
    return reached;
}

// All threads of all `blocks` call this, with the arguments of `raise_from`, and learn whether some skipped cell's
// bound has reached threshold. Each block adds 1 to `check` on arriving, and ALARM more if it saw such a cell.
__device__ __noinline__ bool bound_reached(const int2* rows, const Edge* edges, int shift, const int* cell, double from,
                                     double to, const int* local, Bits* sums, int* check, int blocks) {
    bool reached = raise_from(rows, edges, shift, cell, from, to, local, sums);
    reached = __syncthreads_or(reached);
    int seen = 0;
    if (threadIdx.x == 0) {
        atomicAdd(check, 1 + reached * ALARM);
        for (int polls = 0; (seen = load_relaxed(check)) % ALARM < blocks; ++polls)
            if (polls == MAX_POLLS) __trap();
    }
    return __syncthreads_or(seen >= ALARM);
}
