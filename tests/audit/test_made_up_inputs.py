"""The inputs that reach a candidate: as they were made, in the sizes asked for, and new in timed calls."""

import numpy as np
import pytest
from support.faults import double, normal, sized, twice

from bitforbit import Error, audit
from bitforbit.audit.data import inputs, variations
from bitforbit.audit.data.store import Store
from bitforbit.audit.settings import Settings
from bitforbit.audit.worker.arguments import PlacedArguments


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
