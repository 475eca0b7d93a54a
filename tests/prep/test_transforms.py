"""--transform."""

import itertools
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardloader import ConfigError, DataError, prepare
from shardloader.cli import main


def test_a_json_record_arrives_as_written_and_the_flags_apply_to_the_result(rows_of):
    lines = '{"turns": [{"v": "a"}, {"v": "b"}], "m": {"n": 1}}\n{"turns": 5}\n'

    def join(record):
        if "m" not in record:
            return None
        return {
            "text": "".join(turn["v"] for turn in record["turns"]),
            "m": record["m"],
            "x": 0,
        }

    options = {"tokenize": "text", "tokenizer": "bytes", "fields": "m"}
    assert rows_of("a.jsonl", lines, transform=join, **options) == {"text": [[97, 98]], "m.n": [1]}


def test_csv_cells_arrive_with_the_types_of_the_whole_file(rows_of, small_chunks):
    seen = []
    table = "zip;n;x\n" + "12;1;NA\n" * 100 + "007;2;1,5\n"
    rows_of("a.csv", table, transform=lambda record: seen.append(record) or {"n": 0})
    assert (seen[0], seen[-1]) == (
        {"zip": "12", "n": 1, "x": None},
        {"zip": "007", "n": 2, "x": 1.5},
    )


def test_csv_classes_arrive_as_numbers_only_if_all_of_them_are(rows_of):
    seen = []
    table = "a,b\n1,1\n2,2\n3,other\n"
    rows_of("a.csv", table, classes="a,b", transform=lambda r: seen.append(r) or r)
    assert seen[0] == {"a": 1, "b": "1"}


def test_it_is_called_once_for_each_record_in_order(write, tmp_path, stored, small_chunks):
    calls = itertools.count()

    def late(record):
        number = next(calls)
        return {"text": record["text"], "call": number} if number >= 300 else None

    source = write("a.txt", "".join(f"{n}\n" for n in range(500)))
    corpus = prepare(source, tmp_path / "out", transform=late, workers=3)
    assert stored(corpus) == {"text": list(map(str, range(300, 500))), "call": [*range(300, 500)]}
    assert (corpus.rows, corpus.dropped) == (200, 300)


def test_fields_that_pass_through_keep_their_types(tmp_path, stored):
    pq.write_table(
        pa.table(
            {
                "x": pa.array([0.1, np.nan], pa.float32()),
                "ids": pa.array([[1], [2, 3]], pa.list_(pa.uint16())),
                "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
                "meta": [{"a": b"\xff"}, {"a": b""}],
            }
        ),
        tmp_path / "a.parquet",
    )
    np.savez(tmp_path / "a.npz", image=np.ones((2, 3, 4), np.uint8), y=np.arange(2, dtype=np.int16))
    for name in ("a.parquet", "a.npz"):
        plain = prepare(tmp_path / name, tmp_path / f"plain-{name}")
        same = prepare(tmp_path / name, tmp_path / f"same-{name}", transform=dict)
        assert list(same.fields.items()) == list(plain.fields.items())
        assert repr(stored(same)) == repr(stored(plain))


def test_new_arrays_are_ragged_and_new_values_are_not_rounded(tmp_path, stored):
    np.savez(tmp_path / "a.npz", n=np.array([1, 2], np.int8), x=np.zeros(2, np.float32))

    def grow(record):
        return {"n": record["n"] * 100, "x": 0.1, "frames": np.ones((record["n"], 3), np.float32)}

    corpus = prepare(tmp_path / "a.npz", tmp_path / "out", transform=grow)
    assert corpus.fields["frames"] == "float32[*, 3]"
    assert (stored(corpus)["n"], stored(corpus)["x"]) == ([100, 200], [0.1, 0.1])


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (lambda r: r["nope"], r"line 300: the transform raised KeyError: 'nope' \(.*\.py, line"),
        (lambda r: "text", "line 300: the transform returned 'text'"),
        (lambda r: {"other": 1}, "field 'n': the value is missing"),
        (lambda r: {"n": None}, "line 300: field 'n': the value is missing"),
        (lambda r: {"n": object()}, "line 300: field 'n' is <object"),
    ],
)
def test_a_mistake_is_an_error_with_the_line_of_the_input(rows_of, small_chunks, last, cause):
    def transform(record):
        number = int(record["text"])
        return last(record) if number == 300 else {"n": number} if number % 2 else None

    with pytest.raises(DataError, match=cause):
        rows_of("a.txt", "".join(f"{n}\n" for n in range(1, 301)), transform=transform)


def test_a_function_that_returns_nothing_is_told_so(rows_of):
    with pytest.raises(DataError, match="returned None for every record"):
        rows_of("a.txt", "a\n", transform=lambda record: None)


@pytest.mark.parametrize("name", ["shouting:shout", "./shouting.py:shout"])
def test_the_command_finds_it_by_name_and_like_does_not_run_it(
    write, tmp_path, stored, monkeypatch, capsys, name
):
    write(
        "shouting.py", "shout = lambda r: {'text': r['text'].upper()} if r['text'] > 'a' else None"
    )
    write("a.txt", "a\nb\n")
    monkeypatch.chdir(tmp_path)
    assert main(["prep", "a.txt", "--out", "train", "--transform", name]) == 0
    del sys.modules["shouting"]
    assert stored("train") == {"text": ["B"]}
    assert "dropped as empty or by a transform: 1 record" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"--transform, or pass --no-transform \(transform=False"):
        prepare("a.txt", "test", like="train")
    assert main(["prep", "a.txt", "--out", "test", "--like", "train", "--no-transform"]) == 0
    assert stored("test") == {"text": ["a", "b"]}
    assert "shouting" not in sys.modules


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("json", "takes module:function"),
        (5, "takes module:function"),
        ("json:nope", "cannot be imported"),
        ("math:pi", "not a function"),
    ],
)
def test_a_name_that_is_no_function_says_why(rows_of, name, cause):
    with pytest.raises(ConfigError, match=cause):
        rows_of("a.txt", "a\n", transform=name)


def test_a_transform_may_reuse_the_arrays_and_lists_that_it_returns(rows_of):
    buffer, seen = np.zeros(2, np.int64), []

    def reusing(record):
        buffer[:] = record["k"]
        seen.append(record["k"])
        return {"x": buffer, "seen": seen}

    rows = rows_of("a.csv", "k\n0\n1\n", transform=reusing)
    assert rows == {"x": [[0, 0], [1, 1]], "seen": [[0], [0, 1]]}
