"""Every engine's CPU kernels, generated for aarch64, where a compiler could contract any product and sum."""

import gc
import importlib
import re

import pytest
from llvmlite import binding, ir
from numba.core.registry import CPUDispatcher

from bitforbit.cli.doctor import ENGINES
from bitforbit.core import llvm, machine
from bitforbit.fuse.runtime import cpu as fuse_cpu
from bitforbit.softmax import dispatch

pytestmark = pytest.mark.slow

FUSED = r"\bfn?m(add|sub|la|ls)\b"


def for_arm(text):
    """Its assembly. The FMAs that were written out become calls, so that any other shows."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    text = re.sub(r'"target-(cpu|features)"="[^"]*"|^target .*', "", text, flags=re.MULTILINE)
    # core/machine.py guards the first two, and the x86 code generator itself has left the third behind.
    text = re.sub(r"llvm\.(fma\.|x86\.(sse\.(ld|st)mxcsr|sse2\.pause|atomic\.))", r"called.\1", text)
    assert "llvm.x86." not in text
    arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1", opt=1)
    return arm.emit_assembly(binding.parse_assembly(text))


@pytest.fixture(scope="module")
def kernels():
    """The LLVM text of all that the engines' known digests run, by name."""
    modules, original = {}, llvm.Function

    def recording(text, name, *more, **named):
        modules[f"{name} {len(modules)}"] = text
        return original(text, name, *more, **named)

    dispatch.clear()
    fuse_cpu.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llvm, "Function", recording)
        for engine in ENGINES:
            assert all(importlib.import_module(f"bitforbit.{engine}.golden").check("cpu").values())
    gc.unfreeze()  # Frozen objects are not listed.
    objects = gc.get_objects()
    gc.freeze()
    for kernel in objects:
        if type(kernel) is CPUDispatcher and type(kernel._cache).__module__ == "bitforbit.core.jit":
            for compiled in kernel.overloads.values():
                name = f"{kernel.py_func.__module__}.{kernel.py_func.__qualname__}"
                modules[name] = str(compiled.library._get_module_for_linking())
    return modules


def test_nothing_is_contracted_or_needs_x86(kernels):
    assembled = {name: for_arm(text) for name, text in kernels.items()}
    assert [name for name, text in assembled.items() if re.search(FUSED, text)] == []
    vectors = [name for name, text in assembled.items() if re.search(r"fmul\s+v\d+\.(4s|2d)", text)]
    assert len(vectors) > 6 and all(any(engine in name for name in vectors) for engine in ("brain", "rig"))


def test_a_contraction_would_show(kernels):
    text = next(text for name, text in kernels.items() if "rig" in name and "fmul" in text)
    assert re.search(FUSED, for_arm(re.sub(r"= (fmul|fadd|fsub) ", r"= \1 contract ", text)))


def test_the_floating_point_mode_is_set_on_arm_too(monkeypatch):
    monkeypatch.setattr(machine, "_ARM", True)
    word = ir.IntType(64)
    function = ir.Function(ir.Module(), ir.FunctionType(word, [word]), "exchange")
    builder, (_, emit) = (
        ir.IRBuilder(function.append_basic_block()),
        machine.exchange_float_mode._defn(None, None),
    )
    builder.ret(emit(None, builder, None, function.args))
    assert re.search(r"mrs\s+x\d+, FPCR.*msr\s+FPCR", for_arm(str(function.module)), re.DOTALL)
