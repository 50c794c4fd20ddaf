"""Finds the functions that an optimize request names."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from evolve.errors import InvalidConfigError
from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import FOLDER, FunctionTarget
from evolve.source.capture import require_visible
from evolve.source.document import Document, is_python
from evolve.source.names import Function
from evolve.source.snapshot import Snapshot
from evolve.source.target_file import find_definition, index_definitions, parse_document, resolve_numbered_name

_NOT_WORTH_EVOLVING = ("conftest.py", "setup.py", "noxfile.py")
_BENCHMARK = re.compile(r"(^|/)(asv_)?bench(es|marks?)?(/|(_[^/]*)?\.py$)")


def is_test_file(path: str) -> bool:
    """Return whether pytest would take the file for a test file by its name."""
    name = PurePosixPath(path).name
    return name.endswith(".py") and (name.startswith("test_") or name.endswith("_test.py"))


def is_benchmark_file(path: str) -> bool:
    """Return whether the file is named as a benchmark, or is in a folder of benchmarks."""
    return _BENCHMARK.search(path) is not None


def label_of(target: FunctionTarget, targets: Sequence[FunctionTarget]) -> str:
    """Return `path::name` as a user would write it: without a number, unless another of `targets` has that name."""
    name = target.name.partition("#")[0]
    is_shared = any(
        each != target and (each.path, each.name.partition("#")[0]) == (target.path, name) for each in targets
    )
    return f"{target.path}::{target.name if is_shared else name}"


def holds_tests(snapshot: Snapshot, path: str) -> bool:
    """Return whether the file defines a test."""
    return any(_is_test(name) for name in _read_definitions(snapshot, path))


def find_targets(snapshot: Snapshot, specs: Sequence[str]) -> list[FunctionTarget]:
    """Return the functions that the specs name. Raises `InvalidConfigError` if there are none.

    A class means its methods, a file or a folder means its functions, and no spec means the whole project.
    """
    found = [target for spec in specs or ["."] for target in _find_in_path(snapshot, *spec.partition("::")[::2])]
    if not found:
        raise InvalidConfigError(f"There is no function to improve in {', '.join(specs) or snapshot.root}.")
    return list(dict.fromkeys(found))


def locate_module(snapshot: Snapshot, path: str) -> tuple[str, str]:
    """Return the name that a file would be imported by, and the folder that it would be imported from."""
    file = PurePosixPath(path)
    folder = next((each for each in file.parents if str(each / "__init__.py") not in snapshot.hashes), file.parents[-1])
    if folder.parts[:1] == ("src",):
        folder = PurePosixPath("src")
    elif folder == file.parent and _imports_relatively(snapshot, path):  # A package without `__init__.py`.
        folder = file.parents[-1]
    return ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"), str(folder)


def _imports_relatively(snapshot: Snapshot, path: str) -> bool:
    return any(isinstance(node, ast.ImportFrom) and node.level for node in outline.parse(snapshot.read(path)).body)


def _find_in_path(snapshot: Snapshot, path: str, name: str) -> Iterator[FunctionTarget]:
    """Yield the functions that `path::name` means. `name` may be empty."""
    if not name and snapshot.copy.has(path) and (snapshot.root / path).is_dir():
        yield from _find_in_folder(snapshot, path)
        return
    require_visible(snapshot, path, "The target")
    if not is_python(path):
        raise InvalidConfigError(
            f"{path} is not a Python file. For other code, write a scorer and list it in `targets`."
        )
    found, name = _read_definitions(snapshot, path), name.replace("::", ".").removesuffix("()")
    usable = [each for each in found if _can_be_called(found, each)]
    name = resolve_numbered_name({each: found[each] for each in usable}, name)
    node = find_definition(path, found, name) if name else None
    if node is None or isinstance(node, ast.ClassDef):
        prefix = f"{name}." if name else ""
        yield from (
            FunctionTarget(path=path, name=each)
            for each in usable
            if each.startswith(prefix) and not _is_test_code(found, each)
        )
    elif name in usable:
        yield FunctionTarget(path=path, name=name)
    else:
        what = "is defined inside a function, or has no body" if isinstance(node, Function) else "is a constant"
        raise InvalidConfigError(f"{path}::{name} {what}. Name a function or a method that can be called from outside.")


def _find_in_folder(snapshot: Snapshot, folder: str) -> Iterator[FunctionTarget]:
    for path in map(PurePosixPath, sorted(snapshot.hashes)):
        is_excluded = {"tests", "test", FOLDER} & set(path.parts) or path.name in _NOT_WORTH_EVOLVING
        if path.suffix == ".py" and path.is_relative_to(folder) and not is_excluded and not is_test_file(path.name):
            try:
                yield from list(_find_in_path(snapshot, str(path), ""))
            except InvalidConfigError:  # A file that Python cannot read is not where the time goes.
                continue


def _read_definitions(snapshot: Snapshot, path: str) -> dict[str, ast.stmt]:
    return index_definitions(parse_document(Document(path, snapshot.read(path))))


def _can_be_called(found: dict[str, ast.stmt], name: str) -> bool:
    """Return whether the name is a function that has a real body and is not nested in another function."""
    node, parts = found[name], name.split(".")
    owners = (found.get(".".join(parts[:depth])) for depth in range(1, len(parts)))
    if not isinstance(node, Function) or not all(isinstance(owner, ast.ClassDef) for owner in owners):
        return False
    return not all(
        isinstance(each, ast.Pass)
        or (isinstance(getattr(each, "value", None), ast.Constant) and isinstance(each, ast.Expr))
        for each in node.body
    )


def _is_test(name: str) -> bool:
    return name.rpartition(".")[2].startswith("test_") or re.search(r"\.test[A-Z]", name) is not None


def _is_test_code(found: dict[str, ast.stmt], name: str) -> bool:
    """Return whether the function is a test, a fixture or a helper of tests.

    These are never targets, since a candidate could change them to pass without fixing anything.
    """
    tests, node, top = [each for each in found if _is_test(each)], found[name], name.partition(".")[0]
    bases = " ".join(map(ast.unparse, getattr(found.get(top), "bases", ())))
    if name in tests or "TestCase" in bases or any(each.startswith(f"{top}.") for each in tests):
        return True
    is_fixture = any("fixture" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))
    only_asserts = any(isinstance(each, ast.Assert) for each in ast.walk(node)) and not any(
        isinstance(each, ast.Return | ast.Yield) and each.value for each in ast.walk(node)
    )
    return bool(tests) and (is_fixture or only_asserts or name.lower().startswith(("setup", "teardown")))
