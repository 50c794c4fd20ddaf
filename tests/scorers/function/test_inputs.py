import json
import random
import subprocess
import sys
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest

from evolve.scorers.function.sandboxed.inputs.generate import _examples, respelt
from evolve.scorers.function.sandboxed.inputs.resize import Web, stretch_of
from evolve.scorers.function.sandboxed.inputs.strategies import Likeness
from evolve.scorers.function.sandboxed.messages import Baseline, FunctionTarget, ScoringRequest
from evolve.serialization import to_json

PEERS = """
import dataclasses, json, sys
from evolve.scorers.function.sandboxed import calls, gathering, order, packing, sides
from evolve.serialization import from_plain

def case(size, seconds):
    packed = packing.pack((([1] * size,), {"weights": [2] * size}), {}, "")
    return dataclasses.replace(calls.frozen(0, packed, "generated"), seconds=seconds)

original = sides.Side(from_plain(order.Order, json.load(open("order.json"))), original=True)
peers = gathering._peers(original, [case(*each) for each in json.loads(sys.argv[1])])
print(sorted({len(calls.thaw(each)[0][0]) for each, _ in peers if not each.raises}))
"""


def test_a_webs_names_all_refer_to_its_own_things():
    model = {"roads": {"paris": {"rome": 1, "nice": 5}, "rome": {"nice": 2}}, "start": "paris"}
    calls = [Web(5, random.Random(seed)).call(model) for seed in range(20)]
    for call in calls:
        towns = call["roads"].keys()
        assert len(towns) == 5 and call["start"] in towns and all(out.keys() <= towns for out in call["roads"].values())
    assert {len(out) for call in calls for out in call["roads"].values()} >= {0, 1, 2, 3}


def test_a_web_leaves_a_record_its_fields():
    call = Web(4, random.Random(0)).call({"rows": [{"name": "Ann", "age": 3}]})
    assert {tuple(row) for row in call["rows"]} == {("name", "age")}


def test_a_word_is_respelt_everywhere_at_once():
    calls = [respelt({"template": "<name>", "fields": {"name": 1}}, random.Random(seed)) for seed in range(20)]
    assert any(not key.isalnum() and call["template"] == f"<{key}>" for call in calls for key in call["fields"])


def test_a_word_is_respelt_so_that_two_paths_nearly_match():
    model = {"file": PurePosixPath("src/a.py"), "folder": PurePosixPath("src")}
    calls = [respelt(model, random.Random(seed)) for seed in range(50)]
    assert any(
        str(call["file"]).startswith(str(call["folder"])) and not call["file"].is_relative_to(call["folder"])
        for call in calls
    )


def test_a_call_that_holds_itself_is_not_respelt():
    ring = ["word"]
    ring.append(ring)
    assert respelt({"ring": ring}, random.Random(0))["ring"] is ring


def test_only_a_long_collection_is_shortened():
    assert stretch_of(dict.fromkeys(range(20)), 0.1, 1) == dict.fromkeys(range(2, 20))
    assert stretch_of(np.arange(20), 0, 0.9).tolist() == list(range(18))
    assert [stretch_of(each, 0, 0.9) for each in (100, "short", None)] == [100, "short", None]


@pytest.mark.parametrize(
    ("known", "sizes"),
    [
        ([(9000, 0.2), (200, 0.004), (3, 0.0001), (2, 0.0001)], [180, 190]),
        ([(200, 0.004), (199, 0.004), (198, 0.003)], []),
    ],
)
def test_a_lone_heavy_input_gets_peers_for_the_holdout(tmp_path, known, sizes):
    code = "def f(items, weights):\n    return sum(a * b for a, b in zip(items, weights, strict=True))\n"
    (tmp_path / "dot.py").write_text(code)
    order = ScoringRequest(
        step="gather",
        subjects=(FunctionTarget(path="dot.py", name="f"),),
        originals={"dot.py": code},
        baseline=Baseline(modules={"dot.py": "dot"}, import_paths=(".",)),
    )
    (tmp_path / "order.json").write_text(to_json(order))
    printed = subprocess.check_output([sys.executable, "-B", "-c", PEERS, json.dumps(known)], cwd=tmp_path)
    assert json.loads(printed) == sizes


@pytest.mark.parametrize("empty", [[], (), set(), {}, iter([]), np.array([]), pd.DataFrame({"a": []})])
def test_an_empty_collection_among_the_examples_does_not_stop_generation(monkeypatch, empty):
    monkeypatch.setattr("hypothesis.strategies.register_type_strategy", lambda *_: None)  # It would outlast the test.
    likeness = Likeness((), with_nan=False)
    beside = _examples(likeness.like([empty, "word"]), 40, 0)
    within = _examples(likeness.like([{"count": 1, "rest": empty}]), 40, 0)
    assert len({each for each in beside if type(each) is str}) > 5
    assert len({each["count"] for each in within}) > 5
