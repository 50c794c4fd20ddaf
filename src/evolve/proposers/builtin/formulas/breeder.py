"""Finds the formulas in a program, proposes a new version of one, and learns from how it scored."""

import ast
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from evolve.program import Program
from evolve.proposers.base import Proposal, ProposalRequest
from evolve.proposers.builtin.expression import shorten
from evolve.proposers.builtin.formulas.choice import Choice, Hazards, Variant
from evolve.proposers.builtin.formulas.history import Record
from evolve.proposers.builtin.formulas.notation import Notation, read
from evolve.proposers.builtin.formulas.samples import Stock, Table, read_tables
from evolve.proposers.builtin.formulas.terms import Term, UnsuitableError
from evolve.proposers.builtin.mutations import PythonMutator
from evolve.proposers.builtin.sites import Site, SiteRole
from evolve.proposers.builtin.yardstick import Yardstick

_PROBES = (4, 12, 40, 100, 250, 600, 1500)
"""The counts of trials after which a formula is scaled and shifted, to see whether that changes its score."""
_MOST_READ, _MOST_STOCKS, _MOST_RECORDS, _MOST_PENDING = 128, 8, 16, 1024
_LONGEST = 80
"""In operators and operands."""

_Key = TypeVar("_Key", bound=Hashable)
_Kept = TypeVar("_Kept")


@dataclass(frozen=True, kw_only=True)
class _Formula:
    target: str
    source: PythonMutator
    site: Site
    table: Table
    term: Term
    covers: int
    """The count of sites in it."""


@dataclass(frozen=True)
class _Pending:
    record: Record
    hazards: Hazards
    term: Term
    is_probe: bool


