"""All floating-point arithmetic on points and planes, written once for every device.

Each program takes groups of float64 and gives float64. Whole numbers travel as exact floats.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, floor, maximum, minimum, sqrt, where
from bitforbit.rig.backends import constants
from bitforbit.rig.backends.constants import AXIS_BITS, CELL_BITS, MIDDLE, MOMENTS, PLANE, RESIDUAL, SEGMENT
from bitforbit.rig.geometry.se3 import Parts, add, cross, dot, inverse, product, rotated, scaled, subtract

_CELL = float(1 << CELL_BITS)
_EDGE_ON = 0.017  # The sine of a degree.
_AXIS_ALIGNED = 0.97  # The cosine of 14 degrees.
_MIN_TILT = 1e-4  # The normal's least variance, in squared radians: no surface is flatter.


class PassParams(NamedTuple):
    """The parameters that all points of one pass share."""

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


# Sizes of the programs' groups, and indices into them.
PASS_PARAMS, OFFSET = 19, 12
LOCATED, RULES, VOXEL = 15, 4, 10
ROW, ROW_WEIGHT = 23, 16  # The arguments of `rig.linearize`, side by side.
REFIT, SLAB, NORMAL_AXIS, FITTED = PLANE, PLANE + 1, PLANE + 6, PLANE + 7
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
    elapsed, duration = time - segment[0], segment[1]
    clamped = maximum(minimum(elapsed, duration), 0.0)
    half = scaled(segment[12:15], 0.5 * clamped)
    square = dot(half, half)
    attitude = product(segment[2:6], [*scaled(half, _series(square, 1)), _series(square, 0)])
    return attitude, add(segment[6:9], scaled(segment[9:12], clamped)), (elapsed >= 0) & (elapsed <= duration)


def _interpolate(segment: Parts, time: Parts) -> Parts:
    attitude, position, covered = _pose(segment, time[0])
    return [*position, *attitude, _one_if(covered)]


def _within(point: Parts, reach_m: Expr) -> Expr:
    return (abs(point[0]) < reach_m) & (abs(point[1]) < reach_m) & (abs(point[2]) < reach_m)


def _valid_return(point: Parts, reach_m: Expr) -> tuple[Parts, Expr]:
    """Return the point and whether it is a valid return. An invalid one becomes zeros, to keep NaN out."""
    valid = _within(point[:3], reach_m) & (dot(point[:3], point[:3]) > 0)
    return [where(valid, value, 0.0) for value in point[:3]], valid


def _robust_fit(residual: Expr, plane: Parts, scale_m: Expr) -> Expr:
    """Return 1 minus the Geman-McClure cost: 1 on the plane, and 0 far from it or without one."""
    ratio = plane[4] * residual / scale_m
    return where(plane[4] > 0, 1 / (1 + ratio * ratio), 0.0)


def _point_velocity(attitude: Parts, velocity: Parts, rate: Parts, in_source: Parts) -> Parts:
    """Return the world velocity of a point fixed to the source, along the source's axes."""
    return add(rotated(inverse(attitude), velocity), cross(rate, in_source))


def _jacobian(normal: Parts, attitude: Parts, arm: Parts, motion: Parts) -> list[Expr]:
    local_normal = rotated(inverse(attitude), normal)
    return [*local_normal, *cross(arm, local_normal), dot(local_normal, motion)]


def _to_world(segment: Parts, time: Expr, point: Parts, moving: bool) -> tuple[Parts, Parts, Parts, Any]:
    """Return a point's world position, the attitude, its velocity, and whether its time is covered.

    For a rig at rest both branches give the same values, but for the signs of zeros.
    """
    if not moving:
        return point, segment[2:6], segment[9:12], True
    attitude, position, covered = _pose(segment, time)
    motion = _point_velocity(attitude, segment[9:12], segment[12:15], point)
    return add(rotated(attitude, point), position), attitude, motion, covered


def _quantize(cell: Parts, point: Parts, segment: Parts, *, moving: bool = True) -> Parts:
    """Convert a source point (x, y, z, time) to quanta of the finest level; zeros if it is unusable."""
    reach_m = cell[0] * constants.REACH_CELLS
    in_sensor, valid = _valid_return(point, reach_m)
    world, _, _, covered = _to_world(segment, point[3], in_sensor, moving)
    usable, per_metre = valid & covered & _within(world, reach_m), _CELL / cell[0]
    return [where(usable, floor(value * per_metre) + MIDDLE * _CELL, 0.0) for value in world]


