"""Small dense matrices on the host. LAPACK's last bits differ between machines, and these do not."""

import numpy as np

from bitforbit.core.jit import kernel, routine


@routine
def _multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for row in range(a.shape[0]):
        for column in range(b.shape[1]):
            total = 0.0
            for inner in range(a.shape[1]):
                total += a[row, inner] * b[inner, column]
            out[row, column] = total


@kernel
def _product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    _multiply(a, b, out)


def product(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Multiply matrices from left to right, adding in a fixed order."""
    for other in others:
        out = np.empty((len(first), other.shape[1]))
        _product(np.ascontiguousarray(first), np.ascontiguousarray(other), out)
        first = out
    return first


@routine
def _whiten(metric: np.ndarray, rows: np.ndarray) -> None:
    """Fill `rows`, which starts as zeros, with a basis orthonormal under `metric`, by Gram-Schmidt."""
    for row in range(len(metric)):
        rows[row, row] = 1
        for other in range(row + 1):
            inner = 0.0
            for a in range(row + 1):
                for b in range(row + 1):
                    inner += rows[row, a] * metric[a, b] * rows[other, b]
            for a in range(row + 1):
                if other < row:
                    rows[row, a] -= inner * rows[other, a]
                else:
                    rows[row, a] /= np.sqrt(inner)


@routine
def _diagonalize(matrix: np.ndarray, rows: np.ndarray) -> None:
    """Diagonalize a symmetric matrix in place by Jacobi rotations, and apply them to `rows` too."""
    size = len(matrix)
    for _ in range(30):
        rotated = False
        for p in range(size):
            for q in range(p + 1, size):
                if not abs(matrix[p, q]) > 1e-14 * np.sqrt(abs(matrix[p, p] * matrix[q, q])) + 1e-30:
                    continue
                rotated, ratio = True, (matrix[q, q] - matrix[p, p]) / (2 * matrix[p, q])
                tangent = (1.0 if ratio >= 0 else -1.0) / (abs(ratio) + np.sqrt(1 + ratio * ratio))
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                sine = tangent * cosine
                for k in range(size):
                    a, b = matrix[k, p], matrix[k, q]
                    matrix[k, p], matrix[k, q] = cosine * a - sine * b, sine * a + cosine * b
                for k in range(size):
                    a, b = matrix[p, k], matrix[q, k]
                    matrix[p, k], matrix[q, k] = cosine * a - sine * b, sine * a + cosine * b
                    a, b = rows[p, k], rows[q, k]
                    rows[p, k], rows[q, k] = cosine * a - sine * b, sine * a + cosine * b
                matrix[p, q] = matrix[q, p] = 0
        if not rotated:
            return


@kernel
def _modes(matrix: np.ndarray, metric: np.ndarray, work: np.ndarray) -> None:
    inner, rows, half = work[0], work[1], work[2]
    _whiten(metric, rows)
    _multiply(rows, matrix, half)
    _multiply(half, rows.T, inner)
    _diagonalize(inner, rows)


def modes(matrix: np.ndarray, metric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve the generalized eigenproblem `matrix v = value metric v`.

    Returns the eigenvalues in increasing order, and the eigenvectors as rows of unit length under the metric.
    """
    work = np.zeros((3, *matrix.shape))
    _modes(np.ascontiguousarray(matrix), np.ascontiguousarray(metric), work)
    values = work[0].diagonal()
    order = values.argsort(kind="stable")
    return values[order], work[1].take(order, 0)


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive definite matrix."""
    rows = modes(np.zeros_like(matrix), matrix)[1]
    return product(rows.T, rows)
