"""Finds the code that shows how the targets are scored, and the code that only the holdout uses."""

import ast
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from evolve.errors import InvalidConfigError
from evolve.source.document import Document, Span
from evolve.source.imports import Module, Modules, imported_modules
from evolve.source.keywords import Decoration
from evolve.source.names import (
    bound_names,
    changed_names,
    dotted_name,
    free_names,
    imported_names,
    is_main_guard,
    walk_scope,
)
from evolve.source.project import Excerpt, Sources
from evolve.source.snapshot import Snapshot
from evolve.source.syntax import decorator_span, indentation, parse, span_of

_MAX_EXCERPTS, _MAX_FOLLOWED = 200, 5000

Place = tuple[str, int]
"""A file, and a line of it counted from 1."""
_Statement = tuple[str, ast.stmt]
_Providers = dict[str, dict[str, list[ast.stmt]]]
"""By path and name, the top-level statements that bind or change it."""


@dataclass(frozen=True)
class Scoring:
    """The scoring code of a project, divided into what a model may see and what it may not."""

    shown: tuple[Excerpt, ...]
    """The entry point and the checks, then the top-level statements that they and the targets use, nearest first.

    One that starts on the line of a hidden one is the part of that line which the scoring needs.
    """
    hidden: tuple[Excerpt, ...]
    """The holdout, and the statements that define names which only it uses."""
    hidden_names: Mapping[str, frozenset[str]]
    """Those names, by path."""
    data: Mapping[str, frozenset[str]]
    """The variables that the scoring uses and the targets do not, by path."""


def find_scoring_code(modules: Modules, sources: Sources, found: Sequence[Decoration], benchmark: str = "") -> Scoring:
    """Follow the names that the entry point, checks, targets and holdout use, and return the statements reached.

    All of the Python file `benchmark` counts as the entry point.
    """

    def places(*kinds: str) -> list[Place]:
        return [(each.path, each.mark.node.lineno) for kind in kinds for each in found if each.mark.kind == kind]

    targets = list_target_places(modules, sources)
    providers: _Providers = {}
    search = UsageTracer(modules, providers)
    holdout = UsageTracer(modules, providers)
    own = UsageTracer(modules, providers)
    started = [(benchmark, node.lineno) for node in modules.read(benchmark).tree.body] if benchmark else []
    used = search.follow(places("main_entrypoint", "check") + started + targets)
    held = holdout.follow(places("holdout"))
    own.follow(targets)
    data: dict[str, frozenset[str]] = {}
    for node, path in used.items():
        if isinstance(node, ast.Assign | ast.AnnAssign):
            data[path] = data.get(path, frozenset()) | {n for n in bound_names([node]) if (path, n) not in own.names}
    names: dict[str, frozenset[str]] = {}
    for path, name in holdout.names - search.names:
        names[path] = names.get(path, frozenset()) | {name}
    for each in found:
        if each.mark.kind == "holdout":
            names[each.path] = names.get(each.path, frozenset()) | {each.mark.name}
    hidden = {
        node: path
        for node, path in held.items()
        if bound_names([node]) & names.get(path, frozenset()) or (node not in used and changed_names(node))
    }
    # A holdout may stand inside a function or a class that is shown.
    hidden |= {each.mark.node: each.path for each in found if each.mark.kind == "holdout"}
    shared = {(path, node.lineno) for node, path in hidden.items()}
    excerpts = (
        _excerpt_visible_part(path, node, names.get(path, ()), is_mixed=node in hidden)
        if (path, node.lineno) in shared
        else _make_excerpt(modules.read(path), node, sources)
        for node, path in list(used.items())[:_MAX_EXCERPTS]
    )
    spans = (
        (modules.read(path).document, span_of(node, modules.read(path).document.lines)) for node, path in hidden.items()
    )
    return Scoring(
        shown=(*dict.fromkeys(filter(None, excerpts)), *_excerpt_around_blocks(sources)),
        hidden=tuple(Excerpt(document.path, span.start, document.text(span)) for document, span in spans),
        hidden_names={path: kept - modules.read(path).imported for path, kept in names.items()},
        data=data,
    )


