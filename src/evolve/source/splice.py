"""Builds a program from proposed code.

The targets, the new names that they use and the statements that set things up are taken from the proposal. So are its
changes to existing names that the targets use, as private copies. `list_left_out` names the rest.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePosixPath

from evolve.errors import RejectedError
from evolve.program import Program, Target
from evolve.source.additions import select_helpers
from evolve.source.blocks import extract_blocks
from evolve.source.decorators import BLOCK_START
from evolve.source.definition import fit_definition, merge_methods, restore_annotations, restore_docstring
from evolve.source.effects import describe_statement, find_effects, is_setup, list_variables
from evolve.source.members import Statement, add_members, split_members
from evolve.source.names import Definition, Function, bound_names, find_definitions, imported_names, walk_scope
from evolve.source.outside_changes import require_unused_changes
from evolve.source.private_copies import ProposedCode, make_changes_private
from evolve.source.project import Sources
from evolve.source.restatement import dump_code, is_abridged, is_restatement
from evolve.source.syntax import (
    MAX_DEPTH,
    indentation,
    normalize_line_ends,
    parse_cached,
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
    child = _splice_code(sources, parent, code)[0]
    return replace(parent, targets=dict(child.targets), helpers=dict(child.helpers))


def list_left_out(sources: Sources, parent: Program, code: str | Mapping[str, str]) -> list[str]:
    """Return a few words for each new or changed statement that `splice` does not keep. Raises as `splice` does."""
    return list(dict.fromkeys(map(describe_statement, _splice_code(sources, parent, code)[1])))


def _splice_code(sources: Sources, parent: Program, code: str | Mapping[str, str]) -> tuple[Program, list[ast.stmt]]:
    pieces = {"": code} if isinstance(code, str) else code
    if sum(map(len, pieces.values())) > MAX_CODE_CHARACTERS:
        raise RejectedError(f"The proposed code is past the limit of {MAX_CODE_CHARACTERS:,} characters.")
    helpers = tuple((path, tuple(texts)) for path, texts in parent.helpers.items())
    return _splice_once(sources, tuple(parent.targets.items()), helpers, tuple(pieces.items()))


@lru_cache(maxsize=1)  # A proposer lists what is left out of its code, and then the loop splices the same code.
def _splice_once(
    sources: Sources,
    targets: tuple[tuple[str, str], ...],
    helpers: tuple[tuple[str, tuple[str, ...]], ...],
    pieces: tuple[tuple[str, str], ...],
) -> tuple[Program, list[ast.stmt]]:
    parent = Program(id="", targets=dict(targets), helpers=dict(helpers))
    try:
        texts = {key: sources.restore(parent, normalize_line_ends(text)) for key, text in pieces}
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
            module = parse_cached(self.text)
            if len(self.text) > MAX_DEPTH:
                require_manageable_size(module)
            self.lines, self.statements = split_lines(self.text), module.body
        return self.statements


def _splice(sources: Sources, parent: Program, pieces: Sequence[_Piece]) -> tuple[Program, list[ast.stmt]]:
    """Take each file's targets and helpers from the pieces. Return the new program, and what was left out."""
    targets, helpers = dict(parent.targets), {}
    left_out: list[ast.stmt] = []
    kept: set[str] = set()
    codes: dict[str, ProposedCode] = {}
    for file in sources.files.values():
        for piece in pieces:
            if piece.key or len(sources.files) == 1:
                found = extract_blocks(file, parent, piece.key, piece.text)
                targets.update(found)
                piece.used |= bool(found)
        python = [target for target in file.targets if target.kind != "text"]
        relevant = [piece for piece in pieces if any(map(piece.is_for, python))]
        given = set()
        for target in python:
            for piece in relevant:
                old = split_members(targets[target.id])[0]
                if piece.is_for(target) and (text := _extract_target(sources, file, target, old, piece)):
                    targets[target.id], piece.used = text, True
                    given.add((piece.key, target))
        others = [other for other in sources.files.values() if other is not file and other.document.is_python]
        quoted = others if any(not piece.key for piece in relevant) else []
        proposed = _list_other_statements(file, relevant, quoted, has_targets=bool(given))
        targets, members = add_members(file, targets, parent.targets, proposed)
        proposed = [each for each in proposed if each[0] not in members]
        inherited = parent.helpers.get(file.path, ())
        if python and all(
            (file.path, target) in given for target in python
        ):  # A whole file has all the settings that it wants.
            inherited = _remove_settings(file, inherited)
        code = make_changes_private(file, ProposedCode(targets, inherited, proposed), quoted)
        targets, codes[file.path] = dict(code.targets), code
        # A setting acts on the whole process, so it must reach neither the scorer nor code that has to stay the same.
        is_apart = not (file.keeps_descriptions or (sources.boundary and sources.boundary.obstacle))
        added, unused = select_helpers(file, targets, code.inherited, code.statements, allows_settings=is_apart)
        if added:
            helpers[file.path] = added
        left_out += [*code.unused, *unused, *(_list_unused_in_targets(file, targets, proposed) if proposed else ())]
        kept |= {ast.dump(parse_cached(text).body[0]) for text in added}
        _require_no_mask(file, [*(targets[target.id] for target in file.targets), *added])
    child = replace(parent, targets=targets, helpers=helpers)
    if targets == parent.targets and helpers == parent.helpers and not any(code.has_copies for code in codes.values()):
        _explain_no_change(sources, parent, pieces)
    for path, file in sources.files.items():
        own = [piece for piece in pieces if piece.key == path or (not piece.key and len(sources.files) == 1)]
        _require_no_change_around_blocks(file, child, own)
        if codes[path].changes:
            _require_no_change_for_importers(sources, file, child, codes[path].changes)
        left_out += _list_left_around_blocks(file, child, own)
    files = [file for file in sources.files.values() if file.document.is_python]
    known = kept.union(*(file.statement_dumps for file in files))
    elsewhere = {name for file in files for name in file.target_names}
    return child, [
        node for node in left_out if ast.dump(node) not in known and getattr(node, "name", "") not in elsewhere
    ]


