"""Reads the goal, the time limit and the cascade from a task's own configuration. Nothing of the task's is run."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from evolve.config_sources import read_settings_text
from evolve.errors import InvalidConfigError
from evolve.scorers.task_folder.layout import TaskLayout

_USED = {
    "prompt": ("system_message",),
    "evaluator": ("timeout", "cascade_evaluation", "cascade_thresholds", "file_suffix"),
}
_SUFFIXES = {"python": ".py", "cpp": ".cpp", "c++": ".cpp", "c": ".c", "rust": ".rs", "go": ".go", "java": ".java"}
_SHINKA_LAUNCHER = "run_evo.py"
_SHINKA_GOAL = re.compile(r"\w*task_sys_msg", re.IGNORECASE)
_DURATION = re.compile(r"(\d+):(\d\d):(\d\d)")


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What Evolve takes from a task's configuration."""

    file: str = ""
    goal: str = ""
    """The task's description, or the name of a file that holds it."""
    timeout: float = 300
    """The seconds for each stage."""
    thresholds: tuple[float, ...] | None = None
    features: tuple[str, ...] = ()
    """These two are as in `TaskSpec`."""
    suffix: str = ".py"
    """The file ending for a program that is written from nothing."""
    ignored: tuple[str, ...] = ()


def read_task_config(folder: Path, layout: TaskLayout) -> TaskConfig:
    """Read a task's configuration. What it leaves out has the default of the task's own tool.

    Raises:
        InvalidConfigError: If the file cannot be read, or a value that Evolve uses is invalid.
    """
    if layout.kind == "results folder":
        return _read_shinka_config(folder)
    file = _find_file(folder, "config.yaml", "config.yml", "config*.yaml", "config*.yml")
    values = _read_yaml(file) if file else {}
    name = file.name if file else ""
    prompt, evaluator, database = (_get_section(values, key, name) for key in ("prompt", "evaluator", "database"))
    is_skydiscover = (
        "search" in values
        or (folder / "evaluator" / "evaluate.sh").is_file()
        or b"skydiscover" in (folder / layout.evaluator).read_bytes()
    )
    thresholds = evaluator.get("cascade_thresholds") or ([0.3] if is_skydiscover else [0.5, 0.75])
    if not isinstance(thresholds, list) or not all(map(_is_number, thresholds)):
        raise InvalidConfigError(f"{name}: evaluator.cascade_thresholds should be a list of numbers.")
    timeout = evaluator.get("timeout") or (360 if is_skydiscover else 300)
    if not _is_number(timeout) or timeout < 0:
        raise InvalidConfigError(f"{name}: evaluator.timeout should be a number of seconds.")
    has_cascade = layout.kind == "function" and evaluator.get("cascade_evaluation", True)
    features = database.get("feature_dimensions")
    goal = str(prompt.get("system_message") or "")
    suffix = str(values.get("file_suffix") or evaluator.get("file_suffix"))
    if not re.fullmatch(r"\.\w+", suffix):
        suffix = _SUFFIXES.get(str(values.get("language") or "python").lower(), ".txt")
    return TaskConfig(
        file=name,
        goal="" if goal == "system_message" else goal,  # That is the name of the tools' general instructions.
        timeout=timeout,
        thresholds=tuple(map(float, thresholds[: 1 if is_skydiscover else 2])) if has_cascade else None,
        features=tuple(map(str, features)) if isinstance(features, list) else (),
        suffix=suffix,
        ignored=tuple(_list_ignored(values)),
    )


def _read_shinka_config(folder: Path) -> TaskConfig:
    """Read ShinkaEvolve's YAML file, and over it the constants of the script that launches the search."""
    config = TaskConfig()
    if file := _find_file(folder, "shinka.yaml", "shinka*.yaml"):
        values = _read_yaml(file)
        search, job = (_get_section(values, key, file.name) for key in ("evo_config", "job_config"))
        config = TaskConfig(
            file=file.name,
            goal=str(search.get("task_sys_msg") or ""),
            timeout=_parse_duration(job.get("time")) or config.timeout,
            ignored=(f"the rest of {file.name}",),
        )
    if launcher := _find_file(folder, _SHINKA_LAUNCHER):
        for name, text in _list_named_strings(read_settings_text(launcher)):
            if _SHINKA_GOAL.fullmatch(name):
                config = replace(config, goal=text)
            elif name == "time":
                config = replace(config, timeout=_parse_duration(text) or config.timeout)
        config = replace(config, file=launcher.name, ignored=(f"the rest of {launcher.name}", *config.ignored))
    return config


def _list_named_strings(code: str) -> Iterator[tuple[str, str]]:
    """Yield each string that code gives to a variable, a key or a keyword, directly or through a variable."""
    strings: dict[str, str] = {}
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Assign | ast.keyword):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.arg or ""
                name = "".join(re.findall(r"\w+", name)[-1:])
                text = node.value.value if isinstance(node.value, ast.Constant) else None
                if isinstance(text := text or strings.get(getattr(node.value, "id", "")), str):
                    strings[name] = text
                    yield name, text


def _parse_duration(value: object) -> float | None:
    """Return the seconds of a time such as `00:05:00`, which YAML may have made a number already."""
    if found := _DURATION.fullmatch(str(value)):
        return 3600 * int(found[1]) + 60 * int(found[2]) + int(found[3])
    return value if isinstance(value, int) else None


def _find_file(folder: Path, *patterns: str) -> Path | None:
    """Return the first file of the first pattern that matches one. A link counts only if it stays in the folder."""
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return next((path for path in found if path.is_file() and path.resolve().is_relative_to(folder)), None)


def _read_yaml(file: Path) -> Mapping[str, Any]:
    try:
        values = yaml.safe_load(read_settings_text(file)) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # Its own text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f"{file.name} line {mark.line + 1}" if mark else file.name
        raise InvalidConfigError(f"{place} is not valid YAML. Correct it, or remove the file.") from None
    if not isinstance(values, dict):
        raise InvalidConfigError(f"{file.name} should hold settings by name. Correct it, or remove the file.")
    return values


def _get_section(values: Mapping[str, Any], key: str, file: str) -> Mapping[str, Any]:
    section = values.get(key) or {}
    if not isinstance(section, dict):
        raise InvalidConfigError(f"{file}: `{key}` should hold settings by name.")
    return section


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _list_ignored(values: Mapping[str, Any]) -> Iterator[str]:
    for key, section in values.items():
        if key in _USED:
            yield from (f"{key}.{name}" for name in section or () if name not in _USED[key])
        elif key not in ("language", "file_suffix"):
            yield str(key)
