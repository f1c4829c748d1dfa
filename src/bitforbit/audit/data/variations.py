"""The inputs of the audit's own making. Every worker varies a stored draw in the same way."""

from collections import defaultdict

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import NUMPY
from bitforbit.audit.data.inputs import Case, Inputs
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.trees import Leaf

SCALES = {"times 16": 16.0, "times 1,024": 1024.0, "over 1,024": 1 / 1024}
SIGNS = ("mixed signs", "all negative")
OFFSETS = {"a positive offset": 1, "a negative offset": -1}
TIES = "ties"
HALVES = "multiples of a half"  # where thresholds, bin edges and the ties of rounding lie
REPEATS = "repeated integers"
IGNORED = {"some ignored labels": slice(1, None, 3), "nearly all ignored labels": slice(None, -1)}
PADDING = "padding"
WHOLE_ROWS = {"a row of False": False, "a row of True": True}
BROKEN_TIES = {"ties that rise": 1, "ties that fall": -1}
SPECIALS = ("NaN", "+infinity", "-infinity", "zeros", "-0 and subnormals", "the largest numbers")
RUNS = {
    "-infinity at the start of rows": -np.inf,
    "-infinity at the start of columns": -np.inf,
    "-infinity at the end of rows": -np.inf,
    "a mask of -infinity": -np.inf,
    "a row of zeros": 0.0,
    "a row of NaN": np.nan,
}
INFINITIES = ("+infinity", "-infinity", *(name for name, value in RUNS.items() if np.isinf(value)))
NANS = ("NaN", "a row of NaN")
LAYOUTS = ("transposed", "sliced", "offset")
MAX_TARGETS = 4  # arrays that a check varies one by one
_OF_INTEGERS = (REPEATS, *IGNORED, PADDING, *WHOLE_ROWS)
_SAMPLE = 4099
_WEIGHT_SPREAD = 0.4


def variable(inputs: Inputs) -> list[int]:
    """Return the indices of the arrays that may be varied.

    Integers may be indices and a scalar is usually a parameter, so both are left alone.
    """
    return [
        number
        for number, array in enumerate(inputs.arrays)
        if floats.is_float(array.leaf.dtype) and array.leaf.shape and array.leaf.size and not array.is_output
    ]


def host_arrays(case: Case, store: Store) -> list[np.ndarray]:
    """Return the values of a case's arrays. Elements that share memory stay equal."""
    varied = variable(case.inputs) if case.variation not in (None, *_OF_INTEGERS) or case.perturbed else []
    hosts = [_host_array(case, number, store, number in varied) for number in range(len(case.inputs.arrays))]
    groups = defaultdict(list)
    for number, array in enumerate(case.inputs.arrays):
        if array.placement and not case.rows:
            groups[array.placement.buffer].append((number, array.placement))
    for group in groups.values():
        buffer = np.empty(max(at.span(hosts[i].shape)[1] for i, at in group), hosts[group[0][0]].dtype)
        for number, at in sorted(group, key=lambda member: (member[0] in varied, member[0] == case.target)):
            view = NUMPY.view(buffer, hosts[number].shape, at.strides, at.offset)
            view[...], hosts[number] = hosts[number], view
    return hosts


def _host_array(case: Case, number: int, store: Store, varied: bool) -> np.ndarray:
    array = case.inputs.arrays[number]
    host = store.get(array.leaf)  # The caller may change it.
    if case.rows and array.argument in case.rows[0]:
        host = host.take(range(case.rows[1], case.rows[2]), 0, mode="wrap")
    if case.variation in _OF_INTEGERS and number == case.target:
        _vary_integers(host, case)
    if varied:
        generator = np.random.default_rng([number, case.inputs.seed])
        if case.variation and case.target in (None, number):
            host = _varied(host, case.variation, generator, array.pattern)
            if case.stand_in:
                host[~np.isfinite(host)] = case.stand_in
        if case.perturbed:
            _perturb(_reals(host), np.random.default_rng([number, case.perturbed]))
        if array.pattern == "symmetric":
            host = np.where(np.tri(host.shape[-1], dtype=bool), host, host.swapaxes(-1, -2))
    if not (case.wide and floats.is_float(host.dtype)):
        return host
    long_double = case.wide == "long double" and host.real.itemsize == 8
    return host.astype(np.promote_types(host.dtype, np.longdouble)) if long_double else floats.wide(host)


def _vary_integers(host: np.ndarray, case: Case) -> None:
    if case.variation in IGNORED:
        host.reshape(-1)[IGNORED[case.variation]] = case.stand_in
    elif case.variation in WHOLE_ROWS:
        host.reshape(-1, host.shape[-1])[0] = WHOLE_ROWS[case.variation]
    elif case.variation == PADDING:  # Each member of the batch has one length, and keeps its start.
        lines = np.atleast_2d(host.squeeze())
        lengths = np.random.default_rng(case.inputs.seed).integers(1, lines.shape[-1], len(lines))
        for member, length in zip(lines, lengths, strict=True):
            member[..., length:] = not member.flat[0]
    else:  # Its own values are valid indices.
        lines = np.moveaxis(host, int(np.argmax(host.shape)), 0)
        lines[1::2] = lines[0]


def _reals(host: np.ndarray) -> np.ndarray:
    return floats.parts(host.reshape(-1)).reshape(-1)


