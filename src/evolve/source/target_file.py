"""Locates the targets in one file, and writes a program into it."""

import ast
import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile

from evolve.errors import InvalidConfigError
from evolve.program import Program, Target
from evolve.source.decorators import Spellings, find_marked_blocks
from evolve.source.dependencies import is_import, select_with_setup
from evolve.source.document import Document, Span
from evolve.source.names import (
    Definition,
    Function,
    bound_names,
    changed_names,
    declare_constant,
    find_definitions,
    free_names,
    imported_names,
    walk_scope,
)
from evolve.source.placement import Placement
from evolve.source.syntax import find_indent_unit, indentation, parse, parse_cached, source_of, span_of, stands_alone


class TargetFile:
    """One file of the project, with the places of its targets."""

    def __init__(self, document: Document, targets: Iterable[Target], *, also_used: Iterable[str] = ()) -> None:
        """Locate the targets. `also_used` has the names read by the modules that import `*` from this one."""
        self.document = document
        self.path = document.path
        self.keeps_descriptions = False
        """Set where a target's behaviour may not change, so that its docstring and annotations stay true."""
        self.off_limits: frozenset[str] = frozenset()
        """The names that only the holdout uses."""
        self.off_limits_elsewhere: Sequence[str] = ()
        """The names in other modules that only the holdout uses, as `module.name`."""
        self.scorers_data_elsewhere: Sequence[str] = ()
        """The variables of other modules that the scoring uses and the targets do not, in the same form."""
        self._also_used = frozenset(also_used)
        self._locate_helpers_once = lru_cache(maxsize=64)(self._locate_helpers)
        spans = {target: self._locate(target) for target in targets}
        self.spans = dict(sorted(spans.items(), key=lambda item: (item[1].start, -item[1].end)))
        self.targets = tuple(self.spans)
        self.originals = {target.id: document.text(span) for target, span in self.spans.items()}
        for outer, inner in pairwise(self.targets):
            if self.spans[inner].start < self.spans[outer].end:
                raise InvalidConfigError(
                    f"The target {inner.id} lies inside the target {outer.id}. Keep one of the two."
                )

    @cached_property
    def module(self) -> ast.Module:
        """The file's syntax tree."""
        return declare_constant(parse_document(self.document))

    @cached_property
    def definitions(self) -> dict[str, ast.stmt]:
        """The file's functions, classes and constants, by qualified name."""
        return index_definitions(self.module)

    @cached_property
    def spellings(self) -> Spellings:
        """The names that the file gives to Evolve's decorators."""
        return Spellings(self.module)

    @cached_property
    def unit(self) -> str:
        """One level of indentation, as the file has it."""
        return find_indent_unit(self.module.body, self.document.lines) or "    "

    @cached_property
    def defined(self) -> set[str]:
        """The names that the file binds at its top level."""
        return bound_names(self.module.body)

    @cached_property
    def statement_dumps(self) -> set[str]:
        """The syntax tree of each top-level statement, as text."""
        return set(self._dumps.values())

    def dump(self, statement: ast.stmt, lines: Sequence[str]) -> str:
        """Do as `ast.dump` for a statement with these lines. For the text of one of the file's own, it is looked up."""
        return self._dumps.get(source_of(statement, lines)) or ast.dump(statement)

    @cached_property
    def _dumps(self) -> dict[str, str]:
        return {source_of(node, self.document.lines): ast.dump(node) for node in self.module.body}

    @cached_property
    def reserved(self) -> set[str]:
        """The names that new code may not bind."""
        return self.defined | free_names(self.module.body) | self._also_used

    @cached_property
    def scorers_data(self) -> set[str]:
        """The top-level names that the file's other functions use, except tables that they fill for the targets."""
        in_targets = {word for text in self.originals.values() for word in re.findall(r"\w+", text)}
        functions = [node for node in self.module.body if isinstance(node, Definition)]
        bodies = [node.body for node in self.definitions.values() if isinstance(node, Function)]
        filled = {name for body in bodies for statement in body for name in changed_names(statement)}
        outside = {node.id for node in self._walk_outside_targets(functions) if isinstance(node, ast.Name)}
        return (self.defined & free_names(functions) & outside) - (in_targets & filled)

    @cached_property
    def words_outside(self) -> set[str]:
        """The words of the file outside its targets."""
        lines = (line for number, line in enumerate(self.document.lines, 1) if not self._is_in_a_target(number))
        return {word for line in lines for word in re.findall(r"\w+", line)}

    @cached_property
    def methods_outside(self) -> set[str]:
        """The names of the methods that are no part of a target."""
        members = (
            member for node in self.definitions.values() if isinstance(node, ast.ClassDef) for member in node.body
        )
        return {node.name for node in members if isinstance(node, Function) and not self._is_in_a_target(node.lineno)}

    @cached_property
    def imported(self) -> dict[str, str]:
        """The full name behind each name that the file imports at its top level."""
        return imported_names(walk_scope(self.module.body))

    @cached_property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        """The imports that have surely run by the first target."""
        first = self._find_insertion_line(self.targets[0])
        return [
            node for node in self.module.body if isinstance(node, ast.Import | ast.ImportFrom) and node.lineno <= first
        ]

    def is_class(self, name: str) -> bool:
        """Return whether the file defines a class with this qualified name."""
        return bool(name) and isinstance(self.definitions.get(name), ast.ClassDef)

    @cached_property
    def target_names(self) -> set[str]:
        """The top-level names that are targets, or have one inside."""
        return {target.name.partition("#")[0].partition(".")[0] for target in self.targets if target.kind != "text"}

    def locate_helpers(self, targets: Mapping[str, str], helpers: Sequence[str]) -> list[tuple[int, str]]:
        """Return each helper with its line: above the first target that needs it, but below what it is built from."""
        return self._locate_helpers_once(tuple(targets[target.id] for target in self.targets), tuple(helpers))

    def _locate_helpers(self, texts: tuple[str, ...], helpers: tuple[str, ...]) -> list[tuple[int, str]]:
        places: dict[str, int] = {}
        for target, text in zip(self.targets, texts, strict=True):
            if target.kind != "text":
                line = self._find_insertion_line(target)
                for helper in select_with_setup(helpers, free_names(parse_cached(text).body), helpers):
                    places.setdefault(helper, line)
        used = [helper for helper in helpers if helper in places]
        trees = [parse_cached(helper).body[0] for helper in used]
        return list(zip(self._placement.find_earliest_lines(trees, [places[each] for each in used]), used, strict=True))

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self.module.body, self.target_names)

    def render(self, program: Program, version: Document | None = None) -> bytes:
        """Return the whole file, with the program's code in it.

        `version` is used in place of the file. Each of its statements must be on the same lines as the file's.
        """
        document = version or self.document
        edits = self._place_helpers(program)
        for target, span in self.spans.items():
            if program.targets[target.id] != self.originals[target.id]:
                edits.append((span, program.targets[target.id]))
        return document.apply_edits(edits) if edits else document.content

    def segments(self, program: Program) -> list[tuple[str, bool]]:
        """Return the rendered text in pieces, each with whether it may change."""
        edits = self._place_helpers(program) + [
            (span, program.targets[target.id]) for target, span in self.spans.items()
        ]
        pieces, position = [], 0
        for span, text in sorted(edits, key=lambda edit: edit[0]):
            pieces += [(self.document.text(Span(position, span.start)), False), (text, True)]
            position = span.end
        return [*pieces, (self.document.text(Span(position, len(self.document.lines))), False)]

    def _walk_outside_targets(self, statements: Iterable[ast.stmt]) -> Iterator[ast.expr]:
        nodes = (node for statement in statements for node in ast.walk(statement))
        return (node for node in nodes if isinstance(node, ast.expr) and not self._is_in_a_target(node.lineno))

    def _is_in_a_target(self, line: int) -> bool:
        return any(span.start < line <= span.end for span in self.spans.values())

    def _place_helpers(self, program: Program) -> list[tuple[Span, str]]:
        """Return the edits that insert the program's imports, and each helper above the first target that needs it."""
        helpers = program.helpers.get(self.path)
        if not helpers:
            return []
        leading = list(takewhile(is_import, helpers))  # A later import relies on a statement before it.
        imports = "".join(leading)
        edits = []
        if imports:
            line = self.imports[-1].end_lineno if self.imports else None
            if line is None:
                line, imports = self._find_insertion_line(self.targets[0]), imports + "\n\n"
            edits.append((Span(line, line), imports))
        placed = self.locate_helpers(program.targets, helpers[len(leading) :])
        usual = {self._find_insertion_line(target) for target in self.targets}
        for line in sorted({line for line, _ in placed}):
            text = _join_helpers([helper for place, helper in placed if place == line])
            edits.append((Span(line, line), text if line in usual else f"\n\n{text.rstrip()}\n"))
        return edits

    def _find_insertion_line(self, target: Target) -> int:
        """Return the line above the top-level statement that contains the target, and above its comments."""
        lines, start, floor = self.document.lines, self.spans[target].start, 0
        for statement in self.module.body:
            span = span_of(statement, lines)
            if start < span.end:
                start = min(start, span.start)
                break
            floor = span.end
        if floor == 0:  # Comments that open a file may be its `#!` and coding lines.
            floor = next((number for number, line in enumerate(lines) if not line.startswith("#")), 0)
        while start > floor and lines[start - 1].startswith("#"):
            start -= 1
        return start

    def _locate(self, target: Target) -> Span:
        if target.kind == "text":
            blocks = find_blocks(self.document)
            span = blocks.get(target.name) if target.name else Span(0, len(self.document.lines))
            if span is None:
                raise InvalidConfigError(f"{self.path} has no marked {target.name}.")
            return span
        node = find_definition(self.path, self.definitions, target.name)
        if not stands_alone(node, self.document.lines):
            raise InvalidConfigError(f"{self.path} line {node.lineno}: give {target.name} a line of its own.")
        return span_of(node, self.document.lines)


