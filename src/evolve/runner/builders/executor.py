"""Chooses and builds a run's executor, and the settings of its sandbox."""

import asyncio
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from evolve import plugins
from evolve.config import EvolveConfig
from evolve.errors import InvalidConfigError, SandboxError
from evolve.executor import Executor, Job, SandboxSettings
from evolve.proposers.llm.endpoint import has_model
from evolve.runner.request import RunRequest, scratch_folder
from evolve.runner.state_folder import StateFolder
from evolve.source.project import Command, Project
from evolve.source.snapshot import take_snapshot

Confirm = Callable[[str], bool]
"""Shows the user a question, and returns their answer; yes, where nobody is there to ask."""

_CLASSES = {
    "local": "LocalExecutor",
    "unsandboxed": "UnsandboxedExecutor",
    "modal": "ModalExecutor",
    "ray": "RayExecutor",
    "swerex": "SWEReXExecutor",
}
_MODAL_WORKERS = 4
_OWN_SETTINGS = {"modal": {"modal_gpu": "gpu", "modal_image": "image"}, "ray": {"ray_address": "address"}}
_SCRIPT = "from evolve import main_entrypoint\nmain_entrypoint(lambda: 1)()\n"


def build_standalone_executor(
    request: RunRequest, config: EvolveConfig, project: Project, confirm: Confirm, notify: Callable[[str], None]
) -> Executor:
    """Build the executor that a run would use, for jobs outside any run, and report the settings' warnings."""
    name = choose_executor(config, project, builtin=not has_model(config), confirm=confirm)
    executor = build_project_executor(name, request, config, project, notify)
    for text in (*config.warnings, *sandbox_warnings(config, name)):
        notify(text)
    return executor


def build_project_executor(
    name: str, request: RunRequest, config: EvolveConfig, project: Project, notify: Callable[[str], None]
) -> Executor:
    """Build the named executor over the project, with the sandbox settings. It is not started yet."""
    read_paths = tuple(config.resolve_path("read_paths", written) for written in config.read_paths)
    for path in read_paths:
        if not path.exists():
            raise InvalidConfigError(f"`read_paths` names {path}, which does not exist.")
    settings = SandboxSettings(
        workers=workers_for(config, name),
        memory_mb=config.memory_mb,
        cpus=config.cpus,
        gpus=tuple(config.gpus),
        network=config.network,
        env=passed_variables(config),
        read_paths=read_paths,
        setup=tuple(config.setup),
        extra_packages=tuple(config.extra_packages),
        packages_folder=request.operator.folder if request.operator else None,
        notify=notify,
    )
    return build_executor(config, name, request.plugin_folders(project)).over(project, settings)


def choose_executor(config: EvolveConfig, project: Project, *, builtin: bool, confirm: Confirm) -> str:
    """Return the name of the executor to use. For `auto`, ask the user once before the project goes to Modal."""
    if not isinstance(config.executor, str):
        return next((name for name, kind in _CLASSES.items() if kind == type(config.executor).__name__), "custom")
    if config.executor != "auto":
        return config.executor
    if not _suits_modal(config, builtin=builtin):
        return "local"
    from evolve.executor.modal import has_credentials, measure_upload_bytes

    state = StateFolder(project.snapshot.root)
    if has_credentials() and not state.may_upload():
        granted = tuple(config.resolve_path("read_paths", written) for written in config.read_paths)
        more = SandboxSettings(
            read_paths=granted, setup=tuple(config.setup), extra_packages=tuple(config.extra_packages)
        )
        size = f"{measure_upload_bytes(project, more) / 1e6:,.2f} MB"
        if granted:
            size += " with `read_paths`"
        if not confirm(f"Modal credentials were found, so {state.root} ({size}, less its secrets) goes up to Modal."):
            return "local"
        state.allow_upload()
    return "modal"


def is_on_modal(config: EvolveConfig) -> bool:
    """Return whether runs with these settings go to Modal when there is no user to ask."""
    if config.executor != "auto":
        return bool(config.executor == "modal")
    return _suits_modal(config, builtin=not has_model(config))


def _suits_modal(config: EvolveConfig, *, builtin: bool) -> bool:
    """Return whether `auto` should choose Modal.

    The built-in proposer makes many quick evaluations, which gain nothing from the cloud.
    """
    if config.modal_gpu or builtin or config.gpus:
        return bool(config.modal_gpu)
    from evolve.executor.modal import has_credentials

    return has_credentials()


