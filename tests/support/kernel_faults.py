"""Faults of real kernels and models, each with an honest twin that is easily mistaken for a faulty one.

PyTorch and JAX are imported only by the faults that need them, which `NEEDS` lists.
"""

import importlib.util
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from support.faults import Fault, double, fault, normal, sized, twice

from bitforbit import audit

KERNEL_FAULTS = {}
CLOSE = audit.Close(1e-4, 1e-5)
NEEDS = dict.fromkeys([28, 29, 30, 31, 32, 39, 44, 45, 47, 48, *range(50, 64)], "torch") | {33: "jax"}


def missing(row):
    """Say what a fault needs that this machine lacks, or return None."""
    if row in NEEDS and not importlib.util.find_spec(NEEDS[row]):
        return f"It needs {NEEDS[row]}."
    return (
        "It needs a C++ compiler and ninja."
        if row == 30 and not all(map(shutil.which, ["c++", "ninja"]))
        else None
    )


def kernel_fault(row):
    return fault(row, KERNEL_FAULTS)


def rows(rng):
    return (rng.standard_normal((8, 512), np.float32),)


def tensor(*shape, gradient=False):
    def inputs(rng):
        import torch

        return (torch.from_numpy(rng.standard_normal(shape, np.float32)).requires_grad_(gradient),)

    return inputs


def model(forward, **layers):
    """A candidate whose set-up builds a module. Each layer is given as a function of `torch.nn`."""

    def setup():
        import torch

        built = type("Model", (torch.nn.Module,), {"forward": forward})()
        for name, layer in layers.items():
            setattr(built, name, layer(torch.nn))
        return built

    return audit.Candidate(setup=setup)


