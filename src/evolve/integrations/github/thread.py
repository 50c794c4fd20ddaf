"""An issue or a pull request, with every request about it that Evolve sends to GitHub's REST API."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, NoReturn

from githubkit import GitHub, Response
from githubkit.utils import UNSET

from evolve.errors import InvalidConfigError
from evolve.integrations.github.client import GitHubClient, GitHubError, Request
from evolve.integrations.github.commands import Comment, is_bot, parse_comment, parse_timestamp
from evolve.integrations.github.messages import truncate

STALE_REPLY_SECONDS = 900
"""A live reply that has not been edited for this long belongs to a job that has died."""
REPLY_MARKER = re.compile(r"<!-- evolve ([\w-]+) (\w+) (live|done) -->\s*")
"""The marker at the start of each reply: the comment's key, the command's stamp, and whether its run is live."""


@dataclass(frozen=True, kw_only=True)
class ThreadReply:
    """One of Evolve's replies in a thread."""

    id: int
    url: str
    key: str
    """The key of the comment that it answers."""
    stamp: str
    """The stamp of the queued command that wrote it."""
    is_live: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class BaseBranch:
    """The code that a thread is about."""

    url: str
    ref: str
    branch: str
    """The branch that a pull request would target. It is empty for a fork's code."""


class Thread:
    """An issue or a pull request. Its public methods retry after a temporary fault."""

    def __init__(self, client: GitHubClient, repo: str, number: int) -> None:
        self.client, self.repo, self.number = client, repo, number
        self._owner, self._name = repo.split("/")
        self._place = (self._owner, self._name, number)

    def may_write(self, login: str) -> bool:
        """Ask GitHub whether a user has write access.

        A payload's `author_association` is not enough, because it is MEMBER even for members who may only read.
        """
        try:
            found = self._fetch(lambda hub: hub.rest.repos.get_collaborator_permission_level(*self._place[:2], login))
        except GitHubError as error:
            if error.status != 404:
                raise
            self._fetch_repository()  # Raise if the 404 means that Evolve cannot see the repository.
            return False
        return found["permission"] in ("admin", "write")

    def fetch_own_login(self) -> str | None:
        """Return the login of the token's user, or `None` for the token of an App or a workflow."""
        try:
            return str(self._fetch(lambda hub: hub.rest.users.get_authenticated())["login"])
        except GitHubError as error:
            if error.status not in (403, 404):
                raise
            return None

    @cached_property
    def is_pull(self) -> bool:
        """Whether this thread is a pull request."""
        return self._fetch(lambda hub: hub.rest.issues.get(*self._place)).get("pull_request") is not None

    def find_base(self) -> BaseBranch:
        """Find the code that this thread is about: a pull request's head, or else the default branch."""
        repository = self._fetch_repository()
        url, branch = repository["clone_url"], repository["default_branch"]
        if self.is_pull:
            pull = self._fetch(lambda hub: hub.rest.pulls.get(*self._place))
            if pull["state"] != "open":
                raise InvalidConfigError("This pull request is closed. Ask on an open one, or on an issue.")
            if (pull["head"]["repo"] or {}).get("id") != repository["id"]:
                return BaseBranch(url=url, ref=f"refs/pull/{self.number}/head", branch="")
            branch = pull["head"]["ref"]
        return BaseBranch(url=url, ref=f"refs/heads/{branch}", branch=branch)

    def list_comments(self, since: float = 0) -> list[Comment]:
        """List the comments, reviews and review comments that were written since a time, oldest first."""
        after = datetime.fromtimestamp(since - 1, timezone.utc) if since else UNSET
        lists: dict[str, Request] = {
            "issue_comment": lambda hub: hub.rest.issues.list_comments(*self._place, since=after, per_page=100),
            "pull_request_review": lambda hub: hub.rest.pulls.list_reviews(*self._place, per_page=100),
            "pull_request_review_comment": lambda hub: hub.rest.pulls.list_review_comments(
                *self._place, since=after, per_page=100
            ),
        }
        items = {event: self._fetch_all(lists[event]) for event in (lists if self.is_pull else ["issue_comment"])}
        submitted = {review["id"]: review.get("submitted_at") for review in items.get("pull_request_review", ())}
        for item in items.get("pull_request_review_comment", ()):  # It was a draft until its review was sent.
            item["submitted_at"] = submitted.get(item.get("pull_request_review_id"))
        found = [parse_comment(event, self.repo, self.number, item) for event in items for item in items[event]]
        return sorted((each for each in found if each and each.written >= since), key=lambda each: each.written)

    def list_replies(self) -> list[ThreadReply]:
        """List Evolve's replies, oldest first.

        Anyone can type the marker, so it counts only from a bot or a user with write access.
        """
        marked = [
            item
            for item in self._fetch_all(self._list_conversation)
            if item["user"] and REPLY_MARKER.match(item["body"])
        ]
        people = {item["user"]["login"] for item in marked if not is_bot(item["user"])}
        strangers = {login for login in people if not self.may_write(login)}
        return [_parse_reply(item, item["body"]) for item in marked if item["user"]["login"] not in strangers]

    def reply(self, key: str, stamp: str, text: str, *, is_live: bool = False, over: int = 0) -> ThreadReply:
        """Edit the comment with the id `over`, or post a new one if there is none. A retry never posts twice."""
        body = self._prepare_body(f"<!-- evolve {key} {stamp} {'live' if is_live else 'done'} -->\n{text}")
        try:
            if over:
                edited = self._fetch(lambda hub: hub.rest.issues.update_comment(*self._place[:2], over, body=body))
                return _parse_reply({**edited, "id": over}, body)
        except GitHubError as error:
            if error.status != 404:
                raise
        was_sent = False

        def post_once() -> Any:
            nonlocal was_sent
            for item in self._iterate_pages(self._list_conversation) if was_sent else ():
                if item["body"].split() == body.split():
                    return item
            was_sent = True
            return _read_json(self._send(lambda hub: hub.rest.issues.create_comment(*self._place, body=body)))

        return _parse_reply(self.client.retry(post_once), body)

    def find_pull(self, branch: str) -> str | None:
        """Return the address of the pull request from a branch, even a closed one, or `None`."""
        return self.client.retry(lambda: self._find_pull_once(branch))

    def open_pull(self, branch: str, base: str, title: str, text: str) -> str:
        """Open a pull request from `branch` unless there is one, and return its address."""

        def create(hub: GitHub[Any]) -> Response[Any, Any]:
            return hub.rest.pulls.create(
                *self._place[:2], head=branch, base=base, title=title, body=self._prepare_body(text)
            )

        return self.client.retry(
            lambda: self._find_pull_once(branch) or str(_read_json(self._send(create))["html_url"])
        )

    def _find_pull_once(self, branch: str) -> str | None:
        head = f"{self._owner}:{branch}"
        found = _read_json(self._send(lambda hub: hub.rest.pulls.list(*self._place[:2], head=head, state="all")))
        return next((str(pull["html_url"]) for pull in found if pull["head"]["ref"] == branch), None)

    def _prepare_body(self, text: str) -> str:
        """Mask the secrets in a text, and cut it to GitHub's limit."""
        return truncate(self.client.mask(text))

    def _fetch_repository(self) -> Any:
        return self._fetch(lambda hub: hub.rest.repos.get(self._owner, self._name))

    def _list_conversation(self, hub: GitHub[Any]) -> Response[Any, Any]:
        return hub.rest.issues.list_comments(*self._place, per_page=100)

    def _send(self, request: Request) -> Response[Any, Any]:
        return self.client.send(self.repo, request)

    def _fetch(self, request: Request) -> Any:
        return _read_json(self.client.retry(lambda: self._send(request)))

    def _fetch_all(self, first: Request) -> list[Any]:
        return self.client.retry(lambda: list(self._iterate_pages(first)))

    def _iterate_pages(self, first: Request) -> Iterator[Any]:
        page = self._send(first)
        yield from _read_json(page)
        while "next" in page.raw_response.links:
            yield from _read_json(page := self._send(_build_next_request(page)))


