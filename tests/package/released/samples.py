"""A small stored folder of each format that was released, on synthetic data. Never write one again."""

import zipfile
from pathlib import Path

from bitforbit import audit, brain, rig
from bitforbit.studies.softmax import storage as softmax_storage

STORED = Path(__file__).with_name("stored")
# The other kinds are reports, which only `verify` reads.
READERS = {
    "calibration": rig.load,
    "checkpoint": brain.Checkpoint.load,
    "connectome": brain.load,
    "report": audit.load,
    "run": lambda folder: brain.replay(folder, device="reference"),
    "screen": brain.Screen.load,
    "study": softmax_storage.load,
    "sweep": brain.Sweep.load,
}


def unpacked(name, folder):
    """`name` is a kind and a format version, such as "run-1". A dot adds a variant: "run-2.graded"."""
    with zipfile.ZipFile(STORED / f"{name}.zip") as archive:
        archive.extractall(folder)
    return Path(folder)
