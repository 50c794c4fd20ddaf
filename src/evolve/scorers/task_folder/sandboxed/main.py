"""Runs a task's evaluator as its own tool would, and returns what an entry point returns."""

import importlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from evolve.coordinator import EvolutionCoordinator
from evolve.executor.worker.outcome import ScriptError, evaluation_from_error
from evolve.executor.worker.solutions import SOLUTION, start_stage
from evolve.executor.worker.text import Redactor
from evolve.scorers.task_folder.sandboxed import stand_ins
from evolve.scorers.task_folder.sandboxed.answers import Answer, read_printed, read_results_folder, read_returned
from evolve.scorers.task_folder.sandboxed.task import METRIC, OUTCOME_NOTE, SCORE_OF_NO_PROGRAM, Outcome, TaskSpec
from evolve.scorers.task_folder.sandboxed.tracebacks import hide_source

_OUTPUT_SHOWN = 2000


class _SourceHider(Redactor):
    """Takes the evaluator's lines out of a traceback before it is shortened, which might cut a frame in two."""

    def __init__(self, root: Path, task: TaskSpec) -> None:
        super().__init__(str(root), ())
        self._readable = task.readable

    def __call__(self, text: str, limit: int | None = None) -> str:
        return hide_source(text, self._readable)


def score(task: TaskSpec, root: Path, mode: str = "train") -> dict[str, Any]:
    """Score the program in the project at `root`, and return its metrics and notes.

    Raises:
        ScriptError: If the evaluator fails, or says that the program has. Its text quotes no line of the evaluator.
    """
    stand_ins.install()
    _replace_tracebacks(_SourceHider(root, task))
    evaluator, program = root / task.evaluator, root / task.program
    sys.path.insert(0, str(evaluator.parent))
    for path in task.container_files:
        _move_container_paths(root / path, task.container_folder, evaluator.parent)
    try:
        answer = _ask(task, evaluator, program, mode)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        answer = Answer(error=evaluation_from_error(error, _SourceHider(root, task)).error or "")
    notes = {name: _format_note(value, task) for name, value in answer.notes.items() if name not in answer.metrics}
    if answer.error:
        details = [f"{name}: {text}" for name, text in notes.items() if isinstance(text, str) and text.strip()]
        raise ScriptError("\n".join([*details, hide_source(answer.error, task.readable)]))
    if SOLUTION in notes and not isinstance(answer.notes[SOLUTION], str):
        notes[SOLUTION] = answer.notes[SOLUTION]
    combined = answer.compute_score(task.features)
    return {**answer.metrics, **notes} if combined is None else {METRIC: combined, **answer.metrics, **notes}


def _replace_tracebacks(hider: _SourceHider) -> None:
    """Make the tracebacks that the evaluator formats show the candidate's lines, which ran in another process."""

    format_as_usual = traceback.format_exc

    def format_exc(limit: int | None = None, chain: bool = True) -> str:
        if (error := sys.exc_info()[1]) and "_evolve_frames" in vars(error):
            return f"{evaluation_from_error(error, hider).error}\n"
        return format_as_usual(limit, chain)

    def print_exc(limit: int | None = None, file: IO[str] | None = None, chain: bool = True) -> None:
        print(format_exc(limit, chain), end="", file=file or sys.stderr)

    vars(traceback).update(format_exc=format_exc, print_exc=print_exc)


def _ask(task: TaskSpec, evaluator: Path, program: Path, mode: str) -> Answer:
    module = importlib.import_module(evaluator.stem) if task.protocol == "function" else None
    if not program.read_bytes().strip():
        return Answer({METRIC: SCORE_OF_NO_PROGRAM}, {"feedback": "There is no program yet. Write all of it."})
    if module:
        original = json.loads(EvolutionCoordinator().request or "null")
        return _call_stages(module, str(program), task, original and Outcome(**original))
    if task.protocol == "results folder":
        with tempfile.TemporaryDirectory() as folder:
            _run_as_main(evaluator, program, "--program_path", str(program), "--results_dir", folder)
            return read_results_folder(Path(folder)) or Answer(error="The evaluator wrote no valid result files.")
    arguments = [str(program), mode] if task.takes_mode else [str(program)]
    with _capturing_output() as captured:
        if evaluator.suffix == ".py":
            _run_as_main(evaluator, program, *arguments)
        else:
            _run_shell_script(evaluator, [str(program), mode])
        sys.stdout.flush()
        captured.seek(0)
        output = captured.read().decode(errors="replace")
    return read_printed(output) or Answer(error=f"{output[-_OUTPUT_SHOWN:]}The evaluator printed no JSON result.")


