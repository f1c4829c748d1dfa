"""The command `bitforbit fuse show`."""

from typing import Annotated

import typer

from bitforbit import Error
from bitforbit.cli import console
from bitforbit.cli.options import option

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PATH]",
        help="An .ir file, a folder of them, a JIT log or a Python list. Three samples if left out.",
    ),
]
Ids = Annotated[list[int] | None, option("--id", "N ...", "Only these graphs, counted from 0.")]


def selection(words: list[str] | None, ids: list[int] | None) -> tuple[str, list[int] | None]:
    """Return the path and the ids. An option takes one value, so the 2 of `--id 1 2` is in `words`."""
    from bitforbit.studies.fuse.torchscript.samples import SAMPLES

    more = [word for word in words or [] if ids and word.isascii() and word.isdigit() and len(word) < 10]
    paths = [word for word in words or [] if word not in more]
    if len(paths) > 1:
        raise Error(f"{len(paths)} paths were given. Give one file or folder, and choose graphs with --id.")
    return paths[0] if paths else SAMPLES, [*ids, *map(int, more)] if ids else None


def command(
    words: Words = None,
    ids: Ids = None,
    device: Annotated[str, option("--device", "NAME", "The source to show: auto, cpu or cuda.")] = "auto",
    as_json: console.Json = False,
) -> None:
    """Print the plan and the kernels' source for TorchScript graphs.

    Nothing runs, so --device cuda needs no GPU.
    """
    from bitforbit.core import devices
    from bitforbit.fuse.torchscript.load import load_selected

    if device not in ("auto", "cpu", "cuda"):
        raise Error(f"No source is written for device {device!r}. Choose auto, cpu or cuda.")
    target = devices.resolve(device).kind if device == "auto" else device
    shown, refused = [], {}
    graphs = load_selected(*selection(words, ids))
    for number, graph in graphs.items():
        try:
            explanation = graph.explain(device=target)
        except Error as error:
            refused[number] = str(error)
            continue
        if as_json:
            shown.append(
                {
                    "id": number,
                    "name": graph.name,
                    "inputs": list(map(repr, graph.inputs)),
                    "operations": graph.operations,
                    "kernels": len(explanation.kernels),
                    "bytes_moved": explanation.bytes_moved,
                    "notes": graph.notes,
                    "explanation": str(explanation),
                }
            )
            continue
        console.say(f"Graph {number}: {graph.name}")
        for line in *map(repr, graph.inputs), *(f"Note on {note}" for note in graph.notes):
            console.say(f"  {line}")
        console.say(f"\n{explanation}\n")
    if len(refused) == len(graphs):
        raise Error(next(iter(refused.values())))
    for number, reason in refused.items():
        console.warn(f"Graph {number} cannot run: {reason}")
    if as_json:
        console.print_json({"device": target, "graphs": shown, "refused": refused})
