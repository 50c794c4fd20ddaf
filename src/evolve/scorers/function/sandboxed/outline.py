"""What the harness reads from a file's source."""

import ast
import warnings
from functools import lru_cache
from types import CodeType
from typing import Any

from evolve.source.names import Function
from evolve.source.target_file import numbered_definitions

_LONGEST_LITERAL = 40


@lru_cache(maxsize=32)
def tree(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


@lru_cache(maxsize=32)
def functions(source: bytes) -> dict[str, Function]:
    """By the names that they have as targets."""
    return {name: node for name, node in numbered_definitions(tree(source)).items() if isinstance(node, Function)}


def body(node: Function) -> list[ast.stmt]:
    """Without the docstring."""
    return node.body[1:] if ast.get_docstring(node, clean=False) is not None else node.body


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


@lru_cache(maxsize=32)
def codes(source: bytes) -> tuple[CodeType, ...]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [compile(source, "", "exec", dont_inherit=True)]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return tuple(found)


def literals(source: bytes, lines: range | None = None) -> set[Any]:
    """The numbers and short texts in the code that starts within `lines`. Compiling has worked out `10**6`."""
    pending = [each for code in codes(source) if not lines or code.co_firstlineno in lines for each in code.co_consts]
    for each in pending:
        pending += each if isinstance(each, tuple | frozenset) else ()
    return {
        each for each in pending if type(each) in (int, float) or (type(each) is str and len(each) < _LONGEST_LITERAL)
    }


def span(node: Function) -> range:
    return range(min(each.lineno for each in (node, *node.decorator_list)), (node.end_lineno or 0) + 1)


def new_functions(source: bytes, original: bytes, name: str) -> list[Function]:
    """The target of that name, and the helpers that the original lacks."""
    found, known = functions(source), functions(original)
    return [node for each, node in found.items() if each == name or (each not in known and _is_helper(each, known))]


def new_lines(source: bytes, original: bytes, name: str) -> list[range]:
    return [span(node) for node in new_functions(source, original, name)]


def _is_helper(name: str, known: dict[str, Function]) -> bool:
    return name.partition(".")[0] not in {each.partition(".")[0] for each in known}
