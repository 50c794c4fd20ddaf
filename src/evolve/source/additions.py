"""Chooses the imports, helpers, constants and settings that a program adds to a file."""

import ast
import builtins
import copy
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count

from evolve.errors import RejectedError
from evolve.source.definition import remove_marks
from evolve.source.dependencies import find_names_read_immediately, is_import, select_needed, sort_by_dependency
from evolve.source.effects import (
    describe_setting,
    find_effects,
    follow_names,
    index_providers,
    is_setup,
    list_variables,
    shows_or_tests,
)
from evolve.source.names import (
    Definition,
    Function,
    bound_by,
    bound_names,
    changed_names,
    free_names,
    imported_names,
    is_main_guard,
    list_nodes,
    walk_scope,
)
from evolve.source.rename import rename_globals
from evolve.source.restatement import find_provided_names
from evolve.source.syntax import parse_cached, reindent, source_of
from evolve.source.target_file import TargetFile


def select_helpers(
    file: TargetFile,
    targets: Mapping[str, str],
    inherited: Sequence[str],
    proposed: Iterable[tuple[ast.stmt, Sequence[str]]],
    *,
    allows_settings: bool,
) -> tuple[tuple[str, ...], list[ast.stmt]]:
    """Return the statements that the targets need, in the order in which they must run, and the new ones left out.

    They are chosen from the parent's helpers (`inherited`) and the `proposed` statements. Each proposed statement comes
    with the lines of the text that it was parsed from. `allows_settings` is whether they may set up libraries.
    """
    brought = [text for statement, lines in proposed for text in _extract_helpers(file, statement, lines)]
    if not brought and not inherited:
        return (), []
    brought = _keep_last_definitions(brought)
    new = [parse_cached(text).body[0] for text in brought]
    imports = imported_names(walk_scope(new)).keys()
    replaced = bound_names(node for node in new if not isinstance(node, ast.For) and not is_main_guard(node)) - {"_"}
    settings = set(map(describe_setting, new))
    kept = [text for text in inherited if not _is_replaced(parse_cached(text).body[0], replaced, imports, settings)]
    code = [node for target in file.targets if target.kind != "text" for node in parse_cached(targets[target.id]).body]
    chosen = _Selection(file, [*kept, *brought], code, allows_settings).select()
    for text in chosen:
        require_new_names(file, text)
    helpers = _order(chosen)
    _require_defined_in_time(file, targets, helpers)
    return helpers, [
        node for text, node in zip(brought, new, strict=True) if text not in chosen and not is_import(text)
    ]


