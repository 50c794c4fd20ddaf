"""Masks credentials in what a model or an agent is shown, and puts them back into the code that it writes."""

import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from evolve.masking import looks_random, replace_whole_or_cut
from evolve.source.detectors import find_credentials
from evolve.source.secret_files import is_config
from evolve.source.snapshot import Snapshot

_MOST_FILES, _LARGEST_BYTES = 200, 32 << 10
_LABEL = re.compile(r"\[hidden#\w+\]")
_WORD = re.compile(r"(?<!\\)[\w+/-]+", re.ASCII)
_NETRC_PASSWORD = re.compile(r"\bpassword +([^\s=:]\S*)")


class Credentials:
    """Masks and restores the credentials of a project.

    Each credential gets its own label, such as `[hidden#3fa91c]`, so that proposed code can move it.
    """

    def __init__(
        self, files: Callable[[], Iterable[tuple[str, str]]] = tuple, secret_files: Callable[[], Iterable[str]] = tuple
    ) -> None:
        """Take functions that give the project's files, as paths with texts, and the texts of its secret files.

        The credentials in them are masked wherever else they appear, such as in an error. So is every word of a secret
        file that looks random.
        """
        self._files, self._secret_files = files, secret_files

    def mask(self, text: str, path: str = "") -> str:
        """Replace each credential with its label, keeping line numbers. `path` is the text's file, if it has one."""
        return self._mask_and_record(text, path, {})

    def mask_file(self, content: bytes, path: str) -> bytes:
        """Replace each credential in a file's bytes with its label."""
        return self.mask(content.decode(errors="surrogateescape"), path).encode(errors="surrogateescape")

    def restore(self, text: str, originals: Iterable[tuple[str, str]]) -> str:
        """Put back the credentials that occur in `originals`, which are paths with texts. Other labels stay."""
        if not _LABEL.search(text):
            return text
        values: dict[str, str] = {}
        for path, original in originals:
            self._mask_and_record(original, path, values)
            self._mask_and_record(original, "", values)
        return _LABEL.sub(lambda label: values.get(label[0], label[0]), text)

    def _mask_and_record(self, text: str, path: str, values: dict[str, str]) -> str:
        """Mask a text, and record in `values` the credential behind each label."""
        for value, label in self._distinctive.items():
            if value in text:
                values[label] = value
            text = replace_whole_or_cut(text, value, label)
        parts, position = [], 0
        for start, end in find_credentials(text, is_code=not is_config(path), known=self._known):
            values[label := _make_label(text[start:end])] = text[start:end]
            parts += [text[position:start], label]
            position = end
        return "".join([*parts, text[position:]])

    @cached_property
    def _known(self) -> set[str]:
        """The credentials in the project's files and secret files."""
        known: set[str] = set()
        for path, text in self._files():
            known.update(text[start:end] for start, end in find_credentials(text, is_code=not is_config(path)))
        for text in self._secret_files():
            known.update(text[start:end] for start, end in find_credentials(text, is_code=False))
            known.update(filter(looks_random, _WORD.findall(text)), _NETRC_PASSWORD.findall(text))
        return known

    @cached_property
    def _distinctive(self) -> dict[str, str]:
        """The label of each known value, longest first, except passwords that are also words, like `postgres`."""
        values = sorted(self._known, key=lambda value: (-len(value), value))
        return {
            each: _make_label(each) for each in values if len(each) >= (12 if each.isalpha() or each.isdigit() else 7)
        }


def credentials_of(snapshot: Snapshot, code: Sequence[str]) -> Credentials:
    """Return the credentials that an error may quote: those in `code`, in settings files and in secret files."""

    def files() -> Iterator[tuple[str, str]]:
        yield from ((path, snapshot.read(path).decode(errors="surrogateescape")) for path in dict.fromkeys(code))
        for path in _select_nearest(filter(is_config, snapshot.hashes)):
            if len(content := snapshot.read(path)) <= _LARGEST_BYTES:
                yield path, content.decode(errors="surrogateescape")

    def secret_files() -> Iterator[str]:
        for paths in ([*snapshot.granted, *snapshot.secrets], snapshot.granted_outside):
            yield from (text for _, text in _read_small_files(snapshot.root, paths))

    return Credentials(files, secret_files)


def _select_nearest(paths: Iterable[str]) -> list[str]:
    """Return the paths nearest the top folder. Any more are probably data."""
    return sorted(paths, key=lambda path: path.count("/"))[:_MOST_FILES]


def _read_small_files(folder: Path, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the path and text of the small files nearest the top folder."""
    for path in _select_nearest(paths):
        if (file := folder / path).is_file() and os.access(file, os.R_OK) and file.stat().st_size <= _LARGEST_BYTES:
            yield path, file.read_bytes().decode(errors="surrogateescape")


def _make_label(value: str) -> str:
    """Return a credential's label. It is the same after a resume, and salted so that a provider cannot test guesses."""
    salted = f"{platform.node()} {os.path.expanduser('~')} {value}"
    return f"[hidden#{hashlib.sha256(salted.encode(errors='replace')).hexdigest()[:6]}]"
