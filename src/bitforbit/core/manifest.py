"""The manifest of a saved folder: its kind, the version of its format, and the hash of each file."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from bitforbit import __version__
from bitforbit.core.errors import Error
from bitforbit.core.files import MANIFEST, recover, sha256_of, unreadable, write_bytes

NAME = MANIFEST
_MAX_BYTES = 1 << 28
# What decoding a file raises when it has the right hash and the wrong contents.
MALFORMED = (
    KeyError, TypeError, ValueError, OverflowError, AttributeError, EOFError, RecursionError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


class Damaged(Error):
    """A saved folder that is no longer as it was written."""


@dataclass(frozen=True)
class File:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """`files` is keyed by the path within the folder, with forward slashes. `body` is the kind's own."""

    kind: str
    format_version: int
    package_version: str
    files: dict[str, File]
    body: dict[str, Any]


def write(folder: Path, kind: str, version: int, body: Mapping[str, Any]) -> Manifest:
    """Hash every file in the folder and write its manifest. Raises OSError."""
    files = {
        path.relative_to(folder).as_posix(): File(path.stat().st_size, sha256_of(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / NAME
    }
    manifest = Manifest(kind, version, __version__, files, dict(body))
    store(folder, manifest)
    return manifest


def store(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with a checksum of its own contents. Raises OSError."""
    fields = json.loads(json.dumps(asdict(manifest)))  # The checksum is of what a reader will see.
    write_bytes(folder / NAME, (json.dumps(fields | {"sha256": _checksum(fields)}, indent=1) + "\n").encode())


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read(folder: Path, kind: str, newest_version: int) -> Manifest:
    """The folder's manifest, if it is of this kind and this release can read it. See also `verify`."""
    fields = _fields(folder, kind)
    if fields["kind"] != kind:
        raise Error(f"{folder} holds a stored {fields['kind']}, not a {kind}. Name the folder of a {kind}.")
    if fields["format_version"] > newest_version:
        raise Error(
            f"{folder} was written by bitforbit {fields['package_version']} in format "
            f"{fields['format_version']}, and this release ({__version__}) reads up to format "
            f"{newest_version}. Upgrade bitforbit."
        )
    files = fields.get("files")
    if fields["format_version"] < 1 or not isinstance(fields.get("body"), dict):
        raise damaged(folder, f"{NAME} is incomplete")
    if not isinstance(files, dict) or not all(_is_valid_entry(name, entry) for name, entry in files.items()):
        raise damaged(folder, f"the list of files in {NAME} is malformed")
    entries = {name: File(entry["size"], entry["sha256"]) for name, entry in files.items()}
    return Manifest(kind, fields["format_version"], fields["package_version"], entries, fields["body"])


def verify(
    folder: Path, manifest: Manifest, names: Iterable[str] | None = None, *, hashes: bool = True
) -> None:
    """Check the named files, or else all and the manifest itself. Without `hashes`, only sizes count."""
    if names is None:
        fields = _fields(folder, manifest.kind)
        has_checksum = fields.keys() != vars(manifest).keys()  # Release 0.1.0 wrote none.
        if has_checksum and fields.pop("sha256", None) != _checksum(fields):
            raise damaged(folder, f"{NAME} has changed since it was written")
    for name in manifest.files if names is None else names:
        if (expected := manifest.files.get(name)) is None:
            raise damaged(folder, f"{NAME} does not list {name}")
        try:
            if (size := (folder / name).stat().st_size) != expected.size:
                raise damaged(folder, f"{name} has {size:,} bytes and should have {expected.size:,}")
            if hashes and sha256_of(folder / name) != expected.sha256:
                raise damaged(folder, f"{name} has changed since it was written")
        except FileNotFoundError:
            raise damaged(folder, f"{name} is missing") from None
        except OSError as error:
            raise unreadable(folder / name, error) from error


def kind_of(folder: Path) -> str | None:
    """The kind of result in the folder, or None if it has no readable manifest."""
    try:
        return _fields(folder, "result")["kind"]
    except Error:
        return None


def damaged(folder: Path, cause: str) -> Damaged:
    return Damaged(f"{folder} is damaged: {cause}. Restore it from a copy, or write it again.")


def _fields(folder: Path, kind: str) -> dict[str, Any]:
    """The parsed file, with the three fields that every format version has."""
    path = folder / NAME
    try:
        if not path.is_file():
            recover(folder)
        if not path.is_file():
            cause = f"has no {NAME}" if folder.is_dir() else "is not a folder"
            cause = cause if folder.exists() else "does not exist"
            raise Error(f"{folder} {cause}. Name the folder of a stored {kind}.")
        if path.stat().st_size > _MAX_BYTES:
            raise damaged(folder, f"{NAME} is larger than {_MAX_BYTES >> 20} MB")
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{NAME} is not valid JSON ({error})") from None
    types = {"kind": str, "format_version": int, "package_version": str}
    if not isinstance(fields, dict) or any(type(fields.get(key)) is not types[key] for key in types):
        raise Damaged(f"{path} is not a bitforbit manifest, or is damaged. Name a stored {kind}'s folder.")
    return fields


def _is_valid_entry(name: str, entry: Any) -> bool:
    # Folders get shared, so a name must not lead out of its own on any system.
    inside = all(
        path.parts and not path.anchor and ".." not in path.parts
        for path in (PurePosixPath(name), PureWindowsPath(name))
    )
    typed = isinstance(entry, dict) and type(entry.get("size")) is int and type(entry.get("sha256")) is str
    return inside and "\0" not in name and typed
