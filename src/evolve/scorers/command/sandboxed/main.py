"""The entry point of the script that is generated for a command."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from evolve.coordinator import EvolutionCoordinator
from evolve.executor.worker.outcome import ScorerAnswer, ScriptError
from evolve.executor.worker.separation.clock import wall_time
from evolve.scorers.command.command_line import PythonCall
from evolve.scorers.command.sandboxed.execute import Finished, WriteCounter, run_in_shell, run_in_this_process
from evolve.scorers.command.sandboxed.messages import METRICS_VARIABLE, REPORT_NOTE, WALL_TIME, CommandRequest, Report
from evolve.scorers.command.sandboxed.metrics import Reading, choose_reading, read_sources
from evolve.serialization import from_plain, to_json

_OUTPUT_SHOWN = 2500


def handle_request(script: str, command: str, python: PythonCall | None = None) -> object:
    """Do what the job asks.

    Args:
        script: The path of the generated script, which is in a folder at the top of the project.
        command: The shell command.
        python: The call that it stands for, if it can run in this process.
    """
    request = from_plain(CommandRequest, json.loads(EvolutionCoordinator().request or "{}"))
    view = str(Path(script).parents[1])
    targets = [os.path.join(view, path) for path in request.targets]
    if request.step == "profile":
        from evolve.scorers.command.sandboxed.profile import profile_command

        return ScorerAnswer(json.dumps(profile_command(command, view)))
    if request.step == "test":
        from evolve.scorers.command.sandboxed.suite import run_suite

        os.chdir(view)
        return ScorerAnswer(to_json(run_suite(request, targets)))
    file = Path(tempfile.mkdtemp(), "metrics.json")
    os.environ[METRICS_VARIABLE], counter = str(file), WriteCounter(str(file))
    if python:
        own_file = os.path.abspath(python.file or f"{python.module.replace('.', '/')}.py")
        clock = wall_time if request.hides_clock else time.perf_counter
        finished = run_in_this_process(python, view, [path for path in targets if path != own_file], clock)
    else:
        for path in targets if request.rebuilds_targets else ():
            os.utime(path)  # Every program must take the same time to build, whichever files it has changed.
        finished = run_in_shell(command)
    if finished.code:
        raise ScriptError(_describe_failure(command, finished))
    if finished.is_ended_by_target and request.report and not request.report.is_ended_by_target:
        raise ScriptError("The code ended the process itself, before the benchmark had finished. Return instead.")
    reading = _read_metrics(request, finished, file, counter.count())
    sys.stderr.write(finished.stdout + finished.stderr)
    report = Report(
        source=reading.source,
        counts=dict(reading.counts),
        units=reading.units,
        is_ended_by_target=finished.is_ended_by_target,
        is_in_process=python is not None,
    )
    return {**reading.values, WALL_TIME: finished.seconds, REPORT_NOTE: to_json(report)}


def _read_metrics(request: CommandRequest, finished: Finished, file: Path, writes: int) -> Reading:
    """Read the source that the original used. Raises `ScriptError` if a metric is missing or is newly repeated."""
    needed = [name for name in request.ranked if name != WALL_TIME]
    content = file.read_bytes() if file.is_file() else b""
    text = content.decode(json.detect_encoding(content), errors="replace")
    readings = read_sources(
        finished.stdout, text, writes, "".join(needed[:1]), request.report.counts if request.report else ()
    )
    if request.report is None:
        reading = choose_reading(readings, needed)
    else:
        reading = next((each for each in readings if each.source == request.report.source), Reading("none"))
        reading = reading.convert_times(request.report.units)
        for name in reading.values:
            if name in needed and reading.units.get(name) != request.report.units.get(name):
                ours, theirs = (each.units.get(name, "no unit") for each in (reading, request.report))
                raise ScriptError(
                    f'"{name}" was printed with {ours}, and for the original with {theirs}. '
                    "The benchmark must always print it in one unit."
                )
            if reading.counts[name] > 1 and request.report.counts.get(name, 2) <= 1:
                raise ScriptError(
                    f'"{name}" was reported {reading.counts[name]} times, and the original reports it once. '
                    "Only the benchmark may report a metric."
                )
    if missing := [name for name in needed if name not in reading.values]:
        remedy = "" if request.report else _suggest_metrics(missing[0], list(reading.values))
        raise ScriptError(f'The command gave no value for "{missing[0]}".{_format_output(finished)}{remedy}')
    return reading


def _suggest_metrics(missing: str, found: Sequence[str]) -> str:
    choices = ", ".join([*found[:20], WALL_TIME])
    return (
        f"\nHave it print a line such as {missing}=0.5, or choose another `primary_metric`. It gives: {choices}."
        f"\nTo make it faster, use: --primary-metric {WALL_TIME} --direction minimize"
    )


def _describe_failure(command: str, finished: Finished) -> str:
    number = -finished.code if finished.code < 0 else finished.code - 128
    is_signal = number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGBUS, signal.SIGILL, signal.SIGKILL)
    how = f"was ended by {signal.Signals(number).name}" if is_signal else f"exited with {finished.code}"
    return f"The command `{command}` {how}.{_format_output(finished)}"


def _format_output(finished: Finished) -> str:
    """Return the end of standard output, and both ends of standard error, since a compiler's first error counts."""
    errors, half = finished.stderr.strip(), _OUTPUT_SHOWN // 2
    if len(errors) > _OUTPUT_SHOWN:
        errors = f"{errors[:half]}\n...\n{errors[-half:]}"
    output = "\n".join(filter(None, (finished.stdout[-half:].strip(), errors)))
    return f" Its output:\n{output}" if output else " It printed nothing."
