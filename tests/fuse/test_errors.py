"""What cannot be fused raises an error with the user's line. The function's own exceptions stay its own."""

import inspect
import types

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.special

from bitforbit import Error, fuse

REFUSED = {
    "np.fft.fft(x)": "np.fft.fft cannot be fused",
    "np.linalg.eigvals(x.reshape(2, 3)[:, :2])": "np.linalg.eigvals cannot be fused",
    "scipy.linalg.norm(x)": "scipy.linalg.norm cannot be fused.*fuse.outside",
    "scipy.special.gamma(x)": "scipy.special.gamma cannot be fused",
    "np.polyfit(x, x, 1)": "np.polyfit cannot be fused.*fuse.outside",
    "np.partition(x, 2)": "np.partition cannot be fused",
    "np.sqrt(x, where=x > 0)": "Give it `out`",
    "np.errstate(divide='raise')": "neither raise nor report",
    "np.broadcast_to(x, (2, 6)).fill(0)": "read-only",
}
MISTAKES = [
    "x + np.ones(5)", "x[6]", "x[[0, 6]]", "x[(x * 2).astype(int)]", "x.reshape(4, -1)",
    "x.astype(int).__iadd__(0.5)", "x.astype('u1') + 300", "x.astype(int) ** -1", "x[:0].max()",
    "undefined(x)", "x[x > 2] + x[x > 3]", "x.absent", "1 if x > 0 else 2", "len(x.sum())", "x[1.5]",
]  # fmt: skip


def step_with(expression, folder):
    file = folder / "mine.py"
    file.write_text(f"def step(x):\n    x += 1\n    y = {expression}\n    x += 1\n    return y\n")
    exec(compile(file.read_text(), str(file), "exec"), scope := {"np": np, "scipy": scipy})
    return scope["step"]


@pytest.mark.parametrize(("expression", "message"), REFUSED.items())
def test_a_refusal_names_the_cause_and_the_line(tmp_path, expression, message):
    x = np.arange(6.0)
    with pytest.raises(Error, match=message) as refusal:
        fuse.jit(step_with(expression, tmp_path))(x)
    assert f"At {tmp_path / 'mine.py'}, line 3:\n    y = {expression}" in str(refusal.value)
    assert x[0] in (0, 1), "nothing after the line has run"


@pytest.mark.slow
def test_a_ufunc_is_not_taken_for_another_of_its_name():
    import numba

    @numba.vectorize(["f8(f8)"])
    def sigmoid(x):
        return x / (1 + abs(x))

    @numba.vectorize(["f8(f8, f8)"])
    def add(x, y):
        return x + 2 * y

    own, x = types.SimpleNamespace(sigmoid=sigmoid.ufunc, add=add.ufunc), np.arange(4.0)
    for function in (
        lambda x: own.sigmoid(x),
        lambda x: own.add.accumulate(x),
        lambda x: own.add.at(x, [0], 1),
    ):
        with pytest.raises(Error, match=r"^(sigmoid|add\.\w+) cannot be fused"):
            fuse.jit(function)(x)
    assert fuse.jit(lambda x: x + own.sigmoid(np.ones(4)))(x).tolist() == [0.5, 1.5, 2.5, 3.5]


def test_lines_after_a_long_one_keep_their_numbers():
    wide = (
        f"    y = {' ' * 130}x + 1\n"  # Each statement starts with an instruction that lies far to the right.
    )
    exec(compile(f"def step(x):\n{wide * 3}    raise KeyError(y)\n", "wide.py", "exec"), scope := {})
    with pytest.raises(KeyError) as raised:
        fuse.jit(scope["step"])(np.zeros(1))
    (entry,) = (each for each in raised.traceback if str(each.path) == "wide.py")
    code = entry.frame.code.raw
    assert (entry.lineno + 1, list(code.co_lines())[-1][1]) == (5, len(code.co_code))


