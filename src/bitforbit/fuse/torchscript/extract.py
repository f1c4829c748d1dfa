"""Finds the graphs in files, folders and text, whatever surrounds them."""

import ast
import io
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable, user_path
from bitforbit.core.text import encoding_of
from bitforbit.fuse.torchscript.lexer import Scanner
from bitforbit.fuse.torchscript.nodes import ParsedGraph, error_at
from bitforbit.fuse.torchscript.parser import parse

MAX_BYTES = 64 << 20  # In one file or text.
MAX_GRAPHS = 10_000

_ENDINGS = (".ir", ".log", ".txt", ".py", ".json")
_OPENING = r"graph\((?=\s*+(?:%|\)\s*:\s*(?:%|return \()|\Z))"
# A job's launcher may put a time or a rank before PyTorch's own prefix.
_PREFIX = re.compile(r"^[^\n]{0,200}?\[(?:DEBUG|DUMP|UPDATE) [\w./-]++: *+[0-9]++\] ?", re.MULTILINE)
_MARK = re.compile(r"<(/?)GRAPH_EXPORT>[ \t]*$", re.MULTILINE)
_LANDMARK = re.compile(
    rf"""(?P<quote>["'])(?:\\n|[ ]){{0,100}}+graph\((?=[%)][^\n"']{{0,5000}}?\\n)
    |(?P<group>with[ ]prim::\w{{1,100}}+[ ]=[ ])?(?<![\w.]){_OPENING}
    |^[ \t]*+(?P<stray>%[\w.]++[ ]:[ ]|return[ ]\(%)""",
    re.MULTILINE | re.VERBOSE,
)
_GROUP = re.compile(r"prim::(\w+Group|DifferentiableGraph)_[0-9]+")
_END = re.compile(rf"(?P<last>return \([%\w.,\s]*+\))|(?<![\w.]){_OPENING}")
_WITH = re.compile(r"\s*+with prim::")
_LITERALS = {quote: re.compile(rf"{quote}(?:[^{quote}\\\n]++|\\.)*+{quote}") for quote in "\"'"}


def find(path_or_text: str | os.PathLike[str]) -> list[ParsedGraph]:
    if not isinstance(path_or_text, str | os.PathLike):
        raise Error(
            f"A {type(path_or_text).__name__} is neither a path nor text. For a traced or scripted "
            "function, pass str(function.graph)."
        )
    if isinstance(path_or_text, str) and ("\n" in path_or_text or re.search(_OPENING, path_or_text)):
        origin, texts = "The text", iter([("the text", io.StringIO(path_or_text, newline=None).read())])
    else:
        origin = os.fspath(path_or_text)
        texts = ((str(file), _read(file)) for file in _files(user_path(origin)))
    graphs: list[ParsedGraph] = []
    for source, text in texts:
        for graph in _graphs_in(text, source):
            if len(graphs) == MAX_GRAPHS:
                raise error_at(source, graph.line, f"there are more than {MAX_GRAPHS:,} graphs. Split them.")
            graphs.append(graph)
        # A folder's other files need hold no graph.
        if source.lower().endswith(".ir") and (not graphs or graphs[-1].source != source):
            raise _none_in(source)
    if not graphs:
        raise _none_in(origin)
    return graphs


def _none_in(origin: str) -> Error:
    return Error(
        f"{origin} holds no TorchScript graph. One starts with `graph(%`: save str(function.graph), or a log "
        'made with PYTORCH_JIT_LOG_LEVEL=">>tensorexpr_fuser".'
    )


