"""The CUDA source of an operation in one launch shape. Widths, strides and row counts are arguments."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes, nvrtc
from bitforbit.core.lanes import halves
from bitforbit.softmax import arithmetic
from bitforbit.softmax.arithmetic import Operation
from bitforbit.softmax.geometry import Geometry
from bitforbit.softmax.launch_config import Shape

_HERE = Path(__file__).parent
_OVERLAP = _HERE.parent / "core" / "overlap.cuh"
_POINTERS = {"x": "char", "g": "char", "out": "char", "temperatures": "const Real"}
_POINTERS |= {"tokens": "const long long", "upstream": "const Real", "partials": "Pair"}
_NUMBERS = ("rows", "width", "parts", "release_next", "x_step", "g_step", "out_step")


class Variant(NamedTuple):
    """All that the code depends on."""

    operation: Operation
    dtype: np.dtype
    span: int
    rank: int
    dense: bool
    chunk: int
    shape: Shape

    @staticmethod
    def of(operation: Operation, rows: Geometry, chunk: int, shape: Shape) -> "Variant":
        fixed = shape._replace(parts=min(shape.parts, 1), overlap=0)
        return Variant(operation, rows.dtype, rows.span, len(rows.sizes), rows.dense, chunk, fixed)

    @property
    def kernels(self) -> list[str]:
        """In the order of their launches."""
        if not self.shape.parts:
            return ["resident"]
        return (
            ["summing"] * bool(self.operation.terms) + ["weighing"] * self.operation.exponential + ["writing"]
        )


def numbers(rows: Geometry, shape: Shape) -> list[int]:
    """The arguments after the pointers and the temperature."""
    axes = [
        each
        for size, strides in zip(rows.sizes[::-1], rows.strides[::-1], strict=True)
        for each in (size, *strides)
    ]
    return [rows.rows, rows.width, shape.parts, int(shape.overlap == 2), *rows.steps[:3], *axes]


@functools.cache
def source(variant: Variant) -> str:
    operation, dtype, shape = variant.operation, variant.dtype, variant.shape
    real, half = arithmetic.COMPUTED_IN[dtype], dtype in halves.TYPES
    programs = arithmetic.programs(operation, real)
    settings = {
        "HALF": half,
        "BFLOAT": dtype == halves.BFLOAT16,
        "DOUBLE": real.itemsize == 8,
        "ARRAYS": operation.arrays,
        "SUMS": programs.sums,
        "WEIGHTED": programs.weighted,
        "TILE": arithmetic.TILE,
        "STRANDS": arithmetic.STRANDS,
    }
    for owner, names in (
        (operation, "exponential per_row tokens upstream"),
        (variant, "span rank dense chunk"),
        (shape, "team teams held cluster stack abreast mailed blocks"),
    ):
        settings |= {name.upper(): getattr(owner, name) for name in names.split()}
    masked = int(np.array(-np.inf, dtype).view(f"u{dtype.itemsize}"))
    from_bits = "__longlong_as_double" if real.itemsize == 8 else "__uint_as_float"
    whole = [
        *_NUMBERS,
        *(f"{name}{i}" for i in range(variant.rank) for name in ("size", "x", "g", "out", "side")),
    ]
    parameters = [f"{kind}* {name}" for name, kind in _POINTERS.items()]
    parameters += ["double temperature", *(f"long long {name}" for name in whole)]
    lines = [
        *(f"#define {name} {int(value)}" for name, value in settings.items()),
        f"using Real = {lanes.C_TYPES[real]};",
        f"using Stored = {'unsigned short' if half else 'Real'};",
        f"using Word = {'unsigned' if half else 'Real'};",
        f"#define MASKED {f'{masked * 0x10001:#x}u' if half else f'{from_bits}({masked:#x})'}",
        f"#define LOWEST Real({float(np.finfo(real).min).hex()})",
        f"#define COLDEST Real({arithmetic.COLDEST.hex()})",
        f"#define HOTTEST Real({arithmetic.HOTTEST.hex()})",
        f"constexpr int DISTANCES[] = {{{', '.join(map(str, arithmetic.DISTANCES))}}};",
        # The same bits, but a whole division's slow path needs registers that the row has taken.
        "#define __fdiv_rn(a, b) ((a) == 1 ? __frcp_rn(b) : __fdiv_rn(a, b))",
        f"#define PARAMETERS {', '.join(parameters)}",
        f"#define ARGUMENTS {', '.join([*_POINTERS, 'temperature', *whole])}",
        *map(lanes.to_cuda, [*programs.each, *(arithmetic.conversions(dtype) if half else ())]),
    ]
    files = ["hardware.cuh", "tiles.cuh", "phases.cuh", "streamed.cu" if shape.parts else "resident.cu"]
    return nvrtc.joined("\n".join(lines), [_OVERLAP, *(_HERE / name for name in files)])
