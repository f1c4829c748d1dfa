"""What NVIDIA's assembler makes of a source for Hopper."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from bitforbit.audit.gpu import toolkit


def listing(source):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    if not (program := toolkit.tool("nvdisasm")):
        pytest.skip("this needs nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(nvrtc.cubin(source, 90))
        return subprocess.run([program, "-c", path], capture_output=True, text=True, check=True).stdout


def compares_a_clamp(source):
    """CUDA 13.0 takes `clamp(x, 0, y) == y` from an unrelated flag of the clamp."""
    return bool(re.search(r"VIMNMX\.RELU R\d+, P\d", listing(source)))