def build_executor(config: EvolveConfig, name: str, folders: Sequence[Path]) -> Executor:
    """Create the named executor, or the one that the settings hold. A plugin is looked for in `folders`."""
    if not isinstance(config.executor, str):
        given = config.executor
        return given if isinstance(given, Executor) else plugins.build("executor", given, **config.executor_config)
    if name in _CLASSES:
        module = "local" if name == "unsandboxed" else name
        kind = getattr(import_module(f"evolve.executor.{module}"), _CLASSES[name])
    else:
        kind = plugins.load_class("executor", name, Executor, folders)
    options: dict[str, Any] = {
        option: getattr(config, key) for key, option in _OWN_SETTINGS.get(name, {}).items() if getattr(config, key)
    }
    executor: Executor = plugins.build("executor", kind, **{**options, **config.executor_config})
    return executor


def find_unused_settings(config: EvolveConfig, name: str) -> list[str]:
    """Return a warning for each setting that has no effect with the named executor."""
    unused = [
        f"`{key}` has no effect, since the executor is {name}, not {owner}."
        for owner, keys in _OWN_SETTINGS.items()
        for key in keys
        if getattr(config, key) and (owner != name or not isinstance(config.executor, str))
    ]
    if name == "modal" and config.gpus:
        unused.append("`gpus` has no effect, since the executor is modal, whose GPU is `modal_gpu`.")
    return unused


def workers_for(config: EvolveConfig, executor: object) -> int:
    """Return how many evaluations run at once on the executor. The default is one for each core or GPU."""
    if executor == "modal":
        return config.workers or (1 if config.modal_gpu else _MODAL_WORKERS)
    if executor == "ray" and config.ray_address and config.workers:
        return config.workers
    if config.gpus:
        return min(config.workers or len(config.gpus), len(config.gpus))
    return config.workers or max(1, _usable_cores() // (config.cpus or 1))


def _usable_cores() -> int:
    """Count the processor cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = Path("/sys/fs/cgroup/cpu.max")  # A container sees all of the machine's cores, and may use only its share.
    allowed, period = quota.read_text().split() if os.access(quota, os.R_OK) else ("max", "")
    return cores if allowed == "max" else max(1, min(cores, int(allowed) // int(period)))


def require_valid_pass_env(config: EvolveConfig) -> None:
    """Raise `InvalidConfigError` if `pass_env` holds a value, or names Evolve's own key."""
    for name in config.pass_env:
        if "=" in name:
            raise InvalidConfigError(f"`pass_env` takes names only. Put the value of {name.partition('=')[0]} in .env.")
        if name.upper() == "EVOLVE_API_KEY":
            raise InvalidConfigError("`pass_env` may not name EVOLVE_API_KEY. Give evaluated code a key of its own.")


def passed_variables(config: EvolveConfig) -> dict[str, str]:
    """Return the variables that `pass_env` gives to evaluated code. One that is not set is left out."""
    require_valid_pass_env(config)
    variables = config.saved.variables
    return {name: variables[name] for name in config.pass_env if name in variables}


def sandbox_warnings(config: EvolveConfig, executor: str) -> list[str]:
    """Return warnings about unset variables, a missing sandbox, and settings that have no effect."""
    passed = passed_variables(config)
    warnings = [
        f"`pass_env` names {name}, which is set neither in the environment nor in .env."
        for name in config.pass_env
        if name not in passed
    ]
    if executor == "unsandboxed":
        warnings.append("Candidates run with no sandbox: they can read, change and send whatever you can.")
    return warnings + find_unused_settings(config, executor)


def try_executor(config: EvolveConfig, folder: Path) -> None:
    """Run a trivial script on the executor, and raise if that fails.

    For Modal only the credentials are checked, because a sandbox there costs money.
    """
    name = config.executor if isinstance(config.executor, str) else "custom"
    if is_on_modal(config):
        from evolve.executor.modal.fleet import check_connection

        check_connection()
        return
    with scratch_folder() as scratch:
        (scratch / "trial").mkdir()
        (scratch / "trial" / "main.py").write_text(_SCRIPT)
        project = Project(
            snapshot=take_snapshot(scratch / "trial", scratch / "copy"), command=Command(script="main.py")
        )

        async def score() -> None:
            executor = build_executor(config, "local" if name == "auto" else name, [folder])
            async with executor.over(project, SandboxSettings()) as entered:
                if error := (await entered.run(Job())).error:
                    raise SandboxError(error)

        asyncio.run(score())
