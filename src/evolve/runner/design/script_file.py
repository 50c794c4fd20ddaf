"""Turns a model's draft into the script that `evolve design` writes."""

import ast
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError, RejectedError
from evolve.runner.builders.masks import drafts_mask
from evolve.runner.builders.run import ranking_of
from evolve.runner.design.validate import Proof
from evolve.runner.standalone import SCORING_SETTINGS
from evolve.source.decorators import Mark, find_marks
from evolve.source.document import Document, Span
from evolve.source.names import Definition, free_names
from evolve.source.patch import write_all
from evolve.source.splice import describe_syntax_error
from evolve.source.syntax import decorator_span, parse, require_manageable_size, span_of, split_lines
from evolve.source.target_file import find_definition, index_definitions, parse_document
from evolve.text import shorten

_WIDTH = 100
_ALLOWED_KEYWORDS = ("goal", "targets")
_PROVED = "Drafted by a model for `evolve design`, and proved in the sandbox. Read it before you run it."
_UNPROVED = "UNPROVED. Drafted by a model for `evolve design`. Read it and fix it before you run it."
UNFINISHED = "Its proof was not finished."
_PROBE = """\
# `evolve design` is about to put a draft here. If it is no longer running, delete this file.
import importlib

from evolve import holdout, main_entrypoint


@main_entrypoint
def main():
    {statement}
    return dict.fromkeys({metrics!r}, 0)


@holdout
def unseen():
    return 0
"""


class Draft:
    """A script that a model wrote.

    Evolve writes the settings on its entry point, because the model's own could weaken the sandbox.
    """

    def __init__(self, code: str) -> None:
        """Parse the script. Raise `RejectedError` unless it is Python with exactly one entry point."""
        self._lines = split_lines(code.rstrip() + "\n")
        try:
            self._module = parse("".join(self._lines))
            require_manageable_size(self._module)
        except SyntaxError as error:
            raise RejectedError(f"Line {error.lineno or 1}: {describe_syntax_error(error)}") from error
        self._marks = list(find_marks(self._module))
        entry_points = self._find_marks("main_entrypoint")
        if len(entry_points) != 1 or entry_points[0].node not in self._module.body or entry_points[0].node.col_offset:
            raise RejectedError(
                "It needs exactly one top-level function with @main_entrypoint, "
                "after `from evolve import check, holdout, main_entrypoint`."
            )
        self._entry_point = entry_points[0]
        self._keywords = {each.arg or "**": each.value for each in getattr(entry_points[0].decorator, "keywords", ())}

    def named_targets(self) -> list[str]:
        """Return the names in its `targets` keyword, without their paths."""
        value = self._keywords.get("targets")
        items = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
        return [str(item.value).rpartition("::")[2] for item in items if isinstance(item, ast.Constant)]

    def require_complete(self, names: Sequence[str]) -> None:
        """Raise `RejectedError` if it lacks a check or a holdout, has settings, or redefines a target in `names`."""
        if others := [keyword for keyword in self._keywords if keyword not in _ALLOWED_KEYWORDS]:
            raise RejectedError(f"@main_entrypoint may not set `{others[0]}`. Settings are the user's.")
        if self._find_marks("evolve"):
            raise RejectedError("It may not use @evolve. The targets stay in their own file, and it imports them.")
        defined = {node.name for node in self._module.body if isinstance(node, Definition)}
        if copied := sorted(defined & {name.partition(".")[0] for name in names}):
            raise RejectedError(f"It defines its own {copied[0]}. It must import the target, and call that.")
        for kind in ("check", "holdout"):
            if not self._find_marks(kind):
                raise RejectedError(f"It has no function with @{kind}.")

    def script(self, settings: Mapping[str, object], import_folder: str) -> str:
        """Return the script's text with `settings` on its entry point.

        `import_folder` leads from the script's folder to the one that the targets are imported from.
        """
        edits = [(decorator_span(self._entry_point.decorator, self._lines), self._render_decorator(settings))]
        edits += [(decorator_span(mark.decorator, self._lines), "") for mark in self._find_marks("evolve")]
        if import_folder != ".":
            start = self._end_of_preamble()
            folder = f"str(Path(__file__).resolve().parent / {_render_literal(import_folder)})"
            preamble = f"import sys\nfrom pathlib import Path\n\nsys.path.insert(0, {folder})\n\n"
            edits.append((Span(start, start), preamble))
        lines = list(self._lines)
        for span, text in sorted(edits, reverse=True):
            lines[span.start : span.end] = [text]
        return "".join(lines) + self._render_missing_call()

    def _find_marks(self, kind: str) -> list[Mark]:
        return [mark for mark in self._marks if mark.kind == kind]

    def _render_decorator(self, settings: Mapping[str, object]) -> str:
        written = self._entry_point.decorator
        name = ast.unparse(written.func if isinstance(written, ast.Call) else written)
        keywords = [f"{key}={_render_literal(value)}" for key, value in settings.items()]
        line = f"@{name}({', '.join(keywords)})\n"
        return line if len(line) <= _WIDTH else f"@{name}(\n" + "".join(f"    {each},\n" for each in keywords) + ")\n"

    def _end_of_preamble(self) -> int:
        """Return the first line after the docstring and the `__future__` imports, which must stay first."""
        body = self._module.body if ast.get_docstring(self._module) is None else self._module.body[1:]
        first = next(node for node in body if getattr(node, "module", None) != "__future__")
        return span_of(first, self._lines).start

    def _render_missing_call(self) -> str:
        """Return a call of the entry point if the script has none, since `--evolve` starts at that call."""
        node = self._entry_point.node
        if node.name in free_names(each for each in self._module.body if not isinstance(each, Definition)):
            return ""
        call = f"print({node.name}())"
        if isinstance(node, ast.AsyncFunctionDef):
            call = f"import asyncio\n\n    print(asyncio.run({node.name}()))"
        return f'\n\nif __name__ == "__main__":\n    {call}\n'


