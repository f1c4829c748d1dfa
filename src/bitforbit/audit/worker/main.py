"""A worker's main loop. Requests come on standard input and replies go to standard output."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from bitforbit.audit import machine_code
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.sources import Sightings
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import NotAValue, Value
from bitforbit.audit.worker import memory, probes
from bitforbit.audit.worker.runner import Raised, Runner
from bitforbit.audit.worker.steps import Stepper
from bitforbit.core.errors import Error

_PR_SET_PDEATHSIG = 1


class _Server(Runner):
    """The runner, and the requests whose state lasts from one to the next."""

    def probe(self, name: str, *arguments: Any) -> Any:
        return getattr(probes, name)(self, *arguments)

    def begin_steps(
        self, case: Case, steps: int, expected: Sequence[Value] | None, named: frozenset[int]
    ) -> None:
        self._stepper = Stepper(self, case, steps, expected, named)

    def more_steps(self) -> list[tuple[Value, bool]]:
        return self._stepper.advance()

    def without_pools(self, case: Case) -> None:
        self.place(case)  # This imports the inputs' library.
        memory.turn_pools_off()

    def collect_code(self) -> None:
        self._collecting = machine_code.collecting()
        self._collector = self._collecting.__enter__()

    def count_code(self, case: Case) -> dict[str, dict[str, int]] | str:
        """The counts, or why there are none."""
        self.call(case)
        trace = probes.trace(self, case)
        counts = self._collector.counts(trace.kernels)
        return trace.unknown or self._collector.unknown or counts


def _private_pipes() -> tuple[BinaryIO, BinaryIO]:
    """The audited code reads nothing and prints into the log."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _die_tidily() -> None:
    faulthandler.enable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # A hung call outlives no parent.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _reply(server: _Server, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "returned", getattr(server, method)(*arguments)
    except Raised as error:
        return "raised", error.args
    except Error as error:
        return "not a value" if isinstance(error, NotAValue) else "refused", str(error)
    except Exception as error:
        # Copying an output can meet a GPU fault of the call before, or memory that the call has used up.
        return "raised", (f"{type(error).__name__}: {str(error)[:300]}, after a call", traceback.format_exc())


def main() -> None:
    requests, replies = _private_pipes()
    _die_tidily()
    memory.settle_allocator()
    warnings.simplefilter("ignore", RuntimeWarning)  # Special values would fill the log.
    store = Store(Path(sys.argv[1]), bool(int(sys.argv[2])))
    del sys.argv[1:]
    server, sightings, process = _Server(store), Sightings(store.root), os.getpid()
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        kind, content = _reply(server, *request)
        if os.getpid() != process:
            os._exit(0)  # A child that the audited code forked must not answer too.
        replies.write(pickle.dumps((kind, content, sightings.news())))
        replies.flush()
