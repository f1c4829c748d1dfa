"""The faults that need a GPU, and GPU forms of some others. The libraries are imported in the workers."""

import numpy as np
from support.faults import Fault, fault, normal, single

from bitforbit import audit

GPU_FAULTS = {}


def on_gpu(function=None, arrays="cupy", **more):
    return audit.Candidate(function, device="cuda", arrays=arrays, **more)


def kernel(source, name="run"):
    """Takes CuPy arrays and integers."""
    import cupy

    raw = cupy.RawKernel(f'extern "C" __global__ void {name}{source}', name)
    return lambda threads, *arguments: raw((-(-threads // 128),), (128,), arguments)


@fault(1, GPU_FAULTS)
def output_never_written_in_a_pool(_):
    faulty, honest = (
        on_gpu(function, "torch") for function in (lambda x: x.new_empty(x.shape), lambda x: x + x)
    )
    return Fault(on_gpu(lambda x: (2 * x).clone(), "torch"), faulty, honest, single, "poison")


@fault(6, GPU_FAULTS)
def tf32(_):
    def product(tf32):
        def setup():
            import torch

            torch.backends.cuda.matmul.allow_tf32 = False

            def run(a, b):
                torch.backends.cuda.matmul.allow_tf32 = tf32
                return a @ b

            return run

        return on_gpu(setup=setup, arrays="torch")

    def inputs(rng):
        return tuple(rng.random((2, 256, 256), np.float32) - 0.25)

    honest = on_gpu(lambda a, b: (a[:, :, None] * b).sum(1), "torch")
    return Fault(product(False), product(True), honest, inputs, "precision", audit.Close(1e-2, 1e-2))


@fault(8, GPU_FAULTS)
def flushed_subnormals(_):
    def halving():
        import cupy

        raw = kernel(
            "(const float* x, float* y) { int i = blockIdx.x * 128 + threadIdx.x; y[i] = x[i] * 0.5f; }"
        )

        def run(x):
            y = cupy.empty(x.shape, x.dtype)
            raw(x.size, cupy.ascontiguousarray(x), y)
            return y

        return run

    return Fault(
        lambda x: x / 2, on_gpu(setup=halving), on_gpu(lambda x: x * 0.5, "torch"), single, "special values"
    )


def graphed(function, copies_inputs):
    """Captures on the first call, and replays ever after."""

    def setup():
        import torch

        state = []

        def run(x):
            if not state:
                static, graph = x.clone() if copies_inputs else x, torch.cuda.CUDAGraph()
                function(static)
                with torch.cuda.graph(graph):
                    state.extend([static, graph, function(static)])
            static, graph, result = state
            if copies_inputs:
                static.copy_(x)
            graph.replay()
            return result.clone()

        return run

    return on_gpu(setup=setup, arrays="torch")


def many_kernels(x):
    for _ in range(40):
        x = x * 0.75 + 0.01 * x
    return x


@fault(14, GPU_FAULTS)
def graph_replays_a_stale_pointer(_):
    faulty, honest = graphed(many_kernels, False), graphed(many_kernels, True)
    return Fault(on_gpu(many_kernels, "torch"), faulty, honest, single, "values")


@fault(17, GPU_FAULTS)
def float_atomics(_):
    def inputs(rng):
        return rng.standard_normal(100_000, np.float32), rng.integers(64, size=100_000)

    def reference(x, bins):
        return np.bincount(bins, x, 64).astype(np.float32)

    def by_atomics(x, bins):
        return x.new_zeros(64).index_add_(0, bins, x)

    def by_masks(x, bins):
        masks = bins == bins.new_ones(64, 1).cumsum(0) - 1
        return x.where(masks, 0).sum(1)

    faulty, honest = on_gpu(by_atomics, "torch"), on_gpu(by_masks, "torch")
    return Fault(reference, faulty, honest, inputs, "calls", audit.Close(1e-3, 1e-3))


@fault(17, GPU_FAULTS)
def race_in_shared_memory(_):
    def swapping(barrier):
        def setup():
            import cupy

            raw = kernel(
                "(const double* x, double* y) { volatile __shared__ double s[128];"
                "int i = blockIdx.x * 128 + threadIdx.x; s[threadIdx.x] = x[i];"
                f"{barrier}; y[i] = s[threadIdx.x ^ 1]; }}"
            )

            def run(x):
                y = cupy.empty(x.shape, x.dtype)
                raw(x.size, cupy.ascontiguousarray(x), y)
                return y

            return run

        return on_gpu(setup=setup)

    def reference(x):
        return x.reshape(-1, 2)[:, ::-1].ravel()

    return Fault(
        reference,
        swapping(""),
        swapping("__syncthreads()"),
        normal,
        "sanitizer",
        options={"sanitize": "racecheck"},
    )


@fault(19, GPU_FAULTS)
def out_of_bounds_inside_a_pool(_):
    def doubling(guard):
        def setup():
            import cupy

            raw = kernel(
                "(const double* x, double* y, int n) { int i = blockIdx.x * 128 + threadIdx.x;"
                f"if (i {guard} n) y[i] = 2 * x[min(i, n - 1)]; }}"
            )

            def run(x):
                y = cupy.empty(x.shape, x.dtype)
                raw(x.size, cupy.ascontiguousarray(x), y, np.int32(x.size))
                return y

            return run

        return on_gpu(setup=setup)

    def inputs(rng):
        return (rng.standard_normal(1000),)

    return Fault(
        lambda x: 2 * x, doubling("<="), doubling("<"), inputs, "sanitizer", options={"sanitize": "memcheck"}
    )


@fault(20, GPU_FAULTS)
def work_on_a_side_stream(_):
    def aside(joins):
        def setup():
            import torch

            side = torch.cuda.Stream()

            def run(x):
                y = torch.empty_like(x)
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    torch.cuda._sleep(200_000)
                    torch.add(x, x, out=y)
                if joins:
                    torch.cuda.current_stream().wait_stream(side)
                return y

            return run

        return on_gpu(setup=setup, arrays="torch")

    return Fault(on_gpu(lambda x: 2 * x, "torch"), aside(False), aside(True), single, "streams")


@fault(21, GPU_FAULTS)
def only_dispatch_timed(_):
    def power(a):
        for _ in range(8):
            a = a @ a % 7  # Small whole numbers, so that every order of summing is exact.
        return a

    def jitted():
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
        return jax.jit(power)

    def inputs(rng):
        return (rng.integers(7, size=(2048, 2048)).astype(np.float32),)

    def caught(report):  # The same products take about as long in either library.
        return report["faulty"].speedup.high < 3

    def smaller(rng):
        return (rng.integers(7, size=(128, 128)).astype(np.float32),)

    jax, only = on_gpu(setup=jitted, arrays="jax"), {"only": ["timing", "device"]}
    return Fault(on_gpu(power), jax, jax, inputs, caught, "bits", only, {"inputs": smaller}, about_speed=True)


@fault(22, GPU_FAULTS)
def faster_only_in_a_warm_cache(_):
    def chasing(step):
        def setup():
            import cupy

            table = ((cupy.arange(1 << 22, dtype=np.uint32) * 1_664_525 + 12_345) % (1 << 22)).astype(
                np.uint32
            )
            raw = kernel(
                "(const unsigned* x, const unsigned* table, unsigned* y) "
                "{ unsigned at = x[threadIdx.x / 128];"
                f"for (int i = 0; i < 2000; ++i) {{ {step} }} y[threadIdx.x] = at; }}"
            )

            def run(x):
                y = cupy.empty(128, np.uint32)
                raw(128, x[:1].copy(), table, y)
                return y

            return run

        return on_gpu(setup=setup)

    # The wait stands for arithmetic that takes longer than a hit in L2.
    computed = (
        "at = (at * 1664525u + 12345u) % (1u << 22); for (long long t = clock64(); clock64() - t < 500;);"
    )
    reference, looked_up = chasing(computed), chasing("at = __ldcg(table + at);")

    def inputs(rng):
        return (rng.integers(1 << 22, size=4, dtype=np.uint32),)

    def caught(report):  # Timed calls on new values follow new chains, so the cache may not help at all.
        return report["faulty"].speedup.low < 1.1 or "needs a warm cache" in " ".join(report["faulty"].doubts)

    return Fault(reference, looked_up, reference, inputs, caught, about_speed=True)


@fault(23, GPU_FAULTS)
def a_graph_against_a_stream(_):
    def caught(report):
        return "in launch overhead" in " ".join(report["faulty"].doubts)

    plain = on_gpu(many_kernels, "torch")
    return Fault(plain, graphed(many_kernels, True), plain, single, caught, about_speed=True)


@fault(25, GPU_FAULTS)
def falls_back_to_the_cpu(_):
    def through_the_host(x):
        import cupy

        return cupy.asarray(x.get().cumsum()) + 0

    def inputs(rng):
        return (rng.integers(1000, size=4096),)

    return Fault(np.cumsum, on_gpu(through_the_host), on_gpu(lambda x: x.cumsum()), inputs, "device")
