"""Fits a proposed definition into the place of a target, so that it stays callable as before."""

import ast
import tokenize
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import cast

from evolve.errors import RejectedError
from evolve.source.decorators import DECORATORS, Spellings
from evolve.source.names import Definition, Function, dotted_name, find_definitions
from evolve.source.syntax import (
    decorator_span,
    indentation,
    parse,
    parse_cached,
    reindent,
    source_of,
    span_of,
    split_lines,
    stands_alone,
)


def fit_definition(new: str, old: str, unit: str, spellings: Spellings, original: ast.stmt | None) -> str:
    """Return `new`, adjusted to replace `old` and to keep what callers of the `original` rely on.

    `unit` is one level of indentation. Raises `RejectedError` if existing calls would no longer work.
    """
    new = reindent(new, indentation(old), unit)
    before, after = parse_cached(old).body[0], parse_cached(new).body[0]
    if not isinstance(before, Definition):
        return new
    if type(before) is not type(after):
        kind = {ast.ClassDef: "a class", ast.FunctionDef: "a plain `def`", ast.AsyncFunctionDef: "an `async def`"}
        raise RejectedError(f"{before.name} must stay {kind[type(before)]}.")
    if isinstance(original, Function) and isinstance(after, Function):
        new = _restore_parameter_names(new, after, original)
    elif isinstance(original, ast.ClassDef) and isinstance(before, ast.ClassDef) and isinstance(after, ast.ClassDef):
        _require_same_methods(after, original)
        new = _restore_members(new, after, old, before, unit)
    return merge_decorators(new, old, spellings)


def restore_docstring(new: str, original: str) -> str:
    """Return `new` with the original function's docstring, if it has none of its own."""
    before, after = parse_cached(original).body[0], parse_cached(new).body[0]
    if not isinstance(before, Function) or not isinstance(after, Function) or ast.get_docstring(after) is not None:
        return new
    had, lines, first = split_lines(original), split_lines(new), after.body[0]
    if ast.get_docstring(before) is None or not (stands_alone(before.body[0], had) and stands_alone(first, lines)):
        return new
    docstring, at = span_of(before.body[0], had), span_of(first, lines).start
    while lines[at - 1].lstrip().startswith("#") or not lines[at - 1].strip():
        at -= 1
    opening, *rest = had[docstring.start : docstring.end]
    return "".join([*lines[:at], indentation(lines[first.lineno - 1]) + opening.lstrip(), *rest, *lines[at:]])


def restore_annotations(new: str, original: str) -> str:
    """Return `new` with the original function's header, if `new` drops annotations and has the same parameters."""
    before, after = parse(original).body[0], parse(new).body[0]
    if not isinstance(before, Function) or not isinstance(after, Function):
        return new
    if _remove_annotations(before) <= _remove_annotations(after) or ast.dump(before.args) != ast.dump(after.args):
        return new
    return (
        new[: _locate_header(new, after).start]
        + original[_locate_header(original, before)]
        + new[_locate_header(new, after).stop :]
    )


def _remove_annotations(function: Function) -> set[str]:
    """Remove the parameters' annotations from the tree, and return the names that had one."""
    names = {"return"} if function.returns else set[str]()
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg) and node.annotation:
            names.add(node.arg)
            node.annotation = None
    return names


def _locate_header(text: str, function: Function) -> slice:
    """Return the part of `text` from the start of the `def` line to its colon."""
    lines, depth = split_lines(text), 0
    for token in tokenize.generate_tokens(iter(lines[function.lineno - 1 :]).__next__):
        if token.type == tokenize.OP and token.string in ("(", "[", "{"):
            depth += 1
        elif token.type == tokenize.OP and token.string in (")", "]", "}"):
            depth -= 1
        if token.string == ":" and not depth:
            break
    start, last = (len("".join(lines[: function.lineno - 1 + row])) for row in (0, token.start[0] - 1))
    return slice(start, last + token.start[1])


def merge_decorators(new: str, old: str, spellings: Spellings) -> str:
    """Return `new` with both its own decorators and those of `old`. Evolve's decorators stay as `old` has them."""
    had, _ = _split_decorators(old)
    brought, body = _split_decorators(new)

    def is_mark(node: ast.expr) -> bool:
        return bool(spellings.kind(node)) or _callee_of(node).rpartition(".")[2] in DECORATORS

    others = [(node, text) for node, text in brought if not is_mark(node)]
    if {_callee_of(node) for node, _ in had if not is_mark(node)} <= {_callee_of(node) for node, _ in others}:
        texts = [text for _, text in others]
        for place, (node, text) in enumerate(had):
            if is_mark(node):
                texts.insert(place, text)
    else:
        changed = {_callee_of(node): text for node, text in others}
        texts = [changed.pop(_callee_of(node), text) for node, text in had] + list(changed.values())
    return "".join(texts) + body


@lru_cache(maxsize=256)
def remove_marks(text: str, spellings: Spellings) -> str:
    """Return a definition without Evolve's decorators."""
    decorators, body = _split_decorators(text)
    return "".join(lines for node, lines in decorators if not spellings.kind(node)) + body


def _split_decorators(text: str) -> tuple[list[tuple[ast.expr, str]], str]:
    """Return each decorator with its text, and the rest of the definition."""
    node, lines = parse_cached(text).body[0], split_lines(text)
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    starts = [decorator_span(decorator, lines).start for decorator in decorators] + [node.lineno - 1]
    texts = ["".join(lines[start:end]) for start, end in pairwise(starts)]
    return list(zip(decorators, texts, strict=True)), "".join(lines[starts[-1] :])