class Breeder:
    """`source_of` surveys a target, given its id and its text."""

    def __init__(self, samples: str, source_of: Callable[[str, str], PythonMutator], yardstick: Yardstick) -> None:
        self._tables = read_tables(samples)
        self._source_of = source_of
        self._yardstick = yardstick
        self._hazards: dict[Table, Hazards] = defaultdict(Hazards)
        self._read: OrderedDict[tuple[str, str], list[_Formula]] = OrderedDict()
        self._stocks: OrderedDict[tuple[Table, tuple[str, ...]], Stock] = OrderedDict()
        self._records: OrderedDict[tuple[str, ...], Record] = OrderedDict()
        self._pending: OrderedDict[str, _Pending] = OrderedDict()

    def observed(self, target: str) -> dict[str, list[str]]:
        """What was seen to be a number, by function."""
        tables = self._tables.get(target, {})
        return {name: [key for key, term in table.inputs.items() if not term.truth] for name, table in tables.items()}

    def propose(self, request: ProposalRequest, sites: int) -> Proposal | None:
        """`None` leaves the request to blind mutation, which has a turn in proportion to the other `sites`."""
        rng, targets = request.rng, {each.id: request.parent.targets[each.id] for each in request.project.targets}
        with np.errstate(all="ignore"), suppress(UnsuitableError):
            formulas = [formula for id, text in targets.items() for formula in self._formulas(id, text)]
            covered = sum(formula.covers for formula in formulas)
            if not formulas or (covered < sites and rng.random() > min(0.8, covered / sites)):
                return None
            [formula] = rng.choices(formulas, [formula.covers**0.5 for formula in formulas])
            if variant := self._variant(formula, request, len(formulas)):
                return _proposal(formula, variant, request)
        return None

    def learn(self, program: Program, parent: Program | None) -> None:
        pending = self._pending.pop(program.id, None)
        if pending is None or program.status in ("duplicate", "pruned"):
            return
        with np.errstate(all="ignore"):
            pending.hazards.learn(pending.term, failed=program.status != "ok")
            if pending.is_probe and parent:
                pending.record.note_stretched(program.metrics, parent.metrics)
            if program.status == "ok":
                pending.record.note_scored(pending.term, program.metrics)

    def _variant(self, formula: _Formula, request: ProposalRequest, formulas: int) -> Variant | None:
        table, root = formula.table, formula.term
        names = table.in_scope(formula.site.scope)
        shares = 1 + formulas // 4  # Each line may have its own names in scope, and so its own stock.
        inputs = [table.inputs[name] for name in names]
        stock = _recall(self._stocks, (table, names), lambda: Stock(inputs, shares), _MOST_STOCKS * min(shares, 8))
        rest = _rest(formula, request.parent.targets)
        record = _recall(self._records, rest, lambda: Record(table, self._yardstick), _MOST_RECORDS)
        choice = Choice(root, self._donors(formula, request.others), stock, record, self._hazards[table], request.rng)
        is_probe = False
        if root.values.ndim:
            record.note_proposed(root)
            is_probe = sum(record.trials >= count for count in _PROBES) > record.probes
            record.probes += is_probe
        if variant := choice.stretched() if is_probe else choice.variant(alone=formulas == 1):
            record.note_proposed(variant.term)
            pending = _Pending(record, self._hazards[table], variant.term, is_probe)
            _recall(self._pending, request.id, lambda: pending, _MOST_PENDING)
        return variant

    def _donors(self, formula: _Formula, others: Sequence[Program]) -> list[Term]:
        return [
            other.term
            for program in others
            for other in self._formulas(formula.target, program.targets[formula.target])
            if other.table is formula.table and other.site.scope == formula.site.scope
        ]

    def _formulas(self, target: str, text: str) -> list[_Formula]:
        if not self._tables.get(target):
            return []
        return _recall(self._read, (target, text), lambda: self._find(target, text), _MOST_READ)

    def _find(self, target: str, text: str) -> list[_Formula]:
        source, found = self._source_of(target, text), list[_Formula]()
        # A site is recorded after those within it, so backwards each formula comes before its operands.
        for site in reversed(source.sites):
            table = self._tables[target].get(site.function)
            if table is None or not _is_open(site, text) or (found and site.start >= found[-1].site.start):
                continue
            inputs = {name: table.inputs[name] for name in table.in_scope(site.scope)}
            with suppress(UnsuitableError):
                term = read(site.node, inputs, source.expression_of)
                if np.isfinite(term.values).all() and any(not each.truth for each in inputs.values()):
                    covers = sum(site.start <= other.start < site.end for other in source.sites)
                    found.append(
                        _Formula(target=target, source=source, site=site, table=table, term=term, covers=covers)
                    )
        return found


def _is_open(site: Site, text: str) -> bool:
    """A lone number is a setting, unless it is what the function returns."""
    is_setting = isinstance(site.node, ast.Constant) and not text[: site.start].rstrip().endswith("return")
    return site.role is SiteRole.REAL and not site.commented and not is_setting and site.part.size <= _LONGEST


def _rest(formula: _Formula, targets: Mapping[str, str]) -> tuple[str, ...]:
    text, others = targets[formula.target], (text for id, text in targets.items() if id != formula.target)
    return formula.target, text[: formula.site.start], text[formula.site.end :], *others


def _proposal(formula: _Formula, variant: Variant, request: ProposalRequest) -> Proposal:
    path = formula.target.partition("::")[0]
    notation = Notation(request.project.sources.files[path].imported)
    expression = notation.write(variant.term)
    edit = formula.source.edit(formula.site, expression, shorten(f"{variant.idea}: {expression.text}"))
    code = {formula.target: edit.apply(request.parent.targets[formula.target])}
    inherited = request.parent.helpers.get(path, ())
    if imports := [line for line in notation.missing_imports(expression.text) if line not in inherited]:
        code[path] = "".join(imports)
    return Proposal(code=code, idea=edit.idea)


def _recall(cache: OrderedDict[_Key, _Kept], key: _Key, make: Callable[[], _Kept], most: int) -> _Kept:
    """The cached value, or a new one, for which the one that has gone longest unused may have to leave."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > most:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]
