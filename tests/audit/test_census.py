import asyncio
import importlib
import inspect
import pickle
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bitforbit import Error
from bitforbit.audit.profiler import census as census_module
from bitforbit.audit.profiler import counters
from bitforbit.audit.profiler.census import Watch, active, census
from bitforbit.audit.tracing import Trace

WATCHED = """
import asyncio, functools

now = 0.0
limit = 3

def spend(seconds):
    global now
    now += seconds

def double(x):
    "Twice x."
    return 2 * x

def fail():
    spend(2)
    raise ValueError("as planned")

def descend(n):
    spend(1)
    return n and descend(n - 1)

def tally():
    tally.count += 1
tally.count = 0

@functools.cache
def cached(x):
    return x

def echo():
    heard = None
    while heard != "stop":
        spend(1)
        try:
            heard = yield heard
        except KeyError:
            heard = "caught"
    return "done"

async def fetch(x):
    spend(1)
    await asyncio.sleep(0)
    spend(1)
    return x

async def stream():
    for each in range(3):
        spend(1)
        await asyncio.sleep(0)
        yield each

class Base:
    def __init__(self): self.value = 5
    def plain(self, x): return self.value + x
    @staticmethod
    def static(x): return -x
    @classmethod
    def named(cls, x): return cls.__name__ * x
    @functools.cache
    def remembered(self, x): return x + 1
    partial = functools.partialmethod(plain)
    builtin = abs

class Child(Base): pass
class Other(Base):
    def plain(self, x): return "other"
class Both(Child, Other): pass
class Table(dict): pass

class Kernel:
    def __call__(self): raise TypeError("needs a grid")
    def __getitem__(self, grid): return lambda x: grid * x

kernel, instance = Kernel(), Base()
"""


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """A module to watch, on a clock that only it moves."""
    (tmp_path / "watched.py").write_text(WATCHED)
    (tmp_path / "borrower.py").write_text("from watched import double as twice")
    (tmp_path / "needy.py").write_text("import a_package_that_is_absent")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("watched")
    monkeypatch.setattr(counters, "perf_counter", lambda: module.now)
    yield module
    for name in ("watched", "borrower"):
        sys.modules.pop(name, None)


def contents(module):
    owners = [module, module.instance, module.Base, module.Child, module.Table]
    return [{name: id(value) for name, value in vars(owner).items() if name != "now"} for owner in owners]


def test_calls_rows_and_bytes_are_counted(watched):
    sizes = np.random.default_rng(0).integers(0, 50, 20)
    watch = Watch("watched:double", rows=lambda x: x.shape[0], bytes=lambda x: x.nbytes)
    with census({"double": watch, "idle": "watched:fail"}) as c:
        for size in sizes:
            assert watched.double(x=np.ones((size, 3))).sum() == 6 * size
        assert (watched.double.__name__, watched.double.__doc__) == ("double", "Twice x.")
    watched.double(np.ones(1))
    assert c.calls == {"double": 20, "idle": 0}
    assert (c.rows, c.bytes) == ({"double": sizes.sum()}, {"double": 24 * sizes.sum()})
    assert repr(c) == "Census(calls={'double': 20, 'idle': 0}, ok=True)"


def test_recursion_is_counted_but_timed_once(watched):
    with census({"descend": "watched:descend"}) as c:
        watched.descend(4)
        watched.spend(100)
    assert (c.calls["descend"], c.seconds["descend"]) == (5, 5)


def test_seconds_are_those_of_the_real_clock():
    import time

    with census({"sleep": "time:sleep", "clock": "time:perf_counter"}) as c:
        start = time.perf_counter()
        time.sleep(0.02)
        elapsed = time.perf_counter() - start
    assert 0.02 <= c.seconds["sleep"] <= elapsed
    assert c.calls["clock"] == 2


def test_no_call_is_lost_between_threads(watched):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with census({"f": Watch("watched:double", rows=lambda x: x)}) as c, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [watched.double(3) for _ in range(1000)], range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert (c.calls["f"], c.rows["f"]) == (8000, 24000)


