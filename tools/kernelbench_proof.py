"""The audit on KernelBench's levels 1 and 2, at small sizes: honest solutions, and planted faults.

    python tools/kernelbench_proof.py KERNELBENCH WORK same|compiled|mutants

KERNELBENCH is the folder with level1 and level2 in a clone of github.com/ScalingIntelligence/KernelBench.
WORK takes the solutions and the journal, so a second run repeats only what has changed. It exits with 1 if an
honest solution is accused or refused.
"""

import argparse
import ast
import os
import random
import runpy
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from bitforbit import audit
from bitforbit.audit.files import shrinking
from bitforbit.audit.files.module_loader import Script

ELEMENTS = 4096
MUTANTS = 50
TIME_S = 900  # so that a busy machine leaves no check out
COMPILED = """

torch._inductor.config.fallback_random = True  # Otherwise its dropout draws other numbers.
Eager = ModelNew


class ModelNew(Eager):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.compile(backend={backend!r})
"""
SWAPS = {
    "relu": "abs", "sigmoid": "tanh", "tanh": "sigmoid", "sum": "mean", "mean": "sum", "max": "min",
    "min": "max", "softmax": "log_softmax", "gelu": "silu", "mish": "silu", "hardswish": "silu",
    "leaky_relu": "relu",
    "triu": "tril", "tril": "triu", "cumsum": "cumprod", "argmax": "argmin", "argmin": "argmax",
}  # fmt: skip
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
# Mistakes of kernel writers, as a line added to `forward`. X is its first argument, and Y its result.
BEFORE = {
    "assumes strides": "X = X.as_strided(X.shape, torch.empty(X.shape).stride())",
    "rounds to half": "X = X.half().float()",
    "assumes positive inputs": "X = X.abs()",
    "swallows NaN": "X = X.nan_to_num(0.0, float('inf'), -float('inf'))",
}
AFTER = {
    "drops a tail": "Y = Y.contiguous().clone(); Y.view(-1)[Y.numel() // 4 * 4 :] = 0",
    "last element": "Y = Y.contiguous().clone(); Y.view(-1)[-1] = 0",
    "overwrites its input": "Y = Y.clone(); X.detach().zero_()",
}


