"""The way to a device, on the CPU and on the stand-in for CUDA in conftest.py."""

import functools
import itertools
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.outputs import accelerator
from shardloader.outputs.output import Converter

pytestmark = pytest.mark.extras

ROWS = 1500


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("shards")
    with sl.ShardWriter(folder, ragged=["ids"], shard_rows=400) as writer:
        ids = [rng.integers(1, 65_536, rng.integers(1, 20), np.uint16) for _ in range(ROWS)]
        columns = {"x": rng.random((ROWS, 3), np.float32), "label": np.arange(ROWS)}
        writer.write_batch({"ids": ids, "text": list(map(str, range(ROWS))), **columns})
    return folder


def plain(batch):
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in batch.items()}


def as_tensors(batch):
    import torch

    return {"x": torch.from_numpy(batch["x"]), "turned": torch.from_numpy(batch["x"].T.copy())}


def by_keys(rows):
    return {"ids": sl.batchify.Pad()([row[0] for row in rows]), "rows": len(rows)}


def loading(recipe=None, **options):
    return lambda shards, **how: sl.load(
        shards, recipe or sl.Buckets(8), shuffle=True, window=600, **options, **how
    )


def converting(shards, output="numpy", **how):
    return loading()(shards).pipe.convert(output, **how)


def full_form(shards, **how):
    options = {"batch_sampler_fn": sl.Rows(8), "batchify_fn": by_keys, "num_batch_workers": 1}
    return sl.DatasetLoader(f"{shards}/*.npz", "random", **options, **how)


WAYS = {
    "threads": loading(),
    "no workers": loading(workers=0),
    "processes": loading(workers=(1, 2)),
    "a pad": loading(fields={"ids": sl.Field(pad=65_535, mask="mask")}, index=True),
    "flat": loading(fields={"ids": sl.Field(flat=True)}),
    "packed": loading(sl.Packed(32, 2), fields=["ids", "label"]),
    "causal": loading(sl.Concat(16, 2), fields=["ids"], batch_transform=sl.CausalLM()),
    "flattened": loading(fields=["ids"], batch_transform=sl.CausalLM(flatten=True)),
    "steps": loading(steps=sl.Steps(2, total=150)),
    "a transform": loading(transform=lambda row: {**row, "n": len(row["ids"])}),
    "tensors": loading(batch_transform=as_tensors, workers=0),
    "full form": full_form,
    "convert": converting,
    "prefetch": lambda shards, **how: loading()(shards, **how).pipe.prefetch(2).prefetch(1),
    "convert, prefetch": lambda shards, **how: converting(shards, **how).prefetch(2),
}


