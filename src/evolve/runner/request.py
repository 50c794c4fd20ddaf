"""Describes a request for a run, and loads its settings and its project.

The two are loaded together, because decorators in the project carry settings, and settings say what the project is.
"""

import ast
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from evolve.config import OTHER_SPELLINGS, EvolveConfig, find_setting
from evolve.config_sources import Layer, SavedSettings, find_project_root, read_saved_settings
from evolve.errors import InvalidConfigError
from evolve.masking import HIDDEN, SHORTEST_KEY, Mask
from evolve.program import OptimizeRequest
from evolve.runner.builders.masks import own_keys
from evolve.runner.tasks.policy import Operator
from evolve.source.capture import capture, find_entry_point, modules_of, require_visible
from evolve.source.document import is_python
from evolve.source.hide import hide_code
from evolve.source.imports import Modules, read_under
from evolve.source.keywords import Decoration, read_decorations
from evolve.source.names import bound_names, is_main_guard
from evolve.source.project import Command, Project, is_generated
from evolve.source.snapshot import Snapshot, take_snapshot

if TYPE_CHECKING:
    from evolve.runner.plans.stages import Plan

_SCRATCH_PREFIX = "evolve-snapshot-"


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """How a run was asked for."""

    script: Path
    """The script to run. Where Evolve generates the script, any path in the folder whose settings apply."""
    overrides: Layer
    """The flags, or the keywords of `run()`."""
    cwd: Path
    module: str | None = None
    arguments: tuple[str, ...] = ()
    seen: Mapping[tuple[str, int], Mapping[str, Any]] = field(default_factory=dict)
    """What the decorators that have run were given, by file and line."""
    entry_point: str | None = None
    """The name of the entry point that the script called."""
    resume: str | bool = False
    """A run's id, or true for the latest."""
    earlier: Layer | None = None
    """The flags that started that run."""
    operator: Operator | None = None
    """Set for a submitted task, whose own settings files are then never read."""
    optimize_request: OptimizeRequest | None = None
    """Set for code that has no scorer."""
    uses_command: bool = False
    """Whether the `command` setting is the scorer."""
    task_folder: Path | None = None
    """Set for a task that was written for another tool."""
    plan: "Plan | None" = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    """The API keys of a plan and of all its stages. Each of the plan's runs masks them all."""

    @property
    def flags(self) -> list[Layer]:
        """The layers of flags: those of the run that is resumed, if any, and then the new ones."""
        return [self.earlier, self.overrides] if self.earlier else [self.overrides]

    @property
    def folder(self) -> Path:
        """The folder that Python imports the script from."""
        return self.script.parents[self.module.count(".") if self.module else 0]

    @property
    def settings_folder(self) -> Path:
        """The folder to read saved settings from. It is never in another tool's task, which may be a stranger's."""
        return find_settings_folder(self.task_folder, self.cwd) if self.task_folder else self.script.parent

    def script_folder(self, project: Project) -> Path:
        """Return the folder whose saved settings apply to the run."""
        if self.uses_command or self.task_folder:
            return self.settings_folder
        root = project.snapshot.root
        return root if self.optimize_request else (root / project.command.script).parent

    def plugin_folders(self, project: Project) -> list[Path]:
        """Return the folders that plugins are imported from. A submitted task's files are never among them."""
        return [self.operator.folder] if self.operator else [self.script_folder(project), project.snapshot.root]


def find_settings_folder(task_folder: Path, cwd: Path) -> Path:
    """Return the current folder, or the folder above the task if the current one is inside it."""
    return task_folder.parent if cwd.resolve().is_relative_to(task_folder) else cwd.resolve()


def request_for(optimize_request: OptimizeRequest, overrides: Layer, cwd: Path) -> RunRequest:
    """Make the run request for an optimize request. The settings of its first target's folder apply."""
    if HIDDEN in optimize_request.workload:
        raise InvalidConfigError(
            "The run's workload held a secret, which was not stored.\n"
            "Give the whole `evolve optimize` command again, with `--resume`."
        )
    first = cwd / os.path.expanduser("".join(optimize_request.targets[:1]).partition("::")[0].replace("\\", "/"))
    file = first.resolve() if os.path.isfile(first) else (first if os.path.isdir(first) else cwd).resolve() / "main.py"
    return RunRequest(script=file, overrides=overrides, cwd=cwd, optimize_request=optimize_request)


def request_for_path(path: Path | None, overrides: Layer, cwd: Path, arguments: Sequence[str] = ()) -> RunRequest:
    """Make the run request for a script, for the folder of another tool's task, or with no path for a `command`."""
    full = (cwd / path.expanduser() if path else cwd).resolve()
    if path and not full.is_dir():
        return RunRequest(script=full, overrides=overrides, cwd=cwd, arguments=tuple(arguments))
    if arguments:
        raise InvalidConfigError(f"Only a script takes arguments, such as {arguments[0]}. Leave them out.")
    return RunRequest(
        script=full / "main.py", overrides=overrides, cwd=cwd, uses_command=not path, task_folder=full if path else None
    )


