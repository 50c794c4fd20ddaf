"""The comments and pull request texts that Evolve writes on GitHub.

Text from a user, a model or a test must pass through `format_code`, `format_prose` or `format_block`, so that it cannot
mention anyone, make a link or add markup.
"""

import base64
import re
from collections.abc import Sequence

from evolve.integrations.github.commands import BLUEPRINTS, Comment, OptimizeCommand
from evolve.integrations.github.queue import TaskStart
from evolve.result import Result, metric_of_gain
from evolve.runner.control import CANCELLED
from evolve.runner.markup import escape_invisible, format_code, format_prose, make_backticks
from evolve.runner.tasks.service import TaskResult, TaskStatus

MAX_CHARACTERS = 65_536
"""GitHub refuses a longer comment or description."""

NO_RUN = "No run is under way here. Start one with `/evolve optimize FILE`."
ABOUT_TO_BEGIN = "A run has been asked for, and is about to begin."
NOT_BEGUN = "The run has not begun yet. Say that again once it has."
OUT_OF_REACH = "The run is on another machine, which hears only of what is written here as a comment."
ABANDONED = "### Evolve was interrupted\n\nIts job ended before the run did. Comment again to start another."
FOR_A_FORK = "This code is a fork's, which Evolve does not push to or copy into this repository."

_MAX_DIFF, _MAX_ITEMS = 30_000, 12
_STAGES = {"idle": "is waiting its turn", "initializing": "is measuring the original", "paused": "is paused"}
_USAGE = f"""\
```text
/evolve optimize [FILE[::FUNCTION] ...] [--changed REF] [for {" | ".join(BLUEPRINTS)}]
/evolve guide WORDS
/evolve status
/evolve stop
```"""
_FLAG = r"--(?:tests|workload|draft-inputs|resume|proposer builtin)\b[^.\n]*"
_REWORDED = {
    r"Add a test that calls it\b.*--.*": "Add a test that calls it, or annotate its parameters.",
    rf"(?:, or|;) [^,.\n]*{_FLAG}": "",
    rf"(?m)(?:^|(?<=\.) )[A-Z][^.\n]*{_FLAG}\.": "",
    r"(?<=\b[Ss]et )[A-Z_]+_API_KEY(?: in the environment or in \.env)?|\bEVOLVE_API_KEY\b": "`api_key`",
}
"""Replacements for advice that suits only a terminal. A comment has no flags, and the Action has no `.env`."""
_REMEDIES = {
    "`api_key`": "With the Action, `api_key` is an input. Check that the workflow gives it a secret that exists.",
    "No module named": (
        "Evolve does not install the project's dependencies unasked. List them in `extra_packages`, which is an input "
        'of the Action and a setting elsewhere: `extra_packages: \'["numpy", "pyyaml"]\'`.'
    ),
}


