"""How `kernels/step_teams.cu` shares a GPU among busy trials."""

from typing import NamedTuple

from bitforbit.brain.engine.cuda.source import MAX_TEAM
from bitforbit.brain.engine.plan import Plan
from bitforbit.core.sizes import ceil_div

SMALLEST_PART = 256  # Every block reads all its team's spikes, so smaller parts gain nothing.


class Teams(NamedTuple):
    part_size: int
    parts: int
    shared_bytes: int
    teams: int  # trials in a launch


def team_layout(
    plan: Plan, padded: int, trials: int, multiprocessors: int, shared_bytes: int
) -> Teams | None:
    """As few launches as shared memory allows, each filling the GPU. None if too few trials fit at once."""
    cell_bytes = 4 * plan.windows_in_delay * plan.window
    if not (largest := shared_bytes // cell_bytes // 32 * 32):
        return None
    min_parts = ceil_div(padded, largest)
    if min_parts > MAX_TEAM or (fitting := multiprocessors // min_parts) < plan.tuning.min_team_trials:
        return None
    teams = ceil_div(trials, ceil_div(trials, fitting))
    parts = max(min_parts, min(multiprocessors // teams, padded // SMALLEST_PART, MAX_TEAM))
    size = ceil_div(padded, 32 * parts) * 32
    return Teams(size, ceil_div(padded, size), size * cell_bytes, teams)
