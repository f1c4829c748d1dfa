"""What may change between calls: nothing gets a stale kernel, and a number compiles nothing."""

import collections
import dataclasses
import functools
import importlib
import math
import sys
import types
from math import sqrt
from typing import NamedTuple

import numpy as np
import pytest
from fuse.comparing import assert_same
from numpy import zeros

import bitforbit
from bitforbit import fuse
from bitforbit.fuse.lazy import real_run, rehearsal
from bitforbit.fuse.runtime import ndarray_struct

X = np.linspace(-1, 2, 12)
GAIN, MODE, WEIGHTS, TABLE, CALLS = 2.0, "add", np.arange(12.0), {"k": [1.0, 2.0]}, 0
settings = types.ModuleType("settings")
settings.rate = 0.5


@pytest.fixture
def traces(monkeypatch):
    """Grows whenever a function's Python runs, as a rehearsal or for real."""
    made = []
    for kind in (rehearsal.Rehearsal, real_run.RealRun):
        monkeypatch.setattr(kind, "run", lambda *args, real=kind.run: made.append(1) or real(*args))
    return made


def agrees(fast, *args, **kwargs):
    assert_same(fast(*args, **kwargs), fast.__wrapped__(*args, **kwargs))


def test_a_new_number_is_not_traced_again(traces):
    def step(x, dt, n, scale=1.0):
        h = (
            float(dt) / 2
            + math.exp(-dt) * sqrt(dt)
            + np.cos(dt)
            + np.float32(dt)
            + min(dt, 9)
            + abs(-dt) ** 1.5
        )
        y = abs(x) ** dt if isinstance(dt, float) and type(n) is int and dt > 0 else x
        return (
            np.full(3, dt),
            np.array([dt, 2 * dt]),
            x.astype("f4") * dt * scale,
            x * h + n,
            y > 1,
            h,
            n // 2,
        )

    fast = fuse.jit(step)
    for dt, n in [(0.1, 1), (0.25, 7), (3.5, -2)]:
        agrees(fast, X, dt, n, scale=dt)
    assert len(traces) == 1


def test_a_branch_guards_its_outcome_and_a_shape_its_value(traces):
    fast = fuse.jit(lambda x, dt, n: (x + dt if dt > 0 else x - dt)[:n])
    for dt, n, count in [(1.0, 3, 1), (2.0, 3, 1), (-1.0, 3, 2), (-5.0, 3, 2), (1.0, 4, 3), (7.0, 3, 3)]:
        agrees(fast, X, dt, n)
        assert len(traces) == count
    assert fast.explain(X, 1.0, 3).pinned[0].startswith("test_guards.py:")


def test_the_type_and_sign_of_a_number_matter():
    fast = fuse.jit(
        lambda x, a: (x.astype("f4") * a, np.arange(3) * a, np.copysign(x, np.linspace(a, a, 12)))
    )
    for number in [1, 1.0, np.float64(1), np.float32(1), True, 0.0, -0.0, math.nan, 2]:
        agrees(fast, X, number)
    power = fuse.jit(lambda x, p: x**p)
    for exponent in [2, 0.5, -1, 2.0, 1, 0]:
        agrees(power, abs(X), exponent)


@pytest.fixture(params=["compiled", "in Python"])
def each_check(request, monkeypatch):
    assert ndarray_struct.READABLE
    monkeypatch.setattr(ndarray_struct, "READABLE", request.param == "compiled")


@pytest.mark.usefixtures("each_check")
def test_every_fact_of_an_array_is_checked_and_its_address_is_not(traces):
    def step(old, new):
        new[...] = old * 2

    fast, new = fuse.jit(step), np.zeros((4, 4))
    old = np.arange(16.0).reshape(4, 4)
    fast(old.copy(), new), fast(new, old), fast(old, new)
    assert len(traces) == 1
    for count, other in enumerate([old.T, old[:1], old.view(np.int64), old[None], old[0], old[::-1]], 2):
        fast(other, new)
        assert_same(new, np.broadcast_to(other * 2, (1, 4, 4))[0].astype(float))
        assert len(traces) == count
    with pytest.raises(bitforbit.Error, match="native byte order"):
        fast(old.view(old.dtype.newbyteorder()), new)
    new.flags.writeable = False
    with pytest.raises(bitforbit.Error, match="read-only"):
        fast(old, new)


