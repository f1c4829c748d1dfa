"""A trajectory from the source's own scans, by KISS-ICP."""

import os

import numpy as np

from bitforbit.core import pool
from bitforbit.core.errors import Error
from bitforbit.core.extras import optional
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig import io
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io.errors import check_number
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.problem import CloudLike

_MIN_SWEEPS, _MIN_POINTS = 3, 100


def odometry(
    source: CloudLike, *, sweep_s: float = 0.1, threads: int | None = None, progress: Progress | None = None
) -> Trajectory:
    """Estimate a sensor's trajectory from its own scans, with KISS-ICP (the extra `odometry`).

    KISS-ICP's last bits vary with the machine, so equal bits start from the trajectory: save it, and give the
    file from then on. `calibrate` checks it against the scans, as it does any other.

    Args:
        source: The sensor's points with their times, not deskewed, or a path that `load_cloud` reads.
        sweep_s: The length of the pieces that are registered, in seconds: that of a sweep.
        threads: The most CPU threads to use; all if left out.
        progress: Called with a label, the sweeps done and their total.

    Returns:
        A pose for each sweep, at the mean time of its points. The first is the identity.

    Raises:
        Error: KISS-ICP is not installed, or the points have no times or span fewer than three sweeps.

    Examples:
        >>> from bitforbit import rig
        >>> rig.odometry([[1.0, 0.0, 0.0]])
        Traceback (most recent call last):
        bitforbit.Error: The source has no times, so it has no trajectory. Give each point one.
    """
    check_number("sweep_s", sweep_s, 0.01, 2)
    given = io.load_cloud(source, times=True) if isinstance(source, str | os.PathLike) else source
    cloud = given if isinstance(given, Cloud) else Cloud(given)
    if cloud.times is None:
        raise Error("The source has no times, so it has no trajectory. Give each point one.")
    kiss, settings = (optional(f"kiss_icp.{name}", "Odometry", "odometry") for name in ("kiss_icp", "config"))
    indices, ranges = sampling.sample_returns(cloud, len(cloud))
    indices = indices[np.argsort(cloud.times[indices], kind="stable")]
    times = cloud.times[indices]
    # The small lead keeps scans that carry one time each apart, though their stamps jitter.
    numbers = np.floor(
        (times - times[:1]) / sweep_s + 0.5 * (len(np.unique(times[::16])) < len(times) / 1000)
    )
    pieces = np.split(np.arange(len(times)), np.flatnonzero(np.diff(numbers)) + 1)
    usual = float(np.median([len(piece) for piece in pieces]))
    if len(sweeps := [piece for piece in pieces if len(piece) >= max(_MIN_POINTS, usual / 2)]) < _MIN_SWEEPS:
        raise Error(
            f"The source has {len(sweeps)} sweeps of {sweep_s:g} s with {_MIN_POINTS} points or more, and "
            f"odometry needs {_MIN_SWEEPS}. Give a longer recording."
        )
    config, reach_m = settings.KISSConfig(), float(np.quantile(ranges, 0.98))
    config.data.max_range, config.mapping.voxel_size = 1.2 * reach_m, float(np.clip(reach_m / 100, 0.1, 1.0))
    config.data.deskew, config.registration.max_num_threads = False, pool.thread_count(threads)
    tracker, stamps, poses = kiss.KissICP(config), list[float](), list[np.ndarray]()
    for done, sweep in enumerate(sweeps):
        (progress or quiet)("Following the source", done, len(sweeps))
        stamps.append(float(times[sweep[0]] + np.mean(times[sweep] - times[sweep[0]])))
        points = cloud.points[indices[sweep]].astype(np.float64)
        if done > 1:
            points = _deskewed(
                points, (times[sweep] - stamps[-1]) / (stamps[-2] - stamps[-3]), tracker.last_delta
            )
        tracker.register_frame(points, np.zeros(0))
        poses.append(np.array(tracker.last_pose))
    return Trajectory(np.array(stamps), np.array(poses))


def _deskewed(points: np.ndarray, steps: np.ndarray, last_step: np.ndarray) -> np.ndarray:
    """Move points to the sweep's mean time, at the last velocity.

    KISS-ICP would move them to the sweep's end, where any change of velocity makes the pose lag.
    """
    from scipy.spatial.transform import Rotation

    turns = Rotation.from_rotvec(steps[:, None] * Rotation.from_matrix(last_step[:3, :3]).as_rotvec())
    return turns.apply(points) + steps[:, None] * last_step[:3, 3]
