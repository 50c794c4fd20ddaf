"""Kinds of step, memory, several models and the judge, against scripted servers."""

import random

import dspy
import pytest
from people import KEY, SCRIPT, script
from scripted import CutOff, Refusal, answer, edit, fenced, prompt_of, serving

from evolve.config import EvolveConfig
from evolve.dspy import CodeImprover
from evolve.errors import DSPyError, ExecutionError, InvalidConfigError, MissingAPIKeyError
from evolve.program import Usage
from evolve.proposers.llm.endpoint import find_endpoints
from evolve.proposers.llm.reply import Reply, parse_score
from evolve.proposers.model.steps import Bandit

CLARITY = {"clarity": "Is it plain?"}


def code_in(prompt):
    return prompt.partition("# The code to improve")[2].partition("# Results so far")[0]


def split(lessons=None, judge=None, code=lambda n: answer(-n)):
    """Answers each kind of request in its own way. `code` is given the count of earlier proposals."""
    proposals = iter(range(10_000))

    def reply(_, request):
        prompt = prompt_of(request)
        if "# The rubric" in prompt:
            return judge(prompt)
        return lessons if "# The latest attempts" in prompt else code(next(proposals))

    return reply


@pytest.mark.parametrize("cheap_gain, dear_gain, favourite", [(0.1, 0.6, "dear"), (0.5, 0.6, "cheap")])
def test_the_bandit_favours_gain_for_cost(cheap_gain, dear_gain, favourite):
    bandit, rng, chosen = Bandit(), random.Random(1), []
    for _ in range(300):
        chosen.append(name := bandit.choose(["cheap", "dear"], rng))
        bandit.learn(name, *((cheap_gain, Usage(cost_usd=1)) if name == "cheap" else (dear_gain, Usage(cost_usd=2))))
    assert chosen[:2] == ["cheap", "dear"] and chosen.count(favourite) > 200


def test_a_failure_is_repaired_from_its_own_code_and_traceback(user, model):
    broken = fenced("def seven():\n    return sevn\ndef answer():\n    return seven()")
    model.script(broken, edit("    return sevn", "    return 7"))
    result = user.run(2)
    assert "return sevn" in code_in(model.prompts[1]) and "NameError" in model.prompts[1]
    original, failed, repaired = user.exported()
    assert (repaired["step"], repaired["parents"]) == ("repair", [original["id"], failed["id"]])
    assert result.best.metrics == {"fitness": 0}


def test_a_repair_may_quote_the_working_parent_instead(user, model):
    model.script(answer("sevn"), edit("    return 1", "    return 7"))
    assert user.run(2).improved and len(model.requests) == 2


def test_every_kind_is_tried_and_a_stall_brings_another_approach(user, model):
    model.script(lambda n, _: answer(7 - (n + 1) / 100))
    user.run(18, concurrency=1, seed=1)
    programs = user.exported()[1:]
    kinds = [program["step"] for program in programs]
    assert set(kinds) == {"edit", "rewrite", "crossover", "rethink"} and kinds.index("rethink") == 4
    crossed = kinds.index("crossover")
    assert len(programs[crossed]["parents"]) == 2 and "Another version" in model.prompts[crossed]
    assert len({prompt.partition("# The code to improve")[0] for prompt in model.prompts}) == 1


def test_the_prompt_shows_what_was_tried_on_the_parent(user, model):
    model.script("Go lower.\n" + edit("    return 1", "    return -30"), answer(7))
    user.run(2, strategy="best")
    assert all(part in model.prompts[1] for part in ("Go lower.", "return -30", "fitness = -37 (worse)"))


def test_a_user_replaces_the_prompt_of_a_kind(user, model):
    class Careful(CodeImprover):
        """Measure twice."""

        risk: str = dspy.OutputField(desc="What could go wrong")

    user.run(prompts={"edit": Careful})
    user.run(prompts={"rewrite": "Cut once."}, steps="rewrite")
    assert "Measure twice." in model.prompts[0] and "<risk>" in model.prompts[0] and "Cut once." in model.prompts[1]
    with pytest.raises(InvalidConfigError, match="CodeImprover"):
        user.run(prompts={"edit": "pathlib:Path"})


def test_lessons_are_drawn_stored_shown_and_recalled_for_a_similar_goal(user, model):
    model.script(split(lessons="Notes:\n- Lower is [red]worse\n2. Try seven"))
    result = user.run(4, lesson_interval=3, concurrency=1)
    assert (result.lessons, result.usage.requests) == (["Lower is [red]worse", "Try seven"], 5)
    assert "fitness = -9" in model.prompts[3] and "- Try seven" in model.prompts[4]
    assert "Lower is [red]worse" in user.types("evolve", "show").stdout
    assert user.run(5, resume=True).usage.requests == 6
    user.run()
    assert "Try seven" in model.prompts[-1]
    user.write(SCRIPT.replace("Hit the mark", "Pack boxes tightly"))
    user.run()
    assert "Try seven" not in model.prompts[-1]


def test_prompts_stay_within_the_limit_however_long_the_run(user, model):
    model.script(split("- " + "long " * 999, code=lambda n: "words " * 900 + answer(f"{n} + 0 * len('{'x' * 300}')")))
    user.run(12, lesson_interval=4, max_prompt_tokens=500, concurrency=1)
    assert max(map(len, model.prompts)) <= 2001


