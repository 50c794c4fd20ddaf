"""Loads the settings and the project of `evolve optimize`, and generates its scoring script."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from evolve.config import EvolveConfig, find_setting
from evolve.config_sources import Layer, find_project_root, read_saved_settings
from evolve.errors import InvalidConfigError
from evolve.program import OptimizeRequest
from evolve.runner.generated import add_file
from evolve.runner.request import RunRequest, list_hidden, project_root, snapshot_for
from evolve.runner.tasks.policy import is_sandboxed
from evolve.scorers import blueprints
from evolve.scorers.blueprints import Blueprint
from evolve.scorers.function import targets as function_targets
from evolve.scorers.function.sandboxed.messages import FOLDER, SCRIPT, Baseline, FunctionTarget, ScoringRequest
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.prompt import text as texts
from evolve.scorers.workload.benchmarks import RUNNER, format_benchmark_command
from evolve.scorers.workload.sandboxed import run_benchmarks
from evolve.source.capture import capture, modules_of
from evolve.source.hide import hide_code
from evolve.source.keywords import read_decorations
from evolve.source.project import Command, Project
from evolve.source.snapshot import Snapshot

_SET_BY_BLUEPRINT = ("scorer", "command", "targets", "primary_metric", "direction", "objectives", "holdout_paths")
_SCRIPT_SETTINGS = (*_SET_BY_BLUEPRINT, "goal", "target_score", "judge", "start_from")
"""Saved settings that describe the project's own scoring script, and so are ignored here."""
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
from evolve.scorers.workload.sandboxed.main import handle_request


@main_entrypoint
def main():
    return handle_request()
