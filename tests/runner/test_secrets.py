import json
import re
import stat
from contextlib import closing

import pytest
from people import script
from scripted import answer, edit, fenced, prompt_of

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, read_saved_settings
from evolve.database.sqlite import SQLiteStorage
from evolve.errors import ExecutionError
from evolve.executor.remote.archive import pack_project, unpack_project
from evolve.masking import Mask
from evolve.runner.builders.masks import drafts_mask, find_secret_flags, keys_mask, prompts_mask, select_stored_flags
from evolve.runner.history import History
from evolve.runner.tasks.policy import Operator
from evolve.source.credentials import Credentials

FIRST, SECOND = "Zq7hW2kLp9Xv4TnB8mRc", "tr0ub4dor&3"
READS = "@evolve()\ndef answer():\n    return len(open('token.json').read())"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("form", ["blocks", "whole"])
def test_a_model_moves_credentials_that_it_never_sees(user, model, form):
    body = "@evolve(goal='Up')\ndef answer():\n    api_key = '{}'\n    password = '{}'\n    return 1"
    user.write(script(body.format(FIRST, SECOND), "answer()"))
    line = "    return len(['{1}', '{0}'][1])"

    def reply(_, request):
        masks = re.findall(r"= '(\[hidden#\w+\])'", prompt_of(request))
        old = "    api_key = '{}'\n    password = '{}'\n    return 1".format(*masks)
        new = line.format(*masks)
        return edit(old, new) if form == "blocks" else fenced(f"def answer():\n{new}")

    model.script(reply)
    assert user.run(apply=True).best.metrics == {"fitness": len(FIRST)}
    assert line.format(FIRST, SECOND) in user.read()
    assert FIRST not in model.prompts[0] and SECOND not in model.prompts[0]


@pytest.mark.parametrize(
    "body", [READS, READS.replace("open('token.json').read()", "__import__('glob').glob('t*')[0]")]
)
def test_an_original_that_needs_a_secret_file_is_told_the_setting(user, body):
    user.write("{}", "token.json")
    user.write(script(body, "answer()"))
    with pytest.raises(ExecutionError, match=r"token\.json.*`read_paths`"):
        user.run(0)


def test_a_granted_file_is_read_and_an_error_does_not_quote_it_to_the_model(user, model):
    user.write(json.dumps({"anything": FIRST, "password": SECOND}), "token.json")
    user.write(script(READS, "answer()"))
    model.script(answer("int(' '.join(__import__('json').load(open('token.json')).values()))"), answer(0))
    user.run(2, read_paths=["token.json"], concurrency=1)
    assert re.search(r"invalid literal.*'\[hidden#\w+\] \[hidden#\w+\]'", model.prompts[1])
    assert FIRST not in model.prompts[1] and SECOND not in model.prompts[1]


def test_only_a_granted_secret_is_sent_to_a_cluster(user, tmp_path):
    for path in ("token.json", "kaggle.json", ".aws/credentials", ".aws/other"):
        user.write("{}", path)
    snapshot = user.load(read_paths=["token.json", ".aws/credentials", "."])[1].snapshot
    unpack_project(pack_project(snapshot), tmp_path / "far")
    assert {file.name for file in (tmp_path / "far").rglob("*")} == {"main.py", "token.json", ".aws", "credentials"}


def test_a_task_cannot_grant_itself_a_secret_file(user):
    operator = Operator(saved=read_saved_settings(user.folder), folder=user.folder)
    assert operator.settings_for([Layer("the task", user.folder, {"read_paths": ["token.json"]})]).read_paths == []


OPTIONS = {"max_tokens": 5, "extra_headers": {"X-Api-Key": "short", "Authorization": f"Bearer {FIRST}"}}


@pytest.mark.parametrize(
    "key, given, kept",
    [
        ("model_options", json.dumps(OPTIONS), {"max_tokens": 5}),
        ("model_options", OPTIONS, {"max_tokens": 5}),
        ("models", [json.dumps({"model_options": OPTIONS})], [{"model_options": {"max_tokens": 5}}]),
        ("api_base", f"http://localhost/{FIRST}/v1", None),
    ],
)
def test_stored_flags_hold_no_header_and_no_key(tmp_path, key, given, kept):
    flags = [Layer("the flags", tmp_path, {key: given, "seed": 1})]
    assert select_stored_flags(flags, "auto", Mask()).get(key) == kept and find_secret_flags(flags, Mask()) == [key]


@pytest.mark.parametrize("mask", [keys_mask, lambda config: prompts_mask(drafts_mask(config), Credentials())])
def test_prompts_outside_a_run_are_masked_too(user, mask):
    options = {"default_headers": {"X-Mine": FIRST, "Accept": "application/json"}}
    masked = mask(EvolveConfig(model_options=options))(f"{FIRST} application/json password='{SECOND}'")
    assert re.fullmatch(r"\[hidden\] application/json password='\[hidden#\w+\]'", masked)


def test_a_header_in_a_keyword_is_not_stored_and_the_folder_is_private(user):
    user.write(
        script(f"@evolve(model_options={{'extra_headers': {{'X-Mine': '{FIRST}'}}}})\ndef f():\n    pass", "f() or 0")
    )
    user.run(0)
    state = user.folder / ".evolve"
    assert not [file for file in state.rglob("*") if file.is_file() and FIRST.encode() in file.read_bytes()]
    assert (mode(state), mode(state / "evolve.db")) == (0o700, 0o600)
    state.chmod(0o555)
    with closing(History(folder=user.folder)) as history:
        assert len(history.runs()) == 1 and mode(state) == 0o500
    state.chmod(0o700)


def test_a_database_elsewhere_is_private_whether_new_or_old(tmp_path):
    with closing(SQLiteStorage(tmp_path / "runs.db")) as storage:
        storage.append("a", "{}")
        assert {mode(file) for file in tmp_path.glob("runs.db*")} == {0o600}
    (tmp_path / "runs.db").chmod(0o644)
    with closing(SQLiteStorage(tmp_path / "runs.db")):
        assert {mode(file) for file in tmp_path.glob("runs.db*")} == {0o600}
