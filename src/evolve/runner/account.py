"""The one account of a run: its state and its figures, as every command, route and page shows them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from evolve.database.log import STEERING, Log, read_notes
from evolve.database.summary import Summary, find_stage_attempt
from evolve.program import Usage, VerdictProgress
from evolve.result import Counts, StopReason, Version, metric_of_gain
from evolve.runner.tasks.store import CANCELLED, SCRIPT, Task
from evolve.text import format_count

State = Literal[
    "queued",
    "starting",
    "running",
    "paused",
    "review",
    "stopping",
    "confirming",
    "completed",
    "interrupted",
    "cancelled",
    "failed",
]
TaskStage = Literal["idle", "initializing", "running", "paused", "completed", "failed"]

_TASK_STAGES: dict[State, TaskStage] = {
    "queued": "idle",
    "starting": "initializing",
    "running": "running",
    "paused": "paused",
    "review": "paused",
    "stopping": "running",
    "confirming": "running",
    "completed": "completed",
    "interrupted": "idle",
    "cancelled": "failed",
    "failed": "failed",
}
STOP_REASONS: dict[StopReason, str] = {
    "iterations": "all iterations were used",
    "cost": "it reached `max_cost`",
    "tokens": "it reached `max_total_tokens`",
    "evaluations": "it reached `max_evaluations`",
    "target": "it reached `target_score`",
    "patience": "its `patience` ran out",
    "time": "its time was up",
    "converged": "the proposer only repeated itself",
    "hot_spots": "no hot spot was left to try",
    "stopped": "it was told to stop",
    "interrupted": "it was interrupted",
    "error": "of an error",
}
STOPPED = "It stopped because"
_WHY: dict[State, str] = {
    "queued": "It waits for its turn.",
    "starting": "It is scoring the original.",
    "paused": "It is paused, and begins no new work.",
    "review": "A review is due.",
    "stopping": "It is finishing the work in flight, and then gives its verdict.",
    "confirming": "The search has ended, and the verdict is measuring its best again.",
    "interrupted": "Its process ended before the verdict.",
    "cancelled": CANCELLED,
    "failed": f"{STOPPED} of an error.",
}
_REVIEW_WITHOUT_PROCESS = "A review is due, and the plan's process is gone. An answer is kept until it is resumed."
_REVIEW_ANSWERED = "The review has its answer, but the plan's process is gone. The plan acts on it when it is resumed."
_NAMED_TARGETS = 3


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The original's and the best program's score on one objective."""

    metric: str
    direction: str
    original: float | None = None
    best: float | None = None
    original_holdout: float | None = None
    best_holdout: float | None = None


@dataclass(frozen=True, kw_only=True)
class RunAccount:
    """How a run stands. A plan's figures are the sum of its stages', and a task that has not begun has none."""

    run: str
    state: State
    stage: TaskStage = "idle"
    """The state in the fewer words of the task API."""
    why: str = ""
    """A sentence on why it stopped, or what it waits for."""
    stop_reason: StopReason | None = None
    error: str | None = None
    is_live: bool = False
    """Whether a process is carrying it out."""
    is_task: bool = False
    progress: float = 0.0
    """From 0 to 100, by the budget that is nearest its end; 100 once it has ended for good."""
    verdict_progress: VerdictProgress | None = None
    started: float
    seconds: float = 0.0
    title: str = ""
    """The goal. For `optimize` it is the functions, unless a task gave a goal of its own."""
    goal: str = ""
    script: str = ""
    blueprint: str = ""
    """The blueprint that generated the script, if one did."""
    targets: list[str] = field(default_factory=list)
    metric: str = ""
    """The primary metric, which `original` and `best` are values of."""
    direction: str = ""
    original: float | None = None
    best: float | None = None
    best_program: str | None = None
    """The id of the best program. It is `None` while a plan's best is still in a live stage."""
    best_metrics: Mapping[str, float] = field(default_factory=dict)
    best_source: Literal["search", "verdict"] = "search"
    """Whether the scores are means of the search's runs, or come from the verdict's fresh runs."""
    improved: bool = False
    objectives: list[Objective] = field(default_factory=list)
    gain_metric: str = ""
    """The objective on which the winner won, or else the primary metric."""
    candidates: int = 0
    failed: int = 0
    """The candidates that failed or timed out."""
    counts: Counts = field(default_factory=Counts)
    tokens: int = 0
    cost_usd: float | None = 0.0
    usage: Usage = field(default_factory=Usage)
    seed: int | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    """Each limit that is set, by the name of its setting."""
    used: Mapping[str, float] = field(default_factory=dict)
    """How much of each budget in `limits` is used."""
    proposers: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    strategies: list[str] = field(default_factory=list)
    plan: str | None = None
    """For a stage, the id of its plan's run."""
    stage_name: str | None = None

    def with_state(self, state: State, *, is_live: bool, why: str | None = None) -> "RunAccount":
        """Return the account in another state, with all that follows from the state."""
        stage = _TASK_STAGES[state]
        progress = 100 if stage in ("completed", "failed") else min(99, self.progress)
        why = _WHY.get(state, "") if why is None else why
        return replace(self, state=state, stage=stage, is_live=is_live, why=why, progress=progress)


