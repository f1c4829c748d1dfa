"""Random programs with state do the same under the fuser as in plain Python."""

import pytest
from fuse import stateful

from bitforbit import fuse
from bitforbit.fuse.lazy import replays


def compare(seed):
    """Return the number of traces that the program's calls left to replay."""
    source, changes = stateful.generate(seed)
    made = []
    fused = stateful.history(source, changes, lambda step: made.append(fuse.jit(step)) or made[0])
    for call, (got, expected) in enumerate(
        zip(fused, stateful.history(source, changes, lambda step: step), strict=True)
    ):
        assert got == expected, (
            f"seed {seed}, after {changes[: call + 1]}:\n{source[source.index('def step') :]}"
        )
    return len(made[0]._traces)


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 200), marks=pytest.mark.slow)], ids=str)
def test_with_the_interpreter_for_kernels(monkeypatch, seeds):
    monkeypatch.setattr("bitforbit.fuse.runtime.executor.runner", stateful.interpreter)
    replayed = sum(compare(seed) > 0 for seed in seeds)
    assert len(seeds) // 4 <= replayed < len(seeds), "both ways of running are to be tried"


@pytest.mark.parametrize(
    "seeds", [range(300, 303), pytest.param(range(303, 350), marks=pytest.mark.slow)], ids=str
)
def test_with_every_block_replayed_that_can_be(monkeypatch, seeds):
    monkeypatch.setattr("bitforbit.fuse.runtime.executor.runner", stateful.interpreter)
    monkeypatch.setattr("bitforbit.fuse.function._FIRST_CREDIT", -100)
    monkeypatch.setattr("bitforbit.fuse.lazy.blocks._MIN_WEIGHT", 1)
    monkeypatch.setattr(replays, "HOT", 0)
    monkeypatch.setattr(replays, "FEWEST_OPERATIONS", 0)
    replayed, outputs = replays.replayed, []
    monkeypatch.setattr(replays, "replayed", lambda *given: outputs.append(replayed(*given)) or outputs[-1])
    for seed in seeds:
        compare(seed)
    assert sum(each is not None for each in outputs) > 2 * len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1010))
def test_with_kernels(seed):
    compare(seed)
