"""Every setting, declared and documented once. `--help` and the settings reference are made from these fields.

`--help` shows only the first paragraph of a description, and the reference shows all of it.
"""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationError,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from evolve import config_types, plugins
from evolve.config_sources import PREFIX, Layer, SavedSettings, read_saved_settings
from evolve.errors import InvalidConfigError
from evolve.program import STEP_KINDS

DEFAULT_MODEL = "openrouter/openai/gpt-6.2-sol"
DEFAULT_TEAM = "reviewer_retry"
OTHER_SPELLINGS = {"default_iterations": "iterations"}

SETTING_GROUPS: Mapping[str, tuple[str, ...]] = {
    "Common settings": (
        "goal",
        "iterations",
        "max_cost",
        "max_time",
        "model",
        "api_base",
        "primary_metric",
        "direction",
        "timeout",
    ),
    "Targets and scoring": (
        "command",
        "targets",
        "objectives",
        "judge",
        "checks",
        "holdout_paths",
        "share",
        "min_gain",
        "scorer",
    ),
    "Other budgets and stopping rules": ("max_total_tokens", "max_evaluations", "target_score", "patience"),
    "Search": ("proposer", "strategy", "strategy_config", "tune_constants", "seed", "start_from"),
    "Models": ("api_key", "models", "temperature", "model_options", "request_timeout", "concurrency"),
    "Prompts": (
        "instructions",
        "context_files",
        "hide",
        "steps",
        "prompts",
        "lesson_interval",
        "max_prompt_tokens",
        "edit_mode",
    ),
    "Teams and coding agents": ("team", "mcp_servers", "agent", "agent_env", "agent_timeout"),
    "Sandbox": (
        "extra_packages",
        "setup",
        "network",
        "pass_env",
        "read_paths",
        "exclude",
        "mount_dir",
        "memory_mb",
        "cpus",
        "gpus",
    ),
    "Executors": ("executor", "executor_config", "workers", "modal_gpu", "modal_image", "ray_address"),
    "Storage and monitoring": (
        "database",
        "log_format",
        "otlp_endpoint",
        "alert_webhook",
        "alert_stall",
        "alert_failure_rate",
        "alert_budget",
        "alert_memory_mb",
        "alert_disk_mb",
    ),
}
"""The settings under each heading, in the order of `--help` and the reference. The common group comes first."""

SECRETS = ("api_key", "alert_webhook")
"""The settings that have no flag and are never stored."""

_NEVER_QUOTED = (
    *SECRETS,
    "api_base",
    "otlp_endpoint",
    "models",
    "model_options",
    "executor_config",
    "database",
    "mcp_servers",
)
"""The settings whose values may hold a secret, so that an error message must not repeat them."""


