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
from bitforbit.audit.data.trees import MAX_LEAVES, Leaf, NotAValue, Value, leaf_of, mapped

SCALES = {"times 16": 16.0, "times 1,024": 1024.0, "over 1,024": 1 / 1024}
SIGNS = ("mixed signs", "all negative")
SPECIALS = ("NaN", "+infinity", "-infinity", "zeros", "-0 and subnormals", "the largest numbers")
LAYOUTS = ("transposed", "sliced", "offset")


class Slot:
    """Stands for an array among the arguments. As a dataclass it would be taken for a container."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True)
class Input:
    leaf: Leaf
    argument: int
    framework: str
    device: str
    order: tuple[int, ...]  # its axes, from the longest stride to the shortest
    needs_gradient: bool


@dataclass(frozen=True)
class Inputs:
    arrays: tuple[Input, ...]
    count: int  # of arguments
    digest: str  # Of other objects it covers the type alone, since their pickles may hold addresses.
    skeleton: bytes = field(repr=False)  # the pickled arguments, around slots


@dataclass(frozen=True)
class Case:
    label: str = field(compare=False)
    inputs: Inputs
    variation: str | None = None  # of the floating-point arrays: a sign, a scale, a special value or "wide"
    target: int | None = None  # the one array that is varied
    nudged: bool = False
    layout: str | None = None
    rows: tuple[tuple[int, ...], int, int] | None = None  # the batched arguments, a start and a stop

    @property
    def nbytes(self) -> int:
        return sum(each.leaf.nbytes for each in self.inputs.arrays)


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
        raise NotAValue(f"It returned a {type(arguments).__name__}. Return the arguments as a tuple.")
    arrays: list[Input] = []
    others: list[str] = []

    def slotted(argument: int) -> Callable[[str, Any], Any]:
        def change(path: str, each: Any) -> Any:
            if len(arrays) + len(others) >= MAX_LEAVES:
                raise NotAValue(f"The arguments have more than {MAX_LEAVES:,} parts. Stack them into arrays.")
            if not ((framework := framework_of(each)) and framework.is_plain(each)):
                plain = each is None or isinstance(
                    each, int | float | complex | str | bytes | list | np.generic
                )
                others.append(f"{path} {each!r}" if plain else f"{path} {type(each).__qualname__}")
                return each
            host, strides = framework.to_host(each), framework.strides(each)
            order = tuple(sorted(range(host.ndim), key=lambda axis: -abs(strides[axis] or sys.maxsize)))
            (leaf,) = store.put(Value((leaf_of(path, host),), arrays=(host,))).leaves
            gradient = bool(getattr(each, "requires_grad", False))
            arrays.append(Input(leaf, argument, framework.name, framework.device(each), order, gradient))
            return Slot(len(arrays) - 1)

        return change

    skeleton = tuple(mapped(each, slotted(i), f"argument {i}") for i, each in enumerate(arguments))
    content = Value(tuple(each.leaf for each in arrays)).digest + ascii(others)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return Inputs(tuple(arrays), len(skeleton), digest, cloudpickle.dumps(skeleton))


def variable(inputs: Inputs) -> list[int]:
    """The arrays that may be varied. Integers may be indices, and a lone number is usually a parameter."""
    leaves = (each.leaf for each in inputs.arrays)
    return [i for i, leaf in enumerate(leaves) if floats.is_float(leaf.dtype) and leaf.shape and leaf.size]


def host_array(case: Case, number: int, store: Store) -> np.ndarray:
    given = case.inputs.arrays[number]
    host = store.get(given.leaf)
    if case.rows and given.argument in case.rows[0]:
        host = host[case.rows[1] : case.rows[2]]
    if not floats.is_float(host.dtype):
        return host
    if case.variation in ("wide", "widest"):
        longer = case.variation == "widest" and host.real.itemsize == 8
        return host.astype(np.promote_types(host.dtype, np.longdouble)) if longer else floats.wide(host)
    if number not in variable(case.inputs):
        return host
    generator = np.random.default_rng([number, int(case.inputs.digest[:8], 16)])
    values = floats.parts(host.reshape(-1)).reshape(-1)  # The map is private, so it can be changed.
    if case.variation and case.target in (None, number):
        _vary(values, case.variation, generator)
    if case.nudged:
        _nudge(values, generator)
    return host


def _vary(values: np.ndarray, variation: str, generator: np.random.Generator) -> None:
    if variation in SPECIALS:
        limits = floats.info(values.dtype)
        least, normal, most = map(float, (limits.smallest_subnormal, limits.smallest_normal, limits.max))
        # The two zeros never meet, since a sort or a maximum may rightly take either.
        tiny = [-0.0, least, -least, normal - least, normal, -normal / 2]
        specials = ([np.nan], [np.inf], [-np.inf], [0.0], tiny, [most, -most])[SPECIALS.index(variation)]
        # Few of them, so that most rows and sums stay free to show what else goes wrong.
        places = [*generator.integers(values.size, size=3 * len(specials) - 2), 0, values.size - 1]
        values[places] = np.resize(specials, len(places))
        return
    for _, (some,) in floats.chunks(values):
        with np.errstate(all="ignore"):
            if variation in SCALES:
                some[...] = floats.wide(some) * SCALES[variation]
            else:
                flips = generator.integers(2, size=some.size) > 0 if variation == SIGNS[0] else some > 0
                some[...] = np.where(flips, -some, some)


def _nudge(values: np.ndarray, generator: np.random.Generator) -> None:
    """Change the last three bits, never from or to zero. A narrower format rounds both numbers alike."""
    for _, (some,) in floats.chunks(values):
        bits = floats.bits(some)
        low = bits & 7
        moved = (low + generator.integers(6, size=some.size)) % 7 + 1
        bits[...] = np.where((low > 0) & np.isfinite(some), bits - low + moved.astype(bits.dtype), bits)
