"""The model client, against a scripted server."""

import threading
import time

import dspy
import pytest
import scripted
from people import KEY
from scripted import HANG_UP, Refusal, Stream, chunk

from evolve.dspy import CodeImprovementModule, code_improvement_desc
from evolve.errors import DSPyError, InvalidConfigError
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.reply import Message

pytestmark = pytest.mark.usefixtures("no_waiting")


def ask(model, text="Hello", name="scripted", warn=lambda text: None, **endpoint):
    endpoint = Endpoint(**{"model": name, "api_base": model.url, "api_key": KEY, **endpoint})
    return scripted.ask(endpoint, Message("user", text), warn=warn)


def test_a_silent_server_is_tried_again(model):
    released = threading.Event()
    model.script(lambda *_: released.wait() and "Late", "Fine")
    try:
        assert ask(model, timeout=1).text == "Fine"
    finally:
        released.set()


@pytest.mark.parametrize("sign_of_life", [b": working\n\n", chunk(reasoning_content="Hmm. ")])
def test_a_reply_may_take_longer_than_the_timeout_while_anything_arrives(model, sign_of_life):
    model.script(Stream(*[sign_of_life, lambda: time.sleep(0.1)] * 25, chunk("stop", content="Fine"), "[DONE]"))
    assert (ask(model, timeout=2).text, len(model.requests), model.requests[0]["stream"]) == ("Fine", 1, True)


def test_a_whole_answer_is_kept_if_only_its_usage_is_lost(model):
    model.script(Stream(chunk(content="Fine" * 100), chunk("stop"), HANG_UP))
    reply = ask(model)
    assert (reply.text, reply.usage.output_tokens, reply.usage.estimated) == ("Fine" * 100, 100, 1)


def test_a_server_that_cannot_stream_is_understood(model):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Fine"}, "finish_reason": "length"}
    model.script(Refusal(200, body={"choices": [choice], "usage": model.usage}))
    reply = ask(model)
    assert (reply.text, reply.cut_off, reply.usage.cost_usd, len(model.requests)) == ("Fine", True, 0.002, 1)


def test_a_reply_without_an_end_is_broken_off(model):
    model.script(Stream(*[chunk(content="a" * 100_000)] * 11, lambda: time.sleep(30)))
    assert ask(model).cut_off


@pytest.mark.parametrize("temperature", [None, 0, 0.7])
def test_a_temperature_is_sent_only_if_it_is_set(model, temperature):
    ask(model, temperature=temperature)
    assert model.requests[0].get("temperature", "absent") == ("absent" if temperature is None else temperature)


def test_a_refused_temperature_is_left_out(model):
    model.script(
        lambda _, request: Refusal(400, "Unsupported value: 'temperature'") if "temperature" in request else "Fine"
    )
    assert ask(model, temperature=0.7).text == "Fine"
    with pytest.raises(DSPyError, match="temperature"):
        ask(model, options={"temperature": 0.7})


