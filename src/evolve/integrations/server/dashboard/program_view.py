"""A run's programs as plain data, for the page and the REST API.

The page makes text nodes of them, so code never becomes markup.
"""

from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_for_filename
from pygments.token import Token, is_token_subtype
from pygments.util import ClassNotFound

from evolve.database.failures import extract_cause
from evolve.database.timing import build_timeline
from evolve.program import Program, number_of
from evolve.runner.history import StoredRun, extract_reply
from evolve.serialization import to_plain

_MAX_HIGHLIGHTED_CHARACTERS = 100_000
_CLASSES = {
    "comment": [Token.Comment],
    "string": [Token.String],
    "number": [Token.Number],
    "keyword": [Token.Keyword, Token.Operator.Word],
    "name": [Token.Name.Function, Token.Name.Class, Token.Name.Decorator, Token.Name.Builtin],
}


def highlight_code(path: str, text: str) -> list[list[list[str]]]:
    """Split code into lines of `[style class, text]` pairs. Very long text is not highlighted."""
    lines: list[list[list[str]]] = [[]]
    lexer = _find_lexer(PurePosixPath(path).name if len(text) <= _MAX_HIGHLIGHTED_CHARACTERS else "")
    for _, token, piece in lexer.get_tokens_unprocessed(text.removesuffix("\n") + "\n"):
        kind = next(
            (name for name, tokens in _CLASSES.items() if any(is_token_subtype(token, each) for each in tokens)), ""
        )
        for place, part in enumerate(piece.split("\n")):
            if place:
                lines.append([])
            if lines[-1] and lines[-1][-1][0] == kind:
                lines[-1][-1][1] += part
            elif part:
                lines[-1].append([kind, part])
    return lines[:-1]


@lru_cache(maxsize=64)
def _find_lexer(name: str) -> Lexer:
    try:
        return get_lexer_for_filename(name)
    except ClassNotFound:
        fallback: Lexer = TextLexer()
        return fallback


def build_program_row(program: Program) -> dict[str, Any]:
    """Return the few facts about a program that a list shows."""
    return {
        "id": program.id,
        "number": number_of(program.id),
        "parents": [number_of(id) for id in program.parents],
        "status": program.status,
        "metrics": to_plain(program.metrics),
        "idea": program.idea,
        "cause": None if program.status in ("ok", "pending") else extract_cause(program.error or "", program.status),
    }


def build_program_view(run: StoredRun, program: Program) -> dict[str, Any]:
    """Return all that the page shows about a program, including its code, prompts and output."""
    catalogue = run.read_index()
    answers, evaluations = catalogue.answers(program.id), catalogue.evaluations(program.id)
    helpers = {f"{path} (added)": "".join(texts) for path, texts in program.helpers.items() if texts}
    code = {**helpers, **program.targets}
    return {
        **build_program_row(program),
        "runs": len(catalogue.read_search_results(program.id)[1]),
        "notes": dict(program.notes),
        "error": program.error,
        "step": answers[-1].kind if answers else None,
        "model": answers[-1].model if answers else None,
        "code": code,
        "highlighted": {
            name: highlight_code(name.removesuffix(" (added)").partition("::")[0], text) for name, text in code.items()
        },
        "output": next((each.evaluation.output for each in reversed(evaluations) if each.context == "search"), ""),
        "exchanges": [{**to_plain(each), "reply": extract_reply(each)} for each in catalogue.exchanges(program.id)],
        "images": catalogue.images(program.id),
        "timeline": to_plain(build_timeline(catalogue.events(program.id))[:40]),
    }
