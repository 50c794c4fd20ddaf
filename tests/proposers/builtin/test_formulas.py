"""The built-in proposer, given samples of its target's inputs."""

import ast
import asyncio
import json
import math
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from people import script

from evolve.database import Program
from evolve.database.strategies import WeightedSamplingStrategy
from evolve.program import Target
from evolve.proposers.base import ProposalRequest
from evolve.proposers.builtin import BuiltinProposer
from evolve.proposers.builtin.formulas.moves import MoveSampler
from evolve.proposers.builtin.formulas.notation import TermWriter, read_term
from evolve.proposers.builtin.formulas.samples import TermLibrary, read_tables
from evolve.proposers.builtin.formulas.terms import InvalidTermError, build, graft, make_constant
from evolve.ranking import Ranking

ID = "main.py::f"
A, B, C = np.random.default_rng(0).uniform(1, 10, (3, 120))
COLUMNS = {"a": A, "b": B, "c": C - 5}
LOWEST_LOSS = Ranking(metric="loss", direction="minimize")
START = "def f(a, b, c):\n    return a\n"


def samples(columns=COLUMNS, arrays=()):
    listed = {name: list(values) for name, values in columns.items()}
    table = {"columns": listed, "groups": [row // 8 for row in range(120)], "arrays": list(arrays), "truths": []}
    return json.dumps({ID: {"f": table}})


def search(loss, count, *, text=START, recorded=None, imported=None, seed=0, ranking=LOWEST_LOSS):
    """Run a hill climb, and return the code of every program with its loss, or `None` where it failed."""
    imported = imported or {}
    file = SimpleNamespace(imported=imported)
    project = SimpleNamespace(
        targets=(Target(path="main.py", name="f", kind="function"),), sources=SimpleNamespace(files={"main.py": file})
    )

    def scored(id, code, inherited=()):
        helpers = (*inherited, *code.get("main.py", "").splitlines(keepends=True))
        names = {name: sys.modules[module] for name, module in imported.items()}
        exec("".join(helpers) + code[ID], names)
        program = Program(id=id, targets={ID: code[ID]}, helpers={"main.py": helpers})
        try:
            return replace(program, status="ok", metrics={"loss": float(loss(names["f"]))})
        except (ArithmeticError, TypeError, ValueError):
            return replace(program, status="failed")

    async def climb():
        proposer, rng, best, programs = BuiltinProposer(), random.Random(seed), scored("0", {ID: text}), []
        proposer.study(samples() if recorded is None else recorded)
        for number in range(1, count + 1):
            request = ProposalRequest(id=str(number), project=project, parent=best, rng=rng, ranking=ranking)
            child = scored(request.id, (await proposer.propose(request)).code, best.helpers["main.py"])
            leads = child.status == "ok" and ranking.beats(child.metrics, best.metrics)
            proposer.learn(child, best, best=leads)
            programs.append((child.code, child.metrics.get("loss")))
            best = child if leads else best
        return programs

    return asyncio.run(climb())


def on_rows(f):
    return np.array([f(*row) for row in zip(*(values.tolist() for values in COLUMNS.values()), strict=True)])


@pytest.mark.parametrize(
    "expected", [3.7 * np.sqrt(A * B) + 40, A * np.exp(-B / 5), np.maximum(A, 2 * B), 25 * (B > 5.5) + A * (C - 5)]
)
def test_a_curve_is_found_in_a_few_hundred_candidates_and_is_short(expected):
    def is_found(seed):
        programs = search(lambda f: np.sqrt(((on_rows(f) - expected) ** 2).mean()), 500, seed=seed)
        text, error = min((program for program in programs if program[1] is not None), key=lambda program: program[1])
        return error < 0.15 * expected.std() and len(text.partition("return")[2]) < 90

    assert any(map(is_found, range(5)))  # One seed's path differs with the processor's rounding.


@pytest.mark.parametrize("start", ["0.0 * a", "a / a"])
def test_a_formula_that_never_varies_is_a_start_like_any_other(start):
    programs = search(lambda f: np.abs(on_rows(f) - A).mean(), 60, text=START.replace("return a", f"return {start}"))
    assert min(loss for _, loss in programs if loss is not None) < 1


@pytest.mark.parametrize("formula", ["min({} * a, 500)", "a ** -{}", "b ** (-a / {})", "1 / (a - {})"])
def test_a_number_is_tuned_within_the_authors_guards_and_daring_operations(formula):
    inputs = read_tables(samples())[ID]["f"].inputs
    root = read_term(ast.parse(formula.format(1.5), mode="eval").body, inputs, lambda node: None)
    path, number = next((path, part.number) for path, part in root.walk() if abs(part.number or 0) == 1.5)
    tuned = graft(root, path, make_constant(math.copysign(2.5, number)))
    assert (
        np.allclose(tuned.values, eval(formula.format(2.5), {**COLUMNS, "min": np.minimum})) and tuned.size == root.size
    )


def test_a_few_missing_values_cost_their_rows_and_not_their_column():
    inputs = read_tables(samples({"a": np.where(B > 9.5, math.nan, A), "b": B}))[ID]["f"].inputs
    assert len(inputs["a"].values) == len(inputs["b"].values) == (B <= 9.5).sum()


def test_a_winner_that_reads_a_new_field_comes_with_a_warning(user):
    body = '@evolve\ndef price(row):\n    return 2 * row["area"]'
    body += '\nROWS = [{"area": n % 7 + 1, "price": n * n} for n in range(30)]'
    user.write(script(body, '-sum(abs(price(row) - row["price"]) for row in ROWS)'))
    assert "reads row['price']," in user.run(60, seed=1, workers=1).warnings[0]


def test_no_proposal_fails_on_the_samples_or_repeats_a_behaviour_at_greater_length():
    behaviours = []
    programs = search(lambda f: behaviours.append(tuple(on_rows(f))) or np.abs(on_rows(f) - A * B).mean(), 200)
    assert all(loss is not None and math.isfinite(loss) for _, loss in programs)
    assert len(set(behaviours)) > 190


def test_once_only_order_is_seen_to_count_an_order_is_seldom_tried_twice():
    orders = []

    def inversions(f):
        orders.append(tuple(on_rows(f).argsort(kind="stable")))
        return np.abs(np.argsort(orders[-1]) - (A / B + C / 4).argsort().argsort()).sum()

    search(inversions, 250)
    assert len(set(orders[50:])) > 180


def test_maximizing_a_negated_loss_gives_the_same_proposals_as_minimizing_the_loss():
    def error(f):
        return np.abs(on_rows(f) - A * np.sqrt(B) - C).mean()

    minimized = search(error, 80)
    maximized = search(lambda f: -error(f), 80, ranking=replace(LOWEST_LOSS, direction="maximize"))
    assert [text for text, _ in maximized] == [text for text, _ in minimized]


def test_a_resumed_run_replays_its_programs_before_the_first_request(user):
    body = "@evolve\ndef f(a, b):\n    return a"
    user.write(script(body, "-sum(abs(f(n, n % 5 + 1) - n * (n % 5 + 1)) for n in range(1, 30))"))
    user.run(5, proposer="builtin", seed=1, workers=1)
    assert user.run(30, proposer="builtin", resume=True, workers=1).counts.proposed >= 30


def test_arrays_get_numpy_under_the_name_that_the_file_gives_it():
    keywords = {"recorded": samples(arrays="bc"), "imported": {"xp": "numpy"}}
    programs = search(lambda f: np.abs(f(2.5, B, C - 5) - 3 * np.sqrt(B)).mean(), 150, **keywords)
    assert sum(loss is None for _, loss in programs) < 5
    assert any("xp." in text for text, _ in programs) and not any("np." in text for text, _ in programs)


def test_attributes_that_the_original_never_reads_are_used():
    jobs = [SimpleNamespace(size=a, weight=b) for a, b in zip(A, B, strict=True)]
    keywords = {"text": "def f(job):\n    return job.size\n", "recorded": samples({"job.size": A, "job.weight": B})}
    programs = search(lambda f: sum(abs(f(job) - job.weight / job.size) for job in jobs), 150, **keywords)
    assert min(loss for _, loss in programs if loss is not None) < 1


def test_what_the_scorer_always_refuses_is_soon_left_alone():
    programs = search(lambda f: abs(float(f(2.5, 3.5, C - 5)) - 20), 200, recorded=samples(arrays="c"))
    assert sum(loss is None for _, loss in programs) < 25


def test_every_statement_of_a_longer_function_changes_and_its_comments_stay():
    text = "def f(a, b, c):\n    d = a * 2  # twice\n    e = [1, 5]\n    return d - b * e[1]  # less\n"
    programs = search(lambda f: abs(f(1.5, 2.5, 3.5)), 150, text=text, recorded=samples({**COLUMNS, "d": 2 * A}))
    lines = [program.splitlines() for program, _ in programs]
    assert all(each[1].endswith("  # twice") and each[3].endswith("  # less") for each in lines)
    assert all(len({each[place] for each in lines}) > 3 for place in (1, 2, 3))


@pytest.mark.parametrize("arrays", ["", "abc"])
def test_the_text_of_a_formula_computes_what_its_tree_does(arrays):
    inputs = read_tables(samples(arrays=arrays))[ID]["f"].inputs
    moves, term = MoveSampler(TermLibrary(list(inputs.values())), [], random.Random(0)), inputs["a"]
    for _ in range(600):
        try:
            with np.errstate(all="ignore"):
                term = moves.vary(term if term.size < 20 else inputs["b"], 10)[0]
        except InvalidTermError:
            continue
        f = eval(f"lambda a, b, c: {TermWriter({}).write(term).text}", {"math": math, "np": np})
        assert np.allclose(f(*COLUMNS.values()) if arrays else on_rows(f), term.values)


@pytest.mark.parametrize(
    ("left", "operation", "right", "simplified"),
    [
        ("a", "+", "-2 * b", "a - 2 * b"),
        ("3", "*", "2 * a / b", "6 * a / b"),
        ("a + 1", "-", "3", "a - 2"),
        ("a * b", "/", "b", "a"),
        ("a", "*", "1 / b", "a / b"),
        ("a", "max", "0", "a"),
    ],
)
def test_terms_are_simplified_as_they_are_built(left, operation, right, simplified):
    inputs = read_tables(samples())[ID]["f"].inputs
    operands = (read_term(ast.parse(text, mode="eval").body, inputs, lambda node: None) for text in (left, right))
    assert TermWriter({}).write(build(operation, *operands)).text == simplified


@pytest.mark.parametrize(
    "recorded",
    [
        '{"columns": 1}',
        '["columns"',
        json.dumps({ID: {"f": {"columns": {"a": ["x"] * 8}, "groups": [0] * 8}}}),
        samples({"a": A * math.nan, "b": B[:3]}),
        samples({"a": A, "b.copy()": B, "b; c": C, "b.__class__": C, "b.for": C}),
    ],
)
def test_malformed_samples_are_passed_over(recorded):
    for text, _ in search(lambda f: f(1.5, 2.5, 3.5), 40, recorded=recorded):
        assert "b." not in text and ";" not in text


def test_a_seed_repeats_whatever_the_hash_order():
    code = "import sys; sys.path.append('../..'); from test_formulas import *;"
    code += "print(search(lambda f: abs(on_rows(f) - A * B).sum(), 120))"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=Path(__file__).parent, env={**os.environ, "PYTHONHASHSEED": order}
        )
        for order in ("1", "2")
    }
    assert len(outputs) == 1


def test_the_default_strategy_keeps_and_picks_a_short_program_that_ranks_last():
    programs = [Program(id=str(n), targets={ID: "x" * (50 if n else 5)}, rank=300 - n) for n in range(201)]
    strategy = WeightedSamplingStrategy()
    strategy.rng = random.Random(0)
    kept = strategy.keep(programs)
    assert 25 < sum(strategy.sample(kept) is programs[0] for _ in range(200)) < 55
