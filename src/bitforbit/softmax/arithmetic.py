"""Every rounding that reaches a result: the element-wise arithmetic, and the order of the sums.

A row is cut into tiles. An operation takes up to three phases over them:

1. Sums of its `terms`.
2. Weights, which are exp(x - maximum). A tile subtracts its own maximum, so it waits for no other tile. Each
   tile's sum is then rescaled to the row's maximum, as in online softmax. For the entropy, so is its moment:
   the sum of each weight times x - maximum.
3. Results, from a few `constants` of the row.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, Program, fma, functions, halves, where
from bitforbit.core.lanes.functions.formats import at_least, at_most, bits, format_of, polynomial

TILE = 1024
# A tile's reduction tree: each level adds the pairs whose positions differ by one of these. The first four
# lie within a GPU thread that loads 16 bytes at a time, and the first two save a CPU most of its shuffles.
DISTANCES = (512, 256, 1, 2, 128, 64, 32, 16, 8, 4)
# Tile t is added to float64 accumulator t % ACCUMULATORS. The accumulators are rounded and added pairwise.
ACCUMULATORS = 32

MIN_TEMPERATURE, MAX_TEMPERATURE = 2.0**-100, 2.0**100  # Between these, none of `scales` overflows.
EPSILON = 1e-5
NONE_IGNORED = 1 - 2**63  # Stands for no `ignore_index`. The lowest integer would not do: NaN converts to it.
CONSTANTS = 6  # The most that an operation has.
_FAR_BELOW = -2048  # e to this power is 0 in every type.

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
COMPUTED_IN: dict[np.dtype, np.dtype] = {FLOAT64: FLOAT64, **dict.fromkeys([FLOAT32, *halves.TYPES], FLOAT32)}

# (2^r - 1) / r for |r| <= 1/2, by the Remez algorithm: one term fewer than core's, with an error of 1e-7.
_SHORT_EXP2 = (
    0.6931470036506653,
    0.24022242426872253,
    0.05550701171159744,
    0.009671496227383614,
    0.0013273890363052487,
)


class Row(NamedTuple):
    """What is known of a row after its reductions."""

    inverse: Expr  # of the temperature
    width: Expr
    sums: tuple[Expr, ...]
    maximum: Expr
    total: Expr  # of the weights
    moment: Expr
    upstream: Expr  # The gradient of the row's one result.
    entropy_upstream: Expr  # That of the entropy beside it.


class Element(NamedTuple):
    """What is known of one element when its result is computed."""

    x: Expr
    g: Expr  # The incoming gradient, in a backward operation.
    weight: Expr  # exp(x - the tile's maximum)
    tile_scale: Expr  # exp(the tile's maximum - the row's)
    chosen: Expr  # Whether it is at the row's token.


@dataclass(frozen=True, eq=False)
class Operation:
    """A forward or backward function of rows, as expressions for each phase."""

    name: str
    constants: Callable[[Row], tuple[Expr, ...]]
    result: Callable[..., Expr | tuple[Expr, Expr]]  # of an Element and the constants
    terms: Callable[[Expr, Expr], tuple[Expr, ...]] | None = None  # They are 0 where x and g are.
    exponential: bool = True
    per_row: bool = False  # One result a row: that of the element at its token, if it has one.
    arrays: int = 1  # 2 if it reads g as well as x.
    tokens: bool = False
    upstream: bool = False  # It reads a gradient for each row.
    rms: bool = False  # The first sum is of squares, and their root mean multiplies the temperature.
    allows_infinity: bool = False  # +inf is a value like any other, and does not turn the row to NaN.
    moment: bool = False
    entropies: bool = False  # It writes each row's entropy as a second result, or reads the gradient of that.

    @property
    def backward(self) -> bool:
        return self.upstream or self.arrays == 2

    @property
    def phases(self) -> int:
        return (self.terms is not None) + self.exponential + 1


def _exponential(shift: Expr, log2_scale: Expr | float) -> Expr:
    """2^(shift * log2_scale). It is exactly 0 at the cutoff, and exactly 1 for a shift of 0."""
    form = format_of(shift)
    offset = form.rounder + form.bias
    rounded = fma(shift, log2_scale, offset)
    remainder = fma(shift, log2_scale, offset - rounded)
    series = polynomial(remainder, (1, *(form.table["exp2"] if form.wide else _SHORT_EXP2)))
    return series * (bits(rounded) << form.fraction).view(shift.dtype)


def _cutoff(x: Expr) -> float:
    """The x at which the exponent field of e^x is zero."""
    return -format_of(x).bias * format_of(x).table["ln2"][0]


def _log2_e(x: Expr) -> float:
    return format_of(x).table["log2_e"][0]


def _exp(x: Expr) -> Expr:
    return _exponential(at_least(x, _cutoff(x)), _log2_e(x))


def _mean_square(width: Expr, squares: Expr) -> Expr:
    return squares / width + EPSILON


def _probability(element: Element, reciprocal: Expr) -> Expr:
    return element.weight * (element.tile_scale * reciprocal)


def _reciprocal(row: Row) -> tuple[Expr, ...]:
    return (1 / row.total,)


def _logarithm(row: Row) -> tuple[Expr, ...]:
    return row.maximum, row.inverse, -functions.log(row.total)


def _log_probability(element: Element, maximum: Expr, inverse: Expr, offset: Expr) -> Expr:
    return fma(element.x - maximum, inverse, offset)


def _row_constant(element: Element, constant: Expr) -> Expr:
    return constant


def _mean_exponent(row: Row) -> Expr:
    """The mean of (x - maximum) / temperature under the row's probabilities. No term of it is positive."""
    return row.moment / row.total * row.inverse


