"""How each well-known agent is started, and how its report is read.

None of it is trusted to have the documented shape.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from evolve.program import Usage
from evolve.proposers.llm.aider.environment import NO_PRICE_DOWNLOAD

_DECODER = json.JSONDecoder()
_AIDERS_OWN_LINES = re.compile(r"\A(?s:.*?)(^Added .* to the chat\.\n)+|^(Tokens:|Cost:|Applied edit to) .*\n", re.M)


@dataclass(frozen=True, kw_only=True)
class AgentReport:
    said: str
    usage: Usage | None = None
    failed: bool = False
    """Whatever its exit code was."""


def from_result(output: str, log: str) -> AgentReport:
    """One closing object, as Claude Code and Cursor print it. Any other output is taken as plain words."""
    results = [each for each in _objects(output) if each.keys() & {"result", "total_cost_usd", "usage"}]
    if not results:
        return AgentReport(said=output)
    result = results[-1]
    by_model = list(_object(result.get("modelUsage")).values())  # Unlike `usage`, it counts subagents.
    plain, cost = [result.get("usage")], _amount(result.get("total_cost_usd"))
    sent = _total(by_model, "inputTokens", "cacheCreationInputTokens", "cacheReadInputTokens") or _total(
        plain, "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"
    )
    received = _total(by_model, "outputTokens") or _total(plain, "output_tokens")
    failed = result.get("is_error") is True
    return AgentReport(
        said=str(result.get("result") or (result.get("errors") or result.get("subtype") if failed else "")),
        usage=_usage(sent, received, cost),
        failed=failed,
    )


def from_codex(output: str, log: str) -> AgentReport:
    events = list(_objects(output))
    turns = [event.get("usage") for event in events if event.get("type") == "turn.completed"]
    errors = [_object(event.get("error")).get("message") for event in events if event.get("type") == "turn.failed"]
    items = (_object(event.get("item")) for event in events if event.get("type") == "item.completed")
    messages = [item.get("text") for item in items if item.get("type") == "agent_message"]
    return AgentReport(
        said=str((errors or messages or [output])[-1]),
        usage=_usage(_total(turns, "input_tokens"), _total(turns, "output_tokens"), None),
        failed=bool(errors),
    )


def from_aider(output: str, log: str) -> AgentReport:
    """It prints rounded figures and logs exact ones. It exits with 0 even when no request was answered."""
    sends = [event.get("properties") for event in _objects(log) if event.get("event") == "message_send"]
    cost = sum(_amount(_object(send).get("cost")) or 0 for send in sends)
    return AgentReport(
        said=_AIDERS_OWN_LINES.sub("", output),
        usage=_usage(_total(sends, "prompt_tokens"), _total(sends, "completion_tokens"), cost or None),
        failed=not sends,
    )


def _usage(sent: int, received: int, cost: float | None) -> Usage | None:
    is_known = sent or received or cost is not None
    return Usage(requests=1, input_tokens=sent, output_tokens=received, cost_usd=cost) if is_known else None


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """Those that start a line. One may go on over indented lines."""
    for part in re.split(r"\n(?=\{)", text):
        with suppress(ValueError, RecursionError):
            yield _object(_DECODER.raw_decode(part.lstrip())[0])


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _amount(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < sys.maxsize else None


def _total(records: Iterable[object], *names: str) -> int:
    return int(sum(_amount(_object(record).get(name)) or 0 for record in records for name in names))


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
    read: Callable[[str, str], AgentReport] = from_result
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
        read=from_codex,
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
        read=from_aider,
        env={**NO_PRICE_DOWNLOAD, "COLUMNS": "1000"},
    ),
}
