"""Chooses how a launch spreads rows over a GPU. No choice changes a bit.

tools/softmax_sweep.py times the alternatives, and gave the thresholds here.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bitforbit.core.sizes import ceil_div
from bitforbit.softmax.arithmetic import TILE, Operation
from bitforbit.softmax.geometry import Geometry

WARP = 32
MAX_ACCESS_BYTES = 16
PORTABLE_CLUSTER = 8
_SECTOR = 32  # bytes
_SCHEDULERS, _REGISTERS = 4, 512  # Warp schedulers in a multiprocessor, and registers per lane in each.


class GpuLimits(NamedTuple):
    multiprocessors: int
    max_cluster: int  # 1 before Hopper
    overlaps: bool  # Whether a launch can begin before the kernel ahead of it has ended.


class LaunchConfig(NamedTuple):
    group_size: int = WARP  # The threads that hold one tile are a group.
    groups: int = 1  # Groups of a block that work on one row.
    tiles_per_group: int = 1
    cluster: int = 1  # Blocks that hold one row.
    rows_per_block: int = 1  # More than 1 only for rows of one tile.
    interleaved: int = 1  # Rows that share a warp, because they are interleaved in memory.
    parts: int = 0  # If not 0, the row is streamed from memory in each phase, by this many blocks.
    registers: int = 0  # The limit for a thread.
    mbarrier: bool = True  # A cluster synchronises through mbarriers, or else through cluster barriers.
    overlap: int = 0  # Programmatic dependent launch: 1 starts early, and 2 also lets the next kernel do so.

    @property
    def threads(self) -> int:
        return self.group_size * self.groups * self.rows_per_block * self.interleaved

    @property
    def blocks(self) -> int:
        """How many blocks fit in the registers of a multiprocessor."""
        return min(_SCHEDULERS * (_REGISTERS // self.registers) * WARP // self.threads, 16)


def chunk_size(rows: Geometry, per_row: bool, addresses: Sequence[int]) -> int:
    """The elements in one memory access. `addresses` are those of x, g and out."""
    sizes = rows.itemsizes[: 2 if per_row else 3]
    count, offsets = min(MAX_ACCESS_BYTES // max(sizes), rows.span), (addresses, *rows.strides)
    aligned = not any(offset[i] % (count * size) for offset in offsets for i, size in enumerate(sizes))
    return count if rows.dense and aligned and rows.width % count == 0 else 1


def with_registers(config: LaunchConfig, operation: Operation, rows: Geometry, chunk: int) -> LaunchConfig:
    """Allow registers for a thread's values and for the temporaries seen in the compiler's listings."""
    tiles = config.tiles_per_group
    if not rows.dense:
        temporaries = 96
    elif operation.per_row and config.parts and chunk > 1 and not operation.terms:
        temporaries = 16
    elif operation.rms and tiles == 1:
        temporaries = 48
    elif chunk == 1 or tiles > 1 or len(rows.sizes) > 1 or operation.terms or operation.upstream:
        temporaries = 32
    else:
        temporaries = 24
    values = tiles * rows.span // config.group_size * operation.arrays + temporaries + 16 * bool(config.parts)
    if operation.moment and not operation.per_row:  # Its results need x as well as the weights.
        values += tiles * rows.span // config.group_size
    words = 2.5 if rows.real.itemsize == 8 else 1
    return config._replace(registers=min(255, 8 * math.ceil(words * values / 8)))


def candidates(operation: Operation, rows: Geometry, chunk: int, gpu: GpuLimits) -> Iterator[LaunchConfig]:
    """Configurations, best first. A GPU may reject a cluster above the portable size, but no other."""
    for layout in _arrangements(operation, rows, chunk, gpu):
        config = with_registers(layout, operation, rows, chunk)._replace(overlap=2 * gpu.overlaps)
        if config.interleaved > 1:  # There is no alternative, so at worst it spills registers.
            limit = _SCHEDULERS * _REGISTERS * WARP // config.threads
            yield config._replace(registers=min(config.registers, limit))
        elif config.blocks and config.groups <= WARP:
            yield config


def _arrangements(operation: Operation, rows: Geometry, chunk: int, gpu: GpuLimits) -> Iterator[LaunchConfig]:
    span, tiles = rows.span, rows.tiles
    load = rows.rows * tiles * span / TILE / gpu.multiprocessors  # in tiles per multiprocessor
    if rows.interleaved:
        group_size = min(WARP, max(1, span // 16))
        config = LaunchConfig(interleaved=max(_SECTOR // rows.itemsizes[0], WARP // group_size))
        if tiles == 1:
            config = config._replace(group_size=group_size)
            yield config._replace(rows_per_block=max(1, 128 // config.threads))
        else:
            yield config._replace(parts=_parts(ceil_div(rows.rows, config.interleaved), tiles, gpu))
    elif tiles == 1:
        # A thread with more values needs fewer shuffles, but a small call ends sooner with more threads.
        group_size = min(WARP, span // chunk, max(8, span // 16) if load >= 4 else WARP)
        threads = 128 if rows.rows * group_size >= 128 * gpu.multiprocessors else WARP
        yield LaunchConfig(group_size, rows_per_block=threads // group_size)
    else:
        # With one result a row, streaming reads each element once too, and no warp waits for another.
        if operation.per_row and operation.phases == 2 and tiles > 16 and load > 64:
            yield LaunchConfig(groups=4, parts=max(ceil_div(tiles, 40), _parts(rows.rows, tiles // 4, gpu)))
        # With two tiles a warp and four warps a block, the registers hold 40 tiles and not 32. That pays
        # when the kernel is compute-bound.
        paired = load > (24 if operation.rms else 128 if max(rows.itemsizes) == 2 else math.inf)
        # A multiprocessor moves only 64 bytes a cycle, so a small call needs many small blocks. In a large
        # call they fill the gaps that other clusters leave.
        per_block = 2 if load <= 4 and 4 < tiles <= 16 else 8 if paired or tiles <= 16 else 4
        cluster = min(gpu.max_cluster, 1 << (ceil_div(tiles, per_block) - 1).bit_length())
        while cluster:
            for depth in (2, 1) if paired and 6 * cluster < tiles <= 8 * cluster else (1, 2):
                yield LaunchConfig(WARP, ceil_div(tiles, cluster * depth), depth, cluster)
            cluster //= 2
        groups = 4 if load <= 16 else 8
        yield LaunchConfig(groups=groups, parts=_parts(rows.rows, ceil_div(tiles, groups), gpu))


def _parts(row_groups: int, limit: int, gpu: GpuLimits) -> int:
    """Enough blocks to fill the GPU several times, but no more: each repeats the row's reduction."""
    return min(limit, ceil_div(16 * gpu.multiprocessors, row_groups), 4 * gpu.multiprocessors)
