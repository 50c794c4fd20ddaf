"""Build the page as one HTML file, either for the server or as a report that works offline."""

import base64
import hashlib
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from evolve.integrations.server.dashboard.offline import build_offline_answers
from evolve.integrations.server.dashboard.program_view import build_program_view
from evolve.integrations.server.dashboard.view import build_run_view
from evolve.program import number_of
from evolve.runner.history import StoredRun

MAX_PROGRAMS = 2500
_MAX_UNABRIDGED_BYTES, _MAX_BYTES = 2_200_000, 3_000_000
"""Limits in compressed bytes. With Base64, the libraries and one last program, a report stays under 5 MB."""
_FLUSH_EVERY = 8

_STATIC = Path(__file__).with_name("static")
_FIRST_SCRIPTS = ("vendor/chart.umd.min.js", "vendor/diff.min.js", "dom.js", "router.js", "sources.js", "run.js")


def render_page(packed: Sequence[bytes] = ()) -> str:
    """Return the page's HTML. If `packed` holds runs, each as gzipped JSON, the page needs no server."""
    page, data = _build_template(), " ".join(base64.b64encode(each).decode() for each in packed)
    return page.replace("{connect}", "'none'" if packed else "'self'", 1).replace("{data}", data, 1)


@cache
def _build_template() -> str:
    """Return the HTML with its style and scripts inlined, and their hashes in its content security policy."""
    licences = "\n".join(_read_static(f"vendor/{name}.LICENSE") for name in ("chart", "diff"))
    scripts = _list_static("*.js", first=_FIRST_SCRIPTS, last=("app.js",))
    script = "\n;".join(_read_static(name).partition("//# sourceMappingURL")[0] for name in scripts)
    style = "\n".join(map(_read_static, _list_static("*.css", first=("page.css",))))
    parts = {"style": style, "script": f"/*\n{licences}*/\n{script}"}
    page = _read_static("index.html")
    for name, text in parts.items():
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        page = page.replace(f"{{{name}_hash}}", f"'sha256-{digest}'").replace(
            f"<{name}></{name}>", f"<{name}>{text}</{name}>"
        )
    return page


def _list_static(pattern: str, *, first: tuple[str, ...], last: tuple[str, ...] = ()) -> list[str]:
    """Return the names of all the page's files of one kind, in the order in which they are loaded."""
    others = {file.name for file in _STATIC.glob(pattern)} - {*first, *last}
    return [*first, *sorted(others), *last]


def _read_static(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def render_report(run: StoredRun) -> str:
    """Return a page that holds a run, with any stages, and works offline.

    The runs share the room. What one does not need is left to those after it.
    """
    runs, packed, room = [run, *(stage for _, stage in run.stages())], [], 1.0
    for place, each in enumerate(runs):
        if room > 0:
            share = room / 2 if place == 0 and len(runs) > 1 else room / (len(runs) - place)
            packed.append(_pack_run(each, share))
            room -= len(packed[-1]) / _MAX_BYTES
    return render_page(packed)


def _pack_run(run: StoredRun, share: float) -> bytes:
    """Return a run as gzipped JSON Lines, in this share of a report's room.

    The most interesting programs are packed first. When space runs short, the others lose their prompts, images and
    output, and then are left out.
    """
    view, result = build_run_view(run.account, run), run.summary.result
    view["report"] = {"taken": time.time(), "programs": len(run.read_index())}
    view["offline"] = build_offline_answers(run, _order_by_interest(view, len(run.read_index())), share)
    packer, packed = zlib.compressobj(9, wbits=31), bytearray()
    paragraphs: dict[str, int] = {}

    def pack(record: object) -> None:
        packed.extend(packer.compress(json.dumps(record, separators=(",", ":")).encode() + b"\n"))

    pack({"view": view})
    for count, number in enumerate(_order_by_interest(view, len(run.read_index()))):
        if count == MAX_PROGRAMS or (count > 1 and len(packed) > share * _MAX_BYTES):
            break
        if program := run.read_index().get(f"{result.run}.{number}"):
            shown = build_program_view(run, program)
            del shown["code"]
            if len(packed) > share * _MAX_UNABRIDGED_BYTES:
                shown |= {"exchanges": [], "images": {}, "output": "", "abridged": True}
            for exchange in shown["exchanges"]:
                exchange["prompt"] = [_deduplicate(text, paragraphs) for text in exchange["prompt"].split("\n\n")]
            pack(shown)
            if share < 1 and count % _FLUSH_EVERY == 0:  # The compressor holds back more than a small share.
                packed.extend(packer.flush(zlib.Z_SYNC_FLUSH))
    return bytes(packed + packer.flush())


def _deduplicate(paragraph: str, known: dict[str, int]) -> str | int:
    """Return a paragraph's number if it has been seen, and otherwise remember it and return its text.

    Prompts repeat each other at distances that are too long for gzip.
    """
    if paragraph in known:
        return known[paragraph]
    known[paragraph] = len(known)
    return paragraph


def _order_by_interest(view: dict[str, Any], count: int) -> Iterator[int]:
    """Yield the numbers of the programs, starting with those that the page's overview links to."""
    overview, result = view["overview"], view["result"]
    tree = overview["tree"]
    notable = [
        0,
        *view["outcomes"],
        *overview["line"][::-1],
        *(number_of(version["id"]) for version in result["front"]),
        *(point["program"] for point in overview["curve"][::-1] if "run" not in point),
        *(number for failure in overview["failures"] for number in failure["programs"]),
        *(overview["niches"] or {}).get("programs", ()),
        *tree["programs"],
        *tree["parents"][1:],
    ]
    return iter(dict.fromkeys([*notable, *range(min(count, MAX_PROGRAMS))]))
