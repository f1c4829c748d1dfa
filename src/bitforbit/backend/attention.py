"""Attention, from `core.matmul` and the softmax. A query's bits depend only on the keys that it sees."""

import contextvars
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from bitforbit.backend import masks
from bitforbit.backend.segments import Segment, cast
from bitforbit.core import devices
from bitforbit.core.arrays import TORCH, Layout
from bitforbit.core.errors import Error
from bitforbit.core.matmul import cpu
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.torchscript.promotion import opmath
from bitforbit.softmax import softmax

_WIDTH_STEP = 128  # Rows of scores are padded to a multiple, so that a new length seldom needs a new plan.
_BLOCK_QUERIES = {"cpu": 64, "cuda": 128}  # A block leaves out the keys that none of its queries sees.
_BLOCK_SCORES = 1 << 27

# What a graph's layers have learnt from the masks that they share. Each entry keeps its mask alive.
known_masks: contextvars.ContextVar[dict] = contextvars.ContextVar("known_masks")


class _Block(NamedTuple):
    """Queries whose scores are in memory together."""

    queries: slice
    keys: slice | torch.Tensor
    least: int  # Every query sees this many keys, and none more than `most`.
    most: int
    counts: torch.Tensor  # (batch, heads, queries, 1)
    blind: torch.Tensor | None  # Queries that see nothing, such as padding on the left. They give zeros.


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """PyTorch's `scaled_dot_product_attention`."""
    if dropout_p:
        raise Error("Attention has dropout, which no two devices draw alike. Put the model in eval().")
    if (scale is not None and scale <= 0) or (is_causal and attn_mask is not None) or query.ndim > 4:
        raise Error("Attention needs a scale above 0, at most four axes, and a mask or is_causal, not both.")
    if not query.dtype == key.dtype == value.dtype or not query.device == key.device == value.device:
        raise Error("Attention's queries, keys and values differ in type or device. Convert them.")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v, mask = map(_with_four_axes, (query, key, value, attn_mask))
    if k.shape[:2] != v.shape[:2] or q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1]:
        q, k, v = _broadcast(q, k, v)
    real = torch.float64 if q.dtype == torch.float64 else torch.float32
    (batch, heads, queries, depth), keys, width = q.shape, k.shape[2], v.shape[3]
    # It lies as the next layer reads it, with a token's heads side by side.
    out = q.new_empty_strided(
        (batch, heads, queries, width), (queries * heads * width, width, heads * width, 1), dtype=real
    )
    if out.numel():
        temperature = math.sqrt(depth) if scale is None else 1 / scale
        bias = None if mask is None or mask.dtype == torch.bool else mask.expand(-1, -1, queries, keys)
        q = cast(q, real)
        for block in _known_blocks(mask, is_causal, batch * heads, queries, keys, q.device):
            _attend(out, q, k, v, bias, temperature, block)
    out = cast(out, query.dtype)
    return out if rank == 4 else out[(0,) * (4 - rank)]


