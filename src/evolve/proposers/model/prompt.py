"""Builds the content of prompts. The parts that never change in a run come first, so providers can cache them."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from evolve.program import Program
from evolve.proposers.base import ProposalRequest
from evolve.proposers.llm.reply import Message
from evolve.proposers.model.steps import Step
from evolve.ranking import Ranking
from evolve.source.definition import remove_marks
from evolve.source.project import Excerpt, Project
from evolve.source.syntax import indentation
from evolve.source.target_file import TargetFile
from evolve.text import format_code_block, format_count, last_line, shorten

if TYPE_CHECKING:
    from evolve.proposers.llm.signatures import Form

# The most characters for each part of a prompt that may be shortened, at a scale of 1.
_CONTEXT_FILES = 200_000
_SCORING = 12_000
_ONE_EXCERPT = 4_000
_WHOLE_FILES = 24_000
_NOTES = 4_000
_ONE_FAILURE = 1_200
_ONE_ATTEMPT = 400
_OTHERS = 4_000
_PARTNER = 20_000
_MOST_WITHHELD_NAMES = 40
_LESSONS = 2_000


@dataclass(frozen=True, kw_only=True)
class PromptBuilder:
    """The parts that all prompts of a run share, and the methods that build a prompt from them."""

    ranking: Ranking
    instructions: str = ""
    context_files: Mapping[str, str] = field(default_factory=dict)
    rubrics: Mapping[str, str] = field(default_factory=dict)
    prompts: Mapping[str, object] = field(default_factory=dict)
    """The user's own signatures or instructions, by kind of step."""
    longest: int = 256_000
    """The most characters that a prompt may have."""

    @cached_property
    def _signatures(self) -> dict[str, Any]:
        from evolve.proposers.llm.signatures import build_signatures

        return build_signatures(self.prompts)

    def validate(self) -> None:
        """Raise `InvalidConfigError` if one of the user's signatures is invalid. Call it before anything is spent."""
        assert self._signatures

    def build_messages(
        self, request: ProposalRequest, step: Step, form: "Form", lessons: Sequence[str], scale: float
    ) -> list[Message]:
        """Build the prompt for a step. As `scale` falls from 1 to 0, all but the goal and the code is cut away."""
        from evolve.proposers.llm.signatures import format_step_messages

        closing = _write_closing(request.project) if form == "whole" else ""
        return format_step_messages(
            self._signatures, step.kind, form, closing, **self.build_inputs(request, step, lessons, scale)
        )

    def build_inputs(
        self, request: ProposalRequest, step: Step, lessons: Sequence[str], scale: float
    ) -> dict[str, str]:
        """Build the text of each input field of `CodeImprover`."""
        project = request.project
        each_file = int(_CONTEXT_FILES * scale**2 / (len(self.context_files) or 1))
        files = [
            format_code_block(path, shorten(text, each_file)) for path, text in self.context_files.items() if each_file
        ]
        learned = shorten("".join(f"\n- {lesson}" for lesson in lessons), int(_LESSONS * scale))
        feedback = list(self.list_feedback(request, step, scale))
        if learned:
            feedback.append(f"Lessons:{learned}")
        return {
            "goal": self.describe_goal(project),
            "context": "\n".join([*_format_context(project, scale), *files]).rstrip(),
            "code": format_editable_code(
                project, step.partner if step.kind == "repair" and step.partner else request.parent
            ),
            "feedback": "\n\n".join(feedback),
        }

    def describe_goal(self, project: Project) -> str:
        """Describe the targets' goals, the ranking, the judges' rubrics and the user's instructions."""
        goals = {target.name or target.path: target.goal for target in project.targets if target.goal}
        alike = len(set(goals.values())) <= 1
        lines = list(dict.fromkeys(goal if alike else f"{name}: {goal}" for name, goal in goals.items()))
        aim = self.ranking.describe()
        lines.append(f"{aim[0].upper()}{aim[1:]}.")
        lines += [f'A judge scores "{name}" from 0 to 10: {rubric}' for name, rubric in self.rubrics.items()]
        return "\n".join([*lines, *_state_the_rule(project), self.instructions]).strip()

    def list_feedback(self, request: ProposalRequest, step: Step, scale: float) -> Iterator[str]:
        """Yield paragraphs on the parent's scores, the earlier attempts on it, and other good programs."""
        parent = request.parent
        room = int(_ONE_FAILURE * scale)
        each_note = int(_NOTES * scale / (len(parent.notes) or 1))
        notes = [f"{name}: {shorten(text, each_note)}" for name, text in parent.notes.items() if each_note > 20]
        scores = "\n".join([self._format_scores(parent, scale), *notes])
        if step.kind == "repair" and step.partner:
            yield f"The code failed:\n{shorten(step.partner.error or '', max(200, 3 * room))}"
            yield f"It was made by this change:\n{shorten(_diff_programs(parent, step.partner), room)}".rstrip()
            yield f"Before that change, it scored: {scores}"
            return
        yield f"The code scored: {scores}"
        if scale > 0.2:
            for attempt in request.attempts:
                outcome = describe_outcome(attempt, parent, self.ranking, int(_ONE_ATTEMPT * scale))
                yield f"Already tried on this code:\n{outcome}"
        for failure in request.failures if room > 100 else ():
            if failure.status == "duplicate":
                yield "An attempt only repeated code that was already tried. Try something else."
            else:
                change = shorten(_diff_programs(parent, failure), room)
                yield f"An attempt that failed:\n{change}{shorten(failure.error or '', room)}".rstrip()
        yield from self._describe_others(request, step, scale)

    def _describe_others(self, request: ProposalRequest, step: Step, scale: float) -> Iterator[str]:
        """Yield the step's partner, or else the other programs that fit. None is shown that the original beats."""
        others = (step.partner,) if step.partner else request.others
        room = (_PARTNER if step.partner else _OTHERS) * scale
        original = next((program for program in (request.parent, *others) if not program.parents), None)
        described = {attempt.id for attempt in request.attempts if scale > 0.2 and not step.partner}
        for other in (other for other in others if other.id not in described):
            if original and self.ranking.beats(original.metrics, other.metrics):
                break
            code = "".join(render_editable_code(request.project, other).values())
            if (room := room - len(code)) > 0:
                yield f"Another version scored {self._format_scores(other, 0)}:\n{format_code_block('', code)}".rstrip()

    def _format_scores(self, program: Program, scale: float) -> str:
        return _format_scores(program, self.ranking, int(40 * scale))


