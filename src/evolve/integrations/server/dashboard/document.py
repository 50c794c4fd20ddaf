"""Builds the page as one HTML file, for the server or as a report that needs none."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from evolve.integrations.server.dashboard.view import program_view, run_view
from evolve.program import number_of
from evolve.runner.history import StoredRun
from evolve.source.patch import patch

_STATIC = Path(__file__).with_name("static")
_SCRIPTS = (
    "vendor/chart.umd.min.js",
    "vendor/diff.min.js",
    "dom.js",
    "sources.js",
    "charts.js",
    "cards.js",
    "program.js",
    "conversation.js",
    "app.js",
)


def document(packed: bytes = b"") -> str:
    """With `packed`, a run as gzipped JSON, it needs no server."""
    page, data = _template(), base64.b64encode(packed).decode()
    return page.replace("{connect}", "'none'" if packed else "'self'", 1).replace("{data}", data, 1)


@cache
def _template() -> str:
    licences = "\n".join(_read(f"vendor/{name}.LICENSE") for name in ("chart", "diff"))
    script = "\n;".join(_read(name).partition("//# sourceMappingURL")[0] for name in _SCRIPTS)
    parts = {"style": _read("page.css"), "script": f"/*\n{licences}*/\n{script}"}
    page = _read("index.html")
    for name, text in parts.items():
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        page = page.replace(f"{{{name}_hash}}", f"'sha256-{digest}'").replace(
            f"<{name}></{name}>", f"<{name}>{text}</{name}>"
        )
    return page


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


MOST_PROGRAMS = 2500
_ROOM_FOR_BULK, _ROOM = 2_200_000, 3_000_000
"""Packed bytes. Base 64, the libraries and one last program keep the file under 5 MB."""


def report(run: StoredRun) -> str:
    """The programs that matter most go first. When room runs short, the rest go without their bulk, or not at all."""
    view, result = run_view(run), run.summary.result
    best = patch(run.sources, run.program(result.best.id))
    packer, packed = zlib.compressobj(9, wbits=31), bytearray()
    paragraphs: dict[str, int] = {}

    def pack(record: object) -> None:
        packed.extend(packer.compress(json.dumps(record, separators=(",", ":")).encode() + b"\n"))

    pack({"view": view, "patch": base64.b64encode(best).decode()})
    for count, number in enumerate(_by_interest(view, len(run.catalogue()))):
        if count == MOST_PROGRAMS or len(packed) > _ROOM:
            break
        if program := run.catalogue().get(f"{result.run}.{number}"):
            shown = program_view(run, program)
            del shown["code"]
            if len(packed) > _ROOM_FOR_BULK:
                shown |= {"exchanges": [], "images": {}, "output": "", "abridged": True}
            for exchange in shown["exchanges"]:
                exchange["prompt"] = [_once(text, paragraphs) for text in exchange["prompt"].split("\n\n")]
            pack(shown)
    return document(bytes(packed + packer.flush()))


def _once(paragraph: str, known: dict[str, int]) -> str | int:
    """Prompts repeat each other, at distances too long for gzip. A paragraph that came before is given by number."""
    if paragraph in known:
        return known[paragraph]
    known[paragraph] = len(known)
    return paragraph


def _by_interest(view: dict[str, Any], count: int) -> Iterator[int]:
    overview, result = view["overview"], view["result"]
    tree = overview["tree"]
    notable = [
        0,
        *overview["line"][::-1],
        *(number_of(version["id"]) for version in result["front"]),
        *(point["program"] for point in overview["curve"][::-1]),
        *(number for failure in overview["failures"] for number in failure["programs"]),
        *(overview["niches"] or {}).get("programs", ()),
        *tree["programs"],
        *tree["parents"][1:],
    ]
    return iter(dict.fromkeys([*notable, *range(min(count, MOST_PROGRAMS))]))
