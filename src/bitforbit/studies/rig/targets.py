"""The rig's targets, each beside what was measured. One that was measured at other sizes is "not run"."""

from collections.abc import Iterator, Sequence

from bitforbit.studies.aims import Target, settled
from bitforbit.studies.harness.study import place
from bitforbit.studies.rig.results import Duel, Findings, Lap, Size
from bitforbit.studies.rig.workloads import FULL, OURS, PUBLISHED

_OTHER_SIZES = "not at the target's size"
_MAX_GROWTH = 1.5


def _wrong(right: bool | None) -> str:
    return "" if right else ", but wrong"


def _lack(points: int, wanted: int) -> str:
    return "" if points == wanted else _OTHER_SIZES


def _laps(found: Findings, where: str) -> dict[str, Lap]:
    return {each.solver: each for each in found.laps if place(each.device) == where}


def _on_gpu(found: Findings) -> Target:
    target = Target(f"{FULL.raced:,} points with an offset", "GPU", "0.25 s on an H100")
    if not (ours := _laps(found, "GPU").get(OURS)):
        return target
    text, met = f"{ours.wall_s:.3g} s{_wrong(ours.right)}", bool(ours.right) and ours.wall_s <= 0.25
    return settled(target, ours.wall_s, text, met, _lack(ours.points, FULL.raced))


def _on_cpu(found: Findings) -> Target:
    target, laps = (
        Target(f"{FULL.raced:,} points with an offset", "CPU", f"20x the {PUBLISHED}"),
        _laps(found, "CPU"),
    )
    if not laps or not (lead := laps[PUBLISHED].our_lead):
        return target
    ours = laps[OURS]
    met = bool(ours.right) and lead.value >= 20
    return settled(target, lead.value, f"{lead}{_wrong(ours.right)}", met, _lack(ours.points, FULL.raced))


def _pair(duel: Duel) -> Target:
    target, lead = Target(f"static pair, {duel.work}", "CPU", "ahead of small_gicp"), duel.our_lead
    text = str(lead) if duel.within else f"no setting is as accurate; {lead} its most accurate"
    met = duel.right and (lead.low > 1 or not duel.within)  # A tie is not ahead.
    return settled(target, lead.value, text + _wrong(duel.right), met)


def _growth(each_point: Sequence[float]) -> float:
    """The most that a point costs over what it cost at any smaller size."""
    return max(each / min(each_point[:at]) for at, each in enumerate(each_point) if at)


def _sizes(sizes: Sequence[Size], where: str) -> Iterator[Target]:
    wanted = f"a point costs at most {_MAX_GROWTH}x what it does among fewer"
    peak = Target("peak memory", where, "200 bytes a point")
    time, memory = (Target(f"{what} up to ten million points", where, wanted) for what in ("time", "memory"))
    if len(sizes) < 2:
        yield from (peak, time, memory)
        return
    right, lack = all(each.right for each in sizes), _lack(sizes[-1].points, FULL.lap * FULL.laps[-1])

    def linear(target: Target, each_point: Sequence[float]) -> Target:
        growth = _growth(each_point)
        return settled(target, growth, f"{growth:.3g}x{_wrong(right)}", right and growth <= _MAX_GROWTH, lack)

    known = [each.bytes_a_point for each in sizes if each.bytes_a_point is not None]
    complete = len(known) == len(sizes)
    yield (
        settled(peak, max(known), f"at most {max(known):.0f}", max(known) <= 200, lack) if complete else peak
    )
    yield linear(time, [each.wall_s / each.points for each in sizes])
    yield linear(memory, known) if complete else memory


def judged(found: Findings) -> Iterator[Target]:
    yield _on_gpu(found)
    yield _on_cpu(found)
    pairs = [_pair(each) for each in found.duels if each.judged]
    yield from pairs or [Target("static pair", "CPU", "ahead of small_gicp")]
    for where in "CPU", "GPU":
        yield from _sizes([each for each in found.sizes if place(each.device) == where], where)