def list_target_places(modules: Modules, sources: Sources) -> list[Place]:
    """Return the top-level statements that hold a target, or that a marked block holds."""
    return [
        (file.path, node.lineno)
        for file in sources.files.values()
        if file.document.is_python
        for node in modules.read(file.path).tree.body
        if any(node.lineno <= span.end and span.start < (node.end_lineno or 0) for span in file.spans.values())
    ]


def excerpt_file(snapshot: Snapshot, sources: Sources, path: str, cuts: Sequence[Span] = ()) -> Excerpt | None:
    """Return a whole file with a comment in place of each target, or `None` if it is all target or is not text.

    The `cuts` are left out, each with the comments directly above it.
    """
    try:
        document = Document(path, snapshot.read(path))
    except InvalidConfigError:
        return None
    shown, file = dict(enumerate(document.lines)), sources.files.get(path)
    for cut in cuts:
        start = cut.start
        while start and document.lines[start - 1].startswith("#"):
            start -= 1
        _replace_lines(shown, Span(start, cut.end), "")
    for target, hole in file.spans.items() if file else ():
        if not target.name:
            return None
        _replace_lines(shown, hole, f"{indentation(document.text(hole))}...  # {target.name} stands here\n")
    return Excerpt(path, 0, "".join(shown.values()), is_whole_file=True)


def _excerpt_around_blocks(sources: Sources) -> Iterator[Excerpt]:
    """Yield the text around the marked blocks of each file that is not Python."""
    for file in sources.files.values():
        if not file.document.is_python and file.targets[0].name:
            shown = dict(enumerate(file.document.lines))
            for target, span in file.spans.items():
                _replace_lines(shown, Span(span.start - 1, span.end + 1), f"... {target.name} stands here ...\n")
            yield Excerpt(file.path, 0, "".join(shown.values()))


class UsageTracer:
    """Follows names from statement to statement, across the project's modules."""

    def __init__(self, modules: Modules, providers: _Providers) -> None:
        """Start a trace. Tracers that share `providers` return the same node objects, so results can be compared."""
        self._modules, self._providers = modules, providers
        self.names: set[tuple[str, str]] = set()
        """The top-level names that have been looked up, each with its file."""

    def follow(self, places: Sequence[Place], skipped: Collection[Place] = ()) -> dict[ast.stmt, str]:
        """Return the top-level statements at these lines and all that they use, each with its file.

        The trace stops at a statement that starts at one of the `skipped` places.
        """
        pending = deque(
            (path, node)
            for path, line in places
            for node in self._modules.read(path).tree.body
            if node.lineno <= line <= (node.end_lineno or 0)
        )
        seen: dict[ast.stmt, str] = {}
        while pending and len(seen) < _MAX_FOLLOWED:
            path, node = pending.popleft()
            if node not in seen and (path, node.lineno) not in skipped:
                seen[node] = path
                pending += self._find_used_statements(path, node)
        return seen

    def _find_used_statements(self, path: str, node: ast.stmt) -> Iterator[_Statement]:
        # A decorator's keywords are settings, which a prompt has no use for.
        marks = [mark.decorator for mark in self._modules.read(path).marks]
        parts = [child for child in ast.iter_child_nodes(node) if child not in marks]
        names = free_names([node]) & {
            inner.id for part in parts for inner in ast.walk(part) if isinstance(inner, ast.Name)
        }
        local_imports = imported_names(ast.walk(node))
        for inner in (inner for part in parts for inner in ast.walk(part)):
            head, dot, rest = dotted_name(inner).partition(".")
            if head in local_imports:
                yield from self._follow_import(path, local_imports[head] + dot + rest, set())
            elif head in names:
                yield from self._find_providers(path, head, dot + rest, set())

    def _find_providers(self, path: str, name: str, rest: str, visited: set[tuple[str, str]]) -> Iterator[_Statement]:
        """Yield the statements that bind or change `name` in a file. `rest` is what follows it, such as `.a.b`."""
        if (path, name) in visited:
            return
        visited.add((path, name))
        providers = self._index_providers(path)
        for node in providers.get(name, ()):
            self.names.add((path, name))
            yield path, node
            if full := imported_names(walk_scope([node])).get(name):
                yield from self._follow_import(path, full + rest, visited)
        for node in providers.get("*", ()) if name not in providers else ():
            if isinstance(node, ast.ImportFrom):
                yield from self._follow_import(path, f"{imported_modules(node)[0]}.{name}{rest}", visited)

    def _follow_import(self, importer: str, full: str, visited: set[tuple[str, str]]) -> Iterator[_Statement]:
        module, dot, name = full.rpartition(".")
        path = self._modules.resolve(module if module.strip(".") else module + dot, importer) if dot else None
        if path and self._modules.readable(path):
            yield from self._find_providers(path, name, "", visited)

    def _index_providers(self, path: str) -> dict[str, list[ast.stmt]]:
        if path not in self._providers:
            providers = self._providers.setdefault(path, {})
            for node in (part for whole in self._modules.read(path).tree.body for part in _split_assignment(whole)):
                if not is_main_guard(node):
                    for name in bound_names([node]) | changed_names(node):
                        providers.setdefault(name, []).append(node)
        return self._providers[path]


