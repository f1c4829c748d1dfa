"""What publishers call their columns. Where a table has several of a list's names, the earliest wins."""

import re
from functools import partial
from pathlib import Path

from bitforbit.core import tables
from bitforbit.core.tables import Table, key

ID = (
    *("id", "root_id", "bodyId", "body", "pt_root_id", "neuron_id", "cell_id", "flywire_id", "skid"),
    *("skeleton_id", "node_id", ":ID(Body-ID)", "ids", "root_ids", "bodyIds", "pt_root_ids", "neuron_ids"),
    *("cell_ids", "flywire_ids"),
)
NAME = ("name", "neuron_name", "cell_name", "neuron", "cell", "node", "names")
FIELDS = {
    "type": ("type", "primary_type", "cell_type", "primary_cell_type"),
    "instance": ("instance",),
    "superclass": ("superclass",),
    "class": ("class", "cell_class"),
    "subclass": ("subclass", "cell_sub_class"),
    "transmitter": (
        *("transmitter", "neurotransmitter", "consensus_nt", "nt_type", "nt", "predicted_nt", "top_nt"),
        *("predicted_nt_type", "neurotransmitter_predicted"),
    ),
    "sign": ("sign",),
}
SIDE = ("side", "somaSide", "rootSide")

NEUPRINT_PRE, NEO4J_PRE = "bodyId_pre", ":START_ID(Body-ID)"
PRE = (
    *("pre", "source", "pre_root_id", NEUPRINT_PRE, "body_pre", "pre_pt_root_id", "pre_id", "presynaptic_id"),
    *("presynaptic", "source_id", "from", NEO4J_PRE, "origin", "pre_name", "pre_neuron", "pre_cell"),
    *("pre_skid", "pre_skeleton_id", "source_skeleton_id", "Neuron 1"),
)
POST = (
    *("post", "target", "post_root_id", "bodyId_post", "body_post", "post_pt_root_id", "post_id"),
    *("postsynaptic_id", "postsynaptic", "target_id", "to", ":END_ID(Body-ID)", "post_name", "post_neuron"),
    *("post_cell", "post_skid", "post_skeleton_id", "target_skeleton_id", "Neuron 2"),
)
WEIGHT = (
    *("weight", "syn_count", "synapses", "count", "synapse_count", "n_synapses", "connectivity", "n_syn"),
    *("num_syn", "num_synapses", "number_of_connections", "Nbr"),
)
SHIU_ENDS, SHIU_WEIGHT = ("Presynaptic_Index", "Postsynaptic_Index"), "Excitatory x Connectivity"

_ID_OF_RELEASE = re.compile(r"(banc|fafb|fanc|manc|hemibrain|malecns)[0-9]+id|root[0-9]{3}")  # banc_746_id
_NEO4J_TYPE = re.compile(r":(int|long|float|string|boolean)$")  # neuPrint's bulk export has weight:int.
_OF_CELLS = {key(name) for names in (SIDE, *FIELDS.values(), ["Completed"]) for name in names}
_OTHERS = {key(name) for name in (*ID, *NAME, *PRE, *POST, *WEIGHT, *SHIU_ENDS, SHIU_WEIGHT)}


def is_known(name: str) -> bool:
    name = key(_NEO4J_TYPE.sub("", name))
    return name in _OF_CELLS or name in _OTHERS or bool(_ID_OF_RELEASE.fullmatch(name))


def open_table(path: Path) -> Table:
    remedy = (
        "Neurons need id or name, edges need pre, post and weight, and a matrix needs the same labels in its "
        "header and its first column."
    )
    table = tables.open_table(path, partial(tables.header_by_names, path, is_known, remedy))
    table.rename([_NEO4J_TYPE.sub("", name) for name in table.header])
    return table


def id_columns(table: Table) -> list[int]:
    """The columns that could identify a cell, the likeliest first. Names count only without ids."""
    columns = [column for name in ID if (column := table.find([name])) is not None]
    columns += [column for column, name in enumerate(table.keys) if _ID_OF_RELEASE.fullmatch(name)]
    return columns or [column for name in NAME if (column := table.find([name])) is not None]


def has_annotations(table: Table) -> bool:
    return not _OF_CELLS.isdisjoint(table.keys)


def lists_edges(table: Table) -> bool:
    # In neuPrint's tables of neurons, pre and post count a body's synapses.
    if table.find(["bodyId", "root_id"]) is not None and table.find(WEIGHT) is None:
        return False
    return table.find([*PRE, SHIU_ENDS[0]]) is not None and table.find([*POST, SHIU_ENDS[1]]) is not None
