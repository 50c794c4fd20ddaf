import pytest

from evolve import toml_files
from evolve.errors import InvalidConfigError
from evolve.proposers.team.templates import Template

VARIABLES = """
[variables]
rounds = 3
share = 0.5
model = "small"
strict = false
goals = ["speed"]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *variables):
        (tmp_path / "plan.toml").write_text(text)
        return toml_files.read_toml(tmp_path / "plan.toml", variables)

    return read


def test_variables_are_filled_in_at_any_depth_and_keep_their_type_when_alone(read):
    text = 'say = "${rounds} rounds of ${goals}, ${strict}, $${HOME}"\n[[stages]]\nsizes = ["${rounds}", 1]\n'
    assert read(text + VARIABLES) == {"say": "3 rounds of speed, false, ${HOME}", "stages": [{"sizes": [3, 1]}]}


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("rounds", "7", 7),
        ("share", "1", 1.0),
        ("model", "12", "12"),
        ("model", "a=${rounds}", "a=${rounds}"),
        ("strict", "true", True),
        ("goals", "a, b", ["a", "b"]),
        ("goals", '["a,b"]', ["a,b"]),
    ],
)
def test_an_override_takes_the_type_of_the_default(read, name, written, value):
    found = read(f'it = "${{{name}}}"' + VARIABLES, f"{name}={written}")["it"]
    assert (found, type(found)) == (value, type(value))


def test_a_file_without_variables_is_left_alone(read):
    assert read('say = "${HOME} $${x}"') == {"say": "${HOME} $${x}"}


@pytest.mark.parametrize(
    ("text", "variables", "message"),
    [
        ('a = "${round}"' + VARIABLES, [], "plan.toml has no variable `round`. Did you mean `rounds`?"),
        (VARIABLES, ["zzz=1"], "It defines rounds, share, model, strict, goals."),
        ("a = 1", ["zzz=1"], "Define it under [variables]."),
        (VARIABLES, ["rounds"], "Write it as name=value."),
        (VARIABLES, ["rounds=2.5"], "Give a value like its default, 3."),
        (VARIABLES, ["goals=[oops"], "`goals` cannot be"),
        ("variables = 1", [], "should be a table"),
        ("a = ", [], "plan.toml is not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(read, text, variables, message):
    with pytest.raises(InvalidConfigError) as raised:
        read(text, *variables)
    assert message in str(raised.value)


def test_an_unknown_key_is_compared_with_those_of_its_own_table():
    class Role(toml_files.TomlTable):
        tools: tuple[str, ...] = ()

    class Team(toml_files.TomlTable):
        roles: dict[str, Role] | None = None

    with pytest.raises(InvalidConfigError, match=r"team: unknown key `roles.coder.tool`. Did you mean `tools`\?"):
        toml_files.validate(Team, {"roles": {"coder": {"tool": []}}}, "team")


def test_a_top_level_key_below_a_table_is_sent_above_it():
    values = {"roles": [{"name": "coder", "instructions": "Go", "gives": "code", "pattern": "sequential"}]}
    with pytest.raises(InvalidConfigError, match=r"^team: `pattern` has no meaning in `roles.1`.* the first table.$"):
        toml_files.validate(Template, values, "team")
