"""Branches and numbers that come from data, foreign routines, and what compiles again."""

import copy
import functools
import math
import random
import threading
import types

import numpy as np
import pytest
import scipy.linalg
from fuse.comparing import assert_same

from bitforbit import Error, fuse
from bitforbit.fuse.lazy import compiler, real_run
from bitforbit.fuse.runtime import executor

X = np.arange(12.0) - 4
SOLVE = fuse.outside(scipy.linalg.solve_triangular)
CALLS = 0


def adaptive(u, dt):
    u[1:] -= min(dt, 0.5 / abs(u).max()) * u[:-1]
    return float(u.max()), int(u[3]), math.floor(u.min()), f"{u[0]:.2f}"


def converging(u):
    turns = 0
    while abs(u).max() > 1:
        u *= 0.5
        turns += 1
    return turns, u + 1 if u[0] < 0 else u - 1


def compacting(u):
    positive = u[u > 0]
    u *= 2
    return positive, positive[: (u > 5).sum()] + u[: (u > 5).sum()], max(u[0], u[5]), len(positive)


def viewing(u):
    rows = u.reshape(3, 4)
    row = rows[u.argmax() // 4]
    row += 1
    for i in range(1, len(u)):
        if u[i] > u[i - 1] + 1:
            u[i] = u[i - 1]


def solving(u):
    lower = np.tril(np.ones((12, 12)))
    fuse.outside(np.ndarray.sort)(u[::-1])
    return SOLVE(lower * 2, u * 4, lower=True) + u


@pytest.mark.parametrize(
    ("function", "more"),
    [
        (adaptive, [1.0]),
        (adaptive, [2**-10]),
        (converging, []),
        (compacting, []),
        (viewing, []),
        (solving, []),
    ],
)
def test_python_gets_the_values_that_it_asks_for(everywhere, function, more):
    everywhere(function, X.copy(), *more)


def test_a_second_call_goes_by_its_own_data():
    fast = fuse.jit(converging)
    for scale in (1, -9, 0.1):
        assert_same(fast(X * scale), converging(X * scale))


def test_functions_of_a_value_keep_the_fusers_bits_after_a_cut():
    def function(x):
        return [np.tanh(each) for each in x if each > -9]

    x = np.linspace(-1, 1, 40)
    assert np.array(fuse.jit(function)(x)).tobytes() == fuse.jit(np.tanh)(x).tobytes() != np.tanh(x).tobytes()


@pytest.mark.slow
def test_a_number_that_is_kept_as_an_array_keeps_the_fusers_bits():
    def step(state, x):
        found = np.tanh(state.last * 2)
        state.last = np.asarray(x.max())
        return found

    x, fast = np.linspace(-1, 1, 40), fuse.jit(step)
    state = types.SimpleNamespace(last=np.asarray(x[-1]))
    got = np.roll([fast(state, x[i : i + 1]) for i in range(40)], -1)
    assert got.tobytes() == fuse.jit(np.tanh)(x * 2).tobytes()


def test_explain_shows_each_cut_and_leaves_no_trace():
    def step(state, log):
        global CALLS
        CALLS += 1
        while state.u.max() > 1:
            state.u *= 0.5
        state.v = SOLVE(np.eye(12), state.u)
        log.append(state.v + 1)

    state, log = types.SimpleNamespace(u=X.copy()), []
    explanation, first = fuse.jit(step).explain(state, log), step.__code__.co_firstlineno
    lines = [int(cut.line.removeprefix("test_values_from_data.py:")) - first for cut in explanation.cuts]
    assert (lines, [cut.times for cut in explanation.cuts]) == ([3, 3, 5], [1, 3, 1])
    assert (
        f"Cut at test_values_from_data.py:{first + 5}: solve_triangular is not fused" in explanation.summary
    )
    assert explanation.runs_python.endswith("it needs a value from data")
    assert (CALLS, log, list(vars(state)), state.u.tolist()) == (0, [], ["u"], X.tolist())
    with pytest.raises(Error, match="Pass arrays, not layouts"):
        fuse.jit(converging).explain(fuse.Layout.dense("f8", [3]))


@pytest.fixture
def real_runs(monkeypatch):
    made, real = [], real_run.RealRun.run
    monkeypatch.setattr(real_run.RealRun, "run", lambda *args: made.append(1) or real(*args))
    return made


def test_an_index_that_moves_is_replayed(real_runs):
    def step(u, force, history, turn):
        u += force[turn] * force[turn - 1, 0]
        history[turn] = u
        history[0, turn : turn + 2] += 1

    fast, force = fuse.jit(step), np.arange(40.0 * 48).reshape(40, 48)
    got, expected = ([np.zeros(48), force, np.zeros((40, 48))] for _ in range(2))
    for turn in range(1, 40):
        fast(*got, turn), step(*expected, turn)
    assert_same(got, expected)
    assert (len(fast._traces), real_runs) == (2, [])
    with pytest.raises(IndexError):
        fast(*got, 40)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[:n] * 2 + x[:n].max(),
        lambda x, n: np.roll(x, n) + n,
        lambda x, n: x[n:] * random.random() * 0,
    ],
)
@pytest.mark.filterwarnings("error")
def test_lengths_and_offsets_that_keep_changing_stop_compiling(function):
    fast, x = fuse.jit(function), np.arange(200.0)
    for n in (*range(50, 66), *range(70, 200, 9)):
        assert_same(fast(x, n), function(x, n))
        if n == 65:
            loaded = executor.kernels_loaded()
    assert executor.kernels_loaded() == loaded


