"""Keeps a proposal's changes to existing constants, helpers and imports, as renamed copies that only its code uses.

The rest of the file keeps the originals, so the scorer is as it was. Where a copy would not behave as the proposal
meant, the proposal is rejected. A change that the targets do not use is dropped.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import count
from pathlib import PurePosixPath

from evolve.errors import RejectedError
from evolve.source.additions import split_import
from evolve.source.definition import remove_marks
from evolve.source.dependencies import find_names_read_immediately
from evolve.source.members import Statement
from evolve.source.names import (
    Definition,
    Function,
    bound_names,
    changed_names,
    free_names,
    imported_names,
    is_main_guard,
    list_nodes,
    walk_scope,
)
from evolve.source.rename import rename_globals
from evolve.source.restatement import find_provided_names, is_abridged, is_restatement
from evolve.source.syntax import parse_cached, reindent, source_of, span_of, split_lines
from evolve.source.target_file import TargetFile


@dataclass(frozen=True)
class ProposedCode:
    """The code that is proposed for one file."""

    targets: Mapping[str, str]
    inherited: Sequence[str]
    """The parent's helpers."""
    statements: Sequence[Statement]
    """The proposal's top-level statements, other than the targets."""
    changes: str = ""
    """The proposal's new versions of existing names, as it wrote them. `make_changes_private` fills this in."""
    has_copies: bool = False
    unused: Sequence[ast.stmt] = ()
    """The changes to existing names that are left out, because the targets do not use them."""


def make_changes_private(file: TargetFile, code: ProposedCode, others: Iterable[TargetFile] = ()) -> ProposedCode:
    """Return the code with a renamed copy of each existing name that it changes and uses.

    The helpers between the targets and such a name are copied too. `others` are the other files that the statements
    may be quoting. Raises `RejectedError`, with the name, if a change cannot be made private.
    """
    if not code.statements:
        return code
    return _Copier(_index_file(file), code, [_index_file(other) for other in others]).copy()


class _FileIndex:
    """Which statements of a file provide each top-level name, and which code uses it."""

    def __init__(self, file: TargetFile) -> None:
        self.file = file
        self.of_targets = {target.name.partition("#")[0].partition(".")[0] for target in file.targets}
        """The top-level names that are targets, or have one inside."""
        self.providers: dict[str, list[ast.stmt]] = {}
        for node in file.module.body:
            for name in () if is_main_guard(node) else self.find_provided(node):
                self.providers.setdefault(name, []).append(node)
        originals = [node for text in _list_code(file, file.originals) for node in parse_cached(text).body]
        self.used = self._follow(free_names(originals))
        """The names that the original targets use, directly or not."""
        inside = {node for name in self.used for node in self.providers.get(name, ())}
        rest = [part for node in file.module.body if node not in inside for part in self._cut_targets(node)]
        self.shared = self._follow(free_names(rest))
        """The names that code other than the targets and their helpers uses."""
        self.written = _find_written_names(file.module.body)

    def find_provided(self, node: ast.stmt) -> set[str]:
        """Return the names that a statement provides. A call such as `random.seed(1)` does not provide its module."""
        return find_provided_names(node) - (self.file.imported.keys() - bound_names([node]))

    def _cut_targets(self, node: ast.stmt) -> Iterator[ast.AST]:
        """Yield the parts of a statement that lie outside the targets."""
        span = span_of(node, self.file.document.lines)
        within = [each for each in self.file.spans.values() if each.start < span.end and span.start < each.end]
        if not within:
            yield node
        elif not any(each.start <= span.start and span.end <= each.end for each in within):
            for child in ast.iter_child_nodes(node):
                yield from self._cut_targets(child) if isinstance(child, ast.stmt) else [child]

    def _follow(self, names: set[str]) -> set[str]:
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in found and name not in self.of_targets:
                found.add(name)
                pending += free_names(self.providers.get(name, ()))
        return found


@lru_cache(maxsize=16)
def _index_file(file: TargetFile) -> _FileIndex:
    return _FileIndex(file)


