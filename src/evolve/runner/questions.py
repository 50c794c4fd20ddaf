"""Has the model answer a question from a run's records. The model is shown nothing of the holdout."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from weakref import WeakValueDictionary

from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase
from evolve.database.charges import Charge
from evolve.database.log import CONVERSATION, Log, add_notes, charge_question, read_notes
from evolve.database.summary import load_summary
from evolve.errors import BudgetSpentError, DSPyError, MissingAPIKeyError, NotLiveError, RejectedError
from evolve.events import Answered, Event, Limits, Requested, Unanswered
from evolve.masking import HIDDEN
from evolve.program import Program, Usage, number_of
from evolve.proposers.llm.endpoint import Endpoint, explain_model_setup, find_endpoints
from evolve.proposers.llm.reply import parse_reply
from evolve.proposers.llm.router import ModelRouter, Purpose
from evolve.proposers.model.feedback import describe_outcome
from evolve.runner.builders.masks import keys_mask
from evolve.runner.control import clean_guidance
from evolve.runner.history import StoredRun
from evolve.search.budget import Budget
from evolve.search.request_limiter import RequestLimiter
from evolve.serialization import from_plain, to_json
from evolve.text import CHARACTERS_IN_A_TOKEN, format_code_block, shorten

_MOST_PROGRAMS, _MOST_STEPS, _EARLIER = 5, 12, 3
_ONE_PROGRAM, _ONE_STEP, _LONGEST_ANSWER = 6000, 500, 8000
_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
"""Questions that draw on one budget go one at a time, since each may take all that is left."""


@dataclass(frozen=True, kw_only=True)
class QuestionAnswer:
    """A question about a run and the model's answer, as they are stored."""

    time: float
    by: str
    question: str
    answer: str
    model: str
    usage: Usage


async def answer(run: StoredRun, question: str, about: Sequence[int], config: EvolveConfig, by: str) -> QuestionAnswer:
    """Ask the model a question about a run, charge it to the run's budget, and store the answer.

    `about` holds the numbers of the programs that the asker is looking at.
    """
    started = run.summary.started
    has_a_cap = started.part_of or started.limits.cost is not None or started.limits.tokens is not None
    async with _locks.setdefault(started.part_of or run.log.run, asyncio.Lock()) if has_a_cap else nullcontext():
        return await _answer(run, question, about, config, by)


async def _answer(run: StoredRun, question: str, about: Sequence[int], config: EvolveConfig, by: str) -> QuestionAnswer:
    """Do the work of `answer`, once no other question is using the same budget."""
    question = clean_guidance(question, config, "question")
    endpoint = _choose_endpoint(run, config)
    records = await asyncio.to_thread(lambda: "\n\n".join(_describe_run(run, question, about)))
    mask = keys_mask(config)
    database = ProgramDatabase()
    limiter = RequestLimiter(_make_budget(run, database), 1)
    models = ModelRouter([endpoint], database, limiter, mask=mask, patient=False)
    try:
        async with models:
            from evolve.proposers.llm.signatures import format_question_messages

            room = CHARACTERS_IN_A_TOKEN * config.max_prompt_tokens
            messages = format_question_messages(records=shorten(records, room), question=question)
            reply = await models.ask_first(messages, Purpose(kind="question", program="question"))
        said = mask(parse_reply(reply.text).bare.strip()[:_LONGEST_ANSWER])
    except RejectedError as error:
        raise DSPyError(str(error)) from error
    except BudgetSpentError as error:
        raise NotLiveError(
            f"A question is paid from the run's budget, and {error}\nResume the run with a larger budget to ask it."
        ) from error
    given = QuestionAnswer(
        time=time.time(), by=by, question=question, answer=said, model=endpoint.model, usage=reply.usage
    )
    await asyncio.to_thread(add_notes, run.log, CONVERSATION, given)
    return given


