"""The copy of a project that a run works from."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from pathspec import GitIgnoreSpec

from evolve.errors import InvalidConfigError
from evolve.masking import Mask
from evolve.source.document import is_python
from evolve.source.name_filter import compile_name_filter
from evolve.source.own_keys import mask_keys
from evolve.source.project_copy import Listing, ProjectCopy, load_hash_function, read_file
from evolve.source.secret_files import has_secret_name, is_secret

MAX_FILES = 100_000
MAX_COPIED_BYTES = 1 << 30
MAX_HELD_BYTES = 60 << 20
LINK_ABOVE_BYTES = 4 << 20

_NOT_THE_PROJECTS = (
    *("evolve.json", ".git", ".hg/", ".svn/", ".evolve/"),
    *("__pycache__/", ".mypy_cache/", ".pytest_cache/", ".ruff_cache/", ".hypothesis/", ".tox/", ".nox/"),
)
_IS_NOT_THE_PROJECTS = GitIgnoreSpec.from_lines(_NOT_THE_PROJECTS)
_may_not_be_the_projects = compile_name_filter(_NOT_THE_PROJECTS)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A copy of a project's files, without its secrets.

    Large folders are copied only when that is needed. Later edits to the project do not change what has been copied.
    """

    root: Path
    """The user's own folder, resolved."""
    copy: ProjectCopy
    """The copy as far as it has been made."""
    hashes: Mapping[str, str]
    """The hash of each file, by path, except for large data files."""
    naming_evolve: frozenset[str] = frozenset()
    """The Python files that contain the word `evolve`. No other can have a decorated target."""
    linked: tuple[str, ...] = ()
    """The paths of the large data files."""
    external: tuple[str, ...] = ()
    """The links that lead out of the project, and the `read_paths` that are no secrets, relative to `root`."""
    masked: tuple[str, ...] = ()
    """The paths of the files that held a key, which the copy has masked."""
    secrets: tuple[str, ...] = ()
    """The paths of the secret files, and of such folders with a final `/`, which the copy lacks."""
    granted: tuple[str, ...] = ()
    """The secrets, or files within secret folders, that `read_paths` names."""
    granted_outside: tuple[str, ...] = ()
    """The absolute paths of the secret files outside the project that `read_paths` names."""

    held: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The files that only the holdout may read, which the copy lacks."""

    @property
    def folder(self) -> Path:
        """The whole copy, which is completed first if need be.

        Large data files are links to their place under `root`. Links that leave `root` stay as they were.
        """
        self.copy.copy_folders(self.copy.deferred)
        return self.copy.folder

    @property
    def denied(self) -> list[str]:
        """The secrets that are not granted."""
        return [path for path in self.secrets if path.rstrip("/") not in self.granted]

    def hides(self, path: str) -> bool:
        """Return whether the path is a secret file, or is in a secret folder."""
        return any(path == secret or (secret.endswith("/") and path.startswith(secret)) for secret in self.secrets)

    def read(self, path: str) -> bytes:
        """Return the content of a file in the copy."""
        return self.copy.read(path)


def take_snapshot(
    root: Path,
    folder: Path,
    *,
    exclude: Sequence[str] = (),
    keys: Mask | None = None,
    hold: Sequence[Path] = (),
    grant: Sequence[Path] = (),
) -> Snapshot:
    """Record the project at `root`, and copy it into `folder`, except for its large folders.

    `exclude` has patterns as in `.gitignore`, and `keys` are masked in the copy. `hold` lists the paths that only the
    holdout may read, and `grant` the paths of the `read_paths` setting.
    """
    root = root.resolve()
    walk = _Walk(root, folder.resolve(), _compile_patterns(exclude))
    entries = _list_within_limits(root, walk)
    if held_secrets := _select_secret_paths(walk.secrets, root, hold):
        raise InvalidConfigError(
            f"`holdout_paths` names {held_secrets[0]}, which is hidden as a secret. Rename or move it."
        )
    hashes, linked, masked, naming_evolve = {}, [], [], []
    external = [os.path.relpath(path, root) for path in grant if not _may_be_secret(path, root, walk.secrets)]
    held: dict[str, bytes] = {}
    held_prefixes = tuple(os.path.join(path, "") for path in hold)
    listing: Listing = {}
    hash_content, key_values = load_hash_function(), keys.values if keys else ()
    folder.mkdir(parents=True, exist_ok=True)
    for path, entry in entries:
        if hold and entry.is_file() and (entry.path + os.sep).startswith(held_prefixes):
            if entry.stat().st_size + sum(map(len, held.values())) > MAX_HELD_BYTES:
                raise InvalidConfigError(
                    f"`holdout_paths` is past the limit of {MAX_HELD_BYTES >> 20} MiB, reached at {path}.\n"
                    "Hold out a sample, or keep the data outside the project and grant it with `read_paths`."
                )
            held[path] = _read(entry)
        elif entry.is_symlink():
            link, real = folder / path, Path(os.path.realpath(entry))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(real, Path(entry).parent) if real.is_relative_to(root) else real)
            if not real.is_relative_to(root) and not _may_be_secret(real, root, walk.secrets):
                external.append(path)
        else:
            listing[path] = status = entry.stat()
            if stat.S_ISDIR(status.st_mode):
                continue
            if _is_large_data(path, status):
                linked.append(path)
                continue
            content = _read(entry)
            shown = mask_keys(content, key_values)
            hashes[path] = hash_content(shown)
            if shown is not content:
                masked.append(path)
            if is_python(path) and b"evolve" in content:
                naming_evolve.append(path)
    copy = ProjectCopy(root, folder, key_values)
    copy.defer(listing, hashes)
    copy.copy_files(masked)
    return Snapshot(
        root=root,
        copy=copy,
        hashes=hashes,
        naming_evolve=frozenset(naming_evolve),
        linked=tuple(linked),
        external=tuple(path for path in external if path not in hashes),
        masked=tuple(masked),
        secrets=tuple(sorted(walk.secrets)),
        granted=_select_secret_paths(walk.secrets, root, grant),
        granted_outside=tuple(_find_secret_files_outside(root, grant)),
        held=held,
    )


def walk_shareable(folder: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield what a snapshot of a folder would contain, by relative path. A folder comes before its contents."""
    return iter(_Walk(folder, folder, _compile_patterns(())))


