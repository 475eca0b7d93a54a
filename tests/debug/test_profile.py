"""Planted costs are sleeps, and so large that a busy machine cannot move the blame."""

import gc
import json
import os
import re
import time
import traceback
from itertools import islice

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardloader as sl
from shardloader import debug, pipes
from shardloader.debug.profiling import events, tiers
from shardloader.debug.profiling.sizes import payload

pytestmark = pytest.mark.extras
SLOW = 0.06
ROWS, SHARDS, BATCH = 8, 4, 4
STEPS = ROWS * SHARDS // BATCH


def slow(name, fn=lambda item: item, seconds=SLOW):
    def planted(*args):
        time.sleep(seconds)
        return fn(*args)

    planted.__name__ = name
    return planted


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with sl.ShardWriter(folder, shard_rows=ROWS) as writer:
        for row in range(ROWS * SHARDS):
            writer.write({"ids": list(range(1 + row % 8 * 5)), "row": row})
    return folder


def full_form(shards, **settings):
    plain = {"dataset_fn": lambda paths: list(range(ROWS)), "batch_sampler_fn": sl.Rows(BATCH)}
    return sl.DatasetLoader(str(shards / "*.npz"), "sequential", **plain | settings)


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


def train(subject, seconds):
    profile = debug.profile(subject, live=True)
    for _ in profile:
        time.sleep(seconds)
    return profile


# Blame in pipes


@pytest.mark.parametrize("place", range(3))
def test_the_slow_stage_of_a_chain_is_blamed(place):
    pipe = pipes.iterable(range(6))
    for number in range(3):
        pipe = pipe.map(slow("parse") if number == place else lambda x: x)
    profile = debug.profile(pipe.batch(2))
    assert str(profile.bottleneck) == f"iter.Mapper_{place + 1}(parse)"
    assert profile.bottleneck.own_seconds >= 6 * SLOW
    assert profile.stages["iter.Batcher"].wait_seconds >= 6 * SLOW
    assert ".map(parse, workers=" in profile.advice[0]


def test_a_slow_source_is_blamed_and_told_to_run_beside_the_loop():
    def read():
        yield from map(slow("read"), range(6))

    profile = train(pipes.iterable(read).map(str), SLOW / 4)
    assert str(profile.bottleneck) == "iter.Source(read)"
    assert ".map(read, workers=" in profile.advice[0]


@pytest.mark.parametrize("threads", [False, True])
def test_time_in_workers_is_the_stages_own(threads):
    pipe = pipes.iterable(range(12)).map(slow("augment"), workers=1, threads=threads).batch(2)
    profile = debug.profile(pipe)
    stage = profile.bottleneck
    assert (stage.name, stage.workers, stage.items) == ("iter.Mapper", 1, 12)
    assert stage.own_seconds >= 12 * SLOW
    assert "busy in `augment`" in profile.advice[0]


def test_a_prefetch_passes_the_blame_to_what_it_waits_for():
    pipe = pipes.iterable(range(8)).map(slow("decode")).prefetch(2).map(str).prefetch(2)
    profile = debug.profile(pipe)
    assert str(profile.bottleneck) == "iter.Mapper_1(decode)"
    assert profile.stages["iter.Prefetcher_1"].own_seconds < profile.bottleneck.own_seconds / 2


def test_work_that_a_prefetch_hides_is_not_blamed():
    pipe = pipes.iterable(range(8)).map(slow("hidden", seconds=0.02)).prefetch(8)
    profile = train(pipe, 0.15)
    assert profile.bottleneck.name == "training loop"
    hidden = profile.stages["iter.Mapper"]
    assert hidden.delay_seconds < hidden.own_seconds


def test_indexable_stages_are_timed_and_count_each_element_once():
    class Lookup(pipes.MapPipe):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            time.sleep(SLOW)
            return index

    profile = debug.profile(Lookup().map(str).batch(3, list))
    assert profile.bottleneck.name == "map.Lookup"
    assert 6 * SLOW <= profile.bottleneck.own_seconds <= profile.seconds
    assert [stage.items for stage in profile.stages.values()] == [6, 6, 2, 2]


