"""What the model is told. The parts that stay the same for a whole run come first, so providers can cache them."""

import difflib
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
from evolve.source.definition import without_marks
from evolve.source.project import Excerpt, Project
from evolve.source.syntax import indentation
from evolve.source.target_file import TargetFile
from evolve.text import fenced, last_line, shortened

if TYPE_CHECKING:
    from evolve.proposers.llm.signatures import Form

# Characters for each part that may be cut, at a scale of 1.
_CONTEXT_FILES, _SCORING, _ONE_EXCERPT, _NOTES, _ONE_FAILURE, _OTHERS = 200_000, 12_000, 4_000, 4_000, 1_200, 4_000
_ONE_ATTEMPT, _PARTNER, _LESSONS = 400, 20_000, 2_000


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """What every prompt of a run holds."""

    ranking: Ranking
    instructions: str = ""
    context_files: Mapping[str, str] = field(default_factory=dict)
    rubrics: Mapping[str, str] = field(default_factory=dict)
    prompts: Mapping[str, object] = field(default_factory=dict)
    """The user's own signatures or instructions, by kind of step."""
    longest: int = 256_000
    """In characters."""

    @cached_property
    def _signatures(self) -> dict[str, Any]:
        from evolve.proposers.llm.signatures import signatures_with

        return signatures_with(self.prompts)

    def prepare(self) -> None:
        """Find what is wrong with the user's signatures before anything is spent."""
        assert self._signatures

    def messages(
        self, request: ProposalRequest, step: Step, form: "Form", lessons: Sequence[str], scale: float
    ) -> list[Message]:
        """As `scale` falls from 1 to 0, all but the goal and the code shrinks away."""
        from evolve.proposers.llm.signatures import step_messages

        closing = _closing(request.project) if form == "whole" else ""
        return step_messages(self._signatures, step.kind, form, closing, **self.inputs(request, step, lessons, scale))

    def inputs(self, request: ProposalRequest, step: Step, lessons: Sequence[str], scale: float) -> dict[str, str]:
        project = request.project
        each_file = int(_CONTEXT_FILES * scale**2 / (len(self.context_files) or 1))
        files = [fenced(path, shortened(text, each_file)) for path, text in self.context_files.items() if each_file]
        learned = shortened("".join(f"\n- {lesson}" for lesson in lessons), int(_LESSONS * scale))
        return {
            "goal": self.goal(project),
            "context": "\n".join([*_scoring(project.scoring, scale), *files]).rstrip(),
            "code": shown_code(project, step.partner if step.kind == "repair" and step.partner else request.parent),
            "feedback": "\n\n".join([*self.feedback(request, step, scale), *[f"Lessons:{learned}"] * bool(learned)]),
        }

    def goal(self, project: Project) -> str:
        goals = {target.name or target.path: target.goal for target in project.targets if target.goal}
        alike = len(set(goals.values())) <= 1
        lines = list(dict.fromkeys(goal if alike else f"{name}: {goal}" for name, goal in goals.items()))
        aim = self.ranking.describe()
        lines.append(f"{aim[0].upper()}{aim[1:]}.")
        lines += [f'A judge scores "{name}" from 0 to 10: {rubric}' for name, rubric in self.rubrics.items()]
        return "\n".join([*lines, self.instructions]).strip()

    def feedback(self, request: ProposalRequest, step: Step, scale: float) -> Iterator[str]:
        parent, room = request.parent, int(_ONE_FAILURE * scale)
        each_note = int(_NOTES * scale / (len(parent.notes) or 1))
        notes = [f"{name}: {shortened(text, each_note)}" for name, text in parent.notes.items() if each_note > 20]
        scores = "\n".join([self._scores(parent, scale), *notes])
        if step.kind == "repair" and step.partner:
            yield f"The code failed:\n{shortened(step.partner.error or '', max(200, 3 * room))}"
            yield f"It was made by this change:\n{shortened(_change(parent, step.partner), room)}".rstrip()
            yield f"Before that change, it scored: {scores}"
            return
        yield f"The code scored: {scores}"
        for attempt in request.attempts if scale > 0.2 else ():
            yield f"Already tried on this code:\n{outcome_of(attempt, parent, self.ranking, int(_ONE_ATTEMPT * scale))}"
        for failure in request.failures if room > 100 else ():
            if failure.status == "duplicate":
                yield "An attempt only repeated code that was already tried. Try something else."
            else:
                change = shortened(_change(parent, failure), room)
                yield f"An attempt that failed:\n{change}{shortened(failure.error or '', room)}".rstrip()
        yield from self._others(request, step, scale)

    def _others(self, request: ProposalRequest, step: Step, scale: float) -> Iterator[str]:
        others, room = ((step.partner,), _PARTNER * scale) if step.partner else (request.others, _OTHERS * scale)
        original = next((program for program in (request.parent, *others) if not program.parents), None)
        described = {attempt.id for attempt in request.attempts if scale > 0.2 and not step.partner}
        for other in (other for other in others if other.id not in described):
            if original and self.ranking.beats(original.metrics, other.metrics):
                break
            code = "".join(editable(request.project, other).values())
            if (room := room - len(code)) > 0:
                yield f"Another version scored {self._scores(other, 0)}:\n{fenced('', code)}".rstrip()

    def _scores(self, program: Program, scale: float) -> str:
        return _scores(program, self.ranking, int(40 * scale))


