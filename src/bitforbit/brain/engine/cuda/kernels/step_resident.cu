// One trial with dense activity, whose edges stay in shared memory. The delay must be one window, and spikes have
// no efficacy.
//
// In a steady state the same cells keep firing, and a window uses a large share of their edges. These cells are
// *listed*. A block owns every `gridDim.x`-th cell, and holds in shared memory the edges from listed cells to its own.
// After each window the listed cells publish a byte each in a spike table, and every block sweeps over all its edges,
// looking each source up in its copy of that table. So a window costs one exchange between blocks, where
// step_dense.cu has two, and no edge is fetched.
//
// A byte is the step on which its cell fired, or NO_STEP. Its top bit is a phase bit, which flips each time a buffer is
// reused. Readers poll for it, and two buffers suffice because every block publishes.
//
// An *overflow spike* is one that has no byte: its cell is not listed, or has fired before in the window. The table
// begins with a header for each block: the number of its overflow spikes, and a word for each of the first few. Every
// block reads such a spike's whole row of edges. The launch ends if a header is full or overflow spikes are many.
// Nothing is lost by that, since the next launch takes its first input from the spike log.

constexpr unsigned PHASE = 0x80, NO_STEP = PHASE - 1, EACH_BYTE = 0x01010101;
constexpr int HEADER_OVERFLOWS = 3;
constexpr int POLLERS = SWEEP_THREADS / 2, POLLED = (1 << SOURCE_BITS) / 16 / POLLERS;  // vectors for each

// The table is at the start of `shared`, and the other arguments are byte offsets from there. Where the source did not
// fire, the weight goes to the lane's `spare` sum beyond the others, which costs less than a branch.
__device__ __forceinline__ void sweep(const uint4* vectors, int first, int count, char* shared, unsigned sums,
                                      unsigned row_bytes, unsigned spare) {
#pragma unroll 2
    for (int i = first + threadIdx.x; i < count; i += SWEEPERS) {
        const uint4 vector = vectors[i];
        const unsigned entries[4] = {vector.x, vector.y, vector.z, vector.w};
        unsigned bytes[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) bytes[j] = (unsigned char)shared[entries[j] % (1 << SOURCE_BITS)];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const unsigned target = opaque(entries[j] & (1 << TARGET_BITS) - 1 << SOURCE_BITS) >> SOURCE_BITS - 2;
            const unsigned sum = opaque(bytes[j] * row_bytes + sums) + target;
            atomicAdd((int*)(shared + min(sum, spare)), (int)entries[j] >> WEIGHT_AT);
        }
    }
}

// A poller copies its share of the table, once every byte of that has this phase bit.
__device__ __forceinline__ void await_table(const ulonglong2* published, int vectors, unsigned phase,
                                            ulonglong2* table) {
    const Bits phases = PHASE * 0x0101010101010101, wanted = phase ? phases : 0;
    const int first = threadIdx.x - POLLERS;
    ulonglong2 polled[POLLED];
    bool late[POLLED];
#pragma unroll
    for (int i = 0; i < POLLED; ++i) late[i] = first + i * POLLERS < vectors;
#pragma unroll 1
    for (int polls = 0, waits = true; waits; ++polls) {
        if (polls == MAX_POLLS) __trap();
#pragma unroll
        for (int i = 0; i < POLLED; ++i)
            if (late[i]) polled[i] = load_relaxed(published + first + i * POLLERS);
        waits = false;
#pragma unroll
        for (int i = 0; i < POLLED; ++i) {
            if (late[i]) table[first + i * POLLERS] = polled[i];
            waits |= late[i] = late[i] && (polled[i].x ^ wanted | polled[i].y ^ wanted) & phases;
        }
    }
}

