"""Write a trained flyvis network as the three tables that `brain.Flyvis` reads.

    python export_flyvis.py flow/0000/000 flyvis-0000

The first argument is a network's folder, or its name among flyvis's results. This needs flyvis and PyTorch,
but not bitforbit.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


def export(network: Any, folder: str | Path) -> None:
    nodes, edges, parameters = network.connectome.nodes, network.connectome.edges, network._param_api()

    def values(of: Any, name: str) -> np.ndarray:
        return getattr(of, name).detach().cpu().numpy()

    types = {"type": nodes.type[:].astype(str), "bias": values(parameters.nodes, "bias")}
    types["tau_s"] = values(parameters.nodes, "time_const")
    ends = {"source": edges.source_type[:].astype(str), "target": edges.target_type[:].astype(str)}
    pairs = {"sign": values(parameters.edges, "sign").astype(np.int64)}
    pairs["strength"] = values(parameters.edges, "syn_strength")
    offsets = {"du": edges.du[:], "dv": edges.dv[:], "synapses": values(parameters.edges, "syn_count")}

    Path(folder).mkdir(parents=True)
    for name, columns in {"types": types, "pairs": ends | pairs, "offsets": ends | offsets}.items():
        pd.DataFrame(columns).drop_duplicates().to_csv(Path(folder, f"{name}.csv"), index=False)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    import flyvis

    export(flyvis.NetworkView(sys.argv[1]).init_network(), sys.argv[2])
