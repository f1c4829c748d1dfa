"""Saves and loads a report: versioned JSON, in a folder with its HTML page and a manifest."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from bitforbit import __version__
from bitforbit.audit.results import file_names
from bitforbit.audit.results.report import Provenance, Report, Result, Snapshot, Speedup, Timing, Verdict
from bitforbit.audit.tracing import Trace
from bitforbit.core import cache, manifest
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable
from bitforbit.core.folders import Format
from bitforbit.core.jsonable import jsonable
from bitforbit.report import names_only

FORMAT = Format("report", 1)
JSON, PAGE = "report.json", "report.html"
_MAX_BYTES = 1 << 28


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "name" else _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return names_only(value) if isinstance(value, str) else value


def _checksum(body: Any) -> str:
    """Hash the content, regardless of white space, key order and how a number is spelt."""
    canonical = jsonable(body, lambda number: int(number) if number.is_integer() else number)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()


def document(report: Report) -> dict[str, Any]:
    """Return the content of report.json."""
    body = _without_paths({"ok": report.ok, "findings": report.findings, **jsonable(report)})
    for side in "before", "after":
        snapshot, saved = getattr(report.seal, side), body["seal"][side]
        names = file_names.short_names(snapshot.sources)
        saved["sources"] = {names[path]: digest for path, digest in snapshot.sources.items()}
        saved["commit_folder"] = "."
    for name, result in report.results.items():
        body["results"][name] = {"ok": result.ok, **body["results"][name]}
    head = {"kind": FORMAT.kind, "format_version": FORMAT.version, "package_version": __version__}
    return {**head, "sha256": _checksum(body), "report": body}


def as_json(report: Report) -> bytes:
    """Return report.json. The full paths that it leaves out go into this user's cache, for `verify`."""
    after = report.seal.after
    if file_names.is_absolute(after.commit_folder):
        paths = {name: path for path, name in file_names.short_names(after.sources).items()}
        cache.store(_paths_key(report), json.dumps([after.commit_folder, paths]).encode())
    return json.dumps(document(report), indent=1, allow_nan=False).encode() + b"\n"


def _paths_key(report: Report) -> str:
    return cache.key("audited files", report.started, report.wall_s)


def local_paths(report: Report) -> tuple[str, dict[str, str]]:
    """Return the audited code's folder, and each file's path by its saved name, if this user saved it."""
    stored = cache.load(_paths_key(report))
    return tuple(json.loads(stored)) if stored else (report.seal.after.commit_folder, {})


def as_html(report: Report) -> bytes:
    from bitforbit.audit.results.page import page

    return page(_report(document(report)["report"])).html()


def save(report: Report, path: str | os.PathLike[str], overwrite: bool) -> Path:
    with FORMAT.writing(path, overwrite) as draft:
        (draft.folder / JSON).write_bytes(as_json(report))
        (draft.folder / PAGE).write_bytes(as_html(report))
        draft.body.update(ok=report.ok)
    return draft.path


def _verdicts(fields: dict[str, Any]) -> dict[str, Verdict]:
    return {check: Verdict(**verdict) for check, verdict in fields["verdicts"].items()}


def _speedup(fields: dict[str, Any] | None) -> Speedup | None:
    return Speedup(**{key: value for key, value in fields.items() if value is not None}) if fields else None


def _result(fields: dict[str, Any]) -> Result:
    timing = fields["timing"] | {"samples_s": tuple(fields["timing"]["samples_s"])}
    return Result(
        _verdicts(fields), fields["name"], fields["digest"], Timing(**timing),
        _speedup(fields["speedup"]), _speedup(fields["cold_speedup"]), fields["graph_speedup"],
        fields["trace"] and Trace(**fields["trace"]), fields["rank"],
        backward=_result(fields["backward"]) if fields.get("backward") else None,
    )  # fmt: skip


def _report(body: dict[str, Any]) -> Report:
    hashes = body["seal"]
    return Report(
        _verdicts(body), body["match"], body["seed"], tuple(body["inputs"]), body["started"], body["wall_s"],
        _result(body["reference"]), {name: _result(result) for name, result in body["results"].items()},
        Provenance(hashes["code"], Snapshot(**hashes["before"]), Snapshot(**hashes["after"])),
    )  # fmt: skip


def load(path: str | os.PathLike[str]) -> Report:
    """Load a saved report.

    Args:
        path: The report's folder, or its JSON file, which also works on its own.

    Returns:
        The report, without output arrays.

    Raises:
        Error: If the path is not a report, has been changed, or is in a newer format.

    Examples:
        >>> from bitforbit import audit
        >>> report = audit.check(abs, abs, lambda rng: (rng.standard_normal(1000),), only="values")
        >>> audit.load(report.save("abs-audit")).ok
        True
    """
    file = FORMAT.at(path)
    if file.is_dir():
        FORMAT.read(file)
        file /= JSON
    elif file.suffix == ".html" and file.with_name(JSON).is_file():
        file = file.with_name(JSON)
    remedy = f"Name the folder of a saved audit, or its {JSON}."
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise Error(f"{file} is not a file of at most {_MAX_BYTES >> 20} MB. {remedy}")
        fields = json.loads(file.read_bytes())
    except OSError as error:
        raise unreadable(file, error, remedy) from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{file} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(fields, dict) or fields.get("kind") != FORMAT.kind or "report" not in fields:
        raise Error(f"{file} is not an audit's report. {remedy}")
    if type(version := fields.get("format_version")) is int and version > FORMAT.version:
        raise Error(f"{file} is in format {version}, too new for release {__version__}. Upgrade bitforbit.")
    with contextlib.suppress(*manifest.MALFORMED):
        if version == FORMAT.version and _checksum(fields["report"]) == fields.get("sha256"):
            return _report(fields["report"])
    raise manifest.Damaged(f"{file} has changed since it was saved. Restore it from a copy, or audit again.")
