"""Builds a project around an entry script that Evolve writes, for a scorer that is not a decorated function."""

import compileall
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from evolve.config import EvolveConfig
from evolve.executor.worker import MAIN
from evolve.runner.request import RunRequest, list_import_paths
from evolve.source.capture import capture, modules_of
from evolve.source.keywords import read_decorations
from evolve.source.project import GENERATED_SCRIPT, Command, Excerpt, Project
from evolve.source.project_copy import load_hash_function
from evolve.source.snapshot import Snapshot


def add_file(snapshot: Snapshot, path: str, text: str | bytes) -> Snapshot:
    """Write a file into the snapshot's copy, and return the snapshot with it. The user's folder is not changed."""
    snapshot.copy.copy_files([path])
    file, content = snapshot.copy.folder / path, text.encode() if isinstance(text, str) else text
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.write_bytes(content)
    return replace(snapshot, hashes={**snapshot.hashes, path: load_hash_function()(content)})


def _compile_worker() -> None:
    """Cache the worker's bytecode, which uv does not do and a sandbox may not. Each process of a scorer loads it."""
    if not sys.dont_write_bytecode and os.access(folder := os.path.dirname(MAIN), os.W_OK):
        compileall.compile_dir(folder, quiet=2)


def build_generated_project(
    request: RunRequest,
    config: EvolveConfig,
    snapshot: Snapshot,
    *,
    script: str,
    targets: Sequence[str],
    scorer_file: str = "",
    shows_scorer: bool = False,
    shown: Sequence[Excerpt] = (),
    cwd: str = ".",
    import_folders: Sequence[str] = (),
) -> Project:
    """Add an entry script to the snapshot, and return the project that it scores. Paths are relative to the project.

    Args:
        request: How the run was asked for.
        config: The run's settings, which give `goal` and `share`.
        snapshot: The copy of the project.
        script: The text of the script. It has a `@main_entrypoint`, and may have a `@holdout`.
        targets: What to evolve, written as in the `targets` setting.
        scorer_file: The Python file whose code is the scorer's, if there is one.
        shows_scorer: Whether prompts show that code, and the project's code that it uses.
        shown: What prompts show first. The code that the targets use follows it.
        cwd: The folder that the script runs in.
        import_folders: The folders that Python imports from, before those of `PYTHONPATH`.
    """
    _compile_worker()
    snapshot, root = add_file(snapshot, GENERATED_SCRIPT, script), snapshot.root
    import_paths = (*(str(root / folder) for folder in import_folders), *list_import_paths(request))
    command = Command(script=GENERATED_SCRIPT, cwd=cwd, import_paths=import_paths)
    found = read_decorations([modules_of(snapshot, command).read(command.script)], {})
    entry_point = next(each for each in found if each.mark.kind == "main_entrypoint")
    project = capture(
        snapshot,
        command,
        found,
        entry_point,
        listed=targets,
        goal=config.goal,
        shared=config.share,
        scorer_file=scorer_file,
        shows_scorer=shows_scorer,
    )
    covered = {GENERATED_SCRIPT, *(each.path for each in shown)}
    return replace(
        project,
        scoring=[*shown, *(each for each in project.scoring if each.path not in covered)],
        task_folder=request.task_folder.relative_to(root).as_posix() if request.task_folder else "",
    )
