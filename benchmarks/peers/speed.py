"""Evolve's speed beside OpenEvolve, ShinkaEvolve and GEPA: one after another, with one scripted model and one scorer.

    python benchmarks/peers/speed.py
    python benchmarks/peers/speed.py --cases instant --tools evolve openevolve-50
    python benchmarks/peers/speed.py --cases latency --tools evolve evolve-no-lessons
    python benchmarks/peers/speed.py --cases instant --candidates 500 --workers 1 2 4 8 16

The clock runs from the model's first reply to the end of the tool's process, and only distinct candidates that were
scored count. A tool that is still going after `--seconds` is stopped, and its row gives the rate until then. Evolve has
its sandbox, DSPy, Aider and SQLite on; no peer has a sandbox. Everything runs with no network but loopback, so this
needs Linux. Use `taskset` to choose the cores, which the model's server shares.

instant: the model answers at once. Workers are Evolve's `concurrency`, OpenEvolve's processes, ShinkaEvolve's jobs
    (which it caps by the number of cores) and GEPA's proposals in a round. The last lines give Evolve's rate over each
    peer's.
latency: each reply takes 2 s, with 64 in flight, so the ideal is 32 a second. The share of that is timed from the first
    request, or it could pass 100%. Memory is the peak of the sum over the tool's processes, sampled once a second.
    Replies come in whole rounds, so any request beyond those for candidates, such as one for lessons, adds a round.
    "At most" is the share that the rounds alone leave.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import environments
import psutil
import tools
from scripted_model import serving

from evolve.database import ProgramDatabase

# The package, its set-up, and its best number of workers in short trials on two cores, where the choice matters little.
TOOLS = {
    "evolve": ("evolve", tools.evolve, 16),
    "evolve-no-lessons": ("evolve", tools.evolve_no_lessons, 16),
    "openevolve": ("openevolve", tools.openevolve, 2),
    "openevolve-50": ("openevolve", tools.openevolve_50, 4),
    "shinka": ("shinka", tools.shinka, 2),
    "gepa": ("gepa", tools.gepa, 16),
}
LATENCY, IN_FLIGHT, WAITING_TOOLS = 2, 64, ("evolve", "evolve-no-lessons", "openevolve")
START_SECONDS = 300


def measure(name, case, candidates, workers, options):
    package, set_up, _ = TOOLS[name]
    latency = LATENCY if case == "latency" else 0
    with serving(package, latency) as (url, tally), tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch, "task"), Path(scratch, "log")
        folder.mkdir()
        command = set_up(folder, options.environments, url, candidates, workers)
        env = {**os.environ, "TMPDIR": scratch}  # A tool that is stopped cannot tidy up.
        with log.open("w") as output:
            run = psutil.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            samples = [memory_of(run) if latency else (0, 0) for _ in each_second(run, tally, options.seconds)]
            seconds, capped = time.monotonic() - tally.first_reply, run.poll() is None
        finally:
            stop(run)
        scored = scored_by_evolve(folder) if package == "evolve" else scored_by_peer(folder)
        if not scored or (run.returncode and not capped):
            raise SystemExit(f"{name} failed, with {scored} candidates scored:\n{log.read_text()[-3000:]}")
    row = {"case": case, "tool": name, "workers": workers, "scored": scored, "seconds": seconds, "capped": capped}
    row |= {"rate": scored / seconds, "edits": tally.edits, "other_requests": tally.others}
    if latency:
        pss, rss = map(max, zip(*samples, strict=True))
        row |= {"share": scored / (seconds + latency) / (workers / latency), "most_in_flight": tally.most_at_once}
        row |= {"most_share": scored / workers / math.ceil((tally.edits + tally.others) / workers)}
        row |= {"pss_mb": pss / 1e6, "rss_mb": rss / 1e6}
    return row


def each_second(run, tally, seconds):
    """Yields until the run ends or its time is up, and returns within a few milliseconds of either."""
    started, due = time.monotonic(), 0
    while run.poll() is None:
        now = time.monotonic()
        if now > (tally.first_reply + seconds if tally.first_reply else started + START_SECONDS):
            return
        if now >= due:
            due = now + 1
            yield
        time.sleep(0.01)


def family_of(run):
    with suppress(psutil.NoSuchProcess):
        return [run, *run.children(recursive=True)]
    return []


def memory_of(run):
    pss = rss = 0
    for process in family_of(run):
        with suppress(psutil.NoSuchProcess):
            try:
                memory = process.memory_full_info()
            except psutil.AccessDenied:  # A confined process may hide its pages, which then all count as its own.
                memory = process.memory_info()
            pss, rss = pss + getattr(memory, "pss", memory.rss), rss + memory.rss
    return pss, rss


def stop(run):
    if run.poll() is None:
        for process in family_of(run):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        run.wait()


def scored_by_peer(folder):
    return len(set((folder / "scored").read_text().split()) - {"0"})


def scored_by_evolve(folder):
    """Its scorer cannot write outside the sandbox, so its database is asked. Only edits that Aider applied count."""
    database = ProgramDatabase(folder / ".evolve" / "evolve.db")
    with closing(database.storage):
        return len({program.code for program in database if program.status == "ok" and program.applied_by == "aider"})


def line(row):
    text = "{case:8} {tool:17} {workers:7} {edits:7} {scored:7} {seconds:8.1f} {rate:9.1f}".format(**row)
    if "share" in row:
        text += " {share:8.1%} {most_share:7.1%} {pss_mb:7.0f} {rss_mb:7.0f}".format(**row)
    return text + "  (stopped at the cap: the rate until then)" * row["capped"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--tools", nargs="+", default=[name for name in TOOLS if name != "evolve-no-lessons"], choices=TOOLS
    )
    parser.add_argument("--cases", nargs="+", default=["instant", "latency"], choices=["instant", "latency"])
    parser.add_argument("--candidates", type=int, help="default: 3,000 with the instant model, 1,280 with latency")
    parser.add_argument("--workers", nargs="+", type=int, help="numbers to try with the instant model")
    parser.add_argument("--seconds", type=float, default=180, help="the cap on one run, from its first reply")
    parser.add_argument("--json", type=Path, help="a file for the results")
    environments.add_option(parser)
    options = parser.parse_args()
    environments.go_offline({TOOLS[name][0] for name in options.tools}, options.environments)

    runs = []
    if "instant" in options.cases:
        for name in options.tools:
            runs += [(name, "instant", options.candidates or 3000, n) for n in options.workers or [TOOLS[name][2]]]
    if "latency" in options.cases:
        names = [name for name in options.tools if name in WAITING_TOOLS]
        runs += [(name, "latency", options.candidates or 1280, IN_FLIGHT) for name in names]
    results = {"cores": len(os.sched_getaffinity(0)), "packages": environments.PACKAGES, "rows": []}
    print(
        "case     tool              workers replies  scored  seconds  a second of ideal at most  PSS MB  RSS MB",
        flush=True,
    )
    for run in runs:
        results["rows"].append(measure(*run, options))
        print(line(results["rows"][-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")
    instant = sorted((row for row in results["rows"] if row["case"] == "instant"), key=lambda row: row["rate"])
    best = {row["tool"]: row["rate"] for row in instant}
    for name in [name for name in best if TOOLS[name][0] != "evolve"] if "evolve" in best else ():
        print(f"Evolve's candidates a second, over those of {name}: {best['evolve'] / best[name]:.2f}")


if __name__ == "__main__":
    main()
