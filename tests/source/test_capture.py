import pytest
from people import KEY, SCRIPT, script

from evolve.errors import InvalidConfigError

TARGET = "from evolve import evolve\n\n@evolve(goal='g')\ndef f():\n    return 1\n"


def targets(user, **settings):
    return [target.id for target in user.load(**settings)[1].targets]


@pytest.mark.parametrize(
    "imports, decorator",
    [
        ("import evolve", "evolve.evolve(goal='g')"),
        ("from evolve import evolve as improve", "improve('g')"),
        ("from evolve import *", "evolve"),
        ("try:\n    import evolve as e\nexcept ImportError:\n    pass\nmark = e.evolve", "mark()"),
        ("from evolve.coordinator import EvolutionCoordinator\nc = EvolutionCoordinator()", "c.evolve(goal='g')"),
    ],
)
def test_the_decorator_is_known_under_any_name(user, imports, decorator):
    user.write(f"{imports}\n@{decorator}\ndef f():\n    pass\n", "lib.py")
    user.write(script("import lib"))
    assert targets(user) == ["lib.py::f"]


def test_another_librarys_evolve_is_no_mark(user):
    user.write("import attrs\n\n@attrs.evolve\ndef f():\n    pass\n", "lib.py")
    user.write("import lib\n" + SCRIPT)
    assert targets(user) == ["main.py::answer"]


def test_only_targets_that_the_script_can_reach_count(user):
    for path in ("pkg/near.py", "pkg/relative.py", "src/installed.py", "started.py", "elsewhere/far.py"):
        user.write(TARGET, path)
    user.write("from . import relative\n", "pkg/__init__.py")
    user.write(script("import pkg.near\ndef later():\n    import installed\nCOMMAND = 'python started.py', 'so far'"))
    assert targets(user) == ["pkg/near.py::f", "pkg/relative.py::f", "src/installed.py::f", "started.py::f"]


def test_listed_targets_take_the_goal_setting(user):
    user.write("class A:\n    def rank(self):\n        pass\nPROMPT = 'x'\n", "pkg/a.py")
    user.write("text", "notes.txt")
    found = user.load(targets=["pkg/a.py::A.rank", "pkg/a.py::PROMPT", "notes.txt"], goal="Be good")[1].targets
    assert [(target.kind, target.goal) for target in found] == [
        ("function", "Hit the mark"),
        ("text", "Be good"),
        ("function", "Be good"),
        ("constant", "Be good"),
    ]


def test_keywords_may_be_module_level_constants(user):
    user.write(script("MINUTE = 60\nMORE = {'seed': 3}\n@evolve(timeout=2 * MINUTE, **MORE)\ndef f():\n    pass"))
    config = user.load()[0]
    assert (config.timeout, config.seed) == (120, 3)


@pytest.mark.parametrize(
    "body, settings, said",
    [
        ("pass", {}, "nothing to evolve"),
        ("@evolve(seed=int('3'))\ndef f():\n    pass", {}, "line 4: the keyword `seed`"),
        ("N = 1\nN += 1\n@evolve(seed=N)\ndef f():\n    pass", {}, "`seed`"),
        ("@evolve(seed=1)\ndef f():\n    pass\n@evolve(seed=2)\ndef g():\n    pass", {}, 'disagree on "seed"'),
        ("@evolve(sede=1)\ndef f():\n    pass", {}, 'main.py line 4: unknown setting "sede"'),
        ("@evolve()\nclass A:\n    @evolve()\n    def f(self):\n        pass", {}, "lies inside"),
        ("def f(:", {}, "main.py line 4 is not valid Python"),
        ("def rank():\n    pass", {"targets": ["main.py::rnak"]}, "Did you mean rank?"),
        ("pass", {"targets": ["main.py"]}, "holds the entry point"),
        ("pass", {"targets": ["gone.c"]}, "gone.c does not exist"),
        ("pass", {"targets": ["../out.c"]}, "outside the project"),
        ("# EVOLVE-BLOCK-START", {"targets": ["main.py"]}, "line 4: EVOLVE-BLOCK-START with no"),
        ("@evolve()\ndef f():\n    pass", {"exclude": ["*.py"]}, "`exclude`"),
        ("pass", {"exclude": ["[z-a]"]}, "`exclude` cannot be used"),
        ("@main_entrypoint\ndef other():\n    pass", {}, "several entry points"),
    ],
)
def test_a_script_that_cannot_be_evolved_is_told_why(user, body, settings, said):
    user.write(script(body))
    with pytest.raises(InvalidConfigError) as caught:
        user.load(**settings)
    assert said in str(caught.value)


def test_the_scoring_code_is_what_the_entry_point_uses(user):
    user.write("LIMIT = 3\nUNUSED = 4\ndef cap(x):\n    return min(x, LIMIT)\n", "pkg/rules.py")
    user.write(
        script("from pkg import rules\n@evolve()\ndef f():\n    return 1\ndef idle():\n    pass", "rules.cap(f())")
    )
    shown = "".join(excerpt.text for excerpt in user.load()[1].scoring)
    assert "def main" in shown and "def cap" in shown and "LIMIT = 3" in shown
    assert "UNUSED" not in shown and "idle" not in shown and "def f(" not in shown


def test_the_snapshot_leaves_secrets_out(user):
    for path in (".env", ".env.local", "deploy/id_rsa", "tls.pem", "venv/pyvenv.cfg", "big/x.txt", "runs.db"):
        user.write("", path)
    user.write(f"Until the new account has been set up, use key = {KEY}", "notes.txt")
    snapshot = user.load(exclude=["big/"], api_key=KEY, database="runs.db")[1].snapshot
    assert sorted(snapshot.hashes) == ["main.py", "notes.txt"]
    assert snapshot.read("notes.txt") == b"Until the new account has been set up, use key = [hidden]"


def test_the_project_is_the_nearest_marked_folder(user):
    user.write("", "pyproject.toml")
    user.write(SCRIPT, "bench/speed.py")
    assert user.load("bench/speed.py")[1].command.script == "bench/speed.py"
    user.write(SCRIPT.replace("@main_entrypoint", "@main_entrypoint(mount_dir='.')"), "bench/speed.py")
    assert user.load("bench/speed.py")[1].command.script == "speed.py"


def test_a_project_past_the_limit_is_refused(user, monkeypatch):
    monkeypatch.setattr("evolve.source.snapshot.MAX_FILES", 2)
    for name in "abc":
        user.write("", name)
    with pytest.raises(InvalidConfigError, match="limit of 2 files"):
        user.load()
