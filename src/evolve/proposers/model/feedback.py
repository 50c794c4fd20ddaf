"""Builds the part of a prompt that tells what the search has found so far.

The paragraphs are offered from the most useful to the least, and each is taken whole if there is room for it.
"""

import difflib
import statistics
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from evolve.program import Attempt, Evaluation, Program, number_of
from evolve.proposers.base import ProposalRequest
from evolve.proposers.model.editable import render_editable_code
from evolve.proposers.model.steps import Step
from evolve.ranking import Ranking, is_tie, merge_ties
from evolve.text import format_code_block, format_count, last_line, shorten

# The most characters for each thing that may be shortened. None of them gets over a quarter of the room.
_NOTES, _OUTPUT, _ERROR, _DIFF = 4_000, 2_000, 2_400, 4_000
_LATEST = 6
"""How many of the latest attempts are shown with their notes, their output and their change."""
_MOST_OTHERS, _MOST_METRICS, _MOST_EXAMPLES = 3, 40, 8
_NEAR_COPY = 0.7
"""A program is not worth showing if this share of its lines is in one that is shown."""
_SECONDS_WORTH_TELLING = 0.1

_SCORES, _PROGRAMS, _HISTORY, _ADVICE = range(4)
"""The parts of the feedback, in the order in which they are shown."""


@dataclass(frozen=True)
class _Paragraph:
    place: tuple[int, int]
    """Where it is shown. A later offer for the same place replaces an earlier one."""
    text: str
    is_needed: bool = False
    """Whether it is shown even if there is no room, unless there is none at all."""
    program: Program | None = None
    """The program whose code it shows."""


@dataclass(frozen=True)
class _Summary:
    """The paragraph on an attempt, with what it was written from."""

    attempt: Attempt
    runs: Sequence[Evaluation]
    more_metrics: int
    paragraph: _Paragraph
    detailed: dict[Hashable, _Paragraph] = field(default_factory=dict)
    """Its longer versions, by all else that they depend on."""


Summaries = dict[str, _Summary]
"""The summaries of the latest attempts, by program. Each is shown in many prompts, and written once."""


def format_feedback(
    request: ProposalRequest, step: Step, lessons: Sequence[str], room: int, summaries: Summaries | None = None
) -> str:
    """Return the results so far, in about `room` characters at most. The best program is shown whole in any case."""
    summaries = {} if summaries is None else summaries
    for id in summaries.keys() - {each.program.id for each in request.history}:
        del summaries[id]
    writer = _FeedbackWriter(request, step, room, summaries)
    shown = {(_SCORES, 0): writer.describe_subject()}
    left = room - len(shown[_SCORES, 0])
    for each in writer.list_paragraphs(lessons) if room else ():
        growth = len(each.text) - len(shown.get(each.place, ""))
        if each.text and (growth <= left or each.is_needed):
            shown[each.place] = each.text
            left -= growth
        elif each.program:
            writer.shown.remove(each.program)
    return "\n\n".join(shown[place] for place in sorted(shown))