def _with_four_axes(x: Any) -> Any:
    return x if x is None or x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _broadcast(*tensors: torch.Tensor) -> Iterator[torch.Tensor]:
    batch, heads = (max(x.shape[axis] for x in tensors) for axis in (0, 1))
    for x in tensors:
        each = x if x.shape[1] in (1, heads) else x.repeat_interleave(heads // x.shape[1], 1)
        yield each.expand(batch, heads, -1, -1)


def _known_blocks(mask: torch.Tensor | None, *facts: Any) -> list[_Block]:
    known = known_masks.get({})
    key = *facts, mask is None or (mask.data_ptr(), mask.shape, mask.stride(), mask.dtype)
    if key not in known:
        known[key] = mask, list(_blocks(mask, *facts))
    return known[key][1]


def _blocks(
    mask: torch.Tensor | None, is_causal: bool, matrices: int, queries: int, keys: int, device: torch.device
) -> Iterator[_Block]:
    if mask is None or not keys:
        counts = np.minimum(np.arange(1, queries + 1), keys) if is_causal else np.full(queries, keys)
        runs = [masks.Run(0, queries, slice(0, None), counts.astype(np.int32)[None, None])]
    else:
        runs = masks.runs_of(mask, queries, keys)
    height = max(1, min(_BLOCK_QUERIES[device.type], _BLOCK_SCORES // (matrices * max(keys, 1))))
    for start, stop, chosen, counts in runs:
        there = torch.from_numpy(counts[..., None]).to(device)
        for first in range(0, stop - start, height):
            rows = slice(first, min(first + height, stop - start))
            least, most = int(counts[:, :, rows].min()), int(counts[:, :, rows].max())
            seen = (
                slice(chosen.start, chosen.start + most) if isinstance(chosen, slice) else chosen[..., :most]
            )
            blind = None if least else there[:, :, rows] == 0
            yield _Block(slice(start + first, start + rows.stop), seen, least, most, there[:, :, rows], blind)


def _attend(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    temperature: float,
    block: _Block,
) -> None:
    rows, keys, least, most, counts, blind = block
    if rows.stop - rows.start < q.shape[2]:
        out, q, bias = out[:, :, rows], q[:, :, rows], None if bias is None else bias[:, :, rows]
    if most:
        if not isinstance(keys, slice):
            k, v = _gathered(k, keys), _gathered(v, keys)
            bias = None if bias is None else bias.take_along_dim(keys[:, :, None], 3)
        elif most < k.shape[2]:
            k, v, bias = k[:, :, keys], v[:, :, keys], None if bias is None else bias[..., keys]
        scores = q.new_empty((*q.shape[:3], ceil_div(most, _WIDTH_STEP) * _WIDTH_STEP))
        _multiply(scores, q, k, transposed=True)
        if bias is not None:
            _add_bias(q.device, scores[..., :most], bias, temperature)
        if least < scores.shape[3]:
            _hide(q.device, scores, counts, least - least % _WIDTH_STEP)
        softmax(scores, temperature=temperature, out=scores, threads=torch.get_num_threads())
        _multiply(out, scores, v, transposed=False)
    if blind is not None:
        out.masked_fill_(blind, 0)


def _gathered(x: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Rows of keys or values. Heads that share them get copies of their own if their masks differ."""
    if keys.shape[1] > x.shape[1]:
        x = x.repeat_interleave(keys.shape[1] // x.shape[1], 1)
    return x.gather(2, keys[..., None].expand(*x.shape[:2], -1, x.shape[3]))


@Segment
def _add_bias(scores: torch.Tensor, bias: torch.Tensor, temperature: float) -> tuple:
    """The softmax scales the scores, so the bias is scaled the other way. Zero then changes no bit."""
    scores.add_(bias.to(scores.dtype), alpha=temperature)
    return ()


@Segment
def _hide(scores: torch.Tensor, counts: torch.Tensor, first: int) -> tuple:
    places = torch.arange(first, scores.shape[3], device=scores.device)
    scores[..., first:].masked_fill_(places >= counts, -math.inf)
    return ()


def _multiply(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, transposed: bool) -> None:
    """out = a @ b for each head, of which b may have fewer. Rows of scores may be longer than b is."""
    strides, threads = (out.stride(), a.stride(), b.stride()), torch.get_num_threads()
    product = _product(b.dtype, a.device, threads, a.shape[1:3], b.shape, strides, transposed)
    product(out.data_ptr(), a.data_ptr(), b.data_ptr())


@functools.lru_cache(4096)
def _product(
    dtype: torch.dtype,
    device: torch.device,
    threads: int,
    heads_and_rows: tuple[int, ...],
    sizes: tuple[int, ...],
    strides: tuple[tuple[int, ...], ...],
    transposed: bool,
) -> Callable[[int, int, int], None]:
    (heads, rows), (batch, shared, *matrix) = heads_and_rows, sizes
    stored = np.dtype(str(dtype).removeprefix("torch."))
    inner, columns = matrix[::-1] if transposed else matrix

    def layout(kind: np.dtype, shape: tuple[int, int], *steps: int) -> Layout:
        return Layout(kind, (batch, shared, heads // shared, *shape), tuple(s * kind.itemsize for s in steps))

    out, a = (
        layout(opmath(stored), (rows, size), steps[0], steps[1] * (heads // shared), *steps[1:])
        for size, steps in zip((columns, inner), strides, strict=False)
    )
    b = layout(stored, (inner, columns), *strides[2][:2], 0, *strides[2][2:][:: -1 if transposed else 1])
    product: Any
    if device.type == "cpu":
        product = cpu.Product(out, a, b, threads)
    else:
        gpu = importlib.import_module("bitforbit.core.cuda").gpu(devices.resolve(str(device)).index)
        with gpu.current():
            product = importlib.import_module("bitforbit.core.matmul.cuda").Product(out, a, b, gpu)
    allocate = TORCH.maker(Layout.dense(np.uint8, [product.workspace_bytes]), str(device))
    stream = TORCH.stream_finder(str(device))

    def run(*addresses: int) -> None:
        workspace = allocate() if product.workspace_bytes else None
        start = 0 if workspace is None else workspace.data_ptr()
        if device.type == "cpu":
            product(*addresses, start)
        elif gpu.is_selected():
            product(stream(), *addresses, start)
        else:
            with gpu.selected():
                product(stream(), *addresses, start)

    return run
