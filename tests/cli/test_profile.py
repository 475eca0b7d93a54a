import json
import sys
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl
from shardloader.cli import main

MODULE = """
import time
import shardloader as sl
from shardloader import pipes

def parse(item):
    time.sleep(0.05)
    return item

def slow():
    return pipes.iterable(range(6)).map(parse)

def endless():
    return pipes.iterable(range(6)).repeat()

def sized(batch_size):
    return sl.load("shards", batch_size, workers=0)

def loader():
    return sized(10)

def wrong():
    return [1, 2]
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("profiled.py").write_text(MODULE)
    np.save("dense.npy", np.zeros((10, 3)))
    with sl.ShardWriter("shards", shard_rows=20) as writer:
        for row in range(40):
            writer.write({"ids": [1] * (3 + row % 2 * 5), "tags": [1] * 4, "label": row})
    yield
    sys.modules.pop("profiled", None)


@pytest.fixture
def run(capsys):
    def run(line):
        status = main(["profile", *line.split()])
        return status, *capsys.readouterr()

    return run


def test_shards_give_a_table_a_page_and_a_trace(run):
    status, out, err = run("shards --batch-size 4 --html p.html --trace t.json")
    assert (status, err) == (0, "")
    assert out.startswith("10 steps in ")
    assert "Bottleneck: iter.Loader" in out
    assert "bucket keys 3, 8" in Path("p.html").read_text("utf-8")
    assert "batch worker" in str(json.loads(Path("t.json").read_text()))


@pytest.mark.parametrize(
    ("line", "steps", "shown"),
    [
        ("dense.npy --batch-size 4 --workers 0", 3, "Rows(4)"),
        ("shards --batch-size 8 --buckets 0 --no-shuffle --workers 0", 5, "shuffle=False"),
        ("shards --batch-size 8 --by tags --workers 0,0", 5, "tags"),
        ("shards --batch-size 8 --fields label --workers 0 --steps 2", 2, "Rows(8)"),
        ("profiled:slow", 6, "Bottleneck: iter.Mapper(parse)"),
        ("profiled:slow --batch-size 4", 2, "iter.Batcher(4"),
        ("profiled:sized --batch-size 5", 8, "Rows(5)"),
        ("profiled:loader", 4, "Rows(10)"),
        ("profiled:endless --steps 4 --step-ms 100", 4, "Bottleneck: training loop"),
    ],
)
def test_sources_and_flags(run, line, steps, shown):
    status, out, _ = run(line)
    assert (status, out.startswith(f"{steps} steps in "), shown in out) == (0, True, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere", "nowhere"),
        ("nowhere:make", "there is no module nowhere"),
        ("profiled:absent", "has no absent"),
        ("profiled:wrong", "must give a pipe or a loader, not list"),
        ("profiled:sized", "batch_size"),
        ("profiled:loader --batch-size 2", "must take `batch_size`"),
        ("profiled:slow --workers 0", "--workers is for shards"),
        ("shards --batch-size 0", "batch size"),
        ("shards --steps 0", "steps"),
        ("shards --step-ms nan", "--step-ms"),
        ("shards --by nope", "nope"),
        ("shards --workers many", "two numbers"),
        ("shards --html missing/p.html", "a folder that exists"),
        ("shards --html same --trace same", "the same file"),
        ("dense.npy --html dense.npy", "would overwrite the source"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    status, out, err = run(line)
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert message in err
