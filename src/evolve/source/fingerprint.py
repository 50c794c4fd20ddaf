"""Recognizes programs that differ only in comments and layout."""

import ast
import hashlib
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from pygments.token import Comment

from evolve.program import Program
from evolve.source.document import is_python
from evolve.source.syntax import parse_cached

if TYPE_CHECKING:
    from pygments.lexer import Lexer

_COMMENTS = (Comment, Comment.Single, Comment.Multiline)  # To Pygments, C's `#define` is a kind of comment too.


def fingerprint(program: Program) -> str:
    """Return a hash of a program's code that ignores comments and layout."""
    parts = [_normalize(name.partition("::")[0], text) for name, text in program.targets.items()]
    for path, helpers in sorted(program.helpers.items()):
        parts += [path, *(_normalize(path, helper) for helper in helpers)]
    return hashlib.blake2b("\0".join(parts).encode(errors="backslashreplace"), digest_size=12).hexdigest()


@lru_cache(maxsize=256)
def _normalize(path: str, text: str) -> str:
    """Return code in a form that has no comments or layout."""
    if is_python(path):
        try:
            return ast.dump(parse_cached(text))
        except (SyntaxError, RecursionError, ValueError):  # A marked block need not be whole statements.
            pass
    lexer = _find_lexer(path)
    if lexer is None:
        return text
    kept = []
    for kind, value in lexer.get_tokens(text):
        if kind not in _COMMENTS:
            kept.append(value)
        elif value.endswith("\n"):
            kept.append("\n")
    return "\n".join(line.rstrip() for line in "".join(kept).split("\n") if line.strip())


@cache
def _find_lexer(path: str) -> "Lexer | None":
    """Return the lexer for a file, or `None` for prose, where every character may matter."""
    from pygments.lexers import find_lexer_class_for_filename

    found = None if path.endswith((".txt", ".md", ".rst")) else find_lexer_class_for_filename(path)
    return found() if found else None
