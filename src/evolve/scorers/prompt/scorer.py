"""Scores a prompt by how many examples the model gets right with it.

The coordinator makes the requests, so they are budgeted and stored like any other, and no key reaches a sandbox.
"""

import ast
import asyncio
from dataclasses import replace
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.database.charges import SETTINGS, format_charge
from evolve.errors import InvalidConfigError, RejectedError
from evolve.events import EXAMPLE, HELD_OUT_EXAMPLE, Context
from evolve.program import Evaluation, Program, Target
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.proposers.llm.reply import Message, format_transcript, parse_reply
from evolve.proposers.llm.router import Purpose
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.prompt.examples import Example, read_examples, read_input_names
from evolve.scorers.prompt.text import PromptPlaceholders, text_of
from evolve.source.project import Project
from evolve.source.syntax import parse
from evolve.text import shorten

_USUAL_FILES = ("examples.jsonl", "examples.json", "examples.csv")
_MISTAKES_SHOWN = 6


class PromptScorer(Scorer):
    """The scorer of the `prompt` blueprint. It runs no job, since a prompt's text is read without running its file."""

    def __init__(self, spec: OptimizeSpec) -> None:
        self._spec = spec

    @property
    def may_be_timed(self) -> bool:
        """A prompt is scored by its answers."""
        return False

    async def prepare(self, run_job: RunJob) -> None:
        """Read the examples, and find the original's placeholders."""
        project = self.setup.project
        self._target = project.targets[0]
        self._search_examples, self._held_out_examples = examples_of(self._spec, project)
        self._placeholders = _placeholders_of(self._spec, project)
        self._original_calls = _find_calls(self._target, project.sources.original(""))

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Have the model answer each example with this prompt, and return the share that it gets right."""
        program, context = request.program, request.context
        evaluation = Evaluation()
        text = _get_prompt_text(self._target, program)
        # A new call is refused since it may lack its import, and the file is never run to find that out.
        if text is None or _find_calls(self._target, program) - self._original_calls:
            return replace(evaluation, error="The prompt must be one plain string, in the form of the original.")
        if flaw := self._placeholders.find_flaw(text):
            return replace(evaluation, error=flaw)
        if context == "inspection":
            return replace(evaluation, metrics=program.metrics)
        examples = self._held_out_examples if context == "holdout" else self._search_examples
        database = self.setup.database
        stored = (
            [each for each in database.exchanges(program.id) if each.kind == EXAMPLE] if context == "search" else []
        )
        known = {each.prompt: each.reply for each in stored}
        prompts = [self._build_messages(text, each) for each in examples]
        if context == "search" and not program.parents:
            await self._require_budget(program, prompts, known)
        answers = await asyncio.gather(*(self._get_answer(program, each, context, known) for each in prompts))
        wrong = [
            pair
            for pair in zip(examples, answers, strict=True)
            if _normalize_answer(pair[1]) != _normalize_answer(pair[0].expected)
        ]
        mistakes = "".join(
            f"\n- For {shorten(_format_input(example), 300)!r} it answered {shorten(answer, 200)!r}, "
            f"not {shorten(example.expected, 200)!r}."
            for example, answer in wrong[:_MISTAKES_SHOWN]
        )
        notes = {"wrong answers": mistakes} if mistakes and context != "holdout" else {}
        missed = [example for example, _ in wrong]
        scores = {_name_example(each): float(each not in missed) for each in examples if context != "holdout"}
        metrics = {"accuracy": 1 - len(wrong) / len(examples)}
        return replace(evaluation, metrics=metrics, notes=notes, example_scores=scores)

    def report(self, winner: Program | None) -> ScorerReport:
        """Say how many examples there were."""
        searched, held_out = len(self._search_examples), len(self._held_out_examples)
        return ScorerReport(checked=[f"The search saw {searched} examples, and {held_out} more were held out."])

    def _build_messages(self, text: str, example: Example) -> list[Message]:
        if self._placeholders.names:
            return [Message("user", self._placeholders.fill(text, example.fields))]
        return [Message("system", text), Message("user", _format_input(example))]

    async def _require_budget(self, original: Program, prompts: list[list[Message]], known: dict[str, str]) -> None:
        """Raise `InvalidConfigError` if the budget is too small to score the original on all the examples.

        One request of median length is sent, and the rest are assumed to cost the same.
        """
        started, charges = self.setup.database.started, self.setup.database.tally.charges
        if not started or started.part_of or not (started.limits.cost or started.limits.tokens):
            return
        await self._get_answer(
            original,
            sorted(prompts, key=lambda each: len(each[-1].text))[len(prompts) // 2],
            "search",
            known,
        )
        requests, each = (
            len(prompts) + len(self._held_out_examples),
            charges.total * (1 / max(1, charges.answers)),
        )
        if unit := self.setup.exceeded_by(each * (requests - len(known))):
            raise InvalidConfigError(
                f"`{SETTINGS[unit]}` is too low to score the original, whose {requests} examples take about "
                f"{format_charge(each * requests, unit)}. Each candidate takes about "
                f"{format_charge(each * len(prompts), unit)} "
                f"more.\nRaise it, or give fewer examples. Spent so far: {format_charge(charges.total, unit)}."
            )

    async def _get_answer(
        self, program: Program, messages: list[Message], context: Context, known: dict[str, str]
    ) -> str:
        """Return the model's answer, from `known` if it is there. A rejected request gives an empty answer."""
        assert self.setup.ask
        purpose = Purpose(kind=HELD_OUT_EXAMPLE if context == "holdout" else EXAMPLE, program=program.id)
        try:
            if (prompt := format_transcript(messages)) not in known:
                known[prompt] = (await self.setup.ask(messages, purpose)).text
            return parse_reply(known[prompt]).bare.strip()
        except RejectedError:
            return ""


