"""The plain data that passes between the coordinator and the code in the sandbox."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evolve.executor.worker.outcome import ScriptError
from evolve.masking import HIDDEN
from evolve.text import last_line

_SHORTEST, _PIECE = 8, 12


class Secrets:
    def __init__(self, names: Sequence[str]) -> None:
        self._values = [value for name in names if len(value := os.environ.get(name, "")) >= _SHORTEST]
        self._pieces = {
            value[at : at + _PIECE] for value in self._values for at in range(max(1, len(value) - _PIECE + 1))
        }

    def are_in(self, content: bytes) -> bool:
        return any(os.fsencode(value) in content for value in self._values)

    def hidden(self, text: str) -> str:
        covered: set[int] = set()
        for width in set(map(len, self._pieces)):
            covered.update(*(range(at, at + width) for at in range(len(text)) if text[at : at + width] in self._pieces))
        return "".join(HIDDEN * (at - 1 not in covered) if at in covered else each for at, each in enumerate(text))


FOLDER = ".evolve-scoring"
SCRIPT = f"{FOLDER}/score_by_blueprint.py"
TAP = "_evolve_tap"
"""The name under which a tapped file imports the module `tap`, and the variable that holds its folder."""
TOLERANCE, SINGLE_TOLERANCE, SLACK = 1e-9, 1e-5, 1e-12
"""Floats may differ by a share of their size, larger for 32 bits, plus a share of the largest float passed in."""

Step = Literal["profile", "record", "gather", "search", "measure", "holdout", "final", "skip"]
Origin = Literal["recorded", "generated", "drafted", "guessed"]


@dataclass(frozen=True, kw_only=True)
class FunctionTarget:
    """A target."""

    path: str
    name: str


@dataclass(frozen=True, kw_only=True)
class Case:
    """The arguments of one call."""

    subject: int
    frozen: str
    """A compressed pickle. Only the harness ever opens it."""
    origin: Origin
    seconds: float = 0.0
    """What the original takes."""
    raises: bool = False
    timed: bool = False
    warms: bool = False
    """Called once before the timed ones, so that what is set up on first use is not taken for a cache."""
    held: bool = False
    variables: "Case | None" = None
    """For this call, in place of the dossier's."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    """The tests, by their ids, as they go on the original."""

    passing: tuple[str, ...] = ()
    seconds: float = 0.0
    reaching: tuple[str, ...] = ()
    """Passing tests that call a target, as many as are quick enough to run on every candidate."""
    failing: tuple[str, ...] = ()
    first_failure: str = ""
    mendable: tuple[str, ...] = ()
    """Failing tests that call a target."""
    reaching_seconds: float = 0.0
    unimportable: Mapping[str, str] = field(default_factory=dict)
    """The files among `failing`, each with its error."""


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What has been learnt of the original."""

    cases: tuple[Case, ...] = ()
    suite: Suite = field(default_factory=Suite)
    variables: tuple[Case, ...] = ()
    """Those of a target's module that the tests had filled, as the keywords of a call."""
    bypassed: tuple[int, ...] = ()
    """For each subject, how many of its decorators the cases go past."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """The name under which each target's file was imported."""
    import_paths: tuple[str, ...] = ()
    """The project's folders that were on `sys.path` then."""
    unchecked: tuple[int, ...] = ()
    """The subjects that no case runs, which may therefore not change."""
    lines: int = 0
    missed: tuple[str, ...] = ()
    """The lines that no case runs, each as `path:number`."""
    hot: tuple[FunctionTarget, ...] = ()
    warnings: tuple[str, ...] = ()
    lack: str = ""
    """Why there are no cases."""


@dataclass(frozen=True, kw_only=True)
class ScoringRequest:
    step: Step
    subjects: tuple[FunctionTarget, ...] = ()
    originals: Mapping[str, str] = field(default_factory=dict)
    """The bytes of the targets' files, as Latin-1."""
    evaluators: tuple[str, ...] = ()
    keeps_behaviour: bool = True
    workload: str = ""
    cwd: str = "."
    """Where the workload starts."""
    tests: tuple[str, ...] = ()
    has_tests: bool = False
    tests_may_go: bool = False
    """Whether the tests may have been edited since the dossier, so that one that is gone is no failure."""
    timeout: float = 60
    """For one test, or one recorded call."""
    secrets: tuple[str, ...] = ()
    """The names of variables whose values no case may hold."""
    generator: str = ""
    """Source that defines `inputs(rng)`."""
    guesses: bool = False
    baseline: Baseline = field(default_factory=Baseline)

    def original(self, path: str) -> bytes:
        return self.originals[path].encode("latin-1")


def cause_in(report: str) -> str:
    """From pytest's report on a failure: the first of the lines that it marks at the end."""
    marked = re.findall(r"^E +(.*)(?:\nE .*)*", report, re.MULTILINE)
    return str(marked[-1]).strip() if marked else last_line(report)


class RefusalError(ScriptError):
    """Its text is the evaluation's whole error. The verdict quotes only the last line, so that one stands alone."""