def build_account(log: Log, summary: Summary, task: Task | None = None) -> RunAccount:
    """Return the account of a run from its summary, without reading its log."""
    plan = summary.started.part_of
    stage_name, attempt = find_stage_attempt(Log(log.storage, plan), log.run) if plan else (None, {})
    if summary.leader is None and attempt.get("metrics"):  # In format 1, only the plan has a stage's own figures.
        result = replace(summary.result, counts=Counts(**attempt["counts"]))
        summary = replace(summary, result=result, leader=Version(id="", metrics=attempt["metrics"]))
    account = replace(_describe_run(summary), plan=plan or None, stage_name=stage_name)
    account = _add_state(_add_scores(account, summary), log, summary)
    return _add_task(account, task) if task else account


def build_task_account(task: Task) -> RunAccount:
    """Return the account of a task that has no run."""
    goal, request = str(task.settings.get("goal") or ""), task.optimize_request
    targets, script = list(request.targets) if request else [], task.script or SCRIPT
    account = RunAccount(
        run=task.id,
        state="queued",
        started=task.created,
        title=name_targets(targets) or script,
        goal=goal,
        script=script,
        blueprint=request.blueprint if request else "",
        targets=targets,
    )
    return _add_task(account.with_state("queued", is_live=False), task)


def _add_task(account: RunAccount, task: Task) -> RunAccount:
    """Add what a task's record knows beyond its run: that it was cancelled, or failed before its run began."""
    account = replace(account, is_task=True, title=str(task.settings.get("goal") or "") or account.title)
    if not task.ended:
        return account
    if task.error:
        state: State = "cancelled" if task.error == CANCELLED else "failed"
        return replace(account, error=task.error).with_state(state, is_live=False)
    if account.state == "queued":
        return account.with_state("completed", is_live=False, why=f"Its run is in {task.database}, or was deleted.")
    return account


def _describe_run(summary: Summary) -> RunAccount:
    """Return what a run is about, and what it has spent."""
    started, result = summary.started, summary.result
    request = started.optimize_request
    targets = [each.target for each in result.hot_spots] or [target.id for target in started.targets]
    goal = str(started.settings.get("goal") or "") or " ".join(_distinct(target.goal for target in started.targets))
    stages = [stage for stage in result.stages if stage.proposer]
    return RunAccount(
        run=result.run,
        state="running",
        stop_reason=result.stop_reason,
        error=result.error,
        progress=round(100 * summary.progress, 1),
        started=summary.began or started.time,
        seconds=result.seconds,
        title=name_targets(targets) if request or not goal else goal,
        goal=goal,
        script=started.scored_by,
        blueprint=request.blueprint if request else "",
        targets=targets,
        candidates=result.counts.proposed,
        failed=result.counts.failed + result.counts.timeout,
        counts=result.counts,
        tokens=result.usage.input_tokens + result.usage.output_tokens,
        cost_usd=result.usage.cost_usd,
        usage=result.usage,
        seed=result.seed,
        limits=summary.caps if started.plan else started.limits.by_setting(),
        used=summary.used,
        proposers=_distinct(stage.proposer for stage in stages) or [result.proposer],
        models=_distinct(model for stage in stages for model in stage.models) if stages else started.models,
        strategies=_distinct([stage.strategy for stage in stages] if started.plan else [started.strategy]),
    )