def test_threads_inside_at_once_are_each_timed(watched):
    barrier = threading.Barrier(2, action=lambda: watched.spend(1))
    watched.meet = lambda: barrier.wait(10)
    with census({"meet": "watched:meet"}) as c, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: watched.meet(), range(2)))
    assert c.seconds["meet"] == 2


@pytest.mark.parametrize("owner", ["Base", "Child"])
@pytest.mark.parametrize("name", ["plain", "static", "named", "remembered", "partial", "builtin"])
def test_every_kind_of_method_works_as_before(watched, owner, name):
    def answers():
        return [getattr(kind(), name)(2) for kind in (watched.Base, watched.Child, watched.Both)]

    before, expected = contents(watched), answers()
    with census({"method": f"watched:{owner}.{name}"}) as c:
        assert answers() == expected
    overridden = (owner, name) == ("Base", "plain")
    assert c.calls["method"] == (3 if owner == "Base" and not overridden else 2)
    assert contents(watched) == before


@pytest.mark.parametrize("order", [("Child", "Base"), ("Base", "Child")])
@pytest.mark.parametrize("name", ["plain", "static", "named"])
def test_a_method_and_its_override_can_both_be_watched(watched, order, name):
    with census({owner: f"watched:{owner}.{name}" for owner in order}) as c:
        getattr(watched.Child(), name)(1), getattr(watched.Base(), name)(1)
    assert c.calls == {"Child": 1, "Base": 2}


def test_methods_of_one_object_and_of_builtin_bases(watched):
    before = contents(watched)
    watch = {"one": "instance.plain", "get": "Table.get", "make": "Table.fromkeys", "new": "Base.__init__"}
    with census({label: f"watched:{path}" for label, path in watch.items()}) as c:
        assert watched.instance.plain(1) == watched.Base().plain(1) == 6
        table = watched.Table.fromkeys("a", 7)
        assert (type(table), table.get("a")) == (watched.Table, 7)
    assert c.calls == dict.fromkeys(watch, 1)
    assert contents(watched) == before


def test_a_ufunc_keeps_its_attributes():
    original = np.add
    with census({"add": "numpy:add"}) as c:
        assert np.add(1, 2) == np.add.reduce([1, 2]) == np.sum([1, 2]) == 3
        assert isinstance(np.add, np.ufunc)
        assert {original: "found"}[np.add] == "found"
    assert c.calls["add"] == 1
    assert np.add is original


def test_a_builtin_that_the_census_itself_uses_can_be_watched():
    with census({"len": Watch("builtins:len", rows=lambda x: len(x)), "get": "builtins:getattr"}) as c:
        len("abc")
    assert (c.calls, c.rows) == ({"len": 1, "get": 0}, {"len": 3})


def test_attributes_subscripts_and_pickling_reach_the_original(watched):
    names = ["tally", "cached", "kernel", "double"]
    with census({name: f"watched:{name}" for name in names}) as c:
        watched.tally(), watched.cached(1), watched.cached(1)
        assert watched.cached.cache_info().hits == 1
        assert watched.kernel[3](5) == 15
        pickled = pickle.dumps([watched.tally, watched.cached, watched.double])
    assert pickle.loads(pickled) == [watched.tally, watched.cached, watched.double]
    assert watched.tally.count == 1
    assert c.calls == {"tally": 1, "cached": 2, "kernel": 1, "double": 0}


def test_a_generator_is_timed_only_while_it_runs(watched):
    with census({"echo": "watched:echo"}) as c:
        echo = watched.echo()
        assert (next(echo), echo.send("hello"), echo.throw(KeyError())) == (None, "hello", "caught")
        watched.spend(100)
        with pytest.raises(StopIteration, match="done"):
            echo.send("stop")
    assert (c.calls["echo"], c.seconds["echo"]) == (1, 3)


