import asyncio
import importlib
import sys

import pytest
from people import SCRIPT

from evolve import evolve, main_entrypoint
from evolve.coordinator import EvolutionCoordinator

PUBLIC = {
    "evolve": (
        "Engine Evolution ExplorationStrategy OptimizationStrategy ResourceBudget Result "
        "best_solution check evolve holdout main_entrypoint run"
    ),
    "evolve.database": "LinearSamplingStrategy Program ProgramDatabase RandomSamplingStrategy SamplingStrategy Storage",
    "evolve.dspy": "CodeImprovementModule CodeImprover code_improvement_desc",
    "evolve.executor": "Evaluation Executor Job LocalExecutor SandboxSettings UnsandboxedExecutor",
    "evolve.integrations.github": "IssueHandler",
    "evolve.testing": "ExecutorContract ProposerContract ScorerContract StorageContract StrategyContract",
    "evolve.proposers": "Proposal ProposalRequest Proposer",
    "evolve.scorers": "RunJob ScoreRequest Scorer ScorerReport ScorerSetup ScriptScorer",
}
DOCUMENTED_ERRORS = (
    "AgentError AiderError ConfigurationError ConvergenceError DSPyError DatabaseError EvolutionError EvolveError "
    "ExecutionError IntegrationError InvalidConfigError MissingAPIKeyError NoImprovementError RejectedError "
    "SandboxError TimeoutError "
)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, each) for each in module.__all__)


@pytest.mark.parametrize(
    "path",
    [
        "evolve.config.EvolveConfig",
        "evolve.coordinator.EvolutionCoordinator",
        "evolve.executor.swerex.SWEReXExecutor",
        *(f"evolve.errors.{name}" for name in DOCUMENTED_ERRORS.split()),
    ],
)
def test_the_other_documented_imports_work(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(module), name).__name__ == name


def test_there_is_one_coordinator_and_it_can_be_reset():
    main_entrypoint(lambda: 1)
    assert EvolutionCoordinator().entry_points
    EvolutionCoordinator().reset()
    assert not EvolutionCoordinator().entry_points


def test_a_target_is_returned_as_it_is():
    assert evolve(goal="g", iterations=2)(len) is len
    assert evolve(len) is len


def test_a_plain_call_gives_the_last_stage():
    @main_entrypoint(iterations=2)
    def staged(x):
        yield 0
        yield x

    @main_entrypoint
    async def waited():
        yield 0
        yield 5

    assert (staged(4), asyncio.run(waited())) == (4, 5)


def test_a_plain_run_imports_only_the_decorators_and_writes_nothing(user):
    user.write(f"import sys\nbefore = set(sys.modules)\n{SCRIPT}print(*set(sys.modules) - before)")
    metrics, loaded = user.types("python", "main.py").stdout.splitlines()
    assert metrics == "{'fitness': -6}"
    assert {name for name in loaded.split() if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "evolve",
        "evolve.coordinator",
    }
    assert [file.name for file in user.folder.iterdir()] == ["main.py"]
