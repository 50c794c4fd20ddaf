"""Checks out a repository, and turns a task's result into a pull request.

Nothing in it is trusted.
"""

import base64
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from evolve.errors import EvolveError, InvalidConfigError
from evolve.integrations.github import messages
from evolve.integrations.github.client import GitHubError, PassingError
from evolve.integrations.github.commands import Comment, Optimize
from evolve.integrations.github.queue import CommandOutcome, TaskStart
from evolve.integrations.github.thread import BaseBranch, Thread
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
_FINAL = ("couldn't find remote ref", "rejected]", "Authentication failed", "could not read Username", "not found")
_MOST_SECONDS = 600


@contextmanager
def fetched(thread: Thread, base: BaseBranch) -> Iterator["Checkout"]:
    with tempfile.TemporaryDirectory(prefix="evolve-github-") as folder:
        yield Checkout(Path(folder).resolve(), thread, base)


class Checkout:
    """Git's own folder lies beside the files, never among them, and no setting of the machine's is read."""

    def __init__(self, folder: Path, thread: Thread, base: BaseBranch) -> None:
        self._folder, self._thread, self._url = folder, thread, base.url
        self._git("init", "--quiet", "--bare", "--template=")
        (attributes := folder / "git" / "info" / "attributes").parent.mkdir(exist_ok=True)
        attributes.write_text("* -text -ident -filter -working-tree-encoding\n")  # Each file is its blob, to the byte.
        self._remote("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", base.url, base.ref)
        self.commit = self._git("rev-parse", "--verify", "FETCH_HEAD^{commit}").strip()

    def blobs(self, paths: Sequence[str]) -> dict[str, str]:
        """The ids of those that are plain files, and neither links nor within a submodule."""
        listed = self._git("ls-tree", "-z", self.commit, "--", *paths).split("\0")
        entries = (entry.partition("\t") for entry in listed if entry.startswith("100"))
        return {path: facts.split()[2] for facts, _, path in entries}

    def files(self) -> Path:
        """Without submodules. Links may lead anywhere: the desk's copy leaves out those that leave the folder."""
        (tree := self._folder / "files").mkdir()
        self._git(f"--work-tree={tree}", "read-tree", "-u", "--reset", self.commit)
        return tree

    def has_branch(self, branch: str) -> bool:
        return bool(self._remote("ls-remote", "--", self._url, f"refs/heads/{branch}"))

    def push(self, branch: str, patch: bytes, paths: Sequence[str], message: str) -> None:
        """A new branch with one commit, which changes no file but `paths`."""
        self._git("read-tree", self.commit)
        self._git("apply", "--cached", "--whitespace=nowarn", given=patch)
        tree = self._git("write-tree").strip()
        changed = self._git("diff-tree", "-r", "-z", "--name-only", self.commit, tree).split("\0")
        for path in set(changed) - {"", *paths}:
            raise GitHubError(f"The patch changes {path}, which is not a target.")
        commit = self._git("commit-tree", "-p", self.commit, tree, given=message.encode()).strip()
        self._remote("push", "--quiet", "--", self._url, f"{commit}:refs/heads/{branch}")

    def _remote(self, *words: str) -> str:
        account = self._thread.account
        return account.patiently(lambda: self._git(*words, token=account.token(self._thread.repo)))

    def _git(self, *words: str, given: bytes = b"", token: str = "") -> str:
        """The token goes by the environment: a command line is public, and an address ends up in messages."""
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
        verb = next(word for word in words if not word.startswith("-"))
        try:
            done = subprocess.run(
                ["git", *words], input=given, capture_output=True, cwd=self._folder, env=env, timeout=_MOST_SECONDS
            )
        except FileNotFoundError:
            raise InvalidConfigError("Git is not installed. Evolve needs version 2.31 or later.") from None
        except subprocess.TimeoutExpired:
            raise GitHubError(f"`git {verb}` did not end in {_MOST_SECONDS} s. Is the repository that large?") from None
        if done.returncode:
            said = self._thread.account.mask(done.stderr.decode(errors="replace").strip())[-2000:]
            may_pass = token and not any(sign in said for sign in (*_FINAL, "returned error: 40"))
            raise (PassingError if may_pass else GitHubError)(f"`git {verb}` failed.\n{said}")
        return os.fsdecode(done.stdout)


def deliver(thread: Thread, comment: Comment, asked: Optimize, start: TaskStart, result: TaskResult) -> CommandOutcome:
    """Safe to repeat: the branch is named after the task, and has one pull request."""
    if not result.improved:
        return CommandOutcome(state="no_gain", message=messages.no_gain(asked, start, result))
    try:
        patch = Path(result.patch or "").read_bytes()
    except OSError as error:
        raise EvolveError(f"The patch cannot be read. `evolve diff {result.run}` prints it again.") from error
    why = messages.FOR_A_FORK
    if start.branch:
        try:
            url = _open(thread, comment, asked, start, result, patch)
        except EvolveError as error:
            why = str(error)
        else:
            message = messages.opened(asked, start, result, url)
            return CommandOutcome(state="opened", message=message, pull_request_url=url, patch=result.patch)
    return CommandOutcome(
        state="improved", message=messages.unopened(asked, start, result, patch, why), patch=result.patch
    )


def _open(thread: Thread, comment: Comment, asked: Optimize, start: TaskStart, result: TaskResult, patch: bytes) -> str:
    branch = f"evolve/{comment.number}-{start.task}"
    if url := thread.pull_from(branch):
        return url
    # On the branch as it is now, or after a force-push the pull request would bring back the commits that were dropped.
    with fetched(thread, BaseBranch(url=start.url, ref=f"refs/heads/{start.branch}", branch=start.branch)) as checkout:
        if not checkout.has_branch(branch):
            if checkout.blobs(asked.paths) != start.blobs:
                raise GitHubError(f"A target's file has changed on {start.branch} since the run began.")
            checkout.push(branch, patch, asked.paths, messages.commit_message(asked, start, result))
    description = messages.pull_request(comment, asked, start, result, patch, checkout.commit)
    try:
        return thread.open_pull(branch, start.branch, messages.title(asked), description)
    except GitHubError as error:
        raise GitHubError(f"{error}\nThe change is on the branch {branch}. Open the pull request from there.") from None
