"""Team templates: files that name a team's roles, and say how they work together."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from evolve import config_types, toml_files
from evolve.events import JUDGE
from evolve.toml_files import Registry

Pattern = Literal["sequential", "supervisor", "fan_out", "handoff", "evaluator_optimizer"]
DONE = "done"
"""What a role names in place of the next one, to end the team's work."""
TOOLS = ("read_file", "search_files", "recall_lessons", "try_draft")
_RESERVED_NAMES = (DONE, JUDGE, "lessons", "example")
"""Names that no role may have. A role's requests are stored under its name, and these mean something else there."""


def _validate_role_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise ValueError("it should be one word of small letters, digits and _")
    if name in _RESERVED_NAMES:
        raise ValueError(f'Evolve uses "{name}" itself. Choose another name')
    return name


def _validate_tool_name(name: str) -> str:
    if name not in TOOLS and not re.fullmatch(r"mcp(:[\w-]+)?", name):
        raise ValueError(f"it should be {', '.join(TOOLS)}, mcp or mcp:SERVER")
    return name


class Role(toml_files.TomlTable):
    """One member of a team: its instructions, what it produces, and its model and tools."""

    name: Annotated[str, AfterValidator(_validate_role_name)]
    instructions: config_types.Text
    gives: Literal["notes", "code", "score"] = "notes"
    model: config_types.Text | None = None
    tools: list[Annotated[str, AfterValidator(_validate_tool_name)]] = Field(default_factory=list)
    tool_rounds: Annotated[int, config_types.Number, Field(ge=1, le=50)] = 4
    """How many replies with tool calls it may give in one turn, before it must answer."""
    hands_to: list[str] = Field(default_factory=list)
    """The roles that it may name as the next, and `done` if it may end the work. Empty for all of those."""

    def uses(self, server: str) -> bool:
        """Return whether the role may call the tools of this MCP server."""
        return "mcp" in self.tools or f"mcp:{server}" in self.tools


class Retry(toml_files.TomlTable):
    """What to do when a role's answer cannot be used. Requests that get no answer are retried by the model's client."""

    attempts: Annotated[int, config_types.Number, Field(ge=1, le=10)] = 2
    then: Literal["skip", "reject"] = "skip"


class Template(toml_files.TomlTable):
    """A team's roles, and the pattern in which they take turns.

    A template is safe to share: it has no field that could widen a sandbox, start a program, or say where a key goes.
    """

    description: str = ""
    pattern: Pattern
    max_turns: Annotated[int, config_types.Number, Field(ge=1, le=100)] = 8
    threshold: Annotated[float, config_types.Number, Field(ge=0, le=10)] = 8
    retry: Retry = Retry()
    roles: Annotated[list[Role], Field(min_length=1, max_length=20)]

    @model_validator(mode="after")
    def _validate_roles(self) -> "Template":
        """Raise `ValueError` if the roles cannot produce code in this pattern."""
        names, gives = [role.name for role in self.roles], [role.gives for role in self.roles]
        if len(set(names)) < len(names):
            raise ValueError("two roles have one name")
        if "code" not in gives:
            raise ValueError('no role writes code. Give one `gives = "code"`')
        if self.pattern != "sequential" and len(names) < 2:
            raise ValueError(f"the pattern {self.pattern} needs two roles or more")
        if self.pattern == "evaluator_optimizer" and gives != ["code", "score"]:
            raise ValueError("the pattern evaluator_optimizer takes a role that gives code, then one that gives score")
        if self.pattern == "fan_out" and (gives[-1] != "code" or "score" in gives):
            raise ValueError("in the pattern fan_out the last role merges, so it must give code, and none gives score")
        if self.pattern == "supervisor" and gives[0] != "notes":
            raise ValueError("in the pattern supervisor the first role leads, so it must give notes")
        if "score" in gives[: gives.index("code") if self.pattern == "sequential" else 1]:
            raise ValueError("a role gives a score before there is any code. Move it further down")
        if self.max_turns < (needed := len(names) if self.pattern in ("sequential", "fan_out") else 2):
            raise ValueError(f"`max_turns` is too low for these roles. Make it {needed} or more")
        for role in self.roles:
            if role.hands_to and self.pattern != "handoff":
                raise ValueError(f"{role.name} has `hands_to`, which only the pattern handoff reads")
            if unknown := [name for name in role.hands_to if name not in (*names, DONE)]:
                raise ValueError(f'{role.name} hands to "{unknown[0]:.50}", but the roles are {", ".join(names)}')
        return self


REGISTRY = Registry(noun="team template", command="template", model=Template, folder=Path(__file__).parent)
