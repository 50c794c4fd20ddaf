"""Show a run's progress on standard error: as a live view on a terminal, and as plain lines elsewhere."""

import logging
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evolve.cli.summary import describe_counts, describe_left, describe_usage, describe_verdict
from evolve.cli.terminal import format_duration, format_number, make_console, to_safe_text
from evolve.database import ProgramDatabase
from evolve.events import Alerted, Evaluated, Event, Learned, Notice, Proposed, Reranked, RunStarted, Steered
from evolve.program import TUNED, Program, ReplyProgress
from evolve.ranking import Metrics
from evolve.result import Counts
from evolve.runner.monitoring.logs import LOGGER, json_handler, log_event
from evolve.scorers import speedup
from evolve.text import CHARACTERS_IN_A_TOKEN, first_line, last_line

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 36
_SECONDS_BETWEEN_LINES = 10
_SECONDS_OF_SILENCE = 15
_MAX_REPLIES_SHOWN = 4
_STEERING_MESSAGES = {
    "guide": "Guidance: {}",
    "pause": "Paused. To continue, run `evolve continue`.",
    "continue": "Continuing.",
    "stop": "Told to stop. The verdict follows when the current candidates are scored.",
}


@contextmanager
def show_progress(*, quiet: bool = False, verbose: bool = False) -> Iterator[Callable[[ProgramDatabase], None]]:
    """Show progress within the block. Yields a function to call with the database of the run to follow."""
    progress = _Progress(quiet=quiet, verbose=verbose)
    try:
        yield progress.follow
    finally:
        progress.stop()


