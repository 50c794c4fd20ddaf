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
    """Each credential gets a label of its own, such as `[hidden#3fa91c]`, so that code may move it about."""

    def __init__(
        self, files: Callable[[], Iterable[tuple[str, str]]] = tuple, secret_files: Callable[[], Iterable[str]] = tuple
    ) -> None:
        """The credentials in `files`, each a path and a text, are masked wherever else they turn up, as in an error.

        In the texts of `secret_files`, so is every word that looks random.
        """
        self._files, self._secret_files = files, secret_files

    def mask(self, text: str, path: str = "") -> str:
        """`path` is that of the file which the text is from, if any. The lines keep their numbers."""
        return self._masked(text, path, {})

    def mask_file(self, content: bytes, path: str) -> bytes:
        return self.mask(content.decode(errors="surrogateescape"), path).encode(errors="surrogateescape")

    def restore(self, text: str, originals: Iterable[tuple[str, str]]) -> str:
        """Replace the labels of the credentials that the `originals`, by path, hold. Any other label stays."""
        values: dict[str, str] = {}
        for path, original in originals if _LABEL.search(text) else ():
            self._masked(original, path, values)
            self._masked(original, "", values)
        return _LABEL.sub(lambda label: values.get(label[0], label[0]), text)

    def _masked(self, text: str, path: str, values: dict[str, str]) -> str:
        for value, label in self._distinctive.items():
            if value in text:
                values[label] = value
            text = replace_whole_or_cut(text, value, label)
        parts, position = [], 0
        for start, end in find_credentials(text, is_code=not is_config(path), known=self._known):
            values[label := _label(text[start:end])] = text[start:end]
            parts += [text[position:start], label]
            position = end
        return "".join([*parts, text[position:]])

    @cached_property
    def _known(self) -> set[str]:
        known: set[str] = set()
        for path, text in self._files():
            known.update(text[start:end] for start, end in find_credentials(text, is_code=not is_config(path)))
        for text in self._secret_files():
            known.update(text[start:end] for start, end in find_credentials(text, is_code=False))
            known.update(filter(looks_random, _WORD.findall(text)), _NETRC_PASSWORD.findall(text))
        return known

    @cached_property
    def _distinctive(self) -> dict[str, str]:
        """The labels of the known values, longest first, but for passwords such as `postgres` that are words too."""
        values = sorted(self._known, key=lambda value: (-len(value), value))
        return {each: _label(each) for each in values if len(each) >= (12 if each.isalpha() or each.isdigit() else 7)}


def credentials_of(snapshot: Snapshot, code: Sequence[str]) -> Credentials:
    """Those that an error is likely to quote: of the files in `code`, of the settings files and of the secret files."""

    def files() -> Iterator[tuple[str, str]]:
        yield from ((path, snapshot.read(path).decode(errors="surrogateescape")) for path in dict.fromkeys(code))
        yield from _small_files(snapshot.folder, filter(is_config, snapshot.hashes))

    def secret_files() -> Iterator[str]:
        for paths in ([*snapshot.granted, *snapshot.secrets], snapshot.granted_outside):
            yield from (text for _, text in _small_files(snapshot.root, paths))

    return Credentials(files, secret_files)


def _small_files(folder: Path, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The paths and texts of those nearest the top, since many more would be data."""
    for path in sorted(paths, key=lambda path: path.count("/"))[:_MOST_FILES]:
        if (file := folder / path).is_file() and os.access(file, os.R_OK) and file.stat().st_size <= _LARGEST_BYTES:
            yield path, file.read_bytes().decode(errors="surrogateescape")


def _label(value: str) -> str:
    """The same after a resume, and salted so that a provider cannot check its guesses of a password."""
    salted = f"{platform.node()} {os.path.expanduser('~')} {value}"
    return f"[hidden#{hashlib.sha256(salted.encode(errors='replace')).hexdigest()[:6]}]"
