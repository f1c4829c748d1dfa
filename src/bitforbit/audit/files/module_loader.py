"""A user's Python file, run as a module, with some of its top-level constants replaced."""

import ast
import contextlib
import hashlib
import os
import re
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.files import sha256_of, unreadable
from bitforbit.core.text import decode

MAX_BYTES = 16 << 20
_BUILD_VARIABLE = "TORCH_EXTENSIONS_DIR"
_DECLARES_CODING = re.compile(rb"(.*\n)?[ \t]*#.*coding[:=]")  # PEP 263, which Python itself obeys
_modules: dict["Script", types.ModuleType] = {}


def assigned_names(node: ast.stmt) -> set[str]:
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return set()
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _with_overrides(body: list[Any], names: Collection[str]) -> list[Any]:
    """Follow each assignment to one of the names with its override, also in blocks such as `if` and `try`."""
    statements = []
    for node in body:
        statements.append(node)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for block in {"body", "orelse", "handlers", "finalbody", "cases"} & set(node._fields):
                setattr(node, block, _with_overrides(getattr(node, block), names))
        assigned = {ast.unparse(node.target)} if isinstance(node, ast.AugAssign) else assigned_names(node)
        for name in sorted(assigned.intersection(names)):
            line = ast.parse(f"{name} = __overrides__[{name!r}]").body[0]
            statements.append(ast.increment_lineno(line, node.lineno - 1))
    return statements


@dataclass(frozen=True)
class Script:
    path: str
    overrides: tuple[tuple[str, Any], ...] = field(default=(), hash=False)

    def tree(self) -> ast.Module:
        path = Path(self.path)
        try:
            if not path.is_file():
                problem = "is not a file" if path.exists() else "does not exist"
                raise Error(f"{path} {problem}. Name a Python file.")
            if path.stat().st_size > MAX_BYTES:
                raise Error(f"{path} is larger than {MAX_BYTES >> 20} MB. Load its data from another file.")
            source = path.read_bytes()
            return ast.parse(source if _DECLARES_CODING.match(source) else decode(source, path), self.path)
        except OSError as error:
            raise unreadable(path, error) from None
        except SyntaxError as error:
            raise Error(f"{path}, line {error.lineno or 1}, is not Python: {error.msg}. Fix it.") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise Error(f"{path} cannot be read as Python ({error}). Save it as UTF-8 text.") from None

    def constants(self) -> set[str]:
        """The names that are assigned at its top level."""
        return {name for node in self.tree().body for name in assigned_names(node)}

    def literal(self, name: str) -> Any:
        """The value that its top level last assigns to a name, or None if that is not a Python literal."""
        values = [getattr(node, "value", None) for node in self.tree().body if name in assigned_names(node)]
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
            return ast.literal_eval(values[-1])  # type: ignore[arg-type]
        return None

    @contextlib.contextmanager
    def _own_build_folder(self) -> Iterator[None]:
        """Build the file's extensions once, in a cached folder that no other file or version of it uses."""
        if b"cpp_extension" not in Path(self.path).read_bytes():
            yield
            return
        import filelock

        from bitforbit.core import cache

        key = cache.key(self.path, sha256_of(Path(self.path)), repr(self.overrides), sys.prefix)
        folder, before = cache.folder().with_name("built-extensions") / key, os.environ.get(_BUILD_VARIABLE)
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(OSError):  # Otherwise the worker's temporary folder serves.
                if not cache.problem():
                    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                    undo.enter_context(filelock.FileLock(folder.with_suffix(".lock")))
                    for stale in folder.glob("**/lock"):  # PyTorch would wait for a killed build for ever.
                        stale.unlink()
                    os.environ[_BUILD_VARIABLE] = str(folder)
                    undo.callback(os.environ.update, {_BUILD_VARIABLE: before or str(folder)})
            yield

    def names(self) -> set[str]:
        """Every name that it binds outside functions and classes, found without running it."""
        bound, nodes = set(), list[ast.AST](self.tree().body)
        while nodes:
            node = nodes.pop()
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                bound.add(node.name)
            elif isinstance(node, ast.alias):
                bound.add(node.asname or node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound.add(node.id)
            else:
                nodes += ast.iter_child_nodes(node)
        return bound

    def module(self) -> Any:
        """Run the file, once in each process, and return its module.

        An override is applied right after each assignment, so that derived constants see it.
        """
        if self in _modules:
            return _modules[self]
        tree, overrides = self.tree(), dict(self.overrides)
        tree.body = _with_overrides(tree.body, overrides)

        name = Path(self.path).stem
        if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
            name = f"audited_{hashlib.sha256(self.path.encode(errors='replace')).hexdigest()[:8]}"
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__file__=self.path, __overrides__=overrides)
        sys.path.append(str(Path(self.path).parent))  # last, so that no file beside it shadows a library
        with self._own_build_folder():
            exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        _modules[self] = module
        return module
