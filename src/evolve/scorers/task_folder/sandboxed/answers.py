"""Reads an evaluator's answer, in each tool's form."""

import json
import math
import numbers
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evolve.scorers.task_folder.sandboxed.task import METRIC


@dataclass(frozen=True)
class Answer:
    """What an evaluator said of a program."""

    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    error: str = ""

    def followed_by(self, later: "Answer") -> "Answer":
        """Merge the next stage's answer into this one. As in those tools, flags become numbers."""
        metrics = {name: float(value) for name, value in (self.metrics | later.metrics).items() if name != "error"}
        return Answer(metrics, self.notes | later.notes, later.error)

    def reaches(self, threshold: float) -> bool:
        """Tell whether a cascade goes on. Without a combined score, the mean of all but `error` decides."""
        values = [value for name, value in self.metrics.items() if name != "error"]
        return bool(values) and self.metrics.get(METRIC, sum(values) / len(values)) >= threshold

    def compute_score(self, features: Collection[str]) -> float | None:
        """Return the combined score, or else the mean of the numbers that are no features, if there are any."""
        usable = {
            name: value for name, value in self.metrics.items() if type(value) is not bool and not math.isnan(value)
        }
        values = [value for name, value in usable.items() if name not in features] or [*usable.values()]
        return self.metrics.get(METRIC, sum(values) / len(values) if values else None)


def read_returned(value: Any) -> Answer:
    """Read what `evaluate()` returned: a dict, or an `EvaluationResult`."""
    returned = value if isinstance(value, Mapping) else getattr(value, "metrics", None)
    if not isinstance(returned, Mapping):
        return Answer(error=f"The evaluator returned {type(value).__name__}, and not a dict of metrics.")
    metrics, notes = _split(returned)
    artifacts = dict(getattr(value, "artifacts", None) or {})
    if isinstance(notes.get("artifacts"), Mapping):
        artifacts |= notes.pop("artifacts")
    error = notes.pop("error", None)
    # A number named `error` may be a measurement. With no other number, it is how those tools write a failure.
    is_flagged = metrics.get("error") is True or metrics.get("timeout") is True
    is_only_an_error = metrics.keys() == {"error"} and metrics["error"] == 0
    if not error and (is_flagged or is_only_an_error or (artifacts.get("error") and metrics.get(METRIC, 0) <= 0)):
        error = artifacts.pop("error", None) or f"The evaluator returned {metrics}."
    return Answer(metrics, notes | artifacts, str(error or ""))


def read_results_folder(folder: Path) -> Answer | None:
    """Read ShinkaEvolve's two files, if they are there. Only the score and what is public are taken."""
    try:
        written, correct = (json.loads((folder / name).read_bytes()) for name in ("metrics.json", "correct.json"))
    except (OSError, ValueError):
        return None
    metrics, notes = _split({**(written.get("public") or {}), METRIC: written.get(METRIC)})
    if feedback := written.get("text_feedback"):
        notes["feedback"] = feedback
    error = "" if correct.get("correct") else correct.get("error") or "The evaluator found the program incorrect."
    return _require_score(metrics, notes, error or _get_text(written, "error"))


def read_printed(output: str) -> Answer | None:
    """Read the JSON object that SkyDiscover's `evaluate.sh` prints, if the output ends with one."""
    printed = None
    for text in (output.strip().rpartition("\n")[2], output):
        with suppress(ValueError):
            printed = json.loads(text)
    if not isinstance(printed, dict):
        return None
    metrics, notes = _split({METRIC: printed.get(METRIC), **(printed.get("metrics") or {})})
    notes |= printed.get("artifacts") or {}
    status = printed.get("status", "success")
    has_failed = status != "success" or (notes.get("error") and metrics.get(METRIC, 0) <= 0)
    error = (notes.pop("error", None) or f'The evaluator\'s status is "{status}".') if has_failed else ""
    return _require_score(metrics, notes, _get_text(printed, "error") or error)


def _get_text(values: Mapping[str, Any], name: str) -> str:
    return text if isinstance(text := values.get(name), str) else ""


def _require_score(metrics: dict[str, float], notes: dict[str, Any], error: object) -> Answer:
    """Return an answer that has failed if it has no score, since a 0 in its place would beat any negative one."""
    notes.pop(METRIC, None)
    return Answer(metrics, notes, str(error or ("" if METRIC in metrics else f"The evaluator gave no {METRIC}.")))


def _split(values: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """Divide values into the numbers and the rest."""
    metrics: dict[str, Any] = {}
    notes = {}
    for name, value in values.items():
        plain = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(plain, numbers.Real):
            metrics[name] = plain
        else:
            notes[name] = value
    return metrics, notes
