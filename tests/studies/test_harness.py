"""What all studies share: the timing loop, isolated jobs, the course of a study and its tables."""

import json
import os
from dataclasses import dataclass

import pytest

from bitforbit import Error
from bitforbit.cli.study.common import conduct
from bitforbit.studies.harness import timing
from bitforbit.studies.harness.isolation import JobError, Process, Unavailable, isolated
from bitforbit.studies.harness.report import report_on, table
from bitforbit.studies.harness.study import Options, Study


def test_each_round_has_everyone_once_in_a_seeded_order():
    def order(seed):
        taken = []
        samples = timing.rounds(lambda name: taken.append(name) or len(taken), "abcde", 6, seed)
        assert list(samples) == list("abcde")
        assert all(taken[number - 1] == name for name in samples for number in samples[name])
        return [tuple(taken[start : start + 5]) for start in range(0, 30, 5)]

    assert order(0) == order(0) != order(1)
    assert len(set(order(0))) > 3 and {frozenset(names) for names in order(0)} == {frozenset("abcde")}


@pytest.mark.parametrize(("count", "budget_s", "expected"), [(20, 0, 8), (20, 60, 20), (3, 0, 3)])
def test_a_spent_budget_leaves_enough_rounds_for_an_interval(count, budget_s, expected):
    assert len(timing.rounds(len, ["a"], count, budget_s=budget_s)["a"]) == expected


def test_the_warm_up_is_not_reported():
    result, samples_s = timing.repeated(iter("abc").__next__, 2)
    assert (result, len(samples_s)) == ("c", 2)


def test_a_time_is_a_median_and_a_speedup_the_median_of_the_rounds_ratios():
    assert timing.Timing("ours", (9.0, 1.0, 2.0)).wall_s == 2
    assert timing.speedup([2, 30, 4], [1, 10, 4]).value == pytest.approx(2)


def test_a_job_has_its_own_process_and_environment():
    def job():
        return os.getpid(), os.environ["A_SETTING"]

    pid, setting = isolated(job, environment={"A_SETTING": "on"})
    assert pid != os.getpid() and setting == "on"


def test_a_crash_costs_one_job_and_something_missing_is_no_failure():
    def missing():
        raise Unavailable("No such tool.")

    with Process(60) as process:
        first = process.run(os.getpid)
        with pytest.raises(Unavailable, match="No such tool"):
            process.run(missing)
        assert process.run(os.getpid) == first
        with pytest.raises(JobError, match="crashed with SIGABRT") as raised:
            process.run(os.abort)
        assert raised.value.status == "fail" and process.run(os.getpid) != first


def test_a_hang_is_ended():
    with Process(0.1) as process, pytest.raises(JobError, match="did not return"):
        process.run(os.system, "sleep 60")


@dataclass
class Toy(Study):
    ENGINE = "toy"


def refuse(study):
    raise Error("It cannot.")


def test_an_error_in_a_part_is_a_failure_and_the_others_still_run():
    saved = []
    options = Options("cpu", ["C", "a", "b"], save=lambda study: saved.append(list(study.seconds)))
    study = Toy(options).run({"a": refuse, "b": id, "c": id, "d": id})
    assert (list(study.seconds), study.failures) == (["a", "b", "c"], ["Running the part a: It cannot."])
    assert saved == [["a"], ["a", "b"]]


def test_a_study_whose_folder_is_taken_meanwhile_says_where_it_went(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bitforbit.cli.saving.diverted", [])
    folder = tmp_path / "study"

    def run(options):
        return Toy(options).run({"a": lambda _: folder.write_text("mine"), "b": id})

    conduct("toy", run, lambda study: report_on(study, "", [], {}), "cpu", None, 0, folder, False, True)
    (other,) = set(tmp_path.iterdir()) - {folder}
    assert json.loads(capsys.readouterr().out)["path"] == str(other) and folder.read_text() == "mine"
    assert list(json.loads((other / "study.json").read_text())["seconds"]) == ["a", "b"]


def test_a_table_joins_its_rows_columns_and_leaves_out_empty_ones():
    made = table("", [{"a": 1, "b": None}, {"a": 2, "b": None, "c": False}])
    assert (made.header, made.rows) == (["a", "c"], [[1, None], [2, False]])


def test_a_saved_study_holds_no_absolute_path(tmp_path):
    study = Toy(Options("cpu"))
    study.fail("Reading", f"{tmp_path / 'graphs.ir'} is odd.")
    report_on(study, "", [], {}).save(tmp_path / "study", False)
    for name in "study.json", "study.html":
        text = (tmp_path / "study" / name).read_text()
        assert "Reading: graphs.ir is odd." in text and str(tmp_path) not in text
