"""Every setting, declared and documented once. `--help` and the settings reference are made from these fields."""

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
from evolve.config_sources import PREFIX, Layer, Saved, read_saved
from evolve.errors import InvalidConfigError
from evolve.program import STEP_KINDS

DEFAULT_MODEL = "openrouter/openai/gpt-6.2-sol"
DEFAULT_TEAM = "reviewer_retry"
OTHER_SPELLINGS = {"default_iterations": "iterations"}

SECRETS = ("api_key", "alert_webhook")
"""These have no flag, and are never stored."""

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


class EvolveConfig(BaseSettings):
    """Later wins: defaults, `evolve.json`, `.env`, the environment, keywords, flags.

    `EvolveConfig(**keywords)` looks for the two files from the current folder.
    """

    model_config = SettingsConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, protected_namespaces=()
    )

    goal: str = ""
    """What a better version is, for targets that have no goal of their own."""
    targets: config_types.Names = []
    """Targets without a decorator: `pkg/a.py::rank`, `a.py::PROMPT`, or a text file such as `src/lib.rs`."""
    primary_metric: Annotated[str, Field(min_length=1)] = "fitness"
    """The metric that ranks programs."""
    direction: config_types.Direction = "maximize"
    """Whether to `maximize` or `minimize` it."""
    objectives: config_types.Objectives = {}
    """Several metrics in place of those two, as in `{"accuracy": "maximize", "calls": "minimize"}`."""
    judge: config_types.Rubrics = {}
    """Metrics that a model scores from 0 to 10, each with its rubric, as in `{"clarity": "Is it easy to read?"}`."""
    iterations: Annotated[int, config_types.Number, Field(ge=0)] = 3
    """Candidates to propose; 0 scores the original only. The default gives way to any `max_` budget.

    With neither set, the built-in proposer runs for 30 s.
    """
    proposer: Annotated[str, config_types.one_of(*config_types.PROPOSERS)] = "auto"
    """`model`, `team`, `agent`, `builtin` or `module:Class`.

    `auto` is `model` given a key or `api_base`, else `builtin`. Of `proposer`, `team` and `agent`, the one that is
    set in the latest place decides.
    """
    scorer: Annotated[str, config_types.one_of(*config_types.SCORERS)] = "script"
    """How programs are scored: `script` runs the entry point. It may also be `module:Class`."""
    strategy: Annotated[Any, config_types.one_of(*config_types.STRATEGIES, or_object="sample")] = "weighted"
    """How parents are sampled: `weighted`, `linear`, `random`, `best`, `tournament`, `map_elites` or `islands`.

    It may also be `module:Class`, or an instance.
    """
    strategy_config: config_types.Options = {}
    """Keywords for the strategy, such as `{"islands": 10}`."""
    tune_constants: bool = False
    """Tune the numbers of each new best program, with up to 200 evaluations and no model."""
    seed: Annotated[int, config_types.Number] | None = None
    """Random unless set. With the built-in proposer and one worker, the same seed gives the same run."""
    start_from: config_types.Names = []
    """Runs whose best programs, or files whose versions of the targets, start this run. They are scored afresh."""
    checks: config_types.Lines = []
    """Commands that must exit with 0 in the sandbox, such as `python -m pytest -q`."""
    holdout_paths: config_types.Names = []
    """Files or folders of the project that only `@holdout` may read."""
    max_cost: config_types.Dollars | None = None
    """Dollars for the whole run, verdict included: all requests and each evaluation's `cost_usd`, but not Modal."""
    max_total_tokens: Annotated[int, config_types.Number, Field(gt=0)] | None = None
    """Tokens for the whole run, in and out."""
    max_evaluations: Annotated[int, config_types.Number, Field(gt=0)] | None = None
    """Executions in the search, the original's included. The verdict's come on top."""
    max_time: config_types.Duration | None = None
    """Time for the search: seconds, or as in `30min` and `1h30m`."""
    target_score: Annotated[float, config_types.Number, Field(allow_inf_nan=False)] | None = None
    """Stop at this value of the primary metric."""
    patience: Annotated[int, config_types.Number, Field(gt=0)] | None = None
    """Stop after this many candidates in a row without a gain."""
    min_gain: config_types.Share = 0
    """The verdict accepts only a gain of at least this share of the original's score, such as 0.05."""
    database: Annotated[
        config_types.Location, AfterValidator(lambda value: "memory" if value == ":memory:" else value)
    ] = ".evolve/evolve.db"
    """A SQLite file (by default in the project), a `redis://` address, `memory` or `module:Class`."""

    model: config_types.Model = DEFAULT_MODEL
    """The model, as DSPy names it. A key of OpenAI, Anthropic or Gemini in `.env` changes the default to theirs.

    As a keyword, it may also be a DSPy LM.
    """
    api_key: config_types.Key | None = None
    """The model's key. It is also read from the provider's usual variable, such as `OPENROUTER_API_KEY`."""
    api_base: config_types.Address = None
    """An OpenAI-compatible chat endpoint (Ollama, vLLM, llama.cpp). It needs no key, and takes bare model names."""
    models: config_types.Models = []
    """Several models in place of one. Each is a name, or an object with `model` and what else differs for it.

    That can be `api_base`, `api_key_env` (a variable's name), `temperature` and `model_options`.
    """
    steps: config_types.Kinds = list(STEP_KINDS)
    """The kinds of step that a model may be asked for."""
    prompts: config_types.Prompts = {}
    """Your own prompt for a kind of step: its instructions, or a DSPy signature (in a file, as `module:Class`)."""
    lesson_interval: Annotated[int, config_types.Number, Field(ge=0)] | None = None
    """Proposals between two requests for lessons: 20, or four times `concurrency` if that is more. 0 turns them off."""
    max_prompt_tokens: Annotated[int, config_types.Number, Field(ge=100)] = 64_000
    """All but the goal and the code is cut to keep a prompt within this, at four characters a token."""
    instructions: str = ""
    """Words for every prompt."""
    context_files: config_types.Names = []
    """Project files that the model may read but not change."""
    temperature: config_types.Temperature = None
    """It is sent only if it is set, and left out if the provider refuses it."""
    model_options: config_types.ModelOptions = {}
    """Sent to the provider as they are: `max_tokens`, `reasoning_effort`, `extra_headers` and so on."""
    request_timeout: config_types.Seconds = 600
    """Seconds that a model request may go on with nothing arriving."""
    edit_mode: Annotated[Literal["auto", "aider"], config_types.Word] = "auto"
    """`auto`: one request brings the idea and the edits. `aider`: it brings the idea, and Aider asks for the edits."""
    concurrency: config_types.Count | None = None
    """Model requests in flight: 4, or less where that leaves under three generations. With 1, steps go one by one."""

    team: config_types.Location = DEFAULT_TEAM
    """A team to propose: a name from `evolve template list`, or a file. Setting it makes `proposer` `team`."""
    mcp_servers: config_types.McpServers = {}
    """MCP servers for a team's roles, by name, as in `{"docs": {"command": "docs-server", "args": []}}`."""
    agent: str | None = None
    """A coding agent to propose: `claude`, `codex`, `cursor` or `aider`, with any flags of your own, or a command."""
    agent_env: config_types.Names = []
    """The variables that the agent is given, from `.env` too, in place of its usual key. They are kept secret."""
    agent_timeout: config_types.Seconds = 900
    """Seconds for the agent to make one proposal."""

    executor: Annotated[Any, config_types.one_of(*config_types.EXECUTORS, or_object="over")] = "auto"
    """Where candidates run: `local`, `modal`, `ray`, `swerex`, `module:Class`, an instance, or `unsandboxed`.

    `auto` is `modal` where Modal credentials are found and a model or `modal_gpu` is used, else `local`.
    """
    executor_config: config_types.Options = {}
    """Keywords for the executor's class; for `swerex`, the deployment."""
    workers: config_types.Count | None = None
    """Evaluations at once: by default, one for each usable core; on Modal 4, or 1 with a GPU."""
    timeout: config_types.Seconds = 60
    """Seconds for one evaluation."""
    memory_mb: Annotated[int, config_types.Number, Field(ge=16)] = 4096
    """Memory in use, not address space, for one evaluation."""
    cpus: config_types.Count | None = None
    """Cores for one evaluation."""
    gpus: config_types.Names = []
    """Local devices to use, such as `0`, with one evaluation on each."""
    network: bool = False
    """Lets evaluated code use the network."""
    pass_env: config_types.Names = []
    """Environment variables that evaluated code may see, from `.env` too. Their values are masked in what is stored."""
    read_paths: config_types.Names = []
    """What else evaluated code may read: paths outside the project, or a secret file in it."""
    mount_dir: config_types.Location | None = None
    """The project: by default the nearest folder at or above the script with a `pyproject.toml` or `.git`."""
    exclude: config_types.Lines = []
    """What evaluated code may not see of the project, as patterns in the style of `.gitignore`."""
    setup: config_types.Lines = []
    """Commands run once, in the sandbox with the network on. Every evaluation inherits their files."""
    extra_packages: config_types.Lines = []
    """Packages installed for evaluated code, never into your environment."""

    modal_gpu: str | None = None
    """The GPU of each Modal sandbox, such as `A10G`."""
    modal_image: str | None = None
    """A registry image for Modal sandboxes to start from."""
    ray_address: str | None = None
    """The Ray cluster to join. Without it, `ray` starts a local one."""

    log_format: Annotated[Literal["text", "json"], config_types.Word] = "text"
    """`json` makes standard error one object a line, in place of the progress."""
    otlp_endpoint: config_types.Address = None
    """An OpenTelemetry collector's HTTP address, such as `http://localhost:4318`, which gets a trace of each step."""
    alert_webhook: config_types.SecretAddress | None = None
    """An address that each alert is posted to as JSON. It is kept secret, as a key is."""
    alert_stall: config_types.Span = 900
    """Alert when no candidate has finished for this long. For each `alert_` threshold, 0 turns it off."""
    alert_failure_rate: config_types.Share = 0.8
    """Alert when this share of the last 50 candidates has failed."""
    alert_budget: config_types.Share = 0.9
    """Alert when this share of a `max_` budget is spent."""
    alert_memory_mb: config_types.Megabytes = 256
    """Alert when less memory than this is left."""
    alert_disk_mb: config_types.Megabytes = 512
    """Alert when less disk than this is left, for the database or for temporary files."""

    _warnings: list[str] = PrivateAttr()
    _saved: Saved = PrivateAttr()
    _given: tuple[Layer, ...] = PrivateAttr()
    _layers: dict[str, Layer] = PrivateAttr()

    def __init__(self, saved: Saved | None = None, later: Sequence[Layer] = (), /, **keywords: Any) -> None:
        saved = saved or read_saved(Path.cwd())
        values: dict[str, Any] = {}
        origins = {}
        for layer in (given_layers := (*saved.layers, Layer("EvolveConfig()", Path.cwd(), keywords), *later)):
            given = _settings_in(layer)
            if "model" in given and not layer.variables:  # `--model` is meant in place of a file's `models`.
                values.pop("models", None)
            for key, (written, value) in given.items():
                values[key], origins[key] = value, (layer, written)
        values |= _implied_proposer(values, origins, given_layers)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InvalidConfigError(_explain(error, values, origins)) from None
        self._saved, self._given = saved, given_layers
        self._warnings = self.check_variables()
        self._layers = {key: layer for key, (layer, _) in origins.items()}

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *others: Any, **named: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """The layers are merged in `__init__`, which remembers where each value was written."""
        return (init_settings,)

    @property
    def saved(self) -> Saved:
        """The settings files and the variables that these settings were read from."""
        return self._saved

    @property
    def origins(self) -> Mapping[str, Layer]:
        """For each setting that was given, the layer that gave it."""
        return self._layers

    @property
    def warnings(self) -> list[str]:
        """What the user should be told about these settings. Add to the list to tell more."""
        return self._warnings

    def with_layer(self, layer: Layer, without: Sequence[str] = ()) -> "EvolveConfig":
        """These settings, less some, with a later layer."""
        kept = (each.without(lambda written: setting_named(written) in without) for each in self._given)
        return EvolveConfig(replace(self._saved, layers=tuple(kept)), [layer])

    def precedence_of(self, key: str) -> int:
        """The position of the layer that set it, or -1."""
        return self._given.index(self._layers[key]) if key in self._layers else -1

    def resolve_path(self, key: str, written: str) -> Path:
        """A path that the setting `key` holds, made absolute by where it was written."""
        if (
            "\0" in written
            or len(written) > 4000
            or any(len(part.encode(errors="replace")) > 255 for part in written.split("/"))
        ):
            raise InvalidConfigError(f"`{key}` holds {written!r:.80}, which cannot be a path.")
        return (self._layers[key].folder / os.path.expanduser(written)).resolve()

    def resolve_database(self) -> str:
        """The `database` that was set, with a file's path made absolute."""
        return str(self.resolve_path("database", self.database)) if plugins.is_file(self.database) else self.database

    def check_variables(self) -> list[str]:
        """Return a warning for each `EVOLVE_` variable that is no setting. Raises for one that is likely a typo."""
        names = [name for name, value in self._saved.variables.items() if name.upper().startswith(PREFIX) and value]
        unknown = [name for name in names if setting_named(name[len(PREFIX) :]) is None]
        for name in unknown:
            if meant := _closest_setting(name[len(PREFIX) :]):
                place = ".env" if name in self._saved.dotenv else "the environment"
                raise InvalidConfigError(
                    f"{name} in {place} is not a setting. Did you mean {PREFIX}{meant.upper()}? Rename or remove it."
                )
        return [f"{name} is not a setting, and was ignored. `evolve run --help` lists them." for name in unknown]


