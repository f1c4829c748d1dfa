"""The fuser's study from start to end."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from bitforbit.core.progress import Progress, quiet
from bitforbit.fuse.torchscript import load_ir
from bitforbit.studies.aims import among
from bitforbit.studies.fuse import checks as sameness
from bitforbit.studies.fuse import compiling
from bitforbit.studies.fuse import speed as racing
from bitforbit.studies.fuse import workloads as works
from bitforbit.studies.fuse.results import Findings
from bitforbit.studies.fuse.torchscript import results as groups_results
from bitforbit.studies.fuse.torchscript import run as groups
from bitforbit.studies.harness.study import label, place

# The groups come last, since they bring PyTorch's threads into this process.
PARTS = ("bits", "isoneutral", "steps", "calls", "compile", "groups")
RIVALS = tuple(dict.fromkeys([works.NUMPY, works.XLA, *groups_results.RIVALS]))


@dataclass(frozen=True)
class _Examiner:
    """A method for each part."""

    extent: works.Extent
    graphs: Path | None
    rivals: Sequence[str]
    found: Findings
    progress: Progress

    def _attempt(self, title: str) -> AbstractContextManager[None]:
        self.progress(title, 0, 0)
        return self.found.attempt(title)

    def _race(self, part: str) -> None:
        if race := self.extent.races.get(part):
            racing.run(race, self.rivals, self.extent.time_s, self.found, self.progress)

    def isoneutral(self) -> None:
        self._race("isoneutral")

    def steps(self) -> None:
        self._race("steps")

    def calls(self) -> None:
        self._race("calls")

    def bits(self) -> None:
        with self._attempt("Auditing our bits"):
            sameness.run(self.found)

    def compile(self) -> None:
        shape = self.extent.compiled_shape
        for device, count in itertools.product(self.found.devices, (None, *self.extent.passes)):
            what = f"a program {count}x as long" if count else compiling.WHOLE
            with self._attempt(f"Compiling {what} for the {place(device)}"):
                self.found.compilations.append(compiling.of_isoneutral(device, shape, count))

    def groups(self) -> None:
        if not self.graphs:
            self.found.skipped["the groups"] = "no graphs were given"
            return
        for device in self.found.devices:
            with self._attempt(f"The groups on the {place(device)}"):
                self._groups(self.graphs, device)

    def _groups(self, path: Path, device: str) -> None:
        found, rivals = self.found, [name for name in groups_results.RIVALS if name in self.rivals]
        found.compilations.append(compiling.of_groups(device, path))
        timed = groups.benchmark(path, device=device, rivals=rivals, seed=found.seed, progress=self.progress)
        found.groups.append(timed)
        for group in timed.groups:
            if not group.ok:
                found.failures.append(f"Group {group.id} on the {place(device)}: our result is wrong.")
            for name, why in group.skipped.items():
                found.skipped.setdefault(f"{label(name, device)}, on groups", why)


def study(
    extent: works.Extent = works.FULL,
    *,
    graphs: Path | None = None,
    device: str = "auto",
    parts: Sequence[str] = PARTS,
    rivals: Sequence[str] | None = None,
    seed: int = 0,
    progress: Progress = quiet,
    so_far: Callable[[Findings], None] = lambda _: None,
) -> Findings:
    """`device="auto"` is the CPU and the first GPU. `graphs` is whatever `fuse.load_ir` reads."""
    found = Findings.begun(device, seed, ("numpy", "jax", "torch"))
    if rivals is None:
        rivals = [name for name in RIVALS if name not in extent.too_slow]
        found.skipped |= dict.fromkeys(extent.too_slow, "it compiles for too long; ask for it by name")
    parts, rivals = among("part", parts, PARTS), among("rival", rivals, RIVALS)
    if graphs:
        load_ir(graphs)  # A bad path is refused now, and not after minutes.
    return found.examine(_Examiner(extent, graphs, rivals, found, progress), parts, so_far)