def test_a_refusal_in_plain_array_code_changes_nothing(tmp_path):
    x = np.arange(6.0)
    with pytest.raises(Error):
        fuse.jit(step_with("np.fft.fft(x)", tmp_path))(x)
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("expression", MISTAKES)
def test_a_mistake_raises_what_numpy_does_after_the_writes_before_it(tmp_path, expression):
    step, x = step_with(expression, tmp_path), np.arange(6.0)
    with pytest.raises(Exception) as expected:
        step(x.copy())
    with pytest.raises(expected.type):
        fuse.jit(step)(x)
    assert x.tolist() == [1, 2, 3, 4, 5, 6]


def test_the_line_is_the_helpers():
    def helper(x):
        return np.fft.fft(x)

    with pytest.raises(Error, match=f"line {inspect.getsourcelines(helper)[1] + 1}:\n    return np.fft"):
        fuse.jit(lambda x: helper(x) + 1)(np.ones(3))


def test_catching_a_refusal_does_not_hide_it():
    def hopeful(x):
        try:
            return np.fft.fft(x)
        except Exception:
            return x

    with pytest.raises(Error, match=r"np\.fft"):
        fuse.jit(hopeful)(np.ones(3))


def test_the_functions_own_exceptions_come_on_warm_calls_too():
    def step(x, dt, where):
        x += 1 / dt
        if dt < 0:
            raise KeyError("backwards")
        x[where] = 0

    fast, x, first = fuse.jit(step), np.zeros(3), np.array([0])
    fast(x, 0.5, first)
    with pytest.raises(KeyError, match="backwards"):
        fast(x, -1.0, first)
    with pytest.raises(ZeroDivisionError):
        fast(x, 0.0, first)
    with pytest.raises(IndexError):
        fast(x, 0.25, first + 3)
    assert x.tolist() == [3, 5, 5]


def test_a_number_that_stops_fitting_is_rejected_on_a_warm_call():
    fast, x = fuse.jit(lambda x, n: x + n), np.zeros(3, np.uint8)
    assert fast(x, 255).tolist() == [255] * 3
    with pytest.raises(OverflowError, match="256 out of bounds"):
        fast(x, 256)


def test_read_only_arguments_are_never_written():
    fast, x = fuse.jit(lambda x: x.fill(1)), np.zeros(4)
    fast(x.copy())
    x.flags.writeable = False
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(5), (2, 4), (8, 8))
    for array in (x, overlapping):
        with pytest.raises(Error, match="read-only, or its elements overlap"):
            fast(array)
        assert not array.any()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(3, ">f8"), "x is of type >f8.*native byte order"),
        (np.ma.masked_array([1.0]), "A MaskedArray has arithmetic of its own"),
        (pd.Series([1.0]), "A Series has arithmetic of its own"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_other_arguments(value, message):
    for function in (lambda x: x * 2, lambda x: np.exp(x), lambda x: np.sum(x)):
        with pytest.raises(Error, match=message):
            fuse.jit(function)(value)


def test_what_is_too_large_to_guard_runs_for_real(monkeypatch):
    def long(x):
        for _ in range(300):
            x = -x
        return x

    nested = []
    nested.append(nested)
    assert [fuse.jit(len)(value) for value in (nested, list(range(30_000)))] == [1, 30_000]
    monkeypatch.setattr("bitforbit.fuse.tracer.context.MAX_OPERATIONS", 250)
    monkeypatch.setattr("bitforbit.fuse.lazy.segments.MAX_ENTRIES", 99)
    fast = fuse.jit(long)
    assert fast(np.ones(2)).tolist() == [1, 1]
    assert fast.explain(np.ones(2)).cuts[0].reason == "a segment holds no more"


def test_a_generator_would_run_unfused():
    with pytest.raises(Error, match="gives a generator"):
        fuse.jit(lambda x: (value for value in x))(np.ones(2))


def test_jit_itself():
    for wrap in (fuse.jit, fuse.outside):
        with pytest.raises(Error, match="not a function"):
            wrap(np.ones(2))
    with pytest.raises(Error, match="threads is 0"):
        fuse.jit(abs, threads=0)
    with pytest.raises(Error, match="no device 'tpu'"):
        fuse.jit(abs).explain(np.ones(2), device="tpu")