'''
_HOLDOUT = "\n\n@holdout\ndef held_out():\n    return handle_request()\n"


Choose = Callable[[EvolveConfig, Project, OptimizeSpec], OptimizeSpec]
"""Returns the spec with fewer targets in its scoring request. The project that it is given has no targets yet."""


def load_optimize(
    request: RunRequest, copy: Path, choose: Choose | None = None
) -> tuple[EvolveConfig, Project, OptimizeSpec]:
    """Return the settings, the project and the spec for an optimize request.

    The project is copied to `copy`, where the scoring script is added. `choose` may narrow down the targets.
    """
    assert request.optimize_request
    file = blueprints.REGISTRY.find(request.optimize_request.blueprint, request.cwd)
    blueprint = blueprints.REGISTRY.read(file)
    _reject_unused_options(request.optimize_request, blueprint)
    config = _load_settings(request, blueprint, file)
    config.warnings.extend(
        filter(None, [blueprints.REGISTRY.describe_shadowing(request.optimize_request.blueprint, request.cwd)])
    )
    if blueprint.keeps_behaviour and not is_sandboxed(config):
        raise InvalidConfigError(
            "The code would be called with made-up arguments, paths among them, which is safe only in a sandbox.\n"
            "Choose another `executor`."
        )
    root = project_root(request, config) if config.mount_dir else _find_root(request)
    optimize_request = _make_paths_relative(request, root, file)
    snapshot = snapshot_for(config, root, copy, also=[f"/{FOLDER}/"])
    is_prompt = blueprint.scores_a_prompt
    targets = (
        [texts.find_prompt_target(snapshot, optimize_request.targets)]
        if is_prompt
        else _find_shown_targets(config, snapshot, optimize_request.targets)
    )
    scoring_request = _build_scoring_request(config, snapshot, optimize_request, blueprint, targets)
    snapshot = _add_script(snapshot, blueprint, scoring_request)
    if optimize_request.whole_program or optimize_request.benchmarks:
        snapshot = add_file(snapshot, RUNNER, Path(run_benchmarks.__file__).read_text(encoding="utf-8"))
    command = Command(script=SCRIPT, import_paths=_find_import_paths(request, snapshot, () if is_prompt else targets))
    spec = OptimizeSpec(
        optimize_request=optimize_request, blueprint=blueprint, scoring_request=scoring_request, scope=tuple(targets)
    )
    if choose:
        spec = choose(config, Project(snapshot=snapshot, command=command), spec)
    return config, *capture_targets(config, snapshot, command, spec)


def capture_targets(
    config: EvolveConfig, snapshot: Snapshot, command: Command, spec: OptimizeSpec
) -> tuple[Project, OptimizeSpec]:
    """Return the project whose targets are those of the spec's scoring request, and the spec with their source."""
    targets, is_prompt = spec.scoring_request.targets, spec.blueprint.scores_a_prompt
    if not is_prompt:
        spec = replace(spec, scoring_request=_with_sources(spec.scoring_request, snapshot))
    found = read_decorations([modules_of(snapshot, command).read(SCRIPT)], {})
    listed = [f"{each.path}::{each.name}".removesuffix("::") for each in targets]
    project = capture(snapshot, command, found, found[0], listed=listed, goal=config.goal)
    for each in project.sources.files.values():
        each.keeps_descriptions = True
    shown = [each for each in project.scoring if each.path != SCRIPT and not is_prompt]
    holdout = "" if spec.optimize_request.whole_program else project.holdout  # Each function has its own.
    return hide_code(replace(project, scoring=shown, holdout=holdout), list_hidden(config, snapshot)), spec


def _find_shown_targets(config: EvolveConfig, snapshot: Snapshot, asked: Sequence[str]) -> list[FunctionTarget]:
    """Return the functions to choose from. Those that `hide` covers count only where the user has named functions."""
    entries, named = list_hidden(config, snapshot), {each.partition("::")[0] for each in asked if "::" in each}

    def is_hidden(target: FunctionTarget) -> bool:
        owner = f"{target.path}::{target.name.replace('#', '.').partition('.')[0]}"
        return any(entry == owner or PurePosixPath(target.path).is_relative_to(entry) for entry in entries)

    found = function_targets.find_targets(snapshot, asked)
    shown = [each for each in found if each.path in named or not is_hidden(each)]
    if found and not shown:
        raise InvalidConfigError("`hide` covers all that there is to improve. Take the code to change out of `hide`.")
    return shown


def _reject_unused_options(optimize_request: OptimizeRequest, blueprint: Blueprint) -> None:
    """Raise `InvalidConfigError` if the request has an option that the blueprint does not use."""
    if optimize_request.changed and blueprint.scores_a_prompt:
        raise InvalidConfigError("This blueprint has no use for --changed.")
    if optimize_request.examples and not blueprint.scores_a_prompt:
        raise InvalidConfigError("--examples is for scoring a prompt. Add: --blueprint prompt")
    if (optimize_request.workload and not blueprint.keeps_behaviour) or (
        optimize_request.tests and blueprint.scores_a_prompt
    ):
        raise InvalidConfigError(
            f"This blueprint has no use for {'--workload' if optimize_request.workload else '--tests'}."
        )


def _load_settings(request: RunRequest, blueprint: Blueprint, file: Path) -> EvolveConfig:
    """Return the run's settings. The blueprint's values override only the defaults."""
    for layer in request.flags:
        for written in layer.values:
            if find_setting(written) in _SET_BY_BLUEPRINT:
                place = layer.place(written)
                raise InvalidConfigError(f"{place}: `{written}` is for a script. Here the blueprint scores.")
    saved = request.operator.saved if request.operator else read_saved_settings(request.script.parent)
    kept = (layer.without(lambda written: find_setting(written) in _SCRIPT_SETTINGS) for layer in saved.layers)
    own = Layer(file.name, file.parent, {**blueprint.settings, "primary_metric": blueprint.metric})
    saved = replace(saved, layers=(own, *kept))
    if request.operator:
        return replace(request.operator, saved=saved).settings_for(request.flags)
    return EvolveConfig(saved, request.flags)


def _find_root(request: RunRequest) -> Path:
    """Return the project's root.

    Without `pyproject.toml` or `.git`, the current folder is preferred, since the tests are most likely under it.
    """
    folder, cwd = request.script.parent, request.cwd.resolve()
    marked = find_project_root(folder)
    if (marked / "pyproject.toml").is_file() or (marked / ".git").exists():
        return marked
    outside = next(each for each in (folder, *folder.parents) if not (each / "__init__.py").is_file())
    return cwd if outside.is_relative_to(cwd) and not Path.home().resolve().is_relative_to(cwd) else outside


def _make_paths_relative(request: RunRequest, root: Path, blueprint: Path) -> OptimizeRequest:
    """Return the optimize request with its paths checked, and relative to the project's root."""

    def to_relative(spec: str) -> str:
        path, separator, rest = spec.partition("::")
        file = (request.cwd / os.path.expanduser(path.replace("\0", "").replace("\\", "/"))).resolve()
        if not file.is_relative_to(root):
            raise InvalidConfigError(f"{path} is outside the project, {root}. Widen `mount_dir`.")
        if not os.path.exists(file):
            hint = " Write two colons before a function's name." if ".py:" in path else ""
            raise InvalidConfigError(f"{path} does not exist.{hint}")
        return file.relative_to(root).as_posix() + separator + rest

    given = request.optimize_request
    assert given
    workload, name = given.workload.strip(), blueprints.REGISTRY.name_of(blueprint)
    is_inside = name == str(blueprint) and blueprint.is_relative_to(root)
    cwd = request.cwd.resolve() if request.cwd.resolve().is_relative_to(root) else root
    return replace(
        given,
        workload_folder=given.workload_folder or cwd.relative_to(root).as_posix(),
        blueprint=f"./{blueprint.relative_to(root).as_posix()}" if is_inside else name,
        targets=tuple(map(to_relative, given.targets)),
        tests=tuple(map(to_relative, given.tests)),
        examples=given.examples and to_relative(given.examples),
        workload=f"python {workload}" if workload.partition(" ")[0].endswith(".py") else workload,
    )


def _build_scoring_request(
    config: EvolveConfig,
    snapshot: Snapshot,
    optimize_request: OptimizeRequest,
    blueprint: Blueprint,
    targets: Sequence[FunctionTarget],
) -> ScoringRequest:
    """Find the project's tests, and build the request that every job starts from."""
    has_files = any(map(function_targets.is_test_file, snapshot.hashes))
    is_set_up = any(name in snapshot.hashes and mark in snapshot.read(name) for name, mark in _PYTEST_SETTINGS.items())
    own = [each.partition("::")[0] for each in optimize_request.targets if each.partition("::")[0].endswith(".py")]
    own += [path for path in snapshot.hashes if path.rpartition("/")[2] in ("tests.py", "test.py")]
    tests = optimize_request.tests or tuple(
        path for path in own if not has_files and function_targets.holds_tests(snapshot, path)
    )
    benchmarks = optimize_request.benchmarks
    return ScoringRequest(
        step="skip",
        targets=tuple(targets),
        evaluators=tuple(blueprint.evaluators),
        keeps_behaviour=blueprint.keeps_behaviour,
        workload=format_benchmark_command(benchmarks) if benchmarks else optimize_request.workload,
        cwd="." if benchmarks else optimize_request.workload_folder,
        tests=tests,
        has_tests=bool(tests) or has_files or is_set_up,
        timeout=config.timeout,
        secrets=tuple(config.pass_env),
    )


def _with_sources(scoring_request: ScoringRequest, snapshot: Snapshot) -> ScoringRequest:
    """Return the request with its targets' original source, and the way to import them."""
    targets = scoring_request.targets
    names = {
        path: function_targets.locate_module(snapshot, path) for path in dict.fromkeys(each.path for each in targets)
    }
    return replace(
        scoring_request,
        originals={path: snapshot.read(path).decode("latin-1") for path in names},
        baseline=Baseline(
            modules={path: name for path, (name, _) in names.items()},
            import_paths=tuple(dict.fromkeys(folder for _, folder in names.values())),
        ),
    )


def _find_import_paths(request: RunRequest, snapshot: Snapshot, targets: Sequence[FunctionTarget]) -> tuple[str, ...]:
    """Return the import path of the scoring script.

    The project comes before any installed copy of it, which would not have a candidate's changes.
    """
    own = [str((request.cwd / path).resolve()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = sorted({each.path for each in targets})
    found = [function_targets.locate_module(snapshot, path) for path in paths] if len(paths) <= 20 else [("", "src")]
    folders = [folder for name, folder in found if "." in name or folder == "src"]
    return tuple(dict.fromkeys([*(str(snapshot.root / each) for each in (*folders, ".")), *own]))


def _add_script(snapshot: Snapshot, blueprint: Blueprint, scoring_request: ScoringRequest) -> Snapshot:
    """Write the scoring script into the snapshot, and return the updated snapshot.

    The script's imports tell an executor what to preload, and what a remote image needs.
    """
    imports = "import cloudpickle\nimport hypothesis.strategies\n" if blueprint.keeps_behaviour else ""
    if scoring_request.has_tests:
        imports += "if False:\n    import pytest\n"
    text = _SCRIPT.format(evaluators=blueprint.evaluators, imports=imports)
    if "tests" not in blueprint.evaluators:
        text += _HOLDOUT
    return add_file(snapshot, SCRIPT, text)