def _entropy(row: Row) -> Expr:
    return functions.log(row.total) - _mean_exponent(row)


SOFTMAX = Operation("softmax", _reciprocal, _probability)
RMS_SOFTMAX = Operation("rms_softmax", _reciprocal, _probability, lambda x, g: (x * x,), rms=True)
LOG_SOFTMAX = Operation("log_softmax", _logarithm, _log_probability)
TOKEN_LOGPROBS = Operation("token_logprobs", _logarithm, _log_probability, per_row=True, tokens=True)
LOGSUMEXP = Operation(
    "logsumexp",
    lambda row: (fma(row.maximum, row.inverse, functions.log(row.total)),),
    _row_constant,
    per_row=True,
    allows_infinity=True,
)
ENTROPY = Operation("entropy", lambda row: (_entropy(row),), _row_constant, per_row=True, moment=True)
TOKEN_LOGPROBS_ENTROPY = replace(
    TOKEN_LOGPROBS,
    name="token_logprobs_entropy",
    constants=lambda row: (_entropy(row), *_logarithm(row)),
    result=lambda element, entropy, *constants: (_log_probability(element, *constants), entropy),
    moment=True,
    entropies=True,
)


def _backward(
    name: str, constants: Callable, result: Callable, terms: Callable, **options: bool
) -> Operation:
    return Operation(name, constants, result, terms, exponential=False, arrays=2, **options)


def _sum_and_inverse(row: Row) -> tuple[Expr, ...]:
    return row.sums[0], row.inverse


def _reciprocal_and_factor(row: Row) -> tuple[Expr, ...]:
    return 1 / row.total, row.upstream * row.inverse


def _token_gradient(element: Element, reciprocal: Expr, factor: Expr) -> Expr:
    return (where(element.chosen, factor.alike(1), 0) - _probability(element, reciprocal)) * factor


def _exponent_constants(row: Row) -> tuple[Expr, ...]:
    return row.maximum, row.inverse, _mean_exponent(row)


def _entropy_gradient(
    element: Element, reciprocal: Expr, factor: Expr, maximum: Expr, inverse: Expr, mean: Expr
) -> Expr:
    """-p (log p + entropy). The clamp keeps a masked logit from counting as 0 times infinity."""
    exponent = at_least((element.x - maximum) * inverse, _FAR_BELOW)
    return _probability(element, reciprocal) * (mean - exponent) * factor


def _both_gradients(element: Element, reciprocal: Expr, factor: Expr, second: Expr, *constants: Expr) -> Expr:
    """An entropy that is only logged changes no bit of the gradient, not even the sign of a zero."""
    first = _token_gradient(element, reciprocal, factor)
    return where(second.equals(0), first, first + _entropy_gradient(element, reciprocal, second, *constants))


def _squares_and_products(x: Expr, g: Expr) -> tuple[Expr, ...]:
    """A masked logit has no gradient, and must not count as 0 times infinity."""
    return x * x, where(g.equals(0), 0, x * g)


def _rms_constants(row: Row) -> tuple[Expr, ...]:
    mean_square = _mean_square(row.width, row.sums[0])
    return -(row.sums[1] / row.width / mean_square), 1 / lanes.sqrt(mean_square)


def _temperature_gradient(row: Row) -> tuple[Expr, ...]:
    return (-(row.sums[1] * row.inverse),)


# In these two, x is the forward result.
SOFTMAX_BACKWARD = _backward(
    "softmax_backward",
    _sum_and_inverse,
    lambda element, mean, inverse: element.x * (element.g - mean) * inverse,
    lambda x, g: (x * g,),
)
LOG_SOFTMAX_BACKWARD = _backward(
    "log_softmax_backward",
    _sum_and_inverse,
    lambda element, total, inverse: fma(_exp(element.x), -total, element.g) * inverse,
    lambda x, g: (g,),
)
LOGSUMEXP_BACKWARD = Operation(
    "logsumexp_backward",
    _reciprocal_and_factor,
    lambda element, reciprocal, factor: _probability(element, reciprocal) * factor,
    upstream=True,
)
TOKEN_LOGPROBS_BACKWARD = Operation(
    "token_logprobs_backward", _reciprocal_and_factor, _token_gradient, tokens=True, upstream=True
)
ENTROPY_BACKWARD = Operation(
    "entropy_backward",
    lambda row: (*_reciprocal_and_factor(row), *_exponent_constants(row)),
    _entropy_gradient,
    upstream=True,
    moment=True,
)
TOKEN_LOGPROBS_ENTROPY_BACKWARD = Operation(
    "token_logprobs_entropy_backward",
    lambda row: (*_reciprocal_and_factor(row), row.entropy_upstream * row.inverse, *_exponent_constants(row)),
    _both_gradients,
    tokens=True,
    upstream=True,
    moment=True,
    entropies=True,
)
# In these three, g is the gradient of what the temperature divides: x, or x over its root mean square.
RMS_BACKWARD = _backward(
    "rms_backward",
    _rms_constants,
    lambda element, correction, scale: fma(element.x, correction, element.g) * scale,
    _squares_and_products,
)
TEMPERATURE_BACKWARD = _backward(
    "temperature_backward", _temperature_gradient, _row_constant, _squares_and_products, per_row=True
)
RMS_TEMPERATURE_BACKWARD = replace(TEMPERATURE_BACKWARD, name="rms_temperature_backward", rms=True)

