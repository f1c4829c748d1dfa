"""What a fly is shown."""

import copy
import math
import os
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from bitforbit.brain.graded.movies import Picture, numbers_in, picture_of
from bitforbit.brain.graded.network import MAX_INPUT, Network, within
from bitforbit.brain.graded.patterns import Pattern
from bitforbit.brain.graded.samples import ByColumn, Samples
from bitforbit.brain.models.parameters import Parameters
from bitforbit.core.errors import Error

MAX_FPS = 1e5
_ANGLE = -1e6, 1e6
_RANGES = {
    "direction_deg": _ANGLE,
    "speed_deg_s": (0, 1e6),
    "radius_deg": (0, 1e6),
    "period_deg": (1e-3, 1e6),
    "approach_ms": (1e-3, 1e9),
}


def _direction(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple | np.ndarray) or len(given) != 2:
        raise Error(f"centre_deg is {given!r:.60}. Give an azimuth and an elevation, such as (60, 0).")
    return within(given[0], "The centre's azimuth", *_ANGLE), within(
        given[1], "The centre's elevation", *_ANGLE
    )


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Light:
    """A movie on the eyes. It is the input of the graded photoreceptors: 0 is black, 0.5 grey and 1 white.

    The screen's pixels are square and evenly spaced in azimuth and elevation, with the fly's right on the
    right. Each column sees the mean of the pixels within a square as wide as its spacing, and grey beyond the
    screen. Where several lights are on at once, their differences from grey add.

    Args:
        movie: An array as (frames, height, width), with a last axis of 3 or 4 for colour, or a still image
            without the first axis. Floats are taken as they are, and uint8 and uint16 run from black to
            white. Or a Pillow image, or the path of an image, a `.npy` file, or with the extra `video` a
            video. Files are seen as a viewer shows them, and what is transparent is grey.
        fps: Frames a second. An array of frames needs it. A video has its own timing, which this
            replaces.
        start_ms: When the first frame comes on, in ms.
        stop_ms: When the eyes return to grey, in ms. None means with the trial. The movie must last so long.
        width_deg: The screen's width in degrees. None makes it just cover every column.
        centre_deg: The azimuth and elevation of its centre. None is the middle of the eyes' field.

    Raises:
        Error: The movie has the wrong shape or type, or cannot be read.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import brain
        >>> brain.Light(np.zeros((50, 32, 64)), fps=100, stop_ms=500)
        Light(<50 x 32 x 64>, fps=100, stop_ms=500)
    """

    fps: float | None
    start_ms: float
    stop_ms: float | None
    _source: Picture | Pattern | ByColumn | Samples

    def __init__(
        self,
        movie: Any,
        fps: float | None = None,
        start_ms: float = 0,
        stop_ms: float | None = None,
        *,
        width_deg: float | None = None,
        centre_deg: tuple[float, float] | None = None,
    ) -> None:
        width = None if width_deg is None else within(width_deg, "width_deg", 1e-3, 1e6)
        picture = picture_of(movie, fps is not None, width, _direction(centre_deg))
        self._set(
            picture, None if picture.is_still else picture.fps if fps is None else fps, start_ms, stop_ms
        )

    def _set(self, source: Any, fps: float | None, start_ms: float, stop_ms: float | None) -> Self:
        if fps is None and isinstance(source, Picture | ByColumn) and not source.is_still:
            raise Error(f"The movie {source} has several frames. Give fps, its frames a second.")
        rate = None if fps is None else within(fps, "fps", 1e-6, MAX_FPS)
        vars(self).update(_source=source, fps=rate, start_ms=start_ms, stop_ms=stop_ms)
        return self

    @classmethod
    def _pattern(
        cls, kind: str, intensity: float, start_ms: float, stop_ms: float | None, **given: Any
    ) -> Self:
        given |= {name: within(given[name], name, *_RANGES[name]) for name in given if name in _RANGES}
        pattern = Pattern(kind, within(intensity, "intensity", -MAX_INPUT / 4, MAX_INPUT / 4), given)
        return cls.__new__(cls)._set(pattern, None, start_ms, stop_ms)

    @classmethod
    def by_column(
        cls, values: Any, fps: float | None = None, start_ms: float = 0, stop_ms: float | None = None
    ) -> Self:
        """Give each column its light directly, as from a renderer of compound eyes.

        Args:
            values: As (frames, columns), or (columns,) for a still, in the order of `Eyes.columns`.
            fps: Frames a second.
            start_ms: When the first frame comes on, in ms.
            stop_ms: When the eyes return to grey, in ms. None means with the trial.

        Returns:
            The stimulus.

        Raises:
            Error: The values have the wrong shape or type.
        """
        if (array := numbers_in(values, "The light")).ndim not in (1, 2) or not array.size:
            raise Error(f"The light has shape {array.shape}. Give (frames, columns), or (columns,).")
        source = ByColumn(np.atleast_2d(array), array.ndim == 1)
        return cls.__new__(cls)._set(source, None if source.is_still else fps, start_ms, stop_ms)

    @classmethod
    def flash(
        cls,
        intensity: float = 1,
        *,
        radius_deg: float | None = None,
        centre_deg: tuple[float, float] = (0, 0),
        start_ms: float = 0,
        stop_ms: float | None = None,
    ) -> Self:
        """A step of light, on the whole field or within a disc.

        Args:
            intensity: 1 is white and 0 black.
            radius_deg: The disc's radius in degrees. None is the whole field.
            centre_deg: The disc's azimuth and elevation.
            start_ms: When it comes on, in ms.
            stop_ms: When the eyes return to grey, in ms. None means with the trial.

        Returns:
            The stimulus.
        """
        if radius_deg is None:
            return cls._pattern("flash", intensity, start_ms, stop_ms)
        centre = _direction(centre_deg)
        return cls._pattern("flash", intensity, start_ms, stop_ms, radius_deg=radius_deg, centre_deg=centre)

    @classmethod
    def edge(
        cls,
        direction_deg: float = 0,
        speed_deg_s: float = 65,
        intensity: float = 1,
        *,
        from_deg: float | None = None,
        start_ms: float = 0,
        stop_ms: float | None = None,
    ) -> Self:
        """A straight edge that sweeps over grey, and leaves its intensity behind it.

        Args:
            direction_deg: Where it moves: 0 is rightwards and 90 upwards.
            speed_deg_s: Its speed, in degrees a second.
            intensity: 1 is white and 0 black.
            from_deg: Where it starts, along its direction from straight ahead. None is the field's rim.
            start_ms: When it starts, in ms.
            stop_ms: When the eyes return to grey, in ms. None means with the trial.

        Returns:
            The stimulus.
        """
        motion = {"direction_deg": direction_deg, "speed_deg_s": speed_deg_s}
        first = None if from_deg is None else within(from_deg, "from_deg", *_ANGLE)
        return cls._pattern("edge", intensity, start_ms, stop_ms, **motion, from_deg=first)

    @classmethod
    def grating(
        cls,
        direction_deg: float = 0,
        speed_deg_s: float = 65,
        intensity: float = 1,
        *,
        period_deg: float = 30,
        start_ms: float = 0,
        stop_ms: float | None = None,
    ) -> Self:
        """A drifting sine grating about grey.

        Args:
            direction_deg: Where it moves: 0 is rightwards and 90 upwards.
            speed_deg_s: Its speed, in degrees a second.
            intensity: That of its crests. Its troughs lie as far on the other side of grey.
            period_deg: The angle between two crests, in degrees.
            start_ms: When it comes on, in ms.
            stop_ms: When the eyes return to grey, in ms. None means with the trial.

        Returns:
            The stimulus.
        """
        motion = {"direction_deg": direction_deg, "speed_deg_s": speed_deg_s}
        return cls._pattern("grating", intensity, start_ms, stop_ms, **motion, period_deg=period_deg)

    @classmethod
    def looming(
        cls,
        centre_deg: tuple[float, float] = (0, 0),
        intensity: float = 0,
        *,
        from_deg: float = 5,
        to_deg: float = 90,
        approach_ms: float = 500,
        start_ms: float = 0,
        stop_ms: float | None = None,
    ) -> Self:
        """A disc that approaches at a steady speed, and then stays. With `to_deg` the smaller, it recedes.

        Args:
            centre_deg: Its azimuth and elevation.
            intensity: 0 is black and 1 white.
            from_deg: Its first diameter, in degrees.
            to_deg: Its last diameter, in degrees.
            approach_ms: The time from one to the other, in ms.
            start_ms: When it appears, in ms.
            stop_ms: When the eyes return to grey, in ms. None means with the trial.

        Returns:
            The stimulus.
        """
        return cls._pattern(
            "looming", intensity, start_ms, stop_ms, centre_deg=_direction(centre_deg),
            from_deg=within(from_deg, "from_deg", 0.01, 179), to_deg=within(to_deg, "to_deg", 0.01, 179),
            approach_ms=approach_ms,
        )  # fmt: skip

    def between(self, start_ms: float, stop_ms: float | None) -> Self:
        """Copy the stimulus with other times.

        Args:
            start_ms: When it begins, in ms.
            stop_ms: When it ends, in ms. None means with the trial.

        Returns:
            The copy.
        """
        vars(changed := copy.copy(self)).update(start_ms=start_ms, stop_ms=stop_ms)
        return changed

    def __repr__(self) -> str:
        name = self._source.name if isinstance(self._source, Samples) else self._source
        given = {"fps": self.fps, "start_ms": self.start_ms or None, "stop_ms": self.stop_ms}
        return f"Light({name}{''.join(f', {key}={x:.10g}' for key, x in given.items() if x is not None)})"


