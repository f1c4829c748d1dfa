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


def api_page(page):
    first_module = next(iter(public_api.PAGES[page]))
    yield f"# {page.title() if page in {'workloads', 'errors'} else f'`{first_module}`'}\n"
    yield f"{inspect.getdoc(importlib.import_module(first_module))}\n"
    for name, value in public_api.objects(page):
        if isinstance(value, float | str):  # A unit or the version, which says all in its name.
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
    pages = {f"api/{page}": api_page(page) for page in public_api.PAGES}
    pages["commands"] = ["# Commands\n", *command_page(program, typer.Context(program, None, "bitforbit"))]
    for name, lines in pages.items():
        files.append(File.generated(config, f"reference/{name}.md", content="\n".join(lines)))
    return files
