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
from evolve.proposers.builtin.expression import shorten_idea
from evolve.proposers.builtin.formulas.history import TrialHistory
from evolve.proposers.builtin.formulas.notation import TermWriter, read_term
from evolve.proposers.builtin.formulas.samples import SampleTable, TermLibrary, read_tables
from evolve.proposers.builtin.formulas.selection import FailureFilter, Variant, VariantSelector
from evolve.proposers.builtin.formulas.terms import InvalidTermError, Term
from evolve.proposers.builtin.mutations import PythonMutator
from evolve.proposers.builtin.sites import Site, SiteRole

_PROBE_TRIALS = (4, 12, 40, 100, 250, 600, 1500)
"""The numbers of trials after which a formula is scaled and shifted, to see whether that changes its score."""
_MAX_PARSED, _MAX_LIBRARIES, _MAX_HISTORIES, _MAX_PENDING = 128, 8, 16, 1024
_MAX_FORMULA_SIZE = 80
"""The most operators and operands that an expression may have and still be treated as a formula."""

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


@dataclass(frozen=True, kw_only=True)
class _Formula:
    """An expression in a target whose values can be computed from the samples."""

    target: str
    mutator: PythonMutator
    site: Site
    table: SampleTable
    term: Term
    site_count: int
    """The number of sites in it."""


@dataclass(frozen=True)
class _Pending:
    """A proposed formula whose result has not arrived yet."""

    history: TrialHistory
    failure_filter: FailureFilter
    term: Term
    is_probe: bool


class FormulaMutator:
    """Proposes changes to the formulas whose inputs were sampled, guided by how earlier changes scored."""

    def __init__(self, samples: str, get_mutator: Callable[[str, str], PythonMutator]) -> None:
        """Read the samples. `get_mutator` returns the blind mutator for a target, given its id and its text."""
        self._tables = read_tables(samples)
        self._get_mutator = get_mutator
        self._failure_filters: dict[SampleTable, FailureFilter] = defaultdict(FailureFilter)
        self._parsed: OrderedDict[tuple[str, str], list[_Formula]] = OrderedDict()
        self._libraries: OrderedDict[tuple[SampleTable, tuple[str, ...]], TermLibrary] = OrderedDict()
        self._histories: OrderedDict[tuple[str, ...], TrialHistory] = OrderedDict()
        self._pending: OrderedDict[str, _Pending] = OrderedDict()

    def list_numeric_inputs(self, target: str) -> dict[str, list[str]]:
        """Return the expressions that were seen to be numbers in a target, by the name of their function."""
        tables = self._tables.get(target, {})
        return {
            name: [key for key, term in table.inputs.items() if not term.is_boolean] for name, table in tables.items()
        }

    def propose(self, request: ProposalRequest, sites: int) -> Proposal | None:
        """Return a proposal that changes one formula, or `None` to leave the request to blind mutation.

        `sites` is the number of sites in all targets. The more of them lie outside formulas, the likelier `None` is.
        """
        rng = request.rng
        targets = {each.id: request.parent.targets[each.id] for each in request.project.targets}
        with np.errstate(all="ignore"), suppress(InvalidTermError):
            formulas = [formula for id, text in targets.items() for formula in self._get_formulas(id, text)]
            covered = sum(formula.site_count for formula in formulas)
            if not formulas or (covered < sites and rng.random() > min(0.8, covered / sites)):
                return None
            [formula] = rng.choices(formulas, [formula.site_count**0.5 for formula in formulas])
            if variant := self._select_variant(formula, request, len(formulas)):
                return _make_proposal(formula, variant, request)
        return None

    def learn(self, program: Program, parent: Program | None) -> None:
        """Record the result of a program. One that this object did not propose, as in a resumed run, is ignored."""
        pending = self._pending.pop(program.id, None)
        if pending is None or program.status in ("duplicate", "pruned"):
            return
        with np.errstate(all="ignore"):
            pending.failure_filter.learn(pending.term, failed=program.status != "ok")
            if pending.is_probe and parent:
                pending.history.record_probe(program.metrics, parent.metrics)
            if program.status == "ok":
                pending.history.record_trial(pending.term, program.metrics)

    def _select_variant(self, formula: _Formula, request: ProposalRequest, formula_count: int) -> Variant | None:
        """Select a variant of the formula, and remember it until its result arrives."""
        table = formula.table
        root = formula.term
        names = table.list_inputs(formula.site.scope)
        size_divisor = 1 + formula_count // 4  # Each line may have its own names in scope, and so its own library.
        inputs = [table.inputs[name] for name in names]
        library = _get_or_create(
            self._libraries,
            (table, names),
            lambda: TermLibrary(inputs, size_divisor),
            _MAX_LIBRARIES * min(size_divisor, 8),
        )
        surroundings = _surroundings_of(formula, request.parent.targets)
        history = _get_or_create(
            self._histories, surroundings, lambda: TrialHistory(table, request.ranking), _MAX_HISTORIES
        )
        history.ranking = request.ranking  # The ranking can change during a run.
        selector = VariantSelector(
            root,
            self._find_donors(formula, request.others),
            library,
            history,
            self._failure_filters[table],
            request.rng,
        )
        if root.values.ndim:
            history.record_proposal(root)
        probes_due = sum(history.trials >= count for count in _PROBE_TRIALS)
        is_probe = root.values.ndim > 0 and probes_due > history.probes
        if is_probe:
            history.probes += 1
            variant = selector.make_probe()
        else:
            variant = selector.select(is_only_formula=formula_count == 1)
        if variant:
            history.record_proposal(variant.term)
            pending = _Pending(history, self._failure_filters[table], variant.term, is_probe)
            _get_or_create(self._pending, request.id, lambda: pending, _MAX_PENDING)
        return variant

    def _find_donors(self, formula: _Formula, others: Sequence[Program]) -> list[Term]:
        """Return the versions of a formula in other programs."""
        return [
            other.term
            for program in others
            for other in self._get_formulas(formula.target, program.targets[formula.target])
            if other.table is formula.table and other.site.scope == formula.site.scope
        ]

    def _get_formulas(self, target: str, text: str) -> list[_Formula]:
        """Return the formulas in one version of a target, from the cache if they are there."""
        if not self._tables.get(target):
            return []
        return _get_or_create(self._parsed, (target, text), lambda: self._find_formulas(target, text), _MAX_PARSED)

    def _find_formulas(self, target: str, text: str) -> list[_Formula]:
        """Find the outermost expressions in a target that are known arithmetic on sampled inputs."""
        mutator = self._get_mutator(target, text)
        found: list[_Formula] = []
        # A site is recorded after those within it, so in reverse each formula comes before its operands.
        for site in reversed(mutator.sites):
            table = self._tables[target].get(site.function)
            if table is None or not _is_formula(site, text) or (found and site.start >= found[-1].site.start):
                continue
            inputs = {name: table.inputs[name] for name in table.list_inputs(site.scope)}
            with suppress(InvalidTermError):
                term = read_term(site.node, inputs, mutator.expression_of)
                if np.isfinite(term.values).all() and any(not each.is_boolean for each in inputs.values()):
                    site_count = sum(site.start <= other.start < site.end for other in mutator.sites)
                    found.append(
                        _Formula(
                            target=target, mutator=mutator, site=site, table=table, term=term, site_count=site_count
                        )
                    )
        return found


