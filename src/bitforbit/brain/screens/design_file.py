"""A screen's design and provenance as JSON and arrays. The keys are fixed by the stored format."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.experiments.edits import Change, Edit
from bitforbit.brain.experiments.groups import Groups
from bitforbit.brain.results import format
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.core.jsonable import jsonable

DESIGN, ARRAYS, TEXT = "design.json", "design.npz", "experiment.toml"

# Spelt out, so that a change to `Design` cannot change the format unnoticed.
_VALUES = ("action", "start_ms", "stop_ms", "latencies", "matched", "shuffles", "ignition", "after_ms")
_LISTS = ("gains", "rates_hz", "varied")
_GROUPS = ("readouts", "candidates")
_PROVENANCE = ("name", "digest", "original_digest", "declared")


def write(draft: Path, folder: Path, design: Design, provenance: Provenance) -> str:
    """Write the files into `draft`, which will become `folder`. Returns the salt."""
    arrays: dict[str, Any] = {"activity": design.activity, "mute_cells": design.mute_cells}
    fields = {
        "design": {**_encode(design, arrays), "labels": design.labels, "version": design.version},
        "origin": _encode_provenance(provenance, folder, arrays),
        "salt": (salt := salt_of(design, provenance)),
    }
    np.savez(draft / ARRAYS, **arrays)
    (draft / DESIGN).write_bytes(json.dumps(fields, indent=1).encode())
    if provenance.text is not None:
        (draft / TEXT).write_bytes(provenance.text.encode())
    return salt


def read(folder: Path) -> tuple[Design, Provenance, str]:
    """The design, the provenance and the salt. Raises one of `manifest.MALFORMED`."""
    fields = json.loads((folder / DESIGN).read_bytes())
    with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
        design = _decode(fields["design"], arrays)
        return design, _decode_provenance(fields["origin"], folder, arrays), fields["salt"]


def fingerprints(design: Design, provenance: Provenance) -> dict[str, str]:
    """A hash of each thing that decides the result. Paths, comments and the order of keys are in none."""
    arrays: dict[str, Any] = {}
    fields = _encode(design, arrays)
    request, fields["stimulus"] = fields.pop("request"), fields.pop("varied")
    parts = {"connectome or edits": provenance.digest, **request, **fields}
    parts = jsonable(parts, lambda number: int(number) if number.is_integer() else number)  # 200.0 is 200.
    hashes = {name: hashlib.sha256(json.dumps(parts[name], sort_keys=True).encode()) for name in parts}
    for name, array in sorted(arrays.items()):
        owner = name.partition("_")[0]
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        hashes[owner if owner in _GROUPS else "stimuli"].update(data)
    return {name: digest.hexdigest() for name, digest in hashes.items()}


def salt_of(design: Design, provenance: Provenance) -> str:
    return hashlib.sha256(json.dumps(fingerprints(design, provenance), sort_keys=True).encode()).hexdigest()


def _encode(design: Design, arrays: dict[str, Any]) -> dict[str, Any]:
    fields = {name: getattr(design, name) for name in (*_VALUES, *_LISTS)}
    for name in _GROUPS:
        groups = getattr(design, name)
        fields[name], arrays[f"{name}_ids"], arrays[f"{name}_starts"] = (
            groups.names,
            groups.ids,
            groups.starts,
        )
    return {"request": format.encoded(design.request, arrays), **fields}


def _decode(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Design:
    values: dict[str, Any] = {name: fields[name] for name in _VALUES}
    values |= {name: tuple(fields[name]) for name in (*_LISTS, "labels")}
    values["version"] = fields.get("version", 1)
    counts = values["matched"], values["shuffles"], values["version"], *values["varied"]
    if (
        any(type(count) is not int or count < 0 for count in counts)
        or any(type(level) not in (int, float) for level in (*values["gains"], *values["rates_hz"]))
        or values["latencies"] not in (False, True)
    ):
        raise TypeError("a count, a level or a switch is something else")
    for name in _GROUPS:
        values[name] = Groups(tuple(fields[name]), arrays[f"{name}_ids"], arrays[f"{name}_starts"])
    values["mute_cells"] = arrays.get("mute_cells", np.full(len(values["candidates"]), np.nan))
    return Design(request=format.decoded(fields["request"], arrays), activity=arrays["activity"], **values)


def _encode_provenance(provenance: Provenance, folder: Path, arrays: dict[str, Any]) -> dict[str, Any]:
    edits = []
    for number, (edit, change) in enumerate(zip(provenance.edits, provenance.changes, strict=True)):
        edits.append({"kind": edit.kind, "value": edit.value, **asdict(change)})
        for end, ids in ("pre", edit.pre), ("post", edit.post):
            if ids is not None:
                arrays[f"edit_{number}_{end}"] = ids
    path = provenance.source.path
    try:
        relative = path and Path(os.path.relpath(Path(path).resolve(), folder.resolve())).as_posix()
    except ValueError:  # another drive
        relative = None
    return {
        **{name: getattr(provenance, name) for name in (*_PROVENANCE, "notes")},
        "source": provenance.source.to_dict(),
        "relative_path": relative,
        "edits": edits,
    }


def _decode_provenance(
    fields: Mapping[str, Any], folder: Path, arrays: Mapping[str, np.ndarray]
) -> Provenance:
    edits, changes = [], []
    for number, entry in enumerate(fields["edits"]):
        ends = (arrays.get(f"edit_{number}_{end}") for end in ("pre", "post"))
        edits.append(Edit(entry["kind"], entry["edit"], entry["value"], *ends))
        changes.append(Change(entry["edit"], entry["cells"], entry["edges"], entry["synapses"]))
    relative = fields["relative_path"]
    return Provenance(
        **{name: fields[name] for name in _PROVENANCE},
        source=Source.from_dict(fields["source"]),
        edits=tuple(edits),
        changes=tuple(changes),
        notes=tuple(fields["notes"]),
        text=(folder / TEXT).read_bytes().decode(errors="replace") if (folder / TEXT).is_file() else None,
        moved_path=relative and os.path.normpath(folder.resolve() / relative),
    )
