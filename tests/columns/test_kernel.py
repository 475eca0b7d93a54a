"""The kernel against its twin, and both against plain Python. scripts/sanitize runs this too."""

import contextlib
import dataclasses
import gc
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.columns import twin
from shardloader.columns.allocator import LARGE_BYTES, UNPOOLED, Packer, Pool
from shardloader.columns.classes import Classes
from shardloader.columns.column import DenseColumn, RaggedColumn, TextColumn, as_column, chain
from shardloader.columns.dtypes import bfloat16, cast, join_alike
from shardloader.columns.gather import Compact, FieldSpec, Gather
from shardloader.columns.kernel import kernel
from shardloader.columns.layout import CASTABLE, Arrangement, Kind, Selection


def ints(values):
    return np.array(values, np.int64)


in_buffers = Packer(lambda nbytes: np.empty(nbytes, np.uint8))


def selection_of(batches, **others):
    sizes = ints([len(batch) for batch in batches])
    return Selection(ints([*itertools.chain(*batches)]), np.cumsum(sizes) - sizes, sizes, **others)


def described(batches):
    return [
        {k: (v.dtype, v.shape, v.tobytes()) if hasattr(v, "shape") else v for k, v in b.items()}
        for b in batches
    ]


def twin_of(takes, *others):
    gather = Gather(takes, *others)
    gather._specs[()] = gather._specs[()]._replace(native=None)
    if gather._listers:
        gather._rows = gather._rows._replace(native=None)
    return gather


def every_way(takes, selection, *others):
    """The batches, which must be equal from the pool, through buffers, and from the twin."""
    gather = Gather(takes, *others)
    made, packed = gather(selection), gather(selection, in_buffers)
    sent = pickle.loads(pickle.dumps(packed.batches))
    oracle, batches = twin_of(takes, *others)(selection), list(made.batches)
    assert described(batches) == described(sent) == described(oracle.batches)
    assert made.batch_stats.tolist() == packed.batch_stats.tolist() == oracle.batch_stats.tolist()
    unpacked = twin.unpack(sent.outputs, sent.table, sent.buffers, None)
    assert described(unpacked) == described(
        kernel.unpack(sent.outputs, sent.table, sent.buffers, UNPOOLED.handle)
    )
    return batches


def misaligned(array, shift):
    """A copy that ends exactly where its allocation does, so that a sanitizer sees an overrun."""
    copy = np.empty(shift + array.nbytes, np.uint8)[shift:]
    copy[:] = array.reshape(-1).view(np.uint8)
    return np.ndarray(array.shape, array.dtype, copy)


@st.composite
def columns(draw, ragged):
    """A column of several segments, and its rows."""
    dtype = np.dtype(draw(st.sampled_from(["u1", "i2", "f4", "i8", "c16"])))
    shape = draw(st.sampled_from([(), (), (0,), (3,), (40, 2)]))
    rng, segments, rows = np.random.default_rng(draw(st.integers(0, 99))), [], []
    some_lengths = st.lists(st.integers(0, 9), min_size=1, max_size=6)
    for lengths in draw(st.lists(some_lengths, min_size=1, max_size=4)):
        shift, step = draw(st.integers(0, 7)), 1 if ragged else draw(st.integers(1, 3))
        count = sum(lengths) if ragged else step * len(lengths)
        values = misaligned(rng.integers(1, 99, (count, *shape)).astype(dtype), shift)[::step]
        offsets = misaligned(ints(np.cumsum([0, *lengths])), shift)
        segments.append(RaggedColumn(values, offsets) if ragged else DenseColumn(values))
        rows += np.split(values, offsets[1:-1]) if ragged else list(values)
    return chain(segments), rows


def batches_of(draw, rows, most=40):
    return draw(
        st.lists(st.lists(st.integers(0, len(rows) - 1), max_size=most), min_size=1, max_size=4)
    )


