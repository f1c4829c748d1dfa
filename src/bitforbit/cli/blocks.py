"""Prints the blocks of a report. Commands import it late, since it loads `bitforbit.report`."""

from collections.abc import Iterable

from bitforbit.cli import console
from bitforbit.report import Block, Facts, Table, Text


def show(blocks: Iterable[Block]) -> None:
    """Print tables, facts and text. Pictures are left out."""
    for block in blocks:
        if isinstance(block, Table):
            console.say(f"\n{block.caption}")
            console.table(block.header, block.rows)
        elif isinstance(block, Facts):
            console.facts(block.values)
        elif isinstance(block, Text):
            console.say(f"\n{block.text}")
