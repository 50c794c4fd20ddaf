"""Finds what each top-level statement of a project defines, and which of the project's names it reads and changes.

A name is written `path::name` throughout.
"""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evolve.source.imports import Modules, imported_modules
from evolve.source.names import (
    Definition,
    Function,
    bound_names,
    changed_names,
    dotted_name,
    free_names,
    imported_names,
    is_main_guard,
    list_children,
    list_nodes,
    local_names,
    root_name,
    walk_scope,
)
from evolve.source.project import Sources
from evolve.source.syntax import parse_cached, span_of

_MAKE_TYPES = {"namedtuple", "NamedTuple", "TypedDict", "Enum", "IntEnum", "TypeVar", "NewType", "make_dataclass"}
_MAKE_SCALARS = {
    "range",
    "abs",
    "round",
    "int",
    "float",
    "str",
    "min",
    "max",
    "Path",
    "pathlib.Path",
    "Fraction",
    "Decimal",
}
_PATH_MEMBERS = {"parent", "parents", "resolve", "absolute", "with_name", "with_suffix", "joinpath"}
_MUTATORS = {"append", "appendleft", "add", "extend", "insert", "pop", "popleft", "remove", "update", "setdefault"}
Kind = Literal["import", "function", "class", "scalar", "variable", "other"]


@dataclass(eq=False)
class Statement:
    """One top-level statement of the original project."""

    path: str
    node: ast.stmt
    kind: Kind
    names: set[str]
    """The names that it binds, without their path."""
    holds_a_target: bool = False

    @property
    def full_names(self) -> set[str]:
        """The names that it binds, with their path."""
        return {f"{self.path}::{name}" for name in self.names}


@dataclass
class Uses:
    """The project's names that some code reads, and those that it changes."""

    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)


class NameGraph:
    """The top-level statements of a project's modules, linked by the names that they use."""

    def __init__(self, modules: Modules, sources: Sources, script: str) -> None:
        self._modules, self._sources, self._script = modules, sources, script
        self._by_path: dict[str, list[Statement]] = {}
        self._providers: dict[str, dict[str, list[Statement]]] = {}
        self._uses: dict[Statement, Uses] = {}
        self._imports: dict[str, dict[str, str]] = {}

    def list_statements(self, path: str) -> list[Statement]:
        """Return a module's top-level statements, without its docstring."""
        if path not in self._by_path:
            module, file = self._modules.read(path), self._sources.files.get(path)
            statements, scalars, providers = list[Statement](), set[str](), dict[str, list[Statement]]()
            for node in module.tree.body:
                span = span_of(node, module.document.lines)
                holds = (
                    any(each.start < span.end and span.start < each.end for each in file.spans.values())
                    if file
                    else False
                )
                statement = Statement(path, node, _classify(node, scalars), bound_names([node]), holds)
                is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
                if not is_docstring:
                    statements.append(statement)
                scalars = scalars | statement.names if statement.kind == "scalar" else scalars - statement.names
                for name in statement.names | changed_names(node) if not is_main_guard(node) else ():
                    providers.setdefault(name, []).append(statement)
            shared = {name for node in ast.walk(module.tree) if isinstance(node, ast.Global) for name in node.names}
            for name in shared.union(*(each.names for each in statements)):
                providers.setdefault(name, [])
            self._by_path[path], self._providers[path] = statements, providers
        return self._by_path[path]

    def providers_of(self, name: str) -> list[Statement]:
        """Return the top-level statements that bind a name or change it in place."""
        path, _, bare = name.partition("::")
        self.list_statements(path)
        return self._providers[path].get(bare, [])

    def kind_of(self, name: str) -> Kind:
        """Return what a name is. A scalar that is set twice is a variable."""
        kinds = {each.kind for each in self.providers_of(name) if name in each.full_names}
        if "scalar" in kinds and (kinds != {"scalar"} or len(self.providers_of(name)) > 1):
            return "variable"
        order: tuple[Kind, ...] = ("variable", "scalar", "class", "function", "import")
        return next((kind for kind in order if kind in kinds), "variable")

    def uses_of(self, statement: Statement) -> Uses:
        """Return the project's names that a statement uses."""
        if statement not in self._uses:
            self._uses[statement] = self.find_uses(statement.path, [statement.node])
        return self._uses[statement]

    def find_uses(self, path: str, nodes: Sequence[ast.stmt]) -> Uses:
        """Return the project's names that these statements of a file use."""
        inner, resolve = self._read_code(path, nodes, ())
        uses = Uses(read=resolve(inner))
        uses.changed.update(f"{path}::{name}" for node in inner if isinstance(node, ast.Global) for name in node.names)
        scopes = [each for each in (*nodes, *inner) if isinstance(each, Function)]
        for scope in scopes or nodes:
            own = local_names(scope) if isinstance(scope, Function) else set()
            for node in filter(None, map(find_changed_object, list_nodes([scope]))):
                while isinstance(node, ast.Subscript | ast.Attribute) and not dotted_name(node):
                    node = node.value
                if root_name(node) not in own:
                    uses.changed.update(name for name in resolve([node]) if self.kind_of(name) != "import")
        return uses

    def find_reads(self, path: str, nodes: Sequence[ast.stmt], helpers: Iterable[str]) -> set[str]:
        """Return the project's names that new statements of a file read. `helpers` may hold further imports."""
        inner, resolve = self._read_code(path, nodes, helpers)
        return resolve(inner)

    def _read_code(
        self, path: str, nodes: Sequence[ast.stmt], helpers: Iterable[str]
    ) -> tuple[list[ast.AST], Callable[[Iterable[ast.AST]], set[str]]]:
        """Return the nodes below some statements, and a function that gives the project's names among such nodes."""
        marks = {mark.decorator for mark in self._modules.read(path).marks}
        inner = list_nodes(child for node in nodes for child in list_children(node) if child not in marks)
        added = imported_names(node for text in helpers for node in parse_cached(text).body)
        imports = {**added, **imported_names(each for node in nodes for each in _list_statements([node]))}
        free = free_names(nodes)

        def resolve(among: Iterable[ast.AST]) -> set[str]:
            names: set[str] = set()
            for full in set(map(dotted_name, among)):
                head, dot, rest = full.partition(".")
                if head in imports:
                    names.update(self._resolve_import(path, imports[head] + dot + rest, set()))
                elif head in free:
                    names.update(self.resolve(path, head, dot + rest))
            return names

        return inner, resolve

    def reach(self, roots: Iterable[str], follows: Callable[[Statement], bool], ends: Collection[str] = ()) -> set[str]:
        """Return the roots, and what their statements use in turn. Nothing is followed beyond the `ends`."""
        reached, pending = set[str](), list(roots)
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                for each in self.providers_of(name) if name not in ends else ():
                    pending += self.uses_of(each).read if follows(each) else ()
        return reached

    def resolve(self, path: str, name: str, rest: str, visited: set[str] | None = None) -> Iterator[str]:
        """Yield what a name of a file stands for: itself, and what it was imported from, given its attributes."""
        visited = set() if visited is None else visited
        if f"{path}::{name}" in visited:
            return
        visited.add(f"{path}::{name}")
        self.list_statements(path)
        if name in self._providers[path]:
            yield f"{path}::{name}"
        if full := self.list_imports(path).get(name):
            yield from self._resolve_import(path, full + rest, visited)
        elif name not in self._providers[path]:
            for each in self._providers[path].get("*", ()):
                if isinstance(each.node, ast.ImportFrom):
                    yield from self._resolve_import(path, f"{imported_modules(each.node)[0]}.{name}{rest}", visited)

    def list_imports(self, path: str) -> dict[str, str]:
        """Map each name that a module imports at its top level to the full name of what it imports."""
        if path not in self._imports:
            self._imports[path] = imported_names(walk_scope(self._modules.read(path).tree.body))
        return self._imports[path]

    def _resolve_import(self, importer: str, full: str, visited: set[str]) -> Iterator[str]:
        """Yield what a dotted name stands for, by the longest start of it that is one of the project's modules."""
        level = len(full) - len(full.lstrip("."))
        parts = full[level:].split(".")
        for count in range(len(parts) - 1, -1 if level else 0, -1):
            module = full[:level] + ".".join(parts[:count])
            path = self._script if module == "__main__" else self._modules.resolve(module, importer)
            if path and self._modules.readable(path):
                rest = "".join(f".{part}" for part in parts[count + 1 :])
                yield from self.resolve(path, parts[count], rest, visited)
                return


