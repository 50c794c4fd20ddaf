"""Retakes page.png, from a run of the circle example. It needs Chromium."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from service import chromium  # noqa: E402

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    Path(folder, "main.py").write_bytes((ROOT / "examples/circle_packing/main.py").read_bytes())
    for words in ("run main.py --proposer builtin --iterations 400 --seed 1 --quiet", "report --output page.html"):
        subprocess.run([sys.executable, "-m", "evolve", *words.split()], cwd=folder, check=True)
    page = browser.new_page(viewport={"width": 1360, "height": 1000})
    page.goto(Path(folder, "page.html").as_uri())
    page.wait_for_selector("#program img")
    page.screenshot(path=ROOT / "docs/images/page.png")
