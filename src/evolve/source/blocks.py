"""Finds the new text of a file's marked blocks in a proposal, with or without its markers.

What the proposal adds around a block moves into the block, since nothing outside may change.
"""

import ast
import difflib
import re
from collections.abc import Sequence

from evolve.errors import RejectedError
from evolve.program import Program, Target
from evolve.source.decorators import BLOCK_END, BLOCK_START, find_marked_blocks
from evolve.source.dependencies import find_names_read_immediately, select_needed
from evolve.source.document import Span
from evolve.source.effects import find_effects, follow_names, index_providers, shows_or_tests
from evolve.source.names import Definition, Function, bound_names, free_names, imported_names, is_main_guard
from evolve.source.outside_changes import list_defined_names, require_unused_changes
from evolve.source.restatement import is_restatement
from evolve.source.syntax import indentation, parse_cached, reindent, source_of, span_of, split_lines, stands_alone
from evolve.source.target_file import TargetFile

_INCLUDE = re.compile(r"#\s*include\b|using \w.*;|use \w.*;")
_COMMENT = re.compile(r"\s*(#(?!\s*(include|define|if|endif|pragma))|//|$)")


def extract_blocks(file: TargetFile, parent: Program, key: str, text: str) -> dict[str, str]:
    """Return the new text of the file's text targets, by id. `key` is the path or target id that `text` is for."""
    targets = [target for target in file.targets if target.kind == "text" and key in ("", file.path, target.id)]
    if not targets:
        return {}
    if "\0" in text:
        raise RejectedError("The text holds a zero byte.")
    lines = split_lines(text.removesuffix("\n") + "\n" if text else "")
    if not targets[0].name:
        return {targets[0].id: "".join(lines)}
    try:
        spans = find_marked_blocks(lines)
    except ValueError as error:
        raise RejectedError(f"The markers in the new {file.path} do not pair up: {error}.") from error
    if not spans and key != targets[0].id and len(targets) < len(file.targets):
        return {}
    if not spans and key != targets[0].id and (found := _divide_statements(file, parent, targets, lines)):
        return found
    if not spans and len(targets) == 1:
        spans = [_locate_unmarked_block(file, targets[0], lines)]
        marked = [*lines[: spans[0].start], f"# {BLOCK_START}\n", f"# {BLOCK_END}\n", *lines[spans[0].end :]]
        blocks = {
            targets[0]: _fit_indentation(file, parent.targets[targets[0].id], lines[spans[0].start : spans[0].end])
        }
        blocks = _move_additions(file, parent, blocks, spans, lines)
        if not indentation(parent.targets[targets[0].id]):
            old = "\n".join([file.document.decode(file.render(parent)), *blocks.values()])
            require_unused_changes(blocks.values(), {file.path: old}, {file.path: "".join(marked)})
    else:
        texts = ["".join(lines[span.start : span.end]) for span in spans]
        blocks = dict(zip(_match_blocks(file, parent, targets, texts), texts, strict=True))
        blocks = _move_additions(file, parent, blocks, spans, lines)
    return {target.id: text for target, text in blocks.items()}


def restore_definitions(file: TargetFile, target: Target, old: str, new: str) -> str:
    """Return new Python for a text target, with what it leaves out of the `old` text and still needs.

    A definition that nothing in the original uses is needed too, since only another file can be calling it.
    """
    before, after = _parse_top_level(file, old), _parse_top_level(file, new)
    if not before or not after:
        return new
    stubs = [node for node in after if _is_stub(node, before)]
    lines = split_lines(new)
    for node in reversed(stubs):
        span = span_of(node, lines)
        del lines[span.start : span.end]
    after = [node for node in after if node not in stubs]
    given = bound_names(node for node in after if not is_main_guard(node))
    omitted = [node for node in before if not is_main_guard(node) and bound_names([node]).isdisjoint(given)]
    omitted += [node for node in before if imported_names([node]).keys() - given and node not in omitted]
    omitted = [node for node in before if node in omitted and bound_names([node]) | _find_filled(node, given, before)]
    original = [node for node in _parse_top_level(file, file.originals[target.id]) if not is_main_guard(node)]
    entry_points = {node.name for node in original if isinstance(node, Definition)} - {
        name for node in original for name in free_names([node]) - bound_names([node])
    }
    wanted = free_names([*after, *_list_outside(file)]) | {name for name in entry_points if not name.startswith("_")}
    texts = select_needed([source_of(node, split_lines(old)) for node in omitted], wanted - given)
    late, first, last = set(given), list[str](), list[str]()
    for text in texts:
        node = parse_cached(text).body[0]
        is_late = not late.isdisjoint(find_names_read_immediately(node))
        late |= bound_names([node]) if is_late else set()
        (last if is_late else first).append(text)
    return _surround(first, "".join(lines), last)


