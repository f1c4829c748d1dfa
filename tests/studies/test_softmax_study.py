"""`bitforbit study softmax`: its workers, verdicts, merging and report. The times here are made up."""

import dataclasses
import json
import os
import sys

import numpy as np
import pytest

from bitforbit import Error, audit
from bitforbit.audit.gpu import toolkit
from bitforbit.cli.main import main
from bitforbit.core import manifest
from bitforbit.studies.harness import isolation as isolating
from bitforbit.studies.harness.isolation import Bench, Trouble
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax import peaks, plots, targets
from bitforbit.studies.softmax import ratios as leads
from bitforbit.studies.softmax import report as reporting
from bitforbit.studies.softmax import run as running
from bitforbit.studies.softmax import samplers as timing
from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax import storage as reading
from bitforbit.studies.softmax import workloads as cases
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.checks import audited as auditing
from bitforbit.studies.softmax.checks import outputs as inspecting
from bitforbit.studies.softmax.checks import required
from bitforbit.studies.softmax.checks import sanitizers as sanitizing
from bitforbit.studies.softmax.checks.outputs import Setting
from bitforbit.studies.softmax.results import (
    COPY,
    INDUCTOR,
    OURS,
    OURS_ON_CPU,
    OURS_ON_GPU,
    PYTORCH,
    Check,
    Entry,
    Lap,
    Output,
    Peak,
    Race,
    Run,
    Study,
    Work,
)
from bitforbit.studies.softmax.workloads import FULL, PLAIN, RMS, Case, Errors

TINY = dataclasses.replace(
    cases.QUICK,
    rows=(1, 3),
    columns=1031,
    rounds=2,
    awkward=(Case("spiked", 2, 513),),
    audited=(2, 1031),
    measured=(64, 131_072),
)
SETTING = Setting("cpu", TINY, 0)
JITTER = 1 + np.linspace(-1e-4, 1e-4, 21)


def race(part, work, times_us, wrong=()):
    laps = (
        Lap(name, 4096 * (name in VARIANTS), tuple(np.roll(JITTER, 5 * i) * us / 1e6), name not in wrong, "")
        for i, (name, us) in enumerate(times_us.items())
    )
    return Race(part, work, tuple(laps))


def rounds(persistent_us, rows=cases.ROWS, wrong=()):
    others = {OURS: 5, COPY: 2, **dict.fromkeys(VARIANTS, 30), "local_recompute": 10}
    return [
        race("rounds", Work("GPU", RMS, count, cases.COLUMNS), others | {"row_retained": us}, wrong)
        for count, us in zip(rows, persistent_us, strict=True)
    ]


def complete(name, **changes):
    """A run in which everything passed."""
    run = Run(name, f"2026-{name}", name, "a CPU", 2, "a GPU", {}, "abc", 0, True)
    run.checks = [Check(check, each, "pass", "") for check, own in required.SUBJECTS.items() for each in own]
    run.outputs = [
        Output("a case", each, 0, "in", "out", Errors(0, 0, 0)) for each in (OURS_ON_CPU, OURS_ON_GPU)
    ]
    run.races = rounds([8] * 4)
    for part in "speed", "cpu", "sweep":
        for work in racing.works(part, Setting("cuda:0", FULL, 0)):
            run.races.append(race(part, work, {OURS: 10, PYTORCH: 20, INDUCTOR: 18, COPY: 8}))
    run.peaks = [Peak(call, place, 1000, 10) for call in peaks.CALLS for place in ("CPU", "GPU")]
    return dataclasses.replace(run, **changes)


def passed(*runs):
    return required.all_passed(required.standing(Study(list(runs))))


@pytest.mark.parametrize(("gpu", "hardware"), [("a GPU", "a GPU"), (None, "no GPU")])
def test_an_untimed_study_says_whether_it_had_a_gpu(gpu, hardware):
    answers = reporting.answers(Study([complete("a", races=[], gpu=gpu)]))
    assert answers == {hardware: "Not known: the variants were not timed."}


