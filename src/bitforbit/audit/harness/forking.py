"""The parent's side of the fork servers, which spare each worker its imports. They need Linux."""

import contextlib
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import psutil

# The first backward pass would import the second, and SymPy with it.
TORCH = ("torch", "torch.fx.experimental.symbolic_shapes")


def environment() -> dict[str, str]:
    """Return the variables of a new worker."""
    variables = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several workers share a GPU.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(
            str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)
        ),
        "PYTHONHASHSEED": str(1 + secrets.randbelow(2**32 - 1)),
        "PYTHONUNBUFFERED": "1",
    }
    if (jax := sys.modules.get("jax")) and jax.config.jax_enable_x64:
        variables["JAX_ENABLE_X64"] = "1"
    return variables


class _Forked(psutil.Process):
    """A server's child, with the part of `Popen`'s interface that a `Worker` uses."""

    def __init__(self, pid: int, server: "ForkServer", stdin: IO[bytes], stdout: IO[bytes]) -> None:
        super().__init__(pid)
        self._server, self.stdin, self.stdout = server, stdin, stdout
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            status = self._server.ask(str(self.pid).encode())
            self.returncode = -signal.SIGKILL if status is None else status
        return self.returncode


class ForkServer:
    def __init__(self, modules: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        code = "from bitforbit.audit.worker.fork_server import serve; serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno()), *modules],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                env=environment(), pass_fds=[theirs.fileno()], start_new_session=True,
            )  # fmt: skip

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: bytes, descriptors: Sequence[int] = ()) -> Any:
        """Return the reply, or None if the server has ended."""
        with self._lock:
            try:
                socket.send_fds(self._channel, [request], descriptors)
                return pickle.loads(self._channel.recv(64))
            except (OSError, EOFError):
                return None
            except BaseException:  # After an interrupt, the next request would get this one's reply.
                self.close()
                raise

    def fork(self, arguments: Sequence[str], variables: Mapping[str, str], log: IO[bytes]) -> Any:
        """Return a new worker's process, or None if the server has ended."""
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        pipes = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        try:
            request = pickle.dumps((list(arguments), dict(variables), str(Path.cwd())))
            pid = self.ask(request, [their_input, their_output, log.fileno()])
        finally:
            os.close(their_input)
            os.close(their_output)
        if pid:
            return _Forked(pid, self, *pipes)
        for pipe in pipes:
            pipe.close()
        return None

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()


class ForkServers:
    """Two servers, so that an implementation's two processes differ in hash seed and addresses."""

    def __init__(self, modules: Sequence[str] = ()) -> None:
        self.modules, self._servers = modules, dict[int, ForkServer]()

    def for_worker(self, number: int) -> ForkServer | None:
        """Return a numbered worker's server, and start it if it is not running."""
        if sys.platform != "linux":
            return None
        if (server := self._servers.get(number % 2)) and not server.alive:
            self._servers.pop(number % 2).close()
        if number % 2 not in self._servers:
            self._servers[number % 2] = ForkServer(self.modules)
        return self._servers[number % 2]

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


shared: ContextVar[ForkServers | None] = ContextVar("fork servers", default=None)


@contextlib.contextmanager
def sharing(modules: Sequence[str]) -> Iterator[ForkServers]:
    """Have all audits within the block fork their workers from servers that have imported `modules`."""
    if servers := shared.get():
        yield servers
        return
    token = shared.set(servers := ForkServers(modules))
    try:
        yield servers
    finally:
        shared.reset(token)
        servers.close()
