"""Inputs of the audit's own making: other floats, layouts and sizes than the user's."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bitforbit.audit.data import variations
from bitforbit.audit.data.inputs import Case, Inputs, Placement
from bitforbit.audit.data.tolerances import Bits
from bitforbit.audit.harness.candidate_run import ALREADY_WRONG, CandidateRun, limited
from bitforbit.audit.results.report import Verdict
from bitforbit.audit.worker.arguments import destination, geometry
from bitforbit.core.errors import Error

SIZES = (1, 2, 3, 7, 31, 32, 33, 63, 65, 127, 129, 255, 256, 257, 509, 1023, 1025, 4099, 65_537)
_MAX_GROWN_BYTES = 1 << 18  # Inputs up to this size are also tried four times as long.
_NO_FLOATS = Verdict("not run", "It takes no floating-point arrays.")


def _of_finite_values(run: CandidateRun, labels: dict[str, str], pass_text: str) -> Verdict:
    reference = run.reference
    if not variations.variable(reference.base.inputs):
        return _NO_FLOATS
    strict = isinstance(run.settings.match, Bits) or not reference.is_finite(reference.expected)

    def skip_reason(case: Case) -> str | None:
        output = reference.output_for(case)
        usable = strict or not output or reference.is_finite(output)
        return None if usable else "the reference is not finite there"

    varied = [Case(label, reference.base.inputs, variation) for variation, label in labels.items()]
    return run.sweep(varied, pass_text, skip_reason)


def signs_and_scales(run: CandidateRun) -> Verdict:
    names = *variations.SIGNS, *variations.SCALES
    labels = {name: name if name.startswith("mixed") else f"inputs {name}" for name in names}
    return _of_finite_values(run, labels, "Right on {} of other signs and scales.")


def offsets(run: CandidateRun) -> Verdict:
    labels = {name: name for name in variations.OFFSETS}
    return _of_finite_values(run, labels, "Right on {} whose mean is far larger than their spread.")


def ties(run: CandidateRun) -> Verdict:
    labels = {name: name for name in (variations.TIES, variations.HALVES)}
    return _of_finite_values(run, labels, "Right on {} with many equal values.")


def special_values(run: CandidateRun) -> Verdict:
    drawn, finite = run.reference.base.inputs, run.candidate.limits.finite
    if not (targets := variations.variable(drawn)[: variations.MAX_TARGETS]):
        return _NO_FLOATS
    # Overflow on the largest numbers depends on the order of summing, which a tolerance permits.
    specials = variations.SPECIALS if isinstance(run.settings.match, Bits) else variations.SPECIALS[:-1]
    varied = [
        Case(f"{variation} in {drawn.arrays[target].leaf.path}", drawn, variation, target)
        for target in targets
        for variation in (*specials, *variations.RUNS)
        if not (finite and variation in (*variations.INFINITIES, *variations.NANS))
        and ("columns" not in variation or len(drawn.arrays[target].leaf.shape) > 1)
    ]
    verdict = run.sweep(varied, "Right on {} with special values, alone and in runs.")
    return limited("It is declared to need finite values.", verdict) if finite else verdict


def _cotangent_views(drawn: Inputs) -> Iterator[Case]:
    """Lay out the cotangents alone, as autograd does after a transpose, a slice, a sum or a mean."""
    for layout in "transposed", "sliced", "broadcast", "row-broadcast":
        arrays = list(drawn.arrays)
        for number in drawn.cotangents:
            shape, order = arrays[number].leaf.shape, arrays[number].order
            _, strides, offset = geometry(shape, order, None if "broadcast" in layout else layout)[0]
            if "broadcast" in layout:
                strides = (*(stride * (layout != "broadcast") for stride in strides[:-1]), 0)
            if shape and arrays[number].leaf.size:
                arrays[number] = replace(arrays[number], placement=Placement(number, offset, strides))
        if tuple(arrays) != drawn.arrays:
            yield Case(f"{layout} cotangents", replace(drawn, arrays=tuple(arrays)))


def views(run: CandidateRun) -> Verdict:
    drawn, limits = run.reference.base.inputs, run.candidate.limits
    ranks = [len(array.leaf.shape) for array in drawn.arrays if destination(array, run.candidate)[0].mutable]
    if not (any(ranks) or drawn.cotangents):
        return Verdict("not run", "It takes no arrays that can be views.")
    left_out = {"transposed": limits.contiguous or max(ranks, default=0) < 2, "sliced": limits.contiguous}
    layouts = [name for name in variations.LAYOUTS if any(ranks) and not left_out.get(name, limits.aligned)]
    varied = [*_cotangent_views(drawn), *(Case(f"{name} views", drawn, layout=name) for name in layouts)]
    verdict = run.sweep(varied, f"Right on {{}}: {', '.join(case.label for case in varied)}.")
    needs = " and ".join(["contiguous"] * limits.contiguous + ["aligned"] * limits.aligned)
    return limited(f"It is declared to need {needs} arrays.", verdict) if needs else verdict


def _awkward_sizes(usual: dict[str, int], free: list[str]) -> Iterator[dict[str, int]]:
    """Yield changes to the usual sizes. Several are varied one at a time, so that each tail shows."""
    if len(usual) == 1:
        ((name, size),) = usual.items()
        chosen = {one for one in (*SIZES, size - 1, size + 1, 2 * size) if 0 < one <= max(2 * size, 33)}
        yield from ({name: one} for one in sorted(chosen))
        return
    for change in (lambda size: size + 1), (lambda size: 2 * size), (lambda size: size - 1), (lambda _: 1):
        yield from ({name: change(usual[name])} for name in free if change(usual[name]) > 0)
    yield {name: 2 * usual[name] + 1 for name in free}  # for sizes that must be equal


def _sized_cases(run: CandidateRun, free: list[str]) -> Iterator[Case]:
    reference, usual, step = run.reference, run.settings.sizes, run.candidate.limits.multiple_of
    tried: list[dict[str, Any]] = [usual]

    def drawn(changes: dict[str, int]) -> list[Case]:
        sizes = usual | {name: -(-size // step) * step for name, size in changes.items()}
        if sizes not in tried:
            tried.append(sizes)
            with contextlib.suppress(Error):
                return [reference.draw(0, sizes)]
        return []

    for changes in _awkward_sizes(usual, free):
        yield from drawn(changes)
    for name in free:
        nbytes = reference.base.nbytes + reference.expected.nbytes
        for size in 4 * usual[name] + 1, 16 * usual[name] + 1:
            cases = drawn({name: size}) if nbytes <= _MAX_GROWN_BYTES else []
            yield from cases
            output = reference.output_for(cases[0]) if cases else None
            nbytes = cases[0].nbytes + output.nbytes if output else _MAX_GROWN_BYTES + 1
    if len(usual) == 1:  # Empty inputs come last, as the likeliest to crash the process.
        yield from drawn({free[0]: 0})


def sizes(run: CandidateRun) -> Verdict:
    reference, limits, usual = run.reference, run.candidate.limits, run.settings.sizes
    if run.settings.shapes is not None:
        return run.sweep(reference.shapes, "Right on {} of the listed shapes.")
    if not usual:
        return Verdict("not run", "The inputs take no size.")
    fixed = [name for name in usual if limits.fixes(name)]
    if not (free := [name for name in usual if name not in fixed]):
        return limited("Its sizes are declared fixed.")

    def skip_reason(case: Case) -> str | None:
        outputs = reference.output_for(case) or reference.expected, reference.expected
        ranks = [[len(leaf.shape) for leaf in output.leaves] for output in outputs]
        squeezed = len(ranks[0]) == len(ranks[1]) and ranks[0] != ranks[1]
        return "the reference's result loses an axis there" if squeezed else None

    verdict = run.sweep(_sized_cases(run, free), "Right on {} of awkward sizes.", skip_reason)
    if verdict.status == "fail":
        verdict = replace(verdict, summary=f"{verdict.summary} Declare Limits if it is for some sizes only.")
    if limits.multiple_of > 1:
        verdict = limited(f"It is declared to need multiples of {limits.multiple_of:,}.", verdict)
    return limited(f"Declared fixed: {', '.join(fixed)}.", verdict) if fixed else verdict


def large(run: CandidateRun) -> Verdict:
    """Check a size beyond 32-bit indices. It runs only on request, and then ignores the time limit."""
    if (size := run.settings.large) is None:
        return Verdict("not run", "Not asked for. Pass large=True.")
    if run.is_wrong:
        return ALREADY_WRONG
    try:
        case = run.reference.draw(0, dict.fromkeys(run.settings.sizes, size))
    except Error as error:
        return Verdict("inconclusive", str(error))
    memory = run.pool.workspace.memory
    memory.copied_bytes = max(memory.copied_bytes, case.nbytes // 2)  # It is never kept, so has fewer copies.
    if (expected := run.reference.output_for(case)) is None:
        return Verdict("inconclusive", f"On {case.label}, {run.reference.skip_reason(case)}.")
    largest = max((leaf.size for leaf in (*expected.leaves, *case.inputs.leaves)), default=0)
    if (verdict := run.judge(case, run.call(case).output)).status != "pass":
        return verdict
    if largest <= 2**31:
        return Verdict("inconclusive", f"Right, but the largest array has only {largest:,} elements.")
    return Verdict("pass", f"Right with an array of {largest:,} elements.")