OPERATIONS = {value.name: value for value in list(globals().values()) if isinstance(value, Operation)}


class Programs(NamedTuple):
    """An operation in one type. Each program has the same parameters and results for every operation."""

    terms: Program
    scales: Program  # From the temperature: its inverse, that times log2(e), and the cutoff.
    shift: Program  # x - maximum. The caller clamps it at the cutoff, for which GPUs have one instruction.
    exponentiate: Program
    constants: Program
    result: Program  # And the entropy beside it.
    sums: int  # How many of the two terms count.
    weighted: bool  # Whether the result needs the element's weight.

    @property
    def all(self) -> tuple[Program, ...]:
        return self.terms, self.scales, self.shift, self.exponentiate, self.constants, self.result


@functools.cache
def programs(operation: Operation, real: np.dtype) -> Programs:
    zero = lanes.constant(0, real)

    def padded(values: tuple[Expr, ...], count: int) -> tuple[Expr, ...]:
        return values + (zero,) * (count - len(values))

    def terms(x: Expr, g: Expr) -> tuple[Expr, ...]:
        return padded(operation.terms(x, g) if operation.terms else (), 2)

    def scales(temperature: Expr, width: Expr, squares: Expr) -> tuple[Expr, ...]:
        if operation.rms:
            temperature = temperature * lanes.sqrt(_mean_square(width, squares))
        # The product with a root mean square may leave the range that callers keep to.
        upper = MAX_TEMPERATURE * 2.0 ** (512 if real == FLOAT64 else 16)
        usable = (temperature >= MIN_TEMPERATURE / 2**16) & (temperature <= upper)
        temperature = where(usable, temperature, math.nan)
        inverse = 1 / temperature
        return inverse, inverse * _log2_e(zero), temperature * _cutoff(zero)

    def shift(x: Expr, maximum: Expr) -> Expr:
        if operation.allows_infinity:
            return at_most(x - at_most(maximum, float(np.finfo(real).max)), 0)
        return x - maximum

    def exponentiate(clamped: Expr, log2_scale: Expr) -> Expr:
        return _exponential(clamped, log2_scale)

    def constants(first: Expr, second: Expr, moment: Expr, **row: Expr) -> tuple[Expr, ...]:
        # Adding 0 turns a sum of -0 into +0, as padding does, which only some launches have.
        return padded(
            operation.constants(Row(sums=(first + 0, second + 0), moment=moment + 0, **row)), CONSTANTS
        )

    def result(k: tuple[Expr, ...], ignored: Expr, **element: Expr) -> tuple[Expr, ...]:
        used = len(operation.constants(Row(zero, zero, (zero, zero), zero, zero, zero, zero, zero)))
        found = operation.result(Element(**element), *k[:used])
        results = found if isinstance(found, tuple) else (found,)
        return padded(tuple(where(ignored, 0, value) if operation.tokens else value for value in results), 2)

    def traced(function: Callable, names: str) -> Program:
        others = {"chosen": np.bool_, "ignored": np.bool_, "k": (real, CONSTANTS)}
        return lanes.trace(function, **{name: others.get(name, real) for name in names.split()})

    result_program = traced(result, "x g weight tile_scale chosen ignored k")
    return Programs(
        traced(terms, "x g"),
        traced(scales, "temperature width squares"),
        traced(shift, "x maximum"),
        traced(exponentiate, "clamped log2_scale"),
        traced(constants, "inverse width first second maximum total moment upstream entropy_upstream"),
        result_program,
        len(operation.terms(zero, zero)) if operation.terms else 0,
        result_program.parameters["weight"] in lanes.steps_of(result_program.results),
    )


@functools.cache
def conversions(half: np.dtype) -> tuple[Program, Program]:
    """Conversions from a half type's bits to float32 and back, for processors without such instructions."""

    def widen(word: Expr) -> Expr:
        return halves.unpack(word, half)

    def narrow(value: Expr) -> Expr:
        return halves.pack(halves.rounded(value, half), half)

    return lanes.trace(widen, word=np.uint32), lanes.trace(narrow, value=np.float32)
