"""Scores a prompt by how many examples the model gets right with it.

The requests are the coordinator's, so they are budgeted and stored like any other, and no key is near a sandbox.
"""

import ast
import asyncio
from dataclasses import replace
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.database.charges import SETTINGS, describe
from evolve.errors import InvalidConfigError, RejectedError
from evolve.events import EXAMPLE, HELD_OUT_EXAMPLE, Context
from evolve.program import Evaluation, Program, Target
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.proposers.llm.reply import Message, read, transcript
from evolve.proposers.llm.router import Purpose
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.prompt.examples import Example, inputs_in, read_examples
from evolve.scorers.prompt.text import Placeholders, text_of
from evolve.source.project import Project
from evolve.source.syntax import parse

_USUAL_FILES = ("examples.jsonl", "examples.json", "examples.csv")
_MISTAKES_SHOWN = 6


def require_a_model(config: EvolveConfig) -> None:
    if config.proposer == "builtin":
        raise InvalidConfigError("The built-in proposer cannot rewrite a prompt. Choose another `proposer`.")
    find_endpoints(config, required=True, or_builtin=False)


def examples_file(terms: OptimizeSpec, project: Project) -> Path:
    snapshot = project.snapshot
    path = terms.optimize_request.examples or next((name for name in _USUAL_FILES if name in snapshot.hashes), "")
    if not path:
        raise InvalidConfigError(
            "A prompt is scored against examples. Name their file with --examples, or add examples.jsonl."
        )
    return snapshot.root / path


def examples_of(terms: OptimizeSpec, project: Project) -> tuple[list[Example], list[Example]]:
    return read_examples(examples_file(terms, project), _placeholders_of(terms, project).names)


def _placeholders_of(terms: OptimizeSpec, project: Project) -> Placeholders:
    text = _text(project.targets[0], project.sources.original("")) or ""
    return Placeholders(text, inputs_in(examples_file(terms, project)))


def _text(target: Target, program: Program) -> str | None:
    return program.code if target.kind == "text" else text_of(parse(program.targets[target.id]).body[0])


def _calls(target: Target, program: Program) -> set[str]:
    """The functions that a constant's text goes through, such as `textwrap.dedent`, but for a string's methods."""
    nodes = () if target.kind == "text" else ast.walk(parse(program.targets[target.id]))
    called = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    return {name for name in called if name.replace(".", "").isidentifier()}


class PromptScorer(Scorer):
    """The scorer of the `prompt` blueprint. It runs no job, since a prompt's text is read without running its file."""

    def __init__(self, terms: OptimizeSpec) -> None:
        self._terms = terms

    async def prepare(self, run_job: RunJob) -> None:
        """Read the examples, and find the original's placeholders."""
        project = self.setup.project
        self._target = project.targets[0]
        self._shown, self._held = examples_of(self._terms, project)
        self._placeholders = _placeholders_of(self._terms, project)
        self._calls = _calls(self._target, project.sources.original(""))

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Have the model answer each example with this prompt, and return the share that it gets right."""
        program, context, evaluation = request.program, request.context, Evaluation()
        text = _text(self._target, program)
        if text is None or _calls(self._target, program) - self._calls:  # The file is never run to show an import.
            return replace(evaluation, error="The prompt must be one plain string, in the form of the original.")
        if flaw := self._placeholders.flaw_of(text):
            return replace(evaluation, error=flaw)
        if context == "inspection":
            return replace(evaluation, metrics=program.metrics)
        examples = self._held if context == "holdout" else self._shown
        database = self.setup.database
        paid_for = (
            [each for each in database.exchanges(program.id) if each.kind == EXAMPLE] if context == "search" else []
        )
        known = {each.prompt: each.reply for each in paid_for}
        asks = [self._messages(text, each) for each in examples]
        if context == "search" and not program.parents:
            await self._require_budget(program, asks, known)
        answers = await asyncio.gather(*(self._answer(program, each, context, known) for each in asks))
        wrong = [pair for pair in zip(examples, answers, strict=True) if _plain(pair[1]) != _plain(pair[0].expected)]
        mistakes = "".join(
            f"\n- For {_given(example)!r:.300} it answered {answer!r:.200}, not {example.expected!r:.200}."
            for example, answer in wrong[:_MISTAKES_SHOWN]
        )
        notes = {"wrong answers": mistakes} if mistakes and context != "holdout" else {}
        return replace(evaluation, metrics={"accuracy": 1 - len(wrong) / len(examples)}, notes=notes)

    def report(self, winner: Program | None) -> ScorerReport:
        """Say how many examples there were."""
        return ScorerReport(
            checked=[f"The search saw {len(self._shown)} examples, and {len(self._held)} more were held out."]
        )

    def _messages(self, text: str, example: Example) -> list[Message]:
        if self._placeholders.names:
            return [Message("user", self._placeholders.filled(text, example.fields))]
        return [Message("system", text), Message("user", _given(example))]

    async def _require_budget(self, original: Program, asks: list[list[Message]], known: dict[str, str]) -> None:
        """A request of the middle length goes first, and the rest are taken to be like it."""
        started, charges = self.setup.database.started, self.setup.database.tally.charges
        if not started or started.part_of or not (started.limits.cost or started.limits.tokens):
            return
        await self._answer(original, sorted(asks, key=lambda each: len(each[-1].text))[len(asks) // 2], "search", known)
        requests, each = len(asks) + len(self._held), charges.total * (1 / max(1, charges.answers))
        if unit := self.setup.exceeded_by(each * (requests - len(known))):
            raise InvalidConfigError(
                f"`{SETTINGS[unit]}` is too low to score the original, whose {requests} examples take about "
                f"{describe(each * requests, unit)}. Each candidate takes about {describe(each * len(asks), unit)} "
                f"more.\nRaise it, or give fewer examples. Spent so far: {describe(charges.total, unit)}."
            )

    async def _answer(self, program: Program, messages: list[Message], context: Context, known: dict[str, str]) -> str:
        assert self.setup.ask
        purpose = Purpose(kind=HELD_OUT_EXAMPLE if context == "holdout" else EXAMPLE, program=program.id)
        try:
            if (prompt := transcript(messages)) not in known:
                known[prompt] = (await self.setup.ask(messages, purpose)).text
            return read(known[prompt]).bare.strip()
        except RejectedError:
            return ""


def _given(example: Example) -> str:
    return " | ".join(example.fields.values())


def _plain(answer: str) -> str:
    """Case, spacing, and quotes or a full stop around an answer do not make it wrong."""
    return " ".join(answer.casefold().split()).lstrip("\"'`* ").rstrip("\"'`*. ")
