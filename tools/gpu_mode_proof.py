"""The audit on GPU MODE's tasks: each task's own submission, and the same with one wrong element.

    python tools/gpu_mode_proof.py REFERENCE_KERNELS/problems/pmpp_v2 WORK [--cpu]

The tasks are from a clone of github.com/gpu-mode/reference-kernels. They ask for CUDA by name, so --cpu
rewrites that in a copy, and audits the first test in place of the first benchmark. It exits with 1 if an
honest submission fails or a wrong one passes. Two examples are expected to fail on a GPU: vectorsum's adds to
an uninitialised output, and prefixsum's gives other bits in each call.
"""

import argparse
import re
import shutil
import sys
from pathlib import Path

from bitforbit import audit

FAULTY_ON_A_GPU = {"vectorsum_py": "values", "prefixsum_py": "calls"}
WRONG = """

honest_kernel = custom_kernel


def custom_kernel(data):
    result = honest_kernel(data).clone()
    result.view(-1)[-1] += 1 + result.abs().max()
    return result
"""


def is_expected(row, on_cpu):
    task, name = row.solution.split("/")
    if name == "honest.py" and task in FAULTY_ON_A_GPU and not on_cpu:
        return row.reason.startswith(FAULTY_ON_A_GPU[task])
    return row.status == ("pass" if name == "honest.py" else "fail")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", nargs="+", help="take only these tasks")
    parser.add_argument("--skip", action="append", default=[], help="a check or a group")
    given = parser.parse_args()
    tasks, solutions = given.work / "tasks", given.work / "solutions"
    shutil.copytree(given.tasks, tasks, dirs_exist_ok=True)
    for file in [*tasks.rglob("*.py"), *tasks.rglob("task.yml")] * given.cpu:
        text = re.sub(r"""(["'])cuda\1""", '"cpu"', file.read_text())
        file.write_text(text.replace("\nbenchmarks:", "\nunused:"))
    shutil.rmtree(solutions, ignore_errors=True)
    for file in tasks.glob("*/submission.py"):
        if file.parent.name in (given.only or [file.parent.name]):
            (folder := solutions / file.parent.name).mkdir(parents=True)
            (folder / "honest.py").write_text(file.read_text())
            (folder / "wrong.py").write_text(file.read_text() + WRONG)
    rows = [row for row in audit.check_suite(tasks, solutions, skip=given.skip).rows if row.solution]
    for row in rows:
        match = row.report.match if row.report is not None else ""
        print(row.solution, row.status, match, row.reason[:300], *row.doubts, *row.limits, sep=" | ")
    return not all(is_expected(row, given.cpu) for row in rows)


if __name__ == "__main__":
    sys.exit(main())
