// Groups of cells: their states, and the projections between them.

// Fill in each cell's index in the group, and its index among the driven cells or -1.
extern "C" __global__ void index_cells(const int* __restrict__ cells, Int count, Int padded,
                                       const int* __restrict__ driven_cells, Int driven, int* __restrict__ local,
                                       int* __restrict__ drive_indices) {
    const Int at = thread_index();
    if (at >= padded) return;
    drive_indices[at] = -1;
    if (at >= count) return;
    if (local) local[cells[at]] = at;
    const int drive_index = rank(driven_cells, driven, cells[at]);
    if (drive_index < driven && driven_cells[drive_index] == cells[at]) drive_indices[at] = drive_index;
}

// `initial` is `Plan.initial`, with `width` columns. `numbers` are the trials', if there is noise.
extern "C" __global__ void reset_to_rest(Real* __restrict__ states, Int trials, const int* __restrict__ cells,
                                         Int count, Int padded, const Real* __restrict__ initial, Int width,
                                         const Int* __restrict__ numbers) {
    const Int index = thread_index(), at = index % padded;
    if (index >= trials * padded) return;
    Real* const state = states + index / padded * ROWS * padded + at;
    initial += width > 1 && at < count ? cells[at] : 0;
    for (int row = 0; row < ROWS; ++row) state[row * padded] = row < VARIABLES ? 0 : initial[(row - VARIABLES) * width];
    if (at >= count) *(int*)&state[REFRACTORY_END * padded] = NEVER;
    if (TRIAL) *(int*)&state[TRIAL * padded] = numbers[index / padded];
}

// Copy from one group's state to another's, for the cells that both hold.
extern "C" __global__ void embed(Real* __restrict__ to, Int to_padded, const int* __restrict__ local,
                                 const Real* __restrict__ part, Int padded, const int* __restrict__ cells, Int count,
                                 Int rows) {
    const Int index = thread_index(), row = index / count, at = index % count;
    if (row < rows && local[cells[at]] >= 0) to[row * to_padded + local[cells[at]]] = part[row * padded + at];
}

__device__ __forceinline__ int aligned(int edges) { return (edges + ROW_ALIGNMENT - 1) & -ROW_ALIGNMENT; }

// A warp copies one source's edges whose target is in the group, in order, with the target's local index.
// counters[0] allocates space for whole rows, and counters[1] counts the edges copied.
extern "C" __global__ void induce(const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift,
                                  const int* __restrict__ sources, Int count, const int* __restrict__ local,
                                  int2* __restrict__ new_rows, Edge* __restrict__ new_edges, int* counters) {
    const Int source = thread_index() / 32;
    const int lane = threadIdx.x % 32;
    if (source >= count) return;
    const int2 range = rows[sources[source]];
    const int begin = __shfl_sync(WARP, lane == 0 ? atomicAdd(&counters[0], aligned(range.y - range.x)) : 0, 0);
    int size = begin;
    constexpr int AT_ONCE = 8;  // The longest row sets the time, so its loads overlap.
    for (int base = range.x; base < range.y; base += 32 * AT_ONCE) {
        Edge loaded[AT_ONCE];
        int locals[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) loaded[i] = base + 32 * i + lane < range.y ? edges[base + 32 * i + lane] : 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) locals[i] = loaded[i] ? local[target_of(loaded[i], shift)] : -1;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const unsigned inside = __ballot_sync(WARP, locals[i] >= 0);
            const Edge renumbered = loaded[i] - target_of(loaded[i], shift) + locals[i];
            if (locals[i] >= 0) new_edges[size + __popc(inside & (1u << lane) - 1)] = renumbered;
            size += __popc(inside);
        }
    }
    if (size + lane < aligned(size)) new_edges[size + lane] = 0;
    if (lane == 0) new_rows[source] = make_int2(begin, size), atomicAdd(&counters[1], size - begin);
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