def outcome_of(program: Program, parent: Program | None, ranking: Ranking, room: int) -> str:
    """An attempt and how it went, in a few lines."""
    how = f"{program.status}: {last_line(program.error or '')[:200]}"
    if program.status == "ok":
        how = _scores(program, ranking, 0)
        if parent:
            is_better, is_worse = (
                ranking.beats(a.metrics, b.metrics) for a, b in ((program, parent), (parent, program))
            )
            how += " (better)" if is_better else " (worse)" if is_worse else " (no change)"
    change = _change(parent, program) if parent else program.code
    parts = (shortened(" ".join(program.idea.split()), room // 2), shortened(change.rstrip(), room), f"=> {how}")
    return "\n".join(filter(None, parts))


def trial_of(draft: Program, parent: Program, ranking: Ranking) -> str:
    """How a draft fared, in full."""
    if draft.status != "ok":
        return f"The draft failed:\n{draft.error}"
    scores = (
        f"The draft scored {_scores(draft, ranking, 40)}. The code to improve scored {_scores(parent, ranking, 0)}."
    )
    return "\n".join([scores, *(f"{name}: {text}" for name, text in draft.notes.items())])


def _scores(program: Program, ranking: Ranking, more: int) -> str:
    names = list(dict.fromkeys([*(objective.metric for objective in ranking.objectives), *program.metrics]))
    return ", ".join(f"{name} = {program.metrics[name]:.8g}" for name in names[: len(ranking.objectives) + more])


def _closing(project: Project) -> str:
    """It comes last, where a small model heeds it most."""
    names = ", ".join(f"`{target.name or target.path}`" for target in project.targets)
    goals = " ".join(dict.fromkeys(target.goal for target in project.targets))
    return f"Now rewrite {names}. {shortened(goals, 300)}"


def shown_code(project: Project, program: Program) -> str:
    return "\n".join(fenced(path, text) for path, text in editable(project, program).items()).rstrip()


def editable(project: Project, program: Program) -> dict[str, str]:
    """What may change of each file. Evolve's decorators are left out, and a text file is shown whole."""
    return {path: _editable(file, program) for path, file in project.sources.files.items()}


def views(project: Project, program: Program) -> Iterator[dict[str, list[tuple[str, bool]]]]:
    """What a SEARCH may be quoting, likeliest first: what the model saw, then the files without and with the marks."""
    yield {path: [(text, True)] for path, text in editable(project, program).items()}
    files, unmarked = project.sources.files, dict(program.targets)
    for target in project.targets:
        if target.kind != "text":
            unmarked[target.id] = without_marks(unmarked[target.id], files[target.path].spellings)
    for version in (replace(program, targets=unmarked), program):
        yield {path: file.segments(version) for path, file in files.items()}


def _editable(file: TargetFile, program: Program) -> str:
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
        parts.append(header + without_marks(text, file.spellings))
    return "\n".join(parts)


def _scoring(excerpts: Iterable[Excerpt], scale: float) -> list[str]:
    room, chosen = int(_SCORING * scale), []
    for excerpt in excerpts:
        text = shortened(excerpt.text, int(_ONE_EXCERPT * scale))
        if 0 < len(text) <= room:
            room -= len(text)
            chosen.append((excerpt.path, excerpt.line, text))
    by_path = groupby(sorted(chosen), key=lambda item: item[0])
    return [
        fenced(path, "".join(text + "\n" * (text.count("\n") > 1) for _, _, text in items)) for path, items in by_path
    ]


def _change(parent: Program, child: Program) -> str:
    old, new = ("".join([*(h for texts in p.helpers.values() for h in texts), p.code]) for p in (parent, child))
    return _changed_lines(old, new) if child.targets else ""


@lru_cache(maxsize=128)
def _changed_lines(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.split("\n"), new.split("\n"), n=0, lineterm="")
    return "".join(f"{line}\n" for line in list(lines)[2:] if not line.startswith("@@"))
