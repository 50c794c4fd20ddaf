import json
import re
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from people import KEY, eventually, script
from scripted import Refusal, answer, fenced, prompt_of
from typer.testing import CliRunner

from evolve import Evolution, OptimizationStrategy, ResourceBudget
from evolve.cli.app import app
from evolve.database import ProgramDatabase
from evolve.errors import EvolveError, InvalidConfigError
from evolve.program import Program, Target
from evolve.proposers.builtin import BuiltinProposer
from evolve.ranking import Ranking
from evolve.runner.plans.spending import BudgetShares
from evolve.runner.plans.stages import PlanContext, Stage
from evolve.runner.plans.state import PlanState
from evolve.runner.plans.transfer import StageLeaders

PAGE = (Path(__file__).parents[3] / "docs/how-to/plans.md").read_text(encoding="utf-8")
TWO = script(
    "@evolve(goal='Up')\ndef left():\n    return 1\n\n@evolve(goal='Up')\ndef right():\n    return 1",
    "{'fitness': left() + right(), 'left': left(), 'right': right()}",
)


def planned(**settings):
    return Evolution().define_problem("main.py", seed=1, quiet=True, **settings)


def typed(*words):
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 0, done.output
    return done.stdout


def shape(result):
    return [(stage.name, stage.status, stage.candidates) for stage in result.stages]


def test_the_manuals_plans_work(user):
    space = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], space)
    assert shape(space["result"]) == [("explore", "completed", 20), ("optimize", "completed", 40)]
    user.write(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1], "plan.toml")
    summary = typed(*re.search(r"```sh\nevolve (.*)", PAGE)[1].split())
    assert re.findall(r"(\w+) +completed +s\w+ +10 ", summary) == ["wide", "deep", "optimize"]
    assert len(typed("runs", "--json").splitlines()) == 2
    with sqlite3.connect(f".evolve/{space['result'].run}/plan.db") as checkpoints:
        stored = b"".join(row[0] for row in checkpoints.execute("SELECT checkpoint FROM checkpoints"))
    assert space["result"].stages[0].runs[0].encode() in stored and b"def answer" not in stored


def test_export_prune_and_delete_include_a_plans_stages(user, model):
    model.script(lambda number, _: answer([5, 0, 7][number]))
    result = planned(concurrency=1).add_stage("a", 2).add_stage("b", 1).run()
    rows = [json.loads(line) for line in typed("export").splitlines()]
    assert rows[0]["id"] == result.baseline.id and rows[0]["stage"] is None
    assert [row["stage"] for row in rows if row["reply"]] == ["a", "a", "b"]
    typed("db", "prune")
    kept = [row["metrics"]["fitness"] for row in map(json.loads, typed("export").splitlines()) if row["reply"]]
    assert kept == [-2, 0]
    typed("db", "delete", result.run)
    assert not list(Path(".evolve").glob("*/plan.db*"))
    assert "no run" in CliRunner().invoke(app, ["show", result.stages[0].runs[0]]).output


def test_branches_run_at_once_with_their_own_models_and_a_join_starts_from_their_best(user, model, no_waiting):
    both, refusals = threading.Barrier(2), [Refusal(401)]

    def reply(number, request):
        if request["model"] == "scripted":
            return refusals.pop() if refusals else answer(7)
        both.wait(60)
        return answer({"small": 3, "large": 6}[request["model"]])

    model.script(reply)
    result = (
        planned()
        .add_stage("a", 1, {"model": "small", "max_tokens": 77})
        .add_stage("b", 1, {"model": "large"}, after=[])
        .add_stage("never", 1, condition="fitness > 0")
        .add_stage("join", 1, strategy="best", retries=1)
        .run()
    )
    assert [status for _, status, _ in shape(result)] == ["completed", "completed", "skipped", "completed"]
    assert "return 6" in model.prompts[-1].split("# Results")[0] and 77 in [
        each.get("max_tokens") for each in model.requests
    ]
    assert result.improved and (result.baseline.metrics, result.best.metrics) == ({"fitness": -6}, {"fitness": 0})
    assert result.counts.proposed == 3 and result.usage.cost_usd == pytest.approx(0.006)
    assert "Applied" in typed("apply") and "return 7" in user.read()