class EvolveConfig(BaseSettings):
    """The settings of a run, read from all their sources and checked.

    A later source overrides an earlier one: the defaults, `evolve.json`, `.env`, the environment, keywords and flags.
    `EvolveConfig(**keywords)` looks for the two files from the current folder.

    Args:
        saved: The files and variables to use, if they have been read already.
        later: Layers of settings that override the keywords, such as the flags.
        **keywords: Settings, by name.

    Raises:
        InvalidConfigError: A file cannot be read, or a setting is unknown or invalid. The message says where it is.
    """

    model_config = SettingsConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, protected_namespaces=()
    )

    goal: str = ""
    """Say what a better version is, for targets with no goal of their own."""
    command: str = ""
    """Score by this command in place of a script, as in `python bench.py`. It needs `targets`.

    It runs in the sandbox and prints its metrics. It is ignored if it is saved and a script is named.
    """
    targets: config_types.Names = []
    """Evolve these targets with no decorator: `pkg/a.py::rank`, `a.py::PROMPT`, or a text file like `src/lib.rs`."""
    primary_metric: Annotated[str, Field(min_length=1)] = "fitness"
    """Rank programs by this metric."""
    direction: config_types.Direction = "maximize"
    """Either `maximize` or `minimize` that metric."""
    objectives: config_types.Objectives = {}
    """Rank programs by several metrics, as in `{"accuracy": "maximize", "calls": "minimize"}`.

    This replaces `primary_metric` and `direction`.
    """
    judge: config_types.Rubrics = {}
    """Have a model score these metrics from 0 to 10, each by its rubric, as in `{"clarity": "Is it easy to read?"}`."""
    iterations: Annotated[int, config_types.Number, Field(ge=0)] = 3
    """Propose this many candidates. With 0, only the original is scored.

    The default does not apply if any `max_` budget is set. If neither this nor a budget is set, the built-in proposer
    runs for 30 seconds.
    """
    proposer: Annotated[str, config_types.one_of(*config_types.PROPOSERS)] = "auto"
    """Choose what proposes candidates: `model`, `team`, `agent`, `builtin` or `module:Class`.

    `auto` means `model` if there is a key or an `api_base`, and `builtin` otherwise. If several of `proposer`, `team`
    and `agent` are set, the one from the latest source decides.
    """
    scorer: Annotated[str, config_types.one_of(*config_types.SCORERS)] = "script"
    """Choose how programs are scored: `script`, which runs the entry point, or `module:Class`."""
    strategy: Annotated[Any, config_types.one_of(*config_types.STRATEGIES, or_object="sample")] = "auto"
    """Choose how parents are sampled: `leader`, `weighted`, `linear`, `random`, `best`, `tournament`, `map_elites`,
    `islands` or `module:Class`.

    `auto` means `leader` for a model, a team or an agent. It means `weighted` for other proposers, and whenever there
    is a `strategy_config`. In Python, it may also be an instance.
    """
    strategy_config: config_types.Options = {}
    """Pass these keywords to the strategy, as in `{"islands": 10}`."""
    tune_constants: bool = False
    """Tune the numbers in each new best program. This takes up to 200 evaluations and no model."""
    seed: Annotated[int, config_types.Number] | None = None
    """Use this random seed in place of a new one.

    With the built-in proposer and one worker, the same seed gives the same run.
    """
    start_from: config_types.Names = []
    """Start from the best programs of these runs, or from the versions of the targets in these files.

    They are scored again.
    """
    checks: config_types.Lines = []
    """Require these commands to exit with 0 in the sandbox, as in `python -m pytest -q`."""
    holdout_paths: config_types.Names = []
    """Let only `@holdout` read these files or folders of the project."""
    share: config_types.Names = []
    """The scorer's variables, functions or data files that candidates may use too, such as `DIST` or `map.txt`."""
    max_cost: config_types.Dollars | None = None
    """Spend at most this many dollars on the whole run.

    This counts all model requests and each evaluation's `cost_usd`, including those of the verdict. It does not count
    Modal's charges.
    """
    max_total_tokens: Annotated[int, config_types.Number, Field(gt=0)] | None = None
    """Use at most this many input and output tokens in the whole run."""
    max_evaluations: Annotated[int, config_types.Number, Field(gt=0)] | None = None
    """Run at most this many evaluations in the search.

    The original's evaluation counts, and the verdict's evaluations do not.
    """
    max_time: config_types.Duration | None = None
    """End the run, with its verdict, within this time, as in `90` (seconds), `30min` or `1h30m`."""
    target_score: Annotated[float, config_types.Number, Field(allow_inf_nan=False)] | None = None
    """Stop when the primary metric reaches this value."""
    patience: Annotated[int, config_types.Number, Field(gt=0)] | None = None
    """Stop after this many candidates in a row without a gain."""
    min_gain: config_types.Share = 0
    """Accept a winner only if it gains at least this share of the original's score, such as 0.05."""
    database: Annotated[
        config_types.Location, AfterValidator(lambda value: "memory" if value == ":memory:" else value)
    ] = ".evolve/evolve.db"
    """Store runs in this SQLite file, or in a `redis://` address, `memory` or `module:Class`.

    The default file is in the project.
    """

    model: config_types.Model = DEFAULT_MODEL
    """Ask this model.

    Write the name as DSPy does. A key of OpenAI, Anthropic or Gemini in `.env` changes the default to a model of that
    provider. In Python, it may also be a DSPy LM.
    """
    api_key: config_types.Key | None = None
    """Send this key to the model's provider.

    It is also read from the provider's usual variable, such as `OPENROUTER_API_KEY`.
    """
    api_base: config_types.Address = None
    """Use the OpenAI-compatible server at this address, such as Ollama.

    vLLM and llama.cpp also work. Such a server needs no key, and its model names need no provider in front.
    """
    models: config_types.Models = []
    """Use several models in place of one. Each is a name, or an object with the key `model`.

    An object may also set `api_base`, `api_key_env` (the name of a variable), `temperature` and `model_options` for
    that model.
    """
    steps: config_types.Kinds = list(STEP_KINDS)
    """Ask the model for only these kinds of step."""
    prompts: config_types.Prompts = {}
    """Use your own prompt for a kind of step. Give its instructions, or a DSPy signature as `module:Class`.

    In Python, you can give the signature itself.
    """
    lesson_interval: Annotated[int, config_types.Number, Field(ge=0)] | None = None
    """Ask the model for lessons each time it has made this many proposals. With 0, it is never asked.

    The default is 20, or four times `concurrency` if that is more.
    """
    max_prompt_tokens: Annotated[int, config_types.Number, Field(ge=100)] = 64_000
    """Shorten each prompt to this many tokens.

    The goal and the code are never cut. Four characters count as one token.
    """
    instructions: str = ""
    """Add this text to every prompt."""
    context_files: config_types.Names = []
    """Show the model these project files, which it cannot change."""
    hide: config_types.Names = []
    """Keep these top-level names, files or folders of the scoring code out of every prompt.

    What only they use is hidden too. Write `path::name` for a name of one file.
    """
    temperature: config_types.Temperature = None
    """Sample from the model at this temperature.

    It is sent only if you set it, and it is left out if the provider refuses it.
    """
    model_options: config_types.ModelOptions = {}
    """Send these options to the provider unchanged, such as `max_tokens`, `reasoning_effort` or `extra_headers`."""
    request_timeout: config_types.Seconds = 600
    """End a model request when nothing has arrived for this many seconds."""
    edit_mode: Annotated[Literal["auto", "aider"], config_types.Word] = "auto"
    """Choose how edits are requested: `auto` asks for them with the idea, and `aider` has Aider ask afterwards."""
    concurrency: config_types.Count | None = None
    """Send at most this many model requests at once.

    The default is 4, or fewer if 4 would leave the run with under three generations. With 1, the steps run one after
    another.
    """

    team: config_types.Location = DEFAULT_TEAM
    """Have this team propose candidates. Give a name from `evolve template list`, or a file.

    Setting it changes `proposer` to `team`. The default applies only when `proposer` is `team`.
    """
    mcp_servers: config_types.McpServers = {}
    """Offer these MCP servers to a team's roles, as in `{"docs": {"command": "docs-server", "args": []}}`."""
    agent: str | None = None
    """Have this coding agent propose candidates: `claude`, `codex`, `cursor` or `aider`, with any flags of your own, or
    another command.
    """
    agent_env: config_types.Names = []
    """Give the agent these environment variables in place of its usual key.

    They may come from `.env`, and their values are kept secret.
    """
    agent_timeout: config_types.Seconds = 900
    """Allow the agent this many seconds for one proposal."""

    executor: Annotated[Any, config_types.one_of(*config_types.EXECUTORS, or_object="over")] = "auto"
    """Choose where candidates run: `local`, `modal`, `ray`, `swerex`, `unsandboxed` or `module:Class`.

    `auto` means `modal` if Modal credentials are found and the run uses a model or `modal_gpu`, and `local` otherwise.
    In Python, it may also be an instance.
    """
    executor_config: config_types.Options = {}
    """Pass these keywords to the executor. For `swerex`, they describe the deployment."""
    workers: config_types.Count | None = None
    """Run at most this many evaluations at once.

    The default is one for each usable core. On Modal it is 4, or 1 with a GPU.
    """
    timeout: config_types.Seconds = 60
    """Allow one evaluation this many seconds."""
    memory_mb: Annotated[int, config_types.Number, Field(ge=16)] = 4096
    """Allow one evaluation this many megabytes of memory.

    The limit is on memory in use, not on address space.
    """
    cpus: config_types.Count | None = None
    """Give one evaluation this many cores."""
    gpus: config_types.Names = []
    """Use these local GPUs, such as `0`, with one evaluation on each."""
    network: bool = False
    """Let evaluated code use the network."""
    pass_env: config_types.Names = []
    """Let evaluated code see these environment variables.

    They may come from `.env`. Their values are masked in everything that is stored.
    """
    read_paths: config_types.Names = []
    """Let evaluated code also read these paths, which are outside the project or are secret files in it."""
    mount_dir: config_types.Location | None = None
    """Use this folder as the project.

    The default is the nearest folder at or above the script that has a `pyproject.toml` or `.git`.
    """
    exclude: config_types.Lines = []
    """Hide the project files that match these `.gitignore` patterns from evaluated code."""
    setup: config_types.Lines = []
    """Run these commands once in the sandbox, with the network on. Every evaluation gets the files that they make."""
    extra_packages: config_types.Lines = []
    """Install these packages for evaluated code. Your own environment is not changed."""

    modal_gpu: str | None = None
    """Give each Modal sandbox this GPU, such as `A10G`."""
    modal_image: str | None = None
    """Start Modal sandboxes from this registry image."""
    ray_address: str | None = None
    """Join this Ray cluster. Without it, `ray` starts a local cluster."""

    log_format: Annotated[Literal["text", "json"], config_types.Word] = "text"
    """With `json`, write one JSON object a line to standard error in place of the progress."""
    otlp_endpoint: config_types.Address = None
    """Send a trace of each step to the OpenTelemetry collector at this HTTP address, such as `http://localhost:4318`.
    """
    alert_webhook: config_types.SecretAddress | None = None
    """Post each alert to this address as JSON. The address is kept secret, like a key."""
    alert_stall: config_types.Span = 900
    """Alert when no candidate has finished for this many seconds. A value of 0 turns off this or any other alert."""
    alert_failure_rate: config_types.Share = 0.8
    """Alert when this share of the last 50 candidates has failed."""
    alert_budget: config_types.Share = 0.9
    """Alert when this share of a `max_` budget is spent."""
    alert_memory_mb: config_types.Megabytes = 256
    """Alert when fewer megabytes of memory than this are free."""
    alert_disk_mb: config_types.Megabytes = 512
    """Alert when fewer megabytes of disk than this are free for the database or for temporary files."""

    _warnings: list[str] = PrivateAttr()
    _saved: SavedSettings = PrivateAttr()
    _given: tuple[Layer, ...] = PrivateAttr()
    _layers: dict[str, Layer] = PrivateAttr()

    def __init__(self, saved: SavedSettings | None = None, later: Sequence[Layer] = (), /, **keywords: Any) -> None:
        saved = saved or read_saved_settings(Path.cwd())
        values: dict[str, Any] = {}
        origins = {}
        given_layers = (*saved.layers, Layer("EvolveConfig()", Path.cwd(), keywords), *later)
        for layer in given_layers:
            given = _read_layer(layer)
            if "model" in given and not layer.variables:  # `--model` is meant in place of a file's `models`.
                values.pop("models", None)
            for key, (written, value) in given.items():
                values[key], origins[key] = value, (layer, written)
        values |= _infer_proposer(values, origins, given_layers)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InvalidConfigError(_explain_error(error, values, origins)) from None
        self._saved, self._given = saved, given_layers
        self._warnings = self.check_variables()
        self._layers = {key: layer for key, (layer, _) in origins.items()}

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *others: Any, **named: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Turn off the library's own sources. `__init__` merges the layers, and remembers where each value is from."""
        return (init_settings,)

    @property
    def saved(self) -> SavedSettings:
        """The settings files and the variables that these settings were read from."""
        return self._saved

    @property
    def origins(self) -> Mapping[str, Layer]:
        """The layer that gave each setting. A setting that has its default is not included."""
        return self._layers

    @property
    def warnings(self) -> list[str]:
        """The warnings about these settings, for the user. Callers may add to the list."""
        return self._warnings

    def with_layer(self, layer: Layer, without: Sequence[str] = ()) -> "EvolveConfig":
        """Return a copy of these settings with another layer over them.

        Args:
            layer: The settings that override the present ones.
            without: The names of present settings to drop first.

        Returns:
            The new settings.

        Raises:
            InvalidConfigError: A setting in the layer is unknown or invalid.
        """
        kept = (each.without(lambda written: find_setting(written) in without) for each in self._given)
        return EvolveConfig(replace(self._saved, layers=tuple(kept)), [layer])

    def precedence_of(self, key: str) -> int:
        """Return the position of the layer that gave a setting. A higher position overrides a lower one.

        Args:
            key: The name of the setting.

        Returns:
            The position, or -1 if the setting has its default.
        """
        return self._given.index(self._layers[key]) if key in self._layers else -1

    def resolve_path(self, key: str, written: str) -> Path:
        """Make a path in a setting absolute, starting from the folder of the source that gave the setting.

        Args:
            key: The name of a setting that was given.
            written: The path, as the user wrote it.

        Returns:
            The absolute path.

        Raises:
            InvalidConfigError: The text cannot be a path.
        """
        if (
            "\0" in written
            or len(written) > 4000
            or any(len(part.encode(errors="replace")) > 255 for part in written.split("/"))
        ):
            raise InvalidConfigError(f"`{key}` holds {written!r:.80}, which cannot be a path.")
        return (self._layers[key].folder / os.path.expanduser(written)).resolve()

    def resolve_database(self) -> str:
        """Return the `database` that was set. If it is a file, its path is made absolute."""
        return str(self.resolve_path("database", self.database)) if plugins.is_file(self.database) else self.database

    def check_variables(self) -> list[str]:
        """Look for `EVOLVE_` variables that are not settings.

        Returns:
            A warning for each such variable.

        Raises:
            InvalidConfigError: A variable is probably a misspelled setting.
        """
        names = [name for name, value in self._saved.variables.items() if name.upper().startswith(PREFIX) and value]
        unknown = [name for name in names if find_setting(name[len(PREFIX) :]) is None]
        for name in unknown:
            if meant := _find_closest_setting(name[len(PREFIX) :]):
                place = ".env" if name in self._saved.dotenv else "the environment"
                raise InvalidConfigError(
                    f"{name} in {place} is not a setting. Did you mean {PREFIX}{meant.upper()}? Rename or remove it."
                )
        return [f"{name} is not a setting, and was ignored. `evolve run --help` lists them." for name in unknown]


