"""Runs the kernels under compute-sanitizer's three tools, in parallel workers."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bitforbit.audit.checks.device import sanitizer_command, sanitizer_complaint
from bitforbit.audit.gpu import toolkit
from bitforbit.audit.worker import memory
from bitforbit.core import pool
from bitforbit.core.errors import Error
from bitforbit.studies.harness.isolation import JobError, Process, Unavailable
from bitforbit.studies.softmax import implementations
from bitforbit.studies.softmax.baselines.variants import CUDNN, VARIANTS
from bitforbit.studies.softmax.checks import outputs
from bitforbit.studies.softmax.results import OURS_ON_GPU, Finding
from bitforbit.studies.softmax.workloads import TIMEOUT_S, Setting

TOOLS = ("memcheck", "racecheck", "synccheck")
# Subjects that share a worker share its verdict, whose text names the kernel.
_PERSISTENT = [name for name, variant in VARIANTS.items() if variant.persistent]
GROUPS = [name for name in VARIANTS if name not in (*_PERSISTENT, CUDNN)], _PERSISTENT, [CUDNN], [OURS_ON_GPU]


def _prepare(device: str, portable_clusters: bool) -> None:
    implementations.open_device(device)
    memory.turn_pools_off()
    if portable_clusters:  # synccheck falsely reports a new barrier's first use in a cluster's ninth block.
        from bitforbit.softmax import cuda, launch_config

        cuda.MAX_CLUSTER = launch_config.PORTABLE_CLUSTER


def sanitize(setting: Setting, program: Path, tool: str, subjects: Sequence[str]) -> Finding:
    shapes, why = setting.sizes.sanitized, None
    portable = tool == "synccheck" and OURS_ON_GPU in subjects
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with Process(TIMEOUT_S, sanitizer_command(program, tool, log)) as process:
            try:
                process.run(_prepare, setting.device, portable)
                for subject in subjects:
                    process.run(outputs.exercise, setting, subject, shapes)
            except Unavailable as missing:
                return "not run", str(missing)
            except JobError as error:
                why = str(error).removeprefix("The job ")
            status = process.finish()
        if complaint := sanitizer_complaint(tool, log, why, status):
            return complaint.status, complaint.summary
    limits = "memory pools off" + " and clusters of at most eight blocks" * portable
    return "pass", f"Clean at {' and '.join(map(str, shapes))}, with {limits}."


def run(setting: Setting) -> Iterator[tuple[str, str, Finding]]:
    """The tool, the subject and what was found."""
    jobs = list(itertools.product(TOOLS, GROUPS))
    try:
        program = toolkit.required("compute-sanitizer")
    except Error as error:
        yield from ((tool, subject, ("not run", str(error))) for tool, group in jobs for subject in group)
        return
    with ThreadPoolExecutor(pool.thread_count()) as threads:
        findings = threads.map(lambda job: sanitize(setting, program, *job), jobs)
        for (tool, group), finding in zip(jobs, findings, strict=True):
            yield from ((tool, subject, finding) for subject in group)
