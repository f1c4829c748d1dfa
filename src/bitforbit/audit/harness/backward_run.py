"""The reference's backward pass under audit: its cases have cotangents, and its outputs are gradients."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.inputs import Case, Input, Inputs
from bitforbit.audit.data.trees import Value, leaf_of
from bitforbit.audit.harness.reference_run import ReferenceRun
from bitforbit.audit.worker.arguments import destination
from bitforbit.core.errors import Error


class BackwardRun(ReferenceRun):
    def __init__(self, forward: ReferenceRun, wanted: Inputs, checks: frozenset[str]) -> None:
        """`wanted` is the usual draw, with what to differentiate and which weights to perturb."""
        self._forward, self._wanted = forward, wanted
        settings = copy.copy(forward.settings)
        settings.checks = settings.extra_checks = checks
        settings.oracle, settings.steps, settings.keep_outputs = None, None, False
        self.forward_magnitude = max(
            floats.largest(forward.workspace.store.get(leaf))
            for leaf in forward.expected.leaves
            if floats.is_float(leaf.dtype)
        )
        super().__init__(forward.pool, settings, forward.outputs)

    def redraw(self, number: int, sizes: dict[str, Any] | None = None) -> Case:
        forward, store = self._forward, self.workspace.store
        case = super().redraw(number, sizes)
        result = (
            forward.expected if case.shapes == forward.base.shapes and not sizes else forward.output_for(case)
        )
        if result is None:
            raise Error(f"On {case.label}, {forward.skip_reason(case)}.")
        numbers = [i for i, array in enumerate(self._wanted.arrays) if array.needs_gradient]
        inputs = case.inputs.differentiating(numbers, self._wanted.backward or ())
        like = inputs.arrays[numbers[0] if numbers else 0]
        library, device = destination(like, self.pool.candidate)
        generator, cotangents = np.random.default_rng([self.settings.seed, number, 1]), []
        for leaf in (leaf for leaf in result.leaves if floats.is_float(leaf.dtype)):
            host = np.asarray(generator.standard_normal(leaf.shape)).astype(leaf.dtype)
            (stored,) = store.put(Value((leaf_of(f"cotangent of {leaf.path}", host),), arrays=(host,))).leaves
            cotangents.append(Input(stored, inputs.count, library.name, device, tuple(range(host.ndim))))
        return Case(
            case.label, replace(inputs, arrays=(*inputs.arrays, *cotangents), moved=self._wanted.moved)
        )
