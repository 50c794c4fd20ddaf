"""The wheel, installed with nothing beside it. The other tests have pytest and every extra, which hide what it lacks.

`make test-install` runs this. It fails if uv can neither find nor download a Python that it needs.
"""

import json
import os
import re
import subprocess
from importlib.metadata import requires
from itertools import chain
from pathlib import Path

import pytest
import tomlkit
from packaging.requirements import Requirement
from scripted import fenced, serving
from uv import find_uv_bin

ROOT = Path(__file__).parent.parent
PROJECT = tomlkit.parse((ROOT / "pyproject.toml").read_text()).unwrap()["project"]
EXTRAS = PROJECT["optional-dependencies"]
OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))

MODULES_OF_EXTRAS = {
    "redis": ["evolve.database.redis"],
    "serve": ["evolve.integrations.server"],
    "mcp": ["evolve.integrations.mcp"],
    "github": ["evolve.integrations.github"],
    "plans": ["evolve.runner.plans.graph"],
    "otel": ["evolve.runner.monitoring.tracing"],
    "ray": ["evolve.executor.ray.pool", "evolve.executor.ray.actor"],
    "swerex": ["evolve.executor.swerex.driver"],
}
"""These, and the modules under them, may need the extra. Every other module must be importable without any."""
MODULES_RUN_ELSEWHERE = ["evolve.testing", "evolve.scorers.function.sandboxed.tap"]
"""They run inside the user's own pytest."""

SCRIPT = """\
from evolve import evolve, main_entrypoint


@evolve(goal="Estimate the square root on [1, 4]")
def estimate(x):
    return 0.5 * x


@main_entrypoint
def main():
    return {"fitness": -max(abs(estimate(n / 10) ** 2 - n / 10) for n in range(10, 41))}


main()
"""
SLOW = """\
def unique(items: list[int]) -> list[int]:
    found = []
    for item in items:
        if item not in found:
            found.append(item)
    return found
"""
FAST = """\
def unique(items: list[int]) -> list[int]:
    return list(dict.fromkeys(items))
"""


def run(*words, cwd=ROOT, **variables):
    """Without the settings and accounts of whoever runs the tests."""
    own = re.compile(r"(EVOLVE_|MODAL_|PYTHON).*|.*_(API_KEY|API_BASE|BASE_URL)")
    env = {name: value for name, value in os.environ.items() if not own.fullmatch(name)}
    env |= {"MODAL_CONFIG_PATH": os.devnull, **variables}
    done = subprocess.run(words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, wheel, python, versions):
        self._wheel, self._release, self._versions = wheel, python, versions
        self.python, self.evolve = folder / "bin/python", folder / "bin/evolve"
        # A Python of pyenv's answers only when it is the chosen one.
        run(find_uv_bin(), "venv", "--no-project", "--python", python, folder, PYENV_VERSION=python)

    def install(self, extra=None):
        """Removes every other package. Those that stay keep their bytecode, which a new environment would not."""
        words = [f"{self._wheel}[{extra}]" if extra else self._wheel]
        if self._versions == "lowest":  # uv lowers only what it is asked for by name.
            words += ["--resolution", "lowest-direct", *PROJECT["dependencies"], *EXTRAS.get(extra, ())]
        else:
            words += ["--constraint", "constraints.txt"]
        run(find_uv_bin(), "pip", "install", "--exact", "--python", self.python, *words)

    def find_broken_imports(self, modules, requirements):
        arguments = map(json.dumps, (modules, list(find_distributions(requirements, self._release))))
        return json.loads(run(self.python, "-I", ROOT / ".ci/imports.py", *arguments).splitlines()[-1])


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(find_uv_bin(), "build", "--wheel", "--out-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def oldest(tmp_path_factory, wheel):
    """With the lowest version that Evolve allows of each dependency."""
    return Environment(tmp_path_factory.mktemp("oldest"), wheel, OLDEST, "lowest")


@pytest.fixture(scope="session")
def newest(tmp_path_factory, wheel):
    return Environment(tmp_path_factory.mktemp("newest"), wheel, NEWEST, "pinned")


@pytest.fixture(params=["oldest", "newest"])
def environment(request):
    """With no extra."""
    (chosen := request.getfixturevalue(request.param)).install()
    return chosen


@pytest.fixture
def model():
    with serving() as server:
        yield server


@pytest.fixture
def user(model, tmp_path):
    """Runs a command in a project whose `.env` names the scripted model."""
    (tmp_path / ".env").write_text(f"EVOLVE_MODEL=scripted\nEVOLVE_API_BASE={model.url}\n")
    return lambda *words: run(*words, cwd=tmp_path)


def find_distributions(requirements, python):
    """For `dspy[litellm]`, also what that extra of DSPy's adds."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"python_version": python}):
            yield requirement.name
        for extra in requirement.extras:
            for inner in map(Requirement, requires(requirement.name)):
                if inner.marker and inner.marker.evaluate({"extra": extra}) and not inner.marker.evaluate():
                    yield inner.name


def find_modules(*packages):
    """Those of Evolve that are one of the packages, or lie under one."""
    files = (file for file in (ROOT / "src").rglob("*.py") if file.stem != "__main__")
    names = (".".join(file.relative_to(ROOT / "src").with_suffix("").parts) for file in files)
    prefixes = tuple(f"{package}." for package in packages)
    return {name.removesuffix(".__init__") for name in names if f"{name}.".startswith(prefixes)}


def test_the_core_needs_no_extra(environment):
    modules = find_modules("evolve") - find_modules(*MODULES_RUN_ELSEWHERE, *chain(*MODULES_OF_EXTRAS.values()))
    assert environment.find_broken_imports(sorted(modules), PROJECT["dependencies"]) == {}


def test_doctor_finds_nothing_wrong(environment, user, model):
    assert "FAILED" not in user(environment.evolve, "doctor")
    assert len(model.requests) == 1


def test_a_run_with_a_model_gains_on_the_default_executor(environment, user, model, tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    model.script(fenced("def estimate(x):\n    return x**0.5"))
    user(environment.python, "main.py", "--evolve", "--iterations", "1")
    user(environment.evolve, "apply")
    assert "x**0.5" in (tmp_path / "main.py").read_text()


def test_optimize_finds_a_rewrite_that_behaves_the_same(environment, user, model, tmp_path):
    """The goal is simplicity, so that the result does not depend on a busy machine's timings."""
    (tmp_path / "lists.py").write_text(SLOW)
    model.script(fenced(FAST))
    user(environment.evolve, "optimize", "lists.py::unique", "--blueprint", "refactor", "--iterations", "1")
    user(environment.evolve, "apply")
    assert (tmp_path / "lists.py").read_text() == FAST


@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_needs_no_other(oldest, extra):
    oldest.install(extra)
    modules = find_modules(*MODULES_OF_EXTRAS.get(extra, ()))
    assert oldest.find_broken_imports(sorted(modules), EXTRAS[extra]) == {}


def test_requests_go_through_litellm(oldest):
    """The development environment has no LiteLLM, so the suite skips these tests."""
    oldest.install("litellm")
    run(find_uv_bin(), "pip", "install", "--python", oldest.python, "pytest")
    assert "skipped" not in run(oldest.python, "-m", "pytest", "-q", *ROOT.glob("tests/**/test_litellm.py"))
