"""Arrays, images and videos, and what each column of an eye sees of them."""

import itertools
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.brain.graded.network import Retina
from bitforbit.core.errors import Error
from bitforbit.core.extras import optional
from bitforbit.core.files import unreadable, user_path
from bitforbit.core.jit import kernel

MAX_PIXELS = 1 << 26  # of a frame
_PIXELS_AT_ONCE = 1 << 22
_WHITE = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}
_LUMINANCE = np.array([0.299, 0.587, 0.114])
_STILLS = ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".webp"
_SHAPES = "Give (frames, height, width) or (frames, height, width, 3); for a still image, (height, width)."


def numbers_in(given: Any, name: str) -> np.ndarray:
    """The array itself, not a copy, since it may be a long movie on disk."""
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
    fps: float | None  # a file's own
    width_deg: float | None
    centre_deg: tuple[float, float] | None

    def __str__(self) -> str:
        if isinstance(self.source, Path):
            return self.source.name
        return f"<{' x '.join(map(str, self.source.shape[self.is_still : 3]))}>"

    def _boxes(self, retina: Retina, height: int, width: int) -> np.ndarray:
        """Each column's pixels: those whose centres lie within a square of its spacing, or the nearest."""
        directions, spacing = retina.directions, retina.spacing_deg
        centre = np.array(self.centre_deg or (directions.min(axis=0) + directions.max(axis=0)) / 2)
        reach = 2 * abs(directions - centre).max(axis=0) + spacing
        pixel = self.width_deg / width if self.width_deg else max(reach[0] / width, reach[1] / height)
        x, y = ((directions - centre) / pixel * (1, -1) + (width / 2, height / 2)).T
        half = max(spacing / pixel, 1) / 2
        edges = np.ceil(np.clip(np.stack([y - half, y + half, x - half, x + half], axis=1) - 0.5, -1e9, 1e9))
        edges[:, 1::2] = np.maximum(edges[:, 1::2], edges[:, ::2] + 1)
        return edges.astype(np.int64)

    def _blocks(self, count: int) -> Iterator[np.ndarray]:
        if isinstance(self.source, Path):
            yield from (
                _with_channels(frame[None]) for frame in itertools.islice(_decoded(self.source), count)
            )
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
            yield seen


def _with_channels(frames: np.ndarray) -> np.ndarray:
    return frames[..., None] if frames.ndim == 3 else frames


def picture_of(
    movie: Any, has_fps: bool, width_deg: float | None, centre_deg: tuple[float, float] | None
) -> Picture:
    if isinstance(movie, str | os.PathLike):
        path = user_path(movie, "Name an image or a video.").absolute()
        if path.suffix.casefold() != ".npy":
            is_still, fps = _opened(path)
            return Picture(path, 1 if is_still else None, is_still, fps, width_deg, centre_deg)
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


def _opened(path: Path) -> tuple[bool, float | None]:
    """Whether a file is a still image, and else its frames a second."""
    frames = _frames(path)
    if (first := next(frames, None)) is None:
        raise Error(f"{path} has no frames. Save the image or the video again.")
    is_still = next(frames, None) is None
    return is_still, None if is_still else first[1]


def _decoded(path: Path) -> Iterator[np.ndarray]:
    return (frame for frame, _ in _frames(path))


def _frames(path: Path) -> Iterator[tuple[np.ndarray, float | None]]:
    """Each frame, upright, with the file's frames a second. A decoder gets an open file, no address."""
    try:
        with path.open("rb") as file:
            yield from _still(file) if path.suffix.casefold() in _STILLS else _video(file, path)
    except Error:
        raise
    except Exception as error:  # Decoders raise many classes.
        raise unreadable(path, error, "Give an intact image or video, or an array.") from None


def _still(file: Any) -> Iterator[tuple[np.ndarray, None]]:
    from PIL import Image, ImageOps, ImageSequence

    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        opened = Image.open(file)
    for page in ImageSequence.Iterator(opened) if opened.format != "MPO" else [opened]:
        _check_size(*page.size)
        image = ImageOps.exif_transpose(page)
        if image.mode.startswith("I"):
            yield np.asarray(image).clip(0, 65535).astype(np.uint16), None
        else:
            yield np.asarray(image if image.mode == "F" else image.convert("RGBA")), None


def _video(file: Any, path: Path) -> Iterator[tuple[np.ndarray, float | None]]:
    av = optional("av", f"Reading {path.name}", "video")
    with av.open(file, options={"protocol_whitelist": "none"}) as container:  # A playlist opens nothing.
        if not container.streams.video:
            raise Error(f"{path} holds no video. Give an image or a video, or an array.")
        stream = container.streams.video[0]
        _check_size(stream.width, stream.height)
        rate = stream.guessed_rate or stream.average_rate
        shown, start, last = 0, None, None
        for frame in container.decode(stream):
            # Frames may come unevenly, as in a screen recording or a GIF. Each holds until the next is due.
            start = frame.time if start is None else start
            due = round((frame.time - start) * rate) if rate and frame.time is not None else shown
            for _ in range(due - shown if last else 0):
                shown += 1
                yield last  # type: ignore[misc]
            last = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90), rate and float(rate)
            if due >= shown:
                shown += 1
                yield last


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Error(f"A frame has {width:,} x {height:,} pixels. Scale it down to at most {MAX_PIXELS:,}.")
