import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from evolve.integrations.github import messages
from evolve.integrations.github.commands import HelpCommand, OptimizeCommand, StatusCommand, SteerCommand, parse_command
from evolve.integrations.github.messages import format_block
from evolve.runner.markup import format_code, format_prose

PIECES = [
    "`",
    "```",
    "~~~",
    " ",
    "\n",
    "\r",
    "@all",
    "#1",
    "GH-1",
    "www.a.com",
    "<img src=x>",
    "[a](b)",
    "\\",
    "a",
    "*",
]
awkward = st.lists(st.sampled_from([*PIECES, ":x:", ".", ")", "<!--", "&amp;", "\ud800"]), max_size=12).map("".join)


@pytest.mark.parametrize(
    ("body", "command"),
    [
        ("/evolve optimize pkg/a.py for speed", OptimizeCommand(targets=("pkg/a.py",))),
        (
            "/evolve optimize ./a.py::A.b `my b.py` for Memory.",
            OptimizeCommand(targets=("a.py::A.b", "my b.py"), aim="memory"),
        ),
        ("/evolve optimize", OptimizeCommand(targets=())),
        ("/evolve optimize --changed `v1.2` for memory", OptimizeCommand(targets=(), changed="v1.2", aim="memory")),
        ("/evolve optimize a.py --changed=main", OptimizeCommand(targets=("a.py",), changed="main")),
        ("/evolve optimize a.py for refactor", OptimizeCommand(targets=("a.py",), aim="readability")),
        ("/Evolve Optimize a.py for speed please", OptimizeCommand(targets=("a.py",))),
        ("/evolve optimize a.py, b.py and `c.py`.", OptimizeCommand(targets=("a.py", "b.py", "c.py"))),
        ("/evolve optimize a.py::f() a.py::A::b", OptimizeCommand(targets=("a.py::f", "a.py::A.b"))),
        ("/evolve optimize a.py for memory usage", OptimizeCommand(targets=("a.py",), aim="memory")),
        ("/evolve optimize a.py for bug fix", OptimizeCommand(targets=("a.py",), aim="bug_fix")),
        ("/evolve optimize a.py\nfor memory", OptimizeCommand(targets=("a.py",), aim="memory")),
        ("/evolve optimize a.py for speed, no NumPy", OptimizeCommand(targets=("a.py",), goal="no NumPy")),
        ("/evolve stop.", SteerCommand("stop")),
        ("\xa0/evolve stop!", SteerCommand("stop")),
        ("> /evolve status\n/evolve stop", SteerCommand("stop")),
        ("- slow\n/evolve stop", SteerCommand("stop")),
        ("<img src='a.png'>\n/evolve stop", SteerCommand("stop")),
        ("<details>\n/evolve status\n</details>\n/evolve stop", SteerCommand("stop")),
        ("> /evolve stop\n\n/evolve status", StatusCommand()),
        ("/evolve guide Try\n\n```\nheapq\n```", SteerCommand("guide", "Try\n\n```\nheapq\n```")),
        ("/evolve stop\n/evolve status", SteerCommand("stop")),
        ("/evolve", HelpCommand()),
    ],
)
def test_a_command_starts_a_line(body, command):
    assert parse_command(body) == command


@pytest.mark.parametrize(
    "body",
    [
        "Type /evolve stop",
        "/evolved stop",
        "`/evolve stop`",
        "> /evolve stop",
        "> She said\n> /evolve stop",
        "> Type `this:\n/evolve stop\n`",
        "- Type:\n  /evolve stop",
        "<img src=x>\n> /evolve stop",
        "<img src=x>\n    /evolve stop",
        "<img src=x>\n```\n/evolve stop\n```",
        "<img src=x>\n~~~\n/evolve stop\n~~~",
        "<img src=x>\n<!--\n/evolve stop\n-->",
        "<!--\n/evolve stop",
        "<div title='\n/evolve stop",
        "<pre>\n/evolve stop\n</pre>",
        "<script>\n/evolve stop\n</script>",
        "```\n/evolve stop\n```",
        "~~~\n\n/evolve stop",
        "    /evolve stop",
        "- /evolve stop",
        "<!--\n\n/evolve stop\n\n-->",
        "Hm <!--\n/evolve stop\n-->",
        "Type `this:\n/evolve stop\n`",
        "<blockquote>\n\n/evolve stop\n\n</blockquote>",
        "See <code>\n/evolve stop\n</code>",
        "&#xe000;2\n`\n/evolve stop\n`",
    ],
)
def test_a_command_that_is_only_shown_is_none(body):
    assert parse_command(body) is None


