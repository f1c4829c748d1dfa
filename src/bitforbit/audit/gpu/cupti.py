"""Switches CUPTI's recording on, and cuts its stream of records at each canary."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from bitforbit.audit.gpu import cupti_records, cupti_selftest, cupti_subscription
from bitforbit.audit.gpu.cupti_records import DRIVER_CALL, KINDS, RUNTIME_CALL, Stretch
from bitforbit.core.errors import Error

_FORCED = 1  # Otherwise one unfinished record, from another thread, would hold back its whole buffer.
_QUERIES = ("cuEventQuery", "cuStreamQuery", "cudaEventQuery", "cudaStreamQuery")


@functools.cache
def _functions() -> dict[tuple[int, int], bool]:
    """Whether each of CUDA's functions, by kind of record and number, is a query."""
    cupti, found = cupti_subscription.library(), {}
    for kind, name in (DRIVER_CALL, "driver_api_trace_cbid"), (RUNTIME_CALL, "runtime_api_trace_cbid"):
        # Later versions of the bindings capitalise these names.
        for function in getattr(cupti, name, None) or getattr(cupti, name.capitalize()):
            if not function.name.endswith(("INVALID", "SIZE", "FORCE_INT")):
                found[kind, int(function)] = function.name.startswith(_QUERIES)
    return found


@contextlib.contextmanager
def _cupti() -> Iterator[Any]:
    cupti = cupti_subscription.library()
    try:
        yield cupti
    except cupti.cuptiError as error:
        raise Error(
            f"CUPTI failed ({error}). Check that it is no newer than the driver, and that no other "
            "profiler runs."
        ) from None


def _switch_on() -> None:
    with _cupti() as cupti:
        cupti_records.supply_buffers()
        for kind in KINDS:
            cupti.activity_enable(kind)
        # Of the calls only queries matter, but enabling just those yields no records.
        enable = {
            DRIVER_CALL: cupti.activity_enable_driver_api,
            RUNTIME_CALL: cupti.activity_enable_runtime_api,
        }
        for (kind, function), is_query in _functions().items():
            with contextlib.suppress(cupti.cuptiError):  # The bindings may know more than the library.
                enable[kind](function, is_query)


def _switch_off() -> None:
    with contextlib.suppress(Error), _cupti() as cupti:
        for kind in KINDS:
            cupti.activity_disable(kind)
        cupti.activity_flush_all(_FORCED)  # The next profiler must not be handed our buffers.
    cupti_records.discard()


@contextlib.contextmanager
def recording(device: int) -> Iterator[cupti_selftest.Canary]:
    with cupti_subscription.subscribed(), contextlib.closing(cupti_selftest.Canary(device)) as known_work:
        try:
            _switch_on()
            yield known_work
        finally:
            _switch_off()


def cut(known_work: cupti_selftest.Canary) -> Stretch:
    """Wait for the GPUs, and hand over all that happened since the last cut, less the cut's own work."""
    own_waits, dropped = known_work.launch_and_wait(), ctypes.c_size_t()
    with _cupti() as cupti:
        cupti.activity_flush_all(_FORCED)
        cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
    if dropped.value:
        raise Error(f"CUPTI dropped {dropped.value:,} records. Trace a shorter piece of work.")
    queries = {function for function, is_query in _functions().items() if is_query}
    seen = cupti_records.read(cupti_records.delivered(), queries)
    work = [each for each in seen.work if each.symbol != cupti_selftest.NAME]
    if len(seen.work) - len(work) != 1 or seen.waits < own_waits:
        raise Error(
            "CUPTI did not report the canary, a kernel launched to test it. Trace in a process where no "
            "other profiler runs, on a GPU that allows tracing."
        )
    return Stretch(work, seen.waits - own_waits)
