"""Static counts of loads and stores, which show that the compiler kept the masked build's extra traffic."""

from bitforbit.audit import machine_code
from bitforbit.audit.gpu import toolkit
from bitforbit.core.errors import Error, to_install
from bitforbit.studies.softmax.baselines import variants
from bitforbit.studies.softmax.results import Finding, Traffic, Unavailable

_KINDS = ("global loads, 128-bit", "global stores, 128-bit", "global loads", "global stores")


def counted(tile: int, capability: int) -> tuple[Finding, list[Traffic]]:
    """It needs a compiler and a disassembler, and no GPU."""
    try:
        from bitforbit.core import nvrtc

        for tool in "cuobjdump", "nvdisasm":
            toolkit.required(tool)
    except ImportError:
        raise Unavailable(f"NVRTC is not installed. Run: {to_install('nvrtc')}") from None
    except Error as error:
        raise Unavailable(str(error)) from None
    counts = machine_code.loads_and_stores(nvrtc.cubin(variants.source(tile), capability))
    found = {
        step.kernel: Traffic(step.kernel, tile, capability, *(counts[step.kernel].get(k, 0) for k in _KINDS))
        for variant in variants.FAMILIES
        for step in variant.steps
    }
    retained, masked, one_pass = found["retained"], found["masked"], tile // variants.THREADS // 4
    once = retained.wide_loads == retained.wide_stores == one_pass
    kept = masked.wide_loads >= 3 * one_pass and masked.wide_stores >= 2 * one_pass
    text = (
        f"For sm_{capability}, retained has {retained.wide_loads} loads and {retained.wide_stores} stores "
        f"of 16 bytes, and the masked build {masked.wide_loads} and {masked.wide_stores}. A pass over a tile "
        f"takes {one_pass}."
    )
    return ("pass" if once and kept else "fail", text), list(found.values())
