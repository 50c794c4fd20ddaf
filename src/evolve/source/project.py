"""A snapshot, with the targets and the entry point found in it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from evolve.program import Program, Target
from evolve.source.credentials import Credentials
from evolve.source.snapshot import Snapshot
from evolve.source.target_file import TargetFile

if TYPE_CHECKING:
    from evolve.source.boundary import Boundary

GENERATED_FOLDER = ".evolve-scoring"
"""The folder of a snapshot that holds what Evolve has generated. Each release may write those files differently."""
GENERATED_SCRIPT = f"{GENERATED_FOLDER}/main.py"


def is_generated(path: str) -> bool:
    """Tell whether a path of a snapshot is Evolve's own, and so is in no folder of the user's."""
    return path.startswith(f"{GENERATED_FOLDER}/")


class Sources:
    """Renders programs, which hold the targets' code only, into whole files."""

    def __init__(self, files: Iterable[TargetFile] = (), *, credentials: Credentials | None = None) -> None:
        self.credentials = credentials or Credentials()
        self.files = {file.path: file for file in files}
        self.targets: tuple[Target, ...] = tuple(target for file in self.files.values() for target in file.targets)
        self.boundary: Boundary | None = None
        """Which of the project's names a candidate may use. A stored run's sources have none."""

    def original(self, id: str) -> Program:
        """Return the unchanged targets as a program with this id."""
        texts = {name: text for file in self.files.values() for name, text in file.originals.items()}
        return Program(id=id, targets=texts)

    def restore(self, parent: Program, text: str) -> str:
        """Put the credentials of these files and of the parent back into proposed text.

        Those of other files stay masked, so that proposed code cannot copy them into a patch.
        """
        files = ((path, file.document.text()) for path, file in self.files.items())
        helpers = ((path, text) for path, texts in parent.helpers.items() for text in texts)
        targets = ((target.path, parent.targets.get(target.id, "")) for target in self.targets)
        return self.credentials.restore(text, chain(files, helpers, targets))

    def render(self, program: Program) -> dict[str, bytes]:
        """Return the content of each file that the program changes, by path."""
        if not program.targets:
            return {}
        rendered = {path: file.render(program) for path, file in self.files.items()}
        return {path: content for path, content in rendered.items() if content != self.files[path].document.content}

    def whole(self, program: Program) -> dict[str, str]:
        """Return the text of every file, changed or not. Splicing them into any parent gives the program."""
        return {path: file.document.decode(file.render(program)) for path, file in self.files.items()}

    def texts(self, program: Program) -> dict[str, str]:
        """Return the files that the program changes, as text with their own line ends."""
        return {path: self.files[path].document.decode(content) for path, content in self.render(program).items()}


@dataclass(frozen=True, kw_only=True)
class Command:
    """How the user started the script. A sandbox starts it the same way."""

    script: str
    """The script's path in the project."""
    module: str | None = None
    """Its name, if it was started with `python -m`."""
    arguments: tuple[str, ...] = ()
    cwd: str = "."
    """The working directory, relative to the project."""
    import_paths: tuple[str, ...] = ()
    """The user's `PYTHONPATH`, as absolute paths. Those under the project must lead into the sandbox's view of it."""


@dataclass(frozen=True)
class Excerpt:
    """A statement of the project that may be read but not changed."""

    path: str
    line: int
    text: str
    is_whole_file: bool = False


@dataclass(frozen=True, kw_only=True)
class HotFunction:
    """A function of the project in which the original spends much of its time."""

    path: str
    line: int
    name: str
    share: float
    """Its share of the time. That includes its calls to libraries, and not those to the project's other functions."""
    calls: int


@dataclass(frozen=True, kw_only=True)
class Project:
    """What a run evolves."""

    snapshot: Snapshot
    command: Command
    targets: tuple[Target, ...] = ()
    entry_point: str = ""
    """The entry point's name."""
    libraries: tuple[str, ...] = ()
    """Dotted names that the project imports at module level and does not own. Some may not be modules."""
    sources: Sources = field(default_factory=Sources)
    checks: tuple[str, ...] = ()
    """The names of the script's own `@check` functions."""
    holdout: str = ""
    """The name of the `@holdout` function, if there is one."""
    hidden: tuple[Excerpt, ...] = ()
    """The holdout, what `hide` names, and the statements that only those use. No prompt may hold them."""
    hidden_names: frozenset[str] = frozenset()
    """The names that those statements define."""
    hide: tuple[str, ...] = ()
    """The `hide` setting."""
    hidden_files: frozenset[str] = frozenset()
    """The files that it hides whole."""
    scoring: list[Excerpt] = field(default_factory=list)
    """The entry point, the checks, and the code that they and the targets use, nearest first. A scorer may edit it."""
    scorer_file: str = ""
    """If the script is generated, the Python file whose code is the scorer's."""
    shell_command: str = ""
    """The `command` setting, if that is the scorer."""
    task_folder: str = ""
    """The folder of another tool's task, relative to the project, if its evaluator is the scorer."""
    profile: list[HotFunction] = field(default_factory=list)
    """The slowest first. A scorer fills this in once it has run the original."""
    remarks: list[str] = field(default_factory=list)
    """Paragraphs for every prompt, on where a candidate runs and what it is called with. Filled in as a run starts."""

    @property
    def scored_by(self) -> str:
        """The command, the task's folder or the script, as the user knows it."""
        return self.shell_command or (f"{self.task_folder}/" if self.task_folder else self.command.script)
