"""The comments and pull request texts that Evolve writes on GitHub.

Whatever is not its own words passes through `markdown`.
"""

import base64
import re
from collections.abc import Sequence

from evolve.integrations.github.commands import BLUEPRINTS, Comment, Optimize
from evolve.integrations.github.queue import TaskStart
from evolve.result import Result, metric_of_gain
from evolve.runner.tasks.service import TaskResult, TaskStatus

MOST_CHARACTERS = 65_536
"""GitHub refuses a longer comment or description."""

_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIECE = re.compile(r"`([^`]+)`([.,;:)]*)(?!\S)|(\S+?)([.,;:)]*)(?!\S)")
_HARMLESS = re.compile(r"\(?(?:[A-Za-z]+(?:['-][A-Za-z]+)*'?|\d{1,6}(?:[.,]\d{1,6})*[%x]?)")


def code(text: str) -> str:
    text = _seen(" ".join(text.split())) or " "
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if len(ticks) > 1 else f"`{text}`"


def prose(text: str, most: int = 600) -> str:
    """One line. Any word but a plain one becomes code, since a backslash stops neither a mention nor a link."""
    text = text if len(text) <= most else f"{text[:most]} ..."
    return " ".join(
        (word if _HARMLESS.fullmatch(word) else code(word or span)) + (after_span or after_word)
        for span, after_span, word, after_word in _PIECE.findall(text)
    )


