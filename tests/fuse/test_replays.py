"""Calls that are not plain skip their hooks where they can, and keep their bits."""

import types

import numpy as np
import pytest
from fuse import comparing

from bitforbit import fuse
from bitforbit.fuse.lazy import exact, replays
from bitforbit.fuse.lazy.real_run import RealRun


def relaxed(u):
    state, log, turn = types.SimpleNamespace(top=u.max()), [], 0
    while state.top > 0.5:
        u[1:-1] = 0.3 * (u[2:] + u[:-2]) + 0.1 * u[1:-1]
        u *= 0.99 * np.tanh(state.top + 2)
        turn += int(u[0] > 0)
        state.top = np.exp(abs(u).max() / 9) * abs(u[::-1]).max()
        log.append(np.sin(state.top * 3) + turn)
    return np.stack(log[-3:]), state.top, turn


@pytest.mark.parametrize("device", ["cpu", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_loop_on_data_replays_the_statements_around_its_cuts(monkeypatch, device):
    monkeypatch.setattr(replays, "HOT", 20)
    replayed, outputs = replays.replayed, []
    monkeypatch.setattr(replays, "replayed", lambda *given: outputs.append(replayed(*given)) or outputs[-1])
    fast = fuse.jit(relaxed)
    comparing.check(device, fast, np.linspace(0.1, 0.9, 40), oracle=fast.reference)
    assert sum(each is not None for each in outputs) > 40


def odd(value):
    return value & 1


def checksum(data):
    total = 0
    for i in range(data.size):
        total = total + data[i] if odd(data[i]) else total // 2
    return total


@pytest.mark.slow
def test_exact_code_on_single_elements_runs_as_it_is_until_it_changes(monkeypatch):
    data, fast, runs, run = np.arange(200), fuse.jit(checksum), [], RealRun.run
    monkeypatch.setattr(RealRun, "run", lambda *given: runs.append(1) or run(*given))
    assert [fast(data), fast(data), fast(data[::-1])] == [*map(checksum, (data, data, data[::-1]))]
    assert len(runs) == 1
    monkeypatch.setitem(globals(), "odd", lambda value: value**1 & 1)
    assert fast(data) == checksum(data)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "value",
    [
        lambda x: np.exp(x), lambda x: x.sum(), lambda x: x @ x, lambda x: x**0.3, lambda x: x * 1j,
        lambda x: pow(x, 0.3), lambda x, f=np.sin: f(x), lambda x: np.empty(3), np.ones(2, complex), [np.sin],
    ],
)  # fmt: skip
def test_what_may_have_other_bits_in_numpy_is_not_exact(value):
    assert not exact.is_exact(value, set())
