"""Verifies a saved report: that it is unchanged, and that the audited files still are what they were."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bitforbit.audit.data.sources import MISSING, fingerprint
from bitforbit.audit.results import file_names, provenance, storage
from bitforbit.audit.results.report import CheckResults, Report, Verdict
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path
from bitforbit.core.text import counted
from bitforbit.report import names_only

_SAME_ENVIRONMENT = "Software, processor and commit are the same."


@dataclass(frozen=True)
class Verification(CheckResults):
    """The outcome of `verify`. `ok` means that nothing has changed, whether or not the audit itself passed.

    Attributes:
        verdicts: By check: "files", "report", "during the audit", "sources" and "environment".
        report: The report, or None if it is damaged or the folder holds something else.
    """

    report: Report | None

    def __repr__(self) -> str:
        return f"Verification(ok={self.ok}, findings={self.findings}, doubts={self.doubts})"


def _digests_now(recorded: Mapping[str, str], root: Path | None) -> dict[str, str]:
    """Hash the files again. A key is a full path if that is known here, and otherwise a short name."""
    names = [name for name in recorded if not file_names.is_absolute(name)]
    in_root = root and all((root / name).is_file() for name in names)  # Then there is nothing to guess.
    nested = file_names.search(names, root) if root and not in_root else {}
    digests = {}
    for path, digest in recorded.items():
        files = file_names.tails(path, root or Path.cwd())
        if path not in names or in_root:
            files = files[:1] if root else [Path(path)]
        found = {fingerprint(str(file)) for file in (*files, *nested.get(path, ()))}
        # A file that only shares the name, in a folder that nobody named, may belong to another project.
        certain = root or path not in names or found == {digest}
        digests[path] = found.pop() if certain and len(found) == 1 else MISSING
    return digests


def _sources(recorded: Mapping[str, str], root: Path | None) -> Verdict:
    now = _digests_now({path: digest for path, digest in recorded.items() if digest != MISSING}, root)
    if changed := [path for path, digest in now.items() if digest not in (MISSING, recorded[path])]:
        return Verdict("fail", f"Changed since the audit: {', '.join(changed[:5])}.", {"changed": changed})
    if missing := [path for path, digest in now.items() if digest == MISSING]:
        text = f"Not found, or ambiguous: {', '.join(missing[:5])}. Name their folder as the root."
        return Verdict("inconclusive", text, {"missing": missing})
    if not now:
        return Verdict("not run", "The audited code was in no file.")
    return Verdict("pass", f"{counted(len(now), 'file')} as in the audit.")


def _folder(folder: Path) -> Verdict:
    try:
        listed = manifest.read(folder, manifest.kind_of(folder) or storage.FORMAT.kind, 2**31)
    except manifest.Damaged as error:
        return Verdict("fail", str(error))
    try:
        manifest.verify(folder, listed)
    except Error as error:
        return Verdict("fail", str(error))
    return Verdict("pass", f"{counted(len(listed.files), 'file')} of the {listed.kind} as saved.")


def verify(path: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> Verification:
    """Check that a saved report, and the files that it audited, are unchanged. No audited code is run.

    For any other saved folder, such as a run or a study, only its own files are checked.

    Args:
        path: The report's folder or JSON file.
        root: The audited files' folder, if they have moved or the report is from another machine.

    Returns:
        A verdict for each part. A changed file is a failed verdict and not an exception.

    Raises:
        Error: If `path` is not something that bitforbit saved, or `root` is not a folder.

    Examples:
        >>> from bitforbit import audit
        >>> report = audit.check(abs, abs, lambda rng: (rng.standard_normal(1000),), only="values")
        >>> audit.verify(report.save("abs-audit")).ok
        True
    """
    location, verdicts = storage.FORMAT.at(path), {}
    root = None if root is None else user_path(root).absolute()
    if root and not root.is_dir():
        raise Error(f"{root} is not a folder. Name the one that holds the audited files.")
    if location.name in (storage.JSON, storage.PAGE, manifest.NAME) and manifest.kind_of(location.parent):
        location = location.parent
    if location.is_dir():
        verdicts["files"] = _folder(location)
        if not storage.FORMAT.is_in(location) or verdicts["files"].status == "fail":
            return Verification(verdicts, None)
    try:
        report = storage.load(location)
    except manifest.Damaged as error:
        return Verification(verdicts | {"report": Verdict("fail", str(error))}, None)
    after, (folder, paths) = report.seal.after, storage.local_paths(report)
    verdicts["report"] = Verdict("pass", "Its content has the digest that it was saved with.")
    verdicts["during the audit"] = report.verdicts["seal"]
    recorded = {paths.get(name, name): digest for name, digest in after.sources.items()}
    verdicts["sources"] = _sources(recorded, root)

    then, now = (
        {key: names_only(value) for key, value in environment.items() if not key.startswith("cuda:")}
        for environment in (after.environment, provenance.environment())
    )
    changes = provenance.changed(then, now)
    if after.commit != provenance.commit_at(root or Path(folder if file_names.is_absolute(folder) else ".")):
        changes.append("the commit")
    text = f"Different here and now: {', '.join(changes)}." if changes else _SAME_ENVIRONMENT
    verdicts["environment"] = Verdict("inconclusive" if changes else "pass", text)
    return Verification(verdicts, report)
