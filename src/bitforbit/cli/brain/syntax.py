"""How stimuli, cells and parameters are written on the command line."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.stimulus_files import Reader
from bitforbit.brain.models.values import EVERY_CELL
from bitforbit.brain.stimuli import Current, Poisson, Silence
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?"
_RATE = re.compile(rf"\s*({_NUMBER})\s*(?:hz)?\s*", re.IGNORECASE)
_SPAN = re.compile(rf"\s*(?:({_NUMBER})\s*(?:ms)?)?\s*:\s*(?:({_NUMBER})\s*(?:ms)?)?\s*", re.IGNORECASE)
_CURRENT = re.compile(rf"\s*({_NUMBER})\s*(?:mv)?\s*", re.IGNORECASE)
_PULSES = re.compile(rf"\s*({_NUMBER})\s*(?:ms)?\s*/\s*({_NUMBER})\s*(?:ms)?\s*", re.IGNORECASE)
_POISSON = "Write CELLS@HZ or CELLS@HZ@START:STOP, in ms, as in class=gustatory@100 or type=JO*@50@200:700."


def changes(settings: Sequence[str]) -> dict[str, Any]:
    """Each NAME=NUMBER or NAME=CELLS@NUMBER. The first holds for the cells that the second leaves out."""
    found: dict[str, dict[str, float]] = {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.partition("="))
        cells, _, number = (part.strip() for part in value.rpartition("@"))
        if not re.fullmatch(_NUMBER, number, re.IGNORECASE):
            raise Error(
                f"Cannot read --set {setting}. Write NAME=NUMBER, as in --set threshold_mv=-44.5, or "
                "NAME=CELLS@NUMBER, as in --set rest_mv=class=Kenyon_Cell@-60."
            )
        entries = found.setdefault(name := name.replace("-", "_"), {})
        if (cells or EVERY_CELL) in entries:
            raise Error(f"--set gives {name} twice. Keep one.")
        found[name] = entries | {cells: float(number)} if cells else {EVERY_CELL: float(number)} | entries
    return {name: x[EVERY_CELL] if x.keys() == {EVERY_CELL} else x for name, x in found.items()}


def _pulsed(text: str) -> tuple[str, dict[str, float]]:
    """The text without any @PULSE/PERIOD at its end, and these times."""
    rest, at, last = text.rpartition("@")
    if at and (pulses := _PULSES.fullmatch(last)):
        return rest, {"pulse_ms": float(pulses[1]), "period_ms": float(pulses[2])}
    return text, {}


def _timed(text: str) -> tuple[str, float, float | None]:
    """The text without any @START:STOP at its end, and these times."""
    rest, at, last = text.rpartition("@")
    if at and (span := _SPAN.fullmatch(last)):
        return rest, float(span[1] or 0), float(span[2]) if span[2] else None
    return text, 0, None


def _file(text: str) -> Path | None:
    try:
        path = user_path(text)  # No shell expands a ~ after an @.
        return path if path.is_file() else None
    except (OSError, RuntimeError):  # A long list of ids is too long for a file's name.
        return None


class Parser:
    def __init__(self, connectome: Connectome, reader: Reader) -> None:
        self._connectome, self._reader = connectome, reader

    def cells(self, text: str) -> np.ndarray:
        """A selection, ids, or a file of ids. What reads as one of the first two is never a file."""
        is_selection = re.match(r"[\w ]+!?=|[\d\s,;|+-]*$", text)
        if not is_selection and (path := _file(text)):
            return self._reader.cells(path)
        if not is_selection and "=" not in text:
            raise Error(
                f"{text!r} is neither a selection, nor ids, nor a file. Write a column and a value, as in "
                "class=gustatory, or check the path."
            )
        return self._connectome.select(text)

    def any_of(self, texts: Sequence[str]) -> np.ndarray:
        return np.unique(np.concatenate([self.cells(text) for text in texts]))

    def poisson(self, text: str) -> Poisson:
        steady, pulses = _pulsed(text)
        rest, start_ms, stop_ms = _timed(steady)
        cells, at, rate = rest.rpartition("@")
        # In CELLS@100@200 the last number is more likely a start than a rate.
        if at and (hz := _RATE.fullmatch(rate)) and not _RATE.fullmatch(cells.partition("@")[2]):
            return Poisson(self.cells(cells), float(hz[1]), start_ms, stop_ms, **pulses)
        if not at or not (path := _file(rate)):
            raise Error(f"Cannot read --poisson {text}. {_POISSON} HZ may also be a file that exists.")
        if rest != text:
            raise Error(f"--poisson {text} has times both in its file and after it. Remove the last part.")
        return self._reader.course(path, self.cells(cells))

    def current(self, text: str) -> Current:
        steady, pulses = _pulsed(text)
        rest, start_ms, stop_ms = _timed(steady)
        cells, at, amount = rest.rpartition("@")
        if not (at and (mv := _CURRENT.fullmatch(amount))) or _CURRENT.fullmatch(cells.partition("@")[2]):
            raise Error(
                f"Cannot read --current {text}. Write CELLS@MV, then perhaps @START:STOP and @PULSE/PERIOD, "
                "in ms, as in type=DNp01@12 or type=DNp01@30@100:600@5/50."
            )
        return Current(self.cells(cells), float(mv[1]), start_ms, stop_ms, **pulses)

    def silence(self, text: str) -> Silence:
        cells, start_ms, stop_ms = _timed(text)
        if re.search(r"@[\d\s.,:ms-]*$", cells):
            raise Error(
                f"Cannot read --silence {text}. Write CELLS or CELLS@START:STOP, as in type=APL@200:700."
            )
        return Silence(self.cells(cells), start_ms, stop_ms)