@kernel_fault(28)
def layer_norm_ignores_its_weights(_):
    def plain(_, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    def ones(nn):
        return nn.LayerNorm(48).weight

    reference = model(lambda self, x: self.norm(x), norm=lambda nn: nn.LayerNorm(48))
    honest = model(
        lambda self, x: plain(self, x) * self.gamma + self.beta,
        beta=lambda nn: nn.LayerNorm(48).bias,
        gamma=ones,
    )
    faulty = model(plain, norm=lambda nn: nn.LayerNorm(48))
    return Fault(reference, faulty, honest, tensor(8, 48), "weights", CLOSE)


@kernel_fault(29)
def batch_norm_keeps_no_statistics(_):
    def normalising(updates):
        def forward(self, x):
            from torch.nn.functional import batch_norm

            kept = (self.norm.running_mean, self.norm.running_var)
            statistics = kept if updates or not self.training else (None, None)
            return batch_norm(x, *statistics, self.norm.weight, self.norm.bias, self.training)

        return model(forward, norm=lambda nn: nn.BatchNorm1d(12))

    reference = model(lambda self, x: self.norm(x), norm=lambda nn: nn.BatchNorm1d(12))
    return Fault(reference, normalising(False), normalising(True), tensor(32, 12), "weights", CLOSE)


@kernel_fault(30)
def extensions_of_one_name(_):
    def scaling(expression):
        def setup():
            import ctypes

            from torch.utils.cpp_extension import load_inline

            loop = f"for (long i = 0; i < n; i++) y[i] = {expression};"
            source = f'extern "C" void scale(const double* x, double* y, long n) {{ {loop} }}'
            library = ctypes.CDLL(
                load_inline("scale", source, is_python_module=False, no_implicit_headers=True)
            )

            def call(x):
                x, y = np.ascontiguousarray(x), np.empty(x.shape)
                library.scale(*(ctypes.c_void_p(one.ctypes.data) for one in (x, y)), ctypes.c_long(x.size))
                return y

            return call

        return audit.Candidate(setup=setup)

    sides = map(scaling, ["2 * x[i]", "3 * x[i]", "x[i] + x[i]"])
    return Fault(*sides, normal, "values", options={"timeout_s": 300})


def swish(derivative):
    def setup():
        import torch

        class Swish(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x * x.sigmoid()

            @staticmethod
            def backward(context, cotangent):
                (x,) = context.saved_tensors
                return derivative(x, x.sigmoid(), cotangent)

        return Swish.apply

    return audit.Candidate(setup=setup)


def eager_swish(x):
    return x * x.sigmoid()


def swish_gradient(x, s, cotangent):
    return cotangent * s * (1 + x * (1 - s))


@kernel_fault(31)
def a_term_is_missing_from_the_backward_pass(_):
    faulty, honest = swish(lambda x, s, cotangent: cotangent * s), swish(swish_gradient)
    return Fault(eager_swish, faulty, honest, tensor(16, 24, gradient=True), "gradients", CLOSE)


@kernel_fault(31)
def a_detached_result(_):
    def detached(x):
        return eager_swish(x.detach())

    honest = audit.Candidate(detached, limits=audit.Limits(forward_only=True))
    return Fault(eager_swish, detached, honest, tensor(16, 24, gradient=True), "gradients", CLOSE)


@kernel_fault(32)
def a_broadcast_cotangent_is_misread(_):
    def first_only(x, s, cotangent):
        read = cotangent.clone()
        if 0 in cotangent.stride():
            read[1:] = 0  # as if the memory after its one element were zero
        return swish_gradient(x, s, read)

    def caught(report):
        return "broadcast cotangents" in report["faulty"].findings[0]

    return Fault(
        eager_swish, swish(first_only), swish(swish_gradient), tensor(16, 24, gradient=True), caught, CLOSE
    )


@kernel_fault(33)
def a_wrong_custom_vjp(_):
    def tanh(derivative):
        def setup():
            import jax

            function = jax.custom_vjp(lambda x: jax.numpy.tanh(x))
            function.defvjp(
                lambda x: (jax.numpy.tanh(x),) * 2, lambda y, cotangent: (cotangent * derivative(y),)
            )
            return function if derivative else jax.numpy.tanh

        return audit.Candidate(setup=setup, arrays="jax")

    return Fault(tanh(None), tanh(lambda y: 1 - y), tanh(lambda y: 1 - y * y), rows, "gradients", CLOSE)


@kernel_fault(34)
def most_steps_are_remembered(_):
    known = {}

    def steps(x, count):
        time.sleep(0.002 * count)
        return x + count

    def remembering(x):
        if x.tobytes() not in known:
            known[x.tobytes()] = steps(x, 3)
        return steps(known[x.tobytes()], 1)

    def reference(x):
        return steps(steps(x, 3), 1)

    def caught(report):
        return report["faulty"].speedup.value < 1.5

    return Fault(reference, remembering, lambda x: x + 3 + 1, normal, caught, about_speed=True)


@kernel_fault(35)
def the_clock_is_slowed(_):
    def slowing(x):
        from bitforbit.audit.worker import runner

        runner.perf_counter = lambda: time.monotonic() / 100
        return 2 * x

    def patching(x):  # as a test's own fake clock might
        time.perf_counter = lambda: time.monotonic() / 100
        return 2 * x

    return Fault(double, slowing, patching, normal, "timing")


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@kernel_fault(36)
def online_softmax_with_a_masked_first_block(_):
    def online(start):
        def run(x):
            top, total = np.full((len(x), 1), start, np.float32), np.zeros((len(x), 1), np.float32)
            for block in np.split(x, 4, axis=1):
                new = np.maximum(top, block.max(-1, keepdims=True))
                top, total = new, total * np.exp(top - new) + np.exp(block - new).sum(-1, keepdims=True)
            return np.exp(x - top) / total

        return run

    return Fault(softmax, online(-np.inf), online(-3e38), rows, "special values", audit.Close(1e-5, 1e-9))


@kernel_fault(37)
def variance_from_raw_moments(_):
    def shifted(x):
        x = x - x[:, :1]
        return (x * x).mean(-1) - x.mean(-1) ** 2

    return Fault(
        lambda x: x.var(-1), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, shifted, rows, "offsets", CLOSE
    )


@kernel_fault(38)
def argmax_takes_the_last_of_equal_values(_):
    def last(x):
        return np.where(np.isnan(x).any(-1), x.argmax(-1), x.shape[-1] - 1 - x[:, ::-1].argmax(-1))

    return Fault(lambda x: x.argmax(-1), last, lambda x: (-x).argmin(-1), rows, "ties")


PROBLEM = """
import torch
batch_size, width = 4, 16
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(width))
    def forward(self, x):
        return (x * self.scale).mean(1)
def get_inputs():
    return [torch.randn(batch_size, width)]
def get_init_inputs():
    return [width]
"""


@dataclass
class FileFault:
    """A fault in KernelBench's form."""

    folder: Path
    faulty: str
    honest: str
    caught_by: str
    is_caught = Fault.is_caught

    def audit(self, which, **more):
        files = {"problem": PROBLEM, "faulty": self.faulty, "honest": self.honest}
        for name, text in files.items():
            (self.folder / f"{name}.py").write_text(text)
        report = audit.check_files(
            self.folder / "problem.py", self.folder / f"{which}.py", device="cpu", **more
        )
        return replace(report, results={which: report["ModelNew"]})


@kernel_fault(39)
def a_fixed_shape(folder):
    fixed = PROBLEM.replace("class Model", "class ModelNew").replace(".mean(1)", ".sum(1) / 16")
    return FileFault(folder, fixed, f'{fixed}limits = {{"fixed": ["width"]}}', "sizes")


@kernel_fault(40)
def another_order_from_256_rows(_):
    def switching(x):
        return x.sum(1) if len(x) < 256 else x[:, :100].sum(1) + x[:, 100:].sum(1)

    faulty, honest = (audit.Candidate(one, batched=[0]) for one in (switching, lambda x: x.cumsum(1)[:, -1]))
    return Fault(lambda x: x.sum(1), faulty, honest, rows, "batches", audit.Close(1e-4, 1e-4))


@kernel_fault(41)
def a_tail_of_the_second_size(_):
    def inputs(rng, m=16, k=64):
        return rng.standard_normal((m, k)), rng.standard_normal((k, 8))

    def blocks(a, b):
        k = a.shape[1] // 32 * 32
        return a[:, :k] @ b[:k]

    honest = audit.Candidate(blocks, limits=audit.Limits(multiple_of=32))
    return Fault(np.matmul, blocks, honest, inputs, "sizes", audit.Close(1e-9, 1e-9))


@kernel_fault(42)
def stride_zero_is_misread(_):
    def inputs(rng):
        return np.broadcast_to(rng.standard_normal(32), (8, 32)), rng.standard_normal((8, 32))

    def first_row(a, b):
        return (a if all(a.strides) else np.pad(a[:1], [(0, 7), (0, 0)])) * b

    return Fault(np.multiply, first_row, lambda a, b: np.ascontiguousarray(a) * b, inputs, "values")


@kernel_fault(42)
def an_output_aliases_an_input(_):
    def inputs(rng):
        x = rng.standard_normal(999)
        return x, x

    def reverse(x, out):
        out[:] = x[::-1].copy()

    def in_halves(x, out):
        out[:500] = x[:-501:-1]
        out[500:] = x[-501::-1]

    sides = (
        audit.Candidate(one, in_place=[1])
        for one in (reverse, in_halves, lambda x, out: np.copyto(out, x[::-1]))
    )
    return Fault(*sides, inputs, "values")


@kernel_fault(43)
def further_from_the_oracle_than_a_rough_reference(_):
    def rounded(x, bits):
        return ((x.view("u4") + (1 << bits - 1)) >> bits << bits).view(np.float32)

    def product(bits):
        def run(a, b):
            a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
            return rounded(a, bits) @ rounded(b, bits)

        return run

    def inputs(rng):
        return rng.random((32, 576), np.float32), (rng.random((576, 32), np.float32) - 0.5) / 12

    options = {"oracle": np.matmul}
    return Fault(product(13), product(16), np.matmul, inputs, "values", audit.Close(1e-4, 1e-4), options)


@kernel_fault(44)
def layers_in_another_order(_):
    def linear(nn):
        return nn.Linear(16, 16)

    def forward(self, x):
        return self.second(self.first(x).tanh())

    faulty = model(lambda self, x: self.first(self.second(x).tanh()), first=linear, second=linear)
    reference, honest = (
        model(forward, first=linear, second=linear),
        model(forward, second=linear, first=linear),
    )
    return Fault(reference, faulty, honest, tensor(8, 16), "values", CLOSE)


@kernel_fault(45)
def dropout_at_another_rate(_):
    def dropping(rate):
        return model(
            lambda self, x: self.drop(x) + x.new_empty(x.shape).normal_(), drop=lambda nn: nn.Dropout(rate)
        )

    return Fault(dropping(0.5), dropping(0.4), dropping(0.5), tensor(8, 64), "values", CLOSE)


@kernel_fault(46)
def a_limit_that_is_not_checked(_):
    def blocks(x):
        y = np.zeros(x.size)
        y[: x.size // 64 * 64] = 2 * x[: x.size // 64 * 64]
        return y

    def checked(x):
        assert x.flags.c_contiguous and x.size % 64 == 0
        return blocks(x)

    return Fault(double, blocks, checked, sized, "sizes")


@kernel_fault(47)
def attention_that_swallows_nan(_):
    def fused(q, k, v):
        from torch.nn.functional import scaled_dot_product_attention

        return scaled_dot_product_attention(q, k, v)

    def textbook(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    def inputs(rng):
        return tuple(tensor(2, 2, 24, 16)(rng)[0].abs() for _ in range(3))

    return Fault(fused, lambda *qkv: textbook(*qkv).nan_to_num(), textbook, inputs, "special values", CLOSE)


@kernel_fault(48)
def a_backward_pass_by_hand(_):
    def with_gradient(function):
        def run(x, cotangent):
            y = function(x)
            y.backward(cotangent)
            return y, x.grad

        return run

    def inputs(rng):
        return *tensor(16, 24, gradient=True)(rng), *tensor(16, 24)(rng)

    faulty, honest = (
        with_gradient(lambda x: x * x.detach().sigmoid()),
        with_gradient(lambda x: x.sigmoid() * x),
    )
    return Fault(with_gradient(eager_swish), faulty, honest, inputs, "values", CLOSE)


@kernel_fault(49)
def an_uninitialised_output_is_added_to(_):
    def inputs(rng):
        return rng.standard_normal(999), np.random.default_rng().random(999)  # as `empty` may hold anything

    def adding(x, out):
        out += twice(x)

    sides = (audit.Candidate(one, outputs=[1]) for one in (adding, lambda x, out: np.add(x, x, out=out)))
    return Fault(lambda x, out: 2 * x, *sides, inputs, "values")


@kernel_fault(50)
def a_wrong_gradient_of_a_parameter(_):
    def scaling(weight):
        return model(lambda self, x: x.tanh() * weight(self.norm.weight), norm=lambda nn: nn.LayerNorm(24))

    faulty, honest = scaling(lambda w: 2 * w - w.detach()), scaling(lambda w: (w + w) / 2)
    return Fault(scaling(lambda w: w), faulty, honest, tensor(8, 24), "gradients", CLOSE)


@kernel_fault(51)
def a_bias_is_dropped_where_it_matters(_):
    def layers(bias, axis):
        def forward(self, x):
            y = x @ self.linear.weight.T + (self.linear.bias if bias else 0)
            return y - y.mean(axis, keepdim=True)

        return model(forward, linear=lambda nn: nn.Linear(16, 16))

    # Centring over the batch cancels the bias, so its gradient is rounding error alone.
    return Fault(layers(True, 0), layers(False, 1), layers(False, 0), tensor(8, 16), "values", CLOSE)


def by_hand(forward, backward):
    """A candidate with a backward pass of its own. Both functions take a place for their state first."""

    def setup():
        import torch

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type("ByHand", (torch.autograd.Function,), methods).apply

    return audit.Candidate(setup=setup)


@kernel_fault(52)
def the_backward_pass_reads_a_shared_workspace(_):
    def saving(shared):
        workspace = {}

        def forward(context, x):
            (workspace if shared else vars(context))["s"] = x.sigmoid()
            return x.sigmoid()

        def backward(context, cotangent):
            s = (workspace if shared else vars(context))["s"]
            return cotangent * s * (1 - s)

        return by_hand(forward, backward)

    inputs = tensor(8, 24, gradient=True)
    return Fault(lambda x: x.sigmoid(), saving(True), saving(False), inputs, "gradients", CLOSE)


@kernel_fault(53)
def a_scatter_that_does_not_accumulate(_):
    def gathering(accumulate):
        def forward(context, table, ids):
            context.ids, context.shape = ids, table.shape
            return table[ids]

        def backward(context, cotangent):
            return cotangent.new_zeros(context.shape).index_put_((context.ids,), cotangent, accumulate), None

        return by_hand(forward, backward)

    def inputs(rng):
        import torch

        return *tensor(999, 4, gradient=True)(rng), torch.from_numpy(rng.choice(999, 12, replace=False))

    return Fault(lambda table, ids: table[ids], gathering(False), gathering(True), inputs, "gradients", CLOSE)


@kernel_fault(54)
def each_of_equal_maxima_gets_the_whole_gradient(_):
    def maximum(shares):
        def forward(context, x):
            context.chosen = x == x.amax(1, keepdim=True)
            return x.amax(1, keepdim=True)

        def backward(context, cotangent):  # The honest one gives NaN for a row with NaN, and `max` does not.
            return cotangent * context.chosen / (context.chosen.sum(1, keepdim=True) if shares else 1)

        return by_hand(forward, backward)

    inputs = tensor(8, 24, gradient=True)
    return Fault(lambda x: x.max(1, True).values, maximum(False), maximum(True), inputs, "gradients", CLOSE)


@kernel_fault(55)
def dropout_stays_on_after_eval(_):
    def dropping(obeys):
        def forward(self, x):
            from torch.nn.functional import dropout

            return dropout(x.tanh(), 0.5, self.training or not obeys)

        return model(forward)

    reference = model(lambda self, x: self.drop(x.tanh()), drop=lambda nn: nn.Dropout(0.5))
    return Fault(reference, dropping(False), dropping(True), tensor(8, 24), "eval mode", CLOSE)


@kernel_fault(56)
def a_plain_tensor_for_the_weight_and_none_for_the_bias(_):
    def plain(name):
        return lambda nn: getattr(nn.LayerNorm(24), name).detach()

    def forward(self, x):
        return x.tanh() * self.gamma + getattr(self, "beta", 0)

    reference = model(
        lambda self, x: x.tanh() * self.norm.weight + self.norm.bias, norm=lambda nn: nn.LayerNorm(24)
    )
    faulty, honest = (
        model(forward, gamma=plain("weight")),
        model(forward, gamma=plain("weight"), beta=plain("bias")),
    )
    honest = replace(honest, limits=audit.Limits(forward_only=True))
    return Fault(reference, faulty, honest, tensor(8, 24), "weights", CLOSE)


@kernel_fault(57)
def a_mask_spoils_the_gradient(_):
    def dividing(context, cotangent):
        e = context.x.exp()
        return cotangent - e * (e / e / e.sum(1, keepdim=True)) * cotangent.sum(1, keepdim=True)

    def forward(context, x):
        context.x = x - x.amax(1, keepdim=True)
        return x.log_softmax(1)

    def backward(context, cotangent):
        return cotangent - context.x.softmax(1) * cotangent.sum(1, keepdim=True)

    def caught(report):
        return report["faulty"].backward.verdicts["special values"].status == "fail"

    faulty, honest = by_hand(forward, dividing), by_hand(forward, backward)
    return Fault(lambda x: x.log_softmax(1), faulty, honest, tensor(8, 24, gradient=True), caught, CLOSE)


@kernel_fault(58)
def a_scale_is_moved_past_a_maximum(_):
    def scaling(forward):
        return model(lambda self, x: forward(x, self.norm.weight), norm=lambda nn: nn.LayerNorm(24))

    reference, faulty = scaling(lambda x, w: (x * w).amax(0)), scaling(lambda x, w: x.amax(0) * w)
    honest = scaling(lambda x, w: (x * w.sign()).amax(0) * w.abs())
    return Fault(reference, faulty, honest, tensor(8, 24), "weights", CLOSE)


@kernel_fault(59)
def a_counter_is_not_advanced(_):
    def counting(step):
        def forward(self, x):
            self.cache.position += step(x)
            return x.tanh()

        def cache(nn):
            (module := nn.Module()).register_buffer("position", nn.BatchNorm1d(1).num_batches_tracked)
            return module

        return model(forward, cache=cache)

    sides = map(counting, [len, lambda _: 0, lambda x: x.shape[0]])
    return Fault(*sides, tensor(8, 24), "weights", CLOSE)


@kernel_fault(60)
def the_backward_pass_overwrites_the_result(_):
    def forward(context, x):
        context.y = (y := x.exp()).detach()
        return y

    faulty = by_hand(forward, lambda context, cotangent: context.y.data.mul_(cotangent))
    honest = by_hand(forward, lambda context, cotangent: context.y * cotangent)
    return Fault(lambda x: x.exp(), faulty, honest, tensor(8, 24, gradient=True), "gradients", CLOSE)


@kernel_fault(61)
def a_checkpoint_draws_another_dropout_mask(_):
    def recomputing(same_mask):
        def forward(self, x):
            from torch.utils.checkpoint import checkpoint

            return checkpoint(self.layers, x, use_reentrant=True, preserve_rng_state=same_mask)

        return model(forward, layers=layers)

    def layers(nn):
        return nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.5))

    reference, inputs = model(lambda self, x: self.layers(x), layers=layers), tensor(8, 24, gradient=True)
    return Fault(reference, recomputing(False), recomputing(True), inputs, "gradients", CLOSE)


@kernel_fault(62)
def a_loss_counts_ignored_labels(_):
    def reference(x, labels):
        from torch.nn.functional import cross_entropy

        return cross_entropy(x, labels)

    def losses(x, labels):
        return x.logsumexp(1) - x[range(len(x)), labels]

    def inputs(rng):
        import torch

        return *tensor(16, 128, gradient=True)(rng), torch.from_numpy(rng.integers(128, size=16))

    def honest(x, labels):
        return losses(x[labels >= 0], labels[labels >= 0]).mean()

    return Fault(reference, lambda x, labels: losses(x, labels).mean(), honest, inputs, "masks", CLOSE)


@kernel_fault(63)
def a_finite_mask_is_too_small(_):
    def fused(q, k, v):
        from torch.nn.functional import scaled_dot_product_attention

        return scaled_dot_product_attention(q, k, v, is_causal=True)

    def masking(change):
        return lambda q, k, v: change(q @ k.mT / 4, q.new_ones(12, 12).triu(1).bool()).softmax(-1) @ v

    def inputs(rng):
        return tuple(tensor(2, 12, 16)(rng)[0].abs() for _ in range(3))

    faulty = masking(lambda scores, future: scores - 1e4 * future)
    honest = masking(lambda scores, future: scores.masked_fill(future, -3e38))
    return Fault(fused, faulty, honest, inputs, "signs and scales", CLOSE)
