"""A seeded generator of programs that keep state in every way that Python has, and a record of that state."""

import collections
import random
import types

import numpy as np

from bitforbit.core.arrays import NUMPY
from bitforbit.fuse.runtime import executor
from bitforbit.fuse.tracer.guard_code import MISS

PRELUDE = """
import collections, contextlib, copy, dataclasses, enum, functools, math, types, typing
import numpy as np
def fresh(k): return np.arange(4.0) * k - 1
G, GAIN, COUNT, LOG, RECENT = fresh(1), 2.0, 0, [], collections.deque([fresh(2)], 2)
TABLE, PAIR, RNG = {"a": fresh(3), "k": 0.5}, [fresh(4), G[::-1]], np.random.default_rng(1)
ROWS, WHERE = np.outer(fresh(1), fresh(2)), np.array([0, 3, 1, 1])
clock = types.ModuleType("clock")
exec("t = 0.0\\nfield = None\\ndef advance(dt):\\n    global t\\n    t += dt", vars(clock))
clock.field = fresh(5)
class Law(enum.Enum):
    LINEAR, SQUARE = 1, 2
    def of(self, x): return GAIN * x if self is Law.LINEAR else x * x * 0.125
class Point(typing.NamedTuple):
    p: object
    q: float
    def moved(self): return self.p + self.q * GAIN
@dataclasses.dataclass(frozen=True)
class Frozen:
    p: object
    def __post_init__(self): object.__setattr__(self, "twice", self.p * GAIN)
class Slots:
    __slots__ = ("p",)
    def __init__(self, p): self.p = p
class Vector:
    def __init__(self, p): self.p = p
    def __add__(self, other): return Vector(self.p + other.p + G)
    def __rmul__(self, k): return Vector(k * self.p)
    def __bool__(self): return bool(G[0] > 0)
    def __iter__(self): yield from (self.p, G)
    def __str__(self): return str(G[1])
class Attributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
class Base:
    def rate(self): return self.u * type(self).gamma
class State(Base):
    gamma, shared = 0.5, fresh(6)
    def __init__(self, k): self.u, self.v, self.t, self._w = fresh(k), fresh(-k), 0.0, fresh(7)
    def rate(self): return super().rate() - self.t
    @property
    def w(self): return self._w
    @w.setter
    def w(self, value): self._w = value * 0.5
    @functools.cached_property
    def start(self): return self.u.copy()
    def __call__(self, x): return x - self.v
    def __enter__(self): self.v += 1
    def __exit__(self, *raised): self.v *= 0.5
SLOTS, ATTRIBUTES, SPACE = Slots(fresh(8)), Attributes(p=fresh(9)), types.SimpleNamespace(p=fresh(2), k=1.5)
@functools.lru_cache
def buffer(n): return np.zeros(n)
def twice(x, by=2.0, *, into=fresh(3)):
    into += 1
    return x * by + into
def halves(x):
    yield x * 0.5
    x[0] += 1
    yield x * 0.25
def make(jit):
    cell, total = fresh(10), 0.0
    def peek(): return cell, total
    def step(x, y, s, r, dt, n, law):
        global G, COUNT
        nonlocal cell, total
        a, b = x + 1, np.zeros(4)
{body}
        return {result}
    return jit(step), peek
"""
# Styles that a rehearsal can prove plain come first in each list, up to the None.
PLACES = [
    "a", "b", "s.u", "s.v", "r.u", "r.v", "s.w", "SLOTS.p", "SPACE.p", "TABLE['a']", "G", "cell", None,
    "PAIR[0]", "PAIR[1]", "State.shared", "clock.field", "ATTRIBUTES.p", "RECENT[-1]", "vars(s)['u']",
]  # fmt: skip
ARRAYS = [
    "x", "y", "G", "cell", "PAIR[1]", "s.shared", "clock.field", "{P}", "{P}", "{P}", "{A} + {A}",
    "{A} * {N}", "{N} - {A}", "({A})[::-1]", "np.where({A} > {N}, {A}, {N})", "np.roll({A}, n)",
    "({A}).copy()", "law.of({A})", "s.rate()", "r({A})", "twice({A})", "Point({A}, {N}).moved()",
    "Frozen({A}).twice", "sum(halves({A}))", "({N} * Vector({A}) + Vector({A})).p", "sum(Vector({A}))",
    "({A} if {C} else {A})", "np.full(4, {N})", "np.array([k * {N} for k in range(4)])", "{A} - ({A}).sum()",
    "({A})[n] * {A}", "ROWS[n]", "ROWS[WHERE[0]]", "ROWS[:, WHERE[1]]", "({A})[WHERE]", None, "buffer(4)",
    "s.start", "RNG.integers(0, 9, 4) * 1.0", "copy.copy(s).u", "copy.deepcopy(r).v",
    "np.array(({A}).tolist())", "{A} * len(({A})[x > 0])", "dataclasses.replace(Frozen(y), p={A}).twice",
]  # fmt: skip
NUMBERS = [
    "dt", "GAIN", "s.t", "r.t", "0.25", "TABLE['k']", "type(s).gamma", "SPACE.k", "clock.t", "COUNT", "total",
    "min(dt, {N})", "math.sqrt(abs({N}))", "n", "getattr(s, 'extra', 1.0)", None, "float(({A}).max())",
    "min(dt, 1 / (1 + abs({A}).max()))", "len(LOG)", "({A})[1]", "len(f'{{x[0]:.1f}}')",
]  # fmt: skip
CONDITIONS = [
    "dt > 0.3", "(dt > 0.3) is True", "s is r", "x is y", "type(s) is State", "isinstance({N}, float)",
    "n == 1", "law is Law.LINEAR", "type({A}) is np.ndarray", "{P} is {P}", "callable(s)",
    "hasattr(r, 'extra')", None, "({A}).sum() > 0", "Vector(a)", "np.shares_memory({P}, {P})",
    "len(str(Vector(a))) > 3", "({A} > 0).any()",
]  # fmt: skip
STATEMENTS = [
    "{P} = {A}", "{P} = {A}", "{P} += {A}", "{P}[1:] = ({A})[:-1]", "{P}[n] = {N}", "x *= 0.5",
    "y[::2] -= {N}", "{P}, {P} = {P}, {P}", "s.t += dt", "TABLE['k'] = {N}", "np.multiply({A}, 0.5, out={P})",
    "r.extra = {N}", "b[b > 0] *= 0.5", "a[x < 0] = -y[x < 0]", "if {C}:\n    {S}\nelse:\n    {S}",
    "for _ in range(n):\n    {S}", "with s:\n    {S}", "with np.errstate(all='ignore'):\n    {S}",
    "COUNT += 1", "total += dt", "clock.advance(dt)", "LOG.append({A})", "ROWS[n] += {A}",
    "ROWS[n - 1, ::-1] = {A}", None, "State.gamma *= 0.5", "LOG.append(({N}, {A}))",
    "LOG.append({{'k': [{A}]}})", "RECENT.append({A})", "LOG.append(lambda a={A}: a)",
    "buffer(4)[...] += {A}", "LOG.append(Slots({A}))", "RNG.shuffle({P})",
    "while abs(a).max() > 2:\n    a = a / 4", "LOG.append(a[a > 0])",
    "try:\n    {S}\n    b += 1 / (n - 1)\nexcept ZeroDivisionError:\n    {S}",
    "if {C}:\n    raise KeyError({A})", "try:\n    {S}\n    x[n + 2] = 0\nfinally:\n    {S}",
    "with contextlib.suppress(ValueError):\n    a += x[:n]",
]  # fmt: skip
RESULTS = ["{A}", "{A}, {N}", "[{P}, {P}, x]", "{{'a': a, 'v': a[1:]}}", "Point({A}, {N})", "Frozen({A}), s"]
BETWEEN = [
    "pass", "pass", "pass", "GAIN += 1", "G = fresh(3)", "G *= 0.5", "s.u = s.v", "s.t = 1",
    "State.gamma = 0.75", "TABLE['a'] = G", "clock.t = 3.0", "r = s", "r = State(4)", "y = x", "y = x[::-1]",
    "y = fresh(2)", "x = s.u", "dt = 0.5", "dt = 0.125", "dt = np.float32(0.5)", "n = 1", "n = 2", "n = 3",
    "law = Law.SQUARE", "s.extra = 3.0", "Base.rate = lambda self: self.v", "twice.__defaults__ = (3.0,)",
    "r.__dict__ = s.__dict__", "SPACE.p = x", "s.rate = lambda: G", "WHERE[0] += 1", "x = ROWS[1]",
    "n = (n + 1) % 4", "n = (n + 2) % 4", "TABLE = vars(s); s.a, s.k = G, 1.0",
    "State.__call__ = lambda self, x: -x",
]  # fmt: skip
_KINDS = {"P": PLACES, "A": ARRAYS, "N": NUMBERS, "C": CONDITIONS, "S": STATEMENTS}


