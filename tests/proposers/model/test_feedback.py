"""What a prompt tells a model about the search, and how requests differ."""

import random
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from people import script
from scripted import answer, fenced

from evolve.database.strategies import LeaderSamplingStrategy
from evolve.executor.worker.text import Redactor
from evolve.program import Attempt, Evaluation, Program
from evolve.proposers import ProposalRequest
from evolve.proposers.model.context import format_context
from evolve.proposers.model.conversation import is_small_model
from evolve.proposers.model.feedback import format_feedback
from evolve.proposers.model.steps import Step, describe_direction
from evolve.ranking import Ranking
from evolve.search.population import Population
from evolve.source.project import HotFunction
from evolve.text import shorten, shorten_code

TARGET = "@evolve()\ndef answer():\n    return 0\n"
LONG = "def answer():\n" + "".join(f"    step_{n} = {n}\n" for n in range(300)) + "    return 77\n"


def version(number, fitness, parent=0, code=None, **more):
    code = code or f"def answer():\n    value_{number} = {fitness}\n    return value_{number}\n"
    parents = (f"run.{parent}",) if number else ()
    targets = {"main.py::answer": code}
    return Program(
        id=f"run.{number}", parents=parents, targets=targets, status="ok", metrics={"fitness": fitness}, **more
    )


def feedback(user, parent, room=50_000, **more):
    user.write(script(TARGET, "answer()"))
    request = ProposalRequest(id="run.99", project=user.load()[1], parent=parent, rng=random.Random(1), **more)
    return format_feedback(request, Step("edit"), (), room)


def test_the_leader_is_whole_where_nothing_else_fits(user):
    original, leader, other = version(0, 0), version(1, 77, code=LONG), version(2, 5, idea="A long idea. " * 50)
    text = feedback(user, original, 300, others=(leader, other), history=(Attempt(other, original),))
    assert LONG in text and "value_2" not in text and "A long idea" not in text


def test_other_versions_are_shown_unless_they_are_near_copies_or_poor(user):
    leader, copy = version(1, 77, code=LONG), version(2, 76, 1, code=LONG.replace("77\n", "76\n"))
    text = feedback(user, leader, others=(copy, version(3, 9), version(0, 0), version(4, -1)))
    assert re.findall(r"Another version, version (\d)", text) == ["3"]


def test_what_is_kept_of_earlier_prompts_never_changes_a_later_one(user):
    user.write(script(TARGET, "answer()"))
    project, kept = user.load()[1], {}
    original, child = version(0, 0), version(1, 5, notes={"feedback": "A long note. " * 300})
    tried, once = Attempt(child, original), [Evaluation(metrics={"fitness": 5})]
    twice = [*once, Evaluation(metrics={"fitness": 7})]
    later = Attempt(version(1, 6), original)
    for parent, attempt, runs, room in [
        (original, tried, once, 50_000),
        (child, tried, once, 50_000),
        (original, tried, twice, 50_000),
        (original, tried, twice, 4_000),
        (original, later, twice, 4_000),
        (original, Attempt(version(2, 1), original), once, 4_000),
    ]:
        more = {"history": (attempt,), "evaluations": lambda id, runs=runs: runs}
        request = ProposalRequest(id="run.99", project=project, parent=parent, rng=random.Random(1), **more)
        assert format_feedback(request, Step("edit"), (), room, kept) == format_feedback(
            request, Step("edit"), (), room
        )
    assert list(kept) == ["run.2"]


def test_a_noisy_score_comes_with_its_count_and_spread_and_time(user):
    runs = [Evaluation(metrics={"fitness": value}, seconds=12.3) for value in (4, 5, 6)]
    text = feedback(user, version(1, 5), evaluations=lambda id: runs)
    assert "the mean of 3 runs, with a standard deviation of 1; the evaluation took 12.3 s" in text


def test_each_earlier_idea_is_whole_with_its_result_notes_and_output_even_after_a_resume(user, model):
    user.write(script(TARGET, "{'fitness': -answer(), 'hint': f'off by {answer() * 1001}'}"))
    idea = "Count upward, " * 40 + "and stop."
    model.script(
        f"<suggestion>{idea}</suggestion>" + fenced("def answer():\n    print(7 * 1001)\n    return 12"), answer(13)
    )
    user.run(1)
    user.run(2, resume=True)
    assert all(part in model.prompts[1] for part in (idea, "fitness = -12", "(worse)", "off by 12012", "7007"))
    assert "last attempt" in model.prompts[1]


def test_a_long_scoring_function_is_shown_whole(user, model):
    user.write(
        script(TARGET + LONG.replace("answer", "judge") * 1 + "    # " + "x" * 3000 + "\n", "answer() + judge()")
    )
    user.run()
    assert LONG.replace("answer", "judge") in model.prompts[0]


def test_a_small_model_gets_a_brief_prompt_and_another_gets_room_to_reason(user, model):
    user.run(model="openai/smollm2-1.7b-instruct")
    user.run(model_options={"max_tokens": 300})
    user.run()
    assert ["<reasoning>" in prompt for prompt in model.prompts] == [False, False, True]
    assert ["SEARCH" in prompt for prompt in model.prompts] == [False, False, True]