def describe_outcome(program: Program, parent: Program | None, ranking: Ranking, room: int) -> str:
    """Describe an attempt in a few lines: its idea, its change and its result. `room` limits the change's length."""
    how = f"{program.status}: {last_line(program.error or '')[:200]}"
    if program.status == "ok":
        how = _format_scores(program, ranking, 0)
        if parent and ranking.beats(program.metrics, parent.metrics):
            how += " (better)"
        elif parent and ranking.beats(parent.metrics, program.metrics):
            how += " (worse)"
        elif parent:
            how += " (no change)"
    change = _diff_programs(parent, program) if parent else program.code
    parts = (shorten(" ".join(program.idea.split()), room // 2), shorten(change.rstrip(), room), f"=> {how}")
    return "\n".join(filter(None, parts))


def describe_draft(draft: Program, parent: Program, ranking: Ranking) -> str:
    """Describe the full result of a draft's evaluation, beside its parent's scores."""
    if draft.status != "ok":
        return f"The draft failed:\n{draft.error}"
    new, old = _format_scores(draft, ranking, 40), _format_scores(parent, ranking, 0)
    scores = f"The draft scored {new}. The code to improve scored {old}."
    return "\n".join([scores, *(f"{name}: {text}" for name, text in draft.notes.items())])


def _format_scores(program: Program, ranking: Ranking, more: int) -> str:
    """Format the metrics that the ranking uses, and up to `more` others."""
    names = list(dict.fromkeys([*(objective.metric for objective in ranking.objectives), *program.metrics]))
    return ", ".join(f"{name} = {program.metrics[name]:.8g}" for name in names[: len(ranking.objectives) + more])


def _state_the_rule(project: Project) -> Iterator[str]:
    """Yield the sentences that say what a candidate may use, if the user's own script scores it."""
    boundary = project.sources.boundary
    is_users_script = project.scorer_file or any(each.path == project.command.script for each in project.scoring)
    if not (boundary and is_users_script and boundary.has_python_targets):
        return
    yield (
        "Only the code's answer counts: it gets copies of its arguments, must return real values and no NaN, "
        "cannot open the scorer's data files, and keeps nothing between timed calls."
    )
    shown = {word for each in project.scoring for word in re.findall(r"\w+", each.text)}
    names = {name.partition("::")[2] for name in boundary.withheld} & shown - project.hidden_names
    if names := names - {project.entry_point, *project.checks}:
        yield f"It may not use: {', '.join(sorted(names)[:_MOST_WITHHELD_NAMES])}."


def _write_closing(project: Project) -> str:
    """Return a last line that repeats the task. A small model pays most attention to the end of a prompt."""
    names = ", ".join(f"`{target.name or target.path}`" for target in project.targets)
    goals = " ".join(dict.fromkeys(target.goal for target in project.targets))
    return f"Now rewrite {names}. {shorten(goals, 300)}"


def format_editable_code(project: Project, program: Program) -> str:
    """Return the program's editable code, with each file in a fence."""
    return "\n".join(
        format_code_block(path, text) for path, text in render_editable_code(project, program).items()
    ).rstrip()


def render_editable_code(project: Project, program: Program) -> dict[str, str]:
    """Return the code that may change, by path. Evolve's decorators are left out, and a text file is shown whole."""
    files = project.sources.files
    paths = sorted(files, key=lambda path: -sum(each.share for each in project.profile if each.path == path))
    return {path: _render_editable_file(files[path], program) for path in paths}


def list_search_views(project: Project, program: Program) -> Iterator[dict[str, list[tuple[str, bool]]]]:
    """Yield the versions of the files that a SEARCH block may quote, likeliest first.

    They are the code that the model saw, then the whole files without Evolve's decorators, then the files with them.
    """
    yield {path: [(text, True)] for path, text in render_editable_code(project, program).items()}
    files = project.sources.files
    unmarked = dict(program.targets)
    for target in project.targets:
        if target.kind != "text":
            unmarked[target.id] = remove_marks(unmarked[target.id], files[target.path].spellings)
    for version in (replace(program, targets=unmarked), program):
        yield {path: file.segments(version) for path, file in files.items()}


def _render_editable_file(file: TargetFile, program: Program) -> str:
    """Return one file's helpers and targets. An indented target gets a header line, so that the text parses."""
    parts = list(program.helpers.get(file.path, ()))
    for target in file.targets:
        text, span = program.targets[target.id], file.spans[target]
        if target.kind == "text":
            parts.append(
                file.document.lines[span.start - 1] + text + file.document.lines[span.end] if target.name else text
            )
            continue
        owner = target.name.rpartition(".")[0]
        opening = f"class {owner.rpartition('.')[2]}:\n" if file.is_class(owner) else "if True:\n"
        header = opening if indentation(text) else ""
        parts.append(header + remove_marks(text, file.spellings))
    return "\n".join(parts)


def _format_context(project: Project, scale: float) -> Iterator[str]:
    """Yield a command with its benchmark's files and its profile, and then the other scoring code, hot code first."""
    if project.shell_command:
        yield f"The code is scored by the command `{project.shell_command}`."
    whole = [each for each in project.scoring if each.is_whole_file]
    room = int(_WHOLE_FILES * scale)
    for each in whole:
        if room > 200:
            text = shorten(each.text, room // 2 if len(whole) > 1 else room)
            room -= len(text)
            yield format_code_block(each.path, text)
    if project.profile and scale > 0.2:
        yield "Where the original spends its time:"
        for hot in project.profile:
            yield f"{hot.share:4.0%} {hot.name} ({hot.path}:{hot.line}), {format_count(hot.calls, 'call')}"
        yield ""

    def share_of(excerpt: Excerpt) -> float:
        lines = range(excerpt.line + 1, excerpt.line + 1 + excerpt.text.count("\n"))
        return sum(hot.share for hot in project.profile if hot.path == excerpt.path and hot.line in lines)

    parts = sorted((each for each in project.scoring if not each.is_whole_file), key=share_of, reverse=True)
    yield from _format_scoring_code(parts, scale, keeps_order=bool(project.profile))


def _format_scoring_code(excerpts: Iterable[Excerpt], scale: float, *, keeps_order: bool) -> list[str]:
    """Return as many excerpts of the scoring code as fit, in one fence for each file.

    With `keeps_order`, the files come in the order of their first excerpts.
    """
    room, chosen = int(_SCORING * scale), []
    for excerpt in excerpts:
        text = shorten(excerpt.text, int(_ONE_EXCERPT * scale))
        if 0 < len(text) <= room:
            room -= len(text)
            if text.count("\n") > 1:
                text += "\n"
            chosen.append((excerpt.path, excerpt.line, text))
    paths = [path for path, _, _ in (chosen if keeps_order else sorted(chosen))]
    by_path = groupby(sorted(chosen, key=lambda item: (paths.index(item[0]), item)), key=lambda item: item[0])
    return [format_code_block(path, "".join(text for _, _, text in items)) for path, items in by_path]


def _diff_programs(parent: Program, child: Program) -> str:
    """Return the lines that a child adds and removes, or nothing if it has no code."""
    old, new = ("".join([*(h for texts in p.helpers.values() for h in texts), p.code]) for p in (parent, child))
    return _diff_lines(old, new) if child.targets else ""


@lru_cache(maxsize=128)
def _diff_lines(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.split("\n"), new.split("\n"), n=0, lineterm="")
    return "".join(f"{line}\n" for line in list(lines)[2:] if not line.startswith("@@"))
