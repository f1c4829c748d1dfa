"""Element-wise arithmetic, written once and rendered for every target.

    def leak(v, rate):
        return v - rate * v

    program = lanes.trace(leak, v=np.float32, rate=np.float32)
    lanes.to_numpy(program)    # a function of arrays
    lanes.to_cuda(program)     # the source of a __device__ function
    vectors.to_numba(program)  # a function of vectors, for kernels (`lanes.vectors` loads Numba)

A lane is one element of a SIMD vector, or one GPU thread. Each operation rounds once and there are no
implicit conversions, so the three targets give the same bits.
A kernel with loads and stores of its own walks `steps_of(results)`, and renders each step with
`llvm.instruction` or `cuda.expression`.
"""

from bitforbit.core.lanes.arrays import to_numpy
from bitforbit.core.lanes.cuda import C_TYPES, to_cuda
from bitforbit.core.lanes.expression import (
    Expr,
    Program,
    ceil,
    constant,
    copysign,
    floor,
    fma,
    fmod,
    maximum,
    minimum,
    popcount,
    quotient,
    rarely,
    rint,
    saturate,
    sqrt,
    steps_of,
    trace,
    trunc,
    where,
)

__all__ = [
    "C_TYPES",
    "Expr",
    "Program",
    "ceil",
    "constant",
    "copysign",
    "floor",
    "fma",
    "fmod",
    "maximum",
    "minimum",
    "popcount",
    "quotient",
    "rarely",
    "rint",
    "saturate",
    "sqrt",
    "steps_of",
    "to_cuda",
    "to_numpy",
    "trace",
    "trunc",
    "where",
]
