"""A copy of a file in which the targets report their calls.

The tap is a line inside each body, not a wrapper, so that names, decorators, signatures and identities all stay.
"""

import ast
from collections.abc import Mapping

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import TAP
from evolve.source.document import Document, Span
from evolve.source.syntax import span_of

_FINDING = f"__import__('sys').path.extend(filter(None, [__import__('os').getenv({TAP!r})])); "
"""A workload may set its own `PYTHONPATH`."""


def tapped(document: Document, subjects: Mapping[int, str], module: str) -> bytes:
    """`subjects` holds the targets' names by their numbers."""
    lines, edits = document.lines, list[tuple[Span, str]]()
    for number, name in subjects.items():
        node = outline.functions(document.content)[name]
        top = span_of(_top(document, node), lines).start
        edits.append((Span(top, top), f"{_FINDING}{TAP}{number} = __import__({TAP!r}).tap({number}, {module!r})\n"))
        first, report = outline.body(node)[0], f"{TAP}{number}.wants() and {TAP}{number}.note()"
        line = lines[first.lineno - 1].encode()
        before, rest = line[: first.col_offset].decode(), line[first.col_offset :].decode()
        if before.strip():
            edits.append((Span(first.lineno - 1, first.lineno), f"{before}{report}; {rest}"))
        else:
            start = span_of(first, lines).start
            edits.append((Span(start, start), f"{before}{report}\n"))
    return document.replaced(edits)


def _top(document: Document, node: ast.stmt) -> ast.stmt:
    return next(each for each in outline.tree(document.content).body if node.lineno <= (each.end_lineno or 0))
