"""Graded cells in plain NumPy, one spiking step at a time. The fast devices must equal this."""

from collections.abc import Sequence

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.light import Light, samples_of, showing_of
from bitforbit.brain.graded.network import (
    FLUX_BITS,
    MAX_FLUX,
    MAX_V,
    RELEASE_BITS,
    UNPLACED,
    WEIGHT_BITS,
    Network,
    fixed,
)
from bitforbit.brain.models.parameters import Parameters

f32 = np.float32


class GradedCells:
    """On each step, `synapses` comes before the spiking cells move, and `step` after."""

    def __init__(
        self,
        cns: Connectome,
        network: Network,
        lights: Sequence[Light],
        clock: Parameters,
        steps: int,
        full_efficacy: int,
    ) -> None:
        from scipy import sparse

        self.clock, dt_ms = clock, clock.dt_ms
        self.lights = [(samples_of(light), showing_of(light, clock, steps)) for light in lights]
        self.network, self.cells = network, cns.indices(network.ids)
        self.period, self.full_efficacy = network.period(dt_ms), full_efficacy
        self.is_graded = is_graded = network.members(cns)

        # The edges from graded cells. One onto a spiking cell has a weight in synapses times Hz.
        pre = np.repeat(np.arange(cns.n_neurons), np.diff(cns.row_starts))
        pre, post, counts = (column[is_graded[pre]] for column in (pre, cns.targets, cns.counts))
        sources = np.searchsorted(self.cells, pre)
        weights = cns.signs[pre] * counts * network.hz_per_unit[sources]
        weights[is_graded[post]] = network.edge_weights(cns)
        shifts = WEIGHT_BITS - np.frexp(np.bincount(post, abs(weights), cns.n_neurons))[1]
        whole = np.rint(np.ldexp(weights, shifts[post])).astype(np.int64)
        self.weights = sparse.csr_array((whole, (post, sources)), (cns.n_neurons, self.cells.size))
        self.scales = np.ldexp(1.0, -shifts - RELEASE_BITS)
        self.flux_scales = self.scales * (dt_ms / 1000 * 2**FLUX_BITS)
        self.per_spike = (network.unit_per_hz * (1000 / network.step_ms / full_efficacy)).astype(f32)

        sees = network.retina.columns >= UNPLACED if network.retina else np.zeros(self.cells.size, bool)
        self.grey, self.v = fixed(network.grey) * sees, network.bias.astype(f32)
        self.light, self.current, self.arrived = np.zeros((3, self.cells.size), np.int64)
        self._settle()
        self.level, self.phase = self.release, np.full(cns.n_neurons, 1 << FLUX_BITS - 1)

    @property
    def release(self) -> np.ndarray:
        return (np.maximum(self.v, 0) * f32(2**RELEASE_BITS)).astype(np.int64)

    def _settle(self) -> None:
        (together, most), steps = self.network.settling, 0
        while most:
            before, steps = self.v, steps + together
            for _ in range(together):
                last, self.sums, self.light = self.v, self.weights @ self.release, self.grey * self.period
                self._relax("while settling, without any stimulus")
            if self.network.has_settled(before, last, self.v, steps):
                return

    def _relax(self, when: str) -> None:
        v, network = self.v, (self.sums * self.scales)[self.cells].astype(f32)
        light, current = ((x / self.period / 2**RELEASE_BITS).astype(f32) for x in (self.light, self.current))
        given = (light + current) + self.per_spike * self.arrived.astype(f32)
        v = v + self.network.rate * (((self.network.bias.astype(f32) - v) + network) + given)
        self.v = np.where(abs(v) < f32(1e-20), f32(0), v)
        self.light, self.current, self.arrived = np.zeros((3, v.size), np.int64)
        if not (abs(v) < MAX_V).all():
            raise self.network.diverged(self.v, when)

    def synapses(self, step: int, silenced: np.ndarray) -> np.ndarray:
        """What each cell gets from the graded ones on this step, as whole synapses."""
        if step % self.period == 0:
            speaks = ~silenced[self.cells]
            self.sums = self.weights @ (self.release * speaks)
            above = self.weights @ ((self.release - self.level) * speaks)
            self.flux = np.clip(np.rint(above * self.flux_scales), -MAX_FLUX, MAX_FLUX).astype(np.int64)
        whole, self.phase = np.divmod(self.phase + self.flux, 1 << FLUX_BITS)
        return (whole * self.full_efficacy * ~self.is_graded).astype(np.int32)

    def step(self, trial: int, step: int, arriving: np.ndarray, mv: np.ndarray) -> None:
        self.arrived += arriving[self.cells]
        self.current += fixed(mv[self.cells])
        self.light += self.grey
        for samples, showing in self.lights:
            if self.network.retina and showing.start <= step < showing.stop:
                frame, columns = showing.frame(np.int64(step)), self.network.retina.columns
                light = samples.rows(frame, frame + 1)[0, columns[columns >= 0]]
                self.light[columns >= 0] += fixed(light) - fixed(self.network.grey)
        if (step + 1) % self.period == 0:
            self._relax(f"at {self.clock.time_ms(step + 1):,.10g} ms of trial {trial}")
