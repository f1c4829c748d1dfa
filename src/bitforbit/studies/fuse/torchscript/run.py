"""Check and time TorchScript graphs beside eager PyTorch, and whichever of its fusers really run."""

import functools
import importlib
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.arrays import CUPY, NUMPY, TORCH, library_of
from bitforbit.core.errors import Error, to_install, whole_number
from bitforbit.core.progress import Progress, quiet
from bitforbit.fuse.torchscript.load import ScriptGraph, leaves, load_selected, map_leaves
from bitforbit.studies.fuse.torchscript.checks import Checker
from bitforbit.studies.fuse.torchscript.results import BASELINES, Benchmark, Group, Run
from bitforbit.studies.fuse.torchscript.speed import Call, Timer
from bitforbit.studies.harness.isolation import Unavailable
from bitforbit.studies.harness.study import OURS, choose

_DRAWS = 10  # One unlucky coefficient under a root makes a whole result NaN, and any two NaNs agree.


def benchmark(
    path_or_text: str | os.PathLike[str],
    ids: Sequence[int] | None = None,
    device: str = "auto",
    baselines: Sequence[str] = BASELINES,
    seed: int = 0,
    threads: int | None = None,
    seconds: float = 0.2,
    progress: Progress = quiet,
) -> Benchmark:
    """Time the graphs with these `ids`, or all, for about `seconds` an implementation and graph.

    Compile times are those of the first call, so they show whatever each compiler has in its cache.
    """
    chosen, names = devices.resolve(device), choose("baseline", baselines, BASELINES)
    if chosen.kind == "reference":
        raise Error("The reference is too slow to time. Choose auto, cpu, cuda or cuda:N.")
    seed, cores = whole_number(seed, "The seed", 0), pool.thread_count(threads)
    graphs = load_selected(path_or_text, ids, cores)
    progress("Loading compilers", 0, 0)
    problem = _torch_problem(chosen) if names else "no baseline was asked for"
    library = TORCH if not problem else NUMPY if chosen.kind == "cpu" else CUPY
    timer, groups, refused = Timer(library, chosen.name, cores, seconds, seed), [], {}
    with _compilers_loaded(timer, names):
        for done, (number, graph) in enumerate(graphs.items()):
            progress("Timing graphs", done, len(graphs))
            try:
                groups.append(_Comparison(graph, seed, timer).run(number, names, problem))
            except Error as error:
                refused[number] = str(error)
    if not groups:
        raise Error(next(iter(refused.values())))
    version = None if problem else str(importlib.import_module("torch").__version__)
    threads = cores if chosen.kind == "cpu" else None
    return Benchmark(chosen.name, chosen.description, threads, seed, version, tuple(groups), refused)


def _torch_problem(device: devices.Device) -> str | None:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError):
        return f"PyTorch is not installed: {to_install('rivals')}"
    return None if device.kind == "cpu" or torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def _compilers_loaded(timer: Timer, names: Sequence[str]) -> AbstractContextManager[Any]:
    """Imports each compiler before any clock starts, and selects the device."""
    importlib.import_module(f"bitforbit.fuse.runtime.{'cpu' if timer.device == 'cpu' else 'cuda'}")
    if timer.library is CUPY:
        return importlib.import_module("cupy").cuda.Device(devices.resolve(timer.device).index)
    if timer.library is NUMPY:
        return nullcontext()
    from bitforbit.studies.fuse.torchscript import baselines

    for name in names:
        baselines.load(name)
    return baselines.configured(timer.device, timer.threads)


def _arrays(values: Any) -> list[Any]:
    return [leaf for leaf in leaves(values) if library_of(leaf) or isinstance(leaf, np.generic)]


def _on_host(values: Any) -> list[np.ndarray]:
    return [np.array((library_of(array) or NUMPY).download(array)) for array in _arrays(values)]


def _distinct_bytes(array: np.ndarray) -> int:
    axes = zip(array.shape, array.strides, strict=True)
    return array.itemsize * math.prod(size for size, stride in axes if stride or not size)


