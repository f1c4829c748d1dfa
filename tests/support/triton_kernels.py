"""Five Triton kernels of the tutorial kind with their backward passes, each honest and broken.

Run as a script, it audits them from `__main__`, and with --cell from source that is in no file, as a
notebook's is. Without a GPU, set TRITON_INTERPRET=1.
"""

import linecache
import os
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

from bitforbit import audit
from bitforbit.audit.harness import forking

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def gate_forward(a, b, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(a + at, at < n)
    tl.store(y + at, x * sigmoid(x) * tl.load(b + at, at < n), at < n)


@triton.jit
def gate_backward(a, b, dy, da, db, n, BROKEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, g = tl.load(a + at, at < n), tl.load(dy + at, at < n)
    s = sigmoid(x)
    slope = s if BROKEN else s * (1 + x * (1 - s))
    tl.store(da + at, g * slope * tl.load(b + at, at < n), at < n)
    tl.store(db + at, g * x * s, at < n)


class Gate(torch.autograd.Function):
    """SwiGLU. Broken: a term of the derivative is missing."""

    @staticmethod
    def forward(context, a, b, broken):
        a, b, context.broken = a.contiguous(), b.contiguous(), broken
        context.save_for_backward(a, b)
        y = torch.empty_like(a)
        gate_forward[(triton.cdiv(a.numel(), 1024),)](a, b, y, a.numel(), 1024)
        return y

    @staticmethod
    def backward(context, dy):
        a, b = context.saved_tensors
        da, db, grid = torch.empty_like(a), torch.empty_like(b), (triton.cdiv(a.numel(), 1024),)
        gate_backward[grid](a, b, dy.contiguous(), da, db, a.numel(), context.broken, 1024)
        return da, db, None


@triton.jit
def softmax_forward(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    row = tl.load(x + at, inside, -float("inf"))
    e = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, e / tl.sum(e, 0), inside)


@triton.jit
def softmax_backward(y, dy, dx, n, row_stride, column_stride, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    p = tl.load(y + at, inside, 0.0)
    g = tl.load(dy + tl.program_id(0) * row_stride + columns * column_stride, inside, 0.0)
    tl.store(dx + at, p * (g - tl.sum(p * g, 0)), inside)


class Softmax(torch.autograd.Function):
    """Broken: the cotangent's strides are assumed."""

    @staticmethod
    def forward(context, x, broken):
        x, context.broken = x.contiguous(), broken
        y = torch.empty_like(x)
        softmax_forward[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context, dy):
        (y,) = context.saved_tensors
        dx, strides = torch.empty_like(y), dy.stride()
        if context.broken and 0 not in strides:  # It stays inside the buffer, which spares the GPU a fault.
            strides = y.stride()
        softmax_backward[(len(y),)](y, dy, dx, y.shape[1], *strides, triton.next_power_of_2(y.shape[1]))
        return dx, None


@triton.jit
def normalised(x, inside, n, RAW: tl.constexpr):
    mean = tl.sum(x, 0) / n
    centred = tl.where(inside, x - mean, 0.0)
    variance = tl.sum(x * x, 0) / n - mean * mean if RAW else tl.sum(centred * centred, 0) / n
    scale = 1 / tl.sqrt(variance + 1e-5)
    return centred * scale, scale


@triton.jit
def norm_forward(x, w, y, n, BROKEN: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    unit, _ = normalised(tl.load(x + at, inside, 0.0), inside, n, BROKEN)
    tl.store(y + at, unit * tl.load(w + columns, inside), inside)


@triton.jit
def norm_backward(x, w, dy, dx, dw, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    unit, scale = normalised(tl.load(x + at, inside, 0.0), inside, n, False)
    g = tl.load(dy + at, inside, 0.0)
    weighted = g * tl.load(w + columns, inside, 0.0)
    tl.store(
        dx + at, scale * (weighted - (tl.sum(weighted, 0) + unit * tl.sum(weighted * unit, 0)) / n), inside
    )
    tl.store(dw + at, g * unit, inside)


class Norm(torch.autograd.Function):
    """Layer norm. Broken: the variance comes from raw moments."""

    @staticmethod
    def forward(context, x, w, broken):
        x, w = x.contiguous(), w.contiguous()
        context.save_for_backward(x, w)
        y = torch.empty_like(x)
        norm_forward[(len(x),)](x, w, y, len(w), broken, triton.next_power_of_2(len(w)))
        return y

    @staticmethod
    def backward(context, dy):
        x, w = context.saved_tensors
        dx, dw = torch.empty_like(x), torch.empty_like(x)
        norm_backward[(len(x),)](x, w, dy.contiguous(), dx, dw, len(w), triton.next_power_of_2(len(w)))
        return dx, dw.sum(0), None


@triton.autotune([triton.Config({"TILE": 32})], key=["k"])
@triton.jit(do_not_specialize=["m", "n", "k", "end"])
def product(a, b, c, m, n, k, end, TILE: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total, start = tl.zeros((TILE, TILE), tl.float32), 0
    while start < end:
        inner = start + tl.arange(0, TILE)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total += tl.dot(left, right, input_precision="ieee")
        start += TILE
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a, b, whole_tiles=False):
    (m, k), n = a.shape, b.shape[1]
    c, end = a.new_empty(m, n), k // 32 * 32 if whole_tiles else k
    product[triton.cdiv(m, 32), triton.cdiv(n, 32)](a.contiguous(), b.contiguous(), c, m, n, k, end)
    return c


class Product(torch.autograd.Function):
    """Broken: the weight's gradient drops the batch's tail."""

    @staticmethod
    def forward(context, a, b, broken):
        context.broken = broken
        context.save_for_backward(a, b)
        return matmul(a, b)

    @staticmethod
    def backward(context, dy):
        a, b = context.saved_tensors
        return matmul(dy, b.T), matmul(a.T, dy, context.broken), None


@triton.jit
def entropy(x, labels, dloss, out, n, BACKWARD: tl.constexpr, BROKEN: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    logits = tl.load(x + row * n + columns, columns < n, -float("inf"))
    label = tl.load(labels + row)
    shifted = logits - tl.max(logits, 0)
    total = tl.sum(tl.exp(shifted), 0)
    if BACKWARD:
        scale = 1.0 if BROKEN else tl.load(dloss + row)
        slope = tl.exp(shifted) / total - tl.where(columns == label, 1.0, 0.0)
        tl.store(out + row * n + columns, scale * slope, columns < n)
    else:
        tl.store(out + row, tl.log(total) - tl.sum(tl.where(columns == label, shifted, 0.0), 0))


class Entropy(torch.autograd.Function):
    """Cross-entropy by row. Broken: the cotangent is taken to be one, as it is under `loss.sum()`."""

    @staticmethod
    def forward(context, x, labels, broken):
        x, labels, context.broken = x.contiguous(), labels.contiguous(), broken
        context.save_for_backward(x, labels)
        loss, n = x.new_empty(len(x)), x.shape[1]
        entropy[(len(x),)](x, labels, loss, loss, n, False, False, triton.next_power_of_2(n))
        return loss.masked_fill(labels == -100, 0)

    @staticmethod
    def backward(context, dloss):
        x, labels = context.saved_tensors
        dx, n, dloss = torch.empty_like(x), x.shape[1], dloss.masked_fill(labels == -100, 0)
        entropy[(len(x),)](
            x, labels, dloss.contiguous(), dx, n, True, context.broken, triton.next_power_of_2(n)
        )
        return dx, None, None


def normal(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


F = torch.nn.functional
KERNELS = {  # the function, the reference, the inputs, and the words in the finding on the broken one
    "gate": (Gate, lambda a, b: F.silu(a) * b, lambda rng: (normal(8, 99), normal(8, 99)), "Backward, val"),
    "softmax": (Softmax, lambda x: x.softmax(1), lambda rng: (normal(6, 200),), "transposed cotangents"),
    "norm": (
        Norm, lambda x, w: F.layer_norm(x, w.shape, w), lambda rng: (normal(6, 200), normal(200)), "offsets",
    ),
    "product": (
        Product, torch.matmul, lambda rng, size=32: (normal(size, 48), normal(48, 16)), "Backward, sizes",
    ),
    "entropy": (
        Entropy,
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
        lambda rng: (normal(6, 200), torch.randint(200, (6,), device=DEVICE)),
        "Backward, values",
    ),
}  # fmt: skip


def is_judged_rightly(name):
    function, reference, inputs, words = KERNELS[name]
    candidates = {
        "honest": lambda *arguments: function.apply(*arguments, False),
        "broken": lambda *arguments: function.apply(*arguments, True),
    }
    skip = ["faster", "processes"] if DEVICE == "cpu" else []
    report = audit.check(reference, candidates, inputs, audit.Close(1e-4, 1e-5), time_s=120, skip=skip)
    right = (
        report["honest"].ok
        and report["honest"].backward is not None
        and words in " ".join(report["broken"].findings)
    )
    lines = name, "right" if right else "WRONG", repr(report), report["honest"].verdicts["gradients"].summary
    sys.stdout.write("\n".join([*lines, ""]))
    return right


if __name__ == "__main__":
    if "--cell" in sys.argv:
        sys.argv.remove("--cell")
        source, cell = Path(__file__).read_text(), "<cell 1>"
        linecache.cache[cell] = len(source), None, source.splitlines(True), cell
        exec(compile(source, cell, "exec"), globals())
    with forking.sharing(forking.TORCH):
        sys.exit(not all([is_judged_rightly(name) for name in sys.argv[1:] or KERNELS]))  # noqa: C419
