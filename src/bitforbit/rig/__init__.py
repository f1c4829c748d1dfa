"""Finds the mount and the clock offset between two LiDARs, to the same bits on every device."""

from bitforbit.rig._calibrate import calibrate
from bitforbit.rig._calibrate_all import calibrate_all
from bitforbit.rig._diagnose import diagnose
from bitforbit.rig._linearize import Linearization, interpolate, linearize
from bitforbit.rig._odometry import odometry
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import info, load_cloud, load_trajectory, load_transform, load_tree
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.results.calibration import Calibration, Deviations, Diagnosis, Residuals
from bitforbit.rig.results.storage import load, save
from bitforbit.rig.results.whole_rig import Loop, Pair, RigCalibration

__all__ = [
    "Calibration",
    "Cloud",
    "Deviations",
    "Diagnosis",
    "FrameTree",
    "Linearization",
    "Loop",
    "Pair",
    "Residuals",
    "RigCalibration",
    "Trajectory",
    "calibrate",
    "calibrate_all",
    "diagnose",
    "info",
    "interpolate",
    "linearize",
    "load",
    "load_cloud",
    "load_trajectory",
    "load_transform",
    "load_tree",
    "odometry",
    "save",
]
