"""Scores programs outside a run. What is measured here is kept in memory only."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase
from evolve.events import Limits, Notice
from evolve.program import Evaluation
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.proposers.llm.router import ModelRouter
from evolve.runner.builders.executor import Confirm, build_standalone_executor
from evolve.runner.builders.masks import drafts_mask, prompts_mask
from evolve.runner.builders.run import ranking_of
from evolve.runner.builders.scorer import build_scorer
from evolve.runner.request import RunRequest
from evolve.search.budget import Budget
from evolve.search.evaluator import Evaluator
from evolve.search.request_limiter import RequestLimiter
from evolve.source.credentials import Credentials
from evolve.source.project import Project

if TYPE_CHECKING:
    from evolve.scorers.optimize_spec import OptimizeSpec

SCORING_SETTINGS = (
    "scorer",
    *("primary_metric", "direction", "objectives", "checks", "timeout", "memory_mb", "cpus", "gpus", "network"),
    *("pass_env", "read_paths", "mount_dir", "exclude", "setup", "extra_packages", "modal_gpu", "modal_image"),
)
"""What a script needs in order to be scored, wherever that is done."""
EXECUTOR_SETTINGS = ("executor", "executor_config", "ray_address")
MODEL_SETTINGS = ("model", "api_base", "temperature", "model_options", "request_timeout")
_ERROR_SHOWN, _OUTPUT_SHOWN = 4000, 1500


@dataclass(frozen=True)
class StandaloneEvaluator:
    """Provides an evaluator and models to commands that are not runs, such as `eval` and `design`."""

    confirm: Confirm
    notify: Callable[[str], None]
    database: ProgramDatabase = field(default_factory=ProgramDatabase)
    """Its tally holds what was spent."""

    def __post_init__(self) -> None:
        self.database.subscribe(lambda event: self.notify(event.text) if isinstance(event, Notice) else None)

    @asynccontextmanager
    async def open(
        self, request: RunRequest, config: EvolveConfig, project: Project, spec: "OptimizeSpec | None" = None
    ) -> AsyncIterator[Evaluator]:
        """Start an executor with one worker, and yield an evaluator that is ready to score on it."""
        self.database.ranking = ranking_of(config)
        scorer = build_scorer(config, project, request.plugin_folders(project), spec)
        models = self.models(config) if config.judge or (spec and spec.blueprint.scores_a_prompt) else None
        seed = secrets.randbits(32) if config.seed is None else config.seed
        alone = config.model_copy(update={"workers": 1})
        async with (
            build_standalone_executor(request, alone, project, self.confirm, self.notify) as executor,
            Evaluator(
                scorer,
                executor,
                self.database,
                seed=seed,
                timeout=config.timeout,
                commands=config.checks,
                models=models,
            ) as evaluator,
        ):
            await evaluator.prepare()
            yield evaluator

    def models(self, config: EvolveConfig) -> ModelRouter:
        """Build a router for the models in the settings.

        All that this object spends counts together against `max_cost` and `max_total_tokens`.
        """
        limiter = RequestLimiter(
            Budget(Limits(iterations=0, cost=config.max_cost, tokens=config.max_total_tokens), self.database), 1
        )
        mask = prompts_mask(drafts_mask(config), Credentials())
        return ModelRouter(find_endpoints(config, required=True), self.database, limiter, mask=mask)


def explain_failure(evaluation: Evaluation, timeout: float) -> str:
    """Return a message that says why an evaluation failed, with the end of its output."""
    if evaluation.timed_out:
        return f"It did not finish within the `timeout` of {timeout:g} s."
    output = evaluation.output[-_OUTPUT_SHOWN:].rstrip()
    error = (evaluation.error or "")[-_ERROR_SHOWN:].rstrip()
    return f"{error}\nIts last output:\n{output}" if output else error
