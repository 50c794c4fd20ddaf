"""Introduces Evolve to a coding agent: its MCP entry, and a short guide. What is there already is kept."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError

_WHEN = "Use to make Python code measurably better on a score, such as speed or accuracy, with Evolve's MCP tools."
_SKILL = f"---\nname: evolve\ndescription: {_WHEN}\n---\n\n"
_RULE = f"---\ndescription: {_WHEN}\nalwaysApply: false\n---\n\n"


@dataclass(frozen=True)
class AgentSetup:
    servers: str
    guide: str
    heading: str
    extra: Mapping[str, str]
    note: str = ""


AGENTS = {
    "claude": AgentSetup(".mcp.json", ".claude/skills/evolve/SKILL.md", _SKILL, {"type": "stdio"}),
    "codex": AgentSetup(
        ".codex/config.toml",
        ".agents/skills/evolve/SKILL.md",
        _SKILL,
        {},
        "Codex reads that file only in a project that you trust, and passes no keys on: keep them in .env.",
    ),
    "cursor": AgentSetup(".cursor/mcp.json", ".cursor/rules/evolve.mdc", _RULE, {"type": "stdio"}),
    "antigravity": AgentSetup(".agents/mcp_config.json", ".agents/skills/evolve/SKILL.md", _SKILL, {}),
}


def guide_for(agent: AgentSetup) -> str:
    return agent.heading + Path(__file__).with_name("guide.md").read_text(encoding="utf-8")


def with_entry(agent: AgentSetup, folder: Path) -> str | None:
    """The new text of the agent's list of servers, or `None` if that has Evolve's entry already."""
    file = folder / agent.servers
    # An editor starts its servers with neither the project's environment active nor, always, its folder current.
    entry = {
        **agent.extra,
        "command": sys.executable,
        "args": ["-I", "-m", "evolve", "mcp", "--project", str(folder.resolve())],
    }
    text, is_toml = read_settings_text(file) if file.exists() else "", file.suffix == ".toml"
    try:
        settings: Any = tomlkit.parse(text) if is_toml else json.loads(text.strip() or "{}")
        servers = settings.setdefault(*(("mcp_servers", tomlkit.table(True)) if is_toml else ("mcpServers", {})))
        if "evolve" in servers:
            return None
        servers["evolve"] = entry
    except (ValueError, TOMLKitError, AttributeError, TypeError, RecursionError) as error:
        raise InvalidConfigError(
            f"{file} was left as it is, since it cannot be rewritten whole ({error}).\n"
            f'Mend it, or add this server there yourself, as "evolve": {json.dumps(entry)}'
        ) from error
    return tomlkit.dumps(settings) if is_toml else json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
