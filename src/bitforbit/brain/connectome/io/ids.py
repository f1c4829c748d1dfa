"""Whole numbers from a column, exactly or not at all."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome.io.table import Column

ROUNDED = "Export the table again, and keep ids as text or 64-bit integers in spreadsheets, R and pandas."
_WHOLE = ", which is not a whole number. Correct it, or remove the row."
_NUMBER = re.compile(r"[+-]?[0-9]{1,40}([.,][0-9]{0,40})?([eE][+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,' ])[0-9]{3}(\1[0-9]{3})*")
_SPREADSHEET_DIGITS = 15


def integers(column: Column) -> np.ndarray:
    values = column.values
    if values.null_count:
        raise column.refusal(pc.index(values.is_null(), True).as_py(), ". Fill it in, or remove the row.")
    if not len(values):
        return np.zeros(0, np.int64)
    if pa.types.is_floating(values.type):
        return _from_floats(column)
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())
    elif not (pa.types.is_integer(values.type) or pa.types.is_string(values.type)):
        raise column.refusal(0, _WHOLE)
    try:  # Arrow would also accept hexadecimal.
        if pa.types.is_integer(values.type) or pc.all(pc.ascii_is_decimal(values)).as_py():
            return values.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        pass
    distinct = values.cast(pa.string()).dictionary_encode()
    codes = distinct.indices.to_numpy()
    parsed = [_parse(text) for text in distinct.dictionary.to_pylist()]
    for code, each in enumerate(parsed):
        if isinstance(each, str):
            raise column.refusal(int(np.argmax(codes == code)), each)
    return np.array(parsed, np.int64)[codes]


def _from_floats(column: Column) -> np.ndarray:
    values = column.values.to_numpy()
    if (wrong := ~np.isfinite(values) | (values != np.trunc(values))).any():
        raise column.refusal(int(wrong.argmax()), _WHOLE)
    if (wrong := np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise column.refusal(int(wrong.argmax()), f", a float that has been rounded. {ROUNDED}")
    return values.astype(np.int64)


def _parse(text: str) -> int | str:
    """The number, or why it is refused."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] in ".," and not grouped[2]:
            return f", where {grouped[1]!r} may mark thousands or decimals. Save plain digits."
        text = text.replace(grouped[1], "")
    if not (found := _NUMBER.fullmatch(text)):
        return _WHOLE
    number = Decimal(text.replace(",", "."))
    if number != (whole := int(number)):
        return _WHOLE
    digits_lost = whole != 0 and int(number.as_tuple().exponent) > 0
    if (found[1] or found[2]) and (digits_lost or abs(whole) >= 2**53):
        return f", which has been rounded, as a spreadsheet does. {ROUNDED}"
    return (
        whole if -(2**63) <= whole < 2**63 else ", which does not fit a 64-bit integer. Use smaller numbers."
    )


def lost_place(ids: np.ndarray) -> np.ndarray:
    """The power of ten that a spreadsheet rounds each id to."""
    limits = 10 ** np.arange(_SPREADSHEET_DIGITS, 19, dtype=np.int64)
    return 10 ** np.searchsorted(limits, ids, "right").astype(np.int64)


def ids(column: Column) -> np.ndarray:
    """Integers that show no sign of having passed through a spreadsheet or a float."""
    values = integers(column)
    if not values.size or values.max() < 10**_SPREADSHEET_DIGITS:
        return values
    places = np.flatnonzero(values >= 10**_SPREADSHEET_DIGITS)[:1000]
    long = np.unique(values[places])
    long = long[(long % 10**9 != 0) & (long % 2**32 != 0)]  # Such ids were made up, not rounded.
    for step in (lost_place(long), np.maximum(np.spacing(long.astype(np.float64)), 1).astype(np.int64)):
        # True ids are all multiples of these steps less than once in a million tables.
        if not (long % step).any() and np.log10(step).sum() >= 6:
            cause = f", and all long ids here have been rounded, as a spreadsheet or a float does. {ROUNDED}"
            raise column.refusal(int(places[0]), cause)
    return values
