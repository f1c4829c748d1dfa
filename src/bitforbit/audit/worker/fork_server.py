"""A process that imports what workers need once, and forks a worker for each request.

It runs no audited code, opens no GPU and starts no thread pool, so that a fork is as good as a new process.
"""

import contextlib
import importlib
import os
import pickle
import socket
import sys
import traceback

from bitforbit.audit.data import sources
from bitforbit.audit.worker import main, memory

MAX_MESSAGE_BYTES = 1 << 20


def _become_worker(channel: socket.socket, descriptors: list[int], request: bytes) -> None:
    os.setsid()
    channel.send(pickle.dumps(os.getpid()))  # only now, when killing its process group would reach it
    channel.close()
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.argv[1:], environment, folder = pickle.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path += [entry for entry in environment["PYTHONPATH"].split(os.pathsep) if entry not in sys.path]
    importlib.invalidate_caches()
    main.main()


def serve() -> None:
    """Answer requests on the socket that `sys.argv[1]` numbers, after importing the modules named next."""
    main.configure_crashes()
    channel = socket.socket(fileno=int(sys.argv[1]))
    with memory.gc_paused():
        for name in sys.argv[2:]:
            with contextlib.suppress(Exception):  # A worker that needs it reports why it cannot be loaded.
                importlib.import_module(name)
        list(sources.user_modules())  # This fills the cache of which files are the user's.
    while True:
        request, descriptors, *_ = socket.recv_fds(channel, MAX_MESSAGE_BYTES, 3)
        if not request:
            os._exit(0)
        if not descriptors:  # A worker is reaped only on request, so that its id is not reused before.
            channel.send(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])))
            continue
        if not os.fork():
            try:
                _become_worker(channel, descriptors, request)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
