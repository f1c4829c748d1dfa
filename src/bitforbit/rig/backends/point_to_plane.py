"""All floating-point arithmetic on points and planes, written once for every device.

Each program takes groups of float64 and gives float64. Whole numbers travel as exact floats.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, floor, maximum, minimum, sqrt, where
from bitforbit.rig.backends.constants import (
    AXIS_BITS,
    CELL_BITS,
    MIDDLE,
    MOMENTS,
    NORMAL_PAIRS,
    PAIRS,
    PLANE,
    REACH_CELLS,
    RESIDUAL,
    SCORE_SCALE,
    SEGMENT,
)
from bitforbit.rig.geometry.se3 import Parts, add, cross, dot, inverse, product, scaled, subtract, turned

_CELL = float(1 << CELL_BITS)
_EDGE_ON = 0.017  # The sine of a degree.
_UPRIGHT = 0.97  # The cosine of 14 degrees.
_LEAST_DOUBT = 1e-4  # Squared radians. No surface is trusted to be flatter than this.


class Attempt(NamedTuple):
    """What is the same for every point of a pass."""

    mount: Any  # 12: the rows of a 3 x 4
    offset_s: Any
    cell_m: Any  # of the level that the keys are for
    middle: Any  # the world's origin, in those cells
    reach_m: Any  # how far from the origin a point may lie
    last_scale_m: Any  # the robust scale of the pass before
    scale_m: Any
    gate_m: Any

    def packed(self) -> np.ndarray:
        return np.array([*self.mount, *self[1:]])


ATTEMPT, OFFSET = 19, 12
LOCATED, RULES, VOXEL = 15, 4, 10
ROW, ROW_WEIGHT = 23, 16  # The arrays of `linearizing.linearize`, side by side.
AGAIN, SLAB, UPRIGHT, FITTED = PLANE, PLANE + 1, PLANE + 6, PLANE + 7
WEIGHT = 4  # of a plane; 0 if it is not valid


def _one_if(condition: Expr) -> Expr:
    return condition.astype(np.float64)


def _series(square: Expr, first: int) -> Expr:
    """The cosine for `first` 0, and sin(x) / x for 1, to 1e-17 up to a right angle."""
    total: Any = 1 / math.factorial(20 + first)
    for power in range(18, -1, -2):
        total = 1 / math.factorial(power + first) - total * square
    return total


def _pose(segment: Parts, time: Expr) -> tuple[Parts, Parts, Expr]:
    """Linear and slerp interpolation. A time outside the segment gets its nearer end, and is not covered."""
    since, duration = time - segment[0], segment[1]
    held = maximum(minimum(since, duration), 0.0)
    half = scaled(segment[12:15], 0.5 * held)
    square = dot(half, half)
    attitude = product(segment[2:6], [*scaled(half, _series(square, 1)), _series(square, 0)])
    return attitude, add(segment[6:9], scaled(segment[9:12], held)), (since >= 0) & (since <= duration)


def _interpolate(segment: Parts, time: Parts) -> Parts:
    attitude, place, covered = _pose(segment, time[0])
    return [*place, *attitude, _one_if(covered)]


def _within(point: Parts, reach_m: Expr) -> Expr:
    return (abs(point[0]) < reach_m) & (abs(point[1]) < reach_m) & (abs(point[2]) < reach_m)


def _returned(point: Parts, reach_m: Expr) -> tuple[Parts, Expr]:
    """Whether this is a real return, and zeros if not, so that no NaN reaches a sum."""
    real = _within(point[:3], reach_m) & (dot(point[:3], point[:3]) > 0)
    return [where(real, each, 0.0) for each in point[:3]], real


def _fit_of(residual: Expr, plane: Parts, scale_m: Expr) -> Expr:
    """One less the Geman-McClure cost: 1 on the plane, and 0 far from it or without one."""
    ratio = plane[4] * residual / scale_m
    return where(plane[4] > 0, 1 / (1 + ratio * ratio), 0.0)


def _flow(attitude: Parts, velocity: Parts, rate: Parts, carried: Parts) -> Parts:
    """How fast a point that rides on the source moves through the world, along the source's axes."""
    return add(turned(inverse(attitude), velocity), cross(rate, carried))


def _columns(normal: Parts, attitude: Parts, arm: Parts, flow: Parts) -> list[Expr]:
    inner = turned(inverse(attitude), normal)
    return [*inner, *cross(arm, inner), dot(inner, flow)]


def _carried(segment: Parts, time: Expr, point: Parts, moving: bool) -> tuple[Parts, Parts, Parts, Any]:
    """Where a point on the source is, the attitude, its flow, and whether the trajectory covers the time.

    The segment of a rig at rest gives the same values either way, but for the signs of zeros.
    """
    if not moving:
        return point, segment[2:6], segment[9:12], True
    attitude, place, covered = _pose(segment, time)
    flow = _flow(attitude, segment[9:12], segment[12:15], point)
    return add(turned(attitude, point), place), attitude, flow, covered


