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
from evolve.proposers.agent.presets import PRESETS, PROMPT_FILE, Preset, is_kept_out


def find_program(name: str) -> Path | None:
    """As in the sandbox, Evolve's own environment comes first."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    found = shutil.which(name, path=path)
    return Path(os.path.abspath(found)) if found else None


def installed_with(program: Path) -> set[Path]:
    """The program, its interpreter, and their packages. Never a mere parent folder, which may hold anything."""
    programs, pending = set[Path](), [program]
    while pending:
        if (each := pending.pop()) not in programs:
            programs.add(each)
            pending += [each.resolve(), *_interpreters(each)]
    return programs | {folder for each in programs for folder in _packages(each)}


def _interpreters(program: Path) -> Iterator[Path]:
    if (program.parent.parent / "pyvenv.cfg").exists():
        yield program.with_name("python")
    with suppress(OSError), program.open("rb") as file:
        if file.read(2) == b"#!":
            yield from filter(None, map(find_program, os.fsdecode(file.readline(1000)).split()))


def _packages(program: Path) -> Iterator[Path]:
    prefix = program.parent.parent
    if (prefix / "pyvenv.cfg").exists():
        yield prefix
    elif any(prefix.glob("lib/python3*/os.py")):
        yield prefix / "lib"
    elif prefix.name == "versions":  # Cursor's installer puts its whole bundle in versions/NUMBER/.
        yield program.parent
    yield from (folder for folder in program.parents if folder.name == "node_modules")


_PLACEHOLDER = re.compile(r"\{prompt(_file)?\}")
_CHOICES = f"{', '.join(PRESETS)}, or a command such as `my-agent --task {{prompt_file}}`"


@dataclass(frozen=True, kw_only=True)
class AgentCommand:
    name: str
    preset: Preset
    program: Path | None
    """`None` stands for the Aider that Evolve installs."""
    template: tuple[str, ...]
    files: tuple[Path, ...]
    """Those outside the project that the command names."""
    variables: Mapping[str, str] = field(repr=False)
    timeout: float
    memory_mb: int

    def arguments(self, prompt: str, paths: Sequence[str], dollars: float | None) -> list[str]:
        """Each word stays one argument, whatever the prompt holds."""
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
    """For the project at `root`. It raises all that can be known to be wrong before the agent is started."""
    first, *given = _words(config)
    for target in (target for target in targets if any(map(is_kept_out, target.path.split("/")))):
        raise InvalidConfigError(f"The target {target.id} could reconfigure the agent. Use `--proposer model` for it.")
    name = next((name for name, each in PRESETS.items() if Path(first).name in (name, each.program)), Path(first).name)
    preset = PRESETS.get(name, Preset())
    for budget in (budget for budget in preset.cannot_keep if getattr(config, budget)):
        raise InvalidConfigError(
            f"`{budget}` cannot be kept, because {name} does not report that figure. Use `iterations` or `max_time`."
        )
    flags = [] if any(map(_PLACEHOLDER.search, given)) else preset.flags.split()
    files = {word: path for word in given if (path := _file(config, word))}
    # Inside the project, a file is the one in the agent's copy. Outside, no file of a submitted task can stand in.
    places = {word: path.relative_to(root) if path.is_relative_to(root) else path for word, path in files.items()}
    return AgentCommand(
        name=name,
        preset=preset,
        program=None if first == "aider" else _program(config, preset.program if first in PRESETS else first),
        template=(*flags, *(str(places.get(word, word)) for word in given)),
        files=tuple(path for path in places.values() if path.is_absolute()),
        variables=_variables(config, name, preset),
        timeout=config.agent_timeout,
        memory_mb=max(config.memory_mb, EvolveConfig.model_fields["memory_mb"].default),
    )


def _words(config: EvolveConfig) -> list[str]:
    try:
        words = shlex.split(config.agent or "")
    except ValueError as error:
        raise InvalidConfigError(f"`agent` cannot be split into words: {error}. Quote it as for a shell.") from None
    if not words:
        raise InvalidConfigError(f"The proposer is `agent`, but no agent is named. Set `agent` to {_CHOICES}.")
    return words


def _file(config: EvolveConfig, word: str) -> Path | None:
    path = config.origins["agent"].folder / os.path.expanduser(word)
    return path.resolve() if os.path.isfile(path) else None


def _program(config: EvolveConfig, word: str) -> Path:
    path = str(config.origins["agent"].folder / os.path.expanduser(word)) if "/" in word else word
    if found := find_program(path):
        return found
    raise InvalidConfigError(
        f"The agent's command `{word}` {'is not an executable file' if '/' in word else 'was not found on PATH'}.\n"
        f"Install it, or give its full path. `agent` takes {_CHOICES}."
    )


def _variables(config: EvolveConfig, name: str, preset: Preset) -> dict[str, str]:
    names, variables = config.agent_env or ([preset.credential] if preset.credential else []), config.saved.variables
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