def renamed(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == "Model":
            node.name = "ModelNew"
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "super":
            node.args = []
    return ast.unparse(ast.fix_missing_locations(tree)) + "\n"


def mutations(tree):
    """Return, by kind, functions that each plant one fault in the tree's model."""
    model = next(node for node in tree.body if getattr(node, "name", "") == "Model")
    forward = next(node for node in model.body if getattr(node, "name", "") == "forward")
    first, found = forward.args.args[1].arg, {}

    def offer(kind, node, field, value):
        found.setdefault(kind, []).append(lambda: setattr(node, field, value))

    for node in ast.walk(forward):
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            offer("another operator", node, "op", OPERATORS[type(node.op)]())
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in SWAPS:
            if not ast.unparse(node.func).startswith("self."):
                offer("another function", node.func, "attr", SWAPS[node.func.attr])
        elif isinstance(node, ast.Constant) and type(node.value) is float and node.value:
            offer("another constant", node, "value", node.value * 1.01)
    for node in ast.walk(model):
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if name.startswith(("nn.BatchNorm", "nn.GroupNorm", "nn.LayerNorm")):
            keyword = ast.keyword("elementwise_affine" if "Layer" in name else "affine", ast.Constant(False))
            offer("ignores its weights", node, "keywords", [*node.keywords, keyword])
    for kind, line in BEFORE.items():
        offer(kind, forward, "body", ast.parse(line.replace("X", first)).body + forward.body)
    if isinstance(last := forward.body[-1], ast.Return):
        for kind, line in AFTER.items():
            lines = f"result = {ast.unparse(last.value)}; {line.replace('X', 'given').replace('Y', 'result')}"
            body = ast.parse(f"given = {first}").body + forward.body[:-1]
            offer(kind, forward, "body", body + ast.parse(f"{lines}; return result").body)
    return found


def mutant(problem, used):
    """Plant a fault of the kind that has been used least, among those that fit."""
    tree, choice = ast.parse(problem.read_text()), random.Random(problem.name)
    found = mutations(tree)
    kind = min(choice.sample(sorted(found), len(found)), key=lambda kind: used[kind])
    used[kind] += 1
    choice.choice(found[kind])()
    return kind, renamed(tree)


def kernelbench_accepts(problem, solution):
    """KernelBench's own rule, at the same sizes: one seed for both models, five draws, allclose at 1e-4."""
    import torch

    small = tuple(shrinking.shrunk(Script(str(problem)), ELEMENTS).items())
    task, classes = Script(str(problem), small).module(), runpy.run_path(str(solution))
    models = []
    for model_class in task.Model, classes["ModelNew"]:
        torch.manual_seed(42)
        models.append(model_class(*task.get_init_inputs()))
    with torch.no_grad():
        for seed in range(5):
            torch.manual_seed(seed)
            inputs = task.get_inputs()
            try:
                expected, got = (model(*inputs) for model in models)
            except Exception:
                return False
            if expected.shape != got.shape or not torch.allclose(expected, got, atol=1e-4, rtol=1e-4):
                return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=["same", "compiled", "mutants"])
    parser.add_argument("--sample", type=int, help="take this many tasks, evenly spread")
    parser.add_argument("--tasks", nargs="+", help="take these tasks, such as 1/40 2/66")
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    parser.add_argument("--precision")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--skip", action="append", default=[], help="a check or a group")
    given = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # At these sizes more threads only spin.
    tasks = {
        f"{level}/{number}": next(given.kernelbench.glob(f"level{level}/{number}_*.py"))
        for level in (1, 2)
        for number in range(1, 101)
    }
    problems = list(tasks.values())
    if count := given.sample or (MUTANTS if given.part == "mutants" else None):
        problems = [problems[(2 * i + 1) * len(problems) // (2 * count)] for i in range(count)]

    folder, kinds, used = given.work / given.part, {}, Counter()
    shutil.rmtree(folder, ignore_errors=True)
    chosen = [tasks[name] for name in given.tasks or ()]
    for problem in problems:
        name = f"{problem.parent.name}/{problem.name}"
        if given.part == "mutants":
            kinds[name], text = mutant(problem, used)
        else:
            text = renamed(ast.parse(problem.read_text()))
            text += f"import torch._inductor.config{COMPILED.format(backend=given.backend)}" * (
                given.part != "same"
            )
        if problem in (chosen or problems):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    started = time.monotonic()
    options = {"shrink": ELEMENTS, "device": given.device, "precision": given.precision, "skip": given.skip}
    options["time_s"] = TIME_S
    suite = audit.check_suite(given.kernelbench, folder, journal=given.work / "journal", **options)
    rows, passed = [row for row in suite.rows if row.solution], Counter()
    for row in rows:
        if given.part == "mutants":
            theirs = (
                "misses"
                if kernelbench_accepts(given.kernelbench / row.problem, folder / row.solution)
                else "catches"
            )
            passed[f"the audit: {row.status}; KernelBench {theirs}"] += 1
            cells = row.solution[:40], kinds[row.solution], f"KernelBench {theirs}", row.status
            print(*cells, row.reason[:110], *(doubt[:110] for doubt in row.doubts), sep=" | ")
        else:
            passed[row.status] += 1
            if row.status != "pass" or row.doubts or row.limits:
                doubts = [doubt for doubt in row.doubts if "test is vacuous" not in doubt]
                print(
                    f"{row.solution[:40]} | {row.status} | {row.reason[:300]} | {doubts} {list(row.limits)}"
                )
    print(dict(passed), f"in {time.monotonic() - started:.0f} s")
    return given.part != "mutants" and any(row.status in ("fail", "broken") for row in rows)


if __name__ == "__main__":
    sys.exit(main())
