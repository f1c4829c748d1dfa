"""Seeded random NumPy programs: views, overlapping assignments and mixed types.

Each statement is tried under NumPy and kept only if NumPy defines its bits.
"""

import math
import random
import warnings

import numpy as np
from fuse.comparing import moved

DTYPES = ["float64"] * 5 + ["float32"] * 3 + ["int64", "int32", "float16", "uint8", "int16", "bool", "uint64"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 19, 33, 40, 70]


def data(rng, shape, dtype):
    values = rng.standard_normal(shape) * 4
    return np.asarray(values > 0 if dtype == "bool" else abs(values) if dtype[0] == "u" else values).astype(
        dtype
    )


class Writer:
    def __init__(self, seed, statements, sizes=SIZES):
        self.random, rng = random.Random(seed), np.random.default_rng(seed)
        pick = self.random.choice
        self.shape = tuple(pick(sizes) for _ in range(pick([1, 2, 2, 2, 3, 3])))
        while math.prod(self.shape) > 40 * max(sizes) ** 1.5:
            self.shape = self.shape[1:]
        self.arguments = []
        for _ in range(self.random.randint(2, 4)):
            self.arguments.append(self._argument(rng))
        self.arguments += [pick([0.5, -1.25, 3.0]), pick([1, 2, 3])]
        self.names = [f"a{number}" for number in range(len(self.arguments) - 2)]
        self.parameters = [*self.names, "dt", "n"]
        self.lines = []
        self._replay()
        while len(self.lines) < statements:
            self._try()
        returned = self.random.sample(self.names, min(len(self.names), self.random.randint(0, 3)))
        returned += [self.names[-1]]
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(returned)},"])
        self.source = f"def program({', '.join(self.parameters)}):\n{body}"

    def function(self):
        scope = {"np": np, "__name__": "generated"}
        exec(compile(self.source, "generated.py", "exec"), scope)
        return scope["program"]

    def _argument(self, rng):
        roll, dtype, shape = self.random.random(), self.random.choice(DTYPES), self.shape
        if roll < 0.12 and self.arguments:  # It shares memory with another.
            other = self.random.choice(self.arguments)
            return self.random.choice([other, other[...], other[::-1], other[1:], other.T])
        if roll < 0.25:
            return data(rng, shape[::-1], dtype).T
        if roll < 0.4:
            return data(rng, (*shape, 3), dtype)[..., 1]
        if roll < 0.5:
            return data(rng, [size + 2 for size in shape], dtype)[(slice(-2, 0, -1),) * len(shape)]
        return data(rng, shape, dtype)

    def _replay(self):
        self.scope = {"np": np, **dict(zip(self.parameters, moved(self.arguments, "cpu")[0], strict=True))}
        with np.errstate(all="ignore"):
            exec("\n".join(self.lines), self.scope)

    def _try(self):
        line = None
        try:
            with warnings.catch_warnings(), np.errstate(invalid="raise", over="raise", divide="ignore"):
                warnings.simplefilter("error")
                line, name = self._statement()
                exec(line, self.scope)
                if name and not 0 < np.size(self.scope[name]) < 200_000:
                    raise ValueError
        except (ValueError, TypeError, IndexError, OverflowError, FloatingPointError, Warning):
            if line:
                self._replay()
            return
        self.lines.append(line)
        self.names += [name] if name else []

    def _value(self, text):
        return np.asarray(eval(text, self.scope))

    def _name(self):
        return self.random.choice(self.names + self.names[-3:])

    def _slice(self, size, length=None):
        pick = self.random.choice
        if length is None:
            length = pick([size, size, size - 1, size - 2, size // 2, self.random.randint(0, size)])
            length = max(length, self.random.random() < 0.9)
        steps = [step for step in (1, 1, 1, 1, 1, -1, 2, -2, 3, 5) if (length - 1) * abs(step) < size]
        step = pick(steps)
        reach = (length - 1) * abs(step)
        low = self.random.randint(0, size - 1 - reach)
        return (
            f"{low}:{low + reach + 1}:{step}"
            if step > 0
            else f"{low + reach}:{low - 1 if low else ''}:{step}"
        )

    def _view(self, name=None):
        name, pick = name or self._name(), self.random.choice
        shape, roll = self._value(name).shape, self.random.random()
        if roll < 0.1 or not shape:
            return name
        if roll < 0.2:
            return f"{name}.transpose({self.random.sample(range(len(shape)), len(shape))})"
        if roll < 0.3:
            first = pick([size for size in range(1, 9) if math.prod(shape) % size == 0])
            return (
                f"{name}.reshape({pick([(-1,), (first, -1), (-1, first), shape[::-1], (*shape[:-2], -1)])})"
            )
        items = [
            str(self.random.randrange(-size, size)) if self.random.random() < 0.2 else self._slice(size)
            for size in shape
        ]
        items = pick([items, items, items[:1], ["...", items[-1]], [*items, "None"], ["None", *items]])
        return f"{name}[{', '.join(items)}]"

    def _fitting(self, shape):
        """An array that broadcasts to the shape."""
        for _ in range(8):
            name = self._name() + self.random.choice(["", "", "", ".T"])
            have = self._value(name).shape
            wanted = [
                1 if self.random.random() < 0.08 else size for size in shape[max(len(shape) - len(have), 0) :]
            ]
            spare = len(have) - len(wanted)
            if have and all(size <= most for size, most in zip(wanted, have[spare:], strict=True)):
                items = [str(self.random.randrange(size)) for size in have[:spare]]
                return f"{name}[{', '.join([*items, *map(self._slice, have[spare:], wanted)])}]"
        return f"np.arange({math.prod(shape)}).reshape({shape})"

    def _expression(self, shape, depth=2):
        pick, roll = self.random.choice, self.random.random()
        if not depth or roll < 0.15:
            return self._fitting(shape)
        a, b = self._expression(shape, depth - 1), self._expression(shape, depth - 1)
        number = pick(["dt", "n", "2", "0.1", "(dt / 3)", "np.float32(1.5)", "-3", "True"])
        if roll < 0.7:
            left, right = pick([(a, b), (a, b), (a, number), (number, a)])
            return f"({left} {pick([*'++--**/', '>', '<=', '==', '//', '%', '&'])} {right})"
        return pick([
            f"np.where({a} > {number}, {b}, {pick([number, a])})", f"np.sqrt(abs({a}))", f"({a}) ** 2",
            f"(-{a})",
            f"({a}).astype(np.{pick(['float32', 'float64', 'float16', 'bool_'])})", f"np.floor({a})",
            f"np.maximum({a}, 0.75)", f"np.clip({a}, -1.5, 2.5)",
            f"np.roll({a}, {pick([1, -1, 2, 5])}, {pick([0, -1])})",
        ])  # fmt: skip

    def _statement(self):
        pick, roll, new = self.random.choice, self.random.random(), f"t{len(self.lines)}"
        target = self._view()
        shape, dtype = self._value(target).shape, self._value(target).dtype
        if roll < 0.45:
            value = pick([self._expression(shape)] * 5 + ["dt", "0", "n"])
            if (
                self._value(value).dtype.kind == "f" and dtype.kind in "iu"
            ):  # Out of range, NumPy's is undefined.
                value = f"np.clip(np.nan_to_num({value}), 0, 100)"
            if not isinstance(eval(target, self.scope), np.ndarray):
                return (f"{target} = {value}", None) if "[" in target else (f"{new} = {target} * 2", new)
            # NumPy copies a reversed or strided overlap of one axis wrongly in some versions.
            return pick(
                [
                    f"{target}[...] = np.copy({value})",
                    f"{target}[...] {pick('+-*')}= {value}",
                    f"np.add({value}, n, out={target})",
                ]
            ), None
        if roll < 0.5 and self._value(mask := f"{self._expression(shape)} > 1").size:
            return f"{target}[{mask}] {pick(['=', '=', '+='])} {pick(['n', '0'])}", None
        if roll < 0.6:
            return f"{new} = {target}", new
        if roll < 0.8:
            return f"{new} = {self._expression(shape)}", new
        axis, other = self.random.randrange(max(len(shape), 1)), self._expression(shape, 1)
        widths = [(pick([0, 1, 2]), pick([0, 1, 3])) for _ in shape]
        whole = f"({target} > 0)" if dtype.kind == "f" else target
        return f"{new} = " + pick([
            f"{target}.copy()", f"np.zeros_like({target})", f"np.concatenate([{target}, {other}], {axis})",
            f"np.stack([{target}, {other}], {pick([0, -1, axis])})", f"np.diff({target}, axis={axis})",
            f"np.pad({target}, {widths}, '{pick(['constant', 'edge', 'wrap', 'reflect', 'symmetric'])}')",
            f"{whole}.sum({pick([axis, None])}, keepdims={pick([True, False])})",
            f"np.any({target} > 3, {axis})",
            f"abs({target}).{pick(['min', 'max'])}({pick([axis, None])})",
            f"np.ones({shape}, np.{dtype.name})",
        ]), new  # fmt: skip
