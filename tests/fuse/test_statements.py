"""Loops and changing indices share their kernels, and working in place never changes a result."""

import gc
import random
import weakref

import numpy as np
import pytest
from fuse import comparing

from bitforbit import fuse
from bitforbit.core.matmul import cpu as products
from bitforbit.fuse.runtime import cpu, executor

SLOW = pytest.mark.slow
N = 6


def random_program(seed):
    """Statements on square integer arrays, whose sums are exact in any order. Names may be views."""
    rng, names = random.Random(seed), ["a", "b", "c"]

    def part(count):
        step = rng.choice([1, 1, 2, -1]) if 2 * count <= N else rng.choice([1, -1])
        start = rng.randint(0, N - 1 - abs(step) * (count - 1))
        indices = range(start, start + abs(step) * count, abs(step))[:: 1 if step > 0 else -1]
        return f"{indices.start}:{indices.stop if indices.stop >= 0 else ''}:{indices.step}"

    def view(rows, columns):
        return f"{rng.choice(names)}{rng.choice(['', '', '.T'])}[{part(rows)}, {part(columns)}]"

    def value(rows, columns, depth=2):
        def again(rows=rows, columns=columns):
            return value(rows, columns, depth - 1)

        inner, name = rng.randint(1, N), rng.choice(names)
        choices = [
            lambda: f"({again()} {rng.choice('+-*')} {again(rng.choice([rows, 1]))})",
            lambda: f"({again(rows, inner)} @ {again(inner, columns)})",
            lambda: f"{again()}.cumsum({rng.randint(0, 1)})",
            lambda: f"{again(N)}[k[{part(rows)}]]",
            lambda: f"{name}.ravel()[{again()} % {N * N}]",
            lambda: f"({again()} + {name}.sum() + {name}[{rng.randrange(N)}, 1])",
            lambda: f"{again(columns, rows)}.reshape({rows}, {columns})",
        ]
        return rng.choice(choices)() if depth and rng.random() < 0.7 else view(rows, columns)

    lines = []
    for number in range(rng.randint(3, 7)):
        rows, columns, choice = rng.randint(1, N), rng.randint(1, N), rng.random()
        if choice < 0.4:
            lines.append(f"{view(rows, columns)} {rng.choice(['=', '+='])} {value(rows, columns)}")
        elif choice < 0.55:
            lines.append(f"np.add.at({view(N, columns)}, k[{part(rows)}], {value(rows, columns)})")
        elif choice < 0.7:
            lines.append(f"{view(N, columns)}[k[{part(rows)}]] = {value(rows, columns)}.copy()")
        else:
            lines.append(f"v{number} = {value(N, N)}{rng.choice(['', '.copy()'])}")
            names.append(f"v{number}")
    results = ", ".join(f"{name} + 0" for name in rng.sample(names, 2))
    text = "\n    ".join(["def program(a, b, c, k):", *lines, f"return {results}"])
    exec(text, scope := {"np": np, "__name__": __name__})
    return scope["program"]


def random_arguments(seed):
    rng = np.random.default_rng(seed)
    a, b, c = (rng.integers(-9, 9, (N + 1, N)) for _ in range(3))
    return a[:N], (a[1:] if seed % 3 == 0 else b[:N]), c[:N].T, rng.integers(-N, N, N)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=SLOW) for seed in range(1, 12))])
def test_random_programs_with_products_scans_and_index_arrays(either_planner, check, seed):
    check(random_program(seed), *random_arguments(seed))


def substitution(lower, x):
    for row in range(len(x)):
        x[row] = (x[row] - (lower[row, :row] * x[:row]).max(initial=0)) / lower[row, row]
        lower[row:, row] *= 0.5


def test_a_longer_loop_compiles_nothing_more(check):
    rng = np.random.default_rng(0)
    check(substitution, rng.random((70, 70)), rng.random(70))
    loaded = executor.kernels_loaded()
    check(substitution, rng.random((200, 200)), rng.random(200))
    assert executor.kernels_loaded() == loaded


def test_an_index_and_a_length_that_change_stop_compiling():
    def record(history, u, step):
        history[step, : len(u)] = u * u + history[step - 1, 0]

    fast, got, expected, loaded = fuse.jit(record), np.ones((40, 50)), np.ones((40, 50)), []
    for step in range(1, 40):
        u = np.random.default_rng(step).random(step + 5)
        fast(got, u, step), record(expected, u, step)
        loaded.append(executor.kernels_loaded())
    comparing.assert_same(got, expected)
    assert loaded[20] == loaded[-1]


@pytest.mark.parametrize("threads", [2, 5])
@SLOW
def test_threads_keep_the_order_of_large_and_small_steps(monkeypatch, threads):
    def relax(x, y):
        for turn in range(40):
            x[1:-1] = 0.3 * (y[:-2] + y[2:])
            x[0, 0] = x[5, turn]
            y[0] += x[0, 0]
            y[1:] += x[:-1]

    monkeypatch.setattr(cpu, "_TASK_WORK", 20_000)
    comparing.check("cpu", fuse.jit(relax, threads=threads), *np.random.default_rng(0).random((2, 90, 200)))


@SLOW
def test_a_long_loop_under_the_emulator(emulated):
    rng = np.random.default_rng(0)
    comparing.check("cupy", substitution, rng.random((40, 40)), rng.random(40))


@SLOW
def test_a_program_owns_the_code_of_its_products(monkeypatch):
    """Of what two threads compile at once, a cache keeps only one. Here it keeps nothing."""
    made = []

    def uncached(*key, compile=products._function.__wrapped__):
        made.append(weakref.ref(function := compile(*key)))
        return function

    monkeypatch.setattr(products, "_function", uncached)
    cpu.clear()
    fast, a = fuse.jit(lambda a: a @ a), np.arange(81.0).reshape(9, 9)
    first = fast(a)
    cpu.clear()
    gc.collect()
    assert made and all(function() for function in made)
    assert np.array_equal(first, a @ a) and np.array_equal(fast(a), a @ a)
