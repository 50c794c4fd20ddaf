"""Finds a coding agent's program, and decides how it is started."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.errors import InvalidConfigError, MissingAPIKeyError
from evolve.program import Target
from evolve.proposers.agent.presets import PRESETS, PROMPT_FILE, Preset, is_agent_config

_PLACEHOLDER = re.compile(r"\{prompt(_file)?\}")
_CHOICES = f"{', '.join(PRESETS)}, or a command such as `my-agent --task {{prompt_file}}`"


@dataclass(frozen=True, kw_only=True)
class AgentCommand:
    """How to start a coding agent: its program, arguments, variables and limits."""

    name: str
    preset: Preset
    program: Path | None
    """`None` stands for the Aider that Evolve installs."""
    template: tuple[str, ...]
    files: tuple[Path, ...]
    """The files outside the project that the command names."""
    variables: Mapping[str, str] = field(repr=False)
    timeout: float
    memory_mb: int

    def build_arguments(self, prompt: str, paths: Sequence[str], dollars: float | None) -> list[str]:
        """Fill in the template, and add the flag that limits the cost. The prompt is never split into arguments."""
        words = []
        for word in self.template:
            if word == "{files}":
                words += [f"./{path}" for path in paths]
            else:
                words.append(_PLACEHOLDER.sub(lambda match: PROMPT_FILE if match[1] else prompt, word))
        flag = self.preset.cost_flag
        if flag and dollars is not None and not any(word.startswith(flag) for word in self.template):
            words += [flag, f"{max(dollars, 0.0001):.4f}"]
        return words


def find_agent(config: EvolveConfig, root: Path, targets: Sequence[Target] = ()) -> AgentCommand:
    """Build the agent's command from the settings, for the project at `root`.

    Raises `InvalidConfigError` or `MissingAPIKeyError` for every problem that can be found before the agent starts.
    """
    first, *given = _split_command(config)
    for target in targets:
        if any(map(is_agent_config, target.path.split("/"))):
            raise InvalidConfigError(
                f"The target {target.id} could reconfigure the agent. Use `--proposer model` for it."
            )
    name = next((name for name, each in PRESETS.items() if Path(first).name in (name, each.program)), Path(first).name)
    preset = PRESETS.get(name, Preset())
    for budget in preset.unreported_budgets:
        if getattr(config, budget):
            raise InvalidConfigError(
                f"`{budget}` cannot be enforced, because {name} does not report that figure. "
                "Use `iterations` or `max_time`."
            )
    flags = [] if any(map(_PLACEHOLDER.search, given)) else preset.flags.split()
    files = {word: path for word in given if (path := _resolve_file(config, word))}
    # A file inside the project gets a relative path, which leads to the agent's copy. A file outside it keeps its
    # absolute path, so that no file of a submitted task can take its place.
    places = {word: path.relative_to(root) if path.is_relative_to(root) else path for word, path in files.items()}
    return AgentCommand(
        name=name,
        preset=preset,
        program=None if first == "aider" else _require_program(config, preset.program if first in PRESETS else first),
        template=(*flags, *(str(places.get(word, word)) for word in given)),
        files=tuple(path for path in places.values() if path.is_absolute()),
        variables=_collect_variables(config, name, preset),
        timeout=config.agent_timeout,
        memory_mb=max(config.memory_mb, EvolveConfig.model_fields["memory_mb"].default),
    )


def find_program(name: str) -> Path | None:
    """Find an executable by name. As in the sandbox, Evolve's own environment is searched before PATH."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    found = shutil.which(name, path=path)
    return Path(os.path.abspath(found)) if found else None


def find_installed_paths(program: Path) -> set[Path]:
    """Return the paths that a program needs to run: itself, its interpreters, and their packages.

    A plain parent folder is never included, because it may hold anything.
    """
    programs, pending = set[Path](), [program]
    while pending:
        if (each := pending.pop()) not in programs:
            programs.add(each)
            pending += [each.resolve(), *_find_interpreters(each)]
    return programs | {folder for each in programs for folder in _find_package_folders(each)}


def _find_interpreters(program: Path) -> Iterator[Path]:
    """Yield the Python of the program's virtual environment, and the programs on its `#!` line."""
    if (program.parent.parent / "pyvenv.cfg").exists():
        yield program.with_name("python")
    with suppress(OSError), program.open("rb") as file:
        if file.read(2) == b"#!":
            yield from filter(None, map(find_program, os.fsdecode(file.readline(1000)).split()))


def _find_package_folders(program: Path) -> Iterator[Path]:
    """Yield the folders of packages that were installed with a program."""
    prefix = program.parent.parent
    if (prefix / "pyvenv.cfg").exists():
        yield prefix
    elif any(prefix.glob("lib/python3*/os.py")):
        yield prefix / "lib"
    elif prefix.name == "versions":  # Cursor's installer puts its whole bundle in versions/NUMBER/.
        yield program.parent
    yield from (folder for folder in program.parents if folder.name == "node_modules")


def _split_command(config: EvolveConfig) -> list[str]:
    """Split the `agent` setting into words, as a shell would."""
    try:
        words = shlex.split(config.agent or "")
    except ValueError as error:
        raise InvalidConfigError(f"`agent` cannot be split into words: {error}. Quote it as for a shell.") from None
    if not words:
        raise InvalidConfigError(f"The proposer is `agent`, but no agent is named. Set `agent` to {_CHOICES}.")
    return words


def _resolve_file(config: EvolveConfig, word: str) -> Path | None:
    """Return the file that a word of the command names, if it names one."""
    path = config.origins["agent"].folder / os.path.expanduser(word)
    return path.resolve() if os.path.isfile(path) else None


def _require_program(config: EvolveConfig, word: str) -> Path:
    """Find the agent's executable, or raise `InvalidConfigError`."""
    path = str(config.origins["agent"].folder / os.path.expanduser(word)) if "/" in word else word
    if found := find_program(path):
        return found
    raise InvalidConfigError(
        f"The agent's command `{word}` {'is not an executable file' if '/' in word else 'was not found on PATH'}.\n"
        f"Install it, or give its full path. `agent` takes {_CHOICES}."
    )


def _collect_variables(config: EvolveConfig, name: str, preset: Preset) -> dict[str, str]:
    """Return the environment variables that the agent is given. Raises if one is missing or not allowed."""
    names = config.agent_env or ([preset.credential] if preset.credential else [])
    variables = config.saved.variables
    if not names and name in PRESETS:
        raise MissingAPIKeyError(f"Name the variable with {name}'s key in `agent_env`: --agent-env OPENAI_API_KEY")
    for each in names:
        if "=" in each:
            raise InvalidConfigError(
                f"`agent_env` takes names only. Put the value of {each.partition('=')[0]} in .env."
            )
        if each.upper() == "EVOLVE_API_KEY":
            raise InvalidConfigError("`agent_env` may not name EVOLVE_API_KEY. Give the agent a key of its own.")
        if not variables.get(each, "").strip():
            raise MissingAPIKeyError(
                f"The agent {name} needs {each}, which is set neither in the environment nor in .env.\n"
                "Set it, or name other variables in `agent_env`. The agent cannot read a login in your home folder."
            )
    return {each: variables[each].strip() for each in names}
