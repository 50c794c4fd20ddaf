"""Classifies a failed try, to decide whether to retry it, give up the prompt, or give up the model."""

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
from evolve.proposers.llm.transport import RequestAttempt

Cause = Literal["rate limit", "outage", "too long", "blocked", "credit", "key", "model", "request", "litellm"]
TRANSIENT: tuple[Cause, ...] = ("rate limit", "outage")
"""Causes after which the same request may succeed later."""
PROMPT_SPECIFIC: tuple[Cause, ...] = ("too long", "blocked")
"""Causes after which other prompts may succeed. After a cause that is in neither group, no request can."""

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
"""The HTTP status for each error name. An error inside a stream may have only a name."""
_MAY_BE_BILLED = (408, 499, 504, 524)
"""Statuses with which a gateway gives up. The model behind it may have continued, and be charged for."""
_LONGEST_QUOTE = 500


@dataclass(frozen=True, kw_only=True)
class RequestFailure:
    """Why one try of a request failed."""

    cause: Cause
    message: str
    """The provider's own description of the failure."""
    status: int | None = None
    delay: float | None = None
    """The seconds that the provider asks for before another try."""
    may_be_billed: bool = False


def classify(error: Exception, attempt: RequestAttempt) -> RequestFailure:
    """Classify a failure. The provider may report it by a status, inside a 200 response, or in mid-stream."""
    if isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
        return RequestFailure(cause="litellm", message=str(error))
    if _NO_GOOGLE_AUTH.search(str(error)) and attempt.status is None:
        return RequestFailure(cause="litellm", message="on Vertex AI, LiteLLM also needs google-auth")
    details = attempt.error if isinstance(attempt.error, dict) else {}
    message = _extract_message(attempt.error) or getattr(error, "message", None) or str(error) or type(error).__name__
    facts = f"{message} {json.dumps(details)} {getattr(error, 'provider_code', '')}"
    http_status = attempt.status or getattr(error, "status", None)
    was_refused = http_status is not None and http_status >= 300
    status = http_status if was_refused else _find_status_in_body(details) or _find_status_on_error(error)
    delay = getattr(error, "retry_after", None) or _find_delay(facts)
    cause = _find_cause(error, status, facts, delay)
    if was_refused:
        may_be_billed = status in _MAY_BE_BILLED
    elif attempt.progress.characters:
        may_be_billed = True
    else:
        may_be_billed = attempt.is_sent and cause in ("outage", "blocked")
    return RequestFailure(cause=cause, message=message, status=status, delay=delay, may_be_billed=may_be_billed)


def describe(failure: RequestFailure, endpoint: Endpoint) -> str:
    """Return a sentence that says what went wrong, and quotes the provider."""
    model = endpoint.model
    where = without_password(endpoint.api_base or "") or split_name(model)[0].name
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
    message = textwrap.shorten(failure.message, _LONGEST_QUOTE, placeholder=" [...]")
    return f"{openings[failure.cause]}{status}: {message.rstrip('.')}."


def suggest_remedy(failure: RequestFailure, endpoint: Endpoint) -> str:
    """Return what the user can do about a failure that has made a model unusable."""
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


def _find_cause(error: Exception, status: int | None, facts: str, delay: float | None) -> Cause:
    """Decide the cause from the error's type, its status, and `facts`, which is all the text that came with it."""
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


def _find_status_in_body(details: dict[str, Any]) -> int | None:
    """Return the HTTP status that an error's code or name stands for, if any."""
    code = str(details.get("code"))
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    names = f"{code} {details.get('type')} {details.get('status')}".lower()
    if "overloaded" in names:
        return 529
    return next((status for name, status in _STATUS_OF_CODE.items() if name in names), None)


def _find_status_on_error(error: Exception) -> int | None:
    """Return the exception's own error status, if any. LiteLLM also sets one for an error inside a stream."""
    status = getattr(error, "status", None)
    return status if status and status >= 400 else None


def _find_delay(facts: str) -> float | None:
    """Return the seconds that the provider asks to wait. Google gives them as `RetryInfo`, others in the message."""
    delays = [0.0]
    for in_details, in_message, unit in _DELAY.findall(facts):
        with suppress(ValueError):
            delays.append(float(in_details or in_message) / (1000 if unit == "ms" else 1))
    return max(filter(math.isfinite, delays)) or None


def _extract_message(error: Any) -> str:
    """Return the readable text of a provider's error.

    OpenRouter's message is often only "Provider returned error", so the model maker's message in `metadata.raw` is
    added.
    """
    if not isinstance(error, dict):
        return re.sub(r"<[^<>]{0,200}>", " ", str(error or "")[: 20 * _LONGEST_QUOTE]).strip()
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        raw = (json.loads(raw) if isinstance(raw, str) else raw)["error"]["message"]  # type: ignore[index]
    return ": ".join(str(part) for part in (error.get("message"), raw) if part) or json.dumps(error)
