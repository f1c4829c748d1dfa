"""`sample`: its distribution, its filters, and that a token depends on its row and settings alone."""

import contextlib

import numpy as np
import pytest
import scipy.special
import scipy.stats
from softmax.cases import BFLOAT16, DEVICES, TYPES, bits, layouts, logits, to_device, to_host
from support import assembler, emulation

from bitforbit import Error
from bitforbit.core import pool, rng
from bitforbit.softmax import sample
from bitforbit.softmax.sampling import cpu, reference

pytestmark = pytest.mark.slow  # The kernel takes seconds to compile.
on_each_device = pytest.mark.parametrize("device", DEVICES)
PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.0, 0.15])
with np.errstate(divide="ignore"):
    ROW = np.log(PROBABILITIES).astype(np.float32)


def drawn(x, device="cpu", **settings):
    given = {name: to_device(v, device) if isinstance(v, np.ndarray) else v for name, v in settings.items()}
    return to_host(sample(to_device(x, device), **{"position": 0} | given))


def counts(row, device="cpu", draws=20_000, **settings):
    settings = {"seed": np.arange(draws)} | settings
    return np.bincount(drawn(np.tile(row, (draws, 1)), device, **settings), minlength=len(row))


def assert_follows(found, weights):
    assert not found[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * found.sum()
    assert scipy.stats.chisquare(found[weights > 0], expected).pvalue > 1e-4


def problem(dtype, rows, width):
    """Rows with masks, ties and both zeros, and every combination of settings."""
    x, i = logits((rows, width), dtype, width), np.arange(rows)
    x[1::4, : width * 2 // 3] = -np.inf
    x[2::8] = np.round(x[2::8] / 8)
    x[3::8] = -abs(x[3::8])
    return x, {
        "seed": (i - 3) * (2**57 + 11),
        "position": i * (2**31 + 1),
        "temperature": np.array([1, 0.6, 2.5, 1, 0, 30, 1, 1e-3, 1.2, 1, 4])[i % 11],
        "top_k": np.array([0, 5, 200])[i % 3],
        "top_p": np.array([0.9, 1, 0.3, 0.999, 0.6])[i % 5] * (i % 17 != 16),
        "min_p": np.array([0, 0, 0, 0.01, 0, 0.2, 0])[i % 7],
    }


# Any change here changes users' results.
GOLDEN = {
    "float32": "bf4c88063164b7a3",
    "bfloat16": "ab4fa96227f4eebb",
    "float16": "55dff903911b5f83",
    "float64": "bf4c88063164b7a3",
}


def digest(dtype, solve):
    problems = (problem(dtype, *shape) for shape in [(70, 9), (34, 781), (17, 5000), (17, 50_257)])
    return bits(np.concatenate([solve(x, **settings) for x, settings in problems]))[2]


@pytest.mark.parametrize("device", ["reference", *DEVICES])
@pytest.mark.parametrize("dtype", GOLDEN)
def test_golden_digests(device, dtype):
    def solve(x, **settings):
        return reference.sample(x, **settings) if device == "reference" else drawn(x, device, **settings)

    assert digest(dtype, solve) == GOLDEN[dtype]


@on_each_device
def test_a_token_is_the_quantile_of_philoxs_number(device):
    x, seed, position = logits((500, 300)), np.arange(500) * 2**40 + 7, np.arange(500) * 2**30
    low, high, _, _ = rng.philox((*rng.halves(position), 0, 0), rng.halves(seed))
    cumulative = np.cumsum(scipy.special.softmax(x.astype(float) / 0.8, axis=1), axis=1)
    expected = (cumulative <= ((high + low / 2**32) / 2**32)[:, None]).sum(axis=1)
    assert (drawn(x, device, seed=seed, position=position, temperature=0.8) == expected).all()


@on_each_device
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"seed": 5, "position": np.arange(20_000)}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0, 0.15]),
        ({"top_k": 6}, PROBABILITIES),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0, 0.15]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0, 0]),  # Of the three, two hold 0.82.
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.3, 0, 0.15]),
        ({"min_p": 0.2, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0, 0]),
        ({"min_p": 0.3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0, 0.15]),  # top_p comes first.
    ],
)
def test_the_distribution(device, settings, weights):
    assert_follows(counts(ROW, device, **settings), np.array(weights))


