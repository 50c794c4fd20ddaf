"""`evolve doctor`: check that everything that a run needs is set up."""

import asyncio
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from evolve import config_types, plugins
from evolve.cli.terminal import EXIT_BAD_INPUT, EXIT_FAILED, exit_on_error, make_console, to_safe_text
from evolve.config import EvolveConfig
from evolve.config_sources import find_project_root
from evolve.database import SamplingStrategy, Storage
from evolve.database.location import open_storage
from evolve.errors import ConfigurationError, EvolveError, InvalidConfigError, SandboxError
from evolve.executor import Executor
from evolve.masking import without_password
from evolve.plugins import Plugin
from evolve.program import ASKS_THE_MODEL
from evolve.proposers import Proposer
from evolve.proposers.llm.aider import environment
from evolve.proposers.llm.aider.client import Aider
from evolve.proposers.llm.endpoint import Endpoint, explain_model_setup, find_endpoints
from evolve.proposers.llm.reply import Message
from evolve.proposers.team import templates
from evolve.scorers import Scorer, blueprints

_PLUGIN_KINDS: dict[str, tuple[Collection[str], type]] = {
    "strategy": (config_types.STRATEGIES, SamplingStrategy),
    "scorer": (config_types.SCORERS, Scorer),
    "proposer": (config_types.PROPOSERS, Proposer),
    "executor": (config_types.EXECUTORS, Executor),
    "database": (plugins.DATABASES, Storage),
}


_MODEL_SECONDS = 60
_OK, _SKIPPED, _FAILED = Text("ok     ", "green"), Text("skip   ", "yellow"), Text("FAILED ", "bold red")


def doctor() -> None:
    """Check the settings, the model, the sandbox, Aider and the plugins.

    The check of the model sends one very small request.
    """
    output, exit_codes = make_console(sys.stdout), [0]

    def show(mark: Text, name: str, found: str) -> None:
        output.print(
            Text.assemble(mark, Text(f"{name:<9}", "bold"), to_safe_text(found.replace("\n", "\n" + " " * 16)))
        )

    def check(name: str, run_check: Callable[[], str]) -> None:
        try:
            show(_OK, name, run_check())
        except EvolveError as error:
            show(_FAILED, name, str(error))
            exit_codes.append(EXIT_BAD_INPUT if isinstance(error, ConfigurationError) else EXIT_FAILED)

    with exit_on_error():
        check("Settings", _check_settings)
        config = EvolveConfig() if exit_codes == [0] else None
        if config:
            check("Model", lambda: _check_model(config))
        check("Sandbox", _check_sandbox)
        if config:
            if config.executor != "local" and (described := _check_modal(config)):
                check("Modal", lambda: described)
            if config.executor in ("ray", "swerex"):
                check("Executor", lambda: _check_remote_executor(config))
            if "://" in config.database:
                check("Database", lambda: _check_database(config.database))
            if config.proposer == "agent":
                check("Agent", lambda: _check_agent(config))
            check("Aider", lambda: asyncio.run(_check_aider(config)))
        for plugin, problem in check_plugins():
            if not problem:
                show(_OK, "Plugin", f"The {plugin}.")
            elif config and _is_chosen(plugin, config):
                show(_FAILED, "Plugin", problem)
                exit_codes.append(EXIT_BAD_INPUT)
            else:
                show(_SKIPPED, "Plugin", problem)
    raise SystemExit(max(exit_codes))


def check_plugins() -> Iterator[tuple[Plugin, str]]:
    """Load every plugin, and yield it with its problem. The problem is empty if the plugin works."""
    for kind, (built_in, base) in _PLUGIN_KINDS.items():
        yield from ((each, _find_problem(each.load, base)) for each in plugins.list_plugins(kind, built_in))
    for registry in (blueprints.REGISTRY, templates.REGISTRY):
        yield from (
            (each, _find_problem(each.read, registry.read))
            for each in plugins.list_plugins(registry.noun, registry.shipped())
        )
    yield from _check_named_classes()


def _check_named_classes() -> Iterator[tuple[Plugin, str]]:
    """Load each class that a setting names as `module:Class`, and yield it with its problem.

    A class whose module is not found from here is skipped, because the module may be beside a script.
    """
    try:
        config = EvolveConfig()
    except InvalidConfigError:  # The check of the settings reports this error.
        return
    for kind, (_, base) in _PLUGIN_KINDS.items():
        if isinstance(chosen := getattr(config, kind), str) and plugins.is_reference(chosen):
            plugin = Plugin(kind=kind, name=plugins.normalize_name(chosen), target=chosen, package="")
            try:
                plugins.load_class(kind, chosen, base, [Path.cwd(), find_project_root(Path.cwd())])
                yield plugin, ""
            except InvalidConfigError as error:
                cause = error.__cause__
                if not (
                    isinstance(cause, ModuleNotFoundError) and cause.name == chosen.replace(":", ".").split(".")[0]
                ):
                    yield plugin, str(error)


