"""A Dask cluster as an executor. Importing this module imports Dask."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import distributed

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.screens.worker import JobRunner, process_state
from bitforbit.core.errors import Error

LOST = (distributed.KilledWorker, ConnectionError, distributed.comm.CommClosedError)
_COUNT_EVERY_S = 2
_PLUGIN = "bitforbit-graph-"


class _ConnectomePlugin(distributed.WorkerPlugin):
    """The scheduler hands a plugin to each worker once, also to those that join or restart later."""

    idempotent = False

    def __init__(self, key: str, connectome: Connectome) -> None:
        self._key, self._connectome = key, connectome

    def setup(self, worker: Any) -> None:
        process_state().runners[self._key] = JobRunner(self._connectome)

    def teardown(self, worker: Any) -> None:
        process_state().runners.pop(self._key, None)


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        self.executor = client.get_executor(pure=False)
        self._threads, self._counted_at = 0, -float("inf")

    def threads(self) -> int:
        """The threads of all workers, which may join and leave."""
        if time.monotonic() - self._counted_at > _COUNT_EVERY_S:
            if self._client.status != "running":
                raise ConnectionError("the scheduler is gone")
            self._threads, self._counted_at = sum(self._client.nthreads().values()), time.monotonic()
        return self._threads

    @contextmanager
    def holding(self, key: str, connectome: Connectome, screen: str) -> Iterator[None]:
        """The plugin is named for the screen, so a resumed one replaces what a killed driver left."""
        with ExitStack() as stack:
            stack.callback(self._release, name := _PLUGIN + screen)
            try:
                self._client.register_plugin(_ConnectomePlugin(key, connectome), name)
            except (ImportError, AttributeError, OSError) as error:
                raise Error(
                    f"The cluster cannot take the connectome ({error}). Install this release of bitforbit on "
                    "the scheduler and on every worker."
                ) from error
            yield

    def _release(self, name: str) -> None:
        with suppress(Exception):  # The cluster may be what failed.
            if self._client.status == "running":
                self._client.unregister_worker_plugin(name)


@contextmanager
def connected(address: str) -> Iterator[Cluster]:
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise Error(
            f"Cannot reach a Dask scheduler at {address} ({error}). Start one with `dask scheduler`, and "
            "give the address that it prints, as in tcp://10.0.0.1:8786."
        ) from error
    try:
        yield Cluster(client)
    finally:
        client.close()
