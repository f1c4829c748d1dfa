"""A worker process, seen from the parent: requests and replies, under limits on time and memory."""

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
from pathlib import Path
from typing import Any

import psutil

from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import NotAValue
from bitforbit.core.errors import Error

_POLL_S = 0.02
_COPIES = 8
_MAX_LOG_BYTES = 16 << 20


class Failure(Exception):
    """The audited code did not return. The message continues a sentence that names it."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class Died(Failure):
    """Its process is gone too."""


@dataclass
class MemoryLimit:
    own_bytes: float
    copied_bytes: int = 0  # of the largest case, whose copies are the audit's doing

    @property
    def total_bytes(self) -> float:
        return self.own_bytes + _COPIES * self.copied_bytes


def _environment() -> dict[str, str]:
    settings = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several workers share a GPU.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(
            str(Path(each).absolute()) for each in sys.path if isinstance(each, str)
        ),
        "PYTHONHASHSEED": str(1 + secrets.randbelow(2**32 - 1)),
        "PYTHONUNBUFFERED": "1",
    }
    if (jax := sys.modules.get("jax")) and jax.config.jax_enable_x64:
        settings["JAX_ENABLE_X64"] = "1"
    return settings


class Worker:
    def __init__(
        self,
        store: Store,
        limit: MemoryLimit,
        note_files: Callable[[list[tuple[str, str, str]]], None],
        under: Sequence[str] = (),
        settings: Mapping[str, str] | None = None,
    ) -> None:
        """`under` is a tool's command line, to which the worker's is added."""
        self._limit, self._note_files = limit, note_files
        self._log = store.root / f"{secrets.token_hex(8)}.log"
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deadline, self._timeout_s, self._cause = math.inf, 0.0, ""
        self._collect: Callable[[], object] | None = None  # the reply that `ask_later` is owed
        code = "from bitforbit.audit.worker.main import main; main()"
        with self._log.open("ab") as log:
            self._process = psutil.Popen(
                [*under, sys.executable, "-P", "-c", code, str(store.root), str(int(store.lasting))],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
                env={**_environment(), **(settings or {})}, start_new_session=True,
            )  # fmt: skip
        self._ended = threading.Event()
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._read, self._watch)]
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
        """None for a process that is gone, however often it is asked."""
        if (reply := self._replies.get()) is None:
            self._replies.put(None)
        return reply

    def _watch(self) -> None:
        family: list[Any] = []
        polls = 0
        while not self._ended.wait(_POLL_S):
            polls += 1
            if self._deadline == math.inf and polls % 25:  # An idle worker's threads may still grow.
                continue
            with contextlib.suppress(psutil.Error, OSError):
                if self._process.status() == psutil.STATUS_ZOMBIE:
                    break
                if time.monotonic() > self._deadline:
                    self._cause = f"did not return within {self._timeout_s:.3g} s"
                    break
                # Listing the children reads every process's status.
                if polls % (100 if self._deadline == math.inf else 25) == 0:
                    family = self._process.children(recursive=True)
                    if self._log.stat().st_size > _MAX_LOG_BYTES:
                        os.truncate(self._log, 0)
                if sum(map(_private_bytes, [self._process, *family])) > self._limit.total_bytes:
                    self._cause = f"took more than {self._limit.own_bytes / 1e6:,.0f} MB of memory"
                    break
        self._kill()

    def _kill(self) -> None:
        """It is reaped only afterwards, so its number cannot have passed to another process."""
        with contextlib.suppress(OSError, psutil.Error):
            if sys.platform == "win32":
                for each in *self._process.children(recursive=True), self._process:
                    each.kill()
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
        return self._opened(self._next_reply())

    def _opened(self, reply: Any) -> Any:
        if reply is None:
            self._ended.wait(1)  # Python closes the pipe a little before it exits.
            self.close()
            raise Died(self._cause or _ending(self._process.returncode), self.log())
        kind, content, files = reply
        self._note_files(files)
        if kind == "raised":
            raise Failure(f"raised {content[0]}", content[1])
        if kind != "returned":
            raise (NotAValue if kind == "not a value" else Error)(content)
        return content

    def ask(self, timeout_s: float, method: str, *arguments: Any) -> Any:
        self.send(timeout_s, method, *arguments)
        return self.receive()

    def ask_later(self, timeout_s: float, method: str, *arguments: Any) -> Callable[[], Any]:
        """Returns what waits for the reply. The next request is safe whether or not that is called."""
        self.send(timeout_s, method, *arguments)
        collect = self._collect = functools.cache(self._next_reply)
        return lambda: self._opened(collect())

    def log(self) -> str:
        """The end of what it printed."""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 4000))
            return file.read().decode(errors="replace")

    def pause(self, paused: bool) -> None:
        """A library's threads spin for a while after a call, and would slow the next worker's."""
        with contextlib.suppress(psutil.Error):
            if self.alive:
                self._process.suspend() if paused else self._process.resume()

    def finish(self, timeout_s: float) -> int:
        """Let it end by itself, and return its exit status."""
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._ended.wait()
        self.close()
        return int(self._process.returncode)

    def stop(self) -> None:
        """Without waiting. A process that holds a GPU takes a tenth of a second to end."""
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
    """Mapped files cost nothing that the system cannot take back."""
    try:
        held = process.memory_info()
    except psutil.Error:
        return 0
    return int(held.rss - getattr(held, "shared", 0))


def _ending(status: int) -> str:
    if status >= 0:
        return f"ended its process with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"crashed with {name}" + (", perhaps for want of memory" if name == "SIGKILL" else "")
