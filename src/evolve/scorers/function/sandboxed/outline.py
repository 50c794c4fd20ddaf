"""Finds functions, names and constants in Python source without running it."""

import ast
import warnings
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from evolve.source.names import Function
from evolve.source.target_file import index_definitions

_LONGEST_LITERAL = 40


@lru_cache(maxsize=32)
def parse(source: bytes) -> ast.Module:
    """Parse source without printing syntax warnings. The tree is cached, so do not change it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


@lru_cache(maxsize=32)
def find_functions(source: bytes) -> dict[str, Function]:
    """Return the functions and methods in the source, by the names that they have as targets."""
    return {name: node for name, node in index_definitions(parse(source)).items() if isinstance(node, Function)}


def body_of(node: Function) -> list[ast.stmt]:
    """Return a function's statements without its docstring."""
    return node.body[1:] if ast.get_docstring(node, clean=False) is not None else node.body


@lru_cache(maxsize=32)
def dump_top_level(source: bytes) -> tuple[str, ...]:
    """Return the parts of a module that run when it is imported, in a form that can be compared."""
    pending, found = list[ast.AST](parse(source).body), list[str]()
    for node in pending:
        if isinstance(node, Function):
            pending += filter(None, [*node.decorator_list, *node.args.defaults, *node.args.kw_defaults])
        elif isinstance(node, ast.ClassDef):
            pending += [*node.decorator_list, *node.bases, *node.body]
        elif not isinstance(node, ast.Import | ast.ImportFrom):
            found.append(ast.dump(node))
    return tuple(found)


def find_names(node: ast.AST) -> set[str]:
    """Return every variable name that appears within a node."""
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def find_words(nodes: Iterable[ast.AST]) -> set[str]:
    """Return every variable name and attribute name that appears within the nodes."""
    return {getattr(inner, "id", "") or getattr(inner, "attr", "") for node in nodes for inner in ast.walk(node)}


def get_line_text(sources: Mapping[str, bytes], place: str) -> str:
    """Return the code on the line that `path:number` names."""
    path, _, number = place.rpartition(":")
    return sources[path].splitlines()[int(number) - 1].decode(errors="replace").strip()


@lru_cache(maxsize=32)
def compile_code_objects(source: bytes) -> tuple[CodeType, ...]:
    """Compile the source, and return its code object and all the nested ones."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [compile(source, "", "exec", dont_inherit=True)]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return tuple(found)


def find_literals(source: bytes, lines: range | None = None) -> set[Any]:
    """Return the numbers and short strings in the code that starts within `lines`, or in all of the source.

    They are read from compiled code, so an expression such as `10**6` gives its value.
    """
    pending = [
        each
        for code in compile_code_objects(source)
        if not lines or code.co_firstlineno in lines
        for each in code.co_consts
    ]
    for each in pending:
        pending += each if isinstance(each, tuple | frozenset) else ()
    return {
        each for each in pending if type(each) in (int, float) or (type(each) is str and len(each) < _LONGEST_LITERAL)
    }


def find_guard_literals(source: bytes, line: int) -> set[Any]:
    """Return the numbers and short strings in the conditions around a line, and in the constants that those name."""
    tree = parse(source)
    branches = (node for node in ast.walk(tree) if isinstance(node, ast.If | ast.While))
    parts = [node.test for node in branches if node.lineno <= line <= (node.end_lineno or 0)]
    names = set[str]().union(*map(find_names, parts))
    parts += [node.value for node in tree.body if isinstance(node, ast.Assign) and names & find_names(node.targets[0])]
    return set[Any]().union(
        *(find_literals(f"async def guard(): return ({ast.unparse(each)})".encode()) for each in parts)
    ) - {"guard"}


def lines_of(node: Function) -> range:
    """Return the line numbers of a function, including its decorators."""
    return range(min(each.lineno for each in (node, *node.decorator_list)), (node.end_lineno or 0) + 1)


def find_target_and_helpers(source: bytes, original: bytes, name: str) -> list[Function]:
    """Return the target of that name, and the helper functions that the original does not have."""
    found, known = find_functions(source), find_functions(original)
    return [node for each, node in found.items() if each == name or (each not in known and _is_helper(each, known))]


def find_target_and_helper_lines(source: bytes, original: bytes, name: str) -> list[range]:
    """Return the line numbers of the target and of each new helper function."""
    return [lines_of(node) for node in find_target_and_helpers(source, original, name)]


def _is_helper(name: str, known: dict[str, Function]) -> bool:
    return name.partition(".")[0] not in {each.partition(".")[0] for each in known}
