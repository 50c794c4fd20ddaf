"""What a report holds in place of the routes for evidence, next steps and downloads."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from evolve.integrations.server.dashboard.evidence import build_evidence_view, render_solution
from evolve.program import number_of
from evolve.runner.history import StoredRun
from evolve.runner.next_steps import build_next_steps
from evolve.serialization import to_plain
from evolve.source.patch import render_patch

_MOST_PATCHES, _MOST_BYTES = 300, 800_000
"""The limit in bytes is that of the patches together, and also that of the solution."""


def build_offline_answers(run: StoredRun, numbers: Iterable[int], share: float) -> dict[str, Any]:
    """Return the answers of those routes for a run. Files are Latin-1 text, which gzip packs better than Base64.

    The best program's patch is always there. Then come those of the front, of the finalists and of the programs with
    these `numbers`, while there is room in the run's `share` of the report.
    """
    evidence, result, room = build_evidence_view(run), run.summary.result, share * _MOST_BYTES
    solution = render_solution(run) if evidence["solution"] else b""
    ids = [run.account.best_program or result.best.id, *(version.id for version in result.front)]
    first = map(number_of, [*ids, *(finalist["id"] for finalist in evidence["finalists"])])
    return {
        "evidence": evidence,
        "next-steps": to_plain(build_next_steps(run)),
        "patches": _render_patches(run, islice(dict.fromkeys(chain(first, numbers)), _MOST_PATCHES), room),
        "solution": solution.decode("latin-1") if 0 < len(solution) <= room else None,
    }


def _render_patches(run: StoredRun, numbers: Iterable[int], room: float) -> dict[int, str]:
    patches: dict[int, str] = {}
    for number in numbers:
        if (program := run.read_index().get(f"{run.log.run}.{number}")) and program.targets:
            patch = render_patch(run.sources, program)
            if patches and len(patch) > room:
                break
            patches[number], room = patch.decode("latin-1"), room - len(patch)
    return patches
