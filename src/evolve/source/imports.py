"""Finds the Python files of a project that a script can reach, without running any."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from evolve.errors import InvalidConfigError
from evolve.source.decorators import Mark, find_marks
from evolve.source.document import Document, is_python
from evolve.source.names import imported_names
from evolve.source.target_file import parse_document

_MAY_HOLD_A_TARGET = re.compile(rb"^[ \t]*(?:from|import)\s[^\n]*\bevolve\b", re.MULTILINE)
_NAMES_A_MODULE = re.compile(r"\A([\w.:]+)\Z|\b(\w+)\.py\b|(?:\bimport|\bfrom|-m) ([\w.]+)")


@dataclass
class Module:
    """A parsed Python file of the project."""

    document: Document
    tree: ast.Module

    @property
    def path(self) -> str:
        """The file's path in the project."""
        return self.document.path

    @cached_property
    def marks(self) -> list[Mark]:
        """The uses of Evolve's decorators in the file."""
        content = self.document.content
        return list(find_marks(self.tree)) if b"evolve" in content or b"main_entrypoint" in content else []

    @cached_property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        """Every import statement, at any depth."""
        found: list[ast.Import | ast.ImportFrom] = []
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Import | ast.ImportFrom):
                found.append(node)
            pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        return found[::-1]

    @cached_property
    def imported(self) -> frozenset[str]:
        """The names that the file's imports bind."""
        return frozenset(imported_names(self.imports))

    def has(self, kind: str) -> bool:
        """Return whether the file uses this one of Evolve's decorators."""
        return any(mark.kind == kind for mark in self.marks)


class Modules:
    """Reads and resolves the modules of a project."""

    def __init__(
        self,
        read: Callable[[str], bytes],
        paths: Iterable[str],
        roots: Iterable[str],
        naming_evolve: Iterable[str] = (),
    ) -> None:
        """Index the project's `paths`, whose content `read` returns.

        `roots` lists the folders that Python imports from, likeliest first. Only the files in `naming_evolve` are
        searched for targets that no import leads to.
        """
        self._read_bytes = read
        self._roots = [PurePosixPath(root) for root in roots]
        self._known = set(filter(is_python, paths))
        self._naming_evolve = self._known.intersection(naming_evolve)
        self._read: dict[str, Module] = {}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name: dict[str, list[str]] = {}
        for path in self._known:
            by_name.setdefault(_strip_to_module(path).rpartition("/")[2], []).append(path)
        return by_name

    def read(self, path: str) -> Module:
        """Parse a file, once. Raises `InvalidConfigError` if it is not valid Python."""
        if path not in self._read:
            document = Document(path, self._read_bytes(path))
            self._read[path] = Module(document, parse_document(document))
        return self._read[path]

    def resolve(self, name: str, importer: str) -> str | None:
        """Return the file that `import name` loads in `importer`. Leading dots make the name relative."""
        bare = name.lstrip(".")
        relative, level = PurePosixPath(*bare.split(".")), len(name) - len(bare)
        here = PurePosixPath(importer).parents
        if not level and relative.parts[0] == "evolve":
            return None
        for root in list(here)[level - 1 : level] if level else self._roots:
            for path in (f"{root / relative}/__init__.py", f"{root / relative}.py"):
                if path in self._known:
                    return path
        return None if level else self._resolve_by_suffix(relative)

    def _resolve_by_suffix(self, relative: PurePosixPath) -> str | None:
        """Return the only file whose path ends with `relative`, if there is exactly one.

        An editable install or a change to `sys.path` can make an import root of any folder that is not a package.
        """
        found = []
        for path in self._by_name.get(relative.name, ()):
            parts = _to_module_path(path).parts
            root = PurePosixPath(*parts[: -len(relative.parts)])
            if parts[-len(relative.parts) :] == relative.parts and str(root / "__init__.py") not in self._known:
                found.append(path)
        return found[0] if len(found) == 1 else None

    def find_reachable(self, script: str, also: Iterable[str] = ()) -> list[Module]:
        """Return the script, the modules that it imports, and the modules with targets that it may load by name."""
        found = {script: self.read(script)}
        self._follow(found, [*self._resolve_imports(found[script]), *(path for path in also if path in self._known)])
        others = [module for module in self._find_modules_with_targets(found) if not module.has("main_entrypoint")]
        if others:
            words = {word for module in found.values() for word in _find_names_in_strings(module.tree)}
            named = [module for module in others if _to_module_path(module.path).name in words]
            alone = not named and not any(module.has("evolve") for module in found.values())
            beside = [module for module in others if PurePosixPath(script).parent in PurePosixPath(module.path).parents]
            self._follow(found, [module.path for module in (beside if alone else named)])
        return list(found.values())

    def _follow(self, found: dict[str, Module], pending: list[str]) -> None:
        """Add the `pending` files to `found`, with all that they import."""
        for path in pending:
            if path not in found and (module := self.readable(path)):
                found[path] = module
                pending += self._resolve_imports(module)

    def readable(self, path: str) -> Module | None:
        """Parse a file, or return `None` if it is broken. Running the original will show whether that matters."""
        try:
            return self.read(path)
        except InvalidConfigError:
            return None

    def _find_modules_with_targets(self, skipped: Iterable[str]) -> Iterator[Module]:
        for path in sorted(self._naming_evolve.difference(skipped)):
            if _MAY_HOLD_A_TARGET.search(self._read_bytes(path)):
                module = self.readable(path)
                if module and module.has("evolve"):
                    yield module

    def _resolve_imports(self, module: Module) -> Iterator[str]:
        for statement in module.imports:
            for name in imported_modules(statement):
                dots = name[: len(name) - len(name.lstrip("."))]
                parts = name.lstrip(".").split(".")
                for length in range(0 if dots else 1, len(parts) + 1):
                    if path := self.resolve(dots + ".".join(parts[:length]), module.path):
                        yield path

    def libraries(self, modules: Iterable[Module]) -> tuple[str, ...]:
        """Return what the modules import at their top level from outside the project."""
        own = {part for path in self._known for part in _strip_to_module(path).split("/")}
        names = (
            name
            for module in modules
            for statement in module.tree.body
            if isinstance(statement, ast.Import | ast.ImportFrom)
            for name in imported_modules(statement)
        )
        return tuple(dict.fromkeys(name for name in names if name.partition(".")[0] not in own | {"", "__future__"}))


def read_under(folder: Path, path: str) -> bytes:
    """Return the content of the file at `path` under `folder`."""
    return (folder / path).read_bytes()


def imported_modules(statement: ast.Import | ast.ImportFrom) -> list[str]:
    """Return the dotted names that an import may load. `from a import b` may load `a.b`."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    package = "." * statement.level + (statement.module or "")
    joint = "." if statement.module else ""
    return [package, *(package + joint + alias.name for alias in statement.names if alias.name != "*")]


def _to_module_path(path: str) -> PurePosixPath:
    return PurePosixPath(_strip_to_module(path))


def _strip_to_module(path: str) -> str:
    stem = path.rpartition(".")[0]
    return stem.rpartition("/")[0] if f"/{stem}".endswith("/__init__") else stem


def _find_names_in_strings(tree: ast.Module) -> Iterator[str]:
    """Yield the words in string literals that may name a module or script. Docstrings and goals are skipped."""
    nodes = list(ast.walk(tree))
    prose = {
        node.value
        for node in nodes
        if isinstance(node, ast.Expr) or (isinstance(node, ast.keyword) and node.arg == "goal")
    }
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose:
            for groups in _NAMES_A_MODULE.findall(node.value):
                yield from re.split(r"[.:]", "".join(groups))
