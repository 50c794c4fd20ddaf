"""Builds the part of a prompt that stays the same for a whole run: the surroundings and the fixed code."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from evolve.source.project import Excerpt, HotFunction, Project
from evolve.text import format_code_block, format_count, shorten, shorten_code

_SCORING = 60_000
"""The most characters of scoring code. The user asked for `context_files`, so those may take all the room."""
_ONE_CONSTANT = 2_000
_LEAST_FOR_A_FILE = 200
_ASSIGNMENT = re.compile(r"(?!(?:def|async|class|for|if|while|with|match|try)\b|@).*=")


def format_context(project: Project, context_files: Mapping[str, str], room: int) -> str:
    """Return the context in about `room` characters at most. The remarks come first, and then the user's files."""
    parts = []
    for text in _list_remarks(project):
        if len(text) <= room:
            parts.append(f"{text}\n")
            room -= len(text)
    scoring = min(_SCORING, sum(len(each.text) for each in project.scoring))
    files = _format_files(list(context_files.items()), room - min(scoring, room // 3))
    room = min(_SCORING, room - sum(map(len, files)))
    whole = _format_files([(each.path, each.text) for each in project.scoring if each.is_whole_file], room * 2 // 3)
    excerpts = _format_excerpts(project, room - sum(map(len, whole)))
    return "\n".join([*parts, *whole, *excerpts, *files]).rstrip()


def _list_remarks(project: Project) -> Iterator[str]:
    if project.shell_command:
        yield f"The code is scored by the command `{project.shell_command}`."
    yield from project.remarks
    rows = [
        f"{hot.share:4.0%} {hot.name} ({hot.path}:{hot.line}), {format_count(hot.calls, 'call')}"
        for hot in project.profile
        if not _is_hidden(project, hot)
    ]
    if rows:
        yield "\n".join(["Where the original spends its time:", *rows])


def _is_hidden(project: Project, hot: HotFunction) -> bool:
    return hot.path in project.hidden_files or any(_holds(each, hot) for each in project.hidden)


def _holds(excerpt: Excerpt, hot: HotFunction) -> bool:
    return hot.path == excerpt.path and excerpt.line < hot.line <= excerpt.line + excerpt.text.count("\n")


def _format_files(files: Sequence[tuple[str, str]], room: int) -> list[str]:
    """Return each file in a fence. The files share the room equally, and what a short one leaves goes to the others."""
    shown = {}
    for place, (path, text) in enumerate(sorted(files, key=lambda file: len(file[1]))):
        share = room // (len(files) - place)
        if share >= min(len(text), _LEAST_FOR_A_FILE):
            shown[path] = shorten_code(text, share)
            room -= len(shown[path])
    return [format_code_block(path, shown[path]) for path, _ in files if shown.get(path)]


def _format_excerpts(project: Project, room: int) -> list[str]:
    """Return the statements of the scoring code that fit, the hot and the near ones first, in one fence for each file.

    A function is shown whole or not at all.
    """

    def measure_share(excerpt: Excerpt) -> float:
        return sum(hot.share for hot in project.profile if _holds(excerpt, hot))

    chosen = []
    for excerpt in sorted(
        (each for each in project.scoring if not each.is_whole_file), key=measure_share, reverse=True
    ):
        text = excerpt.text
        if not excerpt.path.endswith(".py"):
            text = shorten_code(text, room)
        elif _ASSIGNMENT.match(text):
            text = shorten(text, _ONE_CONSTANT)
        if 0 < len(text) <= room:
            room -= len(text)
            chosen.append((excerpt.path, excerpt.line, f"{text}\n" if text.count("\n") > 1 else text))
    paths = [path for path, _, _ in (chosen if project.profile else sorted(chosen))]
    by_path = groupby(sorted(chosen, key=lambda item: (paths.index(item[0]), item)), key=lambda item: item[0])
    return [format_code_block(path, "".join(text for _, _, text in items)) for path, items in by_path]
