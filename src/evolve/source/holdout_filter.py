"""Removes the holdout and what `hide` names from a project, before a model or an agent sees it."""

import ast
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from evolve.errors import InvalidConfigError
from evolve.source.capture import modules_of
from evolve.source.dependencies import Dependents, is_import
from evolve.source.document import Document, Span, is_python
from evolve.source.effects import describe_statement
from evolve.source.names import bound_by, bound_names, imported_names
from evolve.source.project import Project
from evolve.source.syntax import indentation, parse

_LITERAL = re.compile(r"""(?<=["'])[^"'\n]+(?=["'])""")
_KEY = re.compile(r"""["'][\w -]+["']\s*:|(?<=[\w\])])\[["'][\w -]+["']\]""")
_SLASH = re.compile(r"""["']\)?\s*/\s*[rf]?["']""")
_JOIN, _COMMA = re.compile(r"\b(?:join|joinpath|Path)\([^()]*\)"), re.compile(r"""["'],\s*[rf]?["']""")
_FIELD = re.compile(r"\{[^{}]*\}|%\d*[sd]")
_WILD = re.compile(r"[*?]|\[.*?\]")
_BY_EXTENSION, _BY_NAME = 1, 1000
_MIN_STEM_LENGTH = 3
"""The fewest literal characters with which a pattern identifies a name, unlike `*_*`."""
_WORD = re.compile(r"\w+")
_FOR_PYTHON = re.compile(r"#!|#.*coding[:=]")
_MIN_DISTINCTIVE_LINE = 12
"""The fewest characters with which a line is distinctive, unlike `else:`."""
_DATA = re.compile(
    r"(?!\.|(.*/)?(evolve|package|requirements)[^/]*$).*\."
    r"([ct]sv|jsonl?|txt|dat|bin|in|xml|ya?ml|xlsx?|np[yz]|parquet|arrow|feather|pkl|pickle|pt|h5|hdf5|mat|db|sqlite3?"
    r"|gz|zip|png|jpe?g|wav)"
)

_Pattern = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RestrictedProject(Project):
    """A project whose scorer is a secret, so that a model or an agent may read only some of its files."""

    readable: frozenset[str]
    prints_private_data: bool = False
    """Whether what the scorer prints may hold metrics that no model may see."""


