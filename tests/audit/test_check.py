"""`audit.check` as people use it."""

import collections
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import types

import numpy as np
import psutil
import pytest
from support.faults import double, matrix, normal, relu, single, twice

from bitforbit import Error, audit
from bitforbit.audit.settings import CHECKS

QUICK = {"only": ["values"]}


def statuses(result):
    return {check: verdict.status for check, verdict in result.verdicts.items()}


@pytest.mark.slow
def test_crashes_exits_and_hangs_are_findings_and_the_others_are_still_judged():
    def chatty(x):
        sys.stdout.write("noise" * 100_000)
        os.write(1, b"\x80\x04raw")
        assert sys.stdin.read() == ""
        return 2 * x

    def orphaning(x):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", "left-by-a-candidate"])
        os._exit(0)

    candidates = {
        "raises": lambda x: 1 / 0,
        "exits": lambda x: sys.exit(0),
        "ends": orphaning,
        "killed": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
        "hangs": lambda x: time.sleep(600),
        "bad set-up": audit.Candidate(setup=lambda: None),
        "chatty": chatty,
    }
    report = audit.check(double, candidates, normal, timeout_s=3, **QUICK)
    expected = ["ZeroDivisionError", "SystemExit", "status 0", "SIGSEGV", "within 3 s", "while setting up"]
    for name, words in zip(candidates, expected, strict=False):
        (finding,) = report[name].findings
        assert words in finding and report[name].speedup is None
        assert "pass" not in statuses(report[name]).values()
    assert "test_check.py" in report["raises"].findings[0]
    assert report["chatty"].ok and not report.ok and not report
    assert not [
        process
        for process in psutil.process_iter(["cmdline"])
        if "left-by-a-candidate" in (process.info["cmdline"] or ())
    ]


@pytest.mark.slow
def test_slowness_is_no_failure_and_only_those_that_pass_are_ranked():
    def taking(seconds, gain=2):
        return lambda x: time.sleep(seconds) or gain * x

    candidates = {"slow": taking(0.02), "quick": twice, "wrong": taking(0, 3)}
    report = audit.check(taking(0.004), candidates, normal, only="faster", time_s=4)
    assert report["slow"].ok and report["slow"].speedup.high < 1 < report["quick"].speedup.low
    assert [report[name].rank for name in candidates] == [2, 1, None]
    assert report.ranking == ["quick", "slow"]
    assert list(report.groups.values()) == [["reference", "slow", "quick"], ["wrong"]]
    assert report["slow"].timing.wall_s >= 0.02 and report["slow"].timing.cold_s >= 0.02


def test_every_check_has_a_verdict_and_fifty_timed_calls_are_judged():
    result = audit.assert_ok(double, twice, lambda rng, n=300: (rng.standard_normal((n, 3)),))["candidate"]
    assert set(result.verdicts) == set(CHECKS) - {"vacuity"}
    idle = {
        "weights",
        "eval mode",
        "indices",
        "masks",
        "gradients",
        "streams",
        "large",
        "batches",
        "steps",
        "graph",
        "device",
        "compiler",
        "budget",
        "sanitizer",
        "machine code",
    }
    assert {check for check, status in statuses(result).items() if status == "not run"} == idle
    assert result.verdicts["timed calls"].evidence["calls"] >= 50
    assert {"size 0", "size 1", "size 257", "size 299", "size 301"} <= set(
        result.verdicts["sizes"].evidence["cases"]
    )
    assert result.findings == []


@pytest.mark.slow
def test_the_audits_own_copies_do_not_count_against_the_limit_on_memory():
    def inputs(rng):
        return (rng.integers(9, size=5_000_000),)

    assert audit.check(double, twice, inputs, memory_bytes=200e6, only=["outputs", "addresses"]).ok


def test_the_assertion_names_the_findings():
    with pytest.raises(AssertionError, match=r"values: On draw 1: result\[0\] is"):
        audit.assert_ok(double, lambda x: 3 * x, normal, **QUICK)


def test_without_time_nothing_unknown_passes():
    result = audit.check(double, twice, normal, time_s=0)["candidate"]
    passed = {check for check, status in statuses(result).items() if status == "pass"}
    assert result.ok and passed == {"runs", "structure", "values", "inputs"}
    assert (result.speedup.low, result.speedup.high) == (0, np.inf)


@dataclasses.dataclass(frozen=True)
class Moments:
    mean: float
    extremes: tuple


