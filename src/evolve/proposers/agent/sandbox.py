"""Runs an agent in the local sandbox, on its own copy of the project."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from evolve.errors import SandboxError
from evolve.executor.base import SandboxSettings
from evolve.executor.environment import build_worker_environment, get_certificate_paths
from evolve.executor.local import describe_sandbox
from evolve.executor.pool import WorkerClient
from evolve.executor.process import ProcessConnection
from evolve.executor.scratch import Scratch
from evolve.executor.worker.protocol import Shell, Start
from evolve.masking import SHORTEST_KEY, Mask
from evolve.program import Evaluation, Program
from evolve.proposers.agent.command import AgentCommand, find_installed_paths
from evolve.proposers.agent.presets import LOG_FILE, OUTPUT_FILE, PROMPT_FILE, is_agent_config
from evolve.proposers.llm.aider import environment
from evolve.source.document import is_python
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.secret_files import is_config
from evolve.source.splice import MAX_CODE_CHARACTERS
from evolve.source.target_file import TargetFile

_TABLES = (".csv", ".tsv", ".jsonl", ".dat")
_LARGEST_SETTINGS_BYTES, _LARGEST_CODE_BYTES = 64 << 10, 4 << 20
"""Tables, and larger files, are data, which would take too long to search for credentials."""

_OUTPUT_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class AgentOutput:
    """What one run of an agent produced."""

    ending: Evaluation
    """How the process ended. Its `output` is the agent's standard error."""
    output: str
    log: str
    changed: Mapping[str, bytes | None]
    """The targets' files that changed. `None` stands for one that is no longer a plain file of a usable size."""
    changed_elsewhere: Mapping[str, tuple[str, str]]
    """The old and the new text of each other Python file that changed."""


