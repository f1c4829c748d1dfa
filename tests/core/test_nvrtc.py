import re

import numpy as np
import pytest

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
    program, found = nvrtc.Program, []

    def watched(*arguments):
        twin = program(*arguments)
        twin.compile("cubin")  # Asking cuda.core for PTX needs a driver.
        ptx = bytes(nvrtc.nvrtc.nvrtcGetPTXSize(twin.handle)[1])
        nvrtc.nvrtc.nvrtcGetPTX(twin.handle, ptx)
        found.append(ptx.decode())
        return program(*arguments)

    monkeypatch.setattr(nvrtc, "Program", watched)
    return found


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
