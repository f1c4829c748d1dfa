// Groups of cells: their states, and the wiring between them.

// Note each cell's place in the group, and its number in the drive or -1.
extern "C" __global__ void enrol(const int* __restrict__ cells, Int count, Int padded,
                                 const int* __restrict__ driven_cells, Int driven, int* __restrict__ place,
                                 int* __restrict__ numbers) {
    const Int at = thread_index();
    if (at >= padded) return;
    numbers[at] = -1;
    if (at >= count) return;
    place[cells[at]] = at;
    const int number = rank(driven_cells, driven, cells[at]);
    if (number < driven && driven_cells[number] == cells[at]) numbers[at] = number;
}

extern "C" __global__ void rest(Real* __restrict__ states, Int trials, Int count, Int padded, double v) {
    const Int index = thread_index(), at = index % padded;
    if (index >= trials * padded) return;
    Real* const state = states + index / padded * ROWS * padded + at;
    for (int row = 0; row < ROWS; ++row) state[row * padded] = row == V ? v : 0;
    if (at >= count) *(int*)&state[READY * padded] = NEVER;
}

// Copy from one group's state to another's, for the cells that both hold.
extern "C" __global__ void embed(Real* __restrict__ whole, Int whole_padded, const int* __restrict__ place,
                                 const Real* __restrict__ part, Int padded, const int* __restrict__ cells, Int count,
                                 Int rows) {
    const Int index = thread_index(), row = index / count, at = index % count;
    if (row < rows && place[cells[at]] >= 0) whole[row * whole_padded + place[cells[at]]] = part[row * padded + at];
}

__device__ __forceinline__ int aligned(int edges) { return (edges + ROW_ALIGNMENT - 1) & -ROW_ALIGNMENT; }

// A warp copies one source's edges whose target has a place, in order, and aims them at that place.
// tally[0] hands out room for whole rows, and tally[1] counts the edges kept.
extern "C" __global__ void induce(const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift,
                                  const int* __restrict__ sources, Int count, const int* __restrict__ place,
                                  int2* __restrict__ kept_rows, Edge* __restrict__ kept_edges, int* tally) {
    const Int source = thread_index() / 32;
    const int lane = threadIdx.x % 32;
    if (source >= count) return;
    const int2 range = rows[sources[source]];
    const int begin = __shfl_sync(WARP, lane == 0 ? atomicAdd(&tally[0], aligned(range.y - range.x)) : 0, 0);
    int size = begin;
    constexpr int AT_ONCE = 8;  // The longest row sets the time, so its loads overlap.
    for (int base = range.x; base < range.y; base += 32 * AT_ONCE) {
        Edge loaded[AT_ONCE];
        int places[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) loaded[i] = base + 32 * i + lane < range.y ? edges[base + 32 * i + lane] : 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) places[i] = loaded[i] ? place[target_of(loaded[i], shift)] : -1;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const unsigned kept = __ballot_sync(WARP, places[i] >= 0);
            const Edge aimed = loaded[i] - target_of(loaded[i], shift) + places[i];
            if (places[i] >= 0) kept_edges[size + __popc(kept & (1u << lane) - 1)] = aimed;
            size += __popc(kept);
        }
    }
    if (size + lane < aligned(size)) kept_edges[size + lane] = 0;
    if (lane == 0) kept_rows[source] = make_int2(begin, size), atomicAdd(&tally[1], size - begin);
}

// cuts[part, source] gets the row's edges into that part of the targets.
extern "C" __global__ void cut(const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift, Int count,
                               Int padded, Int parts, Int part_size, int2* __restrict__ cuts) {
    const Int index = thread_index(), source = index / (parts + 1), part = index % (parts + 1);
    if (source >= count) return;
    int low = rows[source].x, high = rows[source].y;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (target_of(edges[middle], shift) < part * part_size) low = middle + 1;
        else high = middle;
    }
    if (part < parts) cuts[part * padded + source].x = low;
    if (part > 0) cuts[(part - 1) * padded + source].y = low;
}
