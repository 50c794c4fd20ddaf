"""Removes the holdout from a project, before a model or an agent sees it."""

import ast
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from evolve.errors import InvalidConfigError
from evolve.source.capture import modules_of
from evolve.source.dependencies import Dependents, is_import
from evolve.source.document import Document, Span, is_python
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
_TELLING_LITERAL = 3
"""Characters from which a pattern says something of a name, unlike `*_*`."""

_Pattern = tuple[str, ...]


class Mentions:
    def __init__(self, code: str, paths: Iterable[str] = ()) -> None:
        """`paths` count as literals of the code."""
        self._by_name: dict[str, set[_Pattern]] = {}
        self._wild: set[_Pattern] = set()
        for pattern in (pattern for literal in (*_literals(code), *paths) for pattern in _patterns(literal)):
            self._by_name.setdefault(pattern[-1], set()).add(pattern)
            if _WILD.search(pattern[-1]):
                self._wild.add(pattern)

    def outdo(self, others: "Mentions", path: str) -> bool:
        """Whether these name the file, or a folder above it, more exactly than the `others` do."""
        if not any(own := self._exactness(path)):
            return False
        pairs = list(zip(own, others._exactness(path), strict=True))
        lead = max((ours for ours, theirs in pairs if ours > theirs), default=0)
        return lead > _BY_EXTENSION or (lead == _BY_EXTENSION and all(ours >= theirs for ours, theirs in pairs))

    def _exactness(self, path: str) -> list[int]:
        """For each part of the path."""
        names = path.split("/")
        best = [0] * len(names)
        for end, name in enumerate(names):
            for pattern in self._wild.union(*(self._by_name.get(each, ()) for each in _spellings(name))):
                fits = {at: _fit(part, names[at]) for at, part in zip(range(end, -1, -1), pattern[::-1], strict=False)}
                if min(fits.values()) >= 0:
                    best = [max(known, fits.get(at, 0)) for at, known in enumerate(best)]
        return best


def _literals(code: str) -> list[str]:
    """Without the plain keys of dicts, and with the parts of a joined path as one."""
    joined = _JOIN.sub(lambda call: _COMMA.sub("/", call[0]), _KEY.sub("", code))
    return _LITERAL.findall(_SLASH.sub("/", joined))


def _patterns(literal: str) -> Iterator[_Pattern]:
    for piece in literal.split("**"):
        if parts := tuple(part for part in re.split(r"[/\\]", _FIELD.sub("*", piece)) if part.strip(".")):
            yield parts


def _spellings(name: str) -> set[str]:
    return {name, name.partition(".")[0], name.rpartition(".")[0]}


def _fit(part: str, name: str) -> int:
    """How much of the name the part gives, or -1 if it is another name."""
    if part in _spellings(name):
        return _BY_NAME
    if not fnmatchcase(name, part):
        return -1
    stem, _, extension = _WILD.sub("", part).partition(".")
    return len(stem + extension) if len(stem) >= _TELLING_LITERAL else _BY_EXTENSION * bool(extension)


_WORD = re.compile(r"\w+")
_FOR_PYTHON = re.compile(r"#!|#.*coding[:=]")
_TELLING = 12
"""Characters from which a line says something of its own, unlike `else:`."""
_DATA = re.compile(
    r"(?!\.|(.*/)?(evolve|package|requirements)[^/]*$).*\."
    r"([ct]sv|jsonl?|txt|dat|bin|in|xml|ya?ml|xlsx?|np[yz]|parquet|arrow|feather|pkl|pickle|pt|h5|hdf5|mat|db|sqlite3?"
    r"|gz|zip|png|jpe?g|wav)"
)