def test_a_stage_before_a_fork_is_counted_once():
    a, b = pipes.iterable(range(5)).map(slow("shared")).fork(2)
    profile = debug.profile(pipes.zip({"a": a, "b": b}))
    assert (str(profile.bottleneck), profile.bottleneck.items) == ("iter.Mapper(shared)", 5)
    assert sum(stage.delay_seconds for stage in profile.stages.values()) <= profile.seconds


def test_a_slow_chunk_reader_is_blamed():
    class Reader:
        def chunk_count(self):
            return 6

        def read_chunk(self, index):
            time.sleep(SLOW)
            return [index] * 4

    profile = debug.profile(pipes.chunks(Reader(), batch_size=2, preloaders=0).map(len))
    assert profile.bottleneck.name == "iter.Chunks"
    assert "preloaders=" in profile.advice[0]


# Blame in loaders


@pytest.mark.parametrize("workers", [(0, 0), (1, 1)])
def test_a_slow_transform_is_blamed(shards, workers):
    loader = sl.load(shards, BATCH, transform=slow("augment", seconds=SLOW / 2), workers=workers)
    profile = debug.profile(loader)
    assert str(profile.bottleneck) == "iter.Loader/batch(augment)"
    assert profile.bottleneck.functions["augment"] >= ROWS * SHARDS * SLOW / 2
    assert "`augment`" in profile.advice[0]
    dataset, batch = map(int, re.search(r"workers=\((\d+), (\d+)\)", profile.advice[0]).groups())
    assert (dataset, batch > workers[1]) == (workers[0], True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_reader_is_blamed(shards, workers):
    read = slow("read", lambda paths: list(range(ROWS)), 0.3)
    loader = full_form(shards, dataset_fn=read, num_dataset_workers=workers)
    profile = debug.profile(loader)
    assert str(profile.bottleneck) == "iter.Loader/load(read)"
    assert "num_dataset_workers=" in profile.advice[0]


def test_a_slow_sampler_is_told_from_the_reader_in_the_same_task(shards):
    sampler = slow("pick", lambda dataset: [[0, 1]], 0.1)
    profile = debug.profile(full_form(shards, batch_sampler_fn=sampler))
    assert str(profile.bottleneck) == "iter.Loader/sample(pick)"


@pytest.mark.parametrize("workers", [0, (1, 1)])
def test_a_slow_trainer_is_blamed(shards, workers):
    with sl.load(shards, BATCH, workers=workers) as loader:
        list(loader)  # on a busy machine, starting the workers can take longer than all steps
        profile = train(loader, 0.15)
    assert profile.bottleneck.name == "training loop"
    assert profile.bottleneck.own_seconds >= STEPS * 0.15
    assert "speed up the training step" in profile.advice[0]


def test_rare_slow_steps_among_quick_ones_are_the_trainers(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(3000))
    profile = debug.profile(sl.load(tmp_path, 1, workers=0), steps=2990, live=True)
    for step, batch in enumerate(profile):
        assert batch["data"] == step
        if step % 1000 == 777:
            time.sleep(0.25)
    assert (step, profile.steps, profile.bottleneck.name) == (2999, 2990, "training loop")
    assert profile.bottleneck.own_seconds >= 0.7


def test_a_loop_that_gathers_batches_for_each_step_is_charged_for_it(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(800))
    profile = debug.profile(sl.load(tmp_path, 1, workers=0), live=True)
    for step, _ in enumerate(profile):
        if step % 16 == 7:
            time.sleep(0.01)
    assert profile.stages["training loop"].own_seconds >= 0.3


def test_a_loader_inside_a_pipe_shows_its_tiers(shards):
    loader = sl.load(shards, BATCH, batch_transform=slow("augment"), workers=0)
    profile = debug.profile(loader.pipe.repeat(2).map(len).prefetch(2))
    assert str(profile.bottleneck) == "iter.Loader/batch(augment)"
    assert profile.bottleneck.items == profile.steps == 2 * STEPS
    assert profile.bottleneck.delay_seconds >= STEPS * SLOW


def test_padding_brings_advice_to_use_buckets(shards):
    advice = debug.profile(sl.load(shards, 8, workers=0)).advice
    assert any("sl.Buckets(8)" in sentence for sentence in advice)
    advice = debug.profile(sl.load(shards, sl.Buckets(8), workers=0)).advice
    assert not any("fields is padding" in sentence for sentence in advice)


def test_advice_says_when_cores_are_lacking(monkeypatch):
    profile = debug.profile(pipes.iterable(range(3)).map(slow("parse")))
    cores = "shardloader.debug.profiling.profile.available_cores"
    monkeypatch.setattr(cores, lambda: 1)
    assert "With 1 core, that helps only if it waits" in profile.advice[0]
    monkeypatch.setattr(cores, lambda: 8)
    assert "workers=8" in profile.advice[0]
    assert "only if" not in profile.advice[0]


# Nothing else changes


def test_a_loader_keeps_its_position_and_its_statistics(shards):
    expected = rows_of(sl.load(shards, BATCH, shuffle=True, workers=0))
    with sl.load(shards, BATCH, shuffle=True, workers=0) as loader:
        batches = iter(loader)
        first = rows_of(islice(batches, 3))
        state = loader.state_dict()
        assert debug.profile(loader).steps == STEPS
        assert (loader.state_dict(), loader.stats().batches) == (state, 3)
        assert first + rows_of(batches) == expected


def test_no_worker_is_left(shards):
    gc.collect()
    before = set(psutil.Process().children())
    profiles = [
        debug.profile(sl.load(shards, BATCH, workers=(0, 1)), steps=1),
        debug.profile(pipes.iterable(range(10**6)).map(str, workers=1), steps=1),
    ]
    assert set(psutil.Process().children()) <= before
    assert [profile.steps for profile in profiles] == [1, 1]


def test_a_live_loader_gives_the_same_epochs_and_checkpoints(shards):
    plain, loader = (sl.load(shards, BATCH, shuffle=True, workers=0) for _ in range(2))
    profile = debug.profile(loader, live=True)
    assert (len(profile), profile.bottleneck) == (STEPS, None)
    assert "Iterate over the profile" in str(profile)
    for _ in range(2):
        assert rows_of(profile) == rows_of(plain)
    assert rows_of(islice(profile, 3)) == rows_of(islice(plain, 3))
    assert loader.state_dict() == plain.state_dict()
    assert profile.steps == 2 * STEPS + 3
    plain.set_epoch(7)
    assert rows_of(profile.epoch(7)) == rows_of(plain)
    assert not loader._stream.counters.observers


def test_a_live_profile_records_its_steps_and_then_lets_the_rest_through():
    pipe = pipes.sequence(range(50)).map(str).to_iter().shuffle(10)
    profile = debug.profile(pipe, steps=5, live=True)
    assert list(profile) == list(pipe)
    report = str(profile)
    assert list(profile.epoch(1)) == list(pipe.cursor(1))
    assert (profile.steps, profile.stages["iter.Shuffler"].items, str(profile)) == (5, 5, report)


def test_a_live_profile_can_be_read_in_the_middle_of_the_loop():
    profile = debug.profile(pipes.iterable(range(100)), live=True)
    assert [profile.steps for _ in profile] == list(range(1, 101))


def test_the_loops_own_reads_of_a_stage_are_not_counted():
    table = pipes.sequence(range(4))
    profile = debug.profile(table, live=True)
    assert [table[index] for index in profile] == [0, 1, 2, 3]
    assert profile.stages["map.Source"].items == 4


def test_an_error_keeps_its_note_and_short_traceback_and_the_pass_goes_on():
    pipe = pipes.iterable([1, 0, 2]).map(lambda x: 2 // x)
    for _ in range(20):
        pipe = pipe.map(abs)
    with pytest.raises(ZeroDivisionError) as caught:
        debug.profile(pipe)
    assert "iter.Mapper(<lambda>) at element 1" in caught.value.__notes__[0]
    assert len(traceback.extract_tb(caught.tb)) <= 6

    items = iter(debug.profile(pipe, live=True))
    assert next(items) == 2
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert list(items) == [1]


# Figures


def test_items_and_bytes():
    pipe = pipes.iterable(range(1000)).filter(lambda x: x % 2).map(lambda _: np.zeros(5))
    stages = debug.profile(pipe.batch(10)).stages.values()
    assert [(s.items, s.nbytes) for s in stages] == [
        (1000, 8000),
        (500, 4000),
        (500, 20_000),
        (50, 20_000),
    ]


def test_a_loaders_tiers_count_items_and_bytes(shards):
    loader = sl.load(shards, BATCH, fields=["row"], workers=0)
    stages = debug.profile(loader).stages
    assert list(stages) == [node.name for node in pipes.traverse(loader).nodes]
    assert (stages["iter.Loader"].items, stages["iter.Loader"].nbytes) == (STEPS, 8 * ROWS * SHARDS)
    assert stages["iter.Loader/load"].nbytes >= 8 * ROWS * SHARDS


def test_payload_of_awkward_values():
    loop = []
    loop.append(loop)
    assert payload({"a": ["é", b"xy"], "b": (np.zeros(3, np.int8), None)}) == 7
    assert (payload(loop), payload(["ab"] * 1000), payload(np.ndarray)) == (0, 2000, 0)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8)), max_size=6))
