"""The function and the loops that all CPU code is written in."""

from typing import Any

from llvmlite import ir

from bitforbit.fuse.codegen.llvm_memory import I64

NAME = "kernel"
CHUNK = 4096  # Points of the innermost loop that make a unit of work.


def function() -> Any:
    """Declare `kernel(words, first, last)`, which does a range of units, in a module of its own."""
    made = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64]), NAME)
    made.attributes.add("nounwind")
    made.attributes.alignstack = 64  # Otherwise a spilled vector straddles two cache lines.
    return made


def smaller(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed("<", first, second), first, second)


def open_loop(builder: Any, start: Any) -> Any:
    """Open a loop that runs at least once, and return its counter."""
    before, head = builder.block, builder.append_basic_block()
    builder.branch(head)
    builder.position_at_end(head)
    counter = builder.phi(I64)
    counter.add_incoming(start, before)
    return counter


def close_loop(builder: Any, counter: Any, step: Any, stop: Any) -> Any:
    """Close the loop. `step` is a number to add, or the counter's next value."""
    following = builder.add(counter, I64(step)) if isinstance(step, int) else step
    counter.add_incoming(following, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following, stop), counter.parent, after)
    builder.position_at_end(after)
    return following
