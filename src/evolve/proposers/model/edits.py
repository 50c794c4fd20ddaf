"""Decides which of a reply's blocks and fences are meant for which files."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from evolve.errors import RejectedError
from evolve.program import Program, Target
from evolve.proposers.llm.reply import Block, Fenced, Reading, read
from evolve.source.decorators import BLOCK_START
from evolve.source.names import bound_names, definitions, free_names
from evolve.source.project import Sources
from evolve.source.splice import describe
from evolve.source.syntax import indentation, parse, reindent, require_tame, split_lines
from evolve.source.target_file import TargetFile

_LOOKS_LIKE_A_PATH = re.compile(r"[\w ./\\:~-]{0,200}\w\.[A-Za-z]\w{0,7}")
_STARTS_PYTHON = re.compile(r"[ \t]*(?:@\w|def \w|async def \w|class \w+[:(]|import \w|from [\w.]+ import |\w+ = )")
_SHELLS = ("sh", "bash", "shell", "zsh")
_NOT_CODE = ("diff", "patch", "console", "output")
_BARE_STRETCHES = 4
_UNFINISHED = "The reply ends inside its code."


def blocks_for(sources: Sources, parent: Program, blocks: Sequence[Block]) -> str:
    """The blocks in the form that Aider reads, unmasked. Those that name a file without targets are dropped."""
    written, code = [], _squeezed(parent.code)
    for block in blocks:
        path, search = _path_in(block.label, sources.files), _squeezed(sources.restore(parent, block.search))
        is_elsewhere = path is None and _LOOKS_LIKE_A_PATH.fullmatch(block.label.strip("#*`: "))
        if not is_elsewhere or (search and search in code):  # A made-up name is forgiven for a target's own lines.
            path = path or next(iter(sources.files))
            written.append(f"{path}\n<<<<<<< SEARCH\n{block.search}=======\n{block.replace}>>>>>>> REPLACE\n")
    if not written:
        paths = ", ".join(sources.files)
        raise RejectedError(f"The reply edits only files that may not change. The targets are in {paths}.")
    return sources.restore(parent, "\n".join(written))


def code_for(sources: Sources, parent: Program, reading: Reading) -> dict[str, str]:
    """Whole definitions and files in the reply, by path; under the empty path where the file is not named."""
    fences = [fence for fence in reading.fenced if fence.language not in _NOT_CODE]
    if reading.blocks:
        whole = _whole_replacements(sources, parent, reading.blocks)
        return _by_path(sources, _python(sources, fences + whole, strict=False))
    if not fences and BLOCK_START in reading.bare:
        fences = [Fenced(text=reading.bare)]
    texts = {path: text for path in sources.files if (text := _text(sources, parent, path, fences)) is not None}
    pieces = _python(sources, [fence for fence in fences if fence.text not in texts.values()], strict=not texts)
    if not texts and not any(piece.holds_target for piece in pieces):
        pieces = _python(sources, [Fenced(text=text) for text in bare_python(reading.bare)], strict=True)
    return {**_by_path(sources, pieces), **texts} or _new_helpers(parent, _python(sources, fences, strict=False))


def _new_helpers(parent: Program, pieces: Sequence["_Python"]) -> dict[str, str]:
    """A reply may change an added helper, and leave the targets as they are."""
    names, text = {name for piece in pieces for name in piece.names}, "".join(piece.text for piece in pieces)
    return {
        path: text
        for path, helpers in parent.helpers.items()
        if any(name in names for name, _ in definitions(parse("".join(helpers)).body))
    }


def fenced_python(sources: Sources, reading: Reading) -> str:
    """The Python that a reply has in fences, beside its blocks."""
    return "".join(piece.text for piece in _python(sources, reading.fenced, strict=False))


def _whole_replacements(sources: Sources, parent: Program, blocks: Sequence[Block]) -> list[Fenced]:
    """A block that matches nothing still brings a whole definition if its SEARCH goes on to a target's last line."""
    endings = tuple(_squeezed(text.rstrip().rpartition("\n")[2]) for text in parent.targets.values() if text.strip())
    if all(_squeezed(sources.restore(parent, block.search)).endswith(endings) for block in blocks):
        return [Fenced(label=block.label, text=block.replace) for block in blocks]
    return []


def _text(sources: Sources, parent: Program, path: str, fences: Sequence[Fenced]) -> str | None:
    """The fence that is likeliest to be the new text of a file with text targets."""
    file, suffix = sources.files[path], PurePosixPath(path).suffix[1:]
    with_text = {target.path for target in sources.targets if target.kind == "text"}
    if path not in with_text:
        return None
    is_alone = all(target.kind == "text" and target.path == path for target in sources.targets)
    old = {_squeezed(text) for text in (file.document.text(), *parent.targets.values())}
    ranked = []
    for fence in fences:
        named, marked = _named(sources, fence), BLOCK_START in fence.text and bool(file.targets[0].name)
        fits = fence.language == ("python" if suffix == "py" else suffix) or {fence.language, suffix} <= {*_SHELLS}
        is_plain = is_alone or (len(with_text) == 1 and (marked or (fits and suffix != "py")))
        if (named == path or (named is None and is_plain)) and (fits or marked or fence.language not in _SHELLS):
            is_new = _squeezed(sources.restore(parent, fence.text)) not in old
            merits = (is_new, fence.closed, marked, fits, named == path, len(fence.text))
            ranked.append((merits, fence))
    best = max(ranked, key=lambda item: item[0])[1] if ranked else None
    if best and not best.closed:
        raise RejectedError(_UNFINISHED)
    return best.text if best else None


@dataclass(frozen=True)
class _Python:
    path: str | None
    text: str
    names: set[str]
    holds_target: bool