def test_on_a_cpu_it_checks_times_audits_and_saves_after_each_part(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cases, "QUICK", TINY)
    monkeypatch.setattr(racing, "rivals", lambda *_: ["NumPy"])
    monkeypatch.setattr(Bench, "_evaluate", lambda _, job: job())
    monkeypatch.setattr(timing, "_SETTLE_S", 0)
    monkeypatch.setattr(plots, "speeds", lambda _: [])
    saved, save = [], reporting.save
    parts = "--part outputs --part cpu --part audit --part stress"
    monkeypatch.setattr(
        reporting, "save", lambda found, *rest: (saved.append(len(found.runs[0].seconds)), save(found, *rest))
    )
    assert main(f"study softmax --quick --device cpu {parts} --out {tmp_path / 'study'} --json".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert sorted(set(saved)) == [1, 2, 3] and found["ok"] and not found["required_checks_passed"]
    statuses = {(each["name"], each["subject"]): each["status"] for each in found["checks"]}
    assert [statuses[name, OURS_ON_CPU] for name in ("outputs", "cpu", "audit")] == ["reduced"] * 3
    assert statuses["stress replays", "retained"] == "not run"
    assert [[lap["right"] for lap in each["laps"]] for each in found["runs"][0]["races"]] == [[True] * 3] * 4
    assert {each["status"] for each in found["targets"]} == {"not run"}  # None is at its own size.
    assert audit.verify(tmp_path / "study").ok
    assert list(reading.load(tmp_path / "study").reports) == [found["runs"][0]["id"]]


def test_the_audit_fails_a_candidate_whose_bits_follow_the_batch(monkeypatch):
    def candidate(name, device, arrays):
        return audit.Candidate(
            lambda x: cases.expected(x).astype("f4") * np.float32(1 + len(x) * 2e-7), batched=[0]
        )

    monkeypatch.setattr(auditing, "candidate", candidate)
    monkeypatch.setattr(racing, "rivals", lambda *_: [])
    (check,) = running.study(TINY, device="cpu", parts=["audit"]).runs[0].checks
    assert check.status == "fail" and "depends on its batch" in check.detail


@pytest.mark.parametrize("dtype", racing.SWEPT_TYPES)
def test_pytorchs_tensors_are_raced_and_a_wrong_last_row_shows(dtype, monkeypatch):
    pytest.importorskip("torch")
    work, entries = Work("CPU", PLAIN, 37, 515, dtype), [Entry(OURS), Entry(PYTORCH), Entry(COPY)]
    monkeypatch.setattr(timing, "_SETTLE_S", 0)
    assert [lap.right for lap in timing.rounds(SETTING, work, entries)] == [True] * 3
    monkeypatch.setattr(contenders, "_torch_softmax", lambda x: x[[*range(36), 0]].softmax(-1))
    assert not timing.rounds(SETTING._replace(seed=1), work, entries)[1].right


def test_a_temporary_as_large_as_the_input_shows():
    if sys.platform != "linux":
        pytest.skip("the peak of memory is read from /proc")
    with Bench() as bench:

        def measured(copies):
            if copies:
                contenders.function = lambda *_: lambda x: np.add(x.copy(), x)
            return peaks.measured(SETTING, PLAIN, "cpu")

        ours, copying = (bench.ask(measured, copies) for copies in (False, True))
    for peak, status in (ours, "met"), (copying, "missed"):
        run = complete("a", peaks=[dataclasses.replace(peak, call=call) for call in peaks.CALLS])
        assert [each.status for each in targets.judged(Study([run]))][-2:] == [status, "not run"]


def test_the_sweep_is_compiled_ahead_once_and_its_largest_inputs_one_at_a_time(monkeypatch):
    setting, asked = Setting("cuda:0", FULL, 0), []
    monkeypatch.setattr(racing.pool, "thread_count", lambda: 16)
    monkeypatch.setattr(Bench, "ask", lambda bench, job, setting, work: asked.append((bench, work)))
    wanted = racing.works("sweep", setting)
    racing._compile_ahead(setting, wanted)
    assert len(asked) == 40 and {work for _, work in asked} == set(wanted)
    assert len({bench for bench, _ in asked}) == 12
    assert len({bench for bench, work in asked if work.rows * work.columns > 2**27}) == 1


def test_a_crash_or_a_hang_costs_one_job(monkeypatch):
    with Bench() as bench:
        first = bench.ask(os.getpid)
        assert bench.finding(os.abort) == ("fail", "It crashed with SIGABRT.")
        assert bench.ask(os.getpid) != first
        monkeypatch.setattr(isolating, "TIMEOUT_S", 0.1)
        with pytest.raises(Trouble, match="did not return"):
            bench.ask(os.system, "sleep 60")


@pytest.mark.parametrize(
    ("log", "status"),
    [
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "pass"),
        ("Error: Race reported between Write access at retained+0x10", "fail"),
        ("Error: Device not supported", "inconclusive"),
    ],
)
def test_a_sanitizers_log_decides(log, status, tmp_path):
    program = tmp_path / "sanitizer"
    program.write_text(
        f'#!/bin/sh\nprintf "========= COMPUTE-SANITIZER\\n========= {log}\\n" > "$8"\nshift 8\nexec "$@"\n'
    )
    program.chmod(0o755)
    assert sanitizing.watched(SETTING, program, "racecheck", [])[0] == status


