"""Send requests to GitHub with a token or as an App, and retry those that may succeed later."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import jwt
from githubkit import AppAuthStrategy, GitHub, Response, TokenAuthStrategy
from githubkit.cache import MemCacheStrategy
from githubkit.exception import RateLimitExceeded, RequestError, RequestFailed
from githubkit.throttling import LocalThrottler
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from evolve.config import EvolveConfig
from evolve.errors import IntegrationError, InvalidConfigError
from evolve.integrations.github.commands import parse_timestamp
from evolve.masking import SHORTEST_KEY, Mask
from evolve.proposers.llm.endpoint import collect_keys
from evolve.runner.monitoring.logs import LOGGER

MAX_ATTEMPTS = 6
FIRST_WAIT = 2.0

SHORTEST_LIMIT, DEFAULT_LIMIT, LONGEST_LIMIT = 1.0, 60.0, 3700.0
"""The seconds to wait for a rate limit: at least, when GitHub does not say, and at most."""

_SECRETS = ("GITHUB_TOKEN", "GH_TOKEN", "GITHUB_APP_PRIVATE_KEY", "GITHUB_WEBHOOK_SECRET")
_RENEW_BEFORE_SECONDS = 900
_REMEDIES = {
    401: "Check GITHUB_TOKEN, or the App's id and key.",
    403: "Evolve needs write permission for contents, issues and pull requests.",
    404: "Check the name and the number, and that the token or the App has access to the repository.",
}

Request = Callable[[GitHub[Any]], Response[Any, Any]]
_Answer = TypeVar("_Answer")


class GitHubError(IntegrationError):
    """A request to GitHub failed. Unless it is a `TransientError`, repeating it would fail too."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class TransientError(GitHubError):
    """GitHub cannot be reached or has a temporary fault. The request may have taken effect even so."""


class RateLimitError(TransientError):
    """A rate limit was reached. The client knows when it ends, and waits until then."""


class ShuttingDown(Exception):
    """The process is shutting down. Unfinished commands stay in the queue for the next process."""


class RetryPolicy:
    """Retries calls that fail with a `TransientError`, with waits that a shutdown can interrupt."""

    def __init__(self) -> None:
        self._closing = threading.Event()

    def shut_down(self) -> None:
        """Make every wait, now and later, raise `ShuttingDown`."""
        self._closing.set()

    def wait(self, seconds: float) -> None:
        """Sleep for this long. Raises `ShuttingDown` as soon as `shut_down` is called."""
        if self._closing.wait(seconds):
            raise ShuttingDown

    def __call__(self, step: Callable[[], _Answer]) -> _Answer:
        """Call `step` until it succeeds or the attempts run out, and return its result. It must be safe to repeat."""
        return Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=stop_after_attempt(MAX_ATTEMPTS),
            wait=lambda state: (
                0 if isinstance(_error_of(state), RateLimitError) else FIRST_WAIT * 2 ** (state.attempt_number - 1)
            ),
            before_sleep=lambda state: LOGGER.warning("%s Evolve will try again.", _error_of(state)),
            sleep=self.wait,
            reraise=True,
        )(step)