class AgentSandbox:
    """Runs an agent in the local sandbox, each time on a fresh copy of the project."""

    def __init__(self, agent: AgentCommand, holdout_filter: HoldoutFilter, notify: Callable[[str], None]) -> None:
        self.agent, self.holdout_filter, self._notify = agent, holdout_filter, notify
        self._env = build_worker_environment(
            SandboxSettings(network=True, env={**agent.preset.env, **agent.variables}), 0, 1
        )
        self._secrets = {name: value for name, value in agent.variables.items() if len(value) >= SHORTEST_KEY}
        self.mask = Mask(self._secrets.values())

    async def open(self) -> None:
        """Find the agent's program and copy the project. Raises `SandboxError` if no sandbox works on this machine."""
        sandbox = await asyncio.to_thread(describe_sandbox)
        if sandbox.level == "none":
            cause = "An agent runs only in the local sandbox, and none works on this machine."
            raise SandboxError("\n".join([cause, *sandbox.details, "Use `--proposer model` here."]))
        self._level = sandbox.level
        self._program = self.agent.program or await environment.prepare_command(self._notify)
        granted = {*find_installed_paths(self._program), *self.agent.files}
        self._read_paths = (*map(str, granted), *get_certificate_paths(self._env))
        self._scratch = Scratch()
        try:
            self._copy = await asyncio.to_thread(AgentFolder, self.holdout_filter, self._scratch.path / "project")
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Remove the copy of the project."""
        await asyncio.to_thread(self._scratch.remove)

    @asynccontextmanager
    async def run(self, parent: Program, prompt: str, dollars: float | None) -> AsyncIterator[AgentOutput]:
        """Run the agent on `parent`, and yield its output.

        The caller's block runs before the cleanup, so that an interruption during the cleanup loses nothing.
        """
        folder = tempfile.mkdtemp(dir=self._scratch.path)
        start = Start(
            root=str(self.holdout_filter.project.snapshot.root),
            folder=folder,
            project=str(self._copy.folder),
            linked=self._copy.linked,
            secrets=tuple(self._secrets),
            level=self._level,
            network=True,
            read_paths=self._read_paths,
            memory_mb=self.agent.memory_mb,
        )
        view = Path(start.view_folder)
        files = self._copy.files_of(parent)
        arguments = (str(self._program), *self.agent.build_arguments(prompt, list(files), dollars))
        shell = Shell(arguments=arguments, timeout=self.agent.timeout, stdin=PROMPT_FILE, stdout=OUTPUT_FILE)
        client = WorkerClient(ProcessConnection(self._env, self._scratch, self.mask))
        try:
            await client.start(start)
            for path, content in {**files, PROMPT_FILE: prompt.encode()}.items():
                _replace_file(view, path, content)
            ending = await client.run(shell)
            left = {path: _read_code(view, path) for path in files}
            changed = {path: content for path, content in left.items() if content != files[path]}
            yield AgentOutput(
                ending=ending,
                output=_read_output(view, OUTPUT_FILE),
                log=_read_output(view, LOG_FILE),
                changed=changed,
                changed_elsewhere=await asyncio.to_thread(self._copy.find_other_changes, view),
            )
        finally:
            await client.close()
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


class AgentFolder:
    """A copy of the project in `folder` for an agent to read.

    It leaves out the holdout and the agents' own configuration, and its credentials are masked.
    """

    def __init__(self, holdout_filter: HoldoutFilter, folder: Path) -> None:
        snapshot = holdout_filter.project.snapshot
        self.folder = folder
        self.linked = tuple(path for path in snapshot.linked if path not in holdout_filter.withheld)
        shutil.copytree(
            snapshot.folder, folder, symlinks=True, ignore=lambda _, names: set(filter(is_agent_config, names))
        )
        for path in holdout_filter.withheld:
            (folder / path).unlink(missing_ok=True)
        self._credentials = holdout_filter.project.sources.credentials
        self._files = dict(holdout_filter.project.sources.files)
        for path in holdout_filter.altered:
            document = holdout_filter.without_holdout(path)
            _replace_file(folder, path, document.content)
            if file := self._files.get(path):
                self._files[path] = TargetFile(document, file.targets)
        self._other_code = [path for path in holdout_filter.paths if is_python(path) and path not in self._files]
        for path in holdout_filter.paths:
            self._mask_file(path)

    def files_of(self, program: Program) -> dict[str, bytes]:
        """Return the program's version of each file that holds a target, with credentials masked."""
        return {path: self._credentials.mask_file(file.render(program), path) for path, file in self._files.items()}

    def find_other_changes(self, view: Path) -> dict[str, tuple[str, str]]:
        """Return the old and the new text of each Python file that holds no target and is different in `view`."""
        folder = self.folder.resolve()
        found = ((path, _read_code(folder, path), _read_code(view, path)) for path in self._other_code)
        return {
            path: (old.decode(errors="replace"), new.decode(errors="replace"))
            for path, old, new in found
            if old is not None and new is not None and old != new
        }

    def _mask_file(self, path: str) -> None:
        """Mask the credentials in one file, unless it is binary or a data file."""
        file = self.folder / path
        if not file.is_file() or path.endswith(_TABLES):
            return
        if file.stat().st_size <= (_LARGEST_SETTINGS_BYTES if is_config(path) else _LARGEST_CODE_BYTES):
            content = file.read_bytes()
            if b"\0" not in content and (masked := self._credentials.mask_file(content, path)) != content:
                _replace_file(self.folder, path, masked)


def _replace_file(folder: Path, path: str, content: bytes) -> None:
    """Write a file in `folder` as a new, writable file, so that no link is followed."""
    file = folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    mode = file.stat().st_mode if file.exists() else 0o644
    file.unlink(missing_ok=True)  # It may be read-only, or a link to one of the user's own files.
    file.write_bytes(content)
    file.chmod(mode | 0o200)


def _read_end(folder: Path, path: str, limit: int) -> bytes | None:
    """Return the last `limit` bytes of a file, or `None` if it is not a plain file inside `folder`.

    This runs outside the sandbox, so it must follow no link out of `folder` and open no pipe.
    """
    file = Path(os.path.realpath(folder / path))
    try:
        if not file.is_relative_to(folder) or not file.is_file():
            return None
        with file.open("rb") as opened:
            opened.seek(max(0, file.stat().st_size - limit))
            return opened.read(limit)
    except OSError:
        return None


def _read_code(view: Path, path: str) -> bytes | None:
    """Return a source file's content, or `None` if it is missing or too large."""
    content = _read_end(view, path, MAX_CODE_CHARACTERS + 1)
    return None if content and len(content) > MAX_CODE_CHARACTERS else content


def _read_output(view: Path, path: str) -> str:
    """Return the end of one of the agent's output files, as text."""
    content = _read_end(view, path, _OUTPUT_BYTES) or b""
    if len(content) == _OUTPUT_BYTES:  # A key that the cut went through would no longer be recognised.
        content = content.partition(b"\n")[2]
    return content.decode(errors="replace")
