"""An issue or a pull request, with all that Evolve asks of GitHub's REST API about it."""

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
from evolve.integrations.github.commands import Comment, as_comment, is_bot, seconds_of
from evolve.integrations.github.messages import bounded

SILENT_WHEN_DEAD_SECONDS = 900
MARK = re.compile(r"<!-- evolve ([\w-]+) (\w+) (live|done) -->\s*")
"""Starts each reply: which comment it answers, whose it is, and whether a run is still keeping it up to date."""


@dataclass(frozen=True, kw_only=True)
class ThreadReply:
    id: int
    url: str
    key: str
    """Of the comment that it answers."""
    stamp: str
    """Of the order that wrote it."""
    is_live: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class BaseBranch:
    """The code that a thread is about."""

    url: str
    ref: str
    branch: str
    """What a pull request is opened against. A fork's code has none."""


class Thread:
    def __init__(self, account: GitHubClient, repo: str, number: int) -> None:
        self.account, self.repo, self.number = account, repo, number
        self._owner, self._name = repo.split("/")
        self._place = (self._owner, self._name, number)

    def may_write(self, login: str) -> bool:
        """Asked of GitHub, since a payload's `author_association` says MEMBER of those who may only read."""
        try:
            found = self._get(lambda hub: hub.rest.repos.get_collaborator_permission_level(*self._place[:2], login))
        except GitHubError as error:
            if error.status != 404:
                raise
            self._repository()  # It is 404 too if the repository is hidden from Evolve, which is no fault of theirs.
            return False
        return found["permission"] in ("admin", "write")

    def own_login(self) -> str | None:
        """The user whose token it is. An App's token and a workflow's have none."""
        try:
            return str(self._get(lambda hub: hub.rest.users.get_authenticated())["login"])
        except GitHubError as error:
            if error.status not in (403, 404):
                raise
            return None

    @cached_property
    def is_pull(self) -> bool:
        return self._get(lambda hub: hub.rest.issues.get(*self._place)).get("pull_request") is not None

    def base(self) -> BaseBranch:
        repository = self._repository()
        url, branch = repository["clone_url"], repository["default_branch"]
        if self.is_pull:
            pull = self._get(lambda hub: hub.rest.pulls.get(*self._place))
            if pull["state"] != "open":
                raise InvalidConfigError("This pull request is closed. Ask on an open one, or on an issue.")
            if (pull["head"]["repo"] or {}).get("id") != repository["id"]:
                return BaseBranch(url=url, ref=f"refs/pull/{self.number}/head", branch="")
            branch = pull["head"]["ref"]
        return BaseBranch(url=url, ref=f"refs/heads/{branch}", branch=branch)

    def comments(self, since: float = 0) -> list[Comment]:
        """Of every kind, oldest first."""
        after = datetime.fromtimestamp(since - 1, timezone.utc) if since else UNSET
        lists: dict[str, Request] = {
            "issue_comment": lambda hub: hub.rest.issues.list_comments(*self._place, since=after, per_page=100),
            "pull_request_review": lambda hub: hub.rest.pulls.list_reviews(*self._place, per_page=100),
            "pull_request_review_comment": lambda hub: hub.rest.pulls.list_review_comments(
                *self._place, since=after, per_page=100
            ),
        }
        items = {event: self._all(lists[event]) for event in (lists if self.is_pull else ["issue_comment"])}
        submitted = {review["id"]: review.get("submitted_at") for review in items.get("pull_request_review", ())}
        for item in items.get("pull_request_review_comment", ()):  # It was a draft until then.
            item["submitted_at"] = submitted.get(item.get("pull_request_review_id"))
        found = [as_comment(event, self.repo, self.number, item) for event in items for item in items[event]]
        return sorted((each for each in found if each and each.written >= since), key=lambda each: each.written)

    def replies(self) -> list[ThreadReply]:
        """Evolve's, oldest first. Anyone can type a mark, so only a bot's or a writer's counts."""
        marked = [item for item in self._all(self._list_conversation) if item["user"] and MARK.match(item["body"])]
        people = {item["user"]["login"] for item in marked if not is_bot(item["user"])}
        strangers = {login for login in people if not self.may_write(login)}
        return [_reply(item, item["body"]) for item in marked if item["user"]["login"] not in strangers]

    def reply(self, key: str, stamp: str, text: str, *, is_live: bool = False, over: int = 0) -> ThreadReply:
        """Edits the comment `over`, or posts one if that is not there."""
        body = self._fit(f"<!-- evolve {key} {stamp} {'live' if is_live else 'done'} -->\n{text}")
        try:
            if over:
                edited = self._get(lambda hub: hub.rest.issues.update_comment(*self._place[:2], over, body=body))
                return _reply({**edited, "id": over}, body)
        except GitHubError as error:
            if error.status != 404:
                raise
        was_sent = False

        def post_once() -> Any:
            nonlocal was_sent
            for item in self._pages(self._list_conversation) if was_sent else ():
                if item["body"].split() == body.split():
                    return item
            was_sent = True
            return _read(self._send(lambda hub: hub.rest.issues.create_comment(*self._place, body=body)))

        return _reply(self.account.patiently(post_once), body)

    def pull_from(self, branch: str) -> str | None:
        """The address of the pull request from that branch, even a closed one."""
        return self.account.patiently(lambda: self._pull_from(branch))

    def open_pull(self, branch: str, base: str, title: str, text: str) -> str:
        def create(hub: GitHub[Any]) -> Response[Any, Any]:
            return hub.rest.pulls.create(*self._place[:2], head=branch, base=base, title=title, body=self._fit(text))

        return self.account.patiently(lambda: self._pull_from(branch) or str(_read(self._send(create))["html_url"]))

    def _pull_from(self, branch: str) -> str | None:
        head = f"{self._owner}:{branch}"
        found = _read(self._send(lambda hub: hub.rest.pulls.list(*self._place[:2], head=head, state="all")))
        return next((str(pull["html_url"]) for pull in found if pull["head"]["ref"] == branch), None)

    def _fit(self, text: str) -> str:
        return bounded(self.account.mask(text))

    def _repository(self) -> Any:
        return self._get(lambda hub: hub.rest.repos.get(self._owner, self._name))

    def _list_conversation(self, hub: GitHub[Any]) -> Response[Any, Any]:
        return hub.rest.issues.list_comments(*self._place, per_page=100)

    def _send(self, request: Request) -> Response[Any, Any]:
        return self.account.send(self.repo, request)

    def _get(self, request: Request) -> Any:
        return _read(self.account.patiently(lambda: self._send(request)))

    def _all(self, first: Request) -> list[Any]:
        return self.account.patiently(lambda: list(self._pages(first)))

    def _pages(self, first: Request) -> Iterator[Any]:
        page = self._send(first)
        yield from _read(page)
        while "next" in page.raw_response.links:
            yield from _read(page := self._send(_next_of(page)))


