"""A call, captured as a CUDA graph by the library that its inputs belong to."""

import importlib
from collections.abc import Callable
from typing import Any


def captured(library: str, call: Callable[[], Any]) -> tuple[Callable[[], None], tuple[Any, Any]]:
    """Capture a call as a CUDA graph.

    Returns a function that replays it on the default stream, and two objects that must stay alive: the result
    that each replay fills, and the stream whose memory it uses. A call that cannot be captured raises the
    library's own exception, and may leave CUDA unusable.
    """
    module = importlib.import_module(library)
    if library == "torch":
        graph = module.cuda.CUDAGraph()
        with module.cuda.graph(graph):
            result = call()
        return graph.replay, (result, None)

    stream = module.cuda.Stream(non_blocking=True)
    with stream:
        call()  # CuPy has a memory pool for each stream, which cannot grow during a capture.
        stream.synchronize()
        stream.begin_capture()
        try:
            result = call()
        finally:
            graph = stream.end_capture()
    return lambda: graph.launch(module.cuda.Stream.null), (result, stream)