def test_indices_that_an_array_holds_are_guarded(real_runs):
    def rows(starts, x):
        return np.array([x[starts[i] : starts[i + 1]].sum() for i in range(len(starts) - 1)])

    fast, starts = fuse.jit(rows), np.array([0, 2, 7])
    for last in (7, 7, 9):
        starts[-1] = last
        assert_same(fast(starts, X), rows(starts, X))
    assert (len(fast._traces), real_runs) == (2, [])


def test_a_long_loop_compiles_no_more_than_a_shorter_one():
    def sweep(a, turns):
        for i in range(1, turns):
            a[i] += 0.5 * a[i - 1]

    counts = []
    for turns in (150, 600):
        got, expected = np.ones((600, 5)), np.ones((600, 5))
        (fast := fuse.jit(sweep))(got, turns), sweep(expected, turns)
        assert_same(got, expected)
        counts.append([kernel.runs for kernel in fast.explain(got, turns).kernels])
    assert counts == [[149], [599]]


def test_it_says_once_where_it_keeps_compiling_or_is_slow(monkeypatch):
    def power(x, exponent):
        y = x + 1
        return y**exponent

    monkeypatch.setattr(compiler, "COMPILING_CALLS", 3)
    monkeypatch.setattr(executor, "kernels_loaded", functools.partial(next, iter(range(99))))
    fast, line = fuse.jit(power), power.__code__.co_firstlineno + 2
    with pytest.warns(
        RuntimeWarning, match=f"keeps doing so, because of test_values_from_data.py:{line}"
    ) as said:
        assert [fast(X, exponent)[6] for exponent in (2, 3, 4, 5)] == [9, 27, 81, 243]
    assert len(said) == 1
    monkeypatch.setattr(compiler, "SLOW_SECONDS", 0)
    fast = fuse.jit(power)
    with pytest.warns(
        RuntimeWarning, match="power has been compiling for over 0 seconds, because of test_"
    ) as said:
        assert [fast(X, exponent)[6] for exponent in (2, 3)] == [9, 27]
    assert len(said) == 1


def test_threads_run_one_function_at_once():
    fast, results = fuse.jit(converging), {}
    threads = [threading.Thread(target=lambda k=k: results.update({k: fast(X * k)})) for k in range(1, 5)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert_same([results[k] for k in range(1, 5)], [converging(X * k) for k in range(1, 5)])


def test_a_lazy_array_that_outlives_its_call_is_still_an_array():
    def function(x, box):
        y = x + 1
        box.append(each * y for each in (1, 2))
        box.append(copy.copy(types.SimpleNamespace(y=y)))

    fuse.jit(function)(X, box := [])
    assert_same([*box[0], box[1].y], [X + 1, 2 * (X + 1), X + 1])
    assert type(box[1].y) is np.ndarray


@pytest.mark.slow
def test_xarray():
    xr = pytest.importorskip("xarray")
    field, fast = xr.DataArray(X.reshape(3, 4), dims=("y", "x")), fuse.jit(lambda a: a * a + 1)
    assert xr.apply_ufunc(fast, field).equals(field * field + 1)
    assert fuse.jit(lambda a: xr.apply_ufunc(fast, a))(field).equals(field * field + 1)
    assert fuse.jit(lambda a: a.copy(data=a.values * 2))(field).equals(field * 2)
    with pytest.raises(Error, match="A DataArray has arithmetic of its own"):
        fast(field)
