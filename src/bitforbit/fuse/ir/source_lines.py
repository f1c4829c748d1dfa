"""Tells the user's code from libraries', and finds the user's line for messages."""

import linecache
import sys
from pathlib import Path
from types import FrameType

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


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_users(frame):
        frame = frame.f_back
    return frame


def line() -> str:
    frame = _users_frame()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def described(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}, line {number}" + (f":\n    {text}" if text else "")
