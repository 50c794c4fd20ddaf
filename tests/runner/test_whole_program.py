import json
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from commands import Shell
from people import KEY
from scripted import fenced
from service import served_here
from typer.testing import CliRunner
from views import agreed_view

from evolve.cli.app import app
from evolve.database.maintenance import copy_run
from evolve.database.memory import MemoryStorage
from evolve.database.summary import HOT_SPOT_STATE, WORKLOAD_TIME
from evolve.database.verdict_record import VERDICT_RECORD
from evolve.integrations.server.dashboard.evidence import build_evidence_view
from evolve.runner.changed import list_changed
from evolve.runner.history import History
from evolve.serialization import to_plain

SLOW = "def {0}(items):\n    return [item for n, item in enumerate(items) if item not in items[:n]]\n\n\n"
FAST = "def {0}(items):\n    return list(dict.fromkeys(items))\n\n\n"
WORDY = "def total(n: int):\n    return sum([i for i in range(n if n < 30 else 30) if i > 0])\n"


def git(*words):
    identity = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True).stdout.decode()


def commit_all(folder="."):
    git("init", "--quiet", folder)
    git("add", "--all")
    git("commit", "--quiet", "-m", "Start")


def optimize(*words, exits=0):
    done = CliRunner().invoke(app, ["optimize", *words, "--json", "--workers", "1"])
    assert done.exit_code == exits, done.output
    return json.loads(done.stdout.splitlines()[-1]) if done.stdout else done.output


def test_a_resumed_run_goes_on_down_the_hot_spots_and_its_branch_has_a_commit_for_each(user, model):
    user.write(SLOW.format("first") + SLOW.format("second"), "steps.py")
    commit_all()
    user.write("import steps\nprint(sum(steps.second(steps.first(list(range(4000))))))\n", "job.py")
    model.script(fenced(FAST.format("first") + FAST.format("second")))
    result = optimize("--workload", "python job.py", "--branch", "faster", "--iterations", "1")
    assert {spot["target"] for spot in result["hot_spots"]} == {"steps.py::first", "steps.py::second"}
    assert [bool(spot["outcome"]) for spot in result["hot_spots"]] == [True, False]
    shell = Shell(user)
    result = to_plain(shell.go_on("Resume with twice the budget"))
    assert result["improved"] and result["counts"]["proposed"] == 2 and result["workload"]["runs"] >= 3
    assert [git("show", f"{id}:steps.py").count("fromkeys") for id in result["branch"]["commits"]] == [1, 2]
    assert git("rev-parse", "faster").strip() == result["branch"]["commits"][-1]
    assert "steps.py::second" in Path(result["branch"]["pull_request"]).read_text(encoding="utf-8")
    assert git("status", "--porcelain") == "?? job.py\n"
    with served_here(user.folder) as service:
        view = agreed_view(service, result["run"])
    assert sorted(view["account"]["title"].split(", ")) == ["first", "second"]
    assert view["account"]["limits"]["iterations"] == 2
    curve = view["overview"]["curve"]  # Each gain took one candidate. On a busy machine, either may lead the search.
    assert curve[-1]["candidates"] == max(point["program"] for point in curve) > 0

    with closing(History()) as history:
        evidence = build_evidence_view(history.run())
        copy_run(history.storage, backup := MemoryStorage(), result["run"])
    assert all(backup.get(result["run"], name) for name in (HOT_SPOT_STATE, WORKLOAD_TIME, VERDICT_RECORD))
    [winner] = evidence["finalists"]
    assert (winner["outcome"], winner["fresh"]["score"]) == ("winner", result["workload"]["after"])
    assert [each["coverage"]["winner"]["covered"] for each in evidence["functions"]] == [1, 1]
    assert all(each["times"]["after"] < each["times"]["before"] for each in evidence["functions"])
    steps = shell.read()[1]
    assert f"evolve optimize --workload 'python job.py' --start-from {result['run']} " in steps.go_on[-1].command
    shell.paste(steps.apply_winner[0].command)
    assert user.read("steps.py").count("fromkeys") == 2


def test_a_branch_leaves_the_index_alone_runs_no_hook_and_converts_line_ends(user, model):
    user.write(WORDY.replace("\n", "\r\n"), "sums.py")
    user.write("*.py text eol=crlf\n", ".gitattributes")
    commit_all("..")
    user.write("staged", "notes.txt")
    git("add", "notes.txt")
    user.write("#!/bin/sh\nexit 1\n", "../.git/hooks/reference-transaction")
    Path("../.git/hooks/reference-transaction").chmod(0o755)
    index, head = Path("../.git/index").read_bytes(), git("rev-parse", "HEAD")
    model.script(fenced("def total(n: int):\n    return sum(range(min(n, 30)))"))
    optimize("sums.py::total", "--for", "readability", "--iterations", "1", "--branch", "simpler")
    assert git("show", "simpler:./sums.py") == "def total(n: int):\n    return sum(range(min(n, 30)))\n"
    assert git("diff-tree", "-r", "--name-only", "HEAD", "simpler").count("\n") == 1
    assert (Path("../.git/index").read_bytes(), git("rev-parse", "HEAD")) == (index, head)
    assert user.read("sums.py") == WORDY.replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--branch", "taken"], "already a branch taken/too"),
        (["--branch", "a..b"], "does not allow"),
        (["--branch", "new"], "sums.py has code to improve, and has uncommitted changes"),
        (["--branch", "new", "--apply"], "Keep one"),
        (["--changed", "nowhere"], "no commit here"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_spent(user, model, words, cause):
    user.write(WORDY, "sums.py")
    commit_all()
    git("branch", "taken/too")
    user.write(f"# Edited\n{WORDY}", "sums.py")
    assert cause in " ".join(optimize("sums.py::total", *words, exits=2).split()) and not model.requests


@pytest.mark.parametrize("ending", ["", "; exit 3"], ids=["works", "fails"])
def test_a_key_in_a_workload_is_not_stored(user, model, ending):
    user.write(WORDY, "sums.py")
    user.write("import sums, sys\nprint(sums.total(20), sys.argv)\n", "job.py")
    words = [
        "sums.py::total",
        "--for",
        "readability",
        "--workload",
        f"python job.py {KEY}{ending}",
        "--iterations",
        "0",
    ]
    optimize(*words, exits=1 if ending else 0)
    assert not [file for file in Path(".evolve").rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    if not ending:
        assert "held a secret" in optimize("--resume", exits=2)
        assert optimize(*words, "--resume")["status"] == "completed"


def test_a_change_to_no_function_is_no_failure(user, model):
    user.write(WORDY, "sums.py")
    commit_all()
    user.write(f"# Edited\n{WORDY}", "sums.py")
    assert "No function differs from HEAD" in optimize("--changed", "HEAD")["verdict"]


def test_a_function_has_changed_only_if_its_code_has():
    old = b"def a(x):\n    return x\ndef b(x):\n    return x\n"
    new = b"def b(x):\n    'Now described.'\n    return (x)\ndef a(x):\n    return -x\nclass C:\n    def d(self): 1\n"
    assert list_changed(old, new) == ["a", "C.d"]
