"""Recognises a task's folder, and finds its program and its evaluator."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evolve.errors import InvalidConfigError

_PROGRAM_NAMES = ("initial_program", "init_program", "initial", "initial_prompt")
_LAYOUTS = (
    "OpenEvolve's and SkyDiscover's have evaluator.py, or evaluator/evaluate.sh. "
    "ShinkaEvolve's have evaluate.py and a program named initial.*."
)
_PYTHON_CALL = re.compile(
    r"""(?:exec )?python[\d.]* +["']?(?:\S*/)?(?P<script>\w+\.py)["']? +"?\$\{?(?P<program>\w+)\}?"?"""
    r"""(?: +"?\$\{?(?P<mode>\w+)\}?"?)?"""
)
_ARGUMENT = re.compile(r"""(\w+)="?\$\{?([12])(?::-\w+)?\}?"?""")
_WITHOUT_EFFECT = re.compile(r"|#.*|set [-+].*|echo .*>> *\S+\.log")
_MODE = re.compile(r"\$\{?[2@*]")


@dataclass(frozen=True, kw_only=True)
class TaskLayout:
    """The files of a task. Their paths are relative to its folder."""

    kind: Literal["function", "results folder", "printed JSON"]
    """As `TaskSpec.protocol`."""
    evaluator: str
    program: str | None
    takes_mode: bool = False


def find_layout(folder: Path) -> TaskLayout:
    """Return the layout of a task's folder.

    Raises:
        InvalidConfigError: If it has none of the known layouts, or several starting programs.
    """
    program = _find_program(folder)
    if (folder / "evaluate.py").is_file() and program and Path(program).stem == "initial":
        return TaskLayout(kind="results folder", evaluator="evaluate.py", program=program)
    if (folder / "evaluator.py").is_file():
        return TaskLayout(kind="function", evaluator="evaluator.py", program=program)
    if (folder / "evaluator" / "evaluate.sh").is_file():
        return _read_shell_script(folder, program)
    found = ", ".join(sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))[:12])
    raise InvalidConfigError(
        f"{folder} is no task of a known layout. It holds: {found or 'nothing'}.\n{_LAYOUTS}\n"
        "Name such a folder, or a script with a @main_entrypoint, or give a benchmark with --command."
    )


def _find_program(folder: Path) -> str | None:
    for name in _PROGRAM_NAMES:
        if (folder / name).is_dir() and name != "initial":
            raise InvalidConfigError(
                f"{folder / name} is a folder, and a task's program is one file.\n"
                "For a program of several files, give its benchmark with --command and the files with --targets."
            )
        found = sorted(path.name for path in folder.glob(f"{name}.*") if path.stem == name and path.is_file())
        marked = [each for each in found if b"EVOLVE-BLOCK-START" in (folder / each).read_bytes()]
        if len(found := marked or found) > 1:
            raise InvalidConfigError(f"{folder} has several starting programs: {', '.join(found)}. Keep one.")
        if found:
            return found[0]
    return None


def _read_shell_script(folder: Path, program: str | None) -> TaskLayout:
    """Return the layout of a task with an `evaluate.sh`. If that only calls a Python file, the file takes its place."""
    text = (folder / "evaluator" / "evaluate.sh").read_text(errors="replace")
    lines = [line for line in map(str.strip, text.splitlines()) if not _WITHOUT_EFFECT.fullmatch(line)]
    if call := _match_python_call(lines):
        script = f"evaluator/{call['script']}"
        if (folder / script).is_file():
            return TaskLayout(kind="printed JSON", evaluator=script, program=program, takes_mode=bool(call["mode"]))
    takes_mode = any(map(_MODE.search, lines))
    return TaskLayout(kind="printed JSON", evaluator="evaluator/evaluate.sh", program=program, takes_mode=takes_mode)


def _match_python_call(lines: Iterable[str]) -> re.Match[str] | None:
    """Match the one command of a script that otherwise only names its arguments, if it passes them on in order."""
    positions: dict[str | None, str] = {"1": "1", "2": "2", None: "2"}
    commands = []
    for line in lines:
        if named := _ARGUMENT.fullmatch(line):
            positions[named[1]] = named[2]
        else:
            commands.append(line)
    call = _PYTHON_CALL.fullmatch(commands[0]) if len(commands) == 1 else None
    return call if call and (positions.get(call["program"]), positions.get(call["mode"])) == ("1", "2") else None
