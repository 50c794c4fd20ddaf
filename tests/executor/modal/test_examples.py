import asyncio
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from people import User

import evolve
from evolve.executor import Job, LocalExecutor, SandboxSettings
from evolve.executor.modal import ModalExecutor

EXAMPLES = Path(__file__).parents[3] / "examples"
CANDIDATES = {
    "bin_packing": ("main.py", "return item - bins", "return bins - item"),
    "circle_packing": ("main.py", "0.2 * math.cos", "0.22 * math.cos"),
    "sklearn_pipeline": ("main.py", "n_components=2", "n_components=5"),
    "two_modules": ("forecast.py", "0.9 *", "0.3 *"),
    "c_block": ("fast_sin.c", "0.0083", "0.0076"),
}


@pytest.mark.parametrize("name", CANDIDATES)
def test_an_example_scores_as_it_does_locally(name, cloud, tmp_path, monkeypatch):
    if name == "c_block" and not shutil.which("cc"):
        pytest.skip("no C compiler")
    user = User(tmp_path / name)
    shutil.copytree(EXAMPLES / name, user.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".evolve"))
    monkeypatch.chdir(user.folder)
    _, project = user.load()
    path, old, new = CANDIDATES[name]
    jobs = Job(seed=1), Job(seed=1, files={path: project.snapshot.read(path).replace(old.encode(), new.encode())})

    async def scores(executor):
        async with executor.over(project, SandboxSettings()) as entered:
            return [await entered.run(job) for job in jobs]

    here, there = asyncio.run(scores(LocalExecutor())), asyncio.run(scores(ModalExecutor()))
    assert [each.error for each in (*here, *there)] == [None] * 4
    assert [each.metrics for each in there] == [pytest.approx(each.metrics, rel=1e-9) for each in here]
    assert there[0].metrics != there[1].metrics
    pinned = f" scikit-learn=={version('scikit-learn')} " in " ".join(cloud.images_asked_for)
    assert pinned == (name == "sklearn_pipeline")


def test_a_command_and_its_tests_run_in_the_cloud(cloud, user):
    user.write("def guess():\n    return 10\n", "lib.py")
    user.write('from lib import guess\n\nprint(f"fitness={guess()}")\n', "bench.py")
    user.write("from lib import guess\n\n\ndef test_guess():\n    assert guess()\n", "test_lib.py")
    user.write("def guess():\n    return 11\n", "ideas/lib.txt")
    settings = {"command": "python bench.py", "targets": ["lib.py::guess"], "start_from": ["ideas/lib.txt"]}
    result = evolve.run(**settings, executor="modal", workers=1, iterations=0, quiet=True)
    assert result.best.metrics["fitness"] == 11 and "1 test" in result.checked[0]
