"""Is this fast code right, repeatable, really on the GPU, and really faster?

The audit finds bugs. It is no sandbox, and a digest is no signature.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitforbit.audit.candidate import Budget, Candidate
    from bitforbit.audit.checking import assert_ok, check
    from bitforbit.audit.comparing import Comparison, compare
    from bitforbit.audit.counting import Census, Watch, census
    from bitforbit.audit.forms import check_files
    from bitforbit.audit.matching import Bits, Close, Ulps
    from bitforbit.audit.results import Report, Result, Speedup, Timing, Verdict
    from bitforbit.audit.saving import load
    from bitforbit.audit.session import Session
    from bitforbit.audit.tracing import Trace
    from bitforbit.audit.verifying import Verification, verify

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
    "checking": "assert_ok check",
    "comparing": "Comparison compare",
    "counting": "Census Watch census",
    "forms": "check_files",
    "matching": "Bits Close Ulps",
    "results": "Report Result Speedup Timing Verdict",
    "saving": "load",
    "session": "Session",
    "tracing": "Trace",
    "verifying": "Verification verify",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
