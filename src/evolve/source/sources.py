"""The files that hold a project's targets."""

from collections.abc import Iterable
from itertools import chain

from evolve.program import Program, Target
from evolve.source.credentials import Credentials
from evolve.source.target_file import TargetFile


class Sources:
    """Renders programs, which hold the targets' code only, into whole files."""

    def __init__(self, files: Iterable[TargetFile] = (), *, credentials: Credentials | None = None) -> None:
        self.credentials = credentials or Credentials()
        self.files = {file.path: file for file in files}
        self.targets: tuple[Target, ...] = tuple(target for file in self.files.values() for target in file.targets)

    def original(self, id: str) -> Program:
        texts = {name: text for file in self.files.values() for name, text in file.originals.items()}
        return Program(id=id, targets=texts)

    def restore(self, parent: Program, text: str) -> str:
        """Proposed text with the credentials of these files, and of the parent, in place of their masks.

        Those of other files stay masked, so that proposed code cannot copy them into a patch.
        """
        files = ((path, file.document.text()) for path, file in self.files.items())
        helpers = ((path, text) for path, texts in parent.helpers.items() for text in texts)
        targets = ((target.path, parent.targets.get(target.id, "")) for target in self.targets)
        return self.credentials.restore(text, chain(files, helpers, targets))

    def render(self, program: Program) -> dict[str, bytes]:
        """The files that the program changes, by path."""
        if not program.targets:
            return {}
        rendered = {path: file.render(program) for path, file in self.files.items()}
        return {path: content for path, content in rendered.items() if content != self.files[path].document.content}

    def whole(self, program: Program) -> dict[str, str]:
        """The text of every file, changed or not. Spliced into any parent, they give the program."""
        return {path: file.document.decode(file.render(program)) for path, file in self.files.items()}

    def texts(self, program: Program) -> dict[str, str]:
        """The files that the program changes, as text with their own line ends."""
        return {path: self.files[path].document.decode(content) for path, content in self.render(program).items()}
