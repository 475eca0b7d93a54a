"""The default shuffle: how well it mixes, that it loses nothing, and that its orders last."""

import hashlib
import io
import json
import pickle
import shutil
import struct
import tarfile
from collections import Counter
from functools import partial
from itertools import islice, pairwise

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.cli import main
from shardloader.errors import CheckpointError, ConfigError, DataError

# The large corpus has pieces of several rows, and the small one pieces of one.
LARGE, LARGE_WINDOW, CLASS_ROWS = 100_000, 12_500, 500
SMALL, WINDOW = 600, 150
RECIPES = [32, sl.Buckets(32, 3), sl.Budget(128), sl.Packed(32, 4), sl.Concat(32, 4)]
TINY_BUDGET = 1000  # too small to open shards whole


def some_in_core(values, *core):
    """Parameters of which all but those at these places are left to the full run."""
    return [
        value if place in core else pytest.param(value, marks=pytest.mark.extras)
        for place, value in enumerate(values)
    ]


def ids_of(row):
    return list(range(row + 1, row + 2 + row * 5 % 7))


def table_of(start, stop):
    """Row n has the label n, and `ids_of(n)`."""
    rows = np.arange(start, stop)
    lengths = 1 + rows * 5 % 7
    offsets = np.append(0, lengths.cumsum())
    values = np.repeat(rows + 1 - offsets[:-1], lengths) + np.arange(offsets[-1])
    ids = pa.ListArray.from_arrays(offsets.astype(np.int32), values.astype(np.int32))
    return pa.table({"ids": ids, "label": rows})


def write_npz(path, table):
    ids = table["ids"].chunk(0)
    members = {"ids.values": ids.values, "ids.offsets": ids.offsets.cast(pa.int64())}
    np.savez(f"{path}.npz", label=table["label"], **members)


