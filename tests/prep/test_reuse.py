"""`prepare` in a training script: one call does the work, and the others share its result."""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardloader import ConfigError, DataError, prepare

OPTIONS = {"tokenize": "text:ids", "max_length": 2, "split": {"a": 0.5, "b": 0.5}}
RANK = """
import sys
from shardloader import prepare

def noted(record):
    print("worked")
    return record

print("ready", flush=True)
input()
print(prepare(sys.argv[1], sys.argv[2], transform=noted, overwrite=True).rows)
"""


@pytest.fixture
def source(write):
    return write("a.txt", "one two three\nfour\n")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_second_call_returns_the_same_result_and_writes_nothing(source, tmp_path):
    first = prepare(source, tmp_path / "out", **OPTIONS)
    before = stamps(first.folder)
    assert prepare(source, tmp_path / "out", **OPTIONS, workers=1) == first
    assert (first.truncated, stamps(first.folder)) == ({"ids": 1}, before)


def test_overwrite_does_the_work_again(source, tmp_path):
    shard = prepare(source, tmp_path / "out").folder / "shard-00000.npz"
    whole = shard.read_bytes()
    shard.write_bytes(bytes(len(whole)))
    prepare(source, tmp_path / "out", overwrite=True)
    assert shard.read_bytes() == whole


@pytest.mark.parametrize("change", ["setting", "input", "shard", "transform"])
def test_a_corpus_that_may_differ_is_refused(source, tmp_path, change):
    options = OPTIONS | ({"transform": dict} if change == "transform" else {})
    out = prepare(source, tmp_path / "out", **options).folder
    if change == "input":
        os.utime(source, (1, 1))
    if change == "shard":
        (out / "b" / "shard-00000.npz").unlink()
    with pytest.raises(ConfigError, match="already holds a corpus"):
        prepare(source, out, **options, seed=int(change == "setting"))


@pytest.mark.parametrize("first_fails", [False, True])
def test_a_call_waits_for_the_one_that_works(source, tmp_path, first_fails):
    working, waiting, calls = threading.Event(), threading.Event(), []

    def slow(record):
        calls.append(record)
        working.set()
        assert waiting.wait(60)
        if first_fails and len(calls) == 1:
            raise ValueError
        return None if record["text"] == "four" else record

    def note_waiting(record):
        waiting.set()

    logging.getLogger("shardloader").addFilter(note_waiting)
    try:
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(prepare, source, tmp_path / "out", transform=slow)
            assert working.wait(60)
            second = pool.submit(prepare, source, tmp_path / "out", transform=slow)
    finally:
        logging.getLogger("shardloader").removeFilter(note_waiting)
    assert (
        isinstance(first.exception(), DataError)
        if first_fails
        else first.result() == second.result()
    )
    assert (second.result().rows, second.result().dropped, len(calls)) == (1, 1, 2 + first_fails)


@pytest.mark.extras
def test_of_the_ranks_of_a_job_one_works_even_if_another_comes_late(source, tmp_path):
    def start():
        command = [sys.executable, "-c", RANK, source, tmp_path / "out"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | {"WORLD_SIZE": "3"}, **pipes)

    ranks = [start() for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda rank: rank.communicate("\n")[0], ranks[:2]))
    outputs.append(ranks[2].communicate("\n")[0])
    assert sorted(outputs) == ["2\n", "2\n", "worked\nworked\n2\n"]
    assert "worked" in start().communicate("\n")[0]  # a later job, whose transform may be another
