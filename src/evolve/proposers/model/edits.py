"""Decides which of a reply's edit blocks and code fences are meant for which files."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from evolve.errors import RejectedError
from evolve.program import Program, Target
from evolve.proposers.llm.reply import EditBlock, FencedCode, ParsedReply, parse_reply
from evolve.proposers.model.support import select_support
from evolve.source.blocks import restore_definitions
from evolve.source.decorators import BLOCK_START
from evolve.source.definition import remove_marks
from evolve.source.document import Document, is_python
from evolve.source.effects import describe_statement
from evolve.source.names import Definition, Function, bound_names, find_definitions, free_names
from evolve.source.outside_changes import list_defined_names, require_unused_changes
from evolve.source.project import Project, Sources
from evolve.source.splice import describe_syntax_error, splice
from evolve.source.syntax import indentation, parse_cached, reindent, require_manageable_size, source_of, split_lines
from evolve.source.target_file import TargetFile

_LOOKS_LIKE_A_PATH = re.compile(r"[\w ./\\:~-]{0,200}\w\.[A-Za-z]\w{0,7}")
_STARTS_PYTHON = re.compile(r"[ \t]*(?:@\w|def \w|async def \w|class \w+[:(]|import \w|from [\w.]+ import |\w+ = )")
_SHELLS = ("sh", "bash", "shell", "zsh")
_NOT_CODE = ("diff", "patch", "console", "output")
_PYTHON = ("python", "py", "python3", "")
_DIVIDER = re.compile(r"^=======\n", re.M)
_MARKER = re.compile(rf"^[^\w\n]{{0,80}}{BLOCK_START}[^\w\n]*$", re.M)
_GAP = re.compile(r"^[ \t]*\.\.\.[ \t]*(?:#.*)?$", re.M)
_BARE_STRETCHES = 16
_UNFINISHED = "The reply ends inside its code."


@dataclass(frozen=True)
class _PythonPiece:
    """Valid Python from a reply, with the names that it defines."""

    path: str | None
    text: str
    names: set[str]
    holds_target: bool


def resolve_blocks(sources: Sources, parent: Program, blocks: Sequence[EditBlock]) -> list[EditBlock]:
    """Return the blocks with masked text restored, and each labelled with its file's path or with nothing.

    Blocks that name a file without targets are dropped. Raises `RejectedError` if no block is left.
    """
    if not (resolved := _sort_blocks(sources, parent, blocks)[0]):
        paths = ", ".join(sources.files)
        raise RejectedError(f"The reply edits only files that may not change. The targets are in {paths}.")
    return resolved


def list_files_edited_elsewhere(project: Project, parent: Program, parsed: ParsedReply) -> set[str]:
    """Return the files without targets for which a reply has an edit block, or a fence with new text."""
    sources, found = project.sources, _sort_blocks(project.sources, parent, parsed.blocks)[1]
    for fence in parsed.fenced:
        path = fence.label.lstrip("#*` ").partition(" ")[0].rstrip("*`:")
        if path in project.snapshot.hashes and path not in sources.files and not _find_path(path, sources.files):
            old = _remove_whitespace(project.snapshot.read(path).decode(errors="replace"))
            holds_target = any(each.name and _get_unqualified_name(each) in fence.text for each in sources.targets)
            if not holds_target and _remove_whitespace(fence.text) not in old:
                found.add(path)
    return found


def list_unused_definitions(project: Project, code: Mapping[str, str], parsed: ParsedReply) -> list[str]:
    """Name the functions and classes in a reply's fences that `code` lacks, unless they only quote the project."""
    if not parsed.fenced:
        return []
    taken = {*re.findall(r"\b(?:def|class) (\w+)", "\n".join(code.values()))}
    taken |= {_get_unqualified_name(target) for target in project.targets}
    texts = [*(file.document.text() for file in project.sources.files.values()), *(e.text for e in project.scoring)]
    known = _remove_whitespace("".join(texts))
    return [
        describe_statement(node)
        for fence in parsed.fenced
        if fence.language in _PYTHON and _parses(fence.text) and not _is_sketch(fence.text)
        for node in parse_cached(fence.text).body
        if isinstance(node, Definition) and node.name not in taken
        if _remove_whitespace(source_of(node, split_lines(fence.text))) not in known
    ]


