"""What the page and the service cost. It needs Chromium.

reach: the time from opening a link until the page is drawn, in a browser that is already open: the home page with 10
    and with 1,000 runs, and a run of 1,000 and of 100,000 programs with its curve, its table and the best program's
    diff. "Cold" is the first visit, counted from the start of `evolve serve`; "first" is the same visit, counted from
    when the server answers; "again" is a later visit in a new tab. Each is the median for three servers. The runs are
    those of `long_run.py`, and the many runs are copies of one.
watched: candidates a second of a run with the built-in proposer and a trivial scorer, which keeps all cores busy, in
    alternating spells with and without its page open. The browser, which draws in software, and the server share them.
crowd: 50 tasks at once, of 100 candidates each from a scripted model, with 200 clients that watch them to the end. A
    task's longest wait is the longest time between two of its evaluations. Memory is the peak of PSS.
report: the file for 1,000 candidates of the circle example from a scripted model, each with a prompt and a picture.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from long_run import COMMAND, run_to_the_end, write_programs

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from people import SCRIPT, User, eventually  # noqa: E402
from scripted import edit, prompt_of, serving  # noqa: E402
from service import chromium, served  # noqa: E402
from stored import copy_run  # noqa: E402

from evolve.database import ProgramDatabase  # noqa: E402
from evolve.events import Evaluated  # noqa: E402
from evolve.runner.history import History  # noqa: E402

HOME_DRAWN = "document.querySelector('#runs tbody a')"
RUN_DRAWN = """window.Chart?.getChart('curve')?.data.datasets[0].data.length
    && document.querySelector('#program .added') && document.querySelector('#programs tbody a')"""


def make_run(folder, programs):
    """Store an ended run of this many programs, and return its id."""
    User(folder)
    run_to_the_end(folder, 0, [])
    write_programs(folder, range(1, programs + 1))
    return run_to_the_end(folder, 0, ["--resume"])[0]["run"]


def make_runs(folder, one, runs):
    shutil.copytree(one, folder)
    with closing(History(folder=folder)) as history:
        copy_run(history.storage, history.run().log.run, runs - 1)


def time_visit(browser, link, drawn):
    with closing(browser.new_page(bypass_csp=True)) as page:
        began = time.monotonic()
        page.goto(link)
        page.wait_for_function(drawn)
        return time.monotonic() - began


def time_server(browser, folder, address, drawn):
    began = time.monotonic()
    with served(folder) as service:
        service.get("/api/me")
        starting = time.monotonic() - began
        first, again = (time_visit(browser, service.link + address, drawn) for _ in range(2))
    return starting + first, first, again


def compare(browser, title, drawn, small, large):
    rounds = [[time_server(browser, *each, drawn) for each in (small, large)] for _ in range(3)]
    for place, name in enumerate(("cold", "first", "again")):
        few, many = (statistics.median(each[side][place] for each in rounds) for side in (0, 1))
        print(f"{title}, {name}: {many:.2f} s against {few:.2f} s, a ratio of {many / few:.2f}", flush=True)


def reach(home):
    small, large = ((home / str(size), f"&run={make_run(home / str(size), size)}") for size in (1000, 100_000))
    for runs in (10, 1000):
        make_runs(home / f"{runs} runs", small[0], runs)
    with chromium() as browser:
        compare(browser, "1,000 runs against 10", HOME_DRAWN, (home / "10 runs", ""), (home / "1000 runs", ""))
        compare(browser, "100,000 programs against 1,000", RUN_DRAWN, small, large)


def watched(home, spells=8, seconds=10):
    user, rates = User(home / "watched"), {False: [], True: []}
    command = [*COMMAND, "--iterations", "1000000", "--proposer", "builtin"]
    user.write(SCRIPT.replace("def answer():\n    return 1", "def answer(x=3):\n    return 1.5 * x + 100"))
    with subprocess.Popen(command, cwd=user.folder, stdout=subprocess.DEVNULL) as run, chromium() as browser:
        eventually(lambda: (now := user.summary()) and now.result.counts.ok > 300)
        with served(user.folder) as service:
            page = browser.new_page()
            for is_open in [False, True, True, False] * (spells // 2):
                if is_open != (page.url != "about:blank"):
                    page.goto(f"{service.link}&run={user.summary().result.run}" if is_open else "about:blank")
                    time.sleep(3)
                before = user.summary().result
                time.sleep(seconds)
                after = user.summary().result
                rates[is_open].append((after.counts.ok - before.counts.ok) / (after.seconds - before.seconds))
        run.kill()
    alone, seen = map(statistics.fmean, rates.values())
    print(f"{alone:.1f} candidates a second alone and {seen:.1f} watched: a cost of {1 - seen / alone:.1%}")
    print(f"Spells alone ranged from {min(rates[False]):.1f} to {max(rates[False]):.1f}")


def vary(pattern, number):
    """A scripted reply that puts a new number into a line of the parent."""

    def reply(count, request):
        line = re.search(rf"# The code to improve.*?\n({pattern})", prompt_of(request), re.DOTALL)
        return edit(line[1], number()) if line else "- Keep going."

    return reply


def crowd(home, tasks=50, clients=200, candidates=100):
    user = User(home / "crowd")
    with serving() as model:
        model.script(vary(r"    return \S+", lambda: f"    return {random.uniform(0, 100)}"))
        user.write(json.dumps({"api_base": model.url, "model": "scripted", "executor": "local"}), "evolve.json")
        with served(user.folder, "--max-tasks", tasks) as service:
            ids = [service.start(SCRIPT, iterations=candidates) for _ in range(tasks)]
            began, (server, family, most) = time.monotonic(), asyncio.run(watch_all(service, ids, clients))
            seconds, stages = time.monotonic() - began, {service.stage(id) for id in ids}
    waits = []
    for id in ids:
        database = ProgramDatabase(user.folder / ".evolve/evolve.db", id)
        with closing(database.storage):
            assert database.result.counts.ok == candidates, database.result
            ends = [event.time for _, event in database.log.read() if isinstance(event, Evaluated)]
        waits.append(max(after - before for before, after in pairwise(ends)))
    print(f"{tasks} tasks, {most} of them at once, ended {stages} in {seconds:.0f} s; longest wait {max(waits):.1f} s")
    print(f"The server took {server:.0f} MB, and {family:.0f} MB with Aider and all the sandboxes")


async def watch_all(service, ids, clients):
    """A client raises on any error. Half follow the page's stream, and half the run's events."""
    peaks = [0, 0, 0]

    async def watch(client, id, stream):
        async with client.stream("GET", f"/api/runs/{id}/{stream}") as response:
            async for line in response.raise_for_status().aiter_lines():
                if '"RunEnded"' in line[:60] or '"stage": "completed"' in line[:60]:
                    return
        raise EOFError(f"The {stream} of {id} ended early")

    def sample():
        server, sizes = psutil.Process(service.process.pid), []
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.Error):
                sizes.append(process.memory_full_info().pss / 1e6)
        active = float(re.search(r'evolve_tasks\{state="active"} (\S+)', service.get("/metrics").text)[1])
        peaks[:] = map(max, peaks, (sizes[0], sum(sizes), int(active)))

    options = {"base_url": service.url, "headers": service.headers, "timeout": 60, "trust_env": False}
    async with httpx.AsyncClient(**options, limits=httpx.Limits(max_connections=clients)) as client:
        streams = [(ids[n // 4 % len(ids)], ("watch", "events")[n % 2]) for n in range(clients)]
        watching = asyncio.gather(*(watch(client, *each) for each in streams))
        while not (await asyncio.wait([watching], timeout=5))[0]:
            await asyncio.to_thread(sample)
        await watching
    return peaks


def report(home):
    user = User(home / "report")
    user.write((ROOT / "examples/circle_packing/main.py").read_bytes())
    with serving() as model:
        centre = "    centres = [({:.5f}, {:.5f})]"
        model.script(
            vary(r"    centres = \[\(0[^\n]+", lambda: centre.format(*(random.uniform(0.4, 0.6) for _ in "xy")))
        )
        flags = ["--iterations", "1000", "--api-base", model.url, "--model", "scripted"]
        subprocess.run([*COMMAND, *flags], cwd=user.folder, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "evolve", "report"], cwd=user.folder, check=True)


def main():
    cases = {case.__name__: case for case in (reach, watched, crowd, report)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as home:
            cases[name](Path(home))


if __name__ == "__main__":
    main()
