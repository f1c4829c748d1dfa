"""A report as versioned JSON, in a folder with its page and a manifest. The JSON also stands alone."""

import dataclasses
import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

from bitforbit import __version__
from bitforbit.audit.results.report import Report, Result, Seal, Snapshot, Speedup, Timing, Verdict
from bitforbit.audit.tracing import Trace
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable
from bitforbit.core.folders import Format

FORMAT = Format("report", 1)
JSON, PAGE = "report.json", "report.html"
_MAX_BYTES = 1 << 28


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        skipped = "output" if isinstance(value, Result) else None
        names = [each.name for each in dataclasses.fields(value) if each.name != skipped]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if value == math.inf else value


def _checksum(body: Any) -> str:
    """Of the content, so that another layout, key order or spelling of a number leaves it as it is."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return hashlib.sha256(
        json.dumps(json.loads(json.dumps(body), parse_float=number), sort_keys=True).encode()
    ).hexdigest()


def document(report: Report) -> dict[str, Any]:
    body = {"ok": report.ok, "findings": report.findings, **_plain(report)}
    for name, result in report.results.items():
        body["results"][name] = {"ok": result.ok, **body["results"][name]}
    head = {"kind": FORMAT.kind, "format_version": FORMAT.version, "package_version": __version__}
    return {**head, "sha256": _checksum(body), "report": body}


def as_json(report: Report) -> bytes:
    return json.dumps(document(report), indent=1, allow_nan=False).encode() + b"\n"


def save(report: Report, path: str | os.PathLike[str], overwrite: bool) -> Path:
    from bitforbit.audit.results.page import page

    with FORMAT.writing(path, overwrite) as draft:
        (draft.folder / JSON).write_bytes(as_json(report))
        (draft.folder / PAGE).write_bytes(page(report).html())
        draft.body.update(ok=report.ok)
    return draft.path


def _verdicts(fields: dict[str, Any]) -> dict[str, Verdict]:
    return {check: Verdict(**each) for check, each in fields["verdicts"].items()}


def _speedup(fields: dict[str, Any] | None) -> Speedup | None:
    return Speedup(**{key: each for key, each in fields.items() if each is not None}) if fields else None


def _result(fields: dict[str, Any]) -> Result:
    timing = fields["timing"] | {"samples_s": tuple(fields["timing"]["samples_s"])}
    return Result(
        _verdicts(fields), fields["name"], fields["digest"], Timing(**timing),
        _speedup(fields["speedup"]), _speedup(fields["cold_speedup"]), fields["graph_speedup"],
        fields["trace"] and Trace(**fields["trace"]), fields["rank"],
    )  # fmt: skip


def _report(body: dict[str, Any]) -> Report:
    seal = body["seal"]
    return Report(
        _verdicts(body), body["match"], body["seed"], tuple(body["inputs"]), body["started"], body["wall_s"],
        _result(body["reference"]), {name: _result(each) for name, each in body["results"].items()},
        Seal(seal["code"], Snapshot(**seal["before"]), Snapshot(**seal["after"])),
    )  # fmt: skip


class Damaged(Error):
    """A report that is no longer as it was saved."""


def load(path: str | os.PathLike[str]) -> Report:
    """A saved report, from its folder or its JSON file."""
    file = FORMAT.at(path)
    if file.is_dir():
        FORMAT.read(file)
        file /= JSON
    elif file.suffix == ".html" and file.with_name(JSON).is_file():
        file = file.with_name(JSON)
    remedy = f"Name the folder of a saved audit, or its {JSON}."
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise Error(f"{file} is no file of at most {_MAX_BYTES >> 20} MB. {remedy}")
        fields = json.loads(file.read_bytes())
    except OSError as error:
        raise unreadable(file, error, remedy) from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{file} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(fields, dict) or fields.get("kind") != FORMAT.kind or "report" not in fields:
        raise Error(f"{file} is not an audit's report. {remedy}")
    if type(fields.get("format_version")) is int and fields["format_version"] > FORMAT.version:
        raise Error(
            f"{file} is in format {fields['format_version']}, and this release ({__version__}) reads up to "
            f"format {FORMAT.version}. Upgrade bitforbit."
        )
    try:
        if fields.get("format_version") == FORMAT.version and _checksum(fields["report"]) == fields.get(
            "sha256"
        ):
            return _report(fields["report"])
    except manifest.MALFORMED:
        pass
    raise Damaged(f"{file} has been changed since it was saved. Restore it from a copy, or audit again.")