def _split_assignment(node: ast.stmt) -> list[ast.stmt]:
    """Split `a, b = 1, 2` or `a = b = 1` into two statements on the same lines, since the holdout may own only one."""
    if not isinstance(node, ast.Assign):
        return [node]
    pairs = [pair for target in node.targets for pair in _pair_targets_with_values(target, node.value)]
    return [ast.copy_location(ast.Assign([name], value), node) for name, value in pairs] if pairs[1:] else [node]


def _pair_targets_with_values(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
        is_starred = any(isinstance(each, ast.Starred) for each in (*target.elts, *value.elts))
        if len(target.elts) == len(value.elts) and not is_starred:
            return [
                pair for both in zip(target.elts, value.elts, strict=True) for pair in _pair_targets_with_values(*both)
            ]
    return [(target, value)]


def _excerpt_visible_part(path: str, node: ast.stmt, hidden: Collection[str], *, is_mixed: bool) -> Excerpt | None:
    """Return the part of a line that the scoring needs, when the holdout uses another part.

    For `TRAIN, TEST = split(ALL)` that is `TRAIN, _ = split(ALL)`. Return `None` if the line may spell out data.
    """
    if is_mixed and not (isinstance(node, ast.Assign) and not any(map(_is_data, ast.walk(node.value)))):
        return None
    part = parse(ast.unparse(node))
    for name in ast.walk(part) if is_mixed else ():
        if isinstance(name, ast.Name) and name.id in hidden:
            name.id = "_"
    return Excerpt(path, node.lineno - 1, f"{ast.unparse(part)}\n")


def _is_data(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return is_text or isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict)


def _make_excerpt(module: Module, node: ast.stmt, sources: Sources) -> Excerpt | None:
    """Return a statement without Evolve's decorators, and with a comment in place of each target."""
    lines, span = module.document.lines, span_of(node, module.document.lines)
    shown = dict(enumerate(lines[span.start : span.end], span.start))
    file = sources.files.get(module.path)
    for target, hole in file.spans.items() if file else ():
        if hole.start <= span.start and span.end <= hole.end:
            return None
        if (
            hole.start < span.end and span.start < hole.end
        ):  # A block's last lines may be blank, and so in no statement.
            part = Span(max(hole.start, span.start), min(hole.end, span.end))
            _replace_lines(shown, part, f"{indentation(module.document.text(hole))}...  # {target.name} stands here\n")
    for mark in module.marks:
        if mark.kind == "holdout" and span.start < mark.node.lineno <= span.end:
            _replace_lines(shown, span_of(mark.node, lines), "")
        if mark.node is node:
            _replace_lines(shown, decorator_span(mark.decorator, lines), "")
    return Excerpt(module.path, span.start, "".join(shown.values()))


def _replace_lines(shown: dict[int, str], span: Span, remark: str) -> None:
    shown.update(dict.fromkeys(range(span.start, span.end), ""))
    shown[span.start] = remark