class _FeedbackWriter:
    """Writes the paragraphs for one request."""

    def __init__(self, request: ProposalRequest, step: Step, room: int, summaries: Summaries) -> None:
        self._request, self._step, self._room, self._summaries = request, step, room, summaries
        self._parent, self._ranking = request.parent, request.ranking
        self._failure = step.partner if step.kind == "repair" else None
        self._leader = min((request.parent, *request.others), key=lambda each: self._ranking.key(each.metrics))
        self.shown = [self._failure or request.parent]
        """The programs whose code the prompt has, the code to improve first."""
        known = (request.parent, *request.others, *(each.parent for each in request.history if each.parent))
        self._original = next((each for each in known if not each.parents), None)
        self._more_metrics = min(_MOST_METRICS, room // 800)

    def describe_subject(self) -> str:
        """Say how the code to improve scored, or how it failed."""
        parent, scores = self._parent, self._describe_scores(self._parent, min(_MOST_METRICS, self._room // 200))
        if self._failure:
            error = shorten(self._failure.error or "", max(200, self._limit(2 * _ERROR)))
            error += self._describe_first_run(self._failure)
            return f"The code failed:\n{error}\n\nIt was made from {_name(parent)}, which scored: {scores}"
        if not self._request.history:
            return f"The code scored: {scores}"
        standing = "the best so far" if self._leader is parent else "which is not the best so far"
        return f"The code is {_name(parent)}, {standing}. It scored: {scores}"

    def list_paragraphs(self, lessons: Sequence[str]) -> Iterator[_Paragraph]:
        """Yield the paragraphs, the most useful first."""
        request, subject = self._request, self.shown[0]
        if self._leader is not subject and (self._leader.parents or not self._failure):
            yield self._show_program(self._leader, "The best so far", is_needed=True)
        if self._step.partner and self._step.partner.id not in (each.id for each in self.shown):
            yield self._show_program(self._step.partner, "Another version", is_needed=True)
        yield _Paragraph((_SCORES, 1), self._describe_run(subject))
        yield _Paragraph((_SCORES, 2), self._describe_losses())
        newest_first = request.history[::-1]
        own = [each for each in newest_first if each.parent and each.parent.id == self._parent.id]
        by_id = {each.program.id: each for each in (*newest_first[:_LATEST], *own[:_LATEST])}
        latest = by_id.values()
        yield from map(self._summarize_attempt, latest)
        if self._original and self._parent.parents:
            scores = self._describe_scores(self._original, self._more_metrics)
            yield _Paragraph((_HISTORY, 0), f"The original scored: {scores}")
        if lessons:
            yield _Paragraph((_ADVICE, 0), "\n- ".join(["Lessons:", *lessons]))
        yield _Paragraph((_ADVICE, 1), self._offer_solution())
        yield from (self._detail_attempt(each, with_change=False) for each in latest)
        yield from (self._summarize_attempt(each) for each in newest_first if each.program.id not in by_id)
        for other in self._list_different_programs():
            yield self._show_program(other, "Another version")
        shown = {each.id for each in self.shown[1:]}
        yield from (self._detail_attempt(each, with_change=True) for each in latest if each.program.id not in shown)

    def _limit(self, most: int) -> int:
        return min(most, self._room // 4)

    def _list_runs(self, program: Program) -> Sequence[Evaluation]:
        return self._request.evaluations(program.id)

    def _describe_scores(self, program: Program, more: int) -> str:
        """Format the metrics, how much the main one varies, and how long the evaluation took."""
        text, metric = format_scores(program, self._ranking, more), self._ranking.metric
        runs = self._list_runs(program)
        if runs and runs[0].error and program.solution_metrics:  # It is ranked with the original's metrics.
            return "nothing by itself, since it fails without the best solution"
        scores = [float(run.metrics[metric]) for run in runs if metric in run.metrics]
        if scores[1:] and is_tie(min(scores), max(scores)):
            text += f"; the same in {len(scores)} runs"
        elif scores[1:]:
            text += f"; the mean of {len(scores)} runs, with a standard deviation of {statistics.stdev(scores):.2g}"
        if runs and runs[0].seconds >= _SECONDS_WORTH_TELLING:
            text += f"; the evaluation took {runs[0].seconds:.1f} s"
        return text

    def _describe_first_run(self, program: Program) -> str:
        """Return a line on what a program scored before it failed in a later run, or else nothing."""
        runs = self._list_runs(program)
        if not runs or runs[0].error or not program.error:
            return ""
        scores = self._ranking.describe_scores(runs[0].metrics)
        return f"\nThat was when it was run again. At first it scored {scores}, in {runs[0].seconds:.1f} s."

    def _describe_run(self, program: Program, share: int = 1) -> str:
        """Return a program's notes and what it printed, in one `share` of the usual room."""
        runs = self._list_runs(program)
        each_note = self._limit(_NOTES) // share // (len(program.notes) or 1)
        lines = [f"{name}: {shorten(text, each_note)}" for name, text in program.notes.items() if each_note > 20]
        if runs and (output := shorten(runs[0].output.strip(), self._limit(_OUTPUT) // share)):
            lines.append(f"Its first evaluation printed:\n{format_code_block('', output)}".rstrip())
        return "\n".join(lines)

    def _describe_losses(self) -> str:
        """List the examples on which the parent is furthest behind another program, or else its worst ones."""
        scores, loss = self._parent.example_scores, self._ranking.loss
        rivals = [*self._request.others, *(each.program for each in self._request.history)]
        rows = []
        for name, score in scores.items():
            best = min(
                (self._parent, *(each for each in rivals if name in each.example_scores)),
                key=lambda each: loss(each.example_scores[name]),
            )
            other = best.example_scores[name]
            beside = "" if is_tie(score, other) else f", where {_name(best)} has {other:.6g}"
            rows.append((loss(score) - loss(other), loss(score), f"- {name}: {score:.6g}{beside}"))
        least = min((row[1] for row in rows), default=0)
        worst = [text for gap, own, text in sorted(rows, key=lambda row: row[:2], reverse=True) if gap or own > least]
        heading = f"Of {format_count(len(scores), 'example')}, {_name(self._parent)} does worst on these:"
        return "\n".join([heading, *worst[:_MOST_EXAMPLES]]) if worst else ""

    def _show_program(self, program: Program, role: str, *, is_needed: bool = False) -> _Paragraph:
        self.shown.append(program)
        files = render_editable_code(self._request.project, program)
        code = "".join(format_code_block(path if len(files) > 1 else "", text) for path, text in files.items())
        text = f"{role}, {_name(program)}, scored {self._describe_scores(program, 0)}:\n{code}".rstrip()
        return _Paragraph((_PROGRAMS, len(self.shown)), text, is_needed, program)

    def _list_different_programs(self) -> Iterator[Program]:
        """Yield the best programs that are unlike those shown. The original, and all that it beats, teach nothing."""
        request, original = self._request, self._original
        scored = {each.program.id: each.program for each in request.history if each.program.status == "ok"}
        programs = {**scored, **{each.id: each for each in request.others}}
        for program in sorted(_sort_by_score(programs.values(), self._ranking), key=lambda each: not each.example_wins):
            is_poor = (
                original and not program.example_wins and not self._ranking.beats(program.metrics, original.metrics)
            )
            if len(self.shown) > _MOST_OTHERS:
                return
            if not is_poor and all(_measure_overlap(program, each) < _NEAR_COPY for each in self.shown):
                yield program

    def _summarize_attempt(self, attempt: Attempt) -> _Paragraph:
        """Give an attempt's idea in full, and its result."""
        id, more = attempt.program.id, self._more_metrics
        runs, known = self._request.evaluations(id), self._summaries.get(id)
        if not (known and known.attempt is attempt and known.runs is runs and known.more_metrics == more):
            known = self._summaries[id] = _Summary(attempt, runs, more, self._write_summary(attempt))
        return known.paragraph

    def _write_summary(self, attempt: Attempt) -> _Paragraph:
        program, parent = attempt.program, attempt.parent
        result = f"{program.status}: {shorten(last_line(program.error or ''), 300)}"
        result += self._describe_first_run(program)
        if program.status == "ok":
            result = self._describe_scores(program, self._more_metrics)
            result += _compare(program, parent, self._ranking)
        elif program.status == "duplicate":
            result = "It only repeated code that was already tried."
        if program.solution_metrics:
            scores = self._ranking.describe_scores(program.solution_metrics)
            result += f". Starting from the best solution, it reached {scores}"
        heading = f"Already tried as {_name(program)}" + (f", on {_name(parent)}:" if parent else ":")
        text = "\n".join(filter(None, (heading, program.idea.strip(), f"=> {result}")))
        return _Paragraph((_HISTORY, number_of(program.id)), text)

    def _detail_attempt(self, attempt: Attempt, *, with_change: bool) -> _Paragraph:
        """Add to an attempt's summary its error, its notes, its output and, if that is short, its change."""
        id, summary = attempt.program.id, self._summarize_attempt(attempt)
        limits = self._limit(_NOTES), self._limit(_OUTPUT), self._limit(_ERROR)
        known, key = self._summaries[id].detailed, (with_change, id == self.shown[0].id, id == self._parent.id, limits)
        if key not in known:
            known[key] = self._write_details(attempt, summary, with_change)
        return known[key]

    def _write_details(self, attempt: Attempt, summary: _Paragraph, with_change: bool) -> _Paragraph:
        program, parts = attempt.program, [summary.text]
        if program.id != self.shown[0].id:
            is_told = program.status == "duplicate" or (program.error or "").strip() in summary.text
            parts += ["" if is_told else shorten(program.error or "", self._limit(_ERROR))]
            parts += [self._describe_run(program, share=2)]
        change = diff_programs(attempt.parent, program) if with_change and attempt.parent else ""
        if 0 < len(change) <= _DIFF and (program.id != self._parent.id or len(change) < len(program.code) / 2):
            parts.append(f"Its change:\n{format_code_block('', change)}".rstrip())
        return _Paragraph(summary.place, "\n".join(filter(None, parts)))

    def _offer_solution(self) -> str:
        """Tell of `best_solution()`, once a candidate has made the solution that is kept."""
        solution = self._request.solution
        if solution is None or number_of(solution.program) == 0:
            return ""
        return (
            f"The best solution of any single run scored {self._ranking.describe_scores(solution.metrics)}. After "
            f"`from evolve import best_solution`, `best_solution()` returns it: {solution.description}. Code may "
            "refine it, and a better one is kept. But the code itself is ranked by its score when that call returns "
            "None, so it must do its best from nothing too."
        )


def describe_outcome(program: Program, parent: Program | None, ranking: Ranking, room: int) -> str:
    """Describe an attempt in a few lines: its idea, its change and its result. `room` limits each of the first two."""
    result = f"{program.status}: {shorten(last_line(program.error or ''), 200)}"
    if program.status == "ok":
        result = format_scores(program, ranking, 0) + _compare(program, parent, ranking)
    change = diff_programs(parent, program) if parent else program.code
    parts = (shorten(" ".join(program.idea.split()), room), shorten(change.rstrip(), room), f"=> {result}")
    return "\n".join(filter(None, parts))


def describe_draft(draft: Program, parent: Program, ranking: Ranking) -> str:
    """Describe the full result of a draft's evaluation, beside its parent's scores."""
    if draft.status != "ok":
        return f"The draft failed:\n{draft.error}"
    new, old = format_scores(draft, ranking, _MOST_METRICS), format_scores(parent, ranking, 0)
    scores = f"The draft scored {new}. The code to improve scored {old}."
    return "\n".join([scores, *(f"{name}: {text}" for name, text in draft.notes.items())])


def format_scores(program: Program, ranking: Ranking, more: int) -> str:
    """Format the metrics that the ranking uses, and up to `more` others."""
    ranked = {objective.metric for objective in ranking.objectives}
    others = [f"{name} = {value:.8g}" for name, value in program.metrics.items() if name not in ranked]
    return ", ".join([ranking.describe_scores(program.metrics), *others[:more]])


def _name(program: Program) -> str:
    return f"version {number_of(program.id)}" if program.parents else "the original"


def _compare(program: Program, parent: Program | None, ranking: Ranking) -> str:
    if parent is None:
        return ""
    if ranking.beats(program.metrics, parent.metrics):
        return " (better)"
    return " (worse)" if ranking.beats(parent.metrics, program.metrics) else " (no change)"


def _sort_by_score(programs: Collection[Program], ranking: Ranking) -> list[Program]:
    """Return the programs, best first. Those that tie keep their order."""
    ordered = list(programs)
    for objective in reversed(ranking.objectives):
        losses = {each.id: objective.loss(each.metrics[objective.metric]) for each in programs}
        merged = merge_ties(losses.values())
        ordered.sort(key=lambda each: merged[losses[each.id]])
    return ordered


def _join_code(program: Program) -> str:
    return "".join([*(text for texts in program.helpers.values() for text in texts), program.code])


def _measure_overlap(program: Program, other: Program) -> float:
    """Return the share of a program's lines that another has too."""
    lines, others = _list_lines(_join_code(program)), _list_lines(_join_code(other))
    return len(lines & others) / len(lines) if lines else 1.0


@lru_cache(maxsize=128)
def _list_lines(code: str) -> set[str]:
    return {line.strip() for line in code.splitlines()} - {""}


def diff_programs(parent: Program, child: Program) -> str:
    """Return the lines that a child adds and removes, or nothing if it has no code."""
    return _diff_lines(_join_code(parent), _join_code(child)) if child.targets else ""


@lru_cache(maxsize=128)
def _diff_lines(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.split("\n"), new.split("\n"), n=0, lineterm="")
    return "".join(f"{line}\n" for line in list(lines)[2:] if not line.startswith("@@"))