def _read_json(response: Response[Any, Any]) -> Any:
    """Parse a response's JSON. Reading a missing field raises a `GitHubError` that names the request."""
    request = f"{response.raw_request.method} {response.raw_request.url.path}"

    class Fields(dict[str, Any]):
        def __missing__(self, name: str) -> NoReturn:
            raise GitHubError(f"The answer to {request} has no `{name}`, which GitHub sends. Check GITHUB_API_URL.")

    return response.json(object_hook=Fields)


def _build_next_request(page: Response[Any, Any]) -> Request:
    """Build the request for the next page. It must be on the same host, because it carries the token."""
    previous = page.raw_request
    url = previous.url.join(page.raw_response.links["next"]["url"])
    if (url.scheme, url.netloc) != (previous.url.scheme, previous.url.netloc):
        raise GitHubError(f"GitHub's next page is at {url.host}, where the token may not go. Check GITHUB_API_URL.")
    return lambda hub: hub.request(
        "GET", url, headers={"X-GitHub-Api-Version": previous.headers["X-GitHub-Api-Version"]}
    )


def _parse_reply(item: Any, body: str) -> ThreadReply:
    """Build a `ThreadReply` from a comment whose body starts with the marker."""
    mark, edited = REPLY_MARKER.match(body), item.get("updated_at")
    assert mark
    is_fresh = not edited or time.time() - parse_timestamp(edited) < STALE_REPLY_SECONDS
    return ThreadReply(
        id=item["id"],
        url=item.get("html_url", ""),
        key=mark[1],
        stamp=mark[2],
        is_live=mark[3] == "live" and is_fresh,
        text=body[mark.end() :],
    )
