"""Backward passes in a worker, through PyTorch's autograd or `jax.vjp`."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from bitforbit.audit.data.frameworks import FRAMEWORKS, framework_of
from bitforbit.audit.data.trees import parts_of
from bitforbit.audit.worker.arguments import PlacedArguments
from bitforbit.audit.worker.weights import Weights

Forward = Callable[[tuple[Any, ...]], Any]


@dataclass(frozen=True)
class Derivatives:
    """What a function's backward pass offers."""

    reached: frozenset[str] = frozenset()  # the arguments and parameters that get a gradient
    handwritten: bool = False  # whether part of it was written by hand, and not derived by the library
    inside: bool = False  # whether the function runs a backward pass itself
    flat: frozenset[str] = frozenset()  # those of `reached` whose gradient is zero, as that of rounding is


def _floats(result: Any) -> dict[str, Any]:
    return {
        f"cotangent of {path}": part
        for path, part in parts_of(result, "result")
        if framework_of(part) and any(kind in str(part.dtype) for kind in ("float", "complex"))
    }


def _numbers(placed: PlacedArguments) -> dict[str, int]:
    return {array.leaf.path: i for i, array in enumerate(placed.case.inputs.arrays) if array.needs_gradient}


def _is_jax(placed: PlacedArguments) -> bool:
    return any(map(FRAMEWORKS["jax"].owns, placed.views))


def _of_arrays(forward: Forward, placed: PlacedArguments) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the forward pass as a function of the differentiated arrays alone, and those arrays."""
    numbers = _numbers(placed)

    def function(arrays: dict[str, Any]) -> dict[str, Any]:
        given = {numbers[path]: array for path, array in arrays.items()}
        return _floats(forward(placed.arguments_with([given.get(*pair) for pair in enumerate(placed.views)])))

    return function, {path: placed.views[number] for path, number in numbers.items()}


def _torch_forward(forward: Forward, placed: PlacedArguments, weights: Weights) -> tuple[Any, dict[str, Any]]:
    leaves = {path: placed.views[number] for path, number in _numbers(placed).items()}
    leaves |= {name: weights.parameter(name) for name in placed.case.inputs.backward or ()}
    with sys.modules["torch"].enable_grad():
        return _floats(forward(placed.arguments)), leaves


def _nodes(outputs: dict[str, Any]) -> set[Any]:
    queue, found = [getattr(output, "grad_fn", None) for output in outputs.values()], set()
    while queue:
        if (node := queue.pop()) is not None and node not in found:
            found.add(node)
            queue += [following for following, _ in node.next_functions]
    return found


def _torch_backward(
    outputs: dict[str, Any], leaves: dict[str, Any], cotangents: dict[str, Any]
) -> Callable[[], dict[str, Any]]:
    """Return the backward pass, which leaves out what gets no gradient.

    `autograd.grad` copies nothing, and so shows a reused buffer. But a backward pass that runs others within
    it, as a reentrant checkpoint does, needs `backward`. Either may add to a leaf's `grad` by itself.
    """
    autograd, nodes = sys.modules["torch"].autograd, _nodes(outputs)
    tracked = {path: part for path, part in outputs.items() if getattr(part, "requires_grad", False)}
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    roots, seeds = [*tracked.values()], [cotangents[path] for path in tracked]
    in_graph = {id(node.variable) for node in nodes if node.name().endswith("::AccumulateGrad")}
    hides = any(id(leaf) not in in_graph for leaf in wanted.values())
    nested = any(hasattr(node, "_forward_cls") and (hides or "Checkpoint" in node.name()) for node in nodes)

    def backward() -> dict[str, Any]:
        returned = [None] * len(wanted)
        if nested:
            autograd.backward(roots, seeds)
        elif roots and wanted:
            returned = autograd.grad(roots, [*wanted.values()], seeds, allow_unused=True)
        found = {}
        for (name, leaf), gradient in zip(wanted.items(), returned, strict=True):
            if parts := [part for part in (gradient, leaf.grad) if part is not None]:
                found[name] = functools.reduce(operator.add, parts)
        return found

    return backward


def after_forward(forward: Forward, placed: PlacedArguments, weights: Weights) -> Callable[[], Any]:
    """Run the forward pass, and return the backward pass, which gives the gradients by name."""
    inputs = placed.case.inputs
    cotangents = {inputs.arrays[number].leaf.path: placed.views[number] for number in inputs.cotangents}
    if _is_jax(placed):
        jax = sys.modules["jax"]
        outputs, pull_back = jax.block_until_ready(jax.vjp(*_of_arrays(forward, placed)))
        return lambda: pull_back({path: cotangents[path] for path in outputs})[0]
    outputs, leaves = _torch_forward(forward, placed, weights)
    gradients = _torch_backward(outputs, leaves, cotangents)
    # A backward pass may use the result's memory for its own, which the caller still holds.
    kept = {f"{path.removeprefix('cotangent of ')}, afterwards": part for path, part in outputs.items()}

    def backward() -> dict[str, Any]:
        found = gradients()
        found |= {name: leaf.new_zeros(leaf.shape) for name, leaf in leaves.items() if name not in found}
        return {name: found[name] for name in leaves} | (kept if placed.case.between else {})

    return backward


def compared(gradients: dict[str, Any], placed: PlacedArguments, weights: Weights) -> dict[str, Any]:
    """Return gradients as dense arrays in the reference's shapes."""
    dense = {
        name: part.to_dense() if getattr(part, "is_sparse", False) else part
        for name, part in gradients.items()
    }
    return dense | {
        name: weights.as_reference(name, dense[name]) for name in placed.case.inputs.backward or ()
    }


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _equations(inner)


