"""Planes, fitted when a target point first asks for them, and kept for its neighbours."""

from typing import NamedTuple

import numpy as np

from bitforbit.core import machine
from bitforbit.core.jit import inlined, routine
from bitforbit.rig.backends import point_to_plane
from bitforbit.rig.backends.constants import AXIS_BITS, AXIS_MASK, CELL_BITS, LANES, MIDDLE, ONES, PLANE
from bitforbit.rig.backends.cpu import voxel_map
from bitforbit.rig.backends.cpu.rows import over_rows
from bitforbit.rig.backends.cpu.voxel_map import EACH_AXIS, Map
from bitforbit.rig.backends.point_to_plane import FITTED, NORMAL_AXIS, REFIT, SLAB, WEIGHT
from bitforbit.rig.backends.voxel_hash import hash_below

_fit, _anchor = over_rows(point_to_plane.fit, 1), over_rows(point_to_plane.anchor, 1)
_PROBES = 4
CACHE_WORDS = 2 + PLANE  # A claim, a key and a plane: one cache line.


class Scratch(NamedTuple):
    """One thread's working arrays for fitting planes."""

    runs: np.ndarray
    near: np.ndarray  # the voxel's records
    voxel: np.ndarray
    moments: np.ndarray
    fitted: np.ndarray


class Planes(NamedTuple):
    """The map, the fitting rules and the plane cache of one stage."""

    map: Map
    segments: np.ndarray
    rules: np.ndarray
    cache: np.ndarray  # (slots, CACHE_WORDS) int64, shared by the threads. A slot is written once.
    cached: np.ndarray  # the same memory as float64
    first: int
    last: int
    trims: int
    view_shift: int
    max_records: int  # records in a cell


@inlined
def _height(record: int, fitted: np.ndarray) -> np.uint64:
    """Return the height above the slab's lower face. Unsigned, one comparison tests both faces."""
    a, b, c = np.int32(fitted[SLAB]), np.int32(fitted[SLAB + 1]), np.int32(fitted[SLAB + 2])
    height = a * (record & 0xFFFF) + b * (record >> 16 & 0xFFFF) + c * (record >> 32 & 0xFFFF)
    return np.uint64(height - np.int64(fitted[SLAB + 3] - fitted[SLAB + 4]))


@inlined
def _sum_slab(near: np.ndarray, count: int, fitted: np.ndarray, moments: np.ndarray) -> None:
    """Sum the moments of the slab's points. They are integers, so the compiler may vectorize the sum."""
    width = np.uint64(2 * fitted[SLAB + 4])
    n = sx = sy = sz = xx = xy = xz = yy = yz = zz = 0
    for at in range(count):
        inside = _height(near[np.uint64(at)], fitted) <= width
        record = near[np.uint64(at)] if inside else 0
        x, y, z = record & 0xFFFF, record >> 16 & 0xFFFF, record >> 32 & 0xFFFF
        n, sx, sy, sz = n + inside, sx + x, sy + y, sz + z
        xx, xy, xz, yy, yz, zz = xx + x * x, xy + x * y, xz + x * z, yy + y * y, yz + y * z, zz + z * z
    moments[0], moments[1], moments[2], moments[3], moments[4] = n, sx, sy, sz, xx
    moments[5], moments[6], moments[7], moments[8], moments[9] = xy, xz, yy, yz, zz


@inlined
def _sum_column(near: np.ndarray, count: int, fitted: np.ndarray, moments: np.ndarray) -> None:
    """Sum the slab's points that lie in the voxel's middle half, on every axis but the normal's."""
    width = np.uint64(2 * fitted[SLAB + 4])
    axes = (EACH_AXIS ^ 1 << 16 * np.int64(fitted[NORMAL_AXIS]) >> 16) << CELL_BITS
    n = sx = sy = sz = 0
    for at in range(count):
        record = near[np.uint64(at)]
        inside = (_height(record, fitted) <= width) & ((record ^ record << 1) & axes == axes)
        record = record if inside else 0
        x, y, z = record & 0xFFFF, record >> 16 & 0xFFFF, record >> 32 & 0xFFFF
        n, sx, sy, sz = n + inside, sx + x, sy + y, sz + z
    moments[0], moments[1], moments[2], moments[3] = n, sx, sy, sz


