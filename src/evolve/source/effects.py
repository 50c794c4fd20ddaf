"""Tells a top-level statement that sets something up from one that only shows or tests the code."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from evolve.source.names import Definition, bound_names, dotted_name, free_names, is_main_guard, walk_scope

Providers = Mapping[str, Sequence[ast.stmt]]
"""The top-level statements that bind each name."""

_SHOWS = {"print", "pprint", "input", "exit", "quit", "help", "breakpoint", "display", "AssertionError"}
_SHOWS_WITH = {
    *("doctest", "unittest", "pytest", "timeit", "cProfile", "argparse", "plt", "pyplot", "testing"),
    *("stdout", "stderr", "exit", "pprint", "info", "debug", "sleep"),
}


def index_providers(statements: Iterable[ast.stmt]) -> dict[str, list[ast.stmt]]:
    """Return the statements that bind each name. A script's main block does not count."""
    providers: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        for name in () if is_main_guard(statement) else bound_names([statement]):
            providers.setdefault(name, []).append(statement)
    return providers


def follow_names(names: Iterable[str], providers: Providers) -> set[str]:
    """Return the names, with those that their statements use, and so on."""
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += free_names(providers.get(name, ()))
    return found


def find_effects(statements: Iterable[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    """Yield each call whose result is unused, and each item or attribute that is set, with the name that starts it."""
    for node in walk_scope(statements):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield _find_first_name(node.value), node.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield _find_first_name(node), node


def is_setup(statement: ast.stmt, data: Collection[str]) -> bool:
    """Return whether a statement acts on something other than the variables in `data`."""
    return any(name not in data for name, _ in find_effects([statement]))


def list_variables(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the names that the statements bind, other than by a definition or an import."""
    nodes = walk_scope(statements)
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def shows_or_tests(statements: Sequence[ast.stmt]) -> bool:
    """Return whether the statements themselves print, assert, plot or exit. An exception handler does not count."""
    handled = {
        each for node in walk_scope(statements) if isinstance(node, ast.ExceptHandler) for each in ast.walk(node)
    }
    return any(
        isinstance(node, ast.Assert)
        or (isinstance(node, ast.Name) and node.id in _SHOWS)
        or (isinstance(node, ast.Call) and not _SHOWS_WITH.isdisjoint(dotted_name(node.func).split(".")))
        for node in walk_scope(statements)
        if node not in handled
    )


def describe_setting(statement: ast.stmt) -> str:
    """Return a text that is the same for two statements that set the same thing, perhaps to different values."""
    match statement:
        case ast.Assign([ast.Attribute() | ast.Subscript() as target]):
            return ast.dump(target)
        case ast.Expr(ast.Call(function, [_] | [ast.Constant(str()), _] as arguments, [])):
            called = dotted_name(function).rpartition(".")[2]
            if called.startswith("set") or called in ("seed", "manual_seed", "update", "use"):
                return "".join(map(ast.dump, (function, *arguments[:-1])))
    return ast.dump(statement)


def describe_statement(statement: ast.stmt) -> str:
    """Return a statement's first line, or only the name of a definition."""
    if isinstance(statement, Definition):
        return f"{'class' if isinstance(statement, ast.ClassDef) else 'def'} {statement.name}"
    line = ast.unparse(statement).partition("\n")[0]
    return line if len(line) <= 60 else f"{line[:60].rpartition(' ')[0] or line[:60]} ..."


def _find_first_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