// A warp delivers all headers' overflow spikes, and returns their number, or a huge one if some did not fit.
__device__ __forceinline__ int deliver_overflows(const unsigned* headers, const int2* __restrict__ rows,
                                              const Edge* __restrict__ edges, int shift, int* sums, int size) {
    const int lane = threadIdx.x % 32;
    int total = 0;
#pragma unroll 1
    for (int base = 0; base < gridDim.x; base += 32) {
        const int own = base + lane < gridDim.x ? headers[4 * (base + lane)] & NO_STEP : 0;
#pragma unroll 1
        for (unsigned lanes = __ballot_sync(WARP, own); lanes; lanes &= lanes - 1) {
            const int block = base + __ffs(lanes) - 1, count = __shfl_sync(WARP, own, block % 32);
            if (count > HEADER_OVERFLOWS) return NEVER / 2;
            total += count;
#pragma unroll 1
            for (int i = 1; i <= count; ++i) {
                const unsigned word = headers[4 * block + i] & NO_STEP * EACH_BYTE;
                const int2 range = rows[((word >> 16) * 32 + (word >> 8 & 31)) * gridDim.x + block];
                constexpr int AT_ONCE = 8;
#pragma unroll 1
                for (int e = range.x + lane; e < range.y; e += 32 * AT_ONCE) {
                    Edge loaded[AT_ONCE];
#pragma unroll
                    for (int j = 0; j < AT_ONCE; ++j) loaded[j] = e + 32 * j < range.y ? edges[e + 32 * j] : 0;
#pragma unroll
                    for (const Edge edge : loaded)
                        if (const unsigned target = target_of(edge, shift); edge && target % gridDim.x == blockIdx.x)
                            atomicAdd(sums + word % 32 * size + target / gridDim.x, (int)(edge >> shift));
                }
            }
        }
    }
    return total;
}

