"""Compares two audit reports, for example from two machines or two commits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from bitforbit.audit.results import file_names, provenance, storage
from bitforbit.audit.results.report import CheckResults, Report, Result
from bitforbit.report import names_only

Sides = tuple[str | None, str | None]


@dataclass(frozen=True)
class Pair:
    """One candidate, or the reference, in both reports.

    Attributes:
        name: Its name.
        first: Its result in the first report, or None if it is not there.
        second: Its result in the second report, or None if it is not there.
        same_bits: Whether its outputs have equal digests. None unless both exist for the same inputs.
    """

    name: str
    first: Result | None
    second: Result | None
    same_bits: bool | None

    @property
    def verdicts(self) -> dict[str, Sides]:
        """Both statuses of each check whose status changed."""
        return {} if self.first is None or self.second is None else _changed_statuses(self.first, self.second)

    @property
    def speed(self) -> str:
        """How its speed-up moved: "higher", "lower", "no change shown" or "unknown".

        It is "higher" or "lower" only if the two confidence intervals do not overlap.
        """
        before, after = (None if side is None else side.speedup for side in (self.first, self.second))
        if not (before and after):
            return "unknown"
        if after.low > before.high:
            return "higher"
        return "lower" if after.high < before.low else "no change shown"


@dataclass(frozen=True)
class Comparison:
    """The differences between two reports. It is true if there are no findings.

    Attributes:
        same_inputs: Whether the seeds and the inputs' digests are equal. Only then are bits compared.
        pairs: The reference and then each candidate, with its results in both reports.
        setting: Both values of whatever differs in the match, seed, inputs, commit, environment and files.
        findings: A sentence for each output whose bits changed, and each check that fails only in the second
            report. A lower speed-up is not a finding.
    """

    same_inputs: bool
    pairs: tuple[Pair, ...]
    setting: Mapping[str, Sides]
    findings: list[str]

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


def _sides(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, Sides]:
    return {key: (first.get(key), second.get(key)) for key in provenance.changed(first, second)}


def _changed_statuses(*sides: CheckResults) -> dict[str, Sides]:
    return _sides(*({check: verdict.status for check, verdict in side.verdicts.items()} for side in sides))


def _setting(report: Report) -> dict[str, str]:
    """Files go by their bare names where those are unique, since two machines keep them in other folders."""
    before = report.seal.before
    digests = {name: before.sources[path] for path, name in file_names.short_names(before.sources).items()}
    bare = [name.rpartition("/")[2] for name in digests]
    setting = {"match": report.match, "seed": str(report.seed), "inputs": (before.inputs or "")[:16]}
    setting |= {"commit": before.commit} if before.commit else {}
    setting |= {key: names_only(value) for key, value in before.environment.items()}
    for short, (name, digest) in zip(bare, digests.items(), strict=True):
        setting[f"file {short if bare.count(short) == 1 else name}"] = digest[:16]
    return setting


def compare(first: Report | str | os.PathLike[str], second: Report | str | os.PathLike[str]) -> Comparison:
    """Compare two reports: their bits, verdicts, speed-ups and settings.

    Args:
        first: The earlier report, or the path of a saved one.
        second: The later report, or the path of a saved one.

    Returns:
        The differences.

    Raises:
        Error: If a path is not a readable report.

    Examples:
        >>> from bitforbit import audit
        >>> inputs = lambda rng: (rng.standard_normal(1000),)
        >>> before = audit.check(abs, abs, inputs, only="values")
        >>> after = audit.check(abs, lambda x: x, inputs, only="values")
        >>> audit.compare(before, after).findings
        ['candidate gave other bits for the same inputs.', "candidate now fails 'values'."]
    """
    one, other = (side if isinstance(side, Report) else storage.load(side) for side in (first, second))
    same_inputs = (one.seed, one.seal.before.inputs) == (other.seed, other.seal.before.inputs)

    def pair(name: str, a: Result | None, b: Result | None) -> Pair:
        digests = [result.digest for result in (a, b) if result is not None and result.digest]
        return Pair(name, a, b, digests[0] == digests[1] if same_inputs and len(digests) == 2 else None)

    names = {**one.results, **other.results}
    pairs = [pair(one.reference.name, one.reference, other.reference)]
    pairs += [pair(name, one.results.get(name), other.results.get(name)) for name in names]
    findings = [f"{row.name} gave other bits for the same inputs." for row in pairs if row.same_bits is False]
    changes = {row.name: row.verdicts for row in pairs[1:]} | {"The test": _changed_statuses(one, other)}
    for name, statuses in changes.items():
        findings += [f"{name} now fails {check!r}." for check, (_, now) in statuses.items() if now == "fail"]
    return Comparison(same_inputs, tuple(pairs), _sides(_setting(one), _setting(other)), findings)