@inlined
def _fit_voxel(planes: Planes, level: int, vertex: int, scratch: Scratch) -> None:
    runs, near, voxel, moments, fitted = scratch
    rules = planes.rules[np.uint64(level)]
    count = voxel_map.gather(planes.map, level, vertex, rules[3], runs, near)
    for at in range(FITTED):
        fitted[at] = 0  # A slab of zeros holds every point.
    if count < rules[3]:
        return
    first, last = (0xFFFF, 0) if len(planes.segments) > 1 else (0, 0)
    for at in range(count if first else 0):
        view = near[np.uint64(at)] >> 48 & 0xFFFF
        first, last = min(first, view), max(last, view)
    for axis in range(3):
        voxel[axis] = (vertex >> axis * AXIS_BITS & AXIS_MASK) - 1 - (MIDDLE >> level)
        voxel[4 + axis] = planes.segments[np.uint64(first << planes.view_shift), 6 + axis]
        voxel[7 + axis] = planes.segments[np.uint64(last << planes.view_shift), 6 + axis]
    voxel[3], before = count, -1.0
    for _ in range(planes.trims + 1):
        _sum_slab(near, count, fitted, moments)
        if moments[0] == before:
            break
        _fit(rules, voxel, moments, fitted)
        before = moments[0]
        if not fitted[REFIT]:
            break
    if fitted[WEIGHT]:
        _sum_column(near, count, fitted, moments)
        _anchor(rules, voxel, fitted, moments, fitted[3:])


@inlined
def _home_slot(planes: Planes, key: int) -> int:
    return hash_below(key, len(planes.cache) - _PROBES)


@inlined
def _look_up(planes: Planes, level: int, vertex: int, scratch: Scratch) -> None:
    """Fetch or fit a plane. It depends on its key alone, so any thread may fit it, even twice."""
    cache, cached, fitted, key = planes.cache, planes.cached, scratch.fitted, vertex | level << 3 * AXIS_BITS
    home, slot = _home_slot(planes, key), 0
    for slot in range(home, home + _PROBES):
        stored_key = machine.acquire(cache, CACHE_WORDS * slot + 1)
        if stored_key == 0:
            break
        if stored_key == key:
            for at in range(PLANE):
                fitted[at] = cached[np.uint64(slot), 2 + at]
            return
    _fit_voxel(planes, level, vertex, scratch)
    if machine.fetch_add(cache, CACHE_WORDS * slot, 1) == 0:
        for at in range(PLANE):
            cached[np.uint64(slot), 2 + at] = fitted[at]
        machine.fetch_add(cache, CACHE_WORDS * slot + 1, key)


@routine
def coarser(key: int, levels: int) -> int:
    """Return the key of the nearest vertex some levels up."""
    return (key + (1 << levels >> 1) * ONES) >> levels & (AXIS_MASK >> levels) * ONES


@routine
def rematch(planes: Planes, keys: np.ndarray, matches: np.ndarray, scratch: Scratch) -> None:
    """Give a row's points the planes of their keys. `matches` holds each lane's plane, then its key."""
    for lane in range(LANES):
        if keys[lane] != matches[PLANE, lane]:
            key = np.int64(keys[lane]) | planes.first << 3 * AXIS_BITS
            machine.prefetch(planes.cache, CACHE_WORDS * _home_slot(planes, key))
    for lane in range(LANES):
        if keys[lane] == matches[PLANE, lane]:
            continue
        key, matches[PLANE, lane] = np.int64(keys[lane]), keys[lane]
        for row in range(PLANE):
            scratch.fitted[row] = 0
        for level in range(planes.first, planes.last + 1 if key else 0):
            _look_up(planes, level, coarser(key, level - planes.first), scratch)
            if scratch.fitted[WEIGHT]:
                break
        for row in range(PLANE):
            matches[row, lane] = scratch.fitted[row]
