"""The fenced blocks of the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
_DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", *(path.relative_to(ROOT).as_posix() for path in _DOCS)]


def snippets(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
