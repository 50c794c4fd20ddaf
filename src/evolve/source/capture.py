"""Finds the targets and the entry point in a snapshot. Every front end comes through here."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal

from evolve.errors import InvalidConfigError
from evolve.program import Target
from evolve.source.boundary import Boundary
from evolve.source.credentials import credentials_of
from evolve.source.document import Document
from evolve.source.imports import Module, Modules, imported_modules, read_under
from evolve.source.keywords import Decoration
from evolve.source.names import Function, free_names
from evolve.source.project import Command, Project, Sources
from evolve.source.scoring_code import find_scoring_code
from evolve.source.snapshot import Snapshot
from evolve.source.target_file import (
    TargetFile,
    find_blocks,
    find_definition,
    index_definitions,
    parse_document,
    resolve_numbered_name,
)

MAX_TARGET_BYTES = 1 << 20


def modules_of(snapshot: Snapshot, command: Command, *, unmasked: bool = False) -> Modules:
    """Return the modules of a snapshot. With `unmasked`, they are read from the user's own files."""
    root = snapshot.root
    inside = [
        Path(path).relative_to(root).as_posix() for path in command.import_paths if Path(path).is_relative_to(root)
    ]
    first = command.cwd if command.module else str(PurePosixPath(command.script).parent)
    read = partial(read_under, root) if unmasked else snapshot.read
    return Modules(read, snapshot.hashes, [first, *inside, ".", "src", command.cwd], snapshot.naming_evolve)


def find_entry_point(found: Sequence[Decoration], script: str, called: str | None = None) -> Decoration:
    """Return the script's entry point. `called` is its name, if the script has been seen to call it."""
    entry_points = [decoration for decoration in found if decoration.mark.kind == "main_entrypoint"]
    entry_points = [decoration for decoration in entry_points if called in (None, decoration.mark.node.name)]
    entry_points = [decoration for decoration in entry_points if decoration.path == script] or entry_points
    if not entry_points:
        raise InvalidConfigError(
            f"{script} has no entry point.\nPut @main_entrypoint on the function that returns the metrics."
        )
    if len(entry_points) > 1 and called is None:
        listed = ", ".join(f"{decoration.mark.name} ({decoration.place})" for decoration in entry_points)
        raise InvalidConfigError(
            f"{script} has several entry points: {listed}.\n"
            f"Keep one, or let the script choose by starting it with: python {script} --evolve"
        )
    return entry_points[-1]


def capture(
    snapshot: Snapshot,
    command: Command,
    found: Sequence[Decoration],
    entry_point: Decoration,
    *,
    listed: Sequence[str] = (),
    goal: str = "",
    shared: Sequence[str] = (),
    scorer_file: str = "",
    shows_scorer: bool = False,
) -> Project:
    """Build the project from a snapshot and the decorators that were `found` in it.

    `listed` is the `targets` setting, with paths relative to the project. `goal` is the default goal, and
    `shared` is the `share` setting. `scorer_file` holds the scorer's code, if the script only starts that, and
    `shows_scorer` says whether prompts show it.
    """
    modules = modules_of(snapshot, command)
    require_visible(snapshot, command.script, "The script")
    targets = {target.id: target for spec in listed for target in _make_listed_targets(snapshot, spec, goal)}
    for decoration in found:
        if decoration.mark.kind == "evolve":
            require_visible(snapshot, decoration.path, "The target's file")
            target = _make_decorated_target(modules.read(decoration.path), decoration, goal)
            targets[target.id] = target
    if not targets:
        raise InvalidConfigError(
            f"{command.script} has nothing to evolve.\n"
            'Put @evolve(goal="...") on a function, method or class, or list code in the `targets` setting. '
            f"It must be within the project, {snapshot.root} (the `mount_dir` setting)."
        )
    paths = sorted({target.path for target in targets.values()})
    reached = modules.find_reachable(command.script, [entry_point.path, scorer_file, *paths])
    snapshot.copy.copy_files([*paths, *(module.path for module in reached)])
    sources = Sources(
        (
            TargetFile(
                Document(path, snapshot.read(path)),
                [target for target in targets.values() if target.path == path],
                also_used=_find_star_importers_names(modules, reached, path),
            )
            for path in paths
        ),
        credentials=credentials_of(snapshot, [*paths, *(module.path for module in reached)]),
    )
    _validate_targets(sources, found)
    scoring = find_scoring_code(modules, sources, found, scorer_file if shows_scorer else "")
    for path, file in sources.files.items():
        file.off_limits = scoring.hidden_names.get(path, frozenset())
        file.off_limits_elsewhere = _qualify_names(scoring.hidden_names, path)
        file.scorers_data_elsewhere = _qualify_names(scoring.data, path)
    scorer = scorer_file or command.script
    sources.boundary = Boundary(modules, [module.path for module in reached], sources, scorer, shared)
    return Project(
        snapshot=snapshot,
        command=command,
        targets=sources.targets,
        entry_point=entry_point.mark.node.name,
        libraries=modules.libraries(reached),
        sources=sources,
        checks=tuple(each.mark.node.name for each in found if each.mark.kind == "check"),
        holdout=_find_holdout(found, snapshot),
        hidden=scoring.hidden,
        hidden_names=frozenset().union(*scoring.hidden_names.values()),
        scoring=list(scoring.shown),
        scorer_file=scorer_file,
    )


