"""Repeats a saved run, and says whether and where the repeat differs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from bitforbit.brain._simulate import run_request
from bitforbit.brain.connectome import load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.models.choice import Chosen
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
    """One way in which a replay differs from the saved run.

    Attributes:
        what: "spikes", "counts", "traces", "state" or "ignition"; or the name of a file that has changed.
        message: The difference, in words.
        trial: The trial of the first row that differs, if there is one.
        step: That row's step.
        id: That row's cell.
    """

    what: str
    message: str
    trial: int | None = None
    step: int | None = None
    id: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """The result of `replay`. It is true if the folder is intact and the repeat gave the same bits.

    Attributes:
        path: The saved run's folder.
        saved_device: The device that the saved run came from.
        saved_digests: The digests in its manifest.
        run: The repeat, which has been tested for ignition.
        differences: Each difference that was found.
    """

    path: Path
    saved_device: str
    saved_digests: dict[str, str]
    run: Run
    differences: tuple[Difference, ...]

    @property
    def identical(self) -> bool:
        """Whether no difference was found."""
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
    model: Chosen | None = None,
    device: str = "auto",
    threads: int | None = None,
    connectome: Connectome | str | os.PathLike[str] | None = None,
    edges: str | os.PathLike[str] | None = None,
    spill_dir: str | Path | None = None,
    progress: Progress | None = None,
) -> Replay:
    """Simulate a saved run again, and compare every row and digest. The folder is only read.

    The run's own model and choice of transmitters are used, whatever today's defaults are.

    Args:
        path: The saved run's folder.
        model: The class of a user's model, since a folder holds no code. Its equations must be as saved.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
        threads: The number of CPU threads. None uses every core.
        connectome: The connectome or its path, if it has moved, and not along with the run.
        edges: The table of edges, if `connectome` is the path of a table of neurons.
        spill_dir: The folder for spikes beyond 256 MB. None is the system's temporary folder.
        progress: A function that is called with a label, the work done and the total.

    Returns:
        The repeat, and how it differs from what was saved.

    Raises:
        Error: The folder holds no readable run, or its connectome or model is missing or is another one.

    Examples:
        >>> from bitforbit import brain
        >>> cns = brain.synthetic(2000, 40_000)
        >>> folder = brain.simulate(cns, brain.Poisson(cns.ids[:10], hz=100), duration_ms=50).save("run")
        >>> brain.replay(folder, device="reference").identical
        True
    """
    folder, progress = format.FORMAT.at(path), progress or quiet
    saved = format.read(folder)
    devices.resolve(device)
    pool.thread_count(threads)
    request = saved.request.with_equations(model)
    if saved.edited:  # The limits of a new run then hold.
        request.check()
    if connectome is None:
        cns = _find_connectome(folder, saved, progress)
    else:
        cns = _checked(_open_connectome(connectome, edges, saved, progress), saved)
    run = run_request(
        cns, request, device=device, threads=threads, spill_dir=spill_dir, progress=progress,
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


def _open_connectome(
    given: Connectome | str | os.PathLike[str],
    edges: str | os.PathLike[str] | None,
    saved: Saved,
    progress: Progress,
) -> Connectome:
    if isinstance(given, Connectome):
        return given
    if not isinstance(given, str | os.PathLike):
        raise Error(f"connectome is {given!r:.60}. Give a path, or the result of brain.load.")
    # The saved source says how the tables were read then. Only the files' places are new.
    arguments = {} if saved.source.format == "synthetic" else dict(saved.source.arguments)
    arguments["edges"] = edges and os.fspath(edges)
    source = replace(saved.source, format="stored", path=os.fspath(given), arguments=arguments, origin=None)
    return load.reopen(source, progress)


def _find_connectome(folder: Path, saved: Saved, progress: Progress) -> Connectome:
    """Look at the same place relative to the run, and then at the old path."""
    sources = [saved.source]
    if saved.relative_path is not None:
        beside = os.path.normpath(folder.resolve() / saved.relative_path)
        if os.path.exists(beside) and beside != saved.source.path:  # noqa: PTH110 (it never raises)
            sources.insert(0, replace(saved.source, format="stored", path=beside, arguments={}))
    errors = []
    for source in sources:
        try:
            found = load.reopen(source, progress)
        except TypeError as error:
            raise manifest.damaged(folder, f"its connectome's arguments are wrong ({error})") from error
        except Error as error:
            errors.append(Error(f"Cannot open the connectome of {folder}: {error} {_NAME_IT}"))
            continue
        try:
            return _checked(found, saved)
        except Error as error:
            errors.append(error)
    raise errors[0]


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
    """Put the result of `tables.first_difference` into words."""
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