class HoldoutFilter:
    def __init__(self, project: Project, held: Collection[Path] = ()) -> None:
        """`held` are more files that hold what is held out."""
        self.project, snapshot = project, project.snapshot
        known = "".join([project.sources.original("").code, *(excerpt.text for excerpt in project.scoring)])
        hidden = "".join(excerpt.text for excerpt in project.hidden)
        self._names = project.hidden_names - set(_WORD.findall(known))
        lines = {line.strip() for line in hidden.split("\n")} - {line.strip() for line in known.split("\n")}
        self._lines = {line for line in lines if len(line) >= _TELLING}
        self._code = {project.command.script, *project.sources.files, *(excerpt.path for excerpt in project.scoring)}
        self.withheld = {
            *(path.relative_to(snapshot.root).as_posix() for path in held if path.is_relative_to(snapshot.root)),
            *(self._named_only_in(hidden, known) if hidden else ()),
        }
        """Those `held`, and the files that only the holdout names. The snapshot already lacks `holdout_paths`."""
        self.altered = {*(excerpt.path for excerpt in project.hidden), *filter(is_python, self._code if hidden else ())}
        """The files that a part may be cut from."""
        self.altered -= self.withheld
        self.paths = sorted(snapshot.hashes.keys() - self.withheld)
        """Of the files that may be read."""

    def data_in_view(self) -> list[str]:
        """The data files that are not withheld. The holdout may still read one, by a name that it computes."""
        return sorted(
            filter(_DATA.fullmatch, {*self.paths, *self.project.snapshot.linked} - self.withheld - self._code)
        )

    def document(self, path: str) -> Document:
        """One of `paths` as it may be shown."""
        return Document(path, self.project.sources.credentials.mask_file(self.without_holdout(path).content, path))

    def without_holdout(self, path: str) -> Document:
        """One of `paths` without the holdout's statements and comments. What is left is still valid Python."""
        document = Document(path, self.project.snapshot.read(path))
        if not (cuts := dict(self._cuts(document))):
            return document
        words = set(_WORD.findall(document.decode(document.replaced(cuts.items()))))
        edits = ((span, text or _shared_imports(document.text(span), words)) for span, text in cuts.items())
        return Document(path, document.replaced(edits))

    def lines(self, path: str) -> Iterator[tuple[int, str]]:
        """Those of one of `paths` that are neither cut nor telling, numbered from 1. Only text has any."""
        try:
            document = Document(path, self.project.snapshot.read(path))
        except InvalidConfigError:
            return
        shown = dict(enumerate(document.lines))
        for span, text in self._cuts(document):
            shown |= {**dict.fromkeys(range(span.start, span.end), ""), span.start: text}
        lines = [(index + 1, line) for index, text in shown.items() for line in text.split("\n")[:-1]]
        lines = [(number, line) for number, line in lines if not self._tells(line)]
        masked = self.project.sources.credentials.mask("\n".join(line for _, line in lines), path)
        yield from zip((number for number, _ in lines), masked.split("\n"), strict=False)

    def may_hold(self, path: str, wanted: str) -> bool:
        """Whether one of `paths` may have some text, in either case. This is far quicker than `lines`."""
        content = self.project.snapshot.read(path)
        return path in self.altered or not wanted.isascii() or wanted.lower().encode() in content.lower()

    def over(self, text: str) -> str:
        """Any text, less the lines that quote the holdout or name what only it uses."""
        return "\n".join(line for line in text.split("\n") if not self._tells(line))

    def _tells(self, line: str) -> bool:
        return line.strip() in self._lines or bool(self._names and not self._names.isdisjoint(_WORD.findall(line)))

    def _named_only_in(self, hidden: str, known: str) -> set[str]:
        snapshot, command = self.project.snapshot, self.project.command
        given = [argument.rpartition("=")[2] for argument in command.arguments]
        folders = [str(folder) for path in self._code for folder in PurePosixPath(path).parents]
        holdouts, others = Mentions(hidden), Mentions(known, [*given, *folders])
        named = {path for path in {*snapshot.hashes, *snapshot.linked} - self._code if holdouts.outdo(others, path)}
        if any(map(is_python, named)):
            modules = modules_of(snapshot.root, snapshot.folder, snapshot.hashes, command)
            named -= {module.path for module in modules.reachable(command.script, self._code)}
        return named

    def _cuts(self, document: Document) -> Iterator[tuple[Span, str]]:
        """Each with what takes its place."""
        if document.path not in self.altered:
            return
        cuts = dict(self._holdouts_own(document))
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

    def _holdouts_own(self, document: Document) -> Iterator[tuple[Span, str]]:
        hidden = [excerpt for excerpt in self.project.hidden if excerpt.path == document.path]
        if not hidden:
            return
        comments, end = self._loose_comments(document), 0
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
        yield from ((Span(index, index + 1), "") for index in comments if self._tells(document.lines[index]))

    def _loose_comments(self, document: Document) -> set[int]:
        """The lines that are only a comment, and that neither Python nor a target depends on."""
        tokens = tokenize.generate_tokens(iter(document.lines).__next__)
        found = {token.start[0] - 1 for token in tokens if token.type == tokenize.COMMENT}
        file = self.project.sources.files.get(document.path)
        for target, span in file.spans.items() if file else ():
            marker = int(target.kind == "text")
            found -= set(range(span.start - marker, span.end + marker))
        found -= {index for index, line in enumerate(document.lines[:2]) if _FOR_PYTHON.match(line)}
        return {index for index in found if document.lines[index].lstrip().startswith("#")}


def _shared_imports(statement: str, words: set[str]) -> str:
    """A line such as `from evolve import evolve, holdout` is hidden as a whole, but the rest needs a part of it."""
    node = parse(statement).body[0] if is_import(statement) else None
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return ""
    node.names = [alias for alias in node.names if bound_by(alias) in words]
    return f"{ast.unparse(node)}\n" if node.names else ""
