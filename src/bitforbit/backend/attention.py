"""Attention, from `core.matmul` and the softmax. A query's bits depend only on the keys that it sees."""

import contextvars
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from bitforbit.backend import copies, masks
from bitforbit.backend.segments import Segment, cast, check_plain
from bitforbit.core import devices
from bitforbit.core.arrays import TORCH, Layout
from bitforbit.core.errors import Error
from bitforbit.core.matmul import cpu
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.torchscript.promotion import opmath
from bitforbit.softmax import dispatch

_WIDTH_STEP = 128  # Rows of scores are padded to a multiple, so that a new length seldom needs a new plan.
_BLOCK_QUERIES = {"cpu": 64, "cuda": 128}  # A block leaves out the keys that none of its queries sees.
_BLOCK_SCORES = 1 << 27

# The blocks that a graph's layers share within one call, by their mask and layouts.
known_blocks: contextvars.ContextVar[dict] = contextvars.ContextVar("known_blocks")

Product = Callable[[int, int, int], None]  # Of the addresses of out, a and b.


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    counts_padding: bool = False,
) -> torch.Tensor:
    """PyTorch's `scaled_dot_product_attention`. The last argument is that of `masks.runs_of`."""
    if dropout_p:
        raise Error("Attention has dropout, which no two devices draw alike. Put the model in eval().")
    q, k, v, mask = map(_with_four_axes, (query, key, value, attn_mask))
    (batch, heads, queries, depth), sizes, other = q.shape, k.shape, v.shape
    if (sizes[0], other[0], other[1], heads % sizes[1]) != (batch, batch, sizes[1], 0):
        q, k, v = _broadcast(q, k, v)
        batch, heads = q.shape[:2]
    q, width = cast(q, torch.float32) if q.element_size() == 2 else q, other[3]
    # It lies as the queries do. Where a token's heads are side by side, the next layer needs no copy.
    steps = (width, heads * width) if q.stride(1) < q.stride(2) else (queries * width, width)
    out = q.new_empty_strided((batch, heads, queries, width), (heads * queries * width, *steps, 1))

    known = known_blocks.get({})
    facts = q.shape, q.stride(), sizes, k.stride(), other, v.stride(), key.dtype, key.device, is_causal, scale
    found = facts, mask is None or (mask.data_ptr(), mask.shape, mask.stride(), mask.dtype)
    if found not in known:
        _check(query, key, value, mask, is_causal, scale)
        temperature = math.sqrt(depth) if scale is None else 1 / scale
        blocks = _blocks(q, sizes[2], mask, is_causal, temperature, counts_padding) if out.numel() else ()
        known[found] = mask, list(blocks)  # The mask is kept, so that no other takes its address.
    for block in known[found][1]:
        block(out, q, k, v)
    out = cast(out, query.dtype)
    return out if query.ndim == 4 else out[(0,) * (4 - max(query.ndim, key.ndim, value.ndim))]


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, is_causal: bool, scale: Any) -> None:
    if (scale is not None and scale <= 0) or (is_causal and mask is not None):
        raise Error("Attention needs a scale above 0, and a mask or is_causal, not both.")
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device and q.is_floating_point()):
        raise Error("Attention needs floats of one type on one device. Convert its queries, keys and values.")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise Error(f"Attention got the shapes {q.shape}, {k.shape} and {v.shape}. Make them agree.")
    for x in q, k, v:
        check_plain(x)


def _with_four_axes(x: Any) -> Any:
    if x is None or x.ndim == 4:
        return x
    if x.ndim > 4:
        raise Error(f"Attention got a tensor of {x.ndim} axes. Flatten its batch, to leave four.")
    return x[(None,) * (4 - x.ndim)]


