"""A screen's folder. Every later release must read it; docs/formats.md describes it."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.groups import Groups
from bitforbit.brain.results import format
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.provenance import Origin
from bitforbit.brain.screens.records import Records, dtype_of
from bitforbit.core import manifest, versions
from bitforbit.core.errors import Error
from bitforbit.core.files import write_bytes
from bitforbit.core.folders import Format

DESIGN, ARRAYS, TEXT, RECORDS = "design.json", "design.npz", "experiment.toml", "conditions.bin"
EFFECTS, CONDITIONS, TRIALS, FIGURE = "effects.csv", "conditions.csv", "trials.parquet", "effects.png"
STAGED = ".staged"  # the graph, while workers need it
_OWN = (DESIGN, ARRAYS, TEXT, RECORDS, EFFECTS, CONDITIONS, TRIALS, FIGURE, format.REPORT, STAGED)
FORMAT = Format("screen", 1, _OWN)

# Spelt out, so that a change to `Design` cannot change the format unnoticed.
_VALUES = ("action", "start_ms", "stop_ms", "latencies", "matched", "shuffles", "ignition", "after_ms")
_LISTS = ("gains", "rates_hz", "varied")
_GROUPS = ("readouts", "candidates")


@dataclass(frozen=True, eq=False)
class Stored:
    folder: Path
    design: Design
    origin: Origin
    salt: str  # of the records' checksums
    digest: str | None  # once it is finished

    def records(self, mode: str) -> Records:
        return Records(self.design, self.folder / RECORDS, self.salt, mode)


def opened(folder: Path, design: Design, origin: Origin, overwrite: bool) -> Stored:
    """The folder of this very screen, with whatever it holds already; or else a new one."""
    parts = _fingerprints(design, origin)
    if FORMAT.is_in(folder) and not overwrite:
        stored = read(folder)
        before = _fingerprints(stored.design, stored.origin)
        if changed := [name for name in parts if parts[name] != before.get(name)]:
            raise Error(
                f"{folder} holds a screen of another experiment, so it is not resumed. What differs: "
                f"{', '.join(changed)}. Undo the change, choose another folder, or start afresh with "
                "--overwrite (overwrite=True in Python)."
            )
        shutil.rmtree(folder / STAGED, ignore_errors=True)
        if not (folder / RECORDS).exists():
            (folder / RECORDS).touch()
        return stored
    salt, arrays = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(), dict[str, Any]()
    about = {
        "design": _encoded(design, arrays),
        "origin": _origin_encoded(origin, folder, arrays),
        "salt": salt,
    }
    with FORMAT.writing(folder, overwrite) as draft:
        partial = draft.folder
        if (size := design.count * dtype_of(design).itemsize) > (free := shutil.disk_usage(partial).free):
            raise Error(
                f"The screen needs {size:,} bytes, and {folder} has {free:,} free. Choose another place."
            )
        np.savez(partial / ARRAYS, **arrays)
        (partial / DESIGN).write_bytes(json.dumps(about, indent=1).encode())
        if origin.text is not None:
            (partial / TEXT).write_bytes(origin.text.encode())
        draft.body.update(created=versions.now(), conditions=design.count, digest=None)
    (folder / RECORDS).touch()  # It grows, so its records have checksums of their own.
    return Stored(folder, design, origin, salt, None)


def check_place(folder: Path, overwrite: bool) -> None:
    """A screen's own folder will do, to be resumed."""
    if overwrite or not FORMAT.is_in(folder):
        FORMAT.free(folder, overwrite)


def finish(stored: Stored, records: Records) -> str:
    digest = records.digest()
    if stored.digest is None:
        records.sync()
        if _salt_in(stored.folder) != stored.salt:
            raise Error(f"Another screen replaced {stored.folder} while this one ran. Choose another place.")
        contents = FORMAT.read(stored.folder)
        finished = replace(contents, body=contents.body | {"digest": digest})
        write_bytes(stored.folder / manifest.NAME, (json.dumps(asdict(finished), indent=1) + "\n").encode())
    elif digest != stored.digest:
        raise manifest.damaged(stored.folder, f"its conditions have the digest {digest}, not {stored.digest}")
    return digest


def _salt_in(folder: Path) -> str:
    return json.loads((folder / DESIGN).read_bytes())["salt"]


