"""Commits a run's gains to a new Git branch. The working tree, the index and HEAD stay as they are."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from evolve.errors import EvolveError, InvalidConfigError
from evolve.program import Program
from evolve.result import Branch, Result
from evolve.runner.evidence import format_commit_message, format_pull_request, list_gains
from evolve.runner.git import GitError, Repository
from evolve.runner.state_folder import StateFolder
from evolve.search.run import Run
from evolve.source.patch import merge_program
from evolve.source.project import Project, Sources
from evolve.text import list_some

_IDENTITY = {"NAME": "Evolve", "EMAIL": "evolve@noreply.invalid"}


class BranchWriter:
    """Writes one branch on top of the commit that was checked out when the run began."""

    def __init__(self, name: str, folder: Path, run: str, notify: Callable[[str], None]) -> None:
        """Raise `InvalidConfigError` if the branch cannot be made. `run` is the id of a resumed run, or empty."""
        self._name, self._ref, self._notify = name, f"refs/heads/{name}", notify
        self._git = git = Repository.find(folder, "--branch")
        self._base = git.find_commit("HEAD")
        if not self._base:
            raise InvalidConfigError("--branch needs a commit to build on, and there is none. Commit your files first.")
        self._require_free_name(folder, run)
        self._committed = git.list_files(self._base)
        self._originals: dict[str, bytes] = {}
        self._filters: dict[str, str] = {}
        self._uncommitted: list[str] = []
        self._identity: dict[str, str] = {}
        for role in ("AUTHOR", "COMMITTER"):
            try:
                git.run("var", f"GIT_{role}_IDENT")
            except GitError:
                self._identity |= {f"GIT_{role}_{key}": value for key, value in _IDENTITY.items()}
        if self._identity:
            notify("Git has no `user.name` or `user.email` here, so the commits will be in Evolve's name.")

    def _require_free_name(self, folder: Path, run: str) -> None:
        """Raise unless the name is valid and new. A resumed run may replace its own branch, if nobody has used that."""
        git, name = self._git, self._name
        try:
            is_valid = git.read_line("check-ref-format", "--branch", name) == name
        except GitError:
            is_valid = False
        if not is_valid:
            raise InvalidConfigError(f"Git does not allow {name!r} as the name of a branch. Give one such as faster.")
        self._tip = git.find_commit(self._ref)
        marker = _marker_file(StateFolder.of(folder), run)
        is_ours = bool(run) and marker.is_file() and marker.read_text() == self._tip
        if is_ours and f"branch {self._ref}" not in git.read_line("worktree", "list", "--porcelain").split("\n"):
            return
        for other in git.read_line("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split("\n"):
            if other and (f"{other}/".startswith(f"{name}/") or name.startswith(f"{other}/")):
                raise InvalidConfigError(f"There is already a branch {other}. Give --branch another name.")

    def has(self, file: Path) -> bool:
        """Return whether the file is in the commit that the branch builds on."""
        return self._git.to_git_path(file) in self._committed

    def require_committed(self, project: Project) -> None:
        """Raise `InvalidConfigError` unless the targets' files are as in the commit, and remember their content."""
        root = project.snapshot.root
        for path in project.sources.files:
            self._originals[path] = content = (root / path).read_bytes()
            if not (option := self._match_committed(root / path, content)):
                state = "has uncommitted changes" if self.has(root / path) else "is not committed"
                raise InvalidConfigError(
                    f"{path} has code to improve, and {state}, so the branch cannot build on it.\n"
                    "Commit that, or leave out --branch."
                )
            self._filters[path] = option
        copies = {self._git.to_git_path(root / path): root / path for path in project.snapshot.hashes}
        self._uncommitted = [
            path
            for path in self._git.read_paths("diff-index", "--name-only", "-z", self._base)
            if path in copies and not self._match_committed(copies[path], copies[path].read_bytes())
        ]
        if self._uncommitted:
            self._notify(f"The run sees uncommitted changes that the branch will lack: {list_some(self._uncommitted)}.")

    def _match_committed(self, file: Path, content: bytes) -> str:
        """Return the option by which `hash-object` makes the committed blob from the content, if there is one.

        Git does not convert the line ends of a file that was committed with CRLF, so no conversion is tried first.
        """
        path = self._git.to_git_path(file)
        for option in ("--no-filters", f"--path={path}") if path in self._committed else ():
            if self._git.read_line("hash-object", option, "--stdin", stdin=content) == self._committed[path][1]:
                return option
        return ""

    def write(self, run: Run, result: Result) -> Branch:
        """Make one commit for each of the run's gains, and write the text of a pull request."""
        project, gains = run.executor.project, list_gains(run, result)
        state, commits = StateFolder(project.snapshot.root), [self._base]
        text_file = state.patch_file(result.run).with_name("pull-request.md")
        try:
            for gain in gains:
                tree = self._write_tree(project.snapshot.root, self._render(project.sources, gain.program))
                message = format_commit_message(gain).encode(errors="replace")
                arguments = ("commit-tree", "-p", commits[-1], tree)
                commits.append(self._git.read_line(*arguments, stdin=message, variables=self._identity))
            text = format_pull_request(run.started, result, gains, commits, self._uncommitted)
            text_file.parent.mkdir(parents=True, exist_ok=True)
            text_file.write_text(text, encoding="utf-8", errors="replace")
            self._git.run("update-ref", "-m", f"evolve optimize, run {result.run}", self._ref, commits[-1], self._tip)
            _marker_file(state, result.run).write_text(commits[-1])
        except (EvolveError, OSError) as error:
            raise EvolveError(
                f"The branch {self._name} could not be made. {error}\n"
                f"The gains are kept. To try again: evolve optimize --run {result.run} --branch NAME"
            ) from error
        return Branch(name=self._name, commits=commits[1:], pull_request=str(text_file))

    def _render(self, sources: Sources, program: Program) -> dict[str, bytes]:
        """Return the files that the program changes. They are built on the real files, in which no key is masked."""
        with tempfile.TemporaryDirectory() as folder:
            for path, content in self._originals.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(content)
            return merge_program(sources, program, Path(folder))

    def _write_tree(self, root: Path, files: Mapping[str, bytes]) -> str:
        """Store the base's tree with these files in it, by way of an index of its own."""
        git = self._git
        with tempfile.TemporaryDirectory() as folder:
            index = {"GIT_INDEX_FILE": f"{folder}/index"}
            git.run("read-tree", self._base, variables=index)
            for path, content in files.items():
                blob = git.read_line("hash-object", "-w", self._filters[path], "--stdin", stdin=content)
                known = git.to_git_path(root / path)
                git.run("update-index", "--cacheinfo", self._committed[known][0], blob, known, variables=index)
            return git.read_line("write-tree", variables=index)


def _marker_file(state: StateFolder, run: str) -> Path:
    """Return the file that holds the last commit that a run has made."""
    return state.patch_file(run).with_name("branch")