def find_setting(written: str) -> str | None:
    """Return the setting that a name means, or `None`. Case, hyphens and other spellings are accepted."""
    key = written.strip().lower().replace("-", "_")
    key = OTHER_SPELLINGS.get(key, key)
    return key if key in EvolveConfig.model_fields else None


def is_list_setting(key: str) -> bool:
    """Return whether a setting holds a list."""
    return get_origin(EvolveConfig.model_fields[key].annotation) is list


def _read_layer(layer: Layer) -> dict[str, tuple[str, Any]]:
    """Return the settings that a layer gives, each with its name as the user wrote it and its value."""
    found: dict[str, tuple[str, Any]] = {}
    for written, value in layer.values.items():
        key = find_setting(written)
        if key is None:
            if layer.variables or written == "$schema":
                continue
            raise InvalidConfigError(f'{layer.place(written)}: unknown setting "{written}".{_suggest_setting(written)}')
        optional = type(None) in get_args(EvolveConfig.model_fields[key].annotation)
        if value is None and key != "temperature":  # `api_key=os.getenv(...)` must not override .env.
            continue
        if optional and isinstance(value, str) and value.strip().lower() in ("", "null", "none"):
            value = None
        if key in found and found[key][1] != value:
            raise InvalidConfigError(
                f'{layer.place(written)}: "{written}" and "{found[key][0]}" are one setting, with two values. Keep one.'
            )
        found[key] = (written, value)
    return found