def test_coroutines_are_timed_only_while_they_run(watched):
    async def main():
        return await asyncio.gather(*map(watched.fetch, "ab")), [item async for item in watched.stream()]

    with census({"fetch": "watched:fetch", "stream": "watched:stream"}) as c:
        assert inspect.iscoroutinefunction(watched.fetch)
        assert asyncio.run(main()) == (["a", "b"], [0, 1, 2])
    assert (c.calls, c.seconds) == ({"fetch": 2, "stream": 1}, {"fetch": 4, "stream": 3})


@pytest.mark.parametrize("imported_before", [True, False])
def test_names_imported_elsewhere_are_counted_and_restored(watched, imported_before):
    original = watched.double
    if imported_before:
        importlib.import_module("borrower")
    with census({"double": "watched:double"}) as c:
        borrower = importlib.import_module("borrower")
        borrower.twice(1)
    assert c.calls["double"] == 1
    assert borrower.twice is original


def test_everything_is_restored_after_an_exception(watched):
    before = contents(watched)
    with pytest.raises(ValueError, match="as planned"), census({"fail": "watched:fail"}) as c:
        watched.fail()
    assert (c.calls["fail"], c.seconds["fail"]) == (1, 2)
    assert contents(watched) == before
    assert not active()


def test_censuses_may_end_in_any_order(watched):
    before = contents(watched)
    watch = {"f": "watched:double", "m": "watched:Child.plain"}
    blocks = [census(watch), census(watch)]
    counts = []
    for block in blocks:
        counts.append(block.__enter__())
        watched.double(watched.Child().plain(1))
    for block in blocks:
        assert active()
        block.__exit__(None, None, None)
        watched.double(watched.Child().plain(1))
    assert [c.calls for c in counts] == [{"f": 2, "m": 2}] * 2
    assert contents(watched) == before
    assert not active()


def test_a_wrapper_that_was_kept_still_works_and_counts_no_more(watched):
    with census({"f": "watched:double"}) as c:
        kept = watched.double
        watched.double = abs
    assert (kept(2), c.calls["f"]) == (4, 0)
    assert watched.double is abs


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("watchet:double", "no module 'watchet'.*'watched'"),
        ("numpy.linalk:norm", "no module 'numpy.linalk'.*'numpy.linalg'"),
        ("needy:f", "a_package_that_is_absent"),
        ("watched:dubble", "no attribute 'dubble'.*'double'"),
        ("watched:Base.plane", "no attribute 'plane'.*'plain'"),
        ("watched.double", "module:function"),
        (".watched:double", "module:function"),
        ("watched:limit", "of type int"),
        ("watched:Base", r"watched:Base\.__init__"),
        ("numpy:ndarray.sum", "cannot be replaced"),
        (abs, "as text"),
    ],
)
def test_a_bad_target_is_rejected_and_nothing_stays_patched(watched, target, message):
    before = contents(watched)
    with pytest.raises(Error, match=message), census({"good": "watched:double", "bad": target}):
        pass
    assert contents(watched) == before
    assert not active()


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"expect": {"duble": 1}}, "'duble'.*'double'"),
        ({"budget": {"upload": 1}}, "'upload'.*'uploads'"),
        ({"budget": {"double.rows": 1}}, "nothing called 'double.rows'"),
        ({"budget": {"double": float("nan")}}, "0 or more"),
        ({"budget": {"double": "3"}}, "0 or more"),
        ({"budget": 3}, "keyed by label"),
    ],
)
def test_a_bad_limit_is_rejected(watched, limits, message):
    with pytest.raises(Error, match=message), census({"double": "watched:double"}, **limits):
        pass


def test_a_misspelt_label_and_an_early_verdict_are_rejected(watched):
    with census({"double": "watched:double"}) as c, pytest.raises(Error, match="while it is open"):
        c.require()
    with pytest.raises(Error, match=r"'duble'.*'double'"):
        c.calls["duble"]


