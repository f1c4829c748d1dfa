"""The baselines do the programs' whole work, from the same source."""

import numpy as np
import pytest

from bitforbit.studies.fuse import baselines, implementations, workloads
from bitforbit.studies.fuse.workloads import ISONEUTRAL, SEAWATER, SHALLOW_WATER, STENCIL, Workload

pytestmark = pytest.mark.slow

WORKLOADS = [
    Workload(ISONEUTRAL, (9, 8, 5), "stratified"),
    Workload(SHALLOW_WATER, (9, 8)),
    Workload(STENCIL, (9, 8)),
    Workload(SEAWATER, (9,)),
    *(Workload(each, (9, 9)) for each in (*workloads.MATRIX_VECTOR, *workloads.REDUCTIONS, *workloads.GRIDS)),
]
each_work = pytest.mark.parametrize("work", WORKLOADS, ids=lambda work: work.program.name)


def assert_like_numpy(work, arguments, got):
    expected = implementations.in_numpy(WORKLOADS, work.title, arguments)
    for own, wanted in zip(got, expected, strict=True) if work.program.updated else [(got, expected)]:
        assert own.dtype.itemsize == 8
        np.testing.assert_allclose(np.asarray(own), wanted, rtol=1e-12, atol=1e-15)


@each_work
def test_pytorch_gives_numpys_results(work):
    pytest.importorskip("torch")
    arguments = work.arguments(np.random.default_rng(0))
    tensors = implementations.uploaded(arguments, "eager", "cpu")
    result = baselines.eager(work.program.function)(*tensors)
    assert_like_numpy(work, arguments, [tensors[i] for i in work.program.updated] or result)


@each_work
def test_xla_gives_numpys_results_in_the_donated_buffers(work):
    jax = pytest.importorskip("jax")
    arguments, updated = work.arguments(np.random.default_rng(0)), work.program.updated
    numbers = [i for i, each in enumerate(arguments) if isinstance(each, float)]
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        arrays = [each if i in numbers else jax.numpy.array(each) for i, each in enumerate(arguments)]
        assert_like_numpy(work, arguments, baselines.xla(work.program.function, updated, numbers)(*arrays))
    finally:
        jax.config.update("jax_enable_x64", before)
    assert all(arrays[i].is_deleted() for i in updated)
