"""How a connectome shows in a notebook."""

from bitforbit.brain.connectome import labels
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.report import Block, Facts, Page, Section, Table, Text, label

_MAX_ROWS = 10


def display(cns: Connectome) -> Page:
    neurons = cns._frame
    name = labels.coarsest(neurons)
    signs = neurons[[name]].assign(
        cells=1, excitatory=cns.signs > 0, inhibitory=cns.signs < 0, mute=cns.signs == 0
    )
    groups = signs.fillna({name: labels.BLANK}).groupby(name).sum()
    top = groups.nlargest(_MAX_ROWS, "cells")
    blocks: list[Block] = [
        Table(
            [name, *top.columns],
            [(label(value, 60), *counts) for value, *counts in top.itertuples()],
            f"The {len(top)} largest of {len(groups):,} groups." if len(top) < len(groups) else "",
        ),
        Facts(
            {"annotations": ", ".join(label(column) for column in neurons if neurons[column].notna().any())}
        ),
        *map(Text, cns.source.notes),
    ]
    return Page(
        f"Connectome {label(cns.name, 80)}",
        f"default model {cns.model}, {cns.transmitters} transmitters",
        {"cells": cns.n_neurons, "edges": cns.n_edges, "synapses": cns.n_synapses},
        [Section("", blocks)],
    )
