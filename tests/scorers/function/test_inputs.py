import json
import random
import subprocess
import sys
from pathlib import PurePosixPath
from types import SimpleNamespace
from xml.etree.ElementTree import fromstring

import numpy as np
import pandas as pd
import pytest

from evolve.scorers.function.sandboxed.inputs.generate import draw_examples, respell_word
from evolve.scorers.function.sandboxed.inputs.objects import Excerpter, change_one_value, mutate_part, rebuild_changed
from evolve.scorers.function.sandboxed.inputs.resize import GraphResizer, Resizer, slice_by_share
from evolve.scorers.function.sandboxed.inputs.shapes import find_missing_field
from evolve.scorers.function.sandboxed.inputs.strategies import StrategyBuilder
from evolve.scorers.function.sandboxed.messages import Baseline, FunctionTarget, ScoringRequest
from evolve.serialization import to_json

PEERS = """
import dataclasses, json, sys
from evolve.scorers.function.sandboxed import calls, messages, packing, processes
from evolve.scorers.function.sandboxed.inputs.select import generate_heavy_cases
from evolve.serialization import from_plain

def case(size, seconds):
    packed = packing.pack((([1] * size,), {"weights": [2] * size}), {}, "")
    return dataclasses.replace(calls.make_case(0, packed, "generated"), seconds=seconds)

original = processes.CodeProcess(from_plain(messages.ScoringRequest, json.load(open("request.json"))), original=True)
peers = generate_heavy_cases(original, [case(*each) for each in json.loads(sys.argv[1])])
print(sorted({len(calls.unpack_call(each)[0][0]) for each, _ in peers if not each.raises}))
"""


def test_a_generated_graph_refers_only_to_its_own_nodes():
    model = {"roads": {"paris": {"rome": 1, "nice": 5}, "rome": {"nice": 2}}, "start": "paris"}
    calls = [GraphResizer(5, random.Random(seed)).resize_call(model) for seed in range(20)]
    for call in calls:
        towns = call["roads"].keys()
        assert len(towns) == 5 and call["start"] in towns and all(out.keys() <= towns for out in call["roads"].values())
    assert {len(out) for call in calls for out in call["roads"].values()} >= {0, 1, 2, 3}


def test_a_generated_graph_leaves_a_record_its_fields():
    call = GraphResizer(4, random.Random(0)).resize_call({"rows": [{"name": "Ann", "age": 3}]})
    assert {tuple(row) for row in call["rows"]} == {("name", "age")}


def test_a_word_is_respelt_everywhere_at_once():
    calls = [respell_word({"template": "<name>", "fields": {"name": 1}}, random.Random(seed)) for seed in range(20)]
    assert any(not key.isalnum() and call["template"] == f"<{key}>" for call in calls for key in call["fields"])


def test_a_word_is_respelt_so_that_two_paths_nearly_match():
    model = {"file": PurePosixPath("src/a.py"), "folder": PurePosixPath("src")}
    calls = [respell_word(model, random.Random(seed)) for seed in range(50)]
    assert any(
        str(call["file"]).startswith(str(call["folder"])) and not call["file"].is_relative_to(call["folder"])
        for call in calls
    )


def test_a_call_that_holds_itself_is_not_respelt():
    ring = ["word"]
    ring.append(ring)
    assert respell_word({"ring": ring}, random.Random(0))["ring"] is ring


def test_only_a_long_collection_is_shortened():
    assert slice_by_share(dict.fromkeys(range(20)), 0.1, 1) == dict.fromkeys(range(2, 20))
    assert slice_by_share(np.arange(20), 0, 0.9).tolist() == list(range(18))
    assert [slice_by_share(each, 0, 0.9) for each in (100, "short", None)] == [100, "short", None]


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
    request = ScoringRequest(
        step="gather",
        targets=(FunctionTarget(path="dot.py", name="f"),),
        originals={"dot.py": code},
        baseline=Baseline(modules={"dot.py": "dot"}, import_paths=(".",)),
    )
    (tmp_path / "request.json").write_text(to_json(request))
    printed = subprocess.check_output([sys.executable, "-B", "-c", PEERS, json.dumps(known)], cwd=tmp_path)
    assert json.loads(printed) == sizes