def test_a_plans_cost_limit_holds_over_its_stages_and_a_resume_repeats_nothing(user, model):
    model.script(lambda number, _: answer(2 + number))
    user.write('[[stages]]\nname = "a"\nmax_generations = 2\n[[stages]]\nname = "b"\nmax_generations = 3', "plan.toml")
    words = ["run", "main.py", "--plan", "plan.toml", "--json", "--max-cost"]
    result = json.loads(typed(*words, "0.006"))
    assert result["stop_reason"] == "cost" and result["improved"] and len(model.requests) == 3
    assert [stage["status"] for stage in result["stages"]] == ["completed", "stopped"]
    result = json.loads(typed(*words, "1", "--resume"))
    assert result["best"]["metrics"] == {"fitness": -1} and result["counts"]["proposed"] == len(model.requests) == 5
    assert not result["warnings"]
    result = json.loads(typed(*words, "2", "--resume"))
    assert f"--start-from {result['run']}" in result["warnings"][0] and len(model.requests) == 5


def test_a_resumed_plan_remembers_what_a_request_costs(user, model):
    model.script(lambda number, _: answer(2 + number))
    user.write('[[stages]]\nname = "a"\nmax_generations = 2\n[[stages]]\nname = "b"\nmax_generations = 2', "plan.toml")
    for again in ([], ["--resume"]):
        result = json.loads(typed("run", "main.py", "--plan", "plan.toml", "--json", "--max-cost", "0.005", *again))
        assert (result["stop_reason"], len(model.requests)) == ("cost", 2)


def test_a_plans_request_in_flight_at_a_kill_is_charged(user, model):
    released = threading.Event()
    model.script(answer(2), lambda *_: released.wait() and "", lambda number, _: answer(100 + number))
    user.write('[[stages]]\nname = "a"\nmax_generations = 2\n[[stages]]\nname = "b"\nmax_generations = 9', "plan.toml")
    with user.running("--plan", "plan.toml", "--max-cost", 0.009, "--concurrency", 1):
        eventually(lambda: len(model.requests) == 2)
    released.set()
    usage = json.loads(typed("run", "main.py", "--plan", "plan.toml", "--json", "--resume"))["usage"]
    assert (len(model.requests), usage["requests"], usage["estimated"]) == (4, 4, 1)


@pytest.mark.parametrize("cap", [0.036, 0.06])
def test_a_plan_leaves_its_judge_enough_for_the_verdict(user, model, cap):
    def reply(number, request):
        if "The rubric" not in (prompt := prompt_of(request)):
            return answer(100 + number)
        return f"Score: {int(re.findall(r'return (.+)', prompt)[0]) / 20}"

    model.script(reply)
    plan = planned(max_cost=cap, judge={"clarity": "Is it clear?"}, primary_metric="clarity")
    result = plan.add_stage("a", 2).add_stage("b", 2, after=[]).add_stage("c", 20).run()
    assert result.improved and len(model.requests) * 0.002 == pytest.approx(result.usage.cost_usd)
    assert result.usage.cost_usd <= cap + 1e-9


@pytest.mark.parametrize("cap", [{"max_cost": 0.006}, {"max_total_tokens": 90}])
def test_branches_draw_on_one_budget(user, model, cap):
    model.script(lambda number, _: time.sleep(0.3 * bool(number)) or answer(2 + number))
    result = planned(**cap).hyperband_search(1, 4, eta=4).run()
    assert len(model.requests) == 3 and result.stop_reason in ("cost", "tokens")


def test_a_run_that_its_cost_limit_holds_back_is_not_told_to_raise_its_concurrency(user, model):
    model.script(lambda number, _: time.sleep(0.2) or answer(2 + number))
    assert "raise `concurrency`" not in user.run(100, max_cost=0.006, concurrency=8).advice


def test_every_stage_masks_the_keys_of_all_the_others(user, model, monkeypatch):
    own, named = "sk-stage-0123456789abcdef", "sk-named-0123456789abcdef"
    monkeypatch.setenv("SECOND_KEY", named)
    user.write(
        script(
            f"@evolve(goal='Up')\ndef answer():\n    return 1  # {KEY}", "print(open('plan.toml').read()) or answer()"
        )
    )
    user.write(
        f'# {named}\n[[stages]]\nname = "a"\nmax_generations = 1\n'
        'models = [{ model = "m", api_key_env = "SECOND_KEY" }]\n'
        f'[[stages]]\npattern = "optimize_phase"\nmax_generations = 1\nllm_settings = {{ api_key = "{own}" }}',
        "plan.toml",
    )
    model.script(answer(2), answer(3))
    shown = typed("run", "main.py", "--plan", "plan.toml")
    assert model.authorizations == [f"Bearer {named}", f"Bearer {own}"] and "plan.toml holds a key" in shown
    stored = b"".join(file.read_bytes() for file in Path(".evolve").rglob("*") if file.is_file()).decode("latin-1")
    assert "api_key_env" in stored
    assert not [key for key in (KEY, own, named) if key in shown + stored + "".join(model.prompts)]


