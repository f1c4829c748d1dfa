// A step of a product. cuda_kernels.py defines the type T, the operands' types A and B, which convert to it,
// CHAIN, and whether it is TILED, with the tile's sizes.
typedef long long Size;

// A length, and each operand's stride along it, in elements.
struct Axis { Size size, out, a, b; };
#define AXIS(name) Size name##_size, Size name##_out, Size name##_a, Size name##_b
#define GATHER(name) Axis{name##_size, name##_out, name##_a, name##_b}

struct Operands {
    T* out;
    const A* a;
    const B* b;

    __device__ void move(const Axis& axis, Size index) {
        out += index * axis.out, a += index * axis.a, b += index * axis.b;
    }
};

// Splits the index along an axis off a flat number.
__device__ __forceinline__ Size take(Size& number, Size size) {
    if (size == 1) return 0;
    const Size rest = (number | size) >> 32 ? number / size : unsigned(number) / unsigned(size);
    const Size index = number - rest * size;
    return number = rest, index;
}

__device__ __forceinline__ float multiply_add(float x, float y, float sum) { return __fmaf_rn(x, y, sum); }
__device__ __forceinline__ double multiply_add(double x, double y, double sum) { return __fma_rn(x, y, sum); }
template <class I> __device__ __forceinline__ I multiply_add(I x, I y, I sum) { return 1u * x * y + sum; }

#if TILED
// A thread's rows, and its columns, lie in runs of up to 16 bytes, which it reads from shared memory at once.
template <int COUNT> struct alignas(COUNT * sizeof(T)) Run { T at[COUNT]; };

// LINES rows of a, or columns of b, by DEPTH terms. They pass through registers into shared memory, so that
// the next are on their way while these are multiplied. ALONG says that a line is consecutive in memory.
template <class Stored, int LINES, int EACH, bool ALONG> struct Panel {
    static constexpr int RUN = EACH * sizeof(T) < 16 ? EACH : 16 / sizeof(T);
    static constexpr int PITCH = LINES + RUN;  // The padding spreads a line over the banks.
    static constexpr int LOADS = (LINES * DEPTH + THREADS - 1) / THREADS;
    static constexpr int LINE_STEP = ALONG ? THREADS / DEPTH : 0, TERM_STEP = ALONG ? 0 : THREADS / LINES;
    typedef Run<RUN> Shared[DEPTH][PITCH / RUN];

    const int line = ALONG ? threadIdx.x / DEPTH : threadIdx.x % LINES;
    const int term = ALONG ? threadIdx.x % DEPTH : threadIdx.x / LINES;
    const Stored* const first;
    const Size term_stride, step;
    const int lines;
    Stored held[LOADS];

    __device__ Panel(const Stored* start, Size line_stride, Size term_stride, int lines)
        : first(start + line * line_stride + term * term_stride), term_stride(term_stride),
          step(LINE_STEP * line_stride + TERM_STEP * term_stride), lines(lines) {}

    // Zeros stand for what lies outside, since they change no sum.
    __device__ __forceinline__ void fetch(int k, int terms) {
        const Stored* at = first + k * term_stride;
        const int left = min(terms - k, DEPTH);
        if (lines == LINES && left == DEPTH && LINES * DEPTH % THREADS == 0) {
#pragma unroll
            for (int i = 0; i < LOADS; i++, at += step) held[i] = *at;
        } else {
#pragma unroll
            for (int i = 0; i < LOADS; i++, at += step)
                held[i] = line + i * LINE_STEP < lines && term + i * TERM_STEP < left ? *at : Stored{};
        }
    }

    __device__ __forceinline__ void share(Shared& shared) const {
        T* at = shared[0][0].at + term * PITCH + line;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (LINES * DEPTH % THREADS == 0 || threadIdx.x + i * THREADS < LINES * DEPTH)
                at[i * (TERM_STEP * PITCH + LINE_STEP)] = held[i];
    }

    // Which line is the i-th of a thread.
    static __device__ __forceinline__ int line_of(int thread, int i) {
        return (i / RUN * (LINES / EACH) + thread) * RUN + i % RUN;
    }

    static __device__ __forceinline__ void read(const Shared& shared, int k, int thread, T (&values)[EACH]) {
#pragma unroll
        for (int i = 0; i < EACH; i += RUN) {
            const Run<RUN> run = shared[k][line_of(thread, i) / RUN];
#pragma unroll
            for (int j = 0; j < RUN; j++) values[i + j] = run.at[j];
        }
    }
};

