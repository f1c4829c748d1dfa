"""Numbers from a table's column: as their writer meant them, or not at all."""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.core.errors import Error
from bitforbit.core.tables import Column

NUMBER = r"[+-]?(?:[0-9]{1,40}(?:[.,][0-9]{0,80})?|[.,][0-9]{1,80})(?:[eE][+-]?[0-9]{1,3})?"
ROUNDED = "Export the table again, and keep ids as text or 64-bit integers in spreadsheets, R and pandas."
_NOT_WHOLE = ", which is not a whole number. Correct it, or remove the row."
_MAYBE_THOUSANDS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_THOUSANDS = re.compile(r"[+-]?[1-9]\d?\d?(?:([.,])\d{3}(?:\1\d{3})+|([' ])\d{3}(?:\2\d{3})*)")
_SPREADSHEET_DIGITS = 15


class DecimalMark:
    """The one rule for 1,000 and 1.000, which could each be one or a thousand.

    Such a number is a decimal if other numbers show that its mark is the decimal mark, as 0,5 does, and none
    has the other mark. Otherwise it is refused.
    """

    def __init__(self, is_point: bool = False) -> None:
        self._proven = {"."} if is_point else set()
        self._seen: set[str] = set()
        self._doubts: dict[str, Error] = {}

    def observe(self, column: Column, texts: pa.Array, codes: np.ndarray | None = None) -> None:
        """Takes in the column's values as `texts`, or as `texts[codes]`."""
        for mark in ".,":
            if not (marked := np.asarray(pc.match_substring(texts, mark).fill_null(False))).any():
                continue
            self._seen.add(mark)
            doubtful = marked & _matches(texts, _MAYBE_THOUSANDS)
            if mark not in self._proven and (marked & ~doubtful & _matches(texts, f"^{NUMBER}$")).any():
                self._proven.add(mark)
            if doubtful.any() and mark not in self._doubts:
                cause = f", where {mark!r} may mark thousands or decimals. Remove it, or add a decimal."
                first = (doubtful if codes is None else doubtful[codes]).argmax()
                self._doubts[mark] = column.error(int(first), cause)

    def check(self) -> None:
        for mark in sorted(self._doubts, key=self._proven.__contains__):
            if mark not in self._proven or len(self._seen) > 1:
                raise self._doubts[mark]


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def are_numbers(texts: pa.Array) -> np.ndarray:
    return _matches(texts, f"^{NUMBER}$")


def with_points(texts: pa.Array) -> np.ndarray:
    """Python strings that `float` and `Decimal` read."""
    return pc.replace_substring(texts, ",", ".").to_numpy(zero_copy_only=False)


def _distinct(column: Column, cause: str) -> tuple[pa.Array, np.ndarray]:
    """The column's distinct values as plain text, and each row's index among them."""
    if column.values.null_count:
        raise column.error(
            pc.index(column.values.is_null(), True).as_py(), ". Fill it in, or remove the row."
        )
    kinds = pa.types.is_string, pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    if not any(is_kind(column.values.type) for is_kind in kinds):
        raise column.error(0, cause)
    distinct = column.values.cast(pa.string()).dictionary_encode()
    texts = pc.replace_substring(pc.utf8_normalize(distinct.dictionary, "NFKC"), "\N{MINUS SIGN}", "-")
    return pc.utf8_trim_whitespace(texts), distinct.indices.to_numpy()


def reals(column: Column) -> np.ndarray:
    """Finite float64 values, by way of text, so a float32 of 0.3 gives 0.3."""
    cause = ", which is not a number. Give plain digits, without a unit."
    if not len(column.values):
        return np.zeros(0)
    texts, codes = _distinct(column, cause)
    if (wrong := ~are_numbers(texts)).any():
        raise column.error(int(wrong[codes].argmax()), cause)
    # Where 1.000 is a thousand, spreadsheets separate columns with neither commas nor spaces.
    mark = DecimalMark(is_point=column.separator in (None, ",", " "))
    mark.observe(column, texts, codes)
    mark.check()
    values = with_points(texts).astype(np.float64)[codes]
    if (wrong := ~np.isfinite(values)).any():
        raise column.error(int(wrong.argmax()), ", which is too large. Correct it.")
    return values


def integers(column: Column) -> np.ndarray:
    """Exact int64 values."""
    values = column.values
    if not len(values):
        return np.zeros(0, np.int64)
    if pa.types.is_floating(values.type) and not values.null_count:
        return _from_floats(column)
    try:  # Arrow would also accept hexadecimal.
        plain = pa.types.is_string(values.type) and pc.all(pc.ascii_is_decimal(values)).as_py()
        if (plain or pa.types.is_integer(values.type)) and not values.null_count:
            return values.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        pass
    texts, codes = _distinct(column, _NOT_WHOLE)
    mark = DecimalMark()
    mark.observe(column, texts, codes)
    mark.check()
    parsed = [_whole_number(text) for text in texts.to_pylist()]
    for code, number in enumerate(parsed):
        if isinstance(number, str):
            raise column.error(int(np.argmax(codes == code)), number)
    return np.array(parsed, np.int64)[codes]


def _from_floats(column: Column) -> np.ndarray:
    values = column.values.to_numpy()
    if (wrong := ~np.isfinite(values) | (values != np.trunc(values))).any():
        raise column.error(int(wrong.argmax()), _NOT_WHOLE)
    if (wrong := np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise column.error(int(wrong.argmax()), f", a float that has been rounded. {ROUNDED}")
    return values.astype(np.int64)


def _whole_number(text: str) -> int | str:
    """The number, or why it is refused."""
    if _THOUSANDS.fullmatch(text):
        text = re.sub("[.,' ]", "", text)
    if not re.fullmatch(NUMBER, text) or (number := Decimal(text.replace(",", "."))) != (
        whole := int(number)
    ):
        return _NOT_WHOLE
    digits_lost = whole != 0 and int(number.as_tuple().exponent) > 0
    if not text.lstrip("+-").isdecimal() and (digits_lost or abs(whole) >= 2**53):
        return f", which has been rounded, as a spreadsheet does. {ROUNDED}"
    return (
        whole if -(2**63) <= whole < 2**63 else ", which does not fit a 64-bit integer. Use smaller numbers."
    )


def rounding_step(ids: np.ndarray) -> np.ndarray:
    """The power of ten that a spreadsheet rounds each id to."""
    limits = 10 ** np.arange(_SPREADSHEET_DIGITS, 19, dtype=np.int64)
    return 10 ** np.searchsorted(limits, ids, "right").astype(np.int64)


def ids(column: Column) -> np.ndarray:
    """Integers that show no sign of having passed through a spreadsheet or a float."""
    values = integers(column)
    if not values.size or values.max() < 10**_SPREADSHEET_DIGITS:
        return values
    sample = np.flatnonzero(values >= 10**_SPREADSHEET_DIGITS)[:1000]
    long = np.unique(values[sample])
    long = long[(long % 10**9 != 0) & (long % 2**32 != 0)]  # Such ids were made up, not rounded.
    for step in (rounding_step(long), np.maximum(np.spacing(long.astype(np.float64)), 1).astype(np.int64)):
        # True ids are all multiples of these steps less than once in a million tables.
        if not (long % step).any() and np.log10(step).sum() >= 6:
            cause = f", and all long ids here have been rounded, as a spreadsheet or a float does. {ROUNDED}"
            raise column.error(int(sample[0]), cause)
    return values
