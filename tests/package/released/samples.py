"""A small stored folder of each format that was released, on synthetic data. Never write one again."""

import zipfile
from pathlib import Path

STORED = Path(__file__).with_name("stored")


def unpacked(name, folder):
    """`name` is a kind and a format version, such as "run-1"."""
    with zipfile.ZipFile(STORED / f"{name}.zip") as archive:
        archive.extractall(folder)
    return Path(folder)
