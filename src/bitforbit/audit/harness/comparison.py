"""The verdict on one output: against the reference's, and where that is in doubt against the oracle's."""

from dataclasses import replace

import numpy as np

from bitforbit.audit.data import floats, variations
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Close, Difference, Match, difference, is_exact, wrong_elements
from bitforbit.audit.data.trees import Value, structural_difference
from bitforbit.audit.harness.reference_run import ReferenceRun
from bitforbit.audit.results.report import Verdict

SAME = Verdict("pass", "")
_MAX_DESCRIBED = 8
_NOISE_MARGIN = 16
_AS_EXACT = 4  # A candidate whose error is within this factor of the reference's only rounds differently.
_MAX_ORACLE_GAP = 0.1  # relative. An oracle further from the reference computes something else.
_STAND_INS = (1000.0, -300.0)
_ORDER = ("fail", "inconclusive", "pass")


class _Array:
    """One array of an output, beside the reference's."""

    def __init__(
        self, reference: ReferenceRun, case: Case, expected: Value, output: Value, number: int
    ) -> None:
        self._reference, self._case, self._store = reference, case, reference.workspace.store
        self._output, self._number, self._leaf = expected, number, expected.leaves[number]
        self._expected, self._got = self._store.get(self._leaf), self._store.get(output.leaves[number])
        self._is_float, self._is_backward = (
            floats.is_float(self._leaf.dtype),
            case.inputs.backward is not None,
        )
        self.nearer = False  # whether it passes only because the oracle is on its side
        self.doubt = ""
        self.diff: Difference

    def _counterpart(self, other: Value | None) -> np.ndarray | None:
        """Return this array in another output."""
        leaves = (leaf for leaf in (other.leaves if other else ()) if leaf.path == self._leaf.path)
        leaf = next(leaves, None)
        fits = leaf and leaf.shape == self._leaf.shape and floats.is_float(leaf.dtype) == self._is_float
        return self._store.get(leaf) if leaf and fits else None

    def _magnitudes(self) -> tuple[float, float]:
        """Return the array's largest magnitude before any cancelling, and that for the user's own inputs."""
        size, usual = floats.largest(self._expected), self._counterpart(self._reference.expected)
        usual_size = size if usual is None else floats.largest(usual)
        cancels = self._case.variation in variations.SIGNS or (self._is_backward and not self._case.variation)
        return max(size, usual_size) if cancels else size, usual_size

    def _match(self) -> Match:
        """A gradient is a sum of another magnitude than the result, so an absolute tolerance is rescaled."""
        match = self._reference.settings.match
        if not (self._is_backward and isinstance(match, Close)):
            return match
        relative = max(match.rtol, match.atol / max(1, self._reference.forward_magnitude))
        return replace(match, atol=relative * self._magnitudes()[0])

    def _settled_by_oracle(self, truth: np.ndarray, match: Match) -> np.ndarray:
        """Return the reference's array, with the candidate's elements wherever the oracle supports them."""
        settled = np.array(self._expected)
        trusted = self._is_float and floats.largest(truth, settled) <= _MAX_ORACLE_GAP * floats.largest(truth)
        with np.errstate(all="ignore"):
            for _, (expected, got, true) in floats.chunks(settled, self._got, truth):
                right = ~wrong_elements(true.astype(got.dtype), got, match)
                if trusted:
                    errors = [np.abs(floats.wide(side) - floats.wide(true)) for side in (got, expected)]
                    right |= (errors[0] <= errors[1]) & np.isfinite(errors[1]) & (errors[1] > 0)
                np.copyto(expected, got, where=right & wrong_elements(expected, got, match))
        return settled

    def _unaffected(self) -> np.ndarray:
        """Mark the elements that no finite number in the planted places changes, as behind a causal mask."""
        reference, case = self._reference, self._case
        cases = (
            replace(case, variation=None, target=None),
            *(replace(case, stand_in=one) for one in _STAND_INS),
        )
        arrays = [self._counterpart(reference.output_for(one)) for one in cases]
        if any(array is None for array in arrays):
            return np.zeros(self._leaf.shape, bool)
        return np.asarray((arrays[0] == arrays[1]) & (arrays[0] == arrays[2]))

    def _defensible(self) -> np.ndarray:
        """Mark the elements at which a planted infinity or NaN has more than one defensible effect."""
        expected, variation = self._expected, self._case.variation
        if not self._is_float or variation not in (*variations.INFINITIES, *variations.NANS):
            return np.zeros(expected.shape, bool)
        theirs, ours = np.isnan(expected), np.isnan(self._got)
        # One side multiplies by a zero that the other skips. That may not spoil another member of the batch.
        spoilt = (~np.isfinite(expected)).any(tuple(range(1, expected.ndim)), keepdims=True)
        defensible = (theirs != ours) & spoilt & self._unaffected()
        if expected.ndim > 1:  # A softmax over nothing is zeros in some libraries, and NaN by the formula.
            # If the mask is a finite number, and only the scores are infinite, it is a plain mean.
            differs = ours | (variation in variations.INFINITIES and expected.shape[-1] > 1)
            defensible |= differs & (expected == 0).all(-1, keepdims=True)
        if variation in variations.INFINITIES:  # Whether inf - inf arises depends on the formula.
            defensible |= theirs | (ours & (np.isinf(expected) | theirs.any()))
        return np.asarray(defensible)

    def _allowance(self, match: Match) -> float:
        """Return the error that rounding may explain on inputs for which the tolerance was not chosen.

        The tolerance is applied to the array's largest magnitude. It is widened by half of the format's
        digits, and by how far the reference's output moves when the last bits of the inputs change.
        """
        moved = self._counterpart(
            self._reference.output_for(replace(self._case, perturbed=self._case.perturbed + 1))
        )
        if not self._is_float:  # An index that rounding can move may move anywhere.
            return 0.0 if moved is None or np.array_equal(moved, self._expected) else np.inf
        (size, usual_size), eps = self._magnitudes(), float(floats.info(self._leaf.dtype).eps)
        is_half = self._leaf.dtype.itemsize <= 2  # Half of so few digits would excuse anything.
        error = size * (2 * eps if is_half else eps**0.5)
        if isinstance(match, Close):
            growth = size / usual_size if usual_size and not self._is_backward else 1
            error += match.rtol * size + match.atol * max(1, growth)
        if moved is not None:
            error += (1 if is_half else _NOISE_MARGIN) * floats.largest(self._expected, moved)
        return error + self._zero_gradient()

    def _zero_gradient(self) -> float:
        """A gradient that is zero in theory, as of a bias before a norm, holds the others' rounding."""
        if not self._is_backward:
            return 0.0
        largest = max(floats.largest(self._store.get(leaf)) for leaf in self._output.leaves)
        return _NOISE_MARGIN * min(float(floats.info(self._leaf.dtype).eps), 1e-5) * largest

    def compare(self) -> None:
        """Set `diff`, and `nearer` or `doubt` if the elements outside the tolerance have an explanation."""
        path, match, case, got = self._leaf.path, self._match(), self._case, self._got
        if self._is_backward and case.variation and not is_exact(match):
            # A gradient that is not finite is useless, and whether it is NaN depends on the formula.
            got = np.where(np.isfinite(got) | np.isfinite(self._expected), got, self._expected)
            self._got = got
        self.diff = difference(path, self._expected, got, match)
        if not self.diff.wrong or is_exact(match):
            return
        expected = self._expected
        if (truth := self._counterpart(self._reference.oracle_for(case))) is not None:
            expected = self._settled_by_oracle(truth, match)
            if not (diff := difference(path, expected, got, match)).wrong:
                self.diff, self.nearer = replace(self.diff, wrong=0), True
                return
            self.diff = diff
        if not self._is_backward and self._reference.is_given(case):
            return
        diff = difference(
            path, np.where(self._defensible(), got, expected), got, match, self._allowance(match)
        )
        if diff.beyond_allowance:
            self.diff = diff
        elif diff.wrong < self.diff.wrong:
            self.doubt = "Both are defensible there."
        elif (
            truth is not None
            and self._is_float
            and floats.largest(got, truth)
            <= (_AS_EXACT * floats.largest(self._expected, truth) + self._zero_gradient())
        ):
            self.diff = replace(self.diff, wrong=0)
        else:
            self.doubt = "On such inputs rounding may explain that."

    @property
    def status(self) -> str:
        return "pass" if not self.diff.wrong else "inconclusive" if self.doubt else "fail"


