"""The entry point of the script that `evolve optimize` generates. A job is for the whole program or for functions."""

import json

from evolve.coordinator import EvolutionCoordinator
from evolve.executor.worker.outcome import ScorerAnswer
from evolve.scorers.function.sandboxed import main as functions
from evolve.scorers.function.sandboxed.messages import RefusalError, Secrets
from evolve.scorers.function.sandboxed.pytest_runner import SuiteRunner, require_all_tests_pass
from evolve.scorers.workload.sandboxed.command import observe_command
from evolve.scorers.workload.sandboxed.messages import PREFIX, Profile, ProgramRun, WorkloadRequest
from evolve.serialization import from_plain, to_json


def handle_request() -> object:
    """Run the job's request, and return its answer. Secrets are hidden in a refusal."""
    text = EvolutionCoordinator().request
    if not text.startswith(PREFIX):
        return functions.handle_request()
    request = from_plain(WorkloadRequest, json.loads(text.removeprefix(PREFIX)))
    try:
        return ScorerAnswer(to_json(_act(request)))
    except RefusalError as error:
        raise RefusalError(Secrets(request.scoring.secrets).redact(str(error))) from None


def _act(request: WorkloadRequest) -> Profile | ProgramRun:
    scoring = request.scoring
    if request.action == "profile":
        from evolve.scorers.workload.sandboxed.profile import profile_program

        return profile_program(scoring)
    if request.action == "run":
        return observe_command(scoring, request.modules)
    if request.action == "require_tests":
        require_all_tests_pass(scoring)
        return ProgramRun(seconds=0)
    passed = {id: outcome.seconds for id, outcome in SuiteRunner(scoring).run_tests().items() if outcome.passed}
    return ProgramRun(seconds=sum(passed.values()), passing=tuple(passed))
