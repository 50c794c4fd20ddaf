"""Keeps the solution of a run's best single evaluation, and prepares the programs that start from it."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evolve.database import ProgramDatabase
from evolve.database.log import SOLUTION
from evolve.program import Evaluation, KeptSolution, Program
from evolve.ranking import Metrics
from evolve.result import Solution
from evolve.serialization import from_plain, to_plain
from evolve.solution_format import describe_solution, to_plain_solution
from evolve.source.project import Sources

SOLUTION_FILE = "solution.json"
_IMPORT = re.compile(
    r"^(?P<try>[ \t]*try:.*\n)?(?P<indent>[ \t]*)(?P<import>from evolve import best_solution(?: as (?P<name>\w+))?)"
    r"[ \t]*(?:#.*)?$",
    re.MULTILINE,
)
_OPTIONAL_IMPORT = """\
try:
{unit}{statement}
except ImportError:  # Without Evolve, there is no solution to start from.
{unit}def {name}():
{unit}{unit}return None"""


class Solutions:
    """The best solution of one run. It is stored in the database, and written to `file` as plain JSON."""

    def __init__(self, database: ProgramDatabase, file: Path) -> None:
        self._database = database
        self._file = file
        self._is_written = False
        self._problems: set[str] = set()
        self._kept: KeptSolution | None = None
        self._text = ""
        self.plan: Solutions | None = None
        """For a stage, those of its plan. It starts from the plan's best, and passes its own gains on."""

    def restore(self) -> None:
        """Take up the solution that an earlier part of the run kept."""
        if stored := read_solution(self._database):
            self._kept, self._text = stored
            if not self.plan:
                self._write_file(to_plain_solution(self._text))

    @property
    def kept(self) -> KeptSolution | None:
        """What is known of the best solution so far."""
        self._follow_plan()
        return self._kept

    @property
    def text(self) -> str:
        """The best solution so far, as a job carries it. It is empty if there is none."""
        self._follow_plan()
        return self._text

    def report(self) -> Solution | None:
        """Return the solution as a result gives it, or `None` if there is no file to name."""
        if not (self._kept and self._is_written):
            return None
        return Solution(path=str(self._file), metrics=self._kept.metrics, program=self._kept.program)

    def consider(self, id: str, evaluation: Evaluation) -> float:
        """Keep an evaluation's solution if it is the best so far, and return how far it is ahead of the last."""
        if evaluation.status != "ok":
            return 0.0
        if evaluation.solution_problem:
            self._warn(evaluation.solution_problem)
        before = self.kept
        if not evaluation.solution or not self._improves(evaluation.metrics):
            return 0.0
        try:
            kept = KeptSolution(
                program=id, metrics=evaluation.metrics, description=describe_solution(evaluation.solution)
            )
            self.adopt(kept, evaluation.solution)
        except (ValueError, TypeError, LookupError, RecursionError):  # It comes from a sandbox.
            self._warn("could not be read")
            return 0.0
        if before is None:
            return 0.0
        metric = self._database.ranking.find_deciding_objective(kept.metrics, before.metrics).metric
        return abs(kept.metrics[metric] - before.metrics[metric])

    def adopt(self, kept: KeptSolution, text: str) -> None:
        """Store a solution if it is the best by this run's ranking."""
        if not self._improves(kept.metrics):
            return
        plain = to_plain_solution(text)
        self._kept, self._text = kept, text
        self._database.store(self._database.log.put, SOLUTION, {"kept": kept, "text": text})
        if self.plan:
            self.plan.adopt(kept, text)
        else:
            self._write_file(plain)

    def _follow_plan(self) -> None:
        if self.plan and self.plan.kept:
            self.adopt(self.plan.kept, self.plan.text)

    def _improves(self, metrics: Metrics) -> bool:
        ranking = self._database.ranking
        if ranking.checked(Evaluation(metrics=metrics)).error:  # A stage may rank by other metrics than its plan.
            return False
        return self._kept is None or ranking.beats(metrics, self._kept.metrics)

    def _write_file(self, plain: object) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            draft = self._file.with_suffix(".draft")
            draft.write_text(json.dumps(to_plain(plain)) + "\n")
            draft.replace(self._file)
            self._is_written = True
        except OSError as error:
            self._is_written = False
            self._database.notify(f"The solution could not be written to {self._file}: {error.strerror}.", warning=True)

    def _warn(self, problem: str) -> None:
        """Say why a solution was not kept, once for each cause."""
        if problem not in self._problems:
            self._problems.add(problem)
            self._database.notify(
                f'A solution was not kept, because it {problem[:200]}. Return a small form of it as "solution", in '
                'numbers, strings, lists, dicts or NumPy arrays, or return "solution": None to keep none.',
                warning=True,
            )


def read_solution(database: ProgramDatabase) -> tuple[KeptSolution, str] | None:
    """Return the solution that a run has stored, with its text."""
    stored = database.log.get(SOLUTION)
    return (from_plain(KeptSolution, stored["kept"]), stored["text"]) if stored else None


def make_import_optional(sources: Sources, program: Program) -> Program:
    """Give `best_solution` a fallback in files that did not need Evolve, so that their patch runs without it."""
    for path, file in sources.files.items():
        if file.document.is_python and not any(name.split(".")[0] == "evolve" for name in file.imported.values()):

            def add_fallback(found: re.Match[str], unit: str = file.unit) -> str:
                text = _OPTIONAL_IMPORT.format(unit=unit, statement=found["import"], name=_name_of(found))
                return found[0] if found["try"] else "\n".join(found["indent"] + line for line in text.split("\n"))

            program = _replace_imports(sources, program, path, add_fallback)
    return program


def _name_of(found: re.Match[str]) -> str:
    return found["name"] or "best_solution"


def _replace_imports(sources: Sources, program: Program, path: str, new: Callable[[re.Match[str]], str]) -> Program:
    targets = {target.id: _IMPORT.sub(new, program.targets[target.id]) for target in sources.files[path].targets}
    helpers = {path: tuple(_IMPORT.sub(new, text) for text in program.helpers[path])} if path in program.helpers else {}
    return replace(program, targets={**program.targets, **targets}, helpers={**program.helpers, **helpers})
