"""Check out a repository, and turn a task's result into a pull request. Nothing in the repository is trusted."""

import base64
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from evolve.errors import EvolveError, InvalidConfigError
from evolve.integrations.github import messages
from evolve.integrations.github.client import GitHubError, TransientError
from evolve.integrations.github.commands import Comment, OptimizeCommand
from evolve.integrations.github.queue import CommandOutcome, TaskStart
from evolve.integrations.github.thread import BaseBranch, Thread
from evolve.runner.changed import list_changed
from evolve.runner.tasks.service import TaskResult

_INHERITED = (
    *("PATH", "GIT_EXEC_PATH", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
)
_SETTINGS = {
    "user.name": "Evolve",
    "user.email": "evolve@noreply.invalid",
    "core.hooksPath": os.devnull,
    "http.followRedirects": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
}
_PERMANENT_ERRORS = (
    "couldn't find remote ref",
    "rejected]",
    "Authentication failed",
    "could not read Username",
    "not found",
)
_TIMEOUT_SECONDS = 600


@contextmanager
def fetch_checkout(thread: Thread, base: BaseBranch) -> Iterator["Checkout"]:
    """Fetch the latest commit of a branch into a temporary folder, which is deleted after the block."""
    with tempfile.TemporaryDirectory(prefix="evolve-github-") as folder:
        yield Checkout(Path(folder).resolve(), thread, base)


class Checkout:
    """One fetched commit of a repository.

    Git's own folder is beside the files and never among them. None of this machine's Git settings are read.
    """

    def __init__(self, folder: Path, thread: Thread, base: BaseBranch) -> None:
        self._folder, self._thread, self._url = folder, thread, base.url
        self._run_git("init", "--quiet", "--bare", "--template=")
        (attributes := folder / "git" / "info" / "attributes").parent.mkdir(exist_ok=True)
        attributes.write_text("* -text -ident -filter -working-tree-encoding\n")  # Turn off all conversion of files.
        self._run_remote_git(
            "fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", base.url, base.ref
        )
        self.commit = self._run_git("rev-parse", "--verify", "FETCH_HEAD^{commit}").strip()

    def find_blobs(self, paths: Sequence[str]) -> dict[str, str]:
        """Return the blob id of each path that is a plain file. Links and files in submodules are left out."""
        listed = self._run_git("ls-tree", "-z", self.commit, "--", *paths).split("\0")
        entries = (entry.partition("\t") for entry in listed if entry.startswith("100"))
        return {path: facts.split()[2] for facts, _, path in entries}

    def find_python_blobs(self, commit: str = "") -> dict[str, str]:
        """Return the blob id of each Python file in a fetched commit, which by default is the one checked out."""
        listed = self._run_git("ls-tree", "-r", "-z", commit or self.commit).split("\0")
        entries = (entry.partition("\t") for entry in listed if entry.startswith("100") and entry.endswith(".py"))
        return {path: facts.split()[2] for facts, _, path in entries}

    def list_changed_functions(self, ref: str) -> list[str]:
        """Fetch another commit of the repository, and return the `path::name` of each function that differs from it."""
        name = ref.removeprefix("origin/")
        try:
            self._run_remote_git(
                "fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", self._url, name
            )
        except GitHubError as error:
            raise InvalidConfigError(
                f"{ref} cannot be fetched. Name a branch, a tag or a commit's whole id.\n{error}"
            ) from None
        old, changed = self.find_python_blobs("FETCH_HEAD"), list[str]()
        for path, blob in self.find_python_blobs().items():
            if blob != old.get(path):
                before, after = (
                    os.fsencode(self._run_git("cat-file", "blob", each)) if each else b""
                    for each in (old.get(path), blob)
                )
                changed += [f"{path}::{function}" for function in list_changed(before, after)]
        return changed

    def write_files(self) -> Path:
        """Write the commit's files to a folder, without submodules, and return that folder.

        Its links may point anywhere. The task service leaves out those that point outside when it copies the folder.
        """
        (tree := self._folder / "files").mkdir()
        self._run_git(f"--work-tree={tree}", "read-tree", "-u", "--reset", self.commit)
        return tree

    def has_branch(self, branch: str) -> bool:
        """Return whether the remote repository has this branch."""
        return bool(self._run_remote_git("ls-remote", "--", self._url, f"refs/heads/{branch}"))

    def push(self, branch: str, patch: bytes, paths: Sequence[str], message: str) -> None:
        """Push a new branch with the patch as its one commit.

        Raises `GitHubError` if it changes a file not in `paths`.
        """
        self._run_git("read-tree", self.commit)
        self._run_git("apply", "--cached", "--whitespace=nowarn", stdin=patch)
        tree = self._run_git("write-tree").strip()
        changed = self._run_git("diff-tree", "-r", "-z", "--name-only", self.commit, tree).split("\0")
        if others := set(changed) - {"", *paths}:
            raise GitHubError(f"The patch changes {min(others)}, which is not a target.")
        commit = self._run_git("commit-tree", "-p", self.commit, tree, stdin=message.encode()).strip()
        self._run_remote_git("push", "--quiet", "--", self._url, f"{commit}:refs/heads/{branch}")

    def _run_remote_git(self, *arguments: str) -> str:
        """Run a Git command that contacts GitHub, with a token and with retries."""
        client = self._thread.client
        return client.retry(lambda: self._run_git(*arguments, token=client.get_token(self._thread.repo)))

    def _run_git(self, *arguments: str, stdin: bytes = b"", token: str = "") -> str:
        """Run a Git command, and return its output.

        The token is passed in the environment, because other users can see a command line and errors quote an address.
        """
        settings = dict(_SETTINGS)
        if token:
            password = base64.b64encode(f"x-access-token:{token}".encode()).decode()
            settings[f"http.{self._url}.extraHeader"] = f"Authorization: Basic {password}"
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        env |= {"HOME": str(self._folder), "GIT_DIR": str(self._folder / "git"), "LC_ALL": "C"}
        env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1"}
        env["GIT_CONFIG_COUNT"] = str(len(settings))
        for index, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        verb = next(word for word in arguments if not word.startswith("-"))
        try:
            done = subprocess.run(
                ["git", *arguments],
                input=stdin,
                capture_output=True,
                cwd=self._folder,
                env=env,
                timeout=_TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise InvalidConfigError("Git is not installed. Evolve needs version 2.31 or later.") from None
        except subprocess.TimeoutExpired:
            raise GitHubError(
                f"`git {verb}` did not end in {_TIMEOUT_SECONDS} s. Is the repository that large?"
            ) from None
        if done.returncode:
            detail = self._thread.client.mask(done.stderr.decode(errors="replace").strip())[-2000:]
            is_transient = token and not any(sign in detail for sign in (*_PERMANENT_ERRORS, "returned error: 40"))
            raise (TransientError if is_transient else GitHubError)(f"`git {verb}` failed.\n{detail}")
        return os.fsdecode(done.stdout)


def deliver(
    thread: Thread, comment: Comment, command: OptimizeCommand, start: TaskStart, result: TaskResult
) -> CommandOutcome:
    """Open a pull request if the task found a gain, and return the outcome.

    This is safe to repeat, because the branch is named after the task and gets only one pull request.
    """
    if not result.improved:
        return CommandOutcome(state="no_gain", message=messages.render_no_gain(command, start, result))
    try:
        patch = Path(result.patch or "").read_bytes()
    except OSError as error:
        raise EvolveError(f"The patch cannot be read. `evolve diff {result.run}` prints it again.") from error
    why = messages.FOR_A_FORK
    if start.branch:
        try:
            url = _open_pull_request(thread, comment, command, start, result, patch)
        except EvolveError as error:
            why = str(error)
        else:
            message = messages.render_opened(command, start, result, url)
            return CommandOutcome(state="opened", message=message, pull_request_url=url, patch=result.patch)
    return CommandOutcome(
        state="improved", message=messages.render_unopened(command, start, result, patch, why), patch=result.patch
    )


def _open_pull_request(
    thread: Thread, comment: Comment, command: OptimizeCommand, start: TaskStart, result: TaskResult, patch: bytes
) -> str:
    """Push the patch and open its pull request, unless that is done already. Return the pull request's address."""
    branch = f"evolve/{comment.number}-{start.task}"
    if url := thread.find_pull(branch):
        return url
    # Build on the branch as it is now. Otherwise, after a force-push, the pull request would restore dropped commits.
    with fetch_checkout(
        thread, BaseBranch(url=start.url, ref=f"refs/heads/{start.branch}", branch=start.branch)
    ) as checkout:
        if not checkout.has_branch(branch):
            paths = command.paths or [path for path in result.best.files if path in start.blobs]
            if checkout.find_blobs(paths) != {path: start.blobs[path] for path in paths}:
                raise GitHubError(f"A target's file has changed on {start.branch} since the run began.")
            checkout.push(branch, patch, paths, messages.render_commit_message(command, start, result))
    description = messages.render_pull_request(comment, command, start, result, patch, checkout.commit)
    try:
        return thread.open_pull(branch, start.branch, messages.render_title(command), description)
    except GitHubError as error:
        raise GitHubError(f"{error}\nThe change is on the branch {branch}. Open the pull request from there.") from None
