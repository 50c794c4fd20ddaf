"""Sorts a failed try into three kinds: wait and try again, give up this prompt, or give up the model."""

import json
import math
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import dspy

from evolve.masking import without_password
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.llm.providers import split_name
from evolve.proposers.llm.transport import Attempt

Cause = Literal["rate limit", "outage", "too long", "blocked", "credit", "key", "model", "request", "litellm"]
TRANSIENT: tuple[Cause, ...] = ("rate limit", "outage")
"""The same request may succeed later."""
OF_THE_PROMPT: tuple[Cause, ...] = ("too long", "blocked")
"""Other prompts may succeed. With any other cause, no request can."""

_TOO_LONG = re.compile(
    r"context.{0,12}(length|size|window)|(prompt|input|request|payload|string).{0,12}too.(long|large)|too many tokens"
    r"|input token count.{0,30}exceeds",
    re.I,
)
_BLOCKED = re.compile(
    r"content.{0,12}(filter|policy)|moderation|flagged|guardrail|request blocked|(candidate|prompt) blocked"
    r"|invalid_prompt|\brefusal\b|recitation|inband_finish_reason|\"patterns\":",
    re.I,
)
_NO_CREDIT = re.compile(r"insufficient_quota|billing_hard_limit|credit balance is too low|payment_required", re.I)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid")  # Google says this with the status 400.
_NO_GOOGLE_AUTH = re.compile(r"No module named 'google(\.auth|\.oauth2)?'")  # LiteLLM calls this a server error.
_DELAY = re.compile(r'"retryDelay": "([\d.]{1,20})s"|(?:try again|retry) (?:in|after) ([\d.]{1,20}) ?(ms|s)', re.I)
_STATUS_OF_CODE = {
    "rate_limit": 429,
    "resource_exhausted": 429,
    "authentication": 401,
    "invalid_api_key": 401,
    "permission": 403,
    "not_found": 404,
    "invalid_request": 400,
    "invalid_argument": 400,
}
"""An error inside a stream may have only a name."""
_MAY_BE_BILLED = (408, 499, 504, 524)
"""A gateway gave up, and the model behind it may have gone on."""
_LONGEST_QUOTE = 500


@dataclass(frozen=True, kw_only=True)
class RequestFailure:
    cause: Cause
    words: str
    """The provider's own."""
    status: int | None = None
    delay: float | None = None
    """The seconds that the provider asks for before another try."""
    may_be_billed: bool = False


def classify(error: Exception, attempt: Attempt) -> RequestFailure:
    """Sort a failure. The provider may have reported it by a status, inside a 200, or in the middle of a stream."""
    if isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
        return RequestFailure(cause="litellm", words=str(error))
    if _NO_GOOGLE_AUTH.search(str(error)) and attempt.status is None:
        return RequestFailure(cause="litellm", words="on Vertex AI, LiteLLM also needs google-auth")
    details = attempt.error if isinstance(attempt.error, dict) else {}
    words = _quote(attempt.error) or getattr(error, "message", None) or str(error) or type(error).__name__
    facts = f"{words} {json.dumps(details)} {getattr(error, 'provider_code', '')}"
    http_status = attempt.status or getattr(error, "status", None)
    was_refused = http_status is not None and http_status >= 300
    status = http_status if was_refused else _status_inside(details, facts) or _failed_status(error)
    delay = getattr(error, "retry_after", None) or _delay_in(facts)
    cause = _cause(error, status, facts, delay)
    if was_refused:
        may_be_billed = status in _MAY_BE_BILLED
    elif attempt.progress.characters:
        may_be_billed = True
    else:
        may_be_billed = attempt.is_sent and cause in ("outage", "blocked")
    return RequestFailure(cause=cause, words=words, status=status, delay=delay, may_be_billed=may_be_billed)


def describe(failure: RequestFailure, endpoint: Endpoint) -> str:
    """Say what went wrong, in the provider's own words."""
    model, where = endpoint.model, without_password(endpoint.api_base or "")
    where = where or split_name(model)[0].name
    openings = {
        "rate limit": f"The requests to {where} are being limited",
        "outage": f"No answer came from {where}",
        "too long": f"The prompt is too long for {model}",
        "blocked": "The provider blocked the prompt or the reply",
        "credit": f"The account at {where} is out of credit",
        "key": f"{where} refused the key",
        "model": f"{where} does not know the model {model}",
        "request": f"The request to {model} was refused",
        "litellm": f"DSPy needs LiteLLM for {model}, or for one of its `model_options`",
    }
    status = f" (HTTP {failure.status})" if failure.status else ""
    words = textwrap.shorten(failure.words, _LONGEST_QUOTE, placeholder=" [...]")
    return f"{openings[failure.cause]}{status}: {words.rstrip('.')}."


