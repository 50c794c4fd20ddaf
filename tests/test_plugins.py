"""A real package, made of the manual's snippets, is built and installed into a folder beside Evolve."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import types
from manual import ROOT, snippets
from uv import find_uv_bin

from evolve import plugins
from evolve.cli.doctor import check_plugins
from evolve.config import EvolveConfig
from evolve.config_sources import Layer, read_saved_settings
from evolve.database import SamplingStrategy, Storage
from evolve.errors import InvalidConfigError
from evolve.proposers import Proposer
from evolve.runner.builders.proposer import load_template
from evolve.runner.tasks.policy import Operator, make_optimize_request
from evolve.scorers import blueprints

PAGE = "docs/how-to/extending.md"
LEAN = 'description = "Ours."\ngoal = "Be lean"\nstrategy = "short_or_good"\n[evaluators]\nmemory = 1\n'
PAIR = 'description = "Two."\npattern = "sequential"\n[[roles]]\nname = "a"\ninstructions = "Go"\ngives = "code"\n'
FAULTY = """
[project.entry-points."evolve.strategies"]
crashing = "faulty:Anything"
best = "faulty:Anything"
no_strategy = "pathlib:Path"
unfinished = "evolve.database:SamplingStrategy"
doubled = "acme:ShortOrGood"
Doubled = "acme:ShortOrGood"

[project.entry-points."evolve.databases"]
memory = "faulty:Anything"

[project.entry-points."evolve.blueprints"]
refactor = "faulty:empty.toml"
empty = "faulty:empty.toml"
lost = "faulty:lost.toml"

