import contextlib
import importlib
import re

import numpy as np
import pytest
from support import emulation

from bitforbit.core import cache

pytest.importorskip("cuda.core")

from bitforbit.core import nvrtc

SOURCE = """
extern "C" __global__ void plain(const float* x, float* out) {
    out[0] = x[0] * x[0] + x[1], out[1] = x[2] + x[2], out[2] = x[3] / x[4], out[3] = sqrtf(x[5]);
}"""


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    """The PTX of each compilation, made with the options that the product passed."""
    monkeypatch.setenv("BITFORBIT_CACHE", str(tmp_path))
    program, listings = nvrtc.Program, []

    def recording(*arguments):
        copy = program(*arguments)
        copy.compile("cubin")  # Asking cuda.core for PTX needs a driver.
        ptx = bytes(nvrtc.nvrtc.nvrtcGetPTXSize(copy.handle)[1])
        nvrtc.nvrtc.nvrtcGetPTX(copy.handle, ptx)
        listings.append(ptx.decode())
        return program(*arguments)

    monkeypatch.setattr(nvrtc, "Program", recording)
    return listings


def float_instructions(ptx):
    return set(re.findall(r"\b(?:add|mul|fma|mad|div|sqrt)\.[\w.]*f32", ptx))


# An explicit rounding mode is what stops the assembler from contracting.
STRICT = {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"}


@pytest.mark.parametrize("capability", [75, 89, 90])
def test_nothing_is_flushed_contracted_or_approximated(compiled, capability):
    assert nvrtc.cubin(SOURCE, capability).startswith(b"\x7fELF")
    assert f".target sm_{capability}" in compiled[0]
    assert float_instructions(compiled[0]) == STRICT


@pytest.mark.parametrize("option", ["ftz", "fma", "prec_div", "prec_sqrt"])
def test_each_lax_option_would_show_and_is_not_served_from_the_cache(compiled, monkeypatch, option):
    nvrtc.cubin(SOURCE, 90)
    monkeypatch.setitem(nvrtc._STRICT, option, not nvrtc._STRICT[option])
    nvrtc.cubin(SOURCE, 90)
    assert float_instructions(compiled[1]) - STRICT


def test_only_a_new_source_target_or_damaged_entry_compiles(compiled):
    code = nvrtc.cubin(SOURCE, 90)
    assert (nvrtc.cubin(SOURCE, 90), len(compiled)) == (code, 1)
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (nvrtc.cubin(SOURCE, 90), len(compiled)) == (code, 2)
    assert len({code, nvrtc.cubin(SOURCE, 75), nvrtc.cubin(SOURCE.replace("+", "-"), 90)}) == 3


def test_a_message_names_the_file_and_line(tmp_path):
    (tmp_path / "good.cu").write_text("\n\n\n__device__ int good = GIVEN;")
    (tmp_path / "bad.cu").write_text("\n__device__ int bad = missing;")
    source = nvrtc.joined("constexpr int GIVEN = 1;", [tmp_path / "good.cu", tmp_path / "bad.cu"])
    with pytest.raises(Exception, match=r"bad\.cu\(2\).*missing"):
        nvrtc.cubin(source, 90)


def test_the_supported_capabilities_are_those_that_compile():
    assert {75, 90} <= set(nvrtc.capabilities())
    if 70 in nvrtc.capabilities():
        assert nvrtc.cubin(SOURCE, 70)
    else:
        with pytest.raises(Exception, match="gpu-architecture"):
            nvrtc.cubin(SOURCE, 70)


COOPERATIVE = """
extern "C" __global__ void echo(double* out, int a, float b, double c, const int* d, long long e) {
    const double values[] = {(double)a, b, c, (double)(d == nullptr), (double)e, (double)gridDim.x};
    if (threadIdx.x == 0) out[blockIdx.x] = values[blockIdx.x];
}"""


@pytest.mark.parametrize("emulated", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_cooperative_launch_passes_every_type_of_argument(emulated):
    with emulation.gpu() if emulated else contextlib.nullcontext():
        gpu = (cuda := importlib.import_module("bitforbit.core.cuda")).gpu(0)
        with gpu.current():
            kernel, out = gpu.module(COOPERATIVE).echo, cuda.Memory(gpu).zeros(6, np.float64)
            first = out, np.int32(-3), np.float32(0.5), 0.25, None
            kernel(6, 32, *first, -(2**40), cooperative=True)
            assert gpu.download(out).tolist() == [-3, 0.5, 0.25, 1, -(2**40), 6]
            kernel.bound(6, 32, *first, cooperative=True)(7)
            assert gpu.download(out).tolist() == [-3, 0.5, 0.25, 1, 7, 6]
            with pytest.raises(Exception, match=r"(?i)cooperative.launch"):
                kernel(1 << 20, 32, *first, 0, cooperative=True)


@pytest.mark.gpu
def test_plain_arithmetic_on_a_gpu_is_numpys():
    from bitforbit.core import cuda

    x, gpu = np.array([1 + 2**-13, -1, 1e-45, 1e38, 3e38, 1e-40], np.float32), cuda.gpu(0)
    with gpu.current():
        memory = cuda.Memory(gpu)
        given, out = memory.upload(x), memory.zeros(4, np.float32)
        gpu.module(SOURCE).plain(1, 1, given, out)
        got = gpu.download(out)
    assert got.tolist() == [x[0] * x[0] + x[1], x[2] + x[2], x[3] / x[4], np.sqrt(x[5])]
