"""Builds DSPy's request for a provider's dialect, with the user's `model_options`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dspy import lm15

from evolve.errors import InvalidConfigError
from evolve.proposers.llm.reply import Message

CacheMarks = Literal["none", "anthropic", "openai", "content parts"]
"""How a provider is told which start of a prompt to cache. Most providers need not be told."""

_SHORTEST_CACHED = 4096  # In characters. OpenAI caches no prefix of fewer than 1,024 tokens.
_RENAMED = {"max_completion_tokens": "max_tokens", "max_output_tokens": "max_tokens"}
_TRANSLATED = (
    *("max_tokens", "temperature", "top_p", "top_k", "stop", "seed", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "service_tier"),
)
_OVERWRITES = {
    "generationConfig": _TRANSLATED[:-1],
    **dict.fromkeys(("reasoning", "thinking", "output_config"), ("reasoning_effort",)),
}
"""For a provider's own option, the common options that DSPy would write to the same place."""

_STREAMED = "Evolve streams every request"
_IS_DSPY_SETTING = "it is a setting of DSPy's client; pass a DSPy LM of your own as the `model` keyword"
_REFUSED = {
    "model": "the setting `model` names the model",
    **dict.fromkeys(("messages", "input", "contents"), "Evolve writes the prompt; add to it with `instructions`"),
    **dict.fromkeys(("stream", "stream_options"), _STREAMED),
    **dict.fromkeys(("n", "num_generations"), "Evolve reads one answer of each request, and more would be billed"),
    "timeout": "the setting `request_timeout` gives the time limit",
    **dict.fromkeys(("num_retries", "max_retries"), "Evolve itself tries a failed request again"),
    **dict.fromkeys(
        ("cache", "engine", "model_type", "rollout_id", "use_developer_role", "prompt_cache"), _IS_DSPY_SETTING
    ),
    **dict.fromkeys(("compat", "openai_compat", "openai_chat_compat", "prompt_caching", "output"), "DSPy drops it"),
}
_LITELLM_OPTIONS = ("api_version", "organization", "project", "custom_llm_provider", "drop_params")
_LITELLM_PREFIXES = ("aws_", "vertex_", "azure_ad_")
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_REASONING_BUDGETS = (("thinking", "budget_tokens"), ("reasoning", "max_tokens"))


@dataclass(frozen=True)
class Options:
    """The user's `model_options`, split by the part of the HTTP request that each goes in."""

    body: dict[str, Any]
    headers: dict[str, str]
    query: dict[str, Any]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        """Split and check the options. Raises `InvalidConfigError` for one that cannot reach the provider unchanged."""
        body = dict(given)
        headers = {**_pop_object(body, "headers"), **_pop_object(body, "extra_headers")}
        query, extra = _pop_object(body, "extra_query"), _pop_object(body, "extra_body")
        body |= extra
        if refused := body.keys() & _REFUSED.keys():
            name = min(refused)
            raise InvalidConfigError(f'`model_options` cannot hold "{name}", because {_REFUSED[name]}.')
        for name, value in headers.items():
            if not (line := f"{name}{value}").isascii() or not line.isprintable():
                raise InvalidConfigError(f"The header {name!r} in `model_options` holds an invalid character.")
        body = {name: value for name, value in body.items() if value is not None}
        return cls(body, {name: str(value) for name, value in headers.items()}, query)

    @property
    def needs_litellm(self) -> bool:
        """Whether an option sets up LiteLLM's own client. Those may hold credentials, so they never go in a body."""
        return any(name in _LITELLM_OPTIONS or name.startswith(_LITELLM_PREFIXES) for name in self.body)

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


def build_request(
    model: str, messages: Sequence[Message], options: Mapping[str, Any], *, is_chat: bool, marks: CacheMarks
) -> Any:
    """Build the request. In OpenAI's chat dialect, the options go into its body exactly as they are.

    Other dialects have other names for the common options, which DSPy translates.
    """
    config = {"extensions": dict(options)} if is_chat else _translate(options)
    system = "\n\n".join(message.text for message in messages if message.role == "system")
    turns = [message for message in messages if message.role != "system"]
    stable = turns[0].stable_start
    if marks == "content parts":
        config["extensions"]["messages"] = add_cache_control(messages)
    elif stable and (marks == "anthropic" or (marks == "openai" and len(stable) >= _SHORTEST_CACHED)):
        first = turns[0]  # DSPy can mark only the end of a message.
        turns[:1] = [Message(first.role, stable), Message(first.role, first.text[len(stable) :])]
        config["cache"] = lm15.CacheConfig(prefix_until_index=0)
    elif marks == "anthropic":
        config["cache"] = lm15.CacheConfig(prefix="stable")
    return lm15.Request(
        model=model,
        system=system or None,
        messages=tuple(getattr(lm15.Message, turn.role)(turn.text) for turn in turns),
        config=lm15.Config(**config),
    )


def require_unchanged(adaptations: Sequence[Any], model: str) -> None:
    """Raise `InvalidConfigError` if DSPy's plan for a request drops an option or changes its value."""
    for change in adaptations:
        if change.action in ("dropped", "clamped", "substituted"):
            name = change.field.removeprefix("config.").replace("reasoning.effort", "reasoning_effort")
            raise InvalidConfigError(
                f'"{name}" cannot reach {model} as it is: {change.reason}.\nChange it, or leave it out.'
            )


def _translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert options to the fields of DSPy's `Config`. Those that DSPy does not know become its extensions."""
    rest = {_RENAMED.get(name, name): value for name, value in options.items()}
    for own, names in _OVERWRITES.items():
        if own in rest and (clash := next((name for name in names if name in rest), None)):
            raise InvalidConfigError(f'"{own}" in `model_options` would overwrite "{clash}". Set it inside "{own}".')
    config = {name: rest.pop(name) for name in _TRANSLATED if name in rest}
    if effort := config.pop("reasoning_effort", None):
        config["reasoning"] = lm15.Reasoning(effort="off" if effort == "none" else effort)
    if isinstance(config.get("stop"), str):
        config["stop"] = (config["stop"],)
    return {**config, "extensions": rest}


def add_cache_control(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Convert messages to the form of OpenRouter and LiteLLM, with the system prompt and stable start cached."""
    marked = []
    for message in messages:
        stable = message.text if message.role == "system" else message.stable_start
        parts = [{"type": "text", "text": stable, "cache_control": {"type": "ephemeral"}}] if stable else []
        if rest := message.text[len(stable) :]:
            parts.append({"type": "text", "text": rest})
        marked.append({"role": message.role, "content": parts})
    return marked


def _pop_object(options: dict[str, Any], name: str) -> dict[str, Any]:
    """Remove and return an option whose value must be a JSON object."""
    value = options.pop(name, None) or {}
    if not isinstance(value, Mapping):
        raise InvalidConfigError(f'"{name}" in `model_options` should be an object, such as {{"name": "value"}}.')
    return dict(value)
