"""Is this fast code right, repeatable, really on the GPU, and really faster?

The audit finds bugs. It is no sandbox, and a digest is no signature.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitforbit.audit.api import assert_ok, check
    from bitforbit.audit.candidate import Budget, Candidate
    from bitforbit.audit.data.tolerances import Bits, Close, Ulps
    from bitforbit.audit.files.check_files import check_files
    from bitforbit.audit.profiler.census import Census, Watch, census
    from bitforbit.audit.results.diff import Comparison, compare
    from bitforbit.audit.results.report import Report, Result, Speedup, Timing, Verdict
    from bitforbit.audit.results.storage import load
    from bitforbit.audit.results.verification import Verification, verify
    from bitforbit.audit.session import Session
    from bitforbit.audit.tracing import Trace

__all__ = [
    "Bits",
    "Budget",
    "Candidate",
    "Census",
    "Close",
    "Comparison",
    "Report",
    "Result",
    "Session",
    "Speedup",
    "Timing",
    "Trace",
    "Ulps",
    "Verdict",
    "Verification",
    "Watch",
    "assert_ok",
    "census",
    "check",
    "check_files",
    "compare",
    "load",
    "verify",
]

# Every worker imports this package, and the judging half would take as long to load as NumPy.
_HOMES = {
    "candidate": "Budget Candidate",
    "api": "assert_ok check",
    "results.diff": "Comparison compare",
    "profiler.census": "Census Watch census",
    "files.check_files": "check_files",
    "data.tolerances": "Bits Close Ulps",
    "results.report": "Report Result Speedup Timing Verdict",
    "results.storage": "load",
    "session": "Session",
    "tracing": "Trace",
    "results.verification": "Verification verify",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
