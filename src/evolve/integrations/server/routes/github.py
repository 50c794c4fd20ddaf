"""The route that GitHub delivers events to. It checks a signature in place of a token."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from fastapi import APIRouter, HTTPException, Request

from evolve.errors import importing_extra
from evolve.runner.tasks.service import TaskService


@contextmanager
def open_github_routes(task_service: TaskService, repositories: Sequence[str]) -> Iterator[APIRouter]:
    """Yield the webhook's router, and carry out its commands until the block ends.

    The router is empty if there are no repositories.
    """
    router = APIRouter(tags=["github"])
    if not repositories:
        yield router
        return
    with importing_extra("github", "`--github`"):
        from evolve.integrations.github.webhook import GitHubWebhook
    webhook = GitHubWebhook(task_service, repositories)

    @router.post("/github/webhook", status_code=202)
    async def take_delivery(request: Request) -> dict[str, str]:
        """Receive an event from GitHub, and carry out its command after responding.

        The `state` is `accepted`, `repeated` or `ignored`.
        """
        body = await request.body()
        if not webhook.is_signed(body, request.headers.get("x-hub-signature-256", "")):
            raise HTTPException(401, "`X-Hub-Signature-256` does not match. Give both sides the same webhook secret.")
        request.state.subject = request.headers.get("x-github-delivery", "")
        return {"state": await asyncio.to_thread(webhook.receive, request.headers.get("x-github-event", ""), body)}

    with closing(webhook):
        yield router
