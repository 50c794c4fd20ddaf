"""Tunes the numbers of one program with CMA-ES, a generation at a time."""

import ast
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from evolve.program import TUNED, Program
from evolve.proposers.base import Proposal
from evolve.proposers.builtin.numbers import TextMutator
from evolve.proposers.builtin.sites import SiteRole, survey
from evolve.proposers.builtin.usage import literal
from evolve.ranking import Key
from evolve.source.project import Sources
from evolve.source.syntax import parse, split_lines

MOST_EVALUATIONS = 200
_MOST_NUMBERS = 40
_FIRST_STEP = 0.3
_BARREN_GENERATIONS = 8

_Values = tuple[float, ...]
_Place = tuple[str, int | None]
"""A target's id, or a path and the position of one of its helpers."""


@dataclass(frozen=True)
class _Number:
    place: _Place
    start: int
    end: int
    value: float
    is_free: bool
    """Whether a fraction or another sign may do, as in arithmetic or a list of weights, and not in a count."""

    def moved(self, by: float, step: float, *, fractions: bool) -> float:
        """`by` and `step` are shares of its size. It gets only the digits that the step reaches."""
        scale = abs(self.value) or 1
        if isinstance(self.value, int) and not (fractions and self.is_free):
            whole = round(self.value + by * max(scale, 3))
            return whole if self.is_free else abs(whole) * (1 if self.value >= 0 else -1) or self.value
        value = self.value + by * scale if self.is_free or not self.value else self.value * math.exp(min(by, 20))
        if not self.is_free:
            value = math.copysign(value, self.value)
            scale = abs(value) if self.value else scale
        return float(round(value, 1 - math.floor(math.log10(step * scale or 1))))


class Tuner:
    """Call `ask` and `tell` in turn, until `ask` brings nothing."""

    def __init__(self, sources: Sources, program: Program, score: Key, *, seed: int, most: int) -> None:
        self._most = most
        self._sources = sources
        self._program = program
        self._numbers = list(_numbers(sources, program))[:_MOST_NUMBERS]
        self._scores: dict[_Values, Key | None] = {tuple(number.value for number in self._numbers): score}
        self._seed = zlib.crc32(str(seed).encode())
        self.has_numbers = bool(self._numbers)
        self._fractions = True
        self._barren = 0
        self._start()

    def ask(self) -> list[Proposal]:
        while self._numbers and self._barren < _BARREN_GENERATIONS and not self._search.should_stop():
            points = [self._search.ask() for _ in range(self._search.population_size)]
            step = max(1e-12, min(_FIRST_STEP, float(max(abs(point - self._search.mean).mean() for point in points))))
            self._generation = [(point, self._values(point, step)) for point in points]
            new = dict.fromkeys(values for _, values in self._generation if values not in self._scores)
            self._asked = list(new)[: max(0, self._most + 1 - len(self._scores))]
            if self._asked or len(self._scores) > self._most:
                return [self._proposal(values) for values in self._asked]
            self.tell([])
        return []

    def tell(self, scores: Sequence[Key | None]) -> None:
        """The keys of the programs that were asked for, with `None` for those that failed."""
        known = set(self._scores.values())
        self._scores.update(zip(self._asked, scores, strict=True))
        self._barren = self._barren + 1 if known.issuperset(scores) else 0
        if self._fractions and scores and not any(scores) and not self._search.generation:
            self._fractions = False  # The code may need its whole numbers whole.
            self._start()
            return
        order = sorted(self._generation, key=lambda each: self._scores.get(each[1]) or (math.inf,))
        self._search.tell([(point, place) for place, (point, _) in enumerate(order)])

    def _start(self) -> None:
        import numpy
        from cmaes import CMA

        self._search = CMA(numpy.zeros(max(1, len(self._numbers))), _FIRST_STEP, seed=self._seed)

    def _values(self, point: Sequence[float], step: float) -> _Values:
        pairs = zip(self._numbers, point, strict=True)
        return tuple(number.moved(float(by), step, fractions=self._fractions) for number, by in pairs)

    def _proposal(self, values: _Values) -> Proposal:
        texts, program = dict(_texts(self._program)), self._program
        for number, value in sorted(zip(self._numbers, values, strict=True), key=lambda pair: -pair[0].start):
            text, old = texts[number.place], texts[number.place][number.start : number.end]
            in_brackets = value < 0 and (old.startswith("(") or text[number.end :].lstrip().startswith("**"))
            new = f"({value!r})" if in_brackets else repr(value)
            texts[number.place] = text[: number.start] + (old if value == number.value else new) + text[number.end :]
        tuned = replace(
            program,
            targets={id: texts[id, None] for id in program.targets},
            helpers={path: tuple(texts[path, n] for n in range(len(own))) for path, own in program.helpers.items()},
        )
        files = {path: file.document.decode(file.render(tuned)) for path, file in self._sources.files.items()}
        changes = (f"{old.value} to {new}" for old, new in zip(self._numbers, values, strict=True) if old.value != new)
        return Proposal(code=files, idea=f"tune {', '.join(changes)}", applied_by=TUNED)


def _texts(program: Program) -> Iterator[tuple[_Place, str]]:
    yield from (((id, None), text) for id, text in program.targets.items())
    yield from (((path, n), text) for path, texts in program.helpers.items() for n, text in enumerate(texts))


def _numbers(sources: Sources, program: Program) -> Iterator[_Number]:
    plain = {target.id for target in sources.targets if target.kind == "text"}
    for place, text in _texts(program):
        if place[1] is None and place[0] in plain:
            for found in TextMutator(text)._numbers:
                value = int(found["number"]) if found["number"].isdigit() else float(found["number"])
                yield _Number(place, found.start(), found.end(), value, is_free=False)
            continue
        nodes, lines = list(ast.walk(parse(text))), split_lines(text)
        listed = {
            _span(item, lines)
            for node in nodes
            if isinstance(node, ast.List | ast.Tuple)
            for item in node.elts[:_MOST_NUMBERS]
        }
        for signature in (node for node in nodes if isinstance(node, ast.arguments)):
            for default in filter(None, (*signature.defaults, *signature.kw_defaults)):
                if isinstance(given := literal(default), float) and 1e-100 < abs(given) < 1e100:
                    yield _Number(place, *_span(default, lines), given, is_free=False)
        for site in survey(text).sites:
            number = literal(site.node)
            if number is None or (site.role is SiteRole.EXPONENT and isinstance(number, int)):
                continue
            if not number or 1e-100 < abs(number) < 1e100:
                is_weight = isinstance(number, float) and (site.start, site.end) in listed
                yield _Number(place, site.start, site.end, number, is_free=site.role is SiteRole.REAL or is_weight)


def _span(node: ast.expr, lines: Sequence[str]) -> tuple[int, int]:
    """The parser counts columns in bytes of UTF-8."""
    start, end = (
        sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())
        for line, column in ((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset))
    )
    return start, end
