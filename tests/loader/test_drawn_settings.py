"""Drawn combinations of source, selection, mix, recipe, ranks, steps, damage and resume.

A loader on one rank over sound data is checked against the rows that are due. The drawn loader is
then checked against that one.
"""

import json
import math
import os
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.prep.manifests import index

SIZES, OTHER = [17, 9, 22], [11]
ROWS, LONGEST = sum(SIZES), 12
#: The rows that each kind of damage costs.
BAD = {
    None: set(),
    "shard": set(range(17, 26)),
    "nulls": {0, 1, 2, 3, 20, 47},
    "transform": {4, 5, 6, 7, 30},
}
#: Each kind of source, with the damage that it can have.
KINDS = {
    "npz": ["shard"],
    "parquet": ["shard", "nulls"],
    "arrow": ["nulls"],
    "table": ["nulls"],
    "items": [],
}
RECIPES = [
    *(sl.Rows(size, last) for size, last in [(1, "keep"), (4, "keep"), (5, "drop"), (3, "pad")]),
    *(sl.Rows(20), sl.Buckets(4, 3), sl.Buckets(3, 2, last="drop")),
    *(sl.Buckets(2, widths=[4, 9], last="drop"), sl.Buckets(4, widths=[6, 12], last="pad")),
    *(sl.Budget(24), sl.Budget(8), sl.Budget(9, too_long="drop")),
    *(sl.Packed(16, 2), sl.Packed(10, 1), sl.Concat(5, 1), sl.Concat(16, 2)),
]
# Settings that cannot work, and are refused.
REFUSALS = "leaves none", "cannot make enough", "lanes that each need one", "drops every row"


def tokens(row):
    """Each tells its row and its place there."""
    return [100 * row + place + 1 for place in range(row * 7 % (LONGEST + 1))]


def table_of(rows, nulls):
    ids = [[None, *tokens(n)[1:]] if n in nulls and n % 2 else tokens(n) for n in rows]
    labels = [None if n in nulls and not n % 2 else n for n in rows]
    return pa.table({"ids": pa.array(ids, pa.list_(pa.int64())), "label": labels})


def stored(folder, kind, sizes, first, damage):
    rows, nulls = range(first, first + sum(sizes)), BAD["nulls"] if damage == "nulls" else ()
    if kind == "table":
        return table_of(rows, nulls)
    if kind == "items":
        items = [{"ids": np.array(tokens(n), np.int64), "label": n} for n in rows]
        return sl.Items(items, ids_length=[len(item["ids"]) for item in items])
    for number, size in enumerate(sizes):
        own, path = range(first, first := first + size), folder / f"{number}.{kind}"
        table = table_of(own, nulls)
        if kind == "parquet":
            pq.write_table(table, path, row_group_size=6)
        elif kind == "arrow":
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
        else:
            ids = table["ids"].combine_chunks()
            np.savez(path, label=own, **{"ids.values": ids.values, "ids.offsets": ids.offsets})
    if kind != "arrow":
        index(str(folder))
    if damage == "shard":
        os.truncate(folder / f"1.{kind}", 100)
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    made = {}
    for kind, faults in KINDS.items():
        for damage in (None, *faults):
            made[kind, damage] = stored(tmp_path_factory.mktemp(kind), kind, SIZES, 0, damage)
        made[kind, "transform"] = made[kind, None]
        made[kind, "other"] = stored(tmp_path_factory.mktemp(kind), kind, OTHER, ROWS, None)
    return made


