"""Redraws demo.svg from a terminal's contents on standard input, such as `tmux capture-pane -p -e` during the demo."""

import io
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

console = Console(record=True, width=100, file=io.StringIO())
console.print(Text.from_ansi(sys.stdin.read().rstrip()), no_wrap=True, overflow="ellipsis")
picture = console.export_svg(title="make demo", theme=MONOKAI)
picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
(Path(__file__).parents[1] / "images/demo.svg").write_text(picture, "utf-8")
