"""Warnings, where transmitter labels decide an outcome, and notes on what the audit could not find."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.vision import connectivity
from bitforbit.brain.vision.layers import LAYERS
from bitforbit.brain.vision.populations import TITLES, Population
from bitforbit.brain.vision.responses import Outcome
from bitforbit.brain.vision.sign_rules import AS_LABELLED, EXCITE, INHIBIT, UNMUTED


def format_of(cns: Connectome) -> str:
    """That of the files which the connectome first came from."""
    source = cns.source
    while source.origin:
        source = source.origin
    return source.format


def warnings_of(cns: Connectome, cells: pd.DataFrame, outcomes: Sequence[Outcome]) -> dict[str, str]:
    eyes, found = cells[cells["photoreceptors"]], {}
    inhibitory, mute, excitatory = np.bincount(eyes["sign"] + 1, minlength=3).tolist()
    labels = connectivity.commonest(eyes["transmitter"]).items()
    labelled = ", ".join(f"{name or 'no transmitter'} {count:,}" for name, count in labels)
    given = {each.test: each for each in outcomes if each.labelling == AS_LABELLED}
    if inhibitory and not excitatory and not given["A"].downstream.spikes:
        found["photoreceptors_inhibit"] = (
            f"No photoreceptor excites ({labelled}). Inhibition cannot fire a cell that is at rest, so "
            "silence downstream in tests A and B follows from the labels, and says nothing about the wiring."
            + _contrast(outcomes, EXCITE, "A")
        )
    if excitatory or mute:
        cause = " FlyWire's classifier knows no histamine." if format_of(cns) == "flywire" else ""
        found["photoreceptors_not_histamine"] = (
            f"A fly's photoreceptors release histamine, which inhibits, but here {excitatory:,} excite and "
            f"{mute:,} are mute, of {len(eyes):,} ({labelled}).{cause} What tests A and B find "
            "downstream rests on those labels."
            + _contrast(outcomes, INHIBIT, "A")
            + _contrast(outcomes, EXCITE, "A")
        )
    if (worst := max(given.values(), key=lambda each: each.mute.spikes / max(each.spikes, 1))).mute.spikes:
        found["mute_cells"] = (
            f"Cells that have outputs but no known sign are mute: {worst.mute.cells:,}. In test "
            f"{worst.test}, {worst.mute.spikes:,} of {worst.spikes:,} spikes were theirs and reached nobody."
            + _contrast(outcomes, UNMUTED)
        )
    return found


def _contrast(outcomes: Sequence[Outcome], labelling: str, test: str | None = None) -> str:
    """A sentence on this test under another labelling, or else on the test that it changes most."""
    given = {each.test: each for each in outcomes if each.labelling == AS_LABELLED}
    others = [each for each in outcomes if each.labelling == labelling and test in (None, each.test)]
    if not others:
        return ""
    other = max(others, key=lambda each: abs(each.downstream.spikes - given[each.test].downstream.spikes))
    own = given[other.test]
    return (
        f" If {labelling}, test {other.test} has {other.downstream.spikes:,} downstream spikes and depth "
        f"{other.depth}, against {own.downstream.spikes:,} and {own.depth} as labelled."
    )


def notes_of(cns: Connectome, populations: Mapping[str, Population], cells: pd.DataFrame) -> Iterator[str]:
    if format_of(cns) == "synthetic":
        yield "This brain is synthetic. Its wiring is random, and says nothing about flies."
    for name, population in populations.items():
        if population.rule is None and name != "other_visual":
            yield f"No rule found {TITLES[name]}, so they count as none. Name them with --{name} ({name}=)."
    if empty := [name for name in LAYERS if not (cells["layer"] == name).any()]:
        yield f"Layers without cells have no test: {', '.join(empty)}."
    optic, unassigned = int(cells["optic"].sum()), int((cells["region"] == "unassigned").sum())
    if 2 * unassigned > optic:
        yield f"The types of {unassigned:,} of the {optic:,} optic interneurons name no region."