@given(st.data(), columns(ragged=False), st.integers(0, 8), st.booleans())
def test_dense_rows_come_with_filler_and_their_index(data, column, full_size, repeated):
    (column, rows), index = column, ("i", ints([0, 2]), ints([100, 1000]))
    picked = batches_of(data.draw, rows)
    selection = selection_of(picked, repeated=repeated)
    made = every_way([FieldSpec("x", column, pad=7)], selection, full_size, index)
    for batch, own in zip(made, picked, strict=True):
        filler = max(full_size - len(own), 0)
        expected = [rows[row] for row in own] + [np.full_like(rows[0], 7)] * filler
        assert batch["x"].tolist() == [row.tolist() for row in expected]
        numbers = [-1 if repeated else row + (100 if row < 2 else 1000) for row in own]
        assert batch["i"].tolist() == numbers + [-1] * filler


@given(st.data(), columns(ragged=True), st.integers(1, 4), st.integers(-1, 12), st.booleans())
def test_ragged_rows_are_cut_to_their_room_and_padded(data, column, round_to, room, fixed):
    (column, rows), fixed = column, fixed and room >= 0
    picked = batches_of(data.draw, rows)
    companions = {"n": Kind.LENGTHS, "m": Kind.MASK}
    take = FieldSpec(
        "x", column, "x", None, 100, Arrangement.PADDED, round_to, min(room, 0), fixed, companions
    )
    made = every_way([take], selection_of(picked, rooms=np.full((len(picked), 1), room)))
    for batch, own in zip(made, picked, strict=True):
        cut = [rows[row][: None if room < 0 else room] for row in own]
        width = room if fixed else -(-max(map(len, cut), default=0) // round_to) * round_to
        assert batch["x"].shape == (len(own), width, *column.type.shape)
        assert batch["n"].tolist() == [len(row) for row in cut]
        for line, mask, row in zip(batch["x"], batch["m"], cut, strict=True):
            assert np.array_equal(line[: len(row)], row) and (line[len(row) :] == 100).all()
            assert mask.tolist() == [1] * len(row) + [0] * (width - len(row))


@given(st.data(), columns(ragged=True))
def test_packed_lines_hold_rows_end_to_end_with_a_value_for_each(data, column):
    column, rows = column
    lines = batches_of(data.draw, rows, most=3)
    places = ints([number for number, line in enumerate(lines) for _ in line])
    selection = selection_of([[*itertools.chain(*lines)]], lines=places, rooms=ints([[30]]))
    companions = {"s": Kind.SEGMENTS, "p": Kind.POSITIONS}
    takes = [
        FieldSpec(
            "x", column, arrangement=Arrangement.PACKED, room=0, fixed=True, companions=companions
        ),
        FieldSpec("label", DenseColumn(np.arange(len(rows))), pad=-1),
        FieldSpec("text", TextColumn.of(map(str, range(len(rows))))),
    ]
    (batch,), most = every_way(takes, selection, len(lines)), max(map(len, lines))
    for number, line in enumerate(lines):
        items = [
            (s, p, x) for s, row in enumerate(line, 1) for p, x in enumerate(rows[row].tolist())
        ]
        found = zip(*(batch[key][number].tolist() for key in "spx"), strict=True)
        assert list(found)[: len(items)] == items and not batch["s"][number, len(items) :].any()
        assert batch["label"][number].tolist() == line + [-1] * (most - len(line))
        assert batch["text"][number] == [*map(str, line), *[""] * (most - len(line))]


@given(st.data(), columns(ragged=True), st.integers(1, 4), st.integers(0, 8), st.booleans())
def test_rows_come_flat_with_offsets_or_padded_in_front(data, column, round_to, full_size, wide):
    column, rows = column
    picked, companions = batches_of(data.draw, rows), {"m": Kind.MASK, "p": Kind.POSITIONS}
    takes = [
        FieldSpec("flat", column, arrangement=Arrangement.FLAT, companions={"o": Kind.OFFSETS}),
        FieldSpec("x", column, "x", None, 100, Arrangement.LEFT, round_to, -1, False, companions),
    ]
    takes[1] = dataclasses.replace(takes[1], wide=wide)
    for batch, own in zip(every_way(takes, selection_of(picked), full_size), picked, strict=True):
        wanted = [rows[row].tolist() for row in own] + [[]] * (full_size - len(own))
        assert [batch["flat"][a:b].tolist() for a, b in itertools.pairwise(batch["o"])] == wanted
        assert len(batch["flat"]) == batch["o"][-1] and batch["m"].itemsize == 4 + 4 * wide
        for line, mask, positions, row in zip(*(batch[key] for key in "xmp"), wanted, strict=True):
            gap = len(line) - len(row)
            assert line[gap:].tolist() == row and (line[:gap] == 100).all()
            assert mask.tolist() == [0] * gap + [1] * len(row)
            assert positions.tolist() == [0] * gap + [*range(len(row))]


word = st.text("ab\0é", max_size=3)


@given(
    st.data(),
    st.lists(word, min_size=1, max_size=9, unique=True),
    st.lists(st.lists(word, min_size=1, max_size=5), min_size=1, max_size=3),
    st.none() | st.integers(-1, 99),
    st.sampled_from([None, "i1", "f4"]),
)
def test_text_gets_the_code_of_its_class(data, names, segments, other, dtype):
    texts, classes = [*itertools.chain(*segments)], Classes.of(names, other)
    take = FieldSpec(
        "x", chain([*map(TextColumn.of, segments)]), "lang", dtype, -7, classes=classes
    )
    picked = batches_of(data.draw, texts, most=4)
    codes = [
        [names.index(texts[row]) if texts[row] in names else other for row in own] for own in picked
    ]
    if None in itertools.chain(*codes):
        with pytest.raises(sl.DataError, match=r"field 'lang' holds .* not among its classes"):
            Gather([take])(selection_of(picked))
    else:
        made = every_way([take], selection_of(picked), 4)
        assert [batch["x"].tolist() for batch in made] == [(own + [-7] * 4)[:4] for own in codes]


@given(
    st.data(),
    st.lists(st.integers(0, 6), min_size=1, max_size=5),
    st.sampled_from(Arrangement),
    st.sampled_from([None, "?", "u1", "i8", "f4"]),
    st.booleans(),
)
def test_parts_of_rows_have_labels_but_for_their_first_and_masked_items(
    data, lengths, arrangement, mask_type, dense
):
    lengths = [lengths[0]] * len(lengths) if dense else lengths
    offsets = ints(np.cumsum([0, *lengths]))
    tokens = np.arange(1, offsets[-1] + 1, dtype=np.uint16)

    def column_of(values):
        if dense:  # with gaps between its rows
            return DenseColumn(np.repeat(values.reshape(len(lengths), lengths[0]), 2, axis=0)[::2])
        return RaggedColumn(misaligned(values, 1), offsets)

    part = st.tuples(st.integers(0, len(lengths) - 1), *[st.integers(0, n) for n in (7, 7, 1)])
    parts = ints(data.draw(st.lists(part, min_size=1, max_size=6)))
    packed = arrangement == Arrangement.PACKED
    selection = selection_of(
        [parts[:, 0]],
        lines=np.arange(len(parts)) // 3 if packed else None,
        rooms=ints([[21]]),
        cuts=parts[:, 1:].copy(),
    )
    take = FieldSpec("x", column_of(tokens), "x", None, 0, arrangement, 1, 0, packed)
    take = dataclasses.replace(take, cut=True, as_ragged=True)
    flags = column_of((tokens % 3 > 0).astype(mask_type))
    mask = mask_type and dataclasses.replace(take, key="m", column=flags, like="x")
    take = dataclasses.replace(take, companions={"y": Kind.LABELS}, loss_masks=(mask,) * bool(mask))
    (batch,) = every_way([take], selection, 2, None, (), None, 4)
    taken = [np.split(tokens, offsets[1:-1])[r][a:][:n].tolist() for r, a, n, _ in parts.tolist()]
    labels = [t if i and (t % 3 or not mask) else -100 for own in taken for i, t in enumerate(own)]
    real = batch["x"] > 0
    assert batch["x"][real].tolist() == [*itertools.chain(*taken)]
    assert batch["y"][real].tolist() == labels and (batch["y"][~real] == -100).all()
    assert Gather([take], 2)(selection).batch_stats[0, 0] == parts[:, 3].sum()


@pytest.mark.parametrize("make", [Gather, twin_of])
@pytest.mark.parametrize(
    ("flags", "message"),
    [([1] * 2999, "has 2,999 items where 'x' has"), ([1] * 2999 + [2], "holds 2")],
)
def test_a_loss_mask_of_another_length_or_with_other_values_is_an_error(make, flags, message):
    mask = FieldSpec("m", as_column([flags]), "m", like="x")
    take = FieldSpec(
        "x", as_column([[5] * 3000]), "x", companions={"y": Kind.LABELS}, loss_masks=(mask,)
    )
    with pytest.raises(sl.DataError, match=f"field 'm' {message}"):
        make([take])(selection_of([[0]]))


def edge_values():
    powers = [2**n + d for n in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for d in (-1, 0, 1)]
    floats = [0.5, 0.1, 1e-7, 6e-8, 2049.0, 65504.0, 65519.9, 65520.0, 1e39, np.inf, np.nan, 0.0]
    return [sign * value for value in powers + floats for sign in (1, -1)]


@pytest.mark.parametrize("stored", CASTABLE, ids=str)
def test_the_kernel_casts_or_refuses_each_value_as_numpy_does(stored):
    for target in CASTABLE:
        check_casts(stored, target)


@pytest.mark.extras
@pytest.mark.parametrize("other", CASTABLE, ids=str)
def test_the_kernel_casts_bfloat16_as_ml_dtypes_does(other):
    check_casts(other, bfloat16())
    check_casts(bfloat16(), other)


@pytest.mark.extras
def test_a_double_beside_a_tie_goes_to_the_nearer_bfloat16():
    step, tiny = 2**-7, 2**-30
    given = 1 + np.array([step / 2 + tiny, step / 2, 3 * step / 2 - tiny, 3 * step / 2])
    nearest = 1 + np.array([step, 0, step, 2 * step])
    fields = {"x": sl.Field(dtype=bfloat16())}
    (batch,) = sl.load({"x": np.stack([given, -given])}, 2, fields=fields, workers=0)
    assert np.array_equal(batch["x"].astype(float), [nearest, -nearest])


def check_casts(stored, target):
    values = []
    for value in edge_values():
        with contextlib.suppress(OverflowError, TypeError, ValueError, Warning):
            values.append(np.array([value], stored))
    # A row is long enough for vector instructions, with one value left over.
    values = np.concatenate(values)[:, None].repeat(17, 1)
    gather = Gather([FieldSpec("x", DenseColumn(values), "x", target)])
    for row in range(len(values)):
        try:
            expected = cast(values[row : row + 1], target, "x")
        except sl.DataError:
            with pytest.raises(sl.DataError, match="field 'x' holds"):
                gather(selection_of([[row]]))
        else:
            (batch,) = gather(selection_of([[row]])).batches
            assert batch["x"].dtype == target
            same = (batch["x"] == expected) | (np.isnan(batch["x"]) & np.isnan(expected))
            assert same.all(), (values[row], target)


def test_every_half_float_is_read_and_rounded_as_in_numpy():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float64))
    between = np.concatenate([finite, *(finite[:-1] + np.diff(finite) * f for f in (0.5, 0.51))])
    for values, target in [(halves, "f4"), (between, "f2"), (between.astype("f4"), "f2")]:
        for rows in (values, values[None]):  # one by one, and with vector instructions
            gather = Gather([FieldSpec("x", DenseColumn(rows), "x", target)])
            (batch,) = gather(selection_of([range(len(rows))])).batches
            assert np.array_equal(batch["x"], cast(rows, target, "x"), equal_nan=True)


