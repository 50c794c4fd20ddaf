import shutil
from pathlib import Path

import pytest
from scripted import answer

from evolve.database import ProgramDatabase
from evolve.database.strategies import STRATEGIES
from evolve.events import Limits
from evolve.executor import LocalExecutor, UnsandboxedExecutor
from evolve.proposers.builtin import BuiltinProposer
from evolve.proposers.llm.endpoint import Endpoint
from evolve.proposers.model import Lessons, ModelProposer, ModelRouter, PromptBuilder
from evolve.proposers.model.steps import Phase
from evolve.ranking import Ranking
from evolve.search.budget import Budget
from evolve.search.request_limiter import RequestLimiter
from evolve.testing import ExecutorContract, ProposerContract, StrategyContract


class TestLocal(ExecutorContract):
    @pytest.fixture
    def executor(self):
        return LocalExecutor()


class TestUnsandboxed(ExecutorContract):
    confines = False

    @pytest.fixture
    def executor(self):
        return UnsandboxedExecutor()


class TestStrategies(StrategyContract):
    @pytest.fixture(params=STRATEGIES)
    def strategy(self, request):
        return STRATEGIES[request.param]()


class TestBuiltinProposer(ProposerContract):
    @pytest.fixture
    def proposer(self):
        return BuiltinProposer()


class TestModelProposer(ProposerContract):
    @pytest.fixture
    def proposer(self, model):
        model.script(answer(2))
        endpoint, database = Endpoint(model="scripted", api_base=model.url), ProgramDatabase()
        models = ModelRouter([endpoint], database, RequestLimiter(Budget(Limits(), database), 4))
        return ModelProposer(models, [Phase(briefing=PromptBuilder(ranking=Ranking()))], Lessons(models, interval=0))


def test_the_example_database_passes_its_suite_and_serves_a_run(user):
    shutil.copytree(Path(__file__).parents[1] / "examples" / "own_database", user.folder, dirs_exist_ok=True)
    assert "6 passed" in user.types("python", "-m", "pytest", "-q").stdout
    user.types("python", "main.py", "--evolve", "--iterations", 5)
    assert len(user.exported()) == 6
