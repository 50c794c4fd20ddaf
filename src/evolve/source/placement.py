"""Finds the line of a file from which on a new top-level statement can run."""

import ast
from collections.abc import Collection, Sequence

from evolve.source.dependencies import find_names_read_immediately
from evolve.source.effects import follow_names, index_providers
from evolve.source.names import Definition, Function, bound_names, changed_names, free_names, is_main_guard
from evolve.source.restatement import find_provided_names


class Placement:
    """Finds where new statements can go among a file's top-level statements."""

    def __init__(self, body: Sequence[ast.stmt], targets: Collection[str]) -> None:
        """`targets` has the top-level names that are or hold a target."""
        self._definitions = [node for node in body if isinstance(node, Definition)]
        self._ready = _find_last_changes(body, targets)

    def find_earliest_lines(self, helpers: Sequence[ast.stmt], lines: Sequence[int]) -> list[int]:
        """Return each helper's line: the one in `lines`, or a later one if it is built from something further down."""
        definitions: dict[str, list[ast.stmt]] = {}
        for node in (*self._definitions, *helpers):
            if isinstance(node, Definition):
                definitions.setdefault(node.name, []).append(node)
        ready, found = dict(self._ready), []
        for helper, line in zip(helpers, lines, strict=True):
            read = follow_names(find_names_read_immediately(helper), definitions) - bound_names([helper])
            found.append(max([line, *(ready.get(name, 0) for name in read)]))
            for name in find_provided_names(helper) if found[-1] > line else ():
                ready[name] = max(ready.get(name, 0), found[-1])
        return found


def _find_last_changes(body: Sequence[ast.stmt], targets: Collection[str]) -> dict[str, int]:
    """Return the line on which each name gets its final value. Code that runs a target does not count."""
    providers, ready = index_providers(body), dict[str, int]()
    imports = {name for name, nodes in providers.items() if isinstance(nodes[0], ast.Import | ast.ImportFrom)}
    for node in (node for node in body if not is_main_guard(node)):
        names = bound_names([node]) - (imports & ready.keys())
        if not isinstance(node, Definition | ast.Assign) or changed_names(node):
            reached = follow_names(free_names([node]), providers)
            if reached.isdisjoint(targets):
                called = (each for name in reached for each in providers.get(name, ()) if isinstance(each, Function))
                changed = (name for function in called for name in _find_changed_globals(function))
                names |= {*find_provided_names(node), *changed} - imports
        ready.update(dict.fromkeys(names, node.end_lineno or node.lineno))
    return ready


def _find_changed_globals(function: Function) -> set[str]:
    return bound_names(function.body).union(*map(changed_names, function.body)) & free_names([function])