@dataclass(frozen=True)
class Showing:
    """When a light's frames are on."""

    start: int
    stop: int
    steps_a_frame: float

    def frame(self, steps: Any) -> Any:
        return np.floor((steps - self.start + 1e-6) / self.steps_a_frame).astype(np.int64)

    @property
    def frames(self) -> int:
        return int(self.frame(np.int64(self.stop - 1))) + 1 if self.stop > self.start else 0


def showing_of(light: Light, clock: Parameters, steps: int) -> Showing:
    """`steps` are those of the trial."""
    start = clock.steps(light.start_ms, "Light's start_ms")
    if light.stop_ms is not None:
        if (given := clock.steps(light.stop_ms, "Light's stop_ms")) < start:
            raise Error(f"{light} stops before it starts. Give a stop_ms of start_ms or more.")
        steps = min(steps, given)
    return Showing(start, steps, 1000 / (light.fps * clock.dt_ms) if light.fps else math.inf)


def samples_of(light: Light) -> Samples:
    assert isinstance(light._source, Samples)
    return light._source


def sampled(light: Light, network: Network, clock: Parameters, steps: int) -> Light:
    """The light as the columns see it during a trial. It no longer depends on any file or user's array."""
    if (retina := network.retina) is None:
        raise Error(f"{light} is given, but the graded cells have no eyes. Give Graded some as eyes=.")
    source = light._source
    if not isinstance(source, Samples):
        light = copy.copy(light)
        if isinstance(source, Pattern):
            vars(light)["fps"] = None if source.is_still else 1000 / network.step_ms
        count = showing_of(light, clock, steps).frames
        if source.frames is not None:
            _check_length(light, source.frames, count, clock)
        seen = source.seen(retina, network.grey, count, light.fps or 1)
        vars(light)["_source"] = source = Samples(seen, len(retina.directions), str(source))
    if source.columns != len(retina.directions):
        raise Error(f"{light} was seen by other eyes, of {source.columns:,} columns. Make the Light again.")
    _check_length(light, source.frames, showing_of(light, clock, steps).frames, clock)
    return light


