"""A user's Python file, run as a module, with some of its top-level constants replaced."""

import ast
import codecs
import hashlib
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.files import unreadable

MAX_BYTES = 16 << 20


def _targets(node: ast.stmt) -> set[str]:
    targets = (
        node.targets
        if isinstance(node, ast.Assign)
        else [node.target]
        if isinstance(node, ast.AnnAssign)
        else []
    )
    stored = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
    return {each.id for each in stored if isinstance(each.ctx, ast.Store)}


@dataclass(frozen=True)
class Script:
    path: str
    overrides: tuple[tuple[str, Any], ...] = ()

    def tree(self) -> ast.Module:
        path = Path(self.path)
        try:
            if not path.is_file():
                raise Error(
                    f"{path} {'is not a file' if path.exists() else 'does not exist'}. Name a Python file."
                )
            if path.stat().st_size > MAX_BYTES:
                raise Error(f"{path} is larger than {MAX_BYTES >> 20} MB. Load its data from another file.")
            source = path.read_bytes()
            wide = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
            return ast.parse(source.decode("utf-16") if wide else source, self.path)
        except OSError as error:
            raise unreadable(path, error) from None
        except SyntaxError as error:
            raise Error(
                f"{path}, line {error.lineno or 1}, is not Python: {error.msg}. Correct it."
            ) from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise Error(f"{path} cannot be read as Python ({error}). Save it as UTF-8 text.") from None

    def constants(self) -> set[str]:
        """The names that are assigned at its top level."""
        return {name for node in self.tree().body for name in _targets(node)}

    def names(self) -> set[str]:
        """Every name that it binds outside functions and classes, found without running it."""
        found, nodes = set(), list[ast.AST](self.tree().body)
        while nodes:
            node = nodes.pop()
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found.add(node.name)
            elif isinstance(node, ast.alias):
                found.add(node.asname or node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found.add(node.id)
            else:
                nodes += ast.iter_child_nodes(node)
        return found

    def module(self) -> Any:
        """Runs it, once in a process. An override follows each assignment, so derived constants see it."""
        for each in list(sys.modules.values()):
            if type(each) is types.ModuleType and vars(each).get("__script__") == self:
                return each
        tree, overrides, body = self.tree(), dict(self.overrides), []
        for node in tree.body:
            body.append(node)
            for name in sorted(_targets(node) & overrides.keys()):
                line = ast.parse(f"{name} = __overrides__[{name!r}]").body[0]
                body.append(ast.increment_lineno(line, node.lineno - 1))
        tree.body = body

        name = Path(self.path).stem
        if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
            name = f"audited_{hashlib.sha256(self.path.encode(errors='replace')).hexdigest()[:8]}"
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__file__=self.path, __overrides__=overrides)
        sys.path.append(str(Path(self.path).parent))  # last, so that a neighbour hides no library
        exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        vars(module)["__script__"] = self
        return module
