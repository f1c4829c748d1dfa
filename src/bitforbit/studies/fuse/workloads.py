"""What the study runs: which programs, at which sizes. To add a workload, list it in `FULL`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bitforbit import audit
from bitforbit.studies.fuse.programs import everyday, isoneutral, seawater, shallow_water, stencil

Shape = tuple[int, ...]
Factory = Callable[[np.random.Generator, Shape], tuple[Any, ...]]

NUMPY, XLA, INDUCTOR, EAGER, NUMBA = "NumPy", "XLA", "Inductor", "eager", "Numba"
BASELINES = {"cpu": (NUMPY, XLA, INDUCTOR), "cuda": (XLA, INDUCTOR, EAGER)}


@dataclass(frozen=True)
class Program:
    name: str
    function: Callable[..., Any]
    updated: tuple[int, ...]  # the arguments that it changes; without any, it returns an array
    inputs: Mapping[str, Factory]  # by kind
    match: audit.Bits | audit.Close  # how near ours must be to NumPy's result


# Two libraries' tanh differ in the last bit, and 1 + tanh cancels, so the error is partly absolute.
_NEAR = audit.Close(rtol=1e-12, atol=1e-13)
_OCEAN_INPUTS = {"random": isoneutral.random_inputs, "stratified": isoneutral.stratified_inputs}

ISONEUTRAL = Program("isoneutral", isoneutral.mix, isoneutral.UPDATED, _OCEAN_INPUTS, _NEAR)
STENCIL = Program("stencil", stencil.step, stencil.UPDATED, {"random": stencil.inputs}, audit.Bits())
SHALLOW_WATER = Program(
    "shallow water", shallow_water.step, shallow_water.UPDATED, {"random": shallow_water.inputs}, audit.Bits()
)
SEAWATER = Program("seawater", seawater.density, (), {"random": seawater.inputs}, audit.Bits())


def _uniform(dtype: type, axes: tuple[slice, ...], rng: np.random.Generator, shape: Shape) -> tuple[Any, ...]:
    """An array for each part of the shape. The values are positive, so that their sums do not cancel."""
    return tuple(rng.random(shape[part], dtype) for part in axes)


def _everyday(
    function: Callable[..., Any], *axes: slice, name: str = "", dtype: type = np.float64,
    updated: tuple[int, ...] = (), match: audit.Bits | audit.Close = _NEAR,
) -> Program:  # fmt: skip
    inputs = {"random": partial(_uniform, dtype, axes)}
    return Program(name or function.__name__.replace("_", " "), function, updated, inputs, match)


_ALL, _FIRST, _LAST = slice(None), slice(1), slice(1, None)
PRODUCT = _everyday(
    everyday.product,
    _ALL,
    _ALL,
    name="float32 product",
    dtype=np.float32,
    match=audit.Close(rtol=1e-5, atol=0),
)
MATRIX_VECTOR = (
    _everyday(everyday.product, _ALL, _LAST, name="matrix times vector"),
    _everyday(everyday.product, _FIRST, _ALL, name="vector times matrix"),
)
REDUCTIONS = (
    *(_everyday(each, _ALL) for each in (everyday.total, everyday.column_sums, everyday.row_sums)),
    *(
        _everyday(each, _ALL, match=audit.Bits())
        for each in (everyday.maximum, everyday.column_maxima, everyday.row_maxima)
    ),
)
GRIDS = (
    _everyday(everyday.normalised_rows, _ALL),
    _everyday(everyday.weighted_sum, _ALL, _ALL),
    _everyday(everyday.coupled_slices, _ALL, _ALL, _ALL, updated=(0, 1, 2)),
    _everyday(everyday.jacobi_sweeps, _ALL, name="20 Jacobi sweeps", updated=(0,), match=audit.Bits()),
)


@dataclass(frozen=True)
class Workload:
    program: Program
    shape: Shape
    kind: str = "random"  # of inputs

    @property
    def title(self) -> str:
        kind = f", {self.kind}" if len(self.program.inputs) > 1 else ""
        return f"{self.program.name}, {' x '.join(f'{n:,}' for n in self.shape)}{kind}"

    def arguments(self, rng: np.random.Generator) -> tuple[Any, ...]:
        return tuple(self.program.inputs[self.kind](rng, self.shape))

    @property
    def nbytes(self) -> float:
        """The approximate size of its arguments, scaled up from a small sample."""
        small = tuple(min(length, 24) for length in self.shape)
        sample = Workload(self.program, small, self.kind).arguments(np.random.default_rng(0))
        return sum(np.asarray(array).nbytes for array in sample) * math.prod(self.shape) / math.prod(small)


@dataclass(frozen=True)
class Sizes:
    workloads: Mapping[str, tuple[Workload, ...]]  # by part; those of one part share their workers
    budget_s: float  # about the most for one workload's rounds on one device
    compiled_shape: Shape  # of the ocean, where only compiling is timed
    passes: tuple[int, ...]  # the lengths of the longer programs
    too_slow: tuple[str, ...] = ()  # baselines that compile for too long, and run only on request


MILLION, FOUR_MILLION = (204, 204, 26), (323, 323, 41)
_RANDOM = Workload(ISONEUTRAL, MILLION)
_OCEANS = _RANDOM, Workload(ISONEUTRAL, MILLION, "stratified"), Workload(ISONEUTRAL, FOUR_MILLION)
_STEPS = Workload(STENCIL, (2000, 2000)), Workload(SHALLOW_WATER, (2000, 2000)), Workload(SEAWATER, (10**6,))
_CALLS = Workload(STENCIL, (16, 16)), Workload(SHALLOW_WATER, (16, 16))


def _everyday_parts(product_side: int, side: int) -> dict[str, tuple[Workload, ...]]:
    parts = {"products": MATRIX_VECTOR, "reductions": REDUCTIONS, "grids": GRIDS}
    squares = {part: tuple(Workload(each, (side, side)) for each in parts[part]) for part in parts}
    return squares | {"products": (Workload(PRODUCT, (product_side, product_side)), *squares["products"])}


FULL = Sizes(
    {"isoneutral": _OCEANS, "steps": _STEPS, "calls": _CALLS, **_everyday_parts(2048, 4000)},
    8,
    MILLION,
    (1, 3, 10),
)
QUICK = Sizes(
    {"isoneutral": (_RANDOM,), "steps": _STEPS[:2], "calls": _CALLS, **_everyday_parts(512, 1000)},
    2, MILLION, (1, 3), (INDUCTOR,),
)  # fmt: skip
