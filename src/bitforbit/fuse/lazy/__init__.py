"""Runs the user's own Python, with only the arrays lazy.

`rewriting` gives the function's bytecode a hook at each instruction that could touch an array, and a `Run`
answers them. One rule keeps a run right: an operation is either understood and put on the tape, or it is left
to Python after everything on the tape has been computed. A `Rehearsal` is a run that changes nothing, and
gives up at the first thing that it cannot guard. If it ends, later calls replay its kernels alone.
"""