def test_a_model_that_fails_for_good_is_dropped_and_the_last_ends_the_run(user, model):
    with serving() as refusing:
        refusing.script(Refusal(401))
        models = [{"model": "a", "api_base": refusing.url}, {"model": "b", "temperature": 0}]
        result = user.run(3, models=models)
        assert (result.counts.proposed, refusing.authorizations) == (3, ["Bearer none"])
        assert "without a" in result.warnings[0] and model.requests[0]["temperature"] == 0
        assert set(model.authorizations) == {f"Bearer {KEY}"} and user.exported()[1]["model"] == "b"
        model.script(Refusal(402))
        with pytest.raises(DSPyError, match="credit"):
            user.run(3, models=models)


def test_each_of_several_models_gets_only_its_own_key(user):
    user.write("EVOLVE_API_KEY=main\nANTHROPIC_API_KEY=theirs\nOWN=own\n", ".env")
    models = ["openrouter/a/b,anthropic/c", '{"model": "d", "api_base": "http://localhost:1", "api_key_env": "OWN"}']
    endpoints = find_endpoints(EvolveConfig(models=models), required=False)
    assert [endpoint.api_key for endpoint in endpoints] == ["main", "theirs", "own"]
    for entry in ("groq/e", {"model": "openrouter/f", "api_key_env": "UNSET"}):
        with pytest.raises(MissingAPIKeyError):
            find_endpoints(EvolveConfig(models=[*models, entry]), required=False)
    with pytest.raises(InvalidConfigError, match="api_key") as caught:
        EvolveConfig(models=[{"model": "a", "api_key": KEY}])
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    "text, score",
    [
        ("It has 3 lines.\nScore: 8", 8),
        ("**Score:** 7.5/10", 7.5),
        ("<think>Score: 1</think>Fine.\n9", 9),
        ('{"score": 0}', 0),
        ("<score>6</score>", 6),
        ("It has 3 lines.", None),
        ("Score: 85", None),
        ("Score: 4/5", None),
        ("Score: 6-7", None),
        ("Score: N", None),
    ],
)
def test_a_judges_answer_is_a_score_only_if_it_is_plain(text, score):
    assert parse_score(Reply(text=text)) == score


def test_a_judge_breaks_ties_from_the_same_budget_and_never_sees_a_failure(user, model):
    body = "@evolve()\ndef answer():\n    return 3 + 4\n@check\ndef odd():\n    assert answer() % 2"
    user.write(script(body, "answer()"))
    model.script(
        split(judge=lambda prompt: "Score: 2" if "3 + 4" in prompt else "Score: 9", code=lambda n: answer(8 - n))
    )
    result = user.run(2, judge=CLARITY, objectives="fitness,clarity")
    assert result.best.metrics == {"fitness": 7, "clarity": 9} and result.usage.requests == len(model.requests) == 10
    assert not any("return 8" in prompt for prompt in model.prompts if "# The rubric" in prompt)
    assert [program["reply"] for program in user.exported()] == [None, answer(8), answer(7)]


def test_an_unreadable_answer_is_no_score(user, model):
    model.script(split(judge=lambda prompt: "Score: 5" if "return 1" in prompt else CutOff("Score: 1"), code=answer))
    result = user.run(3, judge=CLARITY)
    assert result.best.metrics == {"fitness": -5} and "no readable score" in result.warnings[0]
    model.script(split(judge=lambda prompt: "Hm."))
    with pytest.raises(ExecutionError, match="no readable score"):
        user.run(judge=CLARITY, primary_metric="clarity")


def test_a_judge_serves_the_built_in_proposer_until_the_money_is_spent(user, model):
    model.script("Score: 5")
    result = user.run(None, proposer="builtin", judge=CLARITY, max_cost=0.02)
    assert (result.stop_reason, len(model.requests)) == ("cost", 10)


@pytest.mark.parametrize("fault", [Refusal(503), Refusal(400, "blocked by the content filter")])
def test_a_failing_model_costs_the_others_neither_time_nor_iterations(user, model, fault):
    model.script(lambda n, _: answer(100 + n))
    with serving() as failing:
        failing.script(fault)
        result = user.run(6, models=[{"model": "a", "api_base": failing.url}, "b"], max_cost=1)
    assert result.counts.ok == len(model.requests) == 6 and "stand in for a" in result.warnings[0]


def test_a_dear_model_is_priced_before_requests_overlap(user, model):
    model.script(lambda n, _: answer(100 + n))
    with serving() as dear:
        dear.usage = {**dear.usage, "cost": 1}
        result = user.run(None, models=["a", {"model": "b", "api_base": dear.url}], max_cost=0.5)
    assert (result.stop_reason, len(model.requests), len(dear.requests)) == ("cost", 1, 1)


def test_a_repair_may_bring_only_the_helper(user, model):
    model.script(fenced("def h():\n    return sevn\ndef answer():\n    return h()"), fenced("def h():\n    return 7"))
    assert user.run(2).best.metrics == {"fitness": 0}


def test_lessons_may_come_as_prose(user, model):
    model.script(split(lessons="<lessons>Lower is worse.</lessons>"))
    assert user.run(3, lesson_interval=2, concurrency=1).lessons == ["Lower is worse."]