def _quantize(cell: Parts, point: Parts, segment: Parts, *, moving: bool = True) -> Parts:
    """A source point (x, y, z, time) in quanta of the finest level; zeros if it is of no use."""
    reach_m = cell[0] * REACH_CELLS
    own, real = _returned(point, reach_m)
    world, _, _, covered = _carried(segment, point[3], own, moving)
    usable, per_metre = real & covered & _within(world, reach_m), _CELL / cell[0]
    return [where(usable, floor(each * per_metre) + MIDDLE * _CELL, 0.0) for each in world]


def _locate(attempt: Parts, point: Parts, segment: Parts, plane: Parts, *, moving: bool = True) -> Parts:
    """A target point's key (0 if it is of no use), where it is, and its fit to the plane that it had."""
    given = Attempt(attempt[:12], *attempt[12:])
    own, real = _returned(point, given.reach_m)
    arm = [dot(given.mount[row : row + 3], own) for row in (0, 4, 8)]
    world, attitude, flow, covered = _carried(segment, point[3], add(arm, given.mount[3::4]), moving)
    vertex = [floor(each * (1 / given.cell_m) + 0.5) + given.middle for each in world]
    key = dot(vertex, [1.0, float(1 << AXIS_BITS), float(1 << 2 * AXIS_BITS)])
    usable = real & covered & _within(world, given.reach_m)
    before = _fit_of(dot(plane[:3], world) - plane[3], plane, given.last_scale_m)
    return [where(usable, key, 0.0), *world, *attitude, *arm, *flow, before]


def _quantize_at_rest(**groups: Parts) -> Parts:
    return _quantize(**groups, moving=False)


def _locate_at_rest(**groups: Parts) -> Parts:
    return _locate(**groups, moving=False)


def _weigh(attempt: Parts, located: Parts, plane: Parts) -> Parts:
    """The factors of `layout`. Turns are about the target's origin, so that they leave its place alone."""
    given = Attempt(attempt[:12], *attempt[12:])
    key, world, attitude, arm, flow = located[0], located[1:4], located[4:8], located[8:11], located[11:14]
    residual = dot(plane[:3], world) - plane[3]
    fit = _fit_of(residual, plane, given.scale_m)
    root, matched = plane[4] * fit, plane[4] > 0
    inlier = matched & (abs(residual) <= given.gate_m)
    doubt = root * plane[5]
    return [
        *scaled([*_columns(plane[:3], attitude, arm, flow), residual], root),
        doubt,
        *scaled([*arm, *flow, *cross(arm, flow), dot(flow, flow)], doubt),
        *(located[14], fit, fit * fit, _one_if(key > 0), _one_if(matched), _one_if(inlier)),
        where(inlier, residual, 0.0),
    ]


def _linearize(mount: Parts, row: Parts) -> Parts:
    """The seven columns for a correction on the left of the mount, then the residual."""
    point, centre, normal, place, turn = row[:3], row[3:6], row[6:9], row[9:12], row[12:16]
    attitude = scaled(turn, 1 / sqrt(dot(turn, turn)))
    carried = [dot(mount[at : at + 3], point) + mount[at + 3] for at in (0, 4, 8)]
    residual = dot(normal, add(turned(attitude, carried), subtract(place, centre)))
    flow = _flow(attitude, row[17:20], row[20:23], carried)
    return scaled([*_columns(normal, attitude, carried, flow), residual], row[ROW_WEIGHT])


def _added(sums: Parts, factors: Parts, pairs: list[tuple[int, int]]) -> Parts:
    return [total + factors[a] * factors[b] for total, (a, b) in zip(sums, pairs, strict=True)]


def _add_point(attempt: Parts, located: Parts, plane: Parts, sums: Parts) -> Parts:
    """The sums with a point's terms added, then its share of the gradient in the scores' units."""
    factors = _weigh(attempt, located, plane)
    return [
        *_added(sums, factors, PAIRS),
        *(each * factors[RESIDUAL] * SCORE_SCALE for each in factors[:RESIDUAL]),
    ]


def _add_row(mount: Parts, row: Parts, sums: Parts) -> Parts:
    """The sums with a row's terms added, then its columns and residual."""
    factors = _linearize(mount, row)
    return [*_added(sums, factors, NORMAL_PAIRS), *factors]


