"""Turn every kind of error into a response whose `detail` is a sentence."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from evolve import errors
from evolve.serialization import to_json

_STATUSES: dict[type[Exception], int] = {
    errors.UnknownNameError: 404,
    errors.NoRunError: 404,
    errors.MissingAPIKeyError: 409,
    errors.ConfigurationError: 422,
    errors.BusyError: 429,
    errors.IntegrationError: 502,
    errors.DatabaseError: 503,
    errors.EvolveError: 409,
}
_FAULTS = {
    "missing": "is missing",
    "extra_forbidden": "is not known. `/docs` lists the fields",
    "string_too_short": "is empty",
    "string_too_long": "is too long. Give at most {max_length:,} characters",
    "too_long": "is too long. Give at most {max_length:,} items",
    "string_pattern_mismatch": "is not in the right form",
    "string_unicode": "is not valid text",
    "greater_than_equal": "must be at least {ge:,}",
    "less_than_equal": "must be at most {le:,}",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
}
"""What is wrong with a value, by the type of Pydantic's error."""
_KINDS = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list": "a list",
    "dict": "a JSON object",
    "model": "a JSON object",
}
"""What a value must be, by the first word of the type of Pydantic's error."""
_PLACES = {"body": "The field", "query": "The parameter", "header": "The header", "path": "The address's"}
_LIBRARY_REFUSALS = {
    400: "The body cannot be read. Send JSON in UTF-8.",
    404: "There is nothing at this address. `/docs` lists the routes.",
    405: "This address does not take that method. `/docs` lists the routes.",
}
_MOST_FAULTS = 10


def add_error_handlers(app: FastAPI) -> None:
    """Have the application answer every error with a sentence."""

    @app.exception_handler(errors.EvolveError)
    async def explain(request: Request, error: errors.EvolveError) -> Response:
        return _respond(str(error), next(status for kind, status in _STATUSES.items() if isinstance(error, kind)))

    @app.exception_handler(RequestValidationError)
    async def explain_invalid_request(request: Request, error: RequestValidationError) -> Response:
        return _respond("\n".join(dict.fromkeys(map(_describe_fault, error.errors()[:_MOST_FAULTS]))), 422)

    @app.exception_handler(HTTPException)
    async def explain_refusal(request: Request, error: HTTPException) -> Response:
        status = error.status_code
        is_the_librarys = error.detail in (HTTPStatus(status).phrase, "There was an error parsing the body")
        detail = _LIBRARY_REFUSALS.get(status, error.detail) if is_the_librarys else error.detail
        return _respond(detail, status, error.headers)

    @app.exception_handler(Exception)
    async def explain_crash(request: Request, error: Exception) -> Response:
        return _respond("The server has failed at this request. Its log says why.", 500)


def _respond(detail: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json({"detail": detail}), status, headers, media_type="application/json")


def _describe_fault(fault: Mapping[str, Any]) -> str:
    """Say what is wrong with one value of a request. The value is not quoted, because it may be long or secret."""
    kind, (place, *path) = fault["type"], fault["loc"]
    if kind == "json_invalid":
        return "The body is not valid JSON."
    if not path:
        return "The body must be a JSON object, sent with `Content-Type: application/json`."
    if kind in _FAULTS:
        problem = _FAULTS[kind].format_map(fault.get("ctx", {}))
    elif kind.endswith(("_type", "_parsing", "_from_float")) and (wanted := _KINDS.get(kind.partition("_")[0])):
        problem = f"must be {wanted}"
    else:
        problem = "has a value that it cannot take. `/docs` describes it"
    return f"{_PLACES.get(place, 'The value')} `{'.'.join(map(str, path)):.100}` {problem}."
