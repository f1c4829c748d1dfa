"""`bitforbit study softmax`: its workers, verdicts, merging and report. The times here are made up."""

import dataclasses
import json
import sys

import numpy as np
import pytest
from package.released.samples import unpacked

from bitforbit import Error, audit
from bitforbit.audit.gpu import toolkit
from bitforbit.cli.main import main
from bitforbit.core import manifest
from bitforbit.studies.harness.isolation import Process
from bitforbit.studies.harness.report import Report
from bitforbit.studies.harness.study import OURS, Options
from bitforbit.studies.softmax import (
    implementations,
    language,
    ratios,
    report,
    samplers,
    speed,
    storage,
    workloads,
)
from bitforbit.studies.softmax import run as study
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.checks import audited, memory, outputs, required, sanitizers
from bitforbit.studies.softmax.results import (
    COPY,
    INDUCTOR,
    OURS_ON_CPU,
    OURS_ON_GPU,
    PYTORCH,
    Benchmark,
    Check,
    Entry,
    EntryTiming,
    Output,
    Peak,
    Run,
    Runs,
    Workload,
)
from bitforbit.studies.softmax.workloads import FULL, PLAIN, RMS, Case, Errors, Setting

TINY = dataclasses.replace(
    workloads.QUICK,
    rows=(1, 3),
    columns=1031,
    rounds=2,
    edge_cases=(Case("spiked", 2, 513),),
    audited=(2, 1031),
    measured=(64, 131_072),
)
SETTING = Setting("cpu", TINY, 0)
JITTER = 1 + np.linspace(-1e-4, 1e-4, 21)


def benchmark(part, work, times_us, wrong=()):
    laps = (
        EntryTiming(
            name, tuple(np.roll(JITTER, 5 * i) * us / 1e6), 4096 * (name in VARIANTS), name not in wrong, ""
        )
        for i, (name, us) in enumerate(times_us.items())
    )
    return Benchmark(part, work, tuple(laps))


def rounds(persistent_us, rows=workloads.ROWS, wrong=()):
    others = {OURS: 5, COPY: 2, **dict.fromkeys(VARIANTS, 30), "local_recompute": 10}
    return [
        benchmark(
            "rounds", Workload("GPU", RMS, count, workloads.COLUMNS), others | {"row_retained": us}, wrong
        )
        for count, us in zip(rows, persistent_us, strict=True)
    ]


def complete(name, **changes):
    """A run in which everything passed."""
    run = Run(name, f"2026-{name}", name, "a CPU", 2, "a GPU", {}, "abc", 0, True)
    run.checks = [
        Check(check, subject, "pass", "") for check, own in required.SUBJECTS.items() for subject in own
    ]
    run.outputs = [
        Output("a case", subject, 0, "in", "out", Errors(0, 0, 0)) for subject in (OURS_ON_CPU, OURS_ON_GPU)
    ]
    run.benchmarks = rounds([8] * 4)
    for part in "speed", "cpu", "sweep", "tokens":
        for work in speed.workloads_of(part, Setting("cuda:0", FULL, 0)):
            run.benchmarks.append(benchmark(part, work, {OURS: 10, PYTORCH: 20, INDUCTOR: 18, COPY: 8}))
    run.peaks = [Peak(call, place, 1000, 10) for call in memory.CALLS for place in ("CPU", "GPU")]
    return dataclasses.replace(run, **changes)


def passed(*runs):
    return required.all_passed(required.statuses(Runs(list(runs))))


@pytest.mark.parametrize(("gpu", "hardware"), [("a GPU", "a GPU"), (None, "no GPU")])
def test_an_untimed_study_says_whether_it_had_a_gpu(gpu, hardware):
    answers = report.answers(Runs([complete("a", benchmarks=[], gpu=gpu)]))
    assert answers == {hardware: "Not known: the variants were not timed."}