@on_each_device
def test_the_distribution_of_a_long_row(device):
    row = logits((3000,), scale=0.3)
    assert_follows(
        counts(row, device, 6000).reshape(-1, 30).sum(1), np.exp(row, dtype=float).reshape(-1, 30).sum(1)
    )


def test_neighbouring_seeds_and_positions_are_independent():
    x = np.zeros((200, 200, 4), np.float32)
    tokens = sample(x, seed=np.arange(200)[:, None], position=np.arange(200)[None])
    for first, second in (tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2]):
        assert_follows(np.bincount((4 * first + second).ravel()), np.ones(16))


@on_each_device
@pytest.mark.parametrize("width", [6, 2000, 20_000])
@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_k": 2}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_a_filter_keeps_ties_and_greedy_takes_the_first(device, width, settings):
    row, tied = np.full(width, -1, np.float32), [1, width // 2, width - 1]
    row[tied] = -0.0, 0.0, -0.0
    assert_follows(counts(row, device, 300, **settings), 1.0 + row.astype(float))
    assert counts(row, device, 20, temperature=0, **settings)[1] == 20


@on_each_device
def test_a_nucleus_that_is_exactly_full_takes_no_more(device):
    row = np.float32([-1, 0, -1]) * np.float32(np.log(2))
    assert counts(row, device, 200, top_p=0.5).tolist() == [0, 200, 0]


@on_each_device
@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("settings", [{}, {"top_k": 50}, {"top_p": 0.999}, {"temperature": 1e6}])
def test_a_masked_token_is_never_drawn_and_padding_changes_none(device, mask, settings):
    x, seed = logits((64, 7)), np.arange(64)
    for width in 8, 1500, 40_000:
        padded, places = np.full((64, width), mask, np.float32), np.arange(7) * (width // 7)
        padded[:, places] = x
        assert (drawn(padded, device, seed=seed, **settings) == places[drawn(x, seed=seed, **settings)]).all()


@on_each_device
def test_extreme_logits_and_temperatures(device):
    x = np.float32([[3e38, -3e38, 0], [-3e38, -2e38, -np.inf], [1e-45, 3e-45, 0], [-1e7, -1e7 + 200, -1e7]])
    for settings in {"temperature": 0}, {"top_k": 1, "temperature": 2.0**100}:
        assert drawn(x, device, seed=np.arange(4), **settings).tolist() == [0, 1, 1, 1]
    assert drawn(x[[0, 1, 3]], device, seed=np.arange(3), temperature=2.0**-100).tolist() == [0, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 20, 64, 200])
def test_no_size_of_cluster_changes_a_token(rows):
    x, settings = problem(np.float32, rows, 151_936)
    assert (drawn(x, "cuda:0", **settings) == drawn(x, **settings)).all()


@on_each_device
@pytest.mark.parametrize("width", [1, 50, 3000, 50_257])
def test_neither_batch_nor_position_changes_a_token(device, width):
    x, settings = problem(np.float32, 33, width)
    whole = drawn(x, device, **settings)
    assert (drawn(x[:0:-1], device, **{k: v[:0:-1] for k, v in settings.items()}) == whole[:0:-1]).all()
    for row in range(0, 33, 2):
        assert drawn(x[row], device, **{k: v[row].item() for k, v in settings.items()}) == whole[row]


@on_each_device
def test_any_axis_of_any_view_gives_the_tokens_of_plain_rows(device):
    base = logits((6, 5, 9, 14))
    x, given = (array[1:, :, ::2, 2:9].swapaxes(0, 2) for array in (base, to_device(base, device)))
    for axis in range(4):
        rows = np.ascontiguousarray(np.moveaxis(x, axis, -1))
        seed = np.arange(rows[..., 0].size).reshape(rows.shape[:-1])
        expected = reference.sample(rows.reshape(seed.size, -1), seed.ravel(), top_p=0.9).reshape(seed.shape)
        assert bits(
            to_host(sample(given, dim=axis, seed=to_device(seed, device), position=0, top_p=0.9))
        ) == bits(expected)


@pytest.mark.usefixtures("fresh_plans")
def test_no_layout_or_thread_count_changes_a_token(monkeypatch):
    monkeypatch.setattr(cpu, "_THREAD_WORK", 1000)
    used, for_each = set(), pool.for_each
    monkeypatch.setattr(pool, "for_each", lambda *given: (used.add(given[2]), for_each(*given)))
    x, settings = problem(np.float32, 40, 2100)
    odd = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    views = [odd, *(lay_out(x) for lay_out in layouts().values())]
    found = {bits(sample(view, **settings, threads=threads)) for view in views for threads in (1, 3, 7)}
    assert (found, used) == ({bits(reference.sample(x, **settings))}, {1, 3, 7})


def test_seeds_of_any_kind_and_empty_batches():
    x = np.zeros((2, 100_000), np.float32)
    expected = drawn(x, seed=np.array([-5, 1])).tolist()
    for seed in [2**64 - 5, 1], np.array([2**64 - 5, 1], np.uint64), np.int8([[-5], [1]]):
        assert drawn(x, seed=seed).tolist() == expected
    assert {drawn(x[0], seed=seed).item() for seed in (-5, 2**64 - 5, np.int32(-5), np.array(-5))} == {
        expected[0]
    }
    assert bits(drawn(x[:0], seed=[])) == bits(np.empty(0, np.int64))


def test_rows_share_a_random_number_only_where_an_array_says_so():
    x = np.zeros((2, 3, 1000), np.float32)
    for seed, position in (1, 0), (np.array([[1], [2]]), 0), (np.int64(1), [[0, 1, 2]]):
        with pytest.raises(Error, match="of 6 rows, so rows would draw alike"):
            sample(x, seed=seed, position=position)
    assert len(np.unique(sample(x, seed=[[1], [2]], position=[[0, 1, 2]]))) == 6
    assert len(np.unique(sample(x, seed=np.ones((2, 3), int), position=0))) == 1
    assert not sample(x, seed=0, position=0, temperature=0).any()
    with pytest.raises(TypeError, match="position"):  # Each step of a loop would get the same number.
        sample(x[0, 0], seed=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": None}, "seed is None"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"seed": True}, "seed is True"),
        ({"seed": 2**64}, "up to 64 bits"),
        ({"seed": [0.5, 1]}, "seed holds float64"),
        ({"seed": np.arange(3)}, r"seed has shape \(3,\)"),
        ({"x": np.zeros((2, 2, 5), np.float32), "seed": [1, 2]}, "ambiguous"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": [1, np.nan]}, "temperature is nan"),
        ({"top_k": -1}, "top_k is -1. Give 0 for no limit"),
        ({"top_k": 0.9}, "top_k is 0.9"),
        ({"top_p": 90}, "top_p is 90"),
        ({"min_p": [0, -0.5]}, "min_p is -0.5"),
        ({"x": np.zeros((2, 0), np.float32)}, "have 0 elements"),
        ({"x": np.broadcast_to(np.float32(0), 2**24 + 1)}, "1 to 16,777,216"),
        ({"x": np.arange(3)}, "x holds int"),
        ({"x": np.float32([[0, 1], [0, np.nan]])}, r"at \[1\] holds NaN"),
        ({"x": np.float32([[0, np.inf], [0, 1]]), "temperature": 0}, r"at \[0\] holds NaN or \+inf"),
        ({"x": np.float32([[[0], [-np.inf]]])}, r"at \[0, 1\] .* only -inf"),
    ],
)
def test_bad_input_is_named_in_an_error(changes, message):
    with pytest.raises(Error, match=message):
        sample(**{"x": logits((2, 5)), "seed": 0, "position": 0} | changes)


@pytest.mark.parametrize("width", [40, 5000])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 7},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"temperature": 1.7, "top_k": 30, "top_p": 0.8},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0.1},
    ],
)
def test_the_filters_keep_what_transformers_keeps(width, settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    names = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    x, seed = logits((200, width), scale=2), np.arange(200)
    scores = torch.from_numpy(x).double()
    for name, value in settings.items():
        scores = getattr(transformers, f"{names[name]}LogitsWarper")(value)(None, scores)
    kept, all_settings = (
        scores.isfinite().numpy(),
        {"temperature": 1.0, "top_k": 0, "top_p": 1, "min_p": 0} | settings,
    )
    assert all(
        ((reference.masses(row, **all_settings) > 0) == theirs).all()
        for row, theirs in zip(x[:20], kept, strict=False)
    )
    masked = drawn(np.where(kept, x, -np.inf), seed=seed, temperature=all_settings["temperature"])
    assert (drawn(x, seed=seed, **settings) == masked).all()


@contextlib.contextmanager
def _gpu(real, capability=90):
    pytest.importorskip("cuda.core")
    with (
        contextlib.nullcontext() if real else emulation.gpu(capability=capability, multiprocessors=80) as card
    ):
        yield card, __import__("cupy")


on_both_gpus = pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])


