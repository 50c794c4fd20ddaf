"""Builds a program from proposed code.

The targets, and the new names that they use, are taken from the proposal. So are its changes to existing names that the
targets use, as private copies. All the rest is dropped.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from evolve.errors import RejectedError
from evolve.program import Program, Target
from evolve.source.additions import select_helpers
from evolve.source.decorators import BLOCK_END, BLOCK_START, find_marked_blocks
from evolve.source.definition import fit_definition, merge_methods, restore_annotations, restore_docstring
from evolve.source.names import Definition, Function, find_definitions, walk_scope
from evolve.source.outside_changes import require_unused_changes
from evolve.source.private_copies import ProposedCode, make_changes_private
from evolve.source.project import Sources
from evolve.source.syntax import (
    MAX_DEPTH,
    indentation,
    normalize_line_ends,
    parse,
    reindent,
    require_manageable_size,
    source_of,
    split_lines,
)
from evolve.source.target_file import TargetFile

MAX_CODE_CHARACTERS = 4_000_000
_MASK = re.compile(r"\[hidden#\w+\]|\[hidden\](?=[\"'])")
"""A bare `[hidden]` is ordinary code, unless it ends a string."""
_STUBS = [[ast.dump(ast.parse(code).body[0])] for code in ("...", "pass")]


def splice(sources: Sources, parent: Program, code: str | Mapping[str, str]) -> Program:
    """Return the parent with the proposed code in place of its own, and with masked credentials put back.

    A mapping's keys are paths, target ids or empty. Raises `RejectedError` if the code cannot be used.
    """
    pieces = {"": code} if isinstance(code, str) else code
    if sum(map(len, pieces.values())) > MAX_CODE_CHARACTERS:
        raise RejectedError(f"The proposed code is past the limit of {MAX_CODE_CHARACTERS:,} characters.")
    try:
        texts = {key: sources.restore(parent, normalize_line_ends(text)) for key, text in pieces.items()}
        return _splice(sources, parent, [_Piece(key, text) for key, text in texts.items()])
    except SyntaxError as error:
        raise RejectedError(describe_syntax_error(error)) from error
    except RecursionError as error:
        raise RejectedError("The code is nested too deeply.") from error


def describe_syntax_error(error: SyntaxError) -> str:
    """Return the message that rejects code for a syntax error."""
    quoted = f": {error.text.strip()[:200]}" if error.text else ""
    return f"The code is not valid Python ({error.msg}){quoted}"


@dataclass
class _Piece:
    """One text of a proposal, with a record of what has been taken from it."""

    key: str
    text: str
    used: bool = False
    lines: list[str] = field(default_factory=list)
    statements: list[ast.stmt] = field(default_factory=list)
    extracted: set[ast.stmt] = field(default_factory=set)

    def is_for(self, target: Target) -> bool:
        """Return whether this text may contain the target."""
        return self.key in ("", target.path, target.id)

    def read(self) -> list[ast.stmt]:
        """Parse the text, once, and return its statements."""
        if not self.lines:
            module = parse(self.text)
            if len(self.text) > MAX_DEPTH:
                require_manageable_size(module)
            self.lines, self.statements = split_lines(self.text), module.body
        return self.statements


def _splice(sources: Sources, parent: Program, pieces: Sequence[_Piece]) -> Program:
    """Take each file's targets and helpers from the pieces, and return the new program."""
    targets, helpers = dict(parent.targets), {}
    codes: dict[str, ProposedCode] = {}
    for file in sources.files.values():
        for piece in pieces:
            if piece.key or len(sources.files) == 1:
                found = _extract_text_targets(file, parent, piece.key, piece.text)
                targets.update(found)
                piece.used |= bool(found)
        python = [target for target in file.targets if target.kind != "text"]
        relevant = [piece for piece in pieces if any(map(piece.is_for, python))]
        for target in python:
            for piece in relevant:
                if piece.is_for(target) and (text := _extract_target(sources, file, target, targets[target.id], piece)):
                    targets[target.id], piece.used = text, True
        proposed = [(node, piece.lines) for piece in relevant for node in piece.read() if node not in piece.extracted]
        others = [other for other in sources.files.values() if other is not file and other.document.is_python]
        quoted = others if any(not piece.key for piece in relevant) else []
        code = make_changes_private(file, ProposedCode(targets, parent.helpers.get(file.path, ()), proposed), quoted)
        targets, codes[file.path] = dict(code.targets), code
        if added := select_helpers(file, targets, code.inherited, code.statements):
            helpers[file.path] = added
        _require_no_mask(file, [*(targets[target.id] for target in file.targets), *added])
    child = replace(parent, targets=targets, helpers=helpers)
    if targets == parent.targets and helpers == parent.helpers and not any(code.has_copies for code in codes.values()):
        _explain_no_change(sources, parent, pieces)
    for path, file in sources.files.items():
        own = [piece for piece in pieces if piece.key == path or (not piece.key and len(sources.files) == 1)]
        _require_no_change_around_blocks(file, child, own)
        if codes[path].changes:
            _require_no_change_for_importers(sources, file, child, codes[path].changes)
    return child