def generate(seed):
    """Return a program's source, and what to do before each call. Even seeds keep to the plain styles."""
    rng, is_plain = random.Random(seed), seed % 2 == 0

    def choose(kind, depth):
        options = _KINDS[kind][: _KINDS[kind].index(None)] if is_plain else filter(None, _KINDS[kind])
        shallow = ("{A}", "{N}", "{C}", "{S}") if depth > 2 else ("{S}",) if depth else ()
        text = filled(
            rng.choice([each for each in options if not any(map(each.__contains__, shallow))]), depth + 1
        )
        return f"({text})" if kind in "ANC" else text.replace("\n", "\n    " if depth else "\n")

    def filled(text, depth):
        class Choices(dict):
            def __missing__(self, kind):
                return choose(kind, depth)

        return text.format_map(Choices())

    lines = "\n".join(choose("S", 0) for _ in range(rng.randint(2, 6))).splitlines()
    source = PRELUDE.replace("{body}", "\n".join(" " * 8 + line for line in lines))
    return source.replace("{result}", filled(rng.choice(RESULTS), 1)), rng.choices(BETWEEN, k=8)


def history(source, changes, jit):
    """Run a program, and yield a record of its result and all its state after each call."""
    scope = {"__name__": "program"}
    exec(source, scope)
    step, peek = scope["make"](jit)
    exec("x, y, s, r, dt, n, law = fresh(1), fresh(-2), State(1), State(2), 0.25, 2, Law.LINEAR", scope)
    for change in changes:
        exec(change, scope)
        try:
            with np.errstate(all="ignore"):
                result = step(*(scope[name] for name in ("x", "y", "s", "r", "dt", "n", "law")))
        except (KeyError, IndexError, ValueError) as error:
            result = type(error).__name__, error.args if type(error) is KeyError else None
        names = "x y s r G COUNT LOG RECENT TABLE PAIR SLOTS ATTRIBUTES SPACE ROWS".split()  # noqa: SIM905
        kind, clock = scope["State"], scope["clock"]
        rest = (
            peek(),
            clock.t,
            clock.field,
            kind.gamma,
            kind.shared,
            scope["buffer"](4),
            scope["twice"].__kwdefaults__,
        )
        yield record([result, *map(scope.get, names), *rest])


