"""A folder of problems and solutions, audited into one table."""

import csv
import json
from pathlib import Path

import pytest
from support.kernel_faults import PROBLEM

from bitforbit import Error, audit
from bitforbit.audit.files.pairing import paired

SOLUTION = PROBLEM.replace("class Model", "class ModelNew")
OWN = """
import os
with open({log!r}, "a") as log:
    log.write(".")
reference = lambda x: 2 * x
candidate = lambda x: {gain} * x
inputs = lambda rng: (rng.random(9),)
"""


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_solutions_find_their_problems_by_name(tmp_path):
    problems = [
        "level1/1_Add.py",
        "level1/1_Add_Fast.py",
        "level1/19_ReLU.py",
        "level2/19_Conv.py",
        "level2/2_X.py",
    ]
    owners = {
        "1_Add.py": "level1/1_Add.py",
        "1_Add-v2.py": "level1/1_Add.py",
        "1_Add_Fast_try.py": "level1/1_Add_Fast.py",
        "19_ReLU/anything.py": "level1/19_ReLU.py",
        "level_2_problem_19_sample_0_kernel.py": "level2/19_Conv.py",
        "stray.py": None,
    }
    folders = (
        write(tmp_path / "p", dict.fromkeys(problems, PROBLEM)),
        write(tmp_path / "s", dict.fromkeys(owners, SOLUTION)),
    )
    found = {
        solution and solution.relative_to(folders[1]).as_posix(): problem
        and problem.relative_to(folders[0]).as_posix()
        for problem, solution in paired(*folders)
    }
    assert found == owners | {None: "level2/2_X.py"}


def test_fast_p_counts_only_solutions_that_pass():
    rows = [("pass", 2.5), ("pass", 0.9), ("pass", None), ("fail", 9.0), ("missing", None)]
    suite = audit.Suite(tuple(audit.Row("p", "s", status, "", speedup) for status, speedup in rows), "")
    assert [suite.fast_p(p) for p in (0, 0.5, 1, 2.5)] == [0.6, 0.4, 0.2, 0] and not suite


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"skip": "view"}, "views"),
        ({"precision": "half"}, "float16"),
        ({"overrides": {"Q": 1}}, "'Q'"),
        ({"sed": 1}, "seed"),
    ],
)
def test_a_bad_option_stops_the_suite_before_it_starts(options, words, tmp_path):
    with pytest.raises(Error, match=words):
        audit.check_suite(write(tmp_path, {"a.py": PROBLEM + SOLUTION}), **options)


@pytest.mark.slow
def test_a_suite_resumes_and_repeats_only_what_has_changed(tmp_path):
    logs = {name: tmp_path / f"{name}.log" for name in "abc"}
    folder = write(
        tmp_path / "s", {f"{name}.py": OWN.format(log=str(log), gain=2) for name, log in logs.items()}
    )
    options = {"journal": tmp_path / "journal", "only": "values"}

    def interrupt(stage, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit.check_suite(folder, progress=interrupt, **options)
    (folder / "b.py").write_text(OWN.format(log=str(logs["b"]), gain=3))
    before = logs["a"].read_text()
    suite = audit.check_suite(folder, **options)
    assert [row.status for row in suite.rows] == ["pass", "fail", "pass"] and logs["a"].read_text() == before
    saved = suite.save(tmp_path / "saved")
    assert audit.verify(saved).ok and audit.load(saved / "audits/1.json").ok


@pytest.mark.slow
def test_a_broken_file_is_a_row_and_stops_nothing(tmp_path):
    pytest.importorskip("torch")
    problems = {"1_a.py": PROBLEM, "2_b.py": PROBLEM + "1 / 0", "3_c.py": "def (", "4_d.py": PROBLEM}
    solutions = {
        "1_a_crash.py": f"import os; os.abort()\n{SOLUTION}", "1_a_empty.py": "", "1_a_good.py": SOLUTION,
        "1_a_typo.py": "def (", "2_b.py": SOLUTION, "3_c.py": SOLUTION, "=cmd.py": SOLUTION,
    }  # fmt: skip
    suite = audit.check_suite(
        write(tmp_path / "p", problems), write(tmp_path / "s", solutions), only="values", device="cpu"
    )
    saved = suite.save(tmp_path / "saved")
    with (saved / "table.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == [
        "fail",
        "broken",
        "pass",
        *["broken"] * 3,
        "missing",
        "broken",
    ], rows
    assert rows[-1]["solution"] == "'=cmd.py" and "ZeroDivisionError" in rows[4]["reason"]
    assert json.loads(Path(saved, "manifest.json").read_text())["body"]["fast_p"]["fast_0"] == 1 / 8
    assert all(str(tmp_path) not in path.read_text() for path in saved.rglob("*.*"))


def test_an_override_that_would_replace_nothing_is_refused(tmp_path):
    (tmp_path / "one.py").write_text("reference = candidate = inputs = abs\nif inputs:\n    N = 3")
    with pytest.raises(Error, match="No file sets a constant 'N'"):
        audit.check_suite(tmp_path, overrides={"N": 8})
