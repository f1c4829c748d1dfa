"""Options that the commands on connectomes share."""

from typing import Annotated

import typer

Transmitters = Annotated[
    str | None,
    typer.Option(
        "--transmitters",
        metavar="CHOICE",
        help="best: a verified transmitter before a predicted one, the highest score where the label is "
        "blank, and histamine for FlyWire's photoreceptors. labelled: the publisher's column as it is. If "
        "left out: best, or for a folder that `brain import` wrote, the choice that it was stored with.",
    ),
]
