"""Loads the settings and the project of a run that the `command` setting scores."""

import importlib.util
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from evolve.config import EvolveConfig
from evolve.config_sources import read_saved_settings
from evolve.errors import InvalidConfigError
from evolve.runner.generated import build_generated_project
from evolve.runner.request import (
    RunRequest,
    list_import_paths,
    list_targets,
    merge_settings,
    project_root,
    snapshot_for,
)
from evolve.scorers.command.command_line import list_python_calls, read_plain_python_call, split_words
from evolve.scorers.command.sandboxed.messages import WALL_TIME
from evolve.scorers.function.targets import is_test_file
from evolve.source.capture import modules_of, require_visible
from evolve.source.project import GENERATED_FOLDER, Command, Project
from evolve.source.scoring_code import excerpt_file
from evolve.source.snapshot import Snapshot

_SCRIPT = """\
# Evolve wrote this script. It scores by running the command below.
from evolve import main_entrypoint
from evolve.scorers.command.command_line import PythonCall
from evolve.scorers.command.sandboxed.main import handle_request
{imports}

@main_entrypoint
def command():
    return handle_request(__file__, {command!a}, {python!a})
"""
_IMPORT_PYTEST = "\nif False:  # A remote image gets what the project imports.\n    import pytest\n"
_SOURCE_SUFFIXES = {".py", ".sh", ".c", ".cc", ".cpp", ".cxx", ".cu", ".rs", ".go", ".java", ".kt", ".cs", ".swift"}
_SOURCE_SUFFIXES |= {".js", ".mjs", ".ts", ".rb", ".pl", ".lua", ".jl", ".r", ".zig", ".hs", ".ml", ".php", ".f90"}
_BUILD_FILES = {"make": "Makefile", "cargo": "Cargo.toml", "cmake": "CMakeLists.txt"}
_MOST_FILES_SHOWN = 6


def load_command(request: RunRequest, copy: Path) -> tuple[EvolveConfig, Project]:
    """Return the settings, and the project with a script that runs the command. The project is copied to `copy`."""
    config = merge_settings(request, read_saved_settings(request.script.parent))
    _require_settings(config)
    root = project_root(request, config)
    folder = config.resolve_path("command", ".")
    cwd = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else "."
    keys = request.plan.keys(config) if request.plan else ()
    snapshot = snapshot_for(config, root, copy, also=[f"/{GENERATED_FOLDER}/"], keys=keys)
    command = _normalise(config.command, root, cwd)
    targets = list_targets(config, root)
    benchmark = _find_python_benchmark(request, snapshot, command, cwd)
    _require_own_score(config, snapshot, benchmark, targets)
    has_pytest = not config.checks and any(map(is_test_file, snapshot.hashes)) and importlib.util.find_spec("pytest")
    python = read_plain_python_call(command, root / cwd)
    is_run_by_path = benchmark and any(call.file for call in list_python_calls(command))
    project = build_generated_project(
        request,
        config,
        snapshot,
        script=_SCRIPT.format(imports=_IMPORT_PYTEST if has_pytest else "", command=command, python=python),
        targets=targets,
        scorer_file=benchmark,
        shows_scorer=True,
        cwd=cwd,
        import_folders=[posixpath.dirname(benchmark)] if is_run_by_path else [],
    )
    paths = [benchmark] if benchmark else _find_other_sources(config, project, split_words(command))
    files = [each for path in paths if (each := excerpt_file(snapshot, project.sources, path))]
    rest = [each for each in project.scoring if each.path not in paths]
    return config, replace(project, scoring=[*files, *rest], shell_command=config.command)


