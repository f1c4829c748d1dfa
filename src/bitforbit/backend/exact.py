"""What may be left to PyTorch: operations that have one right answer on any device, in any batch."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bitforbit.core.errors import Error

# The names are those of Python's functions and methods, and of ATen's operators, without underscores at
# their ends. These rearrange numbers, and a fused kernel can take them in.
MOVES = frozenset(
    """
    getitem getattr size dim numel view reshape view_as reshape_as flatten unflatten clone contiguous
    unsqueeze squeeze expand expand_as broadcast_to permute transpose swapaxes swapdims movedim t narrow
    select slice unbind split split_with_sizes chunk cat concat concatenate stack flip roll detach alias
    unsafe_view to type_as float double half bfloat16 long int bool where masked_fill zeros ones full
    zeros_like ones_like full_like new_zeros new_ones new_full
    """.split()  # noqa: SIM905
)
# These copy, compare or choose numbers, or round one to another type.
EXACT = MOVES | frozenset(
    """
    setitem to_copy copy fill zero cpu cuda type tensor as_tensor new_tensor scalar_tensor lift_fresh
    lift_fresh_copy empty empty_like new_empty empty_strided new_empty_strided eye resize set record_stream
    pin_memory item tolist local_scalar_dense is_nonzero stride storage_offset as_strided index unsafe_index
    index_select gather take take_along_dim masked_select index_fill index_copy masked_scatter embedding
    repeat repeat_interleave tile constant_pad_nd tril triu diagonal unfold nonzero count_nonzero eq ne lt
    le gt ge equal isin isnan isinf isfinite isneginf isposinf any all argmax argmin bucketize searchsorted
    assert_async assert_tensor_metadata
    """.split()  # noqa: SIM905
)
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parent), "<"


def has_floats(values: Any) -> bool:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def name_of(operator: Any) -> str:
    """Another library's operator keeps its namespace, since it may share a name with one of ATen's."""
    name = operator.overloadpacket.__name__.strip("_")
    return name if operator.namespace == "aten" else f"{operator.namespace}::{name}"


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name_of(operator)


def is_exact(operator: Any, args: tuple, kwargs: dict) -> bool:
    """Whether an operator is exact for floats."""
    name = name_of(operator)
    if name in ("index_put", "index_put_impl"):
        return not any(args[3:4])  # It does not accumulate.
    if name == "scatter":
        return "reduce" not in kwargs
    return name in EXACT or operator.is_view or operator.namespace in ("bitforbit", "profiler")


def users_line() -> str:
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_LIBRARIES)]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else "an unknown line"


class Watch(TorchDispatchMode):
    """Refuses the arithmetic that PyTorch would do itself, whatever kept it out of a graph."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would compile nothing under this mode.

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_exact(operator, args, kwargs):
            return operator(*args, **kwargs)
        if not is_random(operator) and not has_floats((args, kwargs)):
            result = operator(*args, **kwargs)
            if not has_floats(result):
                return result
        raise Error(
            f"{operator} at {users_line()} is outside the compiled graph, so PyTorch would compute it, with "
            "bits that depend on the batch and the device. The usual cause is a graph break, which "
            "torch.compile(..., fullgraph=True) shows. Others are torch.compiler.disable or set_stance, an "
            "error that Dynamo suppressed, and its limit on recompiling, which torch.compiler.reset() lifts."
        )
