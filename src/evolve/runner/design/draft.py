"""Has the model draft a scoring script, until one passes validation."""

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, find_project_root, read_saved_settings
from evolve.errors import EvolveError, ExecutionError, InvalidConfigError, MissingAPIKeyError, RejectedError
from evolve.program import Usage
from evolve.proposers.llm.endpoint import explain_model_setup, find_endpoints
from evolve.proposers.llm.reply import Message, RefusedError, Reply
from evolve.proposers.llm.router import ModelRouter, Purpose
from evolve.proposers.model.edits import extract_script
from evolve.runner.builders.masks import drafts_mask
from evolve.runner.builders.run import ranking_of
from evolve.runner.design.script_file import UNFINISHED, DesignSubject, Draft, DraftAttempt, DraftFile
from evolve.runner.design.validate import Proof, Prover
from evolve.runner.request import RunRequest, load, project_path, scratch_folder
from evolve.runner.standalone import StandaloneEvaluator, explain_failure
from evolve.runner.tasks.policy import is_sandboxed
from evolve.source.capture import require_visible
from evolve.source.document import Document, is_python
from evolve.source.project import Project
from evolve.text import CHARACTERS_IN_A_TOKEN, format_code_block, shorten

_FILES_LISTED = 60
REQUIRED_DECORATORS = [rf"@(\w+\.)?{kind}\b" for kind in ("main_entrypoint", "check", "holdout")]


@dataclass(kw_only=True)
class Design:
    """The outcome of `evolve design`. `--json` prints these fields."""

    script: str | None = None
    """Where the draft is, if there is one."""
    proved: bool = False
    targets: list[str] = field(default_factory=list)
    proof: Proof = field(default_factory=Proof)
    reason: str = ""
    """Why the draft is not proved."""
    attempts: int = 0
    stopped: str = ""
    """Why there was no further attempt."""
    interrupted: bool = False
    usage: Usage = field(default_factory=Usage)


def design(
    goal: str, subject: DesignSubject, script: Path, attempts: int, flags: Layer, evaluator: StandaloneEvaluator
) -> Design:
    """Have the model draft a scoring script for `subject`, and write the best draft to `script`.

    It raises only before the model is asked. A later error is reported in the result, so the draft is not lost.
    """
    designer = _Designer(goal, subject, script, flags, evaluator)
    try:
        script.touch(exist_ok=False)
    except FileExistsError:
        raise InvalidConfigError(f"{script} exists, and is kept. Name another file with `--output`.") from None
    except OSError as error:
        raise InvalidConfigError(f"Cannot write {script}: {error.strerror}. Choose another `--output`.") from error
    try:
        asyncio.run(designer.run(attempts))
    except KeyboardInterrupt:
        designer.stopped = "It was interrupted."
        designer.interrupted = True
    except EvolveError as error:
        if not evaluator.database.tally.usage.requests:
            raise
        designer.stopped = str(error)
    finally:
        result = designer.finish()
    return result


