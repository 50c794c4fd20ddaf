"""Says which failures have the same cause, and words a cause so that it fits all of them."""

import re

from evolve.program import Status

OTHER_CAUSES = "Other causes"
"""The cause of the group that takes all further failures, once a run has too many groups."""
_VARYING_DETAILS = re.compile(r"\b[a-f][\da-f]{7}\.\d+|0x[\da-f]+|-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?|'[^']*'|`[^`]*`|…")
"""Matches the ids, numbers and quoted names by which errors with the same cause differ. The page has a copy."""


def extract_cause(error: str, status: Status) -> str:
    """Return an error's most useful line: a traceback's exception, or else the first line."""
    lines = error.strip().split("\n")
    raised = [line for line in lines if re.match(r"[\w.]+(:|$)", line)] if status == "failed" else []
    return (raised[-1] if raised else lines[0])[:200]


def strip_details(cause: str) -> str:
    """Return what a cause has in common with all the others of its group."""
    return _VARYING_DETAILS.sub("…", cause)


def merge_causes(one: str, other: str) -> str:
    """Return a cause that fits two of one group. It keeps the details that they share, and has `…` for the rest."""
    theirs = iter(_VARYING_DETAILS.findall(other))

    def merge(found: re.Match[str]) -> str:
        ours, their = found[0], next(theirs, "")
        if ours == their:
            return ours
        return f"{ours[0]}…{ours[0]}" if ours[0] in "'`" and their.startswith(ours[0]) else "…"

    return _VARYING_DETAILS.sub(merge, one)