def _is_users_rule(equation: Any) -> bool:
    """JAX has rules of its own for functions such as `relu`, which do not count."""
    if not equation.primitive.name.startswith(("custom_vjp", "custom_jvp")):
        return False
    inner = getattr(equation.params.get("call_jaxpr"), "jaxpr", None)
    source = getattr(getattr(inner, "debug_info", None), "func_src_info", "")
    return sys.modules["jax"].__path__[0] not in str(source)


def _has_users_node(outputs: dict[str, Any]) -> bool:
    for node in _nodes(outputs):
        if node.name().startswith("CompiledFunction"):  # It hides what torch.compile has traced.
            if defines_functions():
                return True
        elif hasattr(node, "_forward_cls") or "CppNode" in node.name():
            return True
    return False


def defines_functions() -> bool:
    """Whether this process has a `torch.autograd.Function` that is not PyTorch's own."""
    classes = sys.modules["torch"].autograd.Function.__subclasses__()
    return any(not one.__module__.startswith("torch.") for one in classes)


def derivatives(forward: Forward, placed: PlacedArguments, weights: Weights, needed: bool) -> Derivatives:
    """Try the backward pass, unless it is neither `needed` nor written by hand."""
    if _is_jax(placed):
        jax, (function, arrays) = sys.modules["jax"], _of_arrays(forward, placed)
        if not (needed or any(map(_is_users_rule, _equations(jax.make_jaxpr(function)(arrays))))):
            return Derivatives()
        outputs, pull_back = jax.vjp(function, arrays)
        noise = functools.partial(jax.random.normal, jax.random.key(0))
        (gradients,) = pull_back({path: noise(part.shape, part.dtype) for path, part in outputs.items()})
        return Derivatives(frozenset(path for path, part in gradients.items() if part.any()), True)
    outputs, leaves = _torch_forward(forward, placed, weights)
    if any(leaf.grad is not None for leaf in leaves.values()):
        return Derivatives(inside=True)
    if not ((handwritten := _has_users_node(outputs)) or needed):
        return Derivatives()
    noise = sys.modules["torch"].randn_like
    cotangents = {
        path: noise(part) for path, part in outputs.items() if getattr(part, "requires_grad", False)
    }
    found = _torch_backward(outputs, leaves, cotangents)()
    flat = (name for name, gradient in found.items() if not (gradient.is_sparse or gradient.any()))
    return Derivatives(frozenset(found), handwritten, flat=frozenset(flat))
