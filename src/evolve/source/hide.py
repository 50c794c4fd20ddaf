"""Applies the `hide` setting, which keeps names and files of the scoring code out of prompts."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from evolve.errors import InvalidConfigError
from evolve.masking import HIDDEN
from evolve.source.capture import modules_of
from evolve.source.document import Document, Span, is_python
from evolve.source.imports import Modules
from evolve.source.names import bound_names, changed_names, is_main_guard
from evolve.source.project import Excerpt, Project, is_generated
from evolve.source.scoring_code import Place, UsageTracer, excerpt_file, list_target_places
from evolve.source.syntax import span_of
from evolve.toml_files import suggest_name

_MIN_DISTINCTIVE_LINE = 12
_MAX_QUOTED_FILE_BYTES = 1 << 18
"""A larger file is data, which no traceback quotes."""
_QUOTED_LINE = re.compile(r"^([ |>]+|\s*\d+ \|\s*)(\S.*?)[ \t]*$", re.MULTILINE)
_CARETS = re.compile(rf"(?<={re.escape(HIDDEN)})\n[ |]*[~^]+$", re.MULTILINE)


def hide_code(project: Project, entries: Sequence[str]) -> Project:
    """Return the project without these parts of its scoring code, and without what only they use.

    An entry is a top-level name, `path::name`, a file or a folder. Paths are relative to the project.

    Raises:
        InvalidConfigError: If an entry matches nothing, or names a target.
    """
    if not entries:
        return project
    snapshot, sources = project.snapshot, project.sources
    modules = modules_of(snapshot, project.command)
    files = {path for entry in entries for path in _match_files(project, entry)}
    also = [project.scorer_file, *sources.files, *(each.path for each in project.scoring), *sorted(files)]
    also += [entry.partition("::")[0] for entry in entries]
    statements = {
        (module.path, node.lineno, node.col_offset): node
        for module in modules.find_reachable(project.command.script, also)
        if not is_generated(module.path)
        for node in module.tree.body
    }
    targets = set(list_target_places(modules, sources))
    named = {place[:2] for place in statements if place[0] in files} - _follow(modules, targets)
    for entry in entries:
        named |= _match_name(project, entry, statements.items(), targets)
    reached = _follow(modules, named)
    shown = {place[:2] for place in statements if any(_covers(each, *place[:2]) for each in project.scoring)}
    places = named | (reached - _follow(modules, (shown - reached) | targets, skipped=named))
    hidden = [
        (place[0], node)
        for place, node in statements.items()
        if place[:2] in places and not isinstance(node, ast.Import | ast.ImportFrom)
    ]
    excerpts = [_quote(modules.read(path).document, node) for path, node in hidden]
    names = bound_names(node for _, node in hidden if not is_main_guard(node))
    withheld = frozenset(files - sources.files.keys())
    return replace(
        project,
        scoring=list(_list_shown(project, excerpts, withheld)),
        hidden=(*project.hidden, *excerpts),
        hidden_names=project.hidden_names | names,
        hidden_files=withheld,
        hide=tuple(entries),
    )


def _match_files(project: Project, entry: str) -> list[str]:
    """Return the file that an entry names, or the files in the folder that it names."""
    snapshot = project.snapshot
    paths = (*snapshot.hashes, *snapshot.linked, *snapshot.held)
    found = [path for path in paths if PurePosixPath(path).is_relative_to(entry) and not is_generated(path)]
    for path in found:
        if (file := project.sources.files.get(path)) and not (is_python(path) and file.targets[0].name):
            raise InvalidConfigError(
                f"`hide` names {path}, which the model has to change. Move the scoring code to a file of its own."
            )
    return found


def _match_name(
    project: Project, entry: str, statements: Iterable[tuple[tuple[str, int, int], ast.stmt]], targets: set[Place]
) -> set[Place]:
    """Return the statements that define or fill a name. A folder may have the same name, and both are hidden."""
    file, _, name = entry.rpartition("::")
    found, known = set(), set()
    for (path, line, _), node in statements:
        if file in ("", path) and not (is_main_guard(node) or isinstance(node, ast.Import | ast.ImportFrom)):
            known |= (bound := bound_names([node]))
            if name in bound and (path, line) in targets:
                raise InvalidConfigError(f"`hide` names {entry}, which the model has to change. Take it out of `hide`.")
            if name in bound | changed_names(node) and (path, line) not in targets:
                found.add((path, line))
    if name not in known and not _match_files(project, entry):
        suggestion = suggest_name(name, [*sorted(known), *project.snapshot.hashes])
        raise InvalidConfigError(
            f"`hide` names {entry}, which is neither a file of the project nor a top-level name of its scoring code.\n"
            + (suggestion or "Name a function, a class, a variable, a file or a folder.")
        )
    return found if name in known else set()


def _follow(modules: Modules, places: set[Place], skipped: Iterable[Place] = ()) -> set[Place]:
    """Return these statements and all that they use, without going through the `skipped` ones."""
    used = UsageTracer(modules, {}).follow(sorted(places), skipped=set(skipped))
    return {(path, node.lineno) for node, path in used.items()}


def _quote(document: Document, node: ast.stmt) -> Excerpt:
    span = span_of(node, document.lines)
    return Excerpt(document.path, span.start, document.text(span))


def _span_of(excerpt: Excerpt) -> Span:
    return Span(excerpt.line, excerpt.line + excerpt.text.count("\n"))


def _covers(excerpt: Excerpt, path: str, line: int) -> bool:
    return excerpt.path == path and (excerpt.is_whole_file or excerpt.line < line <= _span_of(excerpt).end)


def _list_shown(project: Project, hidden: Sequence[Excerpt], files: frozenset[str]) -> Iterator[Excerpt]:
    """Yield the scoring code without the hidden statements and files."""
    for excerpt in project.scoring:
        cuts = [_span_of(each) for each in hidden if each.path == excerpt.path]
        if excerpt.path in files:
            continue
        if excerpt.is_whole_file and cuts:
            yield from filter(None, [excerpt_file(project.snapshot, project.sources, excerpt.path, cuts)])
        elif not any(cut.start <= excerpt.line < cut.end for cut in cuts):
            yield excerpt


class QuoteFilter:
    """Replaces the lines of hidden code that a traceback, a test runner or a compiler quotes."""

    def __init__(self, project: Project) -> None:
        texts = [excerpt.text for excerpt in project.hidden]
        for path in project.hidden_files & project.snapshot.hashes.keys():
            if len(content := project.snapshot.read(path)) <= _MAX_QUOTED_FILE_BYTES:
                with suppress(InvalidConfigError):  # A binary file has no lines.
                    texts.append(Document(path, content).text())
        shown = [project.sources.original("").code, *(excerpt.text for excerpt in project.scoring)]
        self._lines = _split_lines(texts) - _split_lines(shown)
        self._distinctive = sorted((line for line in self._lines if len(line) >= _MIN_DISTINCTIVE_LINE), key=len)[::-1]

    def __call__(self, text: str) -> str:
        """Return the text with `[hidden]` in place of each such line."""
        text = _QUOTED_LINE.sub(lambda line: line[1] + HIDDEN if line[2] in self._lines else line[0], text)
        for line in self._distinctive if text else ():  # A traceback may have passed through `repr`.
            text = text.replace(line, HIDDEN)
        return _CARETS.sub("", text)


def _split_lines(texts: Iterable[str]) -> set[str]:
    return {line.strip() for text in texts for line in text.split("\n")}
