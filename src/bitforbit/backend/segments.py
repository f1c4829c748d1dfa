"""A function of tensors as the fuser's kernels, planned once for each set of layouts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bitforbit.backend import replays
from bitforbit.backend.lowering import Lowering, Symbolic
from bitforbit.core.arrays import TORCH, library_of
from bitforbit.core.errors import Error
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.torchscript.tensors import Tensor
from bitforbit.fuse.tracer import context
from bitforbit.fuse.tracer.array import Traced
from bitforbit.fuse.tracer.guard_code import MISS, listed
from bitforbit.fuse.tracer.guards import is_writable
from bitforbit.fuse.tracer.returned import Returned
from bitforbit.fuse.tracer.trace import Trace

_MAX_PLANS = 2048
# A plan starts with kernels that take any sizes. After this many calls it gets its own, which are fewer.
HOT_CALLS = 1024
REPLAYED_CALLS = 6  # Capturing a CUDA graph costs what about this many replays save.

_workspaces: list[executor.Workspace] = []


class Segment:
    """`function` takes tensors and constants, reads nothing else, and returns a tuple.

    Call it without gradients, and outside any dispatch mode.
    """

    def __init__(self, function: Callable[..., Sequence[Any]]) -> None:
        self._function, self._plans = function, dict[tuple, _Plan]()

    def __call__(self, device: torch.device, *arguments: Any) -> Any:
        return self.planned(device, arguments)[1]

    def planned(self, device: torch.device, arguments: Sequence[Any]) -> tuple["_Plan", Any]:
        """The plan for some arguments, and its results."""
        key, tensors = [device, torch.get_num_threads()], []
        for each in arguments:
            if isinstance(each, torch.Tensor):
                tensors.append(each)
                key += each.shape, each.stride(), each.dtype, each.is_cuda
            else:
                key.append(repr(each))
        plan = self._plans.get(found := tuple(key))
        if plan is None or (results := plan(tensors)) is MISS:  # They overlap otherwise, or lie unaligned.
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[found] = _Plan(self._function, device, arguments)
            results = plan(tensors)
        return plan, results


class Site:
    """A segment at one place in a graph, where no type changes, nor the layout of a `fixed` tensor."""

    def __init__(self, segment: Segment, device: torch.device, fixed: Sequence[bool]) -> None:
        self._segment, self._device, self._fixed = segment, device, fixed
        self._changing = [number for number, is_fixed in enumerate(fixed) if not is_fixed]
        self._streak: _Streak | None = None

    def __call__(self, *arguments: Any) -> Any:
        key, streak = [torch.get_num_threads()], self._streak
        for number in self._changing:
            each = arguments[number]
            key.append((each.shape, each.stride()) if isinstance(each, torch.Tensor) else repr(each))
        if streak is None or key != streak.key or (results := streak(arguments)) is MISS:
            plan, results = self._segment.planned(self._device, arguments)
            places = [number for number, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
            self._streak = _Streak(key, plan, places, [self._fixed[number] for number in places])
        return results


class _Streak:
    """Calls in a row that have the same layouts, as the tokens of one generation have."""

    def __init__(self, key: list, plan: "_Plan", places: list[int], fixed: list[bool]) -> None:
        self.key, self._plan, self._places, self._calls = key, plan, places, 1
        self._changing = [number for number, is_fixed in enumerate(fixed) if not is_fixed]
        self._replay: replays.Replay | None = None

    def __call__(self, arguments: Sequence[Any]) -> Any:
        tensors, plan = [arguments[number] for number in self._places], self._plan
        if self._replay:
            return plan(tensors, self._replay) if self._replay.fits(tensors) else MISS
        self._calls += 1
        is_due = (results := plan(tensors)) is not MISS and self._calls == REPLAYED_CALLS
        if is_due and tensors and not plan.more and replays.suits(plan.trace, tensors, self._changing):
            self._replay = replays.Replay(plan.run, tensors, self._changing)
        return results


@functools.cache
def _anchor(device: torch.device) -> torch.Tensor:
    """The fuser runs where its arguments are, and a segment may have none there."""
    return torch.empty(1, device=device)


class _Plan:
    def __init__(self, function: Callable[..., Any], device: torch.device, arguments: Sequence[Any]) -> None:
        state = context.TraceState()
        is_there = any(isinstance(each, torch.Tensor) and each.device == device for each in arguments)
        self.more = [] if is_there else [_anchor(device)]
        token = context.active.set(state)
        try:
            with torch.inference_mode():
                given = [_argument(state, each) for each in (*arguments, *self.more)]
                with Lowering(device):
                    results = function(*given[: len(arguments)])
            self._errors = [str(error) for _, error in state.checks]
            self.trace = _finished(state, [*results, *(Traced.of(ok) for ok, _ in state.checks)])
        finally:
            context.active.reset(token)
        self._calls, self.run = 0, self._runner(general=True)

    def _runner(self, general: bool) -> executor.Runner:
        return executor.runner(self.trace, torch.get_num_threads(), _workspaces, general)

    def __call__(self, tensors: list[torch.Tensor], replay: executor.Runner | None = None) -> Any:
        self._calls += replay is None
        if self._calls == HOT_CALLS and replay is None:
            self.run = self._runner(general=False)
        results = self.trace.call(tensors + self.more, replay or self.run)
        if results is not MISS:
            for message in reversed(self._errors):
                if not results.pop():
                    raise Error(message)
        return results


def check_plain(tensor: torch.Tensor) -> None:
    if library_of(tensor) is not TORCH:
        raise Error(f"A tensor is a {type(tensor).__name__}. Give plain tensors, on one device.")
    TORCH.device(tensor)


def _argument(state: context.TraceState, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    check_plain(value)
    layout = TORCH.layout(value)
    storage = state.argument(
        f"a{len(state.inputs)}", f"A tensor of shape {layout.shape}", value, TORCH, False
    )
    traced = Traced(storage, layout, writable=is_writable(TORCH, value, layout))
    return Symbolic.of(Tensor(traced), value.device)


def _finished(state: context.TraceState, results: list[Any]) -> Trace:
    constants: dict[int, str] = {}

    def unwrapped(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(unwrapped, value))
        if isinstance(value, Symbolic):
            return value.traced.array
        if type(value) is not Traced:
            constants[id(value)] = state.guard.bind(value)
        return value

    returned = Returned(state, constants)
    (value,) = returned.expressions([unwrapped(results)])
    lines = [f"{listed(each.name for each in state.inputs)} = arrays", "results = run(arrays, ())"]
    lines += [
        "if results is MISS: return MISS",
        "made, library = results",
        *returned.lines,
        f"return {value}",
    ]
    call = state.guard.defined("arrays, run", lines)
    return Trace(state.finished(returned.results), state.inputs, list(returned.results), [], call)


_cast = Segment(lambda x, dtype: (x.to(dtype),))


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else _cast(x.device, x, dtype)[0]
