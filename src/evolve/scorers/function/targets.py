"""Which code a commission names."""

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
from evolve.source.target_file import find_definition, numbered_definitions, numbered_name, parse_document

_NOT_WORTH_EVOLVING = ("conftest.py", "setup.py", "noxfile.py")


def is_test_file(path: str) -> bool:
    name = PurePosixPath(path).name
    return name.endswith(".py") and (name.startswith("test_") or name.endswith("_test.py"))


def holds_tests(snapshot: Snapshot, path: str) -> bool:
    return any(_is_test(name) for name in _definitions(snapshot, path))


def functions_named(snapshot: Snapshot, specs: Sequence[str]) -> list[FunctionTarget]:
    """A class stands for its methods, a file or a folder for its functions, and nothing for the whole project."""
    found = [subject for spec in specs or ["."] for subject in _functions(snapshot, *spec.partition("::")[::2])]
    if not found:
        raise InvalidConfigError(f"There is no function to improve in {', '.join(specs) or snapshot.root}.")
    return list(dict.fromkeys(found))


def module_name(snapshot: Snapshot, path: str) -> tuple[str, str]:
    """The name that a file would be imported by, and the folder that it would be imported from."""
    file = PurePosixPath(path)
    folder = next((each for each in file.parents if str(each / "__init__.py") not in snapshot.hashes), file.parents[-1])
    if folder.parts[:1] == ("src",):
        folder = PurePosixPath("src")
    elif folder == file.parent and _imports_relatively(snapshot, path):  # A package without `__init__.py`.
        folder = file.parents[-1]
    return ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"), str(folder)


def _imports_relatively(snapshot: Snapshot, path: str) -> bool:
    return any(isinstance(node, ast.ImportFrom) and node.level for node in outline.tree(snapshot.read(path)).body)


def _functions(snapshot: Snapshot, path: str, name: str) -> Iterator[FunctionTarget]:
    if not name and (snapshot.folder / path).is_dir():
        yield from _in_folder(snapshot, path)
        return
    require_visible(snapshot, path, "The target")
    if not is_python(path):
        raise InvalidConfigError(
            f"{path} is not a Python file. For other code, write a scorer and list it in `targets`."
        )
    found, name = _definitions(snapshot, path), name.replace("::", ".").removesuffix("()")
    usable = [each for each in found if _can_be_called(found, each)]
    name = numbered_name({each: found[each] for each in usable}, name)
    node = find_definition(path, found, name) if name else None
    if node is None or isinstance(node, ast.ClassDef):
        prefix = f"{name}." * bool(name)
        yield from (
            FunctionTarget(path=path, name=each)
            for each in usable
            if each.startswith(prefix) and not _serves_tests(found, each)
        )
    elif name in usable:
        yield FunctionTarget(path=path, name=name)
    else:
        what = "is defined inside a function, or has no body" if isinstance(node, Function) else "is a constant"
        raise InvalidConfigError(f"{path}::{name} {what}. Name a function or a method that can be called from outside.")


def _in_folder(snapshot: Snapshot, folder: str) -> Iterator[FunctionTarget]:
    for path in map(PurePosixPath, sorted(snapshot.hashes)):
        is_aside = {"tests", "test", FOLDER} & set(path.parts) or path.name in _NOT_WORTH_EVOLVING
        if path.suffix == ".py" and path.is_relative_to(folder) and not is_aside and not is_test_file(path.name):
            try:
                yield from list(_functions(snapshot, str(path), ""))
            except InvalidConfigError:  # A file that Python cannot read is not where the time goes.
                continue


def _definitions(snapshot: Snapshot, path: str) -> dict[str, ast.stmt]:
    return numbered_definitions(parse_document(Document(path, snapshot.read(path))))


def _can_be_called(found: dict[str, ast.stmt], name: str) -> bool:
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


def _serves_tests(found: dict[str, ast.stmt], name: str) -> bool:
    """A candidate that could change a test, a fixture or a helper with assertions could pass without mending."""
    tests, node, top = [each for each in found if _is_test(each)], found[name], name.partition(".")[0]
    bases = " ".join(map(ast.unparse, getattr(found.get(top), "bases", ())))
    if name in tests or "TestCase" in bases or any(each.startswith(f"{top}.") for each in tests):
        return True
    is_fixture = any("fixture" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))
    only_asserts = any(isinstance(each, ast.Assert) for each in ast.walk(node)) and not any(
        isinstance(each, ast.Return | ast.Yield) and each.value for each in ast.walk(node)
    )
    return bool(tests) and (is_fixture or only_asserts or name.lower().startswith(("setup", "teardown")))
