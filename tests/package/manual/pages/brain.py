"""Names for the examples of guides/brain.md, and what its text says of them."""

import numpy as np

from bitforbit import brain


def prepare():
    ids = brain.load("flywire-783").select("class=gustatory")
    return {"ids": ids, "rates": np.full(ids.size, 5.0), "waveform": [0, 9], "steps": np.arange(ids.size)}


def check(names, printed):
    assert names["result"].identical
    assert names["run"].request.model == "shiu"
    assert names["run"].ignited.shape == (10,)