def index_definitions(module: ast.Module) -> dict[str, ast.stmt]:
    """Return a module's definitions by qualified name. The second definition of a name is `name#2`."""
    found: dict[str, ast.stmt] = {}
    counts: Counter[str] = Counter()
    for name, node in find_definitions(module.body):
        counts[name] += 1
        found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = node
    return found


def resolve_numbered_name(found: Mapping[str, ast.stmt], name: str) -> str:
    """Return the definition that a user means by a plain name: the last one, or the getter of a property."""
    for known in (known for known in reversed(list(found)) if known.partition("#")[0] == name):
        roles = {getattr(each, "attr", "") for each in getattr(found[known], "decorator_list", ())}
        if roles.isdisjoint(("setter", "deleter")):
            return known
    return name


def find_definition(path: str, found: Mapping[str, ast.stmt], name: str) -> ast.stmt:
    """Return the definition of a name. Raises `InvalidConfigError`, with a suggestion, if there is none."""
    if name not in found:
        close = difflib.get_close_matches(name, found, 1) or [other for other in found if other.endswith(f".{name}")]
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InvalidConfigError(f"{path} defines no function, class or constant named {name}.{hint}")
    return found[name]


def parse_document(document: Document) -> ast.Module:
    """Parse a whole file. Raises `InvalidConfigError`, with the line, if it is not valid Python."""
    try:
        module = parse(text := document.text())
        if module.body and indentation(text):
            raise SyntaxError("unexpected indent", (document.path, module.body[0].lineno, 1, ""))
        return module
    except SyntaxError as error:
        raise InvalidConfigError(
            f"{document.path} line {error.lineno or 1} is not valid Python: {error.msg}."
        ) from error


def find_blocks(document: Document) -> dict[str, Span]:
    """Return a file's marked blocks, by the names that they have as targets."""
    try:
        return {f"block {number}": span for number, span in enumerate(find_marked_blocks(document.lines), 1)}
    except ValueError as error:
        raise InvalidConfigError(f"{document.path} {error}. Put the markers in pairs.") from error


def _join_helpers(helpers: Sequence[str]) -> str:
    """Join helpers with two blank lines after each, except between one-line statements."""
    one_line = [helper.count("\n") == 1 for helper in helpers] + [False]
    return "".join(helper if one_line[i] and one_line[i + 1] else helper + "\n\n" for i, helper in enumerate(helpers))
