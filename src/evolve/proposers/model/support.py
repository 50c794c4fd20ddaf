"""Picks what a reply's final code needs from the reply's other fences, which may also hold drafts and fragments."""

import ast
from collections.abc import Sequence

from evolve.source.dependencies import select_needed
from evolve.source.effects import find_effects, follow_names, index_providers, shows_or_tests
from evolve.source.names import Definition, bound_names, free_names, imported_names, walk_scope
from evolve.source.restatement import find_provided_names, is_abridged
from evolve.source.syntax import parse_cached, source_of, split_lines


def select_support(code: str, others: Sequence[str], existing: str, file: Sequence[ast.stmt]) -> str:
    """Return the statements of the `others` that `code` needs. All of these texts must be valid Python.

    Args:
        code: The reply's final code.
        others: The reply's other fences, in their order.
        existing: The code that the reply may change, as it was. A fence of definitions may redefine a part of it.
        file: The top-level statements of the user's code, through which `code` may use a name.
    """
    if not others:
        return ""
    final, old = parse_cached(code).body, parse_cached(existing).body
    given = bound_names(node for node in final if not isinstance(node, ast.For)) - imported_names(final).keys()
    unchanged = {ast.dump(node) for node in old}
    chosen: list[tuple[ast.stmt, str]] = []
    wanted, settings = free_names(final), []
    for text in others:
        lines, nodes = split_lines(text), parse_cached(text).body
        imports = set(imported_names(walk_scope([*file, *nodes, *final])))
        own = bound_names(nodes)
        is_draft = bool(own & given)
        chosen = [each for each in chosen if not (find_provided_names(each[0]) - imports) & own]
        for node in nodes:
            provided = find_provided_names(node) - imports
            if provided & given or ast.dump(node) in unchanged or is_abridged(node, old):
                continue
            if not is_draft and _is_a_setting(node, imports):
                settings.append(source_of(node, lines))
                wanted |= free_names([node])
            elif not bound_names([node]) and not provided & own:
                continue
            elif not is_draft and isinstance(node, Definition | ast.Assign) and provided & bound_names(old):
                wanted |= provided
            chosen.append((node, source_of(node, lines)))
    texts = [text for _, text in chosen]
    methods = {node.name for node, _ in chosen if isinstance(node, Definition)}
    wanted = follow_names(wanted, index_providers([*file, *old, *(node for node, _ in chosen)]))
    wanted |= {node.attr for each in final for node in ast.walk(each) if isinstance(node, ast.Attribute)} & methods
    needed = {*settings, *select_needed(texts, wanted)}
    return "".join(text for text in texts if text in needed)


def _is_a_setting(node: ast.stmt, imports: set[str]) -> bool:
    """Return whether a statement acts on a library and uses nothing else, unlike a line from inside a function."""
    names = {name for name, _ in find_effects([node])}
    return bool(names & imports) and free_names([node]) <= imports and not shows_or_tests([node])
