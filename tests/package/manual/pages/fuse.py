"""Files for the examples of guides/fuse.md, and what its text says of them."""

from pathlib import Path

import numpy as np

GRAPH = """
graph(%x : Float(64, 64, strides=[64, 1])):
  %y : Float(64, 64, strides=[64, 1]) = aten::mul(%x, %x)
  return (%y)
"""


def prepare():
    Path("groups.log").write_text(f"<GRAPH_EXPORT>{GRAPH}</GRAPH_EXPORT>\n" * 13)


def check(names, printed):
    h, u = np.linspace(-1, 1, 1000), np.zeros(1001)
    names["step"](h, u, 0.1)
    assert (names["h"].tobytes(), names["u"].tobytes()) == (h.tobytes(), u.tobytes())
    assert names["y"].tolist() == [[1, 0, 2]] * 4
    assert "step on cpu" in printed
