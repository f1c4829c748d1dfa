"""Orders a kernel's loops, and finds the interior regions that get code without guards."""

import itertools
from collections.abc import Sequence

from bitforbit.fuse.ir import reductions
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box, Guard, Index
from bitforbit.fuse.plan.terms import Kernel, Store, Term, Terms

_MAX_REGIONS = 4
_SHORT = 512  # points
_SMALL_CODE = 600  # A cost that compiles in no time.
_RUNS = 4  # of memory, which a core fetches a quarter faster than one
_LARGE, _LIGHT = 1 << 17, 30  # The points, and the cost, of a fold that waits for memory.
_NEAR = 256  # bytes


def reordered(kernel: Kernel) -> Kernel:
    """Normalise the loops: at least one, each from zero, ordered by stride, and merged where possible."""
    offsets = [store.access.offset for store in kernel.stores]
    if kernel.folds:  # It reads far more than it writes.
        offsets = [*(term.value.offset for term in kernel.loads), *offsets]
    guide = max(offsets, key=lambda offset: len(set(offset.variables())))
    order = sorted(range(len(kernel.loops)), key=lambda number: -abs(guide.slope(number) or 1 << 62))
    used = set(kernel.indices())
    runs: list[list[int]] = []
    for number in order:
        if runs and all(_can_merge(index, runs[-1][-1], number, kernel.box) for index in used):
            runs[-1].append(number)
        else:
            runs.append([number])
    runs = [*(runs or [[]]), *([[len(order)]] if kernel.folds else [])]

    variables = [Index(side.start) for side in kernel.box]
    for new, run in enumerate(runs):
        for old in run[-1:]:
            variables[old] = indices.variable(new).scaled(1, kernel.box[old].start)
    return kernel.over(
        tuple(range(indices.volume(kernel.box[old] for old in run)) for run in runs), variables
    )


def _can_merge(index: Index, outer: int, inner: int, box: Box) -> bool:
    slope = index.slope(inner)
    return slope is not None and index.slope(outer) == slope * len(box[inner])


def unrolled(kernel: Kernel) -> Kernel:
    """Unroll the innermost loop completely."""
    last, terms = len(kernel.loops) - 1, Terms()
    box = kernel.box[:last] + kernel.box[last + 1 :]
    stores: list[Store] = []
    for value in kernel.box[last]:
        variables = [indices.variable(number) for number in range(len(box))]
        stores += kernel.over(box, [*variables[:last], Index(value), *variables[last:]], terms).stores
    return Kernel(box, tuple(stores))


def stacked(kernel: Kernel, height: int) -> list[Kernel]:
    """Give each point `height` neighbours in the outermost loop, which share terms. Leftover rows follow."""
    (stacks, rest), inner, terms = divmod(len(kernel.box[0]), height), kernel.box[1:], Terms()
    first, *others = map(indices.variable, range(len(kernel.box)))
    box = (range(stacks), *inner)
    layers = (kernel.over(box, [first.scaled(height, row), *others], terms) for row in range(height))
    main = Kernel(box, tuple(store for layer in layers for store in layer.stores))
    last = [kernel.over((range(rest), *inner), [first.scaled(1, stacks * height), *others])] if rest else []
    return [each for each in (main, *last) if each.stores]


def without_last_run(kernel: Kernel) -> list[Kernel]:
    """Split off a fold's last run, if its guards alone keep short inner loops from merging."""
    if (
        not kernel.folds
        or len(kernel.loops) < 3
        or len(kernel.loops[0]) < 2
        or len(kernel.loops[-1]) > _SHORT
    ):
        return [kernel]
    runs, *inner = kernel.box
    main = reordered(kernel.over((runs[:-1], *inner)))
    if len(main.loops[-1]) <= len(kernel.loops[-1]):
        return [kernel]
    return [main, reordered(kernel.over((runs[-1:], *inner)))]


