"""What a run stores beside its log: the project as it was, and a summary that can be read without a replay."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from evolve.database.charges import Charge
from evolve.database.log import Log, read_question_usage
from evolve.database.storage import Storage
from evolve.errors import DatabaseError
from evolve.events import RunStarted
from evolve.program import Target, Usage, VerdictProgress
from evolve.result import Result, Version
from evolve.serialization import from_plain
from evolve.source.document import Document
from evolve.source.file_hashes import describe_files, hash_like, is_sha256
from evolve.source.project import Project, Sources
from evolve.source.target_file import TargetFile

SUMMARY = "summary"
BASELINE = "dossier"
"""The name of the blob with the baseline: what the scorer knows about the original function."""
PLAN_STATE = "ledger"
"""The blob with what a plan's stages have done and spent."""
Ending = Literal["stopping", "confirming"]
"""What a live run does once its search is over: finish the work in flight, and then give the verdict."""
HOT_SPOT_STATE, WORKLOAD_TIME = "hot spots", "workload time"
"""The blobs with a whole program's gains so far, and with its time before and after."""
_RUNS_RECALLED = 100
_MIN_SIMILARITY = 0.5


@dataclass(frozen=True, kw_only=True)
class PendingReply:
    """A model's reply that is still arriving."""

    model: str
    is_writing: bool
    """Whether the model has finished reasoning and begun its answer."""
    seconds: float
    tokens: int
    """An estimate of what has arrived."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The state of a run, stored so that it can be shown without reading the log."""

    started: RunStarted
    result: Result
    """The result so far. While the run is live, its `best` has not been measured again."""
    progress: float = 0.0
    """From 0 to 1."""
    verdict: VerdictProgress | None = None
    """How far the verdict has come, while it is being given."""
    replies: list[PendingReply] = field(default_factory=list)
    """The replies that a live run waits for, oldest first."""
    paused: bool = False
    ending: Ending | None = None
    owner: str = ""
    """The holder of the run's lease, which tells a reader on the same machine whether the process is alive."""
    leader: Version | None = None
    """The search's best program, whatever the verdict says of it."""
    original: Version | None = None
    """The original as the search measured it."""
    began: float | None = None
    """The time of the run's first start, which a resume does not change."""
    caps: Mapping[str, float] = field(default_factory=dict)
    """For a plan, the limits of all its stages together, by setting."""
    used: Mapping[str, float] = field(default_factory=dict)
    """How much of each budget is used, by setting."""
    steered: str = ""
    """The id of the latest steering request that the run has handled."""
    reserved: Charge = field(default_factory=Charge)
    """What a live run keeps of its budget for requests in flight, for scores and for the verdict."""
    questions: Usage = field(default_factory=Usage)
    """The part of the result's usage that went to questions about the run."""
    updated: float = field(default_factory=time.time)


def store_project(log: Log, project: Project) -> None:
    """Store the files that contain targets, and the hashes of all the project's files."""
    for path, file in project.sources.files.items():
        log.storage.put(log.run, f"file/{path}", file.document.content)
    log.put("hashes", hashes_of(project))


def hashes_of(project: Project, stored: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the hash of each file, by path, in a form that `is_same_content` can compare with a run's `stored`."""
    snapshot, stored = project.snapshot, stored or {}
    older = (path for path, each in stored.items() if is_sha256(each) and path in snapshot.hashes)
    return {
        **snapshot.hashes,
        **{path: hash_like(stored[path], snapshot.read(path)) for path in older},
        **{path: hash_like(stored.get(path, ""), content) for path, content in snapshot.held.items()},
        **describe_files(snapshot.root, [*snapshot.linked, *snapshot.external]),
    }


def load_sources(log: Log, started: RunStarted) -> Sources:
    """Rebuild a run's target files from its stored copies."""
    files = []
    for path in dict.fromkeys(target.path for target in started.targets):
        content = log.storage.get(log.run, f"file/{path}")
        if content is None:
            raise DatabaseError(f"Run {log.run} is damaged: its copy of {path} is missing.")
        files.append(TargetFile(Document(path, content), [t for t in started.targets if t.path == path]))
    return Sources(files)


def recall_lessons(storage: Storage, targets: Sequence[Target]) -> list[str]:
    """Return the lessons of the run whose goals are most like these, if any is similar enough. The latest wins ties."""
    wanted, most, lessons = _extract_words(targets), _MIN_SIMILARITY, []
    for run in storage.runs()[-_RUNS_RECALLED:] if wanted else ():
        with suppress(DatabaseError):  # Another run's damage must not stop this one.
            summary = load_summary(Log(storage, run))
            words = _extract_words(summary.started.targets) if summary and summary.result.lessons else set()
            if summary and (likeness := len(words & wanted) / len(words | wanted)) >= most:
                most, lessons = likeness, summary.result.lessons
    return lessons


def _extract_words(targets: Sequence[Target]) -> set[str]:
    """Return the words of the targets' goals and names. Names count because "make it faster" says little."""
    return set(re.findall(r"[^\W_]{3,}", " ".join(f"{target.goal} {target.name}" for target in targets).lower()))


def store_summary(log: Log, summary: Summary) -> None:
    """Store a run's summary, replacing the previous one."""
    log.put(SUMMARY, summary)


def load_summary(log: Log) -> Summary | None:
    """Read a run's summary. Its usage includes the questions that were asked after it was stored."""
    if not (stored := log.get(SUMMARY)):
        return None
    summary, asked = from_plain(Summary, stored), read_question_usage(log)
    if asked == summary.questions:
        return summary
    result = replace(summary.result, usage=summary.result.usage + asked - summary.questions)
    return replace(summary, result=result, questions=asked)


def abandon(result: Result, verdict: str) -> Result:
    """Return the result of a run whose process ended before the verdict, together with any stage that was live."""
    stages = [replace(each, status="stopped") if each.status == "running" else each for each in result.stages]
    return replace(result, status="interrupted", verdict=verdict, stages=stages)


def find_stage_attempt(plan: Log, run: str) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the stage that a run belongs to, and what its plan has noted of that run."""
    stages = (plan.get(PLAN_STATE) or {}).get("stages", {})
    attempts = ((name, attempt) for name, entry in stages.items() for attempt in entry["legs"])
    return next(((name, attempt) for name, attempt in attempts if attempt["run"] == run), (None, {}))


def list_stage_runs(log: Log) -> dict[str, str]:
    """Map the id of each run that a plan started to the name of its stage."""
    stages = (log.get(PLAN_STATE) or {}).get("stages", {})
    return {attempt["run"]: name for name, entry in stages.items() for attempt in entry["legs"]}
