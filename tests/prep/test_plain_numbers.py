"""The first pass converts plain numbers, and a later cell may still change what they mean."""

import pytest

from shardloader.errors import DataError
from shardloader.prep.read import store

ROWS = 250  # more than the lines by which a table is recognised


@pytest.fixture(autouse=True)
def chunks_on_disk(small_chunks, monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BYTES", 3000)


@pytest.mark.parametrize(
    ("cell", "last", "expected"),
    [
        ("10", "007", ["10", "007"]),
        ("1.50", "+4420", ["1.50", "+4420"]),
        ("-0", "2.5", [-0.0, 2.5]),
        ("10", "2.5", [10.0, 2.5]),
        ("1.500", "1.300,25", [1500.0, 1300.25]),
    ],
)
def test_the_last_cell_decides_how_the_first_is_read(rows_of, cell, last, expected):
    found = rows_of("a.tsv", "v\tpadding\n" + f"{cell}\t1234567\n" * ROWS + f"{last}\t1\n")["v"]
    assert repr([found[0], found[-1]]) == repr(expected)


def test_an_error_in_a_stored_chunk_names_its_line(rows_of):
    with pytest.raises(DataError, match=f"line {ROWS + 2}: field 'v'.*300"):
        rows_of("a.csv", "v,n\n" + "1,1234567\n" * ROWS + "300,1\n", types={"v": "uint8"})


def test_an_input_that_grows_while_it_is_read_is_refused(rows_of, tmp_path):
    def append(record):
        with open(tmp_path / "a.jsonl", "a") as file:
            file.write("\n")
        return record

    with pytest.raises(DataError, match="the input changed"):
        rows_of("a.jsonl", '{"n": 1}\n', transform=append)
