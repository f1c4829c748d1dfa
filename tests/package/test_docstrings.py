"""Everything public has a docstring that serves `help()`, and its examples run."""

import doctest
import inspect
import re

import public_api
import pytest
import typer

from bitforbit.cli.main import app

OBJECTS = {
    name: value for name, value in public_api.objects() if inspect.isclass(value) or inspect.isroutine(value)
}
MEMBERS = {
    f"{name}.{member}": value
    for name, cls in OBJECTS.items()
    if inspect.isclass(cls)
    for member, value in public_api.members(cls).items()
    if value is not None and (member == "__call__" or not member.startswith("__"))
}
DOCUMENTED = OBJECTS | MEMBERS


def entries(docstring, heading):
    """The names that a section such as `Args` describes."""
    section = re.search(rf"^{heading}:\n((?:    .*\n?|\n)*)", docstring, re.MULTILINE)
    return set(re.findall(r"^    \**(\w+)(?: \(.*?\))?: \S", section[1] if section else "", re.MULTILINE))


def gaps(value):
    """What a docstring leaves out."""
    docstring = inspect.getdoc(value) or ""
    if not re.match(r"\S.*[.?]$", docstring.partition("\n")[0]):
        yield "a first line that is a whole sentence"
    is_class = inspect.isclass(value)
    if public_api.is_constructed(value) if is_class else callable(value):
        signature = inspect.signature(value)
        parameters = {name for name in signature.parameters if name != "self" and name[0] != "_"}
        yield from sorted(parameters - entries(docstring, "Args"))
        returns = not is_class and signature.return_annotation not in (None, "None")
        if returns and not re.search(r"^(Returns|Yields):$|\A(Return|Yield)s? ", docstring, re.MULTILINE):
            yield "Returns"
    if is_class:
        attributes = {name for name, member in public_api.members(value).items() if member is None}
        for base in value.__mro__:
            text = inspect.cleandoc(base.__doc__ or "")
            attributes -= entries(text, "Attributes") | entries(text, "Args")
        yield from sorted(attributes)


def test_every_argument_result_and_attribute_is_described():
    assert {name: missing for name, value in DOCUMENTED.items() if (missing := list(gaps(value)))} == {}


def test_a_gap_is_found():
    def scale(x, factor) -> float:
        """A footnote

        Args:
            x: In metres.
        """

    assert list(gaps(scale)) == ["a first line that is a whole sentence", "factor", "Returns"]


def test_every_entry_point_has_an_example():
    entry_points = [
        name
        for name, value in OBJECTS.items()
        if not inspect.isclass(value) or public_api.is_constructed(value)
    ]
    assert [name for name in entry_points if ">>>" not in OBJECTS[name].__doc__] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, value in DOCUMENTED.items() if ">>>" in (value.__doc__ or "")]
)
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BITFORBIT_DATA", str(tmp_path / "data"))
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(DOCUMENTED[name]), {}, name, None, 0)
    output = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(example, out=output.append)
    assert attempted and not failed, "".join(output)


def commands(command):
    yield command
    for child in getattr(command, "commands", {}).values():
        yield from commands(child)


def test_every_command_and_flag_has_help():
    for command in commands(typer.main.get_command(app)):
        assert command.help, command.name
        assert [parameter.name for parameter in command.params if not parameter.help] == [], command.name
