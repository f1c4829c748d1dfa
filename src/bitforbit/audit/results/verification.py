"""Rechecking a seal: is the report as it was saved, and is it still about the files that are here now?"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bitforbit.audit.data.sources import MISSING, fingerprint
from bitforbit.audit.results import provenance, storage
from bitforbit.audit.results.report import Judged, Report, Verdict
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.text import counted


@dataclass(frozen=True)
class Verification(Judged):
    """`ok` says that the seal holds, whatever the audit found."""

    report: Report | None

    def __repr__(self) -> str:
        return f"Verification(ok={self.ok}, findings={self.findings}, doubts={self.doubts})"


def _now(path: str, root: Path | None) -> str:
    """Under a root, the longest tail of the path that exists there stands for it."""
    if root is None:
        return fingerprint(path)
    parts = [each for each in PurePosixPath(path.replace("\\", "/")).parts[1:] if each != ".."]
    found = (root.joinpath(*parts[first:]) for first in range(len(parts)))
    return next((fingerprint(str(each)) for each in found if each.is_file()), MISSING)


def _sources(sealed: Mapping[str, str], root: Path | None) -> Verdict:
    now = {path: _now(path, root) for path, hashed in sealed.items() if hashed != MISSING}
    missing = [path for path, hashed in now.items() if hashed == MISSING]
    if changed := [path for path, hashed in now.items() if hashed not in (MISSING, sealed[path])]:
        return Verdict("fail", f"Changed since the audit: {', '.join(changed[:5])}.", {"changed": changed})
    if missing:
        text = f"Not found: {', '.join(missing[:5])}. If they have moved, name their folder as the root."
        return Verdict("inconclusive", text, {"missing": missing})
    if not now:
        return Verdict("not run", "The audited code was in no file.")
    return Verdict("pass", f"{counted(len(now), 'file')} as in the audit.")


def _folder(folder: Path) -> Verdict:
    listed = manifest.read(folder, manifest.kind_of(folder) or storage.FORMAT.kind, 2**31)
    try:
        manifest.verify(folder, listed)
    except Error as error:
        return Verdict("fail", str(error))
    return Verdict("pass", f"{counted(len(listed.files), 'file')} of the {listed.kind} as saved.")


def verify(path: str | os.PathLike[str], root: str | os.PathLike[str] | None = None) -> Verification:
    """`root` is where the audited files have moved to. Any other saved folder has its files checked."""
    place, verdicts = storage.FORMAT.at(path), {}
    if root is not None and not Path(root).is_dir():
        raise Error(f"{root} is not a folder. Name the one that holds the audited files.")
    if place.name in (storage.JSON, storage.PAGE, manifest.NAME) and manifest.kind_of(place.parent):
        place = place.parent
    if place.is_dir():
        verdicts["files"] = _folder(place)
        if not storage.FORMAT.is_in(place) or verdicts["files"].status == "fail":
            return Verification(verdicts, None)
    try:
        report = storage.load(place)
    except storage.Damaged as error:
        return Verification(verdicts | {"report": Verdict("fail", str(error))}, None)
    after = report.seal.after
    verdicts["report"] = Verdict("pass", "Its content has the digest that it was sealed with.")
    verdicts["during the audit"] = report.verdicts["seal"]
    verdicts["sources"] = _sources(after.sources, None if root is None else Path(root))

    then = {key: each for key, each in after.environment.items() if not key.startswith("cuda:")}
    moved = provenance.changed(then, provenance.environment())
    if after.commit != provenance.commit_at(Path(root) if root else Path(after.commit_folder)):
        moved.append("the commit")
    text = (
        f"Different here and now: {', '.join(moved)}."
        if moved
        else "Software, processor and commit are the same."
    )
    verdicts["environment"] = Verdict("inconclusive" if moved else "pass", text)
    return Verification(verdicts, report)
