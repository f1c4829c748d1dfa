"""The inputs that reach a candidate: as they were made, in the sizes asked for, and new in timed calls."""

import numpy as np
import pytest
from support.faults import double, normal, sized, twice

from bitforbit import Error, audit
from bitforbit.audit.data import inputs, variations
from bitforbit.audit.data.store import Store
from bitforbit.audit.settings import Settings
from bitforbit.audit.worker.arguments import PlacedArguments
from bitforbit.audit.worker.labels import ignored_labels


def placed(arguments, folder, **variation):
    case = inputs.Case("", inputs.stored(arguments, Store(folder)), **variation)
    return PlacedArguments(case, audit.Candidate(abs), Store(folder), (), None)


@pytest.mark.parametrize("seed", range(20))
def test_views_arrive_with_their_values_strides_and_aliasing(seed, tmp_path):
    rng = np.random.default_rng(seed)
    buffer = rng.standard_normal((6, 12))

    def view():
        start, step = rng.integers(3), rng.choice([-2, -1, 1, 3])
        part = buffer[start : start + 3, ::step]
        return [part, part.T, np.broadcast_to(part[0], (4, part.shape[1]))][rng.integers(3)]

    made = view(), view(), buffer, buffer, rng.random(3)
    seen = placed(made, tmp_path).arguments
    assert seen[2] is seen[3] and [one.strides for one in seen] == [one.strides for one in made]
    assert all(map(np.array_equal, seen, made))
    assert [[np.shares_memory(a, b) for a in seen] for b in seen] == [
        [np.shares_memory(a, b) for a in made] for b in made
    ]


def test_a_write_through_an_alias_is_blamed_only_if_it_is_not_declared(tmp_path):
    x = np.arange(12.0)
    arguments = placed((x[:4], x[2:6], x[8:]), tmp_path)
    arguments.arguments[0][3] = -1
    assert (arguments.changed((0,)), arguments.changed((2,))) == ([], ["argument 0"])


@pytest.mark.parametrize("variation", [*variations.RUNS, *variations.OFFSETS, "ties", "NaN", "mixed signs"])
def test_triangles_and_symmetry_survive_every_variation(variation, tmp_path):
    x = np.random.default_rng(0).random((9, 9), np.float32)
    upper, symmetric = placed((np.triu(x), x + x.T), tmp_path, variation=variation).arguments
    assert not np.tril(upper, -1).any() and np.array_equal(symmetric, symmetric.T, equal_nan=True)
    assert not np.array_equal(upper, np.triu(x))


def test_halves_keep_the_order_and_the_signs(tmp_path):
    x = np.sort(np.random.default_rng(0).standard_normal(999))
    (seen,) = placed((x,), tmp_path, variation=variations.HALVES).arguments
    assert (np.diff(seen) >= 0).all() and np.array_equal(np.sign(seen), np.sign(x))
    assert {-1, 0.5, 1, 2.5} <= set(seen)


@pytest.mark.parametrize("shape", [(9,), (4, 9), (4, 9, 1), (4, 1, 9, 9)])
def test_padding_keeps_the_start_of_every_row(shape, tmp_path):
    (mask,) = placed((np.ones(shape, bool),), tmp_path, variation=variations.PADDING, target=0).arguments
    rows = mask.reshape(-1, 9)
    assert np.array_equal(rows, np.arange(9) < rows.sum(1, keepdims=True))
    assert rows[:, 0].all() and not rows[:, -1].any()


def test_a_big_endian_array_arrives_so(tmp_path):
    x = np.arange(6, dtype=">f4")
    arguments = placed((x, x[::2]), tmp_path)
    assert [(one.dtype, one.tolist()) for one in arguments.arguments] == [
        (x.dtype, [*x]),
        (x.dtype, [0, 2, 4]),
    ]
    arguments.arguments[0][1] = 7
    assert (arguments.changed((0,)), arguments.changed(())) == ([], ["argument 0"])


@pytest.mark.slow
def test_a_write_into_a_sparse_matrix_fails_and_sorting_it_does_not():
    def unsorted(rng):
        from scipy.sparse import csr_array

        return (csr_array((rng.random(4), [2, 0, 1, 0], [0, 2, 4])),)

    def scaling(a):
        a.data *= 2
        return a.toarray()

    def sorting(a):
        a.sort_indices()
        return 2 * a.toarray()

    candidates = {"scaling": scaling, "sorting": sorting}
    report = audit.check(lambda a: 2 * a.toarray(), candidates, unsorted, only="inputs")
    assert report["sorting"].ok and "within one of its arguments" in report["scaling"].findings[0]
    assert audit.check(scaling, scaling, unsorted, only="inputs").ok


@pytest.mark.slow
def test_a_wrong_threshold_fails_on_bits_and_is_a_doubt_within_a_tolerance():
    with audit.Session(np.round, lambda x: np.copysign(np.floor(abs(x) + 0.5), x)) as session:
        results = [
            session.check(normal, match, only="ties")["candidate"] for match in ("bits", audit.Ulps(1))
        ]
    assert [result.verdicts["ties"].status for result in results] == ["fail", "inconclusive"]


@pytest.mark.slow
def test_an_ignored_mask_fails_and_an_empty_row_is_a_doubt():
    def mean(x, mask):
        return (x * mask).sum(1) / mask.sum(1).clip(1)

    candidates = {
        "ignoring": lambda x, mask: x.mean(1) if mask.dtype.kind == "i" else mean(x, mask),
        "dividing": lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    }
    masks = {
        lambda rng: np.ones((8, 32), int): ["fail", "pass"],
        lambda rng: rng.random((8, 32)) < 0.7: ["pass", "inconclusive"],
        lambda rng: np.tri(8, 32, dtype=bool): ["not run", "not run"],
    }
    with audit.Session(mean, candidates) as session:
        for mask, expected in masks.items():
            report = session.check(
                lambda rng, mask=mask: (rng.random((8, 32)), mask(rng)), audit.Close(1e-9), only="masks"
            )
            assert [report[name].verdicts["masks"].status for name in candidates] == expected


