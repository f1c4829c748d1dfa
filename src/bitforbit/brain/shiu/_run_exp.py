"""One experiment, from the original's arguments to its result file."""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import __version__
from bitforbit.brain._simulate import simulate
from bitforbit.brain.connectome import datasets, load, selection
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io import discover, native
from bitforbit.brain.connectome.load import PathLike
from bitforbit.brain.shiu import results
from bitforbit.brain.shiu.params import default_params, settings_of
from bitforbit.brain.stimuli import Poisson
from bitforbit.core import manifest, pool
from bitforbit.core.errors import Error
from bitforbit.core.files import unwritable, write_bytes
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
    seed: int = 0,
    device: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Simulate the `shiu` model into `<path_res>/<exp_name>.parquet`, and return that path.

    If the file exists it is kept, with a warning, and nothing is simulated.

    Args:
        neu_exc: ids that get Poisson input at `params["r_poi"]`, and have no refractory period.
        path_comp: the completeness table. Or, without `path_con`, a connectome or anything that `load` takes.
        path_con: the connectivity table.
        params: Brian2 quantities, or plain numbers in seconds, volts and hertz.
        neu_slnc: ids whose spikes reach nobody.
        neu_exc2: as `neu_exc`, at `params["r_poi2"]`. They have no refractory period even at 0 Hz.
        n_proc: CPU threads; -1 is every core and -2 all but one. It never changes the result.
        force_overwrite: replace an existing file.
        seed: of the random input. One seed gives one result, on every device.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
    """
    name, settings, threads = _name(exp_name), settings_of(params), _threads(n_proc)
    path = folder_at(path_res, "result") / f"{name}.parquet"
    if _is_skipped(path, force_overwrite):
        return path
    cns = _connectome(path_comp, path_con, progress)
    where = cns.name if isinstance(path_comp, Connectome) else os.fspath(path_comp)
    groups = {"neu_exc": neu_exc, "neu_exc2": neu_exc2, "neu_slnc": neu_slnc}
    cells = {argument: _cells(cns, ids, argument, where) for argument, ids in groups.items()}
    with _writing(path):  # Before the simulation, and not only after it.
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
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
    record = {
        "version": __version__,
        "connectome": cns.digest,
        "seed": run.request.seed,
        "device": run.device,
        "digest": run.digest,
        **asdict(settings.parameters),
        "duration_ms": settings.duration_ms,
        "n_run": settings.trials,
        "r_poi": settings.hz,
        "r_poi2": settings.hz2,
        **{argument: list(map(str, ids)) for argument, ids in cells.items()},  # JSON readers round long ids.
    }
    data = results.parquet_of(run, name, json.dumps(record))
    if not _is_skipped(path, force_overwrite):  # Another job may have finished it meanwhile.
        with _writing(path):
            write_bytes(path, data)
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


def _is_skipped(path: Path, force_overwrite: bool) -> bool:
    with _writing(path):
        if path.is_dir():
            raise Error(f"{path} is a folder, so it is left alone. Choose another exp_name or path_res.")
        if force_overwrite or not path.exists():
            return False
    warnings.warn(
        f"{path} exists and is kept. To simulate it again, pass force_overwrite=True.", stacklevel=3
    )
    return True


def _cells(cns: Connectome, ids: Any, argument: str, where: str) -> np.ndarray:
    try:
        return cns.ids[selection.indices(cns.ids, ids, where)]
    except Error as error:
        raise Error(f"{argument}: {error}") from None


def _connectome(path_comp: Any, path_con: Any, progress: Progress | None) -> Connectome:
    if path_con is path_comp or path_con == path_comp:  # as a script's two settings may both name one whole
        path_con = None
    if isinstance(path_comp, Connectome):
        if path_con is not None:
            raise Error("path_comp is a whole connectome. Leave out path_con.")
        return path_comp
    try:
        slot = _slot(_stamps(path_comp, path_con))
    except (Error, OSError, TypeError, ValueError, RuntimeError):  # `load` has the words for it.
        slot = []
    if not slot:
        slot.append(load.load(path_comp, progress, edges=path_con))
        for note in slot[0].source.notes:  # The caller never sees the connectome that holds them.
            warnings.warn(note, stacklevel=3)
    return slot[0]


@functools.lru_cache(maxsize=2)
def _slot(stamps: object) -> list[Connectome]:
    """Room for the connectome of these files. Reading it takes far longer than most experiments do."""
    return []


def _stamps(path_comp: PathLike, path_con: PathLike | None) -> tuple[object, ...]:
    """What changes when a file that `load` would read is edited or replaced."""
    place = datasets.fetched(str(path_comp)) if datasets.is_name(path_comp) else Path(path_comp).expanduser()
    if path_con is None and (folder := native.folder_of(place)):
        files = [folder / manifest.NAME]
    else:
        found = discover.find(place, None if path_con is None else Path(path_con).expanduser())
        files = [found.neurons, found.edges, *found.further]
    return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files))