def _list_other_statements(
    file: TargetFile, pieces: Sequence[_Piece], quoted: Sequence[TargetFile], *, has_targets: bool
) -> list[Statement]:
    """Return the statements besides the targets. A setting that may be for several files goes with their targets."""
    return [
        (node, piece.lines)
        for piece in pieces
        for node in piece.read()
        if node not in piece.extracted
        if piece.key
        or not (quoted and is_setup(node, list_variables(piece.statements)))
        or (has_targets and not any(ast.dump(node) in other.statement_dumps for other in quoted))
    ]


def _remove_settings(file: TargetFile, helpers: Sequence[str]) -> tuple[str, ...]:
    """Return the helpers without those that only set up a library."""
    trees = [parse_cached(text).body[0] for text in helpers]
    libraries = {*file.imported, *imported_names(trees)}
    return tuple(
        text
        for text, tree in zip(helpers, trees, strict=True)
        if imported_names(walk_scope([tree])) or not any(name in libraries for name, _ in find_effects([tree]))
    )


def _list_unused_in_targets(
    file: TargetFile, targets: Mapping[str, str], proposed: Sequence[Statement]
) -> Iterator[ast.stmt]:
    """Yield the statements that rebind a target, and the new or changed members of its class that were not kept."""
    kept = bound_names(
        node for each in file.targets if each.kind != "text" for node in parse_cached(targets[each.id]).body
    )
    for node, _ in proposed:
        old = file.definitions.get(node.name) if isinstance(node, ast.ClassDef) else None
        if isinstance(node, ast.ClassDef) and isinstance(old, ast.ClassDef) and node.name in file.target_names:
            for member in node.body:
                if any(not is_restatement(name, member, old.body) for name in bound_names([member]) - kept):
                    yield member
        elif isinstance(node, ast.Assign) and bound_names([node]) & file.target_names:
            yield node


def _list_left_around_blocks(file: TargetFile, child: Program, pieces: Sequence[_Piece]) -> list[ast.stmt]:
    """Return the statements that the pieces have for a Python file of marked blocks, and that the program lacks."""
    if not file.document.is_python or not all(target.kind == "text" and target.name for target in file.targets):
        return []
    whole = file.document.decode(file.render(child))
    try:
        given = [(parse_cached(piece.text).body, split_lines(piece.text)) for piece in pieces]
        module, lines = parse_cached(whole), split_lines(normalize_line_ends(whole))
    except SyntaxError:  # A block need not be whole statements.
        return []
    same = {source_of(node, lines) for node in module.body}
    others = [
        node
        for nodes, own_lines in given
        for node in nodes
        if not isinstance(node, ast.Import | ast.ImportFrom) and source_of(node, own_lines) not in same
    ]
    kinds = set(map(type, others))
    known = (
        {dump_code(node) for node in ast.walk(module) if isinstance(node, ast.stmt) and type(node) in kinds}
        if others
        else ()
    )
    return [node for node in others if dump_code(node) not in known]


def _require_no_change_around_blocks(file: TargetFile, child: Program, pieces: Sequence[_Piece]) -> None:
    """Raise `RejectedError` if a marked block uses something that one of the file's pieces changes around it."""
    blocks = [child.targets[target.id] for target in file.targets if target.kind == "text" and target.name]
    for piece in pieces:
        if blocks and BLOCK_START in piece.text:
            kept = (reindent(source_of(node, piece.lines), "", file.unit) for node in piece.extracted)
            old = "\n".join([file.document.decode(file.render(child)), *kept, *blocks])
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
        before = _dump_body(parse_cached(old).body[0])
        changed = {n: text for n, text in zip(nodes, versions, strict=True) if _dump_body(n) not in (before, *_STUBS)}
        whole = [text for node, text in changed.items() if not is_abridged(node, parse_cached(old).body)]
        versions = whole or [*changed.values()] or versions
    versions[-1] = _turn_wrappers_into_decorators(target, versions[-1], piece)
    if versions[-1] == old:
        return old
    new = fit_definition(versions[-1], old, file.unit, file.spellings, file.definitions[target.name])
    original = file.originals[target.id]
    return restore_annotations(restore_docstring(new, original), original) if file.keeps_descriptions else new


def _turn_wrappers_into_decorators(target: Target, text: str, piece: _Piece) -> str:
    """Return a function with a decorator in place of each statement such as `solve = cache(solve)`."""
    for node in piece.statements if target.kind == "function" else ():
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(wrapper, [ast.Name(wrapped)], [])) if (
                name == wrapped == target.name
            ):
                piece.extracted.add(node)
                text = f"{indentation(text)}@{ast.unparse(wrapper)}\n{text}"
    return text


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
            nodes = [
                node for node in nodes if _first_parameter_of(node) == _first_parameter_of(parse_cached(old).body[0])
            ]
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
    known = {name.rpartition(".")[2] for name, _ in find_definitions(parse_cached(old).body)}
    if not any(isinstance(node, Function) and node.name in known for node in nodes):
        return None
    piece.extracted.update(nodes)
    return merge_methods(
        old, [source_of(node, piece.lines) for node in nodes], file.unit, file.spellings, file.definitions[target.name]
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
    known = {ast.dump(node) for node in _flatten_classes(parse_cached(shown).body)}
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
