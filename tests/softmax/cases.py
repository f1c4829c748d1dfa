"""Synthetic inputs, ways to lay them out, and the answers in float64."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from bitforbit import softmax as family
from bitforbit.core.arrays import TORCH, library_of
from bitforbit.softmax import dispatch, reference
from bitforbit.softmax.arithmetic import COMPUTED_IN, NONE_IGNORED, OPERATIONS

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TYPES = [np.dtype(np.float32), BFLOAT16, np.dtype(np.float16), np.dtype(np.float64)]
PUBLIC = ["softmax", "log_softmax", "rms_softmax", "logsumexp", "entropy", "token_logprobs"]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def logits(shape, dtype=np.float32, seed=0, scale=4):
    """Bell-shaped, and made from integers so that every platform draws the same."""
    draws = np.random.default_rng(seed).integers(-(2**40), 2**40, (3, *shape)).sum(axis=0)
    return (draws * (scale / 2**40)).astype(COMPUTED_IN[np.dtype(dtype)]).astype(dtype)


def bits(array):
    """Equal for equal results: a NaN's sign and payload are not promised."""
    array = np.array(array)
    if array.dtype.kind != "i":
        with np.errstate(invalid="ignore"):
            array[array != array] = np.nan
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()[:16]


def to_device(array, device):
    """A NumPy array stays one on the CPU, and is a tensor on a GPU."""
    if device == "cpu":
        return array
    pytest.importorskip("torch")
    return TORCH.upload(np.ascontiguousarray(array), device)


def to_host(array):
    return library_of(array).download(array)


def public(name, x, device="cpu", tokens=0, **options):
    arguments = [tokens if isinstance(tokens, int) else to_device(tokens, device)] * (
        name == "token_logprobs"
    )
    return to_host(getattr(family, name)(to_device(x, device), *arguments, **options))


def exact(name, x, temperature=1.0):
    x = x.astype(np.float64)
    if name == "rms_softmax":
        x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5)
    if name == "entropy":
        return scipy.special.entr(scipy.special.softmax(x / temperature, axis=-1)).sum(axis=-1)
    return getattr(scipy.special, name.removeprefix("rms_"))(x / temperature, axis=-1)


class Problem:
    """Every input of an operation, the backward ones included, for a matrix of rows."""

    def __init__(self, name, dtype, rows, width):
        self.name, self.operation, real = name, OPERATIONS[name], COMPUTED_IN[np.dtype(dtype)]
        self.x, self.g = logits((rows, width), dtype, width), logits((rows, width), dtype, 1, scale=1)
        if name == "log_softmax_backward":
            self.x = -abs(self.x)
        if self.operation.exponential and not self.operation.rms:
            self.x[0, : width * 2 // 3] = -np.inf
            self.x[-1, 1::3] -= 85  # Their probabilities are subnormal in float32.
        self.temperature = (0.5 + np.arange(rows) % 7 / 5).astype(real)
        self.tokens = (np.arange(rows) * 7919 + width - 1) % width
        self.upstream, self.entropy_upstream = logits((rows,), real, 2), logits((rows,), real, 3)
        self.ignore_index = None

    def ignoring(self):
        """With every third row ignored, and NaN in it."""
        self.ignore_index, self.tokens[1::3], self.x[1::3, -1] = -100, -100, np.nan
        return self

    def expected(self):
        inputs = {"tokens": self.tokens, "g": self.g, "upstream": self.upstream}
        inputs |= {
            "entropy_upstream": self.entropy_upstream,
            "ignore_index": self.ignore_index or NONE_IGNORED,
        }
        return reference.evaluate(self.name, self.x, self.temperature, **inputs)

    def solve(self, matrix=np.asarray, per_row=np.asarray, threads=None, out=None, dtype=None):
        """`matrix` and `per_row` give an array its device and layout. The result is on the host."""
        g = matrix(self.g) if self.operation.arrays == 2 else None
        temperature, tokens, upstream = map(per_row, (self.temperature, self.tokens, self.upstream))
        given = matrix(self.x), -1, temperature, out, threads, tokens, g, upstream
        more = {
            "dtype": dtype,
            "ignore_index": self.ignore_index,
            "entropy_upstream": per_row(self.entropy_upstream),
        }
        results = dispatch.run(self.name, *given, **more)
        assert all(
            type(each) is type(given[0]) for each in (results if type(results) is tuple else [results])
        )
        return np.stack(list(map(to_host, results))) if type(results) is tuple else to_host(results)


def layouts(upload=np.array):
    """Functions that give a matrix the same values and other strides."""
    return {
        "dense": lambda x: upload(x),
        "transposed": lambda x: upload(np.ascontiguousarray(x.T)).T,
        "misaligned": lambda x: upload(np.concatenate([x[0, :1], x.ravel()]))[1:].reshape(x.shape),
        "padded": lambda x: upload(np.pad(x, [(0, 0), (8, 8)]))[:, 8:-8],
        "stepped": lambda x: upload(np.repeat(x, 2, axis=1))[:, ::2],
        "reversed": lambda x: upload(np.ascontiguousarray(x[::-1, ::-1]))[::-1, ::-1],
    }
