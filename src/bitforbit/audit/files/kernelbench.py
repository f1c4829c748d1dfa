"""KernelBench's form: `Model`, `ModelNew`, `get_inputs` and `get_init_inputs`. This runs in workers."""

import importlib
from collections.abc import Callable
from typing import Any

from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.worker import memory

TOLERANCE = 1e-4


def default_device() -> str:
    return "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"


def inputs(problem: Script, rng: Any) -> Any:
    """Draw the inputs. PyTorch is seeded after the file has run, because the file may seed it too."""
    module = problem.module()
    importlib.import_module("torch").manual_seed(int(rng.integers(2**32)))
    return tuple(module.get_inputs())


def model(
    problem: Script, script: Script, name: str, device: str, seed: int, evaluating: bool, wide: bool = False
) -> Callable[..., Any]:
    """Build a model. Every model starts from the same seed, and so gets the same weights."""
    with memory.gc_paused():
        torch = importlib.import_module("torch")
    torch.set_grad_enabled(False)
    model_class, module = getattr(script.module(), name), problem.module()
    torch.manual_seed(seed)
    arguments = module.get_init_inputs() if hasattr(module, "get_init_inputs") else []
    torch.manual_seed(seed)
    built = model_class(*(arg.to(device) if torch.is_tensor(arg) else arg for arg in arguments)).to(device)
    if wide:
        built = built.double()
    return built.eval() if evaluating else built
