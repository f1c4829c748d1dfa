"""The fuser's study from start to end."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bitforbit.fuse.torchscript.load import load_selected
from bitforbit.studies.fuse import checks, speed
from bitforbit.studies.fuse.npbench import suite
from bitforbit.studies.fuse.npbench.run import compared
from bitforbit.studies.fuse.results import Compilation, FuseStudy
from bitforbit.studies.fuse.torchscript.results import BASELINES
from bitforbit.studies.fuse.torchscript.run import benchmark
from bitforbit.studies.fuse.workloads import FULL, NUMBA, NUMPY, XLA, Sizes
from bitforbit.studies.harness.study import OURS, Options, choose, device_kind, label


def _compile(study: FuseStudy) -> None:
    for device, count in itertools.product(study.devices, (None, *study.sizes.passes)):
        with study.attempt(label(f"Compiling {count} passes" if count else "Compiling the function", device)):
            compilation = speed.from_empty_cache(speed.first_call, device, study.sizes.compiled_shape, count)
            study.compilations.append(compilation)


def _npbench(study: FuseStudy) -> None:
    if not study.npbench:
        study.skipped["NPBench"] = "no work tree was given"
        return
    for runs in compared(study, study.npbench, study.baselines):
        study.npbench_runs.append(runs)  # One by one, since the study is saved as it goes.


def _compile_groups(device: str, path: Path) -> Compilation:
    total = benchmark(path, device=device, baselines=(), seconds=0.001).totals[OURS]
    return Compilation("the groups", total.groups, device, total.compile_s)


def _groups(study: FuseStudy) -> None:
    if not study.graphs:
        study.skipped["the groups"] = "no graphs were given"
        return
    baselines, progress = [name for name in BASELINES if name in study.baselines], study.options.progress
    for device in study.devices:
        with study.attempt(title := f"Timing the groups on the {device_kind(device)}"):
            study.compilations.append(speed.from_empty_cache(_compile_groups, device, study.graphs))
            timed = benchmark(study.graphs, None, device, baselines, study.seed, progress=progress)
            study.groups.append(timed)
            study.fail(title, *(f"our result of group {g.id} is wrong." for g in timed.groups if not g.ok))
            study.skipped |= {f"group {number}": reason for number, reason in timed.refused.items()}
            for group in timed.groups:
                for name, reason in group.skipped.items():
                    study.skipped.setdefault(f"{label(name, device)}, on groups", reason)


PARTS: dict[str, Callable[[FuseStudy], None]] = {
    "bits": checks.bits,
    **{part: partial(speed.calls, part) for part in FULL.workloads},
    "compile": _compile,
    "npbench": _npbench,
    "groups": _groups,  # Last, since it brings PyTorch's threads into this process.
}


def run(
    sizes: Sizes,
    options: Options,
    graphs: Path | None = None,
    baselines: Sequence[str] | None = None,
    npbench: Path | None = None,
) -> FuseStudy:
    """Run the study.

    `graphs` is whatever `fuse.load_ir` reads, `npbench` a work tree, and no `baselines` means all that suit.
    """
    known, left_out = (NUMPY, NUMBA, XLA, *BASELINES), sizes.too_slow if baselines is None else ()
    names = choose("baseline", known if baselines is None else baselines, known)
    kernels = suite.kernels(npbench) if npbench else ()
    study = FuseStudy(options, sizes, graphs, [name for name in names if name not in left_out], kernels)
    study.skipped |= dict.fromkeys(left_out, "it compiles for too long; ask for it by name")
    if graphs:
        load_selected(graphs, None)  # A bad path is refused now, and not after minutes.
    return study.run(PARTS)