def _select_secret_paths(secrets: Sequence[str], root: Path, paths: Sequence[Path]) -> tuple[str, ...]:
    """Return those of `paths` that are secrets or are inside one, relative to the project."""
    inside = (path for path in paths if any(path.is_relative_to(root / secret) for secret in secrets))
    return tuple(path.relative_to(root).as_posix() for path in inside)


def _may_be_secret(path: Path, root: Path, secrets: Sequence[str]) -> bool:
    name = f"{path.parent.name}/{path.name}"
    return has_secret_name(name) or has_secret_name(f"{name}/") or bool(_select_secret_paths(secrets, root, [path]))


def _find_secret_files_outside(root: Path, paths: Sequence[Path]) -> Iterator[str]:
    for path in (path for path in paths if not path.is_relative_to(root)):
        if os.path.isfile(path) and has_secret_name(f"{path.parent.name}/{path.name}"):
            yield str(path)
        elif os.path.isdir(path) and has_secret_name(f"{path.parent.name}/{path.name}/"):
            yield from map(str, sorted(path.glob("*")))


def _compile_patterns(exclude: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(exclude)
    except (ValueError, re.error) as error:
        raise InvalidConfigError(f"`exclude` cannot be used: {error}. Write it as in .gitignore, with /.") from error


@dataclass(frozen=True)
class _Walk:
    """Walks a project, skipping secrets, excluded paths, virtual environments and the copy itself."""

    root: Path
    copy: Path
    excluded: GitIgnoreSpec
    secrets: list[str] = field(default_factory=list)
    """The secrets that it has skipped so far."""

    def __iter__(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield each entry that evaluated code may see, a folder before its contents."""
        prefixes, has_patterns = [""], len(self.excluded) > 0
        root, copy = os.path.join(self.root, ""), str(self.copy)
        while prefixes:
            prefix = prefixes.pop()
            for entry in _list_folder(root + prefix):
                is_folder = entry.is_dir(follow_symlinks=False)
                path = prefix + entry.name
                as_matched = f"{path}/" if is_folder else path
                if _is_not_the_projects(as_matched, entry) or (has_patterns and self.excluded.match_file(as_matched)):
                    continue
                if is_secret(as_matched, entry):
                    self.secrets.append(as_matched)
                elif is_folder and entry.path != copy and not is_environment(entry.path):
                    prefixes.append(as_matched)
                    yield path, entry
                elif entry.is_symlink() or entry.is_file():
                    yield path, entry


def _is_not_the_projects(path: str, entry: os.DirEntry[str]) -> bool:
    return _may_not_be_the_projects(entry.name.lower()) and _IS_NOT_THE_PROJECTS.match_file(path.lower())


def _list_within_limits(root: Path, walk: _Walk) -> list[tuple[str, os.DirEntry[str]]]:
    """List the walk's entries. Raises `InvalidConfigError` if there are too many files or bytes to copy."""
    entries, size = [], 0
    for path, entry in walk:
        entries.append((path, entry))
        status = entry.stat(follow_symlinks=False)  # The entry keeps it, so a folder's is from before it is listed.
        if stat.S_ISREG(status.st_mode) and not _is_large_data(path, status):
            size += status.st_size
        if len(entries) > MAX_FILES or size > MAX_COPIED_BYTES:
            limit = f"{MAX_FILES:,} files" if len(entries) > MAX_FILES else f"{MAX_COPIED_BYTES >> 30} GiB to copy"
            raise InvalidConfigError(
                f"The project {root} is past the limit of {limit}, reached at {path}.\n"
                "Leave folders out with `exclude`, or choose a smaller `mount_dir`; "
                "evaluated code can still read them through `read_paths`."
            )
    return entries


def _is_large_data(path: str, status: os.stat_result) -> bool:
    return status.st_size > LINK_ABOVE_BYTES and not path.endswith(".py")


def is_environment(folder: Path | str) -> bool:
    """Return whether a folder is a virtual environment or a conda environment."""
    return os.access(f"{folder}/pyvenv.cfg", os.F_OK) or os.access(f"{folder}/conda-meta/.", os.F_OK)


def _list_folder(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=attrgetter("name"))
    except OSError as error:
        raise _make_read_error(error) from error


def _read(entry: os.DirEntry[str]) -> bytes:
    try:
        return read_file(entry.path, entry.stat())
    except OSError as error:
        raise _make_read_error(error) from error


def _make_read_error(error: OSError) -> InvalidConfigError:
    return InvalidConfigError(f"Cannot read {error.filename}: {error.strerror}. Leave it out with `exclude`.")