def _find_problem(attempt: Callable[..., object], argument: object) -> str:
    """Call `attempt(argument)`, and return the message of its `InvalidConfigError`, or an empty string."""
    try:
        attempt(argument)
    except InvalidConfigError as error:
        return str(error)
    return ""


def _is_chosen(plugin: plugins.Plugin, config: EvolveConfig) -> bool:
    """Return whether the settings select this plugin."""
    chosen = config.team if plugin.kind == "team template" else getattr(config, plugin.kind, None)
    return isinstance(chosen, str) and plugins.normalize_name(chosen) == plugin.name and not plugin.is_shadowed


def _check_settings() -> str:
    config = EvolveConfig()
    origins = dict.fromkeys(layer.origin for layer in config.origins.values())
    return "\n".join(
        [f"From {', '.join(origins)}." if origins else "All are at their defaults.", *config.check_variables()]
    )


def _find_needed_endpoints(config: EvolveConfig) -> list[Endpoint]:
    """Find the model endpoints that a run with these settings would use."""
    required = config.proposer in ASKS_THE_MODEL or bool(config.judge)
    return find_endpoints(config, required=required) if required or config.proposer == "auto" else []


def _check_model(config: EvolveConfig) -> str:
    endpoints = _find_needed_endpoints(config)
    if not endpoints and config.proposer != "auto":
        return f"None is needed, since the proposer is {config.proposer}."
    if not endpoints:
        return f"None is set up, so runs use the built-in proposer. {explain_model_setup(config)}"
    return "\n".join(
        asyncio.run(_ping_model(replace(each, timeout=min(each.timeout, _MODEL_SECONDS)))) for each in endpoints
    )


async def _ping_model(endpoint: Endpoint) -> str:
    """Send one very small request to a model, and say how long it took."""
    from evolve.proposers.llm.client import ModelClient

    warnings: list[str] = []
    client = ModelClient(endpoint, warn=warnings.append, patient=False)
    try:
        reply = await client.ask([Message("user", "Say OK, and nothing else.")])
    finally:
        await client.close()
    return "\n".join([f"{endpoint.model} answered in {reply.seconds:.1f} s.", *warnings])


def _check_agent(config: EvolveConfig) -> str:
    from evolve.proposers.agent import find_agent

    agent = find_agent(config, Path.cwd())
    given = ", ".join(agent.variables) or "none of your variables"
    return f"{agent.program or agent.name} would be given {given}. It was not started."


def _check_sandbox() -> str:
    from evolve.executor.local import describe_sandbox

    sandbox = describe_sandbox()
    described = "\n".join([f"Level: {sandbox.level}.", *sandbox.details])
    if sandbox.level == "none":
        raise SandboxError(described)
    return described


def _check_modal(config: EvolveConfig) -> str | None:
    """Say whether Modal credentials were found. Return `None` if there are none and none are needed."""
    from evolve.executor.modal import has_credentials

    if has_credentials():
        return "Credentials were found, and not tried. With `executor` at `auto`, runs with a model go to Modal."
    return "No credentials were found. To use Modal, run: modal setup" if config.executor == "modal" else None


def _check_remote_executor(config: EvolveConfig) -> str:
    """Check the executor's extra and options. It is not started, because a deployment may cost money."""
    from evolve.runner.builders.executor import build_executor

    build_executor(config, str(config.executor), [])
    return f"{config.executor} is installed, and its options are valid. It was not started."


def _check_database(location: str) -> str:
    with closing(open_storage(location)) as storage:
        return "\n".join([f"{without_password(location)} answers.", *storage.warnings()])


async def _check_aider(config: EvolveConfig) -> str:
    """Start Aider and return its version. It is installed first if a run would need it."""
    try:
        needed = bool(_find_needed_endpoints(config))
    except ConfigurationError:
        needed = False
    if not needed and not environment.built_python():
        return "Not installed yet. The first run with a model installs it."
    aider = Aider(await environment.build(lambda line: make_console(sys.stderr).print(to_safe_text(line, "dim"))))
    try:
        return f"Version {await aider.start()}, in {environment.folder()}."
    finally:
        await aider.close()