def test_an_edited_plan_goes_on_with_the_budgets_that_it_has_now(user, model, no_waiting):
    model.script(lambda number, request: Refusal(401) if request["model"] == "wrong" else answer(10 + number))

    def drive(name, generations):
        plan = f"planned(concurrency=1).add_stage('a', 1).optimize_phase({generations}, model={name!r})"
        user.write(f"{plan}.run_with_checkpoints()", "drive.py")
        return eval(compile(user.read("drive.py"), "drive.py", "eval"))

    with pytest.raises(EvolveError) as failure:
        drive("wrong", 50)
    result = drive("right", 2)
    assert result.run == failure.value.result.run and shape(result) == [
        ("a", "completed", 1),
        ("optimize", "completed", 2),
    ]


def test_unfinished_branches_share_a_larger_budget_and_only_scored_files_must_stay(user, model, no_waiting):
    model.script(lambda number, request: Refusal(401) if request["model"] == "wrong" else answer(10 + number))
    plan = '[[stages]]\nname = "a"\nmodel = "{0}"\n[[stages]]\nname = "b"\nafter = []\nmodel = "{0}"'
    user.write(plan.format("wrong"), "plan.toml")
    words = ["run", "main.py", "--plan", "plan.toml", "--json", "--resume", "--iterations"]
    assert CliRunner().invoke(app, [*words, "2"]).exit_code
    user.write(plan.format("right"), "plan.toml")
    assert [stage["candidates"] for stage in json.loads(typed(*words, "6"))["stages"]] == [3, 3]
    user.write(user.read() + "# More")
    assert "because main.py changed" in CliRunner().invoke(app, [*words, "6"]).output


def test_a_condition_sees_a_gain_before_the_verdict_and_patterns_have_names(user, model):
    model.script(answer(1), answer(3), answer(7))
    result = (
        planned()
        .add_stage("flat", 1)
        .add_stage("early", 1, condition=lambda so_far: so_far.improved)
        .co_evolve(name="both", max_generations=1, after="flat")
        .add_stage("late", 1, after="both", condition=lambda so_far: so_far.improved)
        .run()
    )
    assert [status for _, status, _ in shape(result)] == ["completed", "skipped", "completed", "completed"]


def test_a_stage_takes_a_plugins_strategy_whose_name_is_near_a_built_in_one(user, monkeypatch):
    user.write("Name: near\nVersion: 1", "site/near-1.dist-info/METADATA")
    user.write("[evolve.strategies]\nhill_climb = near:Climb", "site/near-1.dist-info/entry_points.txt")
    with pytest.raises(InvalidConfigError, match="hill_climbing"):
        planned().add_stage("a", strategy="hill_climb")
    monkeypatch.syspath_prepend(user.folder / "site")
    planned().add_stage("a", strategy="hill_climb")


def test_each_component_changes_alone_and_then_meets_the_others_best(user, model):
    user.write(TWO)
    model.script(
        lambda number, _: fenced(f"def left():\n    return {number + 2}\n\ndef right():\n    return {number + 2}")
    )
    result = planned(iterations=4).co_evolve(["left", "right"], interaction_frequency=1).run()
    first = {stage.name[-4:]: stage.metrics for stage in result.stages[:2]}
    assert first["left"]["right"] == first["ight"]["left"] == 1
    assert result.stages[2].metrics["right"] == first["ight"]["right"] and len(model.requests) == 4
    assert result.best.metrics["fitness"] == result.stages[2].metrics["left"] + result.stages[3].metrics["right"]


def test_patterns_spend_their_budgets_and_stop_when_they_should(user):
    user.write(TWO)
    front = planned(iterations=24).pareto_optimization({"left": "maximize", "fitness": "minimize"}, "adaptive").run()
    assert front.counts.proposed == 24 and len(front.front) > 1 and len(front.stages) == 6
    user.write(script("@evolve(goal='Flat')\ndef flat():\n    return 2 * 3", "0 * flat()"))
    early = planned(iterations=40).exploration_to_optimization(0.5, {"performance_plateau": 2}, concurrency=1).run()
    assert [count for _, _, count in shape(early)] == [2, 38] and not early.improved
    cycles = planned().optimize_phase(6, OptimizationStrategy.HYPERBAND).iterate_cycle(["flat"], max_cycles=2).run()
    assert [status for _, status, _ in shape(cycles)] == ["completed"] * 4 + ["skipped"] * 4
    assert cycles.counts.proposed == 6