def _sort_blocks(sources: Sources, parent: Program, blocks: Sequence[EditBlock]) -> tuple[list[EditBlock], set[str]]:
    """Return the blocks that are for the targets' files, and the files that the other blocks name."""
    resolved, elsewhere = [], set()
    code = _remove_whitespace(parent.code)
    for block in blocks:
        path = _find_path(block.label, sources.files)
        search, new = _move_divider(sources.restore(parent, block.search), sources.restore(parent, block.replace), code)
        is_elsewhere = path is None and _LOOKS_LIKE_A_PATH.fullmatch(block.label.strip("#*`: "))
        is_known = bool(search.strip()) and _remove_whitespace(search) in code
        if not is_elsewhere or is_known:  # A wrong path is ignored if the lines are a target's or an earlier block's.
            resolved.append(EditBlock(label=path or "", search=search, replace=new))
            code += _remove_whitespace(new)
        else:
            elsewhere.add(block.label.strip("#*`: "))
    return resolved, elsewhere


def _move_divider(search: str, new: str, code: str) -> tuple[str, str]:
    """Divide a block at a later line of `=`, if the `code` shows that the first one is an underline."""
    while (parts := _DIVIDER.split(new, 1))[1:] and _remove_whitespace(f"{search}======={parts[0]}") in code:
        search, new = f"{search}=======\n{parts[0]}", parts[1]
    return search, new


def add_fenced_code(
    sources: Sources, parent: Program, parsed: ParsedReply, edited: Mapping[str, str]
) -> dict[str, str]:
    """Return the files that edit blocks have `edited`, with the code that they need from the reply's fences."""
    texts = dict(edited)
    if not parsed.fenced:
        return texts
    pieces = _parse_fences(sources, parsed.fenced, strict=False)
    for path, text in edited.items():
        file = sources.files[path]
        if not _parses(text) or not file.document.is_python:
            continue
        untouched = {
            _get_unqualified_name(target)
            for target in file.targets
            if target.kind != "text" and remove_marks(parent.targets[target.id], file.spellings) in text
        }
        whole = [each.text for each in pieces if each.names & untouched and not _is_sketch(each.text)]
        others = [fence.text for fence in parsed.fenced if _parses(fence.text) and f"{fence.text}\n" not in whole]
        code = "".join(whole) + text
        texts[path] = select_support(code, others, "", file.module.body) + code
    return texts


def extract_code(sources: Sources, parent: Program, parsed: ParsedReply) -> dict[str, str]:
    """Return the whole definitions and files in a reply, by path. Code for no named file has the empty path."""
    fences = [fence for fence in parsed.fenced if fence.language not in _NOT_CODE]
    if parsed.blocks:
        whole = _salvage_definitions(sources, parent, parsed.blocks)
        pieces = _parse_fences(sources, fences + whole, strict=False)
        return _group_by_path(sources, parent, [each for each in pieces if not _is_quotation(parent, each.text)])
    if _MARKER.search(parsed.bare) and not any(BLOCK_START in fence.text for fence in parsed.fenced):
        fences = [FencedCode(text=parsed.bare)]
    texts = {
        path: text for path in sources.files if (text := _find_new_text(sources, parent, path, fences)) is not None
    }
    rest = [fence for fence in fences if not any(fence.text in text for text in texts.values())]
    pieces = _parse_fences(sources, rest, strict=not texts)
    if not texts and not any(piece.holds_target for piece in pieces):
        pieces = _parse_fences(
            sources, [FencedCode(text=text) for text in find_unfenced_python(parsed.bare)], strict=True
        )
    return {**_group_by_path(sources, parent, pieces), **texts} or _find_changed_helpers(
        sources, parent, _parse_fences(sources, fences, strict=False)
    )


def require_no_edit_elsewhere(project: Project, base: Program, code: Mapping[str, str], parsed: ParsedReply) -> None:
    """Raise `RejectedError` if a reply's `code` uses something that the reply changes in a file without targets."""
    sources = project.sources
    old: dict[str, str] = {}
    new: dict[str, str] = {}

    def find_file(label: str) -> str | None:
        paths = (path for path in project.snapshot.hashes if path not in sources.files and is_python(path))
        path = None if ".py" not in label or _find_path(label, sources.files) else _find_path(label, paths)
        if path and path not in old:
            old[path] = Document(path, project.snapshot.read(path)).text()
        return path

    for block in parsed.blocks:
        if path := find_file(block.label):
            text, search = new.get(path, old[path]), block.search.strip()
            new[path] = text.replace(search, block.replace.strip(), 1) if search else f"{text}\n{block.replace}"
    for fence in parsed.fenced:
        first = fence.text.partition("\n")[0]
        path = find_file(first if first.startswith("#") else "") or find_file(fence.label)
        if path and not any(_get_unqualified_name(target) in fence.text for target in sources.targets):
            new[path] = f"{new.get(path, '')}\n{fence.text}"
    if new:
        child = splice(sources, base, code)
        kept = "".join(text for texts in child.helpers.values() for text in texts)
        known = {path: f"{text}\n{kept}" for path, text in old.items()}  # A new helper may be under a wrong label.
        require_unused_changes([child.code, kept], known, new, [excerpt.text for excerpt in project.scoring])