def comment_out(text: str) -> str:
    """Turn text into comment lines that cannot run, whatever it holds."""
    lines = ("".join(each if each.isprintable() else " " for each in line) for line in text.splitlines())
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _render_literal(value: object) -> str:
    """Return a value as Python source, with double quotes where possible."""
    if isinstance(value, list):
        return f"[{', '.join(map(_render_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else repr(value)


@dataclass(frozen=True, kw_only=True)
class DesignSubject:
    """The file, and the targets in it, that a scoring script is drafted for."""

    file: Path
    names: tuple[str, ...]
    """The targets' names, or the names that the model may choose from. A text file has the empty name."""
    is_open: bool = False
    """Whether the model is to choose among them."""

    @property
    def import_folder(self) -> Path:
        """The folder that the file's top-level package, or the file itself, is imported from."""
        return next(folder for folder in self.file.parents if not (folder / "__init__.py").is_file())

    @property
    def module(self) -> str:
        """Its name in an import, or empty for a text file."""
        parts = self.file.relative_to(self.import_folder).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__") if any(self.names) else ""

    @property
    def default_script(self) -> Path:
        """The default path of the script: where it can import the file, but outside a `src` folder."""
        folder = self.import_folder.parent if self.import_folder.name == "src" else self.import_folder
        name = self.file.parent.name if self.file.stem == "__init__" else self.file.stem
        return folder / f"evolve_{name}.py"

    def list_targets(self, names: list[str], script: Path) -> list[str]:
        """Return the value of the `targets` keyword for a script at that path."""
        path = relative_to(script, self.file)
        return [f"{path}::{name}" if name else path for name in names]


def relative_to(script: Path, path: Path) -> str:
    """Return `path` relative to the script's folder."""
    return Path(os.path.relpath(path, script.parent)).as_posix()


