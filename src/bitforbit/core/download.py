"""Downloads that survive cut connections. A file gets its name only when its last byte has arrived."""

import errno
import hashlib
import os
import re
import shutil
import ssl
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from time import sleep

import httpx

from bitforbit import __version__
from bitforbit.core.errors import Error
from bitforbit.core.files import sha256_of, unwritable, write_bytes
from bitforbit.core.progress import Progress, quiet

TIMEOUT_S = 30.0  # of silence, not of the whole download
MAX_PAUSE_S = 60

_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}
_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_RATE_LIMITED = "It limits how often it is asked. Wait a few minutes"
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class _TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, pause_s: int = 0, rate_limited: bool = False) -> None:
        super().__init__(cause)
        self.pause_s, self.rate_limited = pause_s, rate_limited


def download(
    url: str, path: Path, expected: Collection[str] = (), *, retries: int = 5, progress: Progress = quiet
) -> str:
    """Saves `url` as `path`, going on where an earlier call stopped, and returns its SHA-256.

    A hash that is not among those `expected` is the server's file, and no fault of the transfer. It is the
    caller's to judge. `retries` counts the failures in a row that bring the file no further. Two calls
    must not write one path at once.
    """
    transfer = _Transfer(url, path, bool(expected), progress)
    try:
        with _client() as client:
            digest = transfer.finish(client, retries)
            if expected and digest not in expected and transfer.unverified:
                transfer.discard()
                digest = transfer.finish(client, retries)
        transfer.part.replace(path)
        transfer.discard()
    except OSError as error:
        remedy = "Free some space" if error.errno in _NO_ROOM else "Check the folder's permissions"
        remedy = f"{remedy}, and try again. {transfer.kept_note()}".rstrip()
        raise unwritable(transfer.part, error, remedy) from error
    return digest


def shown(url: str) -> str:
    """An address without its password, fit for messages."""
    return re.sub(r"(?<=://)[^/]*@", "", url)


def _client() -> httpx.Client:
    try:
        return httpx.Client(
            headers={"User-Agent": f"bitforbit/{__version__}"}, timeout=TIMEOUT_S, follow_redirects=True
        )
    except (ValueError, ImportError, OSError, httpx.InvalidURL) as error:
        raise Error(
            f"The network settings cannot be used: {shown(str(error))}. Check HTTPS_PROXY, HTTP_PROXY, "
            "ALL_PROXY and SSL_CERT_FILE."
        ) from error


