"""Times TorchScript graphs beside eager PyTorch and whichever of its fusers really run."""

import functools
import importlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.arrays import CUPY, NUMPY, TORCH, library_of
from bitforbit.core.errors import Error, to_install, whole_number
from bitforbit.core.progress import Progress, quiet
from bitforbit.fuse.torchscript.load import ScriptGraph, leaves, load_some, mapped
from bitforbit.studies.fuse.torchscript.checks import Judge
from bitforbit.studies.fuse.torchscript.results import OURS, RIVALS, Benchmark, Group, Run
from bitforbit.studies.fuse.torchscript.speed import Call, Stopwatch

_DRAWS = 10  # One unlucky coefficient under a root makes a whole result NaN, and any two NaNs agree.


def benchmark(
    path_or_text: str | os.PathLike[str],
    ids: Sequence[int] | None = None,
    *,
    device: str = "auto",
    rivals: Sequence[str] = RIVALS,
    seed: int = 0,
    threads: int | None = None,
    seconds: float = 0.2,
    progress: Progress = quiet,
) -> Benchmark:
    """Time the graphs with these `ids`, or all, for about `seconds` for each contender on each graph.

    Compile times are those of the first call, so they show whatever each compiler has in its cache.
    """
    chosen, names = devices.resolve(device), _named(rivals)
    if chosen.kind == "reference":
        raise Error("The reference is too slow to time. Choose auto, cpu, cuda or cuda:N.")
    seed, cores = whole_number(seed, "The seed", 0), pool.thread_count(threads)
    graphs = load_some(path_or_text, ids, cores)
    progress("Loading compilers", 0, 0)
    problem = _torch_problem(chosen) if names else "no rival was asked for"
    library = TORCH if not problem else NUMPY if chosen.kind == "cpu" else CUPY
    stopwatch, groups = Stopwatch(library, chosen.name, cores, seconds), []
    with _loaded(stopwatch, names):
        for done, (number, graph) in enumerate(graphs.items()):
            progress("Timing graphs", done, len(graphs))
            groups.append(_Race(graph, seed, stopwatch).run(number, names, problem))
    progress("Timing graphs", len(graphs), len(graphs))
    version = None if problem else str(importlib.import_module("torch").__version__)
    return Benchmark(
        chosen.name, chosen.description, cores if chosen.kind == "cpu" else None, seed, version, tuple(groups)
    )


def _named(rivals: Sequence[str]) -> list[str]:
    known = {name.lower(): name for name in RIVALS}
    for name in rivals:
        if name.lower() not in known:
            raise Error(f"There is no rival {name!r}. Choose from {', '.join(RIVALS)}.")
    return [name for name in RIVALS if name.lower() in map(str.lower, rivals)]


def _torch_problem(device: devices.Device) -> str | None:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError):
        return f"PyTorch is not installed: {to_install('rivals')}"
    return None if device.kind == "cpu" or torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def _loaded(stopwatch: Stopwatch, names: Sequence[str]) -> AbstractContextManager[Any]:
    """Imports each compiler before any clock starts, and selects the device."""
    importlib.import_module(f"bitforbit.fuse.runtime.{'cpu' if stopwatch.device == 'cpu' else 'cuda'}")
    if stopwatch.library is CUPY:
        return importlib.import_module("cupy").cuda.Device(devices.resolve(stopwatch.device).index)
    if stopwatch.library is NUMPY:
        return nullcontext()
    from bitforbit.studies.fuse.torchscript import baselines as groups_rivals

    for name in names:
        groups_rivals.load(name)
    return groups_rivals.placed(stopwatch.device, stopwatch.threads)


def _arrays(values: Any) -> list[Any]:
    return [each for each in leaves(values) if library_of(each) or isinstance(each, np.generic)]


def _on_host(values: Any) -> list[np.ndarray]:
    return [np.array((library_of(each) or NUMPY).download(each)) for each in _arrays(values)]


def _distinct_bytes(array: np.ndarray) -> int:
    return array.itemsize * math.prod(
        size for size, stride in zip(array.shape, array.strides, strict=True) if stride or not size
    )


