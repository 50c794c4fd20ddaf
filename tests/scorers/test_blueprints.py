import ast
import json

import pytest
from scripted import fenced, prompt_of
from typer.testing import CliRunner

from evolve.cli.app import app
from evolve.config import EvolveConfig
from evolve.errors import ConfigurationError, InvalidConfigError
from evolve.scorers import blueprints
from evolve.scorers.prompt.examples import read_examples
from evolve.scorers.prompt.scorer import require_model
from evolve.scorers.prompt.text import PromptPlaceholders, text_of

SOUND = 'goal = "Go"\n[evaluators]\nspeed = 1\n'
ANIMALS = {"cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "owl": "hoot", "bee": "buzz"}


def typed(*words, exits=0):
    done = CliRunner().invoke(app, words)
    assert done.exit_code == exits, done.output
    return done.output


def test_a_user_lists_copies_and_reads_blueprints(user):
    assert all(
        name in typed("blueprint", "list")
        for name in ("algorithm_optimization", "memory", "bug_fix", "refactor", "prompt")
    )
    assert "Wrote mine.toml" in typed("blueprint", "new", "mine", "--from", "bug-fix")
    assert typed("blueprint", "show", "mine") == typed("blueprint", "show", "bug_fix")
    assert "File exists" in typed("blueprint", "new", "mine", exits=2)
    assert 'Did you mean "refactor"' in typed("blueprint", "show", "refactr", exits=2)
    assert "no such file" in typed("blueprint", "show", "bp/mien.toml", exits=2)


def test_a_file_with_a_shipped_name_is_never_passed_over_in_silence(user):
    assert "new my_memory --from memory" in typed("blueprint", "new", "memory", exits=2)
    assert not (user.folder / "memory.toml").exists() and "Wrote" in typed("blueprint", "new", "bp/memory")
    user.write(SOUND, "memory.toml")
    assert "write memory.toml" in typed("blueprint", "show", "memory")


def test_show_refuses_the_options_that_a_strategy_would(user):
    user.write(f'strategy = "tournament"\n{SOUND}[strategy_config]\nsizee = 3', "mine.toml")
    assert "'sizee'" in typed("blueprint", "show", "mine", exits=2)
    user.write(user.read("mine.toml").replace("tournament", "own:Strategy"), "mine.toml")
    assert "sizee = 3" in typed("blueprint", "show", "mine")


def test_a_top_level_key_may_name_a_variable_that_is_used(tmp_path):
    (tmp_path / "b.toml").write_text(SOUND.replace("Go", "${goal}") + '[variables]\ngoal = "Run"')
    assert blueprints.REGISTRY.read(tmp_path / "b.toml").goal == "Run"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("goal = ", "not valid TOML"),
        ('goal = "Go"', "`evaluators` is missing"),
        ("network = true\n" + SOUND, "unknown key `network`"),
        (SOUND + "sped = 1", "'speed'"),
        (SOUND + "memory = 0", "`evaluators.memory`"),
        (SOUND + "tests = 1", "behaviour"),
        (SOUND + '[[stages]]\nname = "a"\nmodle = "x"', "`stages.1.modle`. Did you mean `model`?"),
        (SOUND + '[[stages]]\nname = "a"\n' * 2, "one name"),
        (SOUND + "min_gain = 0.1", "`min_gain` has no meaning in `evaluators`. In TOML"),
        ('[evaluators]\nspeed = 1\ngoal = "Go"', "above the first table"),
        *(
            (f"{SOUND}{table}\ntarget_score = 1", "above the first table")
            for table in ("[prompts]", "[strategy_config]", "[variables]", '[[stages]]\nname = "a"')
        ),
    ],
)
def test_a_faulty_blueprint_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "b.toml").write_text(content)
    with pytest.raises(InvalidConfigError, match=r"b\.toml") as refusal:
        blueprints.REGISTRY.read(tmp_path / "b.toml")
    assert cause in str(refusal.value)


