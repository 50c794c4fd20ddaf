"""Renders the code that may change, as a model sees it."""

from collections.abc import Iterator
from dataclasses import replace

from evolve.program import Program
from evolve.source.definition import remove_marks
from evolve.source.project import Project
from evolve.source.syntax import indentation
from evolve.source.target_file import TargetFile
from evolve.text import format_code_block


def format_editable_code(project: Project, program: Program) -> str:
    """Return the program's editable code, with each file in a fence."""
    return "\n".join(
        format_code_block(path, text) for path, text in render_editable_code(project, program).items()
    ).rstrip()


def render_editable_code(project: Project, program: Program) -> dict[str, str]:
    """Return the code that may change, by path. Evolve's decorators are left out, and a text file is shown whole."""
    files = project.sources.files
    paths = sorted(files, key=lambda path: -sum(each.share for each in project.profile if each.path == path))
    return {path: _render_editable_file(files[path], program) for path in paths}


def list_search_views(project: Project, program: Program) -> Iterator[dict[str, list[tuple[str, bool]]]]:
    """Yield the versions of the files that a SEARCH block may quote, likeliest first.

    They are the code that the model saw, then the whole files without Evolve's decorators, then the files with them.
    """
    yield {path: [(text, True)] for path, text in render_editable_code(project, program).items()}
    files = project.sources.files
    unmarked = dict(program.targets)
    for target in project.targets:
        if target.kind != "text":
            unmarked[target.id] = remove_marks(unmarked[target.id], files[target.path].spellings)
    for version in (replace(program, targets=unmarked), program):
        yield {path: file.segments(version) for path, file in files.items()}


def _render_editable_file(file: TargetFile, program: Program) -> str:
    """Return one file's helpers and targets. An indented target gets a header line, so that the text parses."""
    parts = list(program.helpers.get(file.path, ()))
    for target in file.targets:
        text, span = program.targets[target.id], file.spans[target]
        if target.kind == "text":
            parts.append(
                file.document.lines[span.start - 1] + text + file.document.lines[span.end] if target.name else text
            )
            continue
        owner = target.name.rpartition(".")[0]
        opening = f"class {owner.rpartition('.')[2]}:\n" if file.is_class(owner) else "if True:\n"
        header = opening if indentation(text) else ""
        parts.append(header + remove_marks(text, file.spellings))
    return "\n".join(parts)