def _symmetric(xx: Any, xy: Any, xz: Any, yy: Any, yz: Any, zz: Any) -> list[Parts]:
    return [[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]


def _thinnest(spread: list[Parts]) -> tuple[Parts, Expr, Expr]:
    """The least eigenvector of a covariance, its eigenvalue and the next.

    The adjugate's greatest eigenvector is the same. Its ninth power leaves 1e-9 of the others in a plane.
    """
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = spread
    minors = [yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy]
    minors += [xx * zz - xz * xz, xy * xz - xx * yz, xx * yy - xy * xy]
    adjugate = power = _symmetric(*minors)
    for _ in range(3):  # Quanta keep this below 1e140.
        power = _symmetric(*(dot(power[a], power[b]) for a in range(3) for b in range(a, 3)))
    first, second = power[0][0] >= maximum(power[1][1], power[2][2]), power[1][1] >= power[2][2]
    column = [where(first, x, where(second, y, z)) for x, y, z in zip(*power, strict=True)]
    column = scaled(column, 2.0**-200)
    normal = [dot(row, column) for row in adjugate]
    normal = scaled(normal, 1 / sqrt(dot(normal, normal)))
    least = maximum(dot(normal, [dot(row, normal) for row in spread]), 0.0)
    rest = xx + yy + zz - least
    both = minors[0] + minors[3] + minors[5] - least * rest
    return normal, least, 0.5 * (rest - sqrt(maximum(rest * rest - 4 * both, 0.0)))


def _fit(rules: Parts, voxel: Parts, moments: Parts) -> Parts:
    """A plane from the moments of a voxel's points, whether it is valid, and whether to trim it to a slab.

    `rules` are the level's cell, the expected noise, the flatness and the fewest points. `voxel` is its
    lowest cell from the world's origin (3), its count before trimming, and its first and last viewpoint.
    """
    cell_m, noise_m, flatness, fewest = rules
    count, quantum_m = moments[0], cell_m * (1 / _CELL)
    share = 1 / count
    mean = scaled(moments[1:4], share)
    pairs = [(a, b) for a in range(3) for b in range(a, 3)]
    spread = [each * share - mean[a] * mean[b] for each, (a, b) in zip(moments[4:], pairs, strict=True)]
    normal, least, second = _thinnest(_symmetric(*spread))
    noise, thickness = noise_m / quantum_m, least * count / (count - 3)  # The second is squared.

    centre = [(corner * _CELL + (each + 0.5)) * quantum_m for corner, each in zip(voxel, mean, strict=False)]
    # A single ring is flat wherever it falls, and that plane holds its rays.
    rays = [subtract(centre, voxel[at : at + 3]) for at in (4, 7)]
    faced = [dot(ray, normal) * dot(ray, normal) > _EDGE_ON * _EDGE_ON * dot(ray, ray) for ray in rays]
    wide = (second > 0.02 * _CELL * _CELL) & (count >= fewest) & (count >= 0.6 * voxel[3])
    valid = wide & (least < flatness * second) & (faced[0] | faced[1])

    tilt = share / second  # The normal's variance, for unit noise.
    variance = maximum(thickness, noise * noise) * (1 + share + tilt * (_CELL * _CELL / 6))
    plane = [*normal, dot(normal, centre), noise / sqrt(variance), sqrt(thickness * tilt + _LEAST_DOUBT)]

    again = wide & (thickness > 2.25 * noise * noise) & (least < 0.6 * second)
    band = maximum(2 * sqrt(thickness), 3 * noise)
    whole = [floor(each * 32768.0) for each in normal]
    slab = [*whole, floor(dot(whole, mean)), floor(band * 32768.0)]
    upright = dot([_one_if(abs(each) > _UPRIGHT) for each in normal], [1.0, 2.0, 3.0])
    kept = [where(valid, each, 0.0) for each in plane]
    return [*kept, _one_if(again), *(where(wide, each, 0.0) for each in slab), upright]


def _anchor(rules: Parts, voxel: Parts, plane: Parts, column: Parts) -> Parts:
    """The plane's distance, through the mean of the points that lie where its target points will.

    The whole voxel's mean would lie off a surface that bends, and always to the same side. It counts as
    half a point, for columns that hold none.
    """
    quantum_m, count = rules[0] * (1 / _CELL), column[0]
    total = [
        (count * (corner * _CELL + 0.5) + each) * quantum_m
        for corner, each in zip(voxel, column[1:], strict=False)
    ]
    return [(dot(plane[:3], total) + 0.5 * plane[3]) / (count + 0.5)]


def _traced(function: Any, **sizes: int) -> lanes.Program:
    return lanes.trace(function, **{name: (np.float64, size) for name, size in sizes.items()})


quantize = _traced(_quantize, cell=1, point=4, segment=SEGMENT)
locate = _traced(_locate, attempt=ATTEMPT, point=4, segment=SEGMENT, plane=PLANE)
quantize_at_rest = _traced(_quantize_at_rest, cell=1, point=4, segment=SEGMENT)
locate_at_rest = _traced(_locate_at_rest, attempt=ATTEMPT, point=4, segment=SEGMENT, plane=PLANE)
weigh = _traced(_weigh, attempt=ATTEMPT, located=LOCATED, plane=PLANE)
fit = _traced(_fit, rules=RULES, voxel=VOXEL, moments=MOMENTS)
anchor = _traced(_anchor, rules=RULES, voxel=VOXEL, plane=PLANE, column=4)
linearize = _traced(_linearize, mount=12, row=ROW)
add_point = _traced(_add_point, attempt=ATTEMPT, located=LOCATED, plane=PLANE, sums=len(PAIRS))
add_row = _traced(_add_row, mount=12, row=ROW, sums=len(NORMAL_PAIRS))
interpolate = _traced(_interpolate, segment=SEGMENT, time=1)
