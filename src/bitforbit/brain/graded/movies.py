"""Arrays, images and videos, and what each column of an eye sees of them."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain.graded.movie_files import frames_of, pixels_of, timing_of
from bitforbit.brain.graded.network import Retina
from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable, user_path
from bitforbit.core.jit import kernel

_PIXELS_AT_ONCE = 1 << 22
_BRIGHTEST = 10  # Floats beyond this were left on a scale of 255, as the mean of an image's colours is.
_WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}
_LUMINANCE = np.array([0.299, 0.587, 0.114])
_SHAPES = "Give (frames, height, width) or (frames, height, width, 3); for a still image, (height, width)."


def _unpacked(given: Any, name: str) -> Any:
    """NumPy would take a Pillow image's palette indices, or its inks, for light."""
    if isinstance(given, list | tuple) and given and hasattr(given[0], "getbands"):
        return [_unpacked(image, name) for image in given]
    return pixels_of(given, name) if hasattr(given, "getbands") else given


def numbers_in(given: Any, name: str) -> np.ndarray:
    """The array itself, not a copy, since it may be a long movie on disk."""
    given = _unpacked(given, name)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} is not an array of numbers ({error}). Give frames of one shape.") from None
    if array.dtype.kind not in "bf" and array.dtype not in _WHITE:
        raise Error(
            f"{name} holds {array.dtype} values, so its white is in doubt. Give floats, in which 0 is black "
            "and 1 white, or uint8 or uint16."
        )
    return array


@kernel
def _average(
    frames: np.ndarray, boxes: np.ndarray, shares: np.ndarray, grey: float, seen: np.ndarray
) -> None:
    """Average each box of pixels, always in one order. Beyond a frame, and behind it, is grey."""
    count, height, width, channels = frames.shape
    flat, stride, totals = frames.reshape(-1), np.uint64(height * width * channels), np.empty(count)
    colours = channels - 1 + channels % 2
    for column in range(len(boxes)):  # A box is a few pixels, so the frames make the longer inner loop.
        top, bottom, left, right = boxes[column, 0], boxes[column, 1], boxes[column, 2], boxes[column, 3]
        totals[:], inside = 0, 0
        for y in range(max(top, 0), min(bottom, height)):
            for x in range(max(left, 0), min(right, width)):
                at, inside = np.uint64((y * width + x) * channels), inside + 1
                for frame in range(count):
                    value = flat[at] * shares[0]
                    if colours > 1:
                        value += flat[at + np.uint64(1)] * shares[1] + flat[at + np.uint64(2)] * shares[2]
                    if colours < channels:
                        value = grey + (value - grey) * (flat[at + np.uint64(colours)] * shares[colours])
                    totals[frame] += value
                    at += stride
        area = (bottom - top) * (right - left)
        for frame in range(count):
            seen[frame, column] = (totals[frame] + grey * (area - inside)) / area


@dataclass(frozen=True, eq=False)
class Picture:
    """Frames on a screen whose pixels are evenly spaced in azimuth and in elevation."""

    source: np.ndarray | Path  # [frame, y, x, channel], or a file
    frames: int | None  # None if that is not known before the file has been read
    is_still: bool
    fps: float | None  # a file's own, unless the user gave another
    width_deg: float | None
    centre_deg: tuple[float, float] | None

    def __str__(self) -> str:
        if isinstance(self.source, Path):
            return self.source.name
        return f"<{' x '.join(map(str, self.source.shape[self.is_still : 3]))}>"

    def _boxes(self, retina: Retina, height: int, width: int) -> np.ndarray:
        """Each column's pixels: those whose centres lie within a square of its spacing, or the nearest."""
        directions, spacing = retina.directions, retina.spacing_deg
        centre = (directions.min(axis=0) + directions.max(axis=0)) / 2
        offsets = retina.offsets(self.centre_deg) if self.centre_deg else directions - centre
        reach = 2 * abs(offsets).max(axis=0) + spacing
        pixel = self.width_deg / width if self.width_deg else max(reach[0] / width, reach[1] / height)
        x, y = (offsets / pixel * (1, -1) + (width / 2, height / 2)).T
        half = max(spacing / pixel, 1) / 2
        edges = np.ceil(np.clip(np.stack([y - half, y + half, x - half, x + half], axis=1) - 0.5, -1e9, 1e9))
        edges[:, 1::2] = np.maximum(edges[:, 1::2], edges[:, ::2] + 1)
        return edges.astype(np.int64)

    def _blocks(self, count: int) -> Iterator[np.ndarray]:
        if isinstance(self.source, Path):
            frames = itertools.islice(frames_of(self.source, self.fps), count)
            yield from (_with_channels(frame[None]) for frame in frames)
        else:
            together = max(1, min(256, _PIXELS_AT_ONCE // self.source[0].size))
            yield from (
                self.source[first : min(first + together, count)] for first in range(0, count, together)
            )

    def seen(self, retina: Retina, grey: float, count: int, fps: float) -> Iterator[np.ndarray]:
        boxes, shape = np.zeros(0), None
        for block in self._blocks(count):
            if not len(block):
                return
            if shape != block.shape[1:3]:
                shape, boxes = block.shape[1:3], self._boxes(retina, *block.shape[1:3])
            shares = np.append(_LUMINANCE if block.shape[3] > 2 else 1, 1) / _WHITE.get(block.dtype, 1)
            frames = np.ascontiguousarray(block, block.dtype if block.dtype in _WHITE else np.float32).view()
            frames.flags.writeable = False  # One type for the compiler.
            _average(frames, boxes, shares, grey, seen := np.empty((len(block), len(boxes)), np.float32))
            if (brightest := seen.max()) > _BRIGHTEST * max(grey, 1):
                raise Error(
                    f"A column sees {brightest:.4g} in {self}, and in floats white is 1. Divide the movie by "
                    "its white, such as 255. For a light that is really so bright, use Light.by_column."
                )
            yield seen


def _with_channels(frames: np.ndarray) -> np.ndarray:
    return frames[..., None] if frames.ndim == 3 else frames


def picture_of(
    movie: Any, has_fps: bool, width_deg: float | None, centre_deg: tuple[float, float] | None
) -> Picture:
    if isinstance(movie, str | os.PathLike):
        path = user_path(movie, "Name an image or a video.").absolute()
        if path.suffix.casefold() != ".npy":
            is_still, fps = timing_of(path)
            return Picture(
                path, 1 if is_still else None, is_still, None if has_fps else fps, width_deg, centre_deg
            )
        try:
            movie = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise unreadable(path, error, "Save the movie with numpy.save.") from None
    array = numbers_in(movie, "The movie")
    is_still = array.ndim == 2 or (array.ndim == 3 and not has_fps and array.shape[2] in (3, 4))
    frames = _with_channels(array[None] if is_still else array)
    if frames.ndim != 4 or not frames.size or frames.shape[3] > 4:
        raise Error(f"The movie has shape {array.shape}. {_SHAPES}")
    if is_still and has_fps:
        raise Error(
            f"The movie has shape {array.shape}, which is one image, but fps is given. {_SHAPES} For a value "
            "for each frame and column, use Light.by_column."
        )
    if array.ndim == 3 and not is_still and array.shape[2] in (3, 4) and array.shape[1] > 4 * array.shape[2]:
        raise Error(f"The movie has shape {array.shape}, like one colour image. Leave out fps. {_SHAPES}")
    return Picture(frames, len(frames), is_still, None, width_deg, centre_deg)