def _locate(params: Parts, point: Parts, segment: Parts, plane: Parts, *, moving: bool = True) -> Parts:
    """Return a target point's vertex key (0 if unusable), its geometry, and its fit to its last plane."""
    shared = PassParams(params[:12], *params[12:])
    in_sensor, valid = _valid_return(point, shared.reach_m)
    arm = [dot(shared.mount[row : row + 3], in_sensor) for row in (0, 4, 8)]
    world, attitude, motion, covered = _to_world(segment, point[3], add(arm, shared.mount[3::4]), moving)
    vertex = [floor(value * (1 / shared.cell_m) + 0.5) + shared.middle for value in world]
    key = dot(vertex, [1.0, float(1 << AXIS_BITS), float(1 << 2 * AXIS_BITS)])
    usable = valid & covered & _within(world, shared.reach_m)
    before = _robust_fit(dot(plane[:3], world) - plane[3], plane, shared.last_scale_m)
    return [where(usable, key, 0.0), *world, *attitude, *arm, *motion, before]


def _quantize_at_rest(**groups: Parts) -> Parts:
    return _quantize(**groups, moving=False)


def _locate_at_rest(**groups: Parts) -> Parts:
    return _locate(**groups, moving=False)


def _weigh(params: Parts, located: Parts, plane: Parts) -> Parts:
    """Return the factors that `constants` lists. Rotations are about the target's origin."""
    shared = PassParams(params[:12], *params[12:])
    key, world, attitude, arm, motion = located[0], located[1:4], located[4:8], located[8:11], located[11:14]
    residual = dot(plane[:3], world) - plane[3]
    fit = _robust_fit(residual, plane, shared.scale_m)
    sqrt_weight, matched = plane[4] * fit, plane[4] > 0
    inlier = matched & (abs(residual) <= shared.gate_m)
    normal_sigma = sqrt_weight * plane[5]
    return [
        *scaled([*_jacobian(plane[:3], attitude, arm, motion), residual], sqrt_weight),
        normal_sigma,
        *scaled([*arm, *motion, *cross(arm, motion), dot(motion, motion)], normal_sigma),
        *(located[14], fit, fit * fit, _one_if(key > 0), _one_if(matched), _one_if(inlier)),
        where(inlier, residual, 0.0),
    ]


def _linearize(mount: Parts, row: Parts) -> Parts:
    """The seven columns for a correction on the left of the mount, then the residual."""
    point, centre, normal, position, quaternion = row[:3], row[3:6], row[6:9], row[9:12], row[12:16]
    attitude = scaled(quaternion, 1 / sqrt(dot(quaternion, quaternion)))
    in_source = [dot(mount[at : at + 3], point) + mount[at + 3] for at in (0, 4, 8)]
    residual = dot(normal, add(rotated(attitude, in_source), subtract(position, centre)))
    motion = _point_velocity(attitude, row[17:20], row[20:23], in_source)
    return scaled([*_jacobian(normal, attitude, in_source, motion), residual], row[ROW_WEIGHT])


def _added(sums: Parts, factors: Parts, pairs: list[tuple[int, int]]) -> Parts:
    return [total + factors[a] * factors[b] for total, (a, b) in zip(sums, pairs, strict=True)]


def _add_point(params: Parts, located: Parts, plane: Parts, sums: Parts) -> Parts:
    """Return the sums with a point's terms added, then its share of the gradient in fixed point."""
    factors = _weigh(params, located, plane)
    return [
        *_added(sums, factors, constants.PAIRS),
        *(factor * factors[RESIDUAL] * constants.SCORE_SCALE for factor in factors[:RESIDUAL]),
    ]


def _add_row(mount: Parts, row: Parts, sums: Parts) -> Parts:
    """The sums with a row's terms added, then its columns and residual."""
    factors = _linearize(mount, row)
    return [*_added(sums, factors, constants.NORMAL_PAIRS), *factors]