def frame_of(given: Any, network: Network) -> np.ndarray:
    """What each column sees of a closed loop's frame: an image, a still `Light`, or values by column."""
    if (retina := network.retina) is None:
        raise Error("light is given, but the graded cells have no eyes. Give Graded some as eyes=.")
    if isinstance(given, Real):
        given = Light.flash(float(given))
    elif not isinstance(given, Light):
        is_by_column = not isinstance(given, str | os.PathLike) and numbers_in(given, "light").ndim == 1
        if isinstance(given, np.ndarray) and given.ndim > 2 and given.shape[2:] not in ((3,), (4,)):
            raise Error(
                f"light has shape {given.shape}. Give one frame, as (height, width) or with 3 colours."
            )
        given = Light.by_column(given) if is_by_column else Light(given)
    source = given._source
    if isinstance(source, Samples) or not source.is_still or given.start_ms or given.stop_ms is not None:
        raise Error(f"{given} changes with time. A closed loop takes one frame in each call.")
    return Samples(source.seen(retina, network.grey, 1, 1), len(retina.directions), "light").rows(0, 1)[0]


def _check_length(light: Light, frames: int, needed: int, clock: Parameters) -> None:
    if frames < needed:
        lasts = frames * 1000 / (light.fps or math.inf)
        end = light.start_ms + clock.time_ms(math.floor(lasts / clock.dt_ms + 1e-6))
        raise Error(
            f"{light} has {frames:,} frames, which last {lasts:,.10g} ms, and {needed:,} are needed. Give it "
            f"stop_ms={end:.10g}, after which the eyes see grey; or shorten duration_ms, or check fps."
        )
