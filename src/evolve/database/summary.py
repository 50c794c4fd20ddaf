"""What a run stores beside its log: the project as it was, and a summary that can be read without a replay."""

import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from evolve.database.charges import Charge
from evolve.database.log import Log, question_usage
from evolve.database.storage import Storage
from evolve.errors import DatabaseError
from evolve.events import RunStarted
from evolve.program import Target, Usage
from evolve.result import Result
from evolve.serialization import from_plain
from evolve.source.document import Document
from evolve.source.project import Project, Sources
from evolve.source.target_file import TargetFile

BASELINE = "dossier"
"""The blob with what a blueprint's scoring has learnt of the original."""
PLAN_STATE = "ledger"
"""The blob with what a plan's stages have done and spent."""
_RUNS_RECALLED = 100
_ALIKE = 0.5


@dataclass(frozen=True, kw_only=True)
class Summary:
    started: RunStarted
    result: Result
    """While the run is live, `best` is only the search's claim."""
    progress: float = 0.0
    """From 0 to 1."""
    paused: bool = False
    steered: str = ""
    """The id of the latest steering that the run has taken up."""
    reserved: Charge = field(default_factory=Charge)
    """What a live run keeps of its budget for requests in flight, for scores and for the verdict."""
    questions: Usage = field(default_factory=Usage)
    """The part of the result's usage that went to questions about the run."""
    updated: float = field(default_factory=time.time)


def store_project(log: Log, project: Project) -> None:
    for path, file in project.sources.files.items():
        log.storage.put(log.run, f"file/{path}", file.document.content)
    log.put("hashes", hashes_of(project))


def hashes_of(project: Project) -> dict[str, str]:
    """Large data files are known by their size."""
    snapshot = project.snapshot
    return {
        **snapshot.hashes,
        **{path: hashlib.sha256(content).hexdigest() for path, content in snapshot.held.items()},
        **{path: f"{(snapshot.folder / path).stat().st_size} bytes" for path in snapshot.linked},
    }


def stored_sources(log: Log, started: RunStarted) -> Sources:
    files = []
    for path in dict.fromkeys(target.path for target in started.targets):
        content = log.storage.get(log.run, f"file/{path}")
        if content is None:
            raise DatabaseError(f"Run {log.run} is damaged: its copy of {path} is missing.")
        files.append(TargetFile(Document(path, content), [t for t in started.targets if t.path == path]))
    return Sources(files)


def recalled_lessons(storage: Storage, targets: Sequence[Target]) -> list[str]:
    """Those of the latest run whose goals have the most words in common with these, if they have many."""
    wanted, most, lessons = _words(targets), _ALIKE, []
    for run in storage.runs()[-_RUNS_RECALLED:] if wanted else ():
        with suppress(DatabaseError):  # Another run's damage must not stop this one.
            summary = stored_summary(Log(storage, run))
            words = _words(summary.started.targets) if summary and summary.result.lessons else set()
            if summary and (likeness := len(words & wanted) / len(words | wanted)) >= most:
                most, lessons = likeness, summary.result.lessons
    return lessons


def _words(targets: Sequence[Target]) -> set[str]:
    """Names count too, since "make it faster" says little."""
    return set(re.findall(r"[^\W_]{3,}", " ".join(f"{target.goal} {target.name}" for target in targets).lower()))


def store_summary(log: Log, summary: Summary) -> None:
    log.put("summary", summary)


def stored_summary(log: Log) -> Summary | None:
    """Read a run's summary. Its usage includes the questions that were asked after it was stored."""
    if not (stored := log.get("summary")):
        return None
    summary, asked = from_plain(Summary, stored), question_usage(log)
    if asked == summary.questions:
        return summary
    result = replace(summary.result, usage=summary.result.usage + asked - summary.questions)
    return replace(summary, result=result, questions=asked)


def stage_runs(log: Log) -> dict[str, str]:
    """For a plan's run, the id of each run that it started, with the name of that one's stage."""
    stages = (log.get(PLAN_STATE) or {}).get("stages", {})
    return {leg["run"]: name for name, entry in stages.items() for leg in entry["legs"]}