class HoldoutFilter:
    """Gives a project's files without the holdout's code, its data, or lines that reveal them.

    The code that `hide` names is treated as the holdout's is.
    """

    def __init__(self, project: Project, held: Collection[Path] = ()) -> None:
        """Find what to hide. `held` lists more files that contain held-out data."""
        self.project = project
        snapshot = project.snapshot
        known = "".join([project.sources.original("").code, *(excerpt.text for excerpt in project.scoring)])
        hidden = "".join(excerpt.text for excerpt in project.hidden)
        self._names = project.hidden_names - set(_WORD.findall(known))
        lines = {line.strip() for line in hidden.split("\n")} - {line.strip() for line in known.split("\n")}
        self._lines = {line for line in lines if len(line) >= _MIN_DISTINCTIVE_LINE}
        self._code = {project.command.script, *project.sources.files, *(excerpt.path for excerpt in project.scoring)}
        self.withheld = {
            *project.hidden_files,
            *(path.relative_to(snapshot.root).as_posix() for path in held if path.is_relative_to(snapshot.root)),
            *(self._find_holdout_files(hidden, known) if hidden else ()),
        }
        """The `held` and hidden files, and those that only hidden code names. The snapshot lacks `holdout_paths`."""
        if isinstance(project, RestrictedProject):
            self.withheld |= {*snapshot.hashes, *snapshot.linked} - project.readable
        self.altered = {*(excerpt.path for excerpt in project.hidden), *filter(is_python, self._code if hidden else ())}
        """The files that a part may be cut from."""
        self.altered -= self.withheld
        self.paths = sorted(snapshot.hashes.keys() - self.withheld)
        """The files that may be read."""

    def list_visible_data(self) -> list[str]:
        """Return the data files that are not withheld. The holdout may still read one, by a name that it computes."""
        return sorted(
            filter(_DATA.fullmatch, {*self.paths, *self.project.snapshot.linked} - self.withheld - self._code)
        )

    def document(self, path: str) -> Document:
        """Return one of `paths` as it may be shown: without the holdout, and with credentials masked."""
        return Document(path, self.project.sources.credentials.mask_file(self.without_holdout(path).content, path))

    def without_holdout(self, path: str) -> Document:
        """Return one of `paths` without the holdout's statements and comments. What is left is still valid Python."""
        document = Document(path, self.project.snapshot.read(path))
        if not (cuts := dict(self._find_cuts(document))):
            return document
        words = set(_WORD.findall(document.decode(document.apply_edits(cuts.items()))))
        edits = ((span, text or _keep_used_imports(document.text(span), words)) for span, text in cuts.items())
        return Document(path, document.apply_edits(edits))

    def list_altered_statements(self) -> list[str]:
        """Return a few words for each statement of the targets' files that is shown with a part cut out."""
        return [
            describe_statement(node)
            for path, file in self.project.sources.files.items()
            if path in self.altered
            for node in parse(self.without_holdout(path).text()).body
            if ast.dump(node) not in file.statement_dumps
        ]

    def lines(self, path: str) -> Iterator[tuple[int, str]]:
        """Yield the lines of one of `paths` that may be shown, numbered from 1. A binary file has none."""
        try:
            document = Document(path, self.project.snapshot.read(path))
        except InvalidConfigError:
            return
        shown = dict(enumerate(document.lines))
        for span, text in self._find_cuts(document):
            shown |= {**dict.fromkeys(range(span.start, span.end), ""), span.start: text}
        lines = [(index + 1, line) for index, text in shown.items() for line in text.split("\n")[:-1]]
        lines = [(number, line) for number, line in lines if not self._reveals_holdout(line)]
        masked = self.project.sources.credentials.mask("\n".join(line for _, line in lines), path)
        yield from zip((number for number, _ in lines), masked.split("\n"), strict=False)

    def may_contain(self, path: str, wanted: str) -> bool:
        """Return whether one of `paths` may contain some text, ignoring case. This is much quicker than `lines`."""
        content = self.project.snapshot.read(path)
        return path in self.altered or not wanted.isascii() or wanted.lower().encode() in content.lower()

    def over(self, text: str) -> str:
        """Return any text without the lines that quote the holdout or name what only it uses."""
        return "\n".join(line for line in text.split("\n") if not self._reveals_holdout(line))

    def _reveals_holdout(self, line: str) -> bool:
        return line.strip() in self._lines or bool(self._names and not self._names.isdisjoint(_WORD.findall(line)))

    def _find_holdout_files(self, hidden: str, known: str) -> set[str]:
        """Return the files that the `hidden` code names more exactly than the `known` code does."""
        snapshot, command = self.project.snapshot, self.project.command
        given = [argument.rpartition("=")[2] for argument in command.arguments]
        folders = [str(folder) for path in self._code for folder in PurePosixPath(path).parents]
        holdouts, others = _PathMentions(hidden), _PathMentions(known, [*given, *folders])
        named = {
            path
            for path in {*snapshot.hashes, *snapshot.linked} - self._code
            if holdouts.names_more_exactly(others, path)
        }
        if any(map(is_python, named)):
            modules = modules_of(snapshot, command)
            named -= {module.path for module in modules.find_reachable(command.script, self._code)}
        return named

    def _find_cuts(self, document: Document) -> Iterator[tuple[Span, str]]:
        """Yield the lines of the holdout and of the code that depends on it, each with the text to replace them."""
        if document.path not in self.altered:
            return
        cuts = dict(self._find_holdout_statements(document))
        yield from cuts.items()
        cut = {index for span in cuts for index in range(span.start, span.end)}
        body = parse(document.text()).body
        lost = [node for node in body if node.lineno - 1 in cut]
        known = set(_WORD.findall("".join([*cuts.values(), *(excerpt.text for excerpt in self.project.scoring)])))
        imported = imported_names(lost).keys() - self.project.hidden_names
        gone = bound_names(lost) - imported - (known - self.project.hidden_names)
        file = self.project.sources.files.get(document.path)
        taken = [*cuts, *(file.spans.values() if file else ())]
        dependents = Dependents(lines=document.lines, elsewhere=self._names, entry_point=self.project.entry_point)
        for span, text in dependents.among([node for node in body if node not in lost], gone):
            if not any(span.start < other.end and other.start < span.end for other in taken):
                yield span, text

    def _find_holdout_statements(self, document: Document) -> Iterator[tuple[Span, str]]:
        """Yield the lines of the holdout's own statements and comments, each with the text to replace them."""
        hidden = [excerpt for excerpt in self.project.hidden if excerpt.path == document.path]
        if not hidden:
            return
        comments, end = self._find_removable_comments(document), 0
        for excerpt in sorted(hidden, key=lambda each: (each.line, -len(each.text))):
            start, stop = max(end, excerpt.line), excerpt.line + excerpt.text.count("\n")
            if start < stop:
                comments -= set(range(start, stop))
                indent, end = indentation(excerpt.text), stop
                place = (excerpt.path, excerpt.line)
                rest = "".join(each.text for each in self.project.scoring[::-1] if (each.path, each.line) == place)
                yield Span(start, stop), f"{indent}pass\n" if indent else rest  # It may be all that its block holds.
                while (start := start - 1) in comments:
                    comments.remove(start)
                    yield Span(start, start + 1), ""
        yield from ((Span(index, index + 1), "") for index in comments if self._reveals_holdout(document.lines[index]))

    def _find_removable_comments(self, document: Document) -> set[int]:
        """Return the lines that are only a comment, and that neither Python nor a target depends on."""
        tokens = tokenize.generate_tokens(iter(document.lines).__next__)
        found = {token.start[0] - 1 for token in tokens if token.type == tokenize.COMMENT}
        file = self.project.sources.files.get(document.path)
        for target, span in file.spans.items() if file else ():
            marker = int(target.kind == "text")
            found -= set(range(span.start - marker, span.end + marker))
        found -= {index for index, line in enumerate(document.lines[:2]) if _FOR_PYTHON.match(line)}
        return {index for index in found if document.lines[index].lstrip().startswith("#")}


