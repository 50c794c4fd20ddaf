"""Adds the call recorder to a copy of a target's file.

The recorder is a line inside each body, not a wrapper, so names, decorators, signatures and identities do not change.
"""

import ast
from collections.abc import Mapping

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import RECORDER
from evolve.source.document import Document, Span
from evolve.source.syntax import span_of

_EXTEND_PATH = f"__import__('sys').path.extend(filter(None, [__import__('os').getenv({RECORDER!r})])); "
"""Code that puts the recorder's folder on the import path, since a workload may set its own `PYTHONPATH`."""


def instrument(document: Document, targets: Mapping[int, str], module: str) -> bytes:
    """Return the file's content with each target changed to record its calls. `targets` maps indexes to names."""
    lines, edits = document.lines, list[tuple[Span, str]]()
    for number, name in targets.items():
        node = outline.find_functions(document.content)[name]
        top = span_of(_find_top_level_statement(document, node), lines).start
        setup = f"{_EXTEND_PATH}{RECORDER}{number} = __import__({RECORDER!r}).get_recorder({number}, {module!r})\n"
        edits.append((Span(top, top), setup))
        first = outline.body_of(node)[0]
        report = f"{RECORDER}{number}.should_record() and {RECORDER}{number}.record_call()"
        if names := [each.arg for each in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]:
            report += f" and [{', '.join(f'{name} := {RECORDER}{number}.substitute({name})' for name in names)}]"
        line = lines[first.lineno - 1].encode()
        before, rest = line[: first.col_offset].decode(), line[first.col_offset :].decode()
        if before.strip():
            edits.append((Span(first.lineno - 1, first.lineno), f"{before}{report}; {rest}"))
        else:
            start = span_of(first, lines).start
            edits.append((Span(start, start), f"{before}{report}\n"))
    return document.apply_edits(edits)


def _find_top_level_statement(document: Document, node: ast.stmt) -> ast.stmt:
    return next(each for each in outline.parse(document.content).body if node.lineno <= (each.end_lineno or 0))