@pytest.mark.parametrize(
    "name, is_small",
    [("ollama/qwen3:0.6b", True), ("SmolLM2-360M", True), ("qwen3-30b-a3b", False), ("gpt-4o", False), ("x-1m", False)],
)
def test_a_size_is_read_from_a_models_name(name, is_small):
    assert is_small_model(name) == is_small


def test_requests_in_flight_together_differ(user, model):
    together = threading.Barrier(4, timeout=60)
    model.script(lambda n, _: answer(together.wait() + 2))
    user.run(4, concurrency=4)
    assert len({prompt.partition("take this direction")[2][:40] for prompt in model.prompts}) == 4
    assert len(set(map(describe_direction, range(64)))) == 64


def test_a_program_that_is_best_on_an_example_is_shown_where_the_parent_loses(user, model):
    scores = "{'low': -abs(answer() - 2), 'high': -2 * abs(answer() - 9)}"
    user.write(script(TARGET, f"{{'fitness': sum({scores}.values()), 'example_scores': {scores}}}"))
    model.script(answer(2), answer(9), answer(8))
    user.run(3)
    assert "- low: -7, where version 1 has 0" in model.prompts[2] and "- high" not in model.prompts[2]


def test_a_program_that_is_best_on_an_example_outlives_better_ones():
    population = Population(LeaderSamplingStrategy(), Ranking())
    for number in range(600):
        population.add(version(number, number, example_scores={"a": number, "b": 9 if number == 3 else 0}))
    assert population.get("run.3").example_wins == 1 and population.get("run.4") is None
    assert "run.3" in [each.id for each in population.others(population.standings[0])]


def test_the_leader_is_every_parent_until_it_stalls_and_then_other_lines_are_too():
    population = Population(strategy := LeaderSamplingStrategy(), Ranking())
    strategy.rng = random.Random(1)
    for program in (version(0, 0), version(1, 5), version(2, 9, 1, code=LONG), version(3, 8, 2), version(4, -1, 2)):
        population.add(program)
    assert {population.sample().id for _ in range(50)} == {"run.2"}
    population.add(version(5, 7, 2))
    assert {population.sample().id for _ in range(200)} == {"run.2", "run.3", "run.5"}


def test_options_without_a_strategy_are_still_those_of_the_weighted_one(user, model):
    assert user.run(strategy_config={"pressure": 2}).improved


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("abc", min_size=1, max_size=8), max_size=60), st.sampled_from(" \n"), st.integers(40, 200))
def test_text_is_never_cut_inside_a_word(words, gap, limit):
    short = shorten(gap.join(words), limit)
    assert set(short.split()) <= {*words, "[...]"} and len(short) <= limit + 7


def test_code_is_cut_between_definitions():
    small = "def small():\n    a = 1\n\n    return a\n"
    assert shorten_code(f"{LONG}\n\n{small}", 200) == f"[...]\n\n{small}"


def test_a_long_class_is_cut_between_its_methods():
    methods = [f"    def step_{n}(self):\n        a = {n}\n\n        return a\n\n" for n in range(50)]
    short = shorten_code("".join(["class Steps:\n", *methods]), 200)
    assert short == "".join(["class Steps:\n", *methods[:3], "[...]\n\n"])


def test_a_long_note_is_cut_between_words():
    assert set(Redactor("/view", ())("a longword " * 99, 90).partition("[")[0].split()) == {"a", "longword"}


def test_a_version_that_does_not_fit_leaves_its_place_to_one_that_does(user):
    large = [version(n, 70 - n, code=LONG.replace("step", f"part{n}")) for n in (2, 3, 4)]
    text = feedback(user, version(1, 77), 2_000, others=(*large, version(5, 9)))
    assert re.findall(r"Another version, version (\d)", text) == ["5"]


def test_a_profile_names_no_hidden_function(user):
    user.write(script("def grade(value):\n    return value\n\n" + TARGET, "grade(answer())"))
    project = user.load(hide="grade")[1]
    project.profile[:] = [
        HotFunction(path="main.py", line=line, name=name, share=0.5, calls=1)
        for line, name in ((4, "grade"), (8, "answer"))
    ]
    assert re.findall(r"50% (\w+)", format_context(project, {}, 5_000)) == ["answer"]


def test_a_program_that_failed_only_when_run_again_is_shown_with_its_first_score(user):
    slow = Program(id="run.1", parents=("run.0",), status="timeout", error="It took more than 20 s.")
    runs = {"run.1": [Evaluation(metrics={"fitness": 9}, seconds=19.5), Evaluation(error=slow.error, timed_out=True)]}
    text = feedback(
        user, version(0, 0), history=(Attempt(slow, version(0, 0)),), evaluations=lambda id: runs.get(id, ())
    )
    assert "more than 20 s" in text and "At first it scored fitness = 9, in 19.5 s" in text


def test_a_program_that_needs_the_solution_is_not_shown_with_the_originals_score(user):
    refiner = version(1, 123, solution_metrics={"fitness": 456}, solution_gain=1)
    text = feedback(user, refiner, evaluations=lambda id: [Evaluation(error="No start.")])
    assert "fails without the best solution" in text and "123" not in text
