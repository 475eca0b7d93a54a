"""`Concat`, and batches of one shape from it and from `Packed`."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardloader as sl
from shardloader.ordering import histogram
from shardloader.plan.recipes.base import Shuffle, padding_share

some_lengths = st.lists(st.integers(0, 4) | st.integers(0, 40), max_size=30)
seeds = st.none() | st.integers(0, 9)


def table_of(lengths):
    return np.array(lengths, np.int64).reshape(-1, 1)


def lines_of(batches):
    """Each line, as the (row, item) of its tokens."""
    for number in range(len(batches)):
        batch = batches.run(number, number + 1)
        parts = zip(batch.lines.tolist(), batch.rows.tolist(), batch.cuts.tolist(), strict=True)
        for _, own in itertools.groupby(parts, lambda part: part[0]):
            yield [(row, first + i) for _, row, (first, count, _) in own for i in range(count)]


@given(some_lengths, st.integers(1, 9), st.integers(1, 3), st.integers(0, 8), seeds)
def test_lines_are_the_documents_end_to_end_and_as_many_as_counted(
    lengths, length, rows, overlap, seed
):
    recipe, table = sl.Concat(length, rows, overlap=overlap % length), table_of(lengths)
    batches = recipe._cut(table, Shuffle(seed))
    tokens = [
        (row, i) for row in Shuffle(seed).rows(len(table)).tolist() for i in range(lengths[row])
    ]
    expected = [tokens[:length]] if tokens else []
    while expected and expected[-1][-1] != tokens[-1]:
        expected.append(tokens[len(expected) * (length - recipe.overlap) :][:length])
    assert list(lines_of(batches)) == expected
    assert recipe._count(*histogram(table)) == (len(batches), lengths.count(0))
    assert len(batches) == -(-len(expected) // rows)
    assert sorted(batches.rows[batches.cuts[:, 2] == 1]) == np.flatnonzero(lengths).tolist()


@given(some_lengths, st.integers(1, 9), st.integers(1, 9), seeds)
def test_too_few_segments_are_refused_before_any_order_needs_more(lengths, length, most, seed):
    recipe, table = sl.Concat(length, 1, max_segments=most), table_of(lengths)
    try:
        recipe._fitted(*histogram(table))
    except sl.ConfigError as error:
        assert most < length and "raise max_segments" in str(error)
    else:
        assert recipe._cut(table, Shuffle(seed)).sizes.max(initial=0) <= most


@given(some_lengths, st.integers(1, 5), seeds)
def test_packed_lines_hold_no_more_than_max_segments(lengths, most, seed):
    recipe, table = sl.Packed(40, 1, max_segments=most), table_of(lengths)
    batches = recipe._cut(table, Shuffle(seed))
    assert sorted(batches.rows) == list(range(len(lengths)))
    assert recipe._count(*histogram(table)) == (len(batches), 0)
    for line in np.split(batches.rows, batches.bounds[1:-1]):
        assert len(line) <= most and table[line].sum() <= 40


def tokens_of(batches):
    """The (row, token) of all tokens. Row n of the corpus has the tokens n, n + 1 and so on."""
    found = []
    for batch in batches:
        line, place = np.nonzero(segment := batch["ids_segment"])
        rows = batch["label"][line, segment[line, place] - 1]
        found += zip(rows.tolist(), batch["ids"][line, place].tolist(), strict=True)
    return found


EVERY_TOKEN = [(n, n + i) for n in range(500) for i in range(n * 7 % 23)]


def test_every_token_comes_once_and_only_a_windows_last_batch_is_padded(corpus):
    loader = sl.load(corpus, sl.Concat(8, 3), shuffle=True, window=250, index=True)
    count, batches = len(loader), list(loader)
    assert sorted(tokens_of(batches)) == EVERY_TOKEN != tokens_of(batches)
    assert len(batches) == count and {batch["ids"].shape for batch in batches} == {(3, 8)}
    assert 1 <= sum(not batch["ids_segment"].all() for batch in batches) <= 3
    for batch in batches:
        assert np.array_equal(np.maximum(batch["_index"], 0), batch["label"])
        starts = np.diff(batch["ids_segment"], prepend=0) > 0
        assert np.array_equal(starts, (batch["ids_position"] == 0) & (batch["ids_segment"] > 0))
    stats = loader.stats()
    assert (stats.executor, stats.kernel_batches, stats.truncated_rows) == ("threads", count, 0)
    assert (stats.rows, stats.dropped_rows) == (478, 22)


def test_ranks_share_the_tokens_and_a_checkpoint_goes_on_inside_a_document(corpus, plain):
    def load(rank, **options):
        ranks = sl.Ranks(rank, 3, tail="uneven")
        return sl.load(corpus, sl.Concat(5, 2), shuffle=True, window=200, ranks=ranks, **options)

    shares = [list(load(rank)) for rank in range(3)]
    assert sorted(tokens_of(itertools.chain(*shares))) == EVERY_TOKEN
    loader = load(1)
    list(itertools.islice(loader, 37))
    with load(1, workers=(0, 1)) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert plain(resumed) == plain(shares[1][37:])


def test_a_mix_repeats_whole_documents(corpus, write):
    small = write([10], length=lambda n: 30, start=1000)
    mix = sl.Mix([(corpus, 5), (small, 1)], rows=600)
    loader = sl.load(mix, sl.Concat(16, 4), shuffle=True, window=128)
    count, batches = len(loader), list(loader)
    again = {(n, n + i): 10 for n in range(1000, 1010) for i in range(30)}
    assert Counter(tokens_of(batches)) == dict.fromkeys(EVERY_TOKEN, 1) | again
    assert len(batches) == count


@pytest.mark.parametrize("overlap", [0, 1])
def test_steps_are_the_same_on_two_ranks_and_a_new_mix_loses_no_token(plain, overlap):
    lengths = np.random.default_rng(0).integers(1, 60, 100)
    tokens = [np.arange(1, lengths.sum() + 1) * sign for sign in (1, -1)]
    up, down = ({"ids": np.split(own, np.cumsum(lengths)[:-1])} for own in tokens)
    mix = sl.Mix({"up": (up, 1), "down": (down, {0: 1, 7: 3})}, unit="tokens")
    recipe, options = sl.Concat(16, 2, overlap=overlap), {"steps": sl.Steps(2, total=20)}
    whole, *halves = (
        plain(sl.load(mix, recipe, window=16, ranks=sl.Ranks(*ranks), **options))
        for ranks in [(0, 1), (0, 2), (1, 2)]
    )
    assert halves == [whole[0::2], whole[1::2]]
    given = np.array([batch["ids"] for batch in whole]).ravel()
    for own in (given[given > 0], -given[given < 0]):
        assert (np.unique(own) if overlap else own).tolist() == [*range(1, own.max() + 1)]


def write_rows(folder, **columns):
    with sl.ShardWriter(folder) as writer:
        writer.write_batch(columns)
    return folder


@pytest.mark.parametrize("transform", [None, dict])
def test_fields_as_long_as_the_tokens_are_cut_with_them(tmp_path, plain, transform):
    ids = [[1, 2, 3, 4, 5], [6, 7]]
    write_rows(tmp_path, ids=ids, twice=[[2 * i for i in row] for row in ids], tags=[[8], [9, 9]])
    recipe = sl.Concat(4, 2, by="ids", overlap=1)
    loader = sl.load(tmp_path, recipe, transform=transform, workers=0)
    (batch,) = plain(pickle.loads(pickle.dumps(loader)))
    assert batch["ids"] == [[1, 2, 3, 4], [4, 5, 6, 7]]
    assert batch["twice"] == [[2, 4, 6, 8], [8, 10, 12, 14]]
    assert batch["tags"] == [[[8, 0], [0, 0]], [[8, 0], [9, 9]]]
    assert plain(loader) == [batch] and loader.stats().rows == 2


@pytest.mark.parametrize(
    "recipe",
    [
        sl.Concat(3, 2),
        sl.Packed(3, 2, too_long="truncate"),
        sl.Buckets(2, widths=[3], too_long="truncate"),
        sl.Budget(3, too_long="truncate"),
    ],
    ids=repr,
)
def test_by_passes_over_a_loss_mask_which_is_laid_out_as_the_tokens_are(tmp_path, recipe):
    ids = [[1, 2, 3, 4, 5], [7, 8], [9]]
    write_rows(tmp_path / "good", ids=ids, loss_mask=[[i % 2 for i in row] for row in ids])
    batches = list(sl.load(tmp_path / "good", recipe))
    assert batches and all(np.array_equal(b["loss_mask"], b["ids"] % 2) for b in batches)
    write_rows(tmp_path / "bad", ids=ids, loss_mask=[[1] * 5, [1], [1]])
    with pytest.raises(
        sl.DataError, match=r"npz, row 1: field 'loss_mask' has 1 items where 'ids'"
    ):
        list(sl.load(tmp_path / "bad", recipe))


@pytest.mark.parametrize(
    "recipe", [sl.Packed(32, 4, max_segments=3), sl.Concat(8, 4, max_segments=8)], ids=repr
)
def test_with_max_segments_all_arrays_have_one_shape(corpus, recipe):
    batches = list(sl.load(corpus, recipe, shuffle=True, index=True))
    (shapes,) = {tuple(array.shape for array in batch.values()) for batch in batches}
    assert shapes[-1] == (4, recipe.max_segments) and sorted(tokens_of(batches)) == EVERY_TOKEN


def test_too_few_segments_are_an_error_before_the_first_batch(corpus):
    with pytest.raises(sl.ConfigError, match=r"parts of 8 documents; raise max_segments"):
        next(iter(sl.load(corpus, sl.Concat(8, 4, max_segments=7))))


def test_the_padding_of_long_documents_is_estimated_from_their_parts():
    assert padding_share(sl.Concat(10, 2), np.array([35]), np.array([1])) == 1 - 35 / 40


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.Concat(4, 2, overlap=4), "leaves no new token"),
        (lambda: sl.Concat(4, 2, overlap=-1), "overlap"),
        (lambda: sl.Concat(4, 2, max_segments=0), "max_segments"),
        (lambda: sl.Concat(4, 2, by=len), "Concat needs the lengths of a ragged field"),
        (lambda: sl.Concat(4, 2)([[1]]), "Concat joins rows"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(sl.ConfigError, match=message):
        make()
