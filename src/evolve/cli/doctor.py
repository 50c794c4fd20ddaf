"""`evolve doctor`."""

import asyncio
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from evolve import config_types, plugins
from evolve.cli.terminal import EXIT_BAD_INPUT, EXIT_FAILED, console, reporting, text
from evolve.config import EvolveConfig
from evolve.config_sources import default_project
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
from evolve.proposers.llm.endpoint import Endpoint, find_endpoints, how_to_get_a_model
from evolve.proposers.llm.reply import Message
from evolve.proposers.team import templates
from evolve.scorers import Scorer, blueprints

_CLASSES: dict[str, tuple[Collection[str], type]] = {
    "strategy": (config_types.STRATEGIES, SamplingStrategy),
    "scorer": (config_types.SCORERS, Scorer),
    "proposer": (config_types.PROPOSERS, Proposer),
    "executor": (config_types.EXECUTORS, Executor),
    "database": (plugins.DATABASES, Storage),
}


def examined() -> Iterator[tuple[Plugin, str]]:
    """Each with what is wrong with it, if anything."""
    for kind, (built_in, base) in _CLASSES.items():
        yield from ((each, _problem(each.load, base)) for each in plugins.registered(kind, built_in))
    for registry in (blueprints.REGISTRY, templates.REGISTRY):
        yield from (
            (each, _problem(each.read, registry.read)) for each in plugins.registered(registry.noun, registry.shipped())
        )
    yield from _named_classes()


def _named_classes() -> Iterator[tuple[Plugin, str]]:
    """Less those whose module is not found from here: it may stand beside a script."""
    try:
        config = EvolveConfig()
    except InvalidConfigError:  # The check of the settings tells of that.
        return
    for kind, (_, base) in _CLASSES.items():
        if isinstance(chosen := getattr(config, kind), str) and plugins.is_reference(chosen):
            plugin = Plugin(kind=kind, name=plugins.plain_name(chosen), target=chosen, package="")
            try:
                plugins.load_class(kind, chosen, base, [Path.cwd(), default_project(Path.cwd())])
                yield plugin, ""
            except InvalidConfigError as error:
                cause = error.__cause__
                if not (
                    isinstance(cause, ModuleNotFoundError) and cause.name == chosen.replace(":", ".").split(".")[0]
                ):
                    yield plugin, str(error)


def _problem(attempt: Callable[..., object], argument: object) -> str:
    try:
        attempt(argument)
    except InvalidConfigError as error:
        return str(error)
    return ""


_MODEL_SECONDS = 60
_OK, _SKIPPED, _FAILED = Text("ok     ", "green"), Text("skip   ", "yellow"), Text("FAILED ", "bold red")


def doctor() -> None:
    """Check the settings, the model, the sandbox, Aider and the plugins.

    The check of the model sends one very small request.
    """
    output, codes = console(sys.stdout), [0]

    def show(mark: Text, name: str, found: str) -> None:
        output.print(Text.assemble(mark, Text(f"{name:<9}", "bold"), text(found.replace("\n", "\n" + " " * 16))))

    def check(name: str, examine: Callable[[], str]) -> None:
        try:
            show(_OK, name, examine())
        except EvolveError as error:
            show(_FAILED, name, str(error))
            codes.append(EXIT_BAD_INPUT if isinstance(error, ConfigurationError) else EXIT_FAILED)

    with reporting():
        check("Settings", _settings)
        config = EvolveConfig() if codes == [0] else None
        if config:
            check("Model", lambda: _model(config))
        check("Sandbox", _sandbox)
        if config:
            if config.executor != "local" and (described := _modal(config)):
                check("Modal", lambda: described)
            if "://" in config.database:
                check("Database", lambda: _database(config.database))
            if config.proposer == "agent":
                check("Agent", lambda: _agent(config))
            check("Aider", lambda: asyncio.run(_aider(config)))
        for plugin, problem in examined():
            if not problem:
                show(_OK, "Plugin", f"The {plugin}.")
            elif config and _is_chosen(plugin, config):
                show(_FAILED, "Plugin", problem)
                codes.append(EXIT_BAD_INPUT)
            else:
                show(_SKIPPED, "Plugin", problem)
    raise SystemExit(max(codes))


def _is_chosen(plugin: plugins.Plugin, config: EvolveConfig) -> bool:
    chosen = config.team if plugin.kind == "team template" else getattr(config, plugin.kind, None)
    return isinstance(chosen, str) and plugins.plain_name(chosen) == plugin.name and not plugin.is_shadowed


def _settings() -> str:
    config = EvolveConfig()
    origins = dict.fromkeys(layer.origin for layer in config.origins.values())
    return "\n".join(
        [f"From {', '.join(origins)}." if origins else "All are at their defaults.", *config.check_variables()]
    )


def _endpoints(config: EvolveConfig) -> list[Endpoint]:
    required = config.proposer in ASKS_THE_MODEL or bool(config.judge)
    return find_endpoints(config, required=required) if required or config.proposer == "auto" else []


def _model(config: EvolveConfig) -> str:
    endpoints = _endpoints(config)
    if not endpoints and config.proposer != "auto":
        return f"None is needed, since the proposer is {config.proposer}."
    if not endpoints:
        return f"None is set up, so runs use the built-in proposer. {how_to_get_a_model(config)}"
    return "\n".join(
        asyncio.run(_greet(replace(each, timeout=min(each.timeout, _MODEL_SECONDS)))) for each in endpoints
    )


async def _greet(endpoint: Endpoint) -> str:
    from evolve.proposers.llm.client import ModelClient

    warnings: list[str] = []
    client = ModelClient(endpoint, warn=warnings.append, patient=False)
    try:
        reply = await client.ask([Message("user", "Say OK, and nothing else.")])
    finally:
        await client.close()
    return "\n".join([f"{endpoint.model} answered in {reply.seconds:.1f} s.", *warnings])


def _agent(config: EvolveConfig) -> str:
    from evolve.proposers.agent import find_agent

    agent = find_agent(config, Path.cwd())
    given = ", ".join(agent.variables) or "none of your variables"
    return f"{agent.program or agent.name} would be given {given}. It was not started."


def _sandbox() -> str:
    from evolve.executor.local import describe_sandbox

    sandbox = describe_sandbox()
    described = "\n".join([f"Level: {sandbox.level}.", *sandbox.details])
    if sandbox.level == "none":
        raise SandboxError(described)
    return described


def _modal(config: EvolveConfig) -> str | None:
    from evolve.executor.modal import has_credentials

    if has_credentials():
        return "Credentials were found, and not tried. With `executor` at `auto`, runs with a model go to Modal."
    return "No credentials were found. To use Modal, run: modal setup" if config.executor == "modal" else None


def _database(location: str) -> str:
    with closing(open_storage(location)) as storage:
        return "\n".join([f"{without_password(location)} answers.", *storage.warnings()])


async def _aider(config: EvolveConfig) -> str:
    try:
        needed = bool(_endpoints(config))
    except ConfigurationError:
        needed = False
    if not needed and not environment.built_python():
        return "Not installed yet. The first run with a model installs it."
    aider = Aider(await environment.build(lambda line: console(sys.stderr).print(text(line, "dim"))))
    try:
        return f"Version {await aider.start()}, in {environment.folder()}."
    finally:
        await aider.close()
