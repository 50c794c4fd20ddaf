"""Converts the package's own manual to HTML, as a site generator would."""

import hashlib
from pathlib import Path

import markdown

converter = markdown.Markdown(extensions=["extra", "toc", "admonition"])
for page in sorted(Path("docs").rglob("*.md")):
    html = converter.reset().convert(page.read_text(encoding="utf-8"))
    print(page, len(html), hashlib.sha256(html.encode()).hexdigest()[:16])
