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
from bitforbit.audit.profiler import census as counting
from bitforbit.audit.profiler import counters
from bitforbit.audit.profiler.census import Watch, active, census
from bitforbit.audit.tracing import Trace

SUBJECT = """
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
def subject(tmp_path, monkeypatch):
    """A module to watch, on a clock that only it moves."""
    (tmp_path / "subject.py").write_text(SUBJECT)
    (tmp_path / "borrower.py").write_text("from subject import double as twice")
    (tmp_path / "needy.py").write_text("import a_package_that_is_absent")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("subject")
    monkeypatch.setattr(counters, "perf_counter", lambda: module.now)
    yield module
    for name in ("subject", "borrower"):
        sys.modules.pop(name, None)


def contents(module):
    owners = [module, module.instance, module.Base, module.Child, module.Table]
    return [{name: id(value) for name, value in vars(owner).items() if name != "now"} for owner in owners]


def test_calls_rows_and_bytes_are_counted(subject):
    sizes = np.random.default_rng(0).integers(0, 50, 20)
    watch = Watch("subject:double", rows=lambda x: x.shape[0], bytes=lambda x: x.nbytes)
    with census({"double": watch, "idle": "subject:fail"}) as c:
        for size in sizes:
            assert subject.double(x=np.ones((size, 3))).sum() == 6 * size
        assert (subject.double.__name__, subject.double.__doc__) == ("double", "Twice x.")
    subject.double(np.ones(1))
    assert c.calls == {"double": 20, "idle": 0}
    assert (c.rows, c.bytes) == ({"double": sizes.sum()}, {"double": 24 * sizes.sum()})
    assert repr(c) == "Census(calls={'double': 20, 'idle': 0}, ok=True)"


def test_recursion_is_counted_but_timed_once(subject):
    with census({"descend": "subject:descend"}) as c:
        subject.descend(4)
        subject.spend(100)
    assert (c.calls["descend"], c.seconds["descend"]) == (5, 5)


def test_seconds_are_those_of_the_real_clock():
    import time

    with census({"sleep": "time:sleep", "clock": "time:perf_counter"}) as c:
        start = time.perf_counter()
        time.sleep(0.02)
        elapsed = time.perf_counter() - start
    assert 0.02 <= c.seconds["sleep"] <= elapsed
    assert c.calls["clock"] == 2


def test_no_call_is_lost_between_threads(subject):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with census({"f": Watch("subject:double", rows=lambda x: x)}) as c, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [subject.double(3) for _ in range(1000)], range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert (c.calls["f"], c.rows["f"]) == (8000, 24000)


def test_threads_inside_at_once_are_each_timed(subject):
    barrier = threading.Barrier(2, action=lambda: subject.spend(1))
    subject.meet = lambda: barrier.wait(10)
    with census({"meet": "subject:meet"}) as c, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: subject.meet(), range(2)))
    assert c.seconds["meet"] == 2


@pytest.mark.parametrize("owner", ["Base", "Child"])
@pytest.mark.parametrize("name", ["plain", "static", "named", "remembered", "partial", "builtin"])
def test_every_kind_of_method_works_as_before(subject, owner, name):
    def answers():
        return [getattr(kind(), name)(2) for kind in (subject.Base, subject.Child, subject.Both)]

    before, expected = contents(subject), answers()
    with census({"method": f"subject:{owner}.{name}"}) as c:
        assert answers() == expected
    overridden = (owner, name) == ("Base", "plain")
    assert c.calls["method"] == (3 if owner == "Base" and not overridden else 2)
    assert contents(subject) == before


@pytest.mark.parametrize("order", [("Child", "Base"), ("Base", "Child")])
@pytest.mark.parametrize("name", ["plain", "static", "named"])
def test_a_method_and_its_heir_can_both_be_watched(subject, order, name):
    with census({owner: f"subject:{owner}.{name}" for owner in order}) as c:
        getattr(subject.Child(), name)(1), getattr(subject.Base(), name)(1)
    assert c.calls == {"Child": 1, "Base": 2}


def test_methods_of_one_object_and_of_builtin_bases(subject):
    before = contents(subject)
    watch = {"one": "instance.plain", "get": "Table.get", "make": "Table.fromkeys", "new": "Base.__init__"}
    with census({label: f"subject:{path}" for label, path in watch.items()}) as c:
        assert subject.instance.plain(1) == subject.Base().plain(1) == 6
        table = subject.Table.fromkeys("a", 7)
        assert (type(table), table.get("a")) == (subject.Table, 7)
    assert c.calls == dict.fromkeys(watch, 1)
    assert contents(subject) == before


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


def test_attributes_subscripts_and_pickling_reach_the_original(subject):
    names = ["tally", "cached", "kernel", "double"]
    with census({name: f"subject:{name}" for name in names}) as c:
        subject.tally(), subject.cached(1), subject.cached(1)
        assert subject.cached.cache_info().hits == 1
        assert subject.kernel[3](5) == 15
        pickled = pickle.dumps([subject.tally, subject.cached, subject.double])
    assert pickle.loads(pickled) == [subject.tally, subject.cached, subject.double]
    assert subject.tally.count == 1
    assert c.calls == {"tally": 1, "cached": 2, "kernel": 1, "double": 0}


def test_a_generator_is_timed_only_while_it_runs(subject):
    with census({"echo": "subject:echo"}) as c:
        echo = subject.echo()
        assert (next(echo), echo.send("hello"), echo.throw(KeyError())) == (None, "hello", "caught")
        subject.spend(100)
        with pytest.raises(StopIteration, match="done"):
            echo.send("stop")
    assert (c.calls["echo"], c.seconds["echo"]) == (1, 3)


def test_coroutines_are_timed_only_while_they_run(subject):
    async def main():
        return await asyncio.gather(*map(subject.fetch, "ab")), [each async for each in subject.stream()]

    with census({"fetch": "subject:fetch", "stream": "subject:stream"}) as c:
        assert inspect.iscoroutinefunction(subject.fetch)
        assert asyncio.run(main()) == (["a", "b"], [0, 1, 2])
    assert (c.calls, c.seconds) == ({"fetch": 2, "stream": 1}, {"fetch": 4, "stream": 3})


@pytest.mark.parametrize("imported_before", [True, False])
def test_names_imported_elsewhere_are_counted_and_restored(subject, imported_before):
    original = subject.double
    if imported_before:
        importlib.import_module("borrower")
    with census({"double": "subject:double"}) as c:
        borrower = importlib.import_module("borrower")
        borrower.twice(1)
    assert c.calls["double"] == 1
    assert borrower.twice is original


def test_everything_is_restored_after_an_exception(subject):
    before = contents(subject)
    with pytest.raises(ValueError, match="as planned"), census({"fail": "subject:fail"}) as c:
        subject.fail()
    assert (c.calls["fail"], c.seconds["fail"]) == (1, 2)
    assert contents(subject) == before
    assert not active()


def test_censuses_may_end_in_any_order(subject):
    before = contents(subject)
    watch = {"f": "subject:double", "m": "subject:Child.plain"}
    blocks = [census(watch), census(watch)]
    counts = []
    for block in blocks:
        counts.append(block.__enter__())
        subject.double(subject.Child().plain(1))
    for block in blocks:
        assert active()
        block.__exit__(None, None, None)
        subject.double(subject.Child().plain(1))
    assert [c.calls for c in counts] == [{"f": 2, "m": 2}] * 2
    assert contents(subject) == before
    assert not active()


def test_a_stand_in_that_was_kept_still_works_and_counts_no_more(subject):
    with census({"f": "subject:double"}) as c:
        kept = subject.double
        subject.double = abs
    assert (kept(2), c.calls["f"]) == (4, 0)
    assert subject.double is abs


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("subjekt:double", "no module 'subjekt'.*'subject'"),
        ("numpy.linalk:norm", "no module 'numpy.linalk'.*'numpy.linalg'"),
        ("needy:f", "a_package_that_is_absent"),
        ("subject:dubble", "no attribute 'dubble'.*'double'"),
        ("subject:Base.plane", "no attribute 'plane'.*'plain'"),
        ("subject.double", "module:function"),
        (".subject:double", "module:function"),
        ("subject:limit", "of type int"),
        ("subject:Base", r"subject:Base\.__init__"),
        ("numpy:ndarray.sum", "cannot be replaced"),
        (abs, "as text"),
    ],
)
def test_a_bad_target_is_refused_and_nothing_stays_patched(subject, target, message):
    before = contents(subject)
    with pytest.raises(Error, match=message), census({"good": "subject:double", "bad": target}):
        pass
    assert contents(subject) == before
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
def test_a_bad_limit_is_refused(subject, limits, message):
    with pytest.raises(Error, match=message), census({"double": "subject:double"}, **limits):
        pass


def test_a_misspelt_label_and_an_early_verdict_are_refused(subject):
    with census({"double": "subject:double"}) as c, pytest.raises(Error, match="while it is open"):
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
def test_limits(subject, limits, findings):
    with census({"f": Watch("subject:descend", rows=lambda n: n)}, **limits) as c:
        subject.descend(2)
    assert (c.findings, c.ok) == (findings, not findings)
    if findings:
        with pytest.raises(Error, match=findings[0]):
            c.require()
    else:
        c.require()


def test_a_size_that_cannot_be_measured_is_unknown_and_the_program_goes_on(subject):
    with census({"f": Watch("subject:double", rows=len)}, budget={"f.rows": 100}) as c:
        assert (subject.double([1]), subject.double(1), subject.double([1])) == ([1, 1], 2, [1, 1])
    assert (c.calls["f"], c.rows["f"], c.ok) == (3, None, False)
    assert "TypeError" in c.findings[0]


def test_an_unknown_gpu_count_is_neither_zero_nor_a_pass():
    with census(budget={"uploads": 0}, device=10_000) as c:
        pass
    assert set(c.gpu.values()) == {None}
    assert not c.ok
    assert c.trace.unknown in c.findings[0]


def test_the_gpu_is_left_alone_unless_asked_for(subject, monkeypatch):
    monkeypatch.setattr(counting, "tracing", None)
    with census({"uploads": "subject:double"}, expect={"uploads": 1}) as c:
        subject.double(1)
    assert c.ok
    assert c.trace == Trace(unknown=c.trace.unknown)
    assert "gpu=True" in c.trace.unknown


def test_the_result_is_compared_with_an_uninstrumented_run(subject):
    def run():
        return {"x": subject.double(np.arange(3.0))}

    with census({"f": "subject:double"}) as c:
        result = run()
        with pytest.raises(Error, match="uninstrumented"):
            c.compare(result, run)
    assert c.compare(result, run)
    assert (c.ok, c.calls["f"]) == (True, 1)


def test_a_result_that_watching_changed_is_found_even_in_a_reused_buffer(subject):
    out, table = np.zeros(1), [subject.double]

    def run():
        out[0] = subject.double is table[0]
        return out

    with census({"f": "subject:double"}) as c:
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
