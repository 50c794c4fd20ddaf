"""Runs in Aider's own environment, and answers one JSON line with another.

It holds no key and keeps nothing between requests. When Aider has something to ask the model, the worker hands the
prompt back, and the reply comes as a later request. So one worker serves any number of proposals at once.
"""

import importlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any


class _AmbiguousError(Exception):
    """A block's lines stand in several places."""


def apply(blocks: list[list[str]], files: dict[str, list[list[Any]]]) -> dict[str, Any]:
    """Apply every block, or none.

    A block is a path, which may be empty, the text to find and its replacement. Each file comes in pieces, marked with
    whether they hold a target. A block that fails is tried again after the others, and then in the whole files.
    """
    for _ in range(2):
        waiting, blocks = blocks, []
        for number, block in enumerate(waiting):
            try:
                if not _replace_in_targets(files, block, waiting[number:].count(block)):
                    blocks.append(block)
            except _AmbiguousError:
                blocks.append(block)
    whole: dict[str, list[list[Any]]] = {
        path: [["".join(text for text, _ in pieces), True]] for path, pieces in files.items()
    }
    for block in blocks:
        path, search, replace = block
        try:
            if not search.strip():
                whole[path or next(iter(whole))][0][0] += replace
            elif not _replace_in_targets(whole, block, 1):
                return {"failed": search}
        except _AmbiguousError:
            return {"ambiguous": search}
    return {"files": {path: pieces[0][0] for path, pieces in whole.items()}}


@cache
def _load_edit_blocks() -> Any:
    """Return Aider's module for edit blocks, loaded without the `Coder` that its functions do not use.

    That class takes a second and 50 MB to import. Only `build_prompt` needs it, and imports it in the usual way.
    """
    import aider

    package, base = ModuleType("aider.coders"), ModuleType("aider.coders.base_coder")
    package.__path__ = [os.path.join(aider.__path__[0], "coders")]
    vars(base).update(Coder=object)
    sys.modules.update({each.__name__: each for each in (package, base)})
    try:
        return importlib.import_module("aider.coders.editblock_coder")
    finally:
        for name in [name for name in sys.modules.copy() if name.startswith(package.__name__)]:
            del sys.modules[name]


def _replace_in_targets(files: dict[str, list[list[Any]]], block: list[str], copies: int) -> bool:
    """Apply one block to the marked piece that it matches, trying its own file first, and return whether it matched.

    Raises `_AmbiguousError` if it matches in more places than the reply has `copies` of the block.
    """
    replace_most_similar_chunk = _load_edit_blocks().replace_most_similar_chunk
    named, search, replace = block
    if not search.strip():
        return False
    for paths in ([named] if named else [], list(files)):
        pieces = [piece for path in paths for piece in files[path] if piece[1]]
        for find in (_find_exact, _find_indented, _find_inside_lines):
            places = [(piece, *place) for piece in pieces for place in find(piece[0], search)]
            if len(places) > copies:
                raise _AmbiguousError
            for piece, start, end in places[:1]:
                text = piece[0]
                if find is _find_inside_lines:
                    new = None if "\n" in replace.strip() else replace.strip()
                else:
                    new = replace_most_similar_chunk(_tidy(text[start:end]), _tidy(search), replace)
                    new = replace if find is _find_exact and new is None else new
                if new is None and find is _find_indented:  # It differs in blank lines, which Aider does not allow.
                    found, wanted = (_tidy(each).strip("\n") for each in (text[start:end], search))
                    new = replace_most_similar_chunk(_remove_blank_lines(found), _remove_blank_lines(wanted), replace)
                if new is not None or (find is _find_indented and not replace.strip()):
                    piece[0] = text[:start] + (new or "") + text[end:]
                    return True
        if any(line.strip() == "..." for line in search.split("\n")):  # Aider requires each part to be unique.
            results = [
                (piece, new) for piece in pieces if (new := replace_most_similar_chunk(piece[0], search, replace))
            ]
            if len(results) > 1:
                raise _AmbiguousError
            for piece, new in results:
                piece[0] = new
                return True
    return False


def _find_exact(text: str, search: str) -> list[tuple[int, int]]:
    """Return each place that has the lines, apart from space at their ends."""
    wanted, lines = [line.rstrip() for line in search.removesuffix("\n").split("\n")], text.split("\n")
    tidy, starts = [line.rstrip(" \t") for line in lines], [0, *accumulate(len(line) + 1 for line in lines)]
    return [
        (starts[first], min(starts[first + len(wanted)], len(text)))
        for first, line in enumerate(tidy)
        if line == wanted[0] and tidy[first : first + len(wanted)] == wanted
    ]


def _find_indented(text: str, search: str) -> list[tuple[int, int]]:
    """Return each place that has the lines at any indentation, with any blank lines between them."""
    lines = (re.escape(line.strip()) for line in search.split("\n") if line.strip())
    return _find_all(r"^[ \t]*" + r"[ \t]*\n\s*".join(lines) + r"[ \t]*(?:\n|\Z)", text)


def _find_inside_lines(text: str, search: str) -> list[tuple[int, int]]:
    """Return each place where the text is a part of a line, and splits no word or number."""
    return [] if "\n" in search.strip() else _find_all(rf"(?<![\w.]){re.escape(search.strip())}(?![\w.])", text)


def _find_all(pattern: str, text: str) -> list[tuple[int, int]]:
    return [found.span(1) for found in re.finditer(f"(?=({pattern}))", text, re.MULTILINE)]  # Places may overlap.


def _tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.split("\n"))


def _remove_blank_lines(text: str) -> str:
    return "".join(f"{line}\n" for line in text.split("\n") if line)


def build_prompt(instruction: str, files: dict[str, str]) -> dict[str, Any]:
    """Return the messages with which Aider asks for `instruction` to be carried out on `files`."""
    from aider.coders import Coder
    from aider.io import InputOutput

    with tempfile.TemporaryDirectory(dir=Path.home()) as name:
        folder = Path(name).resolve()
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8", errors="replace")
        coder = Coder.create(
            main_model=_make_offline_model(),
            edit_format="editor-diff",
            io=InputOutput(yes=False, pretty=False, fancy_input=False),
            fnames=[str(folder / path) for path in files],
            use_git=False,
            map_tokens=0,
            auto_lint=False,
            detect_urls=False,
            suggest_shell_commands=False,
            stream=False,
        )
        coder.root = str(folder)
        coder.cur_messages = [{"role": "user", "content": instruction}]
        return {"messages": coder.format_messages().all_messages()}


@cache
def _make_offline_model() -> Any:
    """Return an Aider model that can format prompts without a key or the network."""
    from aider.models import Model

    class OfflineModel(Model):  # type: ignore[misc]
        """Overrides the methods for which Aider would load LiteLLM and download a list of models."""

        def get_model_info(self, model: str) -> dict[str, Any]:
            return {}

        def validate_environment(self) -> dict[str, Any]:
            return {"keys_in_environment": True, "missing_keys": []}

        def token_count(self, messages: Any) -> int:
            return len(str(messages)) // 4

    return OfflineModel("evolve")


def serve() -> None:
    """Print Aider's version, then answer each request on standard input until it closes."""
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What Aider prints must not mix with the answers.
    import aider

    _load_edit_blocks()
    print(json.dumps({"version": aider.__version__}), file=channel, flush=True)
    calls: dict[str, Callable[..., dict[str, Any]]] = {"apply": apply, "prompt": build_prompt}
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = calls[request.pop("call")](**request)
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=channel, flush=True)


if __name__ == "__main__":
    serve()