@pytest.mark.filterwarnings("ignore:step has compiled")
@pytest.mark.usefixtures("each_check")
def test_shapes_strides_types_and_overlap():
    def step(a, b):
        a[...] = b + 1
        a *= b

    fast = fuse.jit(step)
    cuts = [
        "[:4], [4:8]",
        "[:4], [1:5]",
        "[:4], [2:6]",
        "[:4], [:4]",
        "[:4], [4:8]",
        "[:8:2], [1:9:2]",
        "[:5], [7:]",
    ]
    for dtype in ("f8", "f4"):
        for cut in cuts:
            got, expected = X.astype(dtype), X.astype(dtype)
            fast(*(eval(f"got{index}", {"got": got}) for index in cut.split(", ")))
            step(*(eval(f"got{index}", {"got": expected}) for index in cut.split(", ")))
            assert_same(got, expected, cut)


def test_one_array_given_twice_and_then_two():
    fast = fuse.jit(lambda a, b: a - b)
    for a, b in [(X, X), (X, 2 * X), (X[:], X[:]), (X[:], (2 * X)[:])]:
        agrees(fast, a, b)


def helper(x):
    return x + GAIN if MODE == "add" else x * GAIN


def uses_globals(x):
    return helper(x) * (2 * WEIGHTS) + TABLE["k"][1] + settings.rate + zeros(12)


def test_globals_modules_and_helpers(monkeypatch, traces):
    agrees(fast := fuse.jit(uses_globals), X)
    scope = globals()
    without_tracing = [
        lambda: monkeypatch.setitem(scope, "GAIN", 3.5),
        lambda: monkeypatch.setitem(scope, "WEIGHTS", np.ones(12)),
        lambda: WEIGHTS.__setitem__(3, 9),
        lambda: monkeypatch.setitem(TABLE, "k", [0.0, 8.0]),
        lambda: monkeypatch.setattr(settings, "rate", 4.0),
    ]
    with_tracing = [
        lambda: monkeypatch.setitem(scope, "MODE", "multiply"),
        lambda: monkeypatch.setitem(scope, "GAIN", X),
        lambda: monkeypatch.setattr(helper, "__code__", (lambda x: -x).__code__),
        lambda: monkeypatch.setitem(scope, "helper", np.abs),
        lambda: monkeypatch.setitem(scope, "zeros", np.ones),
    ]
    for change in without_tracing + with_tracing:
        before = fast(X)
        change()
        agrees(fast, X)
        assert not np.array_equal(fast(X), before)
    assert len(traces) == 1 + len(with_tracing)


def test_closures_defaults_and_function_arguments(traces):
    shift, sign = 1.0, "plus"

    def outer(x, then, by=2.0):
        return then(x + shift if sign == "plus" else x - shift) * by

    fast = fuse.jit(outer)
    for shift in (1.0, 5.0):
        agrees(fast, X, lambda y, shift=shift: y / shift)
    assert len(traces) == 1
    sign, outer.__defaults__ = "minus", (7.0,)
    agrees(fast, X, np.square)
    agrees(fast, X, functools.partial(np.maximum, 0.5))
    agrees(fast, X, functools.partial(np.maximum, -4.5))


@dataclasses.dataclass
class Grid:
    dx: float
    viscosity = 0.25

    @property
    def weight(self):
        return self.viscosity / self.dx**2 * GAIN

    @staticmethod
    def curvature(u):
        out = np.zeros_like(u)
        out[1:-1] = u[2:] - 2 * u[1:-1] + u[:-2]
        return out


class Base:
    def advance(self, dt):
        self.u += dt * self.grid.weight * Grid.curvature(self.u) + np.ones(12) * GAIN


class Model(Base):
    def __init__(self):
        self.grid, self.u, self.previous, self.time, self.log = Grid(0.5), X.copy(), X.copy(), 0.0, {}

    def advance(self, dt):
        self.previous = self.u.copy()
        super().advance(dt)
        self.time += dt

    fused = fuse.jit(advance)


def test_objects_methods_and_rebinding(monkeypatch, traces):
    got, expected = Model(), Model()
    changes = [
        lambda model: None,
        lambda model: setattr(model.grid, "dx", 0.7),
        lambda model: monkeypatch.setattr(Grid, "viscosity", 0.1),
        lambda model: monkeypatch.setitem(globals(), "GAIN", 0.3),
        lambda model: setattr(model, "grid", Grid(2.0)),
        lambda model: monkeypatch.setattr(Grid, "curvature", staticmethod(lambda u: -u)),
    ]
    for change in changes:
        change(got), change(expected)
        u = got.u
        got.fused(0.01), expected.advance(0.01)
        assert_same([got.u, got.previous, got.time], [expected.u, expected.previous, expected.time])
        assert got.u is u
    assert len(traces) == 2


