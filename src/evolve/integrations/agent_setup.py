"""Set up a coding agent to use Evolve, with an MCP entry and a short guide. Existing entries are kept."""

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
    """Where one coding agent keeps its MCP servers and its guides, and what it needs in them."""

    servers: str
    """The file that lists the agent's MCP servers, relative to the project."""
    guide: str
    """The file for the guide, relative to the project."""
    heading: str
    """The front matter that goes before the guide."""
    extra: Mapping[str, str]
    """Further keys that this agent needs in a server's entry."""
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


def render_guide(agent: AgentSetup) -> str:
    """Return the text of the guide for this agent."""
    return agent.heading + Path(__file__).with_name("guide.md").read_text(encoding="utf-8")


def add_server_entry(agent: AgentSetup, folder: Path) -> str | None:
    """Return the text of the agent's list of servers with Evolve added, or `None` if Evolve is already in it."""
    file = folder / agent.servers
    # Use absolute paths: an editor does not activate the project's environment, and may start in another folder.
    entry = {
        **agent.extra,
        "command": sys.executable,
        "args": ["-I", "-m", "evolve", "mcp", "--project", str(folder.resolve())],
    }
    text = read_settings_text(file) if file.exists() else ""
    is_toml = file.suffix == ".toml"
    try:
        settings: Any = tomlkit.parse(text) if is_toml else json.loads(text.strip() or "{}")
        if is_toml:
            servers = settings.setdefault("mcp_servers", tomlkit.table(True))
        else:
            servers = settings.setdefault("mcpServers", {})
        if "evolve" in servers:
            return None
        servers["evolve"] = entry
    except (ValueError, TOMLKitError, AttributeError, TypeError, RecursionError) as error:
        raise InvalidConfigError(
            f"{file} was left as it is, since it cannot be rewritten whole ({error}).\n"
            f'Fix it, or add this server there yourself, as "evolve": {json.dumps(entry)}'
        ) from error
    return tomlkit.dumps(settings) if is_toml else json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