class _Copier:
    """Works out which names one proposal changes and uses, and copies them."""

    def __init__(self, index: _FileIndex, code: ProposedCode, others: Sequence[_FileIndex]) -> None:
        self._index, self._file, self._code, self._others = index, index.file, code, others
        self._lines = dict(pair for statement in code.statements for pair in _split_imports(statement))
        self._proposed: dict[str, list[ast.stmt]] = {}
        for node in self._lines:
            if not is_main_guard(node) and not bound_names([node]) & index.of_targets:
                for name in index.find_provided(node):
                    self._proposed.setdefault(name, []).append(node)
        self._inherited = [parse_cached(text).body[0] for text in code.inherited]
        self._targets = [node for text in _list_code(self._file, code.targets) for node in parse_cached(text).body]
        self._changed = {name: new for name in self._proposed if (new := self._find_changes(name))}
        self._reached: dict[str, list[ast.stmt]] = {}
        """The statements behind each name that the new targets use."""
        self._members: dict[str, list[ast.stmt]] = {}
        """The members of the file's classes that they may use, by qualified name."""
        self._attributes: set[str] = set()
        self._follow_uses()

    def copy(self) -> ProposedCode:
        """Return the proposed code, with the copies."""
        self._require_same_members()
        causes = self._find_names_to_copy()
        changes = "".join(self._format(node, set()) for nodes in self._changed.values() for node in nodes)
        unused = [node for name, nodes in self._changed.items() if name not in causes for node in nodes]
        if not causes:
            return replace(self._code, changes=changes, unused=unused)
        for name, cause in causes.items():
            if obstacle := self._find_obstacle(name):
                raise self._refuse(cause, obstacle)
        renames = {name: self._choose_name(name) for name in causes}

        def rename(text: str) -> str:
            return rename_globals(text, renames, self._file.spellings)

        copies = dict.fromkeys(node for name in causes for node in self._reached[name])
        kept = {node for node in self._lines if self._index.find_provided(node).isdisjoint(causes)}
        of_the_file = sorted(copies.keys() - self._lines.keys(), key=lambda node: node.lineno)
        built_on = [node for node in of_the_file if self._index.find_provided(node) & self._changed.keys()]
        texts = [
            rename(self._format(node, bound_names([node]) - causes.keys() if node in copies else set()))
            for node in dict.fromkeys((*built_on, *self._lines, *of_the_file))
            if node in kept or node in copies
        ]
        own = {target.id for target in self._file.targets if target.kind != "text"}
        return ProposedCode(
            targets={id: rename(text) if id in own else text for id, text in self._code.targets.items()},
            inherited=[rename(text) for text in self._code.inherited],
            statements=[(node, split_lines(text)) for text in texts for node in parse_cached(text).body],
            changes=changes,
            has_copies=True,
            unused=unused,
        )

    def _format(self, node: ast.stmt, also_bound: set[str]) -> str:
        """Return a statement's text. What a copy binds on the way, such as a loop's variable, gets a new name too."""
        text = reindent(source_of(node, self._lines.get(node, self._file.document.lines)), "", self._file.unit)
        taken = also_bound & self._file.defined - {"_"}
        return rename_globals(text, {name: self._choose_name(name) for name in taken}, self._file.spellings)

    def _find_changes(self, name: str) -> list[ast.stmt]:
        """Return the proposed statements that give an existing name another meaning."""
        if name not in self._index.providers or name in self._index.of_targets or name == "_":
            return []
        old = [node for index in (self._index, *self._others) for node in index.providers.get(name, ())]
        module = PurePosixPath(self._file.path).stem

        def is_change(node: ast.stmt) -> bool:
            if imported := imported_names([node]).get(name):
                same = {imported_names(walk_scope([each])).get(name) for each in old}
                return imported not in same and imported.split(".")[-2:] != [module, name]
            if isinstance(node, ast.ClassDef) and isinstance(old[0], ast.ClassDef):
                return any(_find_changed_members(name, node, old[0], self._file))
            return not is_restatement(name, node, old)

        return list(filter(is_change, self._proposed[name]))

    def _find_statements(self, name: str) -> list[ast.stmt]:
        """Return the statements that provide a name, as the proposal means them."""
        old, proposed = self._index.providers.get(name, []), self._proposed.get(name, [])
        if not old:
            return proposed or [node for node in self._inherited if name in find_provided_names(node)]
        if not (new := self._changed.get(name)) or self._is_shared_class(name):
            return old
        fillers = [node for node in proposed if not _defines(name, node)]
        if definitions := [node for node in new if _defines(name, node)]:
            return [definitions[-1], *fillers]
        quoted = [node for node in proposed if _defines(name, node) and not is_abridged(node, old)]
        return [quoted[-1], *fillers] if quoted else [*old, *new]

    def _is_shared_class(self, name: str) -> bool:
        """Return whether objects of a class may pass between the targets and other code."""
        is_class = self._file.is_class(name) and isinstance(self._proposed[name][-1], ast.ClassDef)
        return is_class and name in self._index.shared

    def _follow_uses(self) -> None:
        """Find the names, attributes and members that the new targets use, directly or not."""
        members = {
            name: node
            for name, node in self._file.definitions.items()
            if self._file.is_class(name.rpartition(".")[0]) and not self._is_in_a_target(node)
        }
        pending = list(self._targets)
        while pending:
            nodes, pending = pending, []
            for name in free_names(nodes) - self._reached.keys() - self._index.of_targets:
                self._reached[name] = self._find_statements(name)
                pending += self._reached[name]
            self._attributes |= {node.attr for node in list_nodes(nodes) if isinstance(node, ast.Attribute)}
            for name, node in members.items():
                owner, _, member = name.partition("#")[0].rpartition(".")
                is_own = owner in self._index.of_targets and member in ("__init__", "__post_init__")
                if name not in self._members and (member in self._attributes or is_own):
                    is_copied = owner in self._reached and owner not in self._index.shared
                    self._members[name] = [] if is_copied else [node]
                    pending += self._members[name]

    def _is_in_a_target(self, node: ast.stmt) -> bool:
        return any(span.start < node.lineno <= span.end for span in self._file.spans.values())

    def _require_same_members(self) -> None:
        """Refuse a used change to a class that cannot be copied, or to a function that has a target inside."""
        for owner, old, new in self._pair_owners():
            for member in _find_changed_members(owner, new, old, self._file):
                name = member.rpartition(".")[2]
                if member not in self._file.definitions and name in bound_names(self._targets):
                    continue  # A new member, which is kept with the target that uses it.
                if isinstance(old, Function):
                    is_used = name in self._reached
                else:
                    is_used = name in self._attributes or name.startswith("__") or member == owner
                if is_used:
                    raise self._refuse(member, f"other code uses `{owner}` too")

    def _pair_owners(self) -> Iterator[tuple[str, Definition, Definition]]:
        """Yield each class or function that cannot be copied, with its old and its proposed version."""
        for node in walk_scope(self._lines):
            old = self._file.definitions.get(node.name) if isinstance(node, Definition) else None
            if isinstance(node, Definition) and isinstance(old, Definition) and not self._is_in_a_target(old):
                is_shared = isinstance(old, ast.ClassDef) and node.name in self._index.shared
                if type(node) is type(old) and (node.name in self._index.of_targets or is_shared):
                    yield node.name, old, node
        loose = [node for node in self._lines if bound_names([node]).isdisjoint({*self._reached, *self._file.defined})]
        for owner in dict.fromkeys(target.name.rpartition(".")[0] for target in self._file.targets):
            if isinstance(old := self._file.definitions.get(owner), ast.ClassDef):  # Members without their class.
                new = ast.parse("class _: pass").body[0]
                assert isinstance(new, ast.ClassDef)
                new.body = [node for node in loose if bound_names([node]) & bound_names(old.body)]
                yield owner, old, new

    def _find_names_to_copy(self) -> dict[str, str]:
        """Map each name that needs a copy to the changed name that it depends on."""
        causes = {n: n for n in self._changed if n in self._reached and not self._is_shared_class(n)}
        uses = {name: free_names(nodes) for name, nodes in (self._reached | self._members).items()} if causes else {}
        pending = list(causes)
        for used in pending:
            for name in sorted(name for name, names in uses.items() if used in names and name not in causes):
                if name in self._members:
                    raise self._refuse(causes[used], f"`{name}` uses it, and is no target")
                causes[name] = causes[used]
                pending.append(name)
        return {name: cause for name, cause in causes.items() if name in self._index.providers}

    def _find_obstacle(self, name: str) -> str | None:
        """Return why a copy of this name would not do what the proposal meant, if there is a reason."""
        index, nodes = self._index, self._reached[name]
        old, is_shared = index.providers[name], name in index.shared
        if name not in index.used and any(node in old for node in nodes):
            return f"`{name}` would have to be copied, and the original targets do not use it"
        if is_shared and name in index.written | self._written:
            return f"other code shares `{name}`, which changes as the program runs"
        if name not in self._changed:
            is_function = all(isinstance(node, Function) for node in old)
            return None if is_function or not is_shared else f"`{name}` is built from it, and other code uses that too"
        if any(is_abridged(node, old) for node in nodes):
            return "part of the new version is left out"
        if len(nodes) == 1 and not all(_defines(name, node) for node in old):
            return "other statements of the file fill it"
        if isinstance(nodes[0], ast.Import) and "." in nodes[0].names[0].name and not nodes[0].names[0].asname:
            return "that import cannot be given another name"
        if isinstance(nodes[0], ast.ClassDef) and isinstance(old[0], ast.ClassDef):
            missing = bound_names(old[0].body) - bound_names(nodes[0].body)
            if any(member in self._attributes or member.startswith("__") for member in missing):
                return "part of the new version is left out"
        return None

    @cached_property
    def _written(self) -> set[str]:
        return _find_written_names([*self._targets, *(node for nodes in self._reached.values() for node in nodes)])

    def _choose_name(self, name: str) -> str:
        """Return a free name that says whose copy it is, such as `RATE_FOR_GUESS`."""
        targets = [target for target in self._file.targets if target.kind != "text"]
        edited = [target for target in targets if self._code.targets[target.id] != self._file.originals[target.id]]
        owner = (edited or targets)[0].name.partition("#")[0].rpartition(".")[2].strip("_")
        if name.isupper():
            stem = f"{name}_FOR_{owner.upper()}"
        elif name.lstrip("_")[:1].isupper():
            stem = f"{name}For{owner.title().replace('_', '')}"
        else:
            stem = f"{name}_for_{owner.lower()}"
        stem = re.sub("^__+", "_", stem)  # A class would mangle a name that starts with two underscores.
        return next(new for n in count(1) if (new := stem if n == 1 else f"{stem}_{n}") not in self._taken)

    @cached_property
    def _taken(self) -> set[str]:
        nodes = [*self._targets, *(node for nodes in self._reached.values() for node in nodes)]
        local = {getattr(each, "id", None) or getattr(each, "arg", "") for node in nodes for each in ast.walk(node)}
        return self._file.reserved | local

    def _refuse(self, name: str, reason: str) -> RejectedError:
        return RejectedError(
            f"The code changes `{name}`, which is not a target. That change cannot be kept, because {reason}. "
            f"Leave `{name}` as it is, and use a new top-level name or make the change inside the target."
        )