@on_both_gpus
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "layout", "capability", "cluster"),
    [
        (np.float32, 5, 70_001, "misaligned", 90, 8),
        (BFLOAT16, 16, 17_000, "dense", 90, 4),
        (np.float32, 18, 20_001, "padded", 75, 1),
        (np.float16, 36, 3000, "transposed", 90, 1),
        (np.float64, 70, 300, "reversed", 89, 1),
        (np.float32, 70, 3, "stepped", 90, 1),
    ],
)
@pytest.mark.usefixtures("fresh_plans")
def test_the_kernel_gives_the_references_tokens(real, dtype, rows, width, layout, capability, cluster):
    x, settings = problem(dtype, rows, width)
    settings |= {
        name: settings[name].astype("f8" if dtype == np.float64 else "f4")
        for name in ("temperature", "top_p", "min_p")
    }
    with _gpu(real, capability) as (card, cupy):
        actual = sample(layouts(cupy.asarray)[layout](x), **{k: cupy.asarray(v) for k, v in settings.items()})
        assert real or ([each.cluster[0] for each in card.launches], card.synchronisations) == ([cluster], 0)
        assert bits(actual.get()) == bits(reference.sample(x, **settings))


@on_both_gpus
@pytest.mark.usefixtures("fresh_plans")
def test_a_gpu_gives_minus_one_for_a_bad_row_or_setting(real):
    x = logits((7, 17_000))
    x[0, 3], x[1, 4], x[2] = np.nan, np.inf, -np.inf
    settings = {
        "temperature": np.float32([1, 1, 1, -1, 1, 1, 1]),
        "position": np.zeros(7, np.int64),
        "top_k": np.array([0, 0, 0, 0, -1, 0, 0]),
        "top_p": np.float32([1, 1, 1, 1, 1, np.nan, 1]),
    }
    with _gpu(real) as (_, cupy):
        actual = sample(
            cupy.asarray(x), seed=-3, min_p=0.01, **{k: cupy.asarray(v) for k, v in settings.items()}
        )
        assert actual.get().tolist() == [-1] * 6 + [drawn(x[6], seed=-3, min_p=0.01)]


@pytest.mark.parametrize("capability", [75, 89, 90])
def test_every_kind_of_kernel_compiles(capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc
    from bitforbit.softmax.sampling import cuda_source

    for dtype, axes, threads in zip(TYPES, (1, 2, 1, 3), (1024, 1024, 256, 32), strict=True):
        source = cuda_source.source(dtype, axes, threads, 8 if capability == 90 and axes == 2 else 1)
        assert nvrtc.cubin(source, capability)[:4] == b"\x7fELF"
        assert capability < 90 or not assembler.compares_a_clamp(source)
