"""Finds the project's tests that pass on the original, and requires each candidate to pass them."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from evolve.errors import InvalidConfigError
from evolve.program import Evaluation, Job
from evolve.scorers.base import RunJob
from evolve.scorers.command.sandboxed.messages import CommandRequest, SuiteResult
from evolve.scorers.function.targets import is_test_file
from evolve.serialization import from_plain, to_json
from evolve.source.document import is_python
from evolve.source.project import Project
from evolve.text import format_count, last_line

_FIRST_RUN_TIMEOUTS = 10
_ALLOWED_SLOWDOWN = 3
_RUNNERS = (
    ("Makefile", "Makefile", rb"(?m)^test\s*:", "make test"),
    ("Makefile", "Makefile", rb"(?m)^check\s*:", "make check"),
    ("Cargo.toml", "*.rs", rb"#\[test\]", "cargo test --offline"),
    ("go.mod", "*_test.go", rb"func Test", "go test ./..."),
    ("package.json", "package.json", rb'"test"\s*:', "npm test"),
)
"""A build file, the files and the text which show that there are tests, and the command that runs them."""


@dataclass(frozen=True, kw_only=True)
class PassingTests:
    """The tests that pass on the original. They are stored with the run."""

    ids: tuple[str, ...] = ()
    """The Python tests."""
    commands: tuple[str, ...] = ()
    """The commands that run the tests of other languages."""
    seconds: float = 0.0
    why_none: str = ""

    def describe(self) -> str:
        """Name the tests, or return nothing if there are none."""
        python = [format_count(len(self.ids), "test")] if self.ids else []
        return " and ".join([*python, *(f"`{command}`" for command in self.commands)])


async def find_passing_tests(project: Project, timeout: float, run_job: RunJob) -> PassingTests:
    """Run the project's tests on the original.

    Raises:
        InvalidConfigError: If they take too long to be a check.
    """
    job, found = Job(timeout=_FIRST_RUN_TIMEOUTS * timeout), PassingTests(why_none="the project has no tests")
    if any(map(is_test_file, project.snapshot.hashes)):
        found = await _find_python_tests(project, job, run_job)
    if not found.ids or not all(map(is_python, project.sources.files)):
        for command in _list_test_commands(project):
            evaluation = _require_in_time(await run_job(replace(job, commands=(command,))), job)
            if evaluation.status == "ok":
                return replace(found, commands=(command,), seconds=max(found.seconds, evaluation.seconds))
            found = replace(found, why_none=f"`{command}` fails on the original")
    return found


async def run_tests(tests: PassingTests, job: Job, run_job: RunJob) -> Evaluation | None:
    """Run the tests on the files of a program's job. Return its failure, or `None` if it passes them all."""
    timeout = max(job.timeout, _ALLOWED_SLOWDOWN * tests.seconds)
    job = Job(files=job.files, seed=job.seed, timeout=timeout, solution=job.solution)
    if tests.commands and (evaluation := await run_job(replace(job, commands=tests.commands))).status != "ok":
        return evaluation
    if not tests.ids:
        return None
    request = CommandRequest(step="test", tests=tests.ids, stops_early=True)
    evaluation = await run_job(replace(job, request=to_json(request)))
    if evaluation.status != "ok":
        return replace(evaluation, error=f"The project's tests did not run to their end.\n{evaluation.error}")
    result = from_plain(SuiteResult, json.loads(evaluation.answer))
    if not (broken := set(tests.ids) - set(result.passed)):
        return None
    id = min(broken, key=lambda each: (each not in result.failures, each))
    why = result.failures.get(id) or next(iter(result.failures.values()), "It was skipped, or did not run.")
    return replace(evaluation, answer="", error=f"{why}\nIt fails the test {id}, which the original passes.")


async def _find_python_tests(project: Project, job: Job, run_job: RunJob) -> PassingTests:
    """Return the tests that pass twice, since one that depends on chance or on another test would fail good code."""
    request, seconds = CommandRequest(step="test", targets=tuple(project.sources.files)), 0.0
    for seed in range(2):
        watch = () if seed else project.targets
        evaluation = _require_in_time(
            await run_job(replace(job, seed=seed, watch=watch, request=to_json(request))), job
        )
        if evaluation.error:
            return PassingTests(why_none=f"the project's tests do not run ({last_line(evaluation.error).rstrip('.')})")
        result = from_plain(SuiteResult, json.loads(evaluation.answer))
        if not result.passed:
            why = "none of the project's tests passes on the original"
            return PassingTests(why_none=why if result.has_pytest else f"{why} without pytest, which is not installed")
        if evaluation.target_ran is False or not result.loads_a_target:
            return PassingTests(why_none="none of the project's tests runs a target")
        request, seconds = replace(request, tests=result.passed), evaluation.seconds
    return PassingTests(ids=request.tests, seconds=seconds)


def _list_test_commands(project: Project) -> Iterator[str]:
    """Yield the test commands of the build files in the command's folder, and then in the project's."""
    snapshot = project.snapshot
    for folder in map(PurePosixPath, dict.fromkeys([project.command.cwd, "."])):
        for build_file, pattern, text, command in _RUNNERS:
            if str(folder / build_file) in snapshot.hashes:
                paths = (path for path in map(PurePosixPath, snapshot.hashes) if path.is_relative_to(folder))
                if any(re.search(text, snapshot.read(str(path))) for path in paths if path.match(pattern)):
                    yield f"cd {shlex.quote(str(folder))} && {command}" if folder.parts else command


def _require_in_time(evaluation: Evaluation, job: Job) -> Evaluation:
    if evaluation.timed_out:
        raise InvalidConfigError(
            f"The project's tests did not finish within {job.timeout:g} s, so they cannot check each candidate.\n"
            'Name quicker ones in `checks`, as in: --checks "python -m pytest -q tests/test_core.py"'
        )
    return evaluation