def test_what_tasks_leave_of_a_wait(cuts):
    left = tiers._without([(2, 9), (12, 13), (20, 33)], [(a, a + n) for a, n in cuts])
    expected = {*range(2, 9), 12, *range(20, 33)} - {t for a, n in cuts for t in range(a, a + n)}
    assert [t for start, stop in left for t in range(start, stop)] == sorted(expected)


def test_a_long_run_keeps_a_bounded_record(monkeypatch):
    monkeypatch.setattr(events, "MOST_SPANS", 10)
    record, gauge = events.EventLog(), pipes.cursor.Gauge("queue")
    now = 0.0
    while now < 3600:
        record.span(events.TimeSpan("step", now, 1.0, "", 1, 1))
        record.read(now, [("stage", gauge.stats())])
        now += record.interval
    times = [time for time, _ in record.levels["stage", "queue"].points]
    assert (len(record.spans), record.spans_dropped > 0) == (10, True)
    assert 500 <= len(times) <= 1024
    assert max(np.diff(times)) < 36


def test_the_trace_has_a_track_for_each_worker(shards, tmp_path):
    loader = sl.load(shards, BATCH, batch_transform=slow("augment", seconds=0.01), workers=(1, 1))
    profile = debug.profile(loader.pipe.map(slow("mix", seconds=0.03), workers=1))
    text = profile.to_chrome_trace(tmp_path / "trace.json")
    assert (tmp_path / "trace.json").read_text() == text
    events = json.loads(text)["traceEvents"]
    pids = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert set(pids) == {"trainer", "dataset worker", "batch worker", "iter.Mapper worker"}
    assert (pids["trainer"], len(set(pids.values()))) == (os.getpid(), 4)
    spans = [event for event in events if event["ph"] == "X"]
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
    batches = [span for span in spans if span["pid"] == pids["batch worker"]]
    assert {span["name"] for span in batches} == {"iter.Loader/batch"}
    assert sum(span["dur"] for span in batches) >= STEPS * 10_000
    assert "iter.Loader windows" in {event["name"] for event in events if event["ph"] == "C"}


def test_an_empty_pipe_has_no_bottleneck():
    profile = debug.profile(pipes.iterable([]))
    assert (profile.steps, profile.bottleneck) == (0, None)
    assert "The pass is empty" in profile.to_html()
    assert json.loads(profile.to_chrome_trace())["traceEvents"]


def test_misuse_is_explained(shards):
    pipe = pipes.iterable(range(3))
    for call, message in [
        (lambda: debug.profile([1, 2]), "expected a pipe or a loader"),
        (lambda: debug.profile(pipe, steps=0), "steps"),
        (lambda: debug.profile(pipe, steps=1.5), "steps"),
        (lambda: debug.profile(iter(pipe)), "pass its pipe"),
        (lambda: iter(debug.profile(pipe)), "live=True"),
    ]:
        with pytest.raises(sl.ConfigError, match=message):
            call()
