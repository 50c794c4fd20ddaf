"""Print a run's result and its patch for a person to read."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from evolve.cli.terminal import format_duration, format_row, to_safe_text
from evolve.program import Usage, VerdictProgress
from evolve.ranking import Ranking
from evolve.result import NOTHING_CHECKED, Counts, Result
from evolve.runner.account import STOP_REASONS, STOPPED, RunAccount
from evolve.scorers import speedup
from evolve.text import format_count

_AMOUNTS = {
    "iterations": "{:,.0f} candidates",
    "max_cost": "${:.2f}",
    "max_total_tokens": "{:,.0f} tokens",
    "max_evaluations": "{:,.0f} evaluations",
    "max_time": "{:,.0f} s",
}
_SOURCES = {"search": "search mean", "verdict": "fresh runs"}
_DIFF_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}
_MAX_METRICS, _MAX_STAGES = 12, 20


def print_summary(output: Console, account: RunAccount, result: Result, patch: bytes) -> None:
    """Print a run's verdict, metrics, usage, warnings and patch."""
    unchecked = [sentence for sentence in result.checked if sentence.startswith(NOTHING_CHECKED)]
    for sentence in unchecked:
        output.print(to_safe_text(sentence, "bold yellow"))
    is_timing = result.primary_metric == speedup.METRIC and speedup.is_timing(result.best.metrics)
    states_gain = is_timing and result.verdict.startswith(speedup.describe_speedup(result.best.metrics))
    states_gain = states_gain or bool(result.hot_spots and result.improved)
    if account.improved:
        gain = result.verdict if states_gain else _describe_gain(account)
        output.print(Text("Improved: ", "bold green") + to_safe_text(gain, "not bold default"))
    elif account.stop_reason and not account.plan:
        output.print(Text("No gain.", "bold yellow"))
    _print_solution(output, result)
    if account.state == "review":
        output.print(Text("A review is due: `evolve continue`, `guide` or `stop`.", "bold yellow"))
    if result.verdict and not states_gain:
        output.print(to_safe_text(result.verdict))
    for sentence in result.checked:
        if sentence not in unchecked:
            output.print(to_safe_text(sentence))
    if result.hot_spots:
        output.print()
        output.print(_build_hot_spot_table(result), soft_wrap=False)
    elif result.baseline.metrics and not (is_timing and (states_gain or account.best_program == result.baseline.id)):
        output.print()
        output.print(_build_metric_table(account, result), soft_wrap=False)
    if result.stages:
        output.print()
        output.print(_build_stage_table(result), soft_wrap=False)
    if len(result.front) > 1:
        output.print()
        output.print(_build_front_table(result), soft_wrap=False)
        output.print(Text("Those are the search's scores, with no verdict. `evolve apply` takes any of them.", "dim"))
    if result.lessons:
        output.print(Text("\nLessons, as the model wrote them:", "dim"))
        output.print(to_safe_text("\n".join(f"- {lesson}" for lesson in result.lessons)))
    output.print()
    print_state(output, account)
    if result.sandbox_seconds is not None:
        output.print(Text(f"{result.sandbox_seconds:,.0f} sandbox-seconds on {result.executor}", "dim"))
    if result.advice:
        output.print(Text(result.advice, "dim"))
    for warning in result.warnings:
        output.print(Text("Warning: ", "yellow") + to_safe_text(warning))
    if patch:
        output.print()
        print_diff(output, patch)


def print_state(output: Console, account: RunAccount) -> None:
    """Print how a run or a task stands, and what it has spent."""
    if account.seed is None:
        output.print(to_safe_text(f"Task {account.run}, {account.state}. {account.why}"))
        return
    name, took = f"Run {account.run}, seed {account.seed}", format_duration(account.seconds)
    if account.stop_reason and account.why.startswith(STOPPED):
        lines = [f"{name}, stopped after {took} because {STOP_REASONS[account.stop_reason]}."]
    else:
        lines = [f"{name}, {describe_state(account)} ({took} so far). {account.why}".strip()]
    if account.plan:
        lines.append(f"It is the stage {account.stage_name} of run {account.plan}.")
    if account.verdict_progress:
        lines.append(f"So far, {describe_verdict(account.verdict_progress)}.")
    elif account.is_live and account.used:
        spent = {name: (used, account.limits[name]) for name, used in account.used.items() if name in account.limits}
        lines.append(f"Left: {describe_left(spent)}")
    lines.append(describe_counts(account.counts))
    if account.usage.requests or account.cost_usd:
        lines.append(describe_usage(account.usage))
    output.print(to_safe_text("\n".join(lines), "dim"))


def describe_state(account: RunAccount) -> str:
    """Name a run's state."""
    if account.state == "review":
        return "waiting for review" if account.is_live else "waiting for review, not running"
    return account.state


def describe_left(spent: Mapping[str, tuple[float, float]]) -> str:
    """Say what is left of each budget, given the amount used and the limit of each."""
    return ", ".join(_AMOUNTS[name].format(max(0, limit - used)) for name, (used, limit) in spent.items())


def describe_verdict(progress: VerdictProgress) -> str:
    """Say how many runs the verdict has made, and how long the planned ones will still take."""
    text, left = f"the verdict has made {progress.done} of {progress.planned} runs", progress.ends - time.time()
    return f"{text}, with about {format_duration(left)} left" if left >= 1 else text