def read(folder: Path) -> Stored:
    contents = FORMAT.read(folder)
    manifest.verify(folder, contents, [DESIGN, ARRAYS])
    try:
        about = json.loads((folder / DESIGN).read_bytes())
        text = (folder / TEXT).read_bytes().decode(errors="replace") if (folder / TEXT).is_file() else None
        with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
            design = _decoded(about["design"], arrays)
            origin = _origin_decoded(about["origin"], folder, text, arrays)
        return Stored(folder, design, origin, about["salt"], contents.body["digest"])
    except manifest.MALFORMED as error:
        raise manifest.damaged(folder, f"its design is incomplete or malformed ({error!r})") from error


def _encoded(design: Design, arrays: dict[str, Any]) -> dict[str, Any]:
    arrays["activity"] = design.activity
    for name in _GROUPS:
        arrays[f"{name}_ids"], arrays[f"{name}_starts"] = (
            getattr(design, name).ids,
            getattr(design, name).starts,
        )
    return {
        "request": format.encoded(design.request, arrays),
        **{name: getattr(design, name) for name in (*_VALUES, *_LISTS, "labels")},
        **{name: getattr(design, name).names for name in _GROUPS},
    }


def _decoded(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Design:
    values: dict[str, Any] = {name: fields[name] for name in _VALUES}
    values |= {name: tuple(fields[name]) for name in _LISTS}
    counts = values["matched"], values["shuffles"], *values["varied"]
    if (
        any(type(each) is not int or each < 0 for each in counts)
        or any(type(each) not in (int, float) for each in (*values["gains"], *values["rates_hz"]))
        or values["latencies"] not in (False, True)
    ):
        raise TypeError("a count, a level or a switch is something else")
    for name in _GROUPS:
        values[name] = Groups(tuple(fields[name]), arrays[f"{name}_ids"], arrays[f"{name}_starts"])
    request = format.decoded(fields["request"], arrays)
    return Design(request=request, labels=tuple(fields["labels"]), activity=arrays["activity"], **values)


def _fingerprints(design: Design, origin: Origin) -> dict[str, str]:
    """By part, so that a refusal can say what changed. Paths, comments and the order of keys are in none."""
    arrays: dict[str, Any] = {}
    parts = _encoded(design, arrays)
    request = parts.pop("request")
    del parts["labels"], arrays["activity"]
    parts["stimulus"] = parts.pop("varied")
    digests = {
        name: hashlib.sha256(json.dumps(_plain(part), sort_keys=True).encode())
        for name, part in {"connectome or edits": origin.digest, **request, **parts}.items()
    }
    for name, array in sorted(arrays.items()):
        owner = name.partition("_")[0]
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        digests[owner if owner in _GROUPS else "stimuli"].update(data)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _plain(value: Any) -> Any:
    """A time of 200 is one of 200.0."""
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _origin_encoded(origin: Origin, folder: Path, arrays: dict[str, Any]) -> dict[str, Any]:
    edits = []
    for number, (edit, change) in enumerate(zip(origin.edits, origin.changes, strict=True)):
        edits.append({"kind": edit.kind, "value": edit.value, **asdict(change)})
        for end, ids in ("pre", edit.pre), ("post", edit.post):
            if ids is not None:
                arrays[f"edit_{number}_{end}"] = ids
    try:
        relative = origin.source.path and os.path.relpath(
            Path(origin.source.path).resolve(), folder.resolve()
        )
    except ValueError:  # another drive
        relative = None
    return {
        "name": origin.name,
        "digest": origin.digest,
        "original_digest": origin.original_digest,
        "source": origin.source.to_dict(),
        "relative_path": relative and Path(relative).as_posix(),
        "declared": origin.declared,
        "edits": edits,
        "notes": origin.notes,
    }


def _origin_decoded(
    fields: Mapping[str, Any], folder: Path, text: str | None, arrays: Mapping[str, np.ndarray]
) -> Origin:
    edits, changes = [], []
    for number, each in enumerate(fields["edits"]):
        ends = (arrays.get(f"edit_{number}_{end}") for end in ("pre", "post"))
        edits.append(Edit(each["kind"], each["edit"], each["value"], *ends))
        changes.append(Change(each["edit"], each["cells"], each["edges"], each["synapses"]))
    relative = fields["relative_path"]
    return Origin(
        name=fields["name"],
        digest=fields["digest"],
        original_digest=fields["original_digest"],
        source=Source.from_dict(fields["source"]),
        declared=fields["declared"],
        edits=tuple(edits),
        changes=tuple(changes),
        notes=tuple(fields["notes"]),
        text=text,
        beside=relative and os.path.normpath(folder.resolve() / relative),
    )
