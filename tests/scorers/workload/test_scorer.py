import asyncio
from types import SimpleNamespace

from evolve.program import Evaluation, Job, OptimizeRequest, Program
from evolve.scorers.base import ScoreRequest
from evolve.scorers.function.sandboxed.messages import ScoringRequest
from evolve.scorers.workload.sandboxed.messages import ProgramRun
from evolve.scorers.workload.scorer import WorkloadBaseline, WorkloadScorer
from evolve.serialization import to_json


def test_a_gain_is_compared_with_the_original_under_the_same_load():
    async def run_on_a_busy_machine(job):
        return Evaluation(answer=to_json(ProgramRun(seconds=2 if job.files else 4)))

    scoring = ScoringRequest(step="skip", targets=(), workload="python job.py")
    scorer = WorkloadScorer(
        SimpleNamespace(
            scoring_request=scoring, optimize_request=OptimizeRequest(blueprint="algorithm_optimization", targets=())
        )
    )
    scorer._baseline = WorkloadBaseline(seconds=1)
    request = ScoreRequest(program=Program(id="a.1"), context="search", job=Job(files={"a.py": b""}, timeout=1))
    metrics = asyncio.run(scorer.score(request, run_on_a_busy_machine)).metrics
    assert metrics == {"speedup": 2, "seconds": 2, "original_seconds": 4}
