"""Loads the settings and the project of `evolve optimize`, and generates its scoring script."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from evolve.config import EvolveConfig, setting_named
from evolve.config_sources import Layer, default_project, read_saved
from evolve.database.location import open_storage
from evolve.database.log import Log
from evolve.database.summary import stored_summary
from evolve.errors import ExecutionError, InvalidConfigError
from evolve.program import OptimizeRequest
from evolve.runner.builders.executor import Confirm, executor_for
from evolve.runner.builders.run import location_of
from evolve.runner.request import RunRequest, project_root, snapshot_for
from evolve.runner.tasks.policy import is_sandboxed
from evolve.scorers import blueprints
from evolve.scorers.blueprints import Blueprint
from evolve.scorers.function import targets
from evolve.scorers.function.sandboxed.messages import FOLDER, SCRIPT, Baseline, FunctionTarget, ScoringRequest
from evolve.scorers.function.scorer import delivered
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.prompt import text as texts
from evolve.source.capture import capture, modules_of
from evolve.source.keywords import decorations
from evolve.source.project import Command, Project
from evolve.source.snapshot import Snapshot

_THE_BLUEPRINTS = ("scorer", "targets", "primary_metric", "direction", "objectives", "holdout_paths")
_OF_A_SCRIPT = (*_THE_BLUEPRINTS, "goal", "target_score", "judge", "start_from")
"""Saved settings that are about the project's own scorer."""
_PYTEST_SETTINGS = {
    "pytest.ini": b"",
    "pyproject.toml": b"[tool.pytest",
    "setup.cfg": b":pytest]",
    "tox.ini": b"[pytest]",
}
_SCRIPT = '''\
"""Scores by {evaluators}."""

{imports}
from evolve import holdout, main_entrypoint
from evolve.scorers.function.sandboxed.main import carry_out


@main_entrypoint
def main():
    return carry_out()
'''
_HOLDOUT = "\n\n@holdout\ndef held_out():\n    return carry_out()\n"


Choose = Callable[[EvolveConfig, Project, OptimizeSpec], Sequence[FunctionTarget]]
"""Narrows down `order.subjects`. The project that it is given has no targets yet."""


def load_optimize(
    request: RunRequest, copy: Path, choose: Choose | None = None
) -> tuple[EvolveConfig, Project, OptimizeSpec]:
    assert request.optimize_request
    file = blueprints.REGISTRY.find(request.optimize_request.blueprint, request.cwd)
    blueprint = blueprints.REGISTRY.read(file)
    _require_only_what_it_uses(request.optimize_request, blueprint)
    config = _settings(request, blueprint, file)
    config.warnings.extend(
        filter(None, [blueprints.REGISTRY.passed_over(request.optimize_request.blueprint, request.cwd)])
    )
    if blueprint.keeps_behaviour and not is_sandboxed(config):
        raise InvalidConfigError(
            "The code would be called with made-up arguments, paths among them, which is safe only in a sandbox.\n"
            "Choose another `executor`."
        )
    root = project_root(request, config) if config.mount_dir else _root(request)
    optimize_request = _within(request, root, file)
    snapshot = snapshot_for(config, root, copy, also=[f"/{FOLDER}/"])
    is_text = blueprint.scores_a_prompt
    subjects = (
        [texts.text_named(snapshot, optimize_request.targets)]
        if is_text
        else targets.functions_named(snapshot, optimize_request.targets)
    )
    order = _order(request, config, snapshot, optimize_request, blueprint, subjects)
    snapshot = _with_script(snapshot, blueprint, order)
    command = Command(script=SCRIPT, import_paths=_import_paths(request, snapshot, () if is_text else subjects))
    terms = OptimizeSpec(optimize_request=optimize_request, blueprint=blueprint, order=order)
    subjects = list(choose(config, Project(snapshot=snapshot, command=command), terms)) if choose else subjects
    terms = replace(terms, order=order if is_text else _about(order, snapshot, subjects))
    found = decorations([modules_of(root, snapshot.folder, [SCRIPT], command).read(SCRIPT)], {})
    listed = [f"{each.path}::{each.name}".removesuffix("::") for each in subjects]
    project = capture(snapshot, command, found, found[0], listed=listed, goal=config.goal)
    for each in project.sources.files.values():
        each.keeps_descriptions = True
    shown = tuple(each for each in project.scoring if each.path != SCRIPT and not is_text)
    return config, replace(project, scoring=shown), terms