@pytest.mark.slow
def test_a_label_is_ignored_only_if_it_reaches_nothing_but_a_loss():
    torch = pytest.importorskip("torch")
    loss, logits, labels = torch.nn.functional.cross_entropy, torch.ones(2, 3, 5), torch.ones(2, 4, dtype=int)

    def shifted():
        return labels[:, 1:].contiguous().view(-1)

    def found(call):
        return ignored_labels(call, {7: labels})

    flat = logits.view(-1, 5)
    assert found(lambda: loss(flat, shifted(), reduction="sum") / (labels != -100).sum()) == {7: -100}
    assert found(lambda: torch.nn.NLLLoss(ignore_index=0)(flat, shifted())) == {7: 0}
    assert found(lambda: loss(flat, shifted()) * flat.gather(1, shifted()[:, None])) == {}
    assert found(lambda: loss(flat[labels.T[0]], labels[:, 0])) == {}
    assert found(lambda: loss(flat, shifted() - 1)) == {}


def test_sizes_are_read_from_the_signature_a_dict_or_a_list():
    def product(rng, m, k=5, scale=2):
        return ()

    assert Settings(product).sizes == {"m": 67, "k": 5}
    assert Settings(product, size={"scale": 3}).sizes == {"m": 67, "k": 5, "scale": 3}
    assert Settings(product, shapes=[(1, 2), {"m": 3}]).shapes == [{"m": 3, "k": 5}]
    assert Settings(lambda rng, shape: (), shapes=[(1, 2)]).sizes == {"shape": (1, 2)}
    for options in {"shapes": [(1, 2, 3)]}, {"shapes": []}, {"size": {"n": 1}}, {"large": True}:
        with pytest.raises(Error):
            Settings(product, **options)


@pytest.mark.parametrize("limits", [{"multiple_of": 0}, {"fixed": 3}])
def test_bad_limits_are_rejected(limits):
    with pytest.raises(Error):
        audit.Limits(**limits)


@pytest.mark.slow
def test_a_refusal_is_a_limit_on_our_sizes_and_a_failure_on_the_users():
    def checked(x):
        if x.size % 64:
            raise ValueError("whole blocks only")
        return 2 * x

    candidates = {"checked": checked, "accident": lambda x: 2 * x.reshape(-1, 64).ravel()}
    report = audit.check(double, candidates, sized, only="sizes")
    assert report["checked"].ok and "whole blocks only" in report["checked"].limits[0]
    assert not report["accident"].ok and "limit, sizes: It refuses size 1" in repr(report)
    assert "size 65" in audit.check(double, checked, sized, shapes=[64, 65], only="sizes").findings[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory", [normal, lambda rng: (np.sin(np.arange(99.0)),)], ids=["drawn", "constant"]
)
def test_no_timed_call_repeats_values_even_in_a_session(factory):
    def counting():
        def run(x):
            run.seen.append(x.tobytes())
            return 2 * x

        run.seen = []
        return run

    with audit.Session(double, audit.Candidate(setup=counting)) as session:
        calls = [
            session.check(factory, only="timed calls")["candidate"].verdicts["timed calls"] for _ in range(2)
        ]
        distinct = session.ask("candidate", lambda run: len(set(run.seen)))
    assert distinct > sum(verdict.evidence["calls"] for verdict in calls) >= 100


@pytest.mark.slow
def test_an_unstable_sort_is_no_rule_for_ties():
    def stable(x):
        return x.argsort(kind="stable")

    def backwards(x):
        return x.size - 1 - stable(x[::-1])

    assert audit.check(np.argsort, stable, normal, only=["ties", "special values", "offsets"]).ok
    assert not audit.check(stable, backwards, normal, only="ties").ok


@pytest.mark.slow
def test_nan_behind_a_causal_mask_is_a_doubt_but_nan_in_another_row_fails():
    def masking(x):
        return x @ np.triu(np.ones((40, 40)))

    def skipping(x):
        return x.cumsum(1)

    def statuses(reference, **candidates):
        options = {"match": audit.Close(1e-9, 1e-9), "only": "special values"}
        report = audit.check(reference, candidates, lambda rng: (rng.standard_normal((6, 40)),), **options)
        return [report[name].verdicts["special values"].status for name in report]

    def swallowing(x):
        return skipping(np.where(np.isnan(x), 0, x))

    assert statuses(masking, a=skipping, b=swallowing) == ["inconclusive", "fail"]
    assert statuses(skipping, a=masking, b=lambda x: np.eye(6) @ skipping(x)) == ["inconclusive", "fail"]


@pytest.mark.slow
def test_the_tolerance_that_is_suggested_is_not_vacuous():
    def tiny(x):
        return x / 1e6

    summary = audit.check(tiny, tiny, normal, audit.Close(1e-4, 1e-4), only="vacuity").findings[0]
    assert summary.endswith("rtol 0.0001 and atol 1e-07 would do.")
    assert audit.check(tiny, tiny, normal, audit.Close(1e-4, 1e-7), only="vacuity").ok


@pytest.mark.slow
def test_a_reference_whose_bits_vary_within_the_tolerance_is_used():
    def racy(x):
        return 2 * x * (1 + 1e-12 * np.random.default_rng().random())

    report = audit.assert_ok(racy, twice, normal, audit.Close(1e-9), skip="faster")
    assert report["candidate"].verdicts["calls"].status == "not run"
