"""Every example in the README and the manual, page by page, on synthetic files of the names that it gives."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from package.manual import flywire
from support import loopback

from bitforbit import brain
from bitforbit.cli.main import app, main
from bitforbit.core import devices

ROOT = Path(__file__).parents[3]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
# These take minutes, and have tests of their own at a smaller size. Here they are only parsed.
LONG = re.compile(r"bitforbit (study|brain bench|doctor)")


def blocks(page):
    return re.findall(
        r"^```(python|sh|toml)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def parse(words):
    command, context = typer.main.get_command(app), None
    while hasattr(command, "get_command"):
        context = typer.Context(command, parent=context)
        command, words = command.get_command(context, words[0]), words[1:]
    command.make_context("example", words, context)


def shell(line):
    line = line.replace("[CONNECTOME]", "")
    words = shlex.split(line, comments=True)
    if words[0] == "bitforbit" and LONG.match(line):
        parse(words[1:])
    elif words[0] == "bitforbit":
        assert main(words[1:]) == 0, line
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[0] == "python" and words[1].endswith(".py"):
        subprocess.run([sys.executable, *words[1:]], cwd=ROOT, check=True)
    elif words[:2] == ["pip", "install"]:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"\w+", words[2].partition("[")[2])) <= project["optional-dependencies"].keys()
    else:
        assert "pytest" in words and (ROOT / next(w for w in words if w.endswith(".py"))).exists()


def python(text, names):
    if file := re.match(r"# (\w+\.py)\n", text):
        Path(file[1]).write_text(text)
    elif ("tracing" in text and devices.cuda_problem()) or "kernels.so" in text:
        exec("\n".join(re.findall(r"^from .*", text, re.MULTILINE)), names)  # The rest needs a GPU or nvcc.
    else:
        known = set(names)
        exec(text, names)
        for name in names.keys() - known:
            if name.startswith("test_"):
                names[name]()


def experiment(text):
    given = tomllib.loads(text)
    if "connectome" in given:
        assert given == tomllib.loads(Path("examples/sugar-screen.toml").read_text())
    else:
        assert brain.Experiment("flywire-783", duration_ms=1, **given).run().digest


def hooks(page):
    """From pages/NAME.py: `connectome` gives a guide its own FlyWire; `prepare` writes the files that it
    reads and returns the names that it takes for granted; `after` (each example) and `check` (at the end)
    assert what its text claims."""
    file = Path(__file__).with_name("pages") / f"{PAGES[page].stem}.py"
    found = runpy.run_path(str(file)) if PAGES[page].parent.name == "guides" and file.exists() else {}
    return (found.get(name, lambda *_: None) for name in ("connectome", "prepare", "after", "check"))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)))
def test_a_pages_examples_run_in_order(page, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    connectome, prepare, after, check = hooks(page)
    with loopback.serving(monkeypatch, tmp_path / "data") as server:
        if any("flywire" in text for _, text in blocks(page)):
            flywire.publish(monkeypatch, server, connectome())
        names = {"__name__": "manual"} | (prepare() or {})
        for language, text in blocks(page):
            if language == "python":
                python(text, names)
                after(text, names)
            elif language == "toml":
                experiment(text)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    shell(line)
    check(names, capsys.readouterr().out)


def test_a_flag_that_a_command_lacks_is_found():
    with pytest.raises(typer.TyperException, match="--slow"):
        shell("bitforbit study rig --slow")


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    prose = re.sub("`[^`]*`", "code", PAGES[page].read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists() or re.search(r"reference/(api/\w+|commands)\.md", str(path.resolve())), (
            file
        )  # generated
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]
