"""The frames of images and videos, as a viewer would show them."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.extras import optional
from bitforbit.core.files import unreadable

MAX_PIXELS = 1 << 26  # of a frame
_FINEST_FPS = 240  # at which uneven frames are timed
_STILLS = ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".pgm", ".ppm", ".webp"
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own pass over WebM's transparency.


def timing_of(path: Path) -> tuple[bool, float | None]:
    """Whether a file is a still image, and else its frames a second."""
    if not (count := len(list(itertools.islice(frames_of(path, None), 2)))):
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


def frames_of(path: Path, fps: float | None) -> Iterator[np.ndarray]:
    """Each frame, upright: once, or as often as it takes to keep the file's timing at `fps`."""
    with _reading(path) as file:
        yield from _still(file) if path.suffix.casefold() in _STILLS else _video(file, path, fps)


def _still(file: Any) -> Iterator[np.ndarray]:
    from PIL import Image, ImageSequence

    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        opened = Image.open(file)
    for page in ImageSequence.Iterator(opened) if opened.format != "MPO" else [opened]:
        _check_size(*page.size)
        yield pixels_of(page, file.name)


def pixels_of(page: Any, name: str) -> np.ndarray:
    """One of Pillow's images, upright, as floats or as integers that run from black to white."""
    from PIL import ImageOps

    image, tags = ImageOps.exif_transpose(page), getattr(page, "tag_v2", {})
    if not image.mode.startswith("I"):
        return np.asarray(image if image.mode == "F" else image.convert("RGBA"))
    values = np.asarray(image)
    is_uint16 = (tags.get(_BITS, (16,)), tags.get(_SAMPLE_FORMAT, (1,))) == ((16,), (1,))
    if not is_uint16 or (image.mode == "I" and page.format != "PPM"):  # Pillow widens a PGM's 16 bits.
        raise Error(
            f"{name} has values from {values.min():,} to {values.max():,}, which are not unsigned and of 8 "
            "or 16 bits, so its white is in doubt. Give an array of floats, in which 0 is black and 1 white."
        )
    if "transparency" in image.info:
        values = np.dstack([values, 65535 * (values != image.info["transparency"])])
    # Pillow turns such a TIFF's values round only if they have 8 bits or fewer.
    return (65535 - values if tags.get(_PHOTOMETRIC) == 0 else values).astype(np.uint16)


@contextmanager
def _video_in(file: Any, path: Path) -> Iterator[Any]:
    av = optional("av", f"Reading {path.name}", "video")
    with av.open(file, options={"protocol_whitelist": "none"}) as container:  # A playlist opens nothing.
        if not container.streams.video:
            raise Error(f"{path} holds no video. Give an image or a video, or an array.")
        stream = container.streams.video[0]
        _check_size(stream.width, stream.height)
        yield stream


def _clock_of(stream: Any) -> str:
    """AVI and ASF time only the decoding, so the pts of their reordered frames are wrong guesses."""
    return "dts" if stream.container.format.name in ("avi", "asf") else "pts"


def _rate_of(stream: Any) -> float | None:
    """One at which no frame is lost. The decoder's guess rests on the first few, which may come slowly."""
    clock = _clock_of(stream)
    packets = ((getattr(each, clock), each.duration or 0) for each in stream.container.demux(stream))
    spans = [span for span in packets if span[0] is not None]
    rate = float(stream.guessed_rate or stream.average_rate or 0)
    ends = [sum(max(spans))] if spans and clock == "pts" else []
    if len(spans) > 1 and (gaps := np.diff(np.unique([*(tick for tick, _ in spans), *ends]))).size:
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
    shown, end, latest, last = 0, 0, 0, np.zeros(0)
    with _video_in(file, path) as stream:
        for frame, ticks in _timed(stream, path):
            due = shown
            if fps and ticks:
                if ticks[0] < latest:
                    raise Error(f"The times of the frames of {path} are out of order. Give fps.")
                latest = ticks[0]
                due, end = (round(tick * stream.time_base * fps) for tick in ticks)
            yield from itertools.repeat(last, due - shown)
            last = _upright(_squared(_pixels(frame), stream.sample_aspect_ratio), frame)
            if due >= shown:
                shown = due + 1
                yield last
    yield from itertools.repeat(last, end - shown)


def _timed(stream: Any, path: Path) -> Iterator[tuple[Any, tuple[int, int] | None]]:
    """Each frame with its start and its end, in ticks from the first frame, if the file gives them."""
    clock, first, previous, gap = _clock_of(stream), None, None, 0
    for frame in _decoded(stream, path):
        tick = getattr(frame, clock)
        if clock == "dts" and previous is not None:  # The last few frames have none, and none has a duration.
            gap = gap if tick is None else tick - previous
            tick = previous + gap
        first, previous = tick if first is None else first, tick
        yield frame, None if tick is None else (tick - first, tick - first + (gap or frame.duration or 0))


def _decoded(stream: Any, path: Path) -> Iterator[Any]:
    decoder, tags = stream.codec_context, {key.casefold(): text for key, text in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        av = optional("av", f"Reading {path.name}", "video")
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    for packet in stream.container.demux(stream):
        yield from decoder.decode(packet)


def _squared(pixels: np.ndarray, aspect: Fraction | None) -> np.ndarray:
    """With square pixels. Rows or columns are repeated, since FFmpeg's scaling differs between machines."""
    if not aspect or aspect == 1:
        return pixels
    axis = int(aspect > 1)
    size, shape = pixels.shape[axis], list(pixels.shape)
    shape[axis] = stretched = round(size * max(aspect, 1 / aspect))
    _check_size(shape[1], shape[0])
    return pixels.take((2 * np.arange(stretched) + 1) * size // (2 * stretched), axis)


def _upright(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Turned and mirrored by the frame's matrix, which takes (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _pixels(frame: Any) -> np.ndarray:
    """A video's frame, with all its bits and any transparency."""
    parts = frame.format.components
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in parts)
    formats = ("rgb48le", "rgba64le") if parts[0].bits > 8 else ("rgb24", "rgba")
    return frame.to_ndarray(format=formats[has_alpha])


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Error(f"A frame has {width:,} x {height:,} pixels. Scale it down to at most {MAX_PIXELS:,}.")
