"""Puts a program into the user's files as they are today, or writes it as a patch."""

import ast
import builtins
import difflib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from evolve.errors import EvolveError, InvalidConfigError, RejectedError
from evolve.program import Program, Target
from evolve.source.additions import require_new_names
from evolve.source.definition import merge_decorators, remove_marks
from evolve.source.dependencies import is_import, select_needed, select_with_setup
from evolve.source.document import Document
from evolve.source.members import split_members
from evolve.source.names import bound_names, free_names, imported_names
from evolve.source.own_keys import MASK, find_keys, unmask
from evolve.source.project import Sources
from evolve.source.syntax import parse, source_of, span_of
from evolve.source.target_file import TargetFile

_NO_NEWLINE = b"\n\\ No newline at end of file\n"
_HUNK = re.compile(rb"^@@ -(\d+),(\d+) \+(\d+),(\d+) @@\n( [^\n]*\n)", re.MULTILINE)
"""Matches a hunk's header and its first line, if that line is context."""


def render_patch(sources: Sources, program: Program, root: Path | None = None) -> bytes:
    """Return a unified diff from the original to the program.

    Its context leaves out lines with a masked key. Where such a line must be in the diff, the key is read from the file
    under `root`. Without `root`, as for a patch that is stored or shown, the mask stays and Git refuses the patch.

    It has no `diff --git` line, which would make Git read the paths from the repository and not from the project.
    """
    parts = []
    for path, new in sources.render(program).items():
        old = sources.files[path].document.content
        if MASK.search(diff := _diff(path, old, new, context=3)):
            diff = _HUNK.sub(_drop_masked_context, _diff(path, old, new, context=1))
        if MASK.search(diff) and root and (root / path).is_file():
            diff = unmask(diff, find_keys(old, (root / path).read_bytes()))
        if _adds_a_mask_unchecked(diff, old):
            diff = _diff(path, old, new, context=len(old))
        parts.append(diff)
    return b"".join(parts)


def _diff(path: str, old: bytes, new: bytes, *, context: int) -> bytes:
    before, after = (io.BytesIO(version).readlines() for version in (old, new))
    old_name, new_name = (os.fsencode(f"{prefix}/{path}\t" if " " in path else f"{prefix}/{path}") for prefix in "ab")
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, old_name, new_name, n=context)
    return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)


def _adds_a_mask_unchecked(diff: bytes, old: bytes) -> bool:
    """Return whether a diff writes one of the file's masks, and quotes no masked line that would make Git refuse it."""
    quoted = b"".join(line for line in diff.splitlines() if not line.startswith(b"+"))
    return any(mask in diff and mask not in quoted for mask in MASK.findall(old))


def _drop_masked_context(hunk: re.Match[bytes]) -> bytes:
    """Drop a hunk's first line of context if it contains a mask.

    Git needs no context before a change. The context after it must stay, or Git expects the end of the file.
    """
    old_start, old_length, new_start, new_length = map(int, hunk.groups()[:4])
    if not MASK.search(hunk[5]):
        return hunk[0]
    return b"@@ -%d,%d +%d,%d @@\n" % (old_start + 1, old_length - 1, new_start + 1, new_length - 1)


def apply_program(sources: Sources, program: Program, root: Path) -> list[str]:
    """Write the program into the current files under `root`, all or none. Return the paths that changed."""
    changed = merge_program(sources, program, root)
    write_all({root / path: content for path, content in changed.items()})
    return list(changed)


def merge_program(sources: Sources, program: Program, root: Path) -> dict[str, bytes]:
    """Return the new content of each file under `root` that the program changes.

    Raises `EvolveError` if the program no longer fits a file.
    """
    changed = {}
    for path in sources.render(program):
        try:
            content = (root / path).read_bytes()
            new = _merge_program(*_restore_keys(sources.files[path], program, content), Document(path, content))
            _require_no_mask(sources.files[path], content, new)
        except (OSError, InvalidConfigError, RejectedError) as error:
            raise EvolveError(
                f"Nothing was changed. {error}\nUndo that change, or merge by hand what `evolve diff` prints."
            ) from error
        if new != content:
            changed[path] = new
    return changed


def _restore_keys(then: TargetFile, program: Program, real: bytes) -> tuple[TargetFile, Program]:
    """Return the run's file and the program, with the keys of the real file in place of their masks."""
    keys = find_keys(then.render(program), real) | find_keys(then.document.content, real)  # It may be applied already.
    if not keys:
        return then, program

    def restore(text: str) -> str:
        return unmask(text.encode(errors="surrogateescape"), keys).decode(errors="surrogateescape")

    file = TargetFile(Document(then.path, unmask(then.document.content, keys)), then.targets)
    targets = {target.id: restore(program.targets[target.id]) for target in then.targets}
    helpers = {then.path: tuple(map(restore, program.helpers.get(then.path, ())))}
    return file, replace(program, targets=targets, helpers=helpers)