def extract_script(reply: str, *marks: str) -> str:
    """Extract a script from a reply: the code that matches the first pattern in `marks`, and the code that it needs.

    Other code is left out, since a reply may quote the target or show how to run it. The script may not parse. Raises
    `RejectedError` if the reply has no code.
    """

    def find_marks(text: str) -> set[str]:
        return {mark for mark in marks if re.search(mark, text)}

    def find_provided(text: str) -> set[str]:
        return find_marks(text) | bound_names(_parse_statements(text)) if _parse_statements(text) else set()

    def rank(text: str) -> tuple[bool, int, bool, int]:
        return marks[0] in find_marks(text), len(find_marks(text)), bool(_parse_statements(text)), len(text)

    if not (pieces := _find_code_pieces(reply, marks[0])):
        raise RejectedError("The reply holds no code.")
    offers = {piece: find_provided(piece) for piece in reversed(pieces)}
    chosen = [max(offers, key=rank)]
    while statements := _parse_statements(script := "\n\n".join(piece for piece in pieces if piece in chosen)):
        lacking = {*marks, *free_names(statements)}.difference(*(offers[piece] for piece in chosen))
        gains = {piece: len(lacking & names) for piece, names in offers.items() if lacking & names}
        if not gains:
            break
        chosen.append(max(gains, key=gains.__getitem__))
    return script


def _find_changed_helpers(sources: Sources, parent: Program, pieces: Sequence[_PythonPiece]) -> dict[str, str]:
    """Return the code that redefines helpers or constants, by path. A reply may change those and no target."""
    names = {name for piece in pieces for name in piece.names}
    text = "".join(piece.text for piece in pieces)
    return {
        path: text
        for path, file in sources.files.items()
        if any(target.kind != "text" for target in file.targets)
        and names & (file.definitions.keys() | bound_names(parse_cached("".join(parent.helpers.get(path, ()))).body))
    }


def _salvage_definitions(sources: Sources, parent: Program, blocks: Sequence[EditBlock]) -> list[FencedCode]:
    """Treat the replacements of unmatched blocks as whole definitions, if each SEARCH ends where a target ends."""
    endings = tuple(
        _remove_whitespace(text.rstrip().rpartition("\n")[2]) for text in parent.targets.values() if text.strip()
    )
    if all(_remove_whitespace(sources.restore(parent, block.search)).endswith(endings) for block in blocks):
        return [FencedCode(label=block.label, text=block.replace) for block in blocks]
    return []


def _find_new_text(sources: Sources, parent: Program, path: str, fences: Sequence[FencedCode]) -> str | None:
    """Return the fence that is likeliest to be the new text of a file with text targets, if there is one."""
    file = sources.files[path]
    suffix = PurePosixPath(path).suffix[1:]
    with_text = {target.path for target in sources.targets if target.kind == "text"}
    if path not in with_text:
        return None
    is_alone = all(target.kind == "text" and target.path == path for target in sources.targets)
    old = {_remove_whitespace(text) for text in (file.document.text(), *parent.targets.values())}
    names = list_defined_names("\n".join(parent.targets[target.id] for target in file.targets))
    ranked = []
    longest = max((len(fence.text) for fence in fences), default=0)
    for fence in fences:
        named = _find_named_file(sources, fence)
        marked = BLOCK_START in fence.text and bool(file.targets[0].name)
        fits = fence.language == ("python" if suffix == "py" else suffix) or {fence.language, suffix} <= {*_SHELLS}
        is_plain = is_alone or (len(with_text) == 1 and (marked or (fits and suffix != "py")))
        if (named == path or (named is None and is_plain)) and (fits or marked or fence.language not in _SHELLS):
            is_new = _remove_whitespace(sources.restore(parent, fence.text)) not in old
            is_meant = fence.closed or len(fence.text) == longest
            defines = file.document.is_python and bool(list_defined_names(fence.text) & names)
            ranked.append(
                ((is_new, is_meant, marked and not _is_sketch(fence.text), defines, marked, fits), named, fence)
            )
    if not ranked:
        return None
    top = max(rank for rank, _, _ in ranked)
    equals = [(named, fence) for rank, named, fence in ranked if rank == top]
    parts = [fence.text for _, fence in equals if fence.closed and fence.text.count(BLOCK_START) == 1]
    defined = [name for part in parts for name in list_defined_names(part)]
    if 1 < len(parts) <= len(file.targets) and len(defined) == len(set(defined)):  # Each block has its own fence.
        return "".join(parts)
    best = _find_last_version([fence for named, fence in equals if named] or [fence for _, fence in equals])
    if not best.closed:
        raise RejectedError(_UNFINISHED)
    others = [fence.text for rank, _, fence in ranked if rank[0] and fence.closed and fence is not best]
    return _complete_text(file, parent, best.text, others)