@pytest.mark.slow
def test_nested_inputs_and_outputs_keep_their_form():
    Pair = collections.namedtuple("Pair", "x gain")

    def reference(pair, options, scale):
        assert pair.x.flags.f_contiguous or not pair.x.flags.owndata
        y = pair.x * pair.gain + options["shift"] * scale
        return {
            "y": [y, y.astype(np.complex64)],
            "m": Moments(y[0, 0], (y.argmax(), None)),
            "note": options["mode"],
        }

    def inputs(rng):
        return (
            Pair(rng.standard_normal((5, 7)).T, 2.5),
            {"shift": np.array(1.5), "mode": "fast"},
            np.float32(2),
        )

    def changed(**parts):
        return lambda *arguments: reference(*arguments) | parts

    candidates = {
        "same": changed(),
        "text": changed(note="slow"),
        "extra": changed(more=1),
        "short": changed(y=[]),
    }
    report = audit.check(reference, candidates, inputs, skip="faster")
    assert report["same"].ok and report.verdicts["vacuity"].status == "pass"
    assert [statuses(report[name])["structure"] for name in ("text", "extra", "short")] == ["fail"] * 3


@pytest.mark.slow
def test_other_objects_among_the_inputs_count_as_draws():
    def inputs(rng):
        return (types.SimpleNamespace(x=rng.random(9)),)

    report = audit.assert_ok(lambda held: 2 * held.x, lambda held: held.x + held.x, inputs, skip="faster")
    assert "on 3 draws" in report["candidate"].verdicts["values"].summary and report.doubts == []


@pytest.mark.slow
def test_sorts_and_lone_numbers_raise_no_doubt():
    def reference(x):
        return np.sort(x), x.max()

    report = audit.assert_ok(reference, lambda x: (x[x.argsort()], x[x.argmax()]), normal, skip="faster")
    assert report.doubts == []


@pytest.mark.slow
def test_the_factorys_order_of_axes_is_kept():
    def order(x):
        return x * (2 if x.flags.f_contiguous else 3)

    assert audit.check(order, double, lambda rng: (rng.standard_normal((5, 7)).T,), **QUICK).ok


def test_a_list_that_is_changed_is_a_changed_input():
    def in_place(values):
        values.sort()
        return values

    report = audit.check(sorted, in_place, lambda rng: (rng.random(50).tolist(),), only="inputs")
    assert report.findings == [f"candidate, inputs: {report['candidate'].verdicts['inputs'].summary}"]


@pytest.mark.slow
def test_arguments_changed_in_place_are_compared_and_outputs_are_poisoned():
    def reference(x, out):
        np.maximum(x, 0, out=out)

    def inputs(rng):
        return rng.standard_normal(999), np.zeros(999)

    candidates = {
        "all": lambda x, out: np.copyto(out, relu(x)),
        "some": lambda x, out: np.copyto(out, x, where=x > 0),
    }
    report = audit.check(audit.Candidate(reference, outputs=[1]), candidates, inputs)
    assert report["all"].ok and "never written" in " ".join(report["some"].findings)


@pytest.mark.slow
def test_work_that_goes_on_in_a_thread_is_found():
    def early(x):
        y = np.zeros_like(x)
        threading.Timer(0.05, np.add, (x, x, y)).start()
        return y

    assert statuses(audit.check(double, early, normal, **QUICK)["candidate"])["values"] == "fail"


def test_a_result_that_depends_on_the_process_is_found():
    def by_set(x):
        return sum(x * float(text) for text in {f"{0.1 * i}" for i in range(1, 40)})

    report = audit.check(lambda x: 78 * x, by_set, normal, audit.Close(1e-9), only="repeatable")
    assert [statuses(report["candidate"])[check] for check in ("values", "calls", "processes")] == [
        "pass",
        "pass",
        "fail",
    ]


@pytest.mark.slow
def test_cached_results_do_not_count_as_speed():
    known = {}

    def slowly(x):
        time.sleep(0.01)
        return 2 * x

    def remembering(x):
        if x.tobytes() not in known:
            known[x.tobytes()] = slowly(x)
        return known[x.tobytes()].copy()

    result = audit.check(slowly, remembering, normal, only="timing", time_s=3)["candidate"]
    assert result.ok and result.speedup.value < 2