def _make_prompt_fields(goal: str, subject: DesignSubject, config: EvolveConfig, project: Project) -> dict[str, str]:
    """Return what the model is told: the goal, facts about the project, the code and the context files."""
    snapshot = project.snapshot
    path = subject.file.relative_to(snapshot.root).as_posix()
    paths = [project_path(config, "context_files", written, snapshot.root) for written in config.context_files]
    for each in paths:
        require_visible(snapshot, each, "The context file")
    code, *context = (format_code_block(each, Document(each, snapshot.read(each)).text()) for each in (path, *paths))
    names = ", ".join(subject.names)
    room = config.max_prompt_tokens * CHARACTERS_IN_A_TOKEN // 2
    if subject.is_open:
        targets = f'Choose the fewest that the goal is about from {names}, as @main_entrypoint(targets=["name"]).'
    else:
        targets = f"The target is {names or f'the text of {path}'}."
    if len(code) > room and not subject.is_open:
        code = f"{shorten(code, room // 2)}\n{format_code_block('', project.sources.original('').code)}"
    files = sorted({*snapshot.hashes, *snapshot.linked} - {project.command.script}, key=lambda p: (p.count("/"), p))
    facts = [
        targets,
        f"Import it from the module `{subject.module}`." if subject.module else "",
        f"The search will {ranking_of(config).describe()}.",
        f"One evaluation is stopped after {config.timeout:g} s{'' if config.network else ', and has no network'}.",
        f"The script is {project.command.script}. The project has: {', '.join(files[:_FILES_LISTED])}.",
        config.instructions,
    ]
    return {
        "goal": goal,
        "facts": "\n".join(filter(None, facts)),
        "code": shorten(code, room),
        "context": shorten("\n".join(context), room // 2),
    }


class _Designer:
    """Asks for drafts and validates each, until one passes."""

    def __init__(
        self, goal: str, subject: DesignSubject, script: Path, flags: Layer, evaluator: StandaloneEvaluator
    ) -> None:
        if not goal.strip():
            raise InvalidConfigError('The goal is empty. Say what a better version is, such as "Make it faster".')
        if not is_python(script.name) or script.stem == "evolve":
            raise InvalidConfigError(f"`--output` cannot be {script.name}. It is a .py file, not named evolve.py.")
        self._goal = goal.strip()
        self._subject = subject
        self._script = script
        self._evaluator = evaluator
        self._request = RunRequest(script=script, overrides=flags, cwd=flags.folder)
        self._config = config = _remove_judge(EvolveConfig(read_saved_settings(script.parent), [flags]))
        _require_sandbox(config)
        root = (
            config.resolve_path("mount_dir", config.mount_dir) if config.mount_dir else find_project_root(script.parent)
        )
        if not subject.file.is_relative_to(root):
            raise InvalidConfigError(
                f"{subject.file} is outside the script's project, {root}.\n"
                "Choose an `--output` beside it, or name a folder that holds both in `--mount-dir`."
            )
        if not find_endpoints(config, required=False, or_builtin=False):
            raise MissingAPIKeyError(
                "`evolve design` needs a model, and none is set up. Nothing was spent.\n" + explain_model_setup(config)
            )
        self._mask = drafts_mask(config)
        self._file = DraftFile(script, self._goal, subject, config, flags)
        self._attempts: list[DraftAttempt] = []
        self.stopped = ""
        self.interrupted = False

    async def run(self, attempts: int) -> None:
        """Ask for up to `attempts` drafts. Each request shows the model its last draft, and why that failed."""
        briefing = await self._probe()
        models = self._evaluator.models(self._config)
        async with models:
            from evolve.proposers.llm.signatures import format_design_messages

            earlier = problem = ""
            for number in range(1, attempts + 1):
                await models.limiter.check()
                self._evaluator.notify(f"Asking {models.live[0]} for draft {number} of at most {attempts}.")
                reply = await _ask(models, format_design_messages(**briefing, draft=earlier, problem=problem))
                try:
                    await self._prove(self._save_reply(reply), reply)
                    return
                except RejectedError as error:
                    problem = self._mask(str(error))
                self._evaluator.notify(f"Draft {number} is not proved. {problem}")
                if self._attempts:
                    last = self._attempts[-1]
                    last.reason = problem if last.reason == UNFINISHED else last.reason
                    earlier, problem = format_code_block("", last.code), last.reason
        self.stopped = "No `--attempts` are left." if self._attempts else f"No reply held a script. {problem}"

    def finish(self) -> Design:
        """Save the draft that got furthest, or delete the file if there is none, and return the outcome."""
        tally = self._evaluator.database.tally
        result = Design(
            attempts=tally.charges.answers, stopped=self.stopped, interrupted=self.interrupted, usage=tally.usage
        )
        if not self._attempts:
            self._script.unlink(missing_ok=True)
            return result
        best = max(reversed(self._attempts), key=lambda each: (not each.reason, each.steps + each.proof.steps))
        self._file.save(best)
        return replace(
            result,
            script=str(self._script),
            proved=not best.reason,
            targets=best.targets,
            proof=best.proof,
            reason=best.reason,
        )

    async def _probe(self) -> dict[str, str]:
        """Check that the subject can be imported in the sandbox before a draft is paid for.

        Return the prompt's fields.
        """
        self._file.save_probe()
        with scratch_folder() as scratch:
            config, project = self._load(scratch)
            async with self._evaluator.open(self._request, config, project) as scorer:
                evaluation = await scorer.score(project.sources.original("probe.0"), "search")
            if evaluation.error:
                or_checks = ", or `checks` fail" if config.checks else ""
                raise ExecutionError(
                    f"{self._subject.file.name} cannot be imported in the sandbox{or_checks}, so no draft could run. "
                    f"Nothing was spent.\n{explain_failure(evaluation, config.timeout)}"
                )
            return _make_prompt_fields(self._goal, self._subject, config, project)

    def _save_reply(self, reply: Reply) -> DraftAttempt:
        """Take the script from a reply, and save it at once, so that a paid draft is never lost."""
        code = self._mask(extract_script(reply.text, *REQUIRED_DECORATORS))
        self._attempts.append(attempt := DraftAttempt(code=code, text=code))
        self._file.save(attempt)
        return attempt

    async def _prove(self, attempt: DraftAttempt, reply: Reply) -> None:
        """Validate a draft, first by reading it and then in the sandbox. Raise `RejectedError` if it fails."""
        subject = self._subject
        try:
            draft = Draft(attempt.code)
        except RejectedError as error:
            if reply.cut_off:
                remedy = "The reply was cut off, so the script must be shorter, or `max_tokens` higher."
                raise RejectedError(f"{error}\n{remedy}") from error
            raise
        names = list(dict.fromkeys(draft.named_targets())) if subject.is_open else list(subject.names)
        known = [name for name in names if name.partition(".")[0] in subject.names or not subject.is_open]
        attempt.text, attempt.targets = self._file.render(draft, known), subject.list_targets(known, self._script)
        attempt.steps = 1
        self._file.save(attempt)
        if not names or known != names:
            raise RejectedError(f"Its `targets` keyword must list names from: {', '.join(subject.names)}.")
        draft.require_complete(names)
        attempt.steps = 2
        self._evaluator.notify("Proving it in the sandbox.")
        with scratch_folder() as scratch:
            try:
                config, project = self._load(scratch)
            except InvalidConfigError as error:
                raise RejectedError(str(error)) from error
            path = subject.file.relative_to(project.snapshot.root).as_posix()
            targets = [
                t for t in project.targets if t.path == path and (t.kind == "text" or t.name.partition("#")[0] in names)
            ]
            async with self._evaluator.open(self._request, config, project) as scorer:
                await Prover(scorer, project, ranking_of(config), config.timeout, attempt.proof).prove(targets)
        attempt.reason = ""

    def _load(self, scratch: Path) -> tuple[EvolveConfig, Project]:
        """Load the settings and the project, with the script as it is now saved."""
        config, project = load(self._request, scratch / "project")
        _require_sandbox(config)  # A decorator in one of the user's modules can set it too.
        return _remove_judge(config), project


async def _ask(models: ModelRouter, messages: list[Message]) -> Reply:
    """Ask the model for a draft. If the request is refused, say how to make it smaller."""
    try:
        return await models.ask_first(messages, Purpose(kind="design", program="draft.0"))
    except RefusedError as error:
        raise EvolveError(f"{error}\nName one target as FILE::NAME, or lower `max_prompt_tokens`.") from error


def _require_sandbox(config: EvolveConfig) -> None:
    if not is_sandboxed(config):
        raise InvalidConfigError("A model's draft runs only in a sandbox. Choose another `executor`.")


def _remove_judge(config: EvolveConfig) -> EvolveConfig:
    """Return the settings without the judge and its metrics, since only the script's own metrics are validated."""
    objectives = {metric: way for metric, way in config.objectives.items() if metric not in config.judge}
    primary = "fitness" if config.primary_metric in config.judge else config.primary_metric
    return config.model_copy(update={"judge": {}, "objectives": objectives, "primary_metric": primary})