def _require_settings(config: EvolveConfig) -> None:
    """Raise `InvalidConfigError` unless the settings describe a run of a command."""
    if not config.command.strip():
        raise InvalidConfigError(
            "Name what scores your code: a script, the folder of a task, or a command. For example:\n"
            '  evolve run main.py\n  evolve run --command "python bench.py" --targets lib.py'
        )
    try:
        split_words(config.command)
    except ValueError as error:
        raise InvalidConfigError(f"`command` cannot be read: {str(error).lower()}. Check its quotes.") from None
    if not config.targets:
        raise InvalidConfigError("`command` needs `targets`, the code to evolve, as in: --targets lib.py::solve")
    if config.holdout_paths:
        raise InvalidConfigError("`holdout_paths` needs a script with a @holdout, so it cannot go with `command`.")
    if config.scorer != "script":
        raise InvalidConfigError("`command` and `scorer` both say how programs are scored. Keep one.")
    if config.primary_metric == WALL_TIME and not config.objectives and "direction" not in config.model_fields_set:
        raise InvalidConfigError(f"The default `direction` would maximize {WALL_TIME}. Add: --direction minimize")


def _normalise(command: str, root: Path, cwd: str) -> str:
    """Return the command with relative paths into the project, since the sandbox has a copy, and with its `python`."""
    inside = re.compile(rf"""(?<![^\s'"=:]){re.escape(str(root))}(?![^/\s'";:])""")
    command = inside.sub(lambda _: os.path.relpath(root, root / cwd), command.strip())
    return f"python {command}" if command.split()[0].endswith(".py") else command


def _find_python_benchmark(request: RunRequest, snapshot: Snapshot, command: str, cwd: str) -> str:
    """Return the project's Python file that the command starts last, if there is one."""
    started = Command(script="", module="__main__", cwd=cwd, import_paths=list_import_paths(request))
    modules = modules_of(snapshot, started)
    for call in reversed(list_python_calls(command)):
        if re.fullmatch(r"\w+(\.\w+)*", call.module):
            path = modules.resolve(f"{call.module}.__main__", "") or modules.resolve(call.module, "")
        else:
            path = posixpath.normpath(posixpath.join(cwd, call.file))
            if read_plain_python_call(command, snapshot.root / cwd) and not path.startswith(("..", "/")):
                require_visible(snapshot, path, "The command's file")
        if path and path.endswith(".py") and path in snapshot.hashes:
            if modules.read(path).has("main_entrypoint"):
                raise InvalidConfigError(f"{path} has a @main_entrypoint, so it needs no command: evolve run {path}")
            return path
    return ""


def _require_own_score(config: EvolveConfig, snapshot: Snapshot, benchmark: str, targets: Sequence[str]) -> None:
    """Raise `InvalidConfigError` if the whole of the Python file that reports a ranked metric may be changed."""
    is_reported = {*(config.objectives or [config.primary_metric])} - {WALL_TIME, *config.judge}
    if is_reported and benchmark in targets and b"EVOLVE-BLOCK-START" not in snapshot.read(benchmark):
        raise InvalidConfigError(
            f"The target {benchmark} is the benchmark itself, so a candidate could print any score.\n"
            f"Name the functions to evolve, as in: --targets {benchmark}::solve"
        )


def _find_other_sources(config: EvolveConfig, project: Project, words: Sequence[str]) -> list[str]:
    """Return the source files that a command names or builds, or that name its metric. No data file is among them."""
    snapshot, cwd = project.snapshot, project.command.cwd
    sources = [path for path in snapshot.hashes if PurePosixPath(path).suffix.lower() in _SOURCE_SUFFIXES]
    metric = re.compile(rf"""["' ]{re.escape(next(iter(config.objectives), config.primary_metric))}\\?["=:]""".encode())

    def find() -> Iterator[str]:
        named = [posixpath.normpath(posixpath.join(cwd, word)) for word in words]
        yield from (path for path in named if path in sources)
        programs = {PurePosixPath(word).name for word in words if "/" in word or word.startswith("bench")}
        yield from (path for path in sources if PurePosixPath(path).stem in programs)
        yield from (path for path in sources if not is_test_file(path) and metric.search(snapshot.read(path)))
        yield from (
            str(PurePosixPath(path).with_suffix(end)) for path in project.sources.files for end in (".h", ".hpp")
        )
        yield from (str(PurePosixPath(cwd, _BUILD_FILES[word])) for word in words if word in _BUILD_FILES)

    found = dict.fromkeys(path for path in find() if path in snapshot.hashes and path not in project.sources.files)
    return list(found)[:_MOST_FILES_SHOWN]
