"""Shows PyTorch the entry point in pyproject.toml, since the tests' source may not be installed."""

import sys
import tempfile
import tomllib
from pathlib import Path

import pytest


def declare():
    registry = pytest.importorskip("torch._dynamo.backends.registry")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, target),) = project["entry-points"]["torch_dynamo_backends"].items()
    with tempfile.TemporaryDirectory() as site:
        (folder := Path(site, "entry-0.dist-info")).mkdir()
        (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: entry\nVersion: 0\n")
        (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\n{name} = {target}\n")
        sys.path.append(site)
        registry._discover_entrypoint_backends.__wrapped__()  # It looks once, which it may have done already.
        sys.path.remove(site)
