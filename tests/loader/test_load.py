import os
import pickle
import random
import select

import numpy as np
import pytest

import shardloader as sl
from shardloader.testing import check_pipe


def test_rows_come_in_order_padded_and_with_their_lengths(corpus, column):
    with sl.load(corpus, 64, index=True) as loader:
        assert len(loader) == 8
        batches = list(loader)
        assert loader.stats().kernel_batches == 8
    assert column(batches) == column(batches, "_index") == list(range(500))
    assert list(batches[0]) == ["ids", "ids_length", "label", "_index"]
    for batch in batches:
        for ids, length, n in zip(batch["ids"], batch["ids_length"], batch["label"], strict=True):
            assert ids.tolist() == [*range(n, n + n * 7 % 23), *[0] * (len(ids) - length)]
        for array in batch.values():
            assert type(array) is np.ndarray and array.flags.writeable and array.flags.c_contiguous


def noisy(row):
    return {**row, "noise": random.random() + np.random.rand()}


@pytest.mark.parametrize(
    "settings",
    [
        {"workers": (1, 1)},
        pytest.param({"workers": (2, 3), "cache": False}, marks=pytest.mark.extras),
        pytest.param({"workers": (0, 2)}, marks=pytest.mark.extras),
        pytest.param({"workers": (2, 0), "memory_budget": 50_000}, marks=pytest.mark.extras),
    ],
)
def test_the_stream_does_not_depend_on_how_it_is_made(corpus, plain, settings):
    def two_epochs(**settings):
        with sl.load(
            corpus,
            sl.Buckets(8, 3),
            shuffle=True,
            seed=3,
            window=150,
            transform=lambda row: {**row, "noise": random.random() + np.random.rand()},
            batch_transform=lambda batch: (batch, np.random.rand()),
            **settings,
        ) as loader:
            return plain(loader), plain(loader)

    first, second = two_epochs(workers=0)
    assert first != second
    assert two_epochs(**settings) == (first, second)


def test_a_manifest_changes_nothing_and_a_seed_does(write, plain):
    def stream(folder, seed=0):
        return plain(sl.load(folder, sl.Budget(64), shuffle=True, seed=seed, window=40, workers=0))

    bare, indexed = write([30, 50, 9], manifest=False), write([30, 50, 9])
    assert stream(bare) == stream(indexed) != stream(indexed, seed=1)


def test_the_trainers_generators_are_left_as_they_were(corpus):
    random.seed(1), np.random.seed(1)
    expected = random.random(), np.random.rand()
    random.seed(1), np.random.seed(1)
    list(sl.load(corpus, 100, transform=noisy, shuffle=True, workers=0))
    assert (random.random(), np.random.rand()) == expected


@pytest.mark.extras
def test_torchs_generator_is_planned_even_if_only_the_transform_imports_it(corpus, run_script):
    run_script(
        """
        import sys, shardloader as sl
        def draw(batch):
            import torch
            return torch.rand(2)
        def draws(workers):
            loader = sl.load(sys.argv[1], 100, batch_transform=draw, workers=workers)
            return [batch.tolist() for batch in loader]
        in_workers = draws((1, 1))
        import torch
        state = torch.get_rng_state()
        here = draws(0)
        assert here == in_workers and here[0] != here[1] and torch.get_rng_state().equal(state)
        """,
        corpus,
    )


def test_lambdas_closures_and_classes_work_from_a_script_without_a_main_guard(corpus, run_script):
    out = run_script(
        """
        import dataclasses, sys, shardloader as sl
        SCALE = 2
        @dataclasses.dataclass
        class Batch:
            total: int
            def scaled(self):
                return self.total * SCALE
        def adder(amount):
            return lambda row: {"x": row["label"] + amount}
        def in_main(batch):
            return Batch(int(batch["x"].sum()))
        (batch,) = sl.load(sys.argv[1], 500, transform=adder(1), batch_transform=in_main)
        SCALE = 10
        print(type(batch) is Batch, batch.scaled())
        """,
        corpus,
    )
    assert out == f"True {10 * sum(range(1, 501))}"


def test_order_holds_when_workers_finish_in_reverse(write, tmp_path, column):
    gates = [tmp_path / f"gate{n}" for n in range(3)]
    for gate in gates:
        os.mkfifo(gate)

    def wait_for_the_next(batch):
        n = int(batch["label"][0])
        if n < 2:
            select.select([os.open(gates[n + 1], os.O_RDWR)], [], [])
        with open(tmp_path / "finished", "a") as log:
            log.write(str(n))
        os.write(os.open(gates[n], os.O_RDWR), b"finished")
        return batch

    with sl.load(
        write([3]), 1, batch_transform=wait_for_the_next, workers=(1, 3), timeout=60
    ) as loader:
        assert column(loader) == [0, 1, 2]
    assert list(dict.fromkeys((tmp_path / "finished").read_text())) == ["2", "1", "0"]