def test_a_cast_that_the_kernel_lacks_is_made_by_the_twin():
    gather = Gather([FieldSpec("x", as_column([[1], [2, 3]]), "x", "c8", pad=1j)])
    assert next(iter(gather(selection_of([[0, 1]])).batches))["x"].tolist() == [[1, 1j], [2, 3]]


@given(st.lists(st.sampled_from([0, 0, 1, 2, 63, 9_000]), min_size=1, max_size=30))
def test_every_row_is_found_among_segments_of_very_different_sizes(sizes):
    numbers = np.arange(sum(sizes))
    column = chain([DenseColumn(p.copy()) for p in np.split(numbers, np.cumsum(sizes)[:-1])])
    rows = numbers[::-1].copy()
    assert np.array_equal(Compact(column)(rows).array, rows)


@pytest.mark.parametrize("dtype", [None, "f8"])
@pytest.mark.parametrize("rows", [[3], [0, 1, 2], [3, 4, 5, 6], [6, 7, 8], [9, 10, 11], [1, 2, 4]])
def test_adjacent_rows_are_right_across_segments_and_strides(rows, dtype):
    values = np.arange(24, dtype=np.int32).reshape(12, 2)
    strided = values[5:9].repeat(2, axis=0)[::2]
    column = chain([DenseColumn(part) for part in (values[:5].copy(), strided, values[9:].copy())])
    (batch,) = Gather([FieldSpec("x", column, "x", dtype)])(selection_of([rows])).batches
    assert np.array_equal(batch["x"], values[rows])