class _Comparison:
    """One graph. If it writes to its inputs, each checked call gets fresh copies of them."""

    def __init__(self, graph: ScriptGraph, seed: int, timer: Timer) -> None:
        self._graph, self._seed, self._timer = graph, seed, timer
        self._host: list[Any] = []
        self._shared: list[Any] = []
        statements = graph.parsed.body.walk()
        self._writes = any(
            node.operation.endswith(("_", "::CallFunction", "batch_norm")) for node in statements
        )
        self._calls: dict[str, Call] = {}
        self._facts: dict[str, dict[str, Any]] = {}

    def _uploaded(self, library: Any, device: str) -> list[Any]:
        """A copy of the inputs, gaps and all."""

        def upload(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            layout = NUMPY.layout(value)
            flat = layout._replace(shape=(layout.span[1] // value.itemsize,), strides=(value.itemsize,))
            memory = NUMPY.view(value, flat, 0).copy() if value.size else np.zeros(1, value.dtype)
            return library.view(library.upload(memory, device), layout, 0)

        return map_leaves(upload, self._host)

    def _fresh(self) -> list[Any]:
        return self._uploaded(self._timer.library, self._timer.device) if self._writes else self._shared

    def _outcome(self, results: Any, arguments: Any) -> list[np.ndarray]:
        return _on_host([results, arguments if self._writes else []])

    def _draw(self, attempt: int) -> tuple[list[np.ndarray], int, float]:
        """Draw inputs. Returns our outcome, how many of its arrays are results, and the time of the call."""
        self._host = self._graph.example(self._seed + (attempt << 64))
        self._shared = self._uploaded(self._timer.library, self._timer.device)
        arguments = self._fresh()
        results, call_s = self._timer.timed(lambda: self._graph(*arguments))
        return self._outcome(results, arguments), len(_arrays(results)), call_s

    def run(self, number: int, names: Sequence[str], problem: str | None) -> Group:
        graph, timer, notes = self._graph, self._timer, self._graph.notes
        outcome, count, compile_s = self._draw(0)
        attempt = 0
        while any(2 * np.count_nonzero(array != array) > array.size for array in outcome):
            if (attempt := attempt + 1) == _DRAWS:
                notes += (f"a result is mostly NaN on {_DRAWS} sets of inputs, which tests little.",)
                break
            outcome, *_ = self._draw(attempt)
        self._facts[OURS] = {"compile_s": compile_s}
        self._calls[OURS] = functools.partial(graph, *self._shared)
        moved = sum(map(_distinct_bytes, _arrays(self._host))) + sum(a.nbytes for a in outcome[:count])

        checker, skipped = (None, dict.fromkeys(names, problem)) if problem else self._add_baselines(names)
        if checker is None:
            arguments = self._uploaded(NUMPY, "cpu")
            checker = Checker("the NumPy interpreter", self._outcome(graph.reference(*arguments), arguments))
        self._facts[OURS]["agreement"] = checker.agreement(outcome, ours=True)

        timer.unsteady = False
        streams, replays = timer.as_stream(self._calls), timer.as_graph(self._calls)
        if timer.unsteady and timer.seconds:
            notes += ("the times were unsteady. Stop other programs, or time for longer.",)
        runs = {n: Run(stream_s=streams[n], graph_s=replays.get(n), **self._facts[n]) for n in streams}
        return Group(number, graph.name, graph.operations, moved, timer.copy_s(moved), runs, skipped, notes)

    def _add_baselines(self, names: Sequence[str]) -> tuple[Checker | None, dict[str, str]]:
        from bitforbit.studies.fuse.torchscript import baselines, replica, rounding

        device, skipped = self._timer.device, {}
        try:
            module, constants = replica.replicate(self._graph.parsed, self._fresh(), device)
        except (RuntimeError, TypeError, IndexError, AttributeError) as error:
            return None, dict.fromkeys(names, f"PyTorch cannot run this graph: {baselines.first_line(error)}")

        def outcome(function: Any) -> list[np.ndarray]:
            tensors = _arrays(self._fresh())
            return self._outcome(function(*tensors, *(tensor.clone() for tensor in constants)), tensors)

        expected = outcome(module)
        noisy = rounding.perturbed(module, [*_arrays(self._fresh()), *constants], self._seed)
        causes = rounding.causes(module, device)
        checker = Checker("eager", expected, causes, (_on_host(trial[: len(expected)]) for trial in noisy))
        tensors = [*_arrays(self._shared), *(tensor.clone() for tensor in constants)]
        for name in names:
            try:
                prepare = functools.partial(baselines.prepare, name, module, tensors, device)
                (function, remark), seconds = self._timer.timed(prepare)
            except Unavailable as reason:
                skipped[name] = str(reason)
                continue
            compile_s = 0.0 if name == "eager" else seconds
            agreement = None if name == "eager" else checker.agreement(outcome(function), ours=False)
            self._facts[name] = {"compile_s": compile_s, "agreement": agreement, "remark": remark}
            self._calls[name] = functools.partial(function, *tensors)
        return checker, skipped
