"""Finds the changes to a project, since a run, that could change a score."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePosixPath

from evolve.database.summary import hashes_of
from evolve.errors import InvalidConfigError
from evolve.runner.history import StoredRun
from evolve.source.document import Document, is_python
from evolve.source.file_hashes import describe_files, hash_like, is_same_content
from evolve.source.names import Definition
from evolve.source.project import Project, is_generated
from evolve.source.restatement import dump_code
from evolve.source.target_file import parse_document

NOT_READ_BY_SCORERS = (".log", ".out", ".err", ".md", ".rst", ".patch", ".swp", ".ipynb", ".DS_Store")
_DOCUMENTS = (".md", ".rst")
_RANKING_KEYWORDS = ("primary_metric", "direction", "objectives")


def find_changes_on_disk(run: StoredRun) -> list[str]:
    """List the files that may score differently now, without loading the project.

    A file that holds a masked key is listed although it is unchanged. So is a new file that the settings exclude.
    """
    then = _read_hashes(run)
    now = describe_files(run.root, [path for path in then if " bytes" in then[path] or (run.root / path).is_dir()])
    for path in then.keys() - now.keys():
        if (run.root / path).is_file():
            now[path] = (
                hash_like(then[path], (run.root / path).read_bytes()) if os.access(run.root / path, os.R_OK) else ""
            )
    for folder in {PurePosixPath(path).parent for path in then if _is_data(path)}:
        now = {str(folder / file.name): "" for file in (run.root / folder).glob("*") if file.is_file()} | now
    return _select_changes(
        run, now, lambda path: (run.root / path).read_bytes() if (run.root / path).is_file() else b""
    )


def find_changes(run: StoredRun, project: Project) -> list[str]:
    """List the files of today's project that may score differently than in the run."""
    snapshot = project.snapshot
    changed = _select_changes(
        run, hashes_of(project, _read_hashes(run)), lambda path: snapshot.read(path) if path in snapshot.hashes else b""
    )
    return [path for path in changed if not snapshot.hides(path)]


def has_other_ranking(run: StoredRun) -> bool:
    """Return whether a decorator in the run's files now says something else about which score is better."""

    def list_keywords(path: str, content: bytes) -> set[str]:
        nodes = (node for node in ast.walk(parse_document(Document(path, content))) if isinstance(node, Definition))
        calls = (each for node in nodes for each in node.decorator_list if isinstance(each, ast.Call))
        return {ast.dump(each) for call in calls for each in call.keywords if each.arg in _RANKING_KEYWORDS}

    return any(
        list_keywords(path, file.document.content) != list_keywords(path, (run.root / path).read_bytes())
        for path, file in run.sources.files.items()
        if is_python(path) and (run.root / path).is_file()
    )


def _read_hashes(run: StoredRun) -> dict[str, str]:
    return {path: stored for path, stored in (run.log.get("hashes") or {}).items() if not is_generated(path)}


def _is_data(path: str) -> bool:
    return not is_python(path) and not path.endswith(NOT_READ_BY_SCORERS) and not path.startswith("../")


def _select_changes(run: StoredRun, now: Mapping[str, str], read: Callable[[str], bytes]) -> list[str]:
    """List the differences that matter between the run's hashes and `now`. `read` returns today's files."""
    then = _read_hashes(run)

    def kind_of(path: str) -> tuple[PurePosixPath, str]:
        return PurePosixPath(path).parent, PurePosixPath(path).suffix

    kinds = {kind_of(path) for path in then if _is_data(path)}
    added = [path for path in now if path not in then and kind_of(path) in kinds]  # A scorer may read a whole folder.
    edited = [path for path in then if not is_same_content(then[path], now.get(path))]

    def read_code(skipped: str) -> Iterator[str]:
        return (read(path).decode(errors="replace") for path in now if is_python(path) and path != skipped)

    def matters(path: str) -> bool:
        if path in run.sources.files:
            if not is_python(path) or path not in now:
                return True
            words = {word for text in read_code(path) for word in re.findall(r"\w+", text)}
            versions = run.sources.files[path].document, Document(path, read(path))
            try:
                return _dump_used_code(versions[0], words) != _dump_used_code(versions[1], words)
            except InvalidConfigError:
                return True
        if path.endswith(_DOCUMENTS):
            name = re.compile(rf"(?:{re.escape(PurePosixPath(path).name)}|\*{PurePosixPath(path).suffix})[\"']")
            return any(map(name.search, read_code(path)))
        return not path.endswith(NOT_READ_BY_SCORERS)

    return sorted([*added, *filter(matters, edited)])


def _dump_used_code(document: Document, words_elsewhere: set[str]) -> list[str]:
    """Return a file's statements without comments, docstrings, and plain definitions that no other code names."""
    body = parse_document(document).body
    dumps = {
        node: dump_code(node)
        for node in body
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    }
    unused = {
        node: node.name
        for node in body
        if isinstance(node, Definition) and not node.decorator_list and not node.name.startswith(("test", "Test", "__"))
    }
    words = words_elsewhere.union(*(re.findall(r"\w+", dump) for node, dump in dumps.items() if node not in unused))
    while used := [node for node, name in unused.items() if name in words]:
        for node in used:
            del unused[node]
            words.update(re.findall(r"\w+", dumps[node]))
    return [dump for node, dump in dumps.items() if node not in unused]
