"""The rules of the package's layout, read from its source."""

import ast
import functools
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src" / "bitforbit"

# A package may import itself and those of a lower level, so engines cannot import each other or the audit.
LEVELS = {
    "core": 0,
    "report": 1,
    **dict.fromkeys(["brain", "fuse", "softmax", "rig", "audit"], 2),
    "backend": 3,
    "studies": 4,
    "cli": 5,
}
# Within a package, a folder or module may import those of an earlier layer. `|` parts those of one layer.
LAYERS = {
    "brain": "quantities < connectome | stimuli | models < graded < timing < request < reference < engine "
    "< results < _simulate < _replay | closed_loop | shiu | vision | experiments | golden < screens < sweeps",
    "audit": "data | gpu < candidate | tracing | machine_code < settings | results | profiler < worker "
    "< harness < checks < session < api < files",
    "backend": "copies | exact | masks | nodes | operations | penalties | replays | versions "
    "< lowering | positions | tokens < segments | sums < attention < one_by_one "
    "< partition | generation < entry",
    "rig": "geometry < io | backends < results < solver < _calibrate | _diagnose | _linearize | _odometry "
    "< _calibrate_all | golden",
    "fuse": "ir < plan | reference < codegen | tracer < runtime < lazy < explain | _outside < function "
    "< torchscript < golden",
}
HEAVY = {"numba", "llvmlite", "cupy", "cuda", "torch", "pandas", "pyarrow", "matplotlib"}


@functools.cache
def modules():
    """(package, dotted name of the folder, path, syntax tree) of each module below the top."""
    found = []
    for path in sorted(SOURCE.glob("*/**/*.py")):
        parts = path.relative_to(SOURCE).parts
        found.append((parts[0], ".".join(["bitforbit", *parts[:-1]]), path, ast.parse(path.read_bytes())))
    return found


def imported(tree, folder):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), folder)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            first = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            if isinstance(first, ast.Constant):
                yield resolve_name(first.value, folder)


def wrong_way(tree, folder):
    own = folder.split(".")[1]
    used = {name.split(".")[1] for name in imported(tree, folder) if name.startswith("bitforbit.")}
    return sorted(other for other in used & LEVELS.keys() if other != own and LEVELS[other] >= LEVELS[own])


def prints(tree, folder):
    found = [name for name in imported(tree, folder) if name.split(".")[0] in {"rich", "typer", "tqdm"}]
    found += [name for name in imported(tree, folder) if name in {"sys.stdout", "sys.stderr"}]
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in {"print", "pprint", "pprint.pprint"}:
            found.append(ast.unparse(node.func))
        elif isinstance(node, ast.Attribute) and ast.unparse(node) in {"sys.stdout", "sys.stderr"}:
            found.append(ast.unparse(node))
    return found


def public_names(init):
    if (stub := init.with_suffix(".pyi")).exists():  # The package imports them lazily.
        return {
            alias.name
            for node in ast.walk(ast.parse(stub.read_bytes()))
            for alias in getattr(node, "names", ())
        }
    for node in ast.parse(init.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return set(ast.literal_eval(node.value))
    return None


def test_every_package_has_a_level():
    packages = {package for package, *_ in modules()}
    assert {"core", "report", "brain", "cli"} <= packages <= LEVELS.keys()
    assert {path.name for path in SOURCE.glob("*.py")} == {"__init__.py", "__main__.py"}


def test_imports_run_one_way():
    assert {path: found for _, folder, path, tree in modules() if (found := wrong_way(tree, folder))} == {}


@pytest.mark.parametrize(
    ("folder", "source", "expected"),
    [
        ("bitforbit.core", "from bitforbit import brain", ["brain"]),
        ("bitforbit.brain", "def late():\n    import bitforbit.fuse.runtime.cpu", ["fuse"]),
        ("bitforbit.brain", "from ..audit import judge", ["audit"]),
        ("bitforbit.report", "importlib.import_module(f'bitforbit.cli.{name}')", ["cli"]),
        ("bitforbit.brain", "from bitforbit import Error, core, report\nfrom . import run", []),
    ],
)
def test_a_wrong_import_is_found_however_it_is_written(folder, source, expected):
    assert wrong_way(ast.parse(source), folder) == expected


@functools.cache
def imports_by_module():
    """What each module imports.

    One kind of import is left out: a result's methods load its report and its storage late, from its own
    folder, and those import the result in turn.
    """
    found = {}
    for _, folder, path, _ in modules():
        tree = ast.parse(path.read_bytes())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        late = {name for node in classes for name in imported(node, folder)}
        tree.body = [node for node in tree.body if node not in classes]
        allowed = tuple(f"{folder}.{module}" for module in ("storage", "report", "plots"))
        found[path] = {*imported(tree, folder), *(name for name in late if not name.startswith(allowed))}
    return found


def imports_among_children(package):
    """For each module or folder directly in a package, which of the others it imports."""
    prefix, root = f"bitforbit.{package}.", SOURCE.joinpath(*package.split("."))
    graph = {}
    for path, names in imports_by_module().items():
        if path.is_relative_to(root) and path != root / "__init__.py":
            child = path.relative_to(root).parts[0].removesuffix(".py")
            used = {name.removeprefix(prefix).split(".")[0] for name in names if name.startswith(prefix)}
            graph.setdefault(child, set()).update(used - {child})
    return {child: used & graph.keys() for child, used in graph.items()}


@pytest.mark.parametrize("package", LAYERS)
def test_folders_import_only_the_layers_below_them(package):
    layers = enumerate(LAYERS[package].split("<"))
    level = {name.strip(): number for number, layer in layers for name in layer.split("|")}
    graph = imports_among_children(package)
    assert graph.keys() == level.keys()
    assert [(a, b) for a, others in graph.items() for b in others if level[b] >= level[a]] == []


@pytest.mark.parametrize("package", sorted({folder.partition(".")[2] for _, folder, *_ in modules()}))
def test_no_package_has_an_import_cycle(package):
    graphlib.TopologicalSorter(imports_among_children(package)).prepare()


def test_only_the_command_line_prints():
    libraries = [each for each in modules() if each[0] != "cli"]
    assert {path: found for _, folder, path, tree in libraries if (found := prints(tree, folder))} == {}


@pytest.mark.parametrize("source", ["print(1)", "sys.stderr.write('')", "from rich import progress"])
def test_printing_is_found(source):
    assert prints(ast.parse(source), "bitforbit.brain")


@pytest.mark.parametrize("init", sorted(SOURCE.glob("*/__init__.py")), ids=lambda path: path.parent.name)
def test_no_module_shares_a_public_name_of_its_package(init):
    """Importing such a module would replace the function or class of that name."""
    names = public_names(init)
    assert names is not None or init.parent.name in {"core", "cli", "studies"}, "list them in __all__"
    assert not (names or set()) & {path.stem for path in init.parent.iterdir()}


def test_every_module_is_named_for_its_job():
    assert [path for *_, path, _ in modules() if path.stem.endswith(("utils", "helpers", "misc"))] == []


@pytest.mark.parametrize(
    "code",
    [
        "import bitforbit",
        "from bitforbit.cli.main import main; assert main(['--help']) == 0",
        "from bitforbit.cli.main import main; assert main(['brain', 'run', '--help']) == 0",
    ],
)
def test_importing_and_asking_for_help_load_nothing_heavy(code):
    code += "\nimport sys; print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert "bitforbit" in loaded.split()
    assert not HEAVY & set(loaded.split())