def test_without_a_sanitizer_its_checks_are_not_run(monkeypatch):
    monkeypatch.setattr(toolkit, "tool", lambda name: None)
    found = {(tool, subject): status for tool, subject, (status, _) in sanitizing.run(SETTING)}
    assert found == {(tool, each): "not run" for tool in sanitizing.TOOLS for each in required.SUBJECTS[tool]}


def test_each_bound_on_an_output_binds():
    wanted = cases.expected(Case("normal", 2, 131_072).drawn(0))
    assert Errors.of(wanted.astype("f4"), wanted).ok
    one = np.arange(wanted.size).reshape(wanted.shape) == wanted.argmax()
    swaying = 9e-8 * (-1) ** np.arange(wanted.shape[1])  # within every element's bound, and the sum's
    for got in wanted + 2e-7 * one, wanted + swaying, np.where(one, np.nan, wanted), 0 * wanted:
        assert not Errors.of(got, wanted).ok


def test_our_gpu_must_give_our_cpus_bits():
    on_cpu, on_gpu = complete("a").outputs
    assert inspecting.groups([on_cpu, on_gpu])[OURS_ON_GPU][0] == "pass"
    assert inspecting.groups([dataclasses.replace(on_gpu, digest="odd"), on_cpu])[OURS_ON_GPU][0] == "fail"
    assert inspecting.groups([on_gpu])[OURS_ON_GPU][0] == "inconclusive"


def test_required_checks_pass_only_in_full_on_two_gpus_with_one_source_and_equal_bits():
    first, second = complete("a"), complete("b")
    assert passed(first, second)
    assert not passed(first) and not passed(first, complete("b", machine="a"))
    assert not passed(first, complete("b", sources="other"))
    assert not passed(first, complete("b", outputs=[dataclasses.replace(first.outputs[0], digest="odd")]))
    only_rounds = [each for each in second.checks if each.name == "rounds"]
    assert passed(first, complete("b", checks=only_rounds))
    assert not passed(first, complete("b", checks=only_rounds[1:]))
    for status in "not run", "inconclusive", "reduced":
        checks = [dataclasses.replace(first.checks[0], status=status), *first.checks[1:]]
        assert not passed(complete("a", checks=checks), complete("b", checks=only_rounds))
        assert passed(complete("a", checks=checks), second)


def test_no_pass_makes_up_for_a_failure_and_a_rivals_does_not_count():
    ours, theirs = (Check("audit", each, "fail", "why") for each in ("retained", "Inductor, GPU"))
    runs = complete("a"), complete("b")
    assert not passed(complete("0", checks=[ours]), *runs) and passed(complete("0", checks=[theirs]), *runs)
    assert required.failures([ours, theirs]) == ["audit, retained: why"]


@pytest.mark.parametrize(
    ("persistent_us", "answer"),
    [
        ([8, 5], "Yes. It pays at 1 row (1.25x), 16 rows (2x)."),
        ([8, 20], "In part. It pays at 1 row (1.25x). It loses at 16 rows (0.5x)."),
        ([10, 20], "No. No difference is shown at 1 row (1x). It loses at 16 rows (0.5x)."),
        ([10, 10], "Not measurably. No difference is shown at 1 row (1x), 16 rows (1x)."),
    ],
)
def test_the_answer_follows_the_times(persistent_us, answer):
    assert leads.answer(rounds(persistent_us, (1, 16))) == answer


def test_a_wrong_variant_is_never_the_best():
    assert leads.answer(rounds([1], (1,), wrong=["row_retained"])).startswith("No. It loses")