def _make_budget(run: StoredRun, database: ProgramDatabase) -> Budget:
    """Make the budget of one question. What `database` records is charged to the run, or to its plan's run."""
    log = Log(run.log.storage, run.summary.started.part_of or run.log.run)
    summary = load_summary(log) or run.summary
    charges = database.tally.charges
    charged = Usage()
    usage, limits = summary.result.usage, summary.started.limits
    budget = Budget(Limits(iterations=0, cost=limits.cost, tokens=limits.tokens), database)
    earlier = [from_plain(Usage, note["usage"]) for note in read_notes(run.log, CONVERSATION)]
    average = Charge.of(usage) * (1 / max(1, usage.requests))
    charges.largest_request = reduce(Charge.at_least, map(Charge.of, earlier), average)
    if limits.cost is not None and earlier and earlier[-1].cost_usd is None and not charges.largest_request.cost:
        raise NotLiveError(
            "A question is paid from the run's `max_cost`, and no price is known or reported for its model.\n"
            "Resume the run with `--max-cost none` to ask it."
        )

    def spent() -> Charge:
        now = load_summary(log) or summary
        return Charge.of(now.result.usage - charged) + now.reserved

    def charge(event: Event) -> None:
        nonlocal charged
        if isinstance(event, Requested | Answered | Unanswered):
            now = event.estimate if isinstance(event, Requested) else event.usage or charged
            if now.cost_usd is None:  # One question of unknown cost must not make the run's cost unknown.
                cost = charges.largest_request.cost
                now = replace(now, cost_usd=cost, estimated=1 if cost else now.estimated)
            charge_question(log, now - charged)
            charged = now

    budget.cap.spent_elsewhere = spent
    database.subscribe(charge)
    return budget


def _choose_endpoint(run: StoredRun, config: EvolveConfig) -> Endpoint:
    """Return the model to ask. For a run of this project it is the run's own, as it would be for `--resume`."""
    used = run.summary.started.settings
    names = config.model_fields_set & {"model", "models", "api_base"}
    if run.is_ours and used.get("models") and not config.models and names != {"model", "api_base"}:
        address = used.get("api_base") if HIDDEN not in (used.get("api_base") or "") else None
        config = config.model_copy(update={"model": used["models"][0], "api_base": config.api_base or address})
    if not (found := find_endpoints(config, required=False)):
        raise MissingAPIKeyError(f"A question needs a model. {explain_model_setup(config)} Then serve again.")
    return found[0]


def _describe_run(run: StoredRun, question: str, about: Sequence[int]) -> Iterator[str]:
    """Yield the paragraphs that tell the model about the run, the most important first."""
    started, result, overview = run.summary.started, run.summary.result, run.overview()
    goals = " ".join(dict.fromkeys(target.goal for target in started.targets))
    yield f"Goal: {shorten(goals, 2000)}\nThe search is to {started.ranking.describe()}."
    yield f"The run's state is `{run.account.state}`. {run.account.why}".strip()
    yield f"Candidates: {to_json(result.counts)}. Program 0 is the original."
    best = number_of(result.best.id)
    if result.improved:
        yield f"Program {best} is the winner. Its gain held in fresh runs: {to_json(result.gain)}"
    else:
        yield f"Program {best} leads so far." if result.status == "running" else "No gain was confirmed."
    named = [int(number) for number in re.findall(r"(?:#|\bprograms? )(\d{1,9})\b", question, re.IGNORECASE)]
    for number in list(dict.fromkeys([*about, *named, best, 0]))[:_MOST_PROGRAMS]:
        if program := run.read_index().get(f"{result.run}.{number}"):
            yield _describe_program(run, program, is_viewed=number in about)
    for number in overview["line"][1:][-_MOST_STEPS:]:
        program = run.program(str(number))
        step = describe_outcome(program, run.program(program.parents[0]), started.ranking, _ONE_STEP)
        yield f"On the best program's line of descent, program {number}:\n{step}"
    for failure in overview["failures"][:5]:
        yield f"{failure['count']} candidates were `{failure['status']}`: {failure['cause']}"
    yield from (f"A lesson of the run: {lesson}" for lesson in result.lessons)
    for earlier in read_notes(run.log, CONVERSATION)[-_EARLIER:]:
        yield f"Asked before: {shorten(earlier['question'], 500)}\nAnswered: {shorten(earlier['answer'], 1000)}"


def _describe_program(run: StoredRun, program: Program, *, is_viewed: bool) -> str:
    parents = " and ".join(str(number_of(id)) for id in program.parents)
    searched = (event for event in run.read_index().evaluations(program.id) if event.context == "search")
    facts = {
        "Parent": parents,
        "Status": program.status,
        "Idea": program.idea,
        "Metrics": to_json({**program.metrics, **program.notes}),
        "Error": program.error,
        "Output": next((event.evaluation.output for event in searched), ""),
    }
    viewed = ", which the asker is looking at" if is_viewed else ""
    lines = [f"Program {number_of(program.id)}{viewed}"]
    lines += [f"{name}: {shorten(text, 1500)}" for name, text in facts.items() if text]
    code = "".join(text for texts in program.helpers.values() for text in texts) + program.code
    return "\n".join([*lines, format_code_block("", shorten(code, _ONE_PROGRAM))])
