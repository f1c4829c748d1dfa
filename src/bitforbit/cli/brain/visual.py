"""`bitforbit brain visual`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from bitforbit.cli import console, options
from bitforbit.cli.brain import info
from bitforbit.cli.options import option
from bitforbit.core.errors import Error

if TYPE_CHECKING:
    from bitforbit.brain.vision.result import VisualAudit

Texts = list[str] | None


def _cells(name: str, what: str) -> Any:
    return option(name, "CELLS", f"The {what}, in place of the rule.")


def command(
    connectome: info.Location,
    photoreceptors: Annotated[Texts, _cells("--photoreceptors", "cells at which the layers start")] = None,
    optic: Annotated[Texts, _cells("--optic", "optic interneurons")] = None,
    projection: Annotated[Texts, _cells("--projection", "visual projection neurons")] = None,
    descending: Annotated[Texts, _cells("--descending", "descending neurons")] = None,
    motor: Annotated[Texts, _cells("--motor", "motor neurons")] = None,
    duration_ms: Annotated[float, option("--duration-ms", "MS", "Length of each test.")] = 100,
    hz: Annotated[float, option("--hz", "HZ", "Poisson input of tests A, C and D.")] = 50,
    cap: Annotated[int, option("--cap", "N", "The most cells of a layer that test D stimulates.")] = 25_000,
    relabel: Annotated[
        bool,
        option("--relabel/--no-relabel", None, "Also try other signs for photoreceptors and mute cells."),
    ] = True,
    model: Annotated[str, option("--model", "NAME", "The neuron model.")] = "malecns",
    settings: Annotated[Texts, option("--set", "NAME=NUMBER", "A parameter, as in `brain run`.")] = None,
    seed: Annotated[int, option("--seed", "N", "Decides the random input, and the cells under the cap.")] = 0,
    device: options.Device = "auto",
    threads: options.Threads = None,
    edges: info.Edges = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Audit the visual system: its layers and wiring, and how far activity spreads.

    \b
        bitforbit brain visual flywire-783 --out eyes

    Rules find the populations of MaleCNS and FlyWire; name them for any other connectome. CELLS is a
    selection such as 'type=R1-6|R7|R8', ids with commas between them, or a file of ids. Options that take
    CELLS or a parameter can be repeated.
    """
    from bitforbit.brain.experiments import stimulus_files
    from bitforbit.brain.vision import populations, protocols, result, storage, visual_audit
    from bitforbit.cli.brain import syntax
    from bitforbit.core import devices, pool

    # Loading can take a minute, so whatever can be refused without the connectome is refused first.
    parameters = syntax.parameters(settings or [])
    protocols.Settings.checked(model, parameters, seed, duration_ms, hz, cap)
    devices.resolve(device)
    pool.thread_count(threads)
    folder = result.FORMAT.free(out or options.new_folder("visual"), overwrite)

    with console.progress_bar() as progress:
        cns = info.load(connectome, edges, progress)
        reader = stimulus_files.Reader(cns, parameters)

        def named(name: str, texts: Texts) -> populations.Named | None:
            if not texts:
                return None
            try:
                return populations.Named(syntax.Parser(cns, reader).any_of(texts), " or ".join(texts))
            except Error as error:
                raise Error(f"{name}: {error}") from None

        audit = visual_audit(
            cns,
            photoreceptors=named("--photoreceptors", photoreceptors),
            optic=named("--optic", optic),
            projection=named("--projection", projection),
            descending=named("--descending", descending),
            motor=named("--motor", motor),
            duration_ms=duration_ms,
            hz=hz,
            cap=cap,
            relabel=relabel,
            model=model,
            parameters=parameters,
            seed=seed,
            device=device,
            threads=threads,
            progress=progress,
        )
        audit.save(folder, overwrite=overwrite, progress=progress)
    notes = [*audit.notes, *reader.notes]
    if as_json:
        places = {"path": folder.absolute(), "report": (folder / storage.REPORT).absolute()}
        console.print_json(audit.to_dict() | places | {"notes": notes})
    else:
        _show(audit, folder, folder / storage.REPORT, notes)


def _show(audit: "VisualAudit", folder: Path, report: Path, notes: list[str]) -> None:
    from bitforbit.brain.vision.populations import TITLES
    from bitforbit.brain.vision.sign_rules import AS_LABELLED

    rows = [(TITLES[name], each.ids.size, each.rule or "(none)") for name, each in audit.populations.items()]
    tests = audit.tests[audit.tests["labelling"] == AS_LABELLED]
    columns = [
        "stimulated_cells",
        "spikes",
        "downstream_spikes",
        "descending_spikes",
        "motor_spikes",
        "depth",
    ]
    tables = (
        (["population", "cells", "rule"], rows),
        (["layer", "cells"], audit.layers.items()),
        (["region", "cells"], audit.regions.items()),
        (
            ["test", *(each.replace("_", " ") for each in columns)],
            tests[["test", *columns]].itertuples(index=False),
        ),
    )
    for header, lines in tables:
        console.table(header, lines)
        console.say()
    console.facts({"device": audit.device, "digest": audit.digest, "saved in": folder, "report": report})
    for warning in audit.warnings.values():
        console.warn(f"Warning: {warning}")
    for note in notes:
        console.warn(f"Note: {note}")
