"""Takes the evaluator's source out of tracebacks and warnings, which quote it."""

import os
import re
from collections.abc import Collection

import evolve

_FRAME = re.compile(r'(?P<indent>[ |]*)File "(?P<file>[^"\n]+)", line \d+.*\n?(?:(?P=indent) +(?!File ").*\n?)*')
_WARNING = re.compile(r"^(?P<message>(?P<file>\S+\.py):\d+: \w+: .*\n)  \S.*\n?", re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](?:site-packages|dist-packages|python3\.\d+)[/\\]")
_EVOLVE = os.path.join(os.path.dirname(evolve.__file__), "")


def hide_source(text: str, readable: Collection[str]) -> str:
    """Return the text without the frames and quoted lines of any file but a library's or a `readable` one."""

    def is_readable(file: str) -> bool:
        is_library = bool(_LIBRARY.search(file)) and not file.startswith(_EVOLVE)
        return is_library or any(f"/{file}".endswith(f"/{path}") for path in readable)

    if "Traceback (most recent call last):\\n" in text:  # It has passed through `repr` or JSON.
        text = text.replace("\\n", "\n").replace('\\"', '"')
    text = _FRAME.sub(lambda frame: frame[0] if is_readable(frame["file"]) else "", text)
    return _WARNING.sub(lambda warning: warning[0] if is_readable(warning["file"]) else warning["message"], text)
