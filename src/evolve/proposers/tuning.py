"""Tunes the numbers of one program with CMA-ES, a generation at a time."""

import ast
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from evolve.program import TUNED, Program
from evolve.proposers.base import Proposal
from evolve.proposers.builtin.numbers import find_numbers
from evolve.proposers.builtin.sites import SiteRole, find_sites
from evolve.proposers.builtin.usage import read_literal
from evolve.ranking import Key
from evolve.source.project import Sources
from evolve.source.syntax import parse, split_lines

MAX_TUNING_EVALUATIONS = 200
_MAX_NUMBERS = 40
_FIRST_STEP = 0.3
_MAX_STALLED_GENERATIONS = 8

_Values = tuple[float, ...]
_Location = tuple[str, int | None]
"""A target's id and `None`, or a file's path and the index of one of its helpers."""


class Tuner:
    """Searches for better values of a program's numbers. Call `ask` and `tell` in turn, until `ask` returns nothing."""

    def __init__(self, sources: Sources, program: Program, score: Key, *, seed: int, max_evaluations: int) -> None:
        self._max_evaluations = max_evaluations
        self._sources = sources
        self._program = program
        self._numbers = list(_find_tunable_numbers(sources, program))[:_MAX_NUMBERS]
        self._scores: dict[_Values, Key | None] = {tuple(number.value for number in self._numbers): score}
        self._seed = zlib.crc32(str(seed).encode())
        self.has_numbers = bool(self._numbers)
        self._allow_fractions = True
        self._stalled_generations = 0
        self._restart()

    def ask(self) -> list[Proposal]:
        """Return the proposals of the next generation that have not been scored, or none if tuning is over."""
        while self._numbers and self._stalled_generations < _MAX_STALLED_GENERATIONS and not self._search.should_stop():
            points = [self._search.ask() for _ in range(self._search.population_size)]
            step = max(1e-12, min(_FIRST_STEP, float(max(abs(point - self._search.mean).mean() for point in points))))
            self._generation = [(point, self._decode(point, step)) for point in points]
            new = dict.fromkeys(values for _, values in self._generation if values not in self._scores)
            self._asked = list(new)[: max(0, self._max_evaluations + 1 - len(self._scores))]
            if self._asked or len(self._scores) > self._max_evaluations:
                return [self._make_proposal(values) for values in self._asked]
            self.tell([])
        return []

    def tell(self, scores: Sequence[Key | None]) -> None:
        """Record the ranking keys of the proposals from the last `ask`, with `None` for each that failed."""
        known = set(self._scores.values())
        self._scores.update(zip(self._asked, scores, strict=True))
        self._stalled_generations = self._stalled_generations + 1 if known.issuperset(scores) else 0
        if self._allow_fractions and scores and not any(scores) and not self._search.generation:
            self._allow_fractions = False  # The whole first generation failed, so the code may need integers.
            self._restart()
            return
        order = sorted(self._generation, key=lambda each: self._scores.get(each[1]) or (math.inf,))
        self._search.tell([(point, rank) for rank, (point, _) in enumerate(order)])

    def _restart(self) -> None:
        """Start CMA-ES from the program's own values."""
        import numpy
        from cmaes import CMA

        self._search = CMA(numpy.zeros(max(1, len(self._numbers))), _FIRST_STEP, seed=self._seed)

    def _decode(self, point: Sequence[float], step: float) -> _Values:
        """Return the values of the numbers at a point of the search space."""
        pairs = zip(self._numbers, point, strict=True)
        return tuple(
            number.move(float(offset), step, allow_fractions=self._allow_fractions) for number, offset in pairs
        )

    def _make_proposal(self, values: _Values) -> Proposal:
        """Return a proposal of the program with these values in place of its numbers."""
        program = self._program
        texts = dict(_list_texts(program))
        for number, value in sorted(zip(self._numbers, values, strict=True), key=lambda pair: -pair[0].start):
            text = texts[number.location]
            old = text[number.start : number.end]
            in_brackets = value < 0 and (old.startswith("(") or text[number.end :].lstrip().startswith("**"))
            new = f"({value!r})" if in_brackets else repr(value)
            texts[number.location] = text[: number.start] + (old if value == number.value else new) + text[number.end :]
        tuned = replace(
            program,
            targets={id: texts[id, None] for id in program.targets},
            helpers={path: tuple(texts[path, n] for n in range(len(own))) for path, own in program.helpers.items()},
        )
        files = {path: file.document.decode(file.render(tuned)) for path, file in self._sources.files.items()}
        changes = (f"{old.value} to {new}" for old, new in zip(self._numbers, values, strict=True) if old.value != new)
        return Proposal(code=files, idea=f"tune {', '.join(changes)}", applied_by=TUNED)


