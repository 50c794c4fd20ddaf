"""Chooses the imports, helpers and constants that a program adds to a file."""

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence

from evolve.errors import RejectedError
from evolve.source.definition import remove_marks
from evolve.source.dependencies import find_names_read_immediately, is_import, select_needed, sort_by_dependency
from evolve.source.names import (
    Definition,
    bound_by,
    bound_names,
    changed_names,
    free_names,
    imported_names,
    is_main_guard,
    root_name,
    walk_scope,
)
from evolve.source.syntax import parse, reindent, source_of
from evolve.source.target_file import TargetFile


def select_helpers(
    file: TargetFile,
    targets: Mapping[str, str],
    inherited: Sequence[str],
    proposed: Iterable[tuple[ast.stmt, Sequence[str]]],
) -> tuple[str, ...]:
    """Return the imports and helpers that the targets need, in the order in which they must run.

    They are chosen from the parent's helpers (`inherited`) and the `proposed` statements. Each proposed statement comes
    with the lines of the text that it was parsed from.
    """
    brought = [text for statement, lines in proposed for text in _extract_helpers(file, statement, lines)]
    if not brought and not inherited:
        return ()
    replaced = {name for text in brought for name in bound_names(parse(text).body)}
    offered = [text for text in inherited if not _find_provided_names(text) & replaced] + _keep_last_definitions(
        brought
    )
    own = {name for text in offered if not is_import(text) for name in bound_names(parse(text).body)}
    offered = [text for text in offered if _is_safe_helper(parse(text).body[0], own, file)]
    wanted = {target: free_names(parse(targets[target.id]).body) for target in file.targets if target.kind != "text"}
    chosen = select_needed(offered, set().union(*wanted.values()))
    for text in chosen:
        require_new_names(file, text)
    for target, names in wanted.items():
        later = file.defined - file.defined_above(target) - file.imported.keys()
        read = {
            name for text in select_needed(chosen, names) for name in find_names_read_immediately(parse(text).body[0])
        }
        if early := sorted(read & later):
            raise RejectedError(f"New top-level code goes above {target.name}, where `{early[0]}` does not exist yet.")
    return (
        *dict.fromkeys(filter(is_import, chosen)),
        *sort_by_dependency([text for text in chosen if not is_import(text)]),
    )


def _keep_last_definitions(helpers: Sequence[str]) -> list[str]:
    """Keep only the last definition of each name, because a reply may show a helper twice."""
    trees = [parse(text).body[0] for text in helpers]
    keys = [tree.name if isinstance(tree, Definition) else place for place, tree in enumerate(trees)]
    return list(dict(zip(keys, helpers, strict=True)).values())


def _is_safe_helper(statement: ast.stmt, own: set[str], file: TargetFile) -> bool:
    """Return whether a statement changes only the new objects in `own`, and is not an example of use."""
    stores = (node for node in walk_scope([statement]) if isinstance(node, ast.Attribute | ast.Subscript))
    if any(root_name(node) not in own for node in stores if not isinstance(node.ctx, ast.Load)):
        return False
    if not isinstance(statement, ast.Expr | ast.For | ast.While):
        return True
    of_the_file = file.defined - file.imported.keys()
    shown = {"print", *(target.name.partition(".")[0] for target in file.targets)}
    return not free_names([statement]) & shown and not changed_names(statement) & of_the_file


def require_new_names(file: TargetFile, helper: str) -> None:
    """Refuse a helper that would change what a name means to the rest of the file."""
    statements = parse(helper).body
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
    elif is_main_guard(statement):
        return
    elif not bound_names([statement]) & (file.defined - {"_"}) or _is_loop_filling_new_name(file, statement):
        yield remove_marks(reindent(source_of(statement, lines), "", file.unit), file.spellings)


def _is_loop_filling_new_name(file: TargetFile, statement: ast.stmt) -> bool:
    """Return whether a statement is a loop that fills a new table.

    Such a loop may reuse one of the file's names. It must then be refused, not silently dropped.
    """
    return isinstance(statement, ast.For) and bool(changed_names(statement) - file.defined)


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


def _find_provided_names(helper: str) -> set[str]:
    """Return the names that a helper binds or changes."""
    statement = parse(helper).body[0]
    return bound_names([statement]) | changed_names(statement)
