"""A hook of MkDocs, which generates the API and command references from the source."""

import importlib
import inspect
import sys
from pathlib import Path

import typer
from mkdocs.structure.files import File

from bitforbit.cli.main import app

sys.path.insert(0, str(Path(__file__).parent))
import public_api

# The pages that are not about one package, which open with these in place of its name and docstring.
OPENINGS = {
    "workloads": "# Workloads\n\nThe synthetic inputs and example programs of the studies.\n",
    "errors": "# Errors\n",
}


def api_page(page):
    if page in OPENINGS:
        yield OPENINGS[page]
    for number, (path, names) in enumerate(public_api.PAGES[page].items()):
        if page != "errors":
            yield f"{'##' if number or page in OPENINGS else '#'} `{path}`\n"
            yield f"{inspect.getdoc(importlib.import_module(path))}\n"
        yield from api_entries(path, names)


def api_entries(path, names):
    for name, value in public_api.module_objects(path, names):
        if isinstance(value, float | str):  # The units and the version have no docstring.
            continue
        yield f"::: {name}"
        if inspect.isclass(value):
            shown = [member for member, routine in public_api.members(value).items() if routine]
            yield f"    options:\n      members: {shown}"
            yield f"      merge_init_into_class: {public_api.is_constructed(value)}"
        yield ""


def command_page(command, context):
    """Each command's own `--help`."""
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for name, child in getattr(command, "commands", {}).items():
        yield from command_page(child, typer.Context(child, context, name))


def on_files(files, config):
    program = typer.main.get_command(app)
    # At 80 columns, the lists of commands would cut their summaries short.
    root = typer.Context(program, None, "bitforbit", terminal_width=110)
    pages = {f"api/{page}": api_page(page) for page in public_api.PAGES}
    pages["commands"] = ["# Commands\n", *command_page(program, root)]
    for name, lines in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content="\n".join(lines)))
    return files
