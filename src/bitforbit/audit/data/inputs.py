"""Inputs: drawn once, stored, and varied in the same way in every worker."""

import hashlib
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import framework_of
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import MAX_LEAVES, Leaf, UnsupportedValue, Value, leaf_of, map_leaves

SCALES = {"times 16": 16.0, "times 1,024": 1024.0, "over 1,024": 1 / 1024}
SIGNS = ("mixed signs", "all negative")
SPECIALS = ("NaN", "+infinity", "-infinity", "zeros", "-0 and subnormals", "the largest numbers")
LAYOUTS = ("transposed", "sliced", "offset")


class Slot:
    """A placeholder for an array argument. It is not a dataclass, which would be treated as a container."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True)
class Input:
    """One array among the arguments."""

    leaf: Leaf
    argument: int
    framework: str
    device: str
    order: tuple[int, ...]  # its axes, from the longest stride to the shortest
    needs_gradient: bool

    def __str__(self) -> str:
        return f"{self.leaf.path}: {self.leaf.dtype} {self.leaf.shape}, {self.framework} on {self.device}"


@dataclass(frozen=True)
class Inputs:
    arrays: tuple[Input, ...]
    count: int  # of arguments
    digest: str  # Opaque objects count by type alone, since their pickles may hold addresses.
    skeleton: bytes = field(repr=False)  # the pickled arguments, with a `Slot` for each array

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(array.leaf for array in self.arrays)


@dataclass(frozen=True)
class Case:
    label: str = field(compare=False)
    inputs: Inputs
    variation: str | None = None  # of the floating-point arrays: a sign, a scale, a special value or "wide"
    target: int | None = None  # the one array that is varied
    perturbed: bool = False  # whether the last bits of the floats are changed
    layout: str | None = None
    rows: tuple[tuple[int, ...], int, int] | None = None  # the batched arguments, a start and a stop

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.inputs.leaves)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in self.inputs.leaves]


def seeded(seed: int, draw: int) -> np.random.Generator:
    """The generator for one draw. The global ones are seeded too, for factories that use those."""
    sequence = np.random.SeedSequence([seed, draw])
    word = int(sequence.generate_state(1)[0])
    random.seed(word)
    np.random.seed(word)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(word)
    return np.random.default_rng(sequence)


def stored(arguments: Any, store: Store) -> Inputs:
    if framework_of(arguments):
        arguments = (arguments,)
    if not isinstance(arguments, tuple | list):
        raise UnsupportedValue(f"It returned a {type(arguments).__name__}. Return the arguments as a tuple.")
    arrays: list[Input] = []
    others: list[str] = []

    def storing(argument: int) -> Callable[[str, Any], Any]:
        def store_part(path: str, part: Any) -> Any:
            if len(arrays) + len(others) >= MAX_LEAVES:
                raise UnsupportedValue(f"The arguments have more than {MAX_LEAVES:,} parts. Stack them.")
            if not ((framework := framework_of(part)) and framework.is_plain(part)):
                plain = isinstance(part, int | float | complex | str | bytes | list | np.generic | None)
                others.append(f"{path} {part!r}" if plain else f"{path} {type(part).__qualname__}")
                return part
            host, strides = framework.to_host(part), framework.strides(part)
            order = tuple(sorted(range(host.ndim), key=lambda axis: -abs(strides[axis] or sys.maxsize)))
            (leaf,) = store.put(Value((leaf_of(path, host),), arrays=(host,))).leaves
            gradient = bool(getattr(part, "requires_grad", False))
            arrays.append(Input(leaf, argument, framework.name, framework.device(part), order, gradient))
            return Slot(len(arrays) - 1)

        return store_part

    skeleton = tuple(map_leaves(part, storing(i), f"argument {i}") for i, part in enumerate(arguments))
    content = Value(tuple(array.leaf for array in arrays)).digest + ascii(others)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return Inputs(tuple(arrays), len(skeleton), digest, cloudpickle.dumps(skeleton))


def variable(inputs: Inputs) -> list[int]:
    """Return the indices of the arrays that may be varied.

    Integers may be indices and a scalar is usually a parameter, so both are left alone.
    """
    leaves = enumerate(inputs.leaves)
    return [i for i, leaf in leaves if floats.is_float(leaf.dtype) and leaf.shape and leaf.size]


def host_array(case: Case, number: int, store: Store) -> np.ndarray:
    array = case.inputs.arrays[number]
    host = store.get(array.leaf)
    if case.rows and array.argument in case.rows[0]:
        host = host[case.rows[1] : case.rows[2]]
    if not floats.is_float(host.dtype):
        return host
    if case.variation in ("wide", "widest"):
        long_double = case.variation == "widest" and host.real.itemsize == 8
        return host.astype(np.promote_types(host.dtype, np.longdouble)) if long_double else floats.wide(host)
    if number not in variable(case.inputs):
        return host
    generator = np.random.default_rng([number, int(case.inputs.digest[:8], 16)])
    values = floats.parts(host.reshape(-1)).reshape(-1)  # The mapping is copy-on-write.
    if case.variation and case.target in (None, number):
        _vary(values, case.variation, generator)
    if case.perturbed:
        _perturb(values, generator)
    return host


def _vary(values: np.ndarray, variation: str, generator: np.random.Generator) -> None:
    if variation in SPECIALS:
        limits = floats.info(values.dtype)
        tiniest, normal, largest = map(float, (limits.smallest_subnormal, limits.smallest_normal, limits.max))
        # 0 and -0 are never mixed, since a sort or a maximum may rightly pick either.
        tiny = [-0.0, tiniest, -tiniest, normal - tiniest, normal, -normal / 2]
        choices = [np.nan], [np.inf], [-np.inf], [0.0], tiny, [largest, -largest]
        specials = choices[SPECIALS.index(variation)]
        # Only a few, so that most rows and sums stay finite and can reveal other errors.
        positions = [*generator.integers(values.size, size=3 * len(specials) - 2), 0, values.size - 1]
        values[positions] = np.resize(specials, len(positions))
        return
    for _, (chunk,) in floats.chunks(values):
        with np.errstate(all="ignore"):
            if variation in SCALES:
                chunk[...] = floats.wide(chunk) * SCALES[variation]
            else:
                flips = generator.integers(2, size=chunk.size) > 0 if variation == SIGNS[0] else chunk > 0
                chunk[...] = np.where(flips, -chunk, chunk)


def _perturb(values: np.ndarray, generator: np.random.Generator) -> None:
    """Change the last three bits, never from or to zero, so that a narrower format rounds both alike."""
    for _, (chunk,) in floats.chunks(values):
        bits = floats.bits(chunk)
        low = bits & 7
        moved = (low + generator.integers(6, size=chunk.size)) % 7 + 1
        bits[...] = np.where((low > 0) & np.isfinite(chunk), bits - low + moved.astype(bits.dtype), bits)