def _is_formula(site: Site, text: str) -> bool:
    """Return whether a site may hold any formula. A lone number is a setting, unless the function returns it."""
    is_setting = isinstance(site.node, ast.Constant) and not text[: site.start].rstrip().endswith("return")
    return (
        site.role is SiteRole.REAL and not site.has_comment and not is_setting and site.part.size <= _MAX_FORMULA_SIZE
    )


def _surroundings_of(formula: _Formula, targets: Mapping[str, str]) -> tuple[str, ...]:
    """Return all the code around a formula. Its scores can be compared only while that code stays the same."""
    text = targets[formula.target]
    others = [other for id, other in targets.items() if id != formula.target]
    return formula.target, text[: formula.site.start], text[formula.site.end :], *others


def _make_proposal(formula: _Formula, variant: Variant, request: ProposalRequest) -> Proposal:
    """Return the proposal that puts a variant in the formula's place, with any imports that it needs."""
    path = formula.target.partition("::")[0]
    writer = TermWriter(request.project.sources.files[path].imported)
    expression = writer.write(variant.term)
    edit = formula.mutator.make_edit(formula.site, expression, shorten_idea(f"{variant.idea}: {expression.text}"))
    code = {formula.target: edit.apply(request.parent.targets[formula.target])}
    inherited = request.parent.helpers.get(path, ())
    if imports := [line for line in writer.find_missing_imports(expression.text) if line not in inherited]:
        code[path] = "".join(imports)
    return Proposal(code=code, idea=edit.idea)


def _get_or_create(cache: OrderedDict[_Key, _Value], key: _Key, make: Callable[[], _Value], max_entries: int) -> _Value:
    """Return the cached value, or make and cache one. A full cache drops the least recently used entry."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > max_entries:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]
