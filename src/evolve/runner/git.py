"""Runs Git in the user's repository, without its hooks and without writing to its index."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from evolve.errors import InvalidConfigError

_TIMEOUT_SECONDS = 120
_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.splitIndex=false", "core.safecrlf=false")


class GitError(InvalidConfigError):
    """A Git command failed."""


@dataclass(frozen=True)
class Repository:
    """A Git repository with a working tree."""

    top: Path

    @classmethod
    def find(cls, folder: Path, flag: str) -> "Repository":
        """Return the folder's repository. Raises `InvalidConfigError`, which names `flag`, if it has none."""
        try:
            return cls(Path(cls(folder).read_line("rev-parse", "--show-toplevel")).resolve())
        except GitError as error:
            raise InvalidConfigError(f"{flag} needs a Git repository that holds {folder}.\n{error}") from error

    def find_commit(self, name: str) -> str:
        """Return the id of the commit with this name, or nothing if there is none."""
        try:
            return self.read_line("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        except GitError:
            return ""

    def list_files(self, commit: str) -> dict[str, tuple[str, str]]:
        """Return the mode and the blob of each plain file in a commit, by its path from the top."""
        entries = (entry.partition("\t") for entry in self.read_paths("ls-tree", "-r", "-z", commit))
        return {path: (facts.split()[0], facts.split()[2]) for facts, _, path in entries if facts.startswith("100")}

    def to_git_path(self, file: Path) -> str:
        """Return a file's path from the top of the repository."""
        return Path(os.path.relpath(file, self.top)).as_posix()

    def read_line(self, *arguments: str, stdin: bytes = b"", variables: Mapping[str, str] = {}) -> str:
        """Run a command, and return the one line that it prints."""
        return os.fsdecode(self.run(*arguments, stdin=stdin, variables=variables)).removesuffix("\n")

    def read_paths(self, *arguments: str) -> list[str]:
        """Run a command that has `-z`, and return the entries that it prints."""
        return os.fsdecode(self.run(*arguments)).split("\0")[:-1]

    def run(self, *arguments: str, stdin: bytes = b"", variables: Mapping[str, str] = {}) -> bytes:
        """Run a command, and return its output. Raises `GitError` if it fails."""
        try:
            done = subprocess.run(
                ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments],
                input=stdin,
                capture_output=True,
                cwd=self.top,
                env={**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", **variables},
                timeout=_TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise GitError("Git is not installed. Install it, and put it on PATH.") from None
        except subprocess.TimeoutExpired:
            raise GitError(f"`git {arguments[0]}` did not end in {_TIMEOUT_SECONDS} s.") from None
        if done.returncode:
            raise GitError(f"`git {arguments[0]}` failed: {done.stderr.decode(errors='replace').strip()[-1000:]}")
        return done.stdout
