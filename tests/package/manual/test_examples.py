"""Every example in the README and the manual, page by page, on synthetic stand-ins for the files named."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer
from package.manual import stand_ins
from support import loopback

from bitforbit import brain
from bitforbit.cli.main import app, main
from bitforbit.core import devices

PAGES = {path.name: path for path in [stand_ins.ROOT / "README.md", *stand_ins.ROOT.glob("docs/*.md")]}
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
    line = line.replace("[CONNECTOME]", "").replace("sugar 218", "sugar 18")  # The stand-in has fewer cells.
    words = shlex.split(line, comments=True)
    if words[0] == "bitforbit" and LONG.match(line):
        parse(words[1:])
    elif words[0] == "bitforbit":
        assert main(words[1:]) == 0, line
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (stand_ins.ROOT / "Makefile").read_text()
    elif words[0] == "python" and words[1].endswith(".py"):
        subprocess.run([sys.executable, *words[1:]], cwd=stand_ins.ROOT, check=True)
    elif words[:2] == ["pip", "install"]:
        project = tomllib.loads((stand_ins.ROOT / "pyproject.toml").read_text())["project"]
        assert set(re.search(r"\[(.*)\]", words[2])[1].split(",")) <= project["optional-dependencies"].keys()
    else:
        assert "pytest" in words and (stand_ins.ROOT / next(w for w in words if w.endswith(".py"))).exists()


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


def given_to(page, patch, server):
    """Writes the files that a page's examples read, and returns the names that they take for granted."""
    text, names = "".join(each for _, each in blocks(page)), {"__name__": "manual"}
    if "flywire" in text:
        stand_ins.connectomes(patch, server)
    if page == "brain.md":
        ids = brain.load("flywire-783").select("class=gustatory")
        names |= {
            "ids": ids,
            "rates": np.full(ids.size, 5.0),
            "waveform": [0, 9],
            "steps": np.arange(ids.size),
        }
    for word, write in (
        ("_630_", stand_ins.shiu),
        ("problem.py", stand_ins.audited),
        ("groups.log", stand_ins.graphs),
        ("drive.bag", stand_ins.rigs),
    ):
        if word in text:
            write()
    return names


def the_step_equals_numpy(names):
    h, u = np.linspace(-1, 1, 1000), np.zeros(1001)
    names["step"](h, u, 0.1)
    return (names["h"].tobytes(), names["u"].tobytes()) == (h.tobytes(), u.tobytes())


# What the page's text or comments say of its last examples.
CLAIMS = {
    "audit.md": lambda n: (n["found"]["first_step"], n["found"]["first_wrong_step"]) == (0, 24),
    "census.md": lambda n: (
        (n["c"].rows["solve"], n["c"].findings) == (9, ("eye: 3, against a budget of 1.",))
    ),
    "brain.md": lambda n: (
        n["result"].identical and (n["same"].step(50, hz=99) == n["fly"].step(50, hz=99)).all()
    ),
    "fuse.md": lambda n: the_step_equals_numpy(n) and n["y"].tolist() == [[1, 0, 2]] * 4,
    "rig.md": lambda n: (
        n["rig"].load("planted").digest == n["result"].digest
        and n["moving"].converged
        and abs(n["moving"].offset_s - 0.025) < 1e-3
    ),
}


@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)))
def test_a_pages_examples_run_in_order(page, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    with loopback.serving(monkeypatch, tmp_path / "data") as server:
        names = given_to(page, monkeypatch, server)
        for language, text in blocks(page):
            if language == "python":
                python(text, names)
                if "# False, True" in text:  # The audit's first example; later ones reuse its name.
                    assert (names["report"].ok, names["report"]["clip"].ok) == (False, True)
                    assert "On NaN in argument 0" in names["report"]["where"].findings[0]
            elif language == "toml":
                experiment(text)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    shell(line)
    if page in CLAIMS:
        assert CLAIMS[page](names)
    if page == "fuse.md":
        assert "step on cpu" in capsys.readouterr().out


def test_a_flag_that_a_command_lacks_is_found():
    with pytest.raises(typer.TyperException, match="--slow"):
        shell("bitforbit study rig --slow")


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    prose = re.sub("`[^`]*`", "code", PAGES[page].read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists(), file
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]
