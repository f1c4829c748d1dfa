"""A problem file's top-level constants, and what they become when some sizes change. This runs in workers."""

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from bitforbit.audit.files.module_loader import Script, assigned_names

MIN_WIDTH = 12  # Smaller numbers are windows, strides and the like.
_ARITHMETIC = (
    ast.Constant, ast.Name, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Starred, ast.Subscript,
    ast.operator, ast.unaryop, ast.expr_context,
)  # fmt: skip


def _names(node: ast.AST) -> set[str]:
    return {
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)
    }


def sizes_in(name: str, value: Any) -> dict[str, int]:
    if type(value) in (tuple, list):
        return {f"{name}[{i}]": item for i, item in enumerate(value) if type(item) is int}
    return {name: value} if type(value) is int else {}


def _resized(name: str, value: Any, sizes: Mapping[str, int]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(sizes.get(f"{name}[{i}]", item) for i, item in enumerate(value))
    return sizes.get(name, value)


class Constants:
    """A size is a whole number that is not derived from others, alone or as an element such as `shape[0]`."""

    def __init__(self, script: Script) -> None:
        self._given, self._module, body = dict(script.overrides), vars(script.module()), script.tree().body
        self._functions = {node.name: _names(node) for node in body if isinstance(node, ast.FunctionDef)}
        self._assignments = [
            (assigned_names(node), _names(node.value), compile(ast.Module([node], []), script.path, "exec"))
            for node in body
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and node.value
            and all(isinstance(part, _ARITHMETIC) for part in ast.walk(node.value))
        ]

    def _roots(self) -> dict[str, Any]:
        derived = {name: bool(read) for names, read, _ in self._assignments for name in sorted(names)}
        return {name: self._module[name] for name in derived if name in self._given or not derived[name]}

    def sizes(self, function: str | None = None) -> dict[str, int]:
        """Return all sizes, or those that a top-level function depends on."""
        uses = {**self._functions, **{name: read for names, read, _ in self._assignments for name in names}}
        reached, queue = set(), [function]
        while queue:
            if (name := queue.pop()) not in reached:
                reached.add(name)
                queue += uses.get(name or "", ())
        roots = {name: value for name, value in self._roots().items() if function is None or name in reached}
        return {key: size for name, value in roots.items() for key, size in sizes_in(name, value).items()}

    def overrides(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Return the constants that hold some sizes, with those in place."""
        names = {key.partition("[")[0] for key in sizes}
        return {name: _resized(name, value, sizes) for name, value in self._roots().items() if name in names}

    @contextlib.contextmanager
    def changed(self, sizes: Mapping[str, int]) -> Iterator[None]:
        """Within the block, the file's constants have these sizes, and the derived ones follow."""
        module, overrides = self._module, self.overrides(sizes)
        differing = {name for name, value in overrides.items() if value != module[name]}
        before = {name: module[name] for names, *_ in self._assignments for name in names if name in module}
        try:
            for names, read, code in self._assignments:
                if read & differing and not names <= self._given.keys():
                    exec(code, module)
                    differing |= names
                module.update({name: overrides[name] for name in names & overrides.keys()})
            yield
        finally:
            module.update(before)


constants_of = functools.cache(Constants)
