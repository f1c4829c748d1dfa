"""Derives the coefficients and constants of `lanes.functions`: python tools/fit_functions.py

It rewrites coefficients.py, and any change there changes the bits of users' results.
"""

import itertools
import sys
import textwrap
from pathlib import Path

from mpmath import mp, mpf

TARGET = Path(__file__).parents[1] / "src/bitforbit/core/lanes/functions/coefficients.py"
PRECISIONS = 24, 53
mp.prec = 320


def rounded(value, bits):
    with mp.workprec(bits):
        return +value


def parts(value, *lengths):
    """Numbers of so many bits each, whose sum is nearest to the value."""
    pieces = []
    for bits in lengths:
        pieces.append(rounded(value - sum(pieces), bits))
    return pieces


def errors(coefficients, samples):
    return [weight * (mp.polyval(coefficients[::-1], x) - y) for x, y, weight in samples]


def remez(samples, count):
    """The polynomial whose worst weighted error on the samples is least."""
    chosen = [(2 * i + 1) * len(samples) // (2 * count + 2) for i in range(count + 1)]
    for _ in range(40):
        reference = [samples[i] for i in chosen]
        rows = [[x**k for k in range(count)] + [(-1) ** i / w] for i, (x, _, w) in enumerate(reference)]
        *coefficients, level = mp.lu_solve(rows, [y for _, y, _ in reference])
        error = errors(coefficients, samples)
        if max(map(abs, error)) < 1.01 * abs(level):
            return coefficients
        runs = itertools.groupby(enumerate(error), lambda point: point[1] > 0)
        chosen = [max(run, key=lambda point: abs(point[1]))[0] for _, run in runs]
        while len(chosen) > count + 1:
            chosen.pop(0 if abs(error[chosen[0]]) < abs(error[chosen[-1]]) else -1)
    raise ArithmeticError("the exchange does not settle")


def fit(function, weight, low, high, count, bits, paired):
    """Rounds the coefficients from the lowest up; the higher ones make up for each by least squares."""
    nodes = [(low + high + (low - high) * mp.cospi((i + 0.5) / mpf(400))) / 2 for i in range(400)]
    samples = [(x, function(x), abs(weight(x))) for x in nodes]
    exact = remez(samples, count)
    moments = [mp.fsum(w * w * x**k for x, _, w in samples) for k in range(2 * count)]
    highs, lows = [], []
    for k in range(count):
        pieces = parts(exact[k], *[bits] * (2 if k < paired else 1))
        lost, exact[k] = exact[k] - sum(pieces), sum(pieces)
        highs += pieces[:1]
        lows += pieces[1:]
        if rest := range(k + 1, count):
            gram = [[moments[i + j] for j in rest] for i in rest]
            for i, change in zip(rest, mp.lu_solve(gram, [lost * moments[i + k] for i in rest]), strict=True):
                exact[i] += change
    return highs, lows, max(map(abs, errors(exact, samples)))


def polynomials(bits):
    """Name: what is approximated, what an error in it weighs, the interval, and the number of terms."""
    exp, log, sqrt, ln2 = mp.exp, mp.log, mp.sqrt, mp.ln2

    def either(single, double):
        return single if bits == 24 else double

    def of_square(function):
        return lambda z: function(sqrt(z))

    def odd(function, end, count):
        """function(x) = x + x^3 P(x^2)"""
        return (
            of_square(lambda x: (function(x) - x) / x**3),
            of_square(lambda x: x**3 / function(x)),
            (0, end**2),
            count,
        )

    def log_of_ratio(s):
        return 2 * mp.atanh(s / 2)

    def erfc_at(t):
        a = 3.5 * (1 + t) / (1 - t)
        return (1 + 2 * a) * exp(a * a) * mp.erfc(a)

    def erf_gap(t):
        return mp.erfc(0.875 + t)

    reduced = 0.5001 * ln2  # The multiple of ln 2 comes from a rounded product.
    ratio = 2.0001 * (sqrt(2) - 1) / (sqrt(2) + 1)
    quarter = mp.pi / 4 * either(1.01, 1.00001)
    last_erf, last_erfc = either(4, 6), either(10.5, 27.5)
    mantissas = -0.293, 0.4143
    targets = {
        "exp": (
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / exp(r),
            (-reduced, reduced),
            either(5, 10),
        ),
        "exp2": (lambda r: mp.expm1(r * ln2) / r, lambda r: r / 2**r, (-0.5, 0.5), either(6, 11)),
        "exp_tail": (
            lambda r: (mp.expm1(r) - r - r**2 / 2) / r**3,
            lambda r: r**3 / mp.expm1(r),
            (-reduced, reduced),
            either(5, 10),
        ),
        "coth": (
            of_square(lambda r: (r * mp.coth(r) - 1) / r**2),
            lambda z: z,
            (0, reduced**2 / 4),
            either(2, 5),
        ),
        "log": odd(log_of_ratio, ratio, either(3, 7)),
        "log_tail": (
            of_square(lambda s: (log_of_ratio(s) - s - s**3 / 12) / s**5),
            lambda z: z**2,
            (0, ratio**2),
            either(3, 8),
        ),
        "erf": (
            of_square(lambda x: mp.erf(x) / x - 1),
            of_square(lambda x: x / mp.erf(x)),
            (0, 0.875**2),
            either(6, 12),
        ),
        "erf_gap": (
            lambda t: log(erf_gap(t) * 4),
            lambda t: erf_gap(t) + mpf(2) ** -bits,
            (0, last_erf - 0.875),
            either(7, 19),
        ),
        "erfc": (
            erfc_at,
            lambda t: 1 / erfc_at(t),
            (-0.75, (last_erfc - 3.5) / (last_erfc + 3.5)),
            either(10, 22),
        ),
        "sin": odd(mp.sin, quarter, either(3, 6)),
        "cos": (
            of_square(lambda x: (mp.cos(x) - 1 + x**2 / 2) / x**4),
            of_square(lambda x: x**4 / mp.cos(x)),
            (0, quarter**2),
            either(3, 6),
        ),
        "arcsin": odd(mp.asin, 0.5, either(5, 13)),
        "arctan": odd(mp.atan, 0.4143, either(5, 11)),
        "inverse_cbrt": (lambda f: 1 / mp.cbrt(1 + f), lambda f: mp.cbrt(1 + f), mantissas, either(5, 6)),
    }
    if bits == 24:
        targets["log1p"] = lambda f: (log(1 + f) - f) / f**2, lambda f: f**2 / log(1 + f), mantissas, 8
    return targets


def table(bits):
    constants = {
        "ln2": parts(mp.ln2, bits, bits),
        "short_ln2": parts(mp.ln2, bits - (8 if bits == 24 else 11), bits),  # Exact times any exponent.
        "log2_e": parts(1 / mp.ln2, bits, bits),
        "log10_e": parts(1 / mp.ln10, bits, bits),
        "half_pi": parts(mp.pi / 2, bits, bits, bits),
        "twelfth": parts(1 / mpf(12), bits, bits),
    }
    for name, (function, weight, (low, high), count) in polynomials(bits).items():
        paired = 3 if name == "erfc" else 0
        constants[name], lows, error = fit(function, weight, mpf(low), mpf(high), count, bits, paired)
        if lows:
            constants[f"{name}_lows"] = lows
        sys.stdout.write(
            f"{name:14}{count:3} terms of {bits} bits: error {mp.nstr(error * 2**bits, 2)} / 2^{bits}\n"
        )
    return constants


def wrapped(words, indent):
    return textwrap.fill(", ".join(words) + ",", 110, initial_indent=indent, subsequent_indent=indent)


def source():
    lines = [
        '"""Written by tools/fit_functions.py. Polynomials start at the lowest term; constants are sums."""',
        "",
        "# fmt: off",
    ]
    for name, bits in zip(("FLOAT32", "FLOAT64"), PRECISIONS, strict=True):
        lines.append(f"{name}: dict[str, tuple[float, ...]] = {{")
        for key, values in table(bits).items():
            words = [repr(float(value)) for value in values]
            whole = f'    "{key}": ({", ".join(words)}),'
            lines += [whole] if len(whole) <= 110 else [f'    "{key}": (', wrapped(words, " " * 8), "    ),"]
        lines += ["}", ""]
    with mp.workprec(1400):
        words = [f"{int(mp.ldexp(2 / mp.pi, 64 * i)) % 2**64:#018x}" for i in range(20)]
    lines += [
        "# 2 / pi in base 2^64, from its whole part on.",
        "TWO_OVER_PI = (",
        wrapped(words, " " * 4),
        ")",
    ]
    return "\n".join([*lines, "# fmt: on", ""])


if __name__ == "__main__":
    TARGET.write_text(source())