def _require_no_change_around_blocks(file: TargetFile, child: Program, pieces: Sequence[_Piece]) -> None:
    """Raise `RejectedError` if a marked block uses something that one of the file's pieces changes around it."""
    blocks = [child.targets[target.id] for target in file.targets if target.kind == "text" and target.name]
    for piece in pieces:
        if blocks and BLOCK_START in piece.text:
            kept = (reindent(source_of(node, piece.lines), "", file.unit) for node in piece.extracted)
            old = "\n".join([file.document.decode(file.render(child)), *kept])
            require_unused_changes(blocks, {file.path: old}, {file.path: piece.text})


def _require_no_change_for_importers(sources: Sources, file: TargetFile, child: Program, changes: str) -> None:
    """Raise `RejectedError` if a target in another file uses one of the `changes`, which are private to this file."""
    module = PurePosixPath(file.path).stem
    for other in sources.files.values():
        imported = other.imported.values() if other is not file and other.document.is_python else ()
        if any(module in full.split(".") for full in imported):
            code = [*(child.targets[target.id] for target in other.targets), *child.helpers.get(other.path, ())]
            old, between = (each.document.decode(each.render(child)) for each in (file, other))
            require_unused_changes(code, {file.path: old}, {file.path: changes}, [between])


def _require_no_mask(file: TargetFile, texts: Sequence[str]) -> None:
    """Raise `RejectedError` if the code contains a mask that could not be restored."""
    for mask in (mask for text in texts for mask in _MASK.findall(text)):
        if mask.encode() not in file.document.content:
            raise RejectedError(
                f"The code holds {mask}, which masks a secret that is not in {file.path}. "
                "Use the name that holds the secret, and copy a mask only exactly as the code has it."
            )


def _extract_target(sources: Sources, file: TargetFile, target: Target, old: str, piece: _Piece) -> str | None:
    """Return a target's new text from a piece, fitted to its place, or `None` if the piece lacks it."""
    nodes = _find_target_definitions(sources, file, target, old, piece)
    if not nodes:
        return _extract_methods(file, target, old, piece) if target.kind == "class" else None
    piece.extracted.update(nodes)
    versions = [source_of(node, piece.lines) for node in nodes]
    if len(nodes) > 1:  # A reply may quote the old code, before or after the new.
        before = _dump_body(parse(old).body[0])
        versions = [
            text for node, text in zip(nodes, versions, strict=True) if _dump_body(node) not in (before, *_STUBS)
        ] or versions
    _require_no_new_sibling(file, target, nodes[-1], piece)
    if versions[-1] == old:
        return old
    new = fit_definition(versions[-1], old, file.unit, file.spellings, file.definitions[target.name])
    original = file.originals[target.id]
    return restore_annotations(restore_docstring(new, original), original) if file.keeps_descriptions else new


def _find_target_definitions(
    sources: Sources, file: TargetFile, target: Target, old: str, piece: _Piece
) -> list[ast.stmt]:
    """Return the statements of a piece that are meant as the target: by its whole name, or else by its last part."""
    name, _, number = target.name.partition("#")
    is_constant = target.kind == "constant"
    found = [
        (known, node) for known, node in find_definitions(piece.read()) if isinstance(node, Definition) != is_constant
    ]
    nodes = [node for known, node in found if known == name]
    if len(nodes) > 1 and f"{name}#{len(nodes)}" in file.definitions:  # Like the file, it defines the name again.
        return nodes[int(number or 1) - 1 :][:1]
    if not nodes:
        nodes = [node for known, node in found if name.endswith(f".{known}")]
        bare = name.rpartition(".")[2]
        if bare in file.defined and bare != name:  # The file also has a top-level namesake.
            nodes = [node for node in nodes if _first_parameter_of(node) == _first_parameter_of(parse(old).body[0])]
        matches = [other for other in sources.targets if other.name.endswith(f".{bare}")]
    else:
        matches = [other for other in sources.targets if other.name.partition("#")[0] == name]
    matches = [other for other in matches if piece.is_for(other)]
    if nodes and len(matches) > 1:
        listed = " or ".join(match.id for match in matches)
        raise RejectedError(f"The code could be meant for {listed}. Give its file's name, and a method's class.")
    return nodes


def _extract_methods(file: TargetFile, target: Target, old: str, piece: _Piece) -> str | None:
    """Return a class target with the methods that a piece gives without their class, or `None` if it gives none."""
    nodes = [
        node for node in piece.read() if _first_parameter_of(node) in ("self", "cls") and node not in piece.extracted
    ]
    known = {name.rpartition(".")[2] for name, _ in find_definitions(parse(old).body)}
    if not any(isinstance(node, Function) and node.name in known for node in nodes):
        return None
    piece.extracted.update(nodes)
    return merge_methods(
        old, [source_of(node, piece.lines) for node in nodes], file.unit, file.spellings, file.definitions[target.name]
    )


