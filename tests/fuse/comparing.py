"""Runs a function under NumPy and under the fuser on copies of the same memory, and compares every bit."""

import ctypes
import mmap

import numpy as np

from bitforbit import fuse
from bitforbit.core import arrays


def fenced(raw, at_end):
    """A copy of bytes that touches an unreadable page, so that a stray access crashes."""
    page = mmap.PAGESIZE
    inner = -(-raw.size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(page), 0
        )
    start = page + (inner - raw.size if at_end else 0)
    copy = whole[start : start + raw.size]
    copy[...] = raw
    return copy


def _owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def moved(arguments, device, at_end=True):
    """Copies that overlap as the arguments do, and the bytes that they lie in."""
    memory, copies = {}, []
    for argument in arguments:
        if not isinstance(argument, np.ndarray):
            copies.append(argument)
            continue
        owner = _owner(argument)
        low, high = np.lib.array_utils.byte_bounds(owner)
        if id(owner) not in memory:
            raw = np.frombuffer(ctypes.string_at(low, high - low), np.uint8)
            memory[id(owner)] = (
                _upload(raw, device) if device in ("cupy", "torch-cuda") else fenced(raw, at_end)
            )
        copies.append(
            _view(memory[id(owner)], argument, argument.ctypes.data - low if argument.size else 0, device)
        )
    return copies, list(memory.values())


def _upload(raw, device):
    if device == "cupy":
        import cupy

        return cupy.asarray(raw)
    import torch

    return torch.from_numpy(raw.copy()).cuda()


def _view(raw, like, offset, device):
    if device == "cupy":
        import cupy

        return cupy.ndarray(like.shape, like.dtype, raw.data + offset if offset else raw.data, like.strides)
    if device.startswith("torch"):
        import torch

        flat = torch.as_tensor(raw).view(getattr(torch, like.dtype.name))
        return flat.as_strided(
            like.shape, [stride // like.itemsize for stride in like.strides], offset // like.itemsize
        )
    return np.ndarray(like.shape, like.dtype, raw, offset, like.strides if like.size else None)


def on_host(value):
    if isinstance(value, tuple | list):
        return [on_host(item) for item in value]
    library = arrays.library_of(value)
    return library.download(value) if library else value


def assert_same(got, expected, where="result"):
    """Shape, type and bits; any NaN equals any other."""
    if isinstance(expected, tuple | list):
        assert len(got) == len(expected), where
        for number, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{where}[{number}]")
        return
    if not isinstance(expected, np.ndarray | np.generic):
        assert (type(got), repr(got)) == (type(expected), repr(expected)), where
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
    if got.dtype.kind == "c":
        got, expected = (np.stack([array.real, array.imag]) for array in (got, expected))
    bits = f"u{got.itemsize}"
    wrong = (got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected))
    first = tuple(np.argwhere(wrong)[0].tolist()) if wrong.any() else None
    assert first is None, f"{where}: {wrong.sum()} differ; at {first}, {got[first]!r} for {expected[first]!r}"


def outcome(function, arguments, device, at_end=True):
    """The result, the arguments afterwards, and all the memory that they lie in."""
    copies, memory = moved(arguments, device, at_end)
    with np.errstate(all="ignore"):
        result = function(*copies)
    return on_host(result), on_host(copies), on_host(memory)


def check(device, function, *arguments, oracle=None, at_end=True):
    """The fused function does to its arguments what `oracle`, or else the function itself, does."""
    fast = function if isinstance(function, fuse.Fused) else fuse.jit(function)
    expected = outcome(oracle or fast.__wrapped__, arguments, "cpu")
    got = outcome(fast.reference if device == "reference" else fast, arguments, device, at_end)
    assert_same(got[0], expected[0])
    assert_same(got[1], expected[1], "arguments")
    # Bytes between an argument's elements stay, too.
    untouched = [outcome(lambda *_: None, arguments, "cpu")[2], _covered(arguments)]
    for after, before, covered in zip(got[2], *untouched, strict=True):
        assert np.array_equal(after[~covered], before[~covered]), "memory outside the arguments changed"
    return fast


def _covered(arguments):
    copies, memory = moved(arguments, "cpu")
    for raw in memory:
        raw[...] = 0
    for copy in copies:
        if isinstance(copy, np.ndarray):
            copy.view(f"V{copy.itemsize}")[...] = b"\xff" * copy.itemsize
    return [raw != 0 for raw in memory]
