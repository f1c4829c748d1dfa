"""Integer and boolean inputs of the audit's own making. They may be indices, so each value is a safe one."""

from collections.abc import Iterator

import numpy as np

from bitforbit.audit.candidate import written_arguments
from bitforbit.audit.data import variations
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.harness.candidate_run import CandidateRun, failed
from bitforbit.audit.harness.comparison import doubted
from bitforbit.audit.harness.process import WorkerDied
from bitforbit.audit.results.report import Verdict


def _swept(run: CandidateRun, cases: list[Case], pass_text: str) -> Verdict:
    """A bad index may kill the worker or spoil its GPU, and the other checks can still run in a new one."""
    try:
        verdict = run.sweep(cases, pass_text)
    except WorkerDied as failure:
        verdict = failed(failure, run.activity)
    run.pool.drop_if_faulted(0)
    return verdict


def _look_drawn(host: np.ndarray) -> bool:
    """Offsets and permutations do not, and a kernel may rely on their order or on their completeness."""
    lines = np.moveaxis(host, int(np.argmax(host.shape)), -1)
    is_permutation = any((np.diff(np.sort(one)) == 1).all() for one in (lines, host, host.reshape(-1)))
    return not (is_permutation or (lines[..., 1:] >= lines[..., :-1]).all())


def repeated_indices(run: CandidateRun) -> Verdict:
    """Indices drawn from a large range seldom collide, which hides a scatter that does not accumulate.

    A forward pass may need distinct ones. But if it is right on equal ones, its backward pass must be too.
    """
    drawn = run.reference.base.inputs
    cases = [
        Case(f"repeats in {array.leaf.path}", drawn, variations.REPEATS, number)
        for number, array in enumerate(drawn.arrays)
        if array.leaf.dtype.kind in "iu" and array.leaf.dtype.itemsize >= 4 and not array.is_output
        and array.leaf.size and max(array.leaf.shape, default=0) > 3
        and _look_drawn(run.store.get(array.leaf))
    ]  # fmt: skip
    if not cases:
        return Verdict("not run", "It takes no integers that look like drawn indices.")
    verdict = _swept(run, cases[: variations.MAX_TARGETS], "Right on {} with repeated indices.")
    if verdict.status == "fail" and not run.passed_forward("indices"):
        return doubted(verdict, "It may be meant for distinct indices only.")
    return verdict


def _masked_cases(run: CandidateRun) -> Iterator[Case]:
    reference, drawn = run.reference, run.reference.base.inputs
    labels = (run.forward or run).reference.ignored_labels
    written = *written_arguments(run.candidate), *written_arguments(reference.pool.candidate)
    for number, array in enumerate(drawn.arrays):
        leaf, is_boolean = array.leaf, array.leaf.dtype.kind == "b"
        if leaf.dtype.kind not in "biu" or leaf.size < 2 or array.is_output or array.argument in written:
            continue
        host, label, has_rows = run.store.get(leaf), labels.get(number), len(leaf.shape) > 1
        if label is not None:
            for name in variations.IGNORED:
                yield Case(f"{name} of {label} in {leaf.path}", drawn, name, number, stand_in=label)
        elif host.min() == host.max() and (is_boolean or (has_rows and host.max() == 1)):
            yield Case(f"padding in {leaf.path}", drawn, variations.PADDING, number)
        # A mask that is the same in every draw has a pattern, such as a causal one, that code may rely on.
        elif is_boolean and has_rows and leaf not in reference.draws[-1].inputs.leaves:
            # An empty row may lead to NaN, and that to an assertion on a GPU.
            on_gpu = reference.pool[0].ask(run.limit_s(reference.base), "gpus")
            for name in () if on_gpu else variations.WHOLE_ROWS:
                yield Case(f"{name} in {leaf.path}", drawn, name, number)


def masks(run: CandidateRun) -> Verdict:
    """Test inputs seldom leave anything out, and real batches do: by an ignored label, or by padding."""
    if not (cases := list(_masked_cases(run))):
        return Verdict("not run", "It takes no mask to vary, and no labels of a PyTorch loss.")
    return _swept(run, cases[: 2 * variations.MAX_TARGETS], "Right on {} with ignored labels or other masks.")
