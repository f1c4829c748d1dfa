"""Small synthetic files, under the names that the manual's examples use."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from support import loopback
from support.rig_files import UNIX_S, bag, pcd, quaternions, rows, table

from bitforbit import brain
from bitforbit.brain.connectome import datasets
from bitforbit.studies.rig import scenes

ROOT = Path(__file__).parents[3]

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)

batch_size = 1 << 30

def get_inputs():
    return [torch.randn(batch_size, 64)]
"""
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.clamp(min=0)
"""
GRAPH = """
graph(%x : Float(64, 64, strides=[64, 1])):
  %y : Float(64, 64, strides=[64, 1]) = aten::mul(%x, %x)
  return (%y)
"""


def _codex_files():
    """A synthetic brain with the annotations that the examples select by, as FlyWire's four files."""
    cns = brain.synthetic(3000, 60_000, seed=3)
    cells = cns.neurons
    ids = 720575940600000000 + cells["id"].to_numpy()
    kinds = cells["type"].astype(object).to_numpy(copy=True)
    kinds[:3] = "CB0393", "DNg13", "DNge031"
    superclass = cells["superclass"].astype(object).replace({"cb_motor": "motor", "vnc_motor": "motor"})
    subclass = cells["subclass"].astype(object).mask(cells["class"] == "gustatory", "sugar/water")
    classes = {
        "super_class": superclass,
        "class": cells["class"],
        "sub_class": subclass,
        "side": cells["side"],
    }
    pre = np.repeat(ids, np.diff(cns.row_starts))
    tables = [
        {"root_id": ids, "nt_type": cells["transmitter"]},
        {"root_id": ids, **classes},
        {"root_id": ids, "primary_type": kinds},
        {"pre_root_id": pre, "post_root_id": ids[cns.targets], "syn_count": cns.counts},
    ]
    names = datasets.DATASETS["flywire-783"].files
    return {name: loopback.saved(each, name) for name, each in zip(names, tables, strict=True)}


def connectomes(patch, server):
    loopback.publish(patch, server, "malecns")
    files = loopback.publish(patch, server, "flywire-783", _codex_files())
    Path("downloads/flywire").mkdir(parents=True)
    for name, content in files.items():
        Path("downloads/flywire", name).write_bytes(content)
    shutil.copytree(ROOT / "examples", "examples")
    brain.fetch("flywire-783")


def shiu():
    ids = [720575940627652358, 720575940635872101, 720575940635872200]
    pd.DataFrame({"Completed": True}, index=ids).to_csv("2023_03_23_completeness_630_final.csv")
    edges = {"Presynaptic_Index": [0, 1], "Postsynaptic_Index": [2, 2], "Excitatory x Connectivity": [90, 70]}
    pd.DataFrame(edges).to_parquet("2023_03_23_connectivity_630_final.parquet")


def audited():
    Path("problem.py").write_text(PROBLEM)
    Path("solution.py").write_text(SOLUTION)


def graphs():
    Path("groups.log").write_text(f"<GRAPH_EXPORT>{GRAPH}</GRAPH_EXPORT>\n" * 13)


def _sweeps(cloud):
    starts = np.floor(cloud.times * 8) / 8
    for start in np.unique(starts):
        yield UNIX_S + start, cloud.points[starts == start], cloud.times[starts == start] - start


def rigs():
    side, body = scenes.transform((0, 45, 90), (0, 0.6, -0.4)), scenes.transform((0, 0, 90), (1, 0, 1.3))
    at_rest = scenes.planted(20_000, at_rest=True, mount=side)
    pcd(Path("top.pcd"), at_rest.source.points)
    pcd(Path("left.pcd"), at_rest.target.points)
    np.savetxt("guess.txt", side)

    # The command gives no guess, so this side sensor lies near the top one.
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
