"""Loads the settings and the project of a task that was written for another tool, and generates its scoring script.

The folder may be a stranger's. So it gives only the goal, the time limit, the cascade and the names of packages.
"""

import ast
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path, PurePosixPath

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer, SavedSettings, read_saved_settings
from evolve.errors import InvalidConfigError
from evolve.executor.environment import WHEELS_ONLY
from evolve.runner.generated import build_generated_project
from evolve.runner.request import RunRequest, merge_settings, project_path, project_root, snapshot_for
from evolve.scorers.task_folder import requirements
from evolve.scorers.task_folder.entry_script import STAGES, write_entry_script
from evolve.scorers.task_folder.layout import TaskLayout, find_layout
from evolve.scorers.task_folder.sandboxed.main import match_container_folder
from evolve.scorers.task_folder.sandboxed.task import METRIC, TaskSpec
from evolve.scorers.task_folder.task_config import TaskConfig, read_task_config
from evolve.source.capture import require_visible
from evolve.source.document import Document, is_python
from evolve.source.holdout_filter import RestrictedProject
from evolve.source.imports import Modules
from evolve.source.names import bound_names, imported_names
from evolve.source.project import GENERATED_FOLDER, Excerpt, Project
from evolve.source.snapshot import Snapshot
from evolve.source.target_file import find_blocks

_SET_BY_THE_TASK = ("scorer", "command", "targets", "holdout_paths")
_SCRIPT_SETTINGS = (
    *_SET_BY_THE_TASK,
    *("primary_metric", "direction", "objectives", "goal", "target_score", "judge", "start_from"),
    *("checks", "share", "hide", "context_files", "setup", "mount_dir"),
)
"""Saved settings that describe the user's own project and its scoring script, and so are ignored here."""
_FIXED_CHARACTERS = 24_000
"""A prompt shortens a longer excerpt than this, so a program with more fixed text is a context file."""
_WORKDIR = re.compile(r"^WORKDIR +(/\S+?)/?\s*$", re.MULTILINE)


def load_task_folder(request: RunRequest, copy: Path) -> tuple[EvolveConfig, Project]:
    """Return the settings and the project for the task in `request.task_folder`.

    The task is copied to `copy`, where the scoring script is added. One with no program is given an empty file.

    Raises:
        InvalidConfigError: If the folder has no known layout, or its files or the settings are invalid.
    """
    assert request.task_folder
    folder = request.task_folder
    layout = find_layout(folder)
    own = read_task_config(folder, layout)
    layout = replace(layout, program=layout.program or _create_empty_program(folder, own))
    saved = _read_users_settings(request)
    config = merge_settings(request, saved)
    root = _find_root(request, config)
    base = PurePosixPath(folder.relative_to(root).as_posix())
    context = [project_path(config, "context_files", written, root) for written in config.context_files]
    left_out = [f"/{GENERATED_FOLDER}/", *(() if config.mount_dir else _list_neighbours(root, base, context))]
    snapshot = snapshot_for(config, root, copy, also=left_out, keys=request.plan.keys(config) if request.plan else ())
    snapshot, links = _remove_outside_links(snapshot, folder, config)
    task = _describe_task(snapshot, base, layout, own)
    import_folders = [str(PurePosixPath(task.evaluator).parent), str(base)]
    modules = Modules(snapshot.read, snapshot.hashes, import_folders, snapshot.naming_evolve)
    task = replace(task, readable=tuple(dict.fromkeys([*_list_imported(snapshot, task, import_folders), *context])))

    goal, timeout = _read_goal(snapshot, base, task, own, config), own.timeout * _count_stages(modules, task)
    taken = Layer(own.file or "the task", folder, {"primary_metric": METRIC, "goal": goal, "timeout": timeout})
    config = merge_settings(request, replace(saved, layers=(taken, *saved.layers)))
    packages, unused = _read_packages(snapshot, base)
    added: dict[str, list[str]] = {}
    if packages or config.extra_packages:
        added["extra_packages"] = [WHEELS_ONLY, *packages, *_resolve_users_packages(config)]
    if len(fixed := _read_fixed_parts(snapshot, task.program)) > _FIXED_CHARACTERS:
        added["context_files"], fixed = [str(root / path) for path in (task.program, *context)], ""
    config = config.with_layer(Layer("the task", folder, added))
    settings_files = [name for name in ("evolve.json", ".env") if (folder / name).is_file()]
    if ignored := [*own.ignored, *unused, *links, *settings_files]:
        config.warnings.append(_describe_ignored(ignored, own, has_settings=bool(settings_files)))
    return config, _build_project(request, config, snapshot, modules, task, fixed)