def _python(sources: Sources, fences: Iterable[Fenced], *, strict: bool) -> list[_Python]:
    """The fences that parse. With `strict`, it is an error if a target is only in those that do not."""
    wanted = {name for file in sources.files.values() for name in _names_to_look_for(file)}
    pieces: list[_Python] = []
    problem = None
    for fence in fences if wanted else ():
        if fence.language in _SHELLS or (not fence.closed and any(piece.holds_target for piece in pieces)):
            continue
        try:
            text = reindent(fence.text, "", "    ") if fence.text[:1].isspace() else fence.text
            names = {name.rpartition(".")[2] for name, _ in definitions(parse(text).body)}
        except SyntaxError as error:
            if any(name in fence.text for name in wanted):
                problem = describe(error) if fence.closed else _UNFINISHED
        else:
            pieces.append(_Python(_named(sources, fence), text + "\n", names, bool(names & wanted)))
    if strict and problem and not any(piece.holds_target for piece in pieces):
        raise RejectedError(problem)
    return pieces


def _names_to_look_for(file: TargetFile) -> Iterator[str]:
    for target in file.targets:
        if target.kind != "text":
            yield _bare(target)
        if target.kind == "class":
            yield from (name.rpartition(".")[2] for name in file.definitions if name.startswith(f"{target.name}."))


def _by_path(sources: Sources, pieces: Sequence[_Python]) -> dict[str, str]:
    """The pieces with targets, after those that may hold their helpers. A file's name counts only if it is needed."""
    main = [piece for piece in pieces if piece.holds_target]
    taken = {name for piece in main for name in piece.names}
    support = "".join(piece.text for piece in pieces if not piece.names & taken)
    namesakes = len({_bare(target) for target in sources.targets}) < len(sources.targets)
    code: dict[str, str] = {}
    for piece in main:
        key = piece.path if piece.path and namesakes and len(sources.files) > 1 else ""
        code[key] = code.get(key, support) + piece.text
    return code


def bare_python(text: str) -> Iterator[str]:
    """Each stretch of code with no fence around it: from its first line to the words after it."""
    lines, end = split_lines(text + "\n"), 0
    for _ in range(_BARE_STRETCHES):
        start = next((number for number in range(end, len(lines)) if _STARTS_PYTHON.match(lines[number])), None)
        if start is None:
            return
        end = next((n for n in range(start, len(lines)) if lines[n].startswith(("```", "<"))), len(lines))
        end = start + _length_of_code(lines[start:end])
        yield "".join(lines[start:end])


def _length_of_code(lines: Sequence[str]) -> int:
    end = len(lines)
    for _ in range(3):  # An apostrophe in the words can hide where the code ends.
        try:
            parse("".join(lines[:end]))
            break
        except SyntaxError as error:
            line = (error.lineno or 1) - 1
            if not 0 < line < end or lines[line][:1] in " \t" or _STARTS_PYTHON.match(lines[line]):
                break
            end = line
    return end


def _named(sources: Sources, fence: Fenced) -> str | None:
    first = fence.text.partition("\n")[0]
    comment = first if first.startswith(("#", "//", "/*", "--", "<!--")) else ""
    return _path_in(comment, sources.files) or _path_in(fence.label, sources.files)


def _path_in(label: str, paths: Iterable[str]) -> str | None:
    """The one of `paths` that the words name, whole or by its last part."""
    label, paths = label[-500:].replace("\\_", "_").replace("\\", "/"), list(paths)

    def mentioned(name: str) -> bool:
        return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", label) is not None

    whole = [path for path in paths if mentioned(path)]
    by_name = [path for path in paths if mentioned(PurePosixPath(path).name)]
    return max(whole, key=len) if whole else by_name[0] if len(by_name) == 1 else None


def _bare(target: Target) -> str:
    return target.name.partition("#")[0].rpartition(".")[2]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def script_in(reply: str, *marks: str) -> str:
    """The piece of code that has the first of the patterns in `marks`, with the pieces that hold what it lacks.

    Others are left out, since a reply may quote the target or show how to run it. The script may not parse.
    """

    def marks_in(text: str) -> set[str]:
        return {mark for mark in marks if re.search(mark, text)}

    def provided(text: str) -> set[str]:
        return marks_in(text) | bound_names(_statements(text)) if _statements(text) else set()

    def merit(text: str) -> tuple[bool, int, bool, int]:
        return marks[0] in marks_in(text), len(marks_in(text)), bool(_statements(text)), len(text)

    if not (pieces := _pieces(reply, marks[0])):
        raise RejectedError("The reply holds no code.")
    offers = {piece: provided(piece) for piece in reversed(pieces)}
    chosen = [max(offers, key=merit)]
    while statements := _statements(script := "\n\n".join(piece for piece in pieces if piece in chosen)):
        lacking = {*marks, *free_names(statements)}.difference(*(offers[piece] for piece in chosen))
        gains = {piece: len(lacking & names) for piece, names in offers.items() if lacking & names}
        if not gains:
            break
        chosen.append(max(gains, key=gains.__getitem__))
    return script


def _pieces(reply: str, mark: str) -> list[str]:
    """Its stretches of code, at the margin."""
    reading = read(reply)
    pieces = [each.text for each in reading.fenced]
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(pieces[0] if pieces else reading.bare, strict=False).values()
        if meant := [each for each in fields if isinstance(each, str) and re.search(mark, each)]:
            return _pieces(meant[0], mark)
    if not any(re.search(mark, each) for each in pieces):
        pieces += bare_python(reading.bare)
    flush = (reindent(each, "", "    ") if indentation(each) and _statements(each) else each for each in pieces)
    return list(dict.fromkeys(flush))


def _statements(text: str) -> list[ast.stmt]:
    try:
        require_tame(module := parse(text))
    except SyntaxError:
        return []
    return module.body
