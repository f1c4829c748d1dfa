"""Finds the mount and the clock offset between two LiDARs, to the same bits on every device."""

from bitforbit.rig._calibrate import calibrate
from bitforbit.rig._diagnose import diagnose
from bitforbit.rig._linearize import Linearization, interpolate, linearize
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import info, load_cloud, load_trajectory, load_transform
from bitforbit.rig.results.calibration import Calibration, Deviations, Diagnosis, Residuals
from bitforbit.rig.results.storage import load, save

__all__ = [
    "Calibration",
    "Cloud",
    "Deviations",
    "Diagnosis",
    "Linearization",
    "Residuals",
    "Trajectory",
    "calibrate",
    "diagnose",
    "info",
    "interpolate",
    "linearize",
    "load",
    "load_cloud",
    "load_trajectory",
    "load_transform",
    "save",
]
