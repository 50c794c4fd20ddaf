"""How each well-known agent is started, and how its output is parsed.

The parsers do not rely on an agent's output having its documented form.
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

PROMPT_FILE, OUTPUT_FILE, LOG_FILE = ".evolve/prompt.md", ".evolve/output", ".evolve/log"
"""These paths are relative to the agent's copy of the project."""
_AGENT_CONFIG_PATTERNS = (".aider*", ".claude", ".codex", ".cursor", ".mcp.json", ".evolve")


@dataclass(frozen=True, kw_only=True)
class AgentReport:
    """What an agent reported about its work."""

    message: str
    usage: Usage | None = None
    failed: bool = False
    """Whether it reported a failure, whatever its exit code was."""


def parse_json_result(output: str, log: str) -> AgentReport:
    """Parse one final JSON object, as Claude Code and Cursor print it. Any other output is used as plain text."""
    results = [each for each in _find_json_objects(output) if each.keys() & {"result", "total_cost_usd", "usage"}]
    if not results:
        return AgentReport(message=output)
    result = results[-1]
    by_model = list(_to_dict(result.get("modelUsage")).values())  # Unlike `usage`, it counts subagents.
    plain = [result.get("usage")]
    cost = _to_amount(result.get("total_cost_usd"))
    sent = _sum_fields(by_model, "inputTokens", "cacheCreationInputTokens", "cacheReadInputTokens") or _sum_fields(
        plain, "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"
    )
    received = _sum_fields(by_model, "outputTokens") or _sum_fields(plain, "output_tokens")
    failed = result.get("is_error") is True
    return AgentReport(
        message=str(result.get("result") or (result.get("errors") or result.get("subtype") if failed else "")),
        usage=_make_usage(sent, received, cost),
        failed=failed,
    )


def parse_codex_events(output: str, log: str) -> AgentReport:
    """Parse the JSON events that Codex prints."""
    events = list(_find_json_objects(output))
    turns = [event.get("usage") for event in events if event.get("type") == "turn.completed"]
    errors = [_to_dict(event.get("error")).get("message") for event in events if event.get("type") == "turn.failed"]
    items = (_to_dict(event.get("item")) for event in events if event.get("type") == "item.completed")
    messages = [item.get("text") for item in items if item.get("type") == "agent_message"]
    return AgentReport(
        message=str((errors or messages or [output])[-1]),
        usage=_make_usage(_sum_fields(turns, "input_tokens"), _sum_fields(turns, "output_tokens"), None),
        failed=bool(errors),
    )


def parse_aider_output(output: str, log: str) -> AgentReport:
    """Parse Aider's output, and take the usage from its log, because it prints only rounded figures.

    Aider exits with 0 even when no request was answered, so a log without a request counts as a failure.
    """
    sends = [event.get("properties") for event in _find_json_objects(log) if event.get("event") == "message_send"]
    cost = sum(_to_amount(_to_dict(send).get("cost")) or 0 for send in sends)
    return AgentReport(
        message=_AIDERS_OWN_LINES.sub("", output),
        usage=_make_usage(_sum_fields(sends, "prompt_tokens"), _sum_fields(sends, "completion_tokens"), cost or None),
        failed=not sends,
    )


def _make_usage(sent: int, received: int, cost: float | None) -> Usage | None:
    """Return the usage of one request, or `None` if no figure is known."""
    is_known = sent or received or cost is not None
    return Usage(requests=1, input_tokens=sent, output_tokens=received, cost_usd=cost) if is_known else None


def _find_json_objects(text: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON objects that start a line. An object may continue over indented lines."""
    for part in re.split(r"\n(?=\{)", text):
        with suppress(ValueError, RecursionError):
            yield _to_dict(_DECODER.raw_decode(part.lstrip())[0])


def _to_dict(value: object) -> dict[str, Any]:
    """Return the value if it is a dict, or else an empty dict."""
    return value if isinstance(value, dict) else {}


def _to_amount(value: object) -> float | None:
    """Return the value if it is a plausible count or cost, or else `None`."""
    return value if isinstance(value, int | float) and 0 <= value < sys.maxsize else None


def _sum_fields(records: Iterable[object], *names: str) -> int:
    """Add up the named fields of all the records."""
    return int(sum(_to_amount(_to_dict(record).get(name)) or 0 for record in records for name in names))


def is_agent_config(name: str) -> bool:
    """Return whether a file or folder of this name configures an agent.

    The agent's copy leaves those out, because they could give it hooks to run, or another server to send its key to.
    """
    return any(fnmatch(name.lower(), pattern) for pattern in _AGENT_CONFIG_PATTERNS)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """How to start one well-known agent, and how to parse its output."""

    program: str = ""
    flags: str = ""
    read: Callable[[str, str], AgentReport] = parse_json_result
    """Parses the agent's standard output and its `LOG_FILE`."""
    credential: str | None = None
    """The variable that it is given, unless `agent_env` names others."""
    env: Mapping[str, str] = field(default_factory=dict)
    cost_flag: str | None = None
    """The flag that limits the dollars that it may spend."""
    unreported_budgets: tuple[str, ...] = ()
    """The budget settings that cannot be enforced, because the agent reports no figure for them."""


PRESETS = {
    "claude": Preset(
        program="claude",
        flags="--print --bare --output-format json --permission-mode acceptEdits",
        credential="ANTHROPIC_API_KEY",
        cost_flag="--max-budget-usd",
    ),
    "codex": Preset(
        program="codex",
        # Its own sandbox cannot start inside Evolve's, which already confines it.
        flags="exec --json --skip-git-repo-check --sandbox danger-full-access",
        read=parse_codex_events,
        credential="CODEX_API_KEY",
        unreported_budgets=("max_cost",),
    ),
    "cursor": Preset(
        program="cursor-agent",
        # Without `--force`, some versions only propose their edits. Evolve's sandbox confines what it runs.
        flags="--print --force --trust --output-format json {prompt}",
        credential="CURSOR_API_KEY",
        unreported_budgets=("max_cost", "max_total_tokens"),
    ),
    "aider": Preset(
        program="aider",
        flags="{files} --message-file {prompt_file} --yes-always --no-git --no-stream --no-pretty --no-fancy-input "
        "--no-auto-lint --no-suggest-shell-commands --no-detect-urls --no-check-update --no-show-release-notes "
        f"--no-show-model-warnings --no-analytics --analytics-log {LOG_FILE}",
        read=parse_aider_output,
        env={**NO_PRICE_DOWNLOAD, "COLUMNS": "1000"},
    ),
}