@dataclass(frozen=True)
class _Number:
    """A numeric literal that can be tuned, and its span in the text at `location`."""

    location: _Location
    start: int
    end: int
    value: float
    is_free: bool
    """Whether it may become a fraction or change its sign, as a weight may and a count may not."""

    def move(self, offset: float, step: float, *, allow_fractions: bool) -> float:
        """Return the value moved by `offset`, without the digits that are finer than `step`.

        Both `offset` and `step` are shares of the value's size.
        """
        scale = abs(self.value) or 1
        if isinstance(self.value, int) and not (allow_fractions and self.is_free):
            integer = round(self.value + offset * max(scale, 3))
            if self.is_free:
                return integer
            sign = 1 if self.value >= 0 else -1
            return sign * abs(integer) or self.value
        if self.is_free or not self.value:
            value = self.value + offset * scale
        else:
            value = self.value * math.exp(min(offset, 20))
        if not self.is_free:
            value = math.copysign(value, self.value)
            scale = abs(value) if self.value else scale
        return float(round(value, 1 - math.floor(math.log10(step * scale or 1))))


def _list_texts(program: Program) -> Iterator[tuple[_Location, str]]:
    """Yield the location and text of each of a program's targets and helpers."""
    yield from (((id, None), text) for id, text in program.targets.items())
    yield from (((path, n), text) for path, texts in program.helpers.items() for n, text in enumerate(texts))


def _find_tunable_numbers(sources: Sources, program: Program) -> Iterator[_Number]:
    """Yield the numbers in a program's targets and helpers that are safe to change."""
    text_targets = {target.id for target in sources.targets if target.kind == "text"}
    for location, text in _list_texts(program):
        if location[1] is None and location[0] in text_targets:
            for start, end, value in find_numbers(text):
                yield _Number(location, start, end, value, is_free=False)
            continue
        nodes = list(ast.walk(parse(text)))
        lines = split_lines(text)
        item_spans = {
            _span_of(item, lines)
            for node in nodes
            if isinstance(node, ast.List | ast.Tuple)
            for item in node.elts[:_MAX_NUMBERS]
        }
        for signature in (node for node in nodes if isinstance(node, ast.arguments)):
            for default in filter(None, (*signature.defaults, *signature.kw_defaults)):
                if isinstance(given := read_literal(default), float) and 1e-100 < abs(given) < 1e100:
                    yield _Number(location, *_span_of(default, lines), given, is_free=False)
        for site in find_sites(text).sites:
            number = read_literal(site.node)
            if number is None or (site.role is SiteRole.EXPONENT and isinstance(number, int)):
                continue
            if not number or 1e-100 < abs(number) < 1e100:
                is_weight = isinstance(number, float) and (site.start, site.end) in item_spans
                yield _Number(location, site.start, site.end, number, is_free=site.role is SiteRole.REAL or is_weight)


def _span_of(node: ast.expr, lines: Sequence[str]) -> tuple[int, int]:
    """Return a node's start and end as indices in the text. The parser's own columns count bytes of UTF-8."""
    start, end = (
        sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())
        for line, column in ((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset))
    )
    return start, end
