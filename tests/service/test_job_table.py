import sqlite3
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardloader.errors import CheckpointError, ConfigError
from shardloader.service import ServiceError
from shardloader.service.actors import journal
from shardloader.service.actors.job_table import JobTable
from shardloader.service.actors.jobs import ServiceJob
from shardloader.service.actors.journal import Journal
from shardloader.service.messages import Piece, Plan


def job(sizes=(5, 7), name="shared", terms="these"):
    pieces = [Piece(window, 0, size, size) for window, size in enumerate(sizes)]
    return ServiceJob("id", name, 0, terms, Plan(pieces, divisible=True))


def elements(pieces):
    return [(piece.window, n) for piece in pieces for n in range(piece.first, piece.last)]


@given(
    st.lists(st.integers(1, 9), max_size=5),
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6)), max_size=12),
)
def test_each_element_is_delivered_once_however_readers_come_and_go(sizes, visits):
    table, delivered = JobTable(Journal(None)), []
    table.enlist(["worker"])
    for number, (most, wanted) in enumerate(visits):
        reader = f"reader {number}"
        table.join("key", job(sizes), reader)
        granted = table.claim(reader, {}, range(2), most).pieces
        assert table.claim(reader, {}, range(2), most).pieces == granted
        progress = {}
        if piece := granted.get(0):
            reached = min(piece.first + wanted, piece.last)
            delivered += elements([piece._replace(last=reached)])
            progress[0] = piece._replace(first=reached) if reached < piece.last else None
        table.leave(reader, progress)
    table.join("key", job(sizes), "last")
    delivered += elements(table.claim("last", {}, range(100), 100).pieces.values())
    assert sorted(delivered) == elements(job(sizes).plan.pieces)


def test_a_new_table_goes_on_from_the_journal(tmp_path):
    with closing(Journal(tmp_path / "state")) as kept:
        table = JobTable(kept)
        table.join("key", job(), "reader")
        before = table.claim("reader", {}, range(2), 3).pieces
    with closing(Journal(tmp_path / "state")) as kept:
        after = JobTable(kept).claim("reader", {}, range(1, 9), 3).pieces
    assert after[1] == before[1]
    assert elements({**before, **after}.values()) == elements(job().plan.pieces)


def test_a_silent_reader_is_found_and_its_private_job_forgotten():
    table = JobTable(Journal(None))
    table.join("a", job(name=None), "a")
    time.sleep(0.001)  # so that the clock has moved
    between = time.monotonic()
    table.join("b", job(name=None), "b")
    assert table.silent(since=between) == ["a"]
    table.leave("a", {})
    assert len(table.status()["jobs"]) == 1
    with pytest.raises(ServiceError, match="reader_timeout"):
        table.claim("a", {}, range(1), 1)


def test_one_name_cannot_stand_for_two_datasets():
    table = JobTable(Journal(None))
    table.join("key", job(), "a")
    with pytest.raises(ConfigError, match="reads these, not those"):
        table.join("key", job(terms="those"), "b")


def test_a_journal_that_is_newer_damaged_or_in_use_is_refused(tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute(f"PRAGMA user_version = {journal.VERSION + 1}")
    with pytest.raises(CheckpointError, match=f"version {journal.VERSION + 1}, newer"):
        Journal(tmp_path / "newer")
    (tmp_path / "damaged").write_text("not SQLite" * 100)
    with pytest.raises(CheckpointError, match="damaged: file is not a database"):
        Journal(tmp_path / "damaged")
    monkeypatch.setattr(journal, "_LOCK_SECONDS", 0)
    with closing(Journal(tmp_path / "used")), pytest.raises(CheckpointError, match="another serv"):
        Journal(tmp_path / "used")