class _Progress:
    """Prints a run's events as they happen, and keeps the live view up to date."""

    def __init__(self, *, quiet: bool, verbose: bool) -> None:
        self._console = make_console(sys.stderr)
        self._quiet = quiet
        self._verbose = verbose
        self._live: Live | None = None
        self._gains: list[tuple[int, Metrics]] = []
        self._running: dict[str, Program] = {}
        self._counts = Counts()
        self._json: logging.Handler | None = None
        self._last_line = time.monotonic()
        self._stopped = threading.Event()
        self._is_whole_program = False

    def follow(self, database: ProgramDatabase) -> None:
        """Start to show the events of this run."""
        self._database = database
        database.subscribe(self._handle_event)

    def stop(self) -> None:
        """Remove the live view and stop printing."""
        self._stopped.set()
        if self._live:
            self._live.stop()
        if self._json:
            LOGGER.removeHandler(self._json)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, RunStarted) and event.settings.get("log_format") == "json":
            self._json = json_handler()
            LOGGER.addHandler(self._json)
            LOGGER.setLevel(logging.WARNING if self._quiet else logging.DEBUG)
        if self._json:
            log_event(self._database.run, event)
        elif isinstance(event, Alerted):
            self._print(Text("Alert: ", "yellow") + to_safe_text(event.text))
        elif isinstance(event, Notice) and event.warning:
            self._print(Text("Warning: ", "yellow") + to_safe_text(event.text))
        elif self._quiet:
            return
        elif isinstance(event, Notice):
            self._print(to_safe_text(event.text, "dim"))
        elif isinstance(event, RunStarted):
            self._start(event)
        elif isinstance(event, Steered):
            self._print(to_safe_text(_STEERING_MESSAGES[event.action].format(event.text), "cyan"))
        elif isinstance(event, Learned) and event.lessons:
            self._print(to_safe_text("\n  - ".join(["Lessons so far:", *event.lessons]), "dim"))
        elif isinstance(event, Proposed) and event.program.status == "pending":
            self._running[event.program.id] = event.program
        elif isinstance(event, Proposed):
            self._show_candidate(event.program, event.program.status, first_line(event.program.error or ""), "yellow")
        elif isinstance(event, Evaluated) and event.context == "search":
            self._show_score(event)
        elif isinstance(event, Reranked):
            self._gains.append((self._database.tally.finished, event.metrics))

    def _start(self, started: RunStarted) -> None:
        """Say what is being evolved, and start the live view if this is a terminal."""
        self._started = started
        targets = ", ".join(target.id for target in started.targets)
        if (asked := started.optimize_request) and asked.whole_program:
            targets, self._is_whole_program = "the hot spots", True
        elif asked and "#" not in "".join(asked.targets):  # An overloaded function has a number that nobody typed.
            targets = ", ".join(dict.fromkeys(target.id.partition("#")[0] for target in started.targets))
        proposer = started.settings.get("model") or f"the {started.proposer.replace('builtin', 'built-in')} proposer"
        proposer = f"a team on {proposer}" if started.proposer == "team" else proposer
        self._print(
            Text("Evolving ")
            + to_safe_text(targets, "bold")
            + to_safe_text(f" with {proposer}, on the {started.executor} executor")
        )
        self._counts = self._database.tally.counts
        original = self._database.get(f"{self._database.run}.0")
        if original and original.status == "ok" and (best := self._database.best()):
            self._gains = [(0, original.metrics), (self._database.tally.finished, best.metrics)]
        if self._console.is_interactive:
            self._live = Live(
                console=self._console,
                get_renderable=self._render_view,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=5,
            )
            self._live.start()
        else:
            threading.Thread(target=self._break_silence, daemon=True).start()

    def _break_silence(self) -> None:
        """Print what the run is waiting for whenever nothing has been printed for a while."""
        while not self._stopped.wait(1):
            patience = _SECONDS_OF_SILENCE * min(4, 1 + (time.time() - self._started.time) // 60)
            if time.monotonic() - self._last_line > patience and not self._quiet:
                elapsed = format_duration(time.time() - self._started.time)
                activity = [] if self._database.tally.is_paused else [f"After {elapsed}: {self._describe_activity()}"]
                for line in _describe_replies(self._database.streaming) or activity:
                    self._print(to_safe_text(line, "dim"))

    def _describe_activity(self) -> str:
        """Say which phase the run is in, and how far it has come."""
        if verdict := self._database.verdict_progress:
            return describe_verdict(verdict)
        if not self._gains:
            return "examining the original"
        if self._started.plan and self._database.so_far:  # The candidates are those of its stages.
            counts = self._database.so_far[0].counts
            running = counts.proposed - sum(count for name, count in asdict(counts).items() if name != "proposed")
            return describe_counts(counts) + (f"; {running:,} being scored" if running > 0 else "")
        return describe_counts(self._counts) + (f"; {len(self._running):,} being scored" if self._running else "")

    def _show_score(self, event: Evaluated) -> None:
        """Print the score of the original, of a new best program, or of another candidate."""
        evaluation, ranking = event.evaluation, self._started.ranking
        program = self._running.pop(event.program, None) or Program(id=event.program)
        idea = first_line(program.idea)
        if evaluation.error:
            if self._gains:
                self._show_candidate(program, evaluation.status, last_line(evaluation.error), "red")
            return
        best = self._gains[-1][1] if self._gains else {}
        score = ", ".join(
            f"{each.metric} {format_number(evaluation.metrics[each.metric], [best.get(each.metric)])}"
            for each in ranking.objectives
        )
        if speedup.ranks_by_speedup(ranking) and speedup.is_timing(evaluation.metrics):
            took = speedup.format_seconds(evaluation.metrics["original_seconds"])
            score = speedup.describe_speedup(evaluation.metrics) if self._gains else took
        if not self._gains:
            self._gains.append((0, evaluation.metrics))
            self._print_row(event.program, "original", score, "bold")
        elif self._is_whole_program:  # One run of a command is too rough for a ratio, so only the verdict gives one.
            self._print_row(event.program, "combined", idea, "green")
        elif ranking.beats(evaluation.metrics, self._gains[-1][1]):
            self._counts = self._database.tally.counts
            self._gains.append((self._database.tally.finished, evaluation.metrics))
            self._print_row(event.program, "new best", f"{score}  {idea}", "green")
        else:
            self._show_candidate(program, "ok", f"{score}  {idea}", "")

    def _show_candidate(self, program: Program, status: str, detail: str, style: str) -> None:
        """Print a candidate that is not a new best. Those made without a model are only counted, unless verbose."""
        self._counts = self._database.tally.counts
        if self._verbose or (self._started.proposer != "builtin" and program.applied_by != TUNED):
            self._print_row(program.id, status, detail, style)
        elif not self._live and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print(to_safe_text(f"So far, {describe_counts(self._counts)}", "dim"))

    def _print_row(self, id: str, status: str, detail: str, style: str) -> None:
        line = Text(f"{id.rpartition('.')[2]:>6}  ", "dim") + Text(f"{status:<10}", f"not dim {style}")
        line.append_text(to_safe_text(detail.rstrip(), "not dim"))
        line.truncate(self._console.width if self._live else 200, overflow="crop")
        self._print(line)

    def _print(self, line: Text) -> None:
        self._last_line = time.monotonic()
        try:
            self._console.print(line)
        except (OSError, SystemExit):  # A closed output must not end a run that costs money.
            self._quiet = True

    def _render_view(self) -> RenderableType:
        """Render the live view. Rich calls this from its own thread."""
        started = self._started
        counts = self._counts
        gains = list(self._gains)
        elapsed = format_duration(time.time() - started.time)
        replies = _describe_replies(self._database.streaming)
        if not gains:
            return to_safe_text("\n".join([f"Scoring the original  {elapsed}", *replies]), "dim")
        tally = self._database.tally
        clock = "Paused" if tally.is_paused else elapsed
        share = tally.progress(started.limits)
        label = f"{clock}; left: {describe_left(tally.spent(started.limits))}"
        usage = tally.usage
        if started.plan and self._database.so_far:
            result, share = self._database.so_far
            live = ", ".join(stage.name for stage in result.stages if stage.status == "running")
            label = to_safe_text(f"{clock}; {live:.60}").plain
            counts, usage = result.counts, result.usage
        if verdict := self._database.verdict_progress:
            share, label = verdict.done / max(1, verdict.planned), f"{clock}; {describe_verdict(verdict)}"
        ends = [gains[index][1][started.ranking.metric] for index in (0, -1)]
        first, best = (format_number(score, ends) for score in ends)
        grid = Table.grid(padding=(0, 2))
        grid.add_row(Text("Progress", "dim"), ProgressBar(1, min(share, 1), width=_WIDTH), Text(label))
        if not self._is_whole_program:
            grid.add_row(
                Text("Best", "dim"),
                Text(self._draw_curve(gains, tally.finished), "green"),
                to_safe_text(f"{started.ranking.metric} {best}", "bold") + Text(f" from {first}", "not bold dim"),
            )
        lines = [describe_counts(counts)]
        if started.settings.get("models"):
            lines.append(describe_usage(usage))
        return Group("", grid, *(to_safe_text(f"{'':10}{line}", "dim") for line in (*lines, *replies)))

    def _draw_curve(self, gains: list[tuple[int, Metrics]], done: int) -> str:
        """Draw the best score over the candidates as one line of bars, in which higher is better."""
        bars = _BARS if not self._console.options.ascii_only else "_.-=*#"
        places = [at for at, _ in gains]
        shown = (gains[bisect_right(places, done * column / (_WIDTH - 1)) - 1] for column in range(_WIDTH))
        keys = [self._started.ranking.key(metrics)[0] / 2 for _, metrics in shown]
        worst, best = max(keys), min(keys)
        return "".join(bars[round((worst - key) / (worst - best or 1) * (len(bars) - 1))] for key in keys)


def _describe_replies(streaming: list[ReplyProgress]) -> list[str]:
    """Return one line for each of the oldest replies that are still arriving."""
    replies, lines = list(streaming), []  # Another thread changes the list.
    for reply in replies[:_MAX_REPLIES_SHOWN]:
        doing = "writing" if reply.is_writing else "thinking"
        size = f", about {reply.characters // CHARACTERS_IN_A_TOKEN:,} tokens so far" if reply.characters else ""
        lines.append(f"{reply.model} is {doing}: {format_duration(reply.seconds)}{size}")
    if len(replies) > _MAX_REPLIES_SHOWN:
        lines.append(f"and {len(replies) - _MAX_REPLIES_SHOWN} more")
    return lines