def _read_users_settings(request: RunRequest) -> SavedSettings:
    """Read the settings that apply in the current folder, or above the task if that is inside it.

    A settings file in the task could name a server to send the key to, a plugin to run, or paths to read.
    """
    for layer in request.flags:
        for written in layer.values:
            if find_setting(written) in _SET_BY_THE_TASK:
                raise InvalidConfigError(
                    f"{layer.place(written)}: the task's folder decides `{written}`. Leave it out."
                )
    saved = request.operator.saved if request.operator else read_saved_settings(request.settings_folder)
    kept = (layer.without(lambda written: find_setting(written) in _SCRIPT_SETTINGS) for layer in saved.layers)
    return replace(saved, layers=tuple(kept))


def _find_root(request: RunRequest, config: EvolveConfig) -> Path:
    """Return the project's folder, where the run is stored. Where none is marked, the current folder is preferred."""
    root, cwd = project_root(request, config), request.cwd.resolve()
    is_chosen = config.mount_dir or (root / "pyproject.toml").is_file() or (root / ".git").exists()
    is_above = root.is_relative_to(cwd) and not Path.home().resolve().is_relative_to(cwd)
    return cwd if is_above and not is_chosen else root


def _list_neighbours(root: Path, base: PurePosixPath, kept: Sequence[str]) -> Iterator[str]:
    """Yield patterns for all in the project that is outside the task's folder, except the `kept` files."""
    wanted = {base, *map(PurePosixPath, kept)}
    above = {folder for path in wanted for folder in path.parents if not folder.is_relative_to(base)}
    for folder in above:
        for name in os.listdir(root / folder):
            if folder / name not in wanted | above:
                yield "/" + re.sub(r"[\\\s]", "?", glob.escape(str(folder / name)))


def _create_empty_program(folder: Path, own: TaskConfig) -> str:
    """Create the file that the patch will be for, and return its name."""
    name = f"initial_program{own.suffix}"
    try:
        (folder / name).touch(exist_ok=False)
    except OSError as error:
        raise InvalidConfigError(f"The task has no program, and {folder / name} cannot be made: {error}") from error
    return name


def _remove_outside_links(snapshot: Snapshot, folder: Path, config: EvolveConfig) -> tuple[Snapshot, list[str]]:
    """Remove the task's links to files outside the project, which would open those to the sandbox, and list them."""
    granted = [config.resolve_path("read_paths", written) for written in config.read_paths]
    removed = []
    for link in (snapshot.copy.folder / folder.relative_to(snapshot.root)).rglob("*"):
        real = Path(os.path.realpath(link))
        if link.is_symlink() and not any(
            map(real.is_relative_to, [snapshot.copy.folder.resolve(), snapshot.root, *granted])
        ):
            link.unlink()
            removed.append(link.relative_to(snapshot.copy.folder).as_posix())
    external = tuple(path for path in snapshot.external if path not in removed)
    return replace(snapshot, external=external), [f"the link {path} (see `read_paths`)" for path in removed]


def _read_text(snapshot: Snapshot, path: PurePosixPath) -> str:
    """Return the text of a file, or nothing if it is missing, a link or a secret."""
    content = snapshot.read(str(path)) if str(path) in snapshot.hashes else b""
    return content.decode(json.detect_encoding(content), errors="replace")


def _describe_task(snapshot: Snapshot, base: PurePosixPath, layout: TaskLayout, own: TaskConfig) -> TaskSpec:
    task = TaskSpec(
        protocol=layout.kind,
        evaluator=str(base / layout.evaluator),
        program=str(base / (layout.program or "")),
        thresholds=own.thresholds,
        features=own.features,
        takes_mode=layout.takes_mode,
    )
    require_visible(snapshot, task.evaluator, "The evaluator")
    require_visible(snapshot, task.program, "The program")
    if layout.kind != "printed JSON":
        return task
    folder = ["/benchmark", *_WORKDIR.findall(_read_text(snapshot, base / "evaluator" / "Dockerfile"))][-1]
    code = (path for path in snapshot.hashes if path.startswith(f"{base / 'evaluator'}/"))
    code = (path for path in code if path.endswith((".py", ".sh")))
    files = tuple(path for path in code if match_container_folder(folder).search(snapshot.read(path)))
    return replace(task, container_folder=folder, container_files=files)


def _list_imported(snapshot: Snapshot, task: TaskSpec, import_folders: Sequence[str]) -> list[str]:
    """Return the program and the task's modules that it imports, without the evaluator and what only that imports."""
    if not is_python(task.program):
        return [task.program]
    evaluators = {task.evaluator, str(PurePosixPath(task.evaluator).with_name("evaluator.py"))}
    modules = Modules(snapshot.read, snapshot.hashes.keys() - evaluators, import_folders, snapshot.naming_evolve)
    return [module.path for module in modules.find_reachable(task.program)]


