"""Turns one new process into the scorer's and another into the candidate's, before any of the user's code has run."""

import os
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from evolve.executor.worker import libc
from evolve.executor.worker.confinement import kernel
from evolve.executor.worker.separation.candidate_process import CandidateProcess
from evolve.executor.worker.separation.facts import Facts
from evolve.executor.worker.separation.file_access import CandidateFiles, Folders
from evolve.executor.worker.separation.scorer_process import FOLDERS_VARIABLE, ScorerProcess
from evolve.executor.worker.solutions import offer_solution
from evolve.program import Evaluation, Job, Separation

_SET_DUMPABLE = 4


def become_scorer(separation: Separation, folders: Folders, report: Callable[[Evaluation], NoReturn]) -> ScorerProcess:
    """Make this process the scorer's. `report` ends the evaluation."""
    os.environ[FOLDERS_VARIABLE] = f"{folders.view}{os.pathsep * 2}{folders.top}"
    protect_memory()
    return ScorerProcess(separation, folders, report)


def serve_candidate(job: Job, folders: Folders, stream: socket.socket, rules: int | None) -> NoReturn:
    """Make this process the candidate's, under the Landlock `rules`, and answer the scorer on the `stream`."""
    assert job.separation
    offer_solution(job.solution, folders.temporary)
    facts = Facts(job.separation.facts, is_survey=job.separation.is_survey)
    files = CandidateFiles(job.separation, folders, facts)
    files.confine(rules)
    CandidateProcess(stream, job.separation, folders, files, facts).serve()


def protect_memory() -> None:
    """Keep the candidate from reading this process's memory. Where there is Landlock, that does it already."""
    if sys.platform == "linux":
        try:
            kernel.get_landlock_version()
        except OSError:
            libc.prctl(_SET_DUMPABLE, 0)
