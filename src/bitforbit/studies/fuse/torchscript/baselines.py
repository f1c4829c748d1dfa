"""PyTorch's fusers. Each one falls back in silence, so each must show a fused kernel before it is timed."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx

from bitforbit.studies.fuse.torchscript.replica import scripted
from bitforbit.studies.harness.isolation import Unavailable

_WARM_UP_CALLS = 4  # TorchScript profiles first, and fuses on a later call.
_BOOKKEEPING = ("aten::size", "aten::__getitem__", "aten::dim")


class Ready(NamedTuple):
    function: Callable[..., Any]
    remark: str = ""


def prepare(name: str, module: fx.GraphModule, tensors: Sequence[torch.Tensor], device: str) -> Ready:
    """Compile a baseline and call it on `tensors`. Raises `Unavailable` if it cannot run as itself."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _BASELINES[name](module, tensors, device)
    except Unavailable:
        raise
    except Exception as error:  # Compilers raise all sorts, and a baseline's failure is only reported.
        raise Unavailable(f"it failed: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def load(name: str) -> None:
    """Importing a compiler is no part of compiling a graph."""
    if name == "Inductor":
        with warnings.catch_warnings(action="ignore"):
            import torch._inductor.compile_fx  # noqa: F401


@contextmanager
def configured(device: str, threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        index = -1 if device == "cpu" else device
        with torch.no_grad(), torch.jit.optimized_execution(True), torch.cuda.device(index):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _nnc_switched(on: bool) -> Iterator[None]:
    """As `torch.jit.fuser` does, without its warnings about nvFuser."""
    jit = torch._C
    switches = (
        jit._jit_set_texpr_fuser_enabled,
        jit._jit_override_can_fuse_on_cpu,
        jit._jit_override_can_fuse_on_gpu,
    )
    before = jit._jit_texpr_fuser_enabled(), jit._jit_can_fuse_on_cpu(), jit._jit_can_fuse_on_gpu()
    try:
        for switch in switches:
            switch(on)
        yield
    finally:
        for switch, state in zip(switches, before, strict=True):
            switch(state)


def _optimised(module: fx.GraphModule, tensors: Sequence[torch.Tensor]) -> tuple[Any, Counter[str]]:
    """A TorchScript function, which keeps the plan that it settles on here, and what is in that plan."""
    function, before = scripted(module), torch.jit.set_fusion_strategy([("STATIC", 10)])
    try:
        for _ in range(_WARM_UP_CALLS):
            function(*tensors)
    finally:
        torch.jit.set_fusion_strategy(before)
    return function, Counter(_kinds(torch.jit.last_executed_optimized_graph()))


def _eager(module: fx.GraphModule, tensors: Sequence[torch.Tensor], device: str) -> Ready:
    """Through TorchScript's interpreter, which launches eager's kernels sooner than Python does."""
    with _nnc_switched(False):
        function, kinds = _optimised(module, tensors)
    if any(kind.endswith("Group") for kind in kinds):
        raise Unavailable("TorchScript fuses it even when told not to")
    return Ready(function)


def _fused(group: str, module: fx.GraphModule, tensors: Sequence[torch.Tensor]) -> Ready | None:
    function, kinds = _optimised(module, tensors)
    if not kinds[group]:
        return None
    unfused = [kind[6:] for kind in kinds if kind.startswith("aten::") and kind not in _BOOKKEEPING]
    return Ready(function, f"leaves {', '.join(unfused)} unfused" if unfused else "")


def _kinds(block: Any) -> Iterator[str]:
    """The kinds of the operations that run when every guard holds."""
    for node in block.nodes():
        yield node.kind()
        for inner in list(node.blocks())[:1]:
            yield from _kinds(inner)


def nnc_works_on_cpu() -> bool:
    return torch._C._llvm_enabled()


def _nnc(module: fx.GraphModule, tensors: Sequence[torch.Tensor], device: str) -> Ready:
    if device == "cpu" and not nnc_works_on_cpu():
        raise Unavailable("this PyTorch was built without LLVM, which NNC needs on a CPU")
    with _nnc_switched(True):
        if ready := _fused("prim::TensorExprGroup", module, tensors):
            return ready
    raise Unavailable("it fuses nothing in this graph")


def _nvfuser(module: fx.GraphModule, tensors: Sequence[torch.Tensor], device: str) -> Ready:
    if device == "cpu":
        raise Unavailable("it needs a GPU")
    with torch.jit.fuser("fuser2"):
        if ready := _fused("prim::CudaFusionGroup", module, tensors):
            return ready
    raise Unavailable("it fuses nothing here: recent versions of TorchScript no longer have it")


def _inductor(module: fx.GraphModule, tensors: Sequence[torch.Tensor], device: str) -> Ready:
    from torch._inductor import metrics

    # Dynamo compiles one code object at most eight times, and each module's `forward` has its own.
    function = torch.compile(module.forward, fullgraph=True, dynamic=False)
    before = metrics.generated_kernel_count  # A hit in its cache counts too.
    function(*tensors)
    if metrics.generated_kernel_count == before:
        raise Unavailable("it generates no kernel for this graph")
    return Ready(function)


_BASELINES = {"eager": _eager, "NNC": _nnc, "nvFuser": _nvfuser, "Inductor": _inductor}
