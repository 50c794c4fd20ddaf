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
from evolve.executor.environment import certificate_paths, worker_environment
from evolve.executor.local import describe_sandbox
from evolve.executor.pool import WorkerClient
from evolve.executor.process import ProcessConnection
from evolve.executor.scratch import Scratch
from evolve.executor.worker.protocol import Shell, Start
from evolve.masking import SHORTEST_KEY, Mask
from evolve.program import Evaluation, Program
from evolve.proposers.agent.command import AgentCommand, installed_with
from evolve.proposers.agent.presets import LOG_FILE, OUTPUT_FILE, PROMPT_FILE, is_kept_out
from evolve.proposers.llm.aider import environment
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.secret_files import is_config
from evolve.source.splice import MAX_CODE_CHARACTERS
from evolve.source.target_file import TargetFile

_TABLES = (".csv", ".tsv", ".jsonl", ".dat")
_LARGEST_SETTINGS_BYTES, _LARGEST_CODE_BYTES = 64 << 10, 4 << 20
"""Tables, and larger files, are data, which would take too long to search for credentials."""


class Copy:
    """The snapshot in `folder`, less what the veil hides, and with credentials masked."""

    def __init__(self, holdout_filter: HoldoutFilter, folder: Path) -> None:
        snapshot = holdout_filter.project.snapshot
        self.folder = folder
        self.linked = tuple(path for path in snapshot.linked if path not in holdout_filter.withheld)
        shutil.copytree(snapshot.folder, folder, symlinks=True, ignore=lambda _, names: set(filter(is_kept_out, names)))
        for path in holdout_filter.withheld:
            (folder / path).unlink(missing_ok=True)
        self._credentials = holdout_filter.project.sources.credentials
        self._files = dict(holdout_filter.project.sources.files)
        for path in holdout_filter.altered:
            document = holdout_filter.without_holdout(path)
            write(folder, path, document.content)
            if file := self._files.get(path):
                self._files[path] = TargetFile(document, file.targets)
        for path in holdout_filter.paths:
            self._mask(path)

    def files_of(self, program: Program) -> dict[str, bytes]:
        """Each file that holds a target."""
        return {path: self._credentials.mask_file(file.render(program), path) for path, file in self._files.items()}

    def _mask(self, path: str) -> None:
        file = self.folder / path
        if not file.is_file() or path.endswith(_TABLES):
            return
        if file.stat().st_size <= (_LARGEST_SETTINGS_BYTES if is_config(path) else _LARGEST_CODE_BYTES):
            content = file.read_bytes()
            if b"\0" not in content and (masked := self._credentials.mask_file(content, path)) != content:
                write(self.folder, path, masked)


def write(folder: Path, path: str, content: bytes) -> None:
    file = folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    mode = file.stat().st_mode if file.exists() else 0o644
    file.unlink(missing_ok=True)  # It may be read-only, or a link to one of the user's own files.
    file.write_bytes(content)
    file.chmod(mode | 0o200)


def read_end(folder: Path, path: str, limit: int) -> bytes | None:
    """The last `limit` bytes. This runs unconfined, so it follows no link out of `folder` and opens no pipe."""
    file = Path(os.path.realpath(folder / path))
    try:
        if not file.is_relative_to(folder) or not file.is_file():
            return None
        with file.open("rb") as opened:
            opened.seek(max(0, file.stat().st_size - limit))
            return opened.read(limit)
    except OSError:
        return None


_OUTPUT_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class Work:
    """What an agent left behind."""

    ending: Evaluation
    """Its `output` is the agent's standard error."""
    output: str
    log: str
    changed: Mapping[str, bytes | None]
    """Of the targets' files. `None` stands for one that is no longer a plain file of a usable size."""


class AgentSandbox:
    def __init__(self, agent: AgentCommand, holdout_filter: HoldoutFilter, notify: Callable[[str], None]) -> None:
        self.agent, self._holdout_filter, self._notify = agent, holdout_filter, notify
        self._env = worker_environment(SandboxSettings(network=True, env={**agent.preset.env, **agent.variables}), 0, 1)
        self._secrets = {name: value for name, value in agent.variables.items() if len(value) >= SHORTEST_KEY}
        self.mask = Mask(self._secrets.values())

    async def open(self) -> None:
        sandbox = await asyncio.to_thread(describe_sandbox)
        if sandbox.level == "none":
            cause = "An agent runs only in the local sandbox, and none works on this machine."
            raise SandboxError("\n".join([cause, *sandbox.details, "Use `--proposer model` here."]))
        self._level = sandbox.level
        self._program = self.agent.program or await environment.command(self._notify)
        granted = {*installed_with(self._program), *self.agent.files}
        self._read_paths = (*map(str, granted), *certificate_paths(self._env))
        self._scratch = Scratch()
        try:
            self._copy = await asyncio.to_thread(Copy, self._holdout_filter, self._scratch.path / "project")
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await asyncio.to_thread(self._scratch.remove)

    @asynccontextmanager
    async def work(self, parent: Program, prompt: str, dollars: float | None) -> AsyncIterator[Work]:
        """The block runs before anything is cleared up, so that an interruption then loses nothing."""
        folder = tempfile.mkdtemp(dir=self._scratch.path)
        start = Start(
            root=str(self._holdout_filter.project.snapshot.root),
            folder=folder,
            project=str(self._copy.folder),
            linked=self._copy.linked,
            secrets=tuple(self._secrets),
            level=self._level,
            network=True,
            read_paths=self._read_paths,
            memory_mb=self.agent.memory_mb,
        )
        view, files = Path(start.view_folder), self._copy.files_of(parent)
        arguments = (str(self._program), *self.agent.arguments(prompt, list(files), dollars))
        shell = Shell(arguments=arguments, timeout=self.agent.timeout, stdin=PROMPT_FILE, stdout=OUTPUT_FILE)
        client = WorkerClient(ProcessConnection(self._env, self._scratch, self.mask))
        try:
            await client.start(start)
            for path, content in {**files, PROMPT_FILE: prompt.encode()}.items():
                write(view, path, content)
            ending = await client.run(shell)
            left = {path: _code(view, path) for path in files}
            changed = {path: content for path, content in left.items() if content != files[path]}
            yield Work(ending=ending, output=_text(view, OUTPUT_FILE), log=_text(view, LOG_FILE), changed=changed)
        finally:
            await client.close()
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def _code(view: Path, path: str) -> bytes | None:
    content = read_end(view, path, MAX_CODE_CHARACTERS + 1)
    return None if content and len(content) > MAX_CODE_CHARACTERS else content


def _text(view: Path, path: str) -> str:
    content = read_end(view, path, _OUTPUT_BYTES) or b""
    if len(content) == _OUTPUT_BYTES:  # A key that the cut went through would no longer be recognised.
        content = content.partition(b"\n")[2]
    return content.decode(errors="replace")
