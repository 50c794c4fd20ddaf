"""Which model, address and key the settings select."""

import pytest

from evolve.config import DEFAULT_MODEL, EvolveConfig
from evolve.errors import InvalidConfigError, MissingAPIKeyError
from evolve.proposers.llm.endpoint import Endpoint, collect_keys, explain_model_setup, find_endpoints
from evolve.proposers.llm.prices import find_listing
from evolve.proposers.llm.providers import PROVIDERS, SERVER

DEFAULT = DEFAULT_MODEL.removeprefix("openrouter/")
LOCAL = "http://localhost:1/v1"


def endpoint_of(**settings):
    [endpoint] = find_endpoints(EvolveConfig(**settings), required=False)
    return endpoint


@pytest.mark.parametrize(
    "settings, route, key",
    [
        ({}, ("openrouter", DEFAULT), "router"),
        ({"model": "gpt-6-sol"}, ("openai", "gpt-6-sol"), "open"),
        ({"model": "llama3:8b", "api_base": LOCAL}, (SERVER, "llama3:8b"), None),
        ({"model": "openai/x", "api_base": LOCAL}, (SERVER, "x"), None),
        ({"model": "Qwen/Qwen3", "api_base": LOCAL, "api_key": "own"}, (SERVER, "Qwen/Qwen3"), "own"),
        ({"api_base": "https://openrouter.ai/api/v1"}, ("openrouter", DEFAULT), "router"),
        ({"api_base": "https://openrouter.ai.example/v1"}, (SERVER, DEFAULT), None),
        ({"model": "bedrock/us.anthropic.claude-opus-5"}, ("litellm", "us.anthropic.claude-opus-5"), None),
    ],
)
def test_a_providers_key_is_chosen_for_its_own_address_only(user, settings, route, key):
    user.write("OPENROUTER_API_KEY=router\nOPENAI_API_KEY=open\n", ".env")
    endpoint = endpoint_of(**settings)
    assert (endpoint.route, endpoint.api_key) == (route, key)


def test_a_named_model_needs_a_key_or_an_address(user):
    assert find_endpoints(EvolveConfig(), required=False) == []
    with pytest.raises(MissingAPIKeyError, match="ANTHROPIC_API_KEY"):
        endpoint_of(model="anthropic/some")


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_a_key_in_dotenv_selects_its_provider_and_one_in_the_environment_gives_a_hint(user, monkeypatch, provider):
    variable, default = f"{provider.upper()}_API_KEY", PROVIDERS[provider].default_model
    monkeypatch.setenv(variable, "exported")
    assert find_endpoints(EvolveConfig(), required=False) == []
    assert f"--model {default}" in explain_model_setup(EvolveConfig())
    monkeypatch.delenv(variable)
    user.write(f"{variable}=saved\n", ".env")
    assert (endpoint_of().model, endpoint_of().api_key) == (default, "saved")
    assert find_endpoints(EvolveConfig(pass_env=[variable]), required=False) == []


def test_an_api_key_that_is_plainly_another_providers_does_not_go_to_openrouter(user):
    assert endpoint_of(api_key="sk-ant-api03-x").route.provider == "anthropic"


@pytest.mark.parametrize("model", [each.default_model for each in PROVIDERS.values() if each.default_model])
def test_a_default_model_has_a_price_and_no_shutdown_date(model):
    listing = find_listing(Endpoint(model=model))
    assert listing.output_price and listing.shutdown is None


def test_an_address_in_dotenv_gets_the_key_beside_it(user, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for OpenAI itself")
    user.write(f"OPENAI_API_KEY=gateway\nOPENAI_BASE_URL={LOCAL}/\n", ".env")
    endpoint = endpoint_of()
    assert (endpoint.api_base, endpoint.api_key, endpoint.route.provider) == (LOCAL, "gateway", SERVER)
    assert {"gateway", "for OpenAI itself"} <= set(collect_keys(EvolveConfig()))


@pytest.mark.parametrize("lines", ["OPENAI_API_KEY=a\nOPENAI_BASE_URL=localhost:1", "OPENAI_API_KEY=\u201ca\u201d"])
def test_a_variable_that_is_mistyped_is_named(user, lines):
    user.write(lines, ".env")
    with pytest.raises(InvalidConfigError, match=lines.rpartition("\n")[2].partition("=")[0]):
        endpoint_of()