@pytest.mark.parametrize("seed", range(8))
def test_long_rows_of_a_large_batch_arrive_whole_at_any_alignment(seed):
    rng = np.random.default_rng(seed)
    least = 20_000 if seed % 2 else 2_000  # the longer ones are copied in several streams
    offsets = ints(np.cumsum([0, *rng.integers(least, least + 300, 20)]))
    column = RaggedColumn(misaligned(rng.integers(0, 256, offsets[-1], np.uint8), seed), offsets)
    rows = rng.integers(-1, 20, 1_200_000 // least)
    (batch,) = every_way([FieldSpec("x", column, pad=5)], selection_of([rows]))
    assert batch["x"].nbytes > 1 << 20


@pytest.mark.parametrize("width", [16, 24, 80, 2032])
def test_short_dense_rows_of_a_large_batch_arrive_whole(width):
    rng = np.random.default_rng(width)
    stored = rng.integers(0, 256, (50, width), np.uint8)
    rows = rng.integers(-1, 50, 100_000 // width)
    column = DenseColumn(misaligned(stored.ravel(), 3).reshape(50, width))
    (batch,) = every_way([FieldSpec("x", column, pad=5)], selection_of([rows]))
    assert np.array_equal(batch["x"], np.where(rows[:, None] < 0, 5, stored[rows]))


def test_strided_and_fortran_rows_gather_like_numpy():
    array, rows = np.arange(60.0).reshape(5, 4, 3), ints([4, 0, 2])
    views = array[:, :2], array[:, :, 1], np.asfortranarray(array), array[::-1], array[:, 0, 0]
    for view in views:
        batch = Compact(DenseColumn(view))(rows).array
        assert np.array_equal(batch, view[rows]) and batch.flags.c_contiguous


@pytest.mark.parametrize("memory", [Pool(1 << 24), in_buffers], ids=["pool", "buffers"])
def test_an_array_keeps_at_most_twice_its_own_bytes(memory):
    rows = [np.full(n, n, np.int32) for n in (300, 400, LARGE_BYTES, 500, LARGE_BYTES + 1)]
    gather = Gather([FieldSpec("x", as_column(rows))])
    for _ in range(2):
        batches = gather(selection_of([[n] for n in range(5)]), memory).batches
        for batch, row in zip(batches, rows, strict=True):
            assert np.array_equal(batch["x"][0], row) and batch["x"].flags.writeable
            assert memoryview(batch["x"].base).nbytes <= 2 * row.nbytes
        del batch, batches


def test_memory_is_used_again_only_after_the_last_view_has_died():
    pool, gather = (
        Pool(1 << 20),
        Gather([FieldSpec("x", DenseColumn(np.arange(4000).reshape(4, -1)))]),
    )

    def made(row):
        return next(gather(selection_of([[row]]), pool).batches)["x"]

    view = made(0)[0, 10:]
    address, other = view.ctypes.data - 80, made(1)
    assert other.ctypes.data != address and view[0] == 10 and pool.used_bytes >= 16_000
    del view
    assert made(2).ctypes.data == address
    pool.close()
    pool = None
    gc.collect()
    assert other[0, 0] == 1000


def test_threads_share_a_pool_and_drop_each_others_batches():
    values = np.arange(64 * 300).reshape(64, 300)
    pool, gather, kept = Pool(1 << 20), Gather([FieldSpec("x", DenseColumn(values))]), [None] * 3

    def work(seed):
        rng = np.random.default_rng(seed)
        for turn in range(150):
            picked = [rng.integers(0, 64, rng.choice([1, 5, 60, 130])) for _ in range(6)]
            kept[turn % 3] = batches = list(gather(selection_of(picked), pool).batches)
            assert all(
                np.array_equal(b["x"], values[p]) for b, p in zip(batches, picked, strict=True)
            )

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    kept.clear()
    assert pool.used_bytes == 0


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "f8", "c16"])
def test_columns_are_stacked_side_by_side(dtype):
    scalars = np.random.default_rng(0).integers(0, 2, (7, 150)).astype(dtype)
    kernel.stack(tuple(scalars), out := np.empty((150, 7), dtype))
    assert np.array_equal(out, scalars.T)
    with pytest.raises(ValueError, match="do not match"):
        kernel.stack(tuple(scalars[:, :149]), out)


