"""Proves a scoring script in the sandbox: the original passes, and a broken target scores worse."""

from dataclasses import dataclass, field

from evolve.errors import RejectedError
from evolve.events import Context
from evolve.program import Evaluation, Program, Target
from evolve.ranking import Metrics, Ranking, mean_metrics
from evolve.runner.design.mutants import Mutant, make_mutants, make_raising_mutant
from evolve.runner.standalone import explain_failure
from evolve.search.comparison import FailedRunError, PairedComparison
from evolve.search.evaluator import Evaluator
from evolve.source.project import Project
from evolve.text import last_line


@dataclass(kw_only=True)
class Proof:
    """The evidence that a script works, as far as its validation got."""

    metrics: Metrics = field(default_factory=dict)
    holdout: Metrics = field(default_factory=dict)
    caught: list[str] = field(default_factory=list)
    """A sentence on each broken version that the script told from the original."""

    @property
    def steps(self) -> int:
        """How many parts of the validation have passed."""
        return bool(self.metrics) + bool(self.holdout) + len(self.caught)


class Prover:
    """Validates a scoring script, and writes the evidence into `proof` as it goes."""

    def __init__(self, evaluator: Evaluator, project: Project, ranking: Ranking, timeout: float, proof: Proof) -> None:
        self._evaluator = evaluator
        self._project = project
        self._ranking = ranking
        self._timeout = timeout
        self._proof = proof
        self._original = project.sources.original("original.0")

    async def prove(self, targets: list[Target]) -> None:
        """Check that the original passes, and that the script catches each broken version of the targets.

        Otherwise raise `RejectedError`, with a reason that a model can act on.
        """
        sources, original = self._project.sources, self._original
        evaluation = await self._score_original("search")
        if evaluation.target_ran is False:
            raise RejectedError("It never calls the target. Import the target from its file, and call it.")
        self._proof.metrics = evaluation.metrics
        self._proof.holdout = (await self._score_original("holdout")).metrics
        await self._score_original(
            "verdict"
        )  # With another seed. A check that fails by chance would seem to catch anything.
        for target in targets:
            for broken in make_mutants(sources, original, target):
                await self._require_caught(target, broken, "search")
            if raising := make_raising_mutant(sources, original, target):
                await self._require_caught(target, raising, "holdout")

    async def _score_original(self, context: Context) -> Evaluation:
        """Score the unchanged code, and raise `RejectedError` if it fails."""
        evaluation = await self._evaluator.score(self._original, context)
        if evaluation.error:
            raise self._make_failure(evaluation, context)
        return evaluation

    def _make_failure(self, evaluation: Evaluation, context: Context) -> RejectedError:
        """Return the error for a script that fails on the unchanged code."""
        who = "Its holdout" if context == "holdout" else "It"
        when = "a later run of " if context == "verdict" else ""
        return RejectedError(f"{who} fails on {when}the unchanged code.\n{explain_failure(evaluation, self._timeout)}")

    async def _require_caught(self, target: Target, broken: Mutant, context: Context) -> None:
        """Raise `RejectedError` unless the mutant fails, or is shown to score worse than the original."""
        version = f"version of {target.name or target.path} that {broken.how}"
        where = " on the holdout" if context == "holdout" else ""
        program = Program(id="broken.1", targets=broken.program.targets, helpers=broken.program.helpers)
        again: Context = "holdout" if context == "holdout" else "verdict"
        comparison = PairedComparison(self._evaluator, again, program, self._original)
        try:
            if (evaluation := await self._evaluator.score(program, context)).error:
                raise FailedRunError(program, evaluation)
            loss = await comparison.loss(self._ranking)
        except FailedRunError as failed:
            if failed.program is not program:
                raise self._make_failure(failed.evaluation, again) from None
            cause = last_line(failed.evaluation.error or "")[:200]
            self._proof.caught.append(f"A {version} fails{where}" + ("." if where or not cause else f": {cause}"))
            return
        metric = loss.metric if loss else self._ranking.metric
        new, old = (mean_metrics(runs)[metric] for runs in (comparison.runs, comparison.reference_runs))
        scores = f"{metric} {new:.6g} against {old:.6g}, over {len(comparison.runs)} runs of each"
        if not loss:
            remedy = "The holdout must call the target." if where else "Check or score what the target gives."
            raise RejectedError(f"A {version} passes, and is not shown to score worse{where}: {scores}. {remedy}")
        self._proof.caught.append(f"A {version} scores worse{where}: {scores}.")