def load(request: RunRequest, copy: Path) -> tuple[EvolveConfig, Project]:
    """Merge the settings, and load the project from a snapshot that is written to the folder `copy`."""
    config, project = _load_whole(request, copy)
    return config, hide_code(project, [_resolve_hidden(config, entry, project.snapshot.root) for entry in config.hide])


def list_hidden(config: EvolveConfig, snapshot: Snapshot) -> list[str]:
    """Return the entries of `hide` for a project with no scoring script. A bare name counts in every file."""
    entries = []
    for entry in (_resolve_hidden(config, each, snapshot.root) for each in config.hide):
        paths = [path for path in snapshot.hashes if entry.isidentifier() and _defines(snapshot, path, entry)]
        entries += [f"{path}::{entry}" for path in paths]
        if not paths or (snapshot.root / entry).is_dir():
            entries.append(entry)
    return entries


def _defines(snapshot: Snapshot, path: str, name: str) -> bool:
    if not is_python(path) or is_generated(path) or name.encode() not in (content := snapshot.read(path)):
        return False
    try:
        body = ast.parse(content).body
    except (SyntaxError, ValueError):
        return False
    return name in bound_names(n for n in body if not (is_main_guard(n) or isinstance(n, ast.Import | ast.ImportFrom)))


def _resolve_hidden(config: EvolveConfig, entry: str, root: Path) -> str:
    """Return an entry of `hide` with its path relative to the project. A bare name stays as it is."""
    path, joint, name = entry.partition("::")
    return entry if entry.isidentifier() else project_path(config, "hide", path, root) + joint + name


def _load_whole(request: RunRequest, copy: Path) -> tuple[EvolveConfig, Project]:
    if request.uses_command:
        from evolve.runner.command import load_command

        return load_command(request, copy)
    if not request.operator and any(find_setting(key) == "command" for key in request.overrides.values):
        named = (request.task_folder or request.script).name
        raise InvalidConfigError(
            f"`command` takes the place of {named}, so give only one of them. Put the whole command in quotes."
        )
    if request.task_folder:
        from evolve.runner.task_folder import load_task_folder

        return load_task_folder(request, copy)
    if not request.script.is_file() or request.script.suffix not in (".py", ".pyw"):
        raise InvalidConfigError(f"There is no Python script {request.script}. Name the .py file with the entry point.")
    saved = request.operator.saved if request.operator else read_saved_settings(request.script.parent)
    name = request.script.name
    found = _find_decorations(
        request, request.script.parent, Modules(partial(read_under, request.script.parent), [name], []), name
    )
    config = merge_settings(request, saved, found)
    taken = None
    for _ in range(2):  # A decorator in another module may change what the project is.
        root = project_root(request, config)
        keys = request.plan.keys(config) if request.plan else ()
        wanted = (
            root,
            config.exclude,
            config.read_paths,
            [*keys, *own_keys(config)],
            _resolve_holdout_paths(config, root),
        )
        if wanted != taken:
            shutil.rmtree(copy, ignore_errors=True)
            command = _make_command(request, root)
            snapshot = snapshot_for(config, root, copy, keys=keys)
            require_visible(snapshot, command.script, "The script")
            found = _find_decorations(request, root, modules_of(snapshot, command, unmasked=True), command.script)
            entry_point = find_entry_point(found, command.script, request.entry_point)
            found = [other for other in found if other.mark.kind != "main_entrypoint" or other is entry_point]
            config = merge_settings(request, saved, found)
            taken = wanted
    listed = list_targets(config, snapshot.root)
    return config, capture(snapshot, command, found, entry_point, listed=listed, goal=config.goal, shared=config.share)


def list_targets(config: EvolveConfig, root: Path) -> list[str]:
    """Return the `targets` setting, with its paths relative to the project."""
    parts = (spec.partition("::") for spec in config.targets)
    return [project_path(config, "targets", path, root) + joint + name for path, joint, name in parts]


