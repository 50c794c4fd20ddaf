"""Finds the names that a piece of Python binds, reads and changes."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args
from weakref import WeakKeyDictionary

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Scope = Definition | ast.Lambda | _Comprehension
_Named = Definition | ast.ExceptHandler | ast.MatchAs | ast.MatchStar
_Declaration = ast.Global | ast.Nonlocal
_SCOPES = frozenset(get_args(Scope))
_LEAVES = frozenset((ast.Name, ast.Constant))
_NOT_ENTERED = _SCOPES | _LEAVES
_FREE_NAMES: WeakKeyDictionary[ast.AST, set[str] | None] = WeakKeyDictionary()
"""The top-level statements of constant trees, each with its free names once they have been asked for."""


def declare_constant(module: ast.Module) -> ast.Module:
    """Note that a tree will never be changed, so that the free names of each statement are found once. Return it."""
    _FREE_NAMES.update(dict.fromkeys(module.body))
    return module


def list_children(node: ast.AST) -> list[ast.AST]:
    """Do as `ast.iter_child_nodes` in half of the time, without the nodes that only say `Load` or `Store`."""
    children: list[ast.AST] = []
    if type(node) not in _LEAVES:
        for name in node._fields:
            value = getattr(node, name, None)
            if type(value) is list:
                children += [each for each in value if isinstance(each, ast.AST)]
            elif name != "ctx" and isinstance(value, ast.AST):
                children.append(value)
    return children


def list_nodes(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    """Return the nodes and all below them, one level after another."""
    found = list(nodes)
    for node in found:
        found += list_children(node)
    return found


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and all below them, in source order. An inner scope is yielded but not entered."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if type(node) not in _NOT_ENTERED:
            pending += list_children(node)[::-1]


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that the statements bind in their own scope."""
    return _find_bound(walk_scope(nodes))


def _find_bound(scope: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in scope:
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(bound_by(node))
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, _Named) and node.name:
            names.add(node.name)
        elif isinstance(node, _Comprehension):
            names |= {inner.target.id for inner in list_nodes([node]) if isinstance(inner, ast.NamedExpr)}
    return names


def bound_by(alias: ast.alias) -> str:
    """Return the name that one item of an import binds."""
    return alias.asname or alias.name.partition(".")[0]


def local_names(scope: Scope) -> set[str]:
    """Return the names that are local to a function, class or comprehension."""
    return _find_local(list(walk_scope(list_children(scope))))


def _find_local(scope: Sequence[ast.AST]) -> set[str]:
    return _find_bound(scope) - {name for node in scope if isinstance(node, _Declaration) for name in node.names}


def free_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that the statements look up in their own scope or further out."""
    names: set[str] = set()
    for node in nodes:
        if (found := _FREE_NAMES.get(node)) is None:
            found = _find_free(walk_scope([node]))
            if node in _FREE_NAMES:
                _FREE_NAMES[node] = found
        names |= found
    return names


def _find_free(scope: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in scope:
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Load):
                names.add(node.id)
        elif isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.ClassDef):  # Its methods do not see the names of its body.
            names |= free_names(list_children(node))
        elif type(node) in _SCOPES:
            inner = list(walk_scope(list_children(node)))
            names |= _find_free(inner) - _find_local(inner)
            if isinstance(node, Function | ast.Lambda):  # A default may bear the name of its own parameter.
                names |= free_names([*getattr(node, "decorator_list", ()), node.args])
    return names


def changed_names(statement: ast.stmt) -> set[str]:
    """Return the names whose objects the statement may change in place, as `table[0] = 1` and `table.sort()` do."""
    names = set()
    for node in walk_scope([statement]):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            names.add(root_name(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            names.add(root_name(node.value.func) if isinstance(node.value.func, ast.Attribute) else "")
    return names - {""}


def is_main_guard(statement: ast.stmt) -> bool:
    """Return whether a statement is `if __name__ == "__main__":`, however that is written."""
    return isinstance(statement, ast.If) and "__name__" in free_names([statement.test])


def root_name(node: ast.AST) -> str:
    """Return the `a` of `a.b[0].c`, or an empty string if the expression does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def dotted_name(node: ast.AST) -> str:
    """Return `a.b.c` as text, or an empty string for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def imported_names(nodes: Iterable[ast.AST]) -> dict[str, str]:
    """Map each name that an import among `nodes` binds to the full name of what it imports."""
    names = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update({bound_by(alias): alias.name if alias.asname else bound_by(alias) for alias in node.names})
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            names.update({bound_by(alias): package + alias.name for alias in node.names})
    return names


def find_definitions(nodes: Iterable[ast.AST], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Yield each function, class and plain assignment with its qualified name, in source order."""
    for node in nodes:
        if isinstance(node, Definition):
            yield prefix + node.name, node
            inner = find_definitions(node.body, f"{prefix}{node.name}.")
            yield from (found for found in inner if isinstance(node, ast.ClassDef) or isinstance(found[1], Definition))
        elif isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
            yield prefix + node.targets[0].id, node
        elif isinstance(node, ast.AnnAssign) and node.value and isinstance(node.target, ast.Name):
            yield prefix + node.target.id, node
        elif not isinstance(node, ast.expr):
            yield from find_definitions(list_children(node), prefix)
