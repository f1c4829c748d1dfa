// Builds the edge lists that step_resident.cu holds in shared memory: for each of its blocks, the edges from
// listed cells to its own.

// An entry is `weight | target among the block's cells | source's byte in the table`.
constexpr int WEIGHT_AT = SOURCE_BITS + TARGET_BITS, MAX_WEIGHT = (1 << 31 - WEIGHT_AT) - 1;
constexpr int MAX_PIECES = 256;  // into which a heavy edge is split

// A thread block sorts the edges of some listed cells by target block, a warp for each cell.
// Without `lists` it counts them into offsets[batch, block].
// With `lists`, those counts have become prefix sums, so a list is nearly in the
// spike table's order, and the lanes of a warp read the table without bank conflicts.
extern "C" __global__ void __launch_bounds__(32 * SOURCES_PER_BLOCK)
    partition_edges(const int2* __restrict__ rows, const Edge* __restrict__ edges, Int shift,
                    const int* __restrict__ listed, Int block_count, int* __restrict__ offsets,
                    Int* __restrict__ longest, unsigned* __restrict__ lists, Int capacity) {
    extern __shared__ __align__(16) char dynamic[];
    int* const next = (int*)dynamic;
    const unsigned blocks = block_count, source = thread_index() / 32;
    offsets += (Int)blockIdx.x * blocks;
    for (int block = threadIdx.x; block < blocks; block += blockDim.x) next[block] = lists ? offsets[block] : 0;
    __syncthreads();
    const int2 range = listed[source] >= 0 ? rows[listed[source]] : make_int2(0, 0);
#pragma unroll 4
    for (int e = range.x + threadIdx.x % 32; e < range.y; e += 32) {
        const unsigned target = target_of(edges[e], shift), block = target % blocks;
        int weight = edges[e] >> shift;
        const int pieces = min((abs(weight) - 1) / MAX_WEIGHT + 1, MAX_PIECES + 1);
        const int at = atomicAdd(&next[block], pieces);
        if (pieces > MAX_PIECES) *longest = NEVER;
        for (int piece = 0; lists && piece < pieces; ++piece) {
            const int part = weight < 0 ? max(weight, -MAX_WEIGHT) : min(weight, MAX_WEIGHT);
            lists[block * capacity + at + piece] =
                (unsigned)part << WEIGHT_AT | target / blocks << SOURCE_BITS | source;
            weight -= part;
        }
    }
    __syncthreads();
    for (int block = threadIdx.x; !lists && block < blocks; block += blockDim.x) offsets[block] = next[block];
}

// A thread block turns one list's counts into offsets, and raises `longest` to its length.
extern "C" __global__ void __launch_bounds__(SWEEP_THREADS)
    sum_counts(int* __restrict__ offsets, Int batches, int* __restrict__ lengths, Int* longest) {
    __shared__ Int before[SWEEP_THREADS];
    const int thread = threadIdx.x, per_thread = (batches + SWEEP_THREADS - 1) / SWEEP_THREADS;
    const int first = min(thread * per_thread, (int)batches), last = min(first + per_thread, (int)batches);
    Int own_sum = 0;
    for (int batch = first; batch < last; ++batch) own_sum += offsets[batch * gridDim.x + blockIdx.x];
    Int sum = own_sum;
    for (int distance = 1; distance < SWEEP_THREADS; distance *= 2) {
        before[thread] = sum;
        __syncthreads();
        if (thread >= distance) sum += before[thread - distance];
        __syncthreads();
    }
    if (thread == SWEEP_THREADS - 1) lengths[blockIdx.x] = sum, atomicMax(longest, sum);
    sum -= own_sum;
    for (int batch = first; batch < last; ++batch) {
        const int count = offsets[batch * gridDim.x + blockIdx.x];
        offsets[batch * gridDim.x + blockIdx.x] = sum, sum += count;
    }
}

// A thread block reorders the entries that a warp loads at once, so that most fall to the lane whose number is their
// target's bank. The atomic additions then have few bank conflicts.
extern "C" __global__ void __launch_bounds__(WARP_ENTRIES) balance_banks(unsigned* lists) {
    __shared__ int counts[32], left_over, vacant, vacancies[WARP_ENTRIES];
    unsigned* const entries = lists + (Int)blockIdx.x * WARP_ENTRIES;
    const int thread = threadIdx.x;
    const unsigned entry = entries[thread], bank = (entry >> SOURCE_BITS) % 32;
    if (thread < 32) counts[thread] = 0;
    if (thread == 0) left_over = vacant = 0;
    __syncthreads();
    const int rank_in_bank = atomicAdd(&counts[bank], 1);
    __syncthreads();
    if (thread % 4 >= counts[thread / 4]) vacancies[atomicAdd(&vacant, 1)] = thread;
    __syncthreads();
    entries[rank_in_bank < 4 ? 4 * bank + rank_in_bank : vacancies[atomicAdd(&left_over, 1)]] = entry;
}
