"""Sorts `model_options` into what goes in a request's body, its headers and its query."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evolve.errors import InvalidConfigError

_STREAMED = "Evolve streams every request"
_OF_DSPY = "it is a setting of DSPy's client; pass a DSPy LM of your own as the `model` keyword"
_REFUSED = {
    "model": "the setting `model` names the model",
    **dict.fromkeys(("messages", "input", "contents"), "Evolve writes the prompt; add to it with `instructions`"),
    **dict.fromkeys(("stream", "stream_options"), _STREAMED),
    **dict.fromkeys(("n", "num_generations"), "Evolve reads one answer of each request, and more would be billed"),
    "timeout": "the setting `request_timeout` gives the time limit",
    **dict.fromkeys(("num_retries", "max_retries"), "Evolve itself tries a failed request again"),
    **dict.fromkeys(("cache", "engine", "model_type", "rollout_id", "use_developer_role", "prompt_cache"), _OF_DSPY),
    **dict.fromkeys(("compat", "openai_compat", "openai_chat_compat", "prompt_caching", "output"), "DSPy drops it"),
}
_OF_LITELLM = ("api_version", "organization", "project", "custom_llm_provider", "drop_params")
_OF_LITELLM_BY_START = ("aws_", "vertex_", "azure_ad_")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_REASONING_BUDGETS = (("thinking", "budget_tokens"), ("reasoning", "max_tokens"))


@dataclass(frozen=True)
class Options:
    body: dict[str, Any]
    headers: dict[str, str]
    query: dict[str, Any]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        """Raises `InvalidConfigError`, with its name, for an option that cannot reach the provider as it is."""
        body = dict(given)
        headers = {**_take_object(body, "headers"), **_take_object(body, "extra_headers")}
        query, extra = _take_object(body, "extra_query"), _take_object(body, "extra_body")
        body |= extra
        for name in body.keys() & _REFUSED.keys():
            raise InvalidConfigError(f'`model_options` cannot hold "{name}", because {_REFUSED[name]}.')
        for name, value in headers.items():
            if not (line := f"{name}{value}").isascii() or not line.isprintable():
                raise InvalidConfigError(f"The header {name!r} in `model_options` holds a character that none may.")
        body = {name: value for name, value in body.items() if value is not None}
        return cls(body, {name: str(value) for name, value in headers.items()}, query)

    @property
    def needs_litellm(self) -> bool:
        """Whether an option sets up LiteLLM's own client. Those may hold credentials, so they never go in a body."""
        return any(name in _OF_LITELLM or name.startswith(_OF_LITELLM_BY_START) for name in self.body)

    @property
    def output_limit(self) -> int | None:
        """The most tokens that the user allows a reply."""
        return next((limit for name in _OUTPUT_LIMITS if type(limit := self.body.get(name)) is int), None)

    @property
    def reasoning_budget(self) -> int:
        """The tokens that the user sets aside for reasoning. A provider refuses a limit on the reply that is lower."""
        budgets = (
            own.get(name) for option, name in _REASONING_BUDGETS if isinstance(own := self.body.get(option), Mapping)
        )
        return next((budget for budget in budgets if type(budget) is int and budget > 0), 0)


def _take_object(options: dict[str, Any], name: str) -> dict[str, Any]:
    value = options.pop(name, None) or {}
    if not isinstance(value, Mapping):
        raise InvalidConfigError(f'"{name}" in `model_options` should be an object, such as {{"name": "value"}}.')
    return dict(value)
