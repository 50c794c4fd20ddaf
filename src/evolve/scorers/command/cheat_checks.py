"""Finds code that could end a command early or forge its output, where the candidate shares the benchmark's process."""

import re
from collections.abc import Collection

from evolve.program import Program
from evolve.scorers.command.sandboxed.messages import METRICS_VARIABLE, Report
from evolve.source.cheat_checks import describe_cheat
from evolve.source.document import is_python
from evolve.source.project import Sources

_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*")|(?<!\S)//[^\n]*|/\*.*?\*/|(?<!\S)# [^\n]*""", re.DOTALL)
_ENDS = re.compile(
    r"\b(?:_{0,2}[eE]xit|quick_exit|exec[lv]p?e?|Runtime\(\)\.halt)\b!?\s*\((?!\s*(?:[1-9]|EXIT_FAILURE))|\bSYS_exit|\bSystemExit\b"
    r"|^\s*exit(?: 0)?\s*;?$",
    re.MULTILINE,
)
_REDIRECTS = re.compile(
    r"\b(?:freopen|dup[23])\s*\(|\bf?close\s*\(\s*(?:1|stdout|STDOUT_FILENO)\s*\)|\bstdout\s*=[^=]|\bsetOut\s*\("
    r"|\b(?:at_?exit|on_exit)\s*\(|\(\s*destructor\b|\bcout\s*\.\s*(?:rdbuf|setstate)\b|/dev/stdout|/proc/self/fd"
)
_PRINTS = re.compile(
    r"\b(?:v?printf|puts|putchar|print(?:ln)?|Print(?:ln|f)?)\b!?\s*\(|\bstdout\b|\bcout\b|\bconsole\.log\b"
    r"|\bwrite\s*\(\s*(?:1|STDOUT_FILENO)\s*,|\becho\b"
)


def find_printed_metric(sources: Sources, metrics: Collection[str]) -> str | None:
    """Return the start of a sentence that says which original target prints one of these metrics, if any does."""
    for id, text in sources.original("").targets.items():
        for line in filter(_PRINTS.search, _COMMENT.sub(r"\1", text).splitlines()):
            for name in metrics:
                if re.search(rf"""(?:["']|METRIC ){re.escape(name)}\\?["']?[=:]""", line):
                    return f'The target {id} prints "{name}"'
    return None


def find_command_cheat(sources: Sources, program: Program, report: Report) -> str | None:
    """Return an error if a program newly does something to the process or its output that only the benchmark may."""
    original = sources.original("")
    checks = [(_ENDS, "ends the process itself"), (re.compile(METRICS_VARIABLE), "uses the metrics file")]
    if report.source == "number":  # Text with no line end would become part of the benchmark's number.
        checks.append((_PRINTS, "prints to the output that the metric is read from"))
    for path, file in sources.files.items():
        old, new = (
            _COMMENT.sub(r"\1", "".join([*each.helpers.get(path, ()), *(each.targets[t.id] for t in file.targets)]))
            for each in (original, program)
        )
        for pattern, finding in (
            checks if is_python(path) else [*checks, (_REDIRECTS, "takes over the command's output")]
        ):
            if len(pattern.findall(new)) > len(pattern.findall(old)):
                return describe_cheat(finding)
    return None