def find_subject(written: str, cwd: Path) -> DesignSubject:
    """Find the subject that `FILE` or `FILE::NAME` names."""
    path, _, name = written.partition("::")
    file, name = (cwd / path).resolve(), name.replace("::", ".")
    try:
        document = Document(path, file.read_bytes())
    except OSError as error:
        raise InvalidConfigError(f"Cannot read {path}: {error.strerror}. Name a file, or FILE::NAME.") from error
    if not document.is_python:
        if name:
            raise InvalidConfigError(f"{path} is not Python, so it has no {name}. Name the file alone.")
        return DesignSubject(file=file, names=("",))
    module = parse_document(document)
    marked = list(find_marks(module))
    if any(mark.kind in ("main_entrypoint", "holdout") for mark in marked):
        raise InvalidConfigError(f"{path} has its own scoring already. To improve it: evolve run {path}")
    if name:
        find_definition(path, index_definitions(module), name)
    if chosen := ([name] if name else [mark.name for mark in marked if mark.kind == "evolve"]):
        return DesignSubject(file=file, names=tuple(chosen))
    names = tuple(dict.fromkeys(node.name for node in module.body if isinstance(node, Definition)))
    if not names:
        raise InvalidConfigError(f"{path} defines no function or class. Name a constant, as in {path}::NAME.")
    return DesignSubject(file=file, names=names, is_open=len(names) > 1)


@dataclass(kw_only=True)
class DraftAttempt:
    """One draft, and how far its validation got."""

    code: str
    """As the model wrote it."""
    text: str
    """As it is saved."""
    steps: int = 0
    """How many checks it passed before it was run in the sandbox."""
    targets: list[str] = field(default_factory=list)
    proof: Proof = field(default_factory=Proof)
    reason: str = UNFINISHED


class DraftFile:
    """The file that drafts are written to."""

    def __init__(self, script: Path, goal: str, subject: DesignSubject, config: EvolveConfig, flags: Layer) -> None:
        self._script = script
        self._goal = goal
        self._subject = subject
        self._config = config
        self._flags = flags
        self._mask = drafts_mask(config)

    def save_probe(self) -> None:
        """Write a stand-in script that only imports the subject."""
        subject = self._subject
        statement = f"importlib.import_module({subject.module!r})" if subject.module else "pass"
        metrics = [each.metric for each in ranking_of(self._config).objectives]
        self._write(self.render(Draft(_PROBE.format(statement=statement, metrics=metrics)), [subject.names[0]]))

    def render(self, draft: Draft, names: list[str]) -> str:
        """Return the draft's text, with the flags that scoring needs as keywords, so that it works without them."""
        config, script = self._config, self._script
        settings: dict[str, object] = {"goal": self._goal, "targets": self._subject.list_targets(names, script)}
        for key in (key for key in SCORING_SETTINGS if key in self._flags.values):
            settings[key] = getattr(config, key)
        if "mount_dir" in settings and config.mount_dir:
            settings["mount_dir"] = relative_to(script, config.resolve_path("mount_dir", config.mount_dir))
        if "read_paths" in settings:
            settings["read_paths"] = [str(config.resolve_path("read_paths", written)) for written in config.read_paths]
        return draft.script(settings, relative_to(script, self._subject.import_folder) if self._subject.module else ".")

    def save(self, attempt: DraftAttempt) -> None:
        """Write a draft, under a comment that says whether it passed validation."""
        # The second line is ours too: Python would take one that says "coding:" for the file's encoding.
        heading = f"{_UNPROVED}\n\n{shorten(attempt.reason, 1000)}" if attempt.reason else _PROVED
        if not attempt.targets:
            list_targets = self._subject.list_targets(
                ["NAME"] if self._subject.is_open else list(self._subject.names), self._script
            )
            heading += f"\nIts entry point must list what it scores: @main_entrypoint(targets={list_targets})"
        self._write(f"{comment_out(heading)}\n{attempt.text}")

    def _write(self, text: str) -> None:
        write_all({self._script: self._mask(text).encode(errors="backslashreplace")})
