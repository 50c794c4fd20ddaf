"""Builds DSPy's request for a provider's dialect, with the user's options and the marks for its prompt cache."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from dspy import lm15

from evolve.errors import InvalidConfigError
from evolve.model.reply import Message

CacheMarks = Literal["none", "anthropic", "openai", "content parts"]
"""How a provider is told which start of a prompt to keep. Most keep it untold."""

_SHORTEST_CACHED = 4096  # In characters. OpenAI keeps no start that has less than 1,024 tokens.
_RENAMED = {"max_completion_tokens": "max_tokens", "max_output_tokens": "max_tokens"}
_TRANSLATED = (
    *("max_tokens", "temperature", "top_p", "top_k", "stop", "seed", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "service_tier"),
)
_OVERWRITES = {
    "generationConfig": _TRANSLATED[:-1],
    **dict.fromkeys(("reasoning", "thinking", "output_config"), ("reasoning_effort",)),
}
"""A provider's own option, and those that DSPy would write to the same place."""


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
        config["extensions"]["messages"] = with_cache_control(messages)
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


def with_cache_control(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages in the form of OpenRouter and LiteLLM, marked after the system prompt and the stable start."""
    marked = []
    for message in messages:
        stable = message.text if message.role == "system" else message.stable_start
        parts = [{"type": "text", "text": stable, "cache_control": {"type": "ephemeral"}}] if stable else []
        if rest := message.text[len(stable) :]:
            parts.append({"type": "text", "text": rest})
        marked.append({"role": message.role, "content": parts})
    return marked
