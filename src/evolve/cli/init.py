"""`evolve init`: write starter files, or set up a coding agent."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from evolve.cli.terminal import exit_on_error, say
from evolve.errors import EvolveError, InvalidConfigError, describe_missing_extra
from evolve.source.patch import write_all

_SCRIPT = """\
import math

from evolve import evolve, main_entrypoint


@evolve(goal="Approximate the sine from 0 to pi/2 with plain arithmetic")
def approximate(x):
    return 0.5 * x


@main_entrypoint
def main():
    points = [i * math.pi / 100 for i in range(51)]
    error, where = max((abs(approximate(x) - math.sin(x)), x) for x in points)
    return {"fitness": -error, "feedback": f"The largest error is at x = {where:.2f}."}


if __name__ == "__main__":
    print(main())
"""
_SETTINGS = """\
{
  "primary_metric": "fitness",
  "direction": "maximize",
  "timeout": 60
}
"""


def init(
    folder: Annotated[Path, typer.Argument(help="The folder to write them in.")] = Path(),
    agent: Annotated[
        str | None,
        typer.Option(help="Instead, write an MCP entry and a guide for claude, codex, cursor or antigravity."),
    ] = None,
) -> None:
    """Write a starter script and an evolve.json. Existing files are kept."""
    with exit_on_error():
        if agent is not None:
            _set_up_agent(agent, folder)
            return
        _create_file(folder / "main.py", _SCRIPT)
        _create_file(folder / "evolve.json", _SETTINGS)
    say(f"Next: python {folder / 'main.py'} --evolve")
    say("To use a model, put OPENROUTER_API_KEY in .env, or set `api_base` to a local server.", "dim")


def _set_up_agent(name: str, folder: Path) -> None:
    """Add Evolve's MCP entry and guide to a coding agent's files in `folder`."""
    from evolve.integrations.agent_setup import AGENTS, add_server_entry, render_guide

    if (agent := AGENTS.get(name.strip().lower())) is None:
        raise InvalidConfigError(f'--agent cannot be "{name}". It is one of {", ".join(AGENTS)}.')
    file, servers = folder / agent.servers, add_server_entry(agent, folder)
    if servers is None:
        say(f"Kept {file}, which has an entry for Evolve.")
    elif file.exists():
        write_all({file.resolve(): servers.encode()})
        say(f"Added Evolve to {file}.")
    else:
        _create_file(file, servers)
    _create_file(folder / agent.guide, render_guide(agent))
    say(f"The entry holds this machine's paths, so each user runs this command. {agent.note}".strip(), "dim")
    if not find_spec("mcp"):
        say(describe_missing_extra("mcp", "The server"), "yellow")


def _create_file(file: Path, content: str) -> None:
    """Write a new file and say so. A file that exists is kept."""
    if file.exists() or file.is_symlink():
        say(f"Kept {file}, which exists.")
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8")
    except OSError as error:
        raise EvolveError(f"Cannot write {file}: {error.strerror}.") from error
    say(f"Wrote {file}.")
