"""A result, and a patch, as a person reads them."""

from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from evolve.cli.terminal import duration, number, text
from evolve.database.programs import is_stage_run
from evolve.program import Usage
from evolve.result import Counts, Result, metric_of_gain
from evolve.text import counted

_STOPS = {
    "iterations": "all iterations were used",
    "cost": "it reached `max_cost`",
    "tokens": "it reached `max_total_tokens`",
    "evaluations": "it reached `max_evaluations`",
    "target": "it reached `target_score`",
    "patience": "its `patience` ran out",
    "time": "its time was up",
    "converged": "the proposer only repeated itself",
    "stopped": "it was told to stop",
    "interrupted": "it was interrupted",
    "error": "of an error",
}
_DIFF_STYLES = {"+++": "bold", "---": "bold", "@@": "cyan", "+": "green", "-": "red"}
_MOST_METRICS, _MOST_STAGES = 12, 20


def print_summary(output: Console, result: Result, patch: bytes) -> None:
    metric = metric_of_gain(result)
    if result.improved:
        before, after = result.baseline.metrics[metric], result.best.metrics[metric]
        share = f" ({(after - before) / abs(before):+.1%})" if before else ""
        old, new = (number(before), number(after)) if number(before) != number(after) else (repr(before), repr(after))
        output.print(
            Text("Improved: ", "bold green") + text(f"{metric} went from {old} to {new}{share}.", "not bold default")
        )
    elif result.stop_reason and not is_stage_run(result.run):
        output.print(Text("No gain.", "bold yellow"))
    if result.awaits_review:
        output.print(Text("A review is due: `evolve continue`, `guide` or `stop`.", "bold yellow"))
    if result.verdict:
        output.print(text(result.verdict))
    for sentence in result.checked:
        output.print(text(sentence))
    if result.baseline.metrics:
        output.print()
        output.print(_metrics(result), soft_wrap=False)
    if result.stages:
        output.print()
        output.print(_stages(result), soft_wrap=False)
    if len(result.front) > 1:
        output.print()
        output.print(_front(result), soft_wrap=False)
        output.print(Text("Those are the search's scores, with no verdict. `evolve apply` takes any of them.", "dim"))
    if result.lessons:
        output.print(Text("\nLessons, as the model wrote them:", "dim"))
        output.print(text("\n".join(f"- {lesson}" for lesson in result.lessons)))
    output.print()
    ending = (
        f"stopped after {duration(result.seconds)} because {_STOPS[result.stop_reason]}" if result.stop_reason else ""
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
        output.print(Text("Warning: ", "yellow") + text(warning))
    if patch:
        output.print()
        print_diff(output, patch)


def print_diff(output: Console, patch: bytes) -> None:
    for line in patch.decode(errors="replace").removesuffix("\n").split("\n"):
        style = next((style for start, style in _DIFF_STYLES.items() if line.startswith(start)), "")
        output.print(text(line.removesuffix("\r"), style))


def describe_counts(counts: Counts) -> str:
    parts = [f"{count:,} {status}" for status, count in asdict(counts).items() if count and status != "proposed"]
    return counted(counts.proposed, "candidate") + (f": {', '.join(parts)}" if parts else "")


def describe_usage(usage: Usage) -> str:
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    estimates = f" (estimated for {counted(usage.estimated, 'request')})" if usage.estimated else ""
    return f"{counted(usage.requests, 'request')}, {tokens}, cost {describe_cost(usage)}{estimates}"


def describe_cost(usage: Usage) -> str:
    cost = usage.cost_usd
    if cost is None:
        return "unknown"
    dollars = f"${cost:.4f}" if 0 < cost < 1 else f"${cost:.2f}"
    return f"about {dollars}" if usage.estimated else dollars


def _stages(result: Result) -> Table:
    """Of very many, those that have a score, best first."""
    metric, stages = result.primary_metric, result.stages
    table = Table("Stage", "Status", "Run", box=None, pad_edge=False, header_style="dim")
    for title in ("Candidates", metric):
        table.add_column(text(title), justify="right")
    if len(stages) > _MOST_STAGES:
        scored = (stage for stage in stages if metric in stage.metrics)
        stages = sorted(scored, key=lambda stage: stage.metrics[metric], reverse=result.direction == "maximize")
        table.caption = f"The best {min(len(stages), _MOST_STAGES)} of {len(result.stages):,} stages."
    for stage in stages[:_MOST_STAGES]:
        score = number(stage.metrics[metric]) if metric in stage.metrics else ""
        table.add_row(text(stage.name), stage.status, "".join(stage.runs[-1:]), f"{stage.candidates:,}", score)
    return table


def _front(result: Result) -> Table:
    table, names = Table("Pareto front", box=None, pad_edge=False, header_style="dim"), list(result.objectives)
    for name in names:
        table.add_column(text(name), justify="right")
    for version in result.front:
        table.add_row(version.id, *(number(version.metrics[name]) for name in names))
    return table


def _metrics(result: Result) -> Table:
    columns = {"Original": result.baseline}
    if result.best.id != result.baseline.id:
        columns["Winner" if result.improved else "Best so far"] = result.best
    table = Table("Metric", box=None, pad_edge=False, header_style="dim")
    for title in columns:
        table.add_column(title, justify="right")
    for name in list(dict.fromkeys([result.primary_metric, *result.objectives, *result.baseline.metrics]))[
        :_MOST_METRICS
    ]:
        values = (number(version.metrics[name]) if name in version.metrics else "" for version in columns.values())
        table.add_row(text(name), *values)
    for name in list(result.baseline.holdout or ())[:_MOST_METRICS]:
        held = (version.holdout or {} for version in columns.values())
        table.add_row(text(f"{name} (holdout)"), *(number(scores[name]) if name in scores else "" for scores in held))
    return table
