"""Other signs for the cells whose transmitters are in doubt, to show how much rests on them."""

from collections.abc import Iterator

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring

AS_LABELLED = "as labelled"  # The signs that the connectome was loaded with, under either `transmitters`.
INHIBIT = "photoreceptors inhibit"
EXCITE = "photoreceptors excite"
UNMUTED = "mute cells excite"


def alternatives(cns: Connectome, photoreceptors: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each labelling's name and signs, if it changes the sign of a cell that has outputs."""
    has_outputs = np.diff(cns.row_starts) > 0
    changes = {INHIBIT: (photoreceptors, -1), EXCITE: (photoreceptors, 1), UNMUTED: (cns.signs == 0, 1)}
    for name, (cells, sign) in changes.items():
        signs = np.where(cells & has_outputs, np.int8(sign), cns.signs)
        if (signs != cns.signs).any():
            yield name, signs


def with_signs(cns: Connectome, signs: np.ndarray) -> Connectome:
    return cns.derived(Wiring(cns.ids, signs, cns.row_starts, cns.targets, cns.counts), "relabelled")