class _Selection:
    """Chooses among the statements that are offered to one file."""

    def __init__(
        self, file: TargetFile, offered: Sequence[str], targets: Sequence[ast.stmt], allows_settings: bool
    ) -> None:
        self._allows_settings = allows_settings
        self._file, self._offered, self._targets = file, offered, targets
        self._trees = {text: parse_cached(text).body[0] for text in offered}
        self._own = index_providers(self._trees.values())
        self._data = list_variables(self._trees.values())
        self._libraries = {*file.imported, *imported_names(walk_scope(self._trees.values()))}
        self._providers = index_providers([*file.module.body, *self._trees.values()])

    def select(self) -> list[str]:
        """Return what the targets use, and what sets things up for them, without examples of use."""
        trees = {text: tree for text, tree in self._trees.items() if not self._changes_the_file(tree)}
        demos = {text: tree for text, tree in trees.items() if self._is_demo(tree)}
        plain = [text for text in self._offered if text in trees and text not in demos]
        names = free_names(self._targets)
        needed = names | free_names(trees[text] for text in select_needed(plain, names))
        fillers = [text for text, tree in demos.items() if self._find_filled(tree) & needed]
        for_demos = (free_names(demos.values()) & self._data) - needed
        setup = [
            text for text in plain if self._is_setup(trees[text], needed) and not free_names([trees[text]]) & for_demos
        ]
        setup += [text for text in plain if self._is_registered(trees[text])]
        names |= free_names(trees[text] for text in (*fillers, *setup))
        chosen = {*fillers, *setup, *select_needed(plain, names)}
        return [text for text in self._offered if text in chosen]

    def _find_filled(self, statement: ast.stmt) -> set[str]:
        """Return the new names that a statement binds or changes, itself or through a new function."""
        if is_main_guard(statement):
            return set()
        called = [
            node
            for name, _ in find_effects([statement])
            for node in self._own.get(name, ())
            if isinstance(node, Function)
        ]
        changed = {
            name for node in called for each in node.body for name in find_provided_names(each) & free_names([node])
        }
        return (find_provided_names(statement) | changed) & self._own.keys() - (
            self._libraries - bound_names([statement])
        )

    def _changes_the_file(self, statement: ast.stmt) -> bool:
        """Return whether a statement changes an object of the file. A target may get an attribute that it uses."""
        existing = self._file.defined - self._libraries - bound_names([statement])
        for name, node in find_effects([statement]):
            if isinstance(node, ast.Call):
                is_allowed = isinstance(node.func, ast.Name) or not isinstance(
                    statement, ast.Expr | ast.For | ast.While
                )
            else:
                is_allowed = name in self._file.target_names and getattr(node, "attr", "") in self._attributes
            if name in existing and not is_allowed:
                return True
        return False

    @cached_property
    def _attributes(self) -> set[str]:
        """The attributes that the targets use."""
        return {node.attr for node in list_nodes(self._targets) if isinstance(node, ast.Attribute)}

    def _is_registered(self, statement: ast.stmt) -> bool:
        """Return whether a definition's decorator is the file's, and reaches a variable that the targets use."""
        decorators = free_names(getattr(statement, "decorator_list", ())) & self._file.defined - self._libraries
        if not decorators:
            return False
        variables = follow_names(decorators, self._providers) & list_variables(self._file.module.body)
        return bool(variables and variables & follow_names(free_names(self._targets), self._providers))

    def _is_demo(self, statement: ast.stmt) -> bool:
        """Return whether a statement runs a target, prints or tests, itself or through a function that it calls."""
        if isinstance(statement, Definition | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign):
            return False
        called = (node for name, _ in find_effects([statement]) for node in self._providers.get(name, ()))
        return (
            is_main_guard(statement)
            or shows_or_tests([statement])
            or any(shows_or_tests(node.body) for node in called if isinstance(node, Function))
            or not follow_names(free_names([statement]), self._providers).isdisjoint(self._file.target_names)
        )

    def _is_setup(self, statement: ast.stmt, needed: set[str]) -> bool:
        """Return whether a statement can run, and acts on a library, on the file or on something that is needed."""
        unknown = free_names([statement]) - self._providers.keys() - vars(builtins).keys() - {"__file__"}
        if (unknown and "*" not in self._file.defined) or not is_setup(statement, self._data):
            return False
        names = {name for name, _ in find_effects([statement])} - self._data
        reached = follow_names(names, self._own)
        bodies = [each for name in reached for node in self._own.get(name, ()) for each in getattr(node, "body", ())]
        if names & self._libraries or any(name in self._libraries for name, _ in find_effects(bodies)):
            return self._allows_settings
        return bool(names & self._file.defined or (reached - self._libraries) & needed & self._own.keys())


def _is_replaced(helper: ast.stmt, names: set[str], imports: Collection[str], settings: set[str]) -> bool:
    """Return whether a parent's helper gives way to a proposal that binds these names and makes these settings."""
    provided = bound_names([helper]) | changed_names(helper).difference(imports)
    return describe_setting(helper) in settings or not provided.isdisjoint(names)


def _order(helpers: Sequence[str]) -> tuple[str, ...]:
    """Put the imports first, except those that a setting before them may be meant for, such as `os.environ`."""
    data = list_variables(parse_cached(text).body[0] for text in helpers)
    first, rest, follows_setup = [], list[str](), False
    for text in helpers:
        tree = parse_cached(text).body[0]
        follows_setup |= is_setup(tree, data)
        packages = {full.partition(".")[0] for full in imported_names([tree]).values()}
        if is_import(text) and (not follows_setup or packages <= sys.stdlib_module_names):
            first.append(text)
        elif not is_import(text) or text not in (*first, *rest):
            rest.append(text)
    return (*dict.fromkeys(first), *sort_by_dependency(rest))


