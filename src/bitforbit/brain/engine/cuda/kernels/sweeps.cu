// One busy trial whose wiring stays on chip. The delay is one window.
//
// In a settled brain the same cells keep firing, and a window uses a large share of their edges. These cells are
// *listed*. A block owns every `gridDim.x`-th cell, and holds in shared memory the edges from listed cells to its own.
// After each window the listed cells publish a byte each, and every block sweeps all its edges past a copy of that
// table. So a window costs one exchange, where the tiles have two, and no edge is fetched.
//
// A byte is the step on which its cell fired, or NO_STEP. Its top bit is the lap. As in the tiles, readers poll for
// that, and two buffers suffice because every block publishes.
//
// A spike that no byte can tell is a *stray*: its cell is not listed, or has fired before in the window. The table
// begins with a header for each block: the number of its strays, and a word for each of the first few. Every block
// reads a stray's whole row of the wiring. The launch ends if a header overflows or strays are many. Nothing is lost by
// that, since the next launch takes its first input from the log.

constexpr unsigned LAP = 0x80, NO_STEP = LAP - 1, EACH_BYTE = 0x01010101;
constexpr int HEADER_STRAYS = 3;
constexpr int POLLERS = SWEEP_THREADS / 2, POLLED = (1 << SOURCE_BITS) / 16 / POLLERS;  // vectors for each

// The table is at the start of `shared`, and the other places count bytes from there. Where the source did not fire,
// the weight goes to the lane's `spare` sum beyond the others, which costs less than a branch.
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

// A poller copies its share of the table, once every byte of that has this lap.
__device__ __forceinline__ void await_table(const ulonglong2* published, int vectors, unsigned lap, ulonglong2* table) {
    const Bits laps = LAP * 0x0101010101010101, wanted = lap ? laps : 0;
    const int first = threadIdx.x - POLLERS;
    ulonglong2 found[POLLED];
    bool late[POLLED];
#pragma unroll
    for (int i = 0; i < POLLED; ++i) late[i] = first + i * POLLERS < vectors;
#pragma unroll 1
    for (int polls = 0, waits = true; waits; ++polls) {
        if (polls == MAX_POLLS) __trap();
#pragma unroll
        for (int i = 0; i < POLLED; ++i)
            if (late[i]) found[i] = peek(published + first + i * POLLERS);
        waits = false;
#pragma unroll
        for (int i = 0; i < POLLED; ++i) {
            if (late[i]) table[first + i * POLLERS] = found[i];
            waits |= late[i] = late[i] && (found[i].x ^ wanted | found[i].y ^ wanted) & laps;
        }
    }
}

