"""Renames top-level names in a piece of code, and keeps its layout and comments."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping

from evolve.source.decorators import Spellings
from evolve.source.names import Definition, Function, Scope, bound_by, bound_names, local_names
from evolve.source.syntax import indentation, parse, reindent, split_lines

_Use = tuple[ast.AST, Mapping[str, str]]


def rename_globals(text: str, renames: Mapping[str, str], spellings: Spellings) -> str:
    """Return `text` with these top-level names replaced. Local namesakes and Evolve's decorators stay as they are."""
    module, lines = parse(text), [line.encode() for line in split_lines(text)]
    uses = _UseFinder(spellings).in_block(module.body, renames, binds_globals=not indentation(text))
    edits = sorted((edit for node, seen in list(uses) for edit in _rename_node(node, seen, lines)), reverse=True)
    if not edits:
        return text
    for row, start, end, new in edits:
        lines[row] = lines[row][:start] + new.encode() + lines[row][end:]
    renamed = b"".join(lines).decode(errors="replace")
    try:
        if ast.dump(parse(renamed)) == ast.dump(module):
            return renamed
    except SyntaxError:
        pass
    return reindent(ast.unparse(module) + "\n", indentation(text), "    ")  # Places in f-strings can be wrong.


class _UseFinder:
    """Finds the nodes that may name a top-level name, each with the renames that no local name hides there."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings

    def in_block(self, body: Iterable[ast.stmt], renames: Mapping[str, str], *, binds_globals: bool) -> Iterator[_Use]:
        """Yield the uses in a module or a class. A class's own names hide others from its body, but not its methods."""
        seen = renames
        for statement in body:
            yield from self._in_node(statement, seen, renames, binds=binds_globals)
            if not binds_globals:
                seen = _without(seen, bound_names([statement]))

    def _in_node(
        self, node: ast.AST, seen: Mapping[str, str], within: Mapping[str, str], *, binds: bool
    ) -> Iterator[_Use]:
        if binds or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
            yield node, seen
        outer, inner = _split_children(node)
        for child in outer:
            if not (child in getattr(node, "decorator_list", ()) and self._is_mark(child)):
                yield from self._in_node(child, seen, within, binds=binds)
        if isinstance(node, ast.ClassDef):
            yield from self.in_block(node.body, within, binds_globals=False)
        elif isinstance(node, Scope):
            visible = _without(within, local_names(node))
            for child in inner:
                yield from self._in_node(child, visible, visible, binds=True)

    def _is_mark(self, node: ast.AST) -> bool:
        return isinstance(node, ast.expr) and bool(self._spellings.kind(node))


def _split_children(node: ast.AST) -> tuple[list[ast.AST], list[ast.AST]]:
    """Return the children that run in the scope around a node, and those that run in the node's own."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, Function | ast.ClassDef | ast.Lambda):
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        return [child for child in children if child not in body], body
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        first = node.generators[0]
        return [first.iter], [first.target, *first.ifs, *(child for child in children if child is not first)]
    return children, []


def _rename_node(node: ast.AST, renames: Mapping[str, str], lines: list[bytes]) -> Iterator[tuple[int, int, int, str]]:
    """Rename a node in place, and yield the same change to its text: the row, the two columns and the new text."""
    if isinstance(node, ast.Name) and node.id in renames:
        end, node.id = node.col_offset + len(node.id.encode()), renames[node.id]
        yield node.lineno - 1, node.col_offset, end, node.id
    elif isinstance(node, Definition) and node.name in renames:
        found = re.search(rb"(?:def|class)\s+([^\s(:\[]+)", lines[node.lineno - 1])
        node.name = renames[node.name]
        yield (node.lineno - 1, *(found.span(1) if found else (0, 0)), node.name)
    elif isinstance(node, ast.alias) and bound_by(node) in renames:
        node.asname = renames[bound_by(node)]
        yield node.lineno - 1, node.col_offset, node.end_col_offset or 0, ast.unparse(node)
    elif isinstance(node, ast.Global) and renames.keys() & set(node.names):
        node.names = [renames.get(name, name) for name in node.names]
        yield node.lineno - 1, node.col_offset, node.end_col_offset or 0, ast.unparse(node)


def _without(renames: Mapping[str, str], hidden: set[str]) -> dict[str, str]:
    return {old: new for old, new in renames.items() if old not in hidden}
