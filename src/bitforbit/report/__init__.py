"""One-file HTML pages, the plots on them, and CSV that is safe to open in a spreadsheet."""

from bitforbit.report.page import Block, Facts, Page, Picture, Section, Table, Text
from bitforbit.report.paths import names_only
from bitforbit.report.plots import COLOURS, figure, label, picture, png
from bitforbit.report.spreadsheet import write_csv

__all__ = [
    "COLOURS",
    "Block",
    "Facts",
    "Page",
    "Picture",
    "Section",
    "Table",
    "Text",
    "figure",
    "label",
    "names_only",
    "picture",
    "png",
    "write_csv",
]
