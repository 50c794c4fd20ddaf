"""What requests and answers hold."""

from typing import Annotated, Any, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from evolve.events import MAX_GUIDANCE
from evolve.integrations.server.auth import Role
from evolve.program import Status
from evolve.runner.history import Stage

_Item = TypeVar("_Item")
Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=200)]


class Page(BaseModel, Generic[_Item]):
    items: list[_Item]
    total: int
    next: int | None = Field(description="The `offset` of the next page, if there is one.")


def page(items: list[Any], offset: int, limit: int, total: int) -> dict[str, Any]:
    return {"items": items, "total": total, "next": offset + limit if offset + limit < total else None}


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NewTask(_Asked):
    code: str = Field(min_length=1, description="A script with the decorators, or bare code. It becomes `main.py`.")
    blueprint: str | None = Field(
        None, max_length=100, description="For bare code, a name from `evolve blueprint list`."
    )
    goal: str = Field("", max_length=MAX_GUIDANCE)
    files: dict[str, str] = Field({}, description="Other files of its project, by path.")
    settings: dict[str, Any] = Field({}, description="These can narrow the operator's, and never widen them.")


class Guidance(_Asked):
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_GUIDANCE)]


class Question(Guidance):
    programs: list[Annotated[int, Field(ge=0)]] = Field([], max_length=4, description="Those that it is about.")


class Review(_Asked):
    parents: list[Annotated[int, Field(ge=0)]] = Field([], max_length=20, description="Programs to go on from.")


class NewToken(_Asked):
    name: str
    role: Role


class Token(BaseModel):
    name: str
    role: Role
    created: float


class Secret(BaseModel):
    token: str = Field(description="It is shown only this once.")


class Steering(BaseModel):
    note: str = Field("", description="What the sender should know, if anything.")


class Audited(BaseModel):
    time: float
    who: str
    address: str
    action: str
    status: int


class RunRow(BaseModel):
    run: str
    stage: Stage
    progress: float
    started: float
    script: str
    goal: str
    improved: bool


class ProgramRow(BaseModel):
    id: str
    number: int
    parents: list[int]
    status: Status
    metrics: dict[str, Any]
    idea: str


class Problem(BaseModel):
    detail: str
