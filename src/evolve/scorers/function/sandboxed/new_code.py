"""Decides which lines of a rewrite are new code, which must have run before the rewrite can win."""

import ast
from collections.abc import Iterator

from evolve.scorers.function.sandboxed import outline
from evolve.source.names import Function

_UNTRACEABLE = (b"ProcessPool", b"multiprocessing", b"numba")


def find_new_lines(source: bytes, original: bytes) -> set[int]:
    """Return the numbers of the lines that the original does not have, and of the exits under new conditions.

    Error handlers, calls to a copy of the original, and helpers that a trace cannot follow are left out.
    """
    old = {line.strip() for line in original.splitlines()}
    new = {number for number, line in enumerate(source.splitlines(), 1) if line.strip() not in old}
    new |= {node.lineno for node in _find_new_exits(source, original)}
    return new.difference(*(range(node.lineno, (node.end_lineno or 0) + 1) for node in _find_exempt(source, original)))


def _find_new_exits(source: bytes, original: bytes) -> Iterator[ast.stmt]:
    """Yield statements such as `return found`, which look old but are a shortcut where the condition is new."""
    conditions = {ast.dump(node.test) for node in ast.walk(outline.parse(original)) if isinstance(node, ast.If)}
    for node in ast.walk(outline.parse(source)):
        if isinstance(node, ast.If) and ast.dump(node.test) not in conditions:
            computes = any(isinstance(each, ast.Call | ast.comprehension) for each in ast.walk(node.body[0]))
            if isinstance(node.body[0], ast.Return | ast.Continue | ast.Break) and not computes:
                yield node.body[0]


def _find_exempt(source: bytes, original: bytes) -> Iterator[ast.stmt | ast.ExceptHandler]:
    tree, known = outline.parse(source), outline.find_functions(original)
    helpers = [node for name, node in outline.find_functions(source).items() if name not in known]
    bodies = set(map(_dump_body, known.values()))
    copies = {each.name for each in helpers if _dump_body(each) in bodies}
    for node in ast.walk(tree):
        is_fallback = isinstance(node, ast.Return | ast.Expr | ast.Assign) and copies & outline.find_words([node])
        if isinstance(node, ast.stmt | ast.ExceptHandler) and (is_fallback or isinstance(node, ast.ExceptHandler)):
            yield node
    at_import = outline.find_words(each for each in tree.body if not isinstance(each, Function | ast.ClassDef))
    at_import |= outline.find_words(
        each for node in outline.find_functions(source).values() for each in node.decorator_list
    )
    for _ in helpers:  # What they call runs at import too, unless the other functions name it.
        others = (each for each in outline.find_functions(source).values() if each.name not in at_import)
        named_there = outline.find_words(each for each in helpers if each.name in at_import)
        at_import |= named_there - outline.find_words(each for each in others if each.name not in named_there)
    is_untraceable = any(source.count(word) > original.count(word) for word in _UNTRACEABLE)
    yield from (each for each in helpers if each.name in at_import or is_untraceable)


def _dump_body(function: Function) -> str:
    return "".join(map(ast.dump, outline.body_of(function)))
