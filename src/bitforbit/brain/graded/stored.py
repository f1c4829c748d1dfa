"""Graded cells and light as runs, screens and checkpoints save them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bitforbit.brain.graded.cells import BY_CELL, Graded
from bitforbit.brain.graded.light import Light, samples_of
from bitforbit.brain.graded.network import BLIND, Network, Pairs, Retina
from bitforbit.brain.graded.samples import Samples
from bitforbit.brain.graded.weights import KINDS, weights_of

_SETTINGS = "step_ms", "settle_ms", "grey"


def _kept(array: np.ndarray, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    arrays[name] = array
    return {"array": name, "shape": list(array.shape)}


def encoded(network: Network, lights: Sequence[Light], arrays: dict[str, Any]) -> dict[str, Any]:
    """The fields `graded` and `lights`, as JSON. Arrays go to `arrays`."""
    shown = [_encoded_light(light, number, arrays) for number, light in enumerate(lights)]
    return {"graded": _encoded_network(network, arrays), "lights": shown}


def decoded(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[Network, list[Light]]:
    return _decoded_network(fields["graded"], arrays), [
        _decoded_light(each, arrays) for each in fields["lights"]
    ]


def _encoded_network(network: Network, arrays: dict[str, Any]) -> dict[str, Any]:
    def kept(name: str, array: np.ndarray) -> dict[str, Any]:
        return _kept(array, f"graded_{name}", arrays)

    weights: Any = network.weights
    if isinstance(weights, Pairs):
        weights = {name: kept(name, getattr(weights, name)) for name in Pairs._fields[:3]} | {
            "kind": weights.kind
        }
    elif isinstance(weights, np.ndarray):
        weights = kept("weights", weights)
    retina = network.retina and {
        "columns": kept("columns", network.retina.columns),
        "directions": kept("directions", network.retina.directions),
        "spacing_deg": network.retina.spacing_deg,
    }
    return {
        **{name: kept(name, getattr(network, name)) for name in ("ids", "types", *BY_CELL)},
        **{name: getattr(network, name) for name in (*_SETTINGS, "wiring")},
        "type_names": list(network.type_names),
        "weights": weights,
        "eyes": retina,
        "notes": list(network.notes),
    }


def _decoded_network(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Network:
    """Kernels use its indices without checking them, so whatever does not fit raises ValueError."""

    def array(
        field: Mapping[str, Any], dtype: Any, size: int | None = None, span: range | None = None
    ) -> Any:
        found = arrays[field["array"]].astype(dtype, casting="equiv")
        is_outside = span is not None and ((found < span.start) | (found >= span.stop)).any()
        if is_outside or size not in (None, len(found)) or list(found.shape) != field["shape"]:
            raise ValueError(f"{field['array']} does not fit the graded cells")
        return found

    ids, names = array(fields["ids"], np.int64), tuple(map(str, fields["type_names"]))
    if ids.ndim != 1 or not ids.size or (ids[1:] <= ids[:-1]).any():
        raise ValueError("the graded cells do not ascend")
    values = {name: array(fields[name], np.float64, ids.size) for name in BY_CELL}
    checked = Graded(ids, **values, **{name: fields[name] for name in _SETTINGS})
    weights, retina, kinds = fields["weights"], fields["eyes"], range(len(names))
    if not isinstance(weights, Mapping) or "array" in weights:
        weights = weights_of(array(weights, np.float32) if isinstance(weights, Mapping) else weights)
    else:
        amounts = array(weights["values"], np.float64)
        ends = (array(weights[name], np.int64, amounts.size, kinds) for name in ("sources", "targets"))
        weights = Pairs(*ends, amounts, KINDS[KINDS.index(weights["kind"])])  # type: ignore[call-arg]
    if retina:
        directions = array(retina["directions"], np.float64).reshape(-1, 2)
        columns = array(retina["columns"], np.int32, ids.size, range(BLIND, len(directions)))
        retina = Retina(columns, directions, float(retina["spacing_deg"]))
    return Network(
        ids, array(fields["types"], np.int32, ids.size, kinds), names, **values, weights=weights,
        wiring=fields["wiring"], step_ms=checked.step_ms, settle_ms=checked.settle_ms, grey=checked.grey,
        retina=retina, notes=tuple(map(str, fields["notes"])),
    )  # fmt: skip


def _encoded_light(light: Light, number: int, arrays: dict[str, Any]) -> dict[str, Any]:
    """What the columns saw, so that a replay needs neither the file nor the same decoder."""
    samples = samples_of(light)
    times = {name: getattr(light, name) for name in ("fps", "start_ms", "stop_ms")}
    seen = _kept(samples.rows(0, samples.frames), f"light_{number}", arrays)
    return {"name": samples.name, "seen": seen} | {name: x and float(x) for name, x in times.items()}


def _decoded_light(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Light:
    seen = arrays[fields["seen"]["array"]].astype(np.float32, casting="equiv", copy=False)
    _, columns = seen.shape
    samples = Samples([seen], columns, str(fields["name"]))
    return Light.__new__(Light)._set(samples, fields["fps"], fields["start_ms"], fields["stop_ms"])
