"""Holds one loaded version of the targets, and unpacks the calls and files that it is run with."""

import base64
import copy
import gc
import gzip
import hashlib
import importlib
import inspect
import io
import os
import pickle
import shutil
import sys
import tempfile
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from types import CoroutineType, FunctionType, ModuleType
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.constants import pin_constant
from evolve.scorers.function.sandboxed.live_objects import LiveArgument, get_live_argument
from evolve.scorers.function.sandboxed.messages import Case, Origin, ScoringRequest
from evolve.scorers.function.sandboxed.packing import RECORDED, Files, KeptPath, pack, read_files
from evolve.scorers.function.sandboxed.stand_ins import open_stream

_MODIFICATION_TIME = 1_700_000_000
_SHOWN_BYTES = 80
_MAX_DECORATORS = 5
MAX_ITERATOR_ITEMS = 5000
"""How many items are taken from an iterator, which may be endless."""

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of a call."""

_loops: dict[int, Any] = {}


class LoadedCode:
    """The original or the candidate, as imported into this process."""

    def __init__(self, request: ScoringRequest, modules: Mapping[str, ModuleType], is_original: bool) -> None:
        self.request = request
        self.modules = modules
        self.is_original = is_original
        self.root = os.getcwd() + os.sep
        self.functions = [_find_function(modules[target.path], target.name) for target in request.targets]
        nodes = [
            outline.find_functions(request.original_source(target.path))[target.name] for target in request.targets
        ]
        self.parameters = [[each.arg for each in (*node.args.posonlyargs, *node.args.args)] for node in nodes]
        self.variables = [
            sorted(outline.find_names(node) & vars(modules[target.path]).keys() - set(parameters))
            for target, node, parameters in zip(request.targets, nodes, self.parameters, strict=True)
        ]
        """For each target, the module-level names that the original uses."""
        self._varied: Case | None = None
        self._usual: list[tuple[dict[str, Any], str, Any]] = []
        """The namespace, name and earlier value of each variable that the latest case has varied."""
        for variables in request.baseline.variables:
            self.set_variables(variables)
        for target, depth in enumerate(request.baseline.bypassed):
            self.bypass_decorators(target, depth)

    def set_variables(self, variables: Case) -> None:
        """Set module variables to their recorded values."""
        for name, value in unpack_call(variables, restore_files=False)[1].items():
            _assign(*self.locate_variable(variables.target_index, name), value)

    def locate_variable(self, target_index: int, name: str) -> tuple[dict[str, Any], str]:
        """Return the namespace and key of a variable. It is of the target's module, or is named `module:name`."""
        module, _, key = name.rpartition(":")
        own = self.modules[self.request.targets[target_index].path]
        return vars(importlib.import_module(module) if module else own), key

    def prepare_case(self, case: Case) -> None:
        """Set the module variables for a case, and restore the files that they refer to."""
        if files := self.shared_files:
            restore_recorded_files(files)
        if case.variables != self._varied:
            while self._usual:
                _assign(*self._usual.pop())
            for variables in self.request.baseline.variables:
                self.set_variables(variables)
            for name, value in unpack_call(case.variables, restore_files=False)[1].items() if case.variables else ():
                namespace, key = self.locate_variable(case.target_index, name)
                known = namespace.get(key)
                self._usual.append((namespace, key, copy.copy(known) if type(known) in (list, dict, set) else known))
                _assign(namespace, key, value)
            self._varied = case.variables

    def bypass_decorators(self, target_index: int, decorators: int) -> None:
        """Make later calls to a target skip this many of its outer decorators."""
        layers = self._list_layers(target_index)
        self.functions[target_index] = layers[min(decorators, len(layers) - 1)]

    def find_body(self, target_index: int) -> Any:
        """Return a target's own function, inside all its decorators."""
        return self._list_layers(target_index)[-1]

    def _list_layers(self, target_index: int) -> list[Callable[..., Any]]:
        name = self.request.targets[target_index].name.partition("#")[0].rpartition(".")[2]
        return _unwrap(self.functions[target_index], name) or [self.functions[target_index]]

    @cached_property
    def shared_files(self) -> Files:
        """The files that the baseline's module variables refer to.

        They are not restored during the import, because the original and the candidate are imported at the same time.
        """
        return {name: each for case in self.request.baseline.variables for name, each in files_of(case).items()}

    def owner_of(self, target_index: int) -> Any:
        """Return the class or the module that holds a target."""
        target = self.request.targets[target_index]
        return _find_owner(self.modules[target.path], target.name)

    def read_source(self, path: str) -> bytes:
        """Return this version's content of a target's file."""
        with open(os.path.join(self.root, path), "rb") as file:
            return self.request.original_source(path) if self.is_original else file.read()

    def is_project_file(self, file: object) -> bool:
        """Return whether the path names a source file of the project."""
        return is_project_file(file, self.root)

    def list_project_namespaces(self) -> list[dict[str, Any]]:
        """List the globals of the project's modules that are imported."""
        namespaces = (getattr(module, "__dict__", {}) for module in sys.modules.copy().values())
        own = (each for each in namespaces if self.is_project_file(each.get("__file__")))
        return [each for each in own if each["__name__"].partition(".")[0] not in ("__main__", "evolve")]

    def pack_case(self, target_index: int, call: Call, origin: Origin) -> Case:
        """Return a case that holds the arguments of this call."""
        module = self.modules[self.request.targets[target_index].path]
        return make_case(target_index, pack(call, vars(module), module.__name__), origin)


