import asyncio
import itertools
import random
import threading
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from people import SCRIPT, eventually
from scripted import HANG_UP, Refusal, Stream, answer, chunk, edit, prompt_of
from simulated import spend_all

from evolve.cli.summary import describe_usage
from evolve.config import EvolveConfig
from evolve.database import ProgramDatabase
from evolve.errors import EvolutionError, InvalidConfigError, NotLiveError
from evolve.events import Answered
from evolve.program import Usage
from evolve.proposers.llm.endpoint import Endpoint
from evolve.runner import questions
from evolve.runner.history import History


def endless(model):
    model.script(lambda n, _: answer(100 + n))


@given(st.integers(1, 16), st.integers(1, 500), st.integers(0, 1000))
def test_a_budget_is_used_to_within_one_request_and_passed_only_by_a_reply_larger_than_all_before(
    concurrency, budget, seed
):
    rng = random.Random(seed)
    spent = asyncio.run(spend_all(budget, concurrency, lambda: rng.randint(2, 2 + seed % 2), rng))
    assert budget - max(spent) < sum(spent) <= budget + max(spent) - max(spent[:-1], default=0)


@pytest.mark.parametrize(
    "settings, reason, requests",
    [
        ({"max_cost": "$0.02"}, "cost", 10),
        ({"max_total_tokens": 200}, "tokens", 6),
        ({"max_evaluations": 6}, "evaluations", 5),
        ({"patience": 4, "iterations": 99, "concurrency": 1}, "patience", 4),
    ],
)
def test_a_budget_stops_the_run_and_every_reply_is_scored(user, model, settings, reason, requests):
    endless(model)
    result = user.run(**{"iterations": None, **settings})
    assert (result.stop_reason, len(model.requests), result.counts.ok) == (reason, requests, requests)


def test_the_run_stops_at_the_target(user, model):
    model.script(answer(3), answer(6), answer(7))
    result = user.run(9, target_score=-1, concurrency=1)
    assert (result.stop_reason, result.best.metrics, len(model.requests)) == ("target", {"fitness": -1}, 2)


def test_a_silent_server_does_not_outlast_the_time(user, model):
    released = threading.Event()
    model.script(lambda *_: released.wait() and "")
    try:
        result = user.run(None, max_time="2s")
        assert result.stop_reason == "time" and result.usage.requests >= len(model.requests)
    finally:
        released.set()


@pytest.mark.usefixtures("no_waiting")
def test_aiders_requests_and_failed_ones_count(user, model):
    model.script(Refusal(500), "Go up.", edit("    return 1", "    return 7"))
    result = user.run(None, max_total_tokens=60, edit_mode="aider")
    assert (result.usage.requests, result.counts.ok, result.stop_reason) == (3, 1, "tokens")


def test_what_evaluations_spend_counts_and_the_verdicts_are_inside_the_cap(user, model):
    user.write(SCRIPT.replace("answer())}", 'answer()), "cost_usd": 0.25}'))
    model.script(lambda n, _: answer(7 if n == 0 else 100 + n))
    result = user.run(None, max_cost=4)
    assert result.stop_reason == "cost" and result.improved and 3.5 < result.usage.cost_usd <= 4


def test_a_cap_with_no_room_for_the_verdict_says_so_and_buys_no_proposal(user, model):
    user.write(SCRIPT.replace("answer())}", 'answer()), "cost_usd": 0.25}'))
    result = user.run(None, max_cost=1)
    assert not model.requests and "$1.7500 is kept for the verdict" in result.warnings[0]


def judging(model, scores):
    """The judge gives the original one score, and every candidate the next of `scores`."""

    def reply(number, request):
        prompt = prompt_of(request)
        if "The rubric" not in prompt:
            return answer(100 + number)
        return "Score: 1" if "return 1\n" in prompt else f"Score: {next(scores)}"

    model.script(reply)
    return {"judge": {"clarity": "Is it clear?"}, "primary_metric": "clarity"}


def test_a_judges_requests_for_the_verdict_are_inside_the_cap(user, model):
    result = user.run(None, max_cost=0.04, **judging(model, itertools.repeat(9)))
    assert result.improved and len(model.requests) * 0.002 == pytest.approx(result.usage.cost_usd)
    assert len(model.requests) <= 20


def test_a_verdict_that_the_cap_cuts_short_is_finished_with_a_larger_one(user, model):
    settings = judging(model, itertools.chain([9, 9], itertools.cycle([7, 8])))
    result = user.run(1, max_cost=0.024, **settings)
    assert not result.improved and "--resume" in result.verdict and len(model.requests) <= 12
    assert user.run(1, max_cost=1, resume=True, **settings).improved


@pytest.mark.usefixtures("no_waiting")
def test_requests_that_break_off_are_charged_an_estimate_from_the_listed_price(user, model):
    model.script(Stream(chunk(reasoning="Hmm. " * 4000), HANG_UP))
    result = user.run(9, model="gpt-6-sol", max_cost=0.12)
    assert (result.stop_reason, len(model.requests), result.usage.estimated) == ("cost", 2, 2)
    assert describe_usage(result.usage).endswith("(estimated for 2 requests)") and result.usage.cost_usd > 0.1


def test_a_reply_with_no_usage_is_charged_as_the_largest_so_far(user, model):
    model.script(answer(2), Stream(chunk("stop", content=answer(3)), "[DONE]"), lambda n, _: answer(100 + n))
    result = user.run(None, max_cost=0.01, concurrency=1)
    assert (len(model.requests), result.usage.estimated, result.usage.cost_usd) == (5, 1, pytest.approx(0.01))


