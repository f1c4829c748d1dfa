"""Workers that start side by side, and answer one request while the audit goes on with others."""

import functools
import os
import sys
import threading
import time
import types

import psutil
import pytest
from support.faults import double, normal

import bitforbit
from bitforbit import Error, audit
from bitforbit.audit.data.frameworks import slow_libraries_of
from bitforbit.audit.data.sources import packed, user_file
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import as_match
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker, WorkerDied


@pytest.fixture
def worker(tmp_path):
    worker = Worker(Store(tmp_path), MemoryLimit(1 << 32), lambda _: None)
    yield worker
    worker.close()


def request(question):
    return 60, "evaluate", packed(question, "The question")[0], False


def test_each_reply_goes_to_its_own_request(worker):
    first = worker.ask_later(*request(lambda: 1))
    failing = worker.ask_later(*request(lambda: 1 / 0))
    assert worker.ask(*request(lambda: 3)) == 3
    assert first() == 1
    with pytest.raises(Failure, match="ZeroDivisionError"):
        failing()


def test_a_death_that_nobody_waited_for_fails_the_next_request(worker):
    worker.ask_later(*request(lambda: os._exit(7)))
    with pytest.raises(WorkerDied, match="status 7"):
        worker.ask(*request(lambda: 1))


def test_finish_returns_the_exit_status(worker):
    worker.ask_later(*request(lambda: os._exit(7)))
    assert worker.finish(60) == 7


@pytest.mark.slow
def test_finish_keeps_its_deadline_after_a_late_reply(worker):
    worker.ask_later(*request(lambda: threading.Thread(target=time.sleep, args=(600,)).start()))
    assert worker.finish(2) != 0


def test_the_deadline_holds_where_a_processes_status_cannot_be_read(worker, monkeypatch):
    def status(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "status", status)
    with pytest.raises(WorkerDied, match="did not return within"):
        worker.ask(0.2, *request(lambda: time.sleep(600))[1:])


def test_a_worker_imports_neither_the_checks_nor_heavy_libraries(worker):
    modules = worker.ask(*request(lambda: list(sys.modules)))
    parents = ("bitforbit.audit.checks", "bitforbit.audit.harness", "bitforbit.audit.results")
    heavy = ("scipy", "numba", "pandas", "psutil", "importlib.metadata")
    assert not [name for name in modules if name.startswith(parents + heavy)]


def test_the_audits_own_code_is_neither_the_users_file_nor_blamed_for_an_exception(worker):
    assert user_file(bitforbit.__file__) is None and user_file(__file__) == os.path.realpath(__file__)
    with pytest.raises(Failure, match=r"\(test_workers\.py, line"):
        worker.ask(*request(lambda: as_match("neither")))


def slow_to_load(first):
    """As a GPU library is, so that the second process's first call is made in the background."""
    calls = []

    def function(x):
        calls.append(time.sleep(0 if calls else 0.5))
        return first(x) if len(calls) == 1 else 2 * x

    return audit.Candidate(function, device="cuda")


@pytest.mark.gpu
def test_a_second_processes_first_call_is_judged_though_made_in_the_background(tmp_path):
    def wrong_the_second_time(marker):
        def first(x):
            again = marker.exists()
            marker.touch()
            return (2 + again) * x

        return slow_to_load(first)

    checks = {"only": ["values", "processes"]}
    candidates = {"odd": wrong_the_second_time(tmp_path / "a"), "honest": slow_to_load(double)}
    report = audit.check(slow_to_load(double), candidates, normal, **checks)
    assert [report[name].verdicts["processes"].status for name in candidates] == ["fail", "pass"]
    with pytest.raises(Error, match="two processes gave different bits"):
        audit.check(wrong_the_second_time(tmp_path / "b"), double, normal, **checks)


def test_the_slow_libraries_that_a_function_refers_to_are_found():
    torch, jnp = types.ModuleType("torch"), types.ModuleType("jax.numpy")

    def both(rng, size):
        return torch.ones(size), jnp.ones(size), os.getpid()

    assert slow_libraries_of(both) == slow_libraries_of(functools.partial(both, size=3)) == ["jax", "torch"]
    assert slow_libraries_of(normal) == slow_libraries_of(len) == slow_libraries_of(dict) == []


@pytest.mark.slow
def test_workers_import_the_inputs_library_after_their_set_up_unless_they_name_their_own():
    jax = pytest.importorskip("jax")

    def inputs(rng):
        return jax.tree.map(double, normal(rng))  # NumPy's arrays, so placing them imports nothing.

    def setup():
        def function(x):
            return 2 * x

        function.came_first = "jax" not in sys.modules
        return function

    candidates = {"plain": audit.Candidate(setup=setup), "own": audit.Candidate(setup=setup, arrays="numpy")}
    with audit.Session(lambda x: 2 * x, candidates) as session:
        assert session.check(inputs, only=["values"], time_s=0).ok
        found = [session.ask(name, lambda f: (f.came_first, "jax" in sys.modules)) for name in candidates]
    assert found == [(True, True), (True, False)]