@pytest.mark.slow
def test_rounding_on_the_audits_own_inputs_fails_no_candidate():
    """With mixed signs this sum cancels, and no order of summing could keep the relative tolerance."""

    def inputs(rng):
        return (rng.random((200, 300), np.float32),)

    candidates = {"in order": lambda x: x.cumsum(1)[:, -1], "magnitudes": lambda x: np.abs(x).sum(1)}
    report = audit.check(lambda x: x.sum(1), candidates, inputs, audit.Close(5e-6), skip="faster")
    assert report["in order"].ok and statuses(report["in order"])["signs and scales"] != "not run"
    assert statuses(report["magnitudes"])["signs and scales"] == "fail"


@pytest.mark.slow
def test_cases_that_the_reference_cannot_do_are_skipped():
    def fragile(x):
        if np.isnan(x).any():
            os._exit(1)
        return 2 * np.asarray_chkfinite(x)

    verdict = audit.check(fragile, twice, normal, only="special values")["candidate"].verdicts[
        "special values"
    ]
    assert verdict.status == "pass" and len(verdict.evidence["skipped"]) == 7


@pytest.mark.slow
def test_an_error_within_the_tolerance_fails_only_against_a_declared_oracle_or_budget():
    def rough(x):
        return np.sin(x) + np.float32(1e-4)

    def precision(candidate, **options):
        report = audit.check(np.sin, candidate, single, audit.Close(atol=1e-3), only="precision", **options)
        return statuses(report["candidate"])["precision"]

    assert precision(rough) == "inconclusive"
    assert precision(rough, oracle=np.sin) == "fail"
    assert precision(np.sin, oracle=lambda x: 1 / 0) == "not run"
    assert precision(audit.Candidate(rough, budget=audit.Budget(error_ratio=1e5)), oracle=np.sin) == "pass"


@pytest.mark.slow
def test_one_vacuous_array_among_others_fails_the_report_but_a_constant_one_does_not():
    def vacuity(function):
        report = audit.check(function, function, normal, audit.Close(atol=1e-3), only="vacuity")
        return report.verdicts["vacuity"].status, statuses(report["candidate"])["values"], report.ok

    assert vacuity(lambda x: (2 * x, x / 1e6)) == ("fail", "inconclusive", False)
    assert vacuity(lambda x: (2 * x, x.size)) == ("pass", "pass", True)
    assert vacuity(lambda x: bool(x[0] > 0)) == ("pass", "pass", True)
    assert vacuity(lambda x: 5 + x.mean() / 1e3)[0] == "fail"


@pytest.mark.slow
def test_budgets_fail_when_exceeded_and_are_inconclusive_when_unknown():
    def hungry(x):
        return 2 * x * np.ones(16_000_000, x.dtype)[0]

    candidates = {
        "memory": audit.Candidate(hungry, budget=audit.Budget(host_bytes=30e6)),
        "speed": audit.Candidate(hungry, budget=audit.Budget(least_speedup=1)),
        "launches": audit.Candidate(twice, budget=audit.Budget(launches=1)),
        "within": audit.Candidate(hungry, budget=audit.Budget(host_bytes=100e6, calls={"numpy:ones": 1})),
    }
    report = audit.check(double, candidates, single, audit.Ulps(1), only=["timing", "budget"], time_s=2)
    assert [statuses(report[name])["budget"] for name in candidates] == [
        "fail",
        "fail",
        "inconclusive",
        "pass",
    ]


def test_the_first_diverging_step_array_and_element_are_named():
    def step(clock, u, rate):
        return clock + 1, u * rate * (1 - u)

    def slipping(clock, u, rate):
        clock, u = step(clock, u, rate)
        if clock == 38:
            u[1, 2] += 1e-14
        return clock, u

    def inputs(rng):
        return 0, rng.random((3, 4)), 3.9

    report = audit.check(
        step, {"same": step, "slips": slipping}, inputs, audit.Close(1e-6), steps=200, only="steps"
    )
    found = report["slips"].verdicts["steps"].evidence
    assert (found["first_step"], found["first_array"], found["first_element"]) == (37, "state[1]", [1, 2])
    errors = [error for _, error, _ in found["growth"]["state[1]"]]
    assert errors[0] < 2e-14 and max(errors) > 0.1 and 37 < found["first_wrong_step"] < 199
    assert report["same"].ok and statuses(report["slips"])["values"] == "pass" and not report["slips"].ok


@pytest.mark.slow
def test_generators_are_stepped_too():
    def walking(slip_at, count=30):
        def walk(x):
            for step in range(count):
                x = x / 2 + (step == slip_at)
                yield {"x": x}

        return walk

    candidates = {"heals": walking(4), "short": walking(None, 29)}
    report = audit.check(walking(None), candidates, normal, audit.Close(atol=1e-6), steps=100, only="steps")
    assert report["heals"].verdicts["steps"].evidence["first_wrong_step"] == 4
    assert "29 steps, and the reference 30" in report["short"].findings[-1]


