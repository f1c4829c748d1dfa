"""Memory: the variants' loads and stores in their machine code, and the peak of a call of ours."""

from typing import Any

import numpy as np

from bitforbit.audit import machine_code
from bitforbit.audit.gpu import driver, toolkit
from bitforbit.audit.worker import memory
from bitforbit.core.errors import Error, to_install
from bitforbit.studies.harness.isolation import Unavailable
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax import implementations, language
from bitforbit.studies.softmax.baselines import variants
from bitforbit.studies.softmax.results import Finding, Peak, Traffic
from bitforbit.studies.softmax.workloads import PLAIN, RMS, Case, Setting

_KINDS = ("global loads, 128-bit", "global stores, 128-bit", "global loads", "global stores")


def traffic(tile: int, capability: int) -> tuple[Finding, list[Traffic]]:
    """Check that the compiler kept the masked build's extra loads and stores. It needs no GPU."""
    try:
        from bitforbit.core import nvrtc

        for tool in "cuobjdump", "nvdisasm":
            toolkit.required(tool)
    except ImportError:
        raise Unavailable(f"NVRTC is not installed. Run: {to_install('nvrtc')}") from None
    except Error as error:
        raise Unavailable(str(error)) from None
    counts = machine_code.loads_and_stores(nvrtc.cubin(variants.source(tile), capability))
    kernels = dict.fromkeys(step.kernel for variant in variants.FAMILIES for step in variant.steps)
    found = {k: Traffic(k, tile, capability, *(counts[k].get(kind, 0) for kind in _KINDS)) for k in kernels}
    retained, masked, one_pass = found["retained"], found["masked"], tile // variants.THREADS // 4
    once = retained.wide_loads == retained.wide_stores == one_pass
    kept = masked.wide_loads >= 3 * one_pass and masked.wide_stores >= 2 * one_pass
    text = (
        f"For sm_{capability}, retained has {retained.wide_loads} loads and {retained.wide_stores} stores "
        f"of 16 bytes, and the masked build {masked.wide_loads} and {masked.wide_stores}. A pass over a tile "
        f"takes {one_pass}."
    )
    return ("pass" if once and kept else "fail", text), list(found.values())


_TOKENS, _TRANSPOSED = "token_logprobs", ", transposed"
CALLS = (PLAIN, "log_softmax", "logsumexp", RMS, _TOKENS, PLAIN + _TRANSPOSED, *language.OURS)
_WARM_UP_SHARE = 8


def peak(setting: Setting, call: str, device: str) -> Peak:
    """Measure a call's peak memory beyond its result.

    The warm-up has fewer rows, so that it compiles the kernel but leaves no buffer that the call could reuse.
    """
    arrays, (rows, columns) = implementations.library(OURS, device), setting.sizes.measured
    function = implementations.function(OURS, call.removesuffix(_TRANSPOSED), device)

    def arguments(rows: int) -> tuple[Any, ...]:
        host = np.resize(Case("normal", 1, columns).drawn(setting.seed), (rows, columns))
        if call.endswith(_TRANSPOSED):
            return (implementations.upload(host.reshape(columns, rows), arrays, device).T,)
        given = [host, np.arange(rows) % columns] if call in (_TOKENS, *language.OURS) else [host]
        return tuple(implementations.upload(array, arrays, device) for array in given)

    function(*arguments(max(1, rows // _WARM_UP_SHARE)))
    given = arguments(rows)
    driver.synchronize()
    with memory.measured() as peaks:
        result = function(*given)
        driver.synchronize()
    if (used := peaks.host_bytes if device == "cpu" else peaks.device_bytes) is None:
        raise Unavailable("This system does not tell a process's peak memory.")
    kept = sum(array.nbytes for array in (result if isinstance(result, tuple) else [result]))
    return Peak(call, "CPU" if device == "cpu" else "GPU", given[0].nbytes, max(0, used - kept))