def _require_no_new_sibling(file: TargetFile, target: Target, node: ast.stmt, piece: _Piece) -> None:
    """Raise `RejectedError` if a method uses a new member of its class, which would be dropped."""
    owner = target.name.rpartition(".")[0]
    if not owner:
        return
    called = {inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)}
    for name, other in find_definitions(piece.statements):
        bare = name.rpartition(".")[2]
        is_sibling = name == f"{owner}.{bare}" or (name == bare and _first_parameter_of(other) == "self")
        if is_sibling and bare in called and f"{owner}.{bare}" not in file.definitions:
            raise RejectedError(
                f"{target.name} uses `{bare}`, a new member of {owner}, but only {target.name} may change. "
                "Make it a top-level function or constant."
            )


def _explain_no_change(sources: Sources, parent: Program, pieces: Sequence[_Piece]) -> None:
    """Raise `RejectedError` if the code misses the targets. Code that repeats its parent becomes a duplicate."""
    names = ", ".join(target.name or target.path for target in sources.targets)
    if not any(piece.used for piece in pieces):
        raise RejectedError(f"The code holds no new version of {names}.")
    for file in sources.files.values():
        if any(_changes_the_rest(file, parent, piece) for piece in pieces if piece.key in ("", file.path)):
            raise RejectedError(f"The code changes nothing in {names}, and changes elsewhere are dropped.")


def _changes_the_rest(file: TargetFile, parent: Program, piece: _Piece) -> bool:
    """Return whether a piece changes code outside the targets."""
    shown = "".join(text for text, _ in file.segments(parent))
    if not (piece.statements and file.document.is_python):
        return piece.key == file.path and not set(piece.text.split()) <= set(shown.split())
    known = {ast.dump(node) for node in _flatten_classes(parse(shown).body)}
    outside = set(_flatten_classes(piece.statements)) - piece.extracted
    restated = [
        node for name, node in find_definitions(piece.statements) if node in outside and name in file.definitions
    ]
    return any(ast.dump(node) not in known for node in restated)


def _flatten_classes(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements, with each class replaced by its members."""
    for node in walk_scope(statements):
        if isinstance(node, ast.ClassDef):
            yield from _flatten_classes(node.body)
        elif isinstance(node, ast.stmt):
            yield node


def _dump_body(node: ast.stmt) -> list[str]:
    return [ast.dump(child) for child in getattr(node, "body", [node])]


def _first_parameter_of(node: ast.stmt) -> str | None:
    parameters = node.args.posonlyargs + node.args.args if isinstance(node, Function) else []
    return parameters[0].arg if parameters else None


def _extract_text_targets(file: TargetFile, parent: Program, key: str, text: str) -> dict[str, str]:
    """Return the new text of the file's text targets, by id. `key` is the path or target id that `text` is for."""
    targets = [target for target in file.targets if target.kind == "text" and key in ("", file.path, target.id)]
    if not targets:
        return {}
    if "\0" in text:
        raise RejectedError("The text holds a zero byte.")
    lines = split_lines(text.removesuffix("\n") + "\n" if text else "")
    if not targets[0].name:
        return {targets[0].id: "".join(lines)}
    try:
        spans = find_marked_blocks(lines)
    except ValueError as error:
        raise RejectedError(f"The markers in the new {file.path} do not pair up: {error}.") from error
    if len(spans) == len(targets):
        return {target.id: "".join(lines[span.start : span.end]) for target, span in zip(targets, spans, strict=True)}
    if not spans and len(targets) == 1 and (key == targets[0].id or len(file.targets) == 1):
        return {targets[0].id: _extract_unmarked_block(file, targets[0], parent, lines)}
    if not spans and len(targets) < len(file.targets):
        return {}
    raise RejectedError(
        f"{file.path} has {len(targets)} marked blocks, and the new text has {len(spans)}. "
        f"Give every block, between its {BLOCK_START} and {BLOCK_END} lines."
    )


def _extract_unmarked_block(file: TargetFile, target: Target, parent: Program, lines: Sequence[str]) -> str:
    """Return text without markers as the block, after cutting what it repeats of the file around the block."""
    span, old = file.spans[target], parent.targets[target.id]
    before, after = file.document.lines[: span.start - 1], file.document.lines[span.end + 1 :]
    start, end = _count_repeated_lines(before, lines), _count_repeated_lines(after[::-1], lines[::-1])
    if (start or not "".join(before).strip()) and (end or not "".join(after).strip()):
        lines = lines[start : len(lines) - end]
    text = "".join(lines)
    if file.document.is_python and text.strip() and indentation(text) != indentation(old):
        return reindent(text, indentation(old), file.unit)
    return text


def _count_repeated_lines(known: Sequence[str], lines: Sequence[str]) -> int:
    """Return how many of `lines` it takes to repeat all of `known`, ignoring blank lines, or 0 if they do not."""
    wanted = [line.strip() for line in known if line.strip()]
    given = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()][: len(wanted)]
    return given[-1][0] if wanted and [line for _, line in given] == wanted else 0
