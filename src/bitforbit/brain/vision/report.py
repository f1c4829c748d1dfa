"""A visual audit's HTML report."""

from collections.abc import Iterator, Mapping
from itertools import islice

import pandas as pd

from bitforbit.brain.vision import graded_report, plots
from bitforbit.brain.vision.caveats import format_of
from bitforbit.brain.vision.labellings import AS_LABELLED
from bitforbit.brain.vision.layers import LAYERS, PREFIXES, REGIONS, UNREACHABLE
from bitforbit.brain.vision.populations import TITLES
from bitforbit.brain.vision.protocols import AMPLITUDE_HZ, FLICKER_HZ, TONIC_HZ
from bitforbit.brain.vision.result import VisualAudit
from bitforbit.core import versions
from bitforbit.report import Block, Facts, Page, Section, Table, Text, label

# What a published study found in the real MaleCNS v1.0.
_PUBLISHED_CELLS = (
    {"photoreceptors": 6_091, "optic": 89_403, "projection": 9_203}
    | dict(zip(LAYERS, (6_091, 23_707, 81_483, 4_407, 50_717), strict=True))
    | dict(zip(REGIONS, (14_929, 50_994, 1_655, 14_340, 7_485), strict=True))
)
_PUBLISHED_SPIKES = {"A": 27_585, "B": 16_871}

_MAX_VALUES = 11  # Every transmitter fits.
_LAYER_RULES = (
    "the photoreceptors",
    "one edge from a photoreceptor",
    "two edges",
    "three or more, in a visual population",
    "three or more, any other cell, even in the nerve cord",
    "no path from a photoreceptor; in no layer, and never stimulated",
)
_TEST_COLUMNS = ("stimulated", "spikes", "downstream", "from cells", "descending", "motor", "depth")


def page_of(audit: VisualAudit) -> Page:
    cns, settings = audit.connectome, audit.settings
    remarks = [Text(remark) for remark in (*audit.warnings.values(), *audit.notes)]
    outcomes = [audit.outcome(test) for test in audit.stimuli]
    return Page(
        f"Visual audit of {'a synthetic brain' if format_of(cns) == 'synthetic' else label(cns.name, 80)}",
        f"{cns.n_neurons:,} cells, {cns.n_edges:,} edges; tests of {settings.duration_ms:,.10g} ms, "
        f"model {settings.model}, seed {settings.seed}, on {audit.device}",
        {
            "photoreceptors": audit.layers["sensory"],
            "first order": audit.layers["first order"],
            "second order": audit.layers["second order"],
            "downstream in A": audit.outcome("A").downstream.spikes,
            "ignited": f"{sum(outcome.ignited for outcome in outcomes)} of {len(outcomes)} tests",
            "greatest depth": max(outcome.depth for outcome in outcomes),
        },
        [
            *([Section("Warnings and notes", remarks)] if remarks else []),
            Section("Populations", [*_populations(audit)]),
            Section("Layers", [*_layers(audit)]),
            Section("Regions", [*_regions(audit)]),
            Section("Tests", [*_tests(audit)]),
            *(
                [Section("Test E: graded cells", [*graded_report.blocks(audit.graded)])]
                if audit.graded
                else []
            ),
            Section("Other transmitter labels", [*_labellings(audit)]),
            Section("Breakdowns", [*_breakdowns(audit)]),
            Section("Digests", [*_digests(audit)]),
            Section("Origin", [_origin(audit)]),
        ],
    )


def _counts(audit: VisualAudit, what: str, rows: Mapping[str, tuple[int, str]], caption: str = "") -> Table:
    """A table of groups with their cells and rules, and for MaleCNS's files the published counts."""
    compared = format_of(audit.connectome) == "malecns"
    return Table(
        [what, "cells", *["published for MaleCNS v1.0"] * compared, "rule"],
        [
            (TITLES.get(name, name), cells, *[_PUBLISHED_CELLS.get(name)] * compared, rule)
            for name, (cells, rule) in rows.items()
        ],
        caption,
    )


def _populations(audit: VisualAudit) -> Iterator[Block]:
    rows = {
        name: (group.ids.size, "as you named them: " * group.named + label(group.rule or "none matched", 300))
        for name, group in audit.populations.items()
    }
    caption = "Other visual cells have an optic or visual superclass, but are not in the first three rows."
    yield _counts(audit, "population", rows, caption)


def _layers(audit: VisualAudit) -> Iterator[Block]:
    rows = dict(zip(audit.layers, zip(audit.layers.values(), _LAYER_RULES, strict=True), strict=True))
    yield _counts(audit, "layer", rows, "By shortest directed path over every edge, whatever its sign.")
    yield plots.layers(audit)
    yield from _wiring(audit.layer_edges, audit.layers, "layers")


def _regions(audit: VisualAudit) -> Iterator[Block]:
    if not audit.populations["optic"].ids.size:
        yield Text("Regions divide the optic interneurons, and none were found.")
        return
    rules = {name: f"type starts with {', '.join(prefixes)}" for name, prefixes in PREFIXES.items()}
    rows = {name: (size, rules.get(name, "any other type, or none")) for name, size in audit.regions.items()}
    caption = "The optic interneurons, by the name of their type and not by position."
    if format_of(audit.connectome) == "malecns":
        caption += " The published study did not list its prefixes, so expect differences of up to 5%."
    yield _counts(audit, "region", rows, caption)
    yield from _wiring(audit.region_edges, audit.regions, "regions")


