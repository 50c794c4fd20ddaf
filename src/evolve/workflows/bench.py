"""Scoring outside a run. What is measured here is kept in memory only."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase
from evolve.events import Limits, Notice
from evolve.model.endpoint import find_endpoints
from evolve.program import Evaluation
from evolve.search.budget import Budget
from evolve.search.harness import Harness
from evolve.search.purse import Purse
from evolve.search.scorer import Scorer
from evolve.source.credentials import Credentials
from evolve.source.project import Project
from evolve.workflows.assemble import ranking_of
from evolve.workflows.executors import Confirm
from evolve.workflows.launch import Launch
from evolve.workflows.masks import drafts_mask, prompts_mask
from evolve.workflows.sandbox import executor_for

if TYPE_CHECKING:
    from evolve.proposers.model import ModelJudge, Models

SCORING_SETTINGS = (
    *("primary_metric", "direction", "objectives", "checks", "timeout", "memory_mb", "cpus", "gpus", "network"),
    *("pass_env", "read_paths", "mount_dir", "exclude", "setup", "extra_packages", "modal_gpu", "modal_image"),
)
"""What a script needs in order to be scored, wherever that is done."""
PLACE_SETTINGS = ("executor", "executor_config", "ray_address")
MODEL_SETTINGS = ("model", "api_base", "temperature", "model_options", "request_timeout")
_ERROR_SHOWN, _OUTPUT_SHOWN = 4000, 1500


@dataclass(frozen=True)
class Bench:
    confirm: Confirm
    notify: Callable[[str], None]
    database: ProgramDatabase = field(default_factory=ProgramDatabase)
    """Its tally holds what was spent."""

    def __post_init__(self) -> None:
        self.database.subscribe(lambda event: self.notify(event.text) if isinstance(event, Notice) else None)

    @asynccontextmanager
    async def scorer(
        self, launch: Launch, config: EvolveConfig, project: Project, harness: Harness | None = None
    ) -> AsyncIterator[Scorer]:
        self.database.ranking = ranking_of(config)
        judge = self._judge(config, project) if config.judge else None
        alone = config.model_copy(update={"workers": 1})
        async with AsyncExitStack() as parts:
            executor = await parts.enter_async_context(executor_for(launch, alone, project, self.confirm, self.notify))
            if judge:
                await parts.enter_async_context(judge.models)
            seed = secrets.randbits(32) if config.seed is None else config.seed
            if harness:
                await parts.enter_async_context(harness)
            scorer = Scorer(
                executor,
                self.database,
                seed=seed,
                timeout=config.timeout,
                commands=config.checks,
                judge=judge,
                harness=harness,
            )
            await scorer.prepare()
            yield scorer

    def models(self, config: EvolveConfig) -> "Models":
        """They may spend up to `max_cost` and `max_total_tokens`, together with all else that this bench has spent."""
        from evolve.proposers.model import Models

        purse = Purse(
            Budget(Limits(iterations=0, cost=config.max_cost, tokens=config.max_total_tokens), self.database), 1
        )
        mask = prompts_mask(drafts_mask(config), Credentials())
        return Models(find_endpoints(config, required=True), self.database, purse, mask=mask)

    def _judge(self, config: EvolveConfig, project: Project) -> "ModelJudge":
        from evolve.proposers.model import ModelJudge

        return ModelJudge(self.models(config), project, config.judge)


def why_failed(evaluation: Evaluation, timeout: float) -> str:
    if evaluation.timed_out:
        return f"It did not finish within the `timeout` of {timeout:g} s."
    output = evaluation.output[-_OUTPUT_SHOWN:].rstrip()
    return (evaluation.error or "")[-_ERROR_SHOWN:].rstrip() + f"\nIts last output:\n{output}" * bool(output)
