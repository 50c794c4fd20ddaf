from pathlib import Path

import pytest
from people import KEY, SCRIPT

from evolve.config import SETTING_GROUPS, EvolveConfig
from evolve.config_sources import Layer, SavedSettings
from evolve.errors import InvalidConfigError
from evolve.ranking import Ranking
from evolve.runner.builders.proposer import choose_proposer


def test_each_place_overrides_the_one_before(user, monkeypatch):
    seeds = [user.load()[0].seed]
    user.write('{"seed": 1}', "evolve.json")
    seeds.append(user.load()[0].seed)
    user.write("EVOLVE_SEED=2", ".env")
    seeds.append(user.load()[0].seed)
    monkeypatch.setenv("EVOLVE_SEED", "3")
    seeds.append(user.load()[0].seed)
    user.write(SCRIPT.replace("@main_entrypoint", "@main_entrypoint(seed=4)"))
    seeds += [user.load()[0].seed, user.load(seed=5)[0].seed]
    assert seeds == [None, 1, 2, 3, 4, 5]


def layered(earlier, later):
    return EvolveConfig(SavedSettings((), {}), **earlier).with_layer(Layer("flags", Path.cwd(), later))


@pytest.mark.parametrize(
    "earlier, later, proposer",
    [
        ({"agent": "claude"}, {"team": "handoff_loop"}, "team"),
        ({"team": "handoff_loop"}, {"agent": "claude"}, "agent"),
        ({"proposer": "builtin"}, {"team": "handoff_loop"}, "team"),
        ({"agent": "claude"}, {"proposer": "auto"}, "auto"),
        ({"agent": "claude"}, {"agent": "none"}, "auto"),
        ({"agent": "claude", "proposer": "auto"}, {"seed": 1}, "agent"),
        ({}, {"agent": "claude", "team": "handoff_loop", "proposer": "team"}, "team"),
    ],
)
def test_the_latest_place_chooses_the_proposer(earlier, later, proposer):
    assert layered(earlier, later).proposer == proposer


def test_one_place_cannot_ask_for_both_an_agent_and_a_team():
    with pytest.raises(InvalidConfigError, match='--agent: "agent" and "team" are both set'):
        layered({"proposer": "agent"}, {"agent": "claude", "team": "handoff_loop"})


def test_a_model_that_is_named_over_the_builtin_proposer_is_said_to_be_idle(user):
    project, told = user.load()[1], []
    choose_proposer(layered({"model": "a/b"}, {"proposer": "builtin"}), project, Ranking(), [], told.append)
    assert not told
    choose_proposer(layered({"proposer": "builtin"}, {"model": "a/b"}), project, Ranking(), [], told.append)
    assert "The model is not asked" in told[0]


def test_the_settings_file_is_looked_for_within_the_repository_only(user):
    user.write(SCRIPT, "repo/bench/main.py")
    user.write('{"seed": 1}', "evolve.json")
    (user.folder / "repo" / ".git").mkdir()
    assert user.load("repo/bench/main.py")[0].seed is None
    user.write('{"seed": 2, "targets": ["data/x.txt"]}', "repo/evolve.json")
    user.write("x", "repo/data/x.txt")
    config, project = user.load("repo/bench/main.py")
    assert (config.seed, project.targets[1].id) == (2, "data/x.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_files_are_read_as_editors_and_shells_save_them(user, encoding):
    user.write("{\r\n// why\r\ninstructions: 'é', /* and */\r\n}".encode(encoding), "evolve.json")
    user.write(f'export EVOLVE_API_KEY="{KEY}" # mine\r\n'.encode(encoding), ".env")
    config = EvolveConfig()
    assert (config.instructions, config.api_key.get_secret_value()) == ("é", KEY)


@pytest.mark.parametrize(
    "name, text, value",
    [
        ("pass_env", "A, B", ["A", "B"]),
        ("pass_env", '["A"]', ["A"]),
        ("extra_packages", "numpy>=1,<3", ["numpy>=1,<3"]),
        ("gpus", "[0, 1]", ["0", "1"]),
        ("exclude", "[abc]", ["[abc]"]),
        ("temperature", "null", None),
        ("network", "yes", True),
        ("direction", "Minimize", "minimize"),
        ("model_options", '{"max_tokens": 9}', {"max_tokens": 9}),
        ("api_base", "http://localhost:1/v1/chat/completions", "http://localhost:1/v1"),
    ],
)
def test_a_variable_can_hold_any_kind_of_value(user, monkeypatch, name, text, value):
    monkeypatch.setenv(f"EVOLVE_{name.upper()}", text)
    assert getattr(EvolveConfig(), name) == value


@pytest.mark.parametrize(
    "content, said",
    [
        (
            '{\n"seed": 1,\n"temprature": 1}',
            'evolve.json line 3: unknown setting "temprature". Did you mean "temperature"?',
        ),
        ('{"iterations": true}', "should be a number"),
        ('{"timeout": NaN}', '"timeout" cannot be nan'),
        ('{"strategy": "fancy"}', "weighted, linear, random, best, tournament"),
        ('{"api_base": "localhost:8080"}', "http://"),
        ('{"iterations": 1, "default_iterations": 2}', "one setting"),
        ('{"seed": 1, "seed": 2}', "seed"),
        ('{"seed": 1\n"goal": "x"}', "line 2"),
        ('{"api_base": "http://[host]/v1"}', "api_base"),
        ('{"model_options": {"api_base": "http://localhost:1"}}', "belong in the settings"),
        ("[1]", "one object"),
        ("[" * 5000, "nested too deeply"),
        (" " * 300_000, "limit"),
        (b'{"goal": "\xe9"}', "UTF-8"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_settings_file_is_explained(user, content, said):
    user.write(content, "evolve.json")
    with pytest.raises(InvalidConfigError) as caught:
        EvolveConfig()
    assert said in str(caught.value) and "evolve.json" in str(caught.value)


def test_a_bad_variable_is_named_and_a_bad_key_is_not_shown(user, monkeypatch):
    monkeypatch.setenv("EVOLVE_API_KEY", f"Bearer {KEY}")
    with pytest.raises(InvalidConfigError, match="EVOLVE_API_KEY in the environment") as caught:
        EvolveConfig()
    assert KEY not in str(caught.value)


def test_the_example_file_is_valid(user):
    user.write((Path(__file__).parents[1] / "evolve.json.example").read_bytes(), "evolve.json")
    assert EvolveConfig().iterations > 0


def test_every_setting_is_in_exactly_one_group():
    assert sorted(name for group in SETTING_GROUPS.values() for name in group) == sorted(EvolveConfig.model_fields)
