import json
from types import SimpleNamespace

import pytest

from evolve.config_sources import Layer
from evolve.errors import InvalidConfigError
from evolve.program import OptimizeRequest
from evolve.runner.optimize import load_optimize
from evolve.runner.request import request_for
from evolve.scorers import ScriptScorer
from evolve.scorers.function.scorer import FunctionScorer
from evolve.scorers.judge import JudgedScorer
from evolve.scorers.prompt.scorer import PromptScorer
from evolve.testing import ScorerContract

SHORTEST = """
from dataclasses import replace
from evolve.scorers import ScorerReport, ScriptScorer

class Shortest(ScriptScorer):
    async def score(self, request, run_job):
        evaluation = await super().score(request, run_job)
        return replace(evaluation, metrics={**evaluation.metrics, "length": len(request.program.code)})

    def report(self, winner):
        return ScorerReport(checked=[f"It has {len(winner.code)} characters."])
"""


def always(text):
    async def ask(messages, purpose):
        return SimpleNamespace(text=text, cut_off=False)

    return ask


def load(user, **fields):
    """The project and the specification that `evolve optimize` would have."""
    request = request_for(OptimizeRequest(**fields), Layer("flags", user.folder, {}), user.folder)
    return load_optimize(request, user.folder.parent / "snapshot")[1:]


class TestScriptScorer(ScorerContract):
    @pytest.fixture
    def scorer(self):
        return ScriptScorer()


class TestJudgedScorer(ScorerContract):
    metric = "clarity"

    @pytest.fixture
    def ask(self):
        return always("Score: 7")

    @pytest.fixture
    def scorer(self):
        return JudgedScorer(ScriptScorer(), {"clarity": "Is it clear?"})


class OptimizeContract(ScorerContract):
    @pytest.fixture
    def project(self, loaded):
        return loaded[0]


class TestFunctionScorer(OptimizeContract):
    metric = "simplicity"

    @pytest.fixture
    def loaded(self, user):
        user.write("def negate(flag: bool) -> bool:\n    return not flag\n", "flags.py")
        return load(user, blueprint="refactor", targets=("flags.py::negate",))

    @pytest.fixture
    def broken_code(self):
        return "def negate(flag: bool) -> bool:\n    return flag"

    @pytest.fixture
    def scorer(self, loaded):
        return FunctionScorer(loaded[1])


class TestPromptScorer(OptimizeContract):
    metric = "accuracy"

    @pytest.fixture
    def loaded(self, user):
        user.write('PROMPT = "Is {word} a noun?"\n', "prompts.py")
        examples = ({"word": f"word {number}", "expected": "yes"} for number in range(12))
        user.write("\n".join(map(json.dumps, examples)), "examples.jsonl")
        return load(user, blueprint="prompt", targets=("prompts.py::PROMPT",))

    @pytest.fixture
    def broken_code(self):
        return 'PROMPT = "Is it a noun?"'

    @pytest.fixture
    def ask(self):
        return always("yes")

    @pytest.fixture
    def scorer(self, loaded):
        return PromptScorer(loaded[1])


def test_a_users_own_scorer_adds_a_metric_and_a_sentence(user, model):
    user.write(SHORTEST, "shortest.py")
    result = user.run(scorer="shortest:Shortest")
    assert result.improved and result.checked == [f"It has {result.best.metrics['length']:.0f} characters."]
    with pytest.raises(InvalidConfigError, match="its `scorer` was another"):
        user.run(2, resume=True, scorer="script")