def block(text: str, language: str = "text", most: int = 4000) -> str:
    shown = _seen(text.replace("\r\n", "\n")).rstrip("\n")
    kept = shown[:most]
    if len(kept) + 2 * len(_ticks(kept, 3)) > most + 100:
        kept = shown[: most // 3]
    fence, cut = _ticks(kept, 3), len(shown) - len(kept)
    return f"{fence}{language}\n{kept}\n{fence}" + f"\n\nAnother {cut:,} characters are left out." * bool(cut)


def bounded(markdown: str) -> str:
    """Cut at the end of a line, where no code span is open. A fence that is left open runs to the end."""
    return markdown if len(markdown) <= MOST_CHARACTERS else markdown[:MOST_CHARACTERS].rpartition("\n")[0]


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _seen(text: str) -> str:
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


NO_RUN = "No run is under way here. Start one with `/evolve optimize FILE`."
ABOUT_TO_BEGIN = "A run has been asked for, and is about to begin."
NOT_BEGUN = "The run has not begun yet. Say that again once it has."
OUT_OF_REACH = "The run is on another machine, which hears only of what is written here as a comment."
ABANDONED = "### Evolve was interrupted\n\nIts job ended before the run did. Comment again to start another."
FOR_A_FORK = "This code is a fork's, which Evolve does not push to or copy into this repository."

_MOST_DIFF, _MOST_ITEMS = 30_000, 12
_STAGES = {"idle": "is waiting its turn", "initializing": "is measuring the original", "paused": "is paused"}
_USAGE = f"""\
```text
/evolve optimize FILE[::FUNCTION] ... [for {" | ".join(BLUEPRINTS)}]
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
"""A run's advice is for a terminal. A comment has no flags, and the Action has no `.env`."""
_REMEDIES = {
    "`api_key`": "With the Action, `api_key` is an input. Check that the workflow gives it a secret that exists.",
    "No module named": (
        "Evolve does not install the project's dependencies unasked. List them in `extra_packages`, which is an input "
        'of the Action and a setting elsewhere: `extra_packages: \'["numpy", "pyyaml"]\'`.'
    ),
}


def usage(mistake: str) -> str:
    return _paragraphs(prose(mistake), _USAGE)


def busy(url: str) -> str:
    return f"[A run]({url}) is under way here already. Wait for it, or end it with `/evolve stop`."


def steered(action: str, note: str) -> str:
    done = "The run has your guidance." if action == "guide" else "The run is stopping. Its best still gets a verdict."
    return _paragraphs(done, prose(note))


def status(url: str, progress: str) -> str:
    return _paragraphs(progress, f"[This comment]({url}) is kept up to date.")


def fetching(asked: Optimize) -> str:
    return _paragraphs("### Evolve is fetching the code", _subject(asked), _goal(asked))


def progress(asked: Optimize, start: TaskStart, task: TaskStatus, so_far: Result | None) -> str:
    lines = [f"- Progress: {task.progress:.0f}%"]
    if so_far:
        lines.append(f"- {_spent(so_far)}")
        if so_far.best.id != so_far.baseline.id and (best := so_far.best.metrics.get(so_far.primary_metric)):
            lines.append(f"- Best so far, not yet confirmed: {code(so_far.primary_metric)} {best:.4g}")
    return _paragraphs(
        f"### Evolve {_STAGES.get(task.stage, 'is searching')}",
        _subject(asked, start),
        _goal(asked),
        "\n".join(lines),
        block(task.error) if task.error else "",
        "Steer it with `/evolve guide WORDS`, or end it with `/evolve stop`.",
    )


def failed(asked: Optimize, error: str) -> str:
    said = _reworded(error)
    return _paragraphs("### Evolve could not go on", _subject(asked), block(said), *_remedies([said]))


def withdrawn(asked: Optimize) -> str:
    return _paragraphs("### Evolve was stopped before it began", _subject(asked))


def no_gain(asked: Optimize, start: TaskStart, result: TaskResult) -> str:
    before = "it found a gain" if result.counts.proposed else "it tried a candidate"
    return _paragraphs(
        f"### Evolve was stopped before {before}" if result.stop_reason == "stopped" else "### Evolve found no gain",
        f"{_subject(asked, start)} No pull request was opened.",
        prose(result.verdict),
        *_evidence(result),
    )


def opened(asked: Optimize, start: TaskStart, result: TaskResult, url: str) -> str:
    return _paragraphs(f"### Evolve opened [a pull request]({url})", _subject(asked, start), _gain(result))


def unopened(asked: Optimize, start: TaskStart, result: TaskResult, patch: bytes, why: str) -> str:
    return _paragraphs(
        "### Evolve found a gain, but opened no pull request",
        _subject(asked, start),
        FOR_A_FORK if why == FOR_A_FORK else block(why),
        *_measured(result),
        *_evidence(result),
        *_to_apply(patch, result.run),
    )


def title(asked: Optimize) -> str:
    """It is safe as it is, since a target holds nothing but a path and a name."""
    more = f" and {len(asked.targets) - 1} more" * (len(asked.targets) > 1)
    return f"Optimize {asked.targets[0][-150:]}{more} for {asked.aim}"


def commit_message(asked: Optimize, start: TaskStart, result: TaskResult) -> str:
    return f"{title(asked)}\n\n{_gain(result).replace('`', '')}\nMeasured on {start.commit}, in run {result.run}.\n"


def pull_request(comment: Comment, asked: Optimize, start: TaskStart, result: TaskResult, patch: bytes, on: str) -> str:
    moved = f"The branch has since moved to {on}, with no change to these files. The checks were not run again there."
    return _paragraphs(
        f"{_subject(asked, start)} Asked for by {code(comment.author)} in #{comment.number}.",
        moved * (on != start.commit),
        *_measured(result),
        *_evidence(result),
        "#### The change",
        block(patch.decode(errors="replace"), "diff", _MOST_DIFF),
    )


def _subject(asked: Optimize, start: TaskStart | None = None) -> str:
    return f"{', '.join(map(code, asked.targets))}, for {asked.aim}{f', at {start.commit}' if start else ''}."


def _goal(asked: Optimize) -> str:
    return _paragraphs("The model is also told:", block(asked.goal)) if asked.goal else ""


def _to_apply(patch: bytes, run: str) -> list[str]:
    """A comment keeps neither carriage returns nor bytes that are not text."""
    shown, exact = block(patch.decode(errors="replace"), "diff", _MOST_DIFF), base64.encodebytes(patch).decode()
    if patch in shown.encode():
        return ["Apply this with `git apply`.", shown]
    if len(patch) + len(exact) > _MOST_DIFF:
        return [f"This is only to read. Apply the patch of run {run}, which is the Action's output `patch`.", shown]
    how = "A comment cannot hold that diff to the byte. To apply it, pass this to `base64 --decode | git apply`."
    return [shown, how, block(exact, most=_MOST_DIFF)]


def _reworded(said: str) -> str:
    for pattern, words in _REWORDED.items():
        said = re.sub(pattern, words, said)
    return said


def _remedies(said: Sequence[str]) -> list[str]:
    return [remedy for sign, remedy in _REMEDIES.items() if any(sign in each for each in said)]


def _gain(result: TaskResult) -> str:
    return f"{code(metric_of_gain(result))} went from {result.metrics.before:.4g} to {result.metrics.after:.4g}."


def _measured(result: TaskResult) -> list[str]:
    before, after = result.baseline.metrics, result.best.metrics
    names = [name for name in dict.fromkeys([metric_of_gain(result), *before]) if name in before and name in after]
    rows = [f"| {code(name[:60].replace('|', '/'))} | {before[name]:.4g} | {after[name]:.4g} |" for name in names]
    table = "\n".join(["| Metric | Before | After |", "|---|--:|--:|", *rows[:_MOST_ITEMS]])
    return [f"{_gain(result)} {prose(result.verdict)}", table]


def _evidence(result: TaskResult) -> list[str]:
    warnings = [_reworded(each) for each in (*result.warnings, result.error) if each]
    return [
        _listed("What was checked", result.checked),
        _listed("Warnings", warnings),
        *_remedies(warnings),
        f"{_spent(result)}. Run {code(result.run)}.",
    ]


def _listed(heading: str, sentences: Sequence[str]) -> str:
    items = [f"- {prose(sentence)}" for sentence in sentences[:_MOST_ITEMS]]
    return _paragraphs(f"#### {heading}", "\n".join(items)) if items else ""


def _spent(result: Result) -> str:
    tried, cost = f"Candidates: {result.counts.proposed:,} tried, {result.counts.ok:,} sound", result.usage.cost_usd
    if not result.usage.requests:
        return tried
    price = "an unknown cost" if cost is None else f"about ${cost:.4f}" if result.usage.estimated else f"${cost:.4f}"
    return f"{tried}. Model requests: {result.usage.requests:,}, at {price}"


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
