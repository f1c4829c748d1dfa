"""Checks that what the README and the Makefile install resolves on every Python and driver that we name.

It reads the package index, and installs nothing: python tools/resolve_extras.py
"""

import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
UV = find_uv_bin()  # Once, since the sysconfig that it reads is not safe to start from threads.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
FOR_USERS = "rig,odometry,cluster,neo,networkx,nwb,rivals,inspect"


def resolved(python, *requirements):
    """The version of each package, or None after printing why there is no solution."""
    command = [UV, "pip", "compile", "-", "--quiet", "--python-version", python]
    command += ["--python-platform", "x86_64-manylinux_2_34"]
    done = subprocess.run(command, input="\n".join(requirements), cwd=ROOT, capture_output=True, text=True)
    print(f"{'FAILED' if done.returncode else 'ok':6} Python {python}: {' '.join(requirements)}")
    if done.returncode:
        print(done.stderr)
        return None
    return dict(re.findall(r"^([\w-]+)==(\S+)", done.stdout, re.MULTILINE))


def cases(python):
    for compiler in "nvrtc", "cuda12", "cuda13":
        yield [f".[test,{compiler}]"]
    for packages in re.findall(r"^WORK_PACKAGES := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE):
        yield shlex.split(packages)
    # Named exactly, since a resolver would otherwise settle for an older PyTorch without a word.
    newest_torch = f"torch=={resolved(python, 'torch')['torch']}"
    yield [f".[{FOR_USERS}]", newest_torch]
    yield [f".[{FOR_USERS},cuda13,trace]", newest_torch]
    yield [f".[{FOR_USERS},cuda12]"]


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        passed = pool.map(lambda python: all(resolved(python, *case) for case in cases(python)), PYTHONS)
        sys.exit(not all(passed))