def test_hyperband_has_the_brackets_of_the_paper():
    plan = Evolution().hyperband_phases(ResourceBudget(generations=1), ResourceBudget(generations=81), eta=3)._plan()
    stages = plan.stages(PlanContext(targets=[Target(path="a.py", name="f", kind="function")], budget={}))

    def rung(name):
        found = [stage.budget["iterations"] for stage in stages if stage.name.startswith(f"hyperband {name}.")]
        return len(found), found[0]

    assert [rung(f"1.{number}") for number in range(1, 6)] == [(81, 1), (27, 2), (9, 6), (3, 18), (1, 54)]
    assert [rung(f"{number}.1") for number in range(2, 6)] == [(34, 3), (15, 9), (8, 27), (5, 81)]


def candidates_by_rung(result):
    rungs = Counter()
    for stage in result.stages:
        rungs[stage.name.rpartition(".")[0]] += stage.candidates
    return list(rungs.values())


@pytest.mark.parametrize("cap", [{"max_cost": 0.012}, {"max_total_tokens": 180}])
def test_every_rung_gets_its_share_of_a_limit_that_cannot_pay_for_every_line(user, model, cap):
    model.script(lambda number, _: answer(100 + number))
    rungs = candidates_by_rung(planned(**cap).hyperband_search(3, 9).run())
    assert len(rungs) == 3 and all(rungs) and sum(rungs) == len(model.requests) == 6


def test_every_rung_gets_its_share_of_the_evaluations(user):
    user.write(TWO)
    rungs = candidates_by_rung(planned(max_evaluations=40).hyperband_search(30, 90).run())
    assert len(rungs) == 3 and all(rungs)


def test_the_last_rung_of_a_phase_gets_its_share_of_the_phases_budget(user, model):
    model.script(lambda number, _: answer(100 + number))
    assert candidates_by_rung(planned().optimize_phase(ResourceBudget(tokens=90), "hyperband").run())[1] >= 1


@pytest.mark.parametrize(("at_once", "seconds"), [(32, 30), (1, 10)])
def test_lines_that_take_turns_divide_their_rungs_time(at_once, seconds):
    stages = Evolution().hyperband_search(3, 9)._plan().stages(PlanContext(targets=[], budget={}))
    limit = {"max_time": 110}
    spending = SimpleNamespace(caps=limit, left=lambda: limit, count_stages_at_once=lambda: at_once)
    budget = BudgetShares(stages, PlanState(), limit, spending).allot(stages[0], None, {})
    assert budget == {"iterations": 3, "max_time": pytest.approx(seconds)}


def test_each_start_gets_a_line_and_a_later_bracket_takes_up_the_best_lines(user, model):
    for value in (20, 30):
        user.write(f"def answer():\n    return {value}", f"start{value}.py")
    model.script(lambda *_: answer(1000))
    result = planned(start_from=["start20.py", "start30.py"]).hyperband_search(1, 3).run()
    with closing(ProgramDatabase(".evolve/evolve.db").storage) as storage:
        runs = [ProgramDatabase(storage, stage.runs[0]) for stage in result.stages]
        best = [max(each.metrics["fitness"] for each in run if each.parents and each.metrics) for run in runs]
    assert best == [-993, -13, -23, -993, -993, -13] and not result.improved


def test_a_line_keeps_its_builtin_proposer_and_branches_never_share_one(user, monkeypatch):
    proposers, propose = {}, BuiltinProposer.propose

    async def record(self, request):
        proposers[request.id.partition(".")[0]] = self
        return await propose(self, request)

    monkeypatch.setattr(BuiltinProposer, "propose", record)
    user.write(TWO)
    result = planned().add_stage("a", 2).add_stage("b", 2).add_stage("c", 2, after="a").run()
    first, *branches = (proposers[stage.runs[0]] for stage in result.stages)
    assert branches.count(first) == 1


def test_a_stage_passes_on_its_whole_front_however_low_a_member_ranks():
    scores = [{"a": number, "b": 0} for number in range(1, 150)] + [{"a": 0, "b": 1}]
    programs = [
        Program(id=f"r.{at}", targets={"a.py::f": f"def f():\n    return {at}\n"}, metrics=each)
        for at, each in enumerate(scores)
    ]
    database = SimpleNamespace(ranking=Ranking(metric="a", then=(Ranking(metric="b"),)))
    leaders = StageLeaders(SimpleNamespace(database=[]))
    leaders.add("r", Stage(name="s"), SimpleNamespace(leaders=lambda: programs, database=database))
    assert leaders.leaders("r")[-1].metrics == {"a": 0, "b": 1}


