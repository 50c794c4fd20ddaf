"""Print a run's result and its patch for a person to read."""

from dataclasses import asdict, replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from evolve.cli.terminal import format_duration, format_number, to_safe_text
from evolve.database.programs import is_stage_run
from evolve.program import Usage
from evolve.ranking import Ranking
from evolve.result import NOTHING_CHECKED, Counts, Result, metric_of_gain
from evolve.scorers import speedup
from evolve.text import format_count

_STOP_REASONS = {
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
_DIFF_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}
_MAX_METRICS, _MAX_STAGES = 12, 20


def print_summary(output: Console, result: Result, patch: bytes) -> None:
    """Print a run's verdict, metrics, usage, warnings and patch."""
    metric = metric_of_gain(result)
    unchecked = [sentence for sentence in result.checked if sentence.startswith(NOTHING_CHECKED)]
    for sentence in unchecked:
        output.print(to_safe_text(sentence, "bold yellow"))
    is_timing = result.primary_metric == speedup.METRIC and speedup.is_timing(result.best.metrics)
    states_gain = is_timing and result.verdict.startswith(speedup.describe_speedup(result.best.metrics))
    states_gain = states_gain or bool(result.hot_spots and result.improved)
    if result.improved and states_gain:
        output.print(Text("Improved: ", "bold green") + to_safe_text(result.verdict, "not bold default"))
    elif result.improved:
        before, after = result.baseline.metrics[metric], result.best.metrics[metric]
        share = f" ({(after - before) / abs(before):+.1%})" if before else ""
        old, new = (
            (format_number(before), format_number(after))
            if format_number(before) != format_number(after)
            else (repr(before), repr(after))
        )
        output.print(
            Text("Improved: ", "bold green")
            + to_safe_text(f"{metric} went from {old} to {new}{share}.", "not bold default")
        )
    elif result.stop_reason and not is_stage_run(result.run):
        output.print(Text("No gain.", "bold yellow"))
    _print_solution(output, result)
    if result.awaits_review:
        output.print(Text("A review is due: `evolve continue`, `guide` or `stop`.", "bold yellow"))
    if result.verdict and not states_gain:
        output.print(to_safe_text(result.verdict))
    for sentence in result.checked:
        if sentence not in unchecked:
            output.print(to_safe_text(sentence))
    if result.hot_spots:
        output.print()
        output.print(_build_hot_spot_table(result), soft_wrap=False)
    elif result.baseline.metrics and not (is_timing and (states_gain or result.best.id == result.baseline.id)):
        output.print()
        output.print(_build_metric_table(result), soft_wrap=False)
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
    ending = (
        f"stopped after {format_duration(result.seconds)} because {_STOP_REASONS[result.stop_reason]}"
        if result.stop_reason
        else ""
    )
    output.print(Text(f"Run {result.run}, seed {result.seed}, {ending or result.status}.", "dim"))
    output.print(Text(describe_counts(result.counts), "dim"))
    if result.usage.requests or result.usage.cost_usd:
        output.print(Text(describe_usage(result.usage), "dim"))
    if result.sandbox_seconds is not None:
        output.print(Text(f"{result.sandbox_seconds:,.0f} sandbox-seconds on {result.executor}", "dim"))
    if result.advice:
        output.print(Text(result.advice, "dim"))
    for warning in result.warnings:
        output.print(Text("Warning: ", "yellow") + to_safe_text(warning))
    if patch:
        output.print()
        print_diff(output, patch)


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
    table = Table("Stage", "Status", "Run", box=None, pad_edge=False, header_style="dim")
    for title in ("Candidates", metric):
        table.add_column(to_safe_text(title), justify="right")
    if len(stages) > _MAX_STAGES:
        scored = (stage for stage in stages if metric in stage.metrics)
        stages = sorted(scored, key=lambda stage: stage.metrics[metric], reverse=result.direction == "maximize")
        table.caption = f"The best {min(len(stages), _MAX_STAGES)} of {len(result.stages):,} stages."
    for stage in stages[:_MAX_STAGES]:
        score = format_number(stage.metrics[metric]) if metric in stage.metrics else ""
        table.add_row(to_safe_text(stage.name), stage.status, "".join(stage.runs[-1:]), f"{stage.candidates:,}", score)
    return table


def _build_front_table(result: Result) -> Table:
    """Build the table of the Pareto front."""
    table = Table("Pareto front", box=None, pad_edge=False, header_style="dim")
    names = list(result.objectives)
    for name in names:
        table.add_column(to_safe_text(name), justify="right")
    for version in result.front:
        table.add_row(version.id, *(format_number(version.metrics[name]) for name in names))
    return table


def _build_metric_table(result: Result) -> Table:
    """Build the table that compares the original's metrics with the best program's."""
    columns = {"Original": result.baseline}
    if result.best.id != result.baseline.id:
        columns["Winner" if result.improved else "Best so far"] = result.best
    table = Table("Metric", box=None, pad_edge=False, header_style="dim")
    for title in columns:
        table.add_column(title, justify="right")
    names = list(dict.fromkeys([result.primary_metric, *result.objectives, *result.baseline.metrics]))
    for name in names[:_MAX_METRICS]:
        values = (
            format_number(version.metrics[name]) if name in version.metrics else "" for version in columns.values()
        )
        table.add_row(to_safe_text(name), *values)
    for name in list(result.baseline.holdout or ())[:_MAX_METRICS]:
        holdouts = (version.holdout or {} for version in columns.values())
        table.add_row(
            to_safe_text(f"{name} (holdout)"),
            *(format_number(scores[name]) if name in scores else "" for scores in holdouts),
        )
    return table
