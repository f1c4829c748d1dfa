"""KernelBench's form: `Model`, `ModelNew`, `get_inputs` and `get_init_inputs`. All this runs in workers."""

import importlib
from collections.abc import Callable
from typing import Any

from bitforbit.audit.files.module_loader import Script
from bitforbit.audit.worker import memory

TOLERANCE = 1e-4


def default_device() -> str:
    return "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"


def inputs(problem: Script, rng: Any) -> Any:
    """`get_inputs` draws from PyTorch's global generator, which running the file may have seeded anew."""
    module = problem.module()
    importlib.import_module("torch").manual_seed(int(rng.integers(2**32)))
    return tuple(module.get_inputs())


def model(
    problem: Script, script: Script, name: str, device: str, seed: int, evaluating: bool, wide: bool = False
) -> Callable[..., Any]:
    """Every model is built from the same seed, and so gets the same weights."""
    with memory.uncollected():
        torch = importlib.import_module("torch")
    torch.set_grad_enabled(False)
    make, given = getattr(script.module(), name), problem.module()
    torch.manual_seed(seed)
    arguments = given.get_init_inputs() if hasattr(given, "get_init_inputs") else []
    torch.manual_seed(seed)
    built = make(*(each.to(device) if torch.is_tensor(each) else each for each in arguments)).to(device)
    if wide:
        built = built.double()
    return built.eval() if evaluating else built
