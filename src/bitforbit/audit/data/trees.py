"""Nested arguments and results: traversing them, and copying them into host arrays with digests."""

import copy
import dataclasses
import hashlib
import math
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


class UnsupportedValue(Error):
    """Something other than arrays, numbers and text in tuples, lists, dicts and dataclasses."""


@dataclass(frozen=True)
class Leaf:
    """The description of one array in a nested value."""

    path: str
    dtype: np.dtype
    shape: tuple[int, ...]
    digest: str  # of the bytes, with all NaNs alike

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Value:
    """A nested value, flattened. It records no library or device, so equal results have equal digests."""

    leaves: tuple[Leaf, ...]
    constants: tuple[tuple[str, str], ...] = ()  # the path and `repr` of each None, text or empty container
    arrays: tuple[np.ndarray, ...] = field(default=(), compare=False, repr=False)  # until they are stored

    @cached_property
    def digest(self) -> str:
        leaves = [(leaf.path, str(leaf.dtype), leaf.shape, leaf.digest) for leaf in self.leaves]
        return hashlib.sha256(ascii((leaves, self.constants)).encode()).hexdigest()

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


def _is_numbers(value: object) -> bool:
    if type(value) is not list or not value or not isinstance(value[0], (*_NUMBERS, np.number)):
        return False
    return all(type(item) is type(value[0]) for item in value)


def map_leaves(value: Any, change: Callable[[str, Any], Any], path: str = "", depth: int = 0) -> Any:
    """Rebuild a nested value with `change(path, leaf)` for each leaf.

    A list of numbers of one type counts as one leaf.
    """
    if depth > MAX_DEPTH:
        raise UnsupportedValue(f"{path[:40]}... is nested more than {MAX_DEPTH} deep. Flatten it.")

    def inner(child: Any, step: str) -> Any:
        return map_leaves(child, change, path + step, depth + 1)

    if isinstance(value, Mapping) and value:
        changed = {key: inner(value[key], f"[{key!r}]") for key in sorted(value, key=repr)}
        return {key: changed[key] for key in value}
    if isinstance(value, tuple | list) and value and not _is_numbers(value):
        items = [inner(item, f"[{i}]") for i, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        rebuilt = copy.copy(value)
        for name in sorted(member.name for member in dataclasses.fields(value)):
            object.__setattr__(rebuilt, name, inner(getattr(value, name), f"[{name!r}]"))
        return rebuilt
    return change(path, value)


def parts_of(value: Any, root: str = "") -> list[tuple[str, Any]]:
    """Return each leaf of a nested value, with its path."""
    found: list[tuple[str, Any]] = []
    map_leaves(value, lambda path, part: found.append((path, part)), root)
    return found


def digest_of(host: np.ndarray) -> str:
    hashed = hashlib.sha256()
    for _, (chunk,) in floats.chunks(host):
        if floats.is_float(chunk.dtype):
            chunk = floats.parts(chunk)
            if (nans := np.isnan(chunk)).any():
                chunk = chunk.copy()
                chunk[nans] = np.nan
        hashed.update(as_bytes(chunk).data)
    return hashed.hexdigest()


def leaf_of(path: str, host: np.ndarray) -> Leaf:
    return Leaf(path, host.dtype, host.shape, digest_of(host))


def freeze(
    value: Any, root: str = "result", *, long_double: bool = False, like: Value | None = None
) -> Value:
    """Copy a nested value to the host and hash it.

    Every array is copied before any is hashed, to leave unfinished background work little time to finish.
    `like` is an earlier value that still has its arrays: comparing with those is faster than hashing.
    """
    copies: list[tuple[str, np.ndarray]] = []
    constants: list[tuple[str, str]] = []

    def collect(path: str, part: Any) -> None:
        if len(copies) + len(constants) >= MAX_LEAVES:
            raise UnsupportedValue(f"{root} has more than {MAX_LEAVES:,} parts. Stack them into arrays.")
        if (framework := framework_of(part)) and framework.is_plain(part):
            host = framework.to_host(part)
        elif isinstance(part, (*_NUMBERS, np.number, np.bool_)) or _is_numbers(part):
            host = np.array(part)
        elif part is None or isinstance(part, str | bytes):
            return constants.append((path, repr(part)))
        elif isinstance(part, Mapping | tuple | list):
            return constants.append((path, "{}" if isinstance(part, Mapping) else "()"))
        else:
            kind = f"{type(part).__module__}.{type(part).__qualname__}".removeprefix("builtins.")
            raise UnsupportedValue(
                f"{path} is a {kind}, not a plain, finished array. Return NumPy, CuPy, PyTorch or JAX "
                "arrays, numbers or text, in tuples, lists, dicts or dataclasses."
            )
        if host.dtype.hasobject:  # an integer of over 64 bits
            return constants.append((path, repr(part)))
        if host.dtype.kind in "fc" and host.real.itemsize > 8 and not long_double:
            raise UnsupportedValue(f"{path} is a long double, whose format is not portable. Return float64.")
        return copies.append((path, host))

    map_leaves(value, collect, root)
    known = {pair[0].path: pair for pair in zip(like.leaves, like.arrays, strict=True)} if like else {}

    def reuse(path: str, host: np.ndarray) -> Leaf | None:
        leaf, array = known.get(path, (None, host))
        alike = leaf and (leaf.dtype, leaf.shape) == (host.dtype, host.shape)
        return leaf if alike and same_bytes(array, host) else None

    leaves = tuple(reuse(path, host) or leaf_of(path, host) for path, host in copies)
    return Value(leaves, tuple(constants), tuple(host for _, host in copies))


def structural_difference(expected: Value, got: Value) -> str | None:
    """Describe how nesting, shapes, dtypes or constants differ, or return None."""

    def described(value: Value) -> dict[str, str]:
        arrays = {leaf.path: f"{leaf.dtype} of shape {leaf.shape}" for leaf in value.leaves}
        return arrays | dict(value.constants)

    expected_parts, got_parts = described(expected), described(got)
    if expected_parts.keys() != got_parts.keys():
        return f"It returns {_listed(got_parts)}, and the reference {_listed(expected_parts)}."
    for path, description in expected_parts.items():
        if got_parts[path] != description:
            return f"{path} is {got_parts[path][:200]}, and the reference's is {description[:200]}."
    return None


def _listed(parts: dict[str, str]) -> str:
    shown = [f"{path} ({description[:60]})" for path, description in list(parts.items())[:4]]
    return ", ".join(shown) + (f" and {len(parts) - 4} more" if len(parts) > 4 else "")