def _read(response: Response[Any, Any]) -> Any:
    """Its JSON, where asking for a field that is not there is an error that names the request."""
    request = f"{response.raw_request.method} {response.raw_request.url.path}"

    class Fields(dict[str, Any]):
        def __missing__(self, name: str) -> NoReturn:
            raise GitHubError(f"The answer to {request} has no `{name}`, which GitHub sends. Check GITHUB_API_URL.")

    return response.json(object_hook=Fields)


def _next_of(page: Response[Any, Any]) -> Request:
    asked = page.raw_request
    url = asked.url.join(page.raw_response.links["next"]["url"])
    if (url.scheme, url.netloc) != (asked.url.scheme, asked.url.netloc):
        raise GitHubError(f"GitHub's next page is at {url.host}, where the token may not go. Check GITHUB_API_URL.")
    return lambda hub: hub.request("GET", url, headers={"X-GitHub-Api-Version": asked.headers["X-GitHub-Api-Version"]})


def _reply(item: Any, body: str) -> ThreadReply:
    mark, edited = MARK.match(body), item.get("updated_at")
    assert mark
    is_fresh = not edited or time.time() - seconds_of(edited) < SILENT_WHEN_DEAD_SECONDS
    return ThreadReply(
        id=item["id"],
        url=item.get("html_url", ""),
        key=mark[1],
        stamp=mark[2],
        is_live=mark[3] == "live" and is_fresh,
        text=body[mark.end() :],
    )
