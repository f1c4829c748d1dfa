"""A link that opens a run's cells in Neuroglancer, coloured by their rates."""

import json
from typing import Any
from urllib.parse import quote

import numpy as np

from bitforbit.brain.connectome import labels
from bitforbit.brain.connectome.positions import positions_of, release_of
from bitforbit.brain.results.plots.anatomy import rate_colours
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import Error, whole_number

VIEWER = "https://neuroglancer-demo.appspot.com"
MAX_CELLS = 5_000  # Browsers refuse addresses of more than a megabyte or two.
_SEGMENTATIONS = {
    "flywire-630": "precomputed://gs://flywire_v141_m630",
    "flywire-783": "precomputed://gs://flywire_v141_m783",
    "malecns": "precomputed://gs://flyem-male-cns/v1.0/segmentation",
}


def link(recording: Recording, ids: Any, window: range, top: int, source: str | None, viewer: str) -> str:
    from matplotlib.colors import to_hex

    if not isinstance(viewer, str) or not viewer.startswith(("https://", "http://")) or "#" in viewer:
        raise Error(f"viewer is {viewer!r:.80}. Give the address of a Neuroglancer, such as {VIEWER}.")
    if source is not None and not (isinstance(source, str) and "://" in source):
        raise Error(f"source is {source!r:.80}. Give a segmentation such as {_SEGMENTATIONS['malecns']}.")
    members = recording.fired if ids is None else recording.connectome._members(ids)
    hz = recording.totals(members, window) / recording.total_seconds(window)
    if not (cells := np.flatnonzero(hz if ids is None else members)).size:
        raise Error(f"No cell fired from {recording.in_words(window)}. Name some cells, or widen the window.")
    source = source or _SEGMENTATIONS.get(release_of(recording.connectome) or "")
    if source is None:
        points, in_um = _somata(recording)
        if not (cells := cells[~np.isnan(points[cells, 0])]).size:
            raise Error("None of these cells has a position. Give their segmentation, with source=.")
    cells = cells[np.argsort(-hz[cells], kind="stable")[: whole_number(top, "top", 1, MAX_CELLS)]]
    scale = rate_colours(hz[cells])
    colours = [to_hex(colour) for colour in scale.to_rgba(hz[cells])]
    names = [
        str(cell) for cell in recording.connectome.ids[cells].tolist()
    ]  # JSON would round a long number.
    layer: dict[str, Any] = {
        "name": f"{scale.norm.vmin:.3g} Hz (yellow) to {scale.norm.vmax:.3g} Hz (purple)"
    }
    state: dict[str, Any] = {"layers": [layer], "layout": "3d", "showAxisLines": False}
    if source:
        layer |= {"type": "segmentation", "source": source, "segments": names}
        layer["segmentColors"] = dict(zip(names, colours, strict=True))
    else:
        kinds, axes = labels.kinds(recording.neurons.iloc[cells]), [1e-6, "m"] if in_um else [1, ""]
        layer |= {
            "type": "annotation",
            "source": "local://annotations",
            "annotationProperties": [{"id": "colour", "type": "rgb"}],
            "shader": "void main() { setColor(prop_colour()); setPointMarkerSize(8.0); }",
            "annotations": [
                {"type": "point", "id": name, "point": point, "description": f"{kind:.60}: {rate:.3g} Hz"}
                | {"props": [colour]}
                for name, point, kind, rate, colour in zip(
                    names, points[cells].round(3).tolist(), kinds, hz[cells], colours, strict=True
                )
            ],
        }
        low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
        state |= {"dimensions": dict.fromkeys("xyz", axes), "position": ((low + high) / 2).tolist()}
        state["projectionScale"] = 1.2 * float((high - low).max()) or 1
    state["projectionBackgroundColor"] = "#ffffff"
    # Every sign that could end a link in Markdown, HTML or a shell is escaped.
    return f"{viewer.rstrip('/')}/#!{quote(json.dumps(state, separators=(',', ':')), safe=':,/')}"


def _somata(recording: Recording) -> tuple[np.ndarray, bool]:
    try:
        return positions_of(recording.connectome)
    except Error as error:
        raise Error(f"{error} Or give the segmentation that its ids belong to, with source=.") from None
