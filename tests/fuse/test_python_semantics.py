"""Whatever Python does with a lazy array, it gets what it would from a real one."""

import dataclasses
import functools
import importlib
import sys
import types
import weakref

import numpy as np
import pytest
from fuse import stateful

from bitforbit import Error, fuse

MODULES = "collections contextlib functools heapq io itertools numbers pickle weakref".split()  # noqa: SIM905
BODIES = [
    "a, b, *c = x * 2\nreturn (a, b, c)",
    "return ((x * 2).flags.c_contiguous, (x * 2).base is None, x[1:].base is x)",
    "y = x * 2\ny.flat[1] = 9\nreturn y",
    "y = x * 2\nm = memoryview(y)\nm[0] = 7.0\nreturn y + 1",
    "y = x * 2\ny.shape = (3, 1)\nreturn y + x",
    "y = x * 2\nv = y[1:]\ny.shape = (3, 1)\nv += 1\nreturn (y, v)",
    "match x * 2:\n    case np.ndarray():\n        return x\n    case _:\n        return -x",
    "match x.sum():\n    case float():\n        return x\n    case _:\n        return -x",
    "match [x, x + 1]:\n    case [a, b]:\n        return a * b",
    "return pickle.loads(pickle.dumps([x + 1]))[0]",
    "return (2.0 in x, x.sum() in [6.0], (x + 1)[0] in {2.0: 1})",
    "d = {x.sum(): 1}\nreturn (d[6.0], list(d))",
    "return list({x[0] + 1, 2.0})",
    "return (sorted([x[2] * 1, x[0] * 1]), max(x), min(x * 2), sum(x))",
    "return max([x * 1, x * 2], key=lambda a: a[0])",
    "return '%.1f %s' % (x.sum(), x + 1) == '6.0 [2. 3. 4.]'",
    "return ([0] * int(x[1]), [1, 2] * (x > 1).sum())",
    "return (divmod(x, 2), pow(x, 2), round(x.sum() / 4), round(x.sum() / 7, 2))",
    "s = x.sum()\nt = s\ns += 1\nreturn (s, t)",
    "z = np.zeros(())\nw = z\nz += x.sum()\nreturn w",
    "e = x[0]\nx[0] = 5\nreturn e",
    "x[0], x[1] = (x[1], x[0])\nreturn x is not None",
    (
        "return (np.isscalar(x.sum()), isinstance(x.sum(), numbers.Real), isinstance(x[0], float), "
        "np.iterable(x + 1), hasattr(x + 1, 'foo'), hasattr(x.sum(), '__len__'))"
    ),
    "for v in np.nditer(x, op_flags=['readwrite']):\n    v *= 2\nreturn x + 1",
    "y = x + 1\nfor i, v in np.ndenumerate(y):\n    x[i] = v\nreturn x * 1",
    "for i in np.ndindex(3):\n    x[i] += 1",
    "y = x * 2\nf = y.sum\ny += 1\nreturn f()",
    "y = x * 2\nreturn (weakref.ref(y)() is y, id(y) == id(y))",
    "h = []\nheapq.heappush(h, (1, x * 2))\nreturn h[0][1]",
    "d = collections.defaultdict(list)\nd['a'].append(x + 1)\nx += 1\nreturn d['a']",
    "d = collections.OrderedDict(a=x + 1)\nd['a'] += 1\nreturn d['a']",
    "d = {}\nd.setdefault('a', x + 1)\nd.update(b=x * 2)\nreturn list(d.values())",
    "class A:\n    k = x * 2\n    def m(s):\n        return s.k + x\nx += 1\nreturn A().m()",
    (
        "def g():\n    while True:\n        x[...] += (yield x.sum())\ni = g()\nnext(i)\nreturn (i.send(1.0),"
        " i.send(x * 2))"
    ),
    "return (list(itertools.accumulate([x, x, x])), list(itertools.chain(x * 2, [1])))",
    (
        "return (list(map(np.square, [x, x + 1])), functools.reduce(np.add, [x, x, x]), list(filter(lambda v:"
        " v > 1, x)))"
    ),
    "with contextlib.redirect_stdout(io.StringIO()) as o:\n    print(x * 2)\nreturn len(o.getvalue())",
    "assert (x > 0).all(), 'no'\nreturn (not x.any(), x.sum() > 1 and x * 2, None or x + 1)",
    "return (0 < x[0] < x[1] < 9, x.sum() == 6, x == None)",
    "y = x.view(np.int64)\ny += 1\nreturn x * 1",
    "return np.fromfunction(lambda i: i + x, (3,))",
    "return np.array([str(v) for v in x * 2]).astype(float)",
    "return (np.asarray(x) is x, np.array(x) is x, x[...] is x, x.T is x, np.real(x) is x)",
    "y = x[x > 1]\nx *= 2\nreturn y",
    "y = x[x > 1]\nz = y\ny += 1\nreturn (z, x)",
    "y = x[x > 1]\ny[0] = 9\nx[x > 1] = y\nreturn y.shape",
    "m = x > 1\ny = x[m]\nm[0] = True\nreturn (y * 2, m)",
    "m = x > 1\ny = x[m] * 2\nm[:] = m[::-1]\nx[m] = y",
    "x += x[::-1]\nnp.add(x[1:], x[:-1], out=x[1:])",
    (
        "return (x.tolist(), x.item(1), x.astype(int).sum().item(), complex(x[0]), bytes(x * 2)[:8] == "
        "bytes(x * 2)[:8])"
    ),
    "a = b = np.zeros(3)\na += x\nreturn (a is b, b)",
    "return (np.float32(x[0]) * 2, np.float64(3) * x, np.int64(x.sum()), np.bool_(x[0]), float(np.exp(0.0)))",
    "del x\nreturn 1",
    "for v in reversed(x):\n    x += v",
    "rows = [[2, (1,)], [1, (0,)]]\nsorted(rows)[0][0] = 9\n(2 * rows)[0][0] = 7\nreturn rows",
    "return (np.diagflat(x * 2), np.block([[x], [x + 1]]), np.setdiff1d(x, x[:1]), np.ediff1d(x * 2, 1))",
    "return (np.apply_along_axis(np.max, 0, x * 2), np.piecewise(x, [x > 1], [lambda v: -v, 2]))",
    "return (np.atleast_1d(x) is x, np.squeeze(x) is x, np.squeeze(x[0]), np.broadcast_arrays(x[0], 2))",
    "r = np.zeros(3, [('a', float), ('b', int)])\nr['a'] += x\nreturn r['a'] * 2",
    "y = x * 2\nw = np.lib.stride_tricks.sliding_window_view(y, 2)\ny += 1\nreturn w.sum(1)",
    "return (np.vectorize(lambda v: v if v > 1 else 0.0)(x * 1), np.poly1d([1, 2])(x))",
    (
        "log = []\nclass A:\n    def __del__(s):\n        log.append(1)\na = A()\na.u = x * 2\ndel a\n"
        "return x * len(log)"
    ),
    "t = (x + 1,)\nt[0][0] = 4\nreturn (t + t, [t] == [t])",
    "x.sort()\nx[::-1].sort()\nreturn x + 0",
    "y = np.linspace(0, 1, 3)\nnp.put(y, [0], 5)\ny.resize(3)\nreturn y * x",
    "return (locals()['x'] + 1, len(dir()))",
    "y = np.arange(3)\ny[0] = x[2] * 1.5\ny[1] = 2.7\nreturn y",
    "return (np.zeros(int(x[1])), np.arange(x[2]), x[:int(x[1])], np.zeros((x > 1).sum()))",
    "i = np.argmax(x)\nx[i] = 0\nreturn ([5, 6, 7][i], list(range(i)), x[i - 1:i])",
    "y = (x * 2)[1:]\nreturn y.base is not None and y.base.shape",
    "return (np.random.default_rng(1).normal(x * 2), np.random.RandomState(1).rand(3) + x)",
    (
        "return (x.dtype.type(2) * x, x.dtype.kind == 'f', x.dtype == float, np.finfo(x.dtype).eps, "
        "np.result_type(x, 1).itemsize)"
    ),
    "y = x * 2\ng = lambda: y\ny = y + 1\nreturn g()",
    "return np.ma.masked_less(np.arange(3.0), 1).filled(7) + x",
    "s = slice(1, None)\nreturn (x[s], x[np.s_[:2]], x[tuple([s])])",
    "y = np.broadcast_to(x, (2, 3))\nx += 1\nreturn (y, y.flags.writeable)",
    (
        "return (x.__class__ is np.ndarray, (x + 1).__class__.__name__ == 'ndarray', len((x + "
        "1).__array_interface__['shape']), (x + 1).__mul__(2))"
    ),
    (
        "xp = x.__array_namespace__()\nreturn (xp.concat([x, xp.pow(x, 2)]), x.device == 'cpu', xp.zeros(3, "
        "device=x.device))"
    ),
]


