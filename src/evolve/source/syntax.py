"""Parses and re-indents pieces of Python that may stand at any indentation."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache

from evolve.source.document import Span
from evolve.source.names import Definition, declare_constant, list_children

MAX_DEPTH = 200
_LONGEST_CACHED = 100_000

_FIRST_CODE_LINE = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_NOT_CODE = (tokenize.NL, tokenize.COMMENT, tokenize.ENDMARKER)


def split_lines(text: str) -> list[str]:
    """Split text into lines as Python counts them, keeping their ends. A form feed or U+2028 does not end a line."""
    return _LINE.findall(text)


def normalize_line_ends(text: str) -> str:
    """Convert Windows and old Mac line ends to Unix ones."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def indentation(text: str) -> str:
    """Return the white space before the first line of code."""
    found = _FIRST_CODE_LINE.search(text)
    return found[1] if found else ""


def parse(text: str) -> ast.Module:
    """Parse statements, indented or not. Lines and columns are those of `text`. Any failure is a `SyntaxError`."""
    indented = bool(indentation(text))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse("if 1:\n" + text if indented else text)
    except (RecursionError, MemoryError) as error:
        raise SyntaxError("the code is nested too deeply") from error
    except ValueError as error:
        raise SyntaxError(str(error)) from error
    except SyntaxError as error:
        if indented and error.lineno:
            error.lineno -= 1
        raise
    if indented:
        block, *rest = ast.increment_lineno(module, -1).body
        assert isinstance(block, ast.If)
        module.body = [*block.body, *rest]
    return module


def parse_cached(text: str) -> ast.Module:
    """Do as `parse`, for a caller that never changes the tree. A step reads the same few texts many times."""
    return _parse_once(text) if len(text) <= _LONGEST_CACHED else parse(text)


@lru_cache(maxsize=64)
def _parse_once(text: str) -> ast.Module:
    return declare_constant(parse(text))


def require_manageable_size(module: ast.Module) -> None:
    """Raise `SyntaxError` for code that Python can parse, but is too deep to walk or has a number too long to print."""
    level: list[ast.AST] = [module]
    for _ in range(MAX_DEPTH):
        if any(
            isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >> 14_000 for node in level
        ):
            raise SyntaxError("a number is too long")
        if not (level := [child for node in level for child in list_children(node)]):
            return
    raise SyntaxError("the code is nested too deeply")


def span_of(statement: ast.stmt, lines: Sequence[str]) -> Span:
    """Return the lines of a statement, with its decorators."""
    decorators = getattr(statement, "decorator_list", None)
    start = decorator_span(decorators[0], lines).start if decorators else statement.lineno - 1
    return Span(start, statement.end_lineno or statement.lineno)


def decorator_span(decorator: ast.expr, lines: Sequence[str]) -> Span:
    """Return a decorator's lines, from its `@`. After a bracket, the expression may start on a later line."""
    start = next(number for number in range(decorator.lineno - 1, -1, -1) if lines[number].lstrip().startswith("@"))
    return Span(start, decorator.end_lineno or decorator.lineno)


def stands_alone(statement: ast.stmt, lines: Sequence[str]) -> bool:
    """Return whether no other statement shares this one's lines."""
    before = lines[statement.lineno - 1].encode()[: statement.col_offset]
    after = lines[(statement.end_lineno or statement.lineno) - 1].encode()[statement.end_col_offset :]
    return not before.strip() and after.strip(b" \t\f\n;")[:1] in (b"", b"#")


def source_of(statement: ast.stmt, lines: Sequence[str]) -> str:
    """Return a statement's text as whole lines of its own."""
    if not stands_alone(statement, lines):
        return ast.unparse(statement) + "\n"
    span = span_of(statement, lines)
    return "".join(lines[span.start : span.end]).removesuffix("\n") + "\n"


def find_indent_unit(statements: Iterable[ast.stmt], lines: Sequence[str]) -> str | None:
    """Return the indentation that the first indented block adds to its header, or `None` if there is no such block."""
    for statement in statements:
        body = getattr(statement, "body", None)
        if body:
            outer, inner = indentation(lines[statement.lineno - 1]), indentation(lines[body[0].lineno - 1])
            if inner != outer and inner.startswith(outer) and len(inner) == body[0].col_offset:
                return inner[len(outer) :]
    return None


def reindent(text: str, base: str, unit: str) -> str:
    """Return `text` with its outer level at `base` and `unit` more for each inner level. The text must parse."""
    lines, module = split_lines(text), parse_cached(text)
    old_unit = find_indent_unit(module.body, lines) or unit
    if indentation(text) == base and old_unit == unit:
        return text
    levels, frozen = _find_depths(text), _find_lines_inside_strings(module)
    old, new = indentation(text), base
    moved = []
    for number, line in enumerate(lines, 1):
        code = line.lstrip(" \t")
        space = line[: len(line) - len(code)]
        if number in levels:
            old, new = space, base + unit * levels[number]
        if number in frozen:
            moved.append(line)
        elif not code.strip():
            moved.append(code)
        elif space.startswith(old):  # Comments and continuation lines keep their place against the statement.
            moved.append(new + space[len(old) :].replace(old_unit, unit) + code)
        else:
            moved.append(base + space.removeprefix(indentation(text)).replace(old_unit, unit) + code)
    return "".join(moved)


def _find_depths(text: str) -> dict[int, int]:
    """Return the depth of each line on which a statement starts."""
    levels, depth, fresh = {}, -1 if indentation(text) else 0, True
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type in (tokenize.INDENT, tokenize.DEDENT):
                depth += 1 if token.type == tokenize.INDENT else -1
            elif token.type == tokenize.NEWLINE:
                fresh = True
            elif fresh and token.type not in _NOT_CODE:
                levels[token.start[0]], fresh = max(depth, 0), False
    except tokenize.TokenError as error:
        raise SyntaxError(error.args[0]) from error
    return levels


def _find_lines_inside_strings(module: ast.Module) -> set[int]:
    """Return the lines whose leading white space is part of a string's value. Docstrings do not count."""
    docstrings = {
        node.body[0].value
        for node in ast.walk(module)
        if isinstance(node, Definition) and isinstance(node.body[0], ast.Expr) and ast.get_docstring(node)
    }
    return {
        number
        for node in ast.walk(module)
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in docstrings
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
