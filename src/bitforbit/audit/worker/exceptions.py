"""Exceptions from audited code: a one-line summary, and whether the code refused its input on purpose."""

import contextlib
import dis
import functools
import linecache
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, TracebackType

_LIBRARIES = ("builtins", "math", "numpy", "scipy", "numba", "cupy", "torch", "triton", "jax", "jaxlib")
_COMPILER_ERROR = re.compile(r"^.*(?:\berror(?: #?[\w-]+)?|undefined symbol): .*$", re.MULTILINE)
_GPU_FAULT = re.compile(
    r"CUDA.?error|cudaError|illegal (memory|instruction|address)|misaligned address", re.I
)
# Triton refuses, before it launches anything, a block that is too large or no power of two.
_NOT_COMPILED = {"CompilationError", "OutOfResources"}
_MAX_SUMMARY, _MAX_DETAIL = 400, 4000


class UserCodeError(Exception):
    """The user's code raised. The arguments are a one-line summary, the traceback and `_intent`."""


def compiler_errors(text: str) -> list[str]:
    """Pick a compiler's diagnoses out of its command lines and warnings, with files by their names."""
    lines = (re.sub(r"^\S*/", "", line.strip()) for line in _COMPILER_ERROR.findall(text))
    return list(dict.fromkeys(line for line in lines if len(line) < 2 * _MAX_SUMMARY))[:5]


def _summary(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error))
    line, half = " ".join(text.split()), _MAX_SUMMARY // 2
    if len(line) > _MAX_SUMMARY:
        errors = compiler_errors(text)
        line = (
            f"{line[:80]} ... {errors[0][:_MAX_SUMMARY]}" if errors else f"{line[:half]} ... {line[-half:]}"
        )
    if (cause := error.__cause__) and (reason := " ".join(str(cause).split())[-half:]) not in line:
        line += f", from {type(cause).__name__}: {reason}"
    return line


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _called_an_extension(last: TracebackType) -> bool:
    """Whether the call that raised went into a compiled extension, as one that uses TORCH_CHECK."""
    frame, place = last.tb_frame, traceback.extract_tb(last)[0]
    if frame.f_globals.get("__name__") == "torch._ops":
        return "aten" not in str(frame.f_locals.get("self"))
    called = re.match(r"[\w.]+(?=\()", linecache.getline(place.filename, place.lineno or 0)[place.colno :])
    if not called:
        return False
    first, *rest = called[0].split(".")
    with contextlib.suppress(Exception):  # Attributes may run any code.
        function = functools.reduce(getattr, rest, {**frame.f_globals, **frame.f_locals}[first])
        return isinstance(function, BuiltinFunctionType) and not _is_library(
            function.__module__ or "builtins"
        )
    return False


def _intent(error: BaseException) -> str:
    """Return "refusal" for the code's own check, "rejected" for a library's, or "" for an accident."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not (last and isinstance(error, Exception)) or _GPU_FAULT.search(str(error)):
        return ""
    frame = last.tb_frame
    explicit = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if explicit and not _is_library(frame.f_globals.get("__name__")):
        return "refusal"
    if {kind.__name__ for kind in type(error).__mro__ if "triton" in kind.__module__} & _NOT_COMPILED:
        return "refusal"
    if not isinstance(error, ValueError | TypeError | RuntimeError):
        return ""
    return "refusal" if _called_an_extension(last) else "rejected"


def _is_foreign(file: str) -> bool:
    """Whether a frame's file lies outside the audit package, and so may be blamed for an exception."""
    return not Path(file).is_relative_to(Path(__file__).parents[1]) and file != contextlib.__file__


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    try:
        yield
    except UserCodeError:
        raise
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_foreign(frame.filename)]
        frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        detail = "".join(traceback.format_exception(error))
        lost = [line for line in compiler_errors(detail) if line not in detail[-_MAX_DETAIL:]]
        detail = "\n".join([detail[-_MAX_DETAIL:], *lost])
        raise UserCodeError(_summary(error) + place, detail, _intent(error)) from None
