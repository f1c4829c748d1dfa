"""Neuron models, from what a user writes to what kernels run.

A `NeuronModel` is traced (tracing.py) into a `Definition`: its `Equations`, and its parameters' values.
A `Model` (stepping.py) composes the equations into the programs that kernels step cells with.
`reference.py` states the built-in models independently.
"""
