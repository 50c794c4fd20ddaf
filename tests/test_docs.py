import json
import re
import runpy

import pytest
from manual import PAGES, ROOT, snippets

from evolve.config import EvolveConfig


def test_the_generated_pages_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs/scripts/generate.py"))["updated_pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "Run: .venv/bin/python docs/scripts/generate.py"


@pytest.mark.parametrize("page", ["README.md", "docs/how-to/write-a-script.md", "docs/how-to/checks.md"])
def test_the_first_script_improves(user, page):
    user.write(snippets(page)[0])
    assert user.run(80, seed=1, workers=1).improved


def test_the_heuristic_of_the_tutorial_improves_on_its_holdout(user):
    user.write(snippets("docs/tutorials/heuristic.md")[0])
    result = user.run(20, seed=1, workers=1)
    assert result.improved and result.best.holdout["value"] > result.baseline.holdout["value"]


def test_the_plugs_of_the_manual_work_together(user):
    user.write("\n".join(snippets("docs/how-to/extending.md")), "from_manual.py")
    plugs = {"strategy": "from_manual:ShortOrGood", "proposer": "from_manual:Doubler", "executor": "from_manual:Timing"}
    result = user.run(2, scorer="from_manual:WithLength", **plugs)
    assert result.improved and result.checked == [f"The winner has {result.best.metrics['length']:.0f} characters."]


def test_the_settings_and_prompts_of_the_search_page_work(user, model):
    for settings in snippets("docs/how-to/search.md", "json"):
        assert EvolveConfig(**json.loads(settings)).model_fields_set >= json.loads(settings).keys()
    user.write(snippets("docs/how-to/search.md")[-1], "own_prompts.py")
    assert user.run(prompts={"edit": "own_prompts:Careful"}).improved and "pure Python" in model.prompts[0]


def test_the_engine_of_the_service_page_works(user):
    user.write(snippets("docs/how-to/service.md")[0], "drive.py")
    assert "def answer" in user.types("python", "drive.py").stdout


def test_the_model_benchmark_plots_both_examples(user, model):
    user.types("python", ROOT / "benchmarks/model_search.py", "--iterations", 1, "--out", "results")
    assert user.read("results/score_by_cost.svg").count("dollars") == 2


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_every_link_leads_somewhere(page):
    """`make docs` checks the links of the pages under `docs`."""
    links = re.findall(r"\]\(([^)#:]+)[#)]", (ROOT / page).read_text(encoding="utf-8"))
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []


def test_every_path_in_the_repository_that_is_named_exists():
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    paths = set(re.findall(r"`((?:src/evolve|tests|examples|benchmarks|deploy)/[\w/-]+(?:\.\w+)?)`", text))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
