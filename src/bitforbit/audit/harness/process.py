"""The parent's handle on one worker process: requests and replies, under limits on time and memory."""

import contextlib
import functools
import math
import os
import pickle
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import UnsupportedValue
from bitforbit.audit.harness.forking import ForkServer, environment
from bitforbit.audit.worker.exceptions import compiler_errors
from bitforbit.core.errors import Error

_POLL_S = 0.02
_COPIES = 8  # of a case, that the audit itself may hold in one worker
_MAX_LOG_BYTES = 16 << 20


class Failure(Exception):
    """The audited code did not return. The message is a predicate, such as "raised ValueError"."""

    def __init__(self, message: str, detail: str = "", intent: str = "") -> None:
        """`intent` is "refusal" if the code's own check raised, and "rejected" if a library's did."""
        super().__init__(message)
        self.detail, self.intent = detail, intent


class WorkerDied(Failure):
    """The audited code did not return, and its process has ended."""


@dataclass
class MemoryLimit:
    worker_bytes: float
    copied_bytes: int = 0  # the size of the largest case

    @property
    def total_bytes(self) -> float:
        return self.worker_bytes + _COPIES * self.copied_bytes


class Worker:
    def __init__(
        self,
        store: Store,
        limit: MemoryLimit,
        note_files: Callable[[list[tuple[str, str, str]]], None],
        under: Sequence[str] = (),
        settings: Mapping[str, str] | None = None,
        server: ForkServer | None = None,
    ) -> None:
        """Start the process, under a tool's command line `under` and with extra variables `settings`."""
        self._limit, self._note_files = limit, note_files
        self._log = store.root / f"{secrets.token_hex(8)}.log"
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deadline, self._timeout_s, self._cause = math.inf, 0.0, ""
        self._collect: Callable[[], object] | None = None  # waits for the reply to `ask_later`
        code = "from bitforbit.audit.worker.main import main; main()"
        arguments = [str(store.root), str(int(store.persistent))]
        variables = {**environment(), **(settings or {})}
        with self._log.open("ab") as log:
            self._process = (server and server.fork(arguments, variables, log)) or psutil.Popen(
                [*under, sys.executable, "-P", "-c", code, *arguments],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
                env=variables, start_new_session=True,
            )  # fmt: skip
        self._ended = threading.Event()
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._read, self._watch)]
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    def _read(self) -> None:
        with contextlib.suppress(Exception):  # The pipe ends, perhaps within a reply.
            while True:
                reply = pickle.load(self._process.stdout)
                self._deadline = math.inf
                self._replies.put(reply)
        self._replies.put(None)

    def _next_reply(self) -> Any:
        """Wait for a reply. Returns None, every time, once the process has ended."""
        if (reply := self._replies.get()) is None:
            self._replies.put(None)
        return reply

    def _watch(self) -> None:
        """Kill the process when it exits, misses its deadline or exceeds its memory limit."""
        children: list[Any] = []
        polls = 0
        while not self._ended.wait(_POLL_S):
            polls += 1
            if self._deadline == math.inf and polls % 25:  # An idle worker's threads may still allocate.
                continue
            if time.monotonic() > self._deadline:  # First, so that no failing query below can hide it.
                self._cause = f"did not return within {self._timeout_s:.3g} s"
                break
            with contextlib.suppress(psutil.Error, OSError):
                if self._has_exited():
                    break
                # Listing the children is slow, because it reads the status of every process.
                if polls % (100 if self._deadline == math.inf else 25) == 0:
                    children = self._process.children(recursive=True)
                    if self._log.stat().st_size > _MAX_LOG_BYTES:
                        os.truncate(self._log, 0)
                if sum(map(_private_bytes, [self._process, *children])) > self._limit.total_bytes:
                    self._cause = f"took more than {self._limit.worker_bytes / 1e6:,.0f} MB of memory"
                    break
        self._kill()

    def _has_exited(self) -> bool:
        try:
            return bool(self._process.status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:  # Windows has no zombies.
            return True

    def _kill(self) -> None:
        """Kill the process and its children. It is not reaped yet, so its id cannot have been reused."""
        with contextlib.suppress(OSError, psutil.Error):
            if sys.platform == "win32":
                for process in *self._process.children(recursive=True), self._process:
                    process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._ended.set()

    def send(self, timeout_s: float, method: str, *arguments: Any) -> None:
        collect, self._collect = self._collect, None
        if collect:
            collect()
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        with contextlib.suppress(OSError, ValueError):  # `receive` says how it died.
            self._process.stdin.write(pickle.dumps((method, arguments)))
            self._process.stdin.flush()

    def receive(self) -> Any:
        return self._unpack(self._next_reply())

    def _unpack(self, reply: Any) -> Any:
        if reply is None:
            self._ended.wait(1)  # Python closes the pipe a little before it exits.
            self.close()
            raise WorkerDied(self._cause or _describe_exit(self._process.returncode), self.log())
        kind, content, files = reply
        self._note_files(files)
        if kind == "raised":
            (summary, detail, intent), printed = content, self.log()
            if "Error building" in summary and not compiler_errors(detail):  # A verbose build only prints it.
                summary = ": ".join([summary, *compiler_errors(self.log(_MAX_LOG_BYTES))[:1]])
            raise Failure(f"raised {summary}", f"{printed}\n{detail}".strip(), intent)
        if kind != "returned":
            raise (UnsupportedValue if kind == "not a value" else Error)(content)
        return content

    def ask(self, timeout_s: float, method: str, *arguments: Any) -> Any:
        self.send(timeout_s, method, *arguments)
        return self.receive()

    def ask_later(self, timeout_s: float, method: str, *arguments: Any) -> Callable[[], Any]:
        """Send a request, and return a function that waits for the reply. It need not be called."""
        self.send(timeout_s, method, *arguments)
        collect = self._collect = functools.cache(self._next_reply)
        return lambda: self._unpack(collect())

    def log(self, nbytes: int = 4000) -> str:
        """Return the end of what the worker has printed."""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - nbytes))
            return file.read().decode(errors="replace")

    def pause(self, paused: bool) -> None:
        """Suspend or resume it. A library's threads spin after a call, and would slow the next worker."""
        with contextlib.suppress(psutil.Error):
            if self.alive:
                self._process.suspend() if paused else self._process.resume()

    def finish(self, timeout_s: float) -> int:
        """Close its input, give it `timeout_s` to exit, and return its exit status."""
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._ended.wait(timeout_s)  # A late reply would clear the watchdog's deadline.
        self.close()
        return int(self._process.returncode)

    def stop(self) -> None:
        """Kill it without waiting. A process that holds a GPU takes a tenth of a second to end."""
        self._ended.set()

    def close(self) -> None:
        self.stop()
        self._threads[1].join()
        self._process.wait()
        self._threads[0].join(1)
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        if not self._threads[0].is_alive():
            self._process.stdout.close()


def _private_bytes(process: Any) -> int:
    """Return resident memory without mapped files, which the system can reclaim."""
    try:
        usage = process.memory_info()
    except psutil.Error:
        return 0
    return int(usage.rss - getattr(usage, "shared", 0))


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"ended its process with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"crashed with {name}" + (", perhaps out of memory" if name == "SIGKILL" else "")