def _broadcast(*tensors: torch.Tensor) -> Iterator[torch.Tensor]:
    batch, heads = (max(x.shape[axis] for x in tensors) for axis in (0, 1))
    for x in tensors:
        each = x if x.shape[1] in (1, heads) else x.repeat_interleave(heads // x.shape[1], 1)
        yield each.expand(batch, heads, -1, -1)


def _blocks(
    q: torch.Tensor, keys: int, mask: Any, is_causal: bool, temperature: float, counts_padding: bool
) -> Iterator["_Block"]:
    batch, heads, queries, _ = q.shape
    if mask is None or not keys:
        counts = np.minimum(np.arange(1, queries + 1), keys) if is_causal else np.full(queries, keys)
        runs = [masks.Run(0, 0, counts.astype(np.int32)[None, None])]
    else:
        runs = masks.runs_of(mask.expand(batch, heads, queries, keys), counts_padding)
    bias = None if mask is None or mask.dtype == torch.bool else mask.expand(-1, -1, queries, keys)
    height = max(1, min(_BLOCK_QUERIES[q.device.type], _BLOCK_SCORES // (batch * heads * max(keys, 1))))
    for run in runs:
        for first in range(0, run.counts.shape[2], height):
            part = masks.Run(run.start + first, run.keys, run.counts[:, :, first : first + height])
            yield _Block(part, q, bias, temperature)


class _Block:
    """Queries whose scores are in memory together. Every call must have the layouts of the first."""

    def __init__(
        self, run: masks.Run, q: torch.Tensor, bias: torch.Tensor | None, temperature: float
    ) -> None:
        start, keys, counts = run
        self._rows, self._temperature = slice(start, start + counts.shape[2]), temperature
        least, self._most = int(counts.min()), int(counts.max())
        self._shape = (*q.shape[:2], counts.shape[2], ceil_div(self._most, _WIDTH_STEP) * _WIDTH_STEP)
        self._first_key, self._order = 0, None
        if isinstance(keys, int):
            self._first_key = keys
        else:
            self._order = keys[..., : self._most]
        self._bias, self._first_hidden = None, least - least % _WIDTH_STEP
        if bias is not None and self._order is None:
            self._bias = bias[:, :, self._rows, self._first_key : self._first_key + self._most]
        elif bias is not None:
            index = torch.from_numpy(self._order).to(q.device)
            self._bias = bias[:, :, self._rows].take_along_dim(index[:, :, None], 3)
        # Where a token is decoded, only the padding is hidden, and that stays so from layer to layer.
        is_plain = least == self._most and q.shape[2] == 1
        self._scores = q.new_full(self._shape, -math.inf) if is_plain else None
        self._counts = None if is_plain else torch.from_numpy(counts[..., None].copy()).to(q.device)
        # A query that sees nothing, such as padding on the left, gives zeros.
        self._blind = None if least else torch.from_numpy(counts[..., None] == 0).to(q.device)
        self._products: list[Product] = []
        self._offsets: list[int] = []
        self._index: torch.Tensor | None = None

    def __call__(self, out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        if self._most:
            if self._order is not None:
                k, v = self._gathered(k, self._order), self._gathered(v, self._order)
            scores = q.new_empty(self._shape) if self._scores is None else self._scores
            weights = scores if self._scores is None else q.new_empty(self._shape)
            if not self._products:
                self._prepare(out, q, k, v, scores)
            (score, weigh), (at_out, at_q, at_k, at_v) = self._products, self._offsets
            score(scores.data_ptr(), q.data_ptr() + at_q, k.data_ptr() + at_k)
            if self._bias is not None:
                _add_bias(q.device, scores[..., : self._most], self._bias, self._temperature)
            if self._counts is not None and self._first_hidden < self._shape[3]:
                _hide(q.device, scores, self._counts, self._first_hidden)
            dispatch.run("softmax", scores, -1, self._temperature, weights, torch.get_num_threads())
            weigh(out.data_ptr() + at_out, weights.data_ptr(), v.data_ptr() + at_v)
        if self._blind is not None:
            out[:, :, self._rows].masked_fill_(self._blind, 0)

    def _prepare(self, *tensors: torch.Tensor) -> None:
        out, q, k, v, scores = tensors
        starts = self._rows.start, self._rows.start, self._first_key, self._first_key
        self._offsets = [at * x.stride(2) * x.element_size() for x, at in zip(tensors, starts, strict=False)]
        batch, heads, rows, _ = self._shape
        common = k.dtype, q.device, torch.get_num_threads(), (batch, k.shape[1], heads // k.shape[1])
        columns = *k.stride()[:2], k.stride(3), k.stride(2)
        self._products = [
            _product(*common, (rows, q.shape[3], self._most), scores.stride(), q.stride(), columns),
            _product(*common, (rows, self._most, v.shape[3]), out.stride(), scores.stride(), v.stride()),
        ]

    def _gathered(self, x: torch.Tensor, order: np.ndarray) -> torch.Tensor:
        """Rows of keys or values. Heads that share them get copies of their own if their masks differ."""
        batch, heads, keys, width = x.shape
        wanted = max(heads, order.shape[1])
        if self._index is None:
            starts = np.arange(batch * wanted).reshape(batch, wanted, 1) // (wanted // heads) * keys
            self._index = torch.from_numpy((starts + order).ravel()).to(x.device)
        return copies.rows_of(x.reshape(-1, width), self._index).view(batch, wanted, -1, width)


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


@functools.lru_cache(4096)
def _product(
    dtype: torch.dtype,
    device: torch.device,
    threads: int,
    batch: tuple[int, int, int],
    sizes: tuple[int, int, int],
    *strides: tuple[int, ...],
) -> Product:
    """out = a @ b for each head. The batch is of texts, of b's heads, and of the heads that share one."""
    (rows, inner, columns), stored = sizes, np.dtype(str(dtype).removeprefix("torch."))

    def layout(kind: np.dtype, shape: tuple[int, int], *steps: int) -> Layout:
        return Layout(kind, (*batch, *shape), tuple(step * kind.itemsize for step in steps))

    out, a = (
        layout(opmath(stored), (rows, size), steps[0], steps[1] * batch[2], *steps[1:])
        for size, steps in zip((columns, inner), strides, strict=False)
    )
    b = layout(stored, (inner, columns), *strides[2][:2], 0, *strides[2][2:])
    product: Any
    if on_cpu := device.type == "cpu":
        product = cpu.Product(out, a, b, threads)
    else:
        gpu = _gpu(str(device))
        with gpu.current():
            product = importlib.import_module("bitforbit.core.matmul.cuda").Product(out, a, b, gpu)
    allocate = TORCH.maker(Layout.dense(np.uint8, [product.workspace_bytes]), str(device))
    stream = TORCH.stream_finder(str(device))

    def run(*addresses: int) -> None:
        workspace = allocate() if product.workspace_bytes else None
        start = 0 if workspace is None else workspace.data_ptr()
        if on_cpu:
            product(*addresses, start)
        elif gpu.is_selected():
            product(stream(), *addresses, start)
        else:
            with gpu.selected():
                product(stream(), *addresses, start)

    return run


@functools.cache
def _gpu(device: str) -> Any:
    index = devices.resolve(device).index  # It says what to install, where importing would only fail.
    return importlib.import_module("bitforbit.core.cuda").gpu(index)