def require_model(config: EvolveConfig) -> None:
    """Raise `InvalidConfigError` unless a model is configured and the proposer can rewrite a prompt."""
    if config.proposer == "builtin":
        raise InvalidConfigError("The built-in proposer cannot rewrite a prompt. Choose another `proposer`.")
    find_endpoints(config, required=True, or_builtin=False)


def find_examples_file(spec: OptimizeSpec, project: Project) -> Path:
    """Return the path of the examples file. Raises `InvalidConfigError` if none is named or found."""
    snapshot = project.snapshot
    path = spec.optimize_request.examples or next((name for name in _USUAL_FILES if name in snapshot.hashes), "")
    if not path:
        raise InvalidConfigError(
            "A prompt is scored against examples. Name their file with --examples, or add examples.jsonl."
        )
    return snapshot.root / path


def examples_of(spec: OptimizeSpec, project: Project) -> tuple[list[Example], list[Example]]:
    """Return the examples for the search, and those that are held out."""
    return read_examples(find_examples_file(spec, project), _placeholders_of(spec, project).names)


def _placeholders_of(spec: OptimizeSpec, project: Project) -> PromptPlaceholders:
    text = _get_prompt_text(project.targets[0], project.sources.original("")) or ""
    return PromptPlaceholders(text, read_input_names(find_examples_file(spec, project)))


def _get_prompt_text(target: Target, program: Program) -> str | None:
    """Return the program's prompt, or `None` if it is not a plain string."""
    return program.code if target.kind == "text" else text_of(parse(program.targets[target.id]).body[0])


def _find_calls(target: Target, program: Program) -> set[str]:
    """Return the functions that a constant's text is passed through, such as `textwrap.dedent`, without its methods."""
    nodes = () if target.kind == "text" else ast.walk(parse(program.targets[target.id]))
    called = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    return {name for name in called if name.replace(".", "").isidentifier()}


def _format_input(example: Example) -> str:
    return " | ".join(example.fields.values())


def _name_example(example: Example) -> str:
    return f"{shorten(_format_input(example), 300)!r}, which expects {shorten(example.expected, 100)!r}"


def _normalize_answer(answer: str) -> str:
    """Remove what does not make an answer wrong: case, spacing, and quotes or a full stop around it."""
    return " ".join(answer.casefold().split()).lstrip("\"'`* ").rstrip("\"'`*. ")
