import ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from bitforbit import Error
from bitforbit.audit import machine_code
from bitforbit.audit.gpu import sass, toolkit
from bitforbit.audit.machine_code import Collector, collecting, loads_and_stores, tool
from bitforbit.audit.tracing import tracing

SOURCE = """
template <class T> __global__ void move(T* to, const T* from) { to[threadIdx.x] = from[threadIdx.x]; }
template __global__ void move(char*, const char*);
template __global__ void move(short*, const short*);
template __global__ void move(double*, const double*);
template __global__ void move(float4*, const float4*);

extern "C" __global__ void swap(float* x, const float* y) {
    __shared__ float tile[64];
    tile[threadIdx.x] = x[threadIdx.x] + y[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[threadIdx.x ^ 1];
}
extern "C" __global__ void tally(int* x, double* y) {
    __shared__ int bins[64];
    atomicAdd(y + threadIdx.x, 1.0);
    x[0] = atomicAdd(bins + threadIdx.x, atomicAdd(x + threadIdx.x, 1));
}
extern "C" __global__ void spill(int* x, int i, int j) {
    volatile int own[100];
    own[i] = 1;
    *x = own[j];
}
extern "C" __global__ void idle() {}
"""


def sized(*accesses):
    """The counts of some (kind, bits)."""
    counts = {}
    for kind, bits in accesses:
        for key in kind, f"{kind}, {bits}-bit":
            counts[key] = counts.get(key, 0) + 1
    return counts


LOAD, STORE = ("global loads", 32), ("global stores", 32)
KNOWN = {
    **{
        f"void move<{name}>({name}*, {name} const*)": sized(("global loads", bits), ("global stores", bits))
        for name, bits in {"char": 8, "short": 16, "double": 64, "float4": 128}.items()
    },
    "swap": sized(LOAD, LOAD, STORE, ("shared loads", 32), ("shared stores", 32)),
    "tally": sized(STORE, ("global atomics", 32), ("global atomics", 64), ("shared atomics", 32)),
    "spill": sized(STORE, ("local loads", 32), ("local stores", 32)),
    "idle": {},
}


def without_zeros(kernels):
    return {name: {kind: n for kind, n in counts.items() if n} for name, counts in kernels.items()}


@pytest.fixture
def tools():
    if not (tool("cuobjdump") and tool("nvdisasm")):
        pytest.skip("needs the extra `inspect`")


@pytest.fixture
def cubin(tools):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    return nvrtc.cubin


@pytest.fixture
def nvcc(tools, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")

    def build(source, options):
        (tmp_path / "code.cu").write_text(source)
        subprocess.run(["nvcc", *options.split(), "code.cu", "-o", "built"], cwd=tmp_path, check=True)
        return tmp_path / "built"

    return build


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with none of NVIDIA's programs."""
    monkeypatch.setattr(toolkit, "sys", SimpleNamespace(path=[str(tmp_path / "site")]))
    monkeypatch.setattr(toolkit, "_USUAL_HOME", None)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_PATH", raising=False)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 89, 90, 120])
def test_known_kernels_have_their_known_counts(cubin, capability):
    counts = loads_and_stores(cubin(SOURCE, capability))
    assert without_zeros(counts) == KNOWN
    assert counts["idle"]["global loads"] == 0


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("@!P0 LDG.E.LTC128B.CONSTANT R0, desc[UR4][R2.64]", sized(LOAD)),
        ("LDG.E.ENL2.256 R4, R8, desc[UR4][R2.64]", sized(("global loads", 256))),
        ("LDGSTS.E.BYPASS.128 [R5], desc[UR4][R2.64]", sized(("global loads", 128), ("shared stores", 128))),
        ("LDSM.16.M88.4 R4, [R2]", sized(("shared loads", 128))),
        ("REDG.E.ADD.F32x4.FTZ.RN.STRONG.GPU desc[UR6][R14.64], R4", sized(("global atomics", 128))),
        ("LD.E.S8 R7, desc[UR4][R2.64]", sized(("generic loads", 8))),
        ("UTMALDG.2D [UR8], [UR4]", {"bulk copies": 1}),
        ("@!PT LDS RZ, [RZ]", {}),
        ("LDGDEPBAR", {}),
        ("REDUX.SUM UR4, R0", {}),
        ("LDC.64 R2, c[0x0][0x210]", {}),
    ],
)
def test_rarer_instructions(instruction, expected):
    listing = (
        f"\tcode for sm_90a\n\t\tFunction : k\n  /*10a00*/   {instruction} ;  /* 0x00000a00ff017b82 */\n"
    )
    ((symbol, capability, counts),) = sass.kernels(listing)
    assert (capability, without_zeros({symbol: counts})) == (90, {"k": expected})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["-fatbin", "-shared -Xcompiler -fPIC -cudart none"])
