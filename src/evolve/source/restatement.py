"""Tells a statement that changes a definition from one that only repeats it, in full or as a stub."""

import ast
import copy
from collections.abc import Iterator, Sequence

from evolve.source.decorators import DECORATORS
from evolve.source.names import (
    Definition,
    Function,
    bound_names,
    changed_names,
    dotted_name,
    free_names,
    imported_names,
    walk_scope,
)


def find_provided_names(statement: ast.stmt) -> set[str]:
    """Return the names that a statement binds or may change in place, except a loop's own variable."""
    names = bound_names([statement]) | changed_names(statement)
    if isinstance(statement, ast.For):
        return names - bound_names([statement.target])
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        given = {argument.id for argument in call.args[:1] if isinstance(argument, ast.Name)}
        return names | given if "." in dotted_name(call.func) else names  # As in `heapq.heapify(table)`.
    return names


def is_restatement(name: str, new: ast.stmt, old: Sequence[ast.stmt]) -> bool:
    """Return whether `new` says nothing about `name` that one of the statements in `old` does not say."""
    if describe_meaning(name, new) in {describe_meaning(name, each) for each in old}:
        return True
    if isinstance(new, ast.AnnAssign) and new.value is None:
        return bool(old)
    if isinstance(new, Function) and all(isinstance(node, ast.Pass) or _is_text(node) for node in new.body):
        # An empty body is a real change to a function that returns nothing.
        return any(_returns_a_value(each) for each in old)
    return bool(old) and is_abridged(new, old) and _list_parts(new) <= {p for each in old for p in _list_parts(each)}


def is_abridged(new: ast.stmt, old: Sequence[ast.stmt]) -> bool:
    """Return whether a statement has `...` in place of code or data, where the `old` ones have none."""
    return _count_gaps(new) > max(map(_count_gaps, old), default=0)


def describe_meaning(name: str, statement: ast.stmt) -> str:
    """Return a text that is the same for two statements that give `name` the same meaning."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return f"import {imported_names([statement]).get(name)}"
    simple = _simplify(statement)
    if isinstance(simple, ast.Assign):
        for target in simple.targets:
            if isinstance(target, ast.Name) and target.id == name:
                return ast.dump(simple.value)
            parts = [dotted_name(part) for part in getattr(target, "elts", ())]
            if name in parts and all(parts):
                values = getattr(simple.value, "elts", ())
                place = parts.index(name)
                return ast.dump(values[place]) if len(values) == len(parts) else f"{place} {ast.dump(simple.value)}"
    return ast.dump(simple)


def dump_code(statement: ast.stmt) -> str:
    """Return a statement's syntax tree as text, without docstrings and the settings in Evolve's decorators."""
    tree = copy.deepcopy(statement)
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            node.body = [each for each in node.body if not _is_text(each)]
            node.decorator_list = [_callee_of(each) if _is_mark(each) else each for each in node.decorator_list]
    return ast.dump(tree)


class _Simplifier(ast.NodeTransformer):
    """Removes what a reply may leave out of a definition without meaning to change it."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Simplify a node and all below it."""
        if isinstance(node, Definition):
            node.body = [each for each in node.body if not _is_text(each)]
            node.decorator_list = [each for each in node.decorator_list if not _is_mark(each)]
        if isinstance(node, Function):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign) and node.value:
            node = ast.Assign([node.target], node.value)
        return super().generic_visit(node)


def _simplify(statement: ast.stmt) -> ast.AST:
    return _Simplifier().generic_visit(copy.deepcopy(statement))


def _callee_of(decorator: ast.expr) -> ast.expr:
    return decorator.func if isinstance(decorator, ast.Call) else decorator


def _is_mark(decorator: ast.expr) -> bool:
    return dotted_name(_callee_of(decorator)).rpartition(".")[2] in DECORATORS


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _returns_a_value(statement: ast.stmt) -> bool:
    nodes = walk_scope(getattr(statement, "body", ()))
    return any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) and node.value for node in nodes)


def _is_gap(node: ast.AST | None) -> bool:
    if isinstance(node, ast.Raise):
        return "NotImplementedError" in free_names([node])
    return isinstance(node, ast.Constant) and node.value is ...


def _count_gaps(node: ast.AST) -> int:
    """Count the places where code is left out. The `...` in a subscript, such as `a[..., 0]`, is real code."""
    if isinstance(node, ast.Subscript):
        return _count_gaps(node.value)
    return _is_gap(node) + sum(map(_count_gaps, ast.iter_child_nodes(node)))


def _list_parts(statement: ast.stmt) -> set[str]:
    """Return the simple statements of a definition, or the literals of an assignment, except those with a gap."""

    def walk(simple: ast.AST) -> Iterator[ast.AST]:
        for node in ast.walk(simple):
            if isinstance(statement, Definition):
                if isinstance(node, ast.stmt) and not hasattr(node, "body"):
                    yield node
            elif isinstance(node, ast.Constant):
                yield node

    return {ast.dump(node) for node in walk(_simplify(statement)) if not _count_gaps(node)}
