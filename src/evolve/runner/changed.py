"""Finds the functions that differ from a commit."""

import ast
from collections.abc import Sequence

from evolve.errors import InvalidConfigError
from evolve.runner.git import Repository
from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.messages import FunctionTarget
from evolve.source.snapshot import Snapshot


def select_changed(snapshot: Snapshot, targets: Sequence[FunctionTarget], name: str) -> list[FunctionTarget]:
    """Return the targets that the commit of this name lacks, or has with other code."""
    repository = Repository.find(snapshot.root, "--changed")
    if not (commit := repository.find_commit(name)):
        raise InvalidConfigError(
            f"--changed names {name}, which is no commit here. A shallow clone may have to fetch it first."
        )
    files, changed = repository.list_files(commit), set[FunctionTarget]()
    differing = set(repository.read_paths("diff-index", "--name-only", "-z", commit))
    for path in {target.path for target in targets}:
        known = repository.to_git_path(snapshot.root / path)
        if known in differing or known not in files:
            old = repository.run("cat-file", "blob", files[known][1]) if known in files else b""
            changed |= {FunctionTarget(path=path, name=each) for each in list_changed(old, snapshot.read(path))}
    return [target for target in targets if target in changed]


def list_changed(old: bytes, new: bytes) -> list[str]:
    """Return the names of the functions in a new source whose code the old one lacks.

    Comments, layout and docstrings do not count.
    """
    before = {(name.partition("#")[0], code) for name, code in _dump_functions(old).items()}
    return [name for name, code in _dump_functions(new).items() if (name.partition("#")[0], code) not in before]


def _dump_functions(source: bytes) -> dict[str, str]:
    try:
        functions = outline.find_functions(source)
    except (SyntaxError, ValueError):
        return {}
    return {
        name: "".join(map(ast.dump, (*node.decorator_list, node.args, *outline.body_of(node))))
        for name, node in functions.items()
    }
