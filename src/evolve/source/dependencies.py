"""Finds which statements of a file depend on which others."""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from evolve.source.document import Span
from evolve.source.effects import Providers, follow_names, index_providers, is_setup, list_variables
from evolve.source.names import (
    Definition,
    Function,
    bound_by,
    bound_names,
    changed_names,
    dotted_name,
    free_names,
    is_main_guard,
    local_names,
    root_name,
    walk_scope,
)
from evolve.source.syntax import indentation, parse_cached, span_of, stands_alone

_Clause = ast.ExceptHandler | ast.match_case


@dataclass(frozen=True, kw_only=True)
class Dependents:
    """Finds the statements that can no longer run once some names are removed from a file."""

    lines: Sequence[str]
    elsewhere: Collection[str]
    """Names that were removed from any module, and so cannot be imported."""
    entry_point: str

    def among(self, block: Sequence[ast.stmt], gone: set[str]) -> Iterator[tuple[Span, str]]:
        """Yield the lines of each statement that uses a name in `gone`, with the text to replace them.

        The names that those statements bind are added to `gone`.
        """
        for node in block:
            children = list(ast.iter_child_nodes(node))
            below = (each for child in children for each in (child.body if isinstance(child, _Clause) else [child]))
            inner = [each for each in below if isinstance(each, ast.stmt)]
            head = [child for child in children if not isinstance(child, ast.stmt | _Clause)]
            if isinstance(node, ast.ImportFrom) and (lost := [a for a in node.names if a.name in self.elsewhere]):
                gone.update(map(bound_by, lost))
                kept = [alias for alias in node.names if alias not in lost]
                yield self._make_replacement(
                    node, ast.unparse(ast.ImportFrom(node.module, kept, node.level)) if kept else ""
                )
            elif (
                inner
                and not self._uses_removed_name(head, gone)
                and all(stands_alone(each, self.lines) for each in inner)
            ):
                if isinstance(node, Definition):
                    yield from self.among(inner, gone - local_names(node))
                else:
                    yield from self.among(inner, set(gone) if is_main_guard(node) else gone)
            elif self._uses_removed_name([node], gone) and stands_alone(node, self.lines):
                yield self._make_replacement(
                    node, "" if isinstance(node, Definition) else self._extract_entry_point_call(node, gone)
                )
                gone |= bound_names([node])
            else:
                gone -= bound_names([node])

    def _uses_removed_name(self, nodes: Sequence[ast.AST], gone: set[str]) -> bool:
        attributes = (each.attr for node in nodes for each in ast.walk(node) if isinstance(each, ast.Attribute))
        return not gone.isdisjoint(free_names(nodes)) or any(name in self.elsewhere for name in attributes)

    def _extract_entry_point_call(self, node: ast.stmt, gone: set[str]) -> str:
        """Return the call of the entry point that must stay, such as `main()` in `print(main(), unseen())`."""
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            if dotted_name(call.func) == self.entry_point and not self._uses_removed_name([call], gone):
                return f"print({ast.unparse(call)})"
        return ""

    def _make_replacement(self, node: ast.stmt, code: str) -> tuple[Span, str]:
        """Return the edit that replaces a statement with `code`, or with `pass` where a block could become empty."""
        span = span_of(node, self.lines)
        indent = indentation(self.lines[span.start])
        return span, f"{indent}{code or 'pass'}\n" if code or indent else ""


def is_import(helper: str) -> bool:
    """Return whether a helper is an import statement."""
    return helper.startswith(("import ", "from "))


def select_needed(helpers: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the helpers that define or fill `names`, and the helpers that those need, in their given order."""
    trees = [parse_cached(helper).body[0] for helper in helpers]
    definitions = index_providers(tree for tree in trees if isinstance(tree, Definition))
    data = bound_names(tree for tree in trees if not isinstance(tree, Definition | ast.Import | ast.ImportFrom))
    providers: dict[str, list[int]] = {}
    for index, tree in enumerate(trees):
        provided = bound_names([tree]) | (changed_names(tree) & (data | definitions.keys()))
        if isinstance(tree, ast.Expr | ast.For | ast.While):  # A call may fill any table that it can reach.
            provided |= follow_names(free_names([tree]), definitions) & data
        elif isinstance(tree, Definition):
            provided |= _find_registries(tree, definitions, data)
        for name in provided:
            providers.setdefault(name, []).append(index)
    chosen: set[int] = set()
    pending = list(names)
    while pending:
        for index in set(providers.pop(pending.pop(), ())) - chosen:
            chosen.add(index)
            pending += free_names([trees[index]])
    return [helpers[index] for index in sorted(chosen)]


def _find_registries(definition: Definition, definitions: Providers, data: set[str]) -> set[str]:
    """Return the names under which a definition may enter itself, through a decorator or a base class."""
    callees = [each.func if isinstance(each, ast.Call) else each for each in definition.decorator_list]
    names = {root_name(each) for each in callees if isinstance(each, ast.Attribute)} & (data | definitions.keys())
    for base in free_names(getattr(definition, "bases", ())):
        members = (member for node in definitions.get(base, ()) for member in getattr(node, "body", ()))
        names |= {base} & definitions.keys() if "__init_subclass__" in bound_names(members) else set()
    return names | (follow_names(free_names(callees), definitions) & data)


def select_with_setup(helpers: Sequence[str], names: Collection[str], kept: Sequence[str]) -> list[str]:
    """Do as `select_needed`, and also return the statements in `kept` that set something up, with what they need.

    A decorated definition that nothing names is among those, since its decorator registers it.
    """
    trees = [parse_cached(helper).body[0] for helper in kept]
    data = list_variables(trees)
    setup = {helper: tree for helper, tree in zip(kept, trees, strict=True) if is_setup(tree, data)}
    unused = set(kept).difference(select_needed(helpers, names))
    setup |= {helper: tree for helper, tree in zip(kept, trees, strict=True) if helper in unused and helper[0] == "@"}
    needed = {*setup, *select_needed(helpers, {*names, *free_names(setup.values())})}
    return [helper for helper in helpers if helper in needed]


def sort_by_dependency(helpers: Sequence[str]) -> list[str]:
    """Reorder helpers only as far as needed to define each name before a statement reads it."""
    trees = [parse_cached(helper).body[0] for helper in helpers]
    first = {name: index for index, tree in reversed(list(enumerate(trees))) for name in bound_names([tree])}
    visited: set[int] = set()
    ordered = []

    def place(index: int) -> None:
        if index not in visited:
            visited.add(index)
            for earlier in sorted(first[name] for name in find_names_read_immediately(trees[index]) if name in first):
                place(earlier)
            ordered.append(helpers[index])

    for index in range(len(helpers)):
        place(index)
    return ordered


def find_names_read_immediately(statement: ast.AST) -> set[str]:
    """Return the names that a statement reads when it runs, without those in the bodies of its functions."""
    names = set()
    for node in walk_scope([statement]):
        if isinstance(node, Function | ast.Lambda):
            defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
            names |= free_names([*getattr(node, "decorator_list", ()), *defaults])
        elif isinstance(node, ast.ClassDef):
            names = names.union(*map(find_names_read_immediately, ast.iter_child_nodes(node))) - bound_names(node.body)
        elif isinstance(node, ast.Name | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            names |= free_names([node])
    return names
