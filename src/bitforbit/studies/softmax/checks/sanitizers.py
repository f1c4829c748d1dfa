"""The three sanitizers. Each watches a few workers, and they all run side by side."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bitforbit.audit.checks import device as where
from bitforbit.audit.gpu import toolkit
from bitforbit.audit.worker import memory
from bitforbit.core import pool
from bitforbit.core.errors import Error
from bitforbit.studies.harness.isolation import Bench, Trouble
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax.baselines.variants import CUDNN, VARIANTS
from bitforbit.studies.softmax.checks import outputs as inspecting
from bitforbit.studies.softmax.checks.outputs import Setting
from bitforbit.studies.softmax.results import OURS_ON_GPU, Finding

TOOLS = ("memcheck", "racecheck", "synccheck")
# Those who share a worker share its verdict, whose text names the kernel.
_PERSISTENT = [name for name, each in VARIANTS.items() if each.persistent]
GROUPS = (
    [name for name in VARIANTS if name not in (*_PERSISTENT, CUDNN)],
    _PERSISTENT,
    [CUDNN],
    [OURS_ON_GPU],
)


def _without_pools(device: str) -> None:
    contenders.open_device(device)
    memory.turn_pools_off()


def _with_portable_clusters() -> None:
    """synccheck accuses the first use of a new barrier in a cluster's ninth block."""
    from bitforbit.softmax import cuda
    from bitforbit.softmax import launch_config as shapes

    cuda.LARGEST_CLUSTER = shapes.PORTABLE_CLUSTER


def watched(setting: Setting, program: Path, tool: str, subjects: Sequence[str]) -> Finding:
    shapes, why = setting.extent.sanitized, None
    portable = tool == "synccheck" and OURS_ON_GPU in subjects
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with Bench(where.sanitizer_command(program, tool, log)) as bench:
            try:
                bench.ask(_without_pools, setting.device)
                if portable:
                    bench.ask(_with_portable_clusters)
                for subject in subjects:
                    bench.ask(inspecting.exercise, setting, subject, shapes)
            except Trouble as trouble:
                if trouble.finding[0] == "not run":
                    return trouble.finding
                why = str(trouble).removeprefix("It ")
            status = bench.finish()
        if complaint := where.sanitizer_complaint(tool, log, why, status):
            return complaint.status, complaint.summary
    limits = "memory pools off" + " and clusters of at most eight blocks" * portable
    return "pass", f"Clean at {' and '.join(map(str, shapes))}, with {limits}."


def run(setting: Setting) -> Iterator[tuple[str, str, Finding]]:
    """The tool, the subject and what was found."""
    jobs = list(itertools.product(TOOLS, GROUPS))
    try:
        program = toolkit.required("compute-sanitizer")
    except Error as error:
        yield from ((tool, each, ("not run", str(error))) for tool, group in jobs for each in group)
        return
    with ThreadPoolExecutor(pool.thread_count()) as threads:
        findings = threads.map(lambda job: watched(setting, program, *job), jobs)
        for (tool, group), finding in zip(jobs, findings, strict=True):
            yield from ((tool, each, finding) for each in group)