def require_visible(snapshot: Snapshot, path: str, what: str) -> None:
    """Raise unless the snapshot holds a copy of the file."""
    if path in snapshot.hashes:
        return
    real = snapshot.root / path
    if path in snapshot.linked:
        why = "is too large"
    elif path in snapshot.held:
        why = "is in `holdout_paths`"
    elif real.is_dir():
        why = "is a folder. Name a file"
    elif not real.exists():
        why = "does not exist"
    elif any(real.is_relative_to(snapshot.root / secret) for secret in snapshot.secrets):
        why = "is hidden as a secret, and no model is shown one"
    else:
        why = "is left out of the project: it is a link, or matches `exclude`"
    raise InvalidConfigError(f"{what} {path} {why}.")


def _make_decorated_target(module: Module, decoration: Decoration, goal: str) -> Target:
    line = decoration.mark.node.lineno
    for name, node in index_definitions(module.tree).items():
        if node.lineno == line and name.partition("#")[0] == decoration.mark.name:
            return Target(
                path=module.path, name=name, kind=_kind_of(node), goal=decoration.keywords.get("goal") or goal
            )
    raise InvalidConfigError(f"{module.path} changed while the run was starting. Start it again.")


def _make_listed_targets(snapshot: Snapshot, spec: str, goal: str) -> Iterator[Target]:
    """Yield the targets that one entry of the `targets` setting names."""
    path, _, name = spec.partition("::")
    require_visible(snapshot, path, "The target")
    document = Document(path, snapshot.read(path))
    if name and not document.is_python:
        raise InvalidConfigError(
            f"The target {spec} names a part of a file that is not Python.\n"
            f"List {path} alone, and mark the part with EVOLVE-BLOCK-START and EVOLVE-BLOCK-END comments."
        )
    if name:
        found, name = index_definitions(parse_document(document)), name.replace("::", ".")
        name = resolve_numbered_name(found, name)
        yield Target(path=path, name=name, kind=_kind_of(find_definition(path, found, name)), goal=goal)
    else:
        for name in find_blocks(document) or [""]:
            yield Target(path=path, name=name, kind="text", goal=goal)


def _kind_of(node: ast.stmt) -> Literal["function", "class", "constant"]:
    return "function" if isinstance(node, Function) else "class" if isinstance(node, ast.ClassDef) else "constant"


def _find_star_importers_names(modules: Modules, reached: Iterable[Module], path: str) -> Iterator[str]:
    """Yield the names that are read by the modules which import `*` from `path`."""
    for module in reached:
        for statement in module.imports:
            if statement.names[0].name == "*" and modules.resolve(imported_modules(statement)[0], module.path) == path:
                yield from free_names(module.tree.body)


def _qualify_names(names: Mapping[str, Iterable[str]], skipped: str) -> list[str]:
    """Return the names of every file except `skipped`, each as `module.name`."""
    modules = {path: PurePosixPath(path.removesuffix("/__init__.py")).stem for path in names if path != skipped}
    return sorted(f"{module}.{name}" for path, module in modules.items() for name in names[path])


def _find_holdout(found: Sequence[Decoration], snapshot: Snapshot) -> str:
    """Return the name of the `@holdout` function, or an empty string if there is none."""
    holdouts = [decoration for decoration in found if decoration.mark.kind == "holdout"]
    if len(holdouts) > 1:
        places = " and ".join(decoration.place for decoration in holdouts)
        raise InvalidConfigError(f"{places} each have a @holdout. Keep one; it may return several metrics.")
    if snapshot.held and not holdouts:
        raise InvalidConfigError("`holdout_paths` is set, but no function has @holdout. Mark the one that reads them.")
    return holdouts[0].mark.name if holdouts else ""


def _validate_targets(sources: Sources, found: Sequence[Decoration]) -> None:
    """Refuse a target that is too large, or that contains the entry point, a check or the holdout."""
    roles = {"main_entrypoint": "the entry point", "check": "a check", "holdout": "the holdout"}
    for file in sources.files.values():
        for target, span in file.spans.items():
            for each in found:
                if (
                    each.mark.kind in roles
                    and each.path == file.path
                    and span.start < each.mark.node.lineno <= span.end
                ):
                    raise InvalidConfigError(
                        f"The target {target.id} holds {roles[each.mark.kind]}, so a candidate could score itself.\n"
                        "Move the code to evolve into a function of its own, and mark that."
                    )
            if len(file.originals[target.id]) > MAX_TARGET_BYTES:
                raise InvalidConfigError(
                    f"The target {target.id} is past the limit of {MAX_TARGET_BYTES >> 20} MiB. Mark a smaller part."
                )
