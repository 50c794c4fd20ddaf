"""Looks models up in DSPy's price list, and works out what a request costs."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from typing import Any

from dspy import lm15
from dspy.clients.costs import estimate_cost
from dspy.clients.model_metadata import model_info

from evolve.program import Usage
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.providers import SERVER, split_name
from evolve.proposers.llm.transport import RequestAttempt
from evolve.text import CHARACTERS_IN_A_TOKEN

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Else DSPy downloads a price list.

_OTHER_LISTS = {
    "bedrock": ("bedrock_converse",),
    "vertex_ai": ("vertex_ai-language-models", "vertex_ai-anthropic_models", "gemini"),
    "moonshotai": ("moonshot",),
}


@dataclass(frozen=True, kw_only=True)
class Listing:
    """A model's entry in the price list. It is empty for a model that is not listed."""

    lists: tuple[str, ...] = ()
    name: str = ""
    input_price: float | None = None
    output_price: float | None = None
    """Both prices are in dollars per token."""
    most_output_tokens: int | None = None
    shutdown: date | None = None
    takes_cache_marks: bool = False

    def estimate(self, input_tokens: int, output_tokens: int) -> Usage:
        """Return the usage of one request of that size, marked as an estimate."""
        cost = None
        if self.input_price is not None and self.output_price is not None:
            cost = input_tokens * self.input_price + output_tokens * self.output_price
        return Usage(requests=1, input_tokens=input_tokens, output_tokens=output_tokens, cost_usd=cost, estimated=1)


def find_listing(endpoint: Endpoint, served_as: str = "") -> Listing:
    """Look a model up, by its own name or by the name that it was `served_as`.

    The list has few of OpenRouter's models. OpenRouter charges the maker's price, so the maker's entry is used.
    """
    provider, name = split_name(endpoint.model)
    if endpoint.lm is None and (endpoint.route.provider == SERVER or endpoint.host_provider):
        provider, name = endpoint.host_provider or provider, endpoint.route.model
        name = name.removeprefix(f"{provider.name}/") if provider.name != "openrouter" else name
    name = served_as or name
    choices = [(provider.name, name)]
    if provider.name == "openrouter" and "/" in name:
        maker, _, own = name.partition("/")
        choices.append(({"google": "gemini"}.get(maker, maker), own.replace(".", "-") if maker == "anthropic" else own))
    entries = [entry for choice in choices if (entry := _look_up(*choice)).lists]
    if not entries:
        return Listing()
    shutdown = next((entry.shutdown for entry in entries if entry.shutdown), None)
    return replace(entries[0], shutdown=shutdown, takes_cache_marks=entries[-1].takes_cache_marks)


def count_tokens(characters: int) -> int:
    """Estimate how many tokens a text of that length has."""
    return math.ceil(characters / CHARACTERS_IN_A_TOKEN)


def read_usage(response: Any, attempt: RequestAttempt, endpoint: Endpoint, listing: Listing) -> Usage | None:
    """Return the usage that the provider reports, or `None` if it reports none.

    A missing cost is worked out from the price list. `response` is `None` for a request that failed.
    """
    provider_data = (response and response.provider_data) or {}
    reported = attempt.usage or provider_data.get("usage") or {}
    tokens = response.usage if response else lm15.Usage()
    if not tokens.input_tokens or tokens.output_tokens is None:
        tokens = _read_tokens(reported, is_complete=response is not None)
    cost = _read_cost(reported)
    if tokens is None:
        return None if cost is None else Usage(requests=1, cost_usd=cost)
    unitemized = int(_to_amount(reported.get("total_tokens")) or 0) - tokens.input_tokens - tokens.output_tokens
    if unitemized > 0:  # In the chat dialect, Google and xAI bill reasoning that `completion_tokens` leaves out.
        tokens = replace(tokens, output_tokens=tokens.output_tokens + unitemized, total_tokens=None)
    if response and not listing.lists:  # An Azure deployment has a name of its own, but the reply names the model.
        listing = find_listing(endpoint, response.model)
    if cost is None and response and (listing.lists or "_hidden_params" in provider_data):
        cost, _ = estimate_cost(
            replace(response, usage=tokens),
            provider=listing.lists[0] if listing.lists else None,
            requested_model=listing.name,
            namespaces=listing.lists or None,
        )
    if cost is None:
        cost = listing.estimate(tokens.input_tokens, tokens.output_tokens).cost_usd
    return Usage(requests=1, input_tokens=tokens.input_tokens, output_tokens=tokens.output_tokens, cost_usd=cost)


def _read_cost(reported: dict[str, Any]) -> float | None:
    """Return the reported cost in dollars, if any.

    When the user brings their own key for the maker, OpenRouter's `cost` is only its fee, so the maker's charge is
    added.
    """
    cost, details = _to_amount(reported.get("cost")), reported.get("cost_details")
    if cost is not None and reported.get("is_byok"):
        upstream = _to_amount(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
        return None if upstream is None else cost + upstream
    return cost


def _read_tokens(reported: dict[str, Any], *, is_complete: bool) -> Any:
    """Read the counts that DSPy leaves out: those of a failed request, and Anthropic's from the start of a stream."""

    def count(name: str) -> int:
        return int(_to_amount(reported.get(name)) or 0)

    read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    sent = count("prompt_tokens") or count("input_tokens") + read + written
    if not sent or not (is_complete or "completion_tokens" in reported):
        return None
    received = count("completion_tokens") or count("output_tokens")
    return lm15.Usage(input_tokens=sent, output_tokens=received, cache_read_tokens=read, cache_write_tokens=written)


def _to_amount(value: object) -> float | None:
    """Return the value if it is a finite number that is not negative, or else `None`."""
    return value if isinstance(value, int | float) and 0 <= value < math.inf else None


@lru_cache(maxsize=256)
def _look_up(provider: str, name: str) -> Listing:
    """Return the entry that has exactly this provider and name, or an empty one."""
    lists = (provider, *_OTHER_LISTS.get(provider, ()))
    entry = model_info(provider, name, namespaces=lists)
    if "input_cost_per_token" not in entry:
        return Listing()
    shutdown = None
    with suppress(ValueError):
        shutdown = date.fromisoformat(str(entry.get("deprecation_date")))
    return Listing(
        lists=lists,
        name=name,
        input_price=_to_amount(entry["input_cost_per_token"]),
        output_price=_to_amount(entry.get("output_cost_per_token")),
        most_output_tokens=entry.get("max_output_tokens"),
        shutdown=shutdown,
        takes_cache_marks=bool(entry.get("supports_prompt_cache_breakpoint")),
    )
