"""Does a real model improve real code? Six small functions, slow or incomplete, get up to six proposals each.

    python benchmarks/small_model.py http://127.0.0.1:8080/v1
    python benchmarks/small_model.py http://127.0.0.1:8080/v1 --tool evolve openevolve --serve "llama-server ..."

Both tools get the same function, goal, scorer and feedback, one request at a time, a temperature of 0.7 and at most 300
tokens a reply. Evolve is an ordinary `python main.py --evolve`, which is resumed for one more proposal until the
function counts as improved. OpenEvolve is set up for a small model and a short run:
full rewrites, one island, and only the best program as an example. A proxy adds up the server's own token counts.

A slow function is scored by the seconds that it takes, and fails if it gives another answer than the original's. An
incomplete one is scored by the share of its cases that it gets right. Once every run has ended, each tool's winner and
the original are scored five more times, in turns and in fresh processes. The medians decide, and a slow function counts
as improved only at twice the speed or more.

With `--serve`, all of this runs with no network but a loopback of its own, where that command starts the model's
server. OpenEvolve needs it. Its candidates, and the last scoring of both tools' winners, have no other sandbox.
"""

import argparse
import http.client
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from peers import environments

PROPOSALS, TEMPERATURE, MAX_TOKENS = 6, 0.7, 300
TIMEOUT, REQUEST_TIMEOUT, START_SECONDS = 10, 1800, 300
FRESH_RUNS = 5

TIMED = """
import random
import time

from evolve import evolve, main_entrypoint


@evolve(goal={goal!r})
{code}


@main_entrypoint(primary_metric="seconds", direction="minimize")
def main():
    {cases}
    data = [random.randrange(3000) for _ in range(3000)]
    start = time.perf_counter()
    {name}({arguments})
    return {{"seconds": time.perf_counter() - start}}


main()
"""

CHECKED = """
from evolve import evolve, main_entrypoint


@evolve(goal={goal!r})
{code}


CASES = {cases}


@main_entrypoint
def main():
    wrong = [f"{name}({{x!r}}) should be {{y!r}}" for x, y in CASES if {name}(x) != y]
    return {{"fitness": 1 - len(wrong) / len(CASES), "feedback": "; ".join(wrong)}}


main()
"""

EVALUATOR = """
import json
import subprocess

from openevolve.evaluation_result import EvaluationResult


def evaluate(path):
    done = subprocess.run([{python!r}, "scorer.py", path], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        error = done.stderr[-1200:] or "It took too long."
        return EvaluationResult(metrics={{"combined_score": 0.0}}, artifacts={{"error": error}})
    metrics = json.loads(done.stdout.splitlines()[-1])
    feedback = metrics.pop("feedback", "")
    metrics["combined_score"] = 1 / metrics["seconds"] if "seconds" in metrics else metrics.pop("fitness")
    return EvaluationResult(metrics=metrics, artifacts={{"feedback": feedback}} if feedback else {{}})
"""


def task(template, **parts):
    """Evolve's script, and the same scorer as a script that is given the path of a program."""
    load = f"signal.alarm({TIMEOUT})\n{parts['name']} = runpy.run_path(sys.argv[1])[{parts['name']!r}]"
    plain = re.sub(r"(?m)^(from evolve|@evolve|@main_entrypoint).*\n", "", template.format(**parts | {"code": load}))
    scorer = "import json, runpy, signal, sys\n" + without_call(plain) + "print('\\n' + json.dumps(main()))\n"
    return SimpleNamespace(script=template.format(**parts).lstrip(), scorer=scorer, **parts)


def without_call(script):
    return script.removesuffix("main()\n")