class _Race:
    def __init__(self, graph: ScriptGraph, seed: int, stopwatch: Stopwatch) -> None:
        self._graph, self._seed, self._stopwatch = graph, seed, stopwatch
        self._host: list[Any] = []
        self._shared: list[Any] = []
        statements = graph.parsed.body.everything()
        self._writes = any(each.operation.endswith(("_", "::CallFunction")) for each in statements)
        self._calls: dict[str, Call] = {}
        self._facts: dict[str, dict[str, Any]] = {}

    def _placed(self, library: Any, device: str) -> list[Any]:
        """A copy of the inputs, gaps and all."""

        def place(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            layout = NUMPY.layout(value)
            flat = layout._replace(shape=(layout.span[1] // value.itemsize,), strides=(value.itemsize,))
            memory = NUMPY.view(value, flat, 0).copy() if value.size else np.zeros(1, value.dtype)
            return library.view(library.upload(memory, device), layout, 0)

        return mapped(place, self._host)

    def _fresh(self) -> list[Any]:
        return self._placed(self._stopwatch.library, self._stopwatch.device) if self._writes else self._shared

    def _outcome(self, results: Any, arguments: Any) -> list[np.ndarray]:
        return _on_host([results, arguments if self._writes else []])

    def _draw(self, attempt: int) -> tuple[list[np.ndarray], int, float]:
        """New inputs. Returns our outcome on them, how much of it is results, and the time of the call."""
        self._host = self._graph.example(self._seed + (attempt << 64))
        self._shared = self._placed(self._stopwatch.library, self._stopwatch.device)
        arguments = self._fresh()
        self._stopwatch.wait()
        start = time.perf_counter()
        results = self._graph(*arguments)
        self._stopwatch.wait()
        call_s = time.perf_counter() - start
        return self._outcome(results, arguments), len(_arrays(results)), call_s

    def run(self, number: int, names: Sequence[str], problem: str | None) -> Group:
        graph, stopwatch, notes = self._graph, self._stopwatch, self._graph.notes
        outcome, count, compile_s = self._draw(0)
        attempt = 0
        while any(2 * np.count_nonzero(each != each) > each.size for each in outcome):
            if (attempt := attempt + 1) == _DRAWS:
                notes += (f"a result is mostly NaN on {_DRAWS} sets of inputs, which tests little.",)
                break
            outcome, *_ = self._draw(attempt)
        self._facts[OURS] = {"compile_s": compile_s}
        self._calls[OURS] = functools.partial(graph, *self._shared)
        moved = sum(map(_distinct_bytes, _arrays(self._host))) + sum(each.nbytes for each in outcome[:count])

        judge, skipped = (None, dict.fromkeys(names, problem)) if problem else self._enter_rivals(names)
        if judge is None:
            arguments = self._placed(NUMPY, "cpu")
            judge = Judge("the NumPy interpreter", self._outcome(graph.reference(*arguments), arguments))
        self._facts[OURS]["agreement"] = judge.agreement(outcome, ours=True)

        stopwatch.unsteady.clear()
        streams, replays = stopwatch.as_stream(self._calls), stopwatch.as_graph(self._calls)
        if stopwatch.unsteady and stopwatch.seconds:
            notes += ("the times were unsteady. Stop other programs, or time for longer.",)
        runs = {
            name: Run(stream_s=streams[name], graph_s=replays.get(name), **self._facts[name])
            for name in streams
        }
        return Group(
            number, graph.name, graph.operations, moved, stopwatch.copy_s(moved), runs, skipped, notes
        )

    def _enter_rivals(self, names: Sequence[str]) -> tuple[Judge | None, dict[str, str]]:
        from bitforbit.studies.fuse.torchscript import baselines as groups_rivals
        from bitforbit.studies.fuse.torchscript import replica as groups_torch
        from bitforbit.studies.fuse.torchscript import rounding as groups_rounding

        device, skipped = self._stopwatch.device, {}
        try:
            module, constants = groups_torch.replicate(self._graph.parsed, self._fresh(), device)
        except (RuntimeError, TypeError, IndexError, AttributeError) as error:
            return None, dict.fromkeys(
                names, f"PyTorch cannot run this graph: {groups_rivals.first_line(error)}"
            )

        def outcome(function: Any) -> list[np.ndarray]:
            tensors = _arrays(self._fresh())
            return self._outcome(function(*tensors, *(each.clone() for each in constants)), tensors)

        expected = outcome(module)
        noisy = groups_rounding.nudged(module, [*_arrays(self._fresh()), *constants], self._seed)
        causes = groups_rounding.causes(module, device)
        judge = Judge("eager", expected, causes, (_on_host(each[: len(expected)]) for each in noisy))
        tensors = [*_arrays(self._shared), *(each.clone() for each in constants)]
        for name in names:
            start = time.perf_counter()
            try:
                function, remark = groups_rivals.prepare(name, module, tensors, device)
            except groups_rivals.Unavailable as reason:
                skipped[name] = str(reason)
                continue
            self._stopwatch.wait()
            compile_s = 0.0 if name == "eager" else time.perf_counter() - start
            agreement = None if name == "eager" else judge.agreement(outcome(function), ours=False)
            self._facts[name] = {"compile_s": compile_s, "agreement": agreement, "remark": remark}
            self._calls[name] = functools.partial(function, *tensors)
        return judge, skipped
