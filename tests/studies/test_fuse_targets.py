"""Met, missed or not run, from made-up figures."""

import dataclasses

import pytest

from bitforbit import audit
from bitforbit.studies.fuse import compiling, targets
from bitforbit.studies.fuse import workloads as works
from bitforbit.studies.fuse.results import Compilation, Findings, Lap, Layout
from bitforbit.studies.fuse.torchscript.results import Agreement, Benchmark, Group, Run

OCEAN = works.Work(works.ISONEUTRAL, works.MILLION)


def status(what, where, **measured):
    found = Findings({"cpu": "", "cuda:1": ""}, 1, 0, {}, **measured)
    (target,) = (each for each in targets.judged(found) if each.what.startswith(what) and each.where == where)
    return target.status


def laps(work, device, ours_s=1.0, **rivals_s):
    def lap(name, seconds):
        lead = None if name == works.OURS else audit.Speedup(seconds / ours_s)
        return Lap(work.title, name, device, seconds, (seconds,), lead, True, True, 0, 0, "")

    return [lap(name, seconds) for name, seconds in {works.OURS: ours_s, **rivals_s}.items()]


def test_nothing_measured_is_nothing_met():
    assert {each.status for each in targets.judged(Findings({"cpu": ""}, 1, 0, {}))} == {"not run"}


@pytest.mark.parametrize(
    ("device", "rivals_s", "on_cpu", "on_gpu"),
    [
        ("cpu", {"NumPy": 9, "XLA": 3.1, "Inductor": 5}, "met", "not run"),
        ("cpu", {"NumPy": 9, "XLA": 9, "Inductor": 2.9}, "missed", "not run"),
        ("cpu", {"NumPy": 9, "Inductor": 9}, "not run", "not run"),
        ("cuda:1", {"XLA": 7.1, "Inductor": 8}, "not run", "met"),
        ("cuda:1", {"XLA": 6.9, "Inductor": 8, "eager": 30}, "not run", "missed"),
    ],
)
def test_a_lead_is_over_the_fastest_of_all_its_rivals(device, rivals_s, on_cpu, on_gpu):
    measured = laps(OCEAN, device, **rivals_s)
    assert [status("isoneutral, 204", where, laps=measured) for where in ("CPU", "GPU")] == [on_cpu, on_gpu]
    assert status("isoneutral, 323", "CPU", laps=measured) == "not run"


def test_a_wrong_result_meets_no_target():
    ours, rival = laps(works.STEPS[0], "cpu", NumPy=100)
    assert status("stencil", "CPU", laps=[ours, rival]) == "met"
    assert status("stencil", "CPU", laps=[dataclasses.replace(ours, agrees=False), rival]) == "missed"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({1: 2, 3: 6, 10: 25}, "met"),
        ({1: 9, 3: 12, 10: 80}, "missed"),  # A fixed cost hides this from a comparison with one pass.
        ({1: 2, 3: 6}, "not run"),
    ],
)
def test_growth_is_judged_between_all_lengths(seconds, expected):
    measured = [Compilation(compiling.LONGER, count, "cpu", each, 1) for count, each in seconds.items()]
    assert status("compiling up to", "CPU", compilations=measured) == expected


@pytest.mark.parametrize(
    ("count", "seconds", "expected"), [(30, 3.9, "met"), (30, 4.1, "missed"), (8, 1, "not run")]
)
def test_compiling_needs_all_groups(count, seconds, expected):
    measured = [Compilation(compiling.GROUPS, count, "cpu", seconds, None)]
    assert status("compiling 30", "CPU", compilations=measured) == expected


@pytest.mark.parametrize(("count", "expected"), [(30, ["missed", "met"]), (29, ["not run", "not run"])])
def test_groups_are_judged_as_a_graph_and_as_a_stream(count, expected):
    times_s = {"bitforbit": (2, 2), "NNC": (3, 3), "Inductor": (9, 1.9)}
    runs = {name: Run(0, *each, Agreement("bits", "eager")) for name, each in times_s.items()}
    groups = [Benchmark("cuda:1", "", None, 0, "", (Group(0, "", 1, 1, 1, runs, {}),) * count)]
    assert [
        status(f"30 groups, as a {each}", "GPU", groups=groups) for each in ("graph", "stream")
    ] == expected


@pytest.mark.parametrize(("slower_s", "expected"), [(19e-6, "met"), (21e-6, "missed")])
def test_the_slower_small_call_counts(slower_s, expected):
    one, other = works.CALLS.works
    assert (
        status("a warm call", "CPU", laps=laps(one, "cpu", 5e-6) + laps(other, "cpu", slower_s)) == expected
    )


@pytest.mark.parametrize(
    ("peak", "planned", "expected"),
    [(1e5, 0, "met"), (8e6, 0, "missed"), (0, 8e6, "missed"), (None, 0, "not run")],
)
def test_a_temporary_shows_in_the_peak_or_in_the_plan(peak, planned, expected):
    measured = [dataclasses.replace(laps(OCEAN, "cpu")[0], extra_bytes=peak)]
    assert (
        status("memory", "CPU", laps=measured, layouts=[Layout(OCEAN.title, "cpu", 1, 1, planned)])
        == expected
    )