// `cuts` are the projection's rows, and `part_size` the capacity for a block's cells. byte_offsets[cell] is a
// cell's byte in the block's section of the table, or -1, and `sections` are the vectors at which those begin. A
// list's first `on_chip_vectors` stay in shared memory, and the others stream from the cache.
extern "C" __global__ void __launch_bounds__(SWEEP_THREADS, 1)
    step_resident(STEPPING, DELIVERING, const Edge* __restrict__ in_flight, Int, Int count,
                  const int* __restrict__ byte_offsets, const int* __restrict__ sections,
                  const uint4* __restrict__ lists, const int* __restrict__ lengths, Int list_capacity,
                  Int on_chip_vectors, ulonglong2* exchange, Int overflow_budget, unsigned* logged, int* windows_done) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ __align__(16) unsigned outgoing[4 + SWEEPERS / 4];  // its header, then its section of the table
    __shared__ int fired_count, spare;
    __shared__ unsigned logged_at;
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, size = part_size, at = thread * gridDim.x + blockIdx.x;
    const int windows = (stop - start + WINDOW - 1) / WINDOW, table_vectors = sections[gridDim.x];
    const bool owns = thread < size && at < count, steps_cells = __any_sync(WARP, owns);

    // The last threads publish a vector each.
    const int sent_vector = SWEEP_THREADS - 1 - thread, section = sections[blockIdx.x];
    const int sent_to = sent_vector ? section + sent_vector - 1 : blockIdx.x;
    const bool sends = sent_vector <= sections[blockIdx.x + 1] - section;

    uint4* const vectors = (uint4*)dynamic + table_vectors;
    const unsigned sums_at = 16 * (table_vectors + (int)on_chip_vectors), row_bytes = opaque(4 * size);
    const unsigned spare_at = sums_at + WINDOW * row_bytes + thread % 32 * 4;
    char* const column = dynamic + sums_at + 4 * thread;

    lists += blockIdx.x * list_capacity;
    const int vector_count = (lengths[blockIdx.x] + WARP_ENTRIES - 1) / WARP_ENTRIES * 32,
              on_chip = min(vector_count, (int)on_chip_vectors);
    for (int i = thread; i < on_chip; i += SWEEP_THREADS) vectors[i] = lists[i];
    for (int slot = 0; thread < size && slot < WINDOW; ++slot)
        *(int*)(column + slot * row_bytes) = owns ? (int)(in_flight[input_at(0, slot, at, row)] >> 1) : 0;
    if (thread < 4 + SWEEPERS / 4) outgoing[thread] = 0;
    if (thread == 0) fired_count = 0, spare = overflow_budget;

    const int drive_index = owns ? drive_indices[at] : -1,
              byte_offset = owns ? byte_offsets[at] : -1;
    const int source = owns ? cells[at] : 0;
    states += owns ? at : 0;
    Cell cell(states, row);
    if (!owns) cell.refractory_end = NEVER;
    unsigned stimuli = drive_index >= 0 ? events[drive_index] : 0, unlogged = 0, log_offset = 0;
    auto log = [&] {
#pragma unroll 1
        for (unsigned next = logged_at + log_offset; unlogged && next < capacity; unlogged &= unlogged - 1)
            records[next++] = record_of(__ffs(unlogged) - 1, source, 1);
    };
    __syncthreads();

    int window = 0;
    for (int now = start; window < windows && spare >= 0; ++window, now += WINDOW) {
        unsigned fired = 0;
        if (steps_cells) {
            cell.draw_noise(now, constants);
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = *(int*)(column + slot * row_bytes);
            const int steps = min(WINDOW, (int)stop - now);
            unsigned sent = fired = cell.advance(arriving, stimuli, now, steps, refractory, constants);
#pragma unroll 1
            for (unsigned slots = silence_count ? fired : 0; slots; slots &= slots - 1)
                if (silenced(silences, silence_count, source, now + __ffs(slots) - 1)) sent ^= slots & -slots;
            if (byte_offset >= 0) ((char*)outgoing)[16 + byte_offset] = __ffs(sent) - 1, sent &= sent - 1;
#pragma unroll 1
            for (; sent; sent &= sent - 1)
                if (const int i = 1 + atomicAdd(outgoing, 1); i <= HEADER_OVERFLOWS)
                    outgoing[i] = thread / 32 << 16 | thread % 32 << 8 | __ffs(sent) - 1;
        }
        __syncthreads();

        ulonglong2* const published = exchange + (window & 1) * table_vectors;
        const unsigned phase = window & 2 ? 0 : PHASE;
        if (sends) {
            uint4 own = ((uint4*)outgoing)[sent_vector];
            if (!sent_vector) own.x = min(own.x, NO_STEP), outgoing[0] = 0;
            auto with_phase = [&](unsigned word) { return (int)(word & NO_STEP * EACH_BYTE | phase * EACH_BYTE); };
            store_relaxed((int4*)published + sent_to,
                          make_int4(with_phase(own.x), with_phase(own.y), with_phase(own.z), with_phase(own.w)));
        }
        if (steps_cells) {  // while the bytes are on their way
            log();
            if (drive_index >= 0 && window + 1 < windows) stimuli = events[(window + 1) * (int)driven + drive_index];
            if ((unlogged = fired)) log_offset = atomicAdd(&fired_count, __popc(fired));
            cell.track_psp(fired, constants);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) *(int*)(column + slot * row_bytes) = 0;
        }
        if (thread >= POLLERS) await_table(published, table_vectors, phase, (ulonglong2*)dynamic);
        __syncthreads();

        if (thread < SWEEPERS) {
            sweep(vectors, 0, on_chip, dynamic, sums_at - phase * row_bytes, row_bytes, spare_at);
            sweep(lists, on_chip, vector_count, dynamic, sums_at - phase * row_bytes, row_bytes, spare_at);
        } else if (thread == SWEEPERS) {  // Every block does so for one window before any does for the next.
            logged_at = atomicAdd(logged, fired_count);
            atomicMax(&starts[window + 1], (Int)logged_at + fired_count);
            fired_count = 0;
        } else if (thread >= SWEEPERS + 32) {
            const int overflows =
                deliver_overflows((unsigned*)dynamic, cuts, edges, shift, (int*)(dynamic + sums_at), size);
            if (thread == SWEEPERS + 32) spare += USUAL_OVERFLOWS - overflows;
        }
        __syncthreads();
    }
    log();
    if (owns) cell.store(states, row);
    if (at == 0) *windows_done = window;
}