def side_by_side(kernel: Kernel) -> list[Kernel]:
    """Let a large fold that reads memory in order read distant parts of it at once. Leftover rows follow."""
    if not kernel.folds or len(kernel.loops) < 2 or indices.volume(kernel.box) < _LARGE:
        return [kernel]
    offsets = (term.value.offset for term in kernel.loads)
    steps = [offset.slope(len(kernel.loops)) for offset in offsets if offset.slope(0) != 0]
    steps = [step for step in steps if step != 0]
    if not steps or kernel.cost > _LIGHT or any(step is None or abs(step) > _NEAR for step in steps):
        return [kernel]
    (rows, *inner), count, terms = kernel.box, _RUNS // len(steps), Terms()
    # The last run's guard would put masks on all of its part.
    usable = len(rows) - any(0 in guard.position.variables() for guard in kernel.guards())
    if not 1 < count <= usable:
        return [kernel]
    each, (first, *others) = usable // count, map(indices.variable, range(len(kernel.box)))
    box, rest = (range(each), *inner), range(len(rows) - count * each)
    parts = (kernel.over(box, [first.scaled(1, part * each), *others], terms) for part in range(count))
    main = Kernel(box, tuple(store for part in parts for store in part.stores))
    last = [kernel.over((rest, *inner), [first.scaled(1, count * each), *others])] if rest else []
    return [part for part in (main, *last) if part.stores]


def before_end(kernel: Kernel) -> tuple[Guard, Kernel] | None:
    """Find the guard past which a fold's trips change nothing, and the kernel where that guard holds."""
    values = [store.value for store in kernel.stores]
    if not kernel.folds or not all(value.kind == "apply" and value.value == "where" for value in values):
        return None
    condition, *others = {value.operands[0] for value in values}
    if others or condition.kind != "guard" or len(condition.value) > 1:
        return None
    position, low, high = end = condition.value[0]
    along, trip = (position.slope(len(kernel.box) - back) for back in (2, 1))
    if low is not None or along is None or along < 0 or not trip or trip < 0:
        return None
    for store in kernel.stores:
        otherwise = store.value.operands[2]
        if otherwise.kind != "constant" or otherwise.value != reductions.identity(
            store.combine or "", otherwise.dtype
        ):
            return None
    terms = Terms()

    def left(guards: tuple[Guard, ...]) -> tuple[Guard, ...]:
        return tuple(g for g in guards if g[:2] != (position, None) or g.high < high)

    def leaf(term: Term, *operands: Term) -> Term:
        if term.kind == "guard":
            return terms.guard(left(term.value))
        value = term.value._replace(guards=left(term.value.guards)) if term.kind == "load" else term.value
        return terms.make(term.kind, term.dtype, value, *operands)

    return end, Kernel(kernel.box, kernel.with_leaves(leaf, terms))


def interior_regions(kernel: Kernel) -> list[Kernel]:
    """Specialise the kernel to large boxes in which its guards are constant, where that saves work."""
    guards = set(kernel.guards())
    sides = []
    for number, whole in enumerate(kernel.loops):
        cuts = {whole.start, whole.stop}
        for guard in guards:
            part = indices.certain_part(guard, number, kernel.box)
            cuts |= {part.start, part.stop} if part else set()
        spans = itertools.starmap(range, itertools.pairwise(sorted(cuts)))
        sides.append([span for span in spans if 8 * len(span) >= len(whole)])
    regions, size = [], 0
    for box in _largest(sides, indices.volume(kernel.loops)) if guards else ():
        region = kernel.over(box + kernel.box[len(box) :])
        size += region.cost
        if region.cost > 0.85 * kernel.cost or size > max(kernel.cost, _SMALL_CODE):
            break
        regions.append(region)
    return regions


def _largest(sides: Sequence[list[range]], points: int) -> list[Box]:
    boxes: list[Box] = [()]
    for spans in sides:
        grown = ((*box, span) for box in boxes for span in spans)
        boxes = sorted(grown, key=indices.volume, reverse=True)[:_MAX_REGIONS]
    return [box for box in boxes if 8 * indices.volume(box) >= points]
