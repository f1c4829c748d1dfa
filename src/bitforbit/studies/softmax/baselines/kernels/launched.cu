// The variants whose phases are launches. Full-size intermediates go in `out`, which spares the cache a third array.

#define BEGIN const Tile tile = own_tile(job); const Phase phase(tile, job.phase)

// The baseline's steps. `option` is the plane to fill, and a row's kernel has one block a row.

KERNEL squares(const Job job) {
    BEGIN;
    tile.store(job.out, squared(tile.load(job.x, 0)));
}

KERNEL tile_sums(const Job job) {
    BEGIN;
    tile.publish(job.option, block_reduce<Sum>(thread_reduce<Sum>(tile.load(job.out, 0))));
}

KERNEL tile_maxima(const Job job) {
    BEGIN;
    tile.publish(TILE_MAX, block_reduce<Max>(thread_reduce<Max>(tile.load(job.x, MINUS_INFINITY))));
}

KERNEL row_scale(const Job job) {
    BEGIN;
    tile.publish(ROW_SCALE, scale_of(job, merged<Sum>(tile, TILE_SQUARES)));
}

KERNEL row_maximum(const Job job) {
    BEGIN;
    tile.publish(ROW_MAX, merged<Max>(tile, TILE_MAX));
}

KERNEL exponentiate(const Job job) {
    BEGIN;
    const Row row{__ldg(tile.stats(ROW_MAX)), __ldg(tile.stats(ROW_SCALE))};
    tile.store(job.out, own_exponentials(tile, tile.load(job.x, MINUS_INFINITY), row));
}

KERNEL row_sum(const Job job) {
    BEGIN;
    tile.publish(ROW_SUM, merged<Sum>(tile, TILE_SUM));
}

KERNEL divide_by_row(const Job job) {
    BEGIN;
    const float sum = __ldg(tile.stats(ROW_SUM));
    divide(tile, tile.load<true>(job.out, 0), sum);
}

// The fused phases. Each asks for its tile first, so that the merge runs while that arrives.

KERNEL phase_a(const Job job) {
    BEGIN;
    Values v = tile.load(job.x, 0);
    tile_statistics(tile, v);
}

template <bool stores> DEVICE void second_phase(const Tile& tile, const Values& v, Row row) {
    const Values e = own_exponentials(tile, v, row);
    if (stores) tile.store(tile.job.out, e);
    else tile.publish(ROW_MAX, row.maximum), tile.publish(ROW_SCALE, row.scale);  // for this tile's phase C
    publish_sum(tile, e);
}

template <bool stores> DEVICE void merging(const Job& job) {
    BEGIN;
    const Values v = tile.load(job.x, MINUS_INFINITY);
    second_phase<stores>(tile, v, merged_row(tile));
}

KERNEL phase_b(const Job job) { merging<false>(job); }
KERNEL phase_b_storing(const Job job) { merging<true>(job); }

KERNEL phase_c_loading(const Job job) {
    BEGIN;
    const Values e = tile.load<true>(job.out, 0);
    divide(tile, e, merged<Sum>(tile, TILE_SUM));
}

KERNEL phase_c(const Job job) {
    BEGIN;
    const Values v = tile.load(job.x, MINUS_INFINITY);
    const Row row{__ldg(tile.stats(ROW_MAX) + tile.index), __ldg(tile.stats(ROW_SCALE) + tile.index)};
    divide(tile, exponentials(v, row), merged<Sum>(tile, TILE_SUM));
}

// Each block scans its whole row in place of phase A. One block waits on memory alone, so the loop is unrolled
// to keep more loads in flight, and registers are not capped.

#define SCANNING_KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

template <class Visit> DEVICE void scan(const Tile& own, float padding, Visit visit) {
    const Job& job = own.job;
    const float* first = job.x + Tile{job, own.row, 0}.start();
    const int wide_tiles = aligned(first) ? job.columns / TILE : 0;
#pragma unroll 2
    for (int index = 0; index < wide_tiles; ++index) {
        Values v;
        EACH_QUAD v.quad[q] = __ldg((const float4*)first + (index * QUADS + q) * THREADS);
        visit(v, nullptr);
    }
#pragma unroll 1
    for (int index = wide_tiles; index < job.tiles; ++index) {
        const Tile tile{job, own.row, index};
        visit(tile.load(job.x, padding), &tile);
    }
}

DEVICE Row scanned_row(const Tile& own) {
    float maximum = MINUS_INFINITY, squares = 0;
    scan(own, 0, [&](Values v, const Tile* ragged) {
        squares += thread_reduce<Sum>(squared(v));
        if (ragged) ragged->pad(v);
        maximum = fmaxf(maximum, thread_reduce<Max>(v));
    });
    const float2 totals = block_reduce(maximum, squares);
    return {totals.x, scale_of(own.job, totals.y)};
}

template <bool stores> DEVICE void scanning(const Job& job) {
    BEGIN;
    const Row row = scanned_row(tile);
    second_phase<stores>(tile, tile.load(job.x, MINUS_INFINITY), row);
}

SCANNING_KERNEL scan_b(const Job job) { scanning<false>(job); }
SCANNING_KERNEL scan_b_storing(const Job job) { scanning<true>(job); }

SCANNING_KERNEL streaming(const Job job) {
    BEGIN;
    const Row row = scanned_row(tile);
    float sum = 0;
    scan(tile, MINUS_INFINITY, [&](const Values& v, const Tile*) {
        sum += thread_reduce<Sum>(exponentials(v, row));
    });
    const Values e = own_exponentials(tile, tile.load(job.x, MINUS_INFINITY), row);
    divide(tile, e, block_reduce<Sum>(sum));
}

// What comes before cuDNN's softmax.

KERNEL rms(const Job job) {
    BEGIN;
    tile.publish(TILE_SQUARES, block_reduce<Sum>(thread_reduce<Sum>(squared(tile.load(job.x, 0)))));
}

KERNEL scale(const Job job) {
    BEGIN;
    const Values v = tile.load(job.x, 0);
    const float factor = scale_of(job, merged<Sum>(tile, TILE_SQUARES));
    tile.record_used(USED_SCALE, factor);
    tile.store(job.spare, times(v, factor));
}
