"""The published connectomes that have a name, and where this machine keeps them."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from bitforbit.brain.connectome.csr import Wiring
from bitforbit.core.errors import Error, nearest
from bitforbit.core.folders import folder_at


@dataclass(frozen=True)
class Dataset:
    """A published connectome that `fetch` knows.

    Attributes:
        name: The name to fetch and load it by.
        title: What its publisher calls it.
        address: The URL of the folder that holds its files.
        files: The SHA-256 of each file: first the neurons', and last the edges'.
        licence: The terms of its use.
        citations: What its publisher asks users to cite.
        totals: Its neurons, edges and synapses, where they are known.
    """

    name: str
    title: str
    address: str
    files: dict[str, str]
    licence: str
    citations: tuple[str, ...]
    totals: tuple[int, int, int] | None = None


_FLYWIRE_LICENCE = "CC BY or CC BY-NC: sources differ, so ask FlyWire before commercial use"
_FLYWIRE_PAPERS = (
    "The FlyWire Consortium; Dorkenwald et al. 2024, doi:10.1038/s41586-024-07558-y",
    "Schlegel et al. 2024, doi:10.1038/s41586-024-07686-5",
)


def _shiu(release: int, files: dict[str, str], totals: tuple[int, int, int] | None = None) -> Dataset:
    return Dataset(
        f"shiu-{release}",
        f"FlyWire v{release}, as Shiu et al.'s model reads it: every connected pair",
        "https://raw.githubusercontent.com/philshiu/Drosophila_brain_model/"
        "91bdd1e7dcf193f3e7ca5a8933497fcef63b7960/",
        files,
        f"MIT for the repository. The wiring is FlyWire's, {_FLYWIRE_LICENCE}",
        ("Shiu et al. 2024, doi:10.1038/s41586-024-07763-9", *_FLYWIRE_PAPERS),
        totals,
    )


_ALL = (
    Dataset(
        "malecns",
        "MaleCNS v1.0",
        "https://storage.googleapis.com/flyem-male-cns/v1.0/connectome-data/flat-connectome/",
        {
            "body-annotations-male-cns-v1.0-minconf-0.5.feather": (
                "2177e246113e4cfbf1e7772ec37c6da1955ff22e8063d0b1f833101f99a9a3b2"
            ),
            "body-neurotransmitters-male-cns-v1.0.feather": (
                "95c9289220663abeb3409f3ad9e5a7f8a53f8093f5139d15502cd08da8879621"
            ),
            "connectome-weights-male-cns-v1.0-minconf-0.5.feather": (
                "e35da783d1c686b2b58b3b87cd6a403ae43bfcfba8bff28e08ef752c1a56afc1"
            ),
        },
        "CC BY 4.0",
        ("Berg et al. 2026, doi:10.1016/j.cell.2026.08.015",),
        (166_700, 25_582_938, 124_177_617),
    ),
    Dataset(
        "flywire-783",
        "FlyWire Codex v783: pairs of five or more synapses",
        "https://storage.googleapis.com/flywire-data/codex/data/fafb/783/",
        {
            "neurons.csv.gz": "6a6b3759e635f0f35a677d169052362131ec61d95f55919298b55c43fce4e719",
            "classification.csv.gz": "e946b552f4056dfc977707be0674609832c3f64332a22d69dc0d9615e7aae663",
            "consolidated_cell_types.csv.gz": (
                "8aba246d71dc40361677493629972ce3883048c3d02010adc42bda22962a1a2d"
            ),
            "connections.csv.gz": "d49dd692e59e153aa3c83f5257bfc0eff51247b86d7bb183386c6d1622c70fc9",
        },
        _FLYWIRE_LICENCE,
        _FLYWIRE_PAPERS,
        (139_255, 2_700_513, 34_153_566),
    ),
    _shiu(
        630,
        {
            "2023_03_23_completeness_630_final.csv": (
                "e6b71e17671a9bdb05f55e4bc6774640a1418cb7a05125e0fc994ad40f9bfdfb"
            ),
            "2023_03_23_connectivity_630_final.parquet": (
                "94db8c650533bc36ffa3223f2e62325d5648b8d6bd31c3a4e1c804628c7557b3"
            ),
        },
    ),
    _shiu(
        783,
        {
            "Completeness_783.csv": "bbb847a4cc2caaa7a16349722d220c087317b946d148d4d592d94d250617a311",
            "Connectivity_783.parquet": "efeb23fb99098e9c390f6869969b2a121a2ee92c833cfc45ecb2c1d8e1af0347",
        },
        (138_639, 15_091_983, 54_492_922),
    ),
)
DATASETS = {published.name: published for published in _ALL}
_OF_FORMAT = {"malecns": "malecns", "flywire": "flywire-783", "shiu": "shiu-783"}


def notes_on_totals(wiring: Wiring, source_format: str, expected: Dataset | None) -> list[str]:
    """A note if an import misses the totals of the `expected` release, or of one that it seems to be."""
    totals = wiring.ids.size, wiring.targets.size, int(wiring.counts.sum(dtype=np.int64))
    release = expected or DATASETS.get(_OF_FORMAT.get(source_format, ""))
    if not (release and release.totals) or totals == release.totals:
        return []
    if not expected and source_format != "malecns" and totals[0] != release.totals[0]:
        return []
    ours, theirs = ("{:,} neurons, {:,} edges and {:,} synapses".format(*n) for n in (totals, release.totals))
    title = release.title.partition(":")[0]
    return [
        f"This import has {ours}, but {title} has {theirs}. The files are another release, a subset, or "
        "incomplete."
    ]


def dataset(name: object) -> Dataset:
    if isinstance(name, str) and name in DATASETS:
        return DATASETS[name]
    close = nearest(str(name), DATASETS, 1)
    advice = f"Did you mean {close[0]}? " if close else ""
    raise Error(f"There is no connectome {name!r:.60} to fetch. {advice}The names: {', '.join(DATASETS)}.")


def data_folder(given: str | os.PathLike[str] | None = None) -> Path:
    if given is None:
        given = os.environ.get("BITFORBIT_DATA") or platformdirs.user_data_dir("bitforbit")
    return folder_at(given, "data").absolute()


def is_name(path: object) -> bool:
    """Whether `path` stands for a published connectome. A file or folder of that name wins."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    return text in DATASETS and not os.path.lexists(text)


def fetched(name: str) -> Path:
    """The folder that a name stands for."""
    if not (folder := folder_at(data_folder() / name, "connectome")).exists():
        raise Error(
            f"{name} has not been fetched into {folder.parent}. Run `bitforbit brain fetch {name}` "
            f'(brain.fetch("{name}") in Python), or set BITFORBIT_DATA to the folder that holds it.'
        )
    return folder


def superseded(folder: Path, digest: str) -> Path:
    """Where a fetched connectome goes when one with other wiring takes its name."""
    return folder.with_name(f"{folder.name}-{digest[:12]}")
