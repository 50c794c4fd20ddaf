"""Fits a proposed definition into the place of a target, so that it stays callable as before."""

import ast
import tokenize
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from evolve.errors import RejectedError
from evolve.source.decorators import DECORATORS, Spellings
from evolve.source.names import Definition, Function, definitions, dotted_name
from evolve.source.syntax import (
    decorator_span,
    indentation,
    parse,
    reindent,
    source_of,
    span_of,
    split_lines,
    stands_alone,
)


def fitted(new: str, old: str, unit: str, spellings: Spellings, original: ast.stmt | None) -> str:
    """`new` in the place of `old`, with what a caller of the `original` relies on."""
    new = reindent(new, indentation(old), unit)
    before, after = parse(old).body[0], parse(new).body[0]
    if not isinstance(before, Definition):
        return new
    if type(before) is not type(after):
        kind = {ast.ClassDef: "a class", ast.FunctionDef: "a plain `def`", ast.AsyncFunctionDef: "an `async def`"}
        raise RejectedError(f"{before.name} must stay {kind[type(before)]}.")
    if isinstance(original, Function) and isinstance(after, Function):
        new = _with_parameter_names(new, after, original)
    elif isinstance(original, ast.ClassDef) and isinstance(before, ast.ClassDef) and isinstance(after, ast.ClassDef):
        _require_same_methods(after, original)
        new = _with_members(new, after, old, before, unit)
    return with_decorators(new, old, spellings)


def with_docstring(new: str, original: str) -> str:
    """`new`, with the original function's docstring if it has none of its own."""
    before, after = parse(original).body[0], parse(new).body[0]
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


def with_annotations(new: str, original: str) -> str:
    """`new`, with the original function's header if that differs only in annotations, and `new` leaves some out."""
    before, after = parse(original).body[0], parse(new).body[0]
    if not isinstance(before, Function) or not isinstance(after, Function):
        return new
    if _take_annotations(before) <= _take_annotations(after) or ast.dump(before.args) != ast.dump(after.args):
        return new
    return new[: _header(new, after).start] + original[_header(original, before)] + new[_header(new, after).stop :]


def _take_annotations(function: Function) -> set[str]:
    """Removes them from the tree, and returns the names that had one."""
    names = {"return"} if function.returns else set[str]()
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg) and node.annotation:
            names.add(node.arg)
            node.annotation = None
    return names


def _header(text: str, function: Function) -> slice:
    """From the start of the line with `def` to the colon."""
    lines, depth = split_lines(text), 0
    for token in tokenize.generate_tokens(iter(lines[function.lineno - 1 :]).__next__):
        depth += (
            (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}")) if token.type == tokenize.OP else 0
        )
        if token.string == ":" and not depth:
            break
    start, last = (len("".join(lines[: function.lineno - 1 + row])) for row in (0, token.start[0] - 1))
    return slice(start, last + token.start[1])


def with_decorators(new: str, old: str, spellings: Spellings) -> str:
    """`new` under the decorators of `old` and its own. Evolve's stay as `old` has them."""
    had, _ = _split(old)
    brought, body = _split(new)

    def is_mark(node: ast.expr) -> bool:
        return bool(spellings.kind(node)) or _callee(node).rpartition(".")[2] in DECORATORS

    others = [(node, text) for node, text in brought if not is_mark(node)]
    if {_callee(node) for node, _ in had if not is_mark(node)} <= {_callee(node) for node, _ in others}:
        texts = [text for _, text in others]
        for place, (node, text) in enumerate(had):
            if is_mark(node):
                texts.insert(place, text)
    else:
        changed = {_callee(node): text for node, text in others}
        texts = [changed.pop(_callee(node), text) for node, text in had] + list(changed.values())
    return "".join(texts) + body


@lru_cache(maxsize=256)
def without_marks(text: str, spellings: Spellings) -> str:
    decorators, body = _split(text)
    return "".join(lines for node, lines in decorators if not spellings.kind(node)) + body


def _split(text: str) -> tuple[list[tuple[ast.expr, str]], str]:
    """Each decorator with its lines, and the rest."""
    node, lines = parse(text).body[0], split_lines(text)
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    starts = [decorator_span(decorator, lines).start for decorator in decorators] + [node.lineno - 1]
    texts = ["".join(lines[start:end]) for start, end in pairwise(starts)]
    return list(zip(decorators, texts, strict=True)), "".join(lines[starts[-1] :])


def _callee(decorator: ast.expr) -> str:
    return dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator) or ast.dump(decorator)


