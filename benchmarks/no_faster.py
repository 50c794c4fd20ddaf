"""How often the verdict of `evolve optimize` takes a rewrite that is no faster for a gain.

Ten originals of `rewrites/first.toml` each get three such rewrites: one idle statement more, a record of the calls
(which is state, and so is timed in fresh processes), and a cache of results. Each goes straight to the verdict's
measurement, without the search or the holdout that would stop most of them first. The argument is the number of
verdicts for each rewrite: 10, for 300 in all.
"""

import ast
import asyncio
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import tomlkit

from evolve.config_sources import Layer
from evolve.program import OptimizeRequest
from evolve.runner.execute import build_run
from evolve.runner.request import request_for
from evolve.search.noise import Noise
from evolve.search.verdict import Verifier
from evolve.source.splice import splice

CACHE = """
import functools, pickle

def _cached(function):
    known = {}

    @functools.wraps(function)
    def cached(*arguments, **keywords):
        key = pickle.dumps((arguments, keywords))
        if key not in known:
            known[key] = function(*arguments, **keywords)
        return known[key]

    return cached
"""


def make_rewrites(case):
    """Return three rewrites of the case's target that are no faster, by kind."""

    def insert_statement(first):
        node = next(each for each in ast.parse(case["module"]).body if getattr(each, "name", "") == case["target"])
        node.body[1:1] = ast.parse(first).body
        return ast.unparse(node)

    return {
        "idle": insert_statement("unused = None"),
        "state": "_CALLS = []\n" + insert_statement("_CALLS.append(1)"),
        "cache": f"{CACHE}\n@_cached\n{insert_statement('')}",
    }


async def judge(run, case, times, accepted, speedups):
    """Give each rewrite to the verdict `times` times, and add the results to `accepted` and `speedups`."""
    async with run.executor:
        await run.evaluator.prepare()
        sources = run.executor.project.sources
        original = replace(sources.original("a.0"), metrics={"speedup": 1})
        for number, (kind, code) in enumerate(make_rewrites(case).items(), 1):
            made = splice(sources, original, code)
            finalist = replace(made, id=f"a.{number}", parents=("a.0",), metrics={"speedup": 2})
            for seed in range(times):
                verifier = Verifier(
                    run.evaluator, run.started.ranking, has_holdout=False, seed=seed, min_gain=run.min_gain
                )
                await verifier.admit(original)
                verdict = await verifier.judge([finalist], Noise(run.started.ranking))
                assert "failed" not in verdict.reason, verdict.reason
                accepted[kind] += verdict.winner is not None
            found = [each.evaluation.metrics["speedup"] for each in run.database.evaluations(finalist.id)]
            speedups[kind].append(round(statistics.median(found), 3))


def main():
    """Print how many rewrites were wrongly accepted."""
    times, accepted, speedups = int(sys.argv[1]) if sys.argv[1:] else 10, Counter(), defaultdict(list)
    cases = tomlkit.parse(Path(__file__).with_name("rewrites").joinpath("first.toml").read_text()).unwrap()["case"]
    plain = (case for case in cases if "." not in case["target"] and "yield" not in case["module"])
    for case in list(
        {case["kind"]: case for case in plain if case["module"].count(f"{case['target']}(") == 1}.values()
    )[:10]:
        with tempfile.TemporaryDirectory() as name, ExitStack() as resources:
            Path(name, "subject.py").write_text(case["module"])
            Path(name, "test_subject.py").write_text(case["tests"])
            optimize_request = OptimizeRequest(
                blueprint="algorithm_optimization", targets=(f"subject.py::{case['target']}",)
            )
            settings = Layer("flags", Path(name), {"proposer": "builtin", "workers": 1})
            run = build_run(request_for(optimize_request, settings, Path(name)), resources, lambda question: True)
            asyncio.run(judge(run, case, times, accepted, speedups))
        print(case["target"], dict(accepted), {kind: found[-1] for kind, found in speedups.items()}, flush=True)
    print(f"{accepted.total()} of {times * sum(map(len, speedups.values()))} were accepted.")


if __name__ == "__main__":
    main()