TASKS = {
    "unique": task(
        TIMED,
        goal="Make it faster. Keep the first of each item, in order.",
        code="def unique(items):\n    result = []\n    for item in items:\n        if item not in result:\n"
        "            result.append(item)\n    return result",
        name="unique",
        cases="assert list(unique([3, 1, 3, 2, 1])) == [3, 1, 2]",
        arguments="data",
    ),
    "fibonacci": task(
        TIMED,
        goal="Make it faster.",
        code="def fibonacci(n):\n    if n < 2:\n        return n\n    return fibonacci(n - 1) + fibonacci(n - 2)",
        name="fibonacci",
        cases="assert [fibonacci(n) for n in (0, 1, 2, 10)] == [0, 1, 1, 55]",
        arguments="26",
    ),
    "counts": task(
        TIMED,
        goal="Make it faster.",
        code="def counts(items):\n    return {item: items.count(item) for item in items}",
        name="counts",
        cases="assert counts([3, 1, 3]) == {3: 2, 1: 1}",
        arguments="data",
    ),
    "is_leap": task(
        CHECKED,
        goal="Follow all the rules for leap years.",
        code="def is_leap(year):\n    return year % 4 == 0",
        name="is_leap",
        cases=[(2024, True), (2023, False), (1900, False), (2000, True), (2100, False)],
    ),
    "median": task(
        CHECKED,
        goal="Return the median of any list of numbers.",
        code="def median(numbers):\n    return numbers[len(numbers) // 2]",
        name="median",
        cases=[([1, 2, 3], 2), ([3, 1, 2], 2), ([1, 2, 3, 4], 2.5), ([9, 1], 5)],
    ),
    "is_palindrome": task(
        CHECKED,
        goal="Ignore case, spaces and punctuation.",
        code="def is_palindrome(text):\n    return text == text[::-1]",
        name="is_palindrome",
        cases=[("level", True), ("hello", False), ("Noon", True), ("nurses run", True), ("Madam, I'm Adam", True)],
    ),
}


def run_evolve(task, folder, url, options):
    """The winner, as a file that defines the function."""
    (folder / "main.py").write_text(task.script)
    settings = {
        "api-base": url,
        "model": options.model,
        "model-options": json.dumps({"max_tokens": MAX_TOKENS}),
        "temperature": TEMPERATURE,
        "concurrency": 1,
        "timeout": TIMEOUT,
        "request-timeout": REQUEST_TIMEOUT,
        "executor": "local",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    for count in range(1, PROPOSALS + 1):
        more = [f"--iterations={count}", *(["--resume"] if count > 1 else [])]
        printed = logged([sys.executable, "main.py", "--evolve", "--json", *flags, *more], folder)
        result = json.loads(printed.splitlines()[-1])
        winner = without_call(result["best"]["files"]["main.py"]) if result["improved"] else task.code
        (folder / "winner.py").write_text(winner)
        if result["improved"] and judge(folder)[0]:
            break
    return winner


def run_openevolve(task, folder, url, options):
    (folder / "program.py").write_text(task.code)
    (folder / "evaluator.py").write_text(EVALUATOR.format(python=sys.executable))
    model = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS, "timeout": REQUEST_TIMEOUT}
    config = {
        "max_iterations": PROPOSALS,
        "diff_based_evolution": False,
        "random_seed": None,  # As for Evolve, the server samples freely.
        "llm": {"api_base": url, "api_key": "none", "models": [{"name": options.model}], **model},
        "prompt": {"system_message": task.goal, "num_top_programs": 1, "num_diverse_programs": 0},
        "database": {"num_islands": 1, "random_seed": None},
        "evaluator": {"parallel_evaluations": 1, "cascade_evaluation": False},
    }
    logged(environments.openevolve_command(folder, options.environments, config), folder)
    return (folder / "output" / "best" / "best_program.py").read_text()


TOOLS = {"evolve": run_evolve, "openevolve": run_openevolve}


def logged(command, folder):
    with (folder / "log").open("w") as log:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True)
        log.write(done.stdout)
    if done.returncode:
        raise RuntimeError((folder / "log").read_text()[-2000:])
    return done.stdout


def search(tool, name, folder, options):
    folder.mkdir(parents=True)
    (folder / "scorer.py").write_text(TASKS[name].scorer)
    (folder / "original.py").write_text(TASKS[name].code)
    with counting(options.api_base, folder / "exchanges.jsonl") as (url, usage):
        try:
            winner = TOOLS[tool](TASKS[name], folder, url, options)
        except RuntimeError as error:
            print(f"{tool} failed on {name}:\n{error}", file=sys.stderr)
            winner, usage["failed_runs"] = TASKS[name].code, 1
    (folder / "winner.py").write_text(winner)
    print(f"{tool} has finished {name}.", file=sys.stderr)
    return usage


