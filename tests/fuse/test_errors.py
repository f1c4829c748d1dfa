"""What cannot be traced raises an error with the user's line, before any argument changes."""

import inspect
import random
import time

import numpy as np
import pandas as pd
import pytest

from bitforbit import Error, fuse

RNG, FRAME, LOG, COUNTER = np.random.default_rng(0), pd.DataFrame({"a": [1.0]}), [], iter(range(9))

CASES = {
    "x * 2 if x.sum() > 0 else x": "branch depends on an array's values",
    "max(x[0], x[1])": "branch depends",
    "float(x.sum())": "number depends",
    "x[: (x > 0).sum()]": "size or index depends",
    "np.sort(x)": "np.sort cannot be traced",
    "np.fft.fft(x)": "np.fft cannot be traced",
    "x @ x": "np.matmul cannot be traced",
    "x.cumsum()": r"\.cumsum\(\) cannot be traced",
    "np.add.accumulate(x)": "np.add.accumulate cannot be traced",
    "np.nanmean(x)": "np.nanmean cannot",
    "np.where(x > 0)": "np.where with these arguments",
    "np.pad(x, 1, 'median')": "mode 'median'",
    "x[[0, 1]]": "Indexing with an array or a list",
    "x.__setitem__([0, 1], 0)": "array or a list of indices",
    "x[x > 0]": "How many elements a mask selects",
    "x[x > 0].sum()": "How many elements",
    "x[x > 0] + x[x < 0]": "How many elements",
    "np.sqrt(x, where=x > 0)": "Give it `out`",
    "x * 1j": "complex128",
    "x.view(np.int64)": r"\.view\(\) cannot",
    "x.tolist()": "tolist",
    "x.flat": "flat",
    "x + np.random.rand(6)": "random.* would run once",
    "x + random.random()": "random.* would run once",
    "x + time.time()": "time.time would run once",
    "x + RNG.random()": "RNG is a Generator",
    "x + next(COUNTER)": "COUNTER is a range_iterator",
    "x * FRAME.a[0]": "FRAME is a DataFrame",
    "x + np.ones(5)": "ValueError.*broadcast",
    "x[6]": "IndexError: index 6 is out of bounds",
    "x.reshape(4, -1)": "cannot reshape",
    "x.astype(int).__iadd__(0.5)": "Cannot cast",
    "x.astype('u1') + 300": "300 out of bounds",
    "x.astype(int) ** -1": "negative integer powers",
    "np.broadcast_to(x, (2, 6)).fill(0)": "read-only",
    "x[:0].max()": "no elements",
    "undefined(x)": "NameError",
}


@pytest.mark.parametrize(("expression", "message"), CASES.items())
def test_it_names_the_cause_and_the_line_and_changes_nothing(tmp_path, expression, message):
    file = tmp_path / "mine.py"
    file.write_text(f"def step(x):\n    x += 1\n    y = {expression}\n    return y * 1, len(y)\n")
    exec(compile(file.read_text(), str(file), "exec"), scope := {**globals(), "random": random, "time": time})
    x = np.arange(6.0)
    with pytest.raises(Error, match=message) as refusal:
        fuse.jit(scope["step"])(x)
    assert f"At {file}, line " in str(refusal.value)
    assert expression in str(refusal.value) or "len(y)" in str(refusal.value)
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


def test_the_line_is_the_helpers():
    def helper(x):
        return np.median(x)

    with pytest.raises(Error, match=f"line {inspect.getsourcelines(helper)[1] + 1}:\n    return np.median"):
        fuse.jit(lambda x: helper(x) + 1)(np.ones(3))


def test_catching_an_error_does_not_hide_it():
    def hopeful(x):
        try:
            return np.sort(x)
        except Exception:
            return x

    with pytest.raises(Error, match=r"np\.sort"):
        fuse.jit(hopeful)(np.ones(3))


def test_the_functions_own_exceptions_stay_its_own():
    def step(x, dt):
        x += 1 / dt
        if dt < 0:
            raise KeyError("backwards")

    fast, x = fuse.jit(step), np.zeros(3)
    fast(x, 1.0)
    with pytest.raises(KeyError, match="backwards"):
        fast(x, -1.0)
    with pytest.raises(Error, match="ZeroDivisionError"):
        fast(x, 0.0)
    assert x.tolist() == [1, 1, 1]


def test_a_number_that_stops_fitting_is_rejected_on_a_warm_call():
    fast, x = fuse.jit(lambda x, n: x + n), np.zeros(3, np.uint8)
    assert fast(x, 255).tolist() == [255] * 3
    with pytest.raises(Error, match="256 out of bounds"):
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
        (np.ones(3, complex), "x is of type complex128"),
        (np.ones(3, ">f8"), "native byte order"),
        (np.array(["a"]), "x is of type <U1"),
        (np.ma.masked_array([1.0]), "x is a MaskedArray"),
        (pd.Series([1.0]), "x is a Series"),
        (list(range(30_000)), "over 20,000 values"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_other_arguments(value, message):
    with pytest.raises(Error, match=message):
        fuse.jit(lambda x: x * 2)(value)


def test_limits():
    def endless(x):
        while True:
            x = -x

    nested = []
    nested.append(nested)
    with pytest.raises(Error, match="over 50 deep"):
        fuse.jit(len)(nested)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Error, match="over 500 operations"):
        patch.setattr("bitforbit.fuse.tracer.context.MAX_OPERATIONS", 500)
        fuse.jit(endless)(np.ones(2))


def test_effects_that_cannot_be_repeated():
    with pytest.raises(Error, match="changes the length of LOG"):
        fuse.jit(lambda x: LOG.append(x + 1))(np.ones(2))
    with pytest.raises(Error, match="gives a generator"):
        fuse.jit(lambda x: (value for value in x))(np.ones(2))
    assert LOG == []


def test_jit_itself():
    with pytest.raises(Error, match="not a function"):
        fuse.jit(np.ones(2))
    with pytest.raises(Error, match="threads is 0"):
        fuse.jit(abs, threads=0)
    with pytest.raises(Error, match="no device 'tpu'"):
        fuse.jit(abs).explain(np.ones(2), device="tpu")