@pytest.mark.slow
def test_numpy_torch_and_jax_are_judged_against_each_other():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    candidates = {
        "torch": audit.Candidate(lambda x: x.flip(0).T, arrays="torch"),
        "jax": audit.Candidate(lambda x: x[::-1].T, arrays="jax"),
        "unwritten": audit.Candidate(lambda x: x.new_empty(x.shape[::-1]), arrays="torch"),
    }
    report = audit.check(lambda x: x[::-1].T, candidates, lambda rng: (matrix(rng)[0].astype(np.float32),))
    assert report["torch"].ok and report["jax"].ok, report
    assert statuses(report["unwritten"])["poison"] == "fail"


@pytest.mark.slow
def test_half_types_and_gradients_reach_the_candidate():
    pytest.importorskip("torch")

    def inputs(rng):
        import torch

        return (torch.tensor(rng.standard_normal((9, 5))).bfloat16().requires_grad_(),)

    def gradient(x):
        x.square().sum().backward()
        return x.grad.clone()

    def derivative(x):
        x.grad = None
        return gradient(x)

    assert (
        audit.assert_ok(lambda x: 2 * x, derivative, inputs)["candidate"].verdicts["views"].status == "pass"
    )


@pytest.mark.slow
def test_torch_compile_that_falls_back_to_eager_fails():
    pytest.importorskip("torch")

    def compiled(backend):
        def setup():
            import torch

            torch._dynamo.config.suppress_errors = True
            return torch.compile(lambda x: x + x, backend=backend)

        return audit.Candidate(setup=setup, arrays="torch")

    candidates = {"works": compiled("eager"), "falls back": compiled(lambda graph, inputs: 1 / 0)}
    report = audit.check(double, candidates, single, only="compiler")
    assert [statuses(report[name])["compiler"] for name in candidates] == ["pass", "fail"]


@pytest.mark.slow
def test_it_works_from_standard_input(tmp_path):
    script = """
import numpy as np
from bitforbit import audit
gain = 3
def scale(x): return gain * x
report = audit.check(scale, {"mine": lambda x: x * gain}, inputs=lambda rng: (rng.standard_normal(20_000),),
                     match="bits", timeout_s=60)
print(report.ok, report["mine"].findings, 0 < report["mine"].speedup.low <= report["mine"].speedup.high)
"""
    (tmp_path / "random.py").write_text("raise SystemExit('a neighbour must not hide a library')")
    done = subprocess.run(
        [sys.executable, "-P", "-"], input=script, text=True, capture_output=True, cwd=tmp_path
    )
    assert (done.stdout, done.stderr) == ("True [] True\n", "")


def test_a_session_sets_up_once_for_several_checks():
    def counting():
        def run(x):
            run.calls += 1
            return 2 * x

        run.calls = 0
        return run

    with audit.Session(double, {"a": audit.Candidate(setup=counting), "b": twice}) as session:
        for inputs in normal, matrix:
            report = session.check(inputs, names=["a"], only=[], time_s=0, keep_outputs=True)
        assert session.ask("a", lambda run: run.calls) == 2 and list(report) == ["a"]
    assert np.array_equal(report["a"].output["result"], report.reference.output["result"])
    assert report["a"].output["result"].shape == (24, 160)
    assert not [
        child for child in psutil.Process().children() if "bitforbit.audit" in " ".join(child.cmdline())
    ]
    with pytest.raises(Error, match="closed"):
        session.check(normal)