// A block computes ROWS x COLUMNS elements, and each of its threads EACH_ROWS x EACH_COLUMNS.
__device__ __forceinline__ void multiply(
    Operands at, const Axis& rows, const Axis& inner, const Axis& columns, int height, int width, int terms) {
    typedef Panel<A, ROWS, EACH_ROWS, A_ALONG> Left;
    typedef Panel<B, COLUMNS, EACH_COLUMNS, B_ALONG> Right;
    __shared__ Left::Shared lefts[2];
    __shared__ Right::Shared rights[2];
    // A warp covers a squarish patch, so that it reads few distinct runs.
    constexpr int DOWN = ROWS / EACH_ROWS, PATCH_ROWS = DOWN < 4 ? DOWN : 4, OVER = COLUMNS / EACH_COLUMNS;
    constexpr int PATCH_COLUMNS = 32 / PATCH_ROWS, PATCHES = OVER / PATCH_COLUMNS;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / PATCHES * PATCH_ROWS + lane / PATCH_COLUMNS;
    const int column = warp % PATCHES * PATCH_COLUMNS + lane % PATCH_COLUMNS;

    Left left(at.a, rows.a, inner.a, height);
    Right right(at.b, columns.b, inner.b, width);
    left.fetch(0, terms), right.fetch(0, terms);
    T totals[EACH_ROWS][EACH_COLUMNS] = {};
    for (int k = 0, side = 0; k < terms;) {
        T chains[EACH_ROWS][EACH_COLUMNS] = {};
#pragma unroll 1
        for (const int stop = min(k + CHAIN, terms); k < stop; side ^= 1) {
            left.share(lefts[side]), right.share(rights[side]);
            __syncthreads();
            if ((k += DEPTH) < terms) left.fetch(k, terms), right.fetch(k, terms);
#pragma unroll
            for (int term = 0; term < DEPTH; term++) {
                T x[EACH_ROWS], y[EACH_COLUMNS];
                Left::read(lefts[side], term, row, x), Right::read(rights[side], term, column, y);
#pragma unroll
                for (int i = 0; i < EACH_ROWS; i++)
#pragma unroll
                    for (int j = 0; j < EACH_COLUMNS; j++) chains[i][j] = multiply_add(x[i], y[j], chains[i][j]);
            }
        }
#pragma unroll
        for (int i = 0; i < EACH_ROWS; i++)
#pragma unroll
            for (int j = 0; j < EACH_COLUMNS; j++) totals[i][j] += chains[i][j];
    }
    Size offsets[EACH_COLUMNS];
#pragma unroll
    for (int j = 0; j < EACH_COLUMNS; j++) offsets[j] = Right::line_of(column, j) * columns.out;
#pragma unroll
    for (int i = 0; i < EACH_ROWS; i++) {
        if (Left::line_of(row, i) >= height) break;
        T* const out = at.out + Left::line_of(row, i) * rows.out;
#pragma unroll
        for (int j = 0; j < EACH_COLUMNS; j++)
            if (Right::line_of(column, j) < width) out[offsets[j]] = totals[i][j];
    }
}
#else
// A thread computes one element. With ONES, it only adds up b.
__device__ __forceinline__ void multiply(Operands at, const Axis&, const Axis& inner, const Axis&, int, int, int terms) {
    T total = 0;
    for (int k = 0; k < terms;) {
        const int stop = min(k + CHAIN, terms);
        T chain = 0;
        for (; k + DEPTH <= stop; k += DEPTH) {
            T x[DEPTH], y[DEPTH];  // All the loads are in flight together.
#pragma unroll
            for (int i = 0; i < DEPTH; i++, at.move(inner, 1)) x[i] = ONES ? T(1) : T(*at.a), y[i] = *at.b;
#pragma unroll
            for (int i = 0; i < DEPTH; i++) chain = multiply_add(x[i], y[i], chain);
        }
#pragma unroll 4
        for (; k < stop; k++, at.move(inner, 1)) chain = multiply_add(ONES ? T(1) : T(*at.a), T(*at.b), chain);
        total += chain;
    }
    *at.out = total;
}
#endif

// `first` is the number of this launch's first tile, and `tiles` counts those of all launches.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) product(
    T* out, const A* a, const B* b, Size first, Size tiles, Size span, AXIS(rows), AXIS(inner), AXIS(columns),
    AXIS(parts), AXIS(batch0), AXIS(batch1), AXIS(batch2), AXIS(batch3)) {
    Size number = first + (TILED ? blockIdx.x : Size(blockIdx.x) * THREADS + threadIdx.x);
    if (number >= tiles) return;
    const Size column = take(number, (columns_size + COLUMNS - 1) / COLUMNS) * COLUMNS;
    const Size row = take(number, (rows_size + ROWS - 1) / ROWS) * ROWS, part = take(number, parts_size);
    Operands at{out, a, b};
    at.move(GATHER(columns), column), at.move(GATHER(rows), row), at.move(GATHER(parts), part);
    const Axis batch[] = {GATHER(batch0), GATHER(batch1), GATHER(batch2), GATHER(batch3)};
#pragma unroll
    for (int axis = 0; axis < 4; axis++) at.move(batch[axis], take(number, batch[axis].size));
    multiply(
        at, GATHER(rows), GATHER(inner), GATHER(columns), min(rows_size - row, Size(ROWS)),
        min(columns_size - column, Size(COLUMNS)), min(inner_size - part * span, span));
}