def _infer_proposer(
    values: Mapping[str, Any], origins: Mapping[str, tuple[Layer, str]], layers: Sequence[Layer]
) -> dict[str, str]:
    """Return the `proposer` that a `team` or an `agent` implies, as a setting, or nothing.

    The latest layer that has any of the three decides. Within that layer, a `proposer` other than `auto` wins.
    """
    for layer in reversed(layers):
        named = [key for key in ("team", "agent", "proposer") if values.get(key) and origins[key][0] is layer]
        if "proposer" in named and (named == ["proposer"] or str(values["proposer"]).strip().lower() != "auto"):
            break
        if named[:2] == ["team", "agent"]:
            raise InvalidConfigError(
                f'{layer.place(origins["agent"][1])}: "agent" and "team" are both set, and only one can propose. '
                'Keep one, or choose with "proposer".'
            )
        if named:
            return {"proposer": named[0]}
    return {}


def _find_closest_setting(written: str) -> str | None:
    """Return the setting that a misspelled name probably means, or `None`."""
    close = difflib.get_close_matches(written.lower(), EvolveConfig.model_fields, 1, 0.7)
    is_about_money = any(word in written.lower() for word in ("cost", "budget", "spend", "dollar"))
    if close:
        return close[0]
    return "max_cost" if is_about_money else None


def _suggest_setting(written: str) -> str:
    meant = _find_closest_setting(written)
    return f' Did you mean "{meant}"?' if meant else " `evolve run --help` lists the settings."


def _explain_error(error: ValidationError, values: Mapping[str, Any], origins: Mapping[str, tuple[Layer, str]]) -> str:
    """Turn pydantic's error into one line for each invalid setting, which says where the setting was written."""
    lines = {}
    for problem in error.errors():
        key = str(problem["loc"][0])
        layer, written = origins[key]
        shown = "" if key in _NEVER_QUOTED else f" cannot be {values[key]!r:.80}"
        why = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        inner = "".join(
            f", {part}" for part in problem["loc"][1:] if key in ("models", "mcp_servers") and isinstance(part, str)
        )
        lines[key] = f'{layer.place(written)}: "{key}"{inner}{shown}: {why}.'
    return "\n".join(lines.values())