// A warp delivers the strays of all headers, and returns their number, or a huge one if a header has overflowed.
__device__ __forceinline__ int deliver_strays(const unsigned* headers, const int2* __restrict__ rows,
                                              const Edge* __restrict__ edges, int shift, int* sums, int size) {
    const int lane = threadIdx.x % 32;
    int total = 0;
#pragma unroll 1
    for (int base = 0; base < gridDim.x; base += 32) {
        const int own = base + lane < gridDim.x ? headers[4 * (base + lane)] & NO_STEP : 0;
#pragma unroll 1
        for (unsigned lanes = __ballot_sync(WARP, own); lanes; lanes &= lanes - 1) {
            const int block = base + __ffs(lanes) - 1, count = __shfl_sync(WARP, own, block % 32);
            if (count > HEADER_STRAYS) return NEVER / 2;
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

// `cuts` are the wiring's rows, and `part_size` the room for a block's cells. spots[block, thread] is a cell's byte in
// the block's stretch of the table, or -1, and `stretches` the vectors at which those begin. A list's first `held`
// vectors stay in shared memory, and the others stream from the cache.
extern "C" __global__ void __launch_bounds__(SWEEP_THREADS, 1)
    sweeps(STEPPING, DELIVERING, const Edge* __restrict__ under_way, Int, Int count, const int* __restrict__ spots,
           const int* __restrict__ stretches, const uint4* __restrict__ lists, const int* __restrict__ lengths,
           Int list_room, Int held, ulonglong2* exchange, Int spare_strays, unsigned* logged, int* windows_done) {
    extern __shared__ __align__(16) char dynamic[];
    __shared__ __align__(16) unsigned outgoing[4 + SWEEPERS / 4];  // its header, then its stretch
    __shared__ int fired_count, spare;
    __shared__ unsigned logged_at;
    const Constants constants = CONSTANTS;
    const int thread = threadIdx.x, row = padded, size = part_size, at = thread * gridDim.x + blockIdx.x;
    const int windows = (stop - start + WINDOW - 1) / WINDOW, table_vectors = stretches[gridDim.x];
    const bool owns = thread < size && at < count, steps_cells = __any_sync(WARP, owns);

    // The last threads publish a vector each.
    const int sent_vector = SWEEP_THREADS - 1 - thread, stretch = stretches[blockIdx.x];
    const int sent_to = sent_vector ? stretch + sent_vector - 1 : blockIdx.x;
    const bool sends = sent_vector <= stretches[blockIdx.x + 1] - stretch;

    uint4* const vectors = (uint4*)dynamic + table_vectors;
    const unsigned sums_at = 16 * (table_vectors + (int)held), row_bytes = opaque(4 * size);
    const unsigned spare_at = sums_at + WINDOW * row_bytes + thread % 32 * 4;
    char* const column = dynamic + sums_at + 4 * thread;

    lists += blockIdx.x * list_room;
    const int vector_count = (lengths[blockIdx.x] + STRETCH - 1) / STRETCH * 32, on_chip = min(vector_count, (int)held);
    for (int i = thread; i < on_chip; i += SWEEP_THREADS) vectors[i] = lists[i];
    for (int slot = 0; thread < size && slot < WINDOW; ++slot)
        *(int*)(column + slot * row_bytes) = owns ? (int)(under_way[input_at(0, slot, at, row)] >> 1) : 0;
    if (thread < 4 + SWEEPERS / 4) outgoing[thread] = 0;
    if (thread == 0) fired_count = 0, spare = spare_strays;

    const int number = owns ? numbers[at] : -1, spot = owns ? spots[blockIdx.x * size + thread] : -1;
    const int source = owns ? cells[at] : 0;
    states += owns ? at : 0;
    Cell cell(states, row);
    if (!owns) cell.ready = NEVER;
    unsigned stimuli = number >= 0 ? events[number] : 0, unlogged = 0, log_offset = 0;
    auto log = [&] {
#pragma unroll 1
        for (unsigned next = logged_at + log_offset; unlogged && next < room; unlogged &= unlogged - 1)
            records[next++] = __ffs(unlogged) - 1 << CELL_BITS | source;
    };
    __syncthreads();

    int window = 0;
    for (int now = start; window < windows && spare >= 0; ++window, now += WINDOW) {
        unsigned fired = 0;
        if (steps_cells) {
            int arriving[WINDOW];
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) arriving[slot] = *(int*)(column + slot * row_bytes);
            const int steps = min(WINDOW, (int)stop - now);
            unsigned sent = fired = cell.advance(arriving, stimuli, now, steps, refractory, constants, Unseen());
#pragma unroll 1
            for (unsigned slots = silence_count ? fired : 0; slots; slots &= slots - 1)
                if (silenced(silences, silence_count, source, now + __ffs(slots) - 1)) sent ^= slots & -slots;
            if (spot >= 0) ((char*)outgoing)[16 + spot] = __ffs(sent) - 1, sent &= sent - 1;
#pragma unroll 1
            for (; sent; sent &= sent - 1)
                if (const int i = 1 + atomicAdd(outgoing, 1); i <= HEADER_STRAYS)
                    outgoing[i] = thread / 32 << 16 | thread % 32 << 8 | __ffs(sent) - 1;
        }
        __syncthreads();

        ulonglong2* const published = exchange + (window & 1) * table_vectors;
        const unsigned lap = window & 2 ? 0 : LAP;
        if (sends) {
            uint4 own = ((uint4*)outgoing)[sent_vector];
            if (!sent_vector) own.x = min(own.x, NO_STEP), outgoing[0] = 0;
            auto lapped = [&](unsigned word) { return (int)(word & NO_STEP * EACH_BYTE | lap * EACH_BYTE); };
            poke((int4*)published + sent_to, make_int4(lapped(own.x), lapped(own.y), lapped(own.z), lapped(own.w)));
        }
        if (steps_cells) {  // while the bytes are on their way
            log();
            if (number >= 0 && window + 1 < windows) stimuli = events[(window + 1) * (int)driven + number];
            if ((unlogged = fired)) log_offset = atomicAdd(&fired_count, __popc(fired));
            cell.account(fired, constants);
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) *(int*)(column + slot * row_bytes) = 0;
        }
        if (thread >= POLLERS) await_table(published, table_vectors, lap, (ulonglong2*)dynamic);
        __syncthreads();

        if (thread < SWEEPERS) {
            sweep(vectors, 0, on_chip, dynamic, sums_at - lap * row_bytes, row_bytes, spare_at);
            sweep(lists, on_chip, vector_count, dynamic, sums_at - lap * row_bytes, row_bytes, spare_at);
        } else if (thread == SWEEPERS) {  // Every block does so for one window before any does for the next.
            logged_at = atomicAdd(logged, fired_count);
            atomicMax(&starts[window + 1], (Int)logged_at + fired_count);
            fired_count = 0;
        } else if (thread >= SWEEPERS + 32) {
            const int strays = deliver_strays((unsigned*)dynamic, cuts, edges, shift, (int*)(dynamic + sums_at), size);
            if (thread == SWEEPERS + 32) spare += USUAL_STRAYS - strays;
        }
        __syncthreads();
    }
    log();
    if (owns) cell.store(states, row);
    if (at == 0) *windows_done = window;
}
