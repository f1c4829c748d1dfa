"""Tells the user's code from libraries', and finds the user's line for messages."""

import bisect
import dis
import functools
import linecache
import sys
import traceback
from pathlib import Path
from types import CodeType, FrameType

_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, "numpy", "scipy", "ml_dtypes", "pandas", "torch", "cupy", "jax", "numba"}
)
_OURS = str(Path(__file__).parents[1])


def is_library(module: str | None, file: str | None = None) -> bool:
    """Test if a module is a library, trusted not to change. A user's file may share a standard name."""
    top = (module or "").partition(".")[0]
    if top in sys.stdlib_module_names and top != "__main__":
        file = file or getattr(sys.modules.get(module or ""), "__file__", None) or "<"
        return file.startswith(("<", sys.base_prefix, sys.base_exec_prefix))
    return top in _LIBRARIES - {"__main__"} or (module or "").startswith(
        ("bitforbit.fuse.", "bitforbit.core.")
    )


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith((_OURS, "<bitforbit")) and not is_library(
        frame.f_globals.get("__name__"), file
    )


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_users(frame):
        frame = frame.f_back
    return frame


def line() -> str:
    frame = users_frame()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def described(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}, line {number}" + (f":\n    {text}" if text else "")


def where_raised(error: BaseException) -> tuple[str, bool]:
    """Return the user's innermost line, and whether it is their own `raise` or `assert`."""
    frames = [(frame, number) for frame, number in traceback.walk_tb(error.__traceback__) if _is_users(frame)]
    if not frames:
        return "", False
    (frame, number), last = frames[-1], error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    last_op = last and last.tb_frame is frame and dis.opname[frame.f_code.co_code[last.tb_lasti]]
    raised = last_op == "RAISE_VARARGS"
    return described(frame.f_code.co_filename, number), raised


def is_called(frame: FrameType) -> bool:
    """Whether the name being looked up is called at once, as in `float(x)` but not `astype(float)`."""
    offsets, called = _calls(frame.f_code)
    return offsets[bisect.bisect_right(offsets, frame.f_lasti) - 1] in called


@functools.lru_cache(256)
def _calls(code: CodeType) -> tuple[list[int], set[int]]:
    """Return a code object's offsets, and those of names that start where a call does."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    spans = [step.positions for step in steps]
    starts = [(span.lineno, span.col_offset) if span else (0, None) for span in spans]
    calls = {start for step, start in zip(steps, starts, strict=True) if step.opname.startswith("CALL")}
    called = {
        step.offset
        for step, following, start in zip(steps, steps[1:], starts, strict=False)
        if start[1] is not None and start in calls and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
    }
    return [step.offset for step in steps], called
