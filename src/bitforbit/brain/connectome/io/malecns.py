"""What is special to MaleCNS's flat files: which bodies are neurons, and the release's totals."""

import numpy as np

from bitforbit.brain.connectome.csr import Wiring
from bitforbit.brain.connectome.io import neurons
from bitforbit.brain.connectome.io.table import Table
from bitforbit.core.errors import Error

_PUBLISHED = (166_700, 25_582_938, 124_177_617)
_TOTALS = "{:,} neurons, {:,} edges and {:,} synapses"


def read_cells(annotations: Table, *further: Table) -> neurons.Cells:
    """Neurons are the bodies with a superclass; the rest are fragments and glia."""

    def has_superclass(columns: neurons.Columns) -> np.ndarray:
        keep = neurons.text(columns["superclass"]).is_valid().to_numpy(zero_copy_only=False)
        if not keep.any():
            raise Error(
                f"{annotations.name} gives no body a superclass, so none is a neuron. Download it again."
            )
        if not keep.all():
            annotations.notes.append(
                f"{annotations.name}: bodies left out for having no superclass: {(~keep).sum():,}."
            )
        return keep

    annotations.need(["superclass"])
    further[0].need(["consensus_nt", "transmitter"])  # Its predicted_nt would give other signs.
    return neurons.read_cells(annotations, *further, keep=has_superclass)


def notes_on_totals(wiring: Wiring) -> list[str]:
    totals = (wiring.ids.size, wiring.targets.size, int(wiring.counts.sum(dtype=np.int64)))
    if totals == _PUBLISHED:
        return []
    return [
        f"This import has {_TOTALS.format(*totals)}, but MaleCNS v1.0 has {_TOTALS.format(*_PUBLISHED)}. "
        "The files are another release, a subset, or incomplete."
    ]
