"""In a worker: the memory that a call of ours takes beyond its result."""

from typing import Any

import numpy as np

from bitforbit.audit.gpu import driver
from bitforbit.audit.worker import memory
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax.checks.outputs import Setting
from bitforbit.studies.softmax.results import OURS, Peak, Unavailable
from bitforbit.studies.softmax.workloads import PLAIN, RMS, Case

_TOKENS, _TRANSPOSED = "token_logprobs", ", transposed"
CALLS = (PLAIN, "log_softmax", "logsumexp", RMS, _TOKENS, PLAIN + _TRANSPOSED)
_WARMING_SHARE = 8


def measured(setting: Setting, call: str, device: str) -> Peak:
    """Of the first call at its size, since a later one could find a temporary that was kept.

    A call on fewer rows comes before it, and leaves the compiler's memory out.
    """
    arrays, (rows, columns) = contenders.library(OURS, device), setting.extent.measured
    function = contenders.function(OURS, call.removesuffix(_TRANSPOSED), device)

    def arguments(rows: int) -> tuple[Any, ...]:
        host = np.resize(Case("normal", 1, columns).drawn(setting.seed), (rows, columns))
        if call.endswith(_TRANSPOSED):
            return (contenders.upload(host.reshape(columns, rows), arrays, device).T,)
        given = [host, np.arange(rows) % columns] if call == _TOKENS else [host]
        return tuple(contenders.upload(each, arrays, device) for each in given)

    function(*arguments(max(1, rows // _WARMING_SHARE)))
    given = arguments(rows)
    driver.synchronize()
    with memory.measured() as peaks:
        result = function(*given)
        driver.synchronize()
    if (peak := peaks.host_bytes if device == "cpu" else peaks.device_bytes) is None:
        raise Unavailable("This system does not tell a process's peak memory.")
    return Peak(call, "CPU" if device == "cpu" else "GPU", given[0].nbytes, max(0, peak - result.nbytes))