@pytest.mark.parametrize("make", [Gather, twin_of])
@pytest.mark.parametrize("offsets", [[3, 1], [-1, 2], [0, 5], [2**62, 2**62 + 1], [0, -(2**63)]])
def test_offsets_that_go_bad_under_a_column_are_an_error(make, offsets):
    column = RaggedColumn(np.zeros(4, np.int32), ints([0, 4]))
    column.offsets[:] = offsets
    with pytest.raises(sl.DataError, match="field 'ids': the offsets of row 0"):
        make([FieldSpec("x", column, "ids")])(selection_of([[0]]))


@pytest.mark.parametrize("make", [Gather, twin_of])
@pytest.mark.parametrize("row", [-2, 2, 2**62])
def test_a_row_out_of_range_is_an_error(make, row):
    with pytest.raises(IndexError, match=str(row)):
        make([FieldSpec("x", DenseColumn(np.zeros(2)))])(selection_of([[row]]))


number = st.one_of(st.integers(-2, 4), st.sampled_from([-(2**63), 2**62, 2**63 - 1]))
pair = st.lists(number, min_size=2, max_size=2).map(ints)
cut = st.none() | st.lists(number, min_size=6, max_size=6).map(ints)


@given(pair, pair, pair, st.none() | pair, pair, st.sampled_from(Arrangement), st.booleans(), cut)
def test_no_selection_makes_the_kernel_write_outside_its_buffers(
    rows, starts, sizes, lines, rooms, arrangement, fixed, cuts
):
    fences = []

    def fenced(nbytes):
        fences.append(np.full(min(nbytes, 1 << 16) + 32, 7, np.uint8))
        return fences[-1][16:-16]

    companions = {"p": Kind.POSITIONS, "o": Kind.OFFSETS, "y": Kind.LABELS}
    column, mask = as_column([[1, 2], [], [3, 4, 5]]), FieldSpec("m", as_column([[1], [0] * 9, []]))
    take = FieldSpec("x", column, "x", "i2", 0, arrangement, 1, 0, fixed, companions, cut=True)
    selection = Selection(rows, starts, sizes, lines, rooms.reshape(2, 1), cuts=cuts)
    padding = FieldSpec("m", as_column([[0, 0, 0, 1, 1], [1] * 9, []]), cut=True)
    trimmed = dataclasses.replace(take, trim="m", padding_mask=padding)
    for own in (take, dataclasses.replace(take, loss_masks=(mask,)), trimmed):
        with contextlib.suppress(ValueError, IndexError, MemoryError):
            Gather([own], 2)(selection, Packer(fenced))
    assert all((fence[:16] == 7).all() and (fence[-16:] == 7).all() for fence in fences)