def test_a_review_outlives_the_process_and_its_choices_reach_the_next_stage(user, model, monkeypatch):
    traces = []

    class LangSmith(BaseHTTPRequestHandler):
        def do_POST(self):
            traces.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        def log_message(self, *arguments):
            pass

    model.script(answer(6), answer(3), lambda _, request: answer(7 if "Aim at seven" in prompt_of(request) else 0))
    user.write(
        "from evolve import Evolution\n"
        "plan = Evolution().define_problem('main.py', concurrency=1).add_stage('climb', 3).with_human_guidance(2)\n"
        "print(plan.run_with_checkpoints().best.metrics)",
        "drive.py",
    )
    with user.start("python", "drive.py") as process:
        eventually(lambda: process.poll() is not None or ((now := user.summary()) and now.result.awaits_review))
        process.kill()
    monkeypatch.setattr("evolve.runner.history.LEASE_SECONDS", 0)
    assert "noted" in typed("guide", "Aim at seven") and "noted" in typed("continue", "--parent", "2")
    with HTTPServer(("127.0.0.1", 0), LangSmith) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"TRACING": "true", "API_KEY": "none", "ENDPOINT": address}.items():
            monkeypatch.setenv(f"LANGSMITH_{name}", value)
        resumed = user.types("python", "drive.py")
        server.shutdown()
    assert "{'fitness': 0}" in resumed.stdout and "A review is due" not in resumed.stderr
    assert "after 2 candidates" in resumed.stderr and resumed.stderr.count("Stage climb has ended") == 1
    assert len(model.requests) == 3 and "return 3" in model.prompts[2].split("# Results")[0]
    assert b"climb" in b"".join(traces) and b"def answer" not in b"".join(traces)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (lambda: planned().add_stage("a", after="b").add_stage("b", after="a"), "form a cycle"),
        (lambda: planned().add_stage("wide").add_stage("b", after="wid"), 'Did you mean "wide"'),
        (lambda: planned().add_stage("a").add_stage("a"), "Two stages"),
        (lambda: planned(iterations=5).explore_phase(4).optimize_phase(4), "need `iterations` of 8"),
        (lambda: planned(max_time="1hr").add_stage("a", max_time="2h"), "need `max_time`"),
        (lambda: planned().explore_phase(ResourceBudget(time="soon")), "30min"),
        (lambda: planned().add_stage("a").add_stage("b", temprature=1), '"temperature"'),
        (lambda: planned().add_stage("a", network=True), "whole plan"),
        (lambda: planned().hyperband_search(9, 3), "in that order"),
        (lambda: planned().hyperband_search(1, 10**6), "past the limit"),
        (lambda: planned().hyperband_search(max_generations=9), "`max_budget`"),
        (lambda: planned(database="memory").with_human_guidance(), "cannot reach the `memory` database"),
        (lambda: planned().co_evolve(["anser"]), "main.py::answer"),
        (lambda: planned().iterate_cycle(convergence_criteria="flat"), "performance_plateau"),
        (lambda: Evolution().explore_phase(), "no script"),
    ],
)
def test_a_faulty_plan_is_refused_before_anything_is_spent(user, model, plan, cause):
    with pytest.raises(InvalidConfigError, match=re.escape(cause)):
        plan().run()
    assert not model.requests and not (user.folder / ".evolve").exists()


@pytest.mark.parametrize(
    ("plan", "candidates"),
    [
        (lambda: planned().co_evolve(["left", "right"], 2, budget=ResourceBudget(cost=0.004)), 2),
        (lambda: planned().optimize_phase(ResourceBudget(tokens=60), "hyperband", 1), 2),
        (lambda: planned(iterations=3, patience=1).add_stage("a").add_stage("b", 2), [1, 2]),
    ],
)
def test_a_budget_holds_however_its_stages_are_laid_out(user, model, plan, candidates):
    user.write(TWO)
    model.script(
        lambda number, _: fenced(f"def left():\n    return {number + 2}\n\ndef right():\n    return {number + 2}")
    )
    result = plan().run(concurrency=1)
    assert candidates in (len(model.requests), [stage.candidates for stage in result.stages]) and result.improved
