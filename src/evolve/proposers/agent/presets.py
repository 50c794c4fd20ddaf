"""How each well-known agent is started with nobody to answer it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch

from evolve.model.aider_environment import NO_PRICE_DOWNLOAD
from evolve.proposers.agent import reports

PROMPT_FILE, OUTPUT_FILE, LOG_FILE = ".evolve/prompt.md", ".evolve/output", ".evolve/log"
"""In the agent's copy of the project."""
_KEPT_OUT = (".aider*", ".claude", ".codex", ".cursor", ".mcp.json", ".evolve")


def is_kept_out(name: str) -> bool:
    """A file or folder by which a project could give the agent hooks to run, or another server to send its key to."""
    return any(fnmatch(name.lower(), pattern) for pattern in _KEPT_OUT)


@dataclass(frozen=True, kw_only=True)
class Preset:
    program: str = ""
    flags: str = ""
    read: Callable[[str, str], reports.Report] = reports.from_result
    """From its standard output and its `LOG_FILE`."""
    credential: str | None = None
    """The variable that it is given, unless `agent_env` names others."""
    env: Mapping[str, str] = field(default_factory=dict)
    cost_flag: str | None = None
    """Takes the dollars that it may spend."""
    cannot_keep: tuple[str, ...] = ()
    """The budgets that it reports no figure for."""


PRESETS = {
    "claude": Preset(
        program="claude",
        flags="--print --bare --output-format json --permission-mode acceptEdits",
        credential="ANTHROPIC_API_KEY",
        cost_flag="--max-budget-usd",
    ),
    "codex": Preset(
        program="codex",
        # Its own sandbox cannot start inside Evolve's, which already holds it.
        flags="exec --json --skip-git-repo-check --sandbox danger-full-access",
        read=reports.from_codex,
        credential="CODEX_API_KEY",
        cannot_keep=("max_cost",),
    ),
    "cursor": Preset(
        program="cursor-agent",
        # Without `--force`, some versions only propose their edits. Evolve's sandbox holds what it then may run.
        flags="--print --force --trust --output-format json {prompt}",
        credential="CURSOR_API_KEY",
        cannot_keep=("max_cost", "max_total_tokens"),
    ),
    "aider": Preset(
        program="aider",
        flags="{files} --message-file {prompt_file} --yes-always --no-git --no-stream --no-pretty --no-fancy-input "
        "--no-auto-lint --no-suggest-shell-commands --no-detect-urls --no-check-update --no-show-release-notes "
        f"--no-show-model-warnings --no-analytics --analytics-log {LOG_FILE}",
        read=reports.from_aider,
        env={**NO_PRICE_DOWNLOAD, "COLUMNS": "1000"},
    ),
}
