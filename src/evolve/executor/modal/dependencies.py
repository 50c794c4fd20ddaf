"""Works out which packages the image needs, from what the project imports."""

import ast
import csv
import json
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from evolve.source.imports import imported_modules
from evolve.source.project import Project
from evolve.source.snapshot import walk_shareable

_IMPORTERS = ("import_module", "__import__", "importorskip")
_RUN_AS_MODULE = re.compile(r"""(?:^|[\s'"])-m['",\s]+([A-Za-z_][\w.]*)""")

_IMAGE_MARKERS = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}

EVOLVE = "evolve-sdk"


def find_imports(file: Path) -> set[str]:
    """Return the absolute, dotted names that a file imports anywhere, without the standard library."""
    try:
        content = file.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(content)
    except (OSError, SyntaxError, ValueError, RecursionError):  # Whether it matters is for the original's run to show.
        return set()
    names = {*_walk_imports(tree), *find_run_modules(content.decode(errors="replace"))}
    if file.name.startswith("test_") or file.name.endswith("_test.py"):
        names.add("pytest")
    tops = {name: name.partition(".")[0] for name in names}
    return {name for name, top in tops.items() if top.isidentifier() and top not in sys.stdlib_module_names}


def find_run_modules(text: str) -> list[str]:
    """Return the module names that follow `-m` in a command line or in a list of arguments."""
    return _RUN_AS_MODULE.findall(text)


def _walk_imports(tree: ast.AST) -> Iterator[str]:
    """Yield the names in import statements, and in calls such as `import_module("name")`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from imported_modules(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _IMPORTERS:
            yield from (str(first.value) for first in node.args[:1] if isinstance(first, ast.Constant))


class InstalledDistribution:
    """A distribution that is installed in the user's environment."""

    def __init__(self, distribution: metadata.Distribution) -> None:
        self._distribution = distribution
        self.name: str = canonicalize_name(distribution.name or "")
        self.site = Path(str(distribution.locate_file("")))

    @property
    def version(self) -> str:
        """The installed version."""
        return self._distribution.version

    @cached_property
    def files(self) -> list[str]:
        """Its files, relative to `site`, without scripts and bytecode."""
        rows = csv.reader(self.read("RECORD").splitlines())
        return [row[0] for row in rows if row and not row[0].startswith(("..", "/")) and "__pycache__" not in row[0]]

    @cached_property
    def modules(self) -> set[str]:
        """Its dotted names to a depth of three, which tells the parts of a namespace package apart."""
        found = set(self.read("top_level.txt").split())
        for file in self.files:
            if file.endswith((".py", ".so", ".pyd")):
                parts = [part.partition(".")[0] for part in file.split("/")[:3]]
                found.update(".".join(parts[: depth + 1]) for depth in range(len(parts)))
        return found

    @cached_property
    def editable_folder(self) -> Path | None:
        """The source folder of an editable install, or `None` for any other."""
        if self._origin.get("dir_info", {}).get("editable"):
            return Path(url2pathname(urlsplit(self._origin["url"]).path)).resolve()
        is_developed = self.read("SOURCES.txt") and self.site.name not in ("site-packages", "dist-packages")
        return self.site.resolve() if is_developed else None

    @property
    def is_local(self) -> bool:
        """Whether it was installed from this machine. An index may have a different package under its name."""
        return self.editable_folder is not None or self._origin.get("url", "").startswith("file:")

    @property
    def requirement(self) -> str:
        """The requirement that installs it elsewhere, without a local version such as `+cpu`.

        Public indexes do not accept local versions.
        """
        if not (url := self._origin.get("url")):
            return f"{self.name}=={self.version.partition('+')[0]}"
        if control := self._origin.get("vcs_info"):
            url = f"{control['vcs']}+{url}@{control['commit_id']}"
        folder = self._origin.get("subdirectory")
        return f"{self.name} @ {url}" + (f"#subdirectory={folder}" if folder else "")

    def list_requirements(self, extras: Collection[str]) -> Iterator[Requirement]:
        """Yield what it requires in the image when it is installed with these extras."""
        for line in self._distribution.requires or ():
            try:
                needed = Requirement(line)
            except InvalidRequirement:  # The installer judges these for itself.
                continue
            if not needed.marker or any(needed.marker.evaluate({**_IMAGE_MARKERS, "extra": each}) for each in extras):
                yield needed

    def read(self, name: str) -> str:
        """Return the text of one of its metadata files, or an empty string."""
        return self._distribution.read_text(name) or ""

    @cached_property
    def _origin(self) -> dict[str, Any]:
        """The record of the URL that it was installed from. It is empty for an install from an index."""
        # Conda's packages name the folder in which they were built.
        recorded = self.read("INSTALLER").strip() != "conda" and self.read("direct_url.json")
        return dict(json.loads(recorded or "{}"))


