"""Each provider's own API, as DSPy speaks it to a server on loopback, with the credentials that users keep in .env."""

import json
from dataclasses import replace

import pytest
import scripted
from scripted import Stream

from evolve.config import EvolveConfig
from evolve.errors import InvalidConfigError
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.proposers.llm.reply import Message, RefusedError

pytestmark = pytest.mark.usefixtures("no_waiting")

STABLE = "The goal. " * 500
PROMPT = [Message("system", "Be brief."), Message("user", STABLE + "The code.", STABLE)]
ANTHROPIC = Stream(
    {"type": "message_start", "message": {"usage": {"input_tokens": 10, "cache_read_input_tokens": 1000}}},
    {"type": "ping"},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hmm."}},
    {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "Fine"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}},
    {"type": "message_stop"},
)
RESPONSES = Stream(
    {"type": "response.created", "response": {"id": "1", "model": "gpt-6-sol", "error": None, "usage": None}},
    {"type": "response.output_text.delta", "output_index": 0, "delta": "Fine"},
    {
        "type": "response.completed",
        "response": {"status": "completed", "output": [], "usage": {"input_tokens": 1000, "output_tokens": 100}},
    },
)
GEMINI = Stream(
    {
        "candidates": [{"content": {"parts": [{"text": "Fine"}]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 10, "thoughtsTokenCount": 90},
    }
)


@pytest.fixture
def server(user, monkeypatch):
    """No test may let a cloud's sign-in look for a metadata server."""
    monkeypatch.setenv("HOME", str(user.folder))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with scripted.serving() as made:
        made.root = made.url.removesuffix("/v1")
        yield made


def endpoint_from(user, dotenv, **settings):
    user.write("".join(f"{name}={value}\n" for name, value in dotenv.items()), ".env")
    return find_endpoints(EvolveConfig(**settings), required=True)[0]


def ask(user, dotenv, **settings):
    return scripted.ask(endpoint_from(user, dotenv, **settings), *PROMPT)


@pytest.mark.parametrize("ending", ["", "/v1"])
def test_anthropic_is_reached_at_its_variable_with_cache_marks(user, server, ending):
    server.script(ANTHROPIC)
    dotenv = {"ANTHROPIC_API_KEY": "a", "ANTHROPIC_BASE_URL": server.root + ending}
    reply = ask(user, dotenv, model_options={"reasoning_effort": "low", "top_k": 5, "metadata": {"user_id": "u"}})
    assert (reply.text, reply.usage.input_tokens, reply.usage.estimated) == ("Fine", 1010, 0)
    assert 100 * 10e-6 < reply.usage.cost_usd < 100 * 10e-6 + 1010 * 2e-6 / 2  # What was read from the cache is cheap.
    [request] = server.requests
    assert (server.paths, server.headers[0]["x-api-key"], request["stream"]) == (["/v1/messages"], "a", True)
    assert (request["output_config"], request["top_k"], request["metadata"]) == ({"effort": "low"}, 5, {"user_id": "u"})
    blocks = [block for message in request["messages"] for block in message["content"]]
    assert [(block["text"], "cache_control" in block) for block in blocks] == [(STABLE, True), ("The code.", False)]


def test_anthropics_token_for_a_gateway_is_sent_as_a_bearer(user, server):
    server.script(ANTHROPIC)
    ask(user, {"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_BASE_URL": server.root})
    assert (server.authorizations, server.headers[0]["x-api-key"]) == (["Bearer t"], None)


def test_an_overloaded_anthropic_is_asked_again(user, server):
    server.script(Stream({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}), ANTHROPIC)
    assert ask(user, {"ANTHROPIC_API_KEY": "a", "ANTHROPIC_BASE_URL": server.root}).text == "Fine"


@pytest.mark.parametrize(
    "options, name",
    [
        ({"seed": 1}, "seed"),
        ({"temperature": 1.5}, "temperature"),
        ({"thinking": {}, "reasoning_effort": "low"}, "thinking"),
    ],
)
def test_an_option_that_a_dialect_would_drop_or_change_is_refused_by_name(user, server, options, name):
    with pytest.raises(InvalidConfigError, match=f'"{name}"'):
        ask(user, {"ANTHROPIC_API_KEY": "a", "ANTHROPIC_BASE_URL": server.root}, model_options=options)


def test_anthropics_models_get_cache_marks_through_openrouter(user, server):
    ask(user, {}, model="openrouter/anthropic/claude-sonnet-5.5", api_base=server.url)
    parts = server.requests[0]["messages"][1]["content"]
    assert [(part["text"], "cache_control" in part) for part in parts] == [(STABLE, True), ("The code.", False)]


def test_openrouters_default_model_gets_openais_cache_mark(user, server):
    ask(user, {"OPENROUTER_API_KEY": "a", "OPENROUTER_BASE_URL": server.url})
    assert "prompt_cache_breakpoint" in server.requests[0]["messages"][1]["content"][0]


def test_a_run_marks_the_part_of_its_prompts_that_stays_the_same(user, model):
    model.script(scripted.answer(3), scripted.answer(7))
    user.run(2, model="openrouter/anthropic/claude-sonnet-5.5", concurrency=1)
    first, second = (request["messages"][1]["content"] for request in model.requests)
    assert first[0] == second[0] and "Hit the mark" in first[0]["text"] and first[1] != second[1]


@pytest.mark.parametrize("where", ["AZURE_OPENAI_ENDPOINT", "EVOLVE_API_BASE"])
def test_azure_takes_its_own_key_and_is_priced_by_the_model_that_answers(user, server, where):
    server.script(RESPONSES)
    address = f"{server.root}/openai/deployments/mine?api-version=2024-10-21"
    reply = ask(
        user, {"AZURE_OPENAI_API_KEY": "a", where: address}, model="azure/mine", model_options={"max_tokens": 99}
    )
    assert (reply.text, server.paths, server.headers[0]["api-key"]) == ("Fine", ["/openai/v1/responses"], "a")
    assert reply.usage.cost_usd > 0 and server.requests[0]["max_output_tokens"] == 99


def test_geminis_reasoning_is_counted_and_no_temperature_is_sent(user, server):
    server.script(GEMINI)
    reply = ask(user, {"GEMINI_API_KEY": "a", "GOOGLE_GEMINI_BASE_URL": server.root})
    assert (reply.text, reply.usage.output_tokens, "generationConfig" in server.requests[0]) == ("Fine", 100, False)
    assert server.paths[0].startswith("/v1beta/models/gemini") and reply.usage.cost_usd > 0


@pytest.mark.parametrize(
    "event", [{"candidates": [{"finishReason": "RECITATION"}]}, {"promptFeedback": {"blockReason": "SAFETY"}}]
)
def test_what_gemini_blocks_is_asked_for_once(user, server, event):
    server.script(Stream(event))
    with pytest.raises(RefusedError, match=r"RECITATION|SAFETY"):
        ask(user, {"GEMINI_API_KEY": "a", "GOOGLE_GEMINI_BASE_URL": server.root})
    assert len(server.requests) == 1


def test_bedrock_is_signed_with_the_keys_in_dotenv(user, server):
    server.script(ANTHROPIC)
    dotenv = {"AWS_ACCESS_KEY_ID": "mine", "AWS_SECRET_ACCESS_KEY": "b", "AWS_REGION": "eu-west-1"}
    reply = ask(user, {**dotenv, "AWS_ENDPOINT_URL": server.root}, model="bedrock/anthropic.claude-opus-5")
    assert reply.text == "Fine" and reply.usage.cost_usd > 0
    assert server.authorizations[0].startswith("AWS4-HMAC-SHA256 Credential=mine/")


@pytest.mark.parametrize("name, stream", [("gemini-3.8-flash", GEMINI), ("claude-opus-5", ANTHROPIC)])
def test_vertex_signs_in_with_the_file_that_dotenv_names(user, server, name, stream):
    server.script(scripted.Refusal(200, body={"access_token": "fresh", "expires_in": 3600}), stream)
    login = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    user.write(json.dumps({**login, "token_uri": f"{server.root}/token"}), "login.json")
    dotenv = {"GOOGLE_APPLICATION_CREDENTIALS": user.folder / "login.json", "VERTEXAI_PROJECT": "mine"}
    endpoint = replace(endpoint_from(user, dotenv, model=f"vertex_ai/{name}"), api_base=server.root)
    reply = scripted.ask(endpoint, *PROMPT)
    assert (reply.text, server.authorizations[1]) == ("Fine", "Bearer fresh")
    assert "/projects/mine/" in server.paths[1] and reply.usage.cost_usd > 0
