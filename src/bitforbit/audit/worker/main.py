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
from bitforbit.audit.data.sources import FileMonitor
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import UnsupportedValue, Value
from bitforbit.audit.worker import memory, probes
from bitforbit.audit.worker.exceptions import UserCodeError
from bitforbit.audit.worker.runner import Runner
from bitforbit.audit.worker.steps import Stepper
from bitforbit.core.errors import Error

_PR_SET_PDEATHSIG = 1


class _Server(Runner):
    """Adds the requests for probes, steps and machine code to the runner."""

    def probe(self, name: str, *arguments: Any) -> Any:
        return getattr(probes, name)(self, *arguments)

    def begin_steps(
        self, case: Case, steps: int, expected: Sequence[Value] | None, keep: frozenset[int]
    ) -> None:
        self._stepper = Stepper(self, case, steps, expected, keep)

    def more_steps(self) -> list[tuple[Value, bool]]:
        return self._stepper.advance()

    def without_pools(self, case: Case) -> None:
        self.place(case)  # This imports the inputs' library.
        memory.turn_pools_off()

    def collect_code(self) -> None:
        self._collecting = machine_code.collecting()
        self._collector = self._collecting.__enter__()

    def count_code(self, case: Case) -> dict[str, dict[str, int]] | str:
        """Return the loads and stores of the kernels that a call launches, or why they are unknown."""
        self.call(case)
        trace = probes.trace(self, case)
        counts = self._collector.counts(trace.kernels)
        return trace.unknown or self._collector.unknown or counts


def _private_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Move the pipes aside, so that audited code reads an empty stdin and prints into the log."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def configure_crashes() -> None:
    faulthandler.enable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # Die with the parent, even if hung.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _reply(server: _Server, method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "returned", getattr(server, method)(*arguments)
    except UserCodeError as error:
        return "raised", error.args
    except Error as error:
        return "not a value" if isinstance(error, UnsupportedValue) else "error", str(error)
    except Exception as error:
        # Copying an output can hit a GPU fault, or a lack of memory, that the call caused.
        summary = f"{type(error).__name__}: {str(error)[:300]}, after a call"
        return "raised", (summary, traceback.format_exc(), "")


def main() -> None:
    requests, replies = _private_pipes()
    configure_crashes()
    memory.fix_malloc_thresholds()
    warnings.simplefilter("ignore", RuntimeWarning)  # Special values would fill the log.
    store = Store(Path(sys.argv[1]), bool(int(sys.argv[2])))
    del sys.argv[1:]
    server, monitor, process = _Server(store), FileMonitor(store.root), os.getpid()
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        kind, content = _reply(server, *request)
        if os.getpid() != process:
            os._exit(0)  # A child forked by the audited code must not reply as well.
        replies.write(pickle.dumps((kind, content, monitor.new_files())))
        replies.flush()
