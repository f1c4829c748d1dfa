"""Reads clouds, trajectories and transforms from the files that people have."""

from bitforbit.rig.io.clouds import load_cloud
from bitforbit.rig.io.extrinsics import load_transform, load_tree
from bitforbit.rig.io.records import Info
from bitforbit.rig.io.summary import info
from bitforbit.rig.io.trajectories import load_trajectory

__all__ = ["Info", "info", "load_cloud", "load_trajectory", "load_transform", "load_tree"]