@st.composite
def cases(draw):
    def one(*values):
        return draw(st.sampled_from(values))

    case = SimpleNamespace(kind=one(*KINDS), recipe=one(*RECIPES), steps=None)
    case.damage = one(None, "transform", *KINDS[case.kind])
    case.times = one(None, [1, 0], [0, 1, 1], [2, 0, 1])  # how often each row of a cycle is chosen
    case.mix = one(None, None, (1, 1, None, False), (3, 0.7, 31, True), (0.2, 9, 50, True))
    case.shuffle, case.window, case.seed = one(False, True), one(None, 7, 20), one(0, 1, 2)
    case.worlds, case.tail = (one(1, 2, 3), one(1, 2, 3)), one("repeat", "split", "drop", "uneven")
    if draw(st.booleans()):
        case.steps = sl.Steps(6, total=one(None, 5), lanes=one(1, 2, 6), balance=one(True, False))
        case.tail = one("repeat", "drop")
    case.epoch, case.stop = one(0, 1, 5), one(0, 1, 2, 5)
    return case


def times_of(case):
    """How often a pass over the first source takes each row."""
    return np.resize(case.times or [1], ROWS)


def fail_on_some(row):
    return {**row, "label": int(row["label"]) // int(row["label"] not in BAD["transform"])}


def loaders(sources, case, damage, world_size, steps, tail):
    source, times = sources[case.kind, damage], times_of(case)
    if times.max() > 1:
        source = sl.Weighted(source, times, rows=times.sum())
    elif case.times:
        source = sl.Select(source, times > 0)
    if case.mix:
        first, second, rows, named = case.mix
        pairs = {"a": (source, first), "b": (sources[case.kind, "other"], second)}
        source = sl.Mix(pairs if named else list(pairs.values()), rows)
    options = {"shuffle": case.shuffle, "window": case.window, "seed": case.seed, "steps": steps}
    options |= {"index": True, "workers": 0, "transform": None}
    if case.damage or case.recipe._by_length:
        options["on_error"] = "skip"
    if damage == "transform":
        options["transform"] = fail_on_some
    made = [
        sl.load(source, case.recipe, ranks=sl.Ranks(rank, world_size, tail), **options)
        for rank in range(world_size)
    ]
    for loader in made:
        loader.set_epoch(case.epoch)
    return made


def read(ranks, count=None):
    """For each rank, its batches: their rows, their tokens, and whether they are repeats."""

    def plain(batch):
        rows = batch["label"][batch["_index"] >= 0].tolist()
        return rows, batch["ids"][batch["ids"] > 0].tolist(), not rows

    return [list(map(plain, islice(loader, count))) for loader in ranks]


def units(case, batches):
    """What must come once: each token, and each row unless it may be cut. Row n is 100 * n."""
    fresh = [batch for own in batches for batch in own if not batch[2]]
    found = Counter(token for _, own, _ in fresh for token in own)
    if not isinstance(case.recipe, sl.Concat):
        found.update(100 * row for rows, _, _ in fresh for row in rows)
    return found


def in_steps(batches):
    """The batches of all ranks, in the order of steps of six."""
    each = 6 // len(batches)
    return [b for at in range(0, len(batches[0]), each) for own in batches for b in own[at:][:each]]


def total(ranks, name):
    return sum(getattr(loader.stats(), name) for loader in ranks)


def check_against_model(case, loader, batches):
    """For an epoch of sound data on one rank. Returns the number of rows that are planned."""
    due = dict(enumerate([*times_of(case).tolist(), *[1] * OTHER[0] * bool(case.mix)]))
    planned, stats = (case.mix and case.mix[2]) or sum(due.values()), loader.stats()
    assert stats.rows + stats.dropped_rows + stats.skipped_rows == planned
    found, concat = units(case, batches), isinstance(case.recipe, sl.Concat)
    counts = {n: found[100 * n + concat] for n in due}
    assert all(found[token] == counts[n] for n in due for token in tokens(n))
    assert sum(counts.values()) == stats.rows
    assert not any(counts[n] for n in due if not due[n])
    if not case.mix:
        assert all(counts[n] <= due[n] for n in due)
    elif stats.rows == planned:
        second = [counts[n] for n in due if n >= ROWS]
        share = planned * case.mix[1] / (case.mix[0] + case.mix[1])
        assert math.floor(share) <= sum(second) <= math.ceil(share)
        assert max(second) - min(second) <= 2  # an epoch begins and ends within a pass
    return planned


def check(sources, case):
    steps, (world_size, resumed_size), bad = case.steps, case.worlds, BAD[case.damage]
    endless = steps and steps.total
    (sound,) = loaders(sources, case, None, 1, steps if endless else None, "repeat")
    whole = read([sound])
    planned = sound.stats().rows if endless else check_against_model(case, sound, whole)
    due = Counter({unit: n for unit, n in units(case, whole).items() if unit // 100 not in bad})

    def ranks_of(size):
        return loaders(sources, case, case.damage, size, steps, case.tail)

    ranks = ranks_of(world_size)
    lengths, batches = list(map(len, ranks)), read(ranks)
    if case.tail != "uneven":
        assert len(set(lengths)) == 1
    if steps or (world_size > 1 and case.tail != "uneven") or not bad:
        assert list(map(len, batches)) == lengths
    assert total(ranks, "batches") == sum(map(len, batches))
    assert bool(total(ranks, "repeated_rows")) <= any(b[2] for own in batches for b in own)
    if case.tail in ("split", "uneven") and not bad:
        assert not total(ranks, "repeated_rows")

    complete = endless or case.tail != "drop"
    assert units(case, batches) == due if complete else units(case, batches) <= due
    counted = total(ranks, "rows") - total(ranks, "repeated_rows") + total(ranks, "skipped_rows")
    by_parts = case.damage == "transform" and isinstance(case.recipe, sl.Concat)
    if complete and not by_parts:
        others = sound.stats().skipped_rows if endless else -ranks[0].stats().dropped_rows
        assert counted == planned + others
    if complete and case.damage == "shard" and due != units(case, whole):
        assert max(loader.stats().skipped_shards for loader in ranks) == 1
    if endless or (world_size == 1 and not steps):  # the other rows stay in their batches
        kept = [rows for own, _, _ in whole[0] if (rows := set(own) - bad)]
        assert [set(own) for own, _, _ in in_steps(batches) if own] == kept
    if steps:
        assert in_steps(batches) == read(ranks_of(1))[0]
    if case.mix and case.mix[3] and not bad:
        by_source = (own.rows for loader in ranks for own in loader.stats().sources.values())
        assert sum(by_source) == total(ranks, "rows")

    stop = case.stop * (6 // world_size if steps else 1)
    if stop >= min(map(len, batches)):
        return
    before, after = ranks_of(world_size), ranks_of(world_size)
    first = read(before, stop)
    states = [json.loads(json.dumps(loader.state_dict())) for loader in before]
    assert case.tail == "uneven" or all(state == states[0] for state in states)
    for loader, state in zip(after, states, strict=True):
        loader.load_state_dict(state)
    assert [a + b for a, b in zip(first, read(after), strict=True)] == batches
    for name in ("rows", "skipped_rows", "repeated_rows"):
        assert total(before + after, name) == total(ranks, name), name

    if case.tail != "uneven":
        for loader in (after := ranks_of(resumed_size)):
            loader.load_state_dict(states[0])
        rest = read(after)
        assert len(set(map(len, rest))) == 1
        both = units(case, first + rest)
        assert both == due if complete else both <= due
        if steps:
            assert in_steps(first) + in_steps(rest) == in_steps(batches)


def check_or_reject(sources, case):
    try:
        check(sources, case)
    except sl.ConfigError as error:
        if not any(words in str(error) for words in REFUSALS):
            raise
        reject()


@pytest.mark.filterwarnings("ignore:an epoch has")
@pytest.mark.parametrize("examples", [4, pytest.param(25, marks=pytest.mark.extras)])
def test_every_planned_row_comes_once_or_is_counted(sources, examples):
    settings(max_examples=examples)(given(case=cases())(check_or_reject))(sources)
