"""A web server on this machine that misbehaves on request, and synthetic files for it to publish."""

import gzip
import hashlib
import io
import os
import socket
import threading
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import datasets
from bitforbit.core import download

HOST = "127.0.0.1"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@dataclass
class Reply:
    """How to answer one request. The defaults are a good server's."""

    status: int | None = None
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None  # bytes of the body, after which the connection closes
    hold: threading.Event | None = None  # to wait for at the cut
    ranges: bool = True
    max_range: int | None = None  # bytes in one range
    shift: int = 0  # added to the start of the range that was asked for
    stamps: bool = True
    length: bool = True
    gzipped: bool = False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        server.requests.append((self.path, self.headers))
        reply = server.script.popleft() if server.script else server.default_reply
        if reply.status or name not in server.files:
            return self._answer(reply.status or 404, reply.headers, b"", reply)
        data, headers, status = server.files[name], dict(reply.headers), 200
        if reply.stamps:
            headers["ETag"] = f'"{sha256(data)}"'
        if reply.gzipped:
            data, headers["Content-Encoding"] = gzip.compress(data, mtime=0), "gzip"
        if reply.ranges and (wanted := self.headers["Range"]):
            start = int(wanted.removeprefix("bytes=").rstrip("-")) + reply.shift
            if start >= len(data):
                return self._answer(416, {"Content-Range": f"bytes */{len(data)}"}, b"", reply)
            size, data, status = len(data), data[start:][: reply.max_range], 206
            headers["Content-Range"] = f"bytes {start}-{start + len(data) - 1}/{size}"
        return self._answer(status, headers, data, reply)

    def _answer(self, status, headers, body, reply):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | ({"Content-Length": len(body)} if reply.length else {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: reply.cut_after])
        if reply.hold:
            reply.hold.wait(120)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.address = f"http://{HOST}:{self.server_port}/"
        self.files, self.requests = {}, []
        self.script, self.default_reply = deque(), Reply()  # the next replies, and all after them
        self.pauses = []  # the seconds that the client would have slept

    @property
    def starts(self):
        """The first byte that each request asked for."""
        return [int(headers.get("Range", "bytes=0-")[6:-1]) for _, headers in self.requests]

    @property
    def names(self):
        return [path.rpartition("/")[2] for path, _ in self.requests]


def confine(patch, address):
    """Leave no way out of this machine: no real address, no proxy, and no look-up of another host."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("BITFORBIT_MIRROR", "SSL_CERT_FILE", "SSL_CERT_DIR"):
            patch.delenv(name)
    patch.setenv("no_proxy", "*")  # macOS and Windows have proxies that no variable names.
    for name, dataset in datasets.DATASETS.items():
        patch.setitem(datasets.DATASETS, name, replace(dataset, address=f"{address}publisher/"))
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **more):
        assert host == HOST, f"a test tried to reach {host}"
        return look_up(host, *arguments, **more)

    patch.setattr(socket, "getaddrinfo", only_loopback)


@contextmanager
def serving(patch, data_folder):
    with Server() as server:
        confine(patch, server.address)
        patch.setenv("BITFORBIT_DATA", str(data_folder))
        patch.setattr(download, "sleep", server.pauses.append)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def tables(seed=0):
    """Synthetic cells and edges. The seed changes only the edges."""
    ids = 720575940600000000 + np.sort(np.random.default_rng(0).choice(10**8, 200, replace=False))
    rng = np.random.default_rng(seed)
    pre, post = np.divmod(rng.choice(ids.size**2, 3000, replace=False), ids.size)
    return ids, np.where(np.arange(ids.size) % 4, 1, -1), pre, post, rng.integers(1, 60, pre.size)


def saved(columns, file):
    frame, buffer = pd.DataFrame(columns), io.BytesIO()
    if ".csv" in file:
        text = frame.to_csv(index=False, lineterminator="\n").encode()
        return gzip.compress(text, mtime=0) if file.endswith(".gz") else text
    (frame.to_parquet if file.endswith(".parquet") else frame.to_feather)(buffer)
    return buffer.getvalue()


def files_of(name, seed=0):
    """`tables` under a dataset's file names, and in its layout."""
    ids, signs, pre, post, weight = tables(seed)
    if name == "malecns":
        contents = [
            {"bodyId": ids, "superclass": "cb_intrinsic", "type": "made up"},
            {"body": ids, "consensus_nt": np.where(signs > 0, "acetylcholine", "gaba")},
            {"body_pre": ids[pre], "body_post": ids[post], "weight": weight},
        ]
    elif name == "flywire-783":
        contents = [
            {"root_id": ids, "nt_type": np.where(signs > 0, "ACH", "GABA")},
            {"root_id": ids, "super_class": "central"},
            {"root_id": ids, "primary_type": "made up"},
            {"pre_root_id": ids[pre], "post_root_id": ids[post], "syn_count": weight},
        ]
    else:
        ends = {"Presynaptic_Index": pre, "Postsynaptic_Index": post}
        contents = [{"": ids, "Completed": True}, ends | {"Excitatory x Connectivity": signs[pre] * weight}]
    files = datasets.DATASETS[name].files
    return {file: saved(columns, file) for file, columns in zip(files, contents, strict=True)}


def publish(patch, server, name, files=None):
    """Serve synthetic files, and make their hashes the known ones."""
    files, dataset = files or files_of(name), datasets.DATASETS[name]
    server.files |= files
    hashes = {file: sha256(files[file]) for file in dataset.files}
    patch.setitem(datasets.DATASETS, name, replace(dataset, files=hashes))
    return files
