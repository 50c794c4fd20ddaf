"""The routes that list the runs, and compare some of them."""

from collections import Counter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from evolve.integrations.server.dashboard.comparison import build_comparison
from evolve.integrations.server.middleware import Viewer
from evolve.integrations.server.schemas import Limit, Offset, Page, build_page
from evolve.runner.account import RunAccount, State
from evolve.runner.tasks.service import TaskService
from evolve.serialization import to_plain

MAX_COMPARED = 8

_Sort = Literal["started", "state", "title", "original", "best", "candidates", "cost_usd", "seconds", "why"]
_Group = State | Literal["live", "improved"]
_Id = Annotated[str, Field(pattern=r"^\w{1,40}$")]


class RunList(Page[RunAccount]):
    """One page of the runs and tasks."""

    counts: dict[str, int] = Field(description="How many of all the runs each `state` would give, and `all`.")


def build_run_list_routes(task_service: TaskService) -> APIRouter:
    """Build the routes that list and compare runs."""
    router = APIRouter(prefix="/api", tags=["runs"])

    @router.get("/runs", responses={200: {"model": RunList}})
    def list_runs(
        _: Viewer,
        offset: Offset = 0,
        limit: Limit = 50,
        state: Annotated[_Group | None, Query(description="Only the runs in this state or group.")] = None,
        search: Annotated[str, Query(max_length=200, description="Words that each run must mention.")] = "",
        run: Annotated[list[_Id] | None, Query(max_length=200, description="Only the runs with these ids.")] = None,
        sort: _Sort = "started",
        descending: Annotated[bool, Query(description="For a score, this puts the better ones first.")] = True,
        latest: Annotated[int | None, Query(ge=1, description="Read only this many runs, the last created.")] = None,
    ) -> Any:
        """List the runs and the tasks that have no run yet, newest first. A plan stands for its stages."""
        accounts, words = task_service.accounts(latest), search.casefold().split()
        chosen = [
            each
            for each in accounts
            if (not state or state in _list_groups(each)) and (not run or each.run in run) and _mentions(each, words)
        ]
        rows = _sort_accounts(chosen, sort, descending=descending)[offset : offset + limit]
        counts = Counter(group for each in accounts for group in _list_groups(each))
        return {**build_page(to_plain(rows), offset, limit, len(chosen)), "counts": {"all": len(accounts), **counts}}

    @router.get("/comparison")
    def compare_runs(_: Viewer, run: Annotated[list[_Id], Query(max_length=MAX_COMPARED)]) -> dict[str, Any]:
        """Return the accounts and curves of some runs, and the settings in which they differ.

        It is for the page, and may change.
        """
        return build_comparison(task_service, run)

    return router


def _list_groups(account: RunAccount) -> list[str]:
    """Return the values of `state` that select a run."""
    return [account.state, *(["live"] if account.is_live else []), *(["improved"] if account.improved else [])]


def _mentions(account: RunAccount, words: list[str]) -> bool:
    if not words:
        return True
    named = (account.run, account.title, account.goal, account.script, account.metric, account.state, account.why)
    text = " ".join([*named, *account.targets, *account.models, account.error or ""]).casefold()
    return all(word in text for word in words)


def _sort_accounts(accounts: list[RunAccount], sort: _Sort, *, descending: bool) -> list[RunAccount]:
    """Sort accounts that are given oldest first. Ties go to the newest, and a run without the figure comes last.

    Scores of different metrics say nothing of each other, so each metric's runs stay together.
    """
    is_score = sort in ("original", "best")

    def read(account: RunAccount) -> Any:
        value = to_plain(getattr(account, sort))
        if isinstance(value, str):
            return value.casefold()
        return -value if is_score and value is not None and account.direction == "minimize" else value

    pairs = [(read(account), account) for account in reversed(accounts)]
    known = sorted((pair for pair in pairs if pair[0] is not None), key=lambda pair: pair[0], reverse=descending)
    if is_score:
        known.sort(key=lambda pair: (pair[1].metric, pair[1].direction))
    return [account for _, account in known] + [account for value, account in pairs if value is None]
