"""Nested arguments and results: walking through them, and freezing them into host arrays with digests."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import as_bytes, framework_of, same_bytes
from bitforbit.core.errors import Error

MAX_DEPTH = 32
MAX_LEAVES = 10_000
_NUMBERS = (bool, int, float, complex)


class NotAValue(Error):
    """Something other than arrays, numbers and text in tuples, lists, dicts and dataclasses."""


@dataclass(frozen=True)
class Leaf:
    path: str
    dtype: np.dtype
    shape: tuple[int, ...]
    digest: str  # of the bytes, with all NaNs alike

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Value:
    """It names no library or device, so equal results have equal digests wherever they were made."""

    leaves: tuple[Leaf, ...]
    constants: tuple[tuple[str, str], ...] = ()  # the path and `repr` of each None, text or empty container
    arrays: tuple[np.ndarray, ...] = field(default=(), compare=False, repr=False)  # until they are stored

    @cached_property
    def digest(self) -> str:
        leaves = [(each.path, str(each.dtype), each.shape, each.digest) for each in self.leaves]
        return hashlib.sha256(ascii((leaves, self.constants)).encode()).hexdigest()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.leaves)


def _is_numbers(value: object) -> bool:
    if type(value) is not list or not value or not isinstance(value[0], (*_NUMBERS, np.number)):
        return False
    return all(type(each) is type(value[0]) for each in value)


def mapped(value: Any, change: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """The same nesting around `change(path, leaf)`. A list of numbers of one type is one leaf."""
    if depth > MAX_DEPTH:
        raise NotAValue(f"{path[:40]}... is nested more than {MAX_DEPTH} deep. Flatten it.")

    def inner(each: Any, step: str) -> Any:
        return mapped(each, change, path + step, depth + 1)

    if isinstance(value, Mapping) and value:
        changed = {key: inner(value[key], f"[{key!r}]") for key in sorted(value, key=repr)}
        return {key: changed[key] for key in value}
    if isinstance(value, tuple | list) and value and not _is_numbers(value):
        items = [inner(each, f"[{i}]") for i, each in enumerate(value)]
        if isinstance(value, list):
            return items
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for name in sorted(each.name for each in dataclasses.fields(value)):
            object.__setattr__(twin, name, inner(getattr(value, name), f"[{name!r}]"))
        return twin
    return change(path, value)


def digest_of(host: np.ndarray) -> str:
    hashed = hashlib.sha256()
    for _, (some,) in floats.chunks(host):
        if floats.is_float(some.dtype):
            some = floats.parts(some)
            if (missing := np.isnan(some)).any():
                some = some.copy()
                some[missing] = np.nan
        hashed.update(as_bytes(some).data)
    return hashed.hexdigest()


def leaf_of(path: str, host: np.ndarray) -> Leaf:
    return Leaf(path, host.dtype, host.shape, digest_of(host))


def freeze(
    value: Any, root: str = "result", *, long_double: bool = False, like: Value | None = None
) -> Value:
    """Every array is copied before any is hashed, so that work which is still going on has little time.

    `like` is a value that still has its arrays. Those that come again are compared, which is quicker.
    """
    copies: list[tuple[str, np.ndarray]] = []
    constants: list[tuple[str, str]] = []

    def note(path: str, each: Any) -> None:
        if len(copies) + len(constants) >= MAX_LEAVES:
            raise NotAValue(f"{root} has more than {MAX_LEAVES:,} parts. Stack them into arrays.")
        if (framework := framework_of(each)) and framework.is_plain(each):
            host = framework.to_host(each)
        elif isinstance(each, (*_NUMBERS, np.number, np.bool_)) or _is_numbers(each):
            host = np.array(each)
        elif each is None or isinstance(each, str | bytes):
            return constants.append((path, repr(each)))
        elif isinstance(each, Mapping | tuple | list):
            return constants.append((path, "{}" if isinstance(each, Mapping) else "()"))
        else:
            kind = f"{type(each).__module__}.{type(each).__qualname__}".removeprefix("builtins.")
            raise NotAValue(
                f"{path} is a {kind}, not a plain, finished array. Return NumPy, CuPy, PyTorch or JAX "
                "arrays, numbers or text, in tuples, lists, dicts or dataclasses."
            )
        if host.dtype.hasobject:  # an integer of over 64 bits
            return constants.append((path, repr(each)))
        if host.dtype.kind in "fc" and host.real.itemsize > 8 and not long_double:
            raise NotAValue(f"{path} is a long double, whose bits differ between machines. Return float64.")
        return copies.append((path, host))

    mapped(value, note, root)
    known = {pair[0].path: pair for pair in zip(like.leaves, like.arrays, strict=True)} if like else {}

    def recognised(path: str, host: np.ndarray) -> Leaf | None:
        leaf, array = known.get(path, (None, host))
        alike = leaf and (leaf.dtype, leaf.shape) == (host.dtype, host.shape)
        return leaf if alike and same_bytes(array, host) else None

    leaves = tuple(recognised(path, host) or leaf_of(path, host) for path, host in copies)
    return Value(leaves, tuple(constants), tuple(host for _, host in copies))


def structural_difference(expected: Value, got: Value) -> str | None:
    """What differs before any element is looked at."""

    def described(value: Value) -> dict[str, str]:
        arrays = {each.path: f"{each.dtype} of shape {each.shape}" for each in value.leaves}
        return arrays | dict(value.constants)

    wanted, found = described(expected), described(got)
    if wanted.keys() != found.keys():
        return f"It returns {_listed(found)}, and the reference {_listed(wanted)}."
    for path, description in wanted.items():
        if found[path] != description:
            return f"{path} is {found[path][:200]}, and the reference's is {description[:200]}."
    return None


def _listed(parts: dict[str, str]) -> str:
    shown = [f"{path} ({description[:60]})" for path, description in list(parts.items())[:4]]
    return ", ".join(shown) + (f" and {len(parts) - 4} more" if len(parts) > 4 else "")
