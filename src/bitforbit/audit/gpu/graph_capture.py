"""A call, captured as a CUDA graph by the library that its inputs belong to."""

import importlib
from collections.abc import Callable
from typing import Any


def captured(library: str, call: Callable[[], Any]) -> tuple[Callable[[], None], tuple[Any, Any]]:
    """A function that replays the call on the default stream, and what must outlive it: the result that each
    replay fills, and the stream whose memory it uses.

    Raises whatever the library does for a call that cannot be captured, and may leave CUDA unusable then.
    """
    module = importlib.import_module(library)
    if library == "torch":
        graph = module.cuda.CUDAGraph()
        with module.cuda.graph(graph):
            result = call()
        return graph.replay, (result, None)

    stream = module.cuda.Stream(non_blocking=True)
    with stream:
        call()  # CuPy's pool is a stream's own, and cannot grow during a capture.
        stream.synchronize()
        stream.begin_capture()
        try:
            result = call()
        finally:
            graph = stream.end_capture()
    return lambda: graph.launch(module.cuda.Stream.null), (result, stream)
