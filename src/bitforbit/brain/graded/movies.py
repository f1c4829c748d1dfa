"""Arrays, images and videos, and what each column of an eye sees of them."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
_BRIGHTEST = 10  # Floats beyond this were left on a scale of 255, as the mean of an image's colours is.
_FINEST_FPS = 240  # at which uneven frames are timed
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
            frames = itertools.islice(_frames(self.source, self.fps), count)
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
            is_still, fps = _opened(path)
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


def _opened(path: Path) -> tuple[bool, float | None]:
    """Whether a file is a still image, and else its frames a second."""
    if not (count := len(list(itertools.islice(_frames(path, None), 2)))):
        raise Error(f"{path} has no frames. Save the image or the video again.")
    if count == 1 or path.suffix.casefold() in _STILLS:
        return count == 1, None
    with _reading(path) as file, _video_in(file, path) as stream:
        return False, _rate_of(stream)


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    """A decoder gets an open file, and no address."""
    try:
        with path.open("rb") as file:
            yield file
    except Error:
        raise
    except Exception as error:  # Decoders raise many classes.
        raise unreadable(path, error, "Give an intact image or video, or an array.") from None


def _frames(path: Path, fps: float | None) -> Iterator[np.ndarray]:
    """Each frame, upright: once, or as often as it takes to keep the file's timing at `fps`."""
    with _reading(path) as file:
        yield from _still(file) if path.suffix.casefold() in _STILLS else _video(file, path, fps)


def _still(file: Any) -> Iterator[np.ndarray]:
    from PIL import Image, ImageOps, ImageSequence

    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        opened = Image.open(file)
    for page in ImageSequence.Iterator(opened) if opened.format != "MPO" else [opened]:
        _check_size(*page.size)
        image = ImageOps.exif_transpose(page)
        if image.mode.startswith("I"):
            if not np.array_equal(values := np.asarray(image), values.astype(np.uint16)):
                raise Error(
                    f"{file.name} has values from {values.min():,} to {values.max():,}, so its white is in "
                    "doubt. Give an array of floats, in which 0 is black and 1 white."
                )
            yield values.astype(np.uint16)
        else:
            yield np.asarray(image if image.mode == "F" else image.convert("RGBA"))


@contextmanager
def _video_in(file: Any, path: Path) -> Iterator[Any]:
    av = optional("av", f"Reading {path.name}", "video")
    with av.open(file, options={"protocol_whitelist": "none"}) as container:  # A playlist opens nothing.
        if not container.streams.video:
            raise Error(f"{path} holds no video. Give an image or a video, or an array.")
        stream = container.streams.video[0]
        _check_size(stream.width, stream.height)
        yield stream


def _rate_of(stream: Any) -> float | None:
    """One at which no frame is lost. The decoder's guess rests on the first few, which may come slowly."""
    spans = [
        (each.pts, each.duration or 0) for each in stream.container.demux(stream) if each.pts is not None
    ]
    rate = float(stream.guessed_rate or stream.average_rate or 0)
    if len(spans) > 1 and (gaps := np.diff(np.unique([*(pts for pts, _ in spans), sum(max(spans))]))).size:
        exact, fastest = (
            float(1 / (int(gap) * stream.time_base)) for gap in (np.gcd.reduce(gaps), gaps.min())
        )
        if exact <= _FINEST_FPS:
            return exact
        if fastest > 1.5 * rate:
            return max(rate, min(fastest, _FINEST_FPS))
    return rate or None


def _video(file: Any, path: Path, fps: float | None) -> Iterator[np.ndarray]:
    """Frames may come unevenly, as in a screen recording or a GIF. Each holds until the next is due."""
    shown, end, start, last = 0, 0, None, np.zeros(0)
    with _video_in(file, path) as stream:
        for frame in stream.container.decode(stream):
            start, due = frame.time if start is None else start, shown
            if fps and frame.time is not None:
                due = round((frame.time - start) * fps)
                end = round((frame.time - start + (frame.duration or 0) * frame.time_base) * fps)
            yield from itertools.repeat(last, due - shown)
            last = np.rot90(_pixels(frame), frame.rotation // 90)
            if due >= shown:
                shown = due + 1
                yield last
    yield from itertools.repeat(last, end - shown)


def _pixels(frame: Any) -> np.ndarray:
    """A video's frame, with all its bits and any transparency."""
    parts = frame.format.components
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in parts)
    formats = ("rgb48le", "rgba64le") if parts[0].bits > 8 else ("rgb24", "rgba")
    return frame.to_ndarray(format=formats[has_alpha])


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Error(f"A frame has {width:,} x {height:,} pixels. Scale it down to at most {MAX_PIXELS:,}.")
