"""Tells a wrong gradient from another choice at a point where a function has no one derivative."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bitforbit.audit.data import floats, variations
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.tolerances import Close, is_exact
from bitforbit.audit.data.trees import Value, structural_difference
from bitforbit.audit.harness.comparison import compare, doubted
from bitforbit.audit.harness.reference_run import DRAWS, ReferenceRun
from bitforbit.audit.results.report import Verdict

_SINGULAR = (variations.TIES, variations.HALVES, *variations.OFFSETS, *variations.SPECIALS, *variations.RUNS)
_KINK = "It is right on other draws, so this may be a kink."


@dataclass(frozen=True)
class Suspect:
    """A case on which a candidate's gradients are not the reference's."""

    reference: ReferenceRun
    case: Case
    call: Callable[[Case], Value]  # runs the candidate's backward pass

    def reviewed(self, output: Value, verdict: Verdict, ties_agree: bool) -> Verdict:
        """Return the final verdict. `ties_agree` says whether the forward pass was right on ties."""
        reference, case = self.reference, self.case
        expected = reference.output_for(case)
        if not expected or structural_difference(expected, output):
            return verdict
        if ties_agree and case.variation == variations.TIES and (text := self._wrong_total(case, output)):
            verdict = Verdict("fail", f"On ties: {text}", verdict.evidence)
            return doubted(verdict, _KINK) if self._is_kink(self._wrong_total) else verdict
        if verdict.status != "fail":
            return verdict
        if case.variation in _SINGULAR:
            spoils = reference.is_finite(expected) and not reference.is_finite(output)
            if spoils and self._is_proper_input():
                return verdict
            return doubted(verdict, "The derivative may not be unique there.")
        if is_exact(reference.settings.match):
            return verdict
        is_kink = self._is_kink(lambda one, got: compare(reference, one, got).status == "fail")
        return doubted(verdict, _KINK) if is_kink else verdict

    def _is_proper_input(self) -> bool:
        """A mask of -infinity is one. With other such values, it depends on the formula where NaN arises."""
        case = self.case
        if case.variation in variations.INFINITIES:
            return case.variation != "+infinity" and case.target not in case.inputs.cotangents
        return case.variation not in variations.NANS

    def _wrong_total(self, case: Case, output: Value) -> str | None:
        """Describe an input's gradient whose total is wrong, if there is one.

        Equal values may share a gradient in any way. But moving them all together keeps them equal, so the
        derivative in that direction, which is the total, is unique.
        """
        reference, match = self.reference, self.reference.settings.match
        expected, store = reference.output_for(case), reference.workspace.store
        if expected is None or structural_difference(expected, output):
            return None
        for theirs, ours in zip(expected.leaves, output.leaves, strict=True):
            right, got = floats.wide(store.get(theirs)), floats.wide(store.get(ours))
            share = max(
                float(floats.info(ours.dtype).eps) ** 0.5, match.rtol if isinstance(match, Close) else 0
            )
            is_input = any(theirs.path.endswith(f"[{leaf.path!r}]") for leaf in case.inputs.leaves)
            scale = max(np.abs(right).sum(), reference.forward_magnitude * share)
            if is_input and abs(got.sum() - right.sum()) > share * scale:
                totals = f"adds up to {got.sum():.4g} and should add up to {right.sum():.4g}"
                return f"{ours.path} {totals}, however equal values share it."
        return None

    def _is_kink(self, is_wrong: Callable[[Case, Value], object]) -> bool:
        """Rounding may put an element beyond a kink, as of ReLU. That repeats, but only on those inputs."""
        reference, case, sizes = self.reference, self.case, self.case.inputs.sizes
        if not is_wrong(case, self.call(case)):
            return False
        for number in DRAWS, DRAWS + 1:
            other = reference.draw(
                number, None if repr(sizes) == repr(reference.settings.sizes) else sizes
            ).inputs
            arrays = (
                replace(new, placement=old.placement) if new.argument == other.count else new
                for new, old in zip(other.arrays, case.inputs.arrays, strict=False)
            )
            again = replace(case, inputs=replace(other, arrays=tuple(arrays)))
            if reference.skip_reason(again) or is_wrong(again, self.call(again)):
                return False
        return True