def _describe_gain(account: RunAccount) -> str:
    """Say how the objective on which the winner won has changed."""
    won = next(each for each in account.objectives if each.metric == account.gain_metric)
    old, new = format_row([won.original, won.best])
    share = (won.best - won.original) / abs(won.original) if won.original and won.best is not None else 0
    percent = f"{share:+.1%}" if abs(share) >= 0.001 else f"{100 * share:+.2g}%"
    return f"{won.metric} went from {old} to {new}{f' ({percent})' if share else ''}."


def print_diff(output: Console, patch: bytes) -> None:
    """Print a patch in colour."""
    for line in patch.decode(errors="replace").removesuffix("\n").split("\n"):
        style = next((style for start, style in _DIFF_STYLES.items() if line.startswith(start)), "")
        output.print(to_safe_text(line.removesuffix("\r"), style))


def describe_counts(counts: Counts) -> str:
    """Say how many candidates there were, and how many have each status."""
    parts = [f"{count:,} {status}" for status, count in asdict(counts).items() if count and status != "proposed"]
    return format_count(counts.proposed, "candidate") + (f": {', '.join(parts)}" if parts else "")


def describe_usage(usage: Usage) -> str:
    """Say how many requests and tokens were used, and what they cost."""
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    estimates = f" (estimated for {format_count(usage.estimated, 'request')})" if usage.estimated else ""
    return f"{format_count(usage.requests, 'request')}, {tokens}, cost {describe_cost(usage)}{estimates}"


def describe_cost(usage: Usage) -> str:
    """Format the cost in dollars, and say if it is an estimate or unknown."""
    cost = usage.cost_usd
    if cost is None:
        return "unknown"
    dollars = f"${cost:.4f}" if 0 < cost < 1 else f"${cost:.2f}"
    return f"about {dollars}" if usage.estimated else dollars


def _print_solution(output: Console, result: Result) -> None:
    """Name the kept solution, if it beats the original. One that beats the winner too is the run's main result."""
    solution, names = result.solution, list(result.objectives) or [result.primary_metric]
    if solution is None or not result.baseline.metrics:
        return
    first, *further = (
        Ranking(metric=name, direction="minimize" if result.objectives.get(name) == "minimize" else "maximize")
        for name in names
    )
    ranking = replace(first, then=tuple(further))
    if not ranking.beats(solution.metrics, result.baseline.metrics):
        return
    scores = " and ".join(f"{name} {solution.metrics[name]:.10g}" for name in names)
    style = "bold green" if ranking.beats(solution.metrics, result.best.metrics) else "dim"
    details = f"{scores}, from one run of {solution.program}. It is in {solution.path}"
    output.print(Text("Best solution: ", style) + to_safe_text(details, "not bold default"))


def _build_hot_spot_table(result: Result) -> Table:
    """Build the table of a whole program's hot spots."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("Share", justify="right")
    for title in ("Hot spot", "Outcome"):
        table.add_column(title, overflow="fold")
    for each in result.hot_spots:
        table.add_row(f"{each.share:.0%}", to_safe_text(each.target), to_safe_text(each.outcome.partition(":")[0]))
    return table


def _build_stage_table(result: Result) -> Table:
    """Build the table of a plan's stages. If there are very many, it has only the best of those with a score."""
    metric, stages = result.primary_metric, result.stages
    table = Table(Column("Stage", overflow="fold"), "Status", "Run", box=None, pad_edge=False, header_style="dim")
    for title in ("Candidates", f"{metric} (search mean)"):
        table.add_column(to_safe_text(title), justify="right")
    if len(stages) > _MAX_STAGES:
        scored = (stage for stage in stages if metric in stage.metrics)
        stages = sorted(scored, key=lambda stage: stage.metrics[metric], reverse=result.direction == "maximize")
        table.caption = f"The best {min(len(stages), _MAX_STAGES)} of {len(result.stages):,} stages."
    stages = stages[:_MAX_STAGES]
    for stage, score in zip(stages, format_row([stage.metrics.get(metric) for stage in stages]), strict=True):
        table.add_row(to_safe_text(stage.name), stage.status, "".join(stage.runs[-1:]), f"{stage.candidates:,}", score)
    return table


def _build_front_table(result: Result) -> Table:
    """Build the table of the Pareto front."""
    table = Table("Pareto front", box=None, pad_edge=False, header_style="dim")
    names = list(result.objectives)
    for name in names:
        table.add_column(to_safe_text(name), justify="right")
    columns = [format_row([version.metrics[name] for version in result.front]) for name in names]
    for row in zip([version.id for version in result.front], *columns, strict=True):
        table.add_row(*row)
    return table


def _build_metric_table(account: RunAccount, result: Result) -> Table:
    """Build the table that compares the original's metrics with the best program's, and says where they come from."""
    columns, holdouts = {"Original": result.baseline.metrics}, [result.baseline.holdout or {}]
    if account.best_program != result.baseline.id:
        title = "Winner" if account.improved else "Stage's best" if account.plan else "Best so far"
        columns[title] = account.best_metrics
        holdouts.append(result.best.holdout or {})
    table = Table("Metric", box=None, pad_edge=False, header_style="dim")
    for title in columns:
        table.add_column(title, justify="right")
    table.add_column("From", style="dim")
    names = list(dict.fromkeys([account.metric, *result.objectives, *result.baseline.metrics]))
    for name in names[:_MAX_METRICS]:
        scores = format_row([metrics.get(name) for metrics in columns.values()])
        table.add_row(to_safe_text(name), *scores, _SOURCES[account.best_source])
    for name in list(holdouts[0])[:_MAX_METRICS]:
        scores = format_row([metrics.get(name) for metrics in holdouts])
        table.add_row(to_safe_text(f"{name} (holdout)"), *scores, "held-out data")
    return table
