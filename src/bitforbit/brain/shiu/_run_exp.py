"""Runs one experiment, from the original program's arguments to its result file."""

import functools
import os
import secrets
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import __version__
from bitforbit.brain._simulate import simulate
from bitforbit.brain.connectome import datasets, load, selection
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io import discover, native
from bitforbit.brain.connectome.load import PathLike
from bitforbit.brain.shiu import records, results
from bitforbit.brain.shiu.params import default_params, settings_of
from bitforbit.brain.stimuli import Poisson
from bitforbit.core import manifest, pool
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.files import unwritable, user_path, write_bytes
from bitforbit.core.folders import folder_at
from bitforbit.core.progress import Progress


def run_exp(
    exp_name: str | int,
    neu_exc: Iterable[int],
    path_res: PathLike,
    path_comp: PathLike | Connectome,
    path_con: PathLike | None = None,
    params: Mapping[str, Any] = default_params,
    neu_slnc: Iterable[int] = (),
    neu_exc2: Iterable[int] = (),
    n_proc: int | None = -1,
    force_overwrite: bool = False,
    *,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Simulate an experiment with the `shiu` model, and write its spikes to `<path_res>/<exp_name>.parquet`.

    If that file exists and records the same parameters, cells, wiring and seed, it is kept with a warning
    and nothing is simulated. So is a file of the original program, which records none.

    Args:
        exp_name: The name of the experiment and of its file.
        neu_exc: Ids of the cells that get Poisson input at `params["r_poi"]`. They have no refractory
            period. An id given twice gets both rates.
        path_res: The folder of results, which is made if it is missing.
        path_comp: The completeness table. Without `path_con`: a `Connectome`, or anything that `brain.load`
            takes.
        path_con: The connectivity table.
        params: Values that replace the published ones in `default_params`. Each is a quantity, such as
            `100 * Hz` with our units or Brian2's, or a plain number in seconds, volts or hertz.
        neu_slnc: Ids of the cells to silence. They still fire, but their spikes reach no other cell.
        neu_exc2: As `neu_exc`, at `params["r_poi2"]`. They have no refractory period even at 0 Hz.
        n_proc: CPU threads, up to the number of cores: -1 is every core, and -2 all but one. It never
            changes the result.
        force_overwrite: Replace an existing file, whatever it was run with.
        seed: The seed of the random input. By default it comes from `exp_name`, so experiments with
            different names are independent. One seed gives one result, on every device.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
        progress: Called with a label, the work done and the total work.

    Returns:
        The path of the file, which appears whole or not at all.

    Raises:
        bitforbit.Error: An id is not in the connectome, or a parameter is invalid. Or the file exists and
            is damaged, or was run with other settings. If a finished result cannot be written to its
            place, it is saved elsewhere and the message says where.

    Examples:
        >>> from bitforbit import brain
        >>> from bitforbit.brain.shiu import Hz, default_params, ms, run_exp
        >>> cns = brain.synthetic(500, 4000)
        >>> params = default_params | {"r_poi": 100 * Hz, "t_run": 50 * ms, "n_run": 2}
        >>> run_exp("three cells", cns.ids[:3], "results", cns, params=params).name
        'three cells.parquet'
    """
    name, settings, threads = _name(exp_name), settings_of(params), _threads(n_proc)
    is_default_seed = seed is None
    seed = records.default_seed(name) if seed is None else whole_number(seed, "seed", 0, 2**64 - 1)
    path = folder_at(path_res, "result") / f"{name}.parquet"
    cns = _connectome(path_comp, path_con, progress)
    source = cns.name if isinstance(path_comp, Connectome) else os.fspath(path_comp)
    groups = {"neu_exc": neu_exc, "neu_exc2": neu_exc2, "neu_slnc": neu_slnc}
    cells = {group: _cells(cns, ids, group, source) for group, ids in groups.items()}
    record = records.record_of(cns, settings, cells, seed)
    with _writing(path):
        if reason := _reason_to_keep(path, force_overwrite, record, is_default_seed):
            message = f"{path} exists and is kept: {reason}. To simulate it again, pass force_overwrite=True."
            warnings.warn(message, stacklevel=2)
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()  # Fail before the simulation, not after it.
    run = simulate(
        cns,
        [Poisson(cells["neu_exc"], settings.hz), Poisson(cells["neu_exc2"], settings.hz2)],
        settings.duration_ms,
        model="shiu",
        parameters=settings.parameters,
        trials=settings.trials,
        seed=seed,
        device=device,
        threads=threads,
        silence=cells["neu_slnc"],
        progress=progress,
    )
    provenance = {"version": __version__, "exp_name": name, "device": run.device, "digest": run.digest}
    _save(path, results.parquet_of(run, name, provenance | record), force_overwrite, record)
    return path


def _name(exp_name: object) -> str:
    name = str(exp_name)
    if not isinstance(exp_name, str | int | np.integer) or not name.isprintable() or not name:
        raise Error(f"exp_name is {exp_name!r:.60}. Give the text that the result file is to be named after.")
    if Path(f"{name}.parquet").name != f"{name}.parquet":
        raise Error(f"exp_name is {name!r}, which cannot be a file's name. Put any folder in path_res.")
    return name


def _threads(n_proc: object) -> int | None:
    if n_proc is None:
        return None
    if isinstance(n_proc, bool) or not isinstance(n_proc, int | np.integer) or n_proc == 0:
        raise Error(f"n_proc is {n_proc!r}. Give a number of threads, or -1 for every core.")
    cores = pool.thread_count()
    return min(int(n_proc), cores) if n_proc > 0 else max(cores + 1 + int(n_proc), 1)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(path, error) from error


def _reason_to_keep(path: Path, force_overwrite: bool, wanted: dict[str, Any], is_default_seed: bool) -> str:
    """Why an existing file answers the call, or "" if it is to be written. One that does not is an error."""
    if path.is_dir():
        raise Error(f"{path} is a folder, so it is left alone. Choose another exp_name or path_res.")
    if force_overwrite or not path.exists():
        return ""
    _, recorded = results.read(path)
    reason = "it has these settings" if recorded else "it records no settings, so they cannot be compared"
    # A record without exp_name dates from when the default seed was 0.
    if is_default_seed and "exp_name" not in recorded and recorded.get("seed") == 0:
        wanted = wanted | {"seed": 0}
        reason += " and the former default seed 0, with which replicates are identical"
    if differences := "; ".join(records.differences(recorded, wanted)):
        raise Error(
            f"{path} holds an experiment with other settings: {differences}. Choose another exp_name or "
            "path_res, or replace it with force_overwrite=True."
        )
    return reason


def _save(path: Path, data: bytes, force_overwrite: bool, record: dict[str, Any]) -> None:
    """Write the result, or else save it elsewhere and raise: scripts would go on to read `path`."""
    try:
        with _writing(path):
            if not force_overwrite and path.exists():  # Another job has written it meanwhile.
                _, recorded = results.read(path)
                if recorded and not any(records.differences(recorded, record)):
                    return
                raise Error(f"{path} was written by another job meanwhile, and is left alone.")
            write_bytes(path, data)
    except Error as error:
        for folder in path.parent, ".", None:
            with suppress(OSError):
                # Other users can read the temporary folder, but not one that mkdtemp makes in it.
                spare = Path(folder or tempfile.mkdtemp(), f"{path.stem[:40]}-{secrets.token_hex(4)}.parquet")
                write_bytes(spare, data)
                raise Error(f"{error} This run's result is saved as {spare}.") from error
        raise


def _cells(cns: Connectome, ids: Any, group: str, source: str) -> np.ndarray:
    try:
        return cns.ids[selection.indices(cns.ids, ids, source)]
    except Error as error:
        raise Error(f"{group}: {error}") from None


def _connectome(path_comp: Any, path_con: Any, progress: Progress | None) -> Connectome:
    if path_con is path_comp or path_con == path_comp:  # A script may give one name for both.
        path_con = None
    if isinstance(path_comp, Connectome):
        if path_con is not None:
            raise Error("path_comp is a whole connectome. Leave out path_con.")
        return path_comp
    try:
        cached = _cache_entry(_file_stamps(path_comp, path_con))
    except (Error, OSError, TypeError, ValueError, RuntimeError):  # `load` will explain it.
        cached = []
    if not cached:
        cached.append(load.load(path_comp, progress, edges=path_con))
        for note in cached[0].source.notes:  # The caller never sees the connectome that holds them.
            warnings.warn(note, stacklevel=3)
    return cached[0]


@functools.lru_cache(maxsize=2)
def _cache_entry(stamps: object) -> list[Connectome]:
    """Holds the connectome of these files once it is read, which takes longer than most experiments."""
    return []


def _file_stamps(path_comp: PathLike, path_con: PathLike | None) -> tuple[object, ...]:
    """What changes when a file that `load` would read is edited or replaced."""
    place = datasets.fetched(str(path_comp)) if datasets.is_name(path_comp) else user_path(path_comp)
    if path_con is None and (folder := native.folder_of(place)):
        files: list[Path | None] = [folder / manifest.NAME]
    else:
        tables = discover.find(place, None if path_con is None else user_path(path_con))
        files = [tables.neurons, tables.edges, *tables.further]
    stats = (file.stat() for file in files if file)
    return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
