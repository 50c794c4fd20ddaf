"""Has the model draft inputs: for code that has neither tests nor annotations, and to challenge a leader."""

import ast
import asyncio
import difflib
from collections.abc import Awaitable, Callable, Sequence

from evolve.database import ProgramDatabase
from evolve.errors import BudgetSpentError, DSPyError, RejectedError
from evolve.program import Program
from evolve.proposers.llm.router import Purpose
from evolve.proposers.model.editable import format_editable_code
from evolve.proposers.model.edits import extract_script
from evolve.scorers.base import Ask
from evolve.scorers.function.context import quote_lines
from evolve.scorers.function.sandboxed.messages import Baseline
from evolve.source.project import Project
from evolve.source.splice import describe_syntax_error
from evolve.source.syntax import parse
from evolve.text import format_code_block, shorten

_KIND, _TRIES = "inputs", 2
_CHALLENGE, _CHALLENGE_SECONDS = "challenge", 600


class _ChallengePurpose(Purpose):
    """A request that is part of scoring a program, and so may come after the last proposal."""

    @property
    def is_for_scoring(self) -> bool:
        """Always true, so that only `max_cost` and `max_tokens` can refuse it."""
        return True


async def draft_inputs(
    ask: Ask, database: ProgramDatabase, project: Project, try_generator: Callable[[str], Awaitable[Baseline]]
) -> Baseline | None:
    """Ask the model for an input generator, and return the baseline that it gives, or `None` if none works.

    `try_generator` runs a generator on the original. Replies stored before a resume are reused.
    """
    from evolve.proposers.llm.signatures import format_inputs_messages

    feedback = ""
    original = project.sources.original(f"{database.run}.0")
    stored_replies = [each.reply for each in database.exchanges(original.id) if each.kind == _KIND]
    context = "".join(format_code_block(each.path, each.text) for each in project.scoring)
    names = ", ".join(repr(target.name) for target in project.targets)
    for attempt in range(_TRIES):
        messages = format_inputs_messages(
            context=shorten(context, 8000), code=format_editable_code(project, original), names=names, feedback=feedback
        )
        purpose = Purpose(kind=_KIND, program=original.id)
        try:
            reply = stored_replies[attempt] if attempt < len(stored_replies) else (await ask(messages, purpose)).text
        except (RejectedError, BudgetSpentError) as error:
            database.notify(f"The model drafted no inputs. {error}".strip())
            return None
        generator = ""
        try:
            _require_inputs(generator := extract_script(reply, r"def inputs\b"))
        except RejectedError as error:
            problem = str(error)
        else:
            baseline = await try_generator(generator)
            if any(case.origin == "drafted" for case in baseline.cases):
                return baseline
            problem = baseline.why_no_cases
        feedback = f"{generator and format_code_block('', generator)}That failed. {problem}"
        database.notify(f"The drafted inputs do not work. {problem}".strip())
    return None


async def draft_challenge(
    ask: Ask, database: ProgramDatabase, project: Project, rewrite: Program, unchecked: Sequence[str], number: int
) -> str:
    """Ask the model for a generator of inputs that would tell a rewrite from the original, or return nothing.

    `unchecked` lists lines that no input has run, each as `path:number`. `number` counts the run's earlier requests
    of this kind, so that a reply stored before a resume is reused.
    """
    from evolve.proposers.llm.signatures import format_challenge_messages

    original = project.sources.original(f"{database.run}.0")
    old, new = (format_editable_code(project, each) for each in (original, rewrite))
    diff = difflib.unified_diff(old.splitlines(), new.splitlines(), "original", "rewrite", n=len(old), lineterm="")
    context = "".join(format_code_block(each.path, each.text) for each in project.scoring)
    messages = format_challenge_messages(
        context="\n".join([shorten(context, 8000), *project.remarks]).strip(),
        code=old,
        change=format_code_block("", "\n".join(line for line in diff if not line.startswith(" ```"))),
        names=", ".join(repr(target.name) for target in project.targets),
        unchecked=quote_lines(project, rewrite, unchecked),
    )
    stored = [each.reply for each in database.exchanges(original.id) if each.kind == _CHALLENGE]
    reply = stored[number] if number < len(stored) else None
    try:
        if reply is None:
            database.notify(f"Asking the model for inputs that would tell {rewrite.id} from the original.")
            asked = ask(messages, _ChallengePurpose(kind=_CHALLENGE, program=original.id))
            reply = (await asyncio.wait_for(asked, _CHALLENGE_SECONDS)).text
        _require_inputs(generator := extract_script(reply, r"def inputs\b"))
    except (RejectedError, BudgetSpentError, DSPyError, asyncio.TimeoutError) as error:
        database.notify(f"The model gave no such inputs. {error}".strip())
        return ""
    return generator


def _require_inputs(generator: str) -> None:
    """Raise `RejectedError` unless the source parses and defines `inputs`."""
    try:
        statements = parse(generator).body
    except SyntaxError as error:
        raise RejectedError(f"Line {error.lineno or 1}: {describe_syntax_error(error)}") from error
    if not any(isinstance(node, ast.FunctionDef) and node.name == "inputs" for node in statements):
        raise RejectedError("The reply defines no `inputs(rng)`.")
