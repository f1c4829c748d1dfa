"""A robot's frames, and the fixed transforms between them."""

from collections.abc import Iterable

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import linalg, se3
from bitforbit.rig.io.documents import Entry
from bitforbit.rig.io.errors import listed


class FrameTree:
    """A robot's frames and the joints between them, as `load_tree` reads them.

    Attributes:
        frames: The frames' names, sorted.
        urdf: The bytes of the URDF that it was read from, or None.
    """

    def __init__(self, joints: Iterable[Entry], where: str, urdf: bytes | None = None) -> None:
        self._where, self.urdf, self._joints = where, urdf, dict[str, Entry]()
        for joint in joints:
            if self._joints.setdefault(str(joint.frame), joint) is not joint:
                raise Error(
                    f"{where} places the frame {joint.frame!s:.80} twice. Keep one of the transforms."
                )
        parents = (str(joint.parent_frame) for joint in self._joints.values())
        self.frames = tuple(sorted({*self._joints, *parents}))

    def ancestors(self, frame: str) -> list[str]:
        """List a frame, its parent, and so on up to the root.

        Args:
            frame: The frame's name.

        Returns:
            The frames' names.

        Raises:
            Error: The tree has no such frame, or its joints form a loop.
        """
        chain = [str(frame).lstrip("/")]
        if chain[0] not in self.frames:
            raise Error(f"{self._where} has no frame {frame!r:.80}. Name one of {listed(self.frames, 40)}.")
        while chain[-1] in self._joints:
            chain.append(str(self._joints[chain[-1]].parent_frame))
            if len(chain) > len(self.frames):
                raise Error(
                    f"{self._where}: the joints above {chain[0]:.80} form a loop. Remove one of them."
                )
        return chain

    def between(self, parent: str, child: str) -> np.ndarray:
        """Compose the joints between any two frames.

        Args:
            parent: The frame that points are taken into.
            child: The frame that they are taken from.

        Returns:
            The 4 x 4 T_parent_child.

        Raises:
            Error: A frame is missing, or fixed joints do not connect the two.
        """
        chains = self.ancestors(parent), self.ancestors(child)
        if chains[0][-1] != chains[1][-1]:
            raise Error(
                f"{self._where} does not connect {parent:.80} and {child:.80}. Add the joint between."
            )
        shared = len(set(chains[0]) & set(chains[1]))
        up, down = (
            linalg.product(np.eye(4), *(self._joints[frame].matrix() for frame in chain[-shared - 1 :: -1]))
            for chain in chains
        )
        return linalg.product(se3.inverted(up), down)

    def __repr__(self) -> str:
        return f"<FrameTree of {listed(self.frames)}>"