@pytest.mark.parametrize("body", BODIES)
def test_it_does_what_plain_python_does(monkeypatch, body):
    monkeypatch.setattr("bitforbit.fuse.runtime.executor.runner", stateful.interpreter)
    scope = {"np": np, **{name: importlib.import_module(name) for name in MODULES}}
    exec("\n    ".join(["def function(x):", *body.splitlines()]), scope)
    fast = fuse.jit(scope["function"])
    for _ in range(2):
        got, expected = np.array([1.0, 2.0, 3.0]), np.array([1.0, 2.0, 3.0])
        assert stateful.record([fast(got), got]) == stateful.record([scope["function"](expected), expected])


def test_a_write_to_a_sorted_lists_item_reaches_the_caller():
    def function(rows):
        sorted(rows)[0][1] = 9

    fuse.jit(function)(rows := [[2.0, 1], [1.0, 5]])
    assert rows == [[2.0, 1], [1.0, 9]]


@pytest.mark.slow
def test_the_attributes_of_an_f2py_object_are_read_and_set(monkeypatch):
    from scipy.linalg.blas import ddot

    def function(x):
        ddot.scale = x * 2
        return ddot.scale + ddot.shift

    monkeypatch.setitem(ddot.__dict__, "scale", None)
    monkeypatch.setitem(ddot.__dict__, "shift", 1)
    assert fuse.jit(function).reference(np.arange(2.0)).tolist() == [1, 3]
    assert type(ddot.scale) is np.ndarray


