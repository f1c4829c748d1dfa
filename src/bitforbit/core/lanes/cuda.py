"""Renders a program as CUDA C++."""

import functools

import numpy as np

from bitforbit.core.lanes.expression import COMPARISONS, DTYPES, Expr, Program

C_TYPES = dict(
    zip(
        DTYPES, ("bool", "int", "long long", "unsigned", "unsigned long long", "float", "double"), strict=True
    )
)
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}


def _unsigned(dtype: np.dtype) -> str:
    return "unsigned long long" if dtype.itemsize == 8 else "unsigned"


def _from_bits(bits: str, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return f"({C_TYPES[dtype]})({bits})"
    return f"__longlong_as_double({bits})" if dtype.itemsize == 8 else f"__uint_as_float({bits})"


def _to_bits(value: str, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return f"({_unsigned(dtype)}){value}"
    return f"__double_as_longlong({value})" if dtype.itemsize == 8 else f"__float_as_uint({value})"


def _declarations(program: Program) -> tuple[list[str], list[str]]:
    """A statement for each step, and the names of the results."""
    lines: list[str] = []

    def declare(step: Expr, *operands: str) -> str:
        name = f"t{len(lines)}_"
        lines.append(f"const {C_TYPES[step.dtype]} {name} = {expression(step, *operands)};")
        return name

    return lines, program.render([argument.value for argument in program.arguments], declare)


@functools.cache
def _lambda(program: Program) -> str:
    lines, (result,) = _declarations(program)
    parameters = ", ".join(f"{C_TYPES[argument.dtype]} {argument.value}" for argument in program.arguments)
    return f"[]({parameters}) {{ {' '.join(lines)} return {result}; }}"


def expression(step: Expr, *x: str) -> str:
    """Return C++ for one step, given its operands' names. Parenthesise it to nest it."""
    dtype, wide = step.dtype, step.dtype.itemsize == 8
    match step.op:
        case "constant":
            bits = int(np.asarray(step.value).view(f"u{dtype.itemsize}"))
            return _from_bits(f"{bits:#x}{'ull' if wide else 'u'}", dtype)
        case "add" | "sub" | "mul" | "div" | "sqrt" if dtype.kind == "f":
            # No compiler option contracts or approximates these intrinsics.
            return f"__{'d' if wide else 'f'}{step.op}_rn({', '.join(x)})"
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            # Signed overflow is undefined in C++, so integers wrap as unsigned ones.
            return _from_bits(f" {_SYMBOLS[step.op]} ".join(_to_bits(operand, dtype) for operand in x), dtype)
        case "shl":
            return _from_bits(f"{_to_bits(x[0], dtype)} << {step.value}", dtype)
        case "shl_each":
            return _from_bits(f"{_to_bits(x[0], dtype)} << {x[1]}", dtype)
        case "shr":
            return f"{x[0]} >> {step.value}"
        case "shr_each":
            return f"{x[0]} >> {x[1]}"
        case "neg":
            return f"-({x[0]})"
        case "fma":
            return f"__fma{'' if wide else 'f'}_rn({', '.join(x)})"
        case "floor" | "ceil" | "trunc" | "rint" | "copysign" | "fmod":
            return f"{step.op}{'' if wide else 'f'}({', '.join(x)})"
        case "quotient":
            return f"{x[0]} / {x[1]}"
        case "saturate":
            # The intrinsics saturate, but most of them give the minimum integer for NaN.
            target = f"{'u' if dtype.kind == 'u' else ''}{'ll' if wide else 'int'}"
            return f"{x[0]} == {x[0]} ? __{C_TYPES[step.operands[0].dtype]}2{target}_rz({x[0]}) : 0"
        case "rarely":
            return f"__builtin_expect({x[0]}, 0) ? {_lambda(step.value)}({', '.join(x[2:])}) : {x[1]}"
        case "abs":
            return f"fabs{'' if wide else 'f'}({x[0]})"
        case "popcount":
            return f"__popc{'ll' if wide else ''}({x[0]})"
        case "where":
            return f"{x[0]} ? {x[1]} : {x[2]}"
        case "convert":
            return f"({C_TYPES[dtype]}){x[0]}"
        case "view":
            return _from_bits(_to_bits(x[0], step.operands[0].dtype), dtype)
    return f"{x[0]} {COMPARISONS[step.op]} {x[1]}"


def to_cuda(program: Program) -> str:
    """A device function that takes the parameters (arrays for groups), then a reference for each result.

    Results are written last, so one may be the variable that an argument came from.
    """
    lines, results = _declarations(program)
    lines += [f"out{i}_ = {result};" for i, result in enumerate(results)]
    parameters = [
        f"const {C_TYPES[parameter[0].dtype]} (&{name})[{len(parameter)}]"
        if isinstance(parameter, tuple)
        else f"{C_TYPES[parameter.dtype]} {name}"
        for name, parameter in program.parameters.items()
    ]
    parameters += [f"{C_TYPES[result.dtype]}& out{i}_" for i, result in enumerate(program.results)]
    body = "".join(f"    {line}\n" for line in lines)
    return f"__device__ __forceinline__ void {program.name}({', '.join(parameters)}) {{\n{body}}}\n"