def _symmetric(xx: Any, xy: Any, xz: Any, yy: Any, yz: Any, zz: Any) -> list[Parts]:
    return [[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]


def _smallest_eigenvector(covariance: list[Parts]) -> tuple[Parts, Expr, Expr]:
    """Return a covariance's smallest eigenvector, its eigenvalue and the next eigenvalue.

    That is the adjugate's largest eigenvector. For a plane, the adjugate's ninth power leaves 1e-9 of the
    others.
    """
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = covariance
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
    smallest = maximum(dot(normal, [dot(row, normal) for row in covariance]), 0.0)
    rest = xx + yy + zz - smallest
    product_of_rest = minors[0] + minors[3] + minors[5] - smallest * rest
    return normal, smallest, 0.5 * (rest - sqrt(maximum(rest * rest - 4 * product_of_rest, 0.0)))


def _principal_axes(covariance: Parts) -> Parts:
    normal, smallest, second = _smallest_eigenvector(_symmetric(*covariance))
    return [*normal, smallest, second]


def _fit(rules: Parts, voxel: Parts, moments: Parts) -> Parts:
    """Fit a plane to a voxel's moments. Also return whether to refit it, and the slab of points to keep.

    `rules` are the level's cell size, the expected noise, the largest flatness and the fewest points. `voxel`
    is its lowest cell (3), its count before trimming, and its first and last viewpoints (3 each).
    """
    cell_m, noise_m, max_flatness, min_points = rules
    count, quantum_m = moments[0], cell_m * (1 / _CELL)
    share = 1 / count
    mean = scaled(moments[1:4], share)
    pairs = [(a, b) for a in range(3) for b in range(a, 3)]
    covariance = [total * share - mean[a] * mean[b] for total, (a, b) in zip(moments[4:], pairs, strict=True)]
    normal, smallest, second = _smallest_eigenvector(_symmetric(*covariance))
    noise, thickness = noise_m / quantum_m, smallest * count / (count - 3)  # `thickness` is a variance.

    centre = [(corner * _CELL + (part + 0.5)) * quantum_m for corner, part in zip(voxel, mean, strict=False)]
    # A single scanner ring is flat wherever it falls, but its plane is seen edge-on.
    rays = [subtract(centre, voxel[part : part + 3]) for part in (4, 7)]
    facing = [dot(ray, normal) * dot(ray, normal) > _EDGE_ON * _EDGE_ON * dot(ray, ray) for ray in rays]
    enough = (second > 0.02 * _CELL * _CELL) & (count >= min_points) & (count >= 0.6 * voxel[3])
    valid = enough & (smallest < max_flatness * second) & (facing[0] | facing[1])

    tilt = share / second  # The normal's variance, for unit noise.
    variance = maximum(thickness, noise * noise) * (1 + share + tilt * (_CELL * _CELL / 6))
    plane = [*normal, dot(normal, centre), noise / sqrt(variance), sqrt(thickness * tilt + _MIN_TILT)]

    refit = enough & (thickness > 2.25 * noise * noise) & (smallest < 0.6 * second)
    band = maximum(2 * sqrt(thickness), 3 * noise)
    integer_normal = [floor(part * 32768.0) for part in normal]
    slab = [*integer_normal, floor(dot(integer_normal, mean)), floor(band * 32768.0)]
    normal_axis = dot([_one_if(abs(part) > _AXIS_ALIGNED) for part in normal], [1.0, 2.0, 3.0])
    valid_plane = [where(valid, part, 0.0) for part in plane]
    return [*valid_plane, _one_if(refit), *(where(enough, part, 0.0) for part in slab), normal_axis]


def _anchor(rules: Parts, voxel: Parts, plane: Parts, column: Parts) -> Parts:
    """Move the plane to pass through the mean of the voxel's central column, where its targets will lie.

    On a curved surface the whole voxel's mean is biased to one side. It counts as half a point, for columns
    that are empty.
    """
    quantum_m, count = rules[0] * (1 / _CELL), column[0]
    total = [
        (count * (corner * _CELL + 0.5) + moment) * quantum_m
        for corner, moment in zip(voxel, column[1:], strict=False)
    ]
    return [(dot(plane[:3], total) + 0.5 * plane[3]) / (count + 0.5)]


def _traced(function: Any, **sizes: int) -> lanes.Program:
    return lanes.trace(function, **{name: (np.float64, size) for name, size in sizes.items()})


quantize = _traced(_quantize, cell=1, point=4, segment=SEGMENT)
locate = _traced(_locate, params=PASS_PARAMS, point=4, segment=SEGMENT, plane=PLANE)
quantize_at_rest = _traced(_quantize_at_rest, cell=1, point=4, segment=SEGMENT)
locate_at_rest = _traced(_locate_at_rest, params=PASS_PARAMS, point=4, segment=SEGMENT, plane=PLANE)
weigh = _traced(_weigh, params=PASS_PARAMS, located=LOCATED, plane=PLANE)
fit = _traced(_fit, rules=RULES, voxel=VOXEL, moments=MOMENTS)
anchor = _traced(_anchor, rules=RULES, voxel=VOXEL, plane=PLANE, column=4)
linearize = _traced(_linearize, mount=12, row=ROW)
add_point = _traced(_add_point, params=PASS_PARAMS, located=LOCATED, plane=PLANE, sums=len(constants.PAIRS))
add_row = _traced(_add_row, mount=12, row=ROW, sums=len(constants.NORMAL_PAIRS))
interpolate = _traced(_interpolate, segment=SEGMENT, time=1)
principal_axes = _traced(_principal_axes, covariance=6)
