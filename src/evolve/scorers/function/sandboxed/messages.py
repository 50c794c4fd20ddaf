"""The plain data that passes between the coordinator and the code in the sandbox."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evolve.executor.worker.outcome import ScriptError
from evolve.masking import HIDDEN
from evolve.text import last_line

_MIN_SECRET_LENGTH, _PIECE_LENGTH = 8, 12


FOLDER = ".evolve-scoring"
SCRIPT = f"{FOLDER}/score_by_blueprint.py"
RECORDER = "_evolve_tap"
"""The module name under which instrumented code imports `tap.py`, and the environment variable for its folder."""
TOLERANCE = 1e-9
"""The relative difference that is allowed between two floats."""
FLOAT32_TOLERANCE = 1e-5
"""The same for floats of 32 bits or fewer."""
ABSOLUTE_TOLERANCE = 1e-12
"""The absolute difference that is allowed, as a share of the largest float among the arguments."""

Step = Literal["record", "gather", "confirm", "search", "measure", "holdout", "full", "challenge", "last", "skip"]
"""`full` is the check for a program that takes the lead, and `challenge` adds the model's inputs to it. `last` is what
is left for a finalist. `confirm` runs the tests that call a target on the original, apart from the others."""
MIN_CASES = 5
"""With fewer inputs than this, a match is too little evidence."""
TOO_FEW = f"Fewer than {MIN_CASES} different inputs"
FAILED_TEST = "It fails the test"
MISMATCH = "It does not behave as the original does."
"""The first line of an error that goes on with a counterexample."""
MISSING_FIELD = "missing field"
"""The note on a difference that does not count, since the input lacks what all the recorded ones have."""
Origin = Literal["recorded", "enlarged", "generated", "drafted", "guessed"]
REALISTIC: tuple[Origin, ...] = ("recorded", "enlarged", "drafted")
"""The origins of the cases that decide speed."""


@dataclass(frozen=True, kw_only=True)
class FunctionTarget:
    """A function to improve, named by its file and its qualified name."""

    path: str
    name: str


@dataclass(frozen=True, kw_only=True)
class Case:
    """The arguments of one call."""

    target_index: int = field(metadata={"stored_as": "subject"})
    """The position of the called function in `ScoringRequest.targets`."""
    packed: str = field(metadata={"stored_as": "frozen"})
    """The arguments as a compressed pickle in Base64. It is only ever opened inside the sandbox."""
    origin: Origin
    seconds: float = 0.0
    """How long the original takes."""
    raises: bool = False
    timed: bool = False
    weight: float = 0.0
    """How many of a workload's calls it stands for. Once roles are assigned, only a timed sample has weights."""
    is_warmup: bool = field(default=False, metadata={"stored_as": "warms"})
    """Whether it runs once before the timed cases, so that setup on first use is not mistaken for a cache."""
    is_held_out: bool = field(default=False, metadata={"stored_as": "held"})
    variables: "Case | None" = None
    """Module variables to use for this call instead of the baseline's."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    """The results of the project's tests on the original. Tests are named by their pytest ids."""

    passing: tuple[str, ...] = ()
    seconds: float = 0.0
    reaching: tuple[str, ...] = ()
    """Passing tests that call a target, as many as are quick enough to run on every candidate."""
    failing: tuple[str, ...] = ()
    first_failure: str = ""
    fixable: tuple[str, ...] = field(default=(), metadata={"stored_as": "mendable"})
    """Failing tests that call a target."""
    reaching_seconds: float = 0.0
    """How long `reaching` takes apart from the other tests, or 0 until that has been tried on the original."""
    unimportable: Mapping[str, str] = field(default_factory=dict)
    """The files among `failing`, each with its error."""


@dataclass(frozen=True)
class TimingTraits:
    """The properties of a version that decide how it can be timed fairly."""

    initializes: bool
    """Whether the first call changes any state."""
    keeps_state: bool
    """Whether later calls change any state."""
    is_parallel: bool