@pytest.mark.parametrize("empty", [[], (), set(), {}, iter([]), np.array([]), pd.DataFrame({"a": []})])
def test_an_empty_collection_among_the_examples_does_not_stop_generation(monkeypatch, empty):
    monkeypatch.setattr("hypothesis.strategies.register_type_strategy", lambda *_: None)  # It would outlast the test.
    builder = StrategyBuilder((), with_nan=False)
    beside = draw_examples(builder.from_examples([empty, "word"]), 40, 0)
    within = draw_examples(builder.from_examples([{"count": 1, "rest": empty}]), 40, 0)
    assert len({each for each in beside if type(each) is str}) > 5
    assert len({each["count"] for each in within}) > 5


class Tally:
    def __init__(self):
        self._counts, self._order = {}, []

    def add(self, word):
        self._counts[word] = self._counts.get(word, 0) + 1
        self._order.append(word)


def test_a_flat_tree_gives_deeper_ones():
    made = [Resizer(6, random.Random(seed)).resize_call({"root": fromstring("<a><b/><c/></a>")}) for seed in range(9)]
    assert any(len(child) for call in made for child in call["root"])


def test_an_object_grows_by_its_own_method_and_so_keeps_its_invariants():
    (tally := Tally()).add("fig")
    made = [Resizer(6, random.Random(seed)).resize_call({"self": tally})["self"] for seed in range(9)]
    assert all(sum(each._counts.values()) == len(each._order) for each in made)
    assert any(len(each._counts) > 2 for each in made)


def test_an_excerpt_keeps_the_rows_of_its_columns_together():
    call = {"frame": pd.DataFrame({"n": range(500)}), "names": [str(n) for n in range(500)]}
    cut = Excerpter(5, random.Random(1)).cut_call(call)
    assert len(cut["frame"]) == 5 and list(map(str, cut["frame"]["n"])) == cut["names"]


def test_only_attributes_that_the_code_names_are_changed_and_a_length_stays_true():
    reader, rng = SimpleNamespace(text="abcdef", size=6, at=1, mode="r"), random.Random(0)
    for _ in range(20):
        mutate_part([reader], {"text", "size"}, rng)
    assert reader.text != "abcdef" and (len(reader.text), reader.size, reader.at, reader.mode) == (6, 6, 1, "r")


def test_a_real_call_is_changed_in_one_place_at_any_depth():
    call = {"rows": [{"size": 1, "parts": (2, 3)}], "limit": 4}
    made = [change_one_value(call, random.Random(seed)) for seed in range(40)]
    values = [(each["rows"][0]["size"], *each["rows"][0]["parts"], each["limit"]) for each in made]
    changed = {tuple(at for at, value in enumerate(each, 1) if value != at) for each in values}
    assert changed - {()} == {(1,), (2,), (3,), (4,)}


def test_a_column_that_every_recorded_frame_has_is_a_field():
    recorded = [pd.DataFrame({"day": [1], "note": ["a"]}), pd.DataFrame({"day": [2]})]
    assert find_missing_field(pd.DataFrame(), recorded, {"day", "note"}) == "day"
    assert find_missing_field(recorded[1], recorded, {"day", "note"}) is None


class Ticker:
    def __init__(self, start):
        self.now = start

    def __call__(self):
        return self.now


def test_a_callable_object_is_varied_and_a_function_is_not():
    ticker, rng = Ticker(5), random.Random(0)
    assert len({rebuild_changed(ticker, rng)() for _ in range(20)}) > 3 and ticker() == 5
    assert rebuild_changed(fromstring, rng) is fromstring


def test_an_object_that_can_be_called_can_lack_a_field():
    class Measure(SimpleNamespace):
        def __call__(self):
            return self.external

    recorded = [Measure(external=False, size=1)]
    assert find_missing_field(Measure(size=1), recorded, {"external"}) == "external"
    assert find_missing_field(Measure(external=True), recorded, {"external"}) is None


def test_two_files_sometimes_differ_only_in_their_last_character():
    files = {"a.txt": b"report 1\nsome words\n", "b.txt": b"report 2\nother words\n"}
    pairs = [Resizer(30, random.Random(seed)).resize_files(files).values() for seed in range(30)]
    assert any(one != other and one.rstrip()[:-1] == other.rstrip()[:-1] for one, other in pairs)