@settings(max_examples=40)
@given(
    st.data(),
    st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 1030])] * 3), min_size=1, max_size=3),
    st.sampled_from(Arrangement),
    st.sampled_from(["?", "i8"]),
)
def test_rows_lose_their_stored_padding_and_labels_heed_every_mask(data, spans, arrangement, dtype):
    flags = [np.repeat([0, 1, 0], counts).astype(dtype) for counts in spans]
    rows = [np.arange(1, len(own) + 1, dtype=np.uint16) for own in flags]
    part = st.tuples(st.integers(0, len(rows) - 1), st.integers(0, 3), st.sampled_from([2, 4000]))
    parts = data.draw(st.lists(part, min_size=1, max_size=4))
    packed = arrangement == Arrangement.PACKED
    selection = selection_of(
        [[row for row, _, _ in parts]] * 2,
        lines=np.tile(np.arange(len(parts)) // 2, 2) if packed else None,
        rooms=ints([[7000]] * 2),
        cuts=ints([(first, count, 1) for _, first, count in parts] * 2),
    )
    take = FieldSpec("x", as_column(rows), "x", None, 0, arrangement, 1, 0, packed, cut=True)

    def beside(key, values, trim="padding"):
        return dataclasses.replace(take, key=key, column=as_column(values), like="x", trim=trim)

    tokens = dataclasses.replace(
        take,
        trim="padding",
        companions={"y": Kind.LABELS},
        padding_mask=beside("padding", flags, trim=None),
        labels=beside("labels", [2 * row for row in rows]),
        loss_masks=tuple(beside(n, [row % n > 0 for row in rows]) for n in (3, 5)),
    )
    _, batch = every_way([tokens], selection, 2, None, (), None, 2)
    taken = [rows[r][a:][:n][flags[r][a:][:n] > 0].tolist() for r, a, n in parts]
    labels = [2 * t if i and t % 3 and t % 5 else -100 for own in taken for i, t in enumerate(own)]
    real = batch["x"] > 0
    assert batch["x"][real].tolist() == [*itertools.chain(*taken)]
    assert batch["y"][real].tolist() == labels and (batch["y"][~real] == -100).all()


@pytest.mark.parametrize("make", [Gather, twin_of])
@pytest.mark.parametrize("hole", [1, 1023, 1024])
def test_padding_between_two_tokens_is_an_error(make, hole):
    mask = FieldSpec("m", as_column([np.arange(2000) != hole]), "m", like="x")
    take = FieldSpec("x", as_column([[5] * 2000]), "x", cut=True, trim="m", padding_mask=mask)
    with pytest.raises(sl.DataError, match="field 'm' has a 0 between two tokens"):
        make([take])(selection_of([[0]]))


@settings(max_examples=100)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["i4"] * 6 + ["f8", "?", ">i4", "U1", "O"]),
            st.sampled_from([(2, 3)] * 4 + [(), (0,), (2,), (0, 3), (1, 3), (2, 0), (3, 2)]),
            st.sampled_from("CCCCF"),
        ),
        max_size=4,
    ),
    st.booleans(),
)
def test_arrays_are_joined_as_numpy_does_or_left_to_it(forms, ragged):
    random = np.random.default_rng(0)
    rows = [np.array(random.integers(9, size=shape), dtype, order=o) for dtype, shape, o in forms]
    plain = all(row.dtype.str in ("<i4", "<f8", "|b1") and row.flags.c_contiguous for row in rows)
    alike = len({(row.dtype, row.ndim, row.shape[ragged:]) for row in rows}) == 1
    joined = join_alike(rows, ragged)
    if plain and alike and rows[0].ndim >= ragged:
        expected = np.concatenate(rows) if ragged else np.stack(rows)
        assert joined.dtype == expected.dtype and np.array_equal(joined, expected)
    else:
        assert joined is None


EDGE_BYTES = [
    0x7F,
    0x80,
    0x8F,
    0x90,
    0x9F,
    0xA0,
    0xBF,
    0xC1,
    0xC2,
    0xE0,
    0xED,
    0xF0,
    0xF4,
    0xF5,
    0xF8,
]


def test_the_kernel_takes_for_utf8_what_python_decodes():
    for size in (1, 2, 3, 4):
        for odd in map(bytes, itertools.product(EDGE_BYTES, repeat=size)):
            text = np.frombuffer(b"a" * (sum(odd) % 35) + odd + b"a" * (odd[0] % 3 * 9), np.uint8)
            offsets = np.array([0, sum(odd) % 35 + odd[-1] % 2, len(text)])
            assert kernel.is_utf8(text, offsets) == twin.is_utf8(text, offsets), odd