@pytest.mark.parametrize(
    ("limits", "findings"),
    [
        ({"expect": {"f": 3, "f.rows": 3}, "budget": {"f": 3, "f.seconds": 3}}, ()),
        ({"budget": {"f": 4}}, ()),
        ({"expect": {"f": 4}}, ("f: 3, against 4 expected.",)),
        ({"expect": {"f": 2}}, ("f: 3, against 2 expected.",)),
        ({"budget": {"f.rows": 2}}, ("f.rows: 3, against a budget of 2.",)),
        ({"budget": {"f.seconds": 2.5}}, ("f.seconds: 3.0, against a budget of 2.5.",)),
    ],
)
def test_limits(watched, limits, findings):
    with census({"f": Watch("watched:descend", rows=lambda n: n)}, **limits) as c:
        watched.descend(2)
    assert (c.findings, c.ok) == (findings, not findings)
    if findings:
        with pytest.raises(Error, match=findings[0]):
            c.require()
    else:
        c.require()


def test_a_size_that_cannot_be_measured_is_unknown_and_the_program_goes_on(watched):
    with census({"f": Watch("watched:double", rows=len)}, budget={"f.rows": 100}) as c:
        assert (watched.double([1]), watched.double(1), watched.double([1])) == ([1, 1], 2, [1, 1])
    assert (c.calls["f"], c.rows["f"], c.ok) == (3, None, False)
    assert "TypeError" in c.findings[0]


def test_an_unknown_gpu_count_is_neither_zero_nor_a_pass():
    with census(budget={"uploads": 0}, device=10_000) as c:
        pass
    assert set(c.gpu.values()) == {None}
    assert not c.ok
    assert c.trace.unknown in c.findings[0]


def test_the_gpu_is_left_alone_unless_asked_for(watched, monkeypatch):
    monkeypatch.setattr(census_module, "tracing", None)
    with census({"uploads": "watched:double"}, expect={"uploads": 1}) as c:
        watched.double(1)
    assert c.ok
    assert c.trace == Trace(unknown=c.trace.unknown)
    assert "gpu=True" in c.trace.unknown


def test_the_result_is_compared_with_an_uninstrumented_run(watched):
    def run():
        return {"x": watched.double(np.arange(3.0))}

    with census({"f": "watched:double"}) as c:
        result = run()
        with pytest.raises(Error, match="uninstrumented"):
            c.compare(result, run)
    assert c.compare(result, run)
    assert (c.ok, c.calls["f"]) == (True, 1)


def test_a_result_that_watching_changed_is_found_even_in_a_reused_buffer(watched):
    out, table = np.zeros(1), [watched.double]

    def run():
        out[0] = watched.double is table[0]
        return out

    with census({"f": "watched:double"}) as c:
        result = run()
    assert not c.compare(result, run)
    assert "differs from an uninstrumented" in c.findings[0]


def test_code_that_does_not_repeat_is_not_blamed_on_the_census():
    rng = np.random.default_rng(0)
    with census() as c:
        result = rng.random(3)
    assert not c.compare(result, lambda: rng.random(3))
    assert "differ from each other" in c.findings[0]


def test_nothing_heavy_is_imported():
    import subprocess

    code = """
        import sys, bitforbit.audit.profiler.census, bitforbit.audit.machine_code
        assert not {"cupy", "torch", "jax", "cupti", "cuda", "numba"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


@pytest.mark.gpu
def test_uploads_and_launches_meet_their_limits():
    import cupy

    pytest.importorskip("cupti")
    host = np.ones(100)
    cupy.negative(cupy.asarray(host))
    expect = {"uploads": 3, "upload_bytes": 2400, "gpu.launches": 3, "downloads": 0, "send": 3}
    with census({"send": "cupy:asarray"}, expect=expect, budget={"launches": 2}) as c:
        for _ in range(3):
            cupy.negative(cupy.asarray(host))
    assert c.findings == ("launches: 3, against a budget of 2.",)
