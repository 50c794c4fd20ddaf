"""Builds the commands that apply a stored run's programs, resume the run, and go on from it."""

import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evolve.config import EvolveConfig, is_list_setting
from evolve.masking import HIDDEN, without_password
from evolve.plugins import is_file
from evolve.program import AIMS, OptimizeRequest
from evolve.runner.history import StoredRun
from evolve.runner.plans.budget import BUDGETS
from evolve.runner.state_folder import StateFolder
from evolve.search.verdict import OUT_OF_BUDGET

_BUDGET_STOPS = ("iterations", "cost", "tokens", "evaluations", "time")
_LEAST_ITERATIONS = 10
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_BEFORE_APPLYING = "Do this before you apply a program or edit the project."


@dataclass(frozen=True, kw_only=True)
class NextStep:
    """One thing that the user can do next."""

    title: str
    command: str = ""
    """A line for Bash or Zsh, which works from any folder. It is empty if no command can do this."""
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class NextSteps:
    """What can be done with a run."""

    apply_winner: list[NextStep]
    apply_program: NextStep
    """Its command names the program as `RUN.N`, with the run's id and the letter N."""
    go_on: list[NextStep]
    """How to resume the run, or to search further. A live run has none, and a stage goes on with its plan."""


def build_next_steps(run: StoredRun, server: str = "") -> NextSteps:
    """Return the next steps of a run. `server` is the address of the service that shows it, if one does."""
    commands = _Commands(run)
    return NextSteps(
        apply_winner=list(commands.apply_winner()),
        apply_program=commands.apply(f"{run.log.run}.N"),
        go_on=list(commands.go_on(server)),
    )


