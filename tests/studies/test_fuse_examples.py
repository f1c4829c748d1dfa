import re
import runpy
from pathlib import Path

import pytest


def printed(name, capsys, *arguments):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"fuse_{name}.py"))["main"](*arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", [pytest.param("shallow_water", marks=pytest.mark.slow), "seawater"])
def test_an_example_keeps_numpys_bits(name, capsys):
    assert re.search("Same bits.*: True", printed(name, capsys, 37))


@pytest.mark.slow
def test_the_isoneutral_example_differs_only_by_rounding(capsys):
    assert float(re.search(r"greatest value: (\S+)", printed("isoneutral", capsys, (9, 8, 5)))[1]) < 1e-14
