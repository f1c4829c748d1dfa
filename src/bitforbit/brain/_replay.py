"""Repeats a saved run, and says whether and where the repeat differs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from bitforbit.brain._simulate import run_request
from bitforbit.brain.connectome import load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.results import format, tables
from bitforbit.brain.results.format import Saved
from bitforbit.brain.results.run import Run
from bitforbit.core import devices, manifest, pool
from bitforbit.core.errors import Error
from bitforbit.core.files import sha256_of, unreadable
from bitforbit.core.progress import Progress, quiet

_NAME_IT = "Name the connectome that the run used with --connectome (connectome= in Python)."


@dataclass(frozen=True)
class Difference:
    what: str  # spikes, counts, traces or state; or the name of a file that changed after saving
    message: str
    trial: int | None = None  # of the first row that differs, as are step and id
    step: int | None = None
    id: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """True if the folder is intact and the repeat gave the same bits."""

    path: Path
    saved_device: str
    saved_digests: dict[str, str]
    run: Run  # the repeat
    differences: tuple[Difference, ...]

    @property
    def identical(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.identical

    def __repr__(self) -> str:
        verdict = self.differences[0].message if self.differences else "identical"
        return (
            f"Replay({self.path}, saved from {self.saved_device}, repeated on {self.run.device}: {verdict})"
        )


def replay(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    threads: int | None = None,
    connectome: Connectome | str | os.PathLike[str] | None = None,
    spill_dir: str | Path | None = None,
    progress: Progress | None = None,
) -> Replay:
    """Simulate a saved run again, and compare every row and digest. The folder is only read.

    `connectome` is needed if the run's own has moved. One with other wiring is an error.
    """
    folder, progress = format.FORMAT.at(path), progress or quiet
    saved = format.read(folder)
    devices.resolve(device)
    pool.thread_count(threads)
    if saved.edited:  # The limits of a new run then hold.
        saved.request.check()
    cns = _connectome(folder, saved, connectome, progress)
    run = run_request(
        cns, saved.request, device=device, threads=threads, spill_dir=spill_dir, progress=progress,
        test_ignition=True, after_ms=saved.after_ms,
    )  # fmt: skip
    differences = [*_changed_files(folder, saved, progress)]
    for table in tables.tables_of(run).values():
        if difference := _in_rows(folder, table, progress) or _in_digest(table.name, saved, run):
            differences.append(difference)
    if saved.late_spikes not in (None, late := run.late_spikes.tolist()) and not differences:
        message = f"The trials have {late} late spikes, and the manifest has {saved.late_spikes}."
        differences.append(Difference("ignition", message))
    return Replay(folder, saved.device, saved.digests, run, tuple(differences))


def _connectome(
    folder: Path, saved: Saved, given: Connectome | str | os.PathLike[str] | None, progress: Progress
) -> Connectome:
    if given is not None:
        if isinstance(given, Connectome):
            return _checked(given, saved)
        return _checked(load.load(given, progress, transmitters=saved.source.transmitters), saved)
    sources = [saved.source]
    if saved.relative_path is not None:
        beside = os.path.normpath(folder.resolve() / saved.relative_path)
        if os.path.exists(beside) and beside != saved.source.path:  # noqa: PTH110 (it never raises)
            sources.insert(0, replace(saved.source, format="stored", path=beside, arguments={}))
    refusals = []
    for source in sources:
        try:
            found = load.reopen(source, progress)
        except TypeError as error:
            raise manifest.damaged(folder, f"its connectome's arguments are wrong ({error})") from error
        except Error as error:
            refusals.append(Error(f"Cannot open the connectome of {folder}: {error} {_NAME_IT}"))
            continue
        try:
            return _checked(found, saved)
        except Error as error:
            refusals.append(error)
    raise refusals[0]


def _checked(found: Connectome, saved: Saved) -> Connectome:
    if found.digest == saved.connectome_digest:
        return found
    # The run may have used the other choice of transmitters, which the annotations still hold.
    if (other := found._with_transmitters(saved.source.transmitters)).digest == saved.connectome_digest:
        return other
    before, now = saved.source.files, found.source.files
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    raise Error(
        f"The connectome {found.source.path or found.name} has changed since the run, or is another one: its "
        f"wiring has the digest {found.digest[:16]}, not {saved.connectome_digest[:16]}"
        f"{'; changed files: ' if changed else ''}{', '.join(changed)}. {_NAME_IT}"
    )


def _changed_files(folder: Path, saved: Saved, progress: Progress) -> Iterator[Difference]:
    if saved.edited:
        yield Difference(manifest.NAME, f"{manifest.NAME} has been edited since the run was saved.")
    for done, (name, expected) in enumerate(saved.contents.files.items()):
        progress("Checking files", done, len(saved.contents.files))
        try:
            if not (folder / name).is_file():
                yield Difference(name, f"{name} is missing.")
            elif sha256_of(folder / name) != expected.sha256:
                yield Difference(name, f"{name} has changed since the run was saved.")
        except OSError as error:
            raise unreadable(folder / name, error) from error


def _in_rows(folder: Path, table: tables.Table, progress: Progress) -> Difference | None:
    if not (folder / table.file).is_file():
        return Difference(table.name, f"The {table.name} cannot be compared, since {table.file} is missing.")
    try:
        rows = tables.first_difference(table.stored(folder), table.blocks("Comparing", progress))
    except (OSError, ValueError, pa.ArrowException) as error:
        return Difference(
            table.name, f"The {table.name} cannot be compared: {table.file} is damaged ({error})."
        )
    return rows and difference_at(table.name, rows, ("the saved run", "the repeat"))


def _in_digest(name: str, saved: Saved, run: Run) -> Difference | None:
    if (expected := saved.digests.get(name, "none")) == run.digests[name]:
        return None
    return Difference(
        name, f"The digest of the {name} is {run.digests[name]}, and the manifest has {expected}."
    )


def difference_at(
    what: str, rows: tuple[tables.Row | None, tables.Row | None], sides: tuple[str, str]
) -> Difference:
    """Put the result of `run_tables.first_difference` into words."""
    row = rows[0] or rows[1] or {}
    when = f", step {row['step']} ({row['time_ms']:.10g} ms)" if "step" in row else ""
    if rows[0] and rows[1]:
        names = [name for name in row if repr(rows[0][name]) != repr(rows[1][name])]
        cause = "; ".join(
            f"{name} is {rows[0][name]} in {sides[0]} and {rows[1][name]} in {sides[1]}" for name in names
        )
    else:
        cause = f"only {sides[rows[0] is None]} has {'this spike' if what == 'spikes' else 'this row'}"
    message = f"First difference in the {what}: trial {row['trial']}{when}, cell {row['id']}: {cause}."
    return Difference(what, message, row["trial"], row.get("step"), row["id"])