def _read_goal(snapshot: Snapshot, base: PurePosixPath, task: TaskSpec, own: TaskConfig, config: EvolveConfig) -> str:
    """Return the task's description. Without a program to start from, there must be one."""
    goal = (_read_text(snapshot, base / own.goal.strip()) or own.goal).strip()
    if goal or config.goal or snapshot.read(task.program).strip():
        return goal
    if readme := _read_text(snapshot, base / "README.md").strip():
        return readme
    raise InvalidConfigError("The task has neither a program nor a description. Say what to write with --goal.")


def _count_stages(modules: Modules, task: TaskSpec) -> int:
    """Count the stages that may run. Each has the task's time limit to itself."""
    if task.thresholds is None:
        return 1
    defined = bound_names(modules.read(task.evaluator).tree.body)
    return max(1, len(defined.intersection(STAGES[: len(task.thresholds) + 1])))


def _read_packages(snapshot: Snapshot, base: PurePosixPath) -> tuple[list[str], list[str]]:
    """Return the packages to install, and the names of what was ignored in the files that list them."""
    lines, ignored = [], []
    for path in ("requirements.txt", "evaluator/requirements.txt"):
        found = list(requirements.list_requirement_lines(_read_text(snapshot, base / path)))
        lines += found
        if not all(map(requirements.parse_requirement, found)):
            ignored.append(f"the options and URLs of {path}")
    if dockerfile := _read_text(snapshot, base / "evaluator" / "Dockerfile"):
        lines += requirements.list_dockerfile_packages(dockerfile)
        ignored.append("the Dockerfile's image and commands")
    wanted = [each for each in map(requirements.parse_requirement, lines) if each]
    return [] if requirements.are_installed(wanted) else list(dict.fromkeys(map(str, wanted))), ignored


def _resolve_users_packages(config: EvolveConfig) -> Iterator[str]:
    """Yield the user's `extra_packages` with full paths, since they are not installed from the task's folder."""
    for package in config.extra_packages:
        is_path = not requirements.parse_requirement(package) and "://" not in package
        path = config.resolve_path("extra_packages", package) if is_path else None
        if package != WHEELS_ONLY:
            yield str(path) if path and path.exists() else package


def _describe_ignored(ignored: Sequence[str], own: TaskConfig, *, has_settings: bool) -> str:
    is_named = own.file in ("", "config.yaml") or any(own.file in each for each in ignored)
    source = "" if is_named else f" Its configuration is {own.file}."
    remedy = " Keep your own settings outside its folder." if has_settings else ""
    return f"Ignored in the task: {', '.join(ignored)}.{source}{remedy}"


def _read_fixed_parts(snapshot: Snapshot, path: str) -> str:
    """Return the program's text around its marked blocks, or nothing if all of it may change."""
    document = Document(path, snapshot.read(path))
    lines, blocks = list(document.lines), find_blocks(document)
    for name, span in reversed(blocks.items()):
        lines[span.start - 1 : span.end + 1] = [f"... {name} stands here ...\n"]
    return "".join(lines) if blocks else ""


def _build_project(
    request: RunRequest, config: EvolveConfig, snapshot: Snapshot, modules: Modules, task: TaskSpec, fixed: str
) -> Project:
    """Build the project, of which a model sees only the program. A candidate may use all of the program's names."""
    folder = PurePosixPath(task.evaluator).parent
    beside = [path for path in snapshot.hashes if PurePosixPath(path).parent == folder]
    names = bound_names(modules.read(task.program).tree.body) if is_python(task.program) else ()
    project = build_generated_project(
        request,
        config.model_copy(update={"share": [*config.share, *(f"{task.program}::{name}" for name in names)]}),
        snapshot,
        script=write_entry_script(task, modules, beside),
        targets=[task.program],
        scorer_file=task.evaluator if is_python(task.evaluator) else "",
        shown=[Excerpt(task.program, 0, fixed, is_whole_file=True)] if fixed else [],
        cwd=str(folder),
        import_folders=list(dict.fromkeys([str(folder), str(PurePosixPath(task.program).parent)])),
    )
    project = replace(
        project,
        scoring=[each for each in project.scoring if each.path in task.readable],
        libraries=tuple(dict.fromkeys([*project.libraries, *_list_subpackages(modules, task, project.libraries)])),
    )
    return RestrictedProject(
        **{each.name: getattr(project, each.name) for each in fields(project)},
        readable=frozenset(task.readable),
        prints_private_data=task.protocol == "results folder",
    )


def _list_subpackages(modules: Modules, task: TaskSpec, libraries: Sequence[str]) -> Iterator[str]:
    """Yield the attributes of libraries that the task uses, since one such as `scipy.spatial` is loaded only then."""
    for module in map(modules.read, filter(is_python, (task.evaluator, task.program))):
        imported = imported_names(module.tree.body)
        for node in ast.walk(module.tree):
            if isinstance(node, ast.Attribute) and (name := imported.get(getattr(node.value, "id", ""))) in libraries:
                yield f"{name}.{node.attr}"
