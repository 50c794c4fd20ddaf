"""Chooses the targets of `evolve optimize` by a profile, when the user has not named them all."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from evolve.config import EvolveConfig
from evolve.database.location import open_storage
from evolve.database.log import Log
from evolve.database.summary import load_summary
from evolve.errors import ExecutionError, InvalidConfigError, NothingChangedError, SandboxError
from evolve.events import RunStarted
from evolve.runner.builders.executor import Confirm, build_standalone_executor
from evolve.runner.builders.run import location_of
from evolve.runner.changed import select_changed
from evolve.runner.request import RunRequest
from evolve.scorers.function.sandboxed.messages import FunctionTarget
from evolve.scorers.function.targets import is_benchmark_file, label_of
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.workload.benchmarks import find_benchmarks, format_benchmark_command
from evolve.scorers.workload.sandboxed.messages import Profile, ProfiledFunction
from evolve.scorers.workload.scorer import fetch_profile
from evolve.source.project import Project
from evolve.text import format_count, last_line, list_some

if TYPE_CHECKING:
    from evolve.runner.branch import BranchWriter

LEAST_SHARE = 0.02
"""A function with less of the time is no hot spot."""
_MOST_HOT_SPOTS = 12
_MOST_TOGETHER, _LEAST_SHARE_OF_FIRST = 3, 0.15
"""The limits on the functions that one ordinary run takes on."""
_SECONDS_BETWEEN_LINES = 15


def describe_program(spec: OptimizeSpec) -> str:
    """Name what is profiled: the workload, the benchmarks or the tests."""
    asked = spec.optimize_request
    return "the workload" if asked.workload else "the benchmarks" if asked.benchmarks else "the tests"


def format_hot_spots(heading: str, functions: Sequence[ProfiledFunction], scope: Sequence[FunctionTarget]) -> str:
    """Return a heading, and a line for each function with its share."""
    return "\n".join([heading, *(f"{each.share:6.0%}  {label_of(each.target, scope)}" for each in functions)])


@dataclass(frozen=True)
class TargetChooser:
    """Narrows a spec to the functions that the user named, and to those in which the most time is spent."""

    request: RunRequest
    confirm: Confirm
    notify: Callable[[str], None]
    branch: "BranchWriter | None" = None

    def __call__(self, config: EvolveConfig, project: Project, spec: OptimizeSpec) -> OptimizeSpec:
        """Return the spec with the chosen targets, and with whether the run is one of a whole program."""
        asked = spec.optimize_request
        if earlier := self._read_resumed_run(config, project):
            return _repeat_choice(spec, earlier)
        if not asked.whole_program and asked.targets and all("::" in each for each in asked.targets):
            return spec
        spec = self._narrow_scope(project, spec)
        scoring = spec.scoring_request
        if asked.whole_program and not (asked.workload or asked.tests) and spec.blueprint.keeps_behaviour:
            spec = _with_benchmarks(spec, find_benchmarks(project.snapshot))
        can_run = scoring.has_tests or spec.scoring_request.workload
        only_scores = config.start_from and config.iterations == 0
        is_whole = asked.whole_program and scoring.evaluators == ("speed",) and not (config.judge or only_scores)
        spec = replace(spec, optimize_request=replace(spec.optimize_request, whole_program=bool(is_whole and can_run)))
        if not can_run or not {"speed", "memory"} & set(scoring.evaluators) or (len(spec.scope) == 1 and not is_whole):
            if asked.whole_program and not (asked.changed or asked.workload):
                why = (
                    "A profile cannot choose for this aim" if can_run else "There are no benchmarks or tests to profile"
                )
                raise InvalidConfigError(
                    f"{why}.\nName what to improve, as in: evolve optimize pkg/text.py::slugify"
                    + ("" if can_run else ", or give a --workload.")
                )
            return spec
        spec, profile = self._profile(config, project, spec)
        return self._choose(spec, profile)

    def _narrow_scope(self, project: Project, spec: OptimizeSpec) -> OptimizeSpec:
        """Leave out the functions that have not changed, those of benchmarks, and those that no branch can hold."""
        asked, scope, root = spec.optimize_request, list(spec.scope), project.snapshot.root
        if spec.blueprint.scores_a_prompt:
            return spec
        if not set(asked.targets) - {"."}:
            scope = [each for each in scope if not is_benchmark_file(each.path)] or scope
        if asked.changed:
            if asked.changed_functions:
                scope = [each for each in scope if f"{each.path}::{each.name}" in asked.changed_functions]
            else:
                scope = select_changed(project.snapshot, scope, asked.changed)
            if not scope:
                raise NothingChangedError(f"No function differs from {asked.changed}, so there is nothing to improve.")
            self.notify(f"{format_count(len(scope), 'function')} changed since {asked.changed}.")
        elif self.branch:
            named = _list_named(spec)
            new = {path for path in {each.path for each in scope} if not self.branch.has(root / path)}
            if new and (kept := [each for each in scope if each in named or each.path not in new]):
                self.notify(f"These files are not in Git, so they are left alone: {list_some(sorted(new))}.")
                scope = kept
        return replace(spec, scope=tuple(scope), scoring_request=replace(spec.scoring_request, targets=tuple(scope)))

    def _choose(self, spec: OptimizeSpec, profile: Profile) -> OptimizeSpec:
        """Return the spec with the hot spots of this profile as its targets, and show them."""
        asked, functions = spec.optimize_request, list(profile.functions)
        named = list(spec.scope) if asked.changed and asked.whole_program else _list_named(spec)
        if asked.whole_program:
            hot = [each for each in functions[:_MOST_HOT_SPOTS] if each.share >= LEAST_SHARE] or functions[:1]
        else:  # A function without parameters is most often the driver of the workload, and has no inputs to vary.
            functions = [each for each in functions if each.takes_arguments] or functions
            hot = [
                each for each in functions[:_MOST_TOGETHER] if each.share >= _LEAST_SHARE_OF_FIRST * functions[0].share
            ]
        known = {each.target: each for each in profile.functions}
        wanted = [known.get(each) or ProfiledFunction(target=each, share=0) for each in named]
        if asked.whole_program and asked.workload:  # No other function could make the workload faster.
            wanted = [each for each in wanted if each.share]
        hot = sorted(dict.fromkeys([*hot, *wanted]), key=lambda each: -each.share)
        if not hot and asked.changed and not profile.installed_copy and asked.whole_program:
            raise NothingChangedError(f"The workload spends no time in the functions that differ from {asked.changed}.")
        has_choice = len({each.path for each in spec.scope}) > 1 and not asked.changed
        if not hot and (profile.installed_copy or has_choice or (asked.whole_program and asked.workload)):
            raise ExecutionError(_explain_empty_profile(spec, profile))
        if hot:
            unit = "lines that run" if profile.counts_lines else "time"
            heading = f"Hot spots, by their share of the {unit} in {describe_program(spec)}, without one-time set-up:"
            self.notify(format_hot_spots(heading, hot, spec.scope))
        hot = hot or [ProfiledFunction(target=each, share=0) for each in spec.scope]
        callers = [caller for each in hot for caller in each.callers] if asked.whole_program else []
        targets = _select(spec.scope, {*(each.target for each in hot), *callers})
        return replace(
            spec,
            scoring_request=replace(spec.scoring_request, targets=targets),
            profile=replace(profile, functions=tuple(hot)),
        )

    def _read_resumed_run(self, config: EvolveConfig, project: Project) -> RunStarted | None:
        if not isinstance(self.request.resume, str):
            return None
        with closing(open_storage(location_of(config, project), self.request.plugin_folders(project))) as storage:
            summary = load_summary(Log(storage, self.request.resume))
        return summary.started if summary else None

    def _profile(self, config: EvolveConfig, project: Project, spec: OptimizeSpec) -> tuple[OptimizeSpec, Profile]:
        """Profile the program. If its benchmarks show nothing, the spec that is returned has the tests instead."""
        executor = build_standalone_executor(self.request, config, project, self.confirm, self.notify)

        async def profile(spec: OptimizeSpec) -> Profile:
            self.notify(f"Profiling {describe_program(spec)}, to find the hot functions.")
            began, work = time.monotonic(), asyncio.create_task(fetch_profile(executor.run, spec.scoring_request))
            try:
                while not (await asyncio.wait([work], timeout=_SECONDS_BETWEEN_LINES))[0]:
                    self.notify(f"Still profiling, after {time.monotonic() - began:.0f} s.")
            finally:
                work.cancel()
            return work.result()

        async def profile_with_fallback() -> tuple[OptimizeSpec, Profile]:
            async with executor:
                if not (spec.optimize_request.benchmarks and spec.scoring_request.has_tests):
                    return spec, await profile(spec)
                try:
                    if (found := await profile(spec)).functions:
                        return spec, found
                    self.notify("The benchmarks call none of the functions, so the tests take their place.")
                except SandboxError:
                    raise
                except ExecutionError as error:
                    self.notify(f"The benchmarks do not run, so the tests take their place. {last_line(str(error))}")
                tests = _with_benchmarks(spec, ())
                return tests, await profile(tests)

        if not self.request.operator:  # Ctrl-C must reach it.
            return asyncio.run(profile_with_fallback())
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, profile_with_fallback()).result()


def _select(scope: Sequence[FunctionTarget], chosen: Collection[FunctionTarget]) -> tuple[FunctionTarget, ...]:
    """Return the chosen targets in an order that a resumed run can repeat, since inputs are stored by position."""
    return tuple(target for target in scope if target in chosen)


def _list_named(spec: OptimizeSpec) -> list[FunctionTarget]:
    """Return the functions that the user has named, one by one or by their class."""
    names = [each.replace("()", "").partition("::") for each in spec.optimize_request.targets if "::" in each]
    return [
        target
        for target in spec.scope
        if any(
            target.path == path and f"{target.name.replace('#', '.')}.".startswith(f"{_normalize(name)}.")
            for path, _, name in names
        )
    ]


def _normalize(name: str) -> str:
    return name.replace("::", ".").replace("#", ".")


def _with_benchmarks(spec: OptimizeSpec, benchmarks: tuple[str, ...]) -> OptimizeSpec:
    """Return the spec with these benchmarks as its workload, or with no workload if there are none."""
    command = format_benchmark_command(benchmarks) if benchmarks else ""
    return replace(
        spec,
        optimize_request=replace(spec.optimize_request, benchmarks=benchmarks),
        scoring_request=replace(spec.scoring_request, workload=command, cwd="."),
    )


def _repeat_choice(spec: OptimizeSpec, earlier: RunStarted) -> OptimizeSpec:
    """Return the spec with the targets of the run that is resumed, whatever a new profile would show."""
    then = earlier.optimize_request
    if then is None or then != spec.optimize_request:  # The run is refused later, with the reason.
        targets = spec.scoring_request.targets[:1]
        return replace(spec, scoring_request=replace(spec.scoring_request, targets=targets))
    spec = _with_benchmarks(spec, then.benchmarks) if then.benchmarks else spec
    stored = {FunctionTarget(path=each.path, name=each.name) for each in earlier.targets}
    targets = _select(spec.scope, stored) or spec.scope[:1]
    return replace(
        spec,
        optimize_request=replace(spec.optimize_request, whole_program=then.whole_program),
        scoring_request=replace(spec.scoring_request, targets=targets),
    )


def _explain_empty_profile(spec: OptimizeSpec, profile: Profile) -> str:
    program = describe_program(spec)
    if profile.installed_copy:
        return (
            f"The profile of {program} shows an installed copy of the project, such as {profile.installed_copy}.\n"
            "Set PYTHONPATH to the folder that holds your package, or install it with: pip install -e ."
        )
    return f"The profile of {program} holds none of the project's functions. Name one: FILE::FUNCTION."