@functools.cache
def as_lists(way, shards):
    """The batches of NumPy output. They are made once, since some ways start processes."""
    return list(map(plain, WAYS[way](shards)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("copies_first", [False, True])
def test_batches_arrive_whole_on_a_stream_that_lags(gpu, shards, way, copies_first):
    reads = list(map(gpu.read, WAYS[way](shards, output="torch", device="cuda")))
    if copies_first:  # so that dropped blocks are used again before the trainer's stream moves
        gpu.finish_copies()
    assert [read() for read in reads] == as_lists(way, shards)
    assert gpu.devices == {2}


@pytest.mark.parametrize("way", ["threads", "processes", "a transform", "convert"])
def test_pinned_batches_survive_the_users_own_late_copy(gpu, shards, way):
    reads = []
    for batch in WAYS[way](shards, output="torch", pin_memory=True):
        del batch["text"]
        reads.append(gpu.read({k: v.to("cuda", non_blocking=True) for k, v in batch.items()}))
    expected = [{k: v for k, v in batch.items() if k != "text"} for batch in as_lists(way, shards)]
    assert [read() for read in reads] == expected
    assert gpu.devices == {2}


@pytest.mark.parametrize("way", ["threads", "no workers", "processes", "convert, prefetch"])
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_a_capture_is_safe_at_any_moment(gpu, shards, way, how):
    batches = iter(WAYS[way](shards, output="torch", **how))
    with gpu.capture():
        count = sum(1 for _ in batches)
    assert count == len(as_lists(way, shards))
    assert "pinning" in {call for call, _ in gpu.calls}
    assert getattr(gpu.local, "mode", 0) == 0


def test_a_run_may_begin_on_another_stream_and_go_on_with_the_default_one(gpu, shards):
    reads, warm_up = [], gpu.torch.cuda.Stream(2)
    batches = iter(loading()(shards, output="torch", device="cuda"))
    for number, expected in enumerate(loading()(shards)):
        with gpu.torch.cuda.stream(warm_up if number % 2 else gpu.default[2]):
            batch = next(batches)
        reads.append((gpu.read(batch), plain(expected)))
    assert all(read() == expected for read, expected in reads)


@pytest.mark.parametrize(
    ("broken", "fake"),
    [("wait_event", lambda *_: None), ("record_stream", lambda *_: None)],
    ids=["no wait", "early reuse"],
)
def test_the_stand_in_shows_a_broken_rule(gpu, shards, monkeypatch, broken, fake):
    monkeypatch.setattr(type(gpu.default[2]) if broken == "wait_event" else gpu.OnGpu, broken, fake)
    reads = list(map(gpu.read, loading()(shards, output="torch", device="cuda")))
    if broken == "record_stream":
        gpu.finish_copies()
    assert [read() for read in reads] != list(map(plain, loading()(shards)))


def test_the_stand_in_shows_a_thread_that_would_end_a_capture(gpu, shards, monkeypatch):
    monkeypatch.setattr(accelerator, "_mode_exchanger", lambda: None)
    with gpu.capture():
        list(loading()(shards, output="torch", device="cuda"))
    assert "ended a capture" in gpu.faults[0]
    gpu.faults.clear()


def test_runs_go_over_in_few_copies_and_the_trainer_only_waits(gpu):
    rows = {"x": np.zeros((40_000, 64), np.float32), "label": np.arange(40_000)}
    with sl.load(rows, 8, output="torch", device="cuda:3") as loader:
        batches = iter(loader)
        for _ in range(2000):
            next(batches)
        gpu.calls.clear()
        devices = {batch["x"].device.index for batch in batches}
        stats = loader.stats()
    assert (devices, gpu.devices, stats.pinning) == ({3}, {3}, "framework")
    assert stats.kernel_batches == 5000 > 10 * len(gpu.copied_bytes)
    assert 0 < sum(call == "wait_event" for call, _ in gpu.calls) < 100
    assert gpu.calls_of(threading.current_thread()) <= {"wait_event", "a copy"}


def test_the_device_holds_only_a_few_runs(gpu):
    images = np.zeros((64, 1 << 16), np.uint8)
    with sl.load(images, 1, output="torch", device="cuda", workers=(1, 6)) as loader:
        next(iter(loader))
        while loader.stats().buffers[1].size < 12:  # runs that are made and waiting
            pass
        assert len(gpu.copied_bytes) <= 4


def test_what_was_prefetched_is_dropped_when_the_current_device_changes(gpu, shards):
    with loading()(shards, output="torch", device="cuda") as loader:
        assert {batch["x"].device.index for batch in loader} == {2}
        gpu.torch.cuda.set_device(1)
        assert {batch["x"].device.index for batch in loader} == {1}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("how", [{}, {"device": "cpu"}], ids=str)
def test_tensors_on_the_cpu_have_the_values_of_the_arrays(torch, shards, way, how):
    batches = list(WAYS[way](shards, output="torch", **how))
    assert list(map(plain, batches)) == as_lists(way, shards)
    values = [value for batch in batches for value in batch.values()]
    assert not any(isinstance(value, np.ndarray) for value in values)
    assert torch.uint16 not in {getattr(value, "dtype", None) for value in values}


@pytest.mark.parametrize("way", ["threads", "processes", "a transform", "convert"])
@pytest.mark.parametrize("how", [{}, {"device": "cpu"}], ids=str)
def test_writing_to_a_batch_changes_no_other_and_breaks_no_backward(torch, shards, way, how):
    batches, weight = list(WAYS[way](shards, output="torch", **how)), torch.ones(3).requires_grad_()
    before = list(map(plain, batches))
    loss = sum((batch["x"] * weight).sum() for batch in batches[::2])
    for batch in batches[1::2]:
        for name in ("x", "ids", "label"):
            batch[name].zero_()
    loss.backward()
    assert list(map(plain, batches))[::2] == before[::2]
    assert torch.allclose(weight.grad, sum(batch["x"].sum(0) for batch in batches[::2]))


def test_a_kept_array_holds_at_most_two_mebibytes_and_none_of_another_field():
    rows = {"image": np.zeros((3000, 20_000), np.uint8), "label": np.arange(3000)}
    batches = list(sl.load(rows, 10, output="torch", device="cpu"))
    images, labels = ({b[name].untyped_storage().nbytes() for b in batches} for name in rows)
    assert 200_000 < max(images) <= 2 << 20
    assert max(labels) <= 8 * 3000
    large = next(iter(sl.load(rows, 200, output="torch", device="cpu")))["image"]
    assert large.untyped_storage().nbytes() == large.nbytes


@pytest.mark.parametrize("output", ["torch", "jax"])
@pytest.mark.parametrize("how", [{}, {"device": "cpu"}], ids=str)
def test_a_batch_that_cannot_be_converted_fails_in_its_place(output, how):
    def spoil(batch):
        return batch["data"].astype("datetime64[s]" if batch["data"][0] == 70 else "int32")

    loader = sl.load(np.arange(100), 1, batch_transform=spoil, output=output, **how)
    batches = iter(loader)
    assert [int(batch[0]) for batch in itertools.islice(batches, 70)] == list(range(70))
    for _ in range(2):
        with pytest.raises(sl.DataError, match="has no type"):
            next(batches)

    pipe = sl.pipes.iterable({"data": np.array([n])} for n in range(100)).map(spoil)
    with iter(pipe.convert(output, **how)) as cursor:
        assert [int(batch[0]) for batch in itertools.islice(cursor, 70)] == list(range(70))
        with pytest.raises(sl.DataError, match="has no type"):
            next(cursor)
        assert [int(batch[0]) for batch in cursor] == list(range(71, 100))


def test_a_converting_pipe_resumes_and_keeps_errors_in_their_places():
    pipe = sl.pipes.iterable(range(300)).map(lambda n: np.array([n + 0 // (n % 90)]))
    pipe = pipe.convert("torch", device="cpu")

    def read(cursor, count):
        for _ in range(count):
            try:
                yield int(next(cursor))
            except ZeroDivisionError:
                yield None

    expected = [n if n % 90 else None for n in range(300)]
    with iter(pipe) as cursor, iter(pipe) as resumed:
        assert list(read(cursor, 100)) == expected[:100]
        resumed.load_state_dict(pickle.loads(pickle.dumps(cursor.state_dict())))
        assert list(read(cursor, 200)) == list(read(resumed, 200)) == expected[100:]


def test_batches_from_inference_mode_can_be_trained_on(torch):
    loader = sl.load(np.ones((8, 2), np.float32), 2, workers=0, output="torch", device="cpu")
    with torch.inference_mode():
        batch = next(iter(loader))
    assert not batch["data"].is_inference()


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=12), st.booleans())
def test_arrays_of_any_shapes_come_back_from_their_blocks(shapes, pin_memory):
    arrays = [np.random.default_rng(n).random(shape) for n, shape in enumerate(shapes)]
    run = Converter("torch", pin_memory, "cpu").open().stage([{"x": array} for array in arrays])
    for batch, array in zip(run, arrays, strict=True):
        assert batch["x"].is_contiguous() and batch["x"].shape == array.shape
        assert batch["x"].tolist() == array.tolist()


def test_every_kind_of_leaf_reaches_the_device(torch):
    import ml_dtypes

    graded, text = torch.ones(2, requires_grad=True), ["a"]
    batch = {"half": np.ones(2, ml_dtypes.bfloat16), "graded": graded, "text": text, "n": 3}
    batch |= {"turned": torch.ones(2, 3).T, "pair": (np.float32(2), np.array(["a"]))}
    moved = Converter("torch", device="meta")(batch)
    assert all(t.is_meta for t in (*map(moved.get, ("half", "graded", "turned")), moved["pair"][0]))
    assert (moved["half"].dtype, moved["turned"].stride()) == (torch.bfloat16, (1, 3))
    assert (moved["text"], moved["n"], moved["pair"][1].tolist()) == (["a"], 3, ["a"])
