"""The settings that a result file records, and whether an existing file answers a repeated call."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.shiu.params import ORIGINAL_NAMES, Settings

_GROUP_OF_RATE = {"r_poi": "neu_exc", "r_poi2": "neu_exc2"}


def default_seed(exp_name: str) -> int:
    """48 bits of the name's SHA-256, which any JSON reader holds exactly."""
    return int.from_bytes(hashlib.sha256(exp_name.encode()).digest()[:6], "little")


def record_of(cns: Connectome, settings: Settings, cells: Mapping[str, np.ndarray], seed: int) -> dict:
    """Everything that decides the spikes."""
    return {
        "connectome": cns.digest,
        "seed": seed,
        **asdict(settings.parameters),
        "duration_ms": settings.duration_ms,
        "n_run": settings.trials,
        "r_poi": settings.hz,
        "r_poi2": settings.hz2,
        **{group: list(map(str, ids)) for group, ids in cells.items()},  # JSON readers round long ids.
    }


def differences(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """A phrase for each setting in which the file differs from the call."""
    for key, new in wanted.items():
        old = recorded.get(key, new)
        if isinstance(new, list):
            # The order of ids never matters. An id that is excited twice gets both rates.
            normalise: Any = set if key == "neu_slnc" else sorted
            if normalise(old) != normalise(new):
                example = min(set(old) ^ set(new), default="a repeated id")
                yield f"{key} had {len(old):,} ids and has {len(new):,}, which differ in {example}"
        elif old == new or (key in _GROUP_OF_RATE and not wanted[_GROUP_OF_RATE[key]]):
            continue  # Notebooks leave r_poi2 set after its last use, where it drives no cell.
        elif key == "connectome":
            yield "the connectome had other cells, edges or signs (see transmitters= of brain.load)"
        else:
            yield f"{ORIGINAL_NAMES.get(key, key)} was {old} and is {new}"
