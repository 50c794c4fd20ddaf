"""Reads a command's metrics from the file that it wrote, or from what it printed."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from evolve.scorers.command.sandboxed.messages import Source

_NUMBER = r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}
_SECONDS |= {"nsec": 1e-9, "usec": 1e-6, "msec": 1e-3, "sec": 1}
_MENTION = re.compile(rf"(?<![\w./@-])([\w./@-]+)[ \t]*[=:][ \t]*(?:{_NUMBER})")
_PAIR = re.compile(
    rf"(?<![\w./@-])([A-Za-z_][\w./@-]*)[ \t]*[=:][ \t]*({_NUMBER})(?![\d.,:/-]\d|\d|(?<=[a-zA-Z])[a-zA-Z])"
    rf"(?:[ \t]*({'|'.join(_SECONDS)}|[kKMGT]i?B?|B)(?![\w.-]*[ \t]*[=:]|\w))?"
)
_MINUTES_AND_SECONDS = re.compile(r"\b(?:(\d+)h ?)?(\d+)m(?:in)? ?(\d+(?:\.\d+)?)s\b")
_BARE_NUMBER = re.compile(_NUMBER)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MOST_NAMES = 200


@dataclass(frozen=True)
class Reading:
    """The values from one source."""

    source: Source
    values: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """How often each name was reported. The last value counts."""
    units: dict[str, str] = field(default_factory=dict)
    """The unit of time or size that follows a value, if one does."""

    def convert_times(self, units: Mapping[str, str]) -> "Reading":
        """Return the reading with its times in these units. Many languages print a time in the unit that fits it."""
        changed = {name: unit for name, unit in units.items() if {unit, self.units.get(name)} <= _SECONDS.keys()}
        factors = {name: _SECONDS[self.units[name]] / _SECONDS[unit] for name, unit in changed.items()}
        values = {name: self.values[name] * factor for name, factor in factors.items() if factor != 1}
        return replace(self, values=self.values | values, units=self.units | changed)


def read_sources(output: str, file: str, writes: int, primary: str, known: Collection[str] = ()) -> list[Reading]:
    """Return what each source holds, in their order of precedence.

    Args:
        output: The command's standard output.
        file: The text of its metrics file.
        writes: How often that file was written.
        primary: The name that a bare number gets.
        known: The names that the original reported.
    """
    lines = [line.strip() for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    return [_read_file(file, writes), _read_json_line(lines), _read_pairs(lines, known), _read_number(lines, primary)]


def choose_reading(readings: Sequence[Reading], ranked: Sequence[str]) -> Reading:
    """Return the first source that has the ranked metrics, or else the first that has any."""
    present = [each for each in readings if each.values]
    complete = [each for each in present if each.values.keys() >= set(ranked)]
    return (complete or present or [Reading("none")])[0]


def _read_file(text: str, writes: int) -> Reading:
    objects = [*_parse_objects([text])] or [*_parse_objects(text.splitlines())]
    values = objects[-1] if objects else {}
    counts = Counter(name for each in objects for name in each)
    return Reading("file", values, Counter({name: max(writes, counts[name]) for name in values}))


def _read_json_line(lines: Sequence[str]) -> Reading:
    """Read the last line that is an object. Keys are counted anywhere, since a prefix could hide the real line."""
    values = next(_parse_objects(lines[::-1]), {})
    counts = Counter(key for line in lines for key in re.findall(r'"([^"]{1,200})"\s*:', line))
    return Reading("json", values, Counter({name: counts[name] for name in values}))


def _read_pairs(lines: Sequence[str], known: Collection[str]) -> Reading:
    """Read each `name=number` or `name: number`.

    A new name that ends in a known one counts as that one, since a prefix could hide the real line.
    """
    pairs = [pair for line in lines for pair in _PAIR.findall(_MINUTES_AND_SECONDS.sub(_format_seconds, line))]
    last = list({name: (number, unit) for name, number, unit in pairs}.items())[-_MOST_NAMES:]
    values = {name: _parse_number(number) for name, (number, _) in last}
    units = {name: unit for name, (_, unit) in last if unit}
    counts = Counter(word for line in lines for word in _MENTION.findall(line))
    for word in counts.keys() - set(known):
        counts.update({name: counts[word] for name in known if word.endswith(name)})
    return Reading("lines", values, Counter({name: counts[name] for name in values}), units)


def _format_seconds(time: re.Match[str]) -> str:
    return f"{3600 * float(time[1] or 0) + 60 * float(time[2]) + float(time[3])}s"


def _read_number(lines: Sequence[str], name: str) -> Reading:
    if not lines or not name or not _BARE_NUMBER.fullmatch(lines[-1]):
        return Reading("number")
    count = sum(1 for line in lines if _BARE_NUMBER.fullmatch(line))
    return Reading("number", {name: _parse_number(lines[-1])}, Counter({name: count}))


def _parse_objects(texts: Sequence[str]) -> Iterator[dict[str, Any]]:
    for text in texts:
        if text.lstrip().startswith("{"):
            with suppress(ValueError, RecursionError):
                yield json.loads(text)


def _parse_number(text: str) -> float:
    text = text.replace(",", "")
    return int(text) if text.lstrip("+-").isdigit() and len(text) < 19 else float(text)
