"""The residuals, their central differences and the normal equations, on the CPU."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation

from bitforbit.core import pool
from bitforbit.core.sizes import ceil_div
from bitforbit.rig.geometry import se3
from bitforbit.studies.rig.published.matching import Rows

STEP = 1e-6  # of a central difference, in metres and radians
_BLOCK = 1 << 15  # rows whose temporaries stay in the cache


def corrected(mount: np.ndarray, step: np.ndarray) -> np.ndarray:
    """A left correction: a translation, then a rotation vector."""
    correction = np.eye(4)
    correction[:3, :3], correction[:3, 3] = Rotation.from_rotvec(step[3:]).as_matrix(), step[:3]
    return correction @ mount


def stencil(mount: np.ndarray) -> np.ndarray:
    """(13, 12): the upper rows of the mount a step up and a step down in each parameter, then its own."""
    steps = [sign * STEP * axis for axis in np.eye(6) for sign in (1, -1)]
    return np.array([*(corrected(mount, step) for step in steps), mount])[:, :3].reshape(13, 12)


class Lineariser:
    """A residual is linear in the mount's twelve entries, so its coefficients are worked out once.

    Every operation is in the order of linearise.cu. That parity is the design's aim, and rules out BLAS.
    """

    def __init__(self, rows: Rows, threads: int) -> None:
        self.count, self._threads = len(rows.points), threads
        self._terms = np.empty((13, self.count))

        def prepare(part: slice) -> None:
            point, centre, normal, pose = (list(array[part].T) for array in rows[:4])
            weighted = se3.scaled(normal, rows.sqrt_weights[part])
            local = se3.rotated(se3.inverse(pose[3:]), weighted)
            for axis, factor in enumerate(local):
                self._terms[4 * axis : 4 * axis + 4, part] = [*se3.scaled(point, factor), factor]
            self._terms[12, part] = se3.dot(weighted, se3.subtract(pose[:3], centre))

        self._in_blocks(prepare)

    def _in_blocks(self, work: Callable[[slice], None]) -> None:
        blocks = ceil_div(self.count, _BLOCK)
        pool.for_each(lambda block: work(slice(block * _BLOCK, (block + 1) * _BLOCK)), blocks, self._threads)

    def _at(self, entries: np.ndarray, part: slice) -> np.ndarray:
        total = self._terms[12, part].copy()
        product = np.empty_like(total)
        for term, entry in zip(self._terms[:12, part], entries, strict=True):
            total += np.multiply(term, entry, out=product)
        return total

    def residuals(self, mount: np.ndarray) -> np.ndarray:
        out = np.empty(self.count)

        def work(part: slice) -> None:
            out[part] = self._at(mount[:3].reshape(12), part)

        self._in_blocks(work)
        return out

    def linearise(self, mount: np.ndarray) -> np.ndarray:
        """(n, 7): the Jacobian, then the residual."""
        out, mounts = np.empty((self.count, 7)), stencil(mount)

        def work(part: slice) -> None:
            values = (self._at(entries, part) for entries in mounts)
            columns = [(next(values) - next(values)) / (2 * STEP) for _ in range(6)]
            out[part] = np.array([*columns, next(values)]).T

        self._in_blocks(work)
        return out


def normal_equations(linearised: np.ndarray) -> np.ndarray:
    """7 x 7 sums in row order: J^T J, bordered by J^T r and r^T r."""
    return np.einsum("ni,nj->ij", linearised, linearised)
