"""Warnings, where ignition or transmitter labels decide an outcome, and notes on what was not found."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.transmitters import SOURCE
from bitforbit.brain.vision import connectivity
from bitforbit.brain.vision.labellings import AS_LABELLED, EXCITE, INHIBIT, UNMUTED
from bitforbit.brain.vision.layers import LAYERS
from bitforbit.brain.vision.populations import NAMEABLE, TITLES, Population
from bitforbit.brain.vision.responses import Outcome

_FLYWIRE_LABELS = " FlyWire's classifier knows no histamine; --transmitters best corrects that."


def format_of(cns: Connectome) -> str:
    """The format of the files that the connectome was first read from."""
    source = cns.source
    while source.origin:
        source = source.origin
    return source.format


def warnings_of(cns: Connectome, cells: pd.DataFrame, outcomes: Sequence[Outcome]) -> dict[str, str]:
    receptors, warnings = cells[cells["photoreceptors"]], {}
    inhibitory, mute, excitatory = np.bincount(receptors["sign"] + 1, minlength=3).tolist()
    labels = connectivity.commonest(receptors["transmitter"]).items()
    labelled = ", ".join(f"{name or 'no transmitter'} {count:,}" for name, count in labels)
    baseline = {outcome.test: outcome for outcome in outcomes if outcome.labelling == AS_LABELLED}

    def contrast(labelling: str, test: str | None = None) -> str:
        """A sentence on this test under another labelling, or else on the test that it changes most."""
        pairs = [
            (o, baseline[o.test]) for o in outcomes if o.labelling == labelling and test in (None, o.test)
        ]
        if not pairs:
            return ""
        other, base = max(pairs, key=lambda pair: abs(pair[0].downstream.spikes - pair[1].downstream.spikes))
        return (
            f" If {labelling}, test {other.test} has {other.downstream.spikes:,} downstream spikes and depth "
            f"{other.depth}, against {base.downstream.spikes:,} and {base.depth} as labelled."
        )

    if ignited := [test for test, outcome in baseline.items() if outcome.ignited]:
        warnings["ignited"] = (
            f"These tests ignited: {', '.join(ignited)}. The network kept firing long after their input "
            "ended, so their spikes and depth show self-sustained activity more than the visual pathway."
        )
    if inhibitory and not excitatory and not baseline["A"].downstream.spikes:
        warnings["photoreceptors_inhibit"] = (
            f"No photoreceptor excites ({labelled}). Inhibition cannot fire a cell that is at rest, so "
            "silence downstream in tests A and B follows from the labels, and says nothing about the wiring."
            + contrast(EXCITE, "A")
        )
    if excitatory or mute:
        cause = _FLYWIRE_LABELS if format_of(cns) == "flywire" and cns.transmitters == "labelled" else ""
        warnings["photoreceptors_not_histamine"] = (
            f"A fly's photoreceptors release histamine, which inhibits, but here {excitatory:,} excite and "
            f"{mute:,} are mute, of {len(receptors):,} ({labelled}).{cause} What tests A and B find "
            f"downstream rests on those labels.{contrast(INHIBIT, 'A')}{contrast(EXCITE, 'A')}"
        )
    worst = max(baseline.values(), key=lambda outcome: outcome.mute.spikes / max(outcome.spikes, 1))
    if worst.mute.spikes:
        warnings["mute_cells"] = (
            f"Cells that have outputs but no known sign are mute: {worst.mute.cells:,}. In test "
            f"{worst.test}, {worst.mute.spikes:,} of {worst.spikes:,} spikes were theirs and had no effect."
            + contrast(UNMUTED)
        )
    return warnings


def notes_of(cns: Connectome, populations: Mapping[str, Population], cells: pd.DataFrame) -> Iterator[str]:
    if format_of(cns) == "synthetic":
        yield "This brain is synthetic. Its wiring is random, and says nothing about flies."
    sources = cns.neurons[cells["photoreceptors"]].get(SOURCE, ())  # A synthetic brain has no such column.
    if assigned := Counter(sources)["photoreceptor"]:
        yield (
            f"{assigned:,} photoreceptors were given histamine on loading, and count so as labelled. For the "
            "publisher's own labels, use --transmitters labelled (transmitters= of brain.load)."
        )
    for name in NAMEABLE:
        if populations[name].rule is None:
            yield f"No rule found {TITLES[name]}, so they count as none. Name them with --{name} ({name}=)."
    if empty := [name for name in LAYERS if not (cells["layer"] == name).any()]:
        yield f"Layers without cells have no test: {', '.join(empty)}."
    optic, unassigned = int(cells["optic"].sum()), int((cells["region"] == "unassigned").sum())
    if 2 * unassigned > optic:
        yield f"The types of {unassigned:,} of the {optic:,} optic interneurons name no region."