def _with_parameter_names(text: str, after: Function, before: Function) -> str:
    """Give renamed parameters their names back, and refuse a signature that old calls would not fit."""
    taken = {name for node in ast.walk(after) for name in (getattr(node, "id", None), getattr(node, "arg", None))}
    pairs = zip(_positional(after.args), _positional(before.args), strict=False)
    renames = {new.arg: old.arg for new, old in pairs if old.arg not in taken}
    if renames:
        text = _renamed(text, after, renames)
    _require_same_calls(after, before)
    return text


def _renamed(text: str, tree: Function, renames: dict[str, str]) -> str:
    """Rename in both the text and the tree."""
    lines = [line.encode() for line in split_lines(text)]
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.arg)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        field = "id" if isinstance(node, ast.Name) else "arg"
        if (name := getattr(node, field)) in renames:
            setattr(node, field, renames[name])
            line, start = lines[node.lineno - 1], node.col_offset
            lines[node.lineno - 1] = line[:start] + renames[name].encode() + line[start + len(name.encode()) :]
    renamed = b"".join(lines).decode(errors="replace")
    if ast.dump(parse(renamed).body[0]) != ast.dump(tree):  # Before Python 3.12, places in f-strings can be wrong.
        raise RejectedError(f"{tree.name} must keep the names of its parameters: {', '.join(renames.values())}.")
    return renamed


def _require_same_calls(after: Function, before: Function) -> None:
    new, old = after.args, before.args
    new_names, old_names = ([arg.arg for arg in _positional(args)] for args in (new, old))
    by_keyword = {arg.arg for arg in new.args + new.kwonlyargs}
    fits = (
        (len(new_names) == len(old_names) if old.vararg else len(new_names) >= len(old_names))
        and new_names[len(old.posonlyargs) : len(old_names)] == old_names[len(old.posonlyargs) :]
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and len(new_names) - len(new.defaults) <= len(old_names) - len(old.defaults)
        and _required_keywords(new) <= _required_keywords(old)
        and (new.kwarg or {arg.arg for arg in old.kwonlyargs} <= by_keyword)
        and (new.vararg or not old.vararg)
        and (new.kwarg or not old.kwarg)
    )
    if not fits:
        raise RejectedError(
            f"{before.name} must stay callable as {before.name}({ast.unparse(old)}), "
            f"but became {after.name}({ast.unparse(new)})."
        )


def _positional(args: ast.arguments) -> list[ast.arg]:
    return args.posonlyargs + args.args


def _required_keywords(args: ast.arguments) -> set[str]:
    return {arg.arg for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True) if default is None}


def _require_same_methods(after: ast.ClassDef, original: ast.ClassDef) -> None:
    brought = _members(after)
    for key, method in _members(original).items():
        if isinstance(new := brought.get(key), Function) and isinstance(method, Function) and not _is_private(key[0]):
            _require_same_calls(new, method)


def _with_members(text: str, after: ast.ClassDef, old: str, before: ast.ClassDef, unit: str) -> str:
    """Put back the methods and attributes that a class leaves out, if they are public or still used."""
    brought, had = _members(after), _members(before)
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


def _members(tree: ast.ClassDef) -> dict[tuple[str, str], ast.stmt]:
    """By name and role: a property's setter has the name of its getter."""
    return {_key(name, node): node for name, node in definitions(tree.body) if node in tree.body}


def _key(name: str, node: ast.stmt) -> tuple[str, str]:
    roles = (_callee(decorator) for decorator in getattr(node, "decorator_list", ()))
    return name, next((role for role in roles if role.startswith(f"{name}.")), "")


def _is_private(name: str) -> bool:
    return name == "__slots__" or (name.startswith("_") and not name.endswith("__"))


def with_new_methods(old: str, methods: Sequence[str], unit: str, spellings: Spellings, original: ast.stmt) -> str:
    """The class `old`, with each of `methods` in the place of its namesake, or else at the end."""
    lines, tree = split_lines(old), parse(old).body[0]
    assert isinstance(tree, ast.ClassDef) and isinstance(original, ast.ClassDef)
    existing = {key: source_of(node, lines) for key, node in _members(tree).items() if isinstance(node, Function)}
    for text in methods:
        method = parse(text).body[0]
        assert isinstance(method, Function)
        key = _key(method.name, method)
        if previous := existing.get(key):
            old = old.replace(previous, fitted(text, previous, unit, spellings, _members(original).get(key)), 1)
        else:
            old += "\n" + reindent(text, indentation(old) + unit, unit)
    return old