def _add_scores(account: RunAccount, summary: Summary) -> RunAccount:
    """Add the scores of the original and of the best program."""
    result, best = summary.result, _find_best(summary)
    is_measured_again = summary.original is not None and summary.original.metrics != result.baseline.metrics
    objectives = [
        Objective(
            metric=each.metric,
            direction=each.direction,
            original=result.baseline.metrics.get(each.metric),
            best=best.metrics.get(each.metric),
            original_holdout=(result.baseline.holdout or {}).get(each.metric),
            best_holdout=(best.holdout or {}).get(each.metric),
        )
        for each in summary.started.ranking.objectives
    ]
    return replace(
        account,
        metric=objectives[0].metric,
        direction=objectives[0].direction,
        original=objectives[0].original,
        best=objectives[0].best,
        best_program=best.id or None,
        best_metrics=best.metrics,
        best_source="verdict" if result.improved or is_measured_again else "search",
        improved=result.improved,
        objectives=objectives,
        gain_metric=metric_of_gain(result),
    )


def _find_best(summary: Summary) -> Version:
    """Return the best program. A plan's stage has no verdict, and a plan scores a stage's best only when it ends."""
    result, started = summary.result, summary.started
    if started.part_of and not started.optimize_request:
        return summary.leader or result.best
    live = [Version(id="", metrics=stage.metrics) for stage in result.stages if stage.status in ("running", "stopped")]
    if live and not started.optimize_request and result.stop_reason is None:
        ranking, leaders = started.ranking, [result.best, *live]
        scored = [each for each in leaders if all(goal.metric in each.metrics for goal in ranking.objectives)]
        return min(scored, key=lambda each: ranking.key(each.metrics), default=result.best)
    return result.best


def _add_state(account: RunAccount, log: Log, summary: Summary) -> RunAccount:
    """Add the state, and the sentence that explains it."""
    result = summary.result
    if result.status == "running":
        account = replace(account, verdict_progress=summary.verdict)
        return account.with_state(_find_live_state(summary), is_live=True)
    if result.awaits_review and result.status == "interrupted":
        if _has_unread_answer(log, summary):
            return account.with_state("interrupted", is_live=False, why=_REVIEW_ANSWERED)
        return account.with_state("review", is_live=False, why=_REVIEW_WITHOUT_PROCESS)
    why = f"{STOPPED} {STOP_REASONS[result.stop_reason]}." if result.stop_reason else None
    return account.with_state(result.status, is_live=False, why=why)


def _find_live_state(summary: Summary) -> State:
    if summary.ending:
        return summary.ending
    if summary.result.awaits_review:
        return "review"
    if summary.paused:
        return "paused"
    return "running" if summary.result.baseline.metrics else "starting"


def _has_unread_answer(log: Log, summary: Summary) -> bool:
    """Return whether someone has answered a review since the plan's process ended."""
    holds = [note for note in read_notes(log, STEERING) if note["action"] != "guide"]
    return bool(holds) and holds[-1]["action"] != "pause" and holds[-1]["id"] != summary.steered


def name_targets(targets: list[str]) -> str:
    """Name the first few targets, without their files."""
    names = _distinct(target.rpartition("::")[2] for target in targets)
    more = f" and {format_count(len(names) - _NAMED_TARGETS, 'other')}" if len(names) > _NAMED_TARGETS else ""
    return ", ".join(names[:_NAMED_TARGETS]) + more


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
