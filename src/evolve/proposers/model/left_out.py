"""Tells the user and later attempts which parts of a reply are not in its program."""

from collections.abc import Iterable, Mapping

from evolve.errors import RejectedError
from evolve.program import Program
from evolve.proposers.llm.reply import ParsedReply, shorten_at_a_word
from evolve.proposers.model.edits import list_files_edited_elsewhere, list_unused_definitions
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.project import Project, Sources
from evolve.source.splice import list_left_out

_LONGEST_NOTE = 400


def describe_left_out_of_reply(project: Project, base: Program, code: Mapping[str, str], parsed: ParsedReply) -> str:
    """Return paragraphs to append to a reply's idea, or nothing if all is kept. `code` is what was taken from it."""
    statements = [*_list_statements(project.sources, base, code), *list_unused_definitions(project, code, parsed)]
    return _format_notes(statements, list_files_edited_elsewhere(project, base, parsed))


def describe_left_out_of_files(
    shown: HoldoutFilter, base: Program, code: Mapping[str, str], elsewhere: Iterable[str]
) -> str:
    """Do the same for the files that an agent has edited. Those without targets are named in `elsewhere`."""
    altered = shown.list_altered_statements()  # They differ from the user's, but not by the agent's doing.
    statements = _list_statements(shown.project.sources, base, code)
    return _format_notes([each for each in statements if each not in altered], elsewhere)


def _list_statements(sources: Sources, base: Program, code: Mapping[str, str]) -> list[str]:
    try:
        return list_left_out(sources, base, code)
    except RejectedError:  # The loop rejects the proposal, and stores it with the reason.
        return []


def _format_notes(statements: Iterable[str], paths: Iterable[str]) -> str:
    notes = {"unused or as an example of use": dict.fromkeys(statements), "edits to other files": sorted(paths)}
    lists = {why: "; ".join(f"`{each}`" for each in parts) for why, parts in notes.items() if parts}
    return "".join(
        f"\n\nLeft out of the reply, as {why}: {shorten_at_a_word(text, _LONGEST_NOTE)}" for why, text in lists.items()
    )
