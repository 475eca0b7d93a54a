"""`Rows(group=)` gives each batch one value, and keeps the adjacent rows of a query together."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl

SIZE = 6
QUERY = np.repeat(np.random.RandomState(0).permutation(70) - 9, np.arange(70) % SIZE + 1)
ROWS = len(QUERY)
TABLE = {
    "row": np.arange(ROWS),
    "query": QUERY,
    "text": [f"q{query}" for query in QUERY],
    "ratio": np.array([0.5, 1.5, np.nan])[np.arange(ROWS) % 7 % 3],
}
BY_QUERY = sl.Rows(SIZE, group="query")


def queries(rows=TABLE["row"]):
    return [rows[QUERY[rows] == query].tolist() for query in dict.fromkeys(QUERY[rows])]


def load(source=TABLE, recipe=BY_QUERY, **options):
    return sl.load(source, recipe, **{"fields": ["row"], "workers": 0, **options})


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


def unordered(batches):
    return sorted(map(sorted, batches))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Queries lie across the ends of the files and of the row groups."""
    npz, parquet = tmp_path_factory.mktemp("npz"), tmp_path_factory.mktemp("parquet")
    for start in range(0, ROWS, 83):
        part = {name: values[start : start + 83] for name, values in TABLE.items()}
        np.savez(npz / f"{start:03}.npz", **part)
        pq.write_table(pa.table(part), parquet / f"{start:03}.parquet", row_group_size=17)
    return {"memory": TABLE, "npz": npz, "parquet": parquet}


@pytest.mark.parametrize("window", [None, 40, 1])
@pytest.mark.parametrize("kind", ["memory", "npz", "parquet"])
def test_each_query_is_one_batch(sources, kind, window):
    assert rows_of(load(sources[kind], window=window)) == queries()
    loader = load(sources[kind], window=window, shuffle=True)
    length, first, second = len(loader), rows_of(loader), rows_of(loader)
    assert unordered(first) == unordered(second) == sorted(queries())
    assert length == len(first) and first != second


