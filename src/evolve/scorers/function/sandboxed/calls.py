"""Calls one version of the targets, with the files that each call was recorded with."""

import base64
import gc
import gzip
import hashlib
import inspect
import io
import os
import pickle
import shutil
import tempfile
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import CoroutineType, FunctionType, ModuleType
from typing import Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import Case, Origin, ScoringRequest
from evolve.scorers.function.sandboxed.packing import RECORDED, Files, KeptPath, files_at, pack

_MODIFIED = 1_700_000_000
_SHOWN_BYTES = 80


def restore(files: Files) -> None:
    folder = Path(tempfile.gettempdir(), RECORDED)
    for name, content in files.items():
        if content is None:
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir(parents=True)
        else:
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    for name in files:
        os.utime(folder / name, (_MODIFIED, _MODIFIED))


def changes_to(files: Files) -> str:
    """Since they were restored, however they were made."""
    folder, now = Path(tempfile.gettempdir(), RECORDED), Files()
    for name in (name for name in files if "/" not in name):
        now |= files_at(folder / name, name)
    changed = (name for name in now if name not in files or now[name] != files[name])
    said = [f"{name} holds {content_of(folder / name)}" for name in changed]
    return ", ".join([*said, *(f"{name} is gone" for name in files if name not in now)])


def content_of(file: Path) -> str:
    """In brief. A compressed file holds the time, and a database its history, so what counts is read out of them."""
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


MOST_ITEMS = 5000
"""Of an iterator, which may be endless."""

_MOST_DECORATORS = 5

Call = tuple[tuple[Any, ...], dict[str, Any]]


class LoadedCode:
    """The original, or the candidate, as it stands in this process."""

    def __init__(self, order: ScoringRequest, modules: Mapping[str, ModuleType], is_original: bool) -> None:
        self.order = order
        self.modules = modules
        self.is_original = is_original
        self.root = os.getcwd() + os.sep
        self.functions = [_function(modules[subject.path], subject.name) for subject in order.subjects]
        nodes = [outline.functions(order.original(subject.path))[subject.name] for subject in order.subjects]
        self.parameters = [[each.arg for each in (*node.args.posonlyargs, *node.args.args)] for node in nodes]
        self.variables = [
            sorted(outline.names_in(node) & vars(modules[subject.path]).keys() - set(parameters))
            for subject, node, parameters in zip(order.subjects, nodes, self.parameters, strict=True)
        ]
        """The names of its module that each original uses."""
        self._varied: Case | None = None
        for variables in order.baseline.variables:
            self.fill(variables)
        for subject, depth in enumerate(order.baseline.bypassed):
            self.bypass(subject, depth)

    def fill(self, variables: Case) -> None:
        """A collection is filled in place, since other modules may hold it."""
        space = vars(self.modules[self.order.subjects[variables.subject].path])
        for name, value in thaw(variables, restores=False)[1].items():
            if isinstance(known := space.get(name), list) and type(known) is type(value):
                known[:] = value
            elif isinstance(known, dict | set) and type(known) is type(value):
                known.clear()
                known.update(value)
            else:
                space[name] = value

    def vary(self, case: Case) -> None:
        """Fills the case's own variables, or the usual ones again, and puts back the files that they lead to."""
        if files := self.shared_files:
            restore(files)
        if case.variables != self._varied:
            for variables in filter(None, (*self.order.baseline.variables, case.variables)):
                self.fill(variables)
            self._varied = case.variables

    def bypass(self, subject: int, decorators: int) -> None:
        name = self.order.subjects[subject].name.partition("#")[0].rpartition(".")[2]
        if layers := _layers(self.functions[subject], name):
            self.functions[subject] = layers[min(decorators, len(layers) - 1)]

    @cached_property
    def shared_files(self) -> Files:
        """Those of the variables. The two sides import at once, so none is restored then."""
        return {name: each for case in self.order.baseline.variables for name, each in files_of(case).items()}

    def owner(self, subject: int) -> Any:
        """The class or the module that holds a target."""
        where = self.order.subjects[subject]
        return _owner(self.modules[where.path], where.name)

    def source(self, path: str) -> bytes:
        with open(os.path.join(self.root, path), "rb") as file:
            return self.order.original(path) if self.is_original else file.read()

    def is_own(self, file: object) -> bool:
        return is_own(file, self.root)

    def freeze(self, subject: int, call: Call, origin: Origin) -> Case:
        module = self.modules[self.order.subjects[subject].path]
        return frozen(subject, pack(call, vars(module), module.__name__), origin)


