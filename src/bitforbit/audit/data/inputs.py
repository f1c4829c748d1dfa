"""Inputs: drawn once and stored, with the layout and the aliasing that they were made with."""

import hashlib
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import ALIGNMENT, framework_of
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import MAX_LEAVES, Leaf, UnsupportedValue, Value, leaf_of, map_leaves

_MAX_SPREAD, _MAX_GAP = 64, 1 << 22  # Views that span so many times, and so many more, elements arrive dense.


class Slot:
    """A placeholder for an array argument. It is not a dataclass, which would be treated as a container."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True)
class Placement:
    """Where a view lies in a buffer, in elements. Arrays with the same `buffer` share it."""

    buffer: int
    offset: int
    strides: tuple[int, ...]

    def span(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the first position in the buffer that the view touches, and one past the last."""
        reaches = [stride * (length - 1) for stride, length in zip(self.strides, shape, strict=True)]
        below = sum(reach for reach in reaches if reach < 0)
        return self.offset + below, self.offset + sum(reaches) - below + 1


@dataclass(frozen=True)
class Input:
    """One array among the arguments."""

    leaf: Leaf
    argument: int
    framework: str
    device: str
    order: tuple[int, ...]  # its axes, from the longest stride to the shortest
    needs_gradient: bool = False
    placement: Placement | None = None  # unless it is dense and alone in its memory
    pattern: str | None = None  # "upper", "lower" or "symmetric", which its variations keep
    is_output: bool = False
    swapped: bool = False  # whether its bytes are not in this machine's order, as in FITS files

    def __str__(self) -> str:
        return f"{self.leaf.path}: {self.leaf.dtype} {self.leaf.shape}, {self.framework} on {self.device}"


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer of the reference's model. Its name is the leaf's path."""

    leaf: Leaf
    trainable: bool
    is_table: bool  # a buffer, such as a mask, that a candidate may compute rather than hold


@dataclass(frozen=True)
class Inputs:
    """Everything that decides the result of a call."""

    arrays: tuple[Input, ...]
    count: int  # of arguments
    digest: str  # Opaque objects count by type alone, since their pickles may hold addresses.
    skeleton: bytes = field(repr=False)  # the pickled arguments, with a `Slot` for each array
    buffers: tuple[bytes, ...] = field(repr=False)  # of the arrays within other objects, as in a table
    sizes: dict[str, Any] = field(default_factory=dict, compare=False)  # that the factory was given
    sizes_text: str = ""  # for comparing those, since a model's size may change neither inputs nor weights
    weights: tuple[Weight, ...] = field(default=(), hash=False)
    moved: tuple[str, ...] = ()  # the weights that are perturbed
    backward: tuple[str, ...] | None = None  # for a backward pass, the parameters to differentiate

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(array.leaf for array in self.arrays)

    @property
    def seed(self) -> int:
        return int(self.digest[:8], 16)

    @property
    def cotangents(self) -> list[int]:
        """The indices of a backward pass's cotangents. They count as one more argument."""
        return [number for number, array in enumerate(self.arrays) if array.argument == self.count]

    def differentiating(self, numbers: Collection[int], parameters: Sequence[str]) -> "Inputs":
        arrays = (replace(array, needs_gradient=i in numbers) for i, array in enumerate(self.arrays))
        return replace(self, arrays=tuple(arrays), backward=tuple(parameters))


@dataclass(frozen=True)
class Case:
    label: str = field(compare=False)
    inputs: Inputs
    variation: str | None = None  # one of those in `variations`
    target: int | None = None  # the one array that is varied
    stand_in: float = 0  # the ignored label; or, if not 0, what replaces the variation's NaN or infinity
    perturbed: int = 0  # if not 0, the seed of a change to the last bits of the floats
    layout: str | None = None
    rows: tuple[tuple[int, ...], int, int] | None = None  # the batched arguments, a start and a stop
    wide: str | None = None  # "double", or "long double" for what is double already
    with_weights: bool = False  # whether the weights after the call are part of the output
    negated: tuple[str, ...] = ()  # the perturbed weights that have some of their signs changed too
    evaluating: bool = False  # whether a model is switched to `eval()`
    between: "Case | None" = None  # a forward pass that comes between this one and its backward pass

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.inputs.leaves)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in self.inputs.leaves]


def seed_libraries(word: int) -> None:
    """Seed the global generators. This comes before every call, so it leaves out GPUs that are not open."""
    random.seed(word)
    np.random.seed(word)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(word)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(word)