def _require_no_mask(then: TargetFile, real: bytes, new: bytes) -> None:
    """Raise `RejectedError` if the new content would write a mask into the user's file."""
    if any(mask in new and mask not in real for mask in MASK.findall(then.document.content)):
        raise RejectedError(f"The program uses a key that {then.path} no longer holds.")


def _merge_program(then: TargetFile, program: Program, document: Document) -> bytes:
    """Return today's `document` with the program in it. Raises `RejectedError` if a target has since changed."""
    now = TargetFile(document, then.targets)

    def same(target: Target, text: str) -> bool:
        return _strip_settings(then, target, text) == _strip_settings(now, target, now.originals[target.id])

    def is_applied(target: Target) -> bool:
        text = program.targets[target.id]
        own, members = (text, []) if target.kind == "text" else split_members(text)
        return same(target, own) and all(member in document.text() for member in members)

    helpers = program.helpers.get(now.path, ())
    if all(map(is_applied, now.targets)) and all(helper in document.text() for helper in helpers):
        return document.content
    texts = {}
    for target in now.targets:
        if not same(target, then.originals[target.id]):
            raise RejectedError(f"{target.id} has changed since the run.")
        _require_new_members(now, target, program.targets[target.id])
        new, current = program.targets[target.id], now.originals[target.id]
        texts[target.id] = merge_decorators(new, current, now.spellings) if _may_be_marked(target) else new
    missing = tuple(_find_missing_helpers(now, helpers))
    merged = now.render(replace(program, targets=texts, helpers={now.path: missing}))
    if document.is_python:
        _require_needed_names(then, program, TargetFile(Document(now.path, merged), now.targets))
    return merged


def _require_new_members(file: TargetFile, target: Target, text: str) -> None:
    """Raise `RejectedError` if a method brings a member that its class now has."""
    owner = target.name.rpartition(".")[0]
    for name in sorted(bound_names(parse(text).body[1:])) if target.kind != "text" else ():
        if f"{owner}.{name}" in file.definitions:
            raise RejectedError(f"The program adds `{name}` to {owner}, which now has a member of that name.")


