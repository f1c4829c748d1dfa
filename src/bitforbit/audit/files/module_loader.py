"""A user's Python file, run as a module, with some of its top-level constants replaced."""

import ast
import hashlib
import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable
from bitforbit.core.text import decode

MAX_BYTES = 16 << 20
_DECLARES_CODING = re.compile(rb"(.*\n)?[ \t]*#.*coding[:=]")  # PEP 263, which Python itself obeys


def _assigned_names(node: ast.stmt) -> set[str]:
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return set()
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = (part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


@dataclass(frozen=True)
class Script:
    path: str
    overrides: tuple[tuple[str, Any], ...] = ()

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
        return {name for node in self.tree().body for name in _assigned_names(node)}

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
        for loaded in list(sys.modules.values()):
            if type(loaded) is types.ModuleType and vars(loaded).get("__script__") == self:
                return loaded
        tree, overrides, body = self.tree(), dict(self.overrides), []
        for node in tree.body:
            body.append(node)
            for name in sorted(_assigned_names(node) & overrides.keys()):
                line = ast.parse(f"{name} = __overrides__[{name!r}]").body[0]
                body.append(ast.increment_lineno(line, node.lineno - 1))
        tree.body = body

        name = Path(self.path).stem
        if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
            name = f"audited_{hashlib.sha256(self.path.encode(errors='replace')).hexdigest()[:8]}"
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__file__=self.path, __overrides__=overrides)
        sys.path.append(str(Path(self.path).parent))  # last, so that no file beside it shadows a library
        exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        vars(module)["__script__"] = self
        return module