def test_only_one_batch_an_epoch_is_short(corpus):
    sizes = [len(b["label"]) for b in sl.load(corpus, 16, shuffle=True, window=50, workers=0)]
    assert sizes == [16] * 31 + [4]


def test_small_shards_of_one_label_each_are_well_mixed_by_default(write):
    batches = sl.load(write([100] * 64, length=lambda n: 1), 64, shuffle=True, workers=0)
    assert np.mean([len(set(batch["label"] // 100)) for batch in batches]) > 38


def test_fields_are_picked_renamed_cast_padded_and_masked(write):
    fields = {
        "input_ids": sl.Field("ids", dtype="int64", mask="attention_mask"),
        "labels": sl.Field("ids", dtype="int16", pad=-100),
        "y": "label",
    }
    (batch,) = sl.load(
        write([2], length=lambda n: n + 1), sl.Buckets(2, 1, round_to=4), fields=fields, workers=0
    )
    assert {name: (array.tolist(), array.dtype.name) for name, array in batch.items()} == {
        "input_ids": ([[0, 0, 0, 0], [1, 2, 0, 0]], "int64"),
        "attention_mask": ([[1, 0, 0, 0], [1, 1, 0, 0]], "int32"),
        "labels": ([[0, -100, -100, -100], [1, 2, -100, -100]], "int16"),
        "y": ([0, 1], "int64"),
    }


def test_a_lossy_cast_names_its_row_after_the_batches_before_it(corpus):
    batches = iter(sl.load(corpus, 8, fields={"label": sl.Field(dtype="uint8")}, workers=0))
    assert [next(batches)["label"][0] for _ in range(32)][-1] == 248
    with pytest.raises(sl.DataError, match=r"s3\.npz, row 129: field 'label' holds 256"):
        next(batches)


def test_a_transform_may_change_its_row_in_place_and_add_fields(corpus, plain):
    def change(row):
        row["ids"] += 1
        return {**row, "next": row["ids"][1:], "listed": [1.5] * (row["label"] % 3), "name": "x"}

    loader = sl.load(corpus, 3, transform=change, workers=0)
    first, again = next(iter(loader)), next(iter(loader))
    assert plain(first) == plain(again)
    assert first["ids"][1, :2].tolist() == [2, 3] and first["next_length"].tolist() == [0, 6, 13]
    assert first["listed"].tolist() == [[0, 0], [1.5, 0], [1.5, 1.5]] and first["name"] == ["x"] * 3


@pytest.mark.parametrize(
    ("transform", "error", "cause"),
    [
        (lambda row: None, TypeError, "must return a dict"),
        (lambda row: {f"k{row['label']}": 1}, sl.DataError, "give all rows the same"),
        (lambda row: {"label": np.zeros(row["label"])}, sl.DataError, "return a list"),
        (lambda row: {**row, "ids_length": 1}, sl.ConfigError, "'ids_length' twice"),
    ],
)
def test_a_transform_that_gives_unusable_rows_is_told_why(corpus, transform, error, cause):
    with pytest.raises(error, match=cause):
        list(sl.load(corpus, 4, transform=transform, workers=0))


@pytest.mark.parametrize(
    ("batches", "settings", "cause"),
    [
        (0, {}, "batch size must be at least 1"),
        (-3, {}, "batch size must be at least 1"),
        (2.5, {}, "must be an integer"),
        (4, {"fields": ["idz"]}, "no field 'idz'; the fields are 'ids', 'label'"),
        (4, {"fields": []}, "one name or more"),
        (4, {"fields": {"ids": "ids", "ids_length": "label"}}, "'ids_length' twice"),
        (4, {"fields": {"_index": "label"}, "index": True}, "'_index' twice"),
        (4, {"fields": {"ids": sl.Field(dtype="uint16", pad=-100)}}, "'ids' is uint16"),
        (4, {"fields": {"label": sl.Field(mask="m")}}, "only a ragged one"),
        (4, {"window": 0}, "window must be at least 1"),
        (4, {"workers": 3}, r"\(dataset_workers, batch_workers\)"),
        (4, {"ranks": 2}, "ranks must be"),
        (4, {"on_error": "ignore"}, "'raise' or 'skip'"),
        (4, {"timeout": 0}, "above 0"),
        (4, {"transform": "f"}, "must be a function"),
        (sl.Buckets(4, by="other"), {}, "not a ragged field; those are 'ids'"),
        (sl.Buckets(4), {"fields": ["label"]}, "no field is ragged"),
    ],
)
def test_bad_settings_are_refused_at_once(corpus, batches, settings, cause):
    with pytest.raises(sl.ConfigError, match=cause):
        sl.load(corpus, batches, **settings)


def test_bad_sources_are_refused_at_once(tmp_path):
    with pytest.raises(sl.ConfigError, match="no files match"):
        sl.load(tmp_path / "*.npz", 4)
    np.savez(tmp_path / "unlike.npz", x=np.zeros(3), y=np.zeros(4))
    with pytest.raises(sl.DataError, match=r"unlike\.npz.*3.*4"):
        sl.load(tmp_path / "unlike.npz", 4)
    np.save(tmp_path / "empty.npy", np.zeros(0))
    with pytest.raises(sl.DataError, match="no row in the source's 1 shard"):
        sl.load(tmp_path / "empty.npy", 4)


def test_the_epoch_moves_on_with_its_last_batch_and_a_break_starts_it_again(corpus, plain):
    loader = sl.load(corpus, 100, shuffle=True, workers=0)
    batches = iter(loader)
    first = [plain(next(batches)) for _ in range(len(loader))]
    assert loader.epoch == 1 and list(batches) == []
    second = plain(next(iter(loader)))
    assert plain(next(iter(loader))) == second != first[0]
    early = iter(loader)
    loader.sampler.set_epoch(0)
    assert plain(early) == first


def test_an_overtaken_iterator_and_a_closed_loader_say_so(corpus):
    loader = sl.load(corpus, 10, workers=0)
    old, _ = iter(loader), iter(loader)
    with pytest.raises(sl.ShardloaderError, match="newer iter"):
        next(old)
    loader.close()
    with pytest.raises(sl.ShardloaderError, match="closed"):
        iter(loader)
    assert len(loader) == 50 and loader.state_dict()["epoch"] == 0


def test_stats_count_what_was_delivered_not_what_was_prefetched(corpus):
    with sl.load(corpus, 10, workers=(1, 1)) as loader:
        batches = [batch for _, batch in zip(range(23), loader, strict=False)]
        stats = loader.stats()
    cells = sum(batch["ids"].size for batch in batches)
    assert (stats.batches, stats.rows, stats.workers) == (23, 230, (1, 1))
    assert stats.padding_share == pytest.approx(
        1 - sum(b["ids_length"].sum() for b in batches) / cells
    )
    assert "230 rows in 23 batches" in str(stats)


@pytest.mark.parametrize(("cache", "misses"), [(True, 4), (False, 12)])
def test_the_cache_saves_reading_again(corpus, cache, misses):
    loader = sl.load(corpus, 500, workers=0, cache=cache)
    for _ in range(3):
        list(loader)
    assert loader.stats().cache_misses == misses


def test_the_cache_stays_within_its_budget(write, column):
    loader = sl.load(write([500] * 30), 100, window=500, memory_budget=200_000, workers=0)
    assert column(loader) == list(range(15_000))
    cache = next(buffer for buffer in loader.stats().buffers if buffer.name == "cache bytes")
    assert 0 < cache.peak <= 200_000


def test_a_loader_pickles_at_its_position_and_its_pipe_is_like_any_other(corpus, plain):
    loader = sl.load(corpus, sl.Buckets(100, 2), shuffle=True, workers=0)
    batches = iter(loader)
    next(batches)
    assert plain(pickle.loads(pickle.dumps(loader))) == plain(batches)
    check_pipe(loader.pipe)
    loader.set_epoch(0)
    two_epochs = plain(loader) + plain(loader)
    loader.set_epoch(0)
    assert plain(iter(loader.pipe.repeat(2))) == two_epochs


@pytest.mark.parametrize(
    ("settings", "executor"),
    [
        ({}, "threads"),
        ({"timeout": 60}, "processes"),
        ({"batch_transform": dict}, "processes"),
        ({"workers": "processes"}, "processes"),
        ({"workers": (0, 1)}, "processes"),
        ({"workers": 0}, "inline"),
        ({"workers": (0, 0)}, "inline"),
    ],
)
def test_the_executor_follows_from_the_settings(corpus, column, workers, settings, executor):
    with sl.load(corpus, 100, **settings) as loader:
        assert column(loader) == list(range(500))
        assert (loader.stats().executor, bool(workers())) == (executor, executor == "processes")
        assert executor in str(loader.stats())


def test_auto_runs_a_transform_inline_where_no_process_can_start(corpus, monkeypatch, column):
    monkeypatch.setattr("sys.executable", "")
    loader = sl.load(corpus, 100, transform=dict)
    assert len(column(loader)) == 500 and loader.stats().workers == (0, 0)


def test_importing_and_loading_bring_in_no_framework(corpus, run_script):
    program = """
        import sys, shardloader as sl
        list(sl.load(sys.argv[1], 100, workers=0))
        print({"torch", "jax", "mxnet", "ray", "pyarrow"} & sys.modules.keys())
    """
    assert run_script(program, corpus) == "set()"
