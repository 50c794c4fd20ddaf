"""Takes a proposal through splicing, screening and scoring into the population."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from evolve.database import ProgramDatabase
from evolve.database.programs import apply_evaluation
from evolve.errors import RejectedError
from evolve.events import Context, Evaluated, Proposed, Reranked
from evolve.program import UNPAID, Evaluation, Program, number_of
from evolve.proposers import Proposal, Proposer
from evolve.ranking import mean_metrics
from evolve.search.budget import Budget
from evolve.search.evaluator import Evaluator
from evolve.search.noise import SLOW_SECONDS
from evolve.search.population import Population
from evolve.search.pruning import Pruner
from evolve.search.repeats import Repeats
from evolve.search.solutions import Solutions, make_import_optional
from evolve.source.cheat_checks import check_for_cheats
from evolve.source.fingerprint import fingerprint
from evolve.source.project import Project
from evolve.source.splice import splice
from evolve.text import shorten

_LONGEST_IDEA = 4000
_ALONE = "With `best_solution()` returning None, as it does for a patch:\n"
_NOT_ALONE = "The budget left no room to score it with `best_solution()` returning None."


class Candidates:
    """Turns proposals into programs, scores them, and adds them to the population."""

    original: Program

    def __init__(
        self,
        *,
        project: Project,
        population: Population,
        proposer: Proposer,
        evaluator: Evaluator,
        database: ProgramDatabase,
        budget: Budget,
        solutions: Solutions,
    ) -> None:
        self.solutions = solutions
        self.project = project
        self.population = population
        self.repeats = Repeats(database.ranking, budget.limits.target_score)
        self.number = 0
        """The number of the latest program."""
        self._proposer = proposer
        self._evaluator = evaluator
        self._database = database
        self._budget = budget
        self._pruner = Pruner(database.ranking)
        self._known: dict[str, str] = {}

    def next_id(self) -> str:
        """Return the id for a new program."""
        self.number += 1
        return f"{self._database.run}.{self.number}"

    def make(self, parent: Program, id: str, proposal: Proposal, began: float | None = None) -> Program:
        """Splice and screen a proposal, and record the child: `pending`, `rejected` or a `duplicate`.

        `began` is the second of the run at which its step began.
        """
        return self._record(self._build_child(parent, id, proposal), began)

    def reject(self, parent: Program, id: str, error: RejectedError, began: float) -> Program:
        """Record a child that has no code, because the proposer brought none."""
        return self._record(Program(id=id, parents=(parent.id,), status="rejected", error=str(error)), began)

    async def score(self, child: Program) -> Evaluation | None:
        """Score a child if it is pending, and add it to the population. Return its evaluation, if it had one."""
        evaluation = None
        if child.status == "pending":
            evaluation = self._evaluator.record(await self._measure_as_patch(child))
        gained = self.admit(child, evaluation)
        self._budget.count_candidate(child, gained=gained)
        return evaluation

    async def try_draft(self, draft: Program) -> Program | None:
        """Score a draft without adding it to the population. Return `None` if the budget has no room.

        The same draft is scored only once, even across a resume.
        """
        key = fingerprint(draft)
        if earlier := [event for event in self._database.evaluations(draft.id) if event.draft == key]:
            return apply_evaluation(draft, earlier[0].evaluation)
        if self._budget.is_over() or not self._budget.allows_evaluation():
            return None
        with self._budget.step():
            event = await self._evaluator.measure(draft, "search", draft=key, borrows=True)
            return apply_evaluation(draft, self._evaluator.record(event))

    def is_slow(self, program: Program) -> bool:
        """Tell whether one more run of the program is too long to wait for without good cause."""
        return self._evaluator.seconds_of(program) > SLOW_SECONDS

    async def measure_leaders_again(self, may_run: Callable[[Program], bool] = lambda program: True) -> None:
        """Repeat the best programs' evaluations while noise could change their order, and `may_run` allows it."""
        while not self._budget.is_over() and self._budget.allows_evaluation():
            if self._database.tally.is_paused:
                await self._budget.steering.wait_if_paused()
                continue
            program = self.repeats.choose_next(self.population.standings, self.original)
            if program is None or not may_run(program):
                break
            self.repeats.busy.add(program.id)
            try:
                with self._budget.step():
                    # A program that has run only with the solution has yet to pass the checks without it.
                    context: Context = "search" if program.id in self.repeats.borrowed else "repeat"
                    event = await self._evaluator.measure(program, context)
                    self._add_repeat(program, self._evaluator.record(replace(event, context="repeat")))
            finally:
                self.repeats.busy.discard(program.id)
            if self.repeats.noise.noisy:
                best = self.population.standings[0]
                self._database.record(Reranked(program=best.id, metrics=best.metrics))
        if self.population.standings[0].id not in self.repeats.busy:
            self._budget.note_best(self.population.standings[0].metrics)

    def remember(self, program: Program) -> None:
        """Note the code of a stored proposal, so that a later one with the same code is a duplicate."""
        if program.status not in ("rejected", "duplicate"):
            self._known.setdefault(fingerprint(program), program.id)

    def restore_repeat(self, id: str, evaluation: Evaluation) -> None:
        """Update a program with a stored repeat."""
        program = self.original if id == self.original.id else self.population.get(id)
        if program is None:  # It left the population while it was measured, or is not in that of this strategy.
            proposed, runs = self._database.read_search_results(id)
            program = proposed and apply_evaluation(proposed, runs[0])
        if program:
            self._add_repeat(program, evaluation)

    def dump(self) -> dict[str, Any]:
        """Return what follows from the candidates so far, for a checkpoint."""
        probes = islice(self.repeats.noise.runs, 2)  # These show that a first leader has been repeated.
        members = {self.original.id, *probes, *(program.id for program in self.population.leaders())}
        return {
            "known": self._known,
            "population": self.population.dump(),
            "pruner": self._pruner.dump(members),
            "noisy": list(self.repeats.noise.noisy),
            "widest": self.repeats.noise.widest,
            "members": sorted(members, key=number_of),
        }

    def load(self, state: dict[str, Any], length: int) -> None:
        """Take up the state after `length` records of the log. The runs of the members are read from those records."""
        self._known = state["known"]
        self.repeats.noise.noisy.update(state["noisy"])
        self.repeats.noise.widest.update(state["widest"])
        for id in state["members"]:
            program, runs = self._database.read_search_results(id, before=length)
            assert program
            member = self._as_member(self._add_first_run(program, runs[0]))
            for evaluation in runs[1:]:
                self._add_repeat(member if member.parents else self.original, evaluation)
        self.population.load(state["population"])
        self._pruner.load(state["pruner"])

    async def _measure_as_patch(self, child: Program) -> Evaluated:
        """Score a child. If it started from the kept solution and could be a finalist, score it again without that.

        Starters and tuned versions are compared with what their parents earned alone, so they get no solution.
        """
        measure = partial(
            self._evaluator.measure,
            child,
            "search",
            lambda: self._pruner.cutoffs(self.population.standings, number_of(child.id)),
        )
        event = await measure(borrows=child.applied_by not in UNPAID)
        borrowed = event.evaluation
        if borrowed.solution_gain:
            scores = ", ".join(
                f"{each.metric} {borrowed.metrics[each.metric]:.10g}" for each in self._database.ranking.objectives
            )
            self._database.notify(f"Program {number_of(child.id)} improved the kept solution, to {scores}.")
        if not borrowed.solution_metrics or not self.population.could_contend(borrowed.metrics, self.original):
            return event
        if not self._budget.allows_evaluation():
            return replace(event, evaluation=replace(borrowed, metrics={}, pruned=True, error=_NOT_ALONE))
        self._evaluator.record(replace(event, context="borrowed"))
        event = await measure()
        alone = replace(
            event.evaluation,
            error=event.evaluation.error and _ALONE + event.evaluation.error,
            solution_metrics=borrowed.metrics,
            solution_gain=borrowed.solution_gain,
        )
        return replace(event, evaluation=alone)

    def _record(self, child: Program, began: float | None) -> Program:
        seconds = 0.0 if began is None else round(self._database.tally.seconds() - began, 6)
        self._database.record(Proposed(program=child, seconds=seconds))
        return child

    def _build_child(self, parent: Program, id: str, proposal: Proposal) -> Program:
        child = Program(id=id, parents=(parent.id, *proposal.other_parents), idea=shorten(proposal.idea, _LONGEST_IDEA))
        try:
            code = splice(self.project.sources, parent, proposal.code)
            child = replace(child, targets=code.targets, helpers=code.helpers, applied_by=proposal.applied_by)
            check_for_cheats(self.project.sources, child)
            child = make_import_optional(self.project.sources, child)
            first = self._known.setdefault(fingerprint(child), id)
        except RejectedError as error:
            return replace(child, status="rejected", error=str(error))
        except RecursionError:
            return replace(child, status="rejected", error="The code is nested too deeply.")
        return child if first == id else replace(child, status="duplicate", error=f"The same code as {first}.")

    def admit(self, program: Program, evaluation: Evaluation | None) -> bool:
        """Add a program to the population, tell the proposer, and return whether it leads or added to the solution."""
        best_before = self.population.best_key
        if evaluation:
            program = self._add_first_run(program, evaluation)
            self._pruner.learn(program.id, evaluation)
        parent = self.population.get(program.parents[0]) if program.parents else None
        self.population.add(self._as_member(program))
        is_best = self.population.best_key != best_before
        if program.parents:
            self._proposer.learn(program, parent, best=is_best)
        return is_best or program.solution_gain > 0

    def _add_first_run(self, program: Program, evaluation: Evaluation) -> Program:
        """Note a program's first run, and return the program with its outcome."""
        program = apply_evaluation(program, evaluation)
        if evaluation.used_solution and evaluation.status == "ok":
            self.repeats.borrowed.add(program.id)
        if not program.parents:
            self.original = program
        return program

    def _as_member(self, program: Program) -> Program:
        """Return the program as the population holds it.

        One that improved the solution is a good parent even if it fails alone. It ranks as no gain on the original.
        """
        if program.status == "ok" or not program.solution_gain:
            return program
        self.repeats.excluded.add(program.id)
        notes = {**program.notes, "no patch": program.error or ""}
        return replace(program, status="ok", metrics=self.original.metrics, notes=notes, error=None)

    def _add_repeat(self, program: Program, evaluation: Evaluation) -> None:
        """Update a program with one more run. A candidate that fails it leaves the population."""
        runs = self.repeats.add(program, evaluation.metrics or program.metrics)
        if evaluation.error and program.parents:
            self.population.update(apply_evaluation(program, evaluation))
            return
        program = replace(program, metrics=mean_metrics(runs))
        self.population.update(program)
        if not program.parents:
            self.original = program
