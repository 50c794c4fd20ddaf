"""What the original was seen to do, which decides what a candidate may do.

A fact is a few words. A `site` is a place where values come back: a target, or one method of the objects that it gives.

| Fact | Meaning |
|---|---|
| `called SITE` | The scorer calls this. |
| `returns SITE` | It returned something other than `None`. |
| `live SITE` | It returned an object that stays in the candidate's process. |
| `nan SITE`, `infinity SITE` | It returned such a number. |
| `floats SITE`, `no-number SITE` | It returned only floats, or else `None` or text, alone or in a flat sequence. |
| `changes SITE ARGUMENT` | It changed that argument in place. |
| `operator TARGET NAME` | The scorer used this operator on one of the target's live objects. |
| `attribute NAME` | It read this private attribute of one of the scorer's live objects. |
| `prints SITE` | It printed while the scorer was capturing output. |
| `changes-database` | It changed rows through one of the scorer's SQLite connections. |
| `moves NAME DIRECTION`, `method NAME` | By this method, it moved a counter of such an object `up` or `down`. |
| `sets` | It set an attribute of one of the scorer's live objects. |
| `class NAME` | An instance of this class was passed to it. |
| `keeps NAME` | It changed what this name holds, from one call to the next. |
| `draws GENERATOR` | The scorer drew from a random generator after the candidate was given its state. |
| `clock KIND` | The scorer read a `wall` or `cpu` clock before and after a call. |
| `scorer-reads PATH`, `reads PATH`, `writes PATH` | The scorer, or the target, opened this file. |
| `summary PROCESS JSON` | This sums up the calls so far. See `calls.py`. |
| `landlock` | The kernel enforced the limits on the candidate's files. |
| `guarded` | A guard stopped or undid something, so a plain run of this candidate would not be fair. |
| `unsupported WHY` | The two cannot be separated. |
| `refused WHY` | The candidate broke a rule, in any of the scorer's processes. |
"""

import json
import os
from collections.abc import Iterable

from evolve.program import Fact


class Facts:
    """The facts of the original, and those that this job has noted."""

    def __init__(self, known: Iterable[Fact], *, is_survey: bool, file: str | None = None) -> None:
        """All of the scorer's processes append what they note to one `file`."""
        self.is_survey = is_survey
        self.noted: set[Fact] = set()
        self._known = set(known)
        self._file = file

    def has(self, *fact: str) -> bool:
        """Tell whether an earlier survey found this."""
        return fact in self._known

    def note(self, *fact: str) -> None:
        """Record that this happened in this job."""
        if fact not in self.noted:
            self.noted.add(fact)
            if self._file:
                descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                os.write(descriptor, json.dumps(fact).encode() + b"\n")
                os.close(descriptor)

    def allows(self, *fact: str) -> bool:
        """Tell whether the code may do this. In a survey it may do anything, which is then recorded."""
        if self.is_survey:
            self.note(*fact)
        return self.is_survey or fact in self._known

    def read_all(self) -> list[Fact]:
        """Return what every process has noted, in order."""
        if not self._file or not os.path.exists(self._file):
            return []
        with open(self._file, "rb") as lines:
            return list(dict.fromkeys(tuple(json.loads(line)) for line in lines))