class _Transfer:
    def __init__(self, url: str, path: Path, has_hash: bool, progress: Progress) -> None:
        self._url, self._has_hash, self._progress = url, has_hash, progress
        self._name = shown(url).rpartition("/")[2]
        self.part = path.with_name(f"{path.name}.part")
        self._version_file = path.with_name(f"{path.name}.version")  # which file the part is the start of
        self.unverified = False  # whether the part was pieced together, or its end was never announced

    def finish(self, client: httpx.Client, retries: int) -> str:
        furthest, failures = self._size(), 0
        while True:
            try:
                self._attempt(client)
                self._progress(f"Checking {self._name}", 0, 0)
                return sha256_of(self.part)
            except _TransientError as failure:
                # Against the furthest point, or a server that always starts again would be tried for ever.
                failures = 0 if self._size() > furthest else failures + 1
                furthest = max(furthest, self._size())
                if failures > retries:
                    remedy = _RATE_LIMITED if failure.rate_limited else "Check the network and any proxy"
                    cause = f"Cannot download {shown(self._url)}: {failure}."
                    raise Error(f"{cause} {remedy}, and try again. {self.kept_note()}".rstrip()) from failure
                self._progress(f"Trying {self._name} again: {failure}", 0, 0)
                sleep(min(max(failure.pause_s, 2**failures / 2), MAX_PAUSE_S))

    def discard(self) -> None:
        self.part.unlink(missing_ok=True)
        self._version_file.unlink(missing_ok=True)

    def kept_note(self) -> str:
        return f"The {self._size():,} bytes so far are kept." if self._size() else ""

    def _size(self) -> int:
        try:
            return self.part.stat().st_size
        except OSError:
            return 0

    def _attempt(self, client: httpx.Client) -> None:
        # Cloud storage unpacks some .gz files, and then ignores ranges, unless the client accepts gzip.
        headers = {"Accept-Encoding": "gzip" if self._name.endswith(".gz") else "identity"}
        if start := self._size():
            headers["Range"] = f"bytes={start}-"
        try:
            with client.stream("GET", self._url, headers=headers) as response:
                if not start or response.status_code not in (206, 416):
                    return self._receive(response, 0)
                if self._continues(response, start):
                    return self._receive(response, start)
                if self._has_hash and response.headers.get("Content-Range") == f"bytes */{start}":
                    self.unverified = True
                    return None  # An earlier call was stopped after the last byte.
        except (httpx.TooManyRedirects, httpx.UnsupportedProtocol, httpx.InvalidURL, UnicodeError) as error:
            raise Error(f"Cannot download {shown(self._url)}: {error} Check the address.") from error
        except httpx.RequestError as error:
            if _is_certificate_error(error):
                raise Error(
                    f"Cannot download {shown(self._url)}: its certificate is not trusted ({error}). If your "
                    "network inspects traffic, set SSL_CERT_FILE to its certificates."
                ) from error
            raise _TransientError(str(error).rstrip(".") or type(error).__name__) from error
        self.discard()
        return self._attempt(client)

    def _continues(self, response: httpx.Response, start: int) -> bool:
        """Whether these bytes follow the part's. Where a hash will tell, it is enough that they may."""
        content_range = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if (
            response.status_code != 206
            or not content_range
            or int(content_range[1]) != start
            or self._is_encoded(response)
        ):
            return False
        with suppress(OSError):
            if version := self._version(response, int(content_range[2])):
                return self._has_hash or version == self._version_file.read_bytes()
        return self._has_hash

    def _version(self, response: httpx.Response, size: int) -> bytes:
        stamps = [response.headers.get(name) for name in ("ETag", "Last-Modified")]
        return hashlib.sha256(repr((self._url, size, stamps)).encode()).digest() if any(stamps) else b""

    def _is_encoded(self, response: httpx.Response) -> bool:
        """Whether the body was compressed for the way, so that its bytes are not the file's."""
        encoding = response.headers.get("Content-Encoding", "identity")
        return encoding != "identity" and not (encoding == "gzip" and self._name.endswith(".gz"))

    def _receive(self, response: httpx.Response, start: int) -> None:
        if not start and response.status_code != 200:
            raise self._status_error(response)
        encoded, length = self._is_encoded(response), response.headers.get("Content-Length", "")
        if start:
            size = int(response.headers["Content-Range"].rpartition("/")[2])
        else:
            size = int(length) if length.isdecimal() and not encoded else 0
        if size - start > (free := shutil.disk_usage(self.part.parent).free + self._size() - start):
            raise OSError(errno.ENOSPC, f"it needs {size - start:,} more bytes, and {free:,} are free")
        self.unverified = bool(start) or not size
        with self.part.open("ab" if start else "wb") as file:
            if not start:
                write_bytes(self._version_file, self._version(response, size))
            self._progress(label := f"Downloading {self._name}", start, size)
            for chunk in response.iter_bytes() if encoded else response.iter_raw():
                file.write(chunk)
                self._progress(label, file.tell(), size)
            file.flush()
            os.fsync(file.fileno())
        if self._size() < size:
            raise _TransientError(f"the server stopped after {self._size():,} of {size:,} bytes")

    def _status_error(self, response: httpx.Response) -> Exception:
        cause = f"the server answered {response.status_code} {response.reason_phrase}".rstrip()
        if response.status_code in _TRANSIENT_STATUSES:
            pause = response.headers.get("Retry-After", "")
            limited = (
                response.status_code == 429
            )  # Limits are counted by the minute, so a second is too soon.
            return _TransientError(cause, int(pause) if pause.isdecimal() else limited * MAX_PAUSE_S, limited)
        return Error(f"Cannot download {shown(self._url)}: {cause}. The file may have moved, or be private.")


def _is_certificate_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
