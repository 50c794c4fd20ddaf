"""Retakes page.png, from a run of the circle example. It needs Chromium."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEARCH = "run main.py --proposer builtin --iterations 400 --seed 2 --workers 1 --quiet"
sys.path.insert(0, str(ROOT / "tests"))

from service import chromium  # noqa: E402

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    Path(folder, "main.py").write_bytes((ROOT / "examples/circle_packing/main.py").read_bytes())
    for words in (SEARCH, "report --output page.html"):
        subprocess.run([sys.executable, "-m", "evolve", *words.split()], cwd=folder, check=True)
    report = Path(folder, "page.html")
    page = browser.new_page(viewport={"width": 1360, "height": 1000})
    page.goto(report.as_uri())
    page.wait_for_selector("#program img")
    # The page's commands name the project's folder, which is a temporary one here.
    command = page.get_by_text(folder).filter(visible=True).first
    command.evaluate("(node, old) => node.textContent = node.textContent.replace(old, 'circle_packing')", folder)
    page.screenshot(path=ROOT / "docs/images/page.png")
