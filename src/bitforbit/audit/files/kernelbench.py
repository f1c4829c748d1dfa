"""KernelBench's form: `Model`, `ModelNew`, `get_inputs` and `get_init_inputs`. This runs in workers."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bitforbit.audit.data.inputs import seed_torch
from bitforbit.audit.files.constants import MIN_WIDTH, constants_of, sizes_in
from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.worker import memory

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-2}  # as in KernelBench's own harness


def default_device() -> str:
    return "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"


def varied_sizes(problem: Script, overrides: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes of the inputs, and the model's widths, after some more overrides."""
    constants = constants_of(problem)
    widths = {name: size for name, size in constants.sizes("get_init_inputs").items() if size >= MIN_WIDTH}
    sizes = constants.sizes("get_inputs") | {name: widths[name] for name in widths if "group" not in name}
    for name, value in overrides.items():
        sizes |= {key: size for key, size in sizes_in(name, value).items() if key in sizes}
    return {name: size for name, size in sizes.items() if size > 0}


def _cast(part: Any, precision: str | None, device: str | None = None) -> Any:
    torch = importlib.import_module("torch")
    if not torch.is_tensor(part):
        return part
    return part.to(device, getattr(torch, precision) if precision and part.is_floating_point() else None)


def inputs(problem: Script, precision: str | None, rng: Any, /, **sizes: int) -> Any:
    """Draw the inputs. PyTorch is seeded after the file has run, because the file may seed it too."""
    module = problem.module()
    with constants_of(problem).changed(sizes):
        seed_torch(int(rng.integers(2**32)))
        return tuple(_cast(part, precision) for part in module.get_inputs())


@dataclass(frozen=True)
class ModelSetup:
    """Builds a model. Every model starts from the same seed, as in KernelBench's own harness."""

    problem: Script
    script: Script
    name: str
    device: str
    seed: int
    evaluating: bool
    precision: str | None

    def __call__(self, sizes: Mapping[str, int] | None = None) -> Callable[..., Any]:
        with memory.gc_paused():
            torch = importlib.import_module("torch")
        torch.set_grad_enabled(False)
        model_class, module = getattr(self.script.module(), self.name), self.problem.module()
        torch.manual_seed(self.seed)
        with constants_of(self.problem).changed(sizes or {}):
            arguments: Any = getattr(module, "get_init_inputs", list)()
        torch.manual_seed(self.seed)
        built = model_class(*(_cast(argument, None, self.device) for argument in arguments)).to(self.device)
        if self.precision:
            built = built.to(getattr(torch, self.precision))
        return built.eval() if self.evaluating else built

    def for_sizes(self, sizes: Mapping[str, int]) -> Callable[..., Any] | None:
        """Build the model for other sizes. Returns None if the usual one takes those too."""
        usual = constants_of(self.problem).sizes("get_init_inputs")
        return self(sizes) if any(sizes.get(name, size) != size for name, size in usual.items()) else None
