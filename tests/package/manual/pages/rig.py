"""Synthetic files for the examples of guides/rig.md, and what its text says of them."""

from pathlib import Path

import numpy as np
from support.rig_files import ROBOT, UNIX_S, bag, pcd, quaternions, rows, table

from bitforbit.studies.rig import scenes


def _sweeps(cloud):
    starts = np.floor(cloud.times * 8) / 8
    for start in np.unique(starts):
        yield UNIX_S + start, cloud.points[starts == start], cloud.times[starts == start] - start


def prepare():
    side, body = scenes.transform((0, 45, 90), (0, 0.6, -0.4)), scenes.transform((0, 0, 90), (1, 0, 1.3))
    at_rest = scenes.planted(20_000, at_rest=True, mount=side)
    pcd(Path("top.pcd"), at_rest.source.points)
    pcd(Path("left.pcd"), at_rest.target.points)
    np.savetxt("guess.txt", side)
    Path("robot.urdf").write_text(ROBOT)
    pcd(Path("yard/top.pcd"), at_rest.source.points)
    pcd(Path("yard/left.pcd"), at_rest.target.points)

    drive = scenes.planted(40_000, mount=scenes.transform((1, 2, 3), (0, 0.1, 0)))
    times, poses = UNIX_S + drive.trajectory.times, drive.trajectory.poses @ np.linalg.inv(body)
    with bag(Path("drive.bag"), "ros1") as out:
        for name, cloud in ("top", drive.source), ("left", drive.target):
            for start, points, since in _sweeps(cloud):
                stamped = table(points.astype(np.float32), t=(since * 1e9).astype("u4"))
                out.write(f"/{name}", start, out.cloud(start, stamped, name))
        for time, pose in zip(times, poses, strict=True):
            out.write("/odom", time, out.pose("Odometry", time, pose))
    for start, points, since in _sweeps(drive.target):
        pcd(Path(f"left/{start:.3f}.pcd"), points.astype(np.float32), time=(since * 1e6).astype("u4"))
    rows(
        Path("ins.csv"),
        times,
        poses[:, :3, 3],
        quaternions(poses),
        header="time,x,y,z,qx,qy,qz,qw",
        separator=",",
    )
    Path("mount.yaml").write_text(f"T_body_source: {body.tolist()}\n")
    devices = (f"device_id: {n}\n(Roll,Pitch,Yaw,tx,ty,tz): 0 0 {n} 0 0 0\n" for n in range(2))
    Path("initial_extrinsic.txt").write_text("".join(devices))


def check(names, printed):
    assert names["rig"].load("planted").digest == names["result"].digest
    assert names["moving"].converged
    assert abs(names["moving"].offset_s - 0.025) < 1e-3
