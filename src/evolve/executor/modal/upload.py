"""Everything that is uploaded to Modal, by its path in the image."""

import json
import os
from os import PathLike
from pathlib import Path, PurePath

import evolve
from evolve.executor.base import SandboxSettings
from evolve.executor.modal.dependencies import Dependencies, InstalledDistribution
from evolve.source.project import Project
from evolve.source.snapshot import walk_shareable

TOP = "/evolve"
LIBRARY = f"{TOP}/lib"
"""Evolve itself, and the distributions that no index has."""
PROJECT = f"{TOP}/project"
HOME = f"{TOP}/home"
OUTSIDE = f"{TOP}/outside"
"""Stands for `/`, for the files that are linked to the paths that they have on the user's machine."""
INSTALLABLE = f"{TOP}/installable"
"""The `extra_packages` that are paths."""
MANIFEST = f"{TOP}/manifest.json"
WORK = f"{TOP}/work"

WORKER = f"{LIBRARY}/evolve/executor/worker/__main__.py"
UNPACK = f"{LIBRARY}/evolve/executor/modal/unpack.py"
WATCHDOG = f"{LIBRARY}/evolve/executor/modal/watchdog.py"

_ABOUT_THIS_MACHINE = ("direct_url.json", "RECORD", "uv_cache.json", "uv_build.json")


def to_image_path(path: str | PathLike[str]) -> str:
    """Return the absolute path in the image for a path of this machine. A Windows drive becomes a folder."""
    return "/" + PurePath(path).as_posix().replace(":/", "/", 1).lstrip("/")


def measure_upload_bytes(project: Project, settings: SandboxSettings | None = None) -> int:
    """Return the size in bytes of the first upload. With `settings`, it includes `read_paths`."""
    upload = Upload(project, settings or SandboxSettings())
    return sum(file.stat().st_size for file in upload.files.values())


class Upload:
    """The files, folders and links to upload. `files` maps each path in the image to its local file."""

    def __init__(self, project: Project, settings: SandboxSettings) -> None:
        self.needs = Dependencies(project, settings.setup)
        self.files: dict[str, Path] = {}
        self.extra_packages: list[str] = []
        """The `extra_packages` that come from an index."""
        self.extra_paths: list[str] = []
        """The paths in the image of the `extra_packages` that are local files or folders."""
        self.import_paths = tuple(map(to_image_path, project.command.import_paths))
        self.site_paths = tuple(map(to_image_path, self.needs.site_paths))
        self._snapshot = project.snapshot
        self._setup = settings.setup
        self._folders = {PROJECT, HOME}
        self._links: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._add_snapshot()
        for path in (*settings.read_paths, *self.needs.sources):
            self._add_granted(Path(os.path.abspath(path)))
        self._add_files(Path(evolve.__file__).parent, f"{LIBRARY}/evolve")
        for distribution in self.needs.distributions.values():
            if distribution.is_local:
                self._add_distribution(distribution)
        for package in settings.extra_packages:
            self._add_extra(package)

    def stage(self, folder: Path) -> None:
        """Fill `folder` with what `TOP` will hold in the image.

        Links and empty folders go in the manifest, since Modal's client follows links and leaves out empty folders.
        """
        plan = {
            "root": to_image_path(self._snapshot.root),
            "project": PROJECT,
            "home": HOME,
            "library": LIBRARY,
            "outside": OUTSIDE,
            "folders": sorted(self._folders),
            "links": self._links,
            "site_paths": (*self.site_paths, LIBRARY),
            "import_paths": self.import_paths,
            "setup": self._setup,
        }
        texts = {**self._texts, MANIFEST: json.dumps(plan, sort_keys=True)}
        for place, content in (self.files | texts).items():
            staged = folder / place.removeprefix(f"{TOP}/")
            staged.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                staged.write_text(content, encoding="utf-8")
            else:
                staged.symlink_to(content)

    def _add_snapshot(self) -> None:
        snapshot = self._snapshot
        for path, entry in walk_shareable(snapshot.folder):
            if path in snapshot.linked:
                self.files[f"{PROJECT}/{path}"] = snapshot.root / path
            else:
                self._add_entry(entry, f"{PROJECT}/{path}")

    def _add_granted(self, granted: Path) -> None:
        """Add a path that evaluated code may read.

        A secret is uploaded only if it is named directly, and never as part of its folder.
        """
        root = self._snapshot.root
        if granted.is_relative_to(root):
            if granted.is_symlink() and granted.parent.resolve() == granted.parent:
                self._links.setdefault(self._locate_in_image(granted), to_image_path(granted.resolve()))
            granted = granted.resolve()
        if granted.is_file():
            self.files.setdefault(self._locate_in_image(granted), granted)
        elif granted.is_dir() and granted != root:
            self._folders.add(self._locate_in_image(granted))
            for path, entry in walk_shareable(granted):
                if granted.is_relative_to(root) or not (granted / path).is_relative_to(root):
                    self._add_entry(entry, self._locate_in_image(granted / path))
        if granted.exists() and granted.resolve() != granted:
            self._add_granted(granted.resolve())  # The snapshot's links lead to real paths.

    def _locate_in_image(self, path: Path) -> str:
        """Return the path in the image to which a local file is uploaded."""
        if path.is_relative_to(self._snapshot.root):
            return f"{PROJECT}/{path.relative_to(self._snapshot.root).as_posix()}"
        return OUTSIDE + to_image_path(path)

    def _add_files(self, source: Path, place: str) -> None:
        """Add a file, or all the files under a folder, at `place`."""
        if source.is_file():
            self.files[place] = source
            return
        for path, entry in walk_shareable(source):
            if entry.is_file():
                self.files[f"{place}/{path}"] = Path(entry)

    def _add_entry(self, entry: os.DirEntry[str], place: str) -> None:
        if place in self.files or place in self._links:
            return
        if entry.is_symlink():
            target = Path(os.readlink(entry))
            self._links[place] = to_image_path(target) if target.is_absolute() else target.as_posix()
        elif entry.is_dir():
            self._folders.add(place)
        else:
            self.files[place] = Path(entry)

    def _add_distribution(self, distribution: InstalledDistribution) -> None:
        """Add a distribution that no index has. For an editable install, add only its metadata."""
        if distribution.editable_folder:
            folder = f"{LIBRARY}/{distribution.name.replace('-', '_')}-{distribution.version}.dist-info"
            self._texts[f"{folder}/METADATA"] = distribution.read("METADATA") or distribution.read("PKG-INFO")
            self._texts[f"{folder}/entry_points.txt"] = distribution.read("entry_points.txt")
            return
        for file in distribution.files:
            if not file.endswith(_ABOUT_THIS_MACHINE) and (distribution.site / file).is_file():
                self.files[f"{LIBRARY}/{file}"] = distribution.site / file

    def _add_extra(self, package: str) -> None:
        """Add one of `extra_packages`, uploading it if it is a local path."""
        path = self._snapshot.root / os.path.expanduser(package)
        if not ((package.startswith(".") or "/" in package or package.endswith(".whl")) and os.path.exists(path)):
            self.extra_packages.append(package)
            return
        path = path.resolve()
        self.extra_paths.append(f"{INSTALLABLE}/{len(self.extra_paths)}/{path.name}")
        if path.is_dir() and path.is_relative_to(self._snapshot.root):  # `exclude` holds for it too.
            copy = self._snapshot.folder / path.relative_to(self._snapshot.root)
            path = copy if copy.exists() else path
        self._add_files(path, self.extra_paths[-1])