def judge(folder):
    """Whether the winner is an improvement, and the medians that say so."""
    runs = {"original.py": [], "winner.py": []}
    for program in [*runs] * FRESH_RUNS:
        command = [sys.executable, "scorer.py", program]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            return False, f"({program} failed)"
        runs[program].append(json.loads(done.stdout.splitlines()[-1]))
    metric = "seconds" if "seconds" in runs["original.py"][0] else "fitness"
    before, after = (statistics.median(run[metric] for run in each) for each in runs.values())
    return (after <= before / 2 if metric == "seconds" else after > before), f"{before:.4g} -> {after:.4g}"


def ask(api_base, method, path, body=None):
    address = urlsplit(api_base)
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    with closing(kind(address.netloc, timeout=REQUEST_TIMEOUT)) as connection:
        connection.request(method, address.path.rstrip("/") + path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def counting(api_base, transcript):
    """The address of a proxy for the model's server, and the usage that has passed through it."""
    usage = Counter()

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            status, reply = ask(api_base, "POST", self.path.removeprefix("/v1"), request)
            if status == 200:
                events = re.findall(rb"(?m)^data: ({.*)", reply) or [reply]
                counts = next(filter(None, (json.loads(event).get("usage") for event in reversed(events))))
                usage.update(requests=1, **{name: counts[name] for name in ("prompt_tokens", "completion_tokens")})
                with transcript.open("a") as file:
                    print(json.dumps({"request": json.loads(request), "reply": reply.decode()}), file=file)
            else:
                usage.update(refused_requests=1)
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if reply.startswith(b"data:") else "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/v1", usage
        finally:
            proxy.shutdown()


@contextmanager
def model_server(command, api_base, log):
    with log.open("w") as output, subprocess.Popen(shlex.split(command), stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(api_base):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"Nothing answers at {api_base}. The server said:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def is_ready(api_base):
    with suppress(OSError):
        return ask(api_base, "GET", "/models")[0] != 503  # llama.cpp's answer while it loads.
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("api_base")
    parser.add_argument("--model", default="smollm2")
    parser.add_argument("--tool", nargs="+", default=["evolve"], choices=TOOLS)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--parallel", type=int, default=1, help="runs at once; give the server as many slots")
    parser.add_argument("--serve", metavar="COMMAND", help="starts the server at api_base; no shell reads it")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs, with each prompt and reply")
    environments.add_option(parser)
    options = parser.parse_args()
    if options.serve:
        environments.go_offline(options.tool, options.environments)
    elif "openevolve" in options.tool:
        parser.error("OpenEvolve runs in a network of its own, so --serve must start the model's server there")

    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(parents=True, exist_ok=True)
        runs = [(tool, name, root / tool / name) for tool in options.tool for name in options.tasks]
        if kept := [folder for _, _, folder in runs if folder.exists()]:
            parser.error(f"{kept[0]} holds an earlier run")
        server = model_server(options.serve, options.api_base, root / "server.log") if options.serve else nullcontext()
        with server, ThreadPoolExecutor(options.parallel) as pool:
            usages = list(pool.map(lambda run: search(*run, options), runs))
        totals = {tool: Counter() for tool in options.tool}
        for (tool, name, folder), usage in zip(runs, usages, strict=True):
            improved, scores = judge(folder)
            totals[tool].update(usage, improved=int(improved))
            print(f"{tool} {name}: improved={improved} {scores} {dict(usage)}", flush=True)
    for tool, total in totals.items():
        improved, tokens = total.pop("improved"), total["prompt_tokens"] + total["completion_tokens"]
        print(f"{tool}: {improved} of {len(options.tasks)} improved, with {tokens:,} tokens {dict(total)}")


if __name__ == "__main__":
    main()
