"""The numbers that every device shares: the grid, the tree of sums, and what the sums are.

The source is kept in whole *quanta*, grouped by *cell*; each *level* doubles both. A target point goes to
its nearest grid vertex, whose plane is fitted to the eight cells around it. That *voxel* reaches well past
the point on every side, so a surface that lies along the grid is not cut in two.
"""

import itertools

CELL_BITS = 14  # Quanta along a cell.
AXIS_BITS = 17  # Cells along the world. Three make a key that a float64 holds exactly.
MIDDLE = 1 << AXIS_BITS - 1
REACH_CELLS = MIDDLE - 64  # The margin keeps the cells around a vertex inside the grid at every level.
ONES = 1 | 1 << AXIS_BITS | 1 << 2 * AXIS_BITS
AXIS_MASK = (1 << AXIS_BITS) - 1
LEVELS = 4

# A crowded cell keeps about this many points, by their hashed numbers. Coarse levels need fewer.
CROWD, COARSE_CROWD = 64, 16
HASH = 0x9E3779B97F4A7C15
VIEW_BITS = 16  # A source point remembers roughly where along the trajectory it was seen from.
TRIMS = 4

# A lane adds every 32nd term of a tile in turn, and lanes are then added in halves. Tiles are summed so too.
LANES, TILE = 32, 512

# Errors that neighbouring points share are gathered as integers, in buckets of blocks of 8 cells a side.
BUCKETS, BLOCK_LEVELS, SCORE_SCALE = 256, 3, 2.0**28

SEGMENT = 15  # Start, duration, attitude (4), place (3), world velocity (3), body rate (3).
PLANE = 6  # Normal (3), distance from the origin, root of the weight, doubt in the normal.
MOMENTS = 10  # Count, x, y, z, xx, xy, xz, yy, yz, zz.

# The factors that `arithmetic.weigh` gives for a point. Every sum is over the product of two.
RESIDUAL = 7  # After the Jacobian's seven columns.
DOUBT, ARM, FLOW, SWIRL, SPEED = 8, 9, 12, 15, 18
BEFORE, FIT, FIT_SQUARED, USABLE, MATCHED, INLIER, INLIER_M = range(19, 26)
FACTORS = 26

NORMAL_PAIRS = [*itertools.combinations_with_replacement(range(7), 2), *((a, RESIDUAL) for a in range(7))]
PAIRS = [
    *NORMAL_PAIRS,
    *((DOUBT, b) for b in range(DOUBT, SPEED + 1)),
    *itertools.combinations_with_replacement(range(ARM, ARM + 3), 2),
    *((a, USABLE) for a in (BEFORE, FIT, FIT_SQUARED, USABLE, MATCHED, INLIER)),
    (FIT, FIT_SQUARED),
    (INLIER_M, INLIER_M),
]
