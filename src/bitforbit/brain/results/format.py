"""A saved run's manifest. Later releases must read it; docs/reference/formats/runs.md describes it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.graded import stored as stored_graded
from bitforbit.brain.models import stored
from bitforbit.brain.models.choice import PUBLISHED
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence, Stimulus
from bitforbit.core import manifest, versions
from bitforbit.core.errors import Error
from bitforbit.core.folders import Draft, Format

FORMAT = Format("run", 2)
INPUTS = "inputs.npz"
REPORT = "report.html"

# Spelt out, so that a change to these classes cannot change the format unnoticed.
_STIMULI: dict[str, tuple[type[Stimulus], tuple[str, ...]]] = {
    "poisson": (Poisson, ("ids", "hz", "start_ms", "stop_ms", "bin_ms")),
    "current": (Current, ("ids", "mv", "start_ms", "stop_ms", "bin_ms")),
    "events": (Events, ("ids", "steps")),
    "silence": (Silence, ("ids", "start_ms", "stop_ms")),
}
_PULSES = ("pulse_ms", "period_ms")  # Like `definition` and `trace_variables`, they stand only where used.
_SETTINGS = ("duration_ms", "model", "trials", "seed", "record", "traces", "final_state", "all_cells")


@dataclass(frozen=True)
class Saved:
    """What a saved run's manifest says."""

    contents: manifest.Manifest
    request: Request
    connectome_digest: str
    source: Source
    relative_path: str | None  # from the run's folder to the connectome
    device: str
    digests: dict[str, str]
    after_ms: float | None  # of the test for ignition
    late_spikes: list[int] | None  # None if the run was saved without that test
    edited: bool  # whether the manifest fails its own checksum


def write(draft: Draft, run: Run, relative_path: str | None, notes: Mapping[str, str]) -> None:
    """Add the request's arrays, and what the manifest says."""
    arrays: dict[str, Any] = {}
    cns = run.connectome
    body = {
        "created": versions.now(),
        "notes": dict(notes),
        "connectome": {
            "name": cns.name,
            "digest": cns.digest,
            "neurons": cns.n_neurons,
            "edges": cns.n_edges,
            "relative_path": relative_path,
            "source": cns.source.to_dict(),
        },
        "request": encoded(run.request, arrays),
        "summary": run.summary(),
        "ignition": {
            "after_ms": run._after_ms,
            "ignited": run.ignited.tolist(),
            "late_spikes": run.late_spikes.tolist(),
        },
        "versions": versions.installed(),
        "digests": run.digests,
    }
    np.savez_compressed(draft.folder / INPUTS, **arrays)
    draft.body.update(body, checksum=_checksum(body))


def read(folder: Path) -> Saved:
    contents = FORMAT.read(folder)
    manifest.verify(folder, contents, [INPUTS])
    body = contents.body
    try:
        with np.load(folder / INPUTS, allow_pickle=False) as arrays:
            request = decoded(body["request"], arrays)
        connectome, ignition = body["connectome"], dict(body.get("ignition", {}))
        source, relative_path = Source.from_dict(connectome["source"]), connectome["relative_path"]
        if not all(isinstance(path, str | None) for path in (source.path, relative_path)):
            raise TypeError("the connectome's path is not text")
        return Saved(
            contents,
            request,
            str(connectome["digest"]),
            source,
            relative_path,
            str(body["summary"]["device"]),
            {name: str(digest) for name, digest in body["digests"].items()},
            ignition.get("after_ms"),
            ignition.get("late_spikes"),
            edited=body["checksum"] != _checksum(body),
        )
    except manifest.MALFORMED as error:
        raise manifest.damaged(folder, f"{manifest.NAME} is incomplete or malformed ({error!r})") from error
    except Error as error:
        raise Error(
            f"{folder} holds a request that cannot be met ({error}) It was written by bitforbit "
            f"{contents.package_version}: use that release or a later one, or restore the run from a copy."
        ) from error


def _checksum(body: Mapping[str, Any]) -> str:
    """Tells an edited manifest from a device that gives other spikes."""
    decisive = [body["connectome"]["digest"], body["request"], body["digests"]]
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def encoded(request: Request, arrays: dict[str, Any]) -> dict[str, Any]:
    """The request as JSON. Arrays go to `arrays`, since many readers of JSON would round long ids."""

    def plain(value: Any, name: str) -> Any:
        if not np.ndim(value):
            return value if isinstance(value, str | int | None) else float(value)
        arrays[name] = value
        return {"array": name, "shape": list(value.shape)}

    def described(stimulus: Stimulus, number: int) -> dict[str, Any]:
        kind, fields = next(
            (kind, fields) for kind, (of, fields) in _STIMULI.items() if isinstance(stimulus, of)
        )
        fields += tuple(name for name in _PULSES if getattr(stimulus, name, None) is not None)
        return {"kind": kind} | {name: plain(getattr(stimulus, name), f"{name}_{number}") for name in fields}

    return {
        **{name: plain(getattr(request, name), name) for name in _SETTINGS},
        **({"trace_variables": list(request.trace_variables)} if request.trace_variables else {}),
        **(
            {"definition": stored.encoded(request.definition, arrays)}
            if request.definition
            else {"parameters": asdict(request.parameters)}
        ),
        "stimuli": [described(stimulus, number) for number, stimulus in enumerate(request.stimuli)],
        **(stored_graded.encoded(request._network, request.lights, arrays) if request.graded else {}),
    }


def decoded(request: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Request:
    """A user's model comes back without its equations, which `Request.with_equations` adds."""

    def values(fields: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
        given = {name: fields[name] for name in names}
        return given | {
            name: arrays[value["array"]] for name, value in given.items() if isinstance(value, dict)
        }

    stimuli: list[Any] = []
    for stimulus in request["stimuli"]:
        build, names = _STIMULI[stimulus["kind"]]
        stimuli.append(build(**values(stimulus, (*names, *(name for name in _PULSES if name in stimulus)))))
    settings: dict[str, Any] = values(request, _SETTINGS) | {
        "trace_variables": request.get("trace_variables")
    }
    if "definition" in request and request["model"] not in PUBLISHED:
        settings["model"] = stored.decoded(request["model"], request["definition"], arrays)
    else:
        settings["parameters"] = request["parameters"]
    if "graded" in request:
        settings["graded"], lights = stored_graded.decoded(request, arrays)
        stimuli += lights
    return Request.checked(stimuli, stored=True, **settings)