def test_a_method_replaced_on_the_instance_or_a_subclass_is_seen():
    class Late(Grid):
        pass

    grid, fast = Late(1.0), fuse.jit(lambda grid, x: grid.curvature(x * x))
    agrees(fast, grid, X)
    Late.curvature = lambda self, u: u + 1
    agrees(fast, grid, X)
    grid.curvature = lambda u: u + 2
    agrees(fast, grid, X)


class Pair(NamedTuple):
    a: np.ndarray
    b: float

    def total(self):
        return self.a + self.b + GAIN


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: np.ndarray


def test_records_go_in_and_come_out(monkeypatch):
    def function(pair, named):
        named["old"], named["new"] = named["new"], pair.total()
        return (
            Pair(pair.a * 2, pair.b),
            Frozen(Grid(pair.b).weight * pair.a),
            collections.namedtuple("T", "x")(1).x,
        )

    fast = fuse.jit(function)
    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        got, expected = {"old": X, "new": -X}, {"old": X, "new": -X}
        (pair, frozen, _), wanted = fast(Pair(X, 0.5), got), function(Pair(X, 0.5), expected)
        assert (type(pair), type(frozen)) == (Pair, Frozen)
        assert_same([pair, frozen.value, *got.values()], [wanted[0], wanted[1].value, *expected.values()])


def test_assignments_to_globals_and_closures_happen_at_each_call(monkeypatch):
    total = 0.0

    def counted(x):
        global CALLS
        nonlocal total
        CALLS += 1
        total += 0.5
        WEIGHTS[0] += CALLS
        return x * total

    monkeypatch.setitem(globals(), "CALLS", 0)
    monkeypatch.setitem(globals(), "WEIGHTS", np.zeros(2))
    fast = fuse.jit(counted)
    assert [fast(X)[-1] for _ in range(3)] == [1, 2, 3]
    assert (CALLS, total, WEIGHTS[0]) == (3, 1.5, 6)


def test_imports_decorators_and_fused_helpers_are_traced_through():
    def doubling(function):
        @functools.wraps(function)
        def wrapper(*args):
            return 2 * function(*args)

        return wrapper

    @functools.cache
    def constant(n):
        return GAIN * n

    @fuse.jit(threads=1)
    @doubling
    def inner(x):
        import numpy
        from numpy import float64

        out = numpy.zeros(len(x), float64)
        out[1:] = x[:-1]
        return out

    agrees(fuse.jit(lambda x: inner(x) + constant(2)), X)
    agrees(fast := fuse.jit(lambda x: inner(x) + sum(inner(x * k) for k in range(2))), X)
    assert len(fast.explain(X).kernels) == 1


def test_an_array_made_from_constants_is_new_at_each_call():
    def function(x):
        made = np.linspace(0, 1, 12)
        made[1:] += x[1:]
        return made, np.cumsum(np.arange(4))

    fast = fuse.jit(function)
    for array in fast(X):
        array[...] = 99
    agrees(fast, X)


def test_an_attribute_that_becomes_a_property_is_read_as_often_as_the_function_does():
    class Settings:
        gain = 1.0

    fast, reads = fuse.jit(lambda s, x: x * s.gain + s.gain), iter([2.0, 3.0])
    fast(Settings(), X)
    Settings.gain = property(lambda _: next(reads))
    assert_same(fast(Settings(), X), X * 2 + 3)


def test_an_attribute_added_to_a_function_is_seen():
    def scale(x):
        return x * getattr(scale, "factor", 1)

    fast, x = fuse.jit(scale), np.arange(3.0)
    fast(x)
    scale.factor = 2
    assert fast(x).tolist() == [0, 2, 4]


def test_values_that_come_by_an_unguarded_way_are_read_at_each_call(tmp_path, monkeypatch):
    file = tmp_path / "factor"
    functions = [
        fuse.jit(lambda x: x * sys.modules[__name__].GAIN),
        fuse.jit(lambda x: x * importlib.import_module(__name__).GAIN),
        fuse.jit(lambda x: x * globals()["GAIN"] * eval("x")),
        fuse.jit(lambda x: x * float(file.read_text())),
    ]
    for gain in (2.0, 3.0):
        file.write_text(str(gain))
        monkeypatch.setitem(globals(), "GAIN", gain)
        for fast in functions:
            agrees(fast, X)