def _require_needed_names(then: TargetFile, program: Program, merged: TargetFile) -> None:
    """Raise `RejectedError` if the program uses a name that its file had in the run, and that `merged` lacks."""
    before = TargetFile(Document(then.path, then.render(program)), then.targets)
    edited = [span for target, span in merged.spans.items() if program.targets[target.id] != then.originals[target.id]]
    lines = {line for span in edited for line in range(span.start + 1, span.end + 1)}
    own = [node for node in ast.walk(merged.module) if getattr(node, "lineno", 0) in lines]
    around = [node for node in merged.module.body if lines.intersection(range(node.lineno, (node.end_lineno or 0) + 1))]
    names = free_names(around) & {node.id for node in own if isinstance(node, ast.Name)}
    others = list(_list_other_statements(merged).values())
    used = [node for text in select_needed(others, names) for node in parse(text).body]
    absent = (names | free_names(used)) - merged.defined
    lost = absent & before.defined
    if _list_star_imports(before) - _list_star_imports(merged):
        lost |= absent - vars(builtins).keys()
    nodes = [*own, *(node for statement in used for node in ast.walk(statement))]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    kept = {name.rpartition(".")[2] for name in merged.definitions}
    kept |= {n.attr for n in ast.walk(merged.module) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    for name in before.definitions:
        owner, _, member = name.rpartition(".")
        if member in attributes - kept and merged.is_class(owner) and not _has_bases(merged.definitions[owner]):
            lost.add(name)
    if lost:
        raise RejectedError(f"The program needs `{min(lost)}`, which {merged.path} no longer has.")


def _has_bases(node: ast.stmt) -> bool:
    return isinstance(node, ast.ClassDef) and bool(node.bases)


def _list_star_imports(file: TargetFile) -> set[str]:
    return {ast.dump(node) for node in file.imports if node.names[0].name == "*"}


def _find_missing_helpers(file: TargetFile, helpers: tuple[str, ...]) -> Iterator[str]:
    for helper in helpers:
        if helper not in (file.document.lines[statement.lineno - 1] for statement in file.imports):
            require_new_names(file, helper)
            yield helper


def _strip_settings(file: TargetFile, target: Target, text: str) -> str:
    """Return a target's text without Evolve's decorators, whose settings may change without changing the target."""
    return remove_marks(text, file.spellings) if _may_be_marked(target) else text


def _may_be_marked(target: Target) -> bool:
    return target.kind in ("function", "class")


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Give existing files new content, all or none. Each keeps its owner, its mode and its links.

    A file is replaced by a complete new one where that loses nothing, so that a crash cannot leave half of it.
    """
    drafts: dict[Path, str] = {}
    overwritten: dict[Path, bytes] = {}
    real = {path.resolve(): content for path, content in contents.items()}
    try:
        for path, content in real.items():
            if draft := _write_draft(path, content):
                drafts[path] = draft
        for path in (path for path in real if path not in drafts):
            overwritten[path] = path.read_bytes()
            _overwrite(path, real[path])
    except OSError as error:
        for name in drafts.values():
            os.unlink(name)
        for written, content in overwritten.items():
            with suppress(OSError):  # The file that could not be written is among them.
                _overwrite(written, content)
        raise EvolveError(f"Nothing was changed: cannot write {path} ({error.strerror}).") from error
    for path, name in drafts.items():
        os.replace(name, path)


def _write_draft(path: Path, content: bytes) -> str | None:
    """Write a file that can take the place of `path`, and return its name. Return `None` if no other file can."""
    old = path.stat()
    if old.st_nlink > 1:
        return None
    with ExitStack() as on_failure, suppress(PermissionError):
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as draft:
            on_failure.callback(os.unlink, draft.name)
            new = os.fstat(draft.fileno())
            if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                os.chown(draft.name, old.st_uid, old.st_gid)
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        shutil.copystat(path, draft.name)  # The mode, and extended attributes such as access lists.
        os.utime(draft.name)
        on_failure.pop_all()
        return draft.name
    return None


def _overwrite(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def rebase_program(program: Program, then: Sources, now: Sources) -> Program:
    """Move a program from the sources that it was made for to today's sources.

    Targets that it lacks stay as they are. Raises `InvalidConfigError` if it no longer fits.
    """
    targets = dict(now.original("").targets)
    if gone := [id for id in program.targets if id not in targets]:
        raise InvalidConfigError(f"It has {', '.join(gone)}, and the targets are now {', '.join(targets)}.")
    targets.update(program.targets)
    helpers = {
        path: _collect_helpers(program, file, now.files[path])
        for path, file in then.files.items()
        if file.document.is_python
    }
    moved = Program(id=program.id, targets=targets, helpers=helpers)
    for path in helpers:
        _require_no_clash(now.files[path], moved)
    return moved


def _collect_helpers(program: Program, then: TargetFile, now: TargetFile) -> tuple[str, ...]:
    """Return the program's helpers, and what it uses that the file has since lost, such as an import."""
    lost = [text for node, text in _list_other_statements(then).items() if bound_names([node]) - now.defined]
    helpers = program.helpers.get(then.path, ())
    wanted = select_with_setup([*lost, *helpers], _find_names_used_by(then, program.targets), helpers)
    # All or none: one that is left out could be the only way by which the targets reach another.
    return () if set(wanted) <= set(_list_other_statements(now).values()) else tuple(wanted)


def _require_no_clash(file: TargetFile, program: Program) -> None:
    """Raise `InvalidConfigError` if one of the program's helpers conflicts with a name in the file.

    A helper goes just above its target, where it would hide an applied copy that the user has since edited.
    """
    rest, helpers = _list_other_statements(file), program.helpers[file.path]
    if not helpers:
        return
    try:
        rendered = parse(file.document.decode(file.render(program)).lstrip("\ufeff")).body
    except SyntaxError as error:
        raise InvalidConfigError(f"With it, {file.path} is not valid Python: {error.msg}.") from error
    own = {name: ast.dump(node) for text in helpers for node in parse(text).body for name in bound_names([node])}
    last = {name: ast.dump(node) for node in rendered for name in bound_names([node])}
    changed = {name for node in rest for name in bound_names([node]) if own.get(name, ast.dump(node)) != ast.dump(node)}
    changed -= {name for text in helpers if is_import(text) for name in _find_identical_imports(text, file)}
    of_targets = select_needed(list(rest.values()), _find_names_used_by(file, file.originals))
    others = [node for node, text in rest.items() if text not in of_targets and not bound_names([node]) & own.keys()]
    if clashes := sorted(name for name in changed if last[name] != own[name] or name in free_names(others)):
        raise InvalidConfigError(f"It brings its own `{clashes[0]}`, and {file.path} now has another of that name.")


def _list_other_statements(file: TargetFile) -> dict[ast.stmt, str]:
    """Return the top-level statements that contain no target, each with its text."""
    lines, targets = file.document.lines, file.spans.values()
    spans = ((node, span_of(node, lines)) for node in file.module.body)
    outside = (node for node, span in spans if not any(t.start < span.end and span.start < t.end for t in targets))
    return {node: source_of(node, lines) for node in outside}


def _find_names_used_by(file: TargetFile, texts: Mapping[str, str]) -> set[str]:
    return free_names(node for each in file.targets if each.kind != "text" for node in parse(texts[each.id]).body)


def _find_identical_imports(text: str, file: TargetFile) -> set[str]:
    return {name for name, full in imported_names(parse(text).body).items() if file.imported.get(name) == full}