def list_import_paths(request: RunRequest) -> tuple[str, ...]:
    """Return the user's `PYTHONPATH`, as absolute paths."""
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return tuple(str((request.cwd / path).resolve()) for path in paths)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. First remove those that killed runs left behind, whose locks are free."""
    for old in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            if not old.is_symlink() and time.time() - old.stat().st_mtime > 60:
                with FileLock(old / "lock", blocking=False):
                    shutil.rmtree(old)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, ignore_cleanup_errors=True) as name,
        FileLock(Path(name) / "lock", thread_local=False),
    ):
        yield Path(name)


def snapshot_for(
    config: EvolveConfig, root: Path, copy: Path, *, also: Sequence[str] = (), keys: Sequence[str] = ()
) -> Snapshot:
    """Copy the project to `copy`. `also` holds more patterns to leave out, and `keys` more values to mask."""
    hidden = _list_database_files(config, root)
    if root == Path(os.path.expanduser("~")).resolve():  # The dot files of a home folder hold credentials.
        hidden.insert(0, "/.*")
    return take_snapshot(
        root,
        copy,
        exclude=[*hidden, *config.exclude, *also],
        keys=Mask([*own_keys(config), *keys], shortest=SHORTEST_KEY),
        grant=[config.resolve_path("read_paths", written) for written in config.read_paths],
        hold=_resolve_holdout_paths(config, root),
    )


def project_path(config: EvolveConfig, key: str, written: str, root: Path) -> str:
    """Return the path, relative to the project, of a file that the setting `key` names.

    If the file is not found relative to where the setting was written, it is looked for in the project's root.
    """
    path = config.resolve_path(key, written.replace("\\", "/"))
    if not os.path.exists(path) and (root / written).exists():
        path = (root / written).resolve()
    if not path.is_relative_to(root):
        raise InvalidConfigError(f"`{key}` names {written}, which is outside the project, {root}. Widen `mount_dir`.")
    return path.relative_to(root).as_posix()


def _find_decorations(request: RunRequest, root: Path, modules: Modules, script: str) -> list[Decoration]:
    """Find Evolve's decorators in the modules that the script imports, with their keywords."""
    real = {(Path(file).resolve(), line): given for (file, line), given in request.seen.items()}
    seen = {
        (f.relative_to(root).as_posix(), line): given for (f, line), given in real.items() if f.is_relative_to(root)
    }
    keys = {find_setting(written) for layer in request.flags for written in layer.values}
    overridden = [name for name in (*EvolveConfig.model_fields, *OTHER_SPELLINGS) if find_setting(name) in keys]
    found = read_decorations(modules.find_reachable(script, [path for path, _ in seen]), seen, overridden=overridden)
    return [d for d in found if d.mark.kind != "main_entrypoint" or request.entry_point in (None, d.mark.node.name)]


def merge_settings(request: RunRequest, saved: SavedSettings, found: Sequence[Decoration] = ()) -> EvolveConfig:
    """Merge the saved settings, the decorators' keywords, the plan's settings and the flags, in that order."""
    layers = []
    first: dict[str, tuple[str, Any]] = {}
    several = sum(decoration.mark.kind == "main_entrypoint" for decoration in found) > 1
    for decoration in found:
        keywords = dict(decoration.keywords)
        if decoration.mark.kind == "evolve" and not isinstance(keywords.pop("goal", None), str | None):
            raise InvalidConfigError(f"{decoration.place}: the goal should be text.")
        if decoration.mark.kind == "main_entrypoint" and several:
            continue
        for written, value in keywords.items():
            place, earlier = first.setdefault(find_setting(written) or written, (decoration.place, value))
            if earlier != value:
                raise InvalidConfigError(
                    f'{place} and {decoration.place} disagree on "{written}". Set it in one place.'
                )
        layers.append(Layer(decoration.place, request.script.parent, keywords))
    layers += [*(request.plan.settings if request.plan else ()), *request.flags]
    return request.operator.settings_for(layers) if request.operator else EvolveConfig(saved, layers)


def project_root(request: RunRequest, config: EvolveConfig) -> Path:
    """Return the project's folder: `mount_dir`, or else the marked folder that holds the script."""
    if config.mount_dir is None:
        marked = find_project_root(request.script.parent)
        return marked if request.folder.is_relative_to(marked) else request.folder
    root = config.resolve_path("mount_dir", config.mount_dir)
    if not root.is_dir() or not request.script.is_relative_to(root):
        raise InvalidConfigError(
            f"`mount_dir` is {root}, which is not a folder that holds the script, {request.script}."
        )
    return root


def _resolve_holdout_paths(config: EvolveConfig, root: Path) -> list[Path]:
    """Return `holdout_paths` as full paths. Raise if one is missing, or overlaps `read_paths`."""
    held = [root / project_path(config, "holdout_paths", written, root) for written in config.holdout_paths]
    granted = [config.resolve_path("read_paths", written) for written in config.read_paths]
    for path in held:
        if not path.exists():
            raise InvalidConfigError(f"`holdout_paths` names {path}, which does not exist.")
        if any(
            path.is_relative_to(other) or other.is_relative_to(path) for other in granted if other.is_relative_to(root)
        ):
            raise InvalidConfigError(f"{path} is in `holdout_paths`, but `read_paths` would let the search read it.")
    return held


def _list_database_files(config: EvolveConfig, root: Path) -> list[str]:
    """Return patterns for the database's files if they are in the project, so that evaluated code cannot read them."""
    file = config.resolve_path("database", config.database) if "database" in config.model_fields_set else root.parent
    inside = file.is_relative_to(root) and file != root
    return [f"/{file.relative_to(root).as_posix()}{ending}" for ending in ("", "-wal", "-shm")] if inside else []


def _make_command(request: RunRequest, root: Path) -> Command:
    """Describe how to start the script in the sandbox as the user started it."""
    cwd = request.cwd.resolve()
    return Command(
        script=request.script.relative_to(root).as_posix(),
        module=request.module,
        arguments=request.arguments,
        cwd=(cwd if cwd.is_relative_to(root) else max(request.folder, root)).relative_to(root).as_posix(),
        import_paths=list_import_paths(request),
    )