def _wiring(edges: pd.DataFrame, sizes: Mapping[str, int], what: str) -> Iterator[Block]:
    if edges.empty:
        yield Text(f"No edge joins these {what}.")
        return
    yield plots.wiring(edges, [name for name, cells in sizes.items() if cells], what)
    header = ["from", "to", "edges", "synapses", "cells sending", "cells receiving", "mean", "median", "most"]
    rows = [row[: len(header)] for row in edges.itertuples(index=False)]
    yield Table(header, rows, f"Edges between {what}. Mean, median and most are of the synapses of one edge.")


def _tests(audit: VisualAudit) -> Iterator[Block]:
    hz, cap = f"{audit.settings.hz:,.10g} Hz", audit.settings.cap
    yield Facts(
        {
            "A": f"Poisson input to every photoreceptor at {hz}",
            "B": f"The same at {TONIC_HZ} + {AMPLITUDE_HZ} sin(2π {FLICKER_HZ} t) Hz",
            "C": f"{hz} to all first-order cells; then, from rest, to all second-order cells",
            "D": f"{hz} to each layer in turn; to at most {cap:,} of its cells, which the seed chooses",
        }
    )
    yield _outcomes(
        audit,
        AS_LABELLED,
        "Stimulated cells, and spikes. Downstream, descending and motor spikes leave out those of stimulated "
        "cells. Depth is the greatest distance, in edges, from the stimulated cells to a cell that fired. "
        "A test ignited if cells still fired long after its input had ended.",
    )
    if format_of(audit.connectome) == audit.settings.model == "malecns":
        spikes = " and ".join(f"{count:,} in {test}" for test, count in _PUBLISHED_SPIKES.items())
        yield Text(
            f"Spikes published for MaleCNS v1.0, in 100 ms: {spikes}, with none downstream in A. That study "
            "had other random input, and did not give the waveform of B."
        )
    yield plots.depths(audit)
    yield plots.time_courses(audit)
    most_active = [(test, _top_values(audit.outcome(test).downstream_types, None)) for test in audit.stimuli]
    if rows := [row for row in most_active if row[1]]:
        yield Table(["test", "the downstream types with most spikes"], rows)


def _outcomes(audit: VisualAudit, labelling: str, caption: str) -> Table:
    tests = audit._tests[audit._tests["labelling"] == labelling].drop(columns=["labelling", "digest"])
    rows = [(*row, "yes" if ignited else "no") for *row, ignited in tests.itertuples(index=False)]
    return Table(["test", *_TEST_COLUMNS, "ignited"], rows, caption)


def _labellings(audit: VisualAudit) -> Iterator[Block]:
    others = [name for name in audit._tests["labelling"].unique() if name != AS_LABELLED]
    if not audit.relabelled:
        yield Text("Other labels were not tried.")
    elif not others:
        yield Text("No photoreceptor or mute cell with outputs fired, so their labels decided nothing.")
    else:
        yield plots.labellings(audit)
    for labelling in others:
        caption = f"If {labelling}: the tests in which a relabelled cell fired. The others cannot change."
        yield _outcomes(audit, labelling, caption)


def _top_values(counts: Mapping[str, int], more: str | None = "more") -> str:
    shown = [
        f"{label(name, 40) or '(blank)'} ({count:,})" for name, count in islice(counts.items(), _MAX_VALUES)
    ]
    left = len(counts) - len(shown)
    return ", ".join(shown) + (f", and {left:,} {more}" if left and more else "")


def _breakdowns(audit: VisualAudit) -> Iterator[Block]:
    yield Text("The commonest values, with their cells. breakdowns.csv and visual.json hold every value.")
    groups = [name for name in audit.breakdowns if name != UNREACHABLE]
    for annotation in "transmitter", "side", "type", "instance":
        tallies = {name: tally for name in groups if (tally := audit.breakdowns[name][annotation])}
        if any(value for tally in tallies.values() for value in tally):
            rows = [(TITLES.get(name, name), _top_values(tally)) for name, tally in tallies.items()]
            yield Table(["group", f"by {annotation}"], rows)
        else:
            yield Text(f"These cells have no {annotation}.")


def _digests(audit: VisualAudit) -> Iterator[Block]:
    yield Text("SHA-256, the same on every device: of all the findings, and of each run's spikes.")
    runs = {f"{outcome.test}, {outcome.labelling}": outcome.digest for outcome in audit.outcomes}
    runs |= {"E": audit.graded.digest} if audit.graded else {}
    yield Facts({"this audit": audit.digest} | runs)


def _origin(audit: VisualAudit) -> Facts:
    cns, parameters = audit.connectome, audit.settings._request.described_parameters
    return Facts(
        {
            "connectome": f"{cns.source.file_name or cns.name} ({format_of(cns)})",
            "digest of its wiring": cns.digest,
            "transmitters": cns.transmitters,
            "parameters": ", ".join(f"{name} {value}" for name, value in parameters.items()),
            "device": f"{audit.device}, {audit.device_description}",
            "wall time, with any compiling": f"{audit.wall_s:,.1f} s",
            "versions": versions.in_words(versions.installed()),
        }
    )