def _find_last_version(fences: Sequence[FencedCode]) -> FencedCode:
    """Return the longest fence, or a later one that is another version of it."""
    longest = max(fences, key=lambda fence: len(fence.text))
    words, names = set(re.findall(r"\w+", longest.text)), list_defined_names(longest.text)

    def is_version(text: str) -> bool:
        is_alike = 2 * len(text) >= len(longest.text) and 2 * len(words & set(re.findall(r"\w+", text))) >= len(words)
        return not _is_sketch(text) and (is_alike or bool(names and names <= list_defined_names(text)))

    later = fences[fences.index(longest) + 1 :]
    return next((fence for fence in reversed(later) if fence.closed and is_version(fence.text)), longest)


def _complete_text(file: TargetFile, parent: Program, text: str, others: Sequence[str]) -> str:
    """Return a file's new text with the blocks and the Python that the reply gives in other fences."""
    blocks = [target for target in file.targets if target.kind == "text"]
    if not file.document.is_python or not _parses(text):
        return text
    old = "\n".join(each for each in (parent.targets[target.id] for target in blocks) if _parses(each))
    existing = "" if BLOCK_START in text else old
    support = select_support(text, [each for each in others if _parses(each)], existing, file.module.body)
    text = f"{support}\n\n{text}" if support and "__future__" not in text else text + support
    return text if blocks[0].name else restore_definitions(file, blocks[0], old, text)


def _parses(text: str) -> bool:
    return not indentation(text) and bool(_parse_statements(text))


def _is_sketch(text: str) -> bool:
    """Return whether code has a line of `...` in place of a part of it."""
    return _GAP.search(text) is not None


def _is_quotation(parent: Program, text: str) -> bool:
    return _remove_whitespace(text) in _remove_whitespace(parent.code)


def _parse_fences(sources: Sources, fences: Iterable[FencedCode], *, strict: bool) -> list[_PythonPiece]:
    """Return the fences that parse. With `strict`, raise `RejectedError` if the final version of a target does not."""
    wanted = {name for file in sources.files.values() for name in _list_target_names(file)}
    pieces: list[_PythonPiece] = []
    problem, is_last = None, False
    for fence in fences if wanted else ():
        if fence.language in _SHELLS or (not fence.closed and any(piece.holds_target for piece in pieces)):
            continue
        try:
            text = reindent(fence.text, "", "    ") if fence.text[:1].isspace() else fence.text
            names = {name.rpartition(".")[2] for name, _ in find_definitions(parse_cached(text).body)}
        except SyntaxError as error:
            if any(name in fence.text for name in wanted):
                problem = describe_syntax_error(error) if fence.closed else _UNFINISHED
                is_longest = all(len(piece.text) < len(fence.text) for piece in pieces if piece.holds_target)
                defines = any(re.search(rf"^\s*(def|class) {name}\b", fence.text, re.M) for name in wanted)
                is_last = defines and is_longest and fence.language in _PYTHON and not _is_sketch(fence.text)
        else:
            pieces.append(_PythonPiece(_find_named_file(sources, fence), text + "\n", names, bool(names & wanted)))
            is_last &= not names & wanted
    if strict and problem and (is_last or not any(piece.holds_target for piece in pieces)):
        raise RejectedError(problem)
    return pieces


def _list_target_names(file: TargetFile) -> Iterator[str]:
    """Yield the unqualified names of a file's targets, and of the members of those that are classes."""
    for target in file.targets:
        if target.kind != "text":
            yield _get_unqualified_name(target)
        if target.kind == "class":
            yield from (name.rpartition(".")[2] for name in file.definitions if name.startswith(f"{target.name}."))