def write_arrow(path, table):
    with pa.ipc.new_file(f"{path}.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=len(table) // 3)


def write_parquet(path, table, group=50):
    pq.write_table(table, f"{path}.parquet", row_group_size=group)


def write_tar(path, table):
    with tarfile.open(f"{path}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for row in table.to_pylist():
            np.save(ids := io.BytesIO(), np.array(row["ids"], np.int32))
            for suffix, data in ("npy", ids.getvalue()), ("cls", b"%d" % row["label"]):
                member = tarfile.TarInfo(f"{row['label']}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_megatron(path, table):
    ids, rows = table["ids"].chunk(0), len(table)
    offsets = ids.offsets.to_numpy().astype(np.int64)
    ids.values.to_numpy().tofile(f"{path}.bin")
    arrays = np.diff(offsets).astype(np.int32), 4 * offsets[:-1], np.arange(rows + 1)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, rows, rows + 1)
    path.with_suffix(".idx").write_bytes(head + b"".join(own.tobytes() for own in arrays))


def write_documents(path, table):
    """The last token of each document becomes 0."""
    ids = table["ids"].chunk(0)
    tokens = ids.values.to_numpy().copy()
    tokens[ids.offsets.to_numpy()[1:] - 1] = 0
    np.save(f"{path}.npy", tokens)


def stored(folder, write, rows, shards):
    folder.mkdir(exist_ok=True)
    for number, bounds in enumerate(pairwise(rows * n // shards for n in range(shards + 1))):
        write(folder / f"s{number}", table_of(*bounds))
    return folder


def indexed(folder):
    assert not main(["index", str(folder)])
    return folder


class Dataset:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return {"ids": np.array(ids_of(row)), "label": row}


def source_of(kind, folder, rows, shards):
    """A source with the rows of `table_of`, and the `fields` that name its ragged field `ids`."""
    if kind == "in memory":
        return table_of(0, rows), None
    if kind == "items":
        return sl.Items(Dataset(rows), ids_length=1 + np.arange(rows) * 5 % 7), None
    if kind == "one file":
        return stored(folder, write_npz, rows, 1), None
    if kind == "indexed":
        return indexed(stored(folder, write_npz, rows, shards)), None
    if kind == "documents":
        return sl.Documents(stored(folder, write_documents, rows, shards), 0), {"ids": "tokens"}
    write, fields = {
        "npz": (write_npz, None),
        "arrow": (write_arrow, None),
        "parquet": (write_parquet, None),
        "tar": (write_tar, {"ids": "npy", "label": "cls"}),
        "megatron": (write_megatron, {"ids": "tokens"}),
    }[kind]
    return stored(folder, write, rows, shards), fields


MAPPED = ["npz", "indexed", "one file", "arrow", "megatron", "documents", "in memory", "items"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return indexed(stored(tmp_path_factory.mktemp("large"), write_npz, LARGE, 40))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return indexed(stored(tmp_path_factory.mktemp("small"), write_npz, SMALL, 5))


@pytest.fixture(scope="module")
def row_groups(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("groups"), write_parquet, SMALL, 4)


def load(source, recipe=32, **options):
    options = {"shuffle": True, "index": True, "window": WINDOW, "workers": 0, **options}
    return sl.load(source, recipe, **options)


def rows_of(batches):
    """The `_index` of each batch, without empty places."""
    return [batch["_index"][batch["_index"] >= 0].tolist() for batch in batches]


def flat(batches):
    return [row for rows in rows_of(batches) for row in rows]


def order_of(loader):
    len(loader)
    return loader.state_dict()["settings"]["shuffle"]


def mixing(batches, chosen=None, class_rows=CLASS_ROWS):
    """The distinct classes among 256 rows in a row, as a share of those in a true shuffle."""
    rows = []
    for batch in batches:
        rows += flat([batch])
        if len(rows) >= 2048:
            break
    chosen = np.arange(LARGE) if chosen is None else chosen
    fair = np.random.default_rng(0).permutation(chosen)
    found, best = (np.reshape(own[:2048], (8, 256)) // class_rows for own in (rows, fair))
    return sum(len(set(own)) for own in found) / sum(len(set(own)) for own in best)


class TestMixing:
    @pytest.mark.parametrize("kind", some_in_core(MAPPED, 1, 2, 6))
    def test_sorted_classes_are_mixed_from_every_source_with_every_recipe(self, tmp_path, kind):
        source, fields = source_of(kind, tmp_path, LARGE, 20)
        for recipe in RECIPES:
            with load(source, recipe, fields=fields, window=LARGE_WINDOW) as loader:
                assert mixing(loader) > 0.9, recipe

    @pytest.mark.extras
    def test_tars_and_flat_tokens_are_mixed(self, tmp_path):
        tars, fields = source_of("tar", tmp_path / "tars", 2100, 30)
        assert mixing(load(tars, fields=fields, window=512), np.arange(2100), 10) > 0.9
        np.save(tmp_path / "tokens.npy", np.zeros(4 * LARGE, np.uint16))
        assert mixing(load(sl.Tokens(tmp_path / "tokens.npy", 4), window=LARGE_WINDOW)) > 0.9

    def test_the_earlier_order_fails_the_same_measure(self, large, in_grouped_order):
        assert mixing(in_grouped_order(load(large, window=LARGE_WINDOW))) < 0.6

    def test_the_default_window_mixes_more_rows_than_it_holds(self):
        rows = 3 << 20
        with load(np.zeros(rows, np.int8), 256, window=None) as loader:
            assert mixing(loader, np.arange(rows), rows // 200) > 0.9

    @pytest.mark.parametrize("recipe", [32, sl.Budget(128)], ids=repr)
    @pytest.mark.parametrize(
        "steps",
        [None, sl.Steps(4), sl.Steps(4, total=99), sl.Steps(4, total=99, lanes=4)],
        ids=["epochs", "steps", "total", "lanes"],
    )
    def test_one_rank_of_several_gets_all_classes(self, large, recipe, steps):
        with load(large, recipe, window=LARGE_WINDOW, ranks=sl.Ranks(2, 4), steps=steps) as loader:
            assert mixing(loader) > 0.9

    @pytest.mark.parametrize("recipe", [32, sl.Budget(128)], ids=repr)
    def test_chosen_rows_and_mixes_are_mixed(self, large, recipe):
        every = np.arange(LARGE)
        halves = [(sl.Select(large, slice(None, None, 2)), 1), (table_of(0, LARGE // 2), 1)]
        for source, chosen in [
            (sl.Select(large, every % 3 > 0), every[every % 3 > 0]),
            (sl.Weighted(large, 1 + every % 3), every),
            (sl.Mix(halves), np.append(every[::2], LARGE + every[: LARGE // 2])),
        ]:
            with load(source, recipe, window=LARGE_WINDOW) as loader:
                assert mixing(loader, chosen) > 0.85, source

    def test_row_groups_come_from_all_shards(self, tmp_path):
        stored(tmp_path, write_parquet, 12_000, 60)
        with load(tmp_path, 1000, window=2000) as loader:
            assert order_of(loader) == "blocks"
            assert len({row // 200 for row in flat(islice(loader, 1))}) > 25

    def test_a_source_of_one_window_keeps_the_earlier_order(self, small):
        assert order_of(load(small, window=SMALL, recipe=50)) is True
        assert order_of(load(small)) == "scattered"


class TestLargeRowGroups:
    def test_the_default_window_grows_to_hold_eight(self, tmp_path):
        group = 1 << 18  # so that the usual window would hold four
        table = pa.table({"y": np.repeat(np.arange(10, dtype=np.int8), group)})
        write_parquet(tmp_path / "a", table, group)
        with load(tmp_path, 4096, window=None) as loader:
            assert len(set(next(iter(loader))["y"].tolist())) == 8

    @pytest.mark.extras
    def test_groups_too_large_to_mix_ask_for_a_window(self, tmp_path):
        group = 35_000_000
        table = pa.table({"y": np.zeros(group, bool)})
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=group)
        shutil.copy(tmp_path / "a.parquet", tmp_path / "b.parquet")
        with pytest.raises(ConfigError, match=r"a\.parquet: a row group.*window=70000000"):
            len(load(tmp_path, 1000, window=None))
        assert len(load(tmp_path, 1000, window=70_000_000)) == 70_000
        assert len(load(tmp_path, 1000, window=None, shuffle=False)) == 70_000


WAYS = [{"workers": "auto"}, {"cache": False}, {"memory_budget": TINY_BUDGET}]


class TestRows:
    @pytest.mark.parametrize("kind", some_in_core(["tar", "parquet", *MAPPED], 0, 1, 2, 5, 6))
    def test_each_comes_once_with_its_values_however_it_is_read(self, tmp_path, plain, kind):
        source, fields = source_of(kind, tmp_path, SMALL, 4)
        with load(source, sl.Budget(64), fields=fields) as loader:
            epochs = [list(loader), list(loader)]
        assert flat(epochs[0]) != flat(epochs[1])
        for batches in epochs:
            assert sorted(flat(batches)) == list(range(SMALL))
            for batch in plain(batches):
                assert batch.get("label", batch["_index"]) == batch["_index"]
                for row, ids, n in zip(
                    batch["_index"], batch["ids"], batch["ids_length"], strict=True
                ):
                    wanted = ids_of(row)[:-1] + [0] if kind == "documents" else ids_of(row)
                    assert (ids[:n], any(ids[n:])) == (wanted, False)
        for way in WAYS[kind == "items" :]:
            if kind not in ("parquet", "tar") or "memory_budget" not in way:  # they are decoded
                with load(source, sl.Budget(64), fields=fields, **way) as loader:
                    assert plain(loader) == plain(epochs[0]), way

    @pytest.mark.parametrize("recipe", some_in_core(RECIPES, 2), ids=repr)
    def test_pieces_of_several_rows_cover_the_source(self, large, recipe):
        with load(large, recipe, window=LARGE_WINDOW) as loader:
            length, batches = len(loader), list(loader)
        assert length == len(batches)
        rows = np.concatenate([batch["_index"].ravel() for batch in batches])
        assert set(rows.tolist()) - {-1} == set(range(LARGE))
        tokens = np.concatenate([batch["ids"].ravel() for batch in batches])
        wanted = table_of(0, LARGE)["ids"].chunk(0).values
        assert np.array_equal(np.sort(tokens[tokens > 0]), np.sort(wanted))

    @pytest.mark.extras
    def test_pieces_of_several_rows_are_the_same_when_read_one_by_one(self, large):
        first, second = (
            rows_of(islice(load(large, sl.Budget(4096), window=8192, **way), 3))
            for way in ({}, {"memory_budget": TINY_BUDGET})
        )
        assert first == second

    @pytest.mark.parametrize("way", some_in_core([{}, *WAYS, {"workers": (1, 1)}], 0, 1), ids=str)
    def test_text_nulls_casts_and_fields_side_by_side(self, tmp_path, plain, way):
        def write(path, table):
            rows = table["label"].to_pylist()
            more = {
                "text": [f"é{row}" * (row % 3) for row in rows],
                "maybe": [row if row % 4 else None for row in rows],
                "pair": pa.array([[row, -row] for row in rows], pa.list_(pa.int16(), 2)),
                "half": [row / 2 for row in rows],
            }
            write_arrow(path, pa.table({"ids": table["ids"], "label": rows, **more}))

        fields = {
            "ids": sl.Field(dtype="int64", pad=-1),
            "text": "text",
            "maybe": sl.Field(fill=-7),
            "pair": sl.Field(dtype="float32"),
            "both": sl.Field(["label", "half"], dtype="float32"),
        }
        with load(stored(tmp_path, write, SMALL, 4), 50, fields=fields, **way) as loader:
            batches = list(loader)
        assert rows_of(batches) == rows_of(load(tmp_path, 50, fields=["label"]))
        assert sorted(flat(batches)) == list(range(SMALL))
        assert (batches[0]["ids"].dtype, batches[0]["pair"].dtype) == (np.int64, np.float32)
        for batch in plain(batches):
            rows = batch["_index"]
            assert [[n for n in ids if n != -1] for ids in batch["ids"]] == list(map(ids_of, rows))
            assert batch["text"] == [f"é{row}" * (row % 3) for row in rows]
            assert batch["maybe"] == [row if row % 4 else -7 for row in rows]
            assert batch["pair"] == [[row, -row] for row in rows]
            assert batch["both"] == [[row, row / 2] for row in rows]

    @pytest.mark.parametrize("way", [{}, *WAYS], ids=str)
    def test_flat_tokens(self, tmp_path, plain, way):
        for number, tokens in enumerate(np.split(np.arange(4 * SMALL, dtype=np.uint16), 3)):
            tokens.tofile(tmp_path / f"s{number}.bin")
        with load(sl.Tokens(tmp_path / "*.bin", 4, dtype="uint16"), **way) as loader:
            batches = list(loader)
        assert sorted(flat(batches)) == list(range(SMALL))
        for batch in batches:
            assert np.array_equal(batch["tokens"], 4 * batch["_index"][:, None] + np.arange(4))

    @pytest.mark.parametrize("way", some_in_core([{}, {"transform": dict}, WAYS[2]], 0, 1), ids=str)
    @pytest.mark.parametrize("steps", [None, sl.Steps(2), sl.Steps(2, total=40)], ids=repr)
    def test_a_mix_tells_sources_and_truncation(self, small, steps, way):
        mix = sl.Mix({"mapped": (small, 1), "chosen": (sl.Select(small, slice(0, None, 2)), 1)})
        recipe = sl.Buckets(16, widths=[2, 5], too_long="truncate")
        with load(mix, recipe, steps=steps, **way) as loader:
            batches, stats = list(loader), loader.stats()
        lost = []
        for batch in batches:
            real = batch["_index"] >= 0
            assert np.array_equal(
                (batch["label"] + SMALL * batch["_source"])[real], batch["_index"][real]
            )
            lost += [max(len(ids_of(row)) - 5, 0) for row in batch["label"].tolist()]
        assert stats.truncated_rows == np.count_nonzero(lost) > 0
        assert stats.truncated_items == sum(lost)

    def test_worker_processes_give_the_same_stream(self, small, row_groups, plain):
        weighted = sl.Weighted(small, np.arange(SMALL) % 3)
        mix = sl.Mix([(weighted, 2), (row_groups, 1), (table_of(0, SMALL), 1)], rows=1000)
        with load(mix, sl.Budget(64), workers=(1, 1)) as loader:
            assert order_of(loader) == "scattered blocks scattered"
            assert plain(loader) == plain(load(mix, sl.Budget(64)))


def sources_over(small, row_groups):
    weights = np.arange(SMALL) % 5
    return {
        "scattered": small,
        "blocks": row_groups,
        "select": sl.Select(small, weights > 1),
        "weighted": sl.Weighted(small, weights, rows=700),
        "weighted blocks": sl.Weighted(row_groups, weights, rows=700),
        "mix": sl.Mix([(small, 3), (row_groups, 1), (table_of(0, 9), 1)], rows=900),
    }


@pytest.fixture(
    params=some_in_core(
        ["weighted", "mix", "scattered", "blocks", "select", "weighted blocks"], 0, 1
    )
)
def source(request, small, row_groups):
    return sources_over(small, row_groups)[request.param]


class TestRanksAndCheckpoints:
    @pytest.mark.parametrize("recipe", some_in_core(RECIPES, 3), ids=repr)
    def test_ranks_divide_the_batches_that_len_counts(self, source, recipe):
        parts = []
        for rank in range(2):
            with load(source, recipe, ranks=sl.Ranks(rank, 2, "uneven")) as loader:
                loader.set_epoch(1)
                length, batches = len(loader), rows_of(loader)
            assert length == len(batches)
            parts += batches
        with load(source, recipe) as loader:
            loader.set_epoch(1)
            assert parts == rows_of(loader)

    @pytest.mark.parametrize("steps", [None, sl.Steps(2, total=30, lanes=2)], ids=repr)
    def test_states_and_pickles_go_on_exactly(self, source, steps):
        first, second = (load(source, sl.Budget(64), steps=steps) for _ in range(2))
        batches = iter(first)
        assert len(list(islice(batches, 13))) == 13
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        third = pickle.loads(pickle.dumps(first))
        rest = rows_of(batches) + rows_of(first)
        assert rest == rows_of(second) + rows_of(second) == rows_of(third) + rows_of(third)

    def test_another_world_size_gets_the_rest_of_the_epoch(self, source):
        def rank_of(rank, world_size):
            return load(source, sl.Budget(64), ranks=sl.Ranks(rank, world_size))

        rows = []
        for rank in range(2):
            rows += flat(islice(loader := rank_of(rank, 2), 5))
        for rank in range(3):
            (resumed := rank_of(rank, 3)).load_state_dict(loader.state_dict())
            rows += flat(resumed)
        assert sorted(rows) == sorted(flat(rank_of(0, 1)))

    @pytest.mark.parametrize("recipe", [32, sl.Budget(64)], ids=repr)
    @pytest.mark.parametrize("to_remote", [True, False])
    def test_data_that_moves_keeps_the_order_of_its_checkpoint(self, small, recipe, to_remote):
        url, memory = f"memory://{small.name}", fsspec.filesystem("memory")
        memory.put(str(small), url, recursive=True)
        try:
            places = (small, url) if to_remote else (url, small)
            before, after = (load(place, recipe) for place in places)
            assert order_of(before) != order_of(after)
            batches = iter(before)
            next(batches)
            after.load_state_dict(before.state_dict())
            assert rows_of(after) + rows_of(after) == rows_of(batches) + rows_of(before)
        finally:
            memory.rm(url, recursive=True)

    def test_a_mix_may_gain_a_source_and_may_not_lose_one(self, small, row_groups):
        def mix_of(**sources):
            return load(sl.Mix(sources), steps=sl.Steps(2, total=20))

        before = mix_of(a=(small, 1))
        found = rows_of(islice(before, 10))
        after, scheduled = (mix_of(a=(small, 1), b=(row_groups, {5: 1})) for _ in range(2))
        after.load_state_dict(before.state_dict(), allow_changes=True)
        assert found + rows_of(after) == rows_of(scheduled)
        with pytest.raises(CheckpointError, match="retire one with a weight of 0"):
            before.load_state_dict(after.state_dict(), allow_changes=True)

    def test_a_refused_state_leaves_the_order_alone(self, small, in_grouped_order):
        loader = load(small)
        with pytest.raises(CheckpointError, match="seed"):
            loader.load_state_dict(in_grouped_order(load(small, seed=1)).state_dict())
        assert rows_of(loader) == rows_of(load(small))


class TestTheEarlierOrder:
    @pytest.fixture
    def epochs(self, small, in_grouped_order):
        loader = in_grouped_order(load(small, sl.Budget(64)))
        epochs = [rows_of(loader) for _ in range(3)]
        assert epochs[0] != rows_of(load(small, sl.Budget(64)))
        return epochs

    def test_it_lasts_through_later_states_and_pickles(self, small, in_grouped_order, epochs):
        loader, resumed = in_grouped_order(load(small, sl.Budget(64))), load(small, sl.Budget(64))
        assert rows_of(loader) == epochs[0]
        assert order_of(loader) is True
        assert rows_of(resumed) != epochs[0]  # it has workers and a cache in its own order
        resumed.load_state_dict(loader.state_dict())
        for each in resumed, pickle.loads(pickle.dumps(loader)):
            assert [rows_of(each), rows_of(each)] == epochs[1:]

    @pytest.mark.parametrize("used_before", [False, True])
    def test_the_pipe_of_the_loader_and_its_splits_have_it(
        self, small, in_grouped_order, epochs, used_before
    ):
        loader = load(small, sl.Budget(64))
        if used_before:
            assert rows_of(loader.pipe.cursor()) != epochs[0]
        pipe = in_grouped_order(loader).pipe
        assert rows_of(pipe.repeat(3)) == [rows for epoch in epochs for rows in epoch]
        splits = pipe.split(3, 1)
        for parts in splits, pickle.loads(pickle.dumps(splits)):
            assert [rows for part in parts for rows in rows_of(part)] == epochs[1]

    def test_a_later_state_brings_the_new_order_back(self, small, in_grouped_order):
        loader = in_grouped_order(load(small))
        next(iter(loader))
        loader.load_state_dict(load(small).state_dict())
        assert rows_of(loader) == rows_of(load(small))


def remove(path):
    path.unlink()


def cut(path):
    with path.open("r+b") as file:
        file.truncate(100)


def overwrite(path):
    path.write_bytes(b"\xff" * path.stat().st_size)


@pytest.mark.parametrize("damage", some_in_core([remove, cut, overwrite], 1))
class TestSkipping:
    KEPT = (*range(360), *range(480, SMALL))  # all but the rows of s3.npz

    @pytest.fixture
    def folder(self, small, tmp_path):
        return shutil.copytree(small, tmp_path / "copy")

    @pytest.mark.parametrize("saved_lengths", [True, False])
    @pytest.mark.parametrize("recipe", [32, sl.Budget(64)], ids=repr)
    def test_one_rank_loses_only_the_bad_shard(self, folder, damage, recipe, saved_lengths):
        damage(folder / "s3.npz")
        if not saved_lengths:
            remove(folder / "manifest.lengths")
        with load(folder, recipe, on_error="skip") as loader:
            assert sorted(flat(loader)) == list(self.KEPT)
            assert (loader.stats().skipped_rows, loader.stats().skipped_shards) == (120, 1)
        with pytest.raises(DataError, match=r"s3\.npz"):
            list(load(folder, recipe))

    @pytest.mark.parametrize("way", [{}, WAYS[2]], ids=str)
    def test_ranks_keep_their_planned_batches(self, folder, damage, way):
        def rank_of(rank):
            return load(folder, sl.Packed(32, 4), ranks=sl.Ranks(rank, 2), on_error="skip", **way)

        planned = [rows_of(rank_of(rank)) for rank in range(2)]
        damage(folder / "s3.npz")
        for rank, batches in enumerate(planned):
            assert list(map(sorted, rows_of(rank_of(rank)))) == [
                sorted(set(rows).intersection(self.KEPT)) for rows in batches
            ]

    def test_ranks_that_cannot_count_are_told_to_index(self, folder, damage):
        damage(folder / "s3.npz")
        remove(folder / "manifest.lengths")
        with pytest.raises(DataError, match=r"(?s)s3\.npz.*run `shardloader index` on the folder"):
            list(load(folder, sl.Budget(64), ranks=sl.Ranks(0, 2), on_error="skip"))

    @pytest.mark.parametrize("way", [{}, *WAYS], ids=str)
    def test_a_shard_that_is_damaged_between_epochs(self, folder, damage, way):
        with load(folder, sl.Budget(64), on_error="skip", **way) as loader:
            assert len(flat(loader)) == SMALL
            damage(folder / "s3.npz")
            batches = list(loader)
        assert set(self.KEPT) <= set(flat(batches))
        for batch in batches:
            assert np.array_equal(batch["label"], batch["_index"])
            assert np.array_equal(batch["ids"][:, 0], batch["_index"] + 1)

    @pytest.mark.parametrize("recipe", [32, sl.Budget(64)], ids=repr)
    def test_a_shard_that_is_put_back_is_read_again(self, small, folder, damage, recipe):
        damage(folder / "s3.npz")
        with load(folder, recipe, on_error="skip") as loader:
            assert sorted(flat(loader)) == list(self.KEPT)
            shutil.copy(small / "s3.npz", folder)
            assert sorted(flat(loader)) == list(range(SMALL))

    def test_without_saved_lengths_a_position_needs_the_same_bad_shards(
        self, small, folder, damage
    ):
        (folder / "manifest.lengths").unlink()
        make = partial(load, folder, sl.Budget(64), on_error="skip")
        with make() as loader:
            at_start, before = loader.state_dict(), flat(islice(loader, 15))
            midway, pickled = loader.state_dict(), pickle.dumps(loader)
        damage(folder / "s3.npz")
        rows = before + flat(pickle.loads(pickled))
        assert len(rows) == len(set(rows)) and set(rows) >= set(self.KEPT)
        with make() as loader:
            with pytest.raises(sl.CheckpointError, match=r"s3\.npz.*put the files back"):
                loader.load_state_dict(midway)
            loader.load_state_dict(at_start)
            before, midway = flat(islice(loader, 15)), loader.state_dict()
        with make() as loader:
            loader.load_state_dict(midway)
            shutil.copy(small / "s3.npz", folder)
            assert sorted(before + flat(loader)) == sorted(flat(loader)) == list(self.KEPT)
        with pytest.raises(sl.CheckpointError, match=r"s3\.npz"):
            make().load_state_dict(midway)


@pytest.mark.parametrize("workers", [0, "auto"])
def test_a_bad_row_does_not_cost_its_whole_shard(tmp_path, workers):
    table = pa.table({"x": [None if row == 700 else row for row in range(1200)]})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    settings = {"shuffle": True, "window": 600, "on_error": "skip", "workers": workers}
    with sl.load(tmp_path, 100, **settings) as loader:
        rows = np.concatenate([batch["x"] for batch in loader])
        assert len(np.unique(rows)) == len(rows) == 1200 - loader.stats().skipped_rows
    assert 900 < len(rows) < 1200


def test_with_a_total_a_source_is_shuffled_alike_whatever_joins_later(small, tmp_path):
    later = {"b": (stored(tmp_path / "b", write_npz, 900, 5), {5: 1})}

    def run(**others):
        mix = sl.Mix({"a": (small, 1), **others})
        return load(mix, 8, steps=sl.Steps(2, total=30), window=SMALL + 100)

    alone, whole, resumed = run(), rows_of(run(**later)), run(**later)
    first = rows_of(islice(alone, 10))
    resumed.load_state_dict(alone.state_dict(), allow_changes=True)
    assert first + rows_of(resumed) == whole and order_of(resumed) == "grouped scattered fine"


@pytest.mark.parametrize("recipe", RECIPES[1:], ids=repr)
def test_saved_lengths_count_the_batches_with_no_shard(small, tmp_path, recipe):
    for name in "manifest.json", "manifest.lengths":
        shutil.copy(small / name, tmp_path)
    for shard in small.glob("*.npz"):
        (tmp_path / shard.name).write_bytes(bytes(shard.stat().st_size))
    ranks = sl.Ranks(1, 2)
    assert len(load(tmp_path, recipe, ranks=ranks)) == len(list(load(small, recipe, ranks=ranks)))


class TestChoicesAgainstAModel:
    """Weights come in runs, so that some pieces have no chosen row and others many draws."""

    runs = st.lists(
        st.tuples(st.sampled_from([0, 0, 1, 2, 7, 300]), st.integers(1, 150)),
        min_size=1,
        max_size=8,
    ).filter(lambda runs: any(weight for weight, _ in runs))
    recipes = st.sampled_from([7, sl.Budget(64)])

    @staticmethod
    def epochs(source, recipe, window, seed):
        with load(source, recipe, window=window, seed=seed) as loader:
            for _ in range(2):
                length, batches = len(loader), list(loader)
                assert length == len(batches)
                assert all(np.array_equal(b["ids"][:, 0], b["_index"] + 1) for b in batches)
                yield Counter(flat(batches))

    @settings(max_examples=15)
    @given(runs, recipes, st.integers(40, 400), st.integers(0, 9))
    def test_select_gives_each_chosen_row_once(self, small, runs, recipe, window, seed):
        mask = np.resize(np.repeat(*zip(*runs, strict=True)), SMALL) > 0
        mask[seed] = True
        for counts in self.epochs(sl.Select(small, mask), recipe, window, seed):
            assert counts == Counter(row for row in range(SMALL) if mask[row])

    @settings(max_examples=15)
    @given(runs, recipes, st.integers(40, 400), st.integers(0, 9), st.integers(1, 1000))
    def test_weighted_rounds_each_due_up_or_down(self, small, runs, recipe, window, seed, rows):
        weights = np.resize(np.repeat(*zip(*runs, strict=True)), SMALL).tolist()
        weights[seed] += 1
        total = sum(weights)
        for counts in self.epochs(
            sl.Weighted(small, np.array(weights), rows), recipe, window, seed
        ):
            assert counts.total() == rows
            for row, weight in enumerate(weights):
                assert weight * rows // total <= counts[row] <= -(-weight * rows // total)

    @pytest.mark.parametrize("rows", [400, 6400, 51_200])
    @pytest.mark.parametrize("stretch", [1, 64, 12_800], ids=["rows", "pieces", "sorted"])
    def test_each_epoch_has_the_shares_of_periodic_labels(self, rows, stretch):
        label, weights = np.arange(51_200) // stretch % 4, np.array([1, 2, 3, 10])
        source, due = sl.Weighted({"label": label}, weights[label], rows), weights * rows / 16
        with load(source, 100, window=rows // 4) as loader:
            counts = [np.bincount(label[flat(loader)], minlength=4) for _ in range(8)]
        # Independent draws would give 1 on average.
        assert np.mean((counts - due) ** 2 / (due * (1 - due / rows))) < 2

    def test_each_row_comes_as_often_as_it_is_due_over_many_epochs(self):
        weights = (1 + np.arange(320) % 3) * np.repeat([1, 0, 30, 0.5, 9], 64)
        source = sl.Weighted({"label": np.arange(320)}, weights, 40)
        with load(source, 20, window=20) as loader:
            drawn = np.concatenate([flat(loader) for _ in range(300)])
        due = weights * len(drawn) / weights.sum()
        assert (abs(np.bincount(drawn, minlength=320) - due) <= 5 * np.sqrt(due)).all()


def digest_of(loader, batches=None):
    """Of two epochs, or of as many batches."""
    with loader:
        rows = rows_of(islice(loader, batches)) if batches else rows_of(loader) + rows_of(loader)
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:8]


class TestOrdersNeverChange:
    """Checkpoints rely on these. Never record them again to make a test pass."""

    @pytest.mark.parametrize(
        ("name", "wanted"),
        [
            ("scattered", "849e5900 485450ff 9be3b9a7 c44d9985"),
            ("blocks", "ee866319 5d07f936 48882b6c 8816f245"),
            ("select", "16f7feba 3538f419 176ec1f5 3842cdc9"),
            ("weighted", "3076c586 69d36679 d2ae301a d83b2908"),
            ("weighted blocks", "adc2e307 f03eeac1 5b8c6dbe c33fdfca"),
            ("mix", "3f4a5459 840f2cb5 a54d3b1f 58c22514"),
        ],
    )
    def test_by_rows_by_length_and_in_lanes(self, small, row_groups, name, wanted):
        source = sources_over(small, row_groups)[name]
        found = [
            digest_of(load(source, recipe, steps=steps))
            for steps in (None, sl.Steps(2, total=30, lanes=2))
            for recipe in (32, sl.Budget(128))
        ]
        assert " ".join(found) == wanted

    def test_pieces_of_several_rows(self, large):
        every = np.arange(LARGE)
        sources = large, sl.Select(large, every % 3 > 0), sl.Weighted(large, every % 5)
        found = [digest_of(load(own, sl.Budget(4096), window=LARGE_WINDOW)) for own in sources]
        lanes = sl.Steps(2, total=60, lanes=2)
        found.append(digest_of(load(large, 1024, window=LARGE_WINDOW, steps=lanes)))
        assert " ".join(found) == "4871d52f e3f65d10 907b9757 fe79628b"

    @pytest.mark.extras
    def test_more_shards_than_are_shuffled_together(self, tmp_path):
        for number in range(1100):
            np.save(tmp_path / f"s{number}.npy", np.arange(4))
        batches = list(load(tmp_path, 100, window=1100))
        assert sorted(flat(batches)) == list(range(4400))
        assert len({row // 4 for row in flat(batches[:22])}) == 550  # two even groups
        assert hashlib.sha256(json.dumps(rows_of(batches)).encode()).hexdigest()[:8] == "e4f4160b"


@pytest.mark.parametrize(
    ("rows", "small", "steps"),
    [
        (50_000, 1000, None),
        (200_000, 5000, sl.Steps(1, total=100)),
        (2_000_000, 5000, sl.Steps(1, total=100)),
        (200_000, 0, sl.Steps(8, total=20, lanes=8)),
    ],
)
def test_a_source_of_which_a_window_has_only_a_part_is_mixed_though_it_would_fit(
    rows, small, steps
):
    source = {"y": np.arange(rows) * 100 // rows}
    source = sl.Mix([(source, 1), ({"y": np.full(small, -1)}, 3)]) if small else source
    ranks = None if small else sl.Ranks(0, 8)
    with sl.load(source, 256, shuffle=True, steps=steps, ranks=ranks) as loader:
        labels = np.concatenate([batch["y"] for batch in loader])
    stretches = labels[labels >= 0][:4096].reshape(-1, 512)
    assert np.mean([len(set(own)) for own in stretches]) > 90


@pytest.mark.parametrize("options", [{}, {"memory_budget": 700_000}, {"workers": (1, 1)}])
@pytest.mark.parametrize("steps", [None, sl.Steps(1, total=40)])
def test_so_is_one_row_group_that_would_fit(tmp_path, steps, options):
    for name, labels in ("a", np.arange(40_000) // 400), ("b", np.full(5000, -1)):
        pq.write_table(pa.table({"y": labels}), tmp_path / f"{name}.parquet")
    mix = sl.Mix([(tmp_path / "a.parquet", 1), (tmp_path / "b.parquet", 1)])
    with sl.load(mix, 256, shuffle=True, steps=steps, index=True, **options) as loader:
        batches = list(loader)
    labels, rows = (np.concatenate([batch[key] for batch in batches]) for key in ("y", "_index"))
    assert np.array_equal(labels, np.where(rows < 40_000, rows // 400, -1))
    assert len(set(own := rows[rows < 40_000])) == len(own)
    assert len(set(labels[labels >= 0][:512])) > 90