@pytest.mark.slow
def test_on_a_cpu_it_checks_times_audits_and_saves_after_each_part(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(workloads, "QUICK", TINY)
    monkeypatch.setattr(implementations, "baselines", lambda *_: ["NumPy"])
    monkeypatch.setattr(Process, "evaluate", lambda _, job: job())
    monkeypatch.setattr(samplers, "_SETTLE_S", 0)
    saved, save = [], Report.save
    parts = "--part outputs --part cpu --part audit --part stress"
    monkeypatch.setattr(
        Report,
        "save",
        lambda found, *rest: (saved.append(len(found.summary["runs"][0]["seconds"])), save(found, *rest)),
    )
    assert main(f"study softmax --quick --device cpu {parts} --out {tmp_path / 'study'} --json".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert sorted(set(saved)) == [1, 2, 3] and found["ok"] and not found["required_checks_passed"]
    statuses = {(check["name"], check["subject"]): check["status"] for check in found["checks"]}
    assert [statuses[name, OURS_ON_CPU] for name in ("outputs", "cpu", "audit")] == ["reduced"] * 3
    assert statuses["stress replays", "retained"] == "not run"
    assert [[lap["right"] for lap in benchmark["laps"]] for benchmark in found["runs"][0]["races"]] == [
        [True] * 3
    ] * 4
    assert audit.verify(tmp_path / "study").ok
    assert list(storage.load(tmp_path / "study").audits) == [found["runs"][0]["id"]]


@pytest.mark.slow
def test_the_tokens_part_times_both_workloads_and_finds_wrong_results(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(Process, "evaluate", lambda _, job: job())
    monkeypatch.setattr(samplers, "_SETTLE_S", 0)
    sizes = dataclasses.replace(TINY, vocabulary=1031)
    (run,) = study.run(sizes, Options("cpu", ["tokens"])).runs
    assert [[(t.implementation, t.correct) for t in b.timings] for b in run.benchmarks] == [
        [(OURS, True), (PYTORCH, True)]
    ] * 2
    x, numbers = Case("normal", 16, 1031).drawn(0), np.arange(16)
    picked, entropies = language.OURS[language.LOGPROBS](x, numbers)
    assert not language.is_right(language.LOGPROBS, x, [picked, entropies * 1.001])
    for tokens in x.argmax(1), x.argmin(1), numbers - 1:
        assert not language.is_right(language.TOP_P, x, [tokens])


@pytest.mark.slow
def test_the_audit_fails_a_candidate_whose_bits_follow_the_batch(monkeypatch):
    def candidate(name, device, arrays):
        return audit.Candidate(
            lambda x: workloads.expected(x).astype("f4") * np.float32(1 + len(x) * 2e-7), batched=[0]
        )

    monkeypatch.setattr(audited, "candidate", candidate)
    monkeypatch.setattr(implementations, "baselines", lambda *_: [])
    (check,) = study.run(TINY, Options("cpu", ["audit"])).runs[0].checks
    assert check.status == "fail" and "depends on its batch" in check.detail


@pytest.mark.parametrize("dtype", speed.SWEPT_TYPES)
@pytest.mark.slow
def test_pytorchs_tensors_are_timed_and_a_wrong_last_row_shows(dtype, monkeypatch):
    pytest.importorskip("torch")
    work, entries = Workload("CPU", PLAIN, 37, 515, dtype), [Entry(OURS), Entry(PYTORCH), Entry(COPY)]
    monkeypatch.setattr(samplers, "_SETTLE_S", 0)
    assert [lap.correct for lap in samplers.timings(SETTING, work, entries)] == [True] * 3
    monkeypatch.setattr(implementations, "_torch_softmax", lambda x: x[[*range(36), 0]].softmax(-1))
    assert not samplers.timings(SETTING._replace(seed=1), work, entries)[1].correct


@pytest.mark.slow
def test_a_temporary_as_large_as_the_input_shows():
    if sys.platform != "linux":
        pytest.skip("the peak of memory is read from /proc")
    with Process(120) as process:

        def measured(copies):
            if copies:
                implementations.function = lambda *_: lambda x: np.add(x.copy(), x)
            return memory.peak(SETTING, PLAIN, "cpu")

        ours, copying = (process.run(measured, copies) for copies in (False, True))
    assert ours.extra_bytes < ours.input_bytes / 2 < copying.extra_bytes


def test_the_sweep_is_compiled_ahead_once_and_its_largest_inputs_one_at_a_time(monkeypatch):
    setting, asked = Setting("cuda:0", FULL, 0), []
    monkeypatch.setattr(speed.pool, "thread_count", lambda: 16)
    monkeypatch.setattr(Process, "run", lambda process, job, setting, work: asked.append((process, work)))
    wanted = speed.workloads_of("sweep", setting)
    speed.compile_ahead(setting, wanted)
    assert len(asked) == 40 and {work for _, work in asked} == set(wanted)
    assert len({process for process, _ in asked}) == 12
    assert len({process for process, work in asked if work.rows * work.columns > 2**27}) == 1


@pytest.mark.parametrize(
    ("log", "status"),
    [
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "pass"),
        ("Error: Race reported between Write access at retained+0x10", "fail"),
        ("Error: Device not supported", "inconclusive"),
    ],
)
@pytest.mark.slow
def test_a_sanitizers_log_decides(log, status, tmp_path):
    program = tmp_path / "sanitizer"
    program.write_text(
        f'#!/bin/sh\nprintf "========= COMPUTE-SANITIZER\\n========= {log}\\n" > "$8"\nshift 8\nexec "$@"\n'
    )
    program.chmod(0o755)
    assert sanitizers.sanitize(SETTING, program, "racecheck", [])[0] == status


def test_without_a_sanitizer_its_checks_are_not_run(monkeypatch):
    monkeypatch.setattr(toolkit, "tool", lambda name: None)
    found = {(tool, subject): status for tool, subject, (status, _) in sanitizers.run(SETTING)}
    assert found == {
        (tool, subject): "not run" for tool in sanitizers.TOOLS for subject in required.SUBJECTS[tool]
    }


def test_each_bound_on_an_output_binds():
    wanted = workloads.expected(Case("normal", 2, 131_072).drawn(0))
    assert Errors.of(wanted.astype("f4"), wanted).ok
    one = np.arange(wanted.size).reshape(wanted.shape) == wanted.argmax()
    swaying = 9e-8 * (-1) ** np.arange(wanted.shape[1])  # within every element's bound, and the sum's
    for got in wanted + 2e-7 * one, wanted + swaying, np.where(one, np.nan, wanted), 0 * wanted:
        assert not Errors.of(got, wanted).ok


def test_our_gpu_must_give_our_cpus_bits():
    on_cpu, on_gpu = complete("a").outputs
    assert outputs.bitwise_groups([on_cpu, on_gpu])[OURS_ON_GPU][0] == "pass"
    assert (
        outputs.bitwise_groups([dataclasses.replace(on_gpu, digest="odd"), on_cpu])[OURS_ON_GPU][0] == "fail"
    )
    assert outputs.bitwise_groups([on_gpu])[OURS_ON_GPU][0] == "inconclusive"


def test_required_checks_pass_only_in_full_on_two_gpus_with_one_source_and_equal_bits():
    first, second = complete("a"), complete("b")
    assert passed(first, second)
    assert not passed(first) and not passed(first, complete("b", machine="a"))
    assert not passed(first, complete("b", sources="other"))
    assert not passed(first, complete("b", outputs=[dataclasses.replace(first.outputs[0], digest="odd")]))
    only_rounds = [check for check in second.checks if check.name == "rounds"]
    assert passed(first, complete("b", checks=only_rounds))
    assert not passed(first, complete("b", checks=only_rounds[1:]))
    for status in "not run", "inconclusive", "reduced":
        checks = [dataclasses.replace(first.checks[0], status=status), *first.checks[1:]]
        assert not passed(complete("a", checks=checks), complete("b", checks=only_rounds))
        assert passed(complete("a", checks=checks), second)


def test_no_pass_makes_up_for_a_failure_and_a_librarys_does_not_count():
    ours, theirs = (Check("audit", subject, "fail", "why") for subject in ("retained", "Inductor, GPU"))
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
    assert ratios.answer(rounds(persistent_us, (1, 16))) == answer


def test_a_wrong_variant_is_never_the_best():
    assert ratios.answer(rounds([1], (1,), wrong=["row_retained"])).startswith("No. It loses")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, gpu in ("a", "a GPU"), ("b", "<script>alert(1)</script>"):
        report.report(Runs([complete(name, gpu=gpu, benchmarks=rounds([8], (1,)))])).save(
            folder / name, False
        )
    return folder


def test_two_gpus_merge_once_each_and_their_names_stay_text(saved, tmp_path, capsys):
    merging = f"--merge {saved / 'a'} --merge {saved / 'b' / 'study.json'} --merge {saved / 'a'}"
    assert main(f"study softmax --part none {merging} --out {tmp_path / 'both'}".split()) == 0
    assert capsys.readouterr().out.split()[-2:] == ["required_checks_passed", "yes"]
    assert storage.load(tmp_path / "both").runs == [
        *storage.load(saved / "a").runs,
        *storage.load(saved / "b").runs,
    ]
    page = (tmp_path / "both" / "study.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; (b): Yes." in page


@pytest.mark.slow
def test_the_page_has_a_plot_for_each_kind_of_benchmark(tmp_path):
    report.report(Runs([complete("a")])).save(tmp_path / "study", False)
    assert (tmp_path / "study" / "study.html").read_text().count("<img") == 4


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"runs"', '"laps"', "no valid runs"),
        ('"threads": 2', '"threads": "2"', "runs.0.threads"),
        ('"seed": 0,', "", "seed: Field required"),
        ('"status": "pass",\n     "detail"', '"status": "fine",\n     "detail"', "checks.0.status"),
        ('"samples_s": [', '"samples_s": [NaN,', "is NaN"),
        ('"samples_s": [', '"samples_s": [0,', "lacks a time"),
        ('"input_bytes": 1000', '"input_bytes": -1', "is -1"),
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
        storage.load(tmp_path)
    manifest.write(tmp_path, "study", 1, {"study": "softmax"})
    with pytest.raises(Error, match=words):
        storage.load(tmp_path)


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


def test_ratios_over_all_batches_are_geometric_means():
    batches = rounds([5, 10, 10, 10])
    assert ratios.ratio(batches, *ratios.GAINS["Ours over the best variant"]).value == pytest.approx(
        8**0.25, 0.01
    )


def test_a_study_that_an_earlier_release_saved_merges_with_a_new_one(saved, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    lap = {"contender": OURS, "tile": 0, "samples_s": [1e-5, 2e-5], "right": True, "row_digest": "ab"}
    work = {"clock": "CPU", "operator": PLAIN, "rows": 1, "columns": 8, "dtype": "float32"}
    fields = json.loads((unpacked("study-1", tmp_path / "sample") / "study.json").read_text())
    fields["runs"][0]["races"] = [{"part": "cpu", "work": work, "laps": [lap]}]
    (old / "study.json").write_text(json.dumps(fields))
    manifest.write(old, "study", 1, {"study": "softmax"})
    assert (
        main(
            f"study softmax --part none --merge {old} --merge {saved / 'a'} --out {tmp_path / 'both'}".split()
        )
        == 0
    )
    first, _ = json.loads((tmp_path / "both" / "study.json").read_text())["runs"]
    assert first["races"] == [
        {"part": "cpu", "work": work, "laps": [lap | {"wall_s": pytest.approx(1.5e-5)}]}
    ]
    assert first["outputs"] == fields["runs"][0]["outputs"]
