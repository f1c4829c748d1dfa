"""Switches CUPTI's activity recording on and off, and collects the records."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from bitforbit.audit.gpu import cupti_records, cupti_selftest, cupti_subscription
from bitforbit.audit.gpu.cupti_records import DRIVER_CALL, KINDS, RUNTIME_CALL, Activity
from bitforbit.core.errors import Error

_FORCED = 1  # Otherwise one unfinished record, from another thread, would hold back its whole buffer.
_QUERIES = ("cuEventQuery", "cuStreamQuery", "cudaEventQuery", "cudaStreamQuery")


@functools.cache
def _functions() -> dict[tuple[int, int], bool]:
    """Map each CUDA API function, as (record kind, id), to whether it only queries a stream or event."""
    cupti, is_query_by_function = cupti_subscription.library(), {}
    for kind, name in (DRIVER_CALL, "driver_api_trace_cbid"), (RUNTIME_CALL, "runtime_api_trace_cbid"):
        # Later versions of the bindings capitalise these names.
        for function in getattr(cupti, name, None) or getattr(cupti, name.capitalize()):
            if not function.name.endswith(("INVALID", "SIZE", "FORCE_INT")):
                is_query_by_function[kind, int(function)] = function.name.startswith(_QUERIES)
    return is_query_by_function


@contextlib.contextmanager
def _cupti() -> Iterator[Any]:
    cupti = cupti_subscription.library()
    try:
        yield cupti
    except cupti.cuptiError as error:
        remedy = "Check that it is no newer than the driver, and that no other profiler runs."
        raise Error(f"CUPTI failed ({error}). {remedy}") from None


def _switch_on() -> None:
    with _cupti() as cupti:
        cupti_records.supply_buffers()
        for kind in KINDS:
            cupti.activity_enable(kind)
        # Only the query calls matter, but enabling just those yields no records.
        for (kind, function), is_query in _functions().items():
            api = "driver" if kind == DRIVER_CALL else "runtime"
            with contextlib.suppress(cupti.cuptiError):  # The bindings may be newer than the library.
                getattr(cupti, f"activity_enable_{api}_api")(function, is_query)


def _switch_off() -> None:
    with contextlib.suppress(Error), _cupti() as cupti:
        for kind in KINDS:
            cupti.activity_disable(kind)
        cupti.activity_flush_all(_FORCED)  # The next profiler must not be handed our buffers.
    cupti_records.discard()


@contextlib.contextmanager
def recording(device: int) -> Iterator[cupti_selftest.Canary]:
    with cupti_subscription.subscribed(), contextlib.closing(cupti_selftest.Canary(device)) as canary:
        try:
            _switch_on()
            yield canary
        finally:
            _switch_off()


def flush(canary: cupti_selftest.Canary) -> Activity:
    """Wait for the GPUs, and return everything since the last flush except the canary's own work."""
    own_waits, dropped = canary.launch_and_wait(), ctypes.c_size_t()
    with _cupti() as cupti:
        cupti.activity_flush_all(_FORCED)
        cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
    if dropped.value:
        raise Error(f"CUPTI dropped {dropped.value:,} records. Trace a shorter piece of work.")
    queries = {function for function, is_query in _functions().items() if is_query}
    activity = cupti_records.read(cupti_records.delivered(), queries)
    work = [work_item for work_item in activity.work if work_item.symbol != cupti_selftest.NAME]
    if len(activity.work) - len(work) != 1 or activity.waits < own_waits:
        raise Error(
            "CUPTI did not report the canary, a kernel launched to test it. Trace in a process where no "
            "other profiler runs, on a GPU that allows tracing."
        )
    return Activity(work, activity.waits - own_waits)
