"""Keeps the new methods and constants that a method's rewrite brings to its class.

They are stored in the text of the first target that uses them, below that target's own definition.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence

from evolve.errors import RejectedError
from evolve.source.definition import remove_marks
from evolve.source.dependencies import find_names_read_immediately, sort_by_dependency
from evolve.source.names import Function, bound_names, dotted_name, find_definitions
from evolve.source.syntax import indentation, parse_cached, reindent, source_of, split_lines
from evolve.source.target_file import TargetFile

Statement = tuple[ast.stmt, Sequence[str]]
"""A statement, with the lines of the text that it was parsed from."""


def split_members(text: str) -> tuple[str, list[str]]:
    """Return a Python target's own definition, and the members that were added below it."""
    lines, (first, *rest) = split_lines(text), parse_cached(text).body
    return "".join(lines[: first.end_lineno]) if rest else text, [source_of(node, lines) for node in rest]


def add_members(
    file: TargetFile, targets: Mapping[str, str], parent: Mapping[str, str], proposed: Sequence[Statement]
) -> tuple[dict[str, str], set[ast.stmt]]:
    """Return the targets with the new members that they use, and the proposed statements that those came from.

    The members are chosen from the `parent`'s targets and from the `proposed` top-level statements.
    """
    texts, taken = dict(targets), set[ast.stmt]()
    owners = {each.id: each.name.rpartition(".")[0] for each in file.targets if each.kind != "text"}
    for owner in filter(file.is_class, dict.fromkeys(owners.values())):
        ids = [id for id in owners if owners[id] == owner]
        inherited = [
            (parse_cached(text).body[0], split_lines(text)) for id in ids for text in split_members(parent[id])[1]
        ]
        offered = {
            name: each for each in (*inherited, *_list_new_members(file, owner, proposed)) for name in _bind(each)
        }
        texts.update({id: split_members(texts[id])[0] for id in ids})
        helpers = [node for node, _ in proposed if bound_names([node]).isdisjoint({*file.defined, *offered})]
        chosen: dict[str, list[Statement]] = {id: [] for id in ids}
        for id in (*ids, *(id for id in owners if id not in ids)):
            chosen[id if id in ids else ids[0]] += _take_used(offered, parse_cached(texts[id]).body)
        chosen[ids[0]] += _take_used(offered, helpers)
        for id, members in chosen.items():
            for node, _ in members:
                _require_no_effect_on_class(file, owner, node, parse_cached(texts[id]).body[0])
                taken.add(node)
            margin = indentation(texts[id])
            added = (remove_marks(reindent(source_of(*each), margin, file.unit), file.spellings) for each in members)
            texts[id] += "".join(f"\n{text}" for text in sort_by_dependency(list(added)))
    return texts, taken


def _bind(statement: Statement) -> set[str]:
    return bound_names([statement[0]])


def _list_new_members(file: TargetFile, owner: str, proposed: Sequence[Statement]) -> list[Statement]:
    """Return what the statements add to a class, inside it or as methods without their class."""
    old = file.definitions[owner]
    assert isinstance(old, ast.ClassDef)
    found = []
    for node, lines in proposed:
        classes = [each for name, each in find_definitions([node]) if f".{owner}".endswith(f".{name}")]
        found += [(member, lines) for each in classes if isinstance(each, ast.ClassDef) for member in each.body]
        if not classes and (_is_method(node) or (node.col_offset and indentation(lines[node.lineno - 1]))):
            found.append((node, lines))
    return [each for each in found if _bind(each).isdisjoint(bound_names(old.body))]


def _is_method(node: ast.stmt) -> bool:
    if not isinstance(node, Function):
        return False
    first = [each.arg for each in (*node.args.posonlyargs, *node.args.args)][:1]
    return first in (["self"], ["cls"]) or "staticmethod" in map(dotted_name, node.decorator_list)


def _take_used(offered: dict[str, Statement], users: Iterable[ast.stmt]) -> list[Statement]:
    """Remove from `offered` the members that the statements use, directly or not, and return them in their order."""
    used, pending = set[str](), list(users)
    while pending:
        user = pending.pop()
        names = _list_attributes([user]) | find_names_read_immediately(user)
        names |= {
            node.value for node in ast.walk(user) if isinstance(node, ast.Constant) and isinstance(node.value, str)
        }
        for name in (names & offered.keys()) - used:
            used |= _bind(offered[name])
            pending.append(offered[name][0])
    return list(dict(offered.pop(name) for name in list(offered) if name in used).items())


def _list_attributes(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.attr for node in nodes for each in ast.walk(node) if isinstance(each, ast.Attribute)}


def _require_no_effect_on_class(file: TargetFile, owner: str, member: ast.stmt, target: ast.stmt) -> None:
    """Raise `RejectedError` if a new member would change what the class does for other code, or come too late."""
    old = file.definitions[owner]
    assert isinstance(old, ast.ClassDef)
    is_field = isinstance(member, ast.AnnAssign) and "ClassVar" not in ast.unparse(member.annotation)
    is_enum = any(dotted_name(base).endswith(("Enum", "Flag")) for base in old.bases)
    for name in sorted(bound_names([member])):
        if (name.startswith("__") and name.endswith("__")) or name in _list_attributes([old]):
            reason = f"{owner} already gives that name a meaning"
        elif (is_field and (old.bases or old.decorator_list)) or (is_enum and not isinstance(member, Function)):
            reason = f"it could become a field of {owner}"
        elif name in find_names_read_immediately(target):
            reason = "a default value or a decorator reads it"
        else:
            continue
        raise RejectedError(
            f"`{name}` cannot be added to {owner}, because {reason}. Make it a top-level function or constant."
        )