@pytest.mark.parametrize(
    ("source", "group", "fields"),
    [
        (TABLE, "text", ["row"]),
        (TABLE, "q", {"row": "row", "q": "query"}),
        (TABLE, lambda columns: columns["query"] * 0.25, ["row"]),
        (sl.Items([{"row": row} for row in range(ROWS)], q=TABLE["text"]), "q", None),
    ],
)
def test_kinds_of_group_also_in_a_pickle(source, group, fields):
    loader = load(source, sl.Rows(SIZE, group=group), fields=fields, window=40, shuffle=True)
    batches = [next(iter(loader))]
    batches += pickle.loads(pickle.dumps(loader))
    assert unordered(rows_of(batches)) == sorted(queries())


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
def test_each_value_has_its_own_last_batch(last, shuffle):
    loader = load(TABLE, sl.Rows(8, last, group="ratio"), shuffle=shuffle)
    rows = [batch["row"][batch.get("_valid", ...)] for batch in loader]
    assert all(len(np.unique(TABLE["ratio"][own])) == 1 for own in rows)
    counts = np.unique(TABLE["ratio"], return_counts=True)[1]
    short = [] if last == "drop" else [count % 8 for count in counts if count % 8]
    assert sorted(map(len, rows)) == sorted(short) + [8] * (counts // 8).sum()
    assert len(set(np.concatenate(rows))) == ROWS - loader.stats().dropped_rows
    assert last == "keep" or {len(batch["row"]) for batch in loader} == {8}


def test_selections(sources):
    odd = sl.Select(sources["npz"], lambda columns: columns["row"] % 3 > 0)
    wanted = queries(np.flatnonzero(TABLE["row"] % 3))
    assert unordered(rows_of(load(odd, window=20, shuffle=True))) == sorted(wanted)
    drawn = rows_of(load(sl.Weighted(TABLE, "row"), window=50, shuffle=True))
    assert sum(map(len, drawn)) == ROWS and all(len({*QUERY[own]}) == 1 for own in drawn)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_keeps_queries_whole_from_epoch_to_epoch(shuffle):
    other = {"row": TABLE["row"] + ROWS, "query": QUERY + 100}
    loader = load(sl.Mix([(TABLE, 2), (other, 1)], rows=90), window=25, shuffle=shuffle)
    batches = [batch for _ in range(3) for batch in rows_of(loader)]
    assert all(sorted(row % ROWS for row in batch) in queries() for batch in batches)
    assert max(Counter(row for batch in batches for row in batch).values()) == 1


@pytest.mark.parametrize("steps", [None, sl.Steps(2), sl.Steps(2, total=40)])
def test_one_source_a_batch(steps):
    parts = {"a": ({"ids": [[1, 1]] * 60 + [[1]]}, 2), "b": ({"ids": [[2, 2, 2], [2]] * 30}, 1)}
    options = {"shuffle": True, "window": 40, "steps": steps, "index": True, "workers": 0}
    loader = sl.load(sl.Mix(parts), sl.Rows(4, group="_source"), **options)
    tokens = Counter()
    for batch in loader:
        assert len(set(batch["_source"].tolist())) == 1
        tokens["ab"[batch["ids"][0, 0] - 1]] += batch["ids_length"].sum()
    assert {name: own.tokens for name, own in loader.stats().sources.items()} == tokens


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("tail", ["split", "repeat", "drop", "uneven"])
def test_ranks(tail, shuffle):
    options = {"window": 40, "shuffle": shuffle}
    ranks = [rows_of(load(ranks=sl.Ranks(n, 3, tail=tail), **options)) for n in range(3)]
    batches = unordered(batch for own in ranks for batch in own)
    assert len(batches) == {"drop": 69, "uneven": 70}.get(tail, 72)
    assert all(len({*QUERY[batch]}) == 1 for batch in batches)
    if tail == "split":
        assert sorted(row for batch in batches for row in batch) == list(range(ROWS))
    else:
        assert all(batch in queries() for batch in batches)


@pytest.mark.parametrize("steps", [None, sl.Steps(2), sl.Steps(4, total=30)])
def test_checkpoints(sources, steps):
    def make(recipe=BY_QUERY):
        return load(sources["npz"], recipe, window=40, shuffle=True, steps=steps)

    whole, loader, resumed = rows_of(make()), make(), make()
    assert all(len({*QUERY[batch]}) == 1 for batch in whole)
    assert (steps and steps.total) or unordered(whole) == sorted(queries())
    batches = iter(loader)
    first = rows_of(next(batches) for _ in range(12))
    resumed.load_state_dict(loader.state_dict())
    assert first + rows_of(resumed) == whole
    with pytest.raises(sl.CheckpointError):
        make(sl.Rows(SIZE, group="ratio")).load_state_dict(loader.state_dict())


def test_a_skipped_item_leaves_the_rest_of_its_query():
    def failing(row):
        if row["row"] == 4:
            raise ValueError("bad")
        return row

    batches = rows_of(load(transform=failing, on_error="skip", window=40, shuffle=True))
    assert unordered(batches) == sorted(queries(np.delete(TABLE["row"], 4)))


def test_as_a_batch_sampler():
    dataset = [{"query": text} for text in TABLE["text"]]
    assert list(BY_QUERY(dataset)) == queries()
    assert unordered(BY_QUERY(dataset, shuffle=True, seed=1)) == sorted(queries())
    assert list(sl.Rows(2, group="0")([(5, "a"), (6, "b"), (5, "c")])) == [[0, 2], [1]]


def test_the_text_in_checkpoints():
    assert repr(sl.Rows(4, "drop")) == "Rows(4, last='drop')"
    assert repr(BY_QUERY) == "Rows(6, group='query')"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sl.Rows(2, group=["a", "b"]), "combine several fields"),
        (lambda: load(recipe=sl.Rows(2, group="absent")), "absent"),
        (lambda: load({"row": [0, 1], "query": [[1], [1, 2]]}), "a number or a text"),
        (lambda: load(sl.Mix([(TABLE, 1)], unit="tokens")), "weights of rows"),
        (lambda: sl.Rows(2, group=len)([1]), "name a field"),
        (lambda: BY_QUERY([{"x": 1}]), "those are 'x'"),
    ],
)
def test_refusals(make, words):
    with pytest.raises(sl.ConfigError, match=words):
        make()


def test_a_run_with_a_total_parts_few_queries():
    loader = load(window=100, shuffle=True, steps=sl.Steps(1, total=60))
    assert sum(sorted(batch) not in queries() for batch in rows_of(loader)) <= 12


def test_a_run_may_change_its_size_but_not_its_group():
    def make(recipe):
        return load(TABLE, recipe, window=40, shuffle=True, steps=sl.Steps(2, total=20))

    def by_query(columns):
        return columns["query"]

    loader, larger = make(sl.Rows(2, group=by_query)), make(sl.Rows(4, group=by_query))
    batches = iter(loader)
    rows = rows_of(next(batches) for _ in range(6))
    larger.load_state_dict(loader.state_dict(), allow_changes=True)
    rows += rows_of(larger)
    assert all(len({*QUERY[batch]}) == 1 for batch in rows) and max(map(len, rows)) > 2
    assert max(Counter(row for batch in rows for row in batch).values()) == 1
    with pytest.raises(sl.CheckpointError):
        make(sl.Rows(2)).load_state_dict(loader.state_dict(), allow_changes=True)
