"""Evolve's decorators and block markers, as they appear in source."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from evolve.source.document import Span
from evolve.source.names import Definition, bound_names, dotted_name, find_definitions, imported_names

DECORATORS = ("evolve", "main_entrypoint", "check", "holdout")
_UNMISTAKABLE = DECORATORS[:2]
BLOCK_START, BLOCK_END = "EVOLVE-BLOCK-START", "EVOLVE-BLOCK-END"


@dataclass(frozen=True)
class Mark:
    """One use of one of `DECORATORS`."""

    kind: str
    name: str
    """The qualified name of what it decorates."""
    node: Definition
    decorator: ast.expr


class Spellings:
    """Recognizes Evolve's decorators under the names that one module gives them."""

    def __init__(self, module: ast.Module) -> None:
        nodes = [
            node
            for node in ast.walk(module)
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)
        ]
        # `from package import evolve` is taken for a re-export, since only a decorator's name is ever looked up.
        self._full: dict[str, str] = {}
        for node in sorted(nodes, key=lambda node: node.lineno):
            if isinstance(node, ast.ImportFrom) and node.module == "evolve" and node.names[0].name == "*":
                self._full.update({name: f"evolve.{name}" for name in DECORATORS})
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                if node.value and (full := self._resolve(node.value)):
                    self._full.update(dict.fromkeys(bound_names([node]), full))
            else:
                self._full.update(_select_evolve_imports(imported_names([node])))

    def kind(self, decorator: ast.expr) -> str | None:
        """Return which of `DECORATORS` this is, or `None` for any other decorator."""
        owner, _, name = self._resolve(decorator).rpartition(".")
        return name if owner and name in DECORATORS else None

    def _resolve(self, node: ast.expr) -> str:
        """Return the full name in Evolve that an expression refers to, or an empty string."""
        if isinstance(node, ast.Call):
            return self._resolve(node.func)
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            return owner and f"{owner}.{node.attr}"
        return self._full.get(dotted_name(node), "")


def _select_evolve_imports(imported: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for name, full in imported.items():
        package, _, last = full.rpartition(".")
        if full.partition(".")[0] == "evolve":
            found[name] = full
        elif last in _UNMISTAKABLE and package:
            found[name] = f"evolve.{last}"
    return found


def find_marks(module: ast.Module) -> Iterator[Mark]:
    """Yield each use of one of Evolve's decorators in a module."""
    spellings = Spellings(module)
    for name, node in find_definitions(module.body):
        if isinstance(node, Definition):
            for decorator in node.decorator_list:
                if kind := spellings.kind(decorator):
                    yield Mark(kind, name, node, decorator)


def find_marked_blocks(lines: Sequence[str]) -> list[Span]:
    """Return the lines between each pair of block markers. Raises `ValueError` if the markers do not pair up."""
    blocks, start = [], None
    for number, line in enumerate(lines):
        opens, closes = BLOCK_START in line, BLOCK_END in line
        if opens == closes:  # A line with both is a remark about them.
            continue
        if opens and start is None:
            start = number + 1
        elif closes and start is not None:
            blocks.append(Span(start, number))
            start = None
        else:
            problem = f"{BLOCK_START} inside a block" if opens else f"{BLOCK_END} with no {BLOCK_START} before it"
            raise ValueError(f"line {number + 1}: {problem}")
    if start is not None:
        raise ValueError(f"line {start}: {BLOCK_START} with no {BLOCK_END} after it")
    return blocks
