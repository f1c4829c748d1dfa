"""Isoneutral mixing: an ocean model's diffusion tensor, from the slopes of the surfaces of equal density.

Fields are (X, Y, Z), and the last level is at the sea's surface. A triad is one cell with a horizontal and a
vertical difference beside it. Each face has four in each direction, numbered by p across and r upward.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

__all__ = ["mix", "random_inputs", "stratified_inputs"]

Pair = tuple[ndarray, ndarray]  # of temperature and of salinity

CRITICAL_SLOPE = 1e-3
TAPER_WIDTH = 1e-3
MIN_DIFFUSIVITY = 50.0


def density_derivatives(temp: ndarray, zt: ndarray, maskT: ndarray) -> Pair:
    expansion = 1e-5 * (temp - 9.85) + 1.67e-4 * (1 + 1.1e-8 * 9.81 * 1024 * np.abs(zt))
    return -maskT * 1024 * expansion, 0.79872 * maskT


def differences(
    field: ndarray, masks: tuple[ndarray, ndarray, ndarray], dx: ndarray, dy: ndarray, dz: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    maskU, maskV, maskW = masks
    along_x, along_y, along_z = np.zeros_like(maskU), np.zeros_like(maskV), np.zeros_like(maskW)
    along_x[:-1] = maskU[:-1] * (field[1:] - field[:-1]) / dx[:-1]
    along_y[:, :-1] = maskV[:, :-1] * (field[:, 1:] - field[:, :-1]) / dy[:-1, np.newaxis]
    along_z[:, :, :-1] = maskW[:, :, :-1] * (field[:, :, 1:] - field[:, :, :-1]) / dz[:-1]
    return along_x, along_y, along_z


def gradient(derivatives: Pair, cell: tuple[slice, ...], difference: Pair, at: tuple[slice, ...]) -> ndarray:
    """The gradient of density along one axis."""
    return derivatives[0][cell] * difference[0][at] + derivatives[1][cell] * difference[1][at]


def slope_and_taper(horizontal: ndarray, vertical: ndarray) -> tuple[ndarray, ndarray]:
    slope = -horizontal / (np.minimum(0.0, vertical) - 1e-20)
    return slope, 0.5 * (1 + np.tanh((CRITICAL_SLOPE - np.abs(slope)) / TAPER_WIDTH))


def side_face(
    sides: tuple[tuple[slice, slice], tuple[slice, slice]],
    derivatives: Pair, horizontal: Pair, vertical: Pair,
    mask: ndarray, dzt: ndarray, dzw: ndarray, K_iso: ndarray, K: ndarray, Ai: ndarray,
) -> None:  # fmt: skip
    """The east or the north face. `sides` are the columns before it and behind it."""
    face, levels = sides[0], K.shape[2]
    before, behind = K_iso[sides[0]], K_iso[sides[1]]
    mean = np.zeros_like(before)
    mean[:, :, 1:] = 0.25 * (before[:, :, 1:] + before[:, :, :-1] + behind[:, :, 1:] + behind[:, :, :-1])
    mean[:, :, 0] = 0.5 * (before[:, :, 0] + behind[:, :, 0])

    total = np.zeros_like(mean)
    for r in range(2):
        k, k_vertical = slice(1 - r, levels), slice(0, levels - 1 + r)  # Nothing lies below level 0.
        here = (*face, k)
        for p in range(2):
            cell = (*sides[p], k)
            slope, taper = slope_and_taper(
                gradient(derivatives, cell, horizontal, here),
                gradient(derivatives, cell, vertical, (*sides[p], k_vertical)),
            )
            diffusivity = np.maximum(MIN_DIFFUSIVITY, mean[:, :, k] * taper)
            total[:, :, k] += dzw[k_vertical] * mask[here] * diffusivity
            Ai[face[0], face[1], k, p, r] = taper * slope * mask[here]
    K[face] = total / (4 * dzt)


def mix(
    maskT: ndarray, maskU: ndarray, maskV: ndarray, maskW: ndarray,
    dxt: ndarray, dxu: ndarray, dyt: ndarray, dyu: ndarray, dzt: ndarray, dzw: ndarray,
    cost: ndarray, cosu: ndarray, zt: ndarray, temp: ndarray, salt: ndarray, K_iso: ndarray,
    K_11: ndarray, K_22: ndarray, K_33: ndarray,
    Ai_ez: ndarray, Ai_nz: ndarray, Ai_bx: ndarray, Ai_by: ndarray,
) -> None:  # fmt: skip
    """Compute the isoneutral diffusion tensor into the last seven arguments, except at their edges.

    Args:
        maskT: 1 in water and 0 on land, at each cell's centre, (X, Y, Z).
        maskU: The same at its east face.
        maskV: The same at its north face.
        maskW: The same at its top face.
        dxt: The cells' widths along x in m, (X,).
        dxu: The distances between their centres in m, (X,).
        dyt: The cells' widths along y in m, (Y,).
        dyu: The distances between their centres in m, (Y,).
        dzt: The levels' thicknesses in m, (Z,).
        dzw: The distances between their centres in m, (Z,).
        cost: The cosine of the latitude at the cells' centres, (Y,).
        cosu: The same at their north faces, (Y,).
        zt: The levels' heights in m, negative under water, (Z,).
        temp: Temperature in degrees Celsius, (X, Y, Z, 3). Only the first time level is read.
        salt: Salinity in g/kg, likewise.
        K_iso: The isoneutral diffusivity in m^2/s, (X, Y, Z).
        K_11: Receives the tensor's xx component in m^2/s, (X, Y, Z).
        K_22: Receives its yy component.
        K_33: Receives its zz component.
        Ai_ez: Receives the tapered slopes of the east face's triads, (X, Y, Z, 2, 2).
        Ai_nz: Receives those of the north face.
        Ai_bx: Receives those of the top face along x.
        Ai_by: Receives those of the top face along y.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import isoneutral
        >>> ocean = isoneutral.stratified_inputs(np.random.default_rng(0), (9, 8, 5))
        >>> isoneutral.mix(*ocean)
        >>> bool(ocean.K_11[2:-2, 2:-2].min() >= 0)
        True
    """
    temp, salt = temp[..., 0], salt[..., 0]
    derivatives = density_derivatives(temp, zt, maskT)
    masks, dx = (maskU, maskV, maskW), dxu[:, np.newaxis, np.newaxis] * cost[:, np.newaxis]
    dTdx, dTdy, dTdz = differences(temp, masks, dx, dyu, dzw)
    dSdx, dSdy, dSdz = differences(salt, masks, dx, dyu, dzw)
    along_x, along_y, along_z = (dTdx, dSdx), (dTdy, dSdy), (dTdz, dSdz)

    inner, before, behind = slice(2, -2), slice(1, -2), slice(2, -1)
    east, north = ((before, inner), (behind, inner)), ((inner, before), (inner, behind))
    side_face(east, derivatives, along_x, along_z, maskU, dzt, dzw, K_iso, K_11, Ai_ez)
    side_face(north, derivatives, along_y, along_z, maskV, dzt, dzw, K_iso, K_22, Ai_nz)

    top = (inner, inner, slice(0, -1))
    total_x, total_y = np.zeros_like(K_33[top]), np.zeros_like(K_33[top])
    for r in range(2):
        k = slice(r, K_33.shape[2] - 1 + r)
        cell = (inner, inner, k)
        vertical = gradient(derivatives, cell, along_z, top)
        for p in range(2):
            shifted = slice(1 + p, -3 + p)

            slope, taper = slope_and_taper(
                gradient(derivatives, cell, along_x, (shifted, inner, k)), vertical
            )
            total_x += dxu[shifted, np.newaxis, np.newaxis] * K_iso[top] * taper * slope**2 * maskW[top]
            Ai_bx[2:-2, 2:-2, :-1, p, r] = taper * slope * maskW[top]

            slope, taper = slope_and_taper(
                gradient(derivatives, cell, along_y, (inner, shifted, k)), vertical
            )
            total_y += (cosu * dyu)[shifted, np.newaxis] * K_iso[top] * taper * slope**2 * maskW[top]
            Ai_by[2:-2, 2:-2, :-1, p, r] = taper * slope * maskW[top]

    width_x, width_y = 4 * dxt[2:-2, np.newaxis, np.newaxis], (4 * dyt * cost)[2:-2, np.newaxis]
    K_33[top] = total_x / width_x + total_y / width_y
    K_33[2:-2, 2:-2, -1] = 0


class Ocean(NamedTuple):
    """The arguments of `mix`, all float64."""

    maskT: ndarray  # (X, Y, Z): 1 in water, 0 on land
    maskU: ndarray
    maskV: ndarray
    maskW: ndarray
    dxt: ndarray  # (X,)
    dxu: ndarray
    dyt: ndarray  # (Y,)
    dyu: ndarray
    dzt: ndarray  # (Z,)
    dzw: ndarray
    cost: ndarray  # (Y,)
    cosu: ndarray
    zt: ndarray  # (Z,)
    temp: ndarray  # (X, Y, Z, 3 time levels)
    salt: ndarray
    K_iso: ndarray  # (X, Y, Z)
    K_11: ndarray
    K_22: ndarray
    K_33: ndarray
    Ai_ez: ndarray  # (X, Y, Z, 2, 2)
    Ai_nz: ndarray
    Ai_bx: ndarray
    Ai_by: ndarray


UPDATED = tuple(range(Ocean._fields.index("K_11"), len(Ocean._fields)))


def random_inputs(rng: np.random.Generator, shape: tuple[int, ...]) -> Ocean:
    """Draw arguments for `mix`: masks of 80% ones, and standard normal numbers.

    Nearly every slope is then steep, and tapers to zero.

    Args:
        rng: The source of random numbers.
        shape: The number of cells, (X, Y, Z).

    Returns:
        A named tuple of the 23 arguments, in float64.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import isoneutral
        >>> ocean = isoneutral.random_inputs(np.random.default_rng(0), (9, 8, 5))
        >>> ocean.temp.shape
        (9, 8, 5, 3)
    """
    x, y, z = shape
    masks = [(rng.random(shape) < 0.8).astype(np.float64) for _ in range(4)]
    spacings = [(n,) for n in (x, x, y, y, z, z, y, y, z)]
    fields = [(*shape, 3)] * 2 + [shape] * 4 + [(*shape, 2, 2)] * 4
    return Ocean(*masks, *(rng.standard_normal(size) for size in [*spacings, *fields]))


def stratified_inputs(rng: np.random.Generator, shape: tuple[int, ...]) -> Ocean:
    """Draw arguments for `mix`: a synthetic sea, warm and fresh at the top.

    Its slopes lie about the critical one.

    Args:
        rng: The source of random numbers.
        shape: The number of cells, (X, Y, Z).

    Returns:
        A named tuple of the 23 arguments, in float64.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import isoneutral
        >>> ocean = isoneutral.stratified_inputs(np.random.default_rng(0), (9, 8, 5))
        >>> ocean.temp.shape
        (9, 8, 5, 3)
    """
    x, y, z = shape
    floor = np.where(rng.random((x, y)) < 0.2, rng.integers(0, z + 1, (x, y)), 0)
    maskT = (np.arange(z) >= floor[:, :, np.newaxis]).astype(np.float64)
    maskU, maskV, maskW = (maskT * np.roll(maskT, -1, axis) for axis in range(3))
    dxt, dxu, dyt, dyu = (rng.uniform(0.9e4, 1.1e4, n) for n in (x, x, y, y))  # metres
    dzt, dzw = rng.uniform(45, 55, (2, z))
    cost, cosu = rng.uniform(0.7, 1, (2, y))
    zt = np.cumsum(dzt) - dzt / 2 - dzt.sum()
    # Cells 10 km apart differ by about 0.1 K, and levels 50 m apart by 0.5 K.
    temp = 25 + 0.01 * zt[:, np.newaxis] + 0.07 * rng.standard_normal((*shape, 3))
    salt = 34 - 0.0005 * zt[:, np.newaxis] + 0.005 * rng.standard_normal((*shape, 3))
    K_iso = rng.uniform(100, 1000, shape)
    stale = [rng.standard_normal(size) for size in [shape] * 3 + [(*shape, 2, 2)] * 4]
    return Ocean(
        maskT, maskU, maskV, maskW, dxt, dxu, dyt, dyu, dzt, dzw, cost, cosu, zt, temp, salt, K_iso, *stale
    )
