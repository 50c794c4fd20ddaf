"""The bodies of the REST API's requests and responses."""

from typing import Annotated, Any, Generic, TypeVar

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from evolve.events import MAX_GUIDANCE
from evolve.integrations.server.auth import Role
from evolve.program import Status

_Item = TypeVar("_Item")
Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=200)]
RunId = Annotated[str, Path(pattern=r"^\w{1,40}$", description="A run's id, which is also its task's.")]


class Page(BaseModel, Generic[_Item]):
    """One page of a list."""

    items: list[_Item]
    total: int
    next: int | None = Field(description="The `offset` of the next page, if there is one.")


def build_page(items: list[Any], offset: int, limit: int, total: int) -> dict[str, Any]:
    """Build the body of a `Page` from its items and its position in the whole list."""
    return {"items": items, "total": total, "next": offset + limit if offset + limit < total else None}


class _RequestBody(BaseModel):
    """The base of request bodies, which refuse unknown fields."""

    model_config = ConfigDict(extra="forbid")


class NewTask(_RequestBody):
    """A request to start a task."""

    code: str = Field(min_length=1, description="A script with the decorators, or bare code. It becomes `main.py`.")
    blueprint: str | None = Field(
        None, max_length=100, description="For bare code, a name from `evolve blueprint list`."
    )
    goal: str = Field("", max_length=MAX_GUIDANCE)
    files: dict[str, str] = Field({}, description="Other files of its project, by path.")
    settings: dict[str, Any] = Field({}, description="These can tighten the operator's settings, but not loosen them.")


class Guidance(_RequestBody):
    """Text to add to a run's prompts."""

    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_GUIDANCE)]


class Question(Guidance):
    """A question about a run."""

    programs: list[Annotated[int, Field(ge=0)]] = Field([], max_length=4, description="The programs it is about.")


class Review(_RequestBody):
    """The answer to a plan's review."""

    parents: list[Annotated[int, Field(ge=0)]] = Field([], max_length=20, description="Programs to continue from.")


class Stop(_RequestBody):
    """A request to stop a run."""

    at_once: bool | None = Field(None, description="Whether to drop the work in flight. Unset, a second stop does.")


class NewToken(_RequestBody):
    """A request to create a token."""

    name: str
    role: Role


class Token(BaseModel):
    """A token's name, role and creation time, without the token itself."""

    name: str
    role: Role
    created: float


class Secret(BaseModel):
    """A new token."""

    token: str = Field(description="It is shown only this once.")


class SteeringReply(BaseModel):
    """The response to a request that steers a run."""

    note: str = Field("", description="What the sender should know, if anything.")


class AuditEntry(BaseModel):
    """One entry of the audit log."""

    time: float
    who: str
    address: str
    action: str
    status: int


class ProgramRow(BaseModel):
    """One program in a list of programs."""

    id: str
    number: int
    parents: list[int]
    status: Status
    metrics: dict[str, Any]
    idea: str
    cause: str | None = Field(description="The line of its error that says why it has no score.")


class Problem(BaseModel):
    """The reason why a request was refused."""

    detail: str