def test_options_reach_the_server_unchanged(model):
    options = {
        "provider": {"zdr": True},
        "reasoning": {"max_tokens": 500},
        "top_k": 20,
        "max_tokens": 9,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    more = {"extra_body": {"min_p": 0.1}, "extra_headers": {"X-Team": "a"}, "extra_query": {"v": "1"}}
    ask(model, name="openrouter/maker/model", options={**options, **more})
    [request] = model.requests
    assert {name: request[name] for name in (*options, "min_p")} == {**options, "min_p": 0.1}
    assert (model.headers[0]["X-Team"], model.paths) == ("a", ["/v1/chat/completions?v=1"])


@pytest.mark.parametrize(
    "options, name",
    [({"n": 2}, "n"), ({"extra_body": {"stream": False}}, "stream"), ({"extra_headers": "a"}, "extra_headers")],
)
def test_an_option_that_cannot_be_sent_is_refused_by_name(model, options, name):
    with pytest.raises(InvalidConfigError, match=f'"{name}"'):
        ask(model, options=options)
    assert not model.requests


def test_an_address_may_hold_a_user_a_password_and_a_query(model):
    ask(model, api_base=model.url.replace("//", "//me:p%40ss@") + "?tenant=7", api_key=None)
    assert (model.authorizations, model.paths) == (["Basic bWU6cEBzcw=="], ["/v1/chat/completions?tenant=7"])


def test_with_ones_own_key_the_makers_bill_is_added_to_openrouters_fee(model):
    model.usage |= {"cost": 0.02, "cost_details": {"upstream_inference_cost": 0.4}}
    assert ask(model).usage.cost_usd == 0.02
    model.usage["is_byok"] = True
    assert ask(model).usage.cost_usd == pytest.approx(0.42)


@pytest.mark.parametrize("name", ["gpt-4o-mini", "openrouter/openai/gpt-4o-mini"])
def test_a_model_with_a_shutdown_date_brings_a_warning(model, name):
    warnings = []
    ask(model, name=name, warn=warnings.append)
    assert "2027-01-14" in warnings[0]


@pytest.mark.parametrize("counted, is_cut", [(2050, True), (12_000, False), (20, False)])
def test_a_count_of_tokens_that_is_too_low_shows_a_cut_prompt(model, counted, is_cut):
    model.usage["prompt_tokens"], warnings = counted, []
    ask(model, "word " * 10_000, warn=warnings.append)
    assert any("OLLAMA_CONTEXT_LENGTH" in each for each in warnings) == is_cut


def test_a_dspy_lm_of_ones_own_streams_too(model):
    lm = dspy.LM("openai/scripted", "chat", api_base=model.url, api_key=KEY, max_tokens=50)
    model.script("Fine")
    reply = scripted.ask(Endpoint(model=lm.model, lm=lm))
    assert (reply.text, reply.usage.cost_usd, model.requests[0]["stream"]) == ("Fine", 0.002, True)


def test_without_a_key_no_providers_key_is_sent(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ask(model, api_key=None)
    assert model.authorizations == ["Bearer none"]


def test_an_unknown_price_is_not_zero(model):
    assert ask(model).usage.cost_usd == 0.002
    del model.usage["cost"]
    assert ask(model).usage.cost_usd is None


@pytest.mark.parametrize("details", [{}, {"completion_tokens_details": {"reasoning_tokens": 5000}}])
def test_reasoning_that_only_the_total_counts_is_charged(model, details):
    model.usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 5110, **details}
    usage = ask(model, name="gpt-6-sol").usage
    assert usage.output_tokens == 5010 and usage.cost_usd > 0.05


def test_a_dspy_lm_of_ones_own_is_charged_for_a_reply_that_breaks_off(model):
    lm = dspy.LM("openai/scripted", "chat", api_base=model.url, api_key=KEY)
    model.script(Stream(chunk(content="Fi"), {"error": {"message": "The model failed", "code": 500}}))
    with pytest.raises(DSPyError, match="tried 3 times"):
        scripted.ask(Endpoint(model=lm.model, lm=lm))


def test_the_key_reaches_no_prompt_and_no_reply(model):
    model.script(f"It is {KEY}")
    assert ask(model, f"Is it {KEY}? \udce9").text == "It is [hidden]"
    assert KEY not in model.prompts[0]


def test_an_option_that_needs_litellm_gives_the_install_command(model):
    with pytest.raises(DSPyError, match="pip install"):
        ask(model, options={"api_version": "1"})


def test_one_suggestion_can_be_had_alone(user, model):
    model.script("<suggestion>\nUse a set.\n</suggestion>")
    assert code_improvement_desc("x in xs", "Be fast") == "Use a set."
    assert "x in xs" in model.prompts[0]


def test_the_module_works_in_a_dspy_program_and_pays_once(model):
    model.script("Use a set.\n```python\nx in {1} and 1 < 2\n```")
    with dspy.context(lm=dspy.LM("openai/scripted", "chat", api_base=model.url, api_key=KEY, cache=False)):
        prediction = CodeImprovementModule()(code="x in xs", goal="Be fast")
    assert (prediction.suggestion, len(model.requests)) == ("Use a set.", 1) and "1 < 2" in prediction.edits


def test_the_limit_on_tokens_goes_by_another_name_only_if_the_server_asks(model):
    refusal = Refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    model.script(lambda _, request: refusal if "max_tokens" in request else "Fine")
    assert ask(model, options={"max_tokens": 9}).text == "Fine"
    assert (model.requests[0]["max_tokens"], model.requests[1]["max_completion_tokens"]) == (9, 9)