def _assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Set a variable. A collection is updated in place, since other modules may refer to it."""
    if (known := namespace.get(name)) is value:
        return
    if isinstance(known, list) and type(known) is type(value):
        known[:] = value
    elif isinstance(known, dict | set) and type(known) is type(value):
        known.clear()
        known.update(value)
    else:
        namespace[name] = value


def restore_recorded_files(files: Files) -> None:
    """Write recorded files back to their temporary folder, with a fixed modification time."""
    folder = Path(tempfile.gettempdir(), RECORDED)
    for name, content in files.items():
        if content is None:
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir(parents=True)
        else:
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    for name in files:
        os.utime(folder / name, (_MODIFICATION_TIME, _MODIFICATION_TIME))


def reread_recorded_files(files: Files) -> Files:
    """Return what the recorded files and folders hold now."""
    folder, now = Path(tempfile.gettempdir(), RECORDED), Files()
    for name in (name for name in files if "/" not in name):
        now |= read_files(folder / name, name)
    return now


def describe_file_changes(files: Files) -> str:
    """Describe how the files have changed since they were restored, whatever changed them."""
    folder, now = Path(tempfile.gettempdir(), RECORDED), reread_recorded_files(files)
    changed = (name for name in now if name not in files or now[name] != files[name])
    changes = [f"{name} holds {describe_content(folder / name)}" for name in changed]
    return ", ".join([*changes, *(f"{name} is gone" for name in files if name not in now)])


def describe_content(file: Path) -> str:
    """Describe a file's content briefly.

    A gzip file is decompressed and an SQLite database is dumped first, since their bytes also depend on when and how
    they were written.
    """
    if file.is_dir():
        return "a folder"
    content = file.read_bytes()
    with suppress(Exception):
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        elif content.startswith(b"SQLite format 3\0"):
            import sqlite3

            with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as database:
                content = "\n".join(database.iterdump()).encode()
    if len(content) <= _SHOWN_BYTES:
        return repr(content)
    return f"{len(content)} bytes ({hashlib.sha256(content).hexdigest()[:8]})"


def is_project_file(file: object, root: str) -> bool:
    """Return whether the path names a source file of the project, and not of a virtual environment inside it.

    `root` must end with a separator.
    """
    return isinstance(file, str) and file.startswith(root) and "site-packages" not in file


def make_case(target_index: int, packed: bytes, origin: Origin) -> Case:
    """Return a case for a call that `pack` has turned into bytes."""
    return Case(target_index=target_index, packed=base64.b64encode(packed).decode(), origin=origin)


def decompress_case(case: Case) -> bytes:
    """Return the bytes of the case's two pickles: its files, followed by its arguments."""
    return zlib.decompress(base64.b64decode(case.packed))


def has_mocks(case: Case) -> bool:
    """Return whether the case holds the stand-in for a mock."""
    return b"MockStandIn" in decompress_case(case)