def _call_stages(module: Any, program: str, task: TaskSpec, original: Outcome | None) -> Answer:
    """Call `evaluate`, or the stages of a cascade for as long as the program reaches their thresholds.

    Each stage scores in its own way. So a program that leads the original goes on as far as the original did.
    """
    thresholds = task.thresholds if hasattr(module, "evaluate_stage1") else None
    answer = last = read_returned((module.evaluate if thresholds is None else module.evaluate_stage1)(program))
    for stages in range(1, len(thresholds or ()) + 2):
        so_far = answer.compute_score(task.features)
        if answer.error:
            return answer
        if original and original.has_own_score and original.stages == stages and METRIC not in last.metrics:
            return replace(answer, error=f"The evaluator gave no {METRIC}, only {last.metrics}.")
        stage = getattr(module, f"evaluate_stage{stages + 1}", None)
        if not (stage and thresholds and stages <= len(thresholds)):
            break
        is_ahead = original and stages < original.stages and (so_far or 0) > (original.score or 0)
        if not (is_ahead or answer.reaches(thresholds[stages - 1])):
            break
        start_stage()
        answer = answer.followed_by(last := read_returned(stage(program)))
    outcome = Outcome(
        score=None if so_far is None else float(so_far), stages=stages, has_own_score=METRIC in last.metrics
    )
    return replace(answer, notes={**answer.notes, OUTCOME_NOTE: json.dumps(asdict(outcome))})


def _run_as_main(script: Path, program: Path, *arguments: str) -> None:
    """Run a script in this process, where its libraries are loaded already. Only the script may end it."""
    sys.argv = [str(script), *arguments]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        files = [frame.filename for frame in traceback.extract_tb(ending.__traceback__)]
        if str(program) in files or vars(ending).get("_evolve_frames"):
            raise


def _run_shell_script(script: Path, arguments: list[str]) -> None:
    done = subprocess.run(["bash", script, *arguments], stderr=subprocess.PIPE, text=True, errors="replace")
    sys.stderr.write(done.stderr)
    if done.returncode:
        raise ScriptError(f"{done.stderr.rstrip()}\n{script.name} exited with {done.returncode}.")


@contextmanager
def _capturing_output() -> Iterator[IO[bytes]]:
    """Send what this process and its new children print to a file. A separated candidate's output does not go there."""
    with tempfile.TemporaryFile() as file:
        sys.stdout.flush()
        usual = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield file
        finally:
            sys.stdout.flush()
            os.dup2(usual, 1)
            os.close(usual)


def match_container_folder(folder: str) -> re.Pattern[bytes]:
    """Return a pattern for the paths that start with a container's folder."""
    return re.compile(rb"(?<![\w/.}])" + re.escape(folder.encode()) + rb"(?![\w.-])")


def _move_container_paths(file: Path, old: str, new: Path) -> None:
    """Point the paths in the sandbox's copy of a file at the folder where the evaluator really is."""

    def spell(found: re.Match[bytes]) -> bytes:
        before = found.string[: found.start()].rpartition(b"\n")[2]
        is_quoted = file.suffix == ".py" or before.count(b'"') % 2 or before.count(b"'") % 2
        return os.fsencode(new if is_quoted else shlex.quote(str(new)))

    moved = match_container_folder(old).sub(spell, file.read_bytes())
    mode = file.stat().st_mode
    file.unlink()
    file.write_bytes(moved)
    file.chmod(mode)


def _format_note(value: object, task: TaskSpec) -> object:
    """Return an artifact as text that quotes no line of the evaluator. Bytes that are no text may be a picture."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return value
    return hide_source(str(value), task.readable)
