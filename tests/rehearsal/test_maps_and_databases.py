"""Files that code changes past Python's own calls: through a memory map, or through SQLite."""

import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from support.witness import Witness

import gradviz

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there can a map's file be found")


@on_linux
@pytest.mark.parametrize("length", [10, 2**21])
def test_a_write_to_an_open_map_never_reaches_its_file(length, folder, step):
    np.save("features.npy", np.ones(length))
    rows, seen = np.asarray(np.load("features.npy", mmap_mode="r+"))[4:], Witness()

    def train():
        rows[1] = 5
        torch.from_numpy(rows)[2] = 6
        step(seen((rows[:3].tolist(), np.load("features.npy").max())))

    report = gradviz.check(train)
    assert seen == [([1, 5, 6], 1)]
    assert report.unchecked == ["Changes to files were held back: `features.npy`."]
    assert rows.max() == 1
    rows[0] = 7
    assert np.load("features.npy")[3:7].tolist() == [1, 7, 1, 1]


@on_linux
def test_a_map_far_into_a_file_larger_than_the_memory_is_read_as_it_is(folder, step):
    with open("tokens.bin", "wb") as file:
        file.seek(100_000)
        file.write(b"\x09")
        file.truncate(2**38)
    tokens, seen = np.memmap("tokens.bin", offset=100_000), Witness()
    assert gradviz.check(lambda: step(seen(int(tokens[0])))).unchecked == []
    assert seen == [9]


@pytest.fixture
def runs(folder):
    """Makes a database with one row, and gives a function that reads it."""
    with closing(sqlite3.connect("runs.db")) as database:
        database.executescript("create table runs (loss); insert into runs values (1)")

    def read():
        with closing(sqlite3.connect("runs.db")) as database:
            return [loss for (loss,) in database.execute("select * from runs")]

    return read


@pytest.mark.parametrize("isolation_level", ["DEFERRED", None])
@pytest.mark.parametrize("is_open_before", [True, False])
def test_what_the_code_writes_to_a_database_is_rolled_back(is_open_before, isolation_level, runs, step):
    old = sqlite3.connect("runs.db", isolation_level=isolation_level).cursor() if is_open_before else None
    seen = Witness()

    def train():
        database = old.connection if old else sqlite3.connect("runs.db", isolation_level=isolation_level)
        database.execute("pragma journal_mode = wal")
        with database:
            database.execute("delete from runs")
        database.executescript("begin; drop table runs; create table runs (a); insert into runs values (2); commit")
        database.execute("commit")
        step(seen(database.execute("select * from runs").fetchall()), seen(database))

    report = gradviz.check(train)
    assert report.ok
    assert report.unchecked[0] == "Changes to files were held back: `runs.db`."
    rows, database = seen
    assert (rows, runs()) == ([(2,)], [1])
    with closing(database):
        for statement in ("begin", "delete from runs", "commit"):
            database.execute(statement)
    assert runs() == []


def test_the_run_stops_before_it_would_miss_what_it_wrote_to_a_database(runs, step):
    def train():
        for _ in range(2):
            step(runs())
            with closing(sqlite3.connect("runs.db")) as database, database:
                database.execute("insert into runs values (2)")

    report = gradviz.check(train)
    assert report.exception is None
    assert "would have opened `runs.db` again" in " ".join(report.unchecked)
    assert runs() == [1]


def test_rows_that_waited_for_a_commit_are_not_lost(runs, step):
    database = sqlite3.connect("runs.db")
    database.execute("insert into runs values (2)")
    report = gradviz.check(lambda: step(database.commit(), database.close()))
    assert runs() == [1, 2]
    assert "still there: `runs.db`" in " ".join(report.unchecked)