def test_a_request_in_flight_at_a_kill_is_charged_at_the_resume(user, model):
    released = threading.Event()
    model.script(answer(2), lambda *_: released.wait() and "", lambda n, _: answer(100 + n))
    with user.running("--max-cost", 0.008, "--concurrency", 1):
        eventually(lambda: len(model.requests) == 2)
    released.set()
    result = user.run(None, resume=True)
    assert (len(model.requests), result.usage.requests, result.usage.estimated) == (4, 4, 1)


def test_a_timeout_that_format_1_stored_is_charged_as_the_largest_request():
    database = ProgramDatabase()
    database.record(Answered(program="1", parent="0", model="m", usage=Usage(requests=1, cost_usd=0.5)))
    database.storage.append(database.run, '{"format": 1, "type": "Unanswered", "time": 1, "timed_out": true}')
    assert ProgramDatabase(database.storage).tally.usage == Usage(requests=2, cost_usd=1, estimated=1)


def test_the_cap_limits_the_length_of_a_reply_at_a_provider(user, model, monkeypatch):
    monkeypatch.setattr(Endpoint, "is_at_a_provider", True)
    user.run(1, model="gpt-6-sol", max_cost=0.05)
    assert 4000 < model.requests[0]["max_tokens"] < 5000
    assert user.run(1, model="gpt-6-sol", max_cost=0.0001).stop_reason == "cost" and len(model.requests) == 1


def test_a_question_is_paid_from_the_runs_budget(user, model):
    user.run(1, max_cost=0.005)
    with closing(History(folder=user.folder)) as history:
        asyncio.run(questions.answer(history.run(), "Why?", [], EvolveConfig(), "me"))
        assert history.run().summary.result.usage.cost_usd == pytest.approx(0.004)
        with pytest.raises(NotLiveError, match="max_cost"):
            asyncio.run(questions.answer(history.run(), "And why?", [], EvolveConfig(), "me"))
    result = user.run(5, max_cost=0.005, resume=True)
    assert (result.stop_reason, result.usage.requests, len(model.requests)) == ("cost", 2, 2)


def ask_at_once(user, count):
    async def ask(history):
        asked = (questions.answer(history.run(), "Why?", [], EvolveConfig(), "me") for _ in range(count))
        return [type(each) for each in await asyncio.gather(*asked, return_exceptions=True)]

    with closing(History(folder=user.folder)) as history:
        return asyncio.run(ask(history))


def test_questions_that_are_asked_at_once_keep_to_the_cap(user, model):
    user.run(1, max_cost=0.05)
    model.usage["cost"] = 0.02
    assert ask_at_once(user, 6) == [questions.QuestionAnswer] * 2 + [NotLiveError] * 4 and len(model.requests) == 3


def test_questions_of_no_known_price_do_not_go_on_under_a_cap(user, model):
    user.run(1, max_cost=0.05, proposer="builtin")
    del model.usage["cost"]
    assert ask_at_once(user, 3) == [questions.QuestionAnswer, NotLiveError, NotLiveError]


def test_the_caps_limit_on_a_reply_is_never_below_its_reasoning_budget(user, model, monkeypatch):
    monkeypatch.setattr(Endpoint, "is_at_a_provider", True)
    settings = {"model": "gpt-6-sol", "max_cost": 0.05}
    assert user.run(1, **settings, model_options={"reasoning": {"max_tokens": 8000}}).stop_reason == "cost"
    assert not model.requests
    user.run(1, **settings, model_options={"thinking": {"type": "adaptive"}})
    assert 4000 < model.requests[0]["max_tokens"] < 5000


@pytest.mark.parametrize("name", ["EVOLVE_MAXCOST", "EVOLVE_BUDGET", "EVOLVE_ITERATION"])
def test_a_variable_that_is_close_to_a_setting_stops_the_run(user, model, name):
    user.write(f"{name}=1\n", ".env")
    with pytest.raises(InvalidConfigError, match=f"{name} in .env.*Did you mean EVOLVE_"):
        user.run()
    assert not model.requests


def test_a_server_that_reports_no_tokens_has_them_estimated(user, model):
    endless(model)
    model.usage = {}
    result = user.run(None, max_total_tokens=2000)
    assert result.stop_reason == "tokens" and result.usage.estimated == result.usage.requests > 1


@pytest.mark.parametrize("usage", [{"cost": None}, {"cost": 0}])
def test_a_budget_that_cannot_be_counted_ends_the_run(user, model, usage):
    model.usage = usage
    with pytest.raises(EvolutionError, match="max_cost") as caught:
        user.run(None, max_cost=1000)
    assert len(model.requests) == 1 and caught.value.result.improved


@pytest.mark.parametrize(
    "text, seconds", [("90", 90), ("30min", 1800), ("1hr", 3600), ("1h 30m", 5400), ("1.5 Hours", 5400)]
)
def test_a_time_is_read_as_people_write_it(user, text, seconds):
    assert EvolveConfig(max_time=text).max_time == seconds


@pytest.mark.parametrize("text", ["soon", "1:30", "1h30", "-5", "0", "5 ms"])
def test_an_unclear_time_is_refused(user, text):
    with pytest.raises(InvalidConfigError, match="max_time"):
        EvolveConfig(max_time=text)