[project.entry-points."evolve.templates"]
nobody = "faulty:empty.toml"
"""


def install(folder, name, entry_points, files):
    """uv builds with its own back end, which needs no download."""
    head = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    (package := folder / name / "src" / name).mkdir(parents=True)
    (folder / name / "pyproject.toml").write_text(f'{head}[project]\nname = "{name}"\nversion = "1.0"\n{entry_points}')
    for path, content in files.items():
        (package / path).write_text(content, encoding="utf-8")
    offline = ["--offline", "--no-index", "--no-cache", "--no-config", "--python", sys.executable]
    subprocess.run([find_uv_bin(), "pip", "install", *offline, "--target", folder / "site", folder / name], check=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    files = {
        "__init__.py": "\n".join(snippets(PAGE)),
        "storage.py": (ROOT / "examples/own_database/folder_storage.py").read_text(encoding="utf-8"),
        "lean.toml": LEAN,
        "pair.toml": PAIR,
    }
    install(folder, "acme", snippets(PAGE, "toml")[0], files)
    install(folder, "faulty", FAULTY, {"__init__.py": "raise SystemExit('No licence')", "empty.toml": ""})
    damaged = shutil.copytree(folder / "site/faulty-1.0.dist-info", folder / "site/damaged-1.0.dist-info")
    (damaged / "entry_points.txt").write_text("[evolve.strategies]\nno equals sign\n")
    return folder / "site"


@pytest.fixture(autouse=True)
def _installed(site, user, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr("evolve.proposers.llm.aider.environment.built_python", lambda: None)  # Or doctor starts Aider.
    yield
    for name in ("acme", "acme.storage"):
        sys.modules.pop(name, None)


def test_the_commands_of_the_manual_use_each_plugin_by_name():
    doctor, listing, run = (line.partition("#")[0].split()[1:] for line in snippets(PAGE, "sh")[0].splitlines())
    assert 'ok     Plugin   The database "folder" of acme 1.0.' in types(*doctor).stdout
    assert "Ours." in types(*listing).stdout
    result = json.loads(types(*run, "--json").stdout.splitlines()[-1])
    assert (result["improved"], result["proposer"], result["executor"]) == (True, "doubler", "timing")
    assert not Path("folder").is_file()
    assert result["run"] in types("runs").stdout


def test_nothing_is_imported_until_it_is_used(user):
    assert EvolveConfig(strategy="Short-Or-Good", executor="timing").strategy == "short_or_good"
    assert "Be lean" in types("blueprint", "show", "lean").stdout
    assert user.run(0, strategy="best", database="memory", workers=1).status == "completed"
    assert not {"acme", "faulty"} & sys.modules.keys()


def test_doctor_names_each_broken_one_and_fails_only_if_it_is_chosen(user):
    user.write('{"strategy": "best"}', "evolve.json")
    said = types("doctor").stdout
    for name in (
        "crashing",
        "best",
        "unfinished",
        "no_strategy",
        "doubled",
        "memory",
        "refactor",
        "empty",
        "lost",
        "nobody",
    ):
        assert f'"{name}" of faulty 1.0 cannot be used' in said
    user.write('{"strategy": "crashing"}', "evolve.json")
    assert 'FAILED Plugin   The strategy "crashing"' in types("doctor", exits=2).stdout


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        ("crashing", "of faulty 1.0 cannot be used: SystemExit: No licence"),
        ("no_strategy", "must be a subclass of evolve.database.SamplingStrategy"),
        ("doubled", "registers that name too"),
        ("unheard_of", "islands, crashing, no_strategy, short_or_good, unfinished or module:Class"),
    ],
)
def test_a_run_that_names_a_broken_one_says_why(user, strategy, cause):
    with pytest.raises(InvalidConfigError, match=cause):
        user.run(strategy=strategy)


class Hasty(Proposer):
    def propose(self, request): ...


class Needy(Proposer):
    def __init__(self, key, *more, patience=3): ...

    async def propose(self, request): ...


class Configured(SamplingStrategy):
    def __init__(self, patience): ...

    def sample(self, programs): ...


class Waiting(Configured):
    async def sample(self, programs): ...


@pytest.mark.parametrize(
    ("kind", "name", "base", "cause"),
    [
        ("database", "Storage", Storage, "must define append, claim"),
        ("proposer", "Hasty", Proposer, "must define propose with `async def`"),
        ("proposer", "Needy", Proposer, "must not need key in its constructor"),
        ("strategy", "Waiting", SamplingStrategy, "must define sample with `def`"),
    ],
)
def test_a_class_that_cannot_serve_is_named_by_a_run_and_by_doctor(user, kind, name, base, cause):
    with pytest.raises(InvalidConfigError, match=f'{name}" {cause}'):
        plugins.load_class(kind, f"{__name__}:{name}", base)
    user.write(json.dumps({kind: f"{__name__}:{name}"}), "evolve.json")
    assert f'FAILED Plugin   The {kind} "{__name__}:{name}"' in types("doctor", exits=2).stdout


def test_doctor_allows_for_a_strategys_keywords_and_for_a_module_beside_some_script(user):
    user.write(json.dumps({"strategy": f"{__name__}:Configured", "proposer": "elsewhere:Mine"}), "evolve.json")
    assert [(each.kind, problem) for each, problem in check_plugins() if not each.package] == [("strategy", "")]


def test_the_list_of_blueprints_skips_broken_ones_and_keeps_the_shipped():
    listing = types("blueprint", "list")
    assert "empty" not in listing.stdout and "`goal` is missing" in listing.stderr and "lost.toml" in listing.stderr
    assert blueprints.REGISTRY.find("refactor", None) == blueprints.REGISTRY.shipped()["refactor"]


def test_a_registered_team_template_is_listed_and_found(user):
    listing = types("template", "list")
    assert "Two." in listing.stdout and '"nobody" of faulty' in listing.stderr
    assert load_template(EvolveConfig(team="pair"), print).description == "Two."


def test_a_file_with_a_plugins_name_is_reached_by_its_path(user):
    user.write(LEAN, "lean.toml")
    assert (
        blueprints.REGISTRY.find("lean.toml", user.folder)
        == user.folder / "lean.toml"
        != blueprints.REGISTRY.find("lean", user.folder)
    )
    assert EvolveConfig(database="./folder").resolve_database() == str(user.folder / "folder")


def test_a_task_may_name_a_registered_blueprint_and_no_other_plugin(user):
    assert make_optimize_request("lean", {}).blueprint == "lean"
    operator = Operator(saved=read_saved_settings(user.folder), folder=user.folder)
    asked = {"strategy": " Short-or-good", "proposer": "doubler", "executor": "timing", "database": "folder"}
    asked["team"] = "pair"
    config = operator.settings_for([Layer("the task", user.folder, asked)])
    assert not asked.keys() & config.model_fields_set and len(config.warnings) == len(asked)
    assert operator.settings_for([Layer("the task", user.folder, {"strategy": "best"})]).strategy == "best"
