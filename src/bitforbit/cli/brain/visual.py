"""`bitforbit brain visual`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import info
from bitforbit.cli.brain.options import Transmitters
from bitforbit.cli.options import option
from bitforbit.core.errors import Error

if TYPE_CHECKING:
    from bitforbit.brain.vision.result import VisualAudit

Texts = list[str] | None


def _cells(name: str, what: str) -> Any:
    return option(name, "CELLS", f"The {what}, if not those that the rule finds.")


def command(
    connectome: info.Location,
    photoreceptors: Annotated[Texts, _cells("--photoreceptors", "cells at which the layers start")] = None,
    optic: Annotated[Texts, _cells("--optic", "optic interneurons")] = None,
    projection: Annotated[Texts, _cells("--projection", "visual projection neurons")] = None,
    descending: Annotated[Texts, _cells("--descending", "descending neurons")] = None,
    motor: Annotated[Texts, _cells("--motor", "motor neurons")] = None,
    duration_ms: Annotated[float, option("--duration-ms", "MS", "Length of each test, in ms.")] = 100,
    hz: Annotated[float, option("--hz", "HZ", "Rate of the Poisson input in tests A, C and D.")] = 50,
    cap: Annotated[int, option("--cap", "N", "The most cells of a layer that test D stimulates.")] = 25_000,
    relabel: Annotated[
        bool,
        option("--relabel/--no-relabel", None, "Also try other signs for photoreceptors and mute cells."),
    ] = True,
    graded: Annotated[
        bool, option("--graded", None, "Add test E: light on graded optic lobes, untrained unless --flyvis.")
    ] = False,
    flyvis: Annotated[
        Path | None, option("--flyvis", "FOLDER", "Run test E with this trained network's tables.")
    ] = None,
    columns: Annotated[
        Path | None, option("--columns", "FILE", "Run test E with this table of the eyes' columns.")
    ] = None,
    model: Annotated[
        str | None, option("--model", "NAME", "As for `brain run`; the connectome's own if left out.")
    ] = None,
    transmitters: Transmitters = None,
    settings: Annotated[Texts, option("--set", "NAME=NUMBER", "Change a parameter of the model.")] = None,
    seed: Annotated[int, option("--seed", "N", "Seed of the input, and of the cells that D takes.")] = 0,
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

    Test A drives the photoreceptors at a constant rate, and B at a flickering one. C drives the first-order
    and then the second-order cells, and D each layer in turn. Each test says whether it ignited.
    Test E shows moving edges and a looming disc to graded cells.

    Rules find the populations of MaleCNS and FlyWire; name them for any other connectome. CELLS is a
    selection such as 'type=R1-6|R7|R8', ids with commas between them, or a file of ids. Options that take
    CELLS or a parameter can be repeated.
    """
    from bitforbit.brain.connectome.load import load
    from bitforbit.brain.experiments import stimulus_files
    from bitforbit.brain.graded.flyvis import Flyvis
    from bitforbit.brain.models import choice
    from bitforbit.brain.vision import populations, protocols, result, storage, visual_audit
    from bitforbit.cli.brain import syntax
    from bitforbit.core import devices, pool

    # Loading can take a minute, so check first whatever does not need the connectome.
    parameters, chosen = syntax.changes(settings or []), None if model is None else choice.named(model)
    # Until the connectome's model is known, shiu stands for it: it accepts whatever another model does.
    early = protocols.settings_of(chosen or "shiu", parameters, seed, duration_ms, hz, cap)
    devices.resolve(device)
    pool.thread_count(threads)
    trained = Flyvis(flyvis) if flyvis else None
    folder = result.FORMAT.free(out or options.new_folder("visual"), overwrite)

    with console.progress_bar() as progress:
        cns = load(connectome, progress, edges=edges, transmitters=transmitters)
        reader = stimulus_files.Reader(cns, early.parameters)
        parser = syntax.Parser(cns, reader)

        def named(name: str, texts: Texts) -> populations.Named | None:
            try:
                return populations.Named(parser.any_of(texts), " or ".join(texts)) if texts else None
            except Error as error:
                raise Error(f"--{name}: {error}") from None

        given = zip(populations.NAMEABLE, (photoreceptors, optic, projection, descending, motor), strict=True)
        audit = visual_audit(
            cns,
            **{name: named(name, texts) for name, texts in given},
            duration_ms=duration_ms,
            hz=hz,
            cap=cap,
            relabel=relabel,
            graded=trained or graded,
            columns=columns,
            model=chosen,
            parameters=parameters,
            seed=seed,
            device=device,
            threads=threads,
            progress=progress,
        )
        folder = saving.save(folder, lambda path: audit.save(path, overwrite=overwrite, progress=progress))
    notes = [*audit.notes, *reader.notes, *(audit.graded.notes if audit.graded else ())]
    if as_json:
        places = {"path": folder.absolute(), "report": (folder / storage.REPORT).absolute()}
        console.print_json(audit.to_dict() | places | {"notes": notes})
    else:
        _show(audit, folder, folder / storage.REPORT, notes)


def _show(audit: "VisualAudit", folder: Path, report: Path, notes: list[str]) -> None:
    from bitforbit.brain.vision.labellings import AS_LABELLED
    from bitforbit.brain.vision.populations import TITLES

    rows = [(TITLES[key], group.ids.size, group.rule or "(none)") for key, group in audit.populations.items()]
    tests = audit.tests[audit.tests["labelling"] == AS_LABELLED]
    tests = tests.drop(columns=["labelling", "downstream_cells", "digest"])
    tests["ignited"] = tests["ignited"].map({True: "YES", False: "no"})
    for header, lines in (
        (["population", "cells", "rule"], rows),
        (["layer", "cells"], audit.layers.items()),
        (["region", "cells"], audit.regions.items()),
        ([column.replace("_", " ") for column in tests], tests.itertuples(index=False)),
    ):
        console.table(header, lines)
        console.say()
    if audit.graded:
        from bitforbit.brain.vision.graded_report import most_selective

        discs = audit.graded.looming.groupby("population", sort=False)[["looming", "receding"]].sum()
        for table in most_selective(audit.graded), discs.reset_index():
            console.table([column.replace("_", " ") for column in table], table.itertuples(index=False))
            console.say()
    facts = {"model": audit.settings.model, "transmitters": audit.connectome.transmitters}
    console.facts(
        facts | {"device": audit.device, "digest": audit.digest, "saved in": folder, "report": report}
    )
    for warning in audit.warnings.values():
        console.warn(f"Warning: {warning}")
    for note in notes:
        console.warn(f"Note: {note}")
