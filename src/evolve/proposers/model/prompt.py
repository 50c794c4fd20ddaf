"""Builds the content of prompts. The parts that never change in a run come first, so providers can cache them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from evolve.proposers.base import ProposalRequest
from evolve.proposers.llm.reply import Message
from evolve.proposers.model.context import format_context
from evolve.proposers.model.editable import format_editable_code
from evolve.proposers.model.feedback import Summaries, format_feedback
from evolve.proposers.model.steps import Step
from evolve.ranking import Ranking
from evolve.source.project import Project, is_generated
from evolve.text import format_count, shorten

if TYPE_CHECKING:
    from evolve.proposers.llm.signatures import Form

_CONTEXT_SHARE = 0.7
"""The most of a prompt that the context may take. It does not depend on the parent, so that it can be cached."""
_FORM_CHARACTERS = 1_200
"""What the instructions and the form of the answer take, at most."""
_BRIEF_CONTEXT, _BRIEF_FEEDBACK = 6_000, 1_500
"""The characters that a small model can use. It loses the task among more."""
_MOST_WITHHELD_NAMES = 40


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

    @cached_property
    def _summaries(self) -> Summaries:
        return {}

    def validate(self) -> None:
        """Raise `InvalidConfigError` if one of the user's signatures is invalid. Call it before anything is spent."""
        assert self._signatures

    def build_messages(
        self,
        request: ProposalRequest,
        step: Step,
        form: "Form",
        lessons: Sequence[str],
        scale: float,
        *,
        is_brief: bool,
    ) -> list[Message]:
        """Build the prompt for a step. As `scale` falls from 1 to 0, all but the goal and the code is cut away.

        A brief prompt is for a small model. It says less, and asks for no reasoning.
        """
        from evolve.proposers.llm.signatures import format_step_messages

        is_brief = is_brief or scale == 0
        closing = [step.direction]
        if is_brief and form == "whole":
            closing.append(_repeat_task(request.project))
        elif not is_brief:
            closing.append(_describe_budget(request))
        inputs = self.build_inputs(request, step, lessons, scale, is_brief=is_brief)
        return format_step_messages(self._signatures, step.kind, form, closing, is_brief=is_brief, **inputs)

    def build_inputs(
        self, request: ProposalRequest, step: Step, lessons: Sequence[str], scale: float, *, is_brief: bool = False
    ) -> dict[str, str]:
        """Build the text of each input field of `CodeImprover`."""
        project = request.project
        goal = self.describe_goal(project)
        code = format_editable_code(project, step.partner if step.kind == "repair" and step.partner else request.parent)
        room = max(0, int((self.longest - len(goal) - _FORM_CHARACTERS) * scale))
        for_context = int(room * _CONTEXT_SHARE)
        if is_brief:
            for_context = min(for_context, _BRIEF_CONTEXT + sum(map(len, self.context_files.values())))
        context = format_context(project, self.context_files, for_context)
        for_feedback = max(int(scale > 0), room - len(context) - int(len(code) * scale))
        feedback = format_feedback(
            request, step, lessons, min(for_feedback, _BRIEF_FEEDBACK) if is_brief else for_feedback, self._summaries
        )
        return {"goal": goal, "context": context, "code": code, "feedback": feedback}

    def describe_goal(self, project: Project) -> str:
        """Describe the targets' goals, the ranking, the judges' rubrics and the user's instructions."""
        goals = {target.name or target.path: target.goal for target in project.targets if target.goal}
        alike = len(set(goals.values())) <= 1
        lines = list(dict.fromkeys(goal if alike else f"{name}: {goal}" for name, goal in goals.items()))
        aim = self.ranking.describe()
        lines.append(f"{aim[0].upper()}{aim[1:]}.")
        lines += [f'A judge scores "{name}" from 0 to 10: {rubric}' for name, rubric in self.rubrics.items()]
        return "\n".join([*lines, *_state_the_rule(project), self.instructions]).strip()


def _state_the_rule(project: Project) -> Iterator[str]:
    """Yield the sentences that say what a candidate may use, if the user's own script scores it."""
    boundary = project.sources.boundary
    shows_script = any(each.path == project.command.script for each in project.scoring)
    is_users_script = project.scorer_file or shows_script or (project.hide and not is_generated(project.command.script))
    if not (boundary and is_users_script and boundary.has_python_targets):
        return
    yield (
        "Only the code's answer counts: it gets copies of its arguments, must return real values and no NaN, "
        "cannot open the scorer's data files, and keeps nothing between timed calls."
    )
    shown = _list_words(tuple(each.text for each in project.scoring))
    names = {name.partition("::")[2] for name in boundary.withheld} & shown - project.hidden_names
    if names := names - {project.entry_point, *project.checks}:
        yield f"It may not use: {', '.join(sorted(names)[:_MOST_WITHHELD_NAMES])}."


@lru_cache(maxsize=8)
def _list_words(texts: tuple[str, ...]) -> set[str]:
    return {word for text in texts for word in re.findall(r"\w+", text)}


def _repeat_task(project: Project) -> str:
    """Return a last line that repeats the task. A small model pays most attention to the end of a prompt."""
    names = ", ".join(f"`{target.name or target.path}`" for target in project.targets)
    goals = " ".join(dict.fromkeys(target.goal for target in project.targets))
    return f"Now rewrite {names}. {shorten(goals, 300)}"


def _describe_budget(request: ProposalRequest) -> str:
    """Say how many attempts are left, since a bold one is worth more while there is time to refine it."""
    if request.proposals_left is None:
        return ""
    if request.proposals_left == 0:
        return "This is the last attempt of the search."
    return f"The search has {format_count(request.proposals_left, 'attempt')} left after this one, and keeps the best."
