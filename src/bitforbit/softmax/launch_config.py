"""How a launch spreads rows over a GPU. No choice here changes a bit; tools/softmax_sweep.py times them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bitforbit.core.sizes import ceil_div
from bitforbit.softmax.arithmetic import TILE, Operation
from bitforbit.softmax.geometry import Geometry

WARP = 32
WIDEST_ACCESS = 16  # bytes
PORTABLE_CLUSTER = 8
_SECTOR = 32  # bytes
_SCHEDULERS, _REGISTERS = 4, 512  # A multiprocessor's schedulers have so many registers a lane.


class Card(NamedTuple):
    multiprocessors: int
    largest_cluster: int  # 1 before Hopper
    overlaps: bool  # Whether a launch can begin before the kernel ahead of it has ended.


class Shape(NamedTuple):
    team: int = WARP  # threads that hold a tile
    teams: int = 1  # of one row, in a block
    held: int = 1  # tiles of a team
    cluster: int = 1  # blocks that hold a row
    stack: int = 1  # Rows of one tile each share a block.
    abreast: int = 1  # Interleaved rows share a warp.
    parts: int = 0  # If any, the row does not stay in registers, and so many blocks share it.
    registers: int = 0  # of a thread, at most
    mailed: bool = True  # A cluster exchanges through mailboxes, or else at barriers.
    overlap: int = 0  # 1 begins before the kernel ahead has ended, and 2 also lets the next one do so.

    @property
    def threads(self) -> int:
        return self.team * self.teams * self.stack * self.abreast

    @property
    def blocks(self) -> int:
        """That the registers of a multiprocessor hold."""
        return min(_SCHEDULERS * (_REGISTERS // self.registers) * WARP // self.threads, 16)


def chunk(rows: Geometry, per_row: bool, addresses: int) -> int:
    """The elements in one access. `addresses` has the bits of every array's."""
    size, arrays = rows.dtype.itemsize, 2 if per_row else 3
    count = min(WIDEST_ACCESS // size, rows.span)
    offsets = [addresses, rows.width * size, *(each for strides in rows.strides for each in strides[:arrays])]
    return count if rows.dense and not any(each % (count * size) for each in offsets) else 1


def with_registers(shape: Shape, operation: Operation, rows: Geometry, elements: int) -> Shape:
    """Enough for a thread's values and the compiler's temporaries, as read from its listings."""
    if not rows.dense:
        spare = 96
    elif operation.rms and shape.held == 1:
        spare = 48
    elif elements == 1 or shape.held > 1 or len(rows.sizes) > 1 or operation.terms or operation.upstream:
        spare = 32
    else:
        spare = 24
    values = shape.held * rows.span // shape.team * operation.arrays + spare + 16 * bool(shape.parts)
    words = 2.5 if rows.dtype.itemsize == 8 else 1
    return shape._replace(registers=min(255, 8 * math.ceil(words * values / 8)))


def candidates(operation: Operation, rows: Geometry, elements: int, card: Card) -> Iterator[Shape]:
    """The best first. A card may refuse a cluster that is not portable, and takes any other shape."""
    for arrangement in _arrangements(operation, rows, elements, card):
        shape = with_registers(arrangement, operation, rows, elements)._replace(overlap=2 * card.overlaps)
        if shape.abreast > 1:  # There is no other way, so at worst it spills.
            most = _SCHEDULERS * _REGISTERS * WARP // shape.threads
            yield shape._replace(registers=min(shape.registers, most))
        elif shape.blocks and shape.teams <= WARP:
            yield shape


def _arrangements(operation: Operation, rows: Geometry, elements: int, card: Card) -> Iterator[Shape]:
    span, tiles = rows.span, rows.tiles
    load = rows.rows * tiles * span / TILE / card.multiprocessors  # whole tiles for each multiprocessor
    if rows.columnar:
        team = min(WARP, max(1, span // 16))
        abreast = max(_SECTOR // rows.dtype.itemsize, WARP // team)
        if tiles == 1:
            yield Shape(team, abreast=abreast, stack=max(1, 128 // (team * abreast)))
        else:
            yield Shape(abreast=abreast, parts=_parts(ceil_div(rows.rows, abreast), tiles, card))
    elif tiles == 1:
        # A thread with more values spends less on shuffles, but a small call is over sooner with fewer.
        team = min(WARP, span // elements, max(8, span // 16) if load >= 4 else WARP)
        yield Shape(team, stack=(128 if rows.rows * team >= 128 * card.multiprocessors else WARP) // team)
    else:
        # With two tiles a warp and four warps a block, the registers hold 40 tiles and not 32. That pays
        # where arithmetic binds, and not memory.
        paired = load > (24 if operation.rms else 128 if rows.dtype.itemsize == 2 else math.inf)
        # Tiles of a block. Small blocks spread a small call, since a multiprocessor moves only 64 bytes a
        # cycle, and in a large call they fill the gaps that other clusters leave.
        each = 2 if load <= 4 and 4 < tiles <= 16 else 8 if paired or tiles <= 16 else 4
        cluster = min(card.largest_cluster, 1 << (ceil_div(tiles, each) - 1).bit_length())
        while cluster:
            for held in (2, 1) if paired and 6 * cluster < tiles <= 8 * cluster else (1, 2):
                yield Shape(teams=ceil_div(tiles, cluster * held), held=held, cluster=cluster)
            cluster //= 2
        teams = 4 if load <= 16 else 8
        yield Shape(teams=teams, parts=_parts(rows.rows, ceil_div(tiles, teams), card))


def _parts(groups: int, most: int, card: Card) -> int:
    """Enough blocks to fill the card several times. Each merges the whole row again."""
    return min(most, ceil_div(16 * card.multiprocessors, groups), 4 * card.multiprocessors)