def _against(reference: ReferenceRun, case: Case, output: Value) -> Verdict:
    expected = reference.output_for(case)
    assert expected is not None
    if output == expected:
        return SAME
    if text := structural_difference(expected, output):
        return Verdict("fail", f"On {case.label}: {text}")
    numbers = [number for number, leaf in enumerate(output.leaves) if leaf != expected.leaves[number]]
    arrays = [_Array(reference, case, expected, output, number) for number in numbers]
    for array in arrays:
        array.compare()
    arrays.sort(key=lambda array: _ORDER.index(array.status))
    worst, diffs = arrays[0], [array.diff.evidence() for array in arrays[:_MAX_DESCRIBED]]
    evidence = {"case": case.label, "differences": diffs}
    if worst.status == "pass":
        return Verdict("pass", "", evidence | {"nearer_the_oracle": any(array.nearer for array in arrays)})
    text = f"On {case.label}: {worst.diff} {worst.doubt}".strip()
    return Verdict("inconclusive" if worst.doubt else "fail", text, evidence)


def compare(reference: ReferenceRun, case: Case, output: Value) -> Verdict:
    """Compare an output with the reference's, which must exist for this case."""
    verdict, plain = _against(reference, case, output), replace(case, layout=None)
    if verdict.status != "pass" and case.layout and reference.output_for(plain):
        # A layout may change the reference's own order of summing, or of drawing random numbers.
        verdict = max(verdict, _against(reference, plain, output), key=lambda one: _ORDER.index(one.status))
    if verdict.status != "fail":
        return verdict
    if case.variation in variations.WHOLE_ROWS:
        return doubted(verdict, "Libraries disagree on a row that is wholly masked.")
    if (
        case.variation == variations.HALVES
        and not is_exact(reference.settings.match)
        and reference.is_finite(output)
    ):
        return doubted(verdict, "At a threshold, rounding may decide.")
    makes_ties = case.variation in (variations.TIES, variations.HALVES, *variations.OFFSETS, *variations.RUNS)
    if case.variation in variations.SPECIALS:  # These few equal values can matter only to indices.
        makes_ties = not all(floats.is_float(leaf.dtype) for leaf in output.leaves)
    if makes_ties and not reference.has_rule_for_ties:
        return doubted(verdict, "But the reference orders equal values by no rule.")
    return verdict


def doubted(verdict: Verdict, reason: str) -> Verdict:
    return replace(verdict, status="inconclusive", summary=f"{verdict.summary} {reason}")