def _list_code(file: TargetFile, texts: Mapping[str, str]) -> list[str]:
    """Return the texts of the file's Python targets, without Evolve's decorators."""
    return [remove_marks(texts[target.id], file.spellings) for target in file.targets if target.kind != "text"]


def _split_imports(statement: Statement) -> list[Statement]:
    """Return a statement as it is, or an import as one statement for each name."""
    if not isinstance(statement[0], ast.Import | ast.ImportFrom):
        return [statement]
    return [(parse_cached(text).body[0], [text]) for _, text in split_import(statement[0])]


def _defines(name: str, node: ast.stmt) -> bool:
    """Return whether a statement gives a name a value that does not build on its earlier one."""
    is_update = isinstance(node, ast.AugAssign | ast.For | ast.While) or (
        isinstance(node, ast.Assign) and name in find_names_read_immediately(node)
    )
    return name in bound_names([node]) and not is_update


def _find_written_names(statements: Sequence[ast.stmt]) -> set[str]:
    """Return the top-level names that functions, or the script's main block, rebind or change in place."""
    names: set[str] = set()
    for statement in statements:
        if is_main_guard(statement):
            names |= bound_names([statement]) | changed_names(statement)
        for node in ast.walk(statement):
            if isinstance(node, Function):
                changed = bound_names(node.body).union(*map(changed_names, node.body))
                names |= changed & free_names([node])
    imported = imported_names(walk_scope(statements))
    return names - imported.keys()


def _find_changed_members(owner: str, new: Definition, old: Definition, file: TargetFile) -> Iterator[str]:
    """Yield the qualified names that `new` adds to a class or function or changes in it, except the targets."""
    if isinstance(new, ast.ClassDef) and isinstance(old, ast.ClassDef):
        heads = [{*map(ast.dump, (*each.bases, *each.keywords, *each.decorator_list))} for each in (new, old)]
        if heads[0] - heads[1]:
            yield owner
    targets = {target.name.partition("#")[0] for target in file.targets}
    for node in new.body:
        for name in sorted(find_provided_names(node)):
            member, before = f"{owner}.{name}", [each for each in old.body if name in find_provided_names(each)]
            if member in targets:
                continue
            if isinstance(node, Definition) and before and any(each.startswith(f"{member}.") for each in targets):
                if isinstance(before[-1], Definition):
                    yield from _find_changed_members(member, node, before[-1], file)
            elif not is_restatement(name, node, before):
                yield member
