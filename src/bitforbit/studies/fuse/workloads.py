"""What the study runs: which programs, at which sizes, beside which rivals."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit import audit
from bitforbit.studies.fuse.programs import isoneutral, seawater, shallow_water, stencil

Shape = tuple[int, ...]
Factory = Callable[[np.random.Generator, Shape], tuple[Any, ...]]

OURS = "bitforbit"
NUMPY, XLA, INDUCTOR, EAGER = "NumPy", "XLA", "Inductor", "eager"
RIVALS = {"cpu": (NUMPY, XLA, INDUCTOR), "cuda": (XLA, INDUCTOR, EAGER)}


@dataclass(frozen=True)
class Program:
    name: str
    function: Callable[..., Any]
    updated: tuple[int, ...]  # the arguments that it changes; without any, it returns an array
    inputs: Mapping[str, Factory]  # by kind
    match: audit.Bits | audit.Close  # what we owe to NumPy's result


# Two libraries' tanh differ in the last bit, and 1 + tanh cancels, so the error is partly absolute.
_NEAR = audit.Close(rtol=1e-12, atol=1e-13)
_OCEANS = {"random": isoneutral.random_inputs, "stratified": isoneutral.stratified_inputs}

ISONEUTRAL = Program("isoneutral", isoneutral.mix, isoneutral.UPDATED, _OCEANS, _NEAR)
STENCIL = Program("stencil", stencil.step, stencil.UPDATED, {"random": stencil.inputs}, audit.Bits())
SHALLOW_WATER = Program(
    "shallow water", shallow_water.step, shallow_water.UPDATED, {"random": shallow_water.inputs}, audit.Bits()
)
SEAWATER = Program("seawater", seawater.density, (), {"random": seawater.inputs}, audit.Bits())


def sized(shape: Shape) -> str:
    return " x ".join(f"{each:,}" for each in shape)


@dataclass(frozen=True)
class Work:
    program: Program
    shape: Shape
    kind: str = "random"  # of inputs

    @property
    def title(self) -> str:
        kind = f", {self.kind}" if len(self.program.inputs) > 1 else ""
        return f"{self.program.name}, {sized(self.shape)}{kind}"

    def arguments(self, rng: np.random.Generator) -> tuple[Any, ...]:
        return tuple(self.program.inputs[self.kind](rng, self.shape))

    @property
    def nbytes(self) -> float:
        """About those of its arguments, scaled up from a small sample."""
        small = tuple(min(each, 24) for each in self.shape)
        sample = Work(self.program, small, self.kind).arguments(np.random.default_rng(0))
        return sum(np.asarray(each).nbytes for each in sample) * math.prod(self.shape) / math.prod(small)


@dataclass(frozen=True)
class Race:
    """Works that share their worker processes."""

    works: tuple[Work, ...]
    rivals: tuple[str, ...] = (NUMPY, XLA, INDUCTOR, EAGER)


@dataclass(frozen=True)
class Extent:
    races: Mapping[str, Race]  # by part
    time_s: float  # about the most for one work's rounds on one device
    compiled_shape: Shape  # of the ocean, where only compiling is timed
    passes: tuple[int, ...]  # the lengths of the longer programs
    too_slow: tuple[str, ...] = ()  # rivals that compile for too long, and run only on request


MILLION, FOUR_MILLION, PLANE, SMALL = (204, 204, 26), (323, 323, 41), (2000, 2000), (16, 16)
CALLS = Race((Work(STENCIL, SMALL), Work(SHALLOW_WATER, SMALL)), (NUMPY, EAGER))
STEPS = Work(STENCIL, PLANE), Work(SHALLOW_WATER, PLANE)

FULL = Extent(
    {
        "isoneutral": Race(
            (
                Work(ISONEUTRAL, MILLION),
                Work(ISONEUTRAL, MILLION, "stratified"),
                Work(ISONEUTRAL, FOUR_MILLION),
            )
        ),
        "steps": Race((*STEPS, Work(SEAWATER, (1_000_000,)))),
        "calls": CALLS,
    },
    8,
    MILLION,
    (1, 3, 10),
)
QUICK = Extent(
    {
        "isoneutral": Race((Work(ISONEUTRAL, MILLION),)),
        "steps": Race(STEPS),
        "calls": CALLS,
    },
    2,
    MILLION,
    (1, 3),
    (INDUCTOR,),
)
