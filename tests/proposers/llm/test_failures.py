"""The failures here have the forms that OpenRouter, OpenAI, Anthropic and Google document."""

import asyncio
import time

import pytest
import scripted
from people import KEY, eventually
from scripted import HANG_UP, Refusal, Stream, answer, chunk

from evolve.errors import DSPyError
from evolve.proposers.llm import client
from evolve.proposers.llm.client import ModelClient
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.reply import Message, RefusedError, TooLongError

pytestmark = pytest.mark.usefixtures("no_waiting")


def ask(model):
    return scripted.ask(Endpoint(model="scripted", api_base=model.url, api_key=KEY))


def error(code, message="It failed", **more):
    return {"error": {"code": code, "message": message, **more}}


def retry_info(seconds):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"}]
    return Refusal(429, body=[error(429, "Quota exceeded", status="RESOURCE_EXHAUSTED", details=details)])


def whole(**choice):
    return Refusal(200, body={"choices": [{"index": 0, "message": {"role": "assistant", "content": "Ha"}, **choice}]})


TRANSIENT = {
    "timeout": Refusal(408),
    "rate limit": Refusal(429),
    "delay in the body": retry_info(0.01),
    "credit held for other requests": Refusal(402, headers={"Retry-After": "0.01"}),
    "server": Refusal(500),
    "gateway page": Refusal(502, body="<html>Bad gateway</html>"),
    "overloaded": Refusal(529),
    "hang-up": HANG_UP,
    "error as a 200": Refusal(200, body=error(502)),
    "page as a 200": Refusal(200, body="<html>Sign in</html>"),
    "error in a choice": whole(finish_reason="error", **error(502)),
    "error in a stream": Stream(chunk(content="Ha"), {**chunk("error"), **error(502)}),
    "only the reason in a stream": Stream(chunk(content="Ha"), chunk("error"), "[DONE]"),
    "rate limit in a stream": Stream(error("rate_limit_exceeded")),
    "broken stream": Stream(chunk(content="Ha"), HANG_UP),
    "stream without an end": Stream(chunk(content="Ha")),
    "garbled stream": Stream(b"data: {\n\n"),
}
BLOCKED = {
    "moderation": Refusal(403, body=error(403, "Your input was flagged", metadata={"reasons": ["violence"]})),
    "guardrail": Refusal(403, body=error(403, "Not allowed", metadata={"patterns": ["ignore all"]})),
    "policy in a stream": Stream(error(400, metadata={"error_type": "content_policy_violation"})),
    "filter": Stream(chunk(content="Ha"), chunk("content_filter"), "[DONE]"),
    "filter in one piece": whole(finish_reason="content_filter"),
}
TOO_LONG = {
    "status": Refusal(413),
    "code": Refusal(400, body=error("context_length_exceeded")),
    "as a 200": Refusal(200, body=error(400, metadata={"error_type": "context_length_exceeded"})),
    "in a stream": Stream(error(400, "This model's maximum context length is 8 tokens")),
    "for a minute's allowance": Refusal(429, "Request too large for this model on tokens per min"),
}
FINAL = {
    "refused the key": Refusal(401, f"Bad {KEY}"),
    "refused the key.*No access": Refusal(403, "No access"),
    "refused the key.*not valid": Refusal(400, "API key not valid"),
    "refused the key.*Revoked": Stream(error(401, "Revoked")),
    "out of credit": Refusal(402),
    "out of credit.*quota": Refusal(429, body=error("insufficient_quota", "You exceeded your quota")),
    "out of credit.*balance": Refusal(400, "Your credit balance is too low"),
    "does not know the model scripted": Refusal(404),
    "Unknown field top_z": Refusal(
        400, body=error(400, metadata={"raw": '{"error": {"message": "Unknown field top_z"}}'})
    ),
    "86,400 s.*--resume": Refusal(429, headers={"Retry-After": 86400}),
}


@pytest.mark.parametrize("kind", TRANSIENT)
def test_a_passing_failure_is_tried_again(model, kind):
    model.script(TRANSIENT[kind], TRANSIENT[kind], "Fine")
    assert (ask(model).text, len(model.requests)) == ("Fine", 3)


@pytest.mark.parametrize("kind", [*BLOCKED, *TOO_LONG])
def test_a_failure_of_one_prompt_is_not_tried_again(model, kind):
    model.script({**BLOCKED, **TOO_LONG}[kind])
    with pytest.raises(RefusedError) as caught:
        ask(model)
    assert (len(model.requests), isinstance(caught.value, TooLongError)) == (1, kind in TOO_LONG)


@pytest.mark.parametrize("said", FINAL)
def test_a_final_failure_is_quoted_without_the_key_and_not_tried_again(model, said):
    model.script(FINAL[said])
    with pytest.raises(DSPyError, match=f"(?s){said}") as caught:
        ask(model)
    assert len(model.requests) == 1 and KEY not in str(caught.value)


@pytest.mark.parametrize("failure, tries", [(Refusal(500, "Out of order"), 6), (TRANSIENT["error in a stream"], 3)])
def test_a_server_that_never_answers_is_given_up_and_sooner_if_it_bills(model, failure, tries):
    model.script(failure)
    with pytest.raises(DSPyError, match=r"Out of order|It failed"):
        ask(model)
    assert len(model.requests) == tries


@pytest.mark.parametrize("status", [429, 503])
def test_a_rate_limit_or_a_model_that_loads_is_waited_for_through_many_tries(model, monkeypatch, status):
    monkeypatch.setattr(client, "OUTAGE_SECONDS", 600)
    model.script(*[Refusal(status)] * 20, "Fine")
    assert ask(model).text == "Fine"


def test_on_a_rate_limit_other_requests_wait_too(model):
    times, limited = [], asyncio.Event()
    model.script(lambda number, _: times.append(time.monotonic()) or ("Fine" if number else retry_info(0.5)))

    async def ask_twice():
        endpoint = Endpoint(model="scripted", api_base=model.url)
        first, second = ModelClient(endpoint, notify=lambda _: limited.set()), ModelClient(endpoint)
        asking = asyncio.create_task(first.ask([Message("user", "One")]))
        await limited.wait()
        await asyncio.gather(asking, second.ask([Message("user", "Two")]))
        await asyncio.gather(first.close(), second.close())

    asyncio.run(ask_twice())
    assert len(times) == 3 and times[1] - times[0] >= 0.5


def test_a_blocked_prompt_costs_one_proposal_and_its_cause_is_kept(user, model):
    model.script(answer(3), BLOCKED["guardrail"], answer(7))
    assert user.run(3).best.metrics == {"fitness": 0}
    assert "Not allowed" in user.candidates()[1].error


def test_a_prompt_that_keeps_breaking_off_costs_one_proposal(user, model):
    model.script(answer(3), *[TRANSIENT["broken stream"]] * 3, answer(7))
    result = user.run(3)
    assert (result.counts.ok, result.counts.rejected, result.usage.estimated) == (2, 1, 3)


def test_a_run_can_be_stopped_while_it_waits_out_a_rate_limit(user, model):
    model.script(answer(3), retry_info(1500))
    with user.running("--iterations", 3) as process:
        eventually(lambda: len(model.requests) == 2)
        user.types("evolve", "stop")
        assert '"stop_reason": "stopped"' in process.communicate(timeout=120)[0]
