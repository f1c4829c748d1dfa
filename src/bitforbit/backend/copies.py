"""The two copies of a layer's cache, on our own threads.

After an operation on a CPU, PyTorch's threads spin for milliseconds, on the cores that our kernels need next.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from bitforbit.core import pool

_THREAD_BYTES = 1 << 20
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat` of floats of one type on the CPU, along an axis other than the first."""
    parts = [x for x in tensors if x.shape != (0,)]
    shape = list(parts[0].shape)
    shape[dim] = sum(x.shape[dim] for x in parts)
    out = parts[0].new_empty(shape)
    to, *sources = map(_bits, (out, *parts))
    _in_shares(out, lambda rows: np.concatenate([each[rows] for each in sources], dim, out=to[rows]))
    return out


def rows_of(matrix: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`matrix[index]`, for indices that are in range."""
    if matrix.is_cuda:
        return matrix.index_select(0, index)
    out = matrix.new_empty(len(index), matrix.shape[1])
    to, source, chosen = map(_bits, (out, matrix, index))
    _in_shares(out, lambda rows: source.take(chosen[rows], 0, to[rows], "clip"))
    return out


def _bits(x: torch.Tensor) -> np.ndarray:
    return x.view(_BITS[x.element_size()]).numpy()


def _in_shares(out: torch.Tensor, copy: Callable[[slice], object]) -> None:
    rows = out.shape[0]
    if (count := min(torch.get_num_threads(), rows, out.nbytes // _THREAD_BYTES)) <= 1:
        copy(slice(None))
    else:
        pool.for_each(lambda n: copy(slice(n * rows // count, (n + 1) * rows // count)), count, count)
