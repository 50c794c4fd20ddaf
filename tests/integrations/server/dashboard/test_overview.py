import base64

from people import script

from evolve.database import Program, ProgramDatabase
from evolve.database.overview import OVERVIEW, OverviewBuilder
from evolve.database.programs import ProgramIndex
from evolve.events import Evaluated, Proposed, Reranked
from evolve.executor import Evaluation
from evolve.integrations.server.dashboard.program_view import highlight_code
from evolve.runner.history import History
from evolve.serialization import to_json


def test_the_overview_of_a_long_run_is_small_and_has_both_ends_of_the_line():
    events = []
    for n in range(6000):
        events.append(Proposed(program=Program(id=f"r.{n}", parents=(f"r.{max(0, n - 2)}",) * bool(n))))
        failure = Evaluation(error=f"Traceback:\n  line\nKeyError: {n}\nA hint.")
        evaluation = failure if n % 2 else Evaluation(metrics={"fitness": n})
        events.append(Evaluated(program=f"r.{n}", context="search", seed=0, evaluation=evaluation))
    overview = OverviewBuilder.of(events).overview(5998)
    assert len(to_json(overview)) < 100_000
    assert (overview.line[0], overview.line[-1], overview.curve[0].score, overview.curve[-1].score) == (
        0,
        5998,
        0,
        5998,
    )
    assert [(each.cause, each.count) for each in overview.failures] == [("KeyError: …", 3000)]
    assert (overview.kinds["mutation"].new_bests, overview.kinds["mutation"].gain) == (2999, 5998)


def test_a_run_without_a_stored_overview_gets_the_same_from_its_log(user):
    user.run(20)
    run = History().run()
    stored = run.overview()
    run.log.storage.delete(run.log.run, OVERVIEW)
    assert run.overview() == stored and len(stored["tree"]["programs"]) == 21
    assert list(run.read_index()) == run.database.programs()


def test_a_catalogue_follows_a_live_log():
    database = ProgramDatabase()
    catalogue = ProgramIndex(database.storage, database.run)
    database.add(Program(id="r.0", idea='"program": "r.9"'))
    assert catalogue.refresh().get("r.0").status == "pending"
    database.record(Reranked(program="r.0", metrics={}))
    database.record(Evaluated(program="r.0", context="search", seed=0, evaluation=Evaluation(output="Said")))
    assert catalogue.refresh().evaluations("r.0")[0].evaluation.output == "Said" and len(catalogue) == 1


def test_pictures_are_kept_apart_from_notes_and_within_limits(user, model):
    body = """
        import pathlib
        from matplotlib.figure import Figure

        @evolve
        def answer():
            return 1

        def pictures():
            pathlib.Path("a.gif").write_bytes(b"GIF89a")
            return {"plot": Figure((1, 1)), "file": pathlib.Path("a.gif"), "huge": b"GIF8" * 100_000, "text": "<b>"}
    """
    user.write(script(body, '{"fitness": answer(), **pictures()}'))
    result = user.run()
    catalogue = History().run().read_index()
    images = catalogue.images(result.best.id)
    assert images["file"] == "data:image/gif;base64," + base64.b64encode(b"GIF89a").decode()
    assert images["plot"].startswith("data:image/png") and "base64" not in model.prompts[0]
    assert catalogue.get(result.best.id).notes == {"huge": "(a picture past the limit of 256 KiB)", "text": "<b>"}


def test_highlighting_keeps_every_character():
    for path, text in [("a.py", '\n\tdef f():\n  """x\n\n y"""  # é\n'), ("a.c", "int x = 1;"), ("unknown", "a\n\n")]:
        lines = ["".join(piece for _, piece in line) for line in highlight_code(path, text)]
        assert lines == text.removesuffix("\n").split("\n")
