// The solver's passes on a GPU. All floating-point arithmetic but the sums is generated from point_to_plane.py.

typedef long long Long;
typedef unsigned long long Word;

struct Scan {
    const void* points;
    const double *times, *segments, *starts;  // No times at rest.
    Long is_float64, segment_count;
    double epoch_s;
};

struct alignas(16) Cell {
    Word key;  // 0 if free
    unsigned start, count;
};

struct Level {
    Cell* cells;
    Long slots;
    Word* records;  // x, y and z within the cell, and the view, in 16 bits each
    double rules[RULES];
};

struct Map {
    Level levels[LEVELS];
    Long first, last, trims, view_shift;
};

struct PassParams {
    double values[PASS_PARAMS];
};

struct Target {
    const int* indices;  // null for all points
    Long count;
    double* matches;  // Rows of `count`: the plane, its key, and the fit to the plane before.
};

// Arguments that stay the same for a stage lie in one block of device memory.
struct Setting {
    Scan scan;
    Map map;
    Target target;
};

__device__ Long thread_index() { return (Long)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ Long hash_below(Word value, Word size) { return (value * HASH >> 32) * size >> 32; }

__device__ Word coarser(Word key, int levels) {
    return (key + (1 << levels >> 1) * ONES) >> levels & (AXIS_MASK >> levels) * ONES;
}

__device__ Long load(const Scan& scan, Long number, double offset_s, double (&point)[4], double (&segment)[SEGMENT]) {
    for (int axis = 0; axis < 3; axis++) {
        const Long at = 3 * number + axis;
        point[axis] = scan.is_float64 ? ((const double*)scan.points)[at] : ((const float*)scan.points)[at];
    }
    point[3] = scan.times ? __dadd_rn(__dsub_rn(scan.times[number], scan.epoch_s), offset_s) : 0;
    int found = 0;
    for (int size = scan.segment_count; size > 1; size -= size / 2)
        if (scan.starts[found + size / 2] <= point[3]) found += size / 2;
    for (int column = 0; column < SEGMENT; column++) segment[column] = scan.segments[(Long)found * SEGMENT + column];
    return found;
}

// The map. Integer atomics decide where a cell and its records lie, and nothing depends on that.

extern "C" __global__ void quantize_source(const Setting* setting, double cell_m, Long first, Long last, uint4* quantized, Word* usable) {
    const Long number = first + thread_index();
    double quanta[3] = {};
    if (number < last) {
        const double cell[] = {cell_m};
        double point[4], segment[SEGMENT];
        const unsigned view = load(setting->scan, number, 0, point, segment) >> setting->map.view_shift;
        quantize(cell, point, segment, quanta);
        quantized[number] = make_uint4(quanta[0], quanta[1], quanta[2], view);
    }
    const int count = __syncthreads_count(quanta[0] > 0);
    if (threadIdx.x == 0) atomicAdd(usable, (Word)count);
}

extern "C" __global__ void count_cells(const uint4* quantized, Long first, Long last, Long level, Cell* cells, Long size, unsigned* slots) {
    const Long number = first + thread_index();
    if (number >= last || !quantized[number].x) return;
    const uint4 point = quantized[number];
    const int shift = CELL_BITS + level;
    const Word key = point.x >> shift | (Word)(point.y >> shift) << AXIS_BITS | (Word)(point.z >> shift) << 2 * AXIS_BITS;
    for (Long slot = hash_below(key, size);; slot = slot + 1 < size ? slot + 1 : 0) {
        const Word stored_key = atomicCAS(&cells[slot].key, 0ull, key);
        if (stored_key == 0 || stored_key == key) {
            slots[number] = slot;
            atomicAdd(&cells[slot].count, 1u);
            return;
        }
    }
}

// A cell gets room for all its points. `totals` keeps their count, for thinning.
extern "C" __global__ void allocate_cells(Cell* cells, Long size, unsigned* totals, unsigned* taken) {
    const Long slot = thread_index();
    if (slot >= size || !cells[slot].count) return;
    totals[slot] = cells[slot].count;
    cells[slot].start = atomicAdd(taken, cells[slot].count);
    cells[slot].count = 0;
}

extern "C" __global__ void fill_cells(
    const uint4* quantized, Long first, Long last, Long level, Cell* cells, const unsigned* slots, const unsigned* totals, Word* records
) {
    const Long number = first + thread_index();
    if (number >= last || !quantized[number].x) return;
    const unsigned slot = slots[number];
    if (hash_below(number, totals[slot]) >= (level ? COARSE_CAPACITY : CELL_CAPACITY)) return;
    const uint4 point = quantized[number];
    const Word within = (1 << CELL_BITS) - 1;
    records[cells[slot].start + atomicAdd(&cells[slot].count, 1u)] =
        (point.x >> level & within) | (point.y >> level & within) << 16 | (point.z >> level & within) << 32 | (Word)point.w << 48;
}

// Planes. A thread fits its own, and only when its point has moved to another vertex.

struct Voxel {
    const Word* records;
    unsigned starts[8], counts[8];

    // Calls `visit(x, y, z, view)` for the points within a slab. One of all zeros holds every point.
    template <class Visit> __device__ void for_each(const double (&fitted)[FITTED], Visit visit) const {
        const int a = fitted[SLAB], b = fitted[SLAB + 1], c = fitted[SLAB + 2];
        const Long low = (Long)fitted[SLAB + 3] - (Long)fitted[SLAB + 4], width = 2 * (Long)fitted[SLAB + 4];
        // One loop over all eight runs, so that a warp waits for its longest voxel and not for eight longest cells.
        unsigned at = 0, end = 0;
        for (int corner = -1;; at++) {
            while (at == end) {
                if (++corner == 8) return;
                at = starts[corner], end = at + counts[corner];
            }
            const Word record = records[at];
            const int x = (record & 0xFFFF) | (corner & 1) << CELL_BITS;
            const int y = (record >> 16 & 0xFFFF) | (corner >> 1 & 1) << CELL_BITS;
            const int z = (record >> 32 & 0xFFFF) | (corner >> 2) << CELL_BITS;
            if ((Word)((Long)a * x + (Long)b * y + (Long)c * z - low) <= (Word)width) visit(x, y, z, int(record >> 48));
        }
    }
};

__device__ void fit_voxel(const Setting& setting, int number, Word vertex, double (&fitted)[FITTED]) {
    const Level& level = setting.map.levels[number];
    Voxel near = {level.records};
    unsigned count = 0;
    for (Word corner = 0; corner < 8; corner++) {
        const Word key = vertex - ONES + (corner & 1) + ((corner >> 1 & 1) << AXIS_BITS) + (corner >> 2 << 2 * AXIS_BITS);
        Long slot = hash_below(key, level.slots);
        Cell cell = level.cells[slot];
        while (cell.key != key && cell.key != 0) cell = level.cells[slot = slot + 1 < level.slots ? slot + 1 : 0];
        near.starts[corner] = cell.start, count += near.counts[corner] = cell.count;
    }
    for (double& value : fitted) value = 0;
    if (count < level.rules[3]) return;

    double voxel[VOXEL], moments[MOMENTS], before = -1;
    for (int trim = 0; trim <= setting.map.trims; trim++) {
        int n = 0, sx = 0, sy = 0, sz = 0, first = 0xFFFF, last = 0;
        Long xx = 0, xy = 0, xz = 0, yy = 0, yz = 0, zz = 0;
        near.for_each(fitted, [&](int x, int y, int z, int view) {
            n++, sx += x, sy += y, sz += z, first = min(first, view), last = max(last, view);
            xx += x * x, xy += x * y, xz += x * z, yy += y * y, yz += y * z, zz += z * z;
        });
        if (n == before) break;
        if (trim == 0) {
            voxel[3] = count;
            for (int axis = 0; axis < 3; axis++) {
                voxel[axis] = int(vertex >> axis * AXIS_BITS & AXIS_MASK) - 1 - (MIDDLE >> number);
                voxel[4 + axis] = setting.scan.segments[((Long)first << setting.map.view_shift) * SEGMENT + 6 + axis];
                voxel[7 + axis] = setting.scan.segments[((Long)last << setting.map.view_shift) * SEGMENT + 6 + axis];
            }
        }
        const Long sums[] = {n, sx, sy, sz, xx, xy, xz, yy, yz, zz};
        for (int at = 0; at < MOMENTS; at++) moments[at] = sums[at];
        fit(level.rules, voxel, moments, fitted);
        before = n;
        if (!fitted[REFIT]) break;
    }
    if (!fitted[WEIGHT]) return;

    const int normal_axis = fitted[NORMAL_AXIS];
    int n = 0, sx = 0, sy = 0, sz = 0;
    auto central = [&](int value, int axis) { return axis == normal_axis || ((value ^ value << 1) >> CELL_BITS & 1); };
    near.for_each(fitted, [&](int x, int y, int z, int) {
        if (central(x, 1) && central(y, 2) && central(z, 3)) n++, sx += x, sy += y, sz += z;
    });
    const double column[] = {(double)n, (double)sx, (double)sy, (double)sz};
    double plane[PLANE], distance[1];
    for (int row = 0; row < PLANE; row++) plane[row] = fitted[row];
    anchor(level.rules, voxel, plane, column, distance);
    fitted[3] = distance[0];
}

__device__ __forceinline__ void locate_target(
    const Setting& setting, const PassParams& params, Long at, double (&plane)[PLANE], double (&located)[LOCATED]
) {
    const Target& target = setting.target;
    double point[4], segment[SEGMENT];
    load(setting.scan, target.indices ? target.indices[at] : at, params.values[OFFSET], point, segment);
    for (int row = 0; row < PLANE; row++) plane[row] = target.matches[row * target.count + at];
    locate(params.values, point, segment, plane, located);
}

extern "C" __global__ void __launch_bounds__(THREADS) match(const Setting* setting, const PassParams* params, Long first, Long last) {
    const Long at = first + thread_index(), count = setting->target.count;
    if (at >= last) return;
    double plane[PLANE], located[LOCATED], *matches = setting->target.matches + at;
    locate_target(*setting, *params, at, plane, located);
    matches[(PLANE + 1) * count] = located[LOCATED - 1];
    if (located[0] == matches[PLANE * count]) return;
    matches[PLANE * count] = located[0];
    const Word key = located[0];
    double fitted[FITTED] = {};
    for (int level = setting->map.first; key && level <= setting->map.last && !fitted[WEIGHT]; level++)
        fit_voxel(*setting, level, coarser(key, level - setting->map.first), fitted);
    for (int row = 0; row < PLANE; row++) matches[row * count] = fitted[row];
}

// Sums. A warp takes a tile, and its lanes are the lanes of the summation tree.

__device__ __forceinline__ double warp_sum(double sum) {
    for (int half = LANES / 2; half; half /= 2) sum = __dadd_rn(sum, __shfl_xor_sync(~0u, sum, half));
    return sum;
}

template <int COUNT> __device__ __forceinline__ void store_tile(double (&sums)[COUNT], Long tile, double* tiles) {
#pragma unroll
    for (int pair = 0; pair < COUNT; pair++) {
        const double sum = warp_sum(sums[pair]);
        if (threadIdx.x % LANES == pair % LANES) tiles[tile * COUNT + pair] = sum;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) accumulate(
    const Setting* setting, const PassParams* params, Long first, Long last, double* tiles, Word* scores
) {
    const Long tile = first / TILE + thread_index() / LANES, count = setting->target.count;
    if (tile * TILE >= last) return;
    double sums[PAIRS] = {};
#pragma unroll 1
    for (Long at = tile * TILE + threadIdx.x % LANES; at < min(last, (tile + 1) * TILE); at += LANES) {
        double plane[PLANE], located[LOCATED], added[PAIRS + 7];
        locate_target(*setting, *params, at, plane, located);
        located[LOCATED - 1] = setting->target.matches[(PLANE + 1) * count + at];
        add_point(params->values, located, plane, sums, added);
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) sums[pair] = added[pair];
        if (!scores || !plane[WEIGHT]) continue;
        Word* bucket = scores + 7 * hash_below(coarser(located[0], BLOCK_LEVELS), BUCKETS);
#pragma unroll
        for (int column = 0; column < 7; column++) atomicAdd(bucket + column, (Word)(Long)added[PAIRS + column]);
    }
    store_tile(sums, tile, tiles);
}

// A block is one warp, and takes one of the sums.
extern "C" __global__ void total(const double* tiles, Long count, double* out) {
    double sum = 0;
    for (Long tile = threadIdx.x; tile < count; tile += LANES) sum = __dadd_rn(sum, tiles[tile * gridDim.x + blockIdx.x]);
    sum = warp_sum(sum);
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) linearize_rows(
    const double* transform, const double* rows, Long first, Long last, double* out, double* tiles
) {
    const Long tile = first / TILE + thread_index() / LANES;
    if (tile * TILE >= last) return;
    double sums[NORMAL_PAIRS] = {};
#pragma unroll 1
    for (Long at = tile * TILE + threadIdx.x % LANES; at < min(last, (tile + 1) * TILE); at += LANES) {
        double added[NORMAL_PAIRS + RESIDUAL + 1];
        add_row(*(const double(*)[12])transform, *(const double(*)[ROW])(rows + at * ROW), sums, added);
#pragma unroll
        for (int pair = 0; pair < NORMAL_PAIRS; pair++) sums[pair] = added[pair];
#pragma unroll
        for (int column = 0; column <= RESIDUAL; column++) out[at * (RESIDUAL + 1) + column] = added[NORMAL_PAIRS + column];
    }
    store_tile(sums, tile, tiles);
}