@dataclass(frozen=True, kw_only=True)
class Callee:
    """A function of the project that runs during the timed calls."""

    path: str
    line: int
    share: float
    """Its share of the time, with all that it calls."""
    calls: int


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What is known of the original function: its inputs, its tests and its coverage."""

    cases: tuple[Case, ...] = ()
    suite: Suite = field(default_factory=Suite)
    variables: tuple[Case, ...] = ()
    """The module variables that the tests had set, each packed as the keyword arguments of a call."""
    host_test: str = ""
    """The test inside which the calls are made, if they cannot be replayed alone."""
    bypassed: tuple[int, ...] = ()
    """For each target, how many of its decorators the cases skip."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """The name under which each target's file was imported."""
    import_paths: tuple[str, ...] = ()
    """The project's folders that were on `sys.path` then."""
    libraries: tuple[str, ...] = ()
    """The modules from outside the project that unpacking the recorded calls imports."""
    unchecked: tuple[int, ...] = ()
    """The indexes of the targets that no case runs. A candidate may not change them."""
    lines: int = 0
    missed: tuple[str, ...] = ()
    """The lines that no case runs, each as `path:number`."""
    traits: TimingTraits | None = None
    workload_calls: int = 0
    """About how often the workload calls the targets."""
    callees: tuple[Callee, ...] = ()
    arguments: tuple[str, ...] = ()
    """Descriptions of a few timed calls that are not held out."""
    time: float = 1_700_000_000
    """What `time.time()` gave after the recording. Every replayed call starts from it."""
    monotonic_time: float = 1000
    """The same for `time.monotonic()`."""
    machine: str = ""
    """The sandbox's `Machine`, as JSON."""
    warnings: tuple[str, ...] = ()
    why_no_cases: str = field(default="", metadata={"stored_as": "lack"})


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """What the full check found out about a candidate that has passed it. Lines are given as `path:number`."""

    further_inputs: int = 0
    """On how many inputs beyond the baseline's it matched the original."""
    lines: int = 0
    missed: tuple[str, ...] = ()
    """The lines that no input ran."""
    unchecked: tuple[str, ...] = ()
    """Those of the missed lines that are new code. A candidate that has any cannot win."""
    missing_field: str = ""
    slowdown: float = 0.0
    """How many times as long as the original it takes on `slowest_call`."""
    slowest_call: str = ""


@dataclass(frozen=True, kw_only=True)
class ScoringRequest:
    """Tells the code in the sandbox what to do in one job."""

    step: Step
    targets: tuple[FunctionTarget, ...] = ()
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
    """Whether the tests may have been edited since the baseline, so that a missing test is no failure."""
    timeout: float = 60
    """The seconds that one test, or one recorded call, may take."""
    secrets: tuple[str, ...] = ()
    """The names of variables whose values no case may hold."""
    generator: str = ""
    """Source that defines `inputs(rng)`: the first inputs of a target, or more with which to check a candidate."""
    guesses: bool = False
    """Whether to guess inputs for a target that has none."""
    baseline: Baseline = field(default_factory=Baseline)
    report: CheckReport = field(default_factory=CheckReport)
    """The result of the `full` step, which the `last` step completes."""

    @property
    def is_measured(self) -> bool:
        """Whether calls are measured for their time or their memory."""
        return not {"speed", "memory"}.isdisjoint(self.evaluators)

    def limit_inputs(self, count: int) -> int:
        """Return how many of `count` inputs to make. Inside a test each call needs a process, so there are fewer."""
        return count // 6 if self.baseline.host_test else count

    def original_source(self, path: str) -> bytes:
        """Return the original content of a target's file."""
        return self.originals[path].encode("latin-1")


class Secrets:
    """The values of the named environment variables, which must not leave the sandbox."""

    def __init__(self, names: Sequence[str]) -> None:
        self._values = [value for name in names if len(value := os.environ.get(name, "")) >= _MIN_SECRET_LENGTH]
        self._pieces = {
            value[at : at + _PIECE_LENGTH]
            for value in self._values
            for at in range(max(1, len(value) - _PIECE_LENGTH + 1))
        }

    def appear_in(self, content: bytes) -> bool:
        """Return whether the bytes contain any of the secrets."""
        return any(os.fsencode(value) in content for value in self._values)

    def redact(self, text: str) -> str:
        """Return the text with each secret hidden, even where only a part of it appears."""
        covered: set[int] = set()
        for width in set(map(len, self._pieces)):
            covered.update(*(range(at, at + width) for at in range(len(text)) if text[at : at + width] in self._pieces))
        parts = []
        for at, character in enumerate(text):
            if at not in covered:
                parts.append(character)
            elif at - 1 not in covered:
                parts.append(HIDDEN)
        return "".join(parts)


def extract_cause(report: str) -> str:
    """Return the cause from pytest's report of a failure: the first line of its last block of `E` lines."""
    marked = re.findall(r"^E +(.*)(?:\nE .*)*", report, re.MULTILINE)
    return str(marked[-1]).strip() if marked else last_line(report)


class RefusalError(ScriptError):
    """The code was rejected, and the message is the evaluation's whole error.

    The verdict quotes only the last line, so that line must make sense alone.
    """