def test_a_types_metadata_reaches_no_other_array():
    """scikit-learn keeps an array's unique values there, and trusts them."""
    fast = fuse.jit(lambda x, kind: (x[1:], x + x, np.sort(x), x.astype(kind))).reference
    tagged = np.dtype(np.uint16, metadata={"unique": 1})
    fast(np.zeros(37, tagged), tagged)
    assert [made.dtype.metadata for made in fast(np.zeros(37, np.uint16), np.dtype(np.uint16))] == [None] * 4


def test_an_instance_that_it_makes_is_new_each_time():
    @dataclasses.dataclass
    class Result:
        value: object
        notes: list = dataclasses.field(default_factory=list)

    def function(x):
        result = Result(x * 2)
        result.notes.append(x + 1)
        return result

    fast = fuse.jit(function)
    first, second = fast(np.ones(1)), fast(np.ones(1))
    assert first == second == function(np.ones(1))
    assert first.notes is not second.notes


def test_objects_that_were_distinct_may_become_one():
    def function(x, log, other):
        log.append(1.0)
        return x * len(other)

    fast, both = fuse.jit(function), []
    assert [fast(np.ones(1), *lists)[0] for lists in [([], []), (both, both), (both, both)]] == [0, 1, 2]


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x + float(x[0])])
def test_it_keeps_no_array_alive(function):
    fast, x = fuse.jit(function), np.ones(3)
    references = weakref.ref(x), weakref.ref(fast(x))
    del x
    assert [reference() for reference in references] == [None, None]


def test_endless_recursion_is_an_error():
    def endless(x):
        return endless(x)

    with pytest.raises(Error, match="nest too deeply"):
        fuse.jit(endless)(np.ones(1))


@pytest.mark.parametrize("how", ["cached property", "__getattr__"])
def test_a_guard_does_not_make_a_deleted_attribute_again(how):
    class Cached:
        twice = functools.cached_property(lambda self: self.u * 2)

    class Fallback:
        def __getattr__(self, name):
            return self.u * 2

    def function(state):
        state.u += 1
        return state.twice + 0

    fast, state = fuse.jit(function), Cached() if how == "cached property" else Fallback()
    state.u, state.twice = np.ones(1), np.zeros(1)
    assert fast(state) == 0
    del state.twice
    assert fast(state) == 6


def test_an_import_finds_the_module_that_is_there_now(monkeypatch):
    def function(x):
        from settings_of_a_test import gain

        return x * gain

    fast = fuse.jit(function)
    for gain in (2.0, 3.0):
        monkeypatch.setitem(
            sys.modules, "settings_of_a_test", module := types.ModuleType("settings_of_a_test")
        )
        module.gain = gain
        assert fast(np.ones(1)) == gain


def catches(x):
    try:
        return 1 / x
    except (KeyError, FloatingPointError):
        return x


@pytest.mark.parametrize("function", [catches, lambda x: np.seterr(divide="raise")])
def test_counting_on_a_floating_point_error_is_refused(function):
    with np.errstate(all="raise"), pytest.raises(Error, match="neither raise nor report"):
        fuse.jit(function)(np.zeros(1))


def test_a_constant_that_data_was_written_to_is_data():
    def function(x):
        table = np.eye(2)
        table.tolist()
        table += x
        table.tolist()
        return np.linalg.eigvalsh(table)

    with pytest.raises(Error, match=r"np\.linalg\.eigvalsh cannot be fused"):
        fuse.jit(function)(np.ones(2))