def test_code_for_several_gpus_is_not_added_up(nvcc, form):
    source = """extern "C" __global__ void k(int* x) {
        x[0] = 1;
        #if __CUDA_ARCH__ >= 900
        x[9] = 2;
        #endif
    }"""
    path = nvcc(source, f"{form} -gencode arch=compute_90,code=sm_90 -gencode arch=compute_75,code=sm_75")
    assert loads_and_stores(path)["k"]["global stores"] == 2
    assert loads_and_stores(path.read_bytes(), capability=75)["k"]["global stores"] == 1
    with pytest.raises(Error, match=r"\[75, 90\]"):
        loads_and_stores(path, capability=80)


@pytest.mark.slow
def test_what_is_not_machine_code_is_rejected(nvcc, tmp_path):
    with pytest.raises(Error, match="PTX"):
        loads_and_stores(nvcc(SOURCE, "-fatbin -gencode arch=compute_90,code=compute_90"))
    with pytest.raises(Error, match="cannot read"):
        loads_and_stores(b"some text, long enough to be taken for a header")
    with pytest.raises(Error, match="no file"):
        loads_and_stores(tmp_path / "absent.cubin")


@pytest.mark.skipif(sys.platform == "win32", reason="programs there need a suffix")
def test_tools_are_found_in_wheels_then_on_the_path_then_in_the_toolkit(bare, tmp_path):
    assert tool("compute-sanitizer") is None
    for folder in "home/bin", "path", "site/nvidia/cu13/bin":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "compute-sanitizer").touch(0o755)
        assert tool("compute-sanitizer") == tmp_path / folder / "compute-sanitizer"


def test_a_missing_or_misspelt_tool_is_named(bare, monkeypatch):
    with pytest.raises(Error, match=r"bitforbit\[inspect\]"):
        loads_and_stores(b"")
    with pytest.raises(Error, match="Choose cuobjdump"):
        tool("cuobjdum")
    monkeypatch.setattr(machine_code.cupti_subscription, "library", lambda: None)
    with collecting() as collector:
        assert collector.counts(["k"]) == {}
    assert "bitforbit[inspect]" in collector.unknown


@pytest.mark.slow
def test_a_collector_counts_the_named_kernels_and_does_not_guess_between_namesakes(cubin):
    collector = Collector()
    namesakes = 'extern "C" __global__ void swap() {}\nextern "C" __global__ void idle() {}'
    for source in SOURCE, namesakes:
        code = ctypes.create_string_buffer(cubin(source, 90))
        module = (ctypes.c_uint64 * 3)(1, len(code) - 1, ctypes.addressof(code))
        collector._loaded(SimpleNamespace(resource_descriptor=ctypes.addressof(module)))
    found = ["void move<char>(char*, char const*)", "idle"]
    assert without_zeros(collector.counts([*found, "swap", "absent"])) == {
        name: KNOWN[name] for name in found
    }
    assert (collector.ambiguous, collector.unknown) == (["swap"], None)


@pytest.mark.gpu
def test_the_code_of_the_kernels_that_ran_is_found(tools):
    pytest.importorskip("cupti")
    import cupy

    from bitforbit.core import cuda

    x, name = cupy.zeros(64, cupy.float64), "move<double>"
    with collecting() as collector:
        with tracing() as recorder, cuda.gpu(0).current():
            cupy.RawModule(code=SOURCE, name_expressions=[name]).get_function(name)((1,), (32,), (x, x))
            cuda.gpu(0).module(SOURCE.replace("swap", "ours")).ours(1, 32, x.data.ptr, x.data.ptr)
        moved = "void move<double>(double*, double const*)"
        counts = collector.counts(recorder.trace.kernels)
    assert without_zeros(counts) == {moved: KNOWN[moved], "ours": KNOWN["swap"]}
    assert collector.unknown is None