def _keep_used_imports(statement: str, words: set[str]) -> str:
    """Return the part of a hidden import that the visible code still uses, given that code's `words`.

    A line such as `from evolve import evolve, holdout` is hidden as a whole, but the script needs a part of it.
    """
    node = parse(statement).body[0] if is_import(statement) else None
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return ""
    node.names = [alias for alias in node.names if bound_by(alias) in words]
    return f"{ast.unparse(node)}\n" if node.names else ""


class _PathMentions:
    """The paths and path patterns that the string literals of some code may name."""

    def __init__(self, code: str, paths: Iterable[str] = ()) -> None:
        """Collect the patterns in `code`. Each of `paths` counts as one more literal."""
        self._by_name: dict[str, set[_Pattern]] = {}
        self._wild: set[_Pattern] = set()
        for pattern in (
            pattern for literal in (*_find_literals(code), *paths) for pattern in _split_into_patterns(literal)
        ):
            self._by_name.setdefault(pattern[-1], set()).add(pattern)
            if _WILD.search(pattern[-1]):
                self._wild.add(pattern)

    def names_more_exactly(self, others: "_PathMentions", path: str) -> bool:
        """Return whether this code names the file, or a folder above it, more exactly than the other code does."""
        if not any(own := self.rate_exactness(path)):
            return False
        pairs = list(zip(own, others.rate_exactness(path), strict=True))
        advantage = max((ours for ours, theirs in pairs if ours > theirs), default=0)
        return advantage > _BY_EXTENSION or (
            advantage == _BY_EXTENSION and all(ours >= theirs for ours, theirs in pairs)
        )

    def rate_exactness(self, path: str) -> list[int]:
        """Return how exactly this code names each part of the path. Zero means not at all."""
        names = path.split("/")
        best = [0] * len(names)
        for end, name in enumerate(names):
            for pattern in self._wild.union(*(self._by_name.get(each, ()) for each in _list_spellings(name))):
                fits = {
                    at: _rate_match(part, names[at])
                    for at, part in zip(range(end, -1, -1), pattern[::-1], strict=False)
                }
                if min(fits.values()) >= 0:
                    best = [max(known, fits.get(at, 0)) for at, known in enumerate(best)]
        return best


def _find_literals(code: str) -> list[str]:
    """Return the string literals in code, without plain dict keys. The parts of a joined path become one literal."""
    joined = _JOIN.sub(lambda call: _COMMA.sub("/", call[0]), _KEY.sub("", code))
    return _LITERAL.findall(_SLASH.sub("/", joined))


def _split_into_patterns(literal: str) -> Iterator[_Pattern]:
    for piece in literal.split("**"):
        if parts := tuple(part for part in re.split(r"[/\\]", _FIELD.sub("*", piece)) if part.strip(".")):
            yield parts


def _list_spellings(name: str) -> set[str]:
    """Return a file's name with and without its extensions."""
    return {name, name.partition(".")[0], name.rpartition(".")[0]}


def _rate_match(part: str, name: str) -> int:
    """Return how much of `name` the pattern `part` spells out, or -1 if it does not match."""
    if part in _list_spellings(name):
        return _BY_NAME
    if not fnmatchcase(name, part):
        return -1
    stem, _, extension = _WILD.sub("", part).partition(".")
    if len(stem) >= _MIN_STEM_LENGTH:
        return len(stem + extension)
    return _BY_EXTENSION if extension else 0