def setting_named(written: str) -> str | None:
    key = written.strip().lower().replace("-", "_")
    key = OTHER_SPELLINGS.get(key, key)
    return key if key in EvolveConfig.model_fields else None


def is_list(key: str) -> bool:
    return get_origin(EvolveConfig.model_fields[key].annotation) is list


def _settings_in(layer: Layer) -> dict[str, tuple[str, Any]]:
    """Each setting that the layer gives, with its name as written."""
    found: dict[str, tuple[str, Any]] = {}
    for written, value in layer.values.items():
        key = setting_named(written)
        if key is None:
            if layer.variables or written == "$schema":
                continue
            raise InvalidConfigError(f'{layer.place(written)}: unknown setting "{written}".{_suggestion(written)}')
        optional = type(None) in get_args(EvolveConfig.model_fields[key].annotation)
        if value is None and key != "temperature":  # As from `api_key=os.getenv(...)`, which must not undo .env.
            continue
        if optional and isinstance(value, str) and value.strip().lower() in ("", "null", "none"):
            value = None
        if key in found and found[key][1] != value:
            raise InvalidConfigError(
                f'{layer.place(written)}: "{written}" and "{found[key][0]}" are one setting, with two values. Keep one.'
            )
        found[key] = (written, value)
    return found


def _implied_proposer(
    values: Mapping[str, Any], origins: Mapping[str, tuple[Layer, str]], layers: Sequence[Layer]
) -> dict[str, str]:
    """The latest layer with `proposer`, `team` or `agent` decides. Within it, a `proposer` other than `auto` does."""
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


def _closest_setting(written: str) -> str | None:
    close = difflib.get_close_matches(written.lower(), EvolveConfig.model_fields, 1, 0.7)
    is_about_money = any(word in written.lower() for word in ("cost", "budget", "spend", "dollar"))
    return close[0] if close else "max_cost" if is_about_money else None


def _suggestion(written: str) -> str:
    meant = _closest_setting(written)
    return f' Did you mean "{meant}"?' if meant else " `evolve run --help` lists the settings."


def _explain(error: ValidationError, values: Mapping[str, Any], origins: Mapping[str, tuple[Layer, str]]) -> str:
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
