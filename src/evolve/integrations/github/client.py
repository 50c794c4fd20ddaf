"""Sends requests to GitHub as a token or an App, and retries those that may succeed later."""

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
from evolve.integrations.github.commands import seconds_of
from evolve.masking import SHORTEST_KEY, Mask
from evolve.proposers.llm.endpoint import keys_in
from evolve.runner.monitoring.logs import LOGGER

MOST_TRIES = 6
FIRST_WAIT = 2.0

_Answer = TypeVar("_Answer")


class GitHubError(IntegrationError):
    """GitHub refused something, and would refuse it again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class PassingError(GitHubError):
    """GitHub is out of reach or unwell. What was asked of it may have been done all the same."""


class LimitedError(PassingError):
    """A rate limit was met, which ends at a time that the account knows."""


class Closing(Exception):
    """The process is leaving. What is under way stays as it is, for the next."""


class RetryPolicy:
    def __init__(self) -> None:
        self._closing = threading.Event()

    def end(self) -> None:
        """Every wait, now and later, raises `Closing`."""
        self._closing.set()

    def wait(self, seconds: float) -> None:
        if self._closing.wait(seconds):
            raise Closing

    def __call__(self, step: Callable[[], _Answer]) -> _Answer:
        """`step` must be safe to repeat."""
        return Retrying(
            retry=retry_if_exception_type(PassingError),
            stop=stop_after_attempt(MOST_TRIES),
            wait=lambda state: (
                0 if isinstance(_error(state), LimitedError) else FIRST_WAIT * 2 ** (state.attempt_number - 1)
            ),
            before_sleep=lambda state: LOGGER.warning("%s Evolve will try again.", _error(state)),
            sleep=self.wait,
            reraise=True,
        )(step)


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


Request = Callable[[GitHub[Any]], Response[Any, Any]]

_SECRETS = ("GITHUB_TOKEN", "GH_TOKEN", "GITHUB_APP_PRIVATE_KEY", "GITHUB_WEBHOOK_SECRET")
_RENEW_BEFORE_SECONDS = 900
SHORTEST_LIMIT, UNTOLD_LIMIT, LONGEST_LIMIT = 1.0, 60.0, 3700.0
_REMEDIES = {
    401: "Check GITHUB_TOKEN, or the App's id and key.",
    403: "Evolve needs write permission for contents, issues and pull requests.",
    404: "Check the name and the number, and that the token or the App has access to the repository.",
}


class GitHubClient:
    def __init__(self, config: EvolveConfig, patience: RetryPolicy) -> None:
        self.variables = variables = config.saved.variables
        self.patiently = patience
        self._token = (variables.get("GITHUB_TOKEN") or variables.get("GH_TOKEN") or "").strip()
        self._app = _app_in(config)
        if not self._app and not (self._token.isascii() and self._token.isprintable() and self._token):
            raise InvalidConfigError("Set GITHUB_TOKEN to a token, or GITHUB_APP_ID and GITHUB_APP_PRIVATE_KEY_FILE.")
        secrets = [value for name in _SECRETS if (value := variables.get(name, "").strip())]
        for name in config.pass_env:
            if any(secret in variables.get(name, "") for secret in secrets):
                raise InvalidConfigError(f"`pass_env` would show evaluated code a secret of GitHub's. Take out {name}.")
        self._secrets = [*secrets, *(key for key in keys_in(config) if len(key) >= SHORTEST_KEY)]
        self._client = GitHub(
            base_url=_address(variables.get("GITHUB_API_URL") or "https://api.github.com"),
            user_agent="evolve-sdk",
            timeout=30,
            ssl_verify=httpx.create_ssl_context(),  # Or each request would read the certificates again.
            cache_strategy=MemCacheStrategy(),
            http_cache=False,
            auto_retry=False,  # Its own would repeat a POST, and sleep through a shutdown.
            throttler=LocalThrottler(1),
        )
        self._minting = threading.Lock()
        self._minted: dict[str, tuple[str, float]] = {}
        self._limited_until: dict[str, float] = {}
        self._limited_in_a_row: Counter[str] = Counter()

    def mask(self, text: str) -> str:
        return Mask([*self._secrets, *(token for token, _ in list(self._minted.values()))], shortest=8)(text)

    def token(self, repo: str) -> str:
        """An App's is good for that repository alone."""
        if self._app is None:
            return self._token
        self._wait_out_limit(repo)
        with self._minting:
            if self._minted.get(repo, ("", 0))[1] < time.time() + _RENEW_BEFORE_SECONDS:
                self._minted[repo] = self._mint(self._client.with_auth(self._app), repo)
            return self._minted[repo][0]

    def send(self, repo: str, request: Request) -> Response[Any, Any]:
        """One try, once any rate limit is over."""
        self._wait_out_limit(repo)
        try:
            return self._send(repo, self._client.with_auth(TokenAuthStrategy(self.token(repo))), request)
        except GitHubError as error:
            if error.status == 401 and repo in self._minted:
                self._minted[repo] = (self._minted[repo][0], 0)
                raise PassingError("GitHub has revoked the App's token.") from None
            raise

    def _mint(self, app: GitHub[Any], repo: str) -> tuple[str, float]:
        owner, name = repo.split("/")
        installation = self._send(repo, app, lambda github: github.rest.apps.get_repo_installation(owner, name)).json()
        minted = self._send(
            repo,
            app,
            lambda github: github.rest.apps.create_installation_access_token(
                installation["id"],
                repositories=[name],
                permissions={"contents": "write", "issues": "write", "pull_requests": "write"},
            ),
        ).json()
        return minted["token"], seconds_of(minted["expires_at"])

    def _payer(self, repo: str) -> str:
        """A rate limit is a token's, or an installation's."""
        return repo.partition("/")[0].lower() if self._app else ""

    def _wait_out_limit(self, repo: str) -> None:
        if (seconds := self._limited_until.get(self._payer(repo), 0) - time.monotonic()) > 0:
            self.patiently.wait(seconds)

    def _send(self, repo: str, github: GitHub[Any], request: Request) -> Response[Any, Any]:
        try:
            response = request(github)
            response.json()
        except RequestFailed as error:
            raise self._refusal(self._payer(repo), error) from None
        except RequestError as error:
            cause = self.mask(repr(error.exc))
            raise PassingError(f"GitHub cannot be reached at {self._client.config.base_url}: {cause}.") from None
        except ValueError:
            raise GitHubError(f"{self._client.config.base_url} sent no JSON. Check GITHUB_API_URL.") from None
        self._limited_in_a_row[self._payer(repo)] = 0
        return response

    def _refusal(self, payer: str, error: RequestFailed) -> GitHubError:
        status, said = error.response.status_code, self.mask(_words_of(error.response))
        message = f"GitHub answered {error.request.method} {error.request.url.path} with {status}: {said}."
        if isinstance(error, RateLimitExceeded):
            seconds = error.retry_after.total_seconds()
        elif status == 429 or (status == 403 and "rate limit" in said):  # githubkit knows a limit only by its headers.
            seconds = UNTOLD_LIMIT * 2 ** min(self._limited_in_a_row[payer], 10)
        elif status >= 500:
            return PassingError(message, status)
        else:
            return GitHubError(f"{message} {_REMEDIES.get(status, '')}".strip(), status)
        self._limited_in_a_row[payer] += 1
        seconds = min(max(seconds, SHORTEST_LIMIT), LONGEST_LIMIT)
        self._limited_until[payer] = time.monotonic() + seconds
        return LimitedError(f"{message} That is a rate limit, for {seconds:.0f} s.", status)


def _words_of(response: Response[Any, Any]) -> str:
    try:
        answer = response.json()
        details = [each.get("message", "") if isinstance(each, dict) else each for each in answer.get("errors", ())]
        return "; ".join(filter(None, [answer["message"], *details]))[:500].rstrip(".")
    except (ValueError, KeyError, TypeError, AttributeError):
        return response.raw_response.reason_phrase


def _address(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    is_private = parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1"))
    if not is_private or not parts.hostname or "@" in parts.netloc:
        raise InvalidConfigError("GITHUB_API_URL must be an https:// address, with no password in it.")
    return url


def _app_in(config: EvolveConfig) -> AppAuthStrategy | None:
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
