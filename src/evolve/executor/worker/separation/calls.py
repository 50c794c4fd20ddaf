"""Records what the scorer passes to the original's targets and gets back, for prompts."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.value_summary import ValueSummary, format_sample
from evolve.program import Fact
from evolve.serialization import from_plain, to_json

RESULT = "return"
"""The name under which a result stands among the arguments."""
FACT = "summary"
_FORGET = (FACT, "", "")
"""The summaries before this fact do not count."""
_MAX_SITES, _MAX_ARGUMENTS = 12, 12
_WORK = 30_000
"""Every call is read until this many values have been. After that, only those at which the summary is written are."""
_EXACT_CALLS, _GROWTH = 16, 1.1
_MANY = 10
"""A whole input, or the range of the results, gives little away among this many."""


@dataclass(frozen=True)
class ValueDescription:
    """One argument or result, in words."""

    shape: str
    """Its types and sizes."""
    details: str
    """The same with ranges and a sample."""


@dataclass(frozen=True)
class CallSummary:
    """The calls of one target, or of one method of the objects that it gives."""

    site: str
    count: int
    is_exact: bool
    values: Mapping[str, ValueDescription]
    """By position or keyword."""


@dataclass
class _Site:
    count: int = 0
    next_written: float = 0
    values: dict[str, ValueSummary] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)


class CallSummarizer:
    """Sums up one process's calls. It notes the sums as facts from time to time, since a child may end unannounced."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._pid = os.getpid()
        self._sites: dict[str, _Site] = {}
        self._work = 0

    def add_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Count a call and read its arguments, before the target can change them."""
        if self._pid != os.getpid():
            self._pid, self._sites = os.getpid(), {}
        if name in self._sites or len(self._sites) < _MAX_SITES:
            site = self._sites.setdefault(name, _Site())
            site.count += 1
            self._read(site, [*((str(place), value) for place, value in enumerate(args)), *kwargs.items()])

    def add_result(self, name: str, value: Any) -> None:
        """Read what the last call returned."""
        if site := self._sites.get(name):
            self._read(site, [(RESULT, value)])
            if site.count >= site.next_written:
                site.next_written = site.count * _GROWTH if site.count >= _EXACT_CALLS else 0
                self._write(name, site, is_exact=site.count < _EXACT_CALLS)

    def forget(self) -> None:
        """Start afresh, and withdraw what any process has noted so far."""
        self._sites, self._work = {}, 0
        if self._facts.is_survey:
            self._facts.note(*_FORGET)

    def finish(self) -> None:
        """Note this process's final sums."""
        for name, site in self._sites.items():
            self._write(name, site, is_exact=True)

    def _read(self, site: _Site, values: list[tuple[str, Any]]) -> None:
        is_due = self._work < _WORK or (site.count >= site.next_written and self._work < 10 * _WORK)
        for name, value in values[:_MAX_ARGUMENTS] if is_due else ():
            with suppress(Exception):  # A value that cannot be read must not fail the original.
                if name not in site.values and name != RESULT:
                    site.samples[name] = format_sample(value)
                self._work += site.values.setdefault(name, ValueSummary()).add(value)

    def _write(self, name: str, site: _Site, *, is_exact: bool) -> None:
        values = {}
        for key, summary in site.values.items():
            details, sample = summary.describe(_MANY if key == RESULT else 1), site.samples.get(key, "")
            if sample.startswith(("[", "(", "{", "'", '"')) and ("..." in sample or site.count >= _MANY):
                details += f", such as {sample}"
            values[key] = ValueDescription(summary.describe(math.inf), details)
        self._facts.note(FACT, str(self._pid), to_json(CallSummary(name, site.count, is_exact, values)))


def collect_calls(facts: Iterable[Fact]) -> tuple[CallSummary, ...]:
    """Return one summary for each site, from the last that each of the scorer's processes noted."""
    by_site: dict[str, dict[str, CallSummary]] = {}
    noted = [fact for fact in facts if fact[0] == FACT]
    for _, process, text in noted[noted.index(_FORGET) + 1 :] if _FORGET in noted else noted:
        summary = from_plain(CallSummary, json.loads(text))
        by_site.setdefault(summary.site, {})[process] = summary
    return tuple(
        replace(
            max(found.values(), key=lambda each: each.count),
            count=sum(each.count for each in found.values()),
            is_exact=all(each.is_exact for each in found.values()),
        )
        for found in by_site.values()
    )