def format_block(text: str, language: str = "text", limit: int = 4000) -> str:
    """Format untrusted text as a fenced code block, cut to `limit` characters."""
    shown = escape_invisible(text.replace("\r\n", "\n")).rstrip("\n")
    kept = shown[:limit]
    if len(kept) + 2 * len(make_backticks(kept, 3)) > limit + 100:
        kept = shown[: limit // 3]
    fence, cut = make_backticks(kept, 3), len(shown) - len(kept)
    note = f"\n\nAnother {cut:,} characters are left out." if cut else ""
    return f"{fence}{language}\n{kept}\n{fence}{note}"


def truncate(markdown: str) -> str:
    """Cut Markdown to GitHub's limit.

    The cut is at the end of a line, where no code span is open. A fence that is left open runs to the end.
    """
    return markdown if len(markdown) <= MAX_CHARACTERS else markdown[:MAX_CHARACTERS].rpartition("\n")[0]


def render_usage(mistake: str) -> str:
    """Render the list of commands, after the user's mistake if there was one."""
    return _join_paragraphs(format_prose(mistake), _USAGE)


def render_busy(url: str) -> str:
    """Render the reply to a request for a second run in one thread."""
    return f"[A run]({url}) is under way here already. Wait for it, or end it with `/evolve stop`."


def render_steered(action: str, note: str) -> str:
    """Render the reply to `/evolve guide` or `/evolve stop`."""
    if note == CANCELLED:
        return note
    done = "The run has your guidance." if action == "guide" else "The run is stopping. Its best still gets a verdict."
    return _join_paragraphs(done, format_prose(note))


def render_status(url: str, progress_text: str) -> str:
    """Render the reply to `/evolve status`, with a link to the run's own comment."""
    return _join_paragraphs(progress_text, f"[This comment]({url}) is kept up to date.")


def render_fetching(command: OptimizeCommand) -> str:
    """Render the first reply to `/evolve optimize`."""
    return _join_paragraphs("### Evolve is fetching the code", _render_subject(command), _render_goal(command))


def render_progress(command: OptimizeCommand, start: TaskStart, task: TaskStatus, so_far: Result | None) -> str:
    """Render the comment of a run that is under way."""
    lines = [f"- Progress: {task.progress:.0f}%"]
    if so_far:
        lines.append(f"- {_render_spending(so_far)}")
        if so_far.best.id != so_far.baseline.id and (best := so_far.best.metrics.get(so_far.primary_metric)):
            lines.append(f"- Best so far, not yet confirmed: {format_code(so_far.primary_metric)} {best:.4g}")
    return _join_paragraphs(
        f"### Evolve {_STAGES.get(task.stage, 'is searching')}",
        _render_subject(command, start),
        _render_goal(command),
        "\n".join(lines),
        format_block(task.error) if task.error else "",
        "Steer it with `/evolve guide WORDS`, or end it with `/evolve stop`.",
    )


def render_failed(command: OptimizeCommand, error: str) -> str:
    """Render the comment of a run that failed, with any remedy that is known."""
    message = _reword_advice(error)
    return _join_paragraphs(
        "### Evolve could not continue", _render_subject(command), format_block(message), *_find_remedies([message])
    )


def render_cancelled(command: OptimizeCommand) -> str:
    """Render the comment of a run that was cancelled before it began."""
    return _join_paragraphs("### Evolve was stopped before it began", _render_subject(command))


def render_no_gain(command: OptimizeCommand, start: TaskStart, result: TaskResult) -> str:
    """Render the comment of a run that ended without a gain."""
    before = "it found a gain" if result.counts.proposed else "it tried a candidate"
    return _join_paragraphs(
        f"### Evolve was stopped before {before}" if result.stop_reason == "stopped" else "### Evolve found no gain",
        f"{_render_subject(command, start)} No pull request was opened.",
        format_prose(result.verdict),
        *_render_evidence(result),
    )


def render_opened(command: OptimizeCommand, start: TaskStart, result: TaskResult, url: str) -> str:
    """Render the comment of a run whose pull request was opened."""
    return _join_paragraphs(
        f"### Evolve opened [a pull request]({url})", _render_subject(command, start), _render_gain(result)
    )


def render_unopened(command: OptimizeCommand, start: TaskStart, result: TaskResult, patch: bytes, why: str) -> str:
    """Render the comment of a run that found a gain but has no pull request. It includes the patch."""
    return _join_paragraphs(
        "### Evolve found a gain, but opened no pull request",
        _render_subject(command, start),
        FOR_A_FORK if why == FOR_A_FORK else format_block(why),
        *_render_measurements(result),
        *_render_evidence(result),
        *_render_patch(patch, result.run),
    )


def render_title(command: OptimizeCommand) -> str:
    """Render the pull request's title. It needs no escaping, because a target holds only a path and a name."""
    if not command.targets:
        return f"Optimize {_describe_choice(command)} for {command.aim}"
    more = f" and {len(command.targets) - 1} more" if len(command.targets) > 1 else ""
    return f"Optimize {command.targets[0][-150:]}{more} for {command.aim}"


def render_commit_message(command: OptimizeCommand, start: TaskStart, result: TaskResult) -> str:
    """Render the message of the commit that holds the winner."""
    gain = _render_gain(result).replace("`", "")
    return f"{render_title(command)}\n\n{gain}\nMeasured on {start.commit}, in run {result.run}.\n"


def render_pull_request(
    comment: Comment, command: OptimizeCommand, start: TaskStart, result: TaskResult, patch: bytes, head: str
) -> str:
    """Render the pull request's description. `head` is the commit that the change was put on."""
    moved = f"The branch has since moved to {head}, with no change to these files. "
    moved += "The checks were not run again there."
    return _join_paragraphs(
        f"{_render_subject(command, start)} Asked for by {format_code(comment.author)} in #{comment.number}.",
        moved if head != start.commit else "",
        *_render_measurements(result),
        *_render_evidence(result),
        "#### The change",
        format_block(patch.decode(errors="replace"), "diff", _MAX_DIFF),
    )


def _render_subject(command: OptimizeCommand, start: TaskStart | None = None) -> str:
    what = ", ".join(map(format_code, command.targets)) or _describe_choice(command).capitalize()
    since = f" since {format_code(command.changed)}" if command.changed else ""
    return f"{what}{since}, for {command.aim}{f', at {start.commit}' if start else ''}."


def _describe_choice(command: OptimizeCommand) -> str:
    return "the changed functions" if command.changed else "the hot spots"


def _render_goal(command: OptimizeCommand) -> str:
    return _join_paragraphs("The model is also told:", format_block(command.goal)) if command.goal else ""


def _render_patch(patch: bytes, run: str) -> list[str]:
    """Render a patch with the instructions to apply it.

    A comment loses carriage returns and bytes that are not text, so a patch that has any is also given in Base64.
    """
    shown, exact = format_block(patch.decode(errors="replace"), "diff", _MAX_DIFF), base64.encodebytes(patch).decode()
    if patch in shown.encode():
        return ["Apply this with `git apply`.", shown]
    if len(patch) + len(exact) > _MAX_DIFF:
        return [f"This is only to read. Apply the patch of run {run}, which is the Action's output `patch`.", shown]
    how = "A comment cannot hold that diff to the byte. To apply it, pass this to `base64 --decode | git apply`."
    return [shown, how, format_block(exact, limit=_MAX_DIFF)]


def _reword_advice(message: str) -> str:
    for pattern, words in _REWORDED.items():
        message = re.sub(pattern, words, message)
    return message


def _find_remedies(message: Sequence[str]) -> list[str]:
    """Return the remedy for each known problem that these messages mention."""
    return [remedy for sign, remedy in _REMEDIES.items() if any(sign in each for each in message)]


def _render_gain(result: TaskResult) -> str:
    return f"{format_code(metric_of_gain(result))} went from {result.metrics.before:.4g} to {result.metrics.after:.4g}."


def _render_measurements(result: TaskResult) -> list[str]:
    """Render the gain, the verdict and a table of the metrics."""
    before, after = result.baseline.metrics, result.best.metrics
    names = [name for name in dict.fromkeys([metric_of_gain(result), *before]) if name in before and name in after]
    rows = [
        f"| {format_code(name[:60].replace('|', '/'))} | {before[name]:.4g} | {after[name]:.4g} |" for name in names
    ]
    table = "\n".join(["| Metric | Before | After |", "|---|--:|--:|", *rows[:_MAX_ITEMS]])
    spots = [f"{each.target}, {each.share:.0%} of the time. {each.outcome or 'Not tried'}" for each in result.hot_spots]
    return [f"{_render_gain(result)} {format_prose(result.verdict)}", table, _render_list("Hot spots", spots)]


def _render_evidence(result: TaskResult) -> list[str]:
    """Render what was checked, the warnings and what the run spent."""
    warnings = [_reword_advice(each) for each in (*result.warnings, result.error) if each]
    return [
        _render_list("What was checked", result.checked),
        _render_list("Warnings", warnings),
        *_find_remedies(warnings),
        f"{_render_spending(result)}. Run {format_code(result.run)}.",
    ]


def _render_list(heading: str, sentences: Sequence[str]) -> str:
    items = [f"- {format_prose(sentence)}" for sentence in sentences[:_MAX_ITEMS]]
    return _join_paragraphs(f"#### {heading}", "\n".join(items)) if items else ""


def _render_spending(result: Result) -> str:
    tried = f"Candidates: {result.counts.proposed:,} tried, {result.counts.ok:,} valid"
    cost = result.usage.cost_usd
    if not result.usage.requests:
        return tried
    price = "an unknown cost"
    if cost is not None:
        price = f"about ${cost:.4f}" if result.usage.estimated else f"${cost:.4f}"
    return f"{tried}. Model requests: {result.usage.requests:,}, at {price}"


def _join_paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
