"""Chooses what prompts say about the targets: where they run, their arguments, and the code that bears on them."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from evolve.executor.worker.machine import Machine
from evolve.program import Program
from evolve.proposers.model.editable import format_editable_code
from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import ScoringRequest
from evolve.serialization import from_plain
from evolve.source.credentials import credentials_of
from evolve.source.names import Function, bound_names
from evolve.source.project import Excerpt, HotFunction, Project

_SCRIPT_LIBRARIES = frozenset({"evolve", "cloudpickle", "hypothesis", "pytest"})
_NO_UNREACHABLE_CODE = (
    "A new line that no input runs is refused, and inputs have only the recorded or annotated types. "
    "So a fallback for other types must keep the original's lines as they are."
)
_MAX_CALLS = 4
_LONGEST_CALLEE = 6000
_LONGEST_COLD_DEFINITION = 2000
"""The most characters of a function or class that the targets name, but in which they spend no time."""


def add_prompt_context(project: Project, request: ScoringRequest) -> None:
    """Fill in the project's `remarks` and `profile`, and narrow its `scoring` down to the code that matters."""
    baseline = request.baseline
    calls = () if project.hide else baseline.arguments[:_MAX_CALLS]
    rules = [_NO_UNREACHABLE_CODE] if request.keeps_behaviour else []
    project.remarks[:] = [*_describe_surroundings(project, baseline.machine), *calls, *rules]
    if project.hide or not baseline.callees:
        return
    targets = [outline.find_functions(request.original_source(each.path))[each.name] for each in request.targets]
    callees = list(_find_callees(project, request))
    project.profile[:] = [hot for hot, _, _ in callees]
    names = _find_used_names([*targets, *(node for _, node, _ in callees)])
    kept = [each for each in project.scoring if _has_bearing(each, names, request)]
    added = [excerpt for _, _, excerpt in callees if not any(_contains(each, excerpt) for each in kept)]
    project.scoring[:] = [*added, *kept]


def quote_lines(project: Project, program: Program, places: Sequence[str]) -> str:
    """Return the code on a program's lines, each given as `path:number`. A line with a credential is left out."""
    files, shown = project.sources.render(program), format_editable_code(project, program)
    return "\n".join(line for place in places if (line := outline.get_line_text(files, place)) in shown)


def _describe_surroundings(project: Project, seen: str) -> Iterator[str]:
    """Say what a rewrite may import. A package that is only installed may be missing where the project runs."""
    if not seen:
        return
    machine = from_plain(Machine, json.loads(seen))
    versions = {module: package.version for package in machine.packages.values() for module in package.modules}
    used = sorted({name.partition(".")[0] for name in project.libraries} & versions.keys() - _SCRIPT_LIBRARIES)
    libraries = "".join(f", {name} {'.'.join(versions[name].split('.')[:2])}" for name in used)
    yield (
        f"The code runs on Python {machine.python}. It may import the standard library{libraries} and the project's "
        "own modules, and must not need another package."
    )


def _find_callees(project: Project, request: ScoringRequest) -> Iterator[tuple[HotFunction, Function, Excerpt]]:
    """Yield each function other than a target in which time is spent, with its syntax tree and its source."""
    targets = {(each.path, each.name) for each in request.targets}
    for callee in (each for each in request.baseline.callees if each.path in project.snapshot.hashes):
        source = project.snapshot.read(callee.path)
        for name, node in outline.find_functions(source).items():
            lines = outline.lines_of(node)
            if lines.start != callee.line or (callee.path, name) in targets:
                continue
            text = b"".join(source.splitlines(True)[lines.start - 1 : lines.stop - 1]).decode(errors="replace")
            text = credentials_of(project.snapshot, [callee.path]).mask(text, callee.path).rstrip() + "\n"
            owner = f"class {name.split('.')[-2]}:  # Only a part of it.\n" if "." in name else ""
            if len(text) <= _LONGEST_CALLEE:
                hot = HotFunction(path=callee.path, line=callee.line, name=name, share=callee.share, calls=callee.calls)
                yield hot, node, Excerpt(callee.path, callee.line - 1, owner + text)


def _find_used_names(functions: Sequence[Function]) -> set[str]:
    """Return the names in the functions' signatures and bodies. Those of their decorators are left out."""
    nodes = (node for each in functions for part in (each.args, *each.body) for node in ast.walk(part))
    return {node.id if isinstance(node, ast.Name) else getattr(node, "attr", "") for node in nodes}


def _has_bearing(excerpt: Excerpt, names: set[str], request: ScoringRequest) -> bool:
    """Tell whether a statement holds a target, or defines one of the names and is hot or short."""
    if any(excerpt.path == each.path and f"# {each.name} stands here" in excerpt.text for each in request.targets):
        return True
    with suppress(SyntaxError):
        body = ast.parse(excerpt.text).body
        if any(isinstance(node, Function | ast.ClassDef) for node in body):
            return len(excerpt.text) <= _LONGEST_COLD_DEFINITION and not names.isdisjoint(bound_names(body))
    return not names.isdisjoint(re.findall(r"\w+", excerpt.text.partition("=")[0]))


def _contains(outer: Excerpt, inner: Excerpt) -> bool:
    return outer.path == inner.path and (inner.text.partition("\n")[2] or inner.text) in outer.text
