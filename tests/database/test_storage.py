import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from evolve.database import Program, ProgramDatabase
from evolve.database.location import open_storage
from evolve.errors import DatabaseError
from evolve.testing import StorageContract


@pytest.fixture(params=["memory", "sqlite"])
def storage(request, tmp_path):
    with closing(open_storage("memory" if request.param == "memory" else str(tmp_path / "a" / "b.db"))) as opened:
        yield opened


class TestStorage(StorageContract):
    pass


def test_a_score_that_is_not_a_number_is_stored_but_never_best(storage):
    database = ProgramDatabase(storage)
    database.add(Program(id="a", status="ok", metrics={"fitness": math.nan}))
    assert database.best() is None and math.isnan(database.get("a").metrics["fitness"])


def test_many_writers_can_share_one_new_file(tmp_path):
    def write(run):
        with closing(open_storage(str(tmp_path / "shared.db"))) as storage:
            return [storage.append(run, "x") for _ in range(50)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write, "abcdef")) == [list(range(50))] * 6


@pytest.mark.parametrize(
    "statement, said", [("PRAGMA user_version = 99", "newer"), ("PRAGMA application_id = 1", "another")]
)
def test_a_file_that_is_not_for_this_release_is_refused(tmp_path, statement, said):
    open_storage(str(tmp_path / "x.db")).close()
    with closing(sqlite3.connect(tmp_path / "x.db")) as connection:
        connection.execute(statement)
    with pytest.raises(DatabaseError, match=said):
        open_storage(str(tmp_path / "x.db"))


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "x.db").write_text("my notes " * 100)
    with pytest.raises(DatabaseError, match="not a database"):
        open_storage(str(tmp_path / "x.db"))
    assert (tmp_path / "x.db").read_text() == "my notes " * 100
