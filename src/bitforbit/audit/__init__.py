"""Is this fast code right, repeatable, really on the GPU, and really faster?

The audit finds bugs. It is no sandbox, and a digest is no signature.
"""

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
