"""Finds what a program's own code imports, without parsing it, since a marked block need not be whole statements."""

import re
from collections.abc import Iterator

from evolve.program import Program

_IMPORT = re.compile(r"^([ \t]*)(?:from[ \t]+(\w[\w.]*)[ \t]+)?import\b[ \t]*(\([^)]*\)|[\w., \t*]+)", re.MULTILINE)
_COMMENT = re.compile(r"#.*")


def list_imports(program: Program, *, nested: bool) -> tuple[str, ...]:
    """Return the dotted names that a program may import. With `nested`, that includes the indented statements."""
    texts = [*program.targets.values(), *(text for helpers in program.helpers.values() for text in helpers)]
    return tuple(sorted({name for text in texts for name in _list_names(text, nested)}))


def _list_names(text: str, nested: bool) -> Iterator[str]:
    for indent, package, listed in _IMPORT.findall(text) if "import" in text else ():
        if nested or not indent:
            items = (item.split() for item in _COMMENT.sub("", listed).strip("()").split(","))
            yield from (".".join(filter(None, (package, words[0]))) for words in items if words)
