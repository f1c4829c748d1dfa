"""A fault of NVIDIA's assembler that our CUDA sources must not reach."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from bitforbit.audit import toolkit


def compares_a_clamp(source):
    """On Hopper, CUDA 13.0 takes `clamp(x, 0, y) == y` from the clamp's own flag, which means another thing."""
    from bitforbit.core import nvrtc

    if not (program := toolkit.tool("nvdisasm")):
        pytest.skip("this needs nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(nvrtc.cubin(source, 90))
        listing = subprocess.run([program, "-c", path], capture_output=True, text=True, check=True).stdout
    return bool(re.search(r"VIMNMX\.RELU R\d+, P\d", listing))