def _require_only_what_it_uses(optimize_request: OptimizeRequest, blueprint: Blueprint) -> None:
    if optimize_request.examples and not blueprint.scores_a_prompt:
        raise InvalidConfigError("--examples is for scoring a prompt. Add: --blueprint prompt")
    if (optimize_request.workload and not blueprint.keeps_behaviour) or (
        optimize_request.tests and blueprint.scores_a_prompt
    ):
        raise InvalidConfigError(
            f"This blueprint has no use for {'--workload' if optimize_request.workload else '--tests'}."
        )


def _settings(request: RunRequest, blueprint: Blueprint, file: Path) -> EvolveConfig:
    """A blueprint's own come just after the defaults."""
    for layer in request.flags:
        for written in (written for written in layer.values if setting_named(written) in _THE_BLUEPRINTS):
            raise InvalidConfigError(f"{layer.place(written)}: `{written}` is for a script. Here the blueprint scores.")
    saved = request.operator.saved if request.operator else read_saved(request.script.parent)
    kept = (layer.without(lambda written: setting_named(written) in _OF_A_SCRIPT) for layer in saved.layers)
    own = Layer(file.name, file.parent, {**blueprint.settings, "primary_metric": blueprint.metric})
    saved = replace(saved, layers=(own, *kept))
    if request.operator:
        return replace(request.operator, saved=saved).settings_for(request.flags)
    return EvolveConfig(saved, request.flags)


def _root(request: RunRequest) -> Path:
    """Without a marker, the tests are most likely under the folder that the user is in."""
    folder, cwd = request.script.parent, request.cwd.resolve()
    marked = default_project(folder)
    if (marked / "pyproject.toml").is_file() or (marked / ".git").exists():
        return marked
    outside = next(each for each in (folder, *folder.parents) if not (each / "__init__.py").is_file())
    return cwd if outside.is_relative_to(cwd) and not Path.home().resolve().is_relative_to(cwd) else outside


def _within(request: RunRequest, root: Path, blueprint: Path) -> OptimizeRequest:
    def relative(spec: str) -> str:
        path, joint, rest = spec.partition("::")
        file = (request.cwd / os.path.expanduser(path.replace("\0", "").replace("\\", "/"))).resolve()
        if not file.is_relative_to(root):
            raise InvalidConfigError(f"{path} is outside the project, {root}. Widen `mount_dir`.")
        if not os.path.exists(file):
            hint = " Write two colons before a function's name." * (".py:" in path)
            raise InvalidConfigError(f"{path} does not exist.{hint}")
        return file.relative_to(root).as_posix() + joint + rest

    given = request.optimize_request
    assert given
    workload, name = given.workload.strip(), blueprints.REGISTRY.name_of(blueprint)
    is_inside = name == str(blueprint) and blueprint.is_relative_to(root)
    return replace(
        given,
        blueprint=f"./{blueprint.relative_to(root).as_posix()}" if is_inside else name,
        targets=tuple(map(relative, given.targets)),
        tests=tuple(map(relative, given.tests)),
        examples=given.examples and relative(given.examples),
        workload="python " * workload.partition(" ")[0].endswith(".py") + workload,
    )


def _order(
    request: RunRequest,
    config: EvolveConfig,
    snapshot: Snapshot,
    optimize_request: OptimizeRequest,
    blueprint: Blueprint,
    subjects: Sequence[FunctionTarget],
) -> ScoringRequest:
    has_files = any(map(targets.is_test_file, snapshot.hashes))
    is_set_up = any(name in snapshot.hashes and mark in snapshot.read(name) for name, mark in _PYTEST_SETTINGS.items())
    own = [each.partition("::")[0] for each in optimize_request.targets if each.partition("::")[0].endswith(".py")]
    own += [path for path in snapshot.hashes if path.rpartition("/")[2] in ("tests.py", "test.py")]
    tests = optimize_request.tests or tuple(
        path for path in own if not has_files and targets.holds_tests(snapshot, path)
    )
    cwd = request.cwd.resolve()
    return ScoringRequest(
        step="skip",
        subjects=tuple(subjects),
        evaluators=tuple(blueprint.evaluators),
        keeps_behaviour=blueprint.keeps_behaviour,
        workload=optimize_request.workload,
        cwd=cwd.relative_to(snapshot.root).as_posix() if cwd.is_relative_to(snapshot.root) else ".",
        tests=tests,
        has_tests=bool(tests) or has_files or is_set_up,
        timeout=config.timeout,
        secrets=tuple(config.pass_env),
    )