def _is_stub(node: ast.stmt, old: Sequence[ast.stmt]) -> bool:
    """Return whether a function only stands for its old version, as `def f(): ...` does."""
    namesakes = [each for each in old if isinstance(node, Function) and node.name in bound_names([each])]
    if not isinstance(node, Function) or not namesakes:
        return False
    last = node.body[-1]
    is_gap = isinstance(last, ast.Expr) and isinstance(last.value, ast.Constant) and last.value.value is ...
    return is_gap and is_restatement(node.name, node, namesakes)


def _find_filled(node: ast.stmt, given: set[str], old: Sequence[ast.stmt]) -> set[str]:
    """Return the old variables that a statement fills, except those that have a new version."""
    return {name for name, _ in find_effects([node])} & bound_names(old) - given


def _surround(first: Sequence[str], text: str, last: Sequence[str]) -> str:
    """Return the text between statements, which keep below its `__future__` imports."""
    future = re.search(r"^from __future__ import .*\n", text, re.M)
    start = future.end() if future else 0
    above = "".join(each if each.count("\n") == 1 else f"{each}\n\n" for each in first)
    gap = "\n\n" if above and not above.endswith("\n\n") else ""
    return text[:start] + above + gap + text[start:] + "".join(f"\n\n{each}" for each in last)


def _parse_top_level(file: TargetFile, text: str) -> list[ast.stmt]:
    """Return the statements of unindented Python, or none for any other text."""
    try:
        return parse_cached(text).body if file.document.is_python and not indentation(text) else []
    except SyntaxError:
        return []


def _list_outside(file: TargetFile) -> list[ast.stmt]:
    """Return the file's top-level statements that are in no target."""
    spans = file.spans.values()
    return [node for node in file.module.body if not any(span.start < node.lineno <= span.end for span in spans)]


def _dump_outside(file: TargetFile) -> set[str]:
    return {file.dump(node, file.document.lines) for node in _list_outside(file)}


def _match_blocks(file: TargetFile, parent: Program, targets: Sequence[Target], texts: Sequence[str]) -> list[Target]:
    """Return the target of each given block. If some are left out, the others are told by what they define."""
    if len(texts) == len(targets):
        return list(targets)
    names = {target: list_defined_names(parent.targets[target.id]) for target in targets}
    found = [[target for target in targets if names[target] & list_defined_names(text)] for text in texts]
    if found and all(len(each) == 1 for each in found) and len({each[0] for each in found}) == len(found):
        return [each[0] for each in found]
    raise RejectedError(
        f"{file.path} has {len(targets)} marked blocks, and the new text has {len(texts)}. "
        f"Give every block, between its {BLOCK_START} and {BLOCK_END} lines."
    )


def _divide_statements(
    file: TargetFile, parent: Program, targets: Sequence[Target], lines: Sequence[str]
) -> dict[str, str]:
    """Divide Python without markers among top-level blocks, leaving out what belongs to the rest of the file."""
    old = {target: _parse_top_level(file, parent.targets[target.id]) for target in targets}
    statements = _parse_top_level(file, "".join(lines))
    if not all(old.values()) or not all(stands_alone(node, lines) for node in statements):
        return {}
    outside, inside = _list_outside(file), [node for nodes in old.values() for node in nodes]
    known = _dump_outside(file) - {ast.dump(node) for node in inside}
    fixed = {node.name for node in outside if isinstance(node, Definition)} - bound_names(inside)
    fixed |= bound_names(
        node for node in outside if isinstance(node, ast.Assign) and node.lineno > file.spans[targets[-1]].end
    ) - bound_names(inside)
    has_main = any(map(is_main_guard, inside))
    texts, waiting, dropped, start, last = dict[Target, str](), "", "", 0, targets[0]
    for node in statements:
        text, start = "".join(lines[start : node.end_lineno]), node.end_lineno or start
        if file.dump(node, lines) in known or (is_main_guard(node) and not has_main):
            continue
        if not is_main_guard(node) and bound_names([node]) & fixed:
            olds = [each for each in outside if bound_names([each]) & bound_names([node])]
            dropped += "" if is_restatement(min(bound_names([node]) & fixed), node, olds) else text
            continue
        waiting += text
        owners = [] if imported_names([node]) else [t for t in targets if bound_names(old[t]) & bound_names([node])]
        if owners:
            last, texts[owners[0]], waiting = owners[0], texts.get(owners[0], "") + waiting, ""
    if waiting and (texts or len(targets) == 1):
        texts[last] = texts.get(last, "") + waiting
    if texts:
        whole = file.document.decode(file.render(parent))
        require_unused_changes(texts.values(), {file.path: whole}, {file.path: dropped})
    return {
        target.id: restore_definitions(file, target, parent.targets[target.id], text.lstrip("\n"))
        for target, text in texts.items()
    }


def _locate_unmarked_block(file: TargetFile, target: Target, lines: Sequence[str]) -> Span:
    """Return the lines of a text that are the block: all, unless it repeats most of the file around the block."""
    span, known = file.spans[target], file.document.lines
    start = _count_repeated_lines(known[: span.start - 1], lines)
    end = _count_repeated_lines(known[span.end + 1 :][::-1], lines[start:][::-1])
    if start == 0 and any(not _COMMENT.match(line) for line in known[: span.start - 1]):
        is_closing = all(len(line.strip()) < 3 or _COMMENT.match(line) for line in known[span.end + 1 :])
        end = 0 if is_closing or indentation(file.originals[target.id]) else end
    return Span(start, len(lines) - end)