def _error_of(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


class GitHubClient:
    """Sends authenticated requests to GitHub, waits for its rate limits, and masks its secrets.

    The constructor raises `InvalidConfigError` if there are no credentials, or if evaluated code could see them.
    """

    def __init__(self, config: EvolveConfig, retry: RetryPolicy) -> None:
        self.variables = variables = config.saved.variables
        self.retry = retry
        self._token = (variables.get("GITHUB_TOKEN") or variables.get("GH_TOKEN") or "").strip()
        self._app = _load_app_auth(config)
        if not self._app and not (self._token.isascii() and self._token.isprintable() and self._token):
            raise InvalidConfigError("Set GITHUB_TOKEN to a token, or GITHUB_APP_ID and GITHUB_APP_PRIVATE_KEY_FILE.")
        secrets = [value for name in _SECRETS if (value := variables.get(name, "").strip())]
        for name in config.pass_env:
            if any(secret in variables.get(name, "") for secret in secrets):
                raise InvalidConfigError(f"`pass_env` would show evaluated code a secret of GitHub's. Take out {name}.")
        self._secrets = [*secrets, *(key for key in collect_keys(config) if len(key) >= SHORTEST_KEY)]
        self._client = GitHub(
            base_url=_check_api_url(variables.get("GITHUB_API_URL") or "https://api.github.com"),
            user_agent="evolve-sdk",
            timeout=30,
            ssl_verify=httpx.create_ssl_context(),  # Otherwise each request reads the certificates again.
            cache_strategy=MemCacheStrategy(),
            http_cache=False,
            auto_retry=False,  # The library's retries would repeat a POST, and sleep through a shutdown.
            throttler=LocalThrottler(1),
        )
        self._token_lock = threading.Lock()
        self._app_tokens: dict[str, tuple[str, float]] = {}
        self._limited_until: dict[str, float] = {}
        self._limited_in_a_row: Counter[str] = Counter()

    def mask(self, text: str) -> str:
        """Return the text with every known token and key hidden."""
        return Mask([*self._secrets, *(token for token, _ in list(self._app_tokens.values()))], shortest=8)(text)

    def get_token(self, repo: str) -> str:
        """Return a token for a repository.

        An App's token is valid for that repository only, and is renewed as needed.
        """
        if self._app is None:
            return self._token
        self._wait_out_limit(repo)
        with self._token_lock:
            if self._app_tokens.get(repo, ("", 0))[1] < time.time() + _RENEW_BEFORE_SECONDS:
                self._app_tokens[repo] = self._create_app_token(self._client.with_auth(self._app), repo)
            return self._app_tokens[repo][0]

    def send(self, repo: str, request: Request) -> Response[Any, Any]:
        """Send a request once, after waiting for any rate limit to end."""
        self._wait_out_limit(repo)
        try:
            return self._send(repo, self._client.with_auth(TokenAuthStrategy(self.get_token(repo))), request)
        except GitHubError as error:
            if error.status == 401 and repo in self._app_tokens:
                self._app_tokens[repo] = (self._app_tokens[repo][0], 0)
                raise TransientError("GitHub has revoked the App's token.") from None
            raise

    def _create_app_token(self, app: GitHub[Any], repo: str) -> tuple[str, float]:
        """Create an installation token for one repository, and return it with the time when it expires."""
        owner, name = repo.split("/")
        installation = self._send(repo, app, lambda github: github.rest.apps.get_repo_installation(owner, name)).json()
        created = self._send(
            repo,
            app,
            lambda github: github.rest.apps.create_installation_access_token(
                installation["id"],
                repositories=[name],
                permissions={"contents": "write", "issues": "write", "pull_requests": "write"},
            ),
        ).json()
        return created["token"], parse_timestamp(created["expires_at"])

    def _rate_limit_key_of(self, repo: str) -> str:
        """Return the key of the rate limit that applies. A token has one limit, and an App has one for each owner."""
        return repo.partition("/")[0].lower() if self._app else ""

    def _wait_out_limit(self, repo: str) -> None:
        if (seconds := self._limited_until.get(self._rate_limit_key_of(repo), 0) - time.monotonic()) > 0:
            self.retry.wait(seconds)

    def _send(self, repo: str, github: GitHub[Any], request: Request) -> Response[Any, Any]:
        try:
            response = request(github)
            response.json()
        except RequestFailed as error:
            raise self._convert_error(self._rate_limit_key_of(repo), error) from None
        except RequestError as error:
            cause = self.mask(repr(error.exc))
            raise TransientError(f"GitHub cannot be reached at {self._client.config.base_url}: {cause}.") from None
        except ValueError:
            raise GitHubError(f"{self._client.config.base_url} sent no JSON. Check GITHUB_API_URL.") from None
        self._limited_in_a_row[self._rate_limit_key_of(repo)] = 0
        return response

    def _convert_error(self, limit_key: str, error: RequestFailed) -> GitHubError:
        """Convert a failed response to the right kind of `GitHubError`, and record any rate limit."""
        status, detail = error.response.status_code, self.mask(_read_error_message(error.response))
        message = f"GitHub answered {error.request.method} {error.request.url.path} with {status}: {detail}."
        if isinstance(error, RateLimitExceeded):
            seconds = error.retry_after.total_seconds()
        elif status == 429 or (
            status == 403 and "rate limit" in detail
        ):  # githubkit knows a limit only by its headers.
            seconds = DEFAULT_LIMIT * 2 ** min(self._limited_in_a_row[limit_key], 10)
        elif status >= 500:
            return TransientError(message, status)
        else:
            return GitHubError(f"{message} {_REMEDIES.get(status, '')}".strip(), status)
        self._limited_in_a_row[limit_key] += 1
        seconds = min(max(seconds, SHORTEST_LIMIT), LONGEST_LIMIT)
        self._limited_until[limit_key] = time.monotonic() + seconds
        return RateLimitError(f"{message} That is a rate limit, for {seconds:.0f} s.", status)


def _read_error_message(response: Response[Any, Any]) -> str:
    """Return the error message in a response, or else its reason phrase."""
    try:
        answer = response.json()
        details = [each.get("message", "") if isinstance(each, dict) else each for each in answer.get("errors", ())]
        return "; ".join(filter(None, [answer["message"], *details]))[:500].rstrip(".")
    except (ValueError, KeyError, TypeError, AttributeError):
        return response.raw_response.reason_phrase


def _check_api_url(url: str) -> str:
    """Return the API's address, after checking that a token can be sent to it safely."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    is_private = parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1"))
    if not is_private or not parts.hostname or "@" in parts.netloc:
        raise InvalidConfigError("GITHUB_API_URL must be an https:// address, with no password in it.")
    return url


def _load_app_auth(config: EvolveConfig) -> AppAuthStrategy | None:
    """Return the App's credentials, or `None` if no App is configured."""
    variables = config.saved.variables
    if not (id := variables.get("GITHUB_APP_ID", "").strip()):
        return None
    key = variables.get("GITHUB_APP_PRIVATE_KEY", "")
    if name := variables.get("GITHUB_APP_PRIVATE_KEY_FILE"):
        file = Path(name).expanduser().resolve()
        if any(file.is_relative_to(config.resolve_path("read_paths", path)) for path in config.read_paths):
            raise InvalidConfigError(f"`read_paths` would show evaluated code the App's key. Move {file} out of it.")
        try:
            key = file.read_text(errors="replace")
        except OSError as error:
            raise InvalidConfigError(f"GITHUB_APP_PRIVATE_KEY_FILE cannot be read: {error.strerror}.") from error
    try:
        jwt.encode({}, key, "RS256")
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise InvalidConfigError(
            "GITHUB_APP_ID needs the App's private key. Name its PEM file in GITHUB_APP_PRIVATE_KEY_FILE, "
            "or put its text in GITHUB_APP_PRIVATE_KEY."
        ) from None
    return AppAuthStrategy(id, key)