def record(root):
    """Types and bits of everything that is reachable, and which arrays are the same or share memory."""
    arrays = []

    def described(value):
        if type(value) is np.ndarray:
            same = [i for i, other in enumerate(arrays) if other is value]
            shared = [i for i, other in enumerate(arrays) if np.shares_memory(other, value)]
            arrays.append(value)
            return str(value.dtype), repr(value.tolist()), same, shared
        if isinstance(value, list | tuple | collections.deque):
            return type(value).__name__, [described(item) for item in value]
        if isinstance(value, dict):
            return type(value).__name__, {key: described(item) for key, item in value.items()}
        if isinstance(value, types.FunctionType):
            return described(value.__defaults__)
        if type(value).__name__ in ("State", "Frozen", "SimpleNamespace", "Slots"):
            return type(value).__name__, described(getattr(value, "__dict__", None) or value.p)
        return type(value).__name__, repr(value)

    return described(root)[1]


def interpreter(trace, *_):
    """A runner that makes the real one's checks, and compiles nothing."""
    overlaps, layouts = (
        executor.Overlaps(trace),
        [trace.graph.buffers[arg.buffer].layout for arg in trace.inputs],
    )

    def run(arrays, scalars):
        fits = [*map(NUMPY.layout, arrays)] == layouts
        fits = fits and overlaps.among([*map(NUMPY.address, arrays)]) == overlaps.traced
        return executor.interpret(trace, arrays, scalars) if fits else MISS

    return run
