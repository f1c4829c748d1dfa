"""What an experimenter does to cells: make them fire, inject current, or silence them."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.quantities import check_plain
from bitforbit.core.errors import Error

MAX_MV = 1e9
_MOST_ROWS = 10**9  # A larger label is an id, and not the number of a row.


def _frozen(given: Any, name: str) -> np.ndarray:
    """A private copy, so that a run's record of its inputs cannot change afterwards."""
    try:
        array = np.array(sorted(given) if isinstance(given, set | frozenset) else given)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} is not an array of numbers ({error}). Give a list or a NumPy array.") from None
    array.flags.writeable = False
    return array


def whole_numbers(given: ArrayLike, name: str) -> np.ndarray:
    """Ids or steps as a flat int64 array. Floats are rejected: they cannot hold an 18-digit id."""
    if isinstance(given, str):
        raise Error(f"{name} is the text {given!r}. Give numbers; connectome.select({given!r}) finds ids.")
    array = np.atleast_1d(_frozen(given, name))
    if array.dtype == object and all(type(item) is int and abs(item) < 2**63 for item in array.flat):
        array = array.astype(np.int64)
    if array.size and array.dtype.kind != "i" and (array.dtype.kind != "u" or array.max() >= 2**63):
        raise Error(f"{name} holds {array.dtype} values such as {array.flat[0]}. Give 64-bit integers.")
    if array.ndim != 1:
        raise Error(f"{name} has shape {array.shape}. Give a flat list.")
    return (
        array
        if array.dtype == np.int64 and not array.flags.writeable
        else _frozen(array.astype(np.int64), name)
    )


def distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique` of a flat array, or the array itself. NumPy's hashes, which takes 30 times as long."""
    if (values[1:] > values[:-1]).all():
        return values
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])]


def in_order_of(ids: np.ndarray, given: Any, name: str) -> Any:
    """A Series indexed by these ids, or a frame with them as columns, goes by those labels."""
    if not hasattr(given, "iloc"):
        return given
    labels = given.axes[-1].infer_objects()
    if len(labels) > 1 and all(isinstance(label, str) for label in labels):
        by_text = {str(cell): cell for cell in ids.tolist()}  # A header that was read from a file is text.
        if {label.strip() for label in labels} != by_text.keys():
            raise Error(
                f"{name} has labels such as {labels[0]!r:.60}, and not the cells' ids, so its order is in "
                "doubt. Label it with the ids, or put it in their order and give its .to_numpy()."
            )
        given = given.set_axis([by_text[label.strip()] for label in labels], axis=given.ndim - 1)
        labels = given.axes[-1]
    # A default index says nothing, although it may hold the ids of a connectome that counts from 0.
    elif labels.dtype.kind not in "iu" or np.array_equal(labels, range(len(labels))):
        return given
    if labels.is_unique and np.array_equal(np.sort(ids), labels.sort_values()):
        return given.reindex(ids, axis=given.ndim - 1)
    if len(labels) == ids.size and not np.array_equal(labels, ids) and _are_other_ids(labels.to_numpy(), ids):
        raise Error(
            f"{name} seems to be labelled with ids, but not with those of its {ids.size:,} cells, so its "
            "order is in doubt. Use .reindex(ids), or put it in their order and give its .to_numpy()."
        )
    return given


def _are_other_ids(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Or else the numbers of a table's rows, which resemble its ids where those count from 1."""
    if labels.max() > _MOST_ROWS:
        return True
    return 2 * np.isin(labels, ids).sum() >= ids.size and not np.array_equal(labels + 1, ids)


def in_given_order(ids: ArrayLike, name: str) -> np.ndarray:
    """Ids that other values follow by position."""
    if isinstance(ids, set | frozenset) and len(ids) > 1:
        raise Error(f"{name} is a set, which has no order for other values to follow. Give a list.")
    return whole_numbers(ids, name)


def _span(start_ms: float, stop_ms: float | None) -> str:
    return "" if (start_ms, stop_ms) == (0, None) else f", start_ms={start_ms}, stop_ms={stop_ms}"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class _Course:
    """An amount for each of some cells, which may vary in bins of time and come in pulses."""

    ids: np.ndarray
    start_ms: float
    stop_ms: float | None
    bin_ms: float | None
    pulse_ms: float | None
    period_ms: float | None

    _unit: ClassVar[str]  # the name of the field that holds the amounts
    _noun: ClassVar[str]

    def _set(self, ids: Any, given: Any, *times_ms: float | None) -> np.ndarray:
        """Check and keep the arguments, which come in the order of the fields. Returns the amounts."""
        kind, unit, noun = type(self).__name__, self._unit, self._noun
        times = {field.name: time for field, time in zip(fields(_Course)[1:], times_ms, strict=True)}
        # Columns of one frame are parallel, whatever their index; a Series of bins is indexed by time.
        are_parallel = hasattr(ids, "iloc") and hasattr(given, "iloc") and given.index.equals(ids.index)
        check_plain(given, f"{kind}'s {unit}", is_rate=unit == "hz")
        given_ids, ids = ids, whole_numbers(ids, f"{kind}'s ids")
        if not are_parallel and (times["bin_ms"] is None or hasattr(given, "columns")):
            given = in_order_of(ids, given, f"{kind}'s {unit}")
        amounts = _frozen(given, f"{kind}'s {unit}")
        if amounts.dtype.kind not in "iuf":
            raise Error(f"{kind}'s {unit} holds {amounts.dtype} values. Give numbers.")
        if times["bin_ms"] is None and amounts.shape not in ((), ids.shape):
            raise Error(
                f"{kind} has {ids.size:,} ids, but {unit} has shape {amounts.shape}. Give one {noun} or one "
                f"for each id; for {noun}s over time, also give bin_ms."
            )
        if times["bin_ms"] is not None and (amounts.ndim == 0 or amounts.shape[1:] not in ((), ids.shape)):
            raise Error(
                f"{kind}'s {unit} has shape {amounts.shape}. With bin_ms, give (bins,) or (bins, {ids.size})."
            )
        is_labelled = hasattr(given, "iloc") and np.array_equal(given.axes[-1], ids)
        if amounts.ndim > (times["bin_ms"] is not None) and not is_labelled:
            in_given_order(given_ids, f"{kind}'s ids")
        if (times["pulse_ms"] is None) != (times["period_ms"] is None):
            raise Error(
                f"{kind} has only one of pulse_ms and period_ms. Give both; for one pulse, use stop_ms."
            )
        amounts = _frozen(amounts.astype(np.float64), unit)
        vars(self).update({unit: amounts}, ids=ids, **times)
        return amounts

    @property
    def table(self) -> np.ndarray:
        """The amounts as [bin, id]. An axis along which they do not vary has length 1."""
        amounts = getattr(self, self._unit)
        if self.bin_ms is None:
            return amounts.reshape(1, amounts.size)
        return amounts if amounts.ndim == 2 else amounts[:, None]

    def between(self, start_ms: float, stop_ms: float | None) -> Self:
        """Copy the stimulus with other times.

        Args:
            start_ms: When it begins, in ms.
            stop_ms: When it ends, in ms. None means with the trial.

        Returns:
            The copy.
        """
        vars(changed := copy.copy(self)).update(start_ms=start_ms, stop_ms=stop_ms)
        return changed

    def __repr__(self) -> str:
        unit, noun = self._unit, self._noun
        values = getattr(self, unit)
        shown = (
            f"{float(values):g}" if values.ndim == 0 else f"<{' x '.join(map(str, values.shape))} {noun}s>"
        )
        times = {name: getattr(self, name) for name in ("bin_ms", "pulse_ms", "period_ms")}
        more = "".join(f", {name}={time}" for name, time in times.items() if time is not None)
        span = _span(self.start_ms, self.stop_ms)
        return f"{type(self).__name__}(<{self.ids.size:,} ids>, {unit}={shown}{span}{more})"


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Poisson(_Course):
    """Random events, each of which makes its cell fire unless it is refractory.

    Rates given for the same cell add, up to one event a step. A cell's events depend only on the seed, the
    trial, its id and its rate, so stimulating one cell never changes another's.

    Args:
        ids: The cells to drive.
        hz: One rate in Hz, or one for each id. With `bin_ms` its first axis is time, so its shape is
            `(bins,)` or `(bins, ids)`. The first bin begins at `start_ms`, and the rate is 0 after the last.
        start_ms: When the stimulus begins, in ms. It must be before the trial's end.
        stop_ms: When it ends, in ms. None means with the trial.
        bin_ms: The width of a bin of `hz`, in ms.
        pulse_ms: For a train of pulses, the length of each, in ms. The first begins at `start_ms`.
        period_ms: The time from the start of one pulse to that of the next, in ms: 50 for 20 Hz.

    Raises:
        Error: The ids are not integers, a rate is negative or not finite, or the shapes do not match.

    Examples:
        >>> from bitforbit import brain
        >>> brain.Poisson([11, 12], hz=100, start_ms=200, stop_ms=700)
        Poisson(<2 ids>, hz=100, start_ms=200, stop_ms=700)
    """

    hz: np.ndarray
    _unit, _noun = "hz", "rate"

    def __init__(
        self,
        ids: ArrayLike,
        hz: ArrayLike,
        start_ms: float = 0,
        stop_ms: float | None = None,
        bin_ms: float | None = None,
        *,
        pulse_ms: float | None = None,
        period_ms: float | None = None,
    ) -> None:
        rates = self._set(ids, hz, start_ms, stop_ms, bin_ms, pulse_ms, period_ms)
        if not (possible := np.isfinite(rates) & (rates >= 0)).all():
            raise Error(f"Poisson's hz holds {rates[~possible][0]}. Give finite rates of 0 or more.")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Current(_Course):
    """An injected current, as the voltage by which it would hold a passive cell above rest.

    It may be negative, and currents given for the same cell add. A user's model gets it as `inputs.current`.

    Args:
        ids: The cells to inject.
        mv: One current in mV, or one for each id. With `bin_ms` it is a waveform whose first axis is time, so
            its shape is `(bins,)` or `(bins, ids)`. The first bin begins at `start_ms`, and the current is
            0 after the last.
        start_ms: When the current begins, in ms. It must be before the trial's end.
        stop_ms: When it ends, in ms. None means with the trial.
        bin_ms: The width of a bin of `mv`, in ms.
        pulse_ms: For a train of pulses, the length of each, in ms. The first begins at `start_ms`.
        period_ms: The time from the start of one pulse to that of the next, in ms: 50 for 20 Hz.

    Raises:
        Error: The ids are not integers, a current is not finite, or the shapes do not match.

    Examples:
        >>> from bitforbit import brain
        >>> brain.Current([11, 12], mv=30, pulse_ms=5, period_ms=50)
        Current(<2 ids>, mv=30, pulse_ms=5, period_ms=50)
    """

    mv: np.ndarray
    _unit, _noun = "mv", "current"

    def __init__(
        self,
        ids: ArrayLike,
        mv: ArrayLike,
        start_ms: float = 0,
        stop_ms: float | None = None,
        bin_ms: float | None = None,
        *,
        pulse_ms: float | None = None,
        period_ms: float | None = None,
    ) -> None:
        currents = self._set(ids, mv, start_ms, stop_ms, bin_ms, pulse_ms, period_ms)
        if not (possible := abs(currents) <= MAX_MV).all():
            raise Error(f"Current's mv holds {currents[~possible][0]}. Give values within ±{MAX_MV:g}.")


@dataclass(frozen=True, eq=False, init=False)
class Events:
    """Events on given steps, the same in every trial. Each makes its cell fire unless it is refractory.

    Args:
        ids: The cell of each event.
        steps: The step of each event, counted from 0. Events after the trial's end do nothing, but at least
            one must lie within it.

    Raises:
        Error: The two are not integers of the same length, or a step is negative.

    Examples:
        >>> from bitforbit import brain
        >>> brain.Events(ids=[11, 11, 12], steps=[0, 200, 50])
        Events(<3 events>)
    """

    ids: np.ndarray
    steps: np.ndarray

    def __init__(self, ids: ArrayLike, steps: ArrayLike) -> None:
        check_plain(steps, "Events' steps")
        steps = whole_numbers(steps, "Events' steps")
        ids = (in_given_order if (steps != steps[:1]).any() else whole_numbers)(ids, "Events' ids")
        if ids.size != steps.size:
            raise Error(
                f"Events has {ids.size:,} ids and {steps.size:,} steps. Give one step for each id; for every "
                "pair, use np.repeat(ids, len(steps)) and np.tile(steps, len(ids))."
            )
        if steps.size and steps.min() < 0:
            raise Error(f"Events has step {steps.min()}. Steps count from 0.")
        vars(self).update(ids=ids, steps=steps)

    def __repr__(self) -> str:
        return f"Events(<{self.ids.size:,} events>)"


@dataclass(frozen=True, eq=False, init=False)
class Silence:
    """Blocks some cells' output. They still fire, but the spikes that they emit meanwhile reach nobody.

    Args:
        ids: The cells to silence.
        start_ms: When the silencing begins, in ms. It must be before the trial's end.
        stop_ms: When it ends, in ms. None means never.

    Raises:
        Error: The ids are not integers.

    Examples:
        >>> from bitforbit import brain
        >>> brain.Silence([11, 12], start_ms=200, stop_ms=700)
        Silence(<2 ids>, start_ms=200, stop_ms=700)
    """

    ids: np.ndarray
    start_ms: float
    stop_ms: float | None

    def __init__(self, ids: ArrayLike, start_ms: float = 0, stop_ms: float | None = None) -> None:
        vars(self).update(ids=whole_numbers(ids, "Silence's ids"), start_ms=start_ms, stop_ms=stop_ms)

    def __repr__(self) -> str:
        return f"Silence(<{self.ids.size:,} ids>{_span(self.start_ms, self.stop_ms)})"


Stimulus = Poisson | Current | Events | Silence


def driven_ids(stimuli: Iterable[Stimulus]) -> np.ndarray:
    """The ascending ids of the cells that get an event, or a rate or a current other than 0."""
    ids = [np.zeros(0, np.int64)]
    for stimulus in stimuli:
        if isinstance(stimulus, Poisson | Current):
            ids.append(stimulus.ids[np.broadcast_to(stimulus.table.any(axis=0), stimulus.ids.shape)])
        elif isinstance(stimulus, Events):
            ids.append(stimulus.ids)
    return distinct(np.concatenate(ids))