def _require_defined_in_time(file: TargetFile, targets: Mapping[str, str], helpers: Sequence[str]) -> None:
    """Raise `RejectedError` if a helper is built from something that does not exist by the time that it is needed."""
    in_main = file.defined - index_providers(file.module.body).keys() - {"_"}
    for line, text in file.locate_helpers(targets, [text for text in helpers if not is_import(text)]):
        tree = parse_cached(text).body[0]
        if names := sorted(find_names_read_immediately(tree) & in_main):
            raise RejectedError(f"New top-level code reads `{names[0]}`, which only the script's main block sets.")
        for target in (each for each in file.targets if each.kind != "text" and file.spans[each].start < line):
            if names := sorted(
                find_names_read_immediately(parse_cached(targets[target.id]).body[0]) & bound_names([tree])
            ):
                raise RejectedError(
                    f"{target.name} reads `{names[0]}` where it is defined, but that is built from code further down. "
                    "Read it in the body."
                )


def _keep_last_definitions(helpers: Sequence[str]) -> list[str]:
    """Keep only the last definition of each name, because a reply may show a helper twice."""
    trees = [parse_cached(text).body[0] for text in helpers]
    keys = [tree.name if isinstance(tree, Definition) and tree.name != "_" else n for n, tree in enumerate(trees)]
    return list(dict(zip(keys, helpers, strict=True)).values())


def require_new_names(file: TargetFile, helper: str) -> None:
    """Refuse a helper that would change what a name means to the rest of the file."""
    statements = parse_cached(helper).body
    starred = {
        f"{node.module}." for node in file.imports if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
    }
    repeated = {
        name
        for name, full in imported_names(walk_scope(statements)).items()
        if file.imported.get(name) == full or (name not in file.defined and full.removesuffix(name) in starred)
    }
    for name in sorted(bound_names(statements) - repeated):
        if name in file.reserved or (name.startswith("__") and name.endswith("__")):
            raise RejectedError(f"New code may not define `{name}`, because {file.path} already uses that name.")


def _extract_helpers(file: TargetFile, statement: ast.stmt, lines: Sequence[str]) -> Iterator[str]:
    """Yield the text of each helper that a proposed statement could add to the file."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        yield from _find_new_imports(file, statement)
        return
    is_text = isinstance(statement, ast.Expr) and not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    if is_text or ast.dump(statement) in file.statement_dumps:
        return
    text = remove_marks(reindent(source_of(statement, lines), "", file.unit), file.spellings)
    if isinstance(statement, ast.For) and changed_names(statement) - (file.defined - file.imported.keys()):
        yield _rename_loop_variables(file, statement, text)
    elif is_main_guard(statement) or not bound_names([statement]) & (file.defined - {"_"}):
        yield text


def _rename_loop_variables(file: TargetFile, loop: ast.For, text: str) -> str:
    """Return a loop that fills a new table, with other names for its variables where the file uses theirs."""
    taken = file.reserved | free_names([loop])
    variables = bound_names(node.target for node in walk_scope([loop]) if isinstance(node, ast.For))
    renames = {
        name: next(new for n in count(1) if (new := f"_{name}_{n}") not in taken)
        for name in variables & file.reserved - {"_"}
    }
    return rename_globals(text, renames, file.spellings)


def _find_new_imports(file: TargetFile, statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
    """Yield one import statement for each imported name that the file lacks."""
    present = {single for known in file.imports for _, single in split_import(known)}
    for name, single in split_import(statement):
        if single in present or single.startswith("from __future__ "):
            continue
        if name == "*":
            raise RejectedError(f"`{single.strip()}` could rebind any name. Import the names that the code needs.")
        yield single


def split_import(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with a statement that imports only that name."""
    for alias in statement.names:
        single = copy.copy(statement)
        single.names = [alias]
        yield bound_by(alias), ast.unparse(single) + "\n"
