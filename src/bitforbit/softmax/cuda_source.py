"""Generates the CUDA source of an operation in one launch configuration. Sizes and strides are arguments."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes, nvrtc
from bitforbit.core.lanes import halves
from bitforbit.softmax import arithmetic
from bitforbit.softmax.arithmetic import Operation
from bitforbit.softmax.geometry import Geometry, Strides
from bitforbit.softmax.launch_config import LaunchConfig

_HERE = Path(__file__).parent
_OVERLAP = _HERE.parent / "core" / "overlap.cuh"
_POINTERS = {"x": "char", "g": "char", "out": "char", "temperatures": "const Real"}
_POINTERS |= {
    "tokens": "const long long",
    "upstream": "const Real",
    "entropies": "char",
    "partials": "Partial",
}
_INTEGERS = ("ignore_index", "rows", "width", "parts", "release_next", "x_step", "g_step", "out_step")


class Variant(NamedTuple):
    """All that the code depends on."""

    operation: Operation
    dtypes: tuple[np.dtype, ...]  # Of x, g and out.
    real: np.dtype
    span: int
    rank: int
    dense: bool
    chunk: int
    config: LaunchConfig

    @staticmethod
    def of(operation: Operation, rows: Geometry, chunk: int, config: LaunchConfig) -> "Variant":
        fixed = config._replace(parts=min(config.parts, 1), overlap=0)
        return Variant(
            operation, rows.dtypes, rows.real, rows.span, len(rows.sizes), rows.dense, chunk, fixed
        )

    @property
    def kernels(self) -> list[str]:
        """Their names, in launch order."""
        if not self.config.parts:
            return ["resident"]
        sums, weights = bool(self.operation.terms), self.operation.exponential
        return ["tile_sums"] * sums + ["tile_weights"] * weights + ["write_results"]


def integer_arguments(rows: Geometry, config: LaunchConfig) -> list[int]:
    """The arguments after the pointers, the temperature and the index to ignore."""
    fastest_first = zip(rows.sizes[::-1], rows.strides[::-1], strict=True)
    axes = [word for size, strides in fastest_first for word in (size, *strides)]
    return [rows.rows, rows.width, config.parts, int(config.overlap == 2), *rows.steps[:3], *axes]


def type_definitions(real: np.dtype, **arrays: np.dtype) -> list[str]:
    """What hardware.cuh needs to know of the arithmetic's type, and an alias for each array's."""
    half = next((dtype for dtype in arrays.values() if dtype in halves.TYPES), None)
    flags = {
        "HALF": half is not None,
        "BFLOAT": halves.BFLOAT16 in arrays.values(),
        "DOUBLE": real.itemsize == 8,
    }
    return [
        *(f"#define {name} {int(value)}" for name, value in flags.items()),
        *(f"using {name} = {lanes.C_TYPES.get(dtype, 'unsigned short')};" for name, dtype in arrays.items()),
        f"using Real = {lanes.C_TYPES[real]};",
        f"#define LOWEST Real({float(np.finfo(real).min).hex()})",
        *map(lanes.to_cuda, () if half is None else arithmetic.conversions(half)),
    ]


@functools.cache
def source(variant: Variant) -> str:
    operation, real, config = variant.operation, variant.real, variant.config
    programs = arithmetic.programs(operation, real)
    settings = {
        "ARRAYS": operation.arrays,
        "SUMS": programs.sums,
        "WEIGHTED": programs.weighted,
        "CONSTANTS": arithmetic.CONSTANTS,
        "TILE": arithmetic.TILE,
        "ACCUMULATORS": arithmetic.ACCUMULATORS,
    }
    for owner, names in (
        (operation, "exponential per_row tokens upstream moment entropies"),
        (variant, "span rank dense chunk"),
        (config, "group_size groups tiles_per_group cluster rows_per_block interleaved mbarrier blocks"),
    ):
        settings |= {name.upper(): getattr(owner, name) for name in names.split()}
    integers = [
        *_INTEGERS,
        *(f"{name}{i}" for i in range(variant.rank) for name in ("size", *Strides._fields)),
    ]
    parameters = [f"{kind}* {name}" for name, kind in _POINTERS.items()]
    parameters += ["double temperature", *(f"long long {name}" for name in integers)]
    lines = [
        *(f"#define {name} {int(value)}" for name, value in settings.items()),
        *type_definitions(real, **dict(zip(("X", "G", "Out"), variant.dtypes, strict=True))),
        f"#define MIN_TEMPERATURE Real({arithmetic.MIN_TEMPERATURE.hex()})",
        f"#define MAX_TEMPERATURE Real({arithmetic.MAX_TEMPERATURE.hex()})",
        f"constexpr int DISTANCES[] = {{{', '.join(map(str, arithmetic.DISTANCES))}}};",
        # A reciprocal gives the same bits. A full division's slow path needs registers that hold the row.
        "#define __fdiv_rn(a, b) ((a) == 1 ? __frcp_rn(b) : __fdiv_rn(a, b))",
        f"#define PARAMETERS {', '.join(parameters)}",
        f"#define ARGUMENTS {', '.join([*_POINTERS, 'temperature', *integers])}",
        *map(lanes.to_cuda, programs.all),
    ]
    files = [
        "hardware.cuh",
        "partials.cuh",
        "tiles.cuh",
        "phases.cuh",
        "streamed.cu" if config.parts else "resident.cu",
    ]
    return nvrtc.joined("\n".join(lines), [_OVERLAP, *(_HERE / name for name in files)])
