"""Reads from a model's equations whether a cell is linear until it first fires, which lets it be skipped.

Nothing is declared, so nothing can be declared wrongly. Each operation of `update` is followed as an affine
form in the state and the input, together with a bound on its rounding error. The proof holds if:

- the threshold compares one variable, v, with a constant;
- at most one other, g, moves before the first spike, and it starts at 0 and follows the input alone;
- v and g decay, and no input of either sign ever moves v the other way;
- there is no noise, and v settles below threshold.

It may hold for some cells only. The others are always simulated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.models.stepping import leaves
from bitforbit.brain.models.tracing import TINY, Equations
from bitforbit.core.lanes import Expr

_MIN_HEADROOM = 1e-6  # far above what flushing could add to v
_MAX_SYNAPSE = 1e12  # No input then takes a skipped cell's state to infinity.
_NEAR = 0.5  # of the median headroom. A cell with less would loosen the bound of every cell.

Terms = dict[Any, Any]  # from a variable's index, "synapses", "noise" or "one" to a number, or one a cell


@dataclass(frozen=True, eq=False)
class Linear:
    """An upper bound on how a cell moves until it first fires. It fires no sooner than u reaches 1.

    g = g + strength * input;  u = decay_v * u + gain * g;  g = decay_g * g
    """

    decay_v: float
    gain: float
    decay_g: float
    strength: float
    unbounded: np.ndarray  # the indices of the cells for which it does not hold
    is_silent: bool  # whether no cell fires without input
    g: int  # the variable's index
    safe_g: float  # Without further input, a cell whose g is below this never fires again. -inf if none is.


class _Form(NamedTuple):
    """A value that is within `sum(error * abs(term))` of `sum(exact * term)`."""

    exact: Terms
    error: Terms

    def upper(self, term: Any) -> Any:
        return self.exact.get(term, 0.0) + self.error.get(term, 0.0)

    def is_never_negative(self, term: Any) -> Any:
        return self.exact.get(term, 0.0) >= self.error.get(term, 0.0)


def _sum(a: Terms, b: Terms) -> Terms:
    return {term: a.get(term, 0.0) + b.get(term, 0.0) for term in a | b}


def _times(terms: Terms, factor: Any) -> Terms:
    return {term: value * factor for term, value in terms.items()}


def _rounded(exact: Terms, error: Terms, eps: float) -> _Form:
    size = _sum({term: abs(value) for term, value in exact.items()}, error)
    return _Form(exact, _sum(error, _times(size, eps)))


def _constant(value: Any) -> _Form:
    return _Form({"one": np.asarray(value, np.float64)} if np.any(value) else {}, {})


def _is_flush(step: Expr) -> bool:
    condition, tiny, x = step.operands
    if condition.op != "lt" or tiny.op != "constant" or tiny.value != 0:
        return False
    size, limit = condition.operands
    return size.op == "abs" and size.operands[0] is x and limit.op == "constant" and limit.value <= 2 * TINY


def _followed(step: Expr, *operands: _Form | None) -> _Form | None:
    """None stands for whatever is not affine."""
    if step.op == "constant":
        return _constant(step.value) if step.dtype.kind == "f" else None
    if step.op == "where":
        return operands[2] if _is_flush(step) else None
    forms = [form for form in operands if form is not None]
    if len(forms) < len(operands) or step.op not in ("add", "sub", "mul", "div", "neg"):
        return None
    a, b, eps = forms[0], forms[-1], float(np.finfo(step.dtype).eps)
    if step.op in ("neg", "sub"):
        b = _Form(_times(b.exact, -1), b.error)
    if step.op == "neg" or (step.op in ("add", "sub") and not a.exact):
        return b
    if step.op in ("add", "sub"):
        return _rounded(_sum(a.exact, b.exact), _sum(a.error, b.error), eps) if b.exact else a
    for x, by in [(a, b), (b, a)] if step.op == "mul" else [(a, b)]:
        if by.exact.keys() <= {"one"} and not by.error and (by.exact or step.op == "mul"):
            if not by.exact:
                return by
            factor = by.exact["one"] if step.op == "mul" else 1 / by.exact["one"]
            return _rounded(_times(x.exact, factor), _times(x.error, abs(factor)), eps)
    return None


def _before_firing(
    equations: Equations, v: int, initial: Sequence[np.ndarray], constants: Sequence[np.ndarray], gain: float
) -> dict[int, _Form | None]:
    """The update of each variable that does not stay at 0 until the first spike."""
    eps = float(np.finfo(equations.dtype).eps)
    synapses = _Form({"synapses": gain}, {"synapses": 3 * eps * abs(gain)})
    given = [*map(_constant, constants), synapses, _constant(0), _Form({"noise": 1.0}, {})]
    moving = {v} | {i for i, start in enumerate(initial) if start.any()}
    while True:
        x = [_Form({i: 1.0} if i in moving else {}, {}) for i in range(len(initial))]
        forms = equations.update.render([*x, *given], _followed)
        if not (more := {i for i, form in enumerate(forms) if form is None or form.exact} - moving):
            return {i: forms[i] for i in moving}
        moving |= more


def _value(expr: Expr, equations: Equations, constants: Sequence[np.ndarray]) -> np.ndarray | None:
    """What a literal or a constant holds, or None for anything else."""
    arguments = equations.update.arguments[len(equations.variables) :]
    found = expr.value if expr.op == "constant" else dict(zip(arguments, constants, strict=False)).get(expr)
    return None if found is None else np.asarray(found, np.float64)


@np.errstate(all="ignore")
def linear_of(
    equations: Equations, initial: Sequence[np.ndarray], constants: Sequence[np.ndarray], gain: float
) -> Linear | None:
    """None if the proof holds for no cell."""
    x, (fires,) = equations.update.arguments[: len(initial)], equations.threshold.results
    if fires.op not in ("gt", "ge", "lt", "le"):
        return None
    above, below = fires.operands if fires.op in ("gt", "ge") else fires.operands[::-1]
    if above not in x or (threshold := _value(below, equations, constants)) is None:
        return None
    forms = _before_firing(equations, v := x.index(above), initial, constants, gain)
    g = next((i for i in forms if i != v), -1)
    new_v, new_g = forms[v], forms.get(g, _Form({}, {}))
    if len(forms) > 2 or new_v is None or new_g is None or not new_g.exact.keys() <= {g, "synapses"}:
        return None

    level = np.maximum(initial[v], new_v.exact.get("one", 0.0) / (1 - np.float64(new_v.exact.get(v, 0.0))))
    drift = new_v.error.get("one", 0.0) + new_v.error.get(v, 0.0) * abs(level)
    headroom = threshold - level - drift / (1 - np.float64(new_v.upper(v)))
    conditions = [
        *(new_v.is_never_negative(term) for term in (v, g, "synapses")),
        *(new_g.is_never_negative(term) for term in (g, "synapses")),
        new_v.upper(v) < 1,
        new_g.upper(g) < 1,
        new_v.upper(g) + new_v.upper("synapses") + new_g.upper("synapses") < _MAX_SYNAPSE,
        new_v.error.get("noise", 0.0) + abs(new_v.exact.get("noise", 0.0)) == 0,
        g < 0 or initial[g] == 0,
        headroom >= _MIN_HEADROOM,
    ]
    holds = np.logical_and.reduce(np.broadcast_arrays(*conditions))
    if not holds.any():
        return None
    is_silent = bool(holds.all())
    headroom = np.broadcast_to(headroom, holds.shape)
    holds = holds & (headroom >= _NEAR * np.median(headroom[holds]))

    def most(values: Any) -> float:
        return float(np.broadcast_to(values, holds.shape)[holds].max())

    decay_v, g_to_v, decay_g = most(new_v.upper(v)), most(new_v.upper(g)) or 1.0, most(new_g.upper(g))
    synapse = new_g.upper("synapses")  # Input that reaches only g acts a step later, which changes no peak.
    if "synapses" in new_v.exact:
        synapse = np.maximum(new_v.upper("synapses") / g_to_v, synapse / max(decay_g, TINY))
    # v only rises to threshold while g outweighs the leak, unless a spike changes that.
    is_safe = g >= 0 and holds.all() and _stays_linear(equations, v, g, constants, threshold)
    safe_g = 0.99 * (1 - decay_v) * float(headroom.min()) / g_to_v if is_safe else -np.inf
    return Linear(
        decay_v, g_to_v, decay_g, most(synapse / headroom), np.flatnonzero(~holds), is_silent, g, safe_g
    )


def _stays_linear(
    equations: Equations, v: int, g: int, constants: Sequence[np.ndarray], threshold: np.ndarray
) -> bool:
    """Whether a cell that has fired is below threshold, and follows the same equations."""
    x, reset = equations.update.arguments[: len(equations.variables)], equations.reset.results
    used = leaves([equations.update.results[v], equations.update.results[g]])
    reset_v = _value(reset[v], equations, constants)
    return (
        reset_v is not None
        and bool((reset_v < threshold).all())
        and used & set(x) <= {x[v], x[g]}
        and (reset[g] is x[g] or (reset[g].op == "constant" and reset[g].value == 0))
    )