def test_examples_read_alike_in_every_format(tmp_path):
    rows = [{"Input": name, "expected": sound, "why": "notes"} for name, sound in ANIMALS.items()]
    files = {
        "a.json": json.dumps(rows).encode(),
        "a.jsonl": "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"),
        "a.csv": "".join(f"{a};{b}\r\n" for a, b in [("input", "Output"), *ANIMALS.items()]).encode("utf-16"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    first, *others = (read_examples(tmp_path / name) for name in files)
    assert others == [first, first] and list(map(len, first)) == [4, 2]


def test_a_prompt_is_scored_against_examples_of_which_the_proposer_sees_only_some(user, model):
    user.write('PROMPT = """\nTalk about the {input}.\n""".strip()\n', "bot.py")
    user.write("".join(json.dumps({"input": a, "expected": b}) + "\n" for a, b in ANIMALS.items()), "examples.jsonl")
    rewrites = iter(
        [
            'PROMPT = "What does it say?"',
            'PROMPT = textwrap.dedent("What does the {input} say?")',
            'PROMPT = " What does the {input} say?".strip()',
        ]
    )

    def reply(number, request):
        prompt = prompt_of(request)
        if "PROMPT" in prompt:
            return fenced(next(rewrites))
        return f'"{ANIMALS[prompt.split()[3]].title()}".' if prompt.startswith("What") else "Nice."

    model.script(reply)
    flags = "--blueprint", "prompt", "--json", "--quiet", "--concurrency=1"
    result = json.loads(typed("optimize", "bot.py", *flags).splitlines()[-1])
    assert result["improved"] and result["best"]["holdout"] == {"accuracy": 1} and result["stop_reason"] == "target"
    assert result["usage"]["requests"] == len(model.requests)
    assert "written alike: {input}" in user.candidates()[0].error and "plain string" in user.candidates()[1].error
    proposals = " ".join(prompt for prompt in model.prompts if "PROMPT" in prompt)
    assert sum(sound in proposals for sound in ANIMALS.values()) == 4


@pytest.mark.parametrize(
    ("budget", "needed"), [("--max-cost=0.003", "$0.0120"), ("--max-total-tokens=99", "180 tokens")]
)
def test_a_budget_that_cannot_score_the_original_ends_the_run_at_the_first_answer(user, model, budget, needed):
    user.write("Say what it says.", "prompt.txt")
    user.write("input,expected\n" + "".join(f"{a},{b}\n" for a, b in ANIMALS.items()), "examples.csv")
    assert needed in typed("optimize", "prompt.txt", "--blueprint", "prompt", budget, exits=2)
    assert len(model.requests) == 1


@pytest.mark.parametrize(("proposer", "said"), [("builtin", "cannot rewrite a prompt"), ("auto", "none is set up")])
def test_a_prompt_needs_a_model_and_is_not_sent_to_the_built_in_proposer(user, proposer, said):
    with pytest.raises(ConfigurationError, match=said) as refusal:
        require_model(EvolveConfig(proposer=proposer))
    assert "--proposer builtin" not in str(refusal.value)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('"""\n a\n""".strip()', "a"),
        ('textwrap.dedent("""\n  a\n   b\n""").lstrip("\\n")', "a\n b\n"),
        ('cleandoc("a\\n  b") + f" {{c}}"', "a\nb {c}"),
        *((other, None) for other in ('f"{a}"', "a.strip()", '"a".strip(1)', "dedent()", 'open("a").read()', 'b"a"')),
    ],
)
def test_a_constant_is_the_text_that_it_gives(written, text):
    assert text_of(ast.parse(f"PROMPT = {written}").body[0]) == text


@pytest.mark.parametrize(
    ("prompt", "filled"),
    [
        ('{Text} as {{"a": {{label}}}}', 'x{n} as {"a": {label}}'),
        ("{text!r} at ${n:.2f}", "'x{n}' at $3.00"),
        ('{text} as {"a": {"b": 1}} or {}', 'x{n} as {"a": {"b": 1}} or {}'),
        (r"{text} in \boxed{} or \frac{a}{b}", r"x{n} in \boxed{} or \frac{a}{b}"),
        ("{{ text }}, {{n}} as {label}", "x{n}, 3 as {label}"),
        ("$text, ${n} for $$1", "x{n}, 3 for $1"),
        ("${text} for $5", "x{n} for $5"),
        ("%(text)s, %(n)02d%%", "x{n}, 03%"),
    ],
)
def test_placeholders_are_filled_as_the_program_would(prompt, filled):
    placeholders = PromptPlaceholders(prompt, ["text", "n"])
    assert placeholders.fill(prompt, {"text": "x{n}", "n": "3"}) == filled and not placeholders.find_flaw(prompt)


@pytest.mark.parametrize("prompt", ['Reply {"a": {"b": 1}}', r"Put $ab$ in \boxed{}", "Keep $HOME, $5 and 10%."])
def test_signs_that_are_plain_text_are_no_placeholders(prompt):
    assert not PromptPlaceholders(prompt, ["text"]).names


@pytest.mark.parametrize(
    ("before", "mark"),
    [
        *(("Sort", mark) for mark in ("{review}", "{}", "{0}", "{text.body}", "{{ review }}", "{{ text | upper }}")),
        *(("Sort", mark) for mark in ("$review", "${review}", "%(review)s", "%s")),
        *(("{text}", "{lang}"), ("{{text}}", "{{lang}}"), ("{{text}}", "{% if"), ("$text", "$lang")),
    ],
)
def test_a_placeholder_that_no_input_fills_is_refused(before, mark):
    with pytest.raises(InvalidConfigError) as refusal:
        PromptPlaceholders(f"{before} {mark}", ["text", "notes"])
    assert f"placeholder {mark}. Their inputs are: text, notes." in str(refusal.value)


def test_an_example_that_cannot_fill_a_placeholder_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "label": "b"}')
    with pytest.raises(InvalidConfigError, match='line 1 lacks "lang"'):
        read_examples(tmp_path / "a.jsonl", ["text", "lang"])


@pytest.mark.parametrize(
    ("original", "candidate", "flaw"),
    [
        *(("{text}", f"{{text}} {more}", "Double each") for more in ('{"a": 1}', "{label}", "{}", "}", "{text!x}")),
        *(("{text}", other, "written alike: {text}") for other in ("{Text}", "{text:d}", "{{text}}", "{text} {notes}")),
        ("${text}", "${text} {a}", "Double each"),
        ("$text", "$text for $5", "$$"),
        ("%(text)s", "%(text)s 100%", "%%"),
        ("{{ text }}", "{{ text }} {{ a }}", "no other {{"),
        ("Sort.", "Sort {text}.", "none"),
    ],
)
def test_a_candidate_that_the_program_could_not_fill_is_told_why(original, candidate, flaw):
    assert flaw in PromptPlaceholders(original, ["text", "notes"]).find_flaw(candidate)