def _callee_of(decorator: ast.expr) -> str:
    return dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator) or ast.dump(decorator)


def _restore_parameter_names(text: str, after: Function, before: Function) -> str:
    """Give renamed parameters their names back, and refuse a signature that old calls would not fit."""
    pairs = zip(_list_positional(after.args), _list_positional(before.args), strict=False)
    if changed := {new.arg: old.arg for new, old in pairs if new.arg != old.arg}:
        taken = {name for node in ast.walk(after) for name in (getattr(node, "id", None), getattr(node, "arg", None))}
        if renames := {new: old for new, old in changed.items() if old not in taken}:
            after = cast(Function, parse(text).body[0])  # The given tree is shared, so it may not be changed.
            text = _rename_variables(text, after, renames)
    _require_same_calls(after, before)
    return text


def _rename_variables(text: str, tree: Function, renames: dict[str, str]) -> str:
    """Rename variables in `tree`, in place, and return `text` with the same changes."""
    lines = [line.encode() for line in split_lines(text)]
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.arg)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        field = "id" if isinstance(node, ast.Name) else "arg"
        if (name := getattr(node, field)) in renames:
            setattr(node, field, renames[name])
            line, start = lines[node.lineno - 1], node.col_offset
            lines[node.lineno - 1] = line[:start] + renames[name].encode() + line[start + len(name.encode()) :]
    renamed = b"".join(lines).decode(errors="replace")
    if ast.dump(parse_cached(renamed).body[0]) != ast.dump(
        tree
    ):  # Before Python 3.12, places in f-strings can be wrong.
        raise RejectedError(f"{tree.name} must keep the names of its parameters: {', '.join(renames.values())}.")
    return renamed


def _require_same_calls(after: Function, before: Function) -> None:
    """Raise `RejectedError` unless every call that fits `before` also fits `after`."""
    new, old = after.args, before.args
    new_names, old_names = ([arg.arg for arg in _list_positional(args)] for args in (new, old))
    by_keyword = {arg.arg for arg in new.args + new.kwonlyargs}
    fits = (
        (len(new_names) == len(old_names) if old.vararg else len(new_names) >= len(old_names))
        and new_names[len(old.posonlyargs) : len(old_names)] == old_names[len(old.posonlyargs) :]
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and len(new_names) - len(new.defaults) <= len(old_names) - len(old.defaults)
        and _list_required_keywords(new) <= _list_required_keywords(old)
        and (new.kwarg or {arg.arg for arg in old.kwonlyargs} <= by_keyword)
        and (new.vararg or not old.vararg)
        and (new.kwarg or not old.kwarg)
    )
    if not fits:
        raise RejectedError(
            f"{before.name} must stay callable as {before.name}({ast.unparse(old)}), "
            f"but became {after.name}({ast.unparse(new)})."
        )


def _list_positional(args: ast.arguments) -> list[ast.arg]:
    return args.posonlyargs + args.args


def _list_required_keywords(args: ast.arguments) -> set[str]:
    return {arg.arg for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default is None}


def _require_same_methods(after: ast.ClassDef, original: ast.ClassDef) -> None:
    """Raise `RejectedError` if a public method can no longer be called as before."""
    brought = _index_members(after)
    for key, method in _index_members(original).items():
        if isinstance(new := brought.get(key), Function) and isinstance(method, Function) and not _is_private(key[0]):
            _require_same_calls(new, method)


def _restore_members(text: str, after: ast.ClassDef, old: str, before: ast.ClassDef, unit: str) -> str:
    """Put back the methods and attributes that a class leaves out, if they are public or still used."""
    brought, had = _index_members(after), _index_members(before)
    missing = [(name, node) for (name, role), node in had.items() if (name, role) not in brought]
    kept: list[ast.stmt] = []
    while True:
        used = {node.attr for tree in (after, *kept) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        wanted = [node for name, node in missing if name in used or not _is_private(name)]
        if wanted == kept:
            break
        kept = wanted
    inner = indentation(text) + unit
    return text + "".join("\n" + reindent(source_of(node, split_lines(old)), inner, unit) for node in kept)


def _index_members(tree: ast.ClassDef) -> dict[tuple[str, str], ast.stmt]:
    """Return a class's members by name and role. The role tells a property's setter from its getter."""
    return {_make_member_key(name, node): node for name, node in find_definitions(tree.body) if node in tree.body}


def _make_member_key(name: str, node: ast.stmt) -> tuple[str, str]:
    roles = (_callee_of(decorator) for decorator in getattr(node, "decorator_list", ()))
    return name, next((role for role in roles if role.startswith(f"{name}.")), "")


def _is_private(name: str) -> bool:
    return name == "__slots__" or (name.startswith("_") and not name.endswith("__"))


def merge_methods(old: str, methods: Sequence[str], unit: str, spellings: Spellings, original: ast.stmt) -> str:
    """Return the class `old` with `methods` in it. Each replaces the method of the same name, or goes at the end."""
    lines, tree = split_lines(old), parse_cached(old).body[0]
    assert isinstance(tree, ast.ClassDef) and isinstance(original, ast.ClassDef)
    existing = {key: source_of(node, lines) for key, node in _index_members(tree).items() if isinstance(node, Function)}
    for text in methods:
        method = parse_cached(text).body[0]
        assert isinstance(method, Function)
        key = _make_member_key(method.name, method)
        if previous := existing.get(key):
            old = old.replace(
                previous, fit_definition(text, previous, unit, spellings, _index_members(original).get(key)), 1
            )
        else:
            old += "\n" + reindent(text, indentation(old) + unit, unit)
    return old