def files_of(case: Case) -> Files:
    """Return the files that were recorded with a case."""
    files: Files = pickle.loads(decompress_case(case))
    return files


def with_files(case: Case, files: Files) -> Case:
    """Return a copy of the case in which these files are added or replaced."""
    known = pickle.load(stream := io.BytesIO(decompress_case(case)))
    packed = zlib.compress(pickle.dumps(known | files) + stream.read(), 1)
    return replace(case, packed=base64.b64encode(packed).decode())


def unpack_call(case: Case, *, keep_paths: bool = False, restore_files: bool = True) -> Call:
    """Return a fresh copy of the case's arguments, and by default restore its files.

    With `keep_paths`, each recorded path stays a `KeptPath`, each live object a `LiveArgument` and each constant
    pinned, so that input generation does not alter them.
    """
    streams: dict[int, list[Any]] = {}

    def resolve(name: str) -> Any:
        found = pin_constant(name) if keep_paths else resolve_name(name)
        return partial(open_stream, streams) if found is open_stream else found

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, id: tuple[bool, str]) -> object:
            kept = KeptPath(str if id[0] else Path, id[1])
            return kept if keep_paths else kept.kind(os.fspath(kept))

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if found is resolve_name:
                return resolve
            return LiveArgument if keep_paths and found is get_live_argument else found

    def load() -> Any:
        if (files := pickle.load(stream)) and restore_files:
            restore_recorded_files(files)
        return Unpickler(stream).load()

    stream = io.BytesIO(decompress_case(case))
    call: Call = load()
    for number, items in enumerate(load() if streams else ()):
        streams[number] += items
    return call


def resolve_result(value: Any) -> Any:
    """Await a coroutine, enter a `@contextmanager`, or make an asynchronous iterator synchronous.

    Any other value is returned unchanged.
    """
    if type(value).__name__ == "_GeneratorContextManager":
        with value as given:
            return given
    if isinstance(value, CoroutineType):
        return get_event_loop().run_until_complete(value)
    return _iterate_synchronously(value) if isinstance(value, AsyncIterator) else value


def _iterate_synchronously(pending: AsyncIterator[Any]) -> Iterator[Any]:
    try:
        while True:
            yield get_event_loop().run_until_complete(pending.__anext__())
    except StopAsyncIteration:
        return


def get_event_loop() -> Any:
    """Return this process's event loop. A forked child must not use its parent's."""
    if os.getpid() not in _loops:
        import asyncio

        _loops[os.getpid()] = asyncio.new_event_loop()
    return _loops[os.getpid()]


def _unwrap(wrapper: Any, name: str, depth: int = _MAX_DECORATORS) -> list[Callable[..., Any]]:
    """List the callables from a decorator's result down to the function of that name, or none if it is not there."""
    if isinstance(wrapper, FunctionType) and wrapper.__code__.co_name == name:
        return [wrapper]
    cells = (each for cell in getattr(wrapper, "__closure__", None) or () for each in gc.get_referents(cell))
    held = (*getattr(wrapper, "__dict__", {}).values(), *cells) if depth and not isinstance(wrapper, type) else ()
    return next(
        ([wrapper, *inner] for each in held if callable(each) and (inner := _unwrap(each, name, depth - 1))), []
    )


def _find_owner(module: ModuleType, name: str) -> Any:
    owner = module
    for part in name.split(".")[:-1]:
        owner = getattr(owner, part)
    return owner


def _find_function(module: ModuleType, name: str) -> Callable[..., Any]:
    """Return the target as a callable that takes every argument that its body sees, including `self` and `cls`."""
    owner, (last, later, _) = _find_owner(module, name), name.rpartition(".")[2].partition("#")
    if isinstance(owner, type) and last.startswith("__") and not last.endswith("__"):
        last = f"_{owner.__name__.lstrip('_')}{last}"
    found = inspect.getattr_static(owner, last)
    if isinstance(found, property):
        found = found.fset if later else found.fget
    elif isinstance(found, classmethod | staticmethod):
        found = found.__func__
    elif isinstance(found, cached_property):
        found = found.func
    function: Callable[..., Any] = found
    return function
