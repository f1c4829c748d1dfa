"""Reads CUPTI's buffers of activity records.

The bindings wrap each record in NumPy arrays, which costs tens of microseconds a kernel, much of it while
the traced code runs. So the buffers are ours, and the few fields that matter are unpacked from their bytes.
"""

import ctypes
import functools
import struct
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bitforbit.audit.gpu import cupti_subscription

# CUpti_ActivityKind. The kind KERNEL would serialise kernels, and GRAPH_TRACE would hide a graph's nodes.
COPY, MEMSET, DRIVER_CALL, RUNTIME_CALL, CONCURRENT_KERNEL, PEER_COPY, WAIT = KINDS = 1, 2, 4, 5, 10, 22, 38

# From cupti_activity.h, whose records grow only at their ends.
LAYOUTS = {
    CONCURRENT_KERNEL: struct.Struct("16x QQ 12x II 52x Q 44x I"),  # start, end, context, stream, name, graph
    MEMSET: struct.Struct("16x QQ 4x II"),  # start, end, context, stream
    COPY: struct.Struct("4x B 2x B Q QQ 4x II 28x I"),  # direction, flags, bytes, then as a memset, graph
    PEER_COPY: struct.Struct("4x B 2x B Q QQ 4x II 36x I"),
    WAIT: struct.Struct("4x I 16x I"),  # type, call
    DRIVER_CALL: struct.Struct("4x I 24x I"),  # function, call
    RUNTIME_CALL: struct.Struct("4x I 24x I"),
}
_KIND = struct.Struct("I")
# By CUpti_ActivityMemcpyKind. CUDA arrays, which textures use, are memory of the device.
_DIRECTIONS = {"upload": (1, 3), "download": (2, 4), "on device": (5, 6, 7, 8)}
_DIRECTION = {kind: direction for direction, kinds in _DIRECTIONS.items() for kind in kinds}
_ASYNCHRONOUS = 1
_STREAM_WAITS_FOR_EVENT = 2  # The GPU waits, not the host.
_BUFFER_BYTES = 1 << 20


class Work(NamedTuple):
    """Something that a GPU did."""

    kind: str  # "kernel", "memset" or the direction of a copy
    stream: tuple[int, int]  # context, stream
    start_ns: int
    end_ns: int
    in_graph: bool = False
    symbol: str = ""
    bytes: int = 0


@dataclass
class Activity:
    """The GPU work, and the number of host waits, between two flushes."""

    work: list[Work] = field(default_factory=list)
    waits: int = 0


def read(records: Iterable[tuple[Any, int]], queries: Collection[tuple[int, int]]) -> Activity:
    """Summarise records, each a (buffer, offset). `queries` are the (kind, function) of polling calls."""
    activity, waits, query_calls = Activity(), [], set()
    symbol_at = functools.cache(lambda address: ctypes.string_at(address).decode(errors="replace"))
    for buffer, offset in records:
        (kind,) = _KIND.unpack_from(buffer, offset)
        if kind not in LAYOUTS:
            continue
        fields = LAYOUTS[kind].unpack_from(buffer, offset)
        if kind == CONCURRENT_KERNEL:
            start, end, context, stream, name, graph = fields
            symbol = symbol_at(name) if name else "unnamed"
            activity.work.append(Work("kernel", (context, stream), start, end, graph != 0, symbol))
        elif kind == MEMSET:
            start, end, context, stream = fields
            activity.work.append(Work("memset", (context, stream), start, end))
        elif kind in (COPY, PEER_COPY):
            copy_kind, flags, size, start, end, context, stream, graph = fields
            direction = _DIRECTION.get(copy_kind, "other")
            activity.work.append(Work(direction, (context, stream), start, end, graph != 0, bytes=size))
            # A blocking copy makes the host wait, but leaves no record of that.
            activity.waits += direction in ("upload", "download") and not flags & _ASYNCHRONOUS and not graph
        elif kind == WAIT:
            if fields[0] != _STREAM_WAITS_FOR_EVENT:
                waits.append(fields[1])
        elif (kind, fields[0]) in queries:
            query_calls.add(fields[1])
    # CUPTI records asking whether a stream or an event is done as if it were a wait.
    activity.waits += sum(call not in query_calls for call in waits)
    return activity


# CUPTI may call back for as long as the process lives, so none of this belongs to one trace.
_lent: dict[int, Any] = {}
_filled: deque[tuple[Any, int]] = deque()
_Size, _Address = ctypes.c_size_t, ctypes.c_void_p


@ctypes.CFUNCTYPE(None, ctypes.POINTER(_Address), ctypes.POINTER(_Size), ctypes.POINTER(_Size))
def _lend(address: Any, size: Any, max_records: Any) -> None:
    buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()  # Records are aligned to 8 bytes.
    _lent[ctypes.addressof(buffer)] = buffer
    address[0], size[0], max_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0


@ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)
def _take_back(_context: int, _stream: int, address: int, _size: int, used_bytes: int) -> None:
    if (buffer := _lent.pop(address, None)) is not None:
        _filled.append((buffer, used_bytes))


def supply_buffers() -> None:
    register = ctypes.CDLL(cupti_subscription.LIBRARY).cuptiActivityRegisterCallbacks
    cupti_subscription.library().check_status(register(_lend, _take_back))


def delivered() -> Iterator[tuple[Any, int]]:
    """Yield the unread records that CUPTI has handed back, each as a buffer and an offset."""
    advance = ctypes.CDLL(cupti_subscription.LIBRARY).cuptiActivityGetNextRecord
    for _ in range(len(_filled)):
        buffer, used_bytes = _filled.popleft()
        start, record = ctypes.addressof(buffer), _Address()
        arguments = buffer, _Size(used_bytes), ctypes.byref(record)
        while advance(*arguments) == 0 and record.value:
            yield buffer, record.value - start


def discard() -> None:
    _filled.clear()