def _about(order: ScoringRequest, snapshot: Snapshot, subjects: Sequence[FunctionTarget]) -> ScoringRequest:
    names = {path: targets.module_name(snapshot, path) for path in dict.fromkeys(each.path for each in subjects)}
    return replace(
        order,
        subjects=tuple(subjects),
        originals={path: snapshot.read(path).decode("latin-1") for path in names},
        baseline=Baseline(
            modules={path: name for path, (name, _) in names.items()},
            import_paths=tuple(dict.fromkeys(folder for _, folder in names.values())),
        ),
    )


def _import_paths(request: RunRequest, snapshot: Snapshot, subjects: Sequence[FunctionTarget]) -> tuple[str, ...]:
    """The project comes before an installed copy of it, which a candidate's changes would never reach."""
    own = [str((request.cwd / path).resolve()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = sorted({each.path for each in subjects})
    found = [targets.module_name(snapshot, path) for path in paths] if len(paths) <= 20 else [("", "src")]
    folders = [folder for name, folder in found if "." in name or folder == "src"]
    return tuple(dict.fromkeys([*(str(snapshot.root / each) for each in (*folders, ".")), *own]))


def _with_script(snapshot: Snapshot, blueprint: Blueprint, order: ScoringRequest) -> Snapshot:
    """The script's imports tell an executor what to load ahead, and what a remote image needs."""
    imports = "import cloudpickle\nimport hypothesis.strategies\n" * blueprint.keeps_behaviour
    imports += "if False:\n    import pytest\n" * order.has_tests
    text = _SCRIPT.format(evaluators=blueprint.evaluators, imports=imports)
    script = (text + _HOLDOUT * ("tests" not in blueprint.evaluators)).encode()
    (snapshot.folder / FOLDER).mkdir()
    (snapshot.folder / SCRIPT).write_bytes(script)
    return replace(snapshot, hashes={**snapshot.hashes, SCRIPT: hashlib.sha256(script).hexdigest()})


@dataclass(frozen=True)
class Chooser:
    request: RunRequest
    confirm: Confirm
    notify: Callable[[str], None]

    def __call__(self, config: EvolveConfig, project: Project, terms: OptimizeSpec) -> Sequence[FunctionTarget]:
        order, given = terms.order, terms.optimize_request.targets
        is_open = not given or not all("::" in each for each in given)
        can_profile = {"speed", "memory"} & set(order.evaluators) and (order.has_tests or order.workload)
        if not is_open or not can_profile or len(order.subjects) == 1:
            return order.subjects
        if earlier := self._earlier(config, project):
            return earlier
        self.notify(f"Profiling the {'workload' if order.workload else 'tests'}, to find the hot functions.")
        hot = self._profiled(config, project, terms).hot
        if not hot and len({each.path for each in order.subjects}) > 1:
            raise ExecutionError("The profile holds none of the project's functions. Name one: FILE::FUNCTION.")
        named = [each for each in order.subjects if f"{each.path}::{each.name.partition('#')[0]}" in given]
        return list(dict.fromkeys([*named, *(each for each in hot if each in order.subjects)])) or order.subjects

    def _earlier(self, config: EvolveConfig, project: Project) -> list[FunctionTarget]:
        """A resumed run keeps its targets, whatever a new profile would say."""
        if not isinstance(self.request.resume, str):
            return []
        with closing(open_storage(location_of(config, project), self.request.plugin_folders(project))) as storage:
            summary = stored_summary(Log(storage, self.request.resume))
        return [FunctionTarget(path=each.path, name=each.name) for each in summary.started.targets] if summary else []

    def _profiled(self, config: EvolveConfig, project: Project, terms: OptimizeSpec) -> Baseline:
        executor = executor_for(self.request, config, project, self.confirm, self.notify)

        async def profile() -> Baseline:
            async with executor:
                return await delivered(executor.run, replace(terms.order, step="profile"))

        if not self.request.operator:  # Ctrl-C must reach it.
            return asyncio.run(profile())
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, profile()).result()