def remedy_for(failure: RequestFailure, endpoint: Endpoint) -> str:
    """Say what the user can do about a failure that has ended the use of a model."""
    address = endpoint.address_origin or "`api_base`"
    if failure.cause == "model" and endpoint.api_base:
        remedy = f"Check the `model` setting, and that {address} ends as its server wants, usually in /v1."
        if endpoint.model.startswith("openai/"):
            remedy += f" If the server's name for the model starts with openai/, write openai/{endpoint.model}."
        return remedy
    asked = f"The provider asks for {failure.delay:,.0f} s. " if failure.delay else ""
    return {
        "rate limit": f"{asked}Go on later with `--resume`, or choose another model.",
        "outage": f"Check that the server is up, and that {address} and `request_timeout` are right.",
        "credit": "Add credit, or choose another model.",
        "key": f"Put a valid key in {endpoint.key_origin}.",
        "model": "Check the `model` setting.",
        "litellm": 'Install it with: pip install "dspy[litellm]" google-auth',
    }.get(failure.cause, "Check `model` and `model_options`.")


def _cause(error: Exception, status: int | None, facts: str, delay: float | None) -> Cause:
    if status == 402 and (delay or "in_flight_budget" in facts):  # The credit is only held for other requests.
        return "rate limit"
    if status == 402 or _NO_CREDIT.search(facts) or (isinstance(error, dspy.LMBillingError) and not delay):
        return "credit"
    if status == 429:  # OpenAI says so of a single prompt that is larger than a minute's allowance.
        return "too long" if "request too large" in facts.lower() else "rate limit"
    if status == 413 or isinstance(error, dspy.ContextWindowExceededError) or _TOO_LONG.search(facts):
        return "too long"
    if status in (None, 400, 403, 422, 451) and _BLOCKED.search(facts):
        return "blocked"
    if status in (401, 403) or isinstance(error, dspy.LMAuthError) or _BAD_KEY.search(facts):
        return "key"
    if status == 404 or isinstance(error, dspy.LMUnsupportedModelError):
        return "model"
    if isinstance(error, dspy.LMConfigurationError | dspy.LMUnsupportedFeatureError | TypeError | ValueError):
        return "request"
    if status and status < 500 and status not in (408, 409, 424, 425, 499):  # With 424, Bedrock's model has failed.
        return "request"
    return "rate limit" if status == 529 or (status == 503 and delay) else "outage"


def _status_inside(details: dict[str, Any], facts: str) -> int | None:
    code = str(details.get("code"))
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    names = f"{code} {details.get('type')} {details.get('status')}".lower()
    return 529 if "overloaded" in names else next((s for name, s in _STATUS_OF_CODE.items() if name in names), None)


def _failed_status(error: Exception) -> int | None:
    """LiteLLM gives a status to an error inside a stream too."""
    status = getattr(error, "status", None)
    return status if status and status >= 400 else None


def _delay_in(facts: str) -> float | None:
    """Google gives the delay in the body, as `RetryInfo`, and others in their message."""
    delays = [0.0]
    for in_details, in_words, unit in _DELAY.findall(facts):
        with suppress(ValueError):
            delays.append(float(in_details or in_words) / (1000 if unit == "ms" else 1))
    return max(filter(math.isfinite, delays)) or None


def _quote(error: Any) -> str:
    """OpenRouter's own message is often only "Provider returned error", with the maker's words in `metadata.raw`."""
    if not isinstance(error, dict):
        return re.sub(r"<[^<>]{0,200}>", " ", str(error or "")[: 20 * _LONGEST_QUOTE]).strip()
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        raw = (json.loads(raw) if isinstance(raw, str) else raw)["error"]["message"]  # type: ignore[index]
    return ": ".join(str(part) for part in (error.get("message"), raw) if part) or json.dumps(error)
