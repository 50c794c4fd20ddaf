"""Reads the examples that a prompt is scored against."""

import csv
import io
import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError

MIN_EXAMPLES = 3
MAX_EXAMPLES = 300
_ANSWER_KEYS = ("expected", "output", "answer", "label")
_FORMAT_HINT = 'Give JSON Lines, a JSON list or CSV, in which each example has "input" and "expected".'


@dataclass(frozen=True)
class Example:
    """The inputs of one example, and the answer that is expected."""

    fields: Mapping[str, str]
    """What fills the prompt's placeholders."""
    expected: str


def read_examples(file: Path, placeholders: Collection[str] = ()) -> tuple[list[Example], list[Example]]:
    """Read a file of examples, and return those for the search and the third that is held out.

    Duplicates are merged, so no input is in both lists. Only the fields that `placeholders` name are kept, or else
    `input`, since a column of notes may reveal the answer.
    """
    examples: dict[str, Example] = {}
    for place, row in _read_rows(file):
        example = _keep_used_fields(place, _parse_example(place, row), placeholders)
        if examples.setdefault(json.dumps(example.fields, sort_keys=True), example) != example:
            raise InvalidConfigError(f"{place} expects another answer than an earlier example with the same input.")
    if not MIN_EXAMPLES <= len(examples) <= MAX_EXAMPLES:
        raise InvalidConfigError(
            f"{file.name} has {len(examples)} different examples. Give {MIN_EXAMPLES} to {MAX_EXAMPLES}. {_FORMAT_HINT}"
        )
    shuffled = [examples[key] for key in sorted(examples, key=lambda key: zlib.crc32(key.encode()))]
    return shuffled[len(shuffled) // 3 :], shuffled[: len(shuffled) // 3]


def read_input_names(file: Path) -> list[str]:
    """Return the names of the examples' fields other than the answer, in lower case."""
    return list(dict.fromkeys(name for place, row in _read_rows(file) for name in _parse_example(place, row).fields))


def _read_rows(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row of a JSON, JSON Lines or CSV file, with its position for error messages."""
    text, place = read_settings_text(file), file.name
    try:
        if text.lstrip().startswith("["):
            yield from ((f"{file.name}, example {number}", row) for number, row in enumerate(json.loads(text), 1))
        elif text.lstrip().startswith("{") or file.suffix.lower().startswith(".json"):
            for number, line in enumerate(text.split("\n"), 1):
                place = f"{file.name} line {number}"
                if line.strip():
                    yield place, json.loads(line)
        else:
            text = text.lstrip()
            reader = csv.DictReader(
                io.StringIO(text), delimiter=max(",;\t", key=text.partition("\n")[0].count), strict=True
            )
            yield from (
                (f"{file.name} line {reader.line_num}", row)
                for row in reader
                if any(str(cell or "").strip() for cell in row.values())
            )
    except (ValueError, csv.Error, RecursionError) as error:
        raise InvalidConfigError(f"{place} cannot be read: {getattr(error, 'msg', error)}. {_FORMAT_HINT}") from None


def _parse_example(place: str, row: Any) -> Example:
    if isinstance(row, dict) and None in row:
        raise InvalidConfigError(
            f"{place} has more cells than the header. Start with the header, and quote text that holds the separator."
        )
    named = {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    fields = {
        key: value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in named.items()
        if key and value is not None
    }
    answer = next((key for key in _ANSWER_KEYS if key in named), "")
    if not fields.get(answer) or len(fields) < 2:
        raise InvalidConfigError(
            f"{place} lacks its input or its expected answer: it has {_format_names(fields)}. {_FORMAT_HINT}"
        )
    return Example({key: text for key, text in fields.items() if key != answer}, fields[answer])


def _keep_used_fields(place: str, example: Example, placeholders: Collection[str]) -> Example:
    inputs = example.fields
    if missing := sorted(name for name in placeholders if name not in inputs):
        raise InvalidConfigError(f"{place} lacks {_format_names(missing)}, for which the prompt has a placeholder.")
    used = [key for key in inputs if key in placeholders] or (["input"] if "input" in inputs else list(inputs))
    if len(used) > 1 and not placeholders:
        raise InvalidConfigError(
            f'{place} has {_format_names(inputs)}. Name one "input", or put placeholders for them in the prompt.'
        )
    return Example({key: inputs[key] for key in used}, example.expected)


def _format_names(names: Collection[str]) -> str:
    return ", ".join(f'"{name:.40}"' for name in list(names)[:8]) or "no field"
