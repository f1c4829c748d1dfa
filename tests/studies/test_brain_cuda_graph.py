import numpy as np
import pytest

from bitforbit import brain
from bitforbit.brain.connectome.synthetic import synthetic
from bitforbit.studies.brain.workloads import Load, load_on

SEED = 2**40 + 5


@pytest.mark.parametrize("capability", [75, 89, 90])
@pytest.mark.parametrize("edge", ["int32", pytest.param("int64", marks=pytest.mark.slow)])
def test_it_compiles(capability, edge):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc
    from bitforbit.studies.brain.baselines.cuda_graph_source import source

    code = nvrtc.cubin(source(np.dtype(edge)), capability)
    assert all(name in code for name in (b"update_1", b"update_2", b"update_4", b"deliver"))


def expected(cns, load, steps):
    return load.simulate(cns, steps / 10, device="reference")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "steps"), [("ignited", 2003), ("sparse", 608), ("sparse", 7)])
def test_every_shape_gives_the_references_digest(name, steps, monkeypatch):
    from bitforbit.studies.brain.baselines import cuda_graph

    monkeypatch.setattr(cuda_graph, "INITIAL_CAPACITY", 2)
    cns = synthetic(5001)
    load = load_on(cns, name, SEED)
    reference, baseline = expected(cns, load, steps), cuda_graph.StepGraph(cns, load, 0)
    assert reference.n_spikes > 2
    shapes = [baseline.fastest_shape(20), (1, 128, 1, 32), (2, 512, 7, 128), (4, 512, 2048, 64)]
    for shape in map(cuda_graph.Shape._make, shapes):
        walls_s, spikes = baseline.run(steps, shape, 2)
        assert (len(walls_s), spikes.digest(cns.ids)) == (2, reference.digest), shape


@pytest.mark.gpu
def test_wide_edges_and_ids_give_the_references_digest():
    from bitforbit.brain.engine.synapses import graph_of
    from bitforbit.studies.brain.baselines import cuda_graph

    ids = 2**59 + np.arange(3)
    edges = {"pre": ids[[0, 1, 0]], "post": ids[[1, 2, 2]], "weight": [2**30 + 1, 5, 300]}
    cns = brain.Connectome.from_frames({"id": ids, "sign": [1, -1, 1]}, edges)
    assert graph_of(cns).edges.dtype == np.int64
    load = Load("wide", ids[:1], 200, SEED)
    reference = expected(cns, load, 1000)
    assert reference.n_active == 3
    _, spikes = cuda_graph.StepGraph(cns, load, 0).run(1000, cuda_graph.Shape(2, 256, 8, 128), 1)
    assert spikes.digest(cns.ids) == reference.digest