def judged(run):
    return list(targets.judged(Study([run])))


def test_targets_are_geometric_means_with_the_distance_from_a_copy():
    found = judged(complete("a", races=rounds([5, 10, 10, 10]) + complete("a").races[4:]))
    assert [each.status for each in found] == ["met"] * 7
    assert [each.value for each in found] == pytest.approx(
        [1.8, 8**0.25, 2, 1.8, 10e-6, 0.01, 0.01], rel=0.02
    )
    assert all("x one read and one write" in each.measured for each in found[:5])
    assert judged(complete("a", races=rounds([5, 5, 10, 10])))[1].status == "missed"


@pytest.mark.parametrize(
    ("number", "part", "clock"),
    [(0, "speed", "GPU"), (2, "cpu", "CPU"), (3, "sweep", "GPU"), (4, "speed", "host")],
)
def test_a_target_is_missed_when_slow_or_wrong_and_not_run_without_its_rivals(number, part, clock):
    def status(times_us, wrong=()):
        first, *others = (
            each for each in complete("a").races if (each.part, each.work.clock) == (part, clock)
        )
        return judged(complete("a", races=[race(part, first.work, times_us, wrong), *others]))[number].status

    usual = {OURS: 10, PYTORCH: 20, INDUCTOR: 18}
    assert (status(usual), status(usual | {OURS: 100}), status(usual, [OURS])) == ("met", "missed", "missed")
    assert status({OURS: 10}) == "not run"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, gpu in ("a", "a GPU"), ("b", "<script>alert(1)</script>"):
        reporting.save(Study([complete(name, gpu=gpu, races=rounds([8], (1,)))]), folder / name, False)
    return folder


def test_two_gpus_merge_once_each_and_their_names_stay_text(saved, tmp_path, capsys):
    merging = f"--merge {saved / 'a'} --merge {saved / 'b' / 'study.json'} --merge {saved / 'a'}"
    assert main(f"study softmax --part none {merging} --out {tmp_path / 'both'}".split()) == 0
    assert capsys.readouterr().out.split()[-2:] == ["required_checks_passed", "yes"]
    assert reading.load(tmp_path / "both").runs == [
        *reading.load(saved / "a").runs,
        *reading.load(saved / "b").runs,
    ]
    page = (tmp_path / "both" / "study.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; (b): Yes." in page


def test_the_page_has_a_plot_for_each_kind_of_race(tmp_path):
    reporting.save(Study([complete("a")]), tmp_path / "study", False)
    assert (tmp_path / "study" / "study.html").read_text().count("<img") == 4


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"runs"', '"laps"', "runs is None"),
        ('"threads": 2', '"threads": "2"', r"runs\[0\].threads is '2'"),
        ('"seed": 0,', "", "lacks seed"),
        ('"status": "pass",\n     "detail"', '"status": "fine",\n     "detail"', "status is 'fine'"),
        ('"samples_s": [', '"samples_s": [NaN,', "is nan"),
        ('"samples_s": [', '"samples_s": [0,', "lacks a time"),
        ('"input_bytes": 1000', '"input_bytes": 0', "has no input"),
        ("{", "[", "is damaged"),
    ],
)
def test_a_damaged_study_is_refused_with_its_cause(old, new, words, saved, tmp_path):
    text = (saved / "a" / "study.json").read_text()
    assert old in text
    (tmp_path / "study.json").write_text(text)
    manifest.write(tmp_path, "study", 1, {"study": "softmax"})
    (tmp_path / "study.json").write_text(text.replace(old, new))
    with pytest.raises(Error, match=r"study\.json has"):
        reading.load(tmp_path)
    manifest.write(tmp_path, "study", 1, {"study": "softmax"})
    with pytest.raises(Error, match=words):
        reading.load(tmp_path)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--part all", "no part 'all'"),
        ("--part none", "nothing to measure"),
        ("--device reference", "always part of the study"),
        ("--seed -1", "seed is -1"),
        ("--merge nowhere", "does not exist"),
        ("--merge fuse", "the study of 'fuse'"),
        ("--merge run", "holds a stored run"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, kind in ("fuse", "study"), ("run", "run"):
        (tmp_path / name).mkdir()
        manifest.write(tmp_path / name, kind, 1, {"study": name})
    assert main(f"study softmax --out study {flags}".split()) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "study").exists()
