"""The constants that every device shares: the voxel grid, the summation tree and the layout of the sums.

Source points are stored in fixed point, in units called *quanta*, and grouped by *cell*; each *level* doubles
both. A target point is matched at its nearest grid vertex, whose plane is fitted to the eight cells around
it. That *voxel* reaches well past the point on every side, so a surface along the grid is not cut in two.
"""

import itertools

CELL_BITS = 14  # Quanta along a cell.
AXIS_BITS = 17  # Cells along the world. Three make a key that a float64 holds exactly.
MIDDLE = 1 << AXIS_BITS - 1
REACH_CELLS = MIDDLE - 64  # The margin keeps the cells around a vertex inside the grid at every level.
ONES = 1 | 1 << AXIS_BITS | 1 << 2 * AXIS_BITS
AXIS_MASK = (1 << AXIS_BITS) - 1
LEVELS = 4

# A fuller cell is thinned to about this many points, by their hashed indices. Coarse levels need fewer.
CELL_CAPACITY, COARSE_CAPACITY = 64, 16
HASH = 0x9E3779B97F4A7C15
VIEW_BITS = 16  # A source point stores roughly which trajectory segment it was seen from.
TRIMS = 4  # The most times that a plane is refitted without its outliers.

# A lane adds every 32nd term of a tile in turn, and lanes are then added in halves. Tiles are summed so too.
LANES, TILE = 32, 512

# For the covariance, the gradient is summed in fixed point by blocks of 8 cells a side, hashed to buckets.
BUCKETS, BLOCK_LEVELS, SCORE_SCALE = 256, 3, 2.0**28

SEGMENT = 15  # Start, duration, attitude (4), position (3), world velocity (3), body rate (3).
PLANE = 6  # Normal (3), distance from the origin, root of the weight, standard deviation of the normal.
MOMENTS = 10  # Count, x, y, z, xx, xy, xz, yy, yz, zz.

# Indices of the factors that `point_to_plane.weigh` gives for a point. Every sum is of a product of two.
RESIDUAL = 7  # After the Jacobian's seven columns.
NORMAL_SIGMA, ARM, SPEED = 8, 9, 18  # Between the last two: the velocity, and its cross product with the arm.
BEFORE, FIT, FIT_SQUARED, USABLE, MATCHED, INLIER, INLIER_M = range(19, 26)

NORMAL_PAIRS = [*itertools.combinations_with_replacement(range(7), 2), *((a, RESIDUAL) for a in range(7))]
PAIRS = [
    *NORMAL_PAIRS,
    *((NORMAL_SIGMA, b) for b in range(NORMAL_SIGMA, SPEED + 1)),
    *itertools.combinations_with_replacement(range(ARM, ARM + 3), 2),
    *((a, USABLE) for a in (BEFORE, FIT, FIT_SQUARED, USABLE, MATCHED, INLIER)),
    (FIT, FIT_SQUARED),
    (INLIER_M, INLIER_M),
]
