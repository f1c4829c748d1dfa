"""Two reports side by side, from two machines or two commits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from bitforbit.audit.results import provenance, storage
from bitforbit.audit.results.report import Report, Result

Sides = tuple[str | None, str | None]


@dataclass(frozen=True)
class Pair:
    """One candidate, or the reference, in both reports. A side that lacks it is None."""

    name: str
    first: Result | None
    second: Result | None
    same_bits: bool | None  # None unless both gave an output for the same inputs

    @property
    def verdicts(self) -> dict[str, Sides]:
        """The checks whose status changed."""
        if self.first is None or self.second is None:
            return {}
        return _sides(
            *(
                {check: each.status for check, each in side.verdicts.items()}
                for side in (self.first, self.second)
            )
        )

    @property
    def speed(self) -> str:
        """How its speed-up over the reference moved. Times from two machines say less."""
        before, after = (None if each is None else each.speedup for each in (self.first, self.second))
        if not (before and after):
            return "unknown"
        return (
            "higher" if after.low > before.high else "lower" if after.high < before.low else "no change shown"
        )


@dataclass(frozen=True)
class Comparison:
    same_inputs: bool
    pairs: tuple[Pair, ...]  # the reference's first
    setting: Mapping[str, Sides]  # what differs in the match, the commit, the environment and the sources
    findings: list[str]  # other bits for the same inputs, and checks that fail only in the second report

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


def _sides(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, Sides]:
    return {key: (first.get(key), second.get(key)) for key in provenance.changed(first, second)}


def _setting(report: Report) -> dict[str, str]:
    """Files go by their names where those are unique, since two machines keep them in other folders."""
    sealed = report.seal.before
    names = [PurePosixPath(path.replace("\\", "/")).name for path in sealed.sources]
    files = {
        f"file {name if names.count(name) == 1 else path}": hashed[:16]
        for name, (path, hashed) in zip(names, sealed.sources.items(), strict=True)
    }
    about = {"match": report.match, "seed": str(report.seed), "inputs": (sealed.inputs or "")[:16]}
    return about | ({"commit": sealed.commit} if sealed.commit else {}) | dict(sealed.environment) | files


def compare(first: Report | str | os.PathLike[str], second: Report | str | os.PathLike[str]) -> Comparison:
    """Each is a report, or the path of a saved one."""
    one, other = (each if isinstance(each, Report) else storage.load(each) for each in (first, second))
    same_inputs = (one.seed, one.seal.before.inputs) == (other.seed, other.seal.before.inputs)

    def pair(name: str, a: Result | None, b: Result | None) -> Pair:
        digests = [each.digest for each in (a, b) if each is not None and each.digest]
        return Pair(name, a, b, digests[0] == digests[1] if same_inputs and len(digests) == 2 else None)

    pairs = [pair(one.reference.name, one.reference, other.reference)]
    pairs += [
        pair(name, one.results.get(name), other.results.get(name))
        for name in {**one.results, **other.results}
    ]
    findings = [
        f"{each.name} gave other bits for the same inputs." for each in pairs if each.same_bits is False
    ]
    changes = {each.name: each.verdicts for each in pairs[1:]}
    changes["The test"] = _sides(
        *({check: each.status for check, each in side.verdicts.items()} for side in (one, other))
    )
    findings += [
        f"{name} now fails {check!r}."
        for name, its in changes.items()
        for check, (_, now) in its.items()
        if now == "fail"
    ]
    return Comparison(same_inputs, tuple(pairs), _sides(_setting(one), _setting(other)), findings)