def _group_by_path(sources: Sources, parent: Program, pieces: Sequence[_PythonPiece]) -> dict[str, str]:
    """Join the pieces that define targets, after the pieces that may hold their helpers.

    They are kept apart by path only if targets in several files share a name.
    """
    has_repeated_names = len({_get_unqualified_name(target) for target in sources.targets}) < len(sources.targets)
    wanted = {name for file in sources.files.values() for name in _list_target_names(file)}
    main = [piece for piece in pieces if piece.holds_target]
    new = [piece for piece in main if not _is_quotation(parent, piece.text) and not _is_stub(piece.text, wanted)]
    if new and not has_repeated_names:  # Of several versions, only the last counts.
        main = [
            piece
            for number, piece in enumerate(new, 1)
            if (piece.names & wanted).difference(*(later.names for later in new[number:]))
        ] + [piece for piece in main if piece not in new and not any(piece.names & wanted & each.names for each in new)]
    others = [piece.text for piece in pieces if piece not in main]
    existing = "".join(text for texts in parent.helpers.values() for text in texts)
    files = [file for file in sources.files.values() if file.document.is_python]
    known = [node for file in files for node in file.module.body]
    code: dict[str, str] = {}
    for piece in main:
        key = piece.path if piece.path and has_repeated_names and len(sources.files) > 1 else ""
        code[key] = code.get(key, "") + piece.text
    return {key: select_support(text, others, existing, known) + text for key, text in code.items()}


def _is_stub(text: str, wanted: set[str]) -> bool:
    """Return whether code leaves out a part of one of the `wanted` functions."""
    found = (node for name, node in find_definitions(parse_cached(text).body) if name.rpartition(".")[2] in wanted)
    return any(isinstance(node, Function) and _is_sketch(ast.unparse(node)) for node in found)


def find_unfenced_python(text: str) -> Iterator[str]:
    """Yield each stretch of Python that has no fence around it, up to the prose that follows it."""
    lines, end = split_lines(text + "\n"), 0
    for _ in range(_BARE_STRETCHES):
        start = next((number for number in range(end, len(lines)) if _STARTS_PYTHON.match(lines[number])), None)
        if start is None:
            return
        end = next((n for n in range(start, len(lines)) if lines[n].startswith(("```", "<"))), len(lines))
        end = start + _count_code_lines(lines[start:end])
        yield "".join(lines[start:end])


def _count_code_lines(lines: Sequence[str]) -> int:
    """Return how many of the first lines are code, judging by where parsing fails."""
    end = len(lines)
    for _ in range(3):  # An apostrophe in the words can hide where the code ends.
        try:
            parse_cached("".join(lines[:end]))
            break
        except SyntaxError as error:
            line = (error.lineno or 1) - 1
            if not 0 < line < end or lines[line][:1] in " \t" or _STARTS_PYTHON.match(lines[line]):
                break
            end = line
    return end


def _find_named_file(sources: Sources, fence: FencedCode) -> str | None:
    """Return the target file that a fence names in its label or in a comment on its first line."""
    first = fence.text.partition("\n")[0]
    comment = first if first.startswith(("#", "//", "/*", "--", "<!--")) else ""
    return _find_path(comment, sources.files) or _find_path(fence.label, sources.files)


def _find_path(label: str, paths: Iterable[str]) -> str | None:
    """Return the one of `paths` that a label mentions, in full or by its file name."""
    label = label[-500:].replace("\\_", "_").replace("\\", "/")
    paths = list(paths)

    def is_mentioned(name: str) -> bool:
        return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", label) is not None

    whole = [path for path in paths if is_mentioned(path)]
    by_name = [path for path in paths if is_mentioned(PurePosixPath(path).name)]
    if whole:
        return max(whole, key=len)
    return by_name[0] if len(by_name) == 1 else None


def _get_unqualified_name(target: Target) -> str:
    return target.name.partition("#")[0].rpartition(".")[2]


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _find_code_pieces(reply: str, mark: str) -> list[str]:
    """Return the distinct pieces of code in a reply, dedented. They may be fenced, unfenced or inside JSON."""
    parsed = parse_reply(reply)
    pieces = [each.text for each in parsed.fenced]
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(pieces[0] if pieces else parsed.bare, strict=False).values()
        if meant := [each for each in fields if isinstance(each, str) and re.search(mark, each)]:
            return _find_code_pieces(meant[0], mark)
    if not any(re.search(mark, each) for each in pieces):
        pieces += find_unfenced_python(parsed.bare)
    dedented = (
        reindent(each, "", "    ") if indentation(each) and _parse_statements(each) else each for each in pieces
    )
    return list(dict.fromkeys(dedented))


def _parse_statements(text: str) -> list[ast.stmt]:
    """Return the statements of a text, or none if it does not parse."""
    try:
        require_manageable_size(module := parse_cached(text))
    except SyntaxError:
        return []
    return module.body