def _count_repeated_lines(known: Sequence[str], lines: Sequence[str]) -> int:
    """Return how many of `lines` it takes to repeat most of `known`, up to its last line, or 0 if they do not."""
    wanted = [line.strip() for line in known if not _COMMENT.match(line)]
    given = [(number, line.strip()) for number, line in enumerate(lines, 1) if not _COMMENT.match(line)]
    if not wanted:
        return 0
    if [line for _, line in given[: len(wanted)]] == wanted:
        return given[len(wanted) - 1][0]
    matcher = difflib.SequenceMatcher(None, wanted, [line for _, line in given[:5000]], autojunk=False)
    matches = matcher.get_matching_blocks()[:-1]
    if 3 * sum(each.size for each in matches) < 2 * len(wanted) or matches[-1].a + matches[-1].size < len(wanted):
        return 0
    return given[matches[-1].b + matches[-1].size - 1][0] if any(len(line) > 3 for line in wanted) else 0


def _fit_indentation(file: TargetFile, old: str, lines: Sequence[str]) -> str:
    text = "".join(lines)
    if file.document.is_python and text.strip() and indentation(text) != indentation(old):
        return reindent(text, indentation(old), file.unit)
    return text


def _move_additions(
    file: TargetFile, parent: Program, blocks: dict[Target, str], spans: Sequence[Span], lines: Sequence[str]
) -> dict[Target, str]:
    """Return the blocks with the imports, helpers and settings that the text adds around them, and that they need."""
    first = next(iter(blocks))
    if not file.document.is_python:
        known = {
            line.strip() for line in (*file.document.lines[: file.spans[first].start], *split_lines(blocks[first]))
        }
        added = [line for line in lines[: spans[0].start] if _INCLUDE.match(line) and line.strip() not in known]
        return blocks if indentation(blocks[first]) else {**blocks, first: "".join(added) + blocks[first]}
    if len(file.targets) > sum(target.kind == "text" for target in file.targets):
        return blocks  # The file's other targets take the additions as helpers.
    offered = _list_additions(file, spans, lines)
    moved = {}
    for (target, text), span in zip(blocks.items(), spans, strict=True):
        margin = indentation(text)
        if offered and (not margin or _is_in_a_function(file, target)):
            names = set(re.findall(r"\w+", text))
            settings = [each for each, node in offered.items() if _sets_up_a_library(file, node, offered)]
            settings = settings if target is first else []
            names |= free_names(offered[each] for each in settings)
            needed = {*select_needed(list(offered), names), *settings}
            early = follow_names(
                (name for node in _parse_top_level(file, text) for name in find_names_read_immediately(node)),
                index_providers(offered.values()),
            )
            below = [
                each
                for each, node in offered.items()
                if each in needed and not margin and node.lineno > span.end and bound_names([node]).isdisjoint(early)
            ]
            above = [reindent(each, margin, file.unit) for each in offered if each in needed and each not in below]
            text = "".join(above) + text if margin else _surround(above, text, below)
            offered = offered if margin else {each: node for each, node in offered.items() if each not in needed}
        moved[target] = text
    return moved


def _list_additions(file: TargetFile, spans: Sequence[Span], lines: Sequence[str]) -> dict[str, ast.stmt]:
    """Return the top-level statements around the blocks that the file lacks and that rebind none of its names."""
    outside = _list_outside(file)
    known, providers = _dump_outside(file), index_providers(outside)
    added = {}
    for node in _parse_top_level(file, "".join(lines)):
        place = span_of(node, lines)
        if any(place.start < span.end and span.start < place.end for span in spans) or is_main_guard(node):
            continue
        names, imported = bound_names([node]), imported_names([node])
        if file.dump(node, lines) in known or shows_or_tests([node]) or getattr(node, "module", "") == "__future__":
            continue
        if all(name not in providers or imported.get(name, "") == file.imported.get(name) for name in names):
            added[source_of(node, lines)] = node
    return added


def _sets_up_a_library(file: TargetFile, node: ast.stmt, offered: dict[str, ast.stmt]) -> bool:
    libraries = {*file.imported, *imported_names(offered.values())}
    uses_the_file = not free_names([node]).isdisjoint(file.defined - libraries)
    return not uses_the_file and any(name in libraries for name, _ in find_effects([node]))


def _is_in_a_function(file: TargetFile, target: Target) -> bool:
    """Return whether a block is whole statements directly in a function's body."""
    span = file.spans[target]
    functions = (node for node in ast.walk(file.module) if isinstance(node, Function))
    first = next((n for n in range(span.start, span.end) if not _COMMENT.match(file.document.lines[n])), -1)
    return any(span_of(each, file.document.lines).start == first for node in functions for each in node.body)