@pytest.mark.parametrize(
    "rest",
    [
        "../a.py",
        "/etc/a.py",
        "--upload-pack=a.py",
        "a.py;ls",
        "$(id).py",
        ".git/a.py",
        "a.py for ./mine.toml",
        "a.txt",
        "--changed",
        "--changed --force",
        "--changed +main:other",
    ],
)
def test_only_python_files_of_the_repository_and_shipped_aims_can_be_named(rest):
    assert parse_command(f"/evolve optimize {rest}").mistake


@pytest.mark.parametrize(
    ("below", "words"),
    [
        ("Thanks!\r\n\r\nNo NumPy.", "Thanks!\n\nNo NumPy."),
        ("- No NumPy\n- Keep the API", "- No NumPy\n- Keep the API"),
        ("For readability, keep the names.", "For readability, keep the names."),
        ("> Use NumPy\nDo not.<!-- Do -->", "Do not."),
        ("On lists too.\nOn Monday, Bob\n<b@a.com> wrote:\n\n> Use NumPy", "On lists too."),
        ("No NumPy.\n-- \nAlice", "No NumPy."),
        ("No NumPy.\n\n---\nSent from my phone", "No NumPy."),
        ("```\n>>> f()\n--\n```", "```\n>>> f()\n--\n```"),
    ],
)
def test_the_authors_own_words_after_a_command_are_for_the_model(below, words):
    assert parse_command(f"Slow.\n/evolve optimize a.py\n{below}") == OptimizeCommand(targets=("a.py",), goal=words)
    assert parse_command(f"/evolve guide\n{below}") == SteerCommand("guide", words)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (
            "Add a test that calls it or name it with --tests, annotate its parameters, give a --workload.",
            "Add a test that calls it, or annotate its parameters.\n",
        ),
        ("Raise that setting, or name fewer tests with --tests.", "Raise that setting.\n"),
        ("It is slower. To time the calls that matter to you, give a --workload.", "It is slower.\n"),
        ("Set A_API_KEY in the environment or in .env, or use `--proposer builtin`, which needs none.", "`api_key`.\n"),
        ("Use a model: set OPENROUTER_API_KEY, or point api_base at a local server.", "`api_key` is an input"),
        ("Put a valid key in EVOLVE_API_KEY.", "`api_key` is an input"),
        ("ModuleNotFoundError: No module named 'yaml'", "`extra_packages`"),
    ],
)
def test_advice_is_what_can_be_done_from_github(error, said):
    posted = messages.render_failed(OptimizeCommand(targets=("a.py",)), error)
    assert said in posted and "--" not in posted and "_API_KEY" not in posted


def test_a_review_comment_is_about_its_file():
    assert parse_command("/evolve optimize for memory", "pkg/a.py") == OptimizeCommand(
        targets=("pkg/a.py",), aim="memory"
    )


@given(awkward)
def test_any_text_stays_text(text):
    tokens = MarkdownIt().parse(f"Said {format_prose(text)} and {format_code(text)}\n\n{format_block(text)}\n\nend")
    assert [token.type for token in tokens if not token.type.startswith("paragraph")] == ["inline", "fence", "inline"]
    assert {part.type for part in tokens[1].children} <= {"text", "code_inline"}
    outside = "".join(part.content for part in tokens[1].children if part.type == "text")
    assert not re.search(r"[@#<&`]|GH-1|www\.|:x:", outside)


def test_plain_sentences_stay_plain():
    said = format_prose("It passed 1,200 tests (95% of `a.py`), in @bob's time.")
    assert said == "It passed 1,200 tests (95% of `a.py`), in `@bob's` time."
    assert format_prose("On the tests' own inputs.") == "On the tests' own inputs."