def find_changed_object(node: ast.AST) -> ast.AST | None:
    """Return the expression whose object a node changes in place, if it does."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value if node.func.attr in (*_MUTATORS, "clear", "sort", "reverse") else None
    return None


def _list_statements(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    """Do as `list_nodes`, without the expressions."""
    found = list(nodes)
    for node in found:
        found += [each for each in list_children(node) if not isinstance(each, ast.expr)]
    return found


def _classify(node: ast.stmt, scalars: set[str]) -> Kind:
    """Return what a top-level statement defines. `scalars` holds the scalar constants that stand above it."""
    if isinstance(node, Function):
        return "function"
    if isinstance(node, ast.ClassDef):
        return "class"
    if is_main_guard(node) or not bound_names([node]):
        return "other"
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        if isinstance(node.value, ast.Lambda):
            return "function"
        if isinstance(node.value, ast.Call) and dotted_name(node.value.func).rpartition(".")[2] in _MAKE_TYPES:
            return "class"
        is_unpacked = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)
        values = node.value.elts if is_unpacked and isinstance(node.value, ast.Tuple) else [node.value]
        return "scalar" if all(_is_scalar(value, scalars) for value in values) else "variable"
    inner = list(walk_scope([node]))
    if any(isinstance(each, Definition) for each in inner):
        return "function"
    return "import" if any(isinstance(each, ast.Import | ast.ImportFrom) for each in inner) else "variable"


def _is_scalar(node: ast.AST, scalars: set[str]) -> bool:
    """Tell whether an expression is one number, string, path or range that depends on no data."""
    if isinstance(node, ast.BinOp):
        return _is_scalar(node.left, scalars) and _is_scalar(node.right, scalars)
    if isinstance(node, ast.UnaryOp):
        return _is_scalar(node.operand, scalars)
    if isinstance(node, ast.Call):
        called = dotted_name(node.func)
        is_pure = called in _MAKE_SCALARS or called.startswith(("math.", "os.path."))
        if isinstance(node.func, ast.Attribute) and node.func.attr in _PATH_MEMBERS:
            is_pure = is_pure or _is_scalar(node.func.value, scalars)
        return called == "len" or (is_pure and all(_is_scalar(each, scalars) for each in node.args))
    if isinstance(node, ast.Attribute) and node.attr in _PATH_MEMBERS:
        return _is_scalar(node.value, scalars)
    if isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") == "parents":
        return _is_scalar(node.value, scalars)
    name = dotted_name(node)
    is_library_constant = name.partition(".")[0] in ("math", "np", "numpy", "string", "sys") and name.count(".") == 1
    return (
        isinstance(node, ast.Constant) or name in (*scalars, "__file__") or (is_library_constant and name != "sys.argv")
    )
