"""Runs in Aider's own environment, and answers one JSON line with another.

It holds no key and keeps nothing between requests. When Aider has something to ask the model, the worker hands the
prompt back, and the reply comes as a later request. So one worker serves any number of proposals at once.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any


def apply(reply: str, files: dict[str, list[list[Any]]]) -> dict[str, Any]:
    """Apply every block of `reply`, or none. Each file comes in pieces, marked with whether they hold a target."""
    from aider.coders.editblock_coder import find_original_update_blocks

    try:
        blocks = [block for block in find_original_update_blocks(reply, valid_fnames=list(files)) if block[0]]
    except ValueError as error:
        return {"failed": str(error)[-200:]}
    later = [block for block in blocks if not _replace_in_targets(files, *block)]
    whole = {path: [["".join(text for text, _ in pieces), True]] for path, pieces in files.items()}
    for path, search, replace in later:
        if not search.strip() and path in whole:
            whole[path][0][0] += replace
        elif not _replace_in_targets(whole, path, search, replace):
            return {"failed": search}
    return {"files": {path: pieces[0][0] for path, pieces in whole.items()}}


def _replace_in_targets(files: dict[str, list[list[Any]]], named: str, search: str, replace: str) -> bool:
    """Apply one block to the first marked piece that it matches, trying the `named` file first.

    Return whether it matched.
    """
    from aider.coders.editblock_coder import replace_most_similar_chunk

    if not search.strip():
        return False
    pieces = [piece for path in sorted(files, key=lambda path: path != named) for piece in files[path] if piece[1]]
    for tidy in (str, _strip_line_ends):
        for piece in pieces:
            if (new := replace_most_similar_chunk(tidy(piece[0]), tidy(search), replace)) is not None:
                piece[0] = new
                return True
    return False


def _strip_line_ends(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.split("\n"))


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
    import aider.coders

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