def _varied(
    host: np.ndarray, variation: str, generator: np.random.Generator, pattern: str | None
) -> np.ndarray:
    if variation in RUNS:
        host[_mask(host.shape, variation, generator)] = RUNS[variation]
    elif variation in SPECIALS:
        _plant(_reals(host), variation, generator)
    else:
        _map(_reals(host), variation, generator)
    if variation in BROKEN_TIES:
        ramp = np.linspace(0, 1e-9 * floats.largest(host), host.size).reshape(host.shape)
        host = floats.wide(host) + BROKEN_TIES[variation] * ramp
    return np.triu(host) if pattern == "upper" else np.tril(host) if pattern == "lower" else host


def _mask(shape: tuple[int, ...], variation: str, generator: np.random.Generator) -> np.ndarray:
    """Choose whole runs, as padding and causal masks do. Only "a row" leaves no element of a row."""
    if variation.startswith("a row"):
        mask = np.zeros(shape, bool)
        mask.reshape(-1, shape[-1])[0, : None if len(shape) > 1 else (shape[0] + 1) // 2] = True
        return mask
    if variation.startswith("a mask"):
        mask = generator.integers(2, size=shape, dtype=bool)
        mask[..., -1] = False
        return mask
    axis = int(len(shape) > 2) if "columns" in variation else len(shape) - 1
    length, others = shape[axis], shape[:axis] + shape[axis + 1 :]
    runs = generator.integers(length, size=(*others, 1))
    runs.flat[0] = length - 1  # This covers the first block, whatever its size.
    mask = np.arange(length) < runs
    return np.moveaxis(mask[..., ::-1] if "end" in variation else mask, -1, axis)


def _plant(values: np.ndarray, variation: str, generator: np.random.Generator) -> None:
    limits = floats.info(values.dtype)
    tiniest, normal, largest = map(float, (limits.smallest_subnormal, limits.smallest_normal, limits.max))
    # 0 and -0 are never mixed, since a sort or a maximum may rightly pick either.
    tiny = [-0.0, tiniest, -tiniest, normal - tiniest, normal, -normal / 2]
    choices = [np.nan], [np.inf], [-np.inf], [0.0], tiny, [largest, -largest]
    specials = choices[SPECIALS.index(variation)]
    # Only a few, so that most rows and sums stay finite and can reveal other errors.
    positions = [*generator.integers(values.size, size=3 * len(specials) - 2), 0, values.size - 1]
    values[positions] = np.resize(specials, len(positions))


def _map(values: np.ndarray, variation: str, generator: np.random.Generator) -> None:
    sample = (
        floats.wide(values[generator.integers(values.size, size=_SAMPLE)])
        if variation not in SIGNS
        else values[:0]
    )
    sample = np.sort(sample[np.isfinite(sample)]) if np.isfinite(sample).any() else np.ones(1)
    with np.errstate(all="ignore"):
        for _, (chunk,) in floats.chunks(values):
            if variation in SCALES:
                chunk[...] = floats.wide(chunk) * SCALES[variation]
            elif variation in OFFSETS:  # Half of the digits remain, and none in a difference of squares.
                spreads = OFFSETS[variation] * float(floats.info(values.dtype).eps) ** -0.5 / 2
                chunk[...] = floats.wide(chunk) + spreads * sample.std()
            elif variation in SIGNS:
                flips = generator.integers(2, size=chunk.size) > 0 if variation == SIGNS[0] else chunk > 0
                chunk[...] = np.where(flips, -chunk, chunk)
            elif variation == HALVES:  # This keeps the order and the signs, and makes no zeros.
                rounded = np.round(2 * floats.wide(chunk)) / 2
                chunk[...] = np.where(np.isfinite(rounded) & (rounded != 0), rounded, floats.wide(chunk))
            else:  # Four of the array's own values, so that it stays in the function's domain.
                levels = sample[np.arange(1, 8, 2) * sample.size // 8]
                wide = floats.wide(chunk)
                nearest = sum((wide > middle).view(np.uint8) for middle in (levels[1:] + levels[:-1]) / 2)
                np.copyto(chunk, levels.astype(chunk.dtype).take(nearest), where=np.isfinite(chunk))


def _perturb(values: np.ndarray, generator: np.random.Generator) -> None:
    """Change the last three bits, never from or to zero, so that a narrower format rounds both alike."""
    steps = generator.integers(6, size=_SAMPLE, dtype=np.uint8)
    for _, (chunk,) in floats.chunks(values):
        bits = floats.bits(chunk)
        low = bits & 7
        moved = (low + np.resize(steps, chunk.size)) % 7 + 1
        bits[...] = np.where((low > 0) & np.isfinite(chunk), bits - low + moved, bits)


def moved_weight(leaf: Leaf, store: Store, case: Case) -> np.ndarray:
    """Perturb a weight. It keeps its zeros unless it is all zero, and its signs unless it is negated."""
    values = store.get(leaf)
    generator = np.random.default_rng([int(leaf.digest[:8], 16), *leaf.path.encode(errors="replace")])
    noise = _WEIGHT_SPREAD * generator.standard_normal(leaf.shape, np.float32)
    noise += np.copysign(_WEIGHT_SPREAD / 4, noise)  # A lone number must not stay put by chance.
    moved = np.array(values * np.exp(noise) if values.any() else noise, order="C")
    if leaf.path in case.negated:
        moved.reshape(-1)[::2] *= -1
    return moved.astype(leaf.dtype)
