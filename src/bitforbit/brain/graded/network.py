"""Graded cells as plain data, once their description has met a connectome."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.quantities import check_plain
from bitforbit.core.errors import Error, finite_number
from bitforbit.core.text import counted

# These are part of the model, so results depend on them.
RELEASE_BITS = 21  # after the point, of a cell's release and of its input
MAX_V = 1024.0  # A cell has diverged at this magnitude, at which its release would leave 31 bits.
WEIGHT_BITS = 30  # of the summed magnitudes of one cell's weights
FLUX_BITS = 16  # after the point, of the synapses that reach a spiking cell in a step
MAX_FLUX = 2.0**30
MAX_INPUT = 1e6  # of a current or a light
MAX_PERIOD = 1 << 16  # steps in a graded step

STEADY = 1e-4  # Cells have settled once none has moved so far
SETTLING_MS = 250  # in so long,
MAX_SETTLING_MS = 20_000  # and they never will if that takes longer than this, and 20 time constants.

NO_TYPE = "(no type)"


class Unsettled(Error):
    """The graded cells keep moving without any stimulus. `cause` says which, without the remedy."""

    cause = ""


class Pairs(NamedTuple):
    """A weight for each pair of types, for each synapse or in all."""

    sources: np.ndarray  # [pair] int64, indices into `Network.type_names`
    targets: np.ndarray
    values: np.ndarray  # [pair] float64
    kind: str  # "weight" is signed, "strength" takes its source's sign, and "total" is shared out


class Retina(NamedTuple):
    """What the graded cells can see."""

    columns: np.ndarray  # [graded] int32: a photoreceptor's column, UNPLACED if it has none, or else BLIND
    directions: np.ndarray  # [column, 2] float64: azimuth and elevation in degrees
    spacing_deg: float

    def offsets(self, centre_deg: tuple[float, float]) -> np.ndarray:
        """[column, 2]: each direction from a centre, the shorter way round. An azimuth of 300 is -60."""
        offsets = self.directions - centre_deg
        offsets[:, 0] -= 360 * np.rint(offsets[:, 0] / 360)
        return offsets


BLIND, UNPLACED = -2, -1


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """Arrays have a value for each graded cell, in order of id."""

    ids: np.ndarray
    types: np.ndarray  # int32, indices into `type_names`
    type_names: tuple[str, ...]
    bias: np.ndarray
    tau_ms: np.ndarray
    hz_per_unit: np.ndarray
    unit_per_hz: np.ndarray
    weights: float | Pairs | np.ndarray  # for each synapse; by pair; or float32 for each edge among them
    wiring: str | None  # the digest of the connectome whose edges those are
    step_ms: float
    settle_ms: float | None
    grey: float
    retina: Retina | None
    notes: tuple[str, ...]  # what the parameters or the columns left out

    def has(self, ids: np.ndarray) -> np.ndarray:
        """Whether each of these cells is graded."""
        return self.ids.take(np.searchsorted(self.ids, ids), mode="clip") == ids

    def members(self, cns: Connectome) -> np.ndarray:
        """A bool for each of the connectome's cells."""
        members = np.zeros(cns.n_neurons, bool)
        members[cns.indices(self.ids)] = True
        return members

    @property
    def has_signed_weights(self) -> bool:
        """Whether they ignore their sources' signs."""
        weights = self.weights
        return weights.kind != "strength" if isinstance(weights, Pairs) else isinstance(weights, np.ndarray)

    @cached_property
    def digest(self) -> str:
        """Of all that decides what the cells do without stimuli."""
        weights = self.weights if isinstance(self.weights, Pairs) else (self.weights,)
        digest = hashlib.sha256(repr((self.wiring, self.step_ms, self.settle_ms, self.grey)).encode())
        by_cell = self.ids, self.types, self.bias, self.tau_ms, self.hz_per_unit, self.unit_per_hz
        for value in (*by_cell, *weights, *(self.retina or ())):
            digest.update(repr(np.shape(value)).encode())
            digest.update(np.ascontiguousarray(value).view(np.uint8).data)
        return digest.hexdigest()

    @property
    def described(self) -> dict[str, str]:
        """The cells and their parameters, as text."""
        values = {
            name: getattr(self, name) for name in ("bias", "tau_ms", "hz_per_unit", "unit_per_hz", "step_ms")
        }
        ranges = {
            name: " to ".join(f"{x:.4g}" for x in sorted({np.min(each), np.max(each)}))
            for name, each in values.items()
        }
        return {
            "graded cells": f"{self.ids.size:,}, of {counted(len(self.type_names), 'type')}",
            "their parameters": ", ".join(f"{name} {text}" for name, text in ranges.items()),
        }

    def check_wiring(self, cns: Connectome) -> None:
        if self.wiring is not None and cns.digest != self.wiring:
            raise Error(
                f"The graded cells' weights go by edge, and {cns.name} has other edges or signs than those "
                "that they were given for. Give them by pair of types, which fits any wiring."
            )

    def edge_weights(self, cns: Connectome) -> np.ndarray:
        """The float32 weight of each edge among the graded cells, in the connectome's order."""
        if isinstance(self.weights, np.ndarray):
            self.check_wiring(cns)
            return self.weights
        among = cns._wiring.among(self.members(cns))
        sizes = np.diff(among.row_starts)
        if not isinstance(self.weights, Pairs):
            return (np.repeat(among.signs * self.weights, sizes) * among.counts).astype(np.float32)
        pairs, kinds, sources = self.weights, len(self.type_names), np.repeat(self.types, sizes)
        values = self.by_pair(pairs.values, sources, among.targets) * among.counts
        if pairs.kind == "strength":
            values *= np.repeat(among.signs, sizes)
        elif pairs.kind == "total":
            group = np.unique(among.targets.astype(np.int64) * kinds + sources, return_inverse=True)[1]
            values /= np.bincount(group, among.counts)[group]
        return values.astype(np.float32)

    def by_pair(self, values: np.ndarray, source_types: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """For each edge the value of its pair of types, or 0 if the table has none."""
        pairs, kinds = self.weights, len(self.type_names)
        assert isinstance(pairs, Pairs)
        known = pd.Index(pairs.sources * kinds + pairs.targets)
        return np.append(values, 0)[
            known.get_indexer(source_types.astype(np.int64) * kinds + self.types[targets])
        ]

    def period(self, dt_ms: float) -> int:
        """The spiking model's steps in a graded step."""
        return round(self.step_ms / dt_ms)

    @property
    def rate(self) -> np.ndarray:
        """The share of the way to its target that v goes in a step."""
        return (self.step_ms / np.maximum(self.tau_ms, self.step_ms)).astype(np.float32)

    @property
    def settling(self) -> tuple[int, int]:
        """The graded steps between two looks at whether the cells have settled, and the most in all."""
        if self.settle_ms is not None:
            return (steps := round(self.settle_ms / self.step_ms)), steps
        longest = max(MAX_SETTLING_MS, 20 * min(self.tau_ms.max(), MAX_SETTLING_MS))
        return max(1, round(SETTLING_MS / self.step_ms)), max(1, round(longest / self.step_ms))

    def has_settled(self, before: np.ndarray, last: np.ndarray, v: np.ndarray, steps: int) -> bool:
        """Compare v with the last look's, and with the last step's, since it may swing in time with looks.

        Raises if the cells have not settled, and the time is up.
        """
        moved = np.maximum(abs(v - before), abs(v - last))[: self.ids.size]
        if self.settle_ms is not None or (moved < STEADY).all():
            return True
        if steps < self.settling[1]:
            return False
        cause = (
            f"Without any stimulus, the graded cells have not settled after {steps * self.step_ms:,.10g} ms: "
            f"{self._types_by(moved, STEADY)} still move by up to {moved.max():.2g}."
        )
        error = Unsettled(
            f"{cause} Weaken the loops among them or shorten step_ms; or give settle_ms, to take the state "
            "after so long as their rest."
        )
        error.cause = cause
        raise error

    def diverged(self, v: np.ndarray, when: str) -> Error:
        """Word the error for a v that has left its range."""
        size = np.nan_to_num(abs(v[: self.ids.size]), nan=np.inf, posinf=np.inf)
        return Error(
            f"The graded cells diverged {when}: v passed ±{MAX_V:g} in cell {self.ids[size.argmax()]}. The "
            f"types that grew most are {self._types_by(size, MAX_V / 8)}. Weaken the weights onto them, "
            "or their input; if v swings from step to step, shorten step_ms."
        )

    def _types_by(self, sizes: np.ndarray, least: float) -> str:
        cells = np.flatnonzero(sizes >= least)
        ranked = self.types[cells[np.argsort(-sizes[cells], kind="stable")]]
        counts, order = np.bincount(ranked), list(dict.fromkeys(ranked.tolist()))
        return listed([f"{self.type_names[kind]} ({counted(int(counts[kind]), 'cell')})" for kind in order])

    def __repr__(self) -> str:
        return f"<{counted(self.ids.size, 'graded cell')} of {counted(len(self.type_names), 'type')}>"


def within(value: Any, name: str, low: float, high: float) -> float:
    check_plain(value, name)
    if not low <= (number := finite_number(value, name)) <= high:
        raise Error(f"{name} is {number:g}. Give a value from {low:g} to {high:g}.")
    return number


def listed(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def fixed(values: Any) -> np.ndarray:
    """A current or a light as an integer, so that its mean over a graded step has no order."""
    return np.rint(np.asarray(values, np.float32).astype(np.float64) * 2**RELEASE_BITS).astype(np.int64)