def _files(path: Path) -> list[Path]:
    """A folder's files, with 2.ir before 10.ir."""

    def natural(file: Path) -> list[str | int]:
        return [
            int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", file.name))
        ]

    try:
        if not path.is_dir():
            return [path]
        files = [file for file in path.iterdir() if file.suffix.lower() in _ENDINGS and file.is_file()]
    except OSError as error:
        raise unreadable(path, error) from error
    return sorted((file for file in files if not file.name.startswith(".")), key=natural)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise unreadable(path, error, "Give a file, a folder or a graph's text.") from error
    _check_size(len(data), str(path))
    if data.startswith(b"PK\x03\x04"):
        raise Error(
            f"{path} is an archive. For a saved model, write out str(torch.jit.load(...).inlined_graph)."
        )
    # A graph is ASCII, so dropping NULs also reads UTF-16 and UTF-32 that lack a byte order mark.
    return io.StringIO(data.decode(encoding_of(data, path)).replace("\0", ""), newline=None).read()


def _check_size(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise Error(
            f"There is more than {MAX_BYTES >> 20} MB in {source}. Split it, or keep only the graphs."
        )


def _graphs_in(text: str, source: str) -> Iterator[ParsedGraph]:
    """Yield a text's graphs. A log shows each after every pass, so exported ones take precedence."""
    _check_size(len(text), source)
    marks, line, counted = _MARK.finditer(text), 1, 0
    for opening in marks:
        line, counted = line + text.count("\n", counted, opening.start()), opening.end()
        closing = None if opening[1] else next(marks, None)
        if closing is None or not closing[1]:
            raise error_at(source, line, f"{opening[0].strip()} has no partner. Copy the whole log.")
        lines = text[opening.end() : closing.start()].split("\n")
        if _PREFIX.match(lines[-1]):  # Then lines without a prefix are the program's own output.
            lines = [line if _PREFIX.match(line) else "" for line in lines]
        graphs = list(_scan(Scanner(_PREFIX.sub("", "\n".join(lines)), source, line)))
        if not graphs:
            raise error_at(source, line, "no graph follows <GRAPH_EXPORT>. Copy the whole log.")
        yield from graphs
    if not counted:
        logged = any(f"[{level} " in text for level in ("DEBUG", "DUMP", "UPDATE"))
        yield from _scan(Scanner(_PREFIX.sub("", text) if logged else text, source))


def _scan(scanner: Scanner) -> Iterator[ParsedGraph]:
    """Yield the graphs ahead. An optimised graph is replaced by the fusion groups printed after it."""
    while match := _LANDMARK.search(scanner.text, scanner.at):
        scanner.begin(match.end("group") if match["group"] else match.start())
        if match["stray"]:
            raise scanner.error("this line is part of a graph whose start is missing. Copy it from `graph(`.")
        if match["quote"] and (literal := _literal(scanner, match["quote"])):
            yield from _scan(literal)
            continue
        scanner.at = match.end() - len("graph(")
        graph = _parse_or_skip(scanner)
        holds_groups = graph.problem or any(_GROUP.fullmatch(op.operation) for op in graph.body.walk())
        if "Fallback" not in (match["group"] or "") and not (
            holds_groups and _WITH.match(scanner.text, scanner.at)
        ):
            yield graph


def _parse_or_skip(scanner: Scanner) -> ParsedGraph:
    """A whole graph that cannot be read is passed over. One without an end means that text is missing."""
    start, line = scanner.at + len("graph("), scanner.line
    try:
        return parse(scanner)
    except Error as error:
        end = _END.search(scanner.text, start)
        if not (end and end["last"]):
            raise
        scanner.begin(max(scanner.at, end.end()))
        return ParsedGraph.refused(scanner.source, line, error)


def _literal(scanner: Scanner, quote: str) -> Scanner | None:
    """A string on one line with \\n for its line breaks, as `repr` and JSON write it."""
    line, match = scanner.line, scanner.match(_LITERALS[quote])
    if not match:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes, as in a Windows path.
            return Scanner(ast.literal_eval(match[0]), scanner.source, line, escaped=True)
    except (SyntaxError, ValueError) as error:
        raise scanner.error(f"this string cannot be read ({error}). Save the graph as plain text.") from None
