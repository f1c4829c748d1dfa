"""A trained network of flyvis (Lappalainen et al. 2024), on its own lattice of columns."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io.arguments import as_table
from bitforbit.brain.graded import transfer
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.eyes import Eyes
from bitforbit.brain.graded.network import listed
from bitforbit.brain.graded.weights import texts, weights_of
from bitforbit.core import numbers
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.files import user_path

MAX_RADIUS = 60
MAX_EDGES = 1 << 27
_STRIDES = {"Lawf1": (3, 2), "Lawf2": (3, 2)}  # of u and v, for types that only some columns have


def _read(path: Path, columns: dict[str, Any]) -> pd.DataFrame:
    table = as_table(path, path.name)
    read = table.whole([table.need([name]) for name in columns])
    return pd.DataFrame(
        {name: parse(part) for (name, parse), part in zip(columns.items(), read, strict=True)}
    )


class Flyvis:
    """The parameters of a trained flyvis network, which `examples/export_flyvis.py` writes as three tables.

    Args:
        folder: It holds `types.csv` (`type`, `bias`, `tau_s`), `pairs.csv` (`source`, `target`, `sign`,
            `strength`) and `offsets.csv` (`source`, `target`, `du`, `dv`, `synapses`).

    Attributes:
        types: `bias` and `tau_ms`, indexed by type.
        offsets: `source`, `target`, `du`, `dv`, `synapses`, and the signed `weight` of such an edge.

    Raises:
        Error: A table is missing or malformed, or the tables name different types.

    Examples:
        A synthetic network, in which each photoreceptor inhibits the L1 cell of its column:

        >>> from pathlib import Path
        >>> from bitforbit import brain
        >>> tables = {
        ...     "types": ["type,bias,tau_s", "R1,0.5,0.02", "L1,1.0,0.02"],
        ...     "pairs": ["source,target,sign,strength", "R1,L1,-1,0.01"],
        ...     "offsets": ["source,target,du,dv,synapses", "R1,L1,0,0,40"],
        ... }
        >>> Path("network").mkdir()
        >>> for name, rows in tables.items():
        ...     _ = Path(f"network/{name}.csv").write_text("\\n".join(rows))
        >>> cns, eye = brain.Flyvis("network").lattice(radius=1)
        >>> len(cns.ids), len(cns.edges())
        (14, 7)
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = user_path(folder, "Name the folder of a network's tables.")
        pair = {"source": texts, "target": texts}
        if not (path / "types.csv").is_file():
            raise Error(f"{path} has no types.csv. Export a network there, with examples/export_flyvis.py.")
        types = _read(path / "types.csv", {"type": texts, "bias": numbers.reals, "tau_s": numbers.reals})
        places = {"du": numbers.integers, "dv": numbers.integers}
        offsets = _read(path / "offsets.csv", pair | places | {"synapses": numbers.reals})
        for name, rows in ("types.csv", types[["type"]]), ("offsets.csv", offsets[[*pair, *places]]):
            if (twice := rows[rows.duplicated()]).size:
                raise Error(f"{path / name} has {', '.join(map(str, twice.iloc[0]))} twice. Keep one row.")
        per_synapse: Any = weights_of(path / "pairs.csv")
        pairs = list(zip(offsets["source"], offsets["target"], strict=True))
        lacking = {
            "types.csv": sorted({name for both in pairs for name in both} - set(types["type"])),
            "pairs.csv": sorted(f"{a} to {b}" for a, b in set(pairs) - per_synapse.values.keys()),
        }
        for name, missing in lacking.items():
            if missing:
                raise Error(
                    f"{path / name} lacks {listed(missing)}, which offsets.csv has. Export all three again."
                )
        self.name = path.resolve().name
        self.types = types.assign(tau_ms=1000 * types["tau_s"]).set_index("type")[["bias", "tau_ms"]]
        self.offsets = offsets.assign(
            weight=offsets["synapses"] * [per_synapse.values[both] for both in pairs]
        )

    def lattice(self, radius: int = 15, **options: Any) -> tuple[Connectome, Graded]:
        """Build flyvis's own network: a hexagon of columns, each with a cell of every type.

        Args:
            radius: The columns from its centre to a corner. flyvis has 15, and so 721 columns.
            **options: Further arguments of `Graded`, such as `step_ms`.

        Returns:
            A connectome whose `neurons` have `type`, `u` and `v`, and all its cells as graded ones. The
            connectome's counts are rounded, but the weights are not.

        Raises:
            Error: The lattice would be too large.
        """
        radius = whole_number(radius, "radius", 0, MAX_RADIUS)
        u, v = np.indices((2 * radius + 1,) * 2).reshape(2, -1) - radius
        u, v = u[abs(u + v) <= radius], v[abs(u + v) <= radius]
        if u.size * len(self.offsets) > MAX_EDGES:
            raise Error(f"The lattice would have over {MAX_EDGES:,} edges. Give a smaller radius.")
        strides = np.array([_STRIDES.get(name, (1, 1)) for name in self.types.index])
        kind, column = np.nonzero((u % strides[:, :1] == 0) & (v % strides[:, 1:] == 0))
        # The last row and column are outside.
        cells = np.full((len(strides), 2 * radius + 2, 2 * radius + 2), -1)
        cells[kind, u[column] + radius, v[column] + radius] = np.arange(kind.size)

        offsets = self.offsets
        source, target = (self.types.index.get_indexer(offsets[end])[:, None] for end in ("source", "target"))
        to = (
            (place + radius + offsets[step].to_numpy()[:, None].clip(-999, 999)).clip(-1, 2 * radius + 1)
            for place, step in ((u, "du"), (v, "dv"))
        )
        pre, post = cells[source, u + radius, v + radius], cells[target, *to]
        row, _ = found = np.nonzero((pre >= 0) & (post >= 0))
        order = np.argsort(pre[found] * kind.size + post[found])
        pre, post, row = pre[found][order], post[found][order], row[order]

        balance = np.bincount(source[:, 0], np.sign(offsets["weight"]), len(strides))
        neurons = {"id": np.arange(kind.size), "type": self.types.index.to_numpy(object)[kind]}
        neurons |= {"sign": np.where(balance < 0, -1, 1)[kind], "u": u[column], "v": v[column]}
        counts = np.rint(offsets["synapses"].to_numpy()[row]).clip(1).astype(np.int64)
        cns = Connectome.from_frames(neurons, {"pre": pre, "post": post, "weight": counts}, name=self.name)
        by_cell = {name: values.to_numpy()[kind] for name, values in self.types.items()}
        return cns, Graded(cns.ids, **by_cell | {"weights": offsets["weight"].to_numpy()[row]} | options)

    def on(
        self, connectome: Connectome, eyes: Eyes | None = None, **options: Any
    ) -> tuple[Connectome, Graded]:
        """Give the trained parameters to the cells of the same types in a real connectome.

        Columns get stand-ins for the photoreceptors that they lack, and CT1 is split into compartments. A
        cell without any input from a type gets an edge from the nearest cell of it. Its input from each type
        is scaled to the total on the lattice, and its bias is set so that it rests where its type does there.
        Spikes do not act on these cells, since none did in training.

        Args:
            connectome: The wiring.
            eyes: Its columns. None means `Eyes(connectome)`.
            **options: Further arguments of `Graded`, such as `hz_per_unit`.

        Returns:
            The connectome with the added cells, whose `stand_in` is true, and its graded cells.

        Raises:
            Error: The connectome has no columns, or none of the types.
        """
        eyes = eyes or Eyes(connectome)
        share = {name: 1 / (u * v) for name, (u, v) in _STRIDES.items()}  # of the offsets, that have a source
        totals = self.offsets.assign(
            total=self.offsets["weight"] * self.offsets["source"].map(share).fillna(1)
        )
        types, totals = transfer.merged(
            self.types, totals, Graded([0], grey=options.get("grey", Graded.grey)).grey
        )
        connectome, eyes = transfer.completed(connectome, eyes, totals)
        return connectome, transfer.graded_of(connectome, eyes, types, totals, options)

    def __repr__(self) -> str:
        return f"<Flyvis {self.name}: {len(self.types):,} types>"