@pytest.mark.slow
def test_a_session_takes_one_name_without_a_list():
    with audit.Session(double, {"mine": twice, "other": twice}) as session:
        assert list(session.check(normal, names="mine", only=[], time_s=0)) == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: 1 / 0, "The reference raised ZeroDivisionError"),
        (lambda x: os._exit(3), "The reference ended its process with status 3"),
        (lambda x: x + np.random.default_rng().random(), "not repeatable: two calls"),
        (lambda x: x + os.getpid(), "not repeatable: two processes"),
        (lambda x: np.add(x, 1, out=x), "The reference changes argument 0"),
        (lambda x: None, "nothing to compare"),
        (lambda x: iter(x), "not a plain, finished array"),
    ],
)
def test_an_unusable_reference_is_an_error(reference, words):
    with pytest.raises(Error, match=words):
        audit.check(reference, twice, normal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"candidates": {}}, "no candidate"),
        ({"candidates": {"a": 3}}, "Give a callable"),
        ({"candidates": {3: twice}}, "Name each with text"),
        ({"candidates": threading.Lock().acquire}, "cannot be sent to a worker"),
        ({"candidates": audit.Candidate(twice, device="cuda:99")}, "'cuda:99' cannot be used"),
        ({"candidates": audit.Candidate(twice, in_place=[1])}, "argument 1"),
        ({"candidates": audit.Candidate(twice, budget=audit.Budget(calls={"numpy:srot": 0}))}, "sort"),
        ({"inputs": (np.ones(3),)}, "Give a function"),
        ({"inputs": lambda: ()}, "cannot be called with a generator"),
        ({"inputs": lambda rng: rng.nothing}, "inputs raised AttributeError"),
        ({"inputs": lambda rng: {"x": 1}}, "as a tuple"),
        ({"match": "close"}, "audit.Close"),
        ({"skip": ["view"]}, "Did you mean 'views'"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"seed": -1}, "seed"),
        ({"steps": 10**7}, "1,000,000"),
        ({"large": True}, "take a size"),
        ({"sanitize": "leaks"}, "memcheck"),
        ({"files": ["absent.csv"]}, "not a file"),
    ],
)
def test_bad_arguments_are_rejected(arguments, words):
    with pytest.raises(Error, match=words):
        audit.check(**{"reference": double, "candidates": twice, "inputs": normal, **arguments})


@pytest.mark.parametrize(
    "make",
    [
        lambda: audit.Close(rtol=-1),
        lambda: audit.Close(atol=np.nan),
        lambda: audit.Ulps(1.5),
        lambda: audit.Candidate(),
        lambda: audit.Candidate(twice, device="gpu"),
        lambda: audit.Candidate(twice, in_place=["x"]),
        lambda: audit.Budget(launches=-1),
        lambda: audit.Budget(kernel="("),
    ],
)
def test_bad_declarations_are_rejected(make):
    with pytest.raises(Error):
        make()


def test_an_audit_does_not_run_inside_a_census():
    with audit.census({"sort": "numpy:sort"}), pytest.raises(Error, match="census is open"):
        audit.check(double, twice, normal)


@pytest.mark.gpu
def test_on_a_gpu_kernels_copies_times_and_code_are_reported():
    def inputs(rng):
        import cupy

        return (cupy.asarray(rng.standard_normal((300, 70), np.float32)),)

    def wasteful(x):
        return 2 * x.copy() + 0 * int((x != x).sum())

    budget = audit.Budget(launches=1, downloads=0, kernel="add", device_bytes=100_000)
    candidates = {
        "lean": audit.Candidate(twice, budget=budget),
        "wasteful": audit.Candidate(wasteful, budget=budget),
    }
    report = audit.check(double, candidates, inputs, audit.Bits(signed_zeros=False), machine_code=True)
    lean, timing = report["lean"], report["lean"].timing
    assert lean.ok and report["wasteful"].findings[0].startswith("budget"), report
    assert (lean.trace.launches, report["wasteful"].trace.copies["download"]) == (1, 1)
    assert (
        timing.device_bytes >= 300 * 70 * 4 and min(timing.stream_s, timing.graph_s, timing.cold_graph_s) > 0
    )
    (counts,) = lean.verdicts["machine code"].evidence["kernels"].values()
    assert counts["global loads"] >= 1 and counts["global stores"] >= 1 and lean.graph_speedup > 0


@pytest.mark.parametrize(("option", "remedy"), [("timeout_s", "Give it to Session"), ("sed", "seed")])
def test_an_option_that_a_sessions_check_lacks_is_rejected(option, remedy):
    with audit.Session(abs, abs, progress=None) as session, pytest.raises(Error, match=remedy):
        session.check(lambda rng: (rng.random(3),), **{option: 1})


@pytest.mark.slow
def test_an_assertion_does_not_pass_for_lack_of_time(monkeypatch):
    monkeypatch.setitem(audit.check.__kwdefaults__, "time_s", 1e-6)
    arguments = relu, lambda x: np.where(x > 0, x, 0), normal
    assert "no time left" in audit.assert_ok(*arguments, only="special values", time_s=1e-6).doubts[0]
    with pytest.raises(AssertionError, match="On NaN"):
        audit.assert_ok(*arguments, only="special values")