def seed_torch(word: int) -> None:
    """Seed PyTorch, also on a GPU that is not open yet. `torch.manual_seed` takes milliseconds."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(word)
        if torch.backends.cuda.is_built():
            torch.cuda.manual_seed_all(word)


def has_drawn(word: int) -> bool:
    """Whether PyTorch has drawn random numbers since `seed_libraries(word)`."""
    if not (torch := sys.modules.get("torch")):
        return False
    on_gpu = any(generator.get_offset() for generator in torch.cuda.default_generators)
    return on_gpu or not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(word).get_state())


def seeded(seed: int, draw: int) -> np.random.Generator:
    """The generator for one draw. The global ones are seeded too, for factories that use those."""
    sequence = np.random.SeedSequence([seed, draw])
    seed_libraries(word := int(sequence.generate_state(1)[0]))
    seed_torch(word)
    return np.random.default_rng(sequence)


def _pattern(host: np.ndarray) -> str | None:
    if not (
        floats.is_float(host.dtype) and host.size and host.ndim > 1 and host.shape[-2] == host.shape[-1] > 3
    ):
        return None
    flipped = host.swapaxes(-1, -2)
    for name, matrices in ("upper", host), ("lower", flipped):
        if not matrices[..., 1:, 0].any() and not np.tril(matrices, -1).any() and np.triu(matrices, 1).any():
            return name
    symmetric = np.array_equal(host[..., 0], flipped[..., 0]) and np.array_equal(host, flipped)
    return "symmetric" if symmetric and host.min() < host.max() else None


def _placed(arrays: list[Input], parts: list[Any]) -> list[Input]:
    """Add a placement to each array that has gaps, repeats elements or shares its memory."""
    groups: dict[object, dict[int, Placement]] = defaultdict(dict)
    for number, (array, part) in enumerate(zip(arrays, parts, strict=True)):
        if array.leaf.size and (framework := framework_of(part)) and (origin := framework.origin(part)):
            group = groups[array.framework, array.device, array.leaf.dtype, origin[0]]
            group[number] = Placement(next(iter(group), number), origin[1], framework.strides(part))
    for group in groups.values():
        leaves = [arrays[number].leaf for number in group]
        starts, stops = zip(*(at.span(arrays[i].leaf.shape) for i, at in group.items()), strict=True)
        start, extent, size = min(starts), max(stops) - min(starts), sum(leaf.size for leaf in leaves)
        first = next(iter(group.values()))
        dense = len(group) == 1 and first.offset == 0 and extent == size
        if start >= 0 and not dense and extent <= _MAX_SPREAD * size + _MAX_GAP:
            shift = max(0, start // ALIGNMENT - 1) * ALIGNMENT  # This keeps its misalignment.
            for number, at in group.items():
                arrays[number] = replace(arrays[number], placement=replace(at, offset=at.offset - shift))
    return arrays


def stored(arguments: Any, store: Store, outputs: Collection[int] = ()) -> Inputs:
    """Store a factory's arguments. Those in `outputs` may be uninitialised, and are hashed as zeros."""
    if framework_of(arguments):
        arguments = (arguments,)
    if not isinstance(arguments, tuple | list):
        raise UnsupportedValue(f"It returned a {type(arguments).__name__}. Return the arguments as a tuple.")
    arrays: list[Input] = []
    parts: list[Any] = []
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
            gradient, is_output = bool(getattr(part, "requires_grad", False)), argument in outputs
            where = leaf, argument, framework.name, framework.device(part), order
            swapped = isinstance(part, np.ndarray) and not (part.dtype.isnative or part.dtype.names)
            pattern = None if is_output else _pattern(host)
            arrays.append(Input(*where, gradient, None, pattern, is_output, swapped))
            parts.append(part)
            return Slot(len(arrays) - 1)

        return store_part

    skeleton = tuple(map_leaves(part, storing(i), f"argument {i}") for i, part in enumerate(arguments))
    leaves = (
        leaf_of(array.leaf.path, np.zeros(array.leaf.shape, array.leaf.dtype))
        if array.is_output
        else array.leaf
        for array in arrays
    )
    digest = hashlib.sha256((Value(tuple(leaves)).digest + ascii(others)).encode()).hexdigest()
    buffers: list[bytes] = []
    pickled = cloudpickle.dumps(skeleton, 5, lambda buffer: buffers.append(bytes(buffer.raw())))
    return Inputs(tuple(_placed(arrays, parts)), len(skeleton), digest, pickled, tuple(buffers))
