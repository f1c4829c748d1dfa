"""GPU MODE's form: a folder with task.yml and reference.py, and submissions that define `custom_kernel`."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bitforbit.audit.data.frameworks import FRAMEWORKS, as_bytes, intercepting_torch
from bitforbit.audit.data.tolerances import Bits, Close, Match
from bitforbit.audit.data.trees import map_leaves, parts_of
from bitforbit.audit.files.module_loader import Script
from bitforbit.core import yaml_text
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable
from bitforbit.core.text import decode

TASK_FILE = "task.yml"
_MAX_BYTES = 1 << 20
_MAX_BENCHMARK_BYTES = 256 << 20  # of inputs in all, which are copied through the temporary folder
_UNWRITTEN = 0x5A
_SEED_STEP = 10_007
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty")


@dataclass(frozen=True)
class Task:
    """A task's files, and what `examined` finds out about its data."""

    modules: tuple[tuple[str, str], ...]  # the name under which each file is imported, and its path
    shapes: tuple[dict[str, Any], ...]  # the first benchmark, and then the tests
    benchmarks: tuple[dict[str, Any], ...] = ()  # the others
    is_tuple: bool = False  # whether the parts of its data are passed to the audit as separate arguments
    outputs: tuple[int, ...] = ()
    narrowed: str | None = None  # the inputs' format, if the reference returns float64 for narrower ones

    def module(self, name: str) -> Any:
        if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
            sys.meta_path.insert(0, _Finder(dict(self.modules)))
        return importlib.import_module(name)


@dataclass
class _Finder:
    paths: dict[str, str]

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        return importlib.util.spec_from_file_location(name, self.paths[name]) if name in self.paths else None


def read(file: Path) -> Task:
    """Read task.yml. No code of the task is run."""
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise Error(f"{file} is larger than {_MAX_BYTES >> 20} MB. Name a GPU MODE task.")
        spec = yaml_text.load(decode(file.read_bytes(), file), str(file))
        sources = {entry["name"]: file.parent / entry["source"] for entry in spec["files"]}
        benchmarks, tests = (
            [{str(key): value for key, value in shape.items()} for shape in spec.get(kind) or ()]
            for kind in ("benchmarks", "tests")
        )
        modules = {
            Path(name).stem: str(path.resolve()) for name, path in sources.items() if path.suffix == ".py"
        }
    except OSError as error:
        raise unreadable(file, error) from None
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise Error(
            f"{file} is not a GPU MODE task ({reason}). It needs files, and tests or benchmarks."
        ) from None
    if "reference" not in modules or not (benchmarks or tests) or spec.get("multi_gpu"):
        raise Error(f"{file} has no reference.py, no tests, or several GPUs. Name a Python task for one GPU.")
    return Task(tuple(modules.items()), (*benchmarks[:1], *tests), tuple(benchmarks[1:]))


def inputs(task: Task, rng: Any, /, **shape: Any) -> tuple[Any, ...]:
    """The seeds count on from the task's own, since a task may use its seed as a value too."""
    seed, draw = rng.bit_generator.seed_seq.entropy
    seeds = {"seed": shape["seed"] + draw + _SEED_STEP * seed} if "seed" in shape else {}
    data = task.module("reference").generate_input(**shape | seeds)
    return data if task.is_tuple else (data,)


def _narrowed(task: Task, result: Any) -> Any:
    torch = importlib.import_module("torch")

    def narrow(_: str, part: Any) -> Any:
        is_double = torch.is_tensor(part) and part.dtype == torch.float64
        return part.to(getattr(torch, str(task.narrowed))) if is_double else part

    return map_leaves(result, narrow)


def finish(task: Task) -> Callable[[Any], Any] | None:
    return functools.partial(_narrowed, task) if task.narrowed else None


def reference(task: Task) -> Callable[..., Any]:
    """The reference may use the outputs as scratch space, so it gets its own and only its result counts."""
    kernel = task.module("reference").ref_kernel

    def call(*parts: Any) -> Any:
        parts = tuple(
            part.new_empty(part.shape) if i in task.outputs else part for i, part in enumerate(parts)
        )
        return kernel(parts if task.is_tuple else parts[0])

    return call


def submission(task: Task, script: Script) -> Callable[..., Any]:
    task.module("torch")
    kernel = script.module().custom_kernel
    return (lambda *parts: kernel(parts)) if task.is_tuple else kernel


@contextlib.contextmanager
def _watching(tolerances: list[tuple[float, float]]) -> Iterator[None]:
    """Mark the memory that PyTorch leaves uninitialised, and note the tolerances that comparisons get."""

    def note(values: dict[str, Any]) -> None:
        if all(isinstance(values.get(name), int | float) for name in ("rtol", "atol")):
            tolerances.append((values["rtol"], values["atol"]))

    def intercept(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        result, name = function(*arguments, **options), getattr(function, "__name__", "")
        if name in _ALLOCATORS:
            result.untyped_storage().fill_(_UNWRITTEN)
        if name in ("allclose", "isclose"):
            note({"rtol": 1e-5, "atol": 1e-8, **options})
        return result

    sys.setprofile(lambda frame, event, _: note(frame.f_locals) if event == "call" else None)
    try:
        with intercepting_torch(intercept):
            yield
    finally:
        sys.setprofile(None)


def _tolerance(task: Task, data: Any) -> tuple[tuple[float, float] | None, Any]:
    """Return the rtol and atol that the task's own check applies to some data, and the reference's result."""
    result, tolerances = reference(task)(*(data if task.is_tuple else (data,))), list[Any]()
    with _watching(tolerances):
        task.module("reference").check_implementation(data, result)
    return max(tolerances, default=None), result


def _affordable(task: Task, tolerance: tuple[float, float] | None) -> Iterator[dict[str, Any]]:
    """Yield the first few further benchmarks, since a submission often has a path of its own for each.

    One tolerance serves the whole audit, so this stops where the task would allow more.
    """
    sizes: list[int] = []
    for shape in task.benchmarks:
        try:
            data = task.module("reference").generate_input(**shape)
            sizes += [getattr(part, "nbytes", 0) for _, part in parts_of(data)]
            if sum(sizes) > _MAX_BENCHMARK_BYTES or _tolerance(task, data)[0] != tolerance:
                return
        except RuntimeError:  # It does not fit on this device.
            return
        yield shape


def examined(task: Task) -> tuple[Task, Match]:
    """Find the task's output arguments, and the tolerance that its own check applies to the first shape."""
    torch, module = importlib.import_module("torch"), task.module("reference")
    with _watching([]):
        data = module.generate_input(**task.shapes[0])
    parts = data if type(data) is tuple else (data,)
    tensors = {i: part for i, part in enumerate(parts) if torch.is_tensor(part) and part.numel()}
    heads = {i: FRAMEWORKS["torch"].to_host(part.reshape(-1)[:4096]) for i, part in tensors.items()}
    outputs = tuple(i for i, head in heads.items() if (as_bytes(head) == _UNWRITTEN).all())
    task = replace(task, is_tuple=type(data) is tuple, outputs=outputs)
    tolerance, result = _tolerance(task, data)
    task = replace(task, shapes=(*task.shapes, *_affordable(task, tolerance)))
    formats = [part.dtype for part in tensors.values() if part.is_floating_point()]
    if formats and torch.float64 not in formats and getattr(result, "dtype", None) == torch.float64:
        task = replace(task, narrowed=str(max(formats, key=lambda one: one.itemsize)).removeprefix("torch."))
    return task, Close(*tolerance) if tolerance else Bits(signed_zeros=False)