def find_installed() -> dict[str, InstalledDistribution]:
    """Return the installed distributions by canonical name.

    Of two with one name, the first wins, as it does in Python.
    """
    found: dict[str, InstalledDistribution] = {}
    for each in map(InstalledDistribution, metadata.distributions()):
        found.setdefault(each.name, each)
    return found


class Dependencies:
    """The distributions and source folders that a project and its `setup` commands import."""

    def __init__(self, project: Project, commands: Iterable[str] = ()) -> None:
        self.distributions: dict[str, InstalledDistribution] = {}
        """Those that are imported, and all that they need in turn."""
        self.sources: set[Path] = set()
        """The modules and packages that are imported from editable installs and from `PYTHONPATH`."""
        self.site_paths: list[Path] = []
        """The folders that editable installs add to the import path."""
        self._project = project
        self._installed = find_installed()
        self._editable = {each: folder for each in self._installed.values() if (folder := each.editable_folder)}
        self._sites = {each.site.resolve() for each in self._installed.values() if each.files}
        self._seen: set[str] = set()
        self._followed: set[tuple[str, str]] = set()
        snapshot = project.snapshot
        for each, folder in self._editable.items():
            if folder.is_relative_to(snapshot.root):
                self._add_distribution(each)
        for path in snapshot.hashes:
            if path.endswith(".py"):
                self._scan(snapshot.folder / path)
        for command in commands:
            for name in find_run_modules(command):
                self._add_import(name)

    def _scan(self, file: Path) -> None:
        """Add what a file of the project imports, except the modules beside it or beside the script."""
        script = self._project.snapshot.folder / self._project.command.script
        nearby = [folder for folder in (script.parent, file.parent) if not (folder / "__init__.py").exists()]
        for name in sorted(find_imports(file)):
            top = name.partition(".")[0]
            if not any((folder / own).exists() for folder in nearby for own in (f"{top}.py", f"{top}/__init__.py")):
                self._add_import(name)

    def _add_import(self, name: str) -> None:
        """Add the source folder or the distributions that provide a module."""
        top = name.partition(".")[0]
        if name in self._seen or top == "evolve":
            return
        self._seen.add(name)
        if (spec := PathFinder.find_spec(top, list(self._project.command.import_paths))) is not None:
            for place in _find_locations(spec):
                self._add_source(place)
            if spec.origin:
                return
        self._add_editable(top)
        parts = name.split(".")
        for depth in (3, 2, 1):
            providers = [each for each in self._installed.values() if ".".join(parts[:depth]) in each.modules]
            # `from google import a` names the bare namespace too, which is no reason to take all its parts.
            if len(providers) > 1 and not any(f"{'/'.join(parts[:depth])}/__init__.py" in p.files for p in providers):
                providers = [each for each in providers if any(file.startswith(f"{top}.") for file in each.files)]
            for each in providers:
                self._add_distribution(each)
            if providers:
                return

    def _add_editable(self, top: str) -> None:
        """Add the editable install that provides a top-level module, if there is one."""
        with suppress(ImportError, ValueError):
            for place in _find_locations(find_spec(top)):
                # An environment is often inside the folder of an editable install.
                if place.parent in self._sites:
                    continue
                owners = {folder: each for each, folder in self._editable.items() if place.is_relative_to(folder)}
                if owners and (owner := owners[max(owners)]).name != EVOLVE:
                    if place.parent not in self.site_paths:
                        self.site_paths.append(place.parent)
                    self._add_source(place)
                    self._add_distribution(owner)

    def _add_source(self, place: Path) -> None:
        """Add a module or package from outside the project, and all that it imports."""
        if place not in self.sources and not place.is_relative_to(self._project.snapshot.root):
            self.sources.add(place)
            for file in [Path(entry) for _, entry in walk_shareable(place)] if place.is_dir() else [place]:
                for name in sorted(find_imports(file)) if file.suffix == ".py" else ():
                    self._add_import(name)

    def _add_distribution(self, distribution: InstalledDistribution, extras: Collection[str] = ()) -> None:
        """Add a distribution, and all that it requires."""
        new = [extra for extra in ("", *extras) if (distribution.name, extra) not in self._followed]
        if not new or distribution.name == EVOLVE:
            return
        self._followed.update((distribution.name, extra) for extra in new)
        self.distributions[distribution.name] = distribution
        if distribution.editable_folder:
            for top in sorted({distribution.name.replace("-", "_"), *distribution.read("top_level.txt").split()}):
                self._add_editable(top)
        for needed in distribution.list_requirements(new):
            if found := self._installed.get(canonicalize_name(needed.name)):
                self._add_distribution(found, needed.extras)


def _find_locations(spec: ModuleSpec | None) -> list[Path]:
    """Return the file of a module, or the folders of a package."""
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return [Path(place).resolve() for place in places if Path(place).exists()]