def is_own(file: object, root: str) -> bool:
    """Whether it is a file of the project at `root`, which ends with a separator. An environment may lie there too."""
    return isinstance(file, str) and file.startswith(root) and "site-packages" not in file


def frozen(subject: int, packed: bytes, origin: Origin) -> Case:
    return Case(subject=subject, frozen=base64.b64encode(packed).decode(), origin=origin)


def pickled(case: Case) -> bytes:
    return zlib.decompress(base64.b64decode(case.frozen))


def files_of(case: Case) -> Files:
    files: Files = pickle.loads(pickled(case))
    return files


def with_files(case: Case, files: Files) -> Case:
    known = pickle.load(stream := io.BytesIO(pickled(case)))
    packed = zlib.compress(pickle.dumps(known | files) + stream.read(), 1)
    return replace(case, frozen=base64.b64encode(packed).decode())


def thaw(case: Case, *, to_vary: bool = False, restores: bool = True) -> Call:
    """A fresh copy each time, with its files as they were."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, id: tuple[bool, str]) -> object:
            kept = KeptPath(str if id[0] else Path, id[1])
            return kept if to_vary else kept.kind(os.fspath(kept))

    files = pickle.load(stream := io.BytesIO(pickled(case)))
    if files and restores:
        restore(files)
    call: Call = Unpickler(stream).load()
    return call


def settled(value: Any) -> Any:
    """The value of a coroutine or of a `@contextmanager`, or an asynchronous iterator's items as a plain iterator."""
    if type(value).__name__ == "_GeneratorContextManager":
        with value as given:
            return given
    if isinstance(value, CoroutineType):
        return _loop().run_until_complete(value)
    return _items(value) if isinstance(value, AsyncIterator) else value


def _items(pending: AsyncIterator[Any]) -> Iterator[Any]:
    try:
        while True:
            yield _loop().run_until_complete(pending.__anext__())
    except StopAsyncIteration:
        return


_loops: dict[int, Any] = {}


def _loop() -> Any:
    if os.getpid() not in _loops:
        import asyncio

        _loops[os.getpid()] = asyncio.new_event_loop()
    return _loops[os.getpid()]


def _layers(wrapper: Any, name: str, depth: int = _MOST_DECORATORS) -> list[Callable[..., Any]]:
    """From a decorator's result to the function of that name within it. Empty if it holds none."""
    if isinstance(wrapper, FunctionType) and wrapper.__code__.co_name == name:
        return [wrapper]
    cells = (each for cell in getattr(wrapper, "__closure__", None) or () for each in gc.get_referents(cell))
    held = (*getattr(wrapper, "__dict__", {}).values(), *cells) if depth and not isinstance(wrapper, type) else ()
    return next(
        ([wrapper, *inner] for each in held if callable(each) and (inner := _layers(each, name, depth - 1))), []
    )


def _owner(module: ModuleType, name: str) -> Any:
    owner = module
    for part in name.split(".")[:-1]:
        owner = getattr(owner, part)
    return owner


def _function(module: ModuleType, name: str) -> Callable[..., Any]:
    """What takes the arguments that the body sees, `self` and `cls` among them."""
    owner, (last, later, _) = _owner(module, name), name.rpartition(".")[2].partition("#")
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