class _Commands:
    """Builds the commands for one run."""

    def __init__(self, run: StoredRun) -> None:
        self._run, self._id = run, run.log.run
        self._started, self._result = run.summary.started, run.summary.result
        self._location = str(Path(run.location).resolve()) if is_file(run.location) else without_password(run.location)
        self._has_own_files = Path(self._started.root).parent.name == (self._started.part_of or self._id)
        """Whether it is a task that brought its files. Its project is then only the service's copy of them."""
        folder = self._relocate(self._started.flags_folder or self._started.root)
        self._folder = folder if os.path.isdir(folder) or not os.path.isdir(run.root) else run.root

    def apply_winner(self) -> Iterator[NextStep]:
        """Yield the ways to take the winner, if there is one."""
        if branch := self._result.branch:
            text = os.path.relpath(self._relocate(branch.pull_request), self._run.root)
            yield NextStep(
                title="Merge its branch",
                command=_format(self._run.root, ["git", "merge", branch.name]),
                note=f"The branch has one commit for each gain. The text of a pull request is in {text}.",
            )
        if self._result.improved:
            yield self.apply(self._result.best.id if self._has_own_files else self._id)

    def apply(self, name: str) -> NextStep:
        """Return the step that writes the named program, or the named run's winner, into the user's files."""
        title, notes = "Apply it", []
        if self._started.part_of and self._started.optimize_request:
            notes.append("It was measured with any gains of the stages before it.")
        if self._has_own_files:
            notes.append("Download the patch into the folder with the files that the task was sent. `code` is main.py.")
            return NextStep(title=title, command=f"git apply {name}.patch", note=" ".join(notes))
        if HIDDEN in self._location:
            notes.append("The database's password comes from `database` in your settings.")
        words = ["evolve", "apply", name, *self._name_database(self._run.root)]
        return NextStep(title=title, command=_format(self._run.root, words), note=" ".join(notes))

    def go_on(self, server: str) -> Iterator[NextStep]:
        """Yield the ways to resume the run or to search further."""
        account, result = self._run.account, self._result
        if account.is_live or account.plan:
            return
        if account.is_task:
            yield from self._go_on_with_task(server)
            return
        if not result.baseline.metrics and account.state == "failed":
            yield self._start("Run it again", [], "Fix the error first.")
            return
        is_cut_short = not self._started.plan or self._started.optimize_request or self._has_stage_left()
        if result.verdict.endswith(OUT_OF_BUDGET) or (result.stop_reason in _BUDGET_STOPS and is_cut_short):
            yield self._resume("Resume with twice the budget", list(self._double_the_budgets()))
        elif account.state != "completed" or (result.stop_reason == "stopped" and is_cut_short):
            yield self._resume("Resume", [])
        if result.improved or result.best.id != result.baseline.id:
            yield self._start_from_the_best()

    def _has_stage_left(self) -> bool:
        return any(stage.status not in ("completed", "skipped") for stage in self._result.stages)

    def _go_on_with_task(self, server: str) -> Iterator[NextStep]:
        """Yield a task's steps. Only a service resumes a task, since that keeps it within its operator's limits."""
        state = self._run.account.state
        if state == "failed":
            address = shlex.quote(f"{server.rstrip('/')}/api/runs/{self._id}/continue")
            command = f'curl -X POST -H "Authorization: Bearer $TOKEN" {address}' if server else ""
            note = "Fix the error first. Then press Continue in `evolve serve`, or send this with an operator's token."
            yield NextStep(
                title="Continue the task", command=command, note=note if server else note.partition(",")[0] + "."
            )
        elif state not in ("completed", "cancelled"):
            project = self._run.root.parents[3] if self._has_own_files else self._run.root
            is_default = self._location == StateFolder(project).default_database
            words = ["evolve", "serve", *([] if is_default else self._name_database_of_a_run())]
            note = "A task goes on by itself while a service runs in its project."
            yield NextStep(title="Resume", command="" if server else _format(project, words), note=note)
        elif self._result.improved and self._has_own_files:
            yield NextStep(title="Go on from the winner", note="Apply its patch, and submit the files as a new task.")
        elif self._result.improved:
            yield self._start_from_the_best()

    def _resume(self, title: str, flags: Sequence[str]) -> NextStep:
        started = self._started
        if started.plan and not (started.optimize_request or started.plan_flags):
            return self._resume_plan_without_file()
        words = ["--run", self._id, *flags, *self._name_database_of_a_run()]
        line = ["evolve", "optimize", *words] if started.optimize_request else self._build_run_line(words)
        return self._make_step(title, line, _BEFORE_APPLYING)

    def _resume_plan_without_file(self) -> NextStep:
        """Return the step for a plan that Python built, or whose file was not stored."""
        started = self._started
        if started.plan_program and self._result.status != "completed":
            return self._make_step("Resume", ["python", *started.plan_program], _BEFORE_APPLYING)
        note = (
            f"Give the same command with `--run {self._id}`. If Python built the plan, `run_with_checkpoints()` "
            "resumes its latest run, unless that has completed."
        )
        return NextStep(title="Resume", note=note)

    def _start_from_the_best(self) -> NextStep:
        title = "Start a new run from the winner" if self._result.improved else "Start a new run from its best"
        return self._start(title, ["--start-from", self._id], "It is scored afresh, so this works after an edit too.")

    def _start(self, title: str, flags: Sequence[str], note: str) -> NextStep:
        """Return the step that starts a new run. Unlike a resumed run, that must be given the run's flags again."""
        left_out = ("seed", "start_from") if flags else ()
        earlier = (_format_flag(key, value) for key, value in self._started.flags.items() if key not in left_out)
        words = [*flags, *(word for flag in earlier for word in flag), *self._name_database_of_a_run()]
        if request := self._started.optimize_request:
            return self._make_step(title, ["evolve", "optimize", *self._list_optimize_words(request), *words], note)
        return self._make_step(title, self._build_run_line(words), note)

    def _make_step(self, title: str, words: Sequence[str], note: str) -> NextStep:
        if any(HIDDEN in word for word in words):
            note += f" Put the secret back in place of {HIDDEN}."
        settings = self._started.settings
        if self._started.executor == "custom" or settings.get("executor_config") or settings.get("mcp_servers"):
            note += " An executor given as an object, `executor_config` and `mcp_servers` are not stored with a run."
        if HIDDEN in self._location:
            note += " `database` must be set to the database's whole address."
        return NextStep(title=title, command=_format(self._folder, words), note=note)

    def _build_run_line(self, flags: Sequence[str]) -> list[str]:
        """Return the words that run the script, the command or the task folder with these flags, as it was run."""
        started = self._started
        flags = [*self._list_plan_flags(), *flags]
        if started.command:
            return ["evolve", "run", *flags]
        path = self._to_relative(started.task_folder or started.script)
        if started.module or started.is_started_by_script:
            program = ["-m", started.module] if started.module else [path]
            return ["python", *program, *started.arguments, "--evolve", *flags]
        return ["evolve", "run", path, *flags, *(["--", *started.arguments] if started.arguments else [])]

    def _list_plan_flags(self) -> list[str]:
        if not self._started.plan_flags:
            return []
        flag, file, *variables = self._started.plan_flags
        return [flag, os.path.relpath(self._relocate(file), self._folder), *variables]

    def _list_optimize_words(self, request: OptimizeRequest) -> Iterator[str]:
        """Yield the arguments that ask `evolve optimize` for the same again, without a branch."""
        yield from map(self._to_relative, request.targets)
        aim = next((aim for aim, blueprint in AIMS.items() if blueprint == request.blueprint), None)
        is_in_project = request.blueprint.startswith("./")
        options = {
            "--for": aim if aim != "speed" else "",
            "--blueprint": not aim
            and (str(self._run.root / request.blueprint) if is_in_project else request.blueprint),
            "--workload": request.workload,
            "--changed": request.changed,
            "--examples": request.examples and self._to_relative(request.examples),
        }
        yield from (word for flag, value in options.items() if value for word in (flag, value))
        yield from (word for path in request.tests for word in ("--tests", self._to_relative(path)))
        if request.drafts == bool(aim):
            yield "--draft-inputs" if request.drafts else "--no-draft-inputs"

    def _double_the_budgets(self) -> Iterator[str]:
        """Yield the flags that double each budget of the run. A budget counts the whole run."""
        account = self._run.account
        for key in (key for key in BUDGETS if key in account.limits):
            doubled = 2 * max(account.limits[key], account.seconds if key == "max_time" else 0)
            amount = f"{doubled:g}" if key == "max_cost" else str(math.ceil(doubled) or _LEAST_ITERATIONS)
            yield from _format_flag(key, amount)

    def _name_database(self, folder: Path) -> list[str]:
        """Return `--database`, unless the run is in the project's own file and commands there would look in that."""
        state = StateFolder(self._run.root)
        if self._location == state.default_database and (
            (latest := state.latest()) is None or latest.database == self._location
        ):
            return []
        is_inside = is_file(self._location) and Path(self._location).is_relative_to(self._run.root)
        return ["--database", os.path.relpath(self._location, folder) if is_inside else self._location]

    def _name_database_of_a_run(self) -> list[str]:
        """Return `--database` for a run. It would take a masked address as it stands, so its settings must say."""
        return [] if HIDDEN in self._location else self._name_database(self._folder)

    def _to_relative(self, target: str) -> str:
        """Return a path in the project, with any `::name` after it, as it is written in the run's folder."""
        path, joint, name = target.partition("::")
        relative = os.path.relpath(self._run.root / path, self._folder)
        return (f"./{relative}" if relative.startswith("-") else relative) + joint + name

    def _relocate(self, stored: str) -> Path:
        """Return where a stored path is now, since the project may have been moved."""
        path, root = Path(stored), Path(self._started.root)
        return self._run.root / path.relative_to(root) if path.is_relative_to(root) else path


def _format(folder: Path, words: Sequence[str]) -> str:
    """Return a command with the folder that it runs in."""
    return f"cd {_quote(str(folder))} && {' '.join(map(_quote, words))}"


def _quote(word: str) -> str:
    """Quote a word for the shell. A control character is spelled out, since a terminal acts on one that is pasted."""
    if not _CONTROL.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", escaped) + "'"


def _format_flag(key: str, value: object) -> list[str]:
    """Return the words that give a setting this value."""
    name = key.replace("_", "-")
    if key not in EvolveConfig.model_fields:
        return []
    if EvolveConfig.model_fields[key].annotation is bool:
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) and is_list_setting(key) else [value]
    texts = (each if isinstance(each, str) else "none" if each is None else json.dumps(each) for each in values)
    return [word for text in texts for word in (f"--{name}", text)]
