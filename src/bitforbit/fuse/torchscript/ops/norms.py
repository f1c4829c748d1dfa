"""Layer and batch normalisation. Where eager's devices give different statistics, these are its CPU's."""

import math

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.fuse.ir import graph
from bitforbit.fuse.ir.graph import Node
from bitforbit.fuse.torchscript import promotion
from bitforbit.fuse.torchscript.ops.reductions import average
from bitforbit.fuse.torchscript.ops.shape import view
from bitforbit.fuse.torchscript.overloads import TENSOR
from bitforbit.fuse.torchscript.promotion import do, is_float, node_as, rounded, write
from bitforbit.fuse.torchscript.tensors import Number, Tensor

Results = tuple[Tensor, Tensor, Tensor]  # with the mean, and the reciprocal of the standard deviation


def _floats(x: Tensor) -> Node:
    if not is_float(x.dtype):
        raise Error(f"PyTorch does not define this for {x.dtype}. Convert the tensor.")
    return node_as(x, promotion.opmath(x.dtype))


def _moments(node: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    mean = average(node, axes)
    centred = do("subtract", node, mean)
    return mean, average(do("multiply", centred, centred), axes)


def _normalised(
    x: Tensor, mean: Node, variance: Node, epsilon: Number, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Node]:
    scale = do("divide", 1, do("sqrt", do("add", variance, node_as(epsilon, mean.dtype))))
    node = do("multiply", do("subtract", _floats(x), mean), scale)
    for operation, term in ("multiply", weight), ("add", bias):
        if term:
            node = do(operation, node, node_as(term, mean.dtype))
    return rounded(promotion.expanded(node, x.shape), x.dtype), scale


def _type_of_first(*tensors: Tensor | None) -> np.dtype:
    return next(tensor.dtype for tensor in tensors if tensor)


@TENSOR("native_layer_norm", results=3)
def native_layer_norm(
    x: Tensor, sizes: list[int], weight: Tensor | None, bias: Tensor | None, epsilon: Number
) -> Results:
    if not sizes or x.shape[-len(sizes) :] != tuple(sizes):
        raise Error(f"shape {x.shape} does not end in {sizes}. Check the sizes of the arguments.")
    mean, variance = _moments(_floats(x), tuple(range(len(x.shape)))[-len(sizes) :])
    result, scale = _normalised(x, mean, variance, epsilon, weight, bias)
    dtype = _type_of_first(weight, bias, x)
    return Tensor.of(result.node, range(len(x.shape))), rounded(mean, dtype), rounded(scale, dtype)


@TENSOR("layer_norm")
def layer_norm(
    x: Tensor,
    sizes: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: Number,
    cudnn: bool = True,
) -> Tensor:
    return native_layer_norm(x, sizes, weight, bias, epsilon)[0]


@TENSOR("native_batch_norm", results=3)
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Number,
    epsilon: Number,
) -> Results:
    """In training it uses the batch's own statistics, and moves the running ones towards them in place."""
    given = weight, bias, running_mean, running_variance
    if len(x.shape) < 2 or any(term and term.shape != x.shape[1:2] for term in given):
        raise Error(
            f"shape {x.shape} needs one parameter for each channel. Check the sizes of the arguments."
        )
    node, channels, axes = _floats(x), x.shape[1], (0, *range(2, len(x.shape)))
    factor, shift, *running = (term and view(term, [channels] + [1] * len(axes[1:])) for term in given)
    if training:
        mean, variance = _moments(node, axes)
        count = math.prod(x.shape[axis] for axis in axes)
        _track(running_mean, mean, momentum)
        _track(running_variance, do("divide", do("multiply", variance, count), count - 1), momentum)
    elif running[0] and running[1]:
        mean, variance = node_as(running[0], node.dtype), node_as(running[1], node.dtype)
    else:
        raise Error("there are no running statistics. Pass them, or put the model in train().")
    result, scale = _normalised(x, mean, variance, epsilon, factor, shift)
    kept = (
        graph.reshape(each, (channels,)) if training else graph.full((0,), 0, node.dtype)
        for each in (mean, scale)
    )
    first, second = (rounded(each, _type_of_first(*given, x)) for each in kept)
    return result, first, second


def _track(running: Tensor | None, latest: Node, momentum: Number) -> None:
    if running:
        share = node_as(momentum, latest.dtype)
        old = do("multiply", do("subtract", 1, share), node_as(running, latest.dtype))
        write(running, do("add", do("multiply", share, graph.reshape(latest, running.shape)), old))


@TENSOR("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Number,
    epsilon: Number,
    cudnn: bool,
) -> Tensor:
    return native_batch_norm(x, weight, bias, running_mean, running_variance, training, momentum, epsilon)[0]
