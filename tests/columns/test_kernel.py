import contextlib
import importlib
import itertools
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardloader.columns import twin

c_kernel = importlib.import_module(os.environ.get("KERNEL_MODULE", "shardloader.columns._kernel"))
both = pytest.mark.parametrize("kernel", [c_kernel, twin], ids=["c", "twin"])


def ints(values):
    return np.array(values, np.int64)


def misaligned(array, shift):
    """A copy that ends exactly where its allocation does, so that a sanitizer sees an overrun."""
    copy = np.empty(shift + array.nbytes, np.uint8)[shift:]
    copy[:] = array.view(np.uint8)
    return copy.view(array.dtype)


@st.composite
def layouts(draw):
    pad = draw(
        st.sampled_from([1, 2, 4, 8, 16]).flatmap(lambda n: st.binary(min_size=n, max_size=n))
    )
    item = len(pad) * draw(st.sampled_from([0, 1, 1, 1, 3, 80]))
    ragged, rng = draw(st.booleans()), np.random.default_rng(draw(st.integers(0, 99)))
    segments, rows = [], []
    for lengths in draw(st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1, max_size=5)):
        count = sum(lengths) if ragged else len(lengths)
        stride = item if ragged else draw(st.integers(0, 2 * item))
        values = rng.integers(0, 256, max((count - 1) * stride + item, 0) * bool(count), np.uint8)
        offsets = np.cumsum([0, *lengths])
        if ragged:
            rows += [values[a * item : b * item].tobytes() for a, b in itertools.pairwise(offsets)]
        else:
            rows += [values[i * stride :][:item].tobytes() for i in range(count)]
        shift = draw(st.integers(0, 7))
        stored = misaligned(ints(offsets), shift) if ragged else None
        segments.append((misaligned(values, shift), stored, count, stride))
    groups = draw(st.lists(st.lists(st.integers(-1, len(rows) - 1), max_size=40), max_size=4))
    packed = draw(st.booleans())
    widths = [
        draw(st.integers(0, 12)) + 9 * len(group) * packed if ragged or packed else 1
        for group in groups
    ]
    return segments, item, pad, rows, groups, widths, packed


@given(layouts())
def test_kernel_and_twin_both_give_the_padded_rows(layout):
    segments, item, pad, rows, groups, widths, packed = layout
    expected = b""
    for group, width in zip(groups, widths, strict=True):
        lines = [b"" if row < 0 else rows[row][: width * item] for row in group]
        for line in [b"".join(lines)] if packed else lines:
            expected += line + pad * ((width * item - len(line)) // len(pad))
    picked = ints([row for group in groups for row in group])
    bounds = ints(np.cumsum([0, *map(len, groups)]))
    measured = []
    for kernel in (c_kernel, twin):
        source, out = kernel.source(segments, item), np.full(len(expected), 7, np.uint8)
        kernel.gather(source, picked, bounds, ints(widths), packed, pad, out)
        assert out.tobytes() == expected
        measured.append(np.empty(len(picked), np.int64))
        kernel.lengths(source, picked, measured[-1])
    assert measured[0].tolist() == measured[1].tolist()


@given(st.lists(st.sampled_from([0, 0, 1, 2, 63, 9_000]), min_size=1, max_size=30))
def test_every_row_is_found_among_segments_of_very_different_sizes(sizes):
    numbers = np.arange(sum(sizes))
    parts = np.split(numbers, np.cumsum(sizes)[:-1])
    source = c_kernel.source([(p.copy().view(np.uint8), None, len(p), 8) for p in parts], 8)
    rows, out = numbers[::-1].copy(), np.empty_like(numbers)
    c_kernel.gather(source, rows, ints([0, len(rows)]), ints([1]), False, b"\0", out.view(np.uint8))
    assert np.array_equal(out, rows)


@given(st.integers(0, 63), st.integers(0, 99))
def test_long_rows_of_a_large_batch_arrive_whole_at_any_alignment(shift, seed):
    rng = np.random.default_rng(seed)
    offsets = ints(np.cumsum([0, *rng.integers(2_000, 2_300, 20)]))
    values = misaligned(rng.integers(0, 256, offsets[-1], np.uint8), seed % 8)
    rows, outs = rng.integers(-1, 20, 500), []
    for kernel in (c_kernel, twin):
        outs.append(misaligned(np.full(500 * 2_251, 7, np.uint8), shift))
        source = kernel.source([(values, offsets, len(values), 1)], 1)
        kernel.gather(source, rows, ints([0, 500]), ints([2_251]), False, b"p", outs[-1])
    assert np.array_equal(*outs)


@both
@pytest.mark.parametrize("dtype", ["u1", ">i4", "M8[s]", "S3", [("a", "i2"), ("b", "u1")]])
def test_an_array_is_filled_from_within_the_data_or_not_at_all(kernel, dtype):
    data, out = memoryview(bytes(range(1, 60))), np.empty((2, 3), dtype)
    last = len(data) - out.nbytes
    for offset in (0, 3, last):
        assert kernel.filled(out, data, offset) is out
        assert out.tobytes() == data[offset : offset + out.nbytes]
    for offset in (-1, last + 1, 2**62):
        with pytest.raises(ValueError, match="do not match"):
            kernel.filled(out, data, offset)


@both
def test_values_are_named_in_order(kernel):
    assert list(kernel.named(("b", "a"), (1, None)).items()) == [("b", 1), ("a", None)]
    with pytest.raises(ValueError):
        kernel.named(("a",), (1, 2))


@both
@given(st.lists(st.lists(st.integers(0, 5), max_size=4), max_size=4), st.booleans(), st.booleans())
def test_numbering_counts_positions_or_segments(kernel, groups, packed, positions):
    expected = []
    for group in groups:
        lines = [
            list(range(n)) if positions else [place + 1 if packed else 1] * n
            for place, n in enumerate(group)
        ]
        for line in [list(itertools.chain(*lines))] if packed else lines:
            expected += line + [0] * (20 - len(line))
    out = np.full(len(expected), 7, np.int32)
    lengths, bounds = ints([n for g in groups for n in g]), ints(np.cumsum([0, *map(len, groups)]))
    kernel.number(lengths, bounds, ints([20] * len(groups)), packed, positions, out.view(np.uint8))
    assert out.tolist() == expected


@given(st.lists(st.integers(0, 3), max_size=60), st.integers(0, 99))
def test_kernel_and_twin_deal_rows_to_their_groups_alike(groups, seed):
    bits = np.random.default_rng(seed).integers(0, 2**32, len(groups), np.uint32)
    starts = ints([sum(group < kind for group in groups) for kind in range(4)])
    outs = np.empty((2, len(groups)), np.int64)
    for kernel, out in zip((c_kernel, twin), outs, strict=True):
        kernel.deal(ints(groups), bits, starts, out)
    assert outs[0].tolist() == outs[1].tolist() and sorted(outs[0]) == list(range(len(groups)))
    assert [groups[row] for row in outs[0]] == sorted(groups)


def test_every_order_is_dealt_about_as_often():
    groups = np.repeat(np.arange(24_000), 4)
    bits = np.random.default_rng(0).integers(0, 2**32, len(groups), np.uint32)
    c_kernel.deal(groups, bits, np.arange(0, len(groups), 4), out := np.empty_like(groups))
    counts = np.unique(out.reshape(-1, 4) % 4, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and 880 < counts.min() < counts.max() < 1120


@both
@pytest.mark.parametrize("offsets", [[3, 1], [-1, 2], [0, 5], [2**62, 2**62 + 1], [0, -(2**63)]])
def test_bad_offsets_are_an_error(kernel, offsets):
    source = kernel.source([(np.zeros(16, np.uint8), ints(offsets), 4, 4)], 4)
    with pytest.raises(ValueError, match="offsets of row 0"):
        kernel.gather(source, ints([0]), ints([0, 1]), ints([8]), False, b"\0", np.empty(32, "u1"))
    with pytest.raises(ValueError, match="offsets of row 0"):
        kernel.lengths(source, ints([0]), np.empty(1, np.int64))


@both
@pytest.mark.parametrize("row", [-2, 2, 2**62])
def test_a_row_out_of_range_is_an_error(kernel, row):
    source = kernel.source([(np.zeros(8, np.uint8), None, 2, 4)], 4)
    with pytest.raises(IndexError, match=str(row)):
        kernel.gather(source, ints([row]), ints([0, 1]), ints([1]), False, b"\0", np.empty(4, "u1"))


wild = st.lists(st.one_of(st.integers(-2, 6), st.integers(-(2**63), 2**63 - 1)), max_size=5).map(
    ints
)


@given(wild, wild, wild, wild, st.booleans(), st.integers(0, 64))
def test_no_arguments_make_the_kernel_write_outside_its_buffer(
    offsets, rows, bounds, widths, packed, size
):
    fenced = np.full(size + 32, 7, np.uint8)
    for call in (
        lambda out: c_kernel.gather(
            c_kernel.source([(np.zeros(16, "u1"), offsets, 4, 4)], 4),
            rows,
            bounds,
            widths,
            packed,
            b"ab",
            out,
        ),
        lambda out: c_kernel.deal(rows, np.full(5, 2**32 - 1, "u4"), bounds, out[: rows.nbytes]),
        lambda out: c_kernel.number(rows, bounds, widths, packed, True, out),
    ):
        with contextlib.suppress(ValueError, IndexError):
            call(fenced[16 : 16 + size])
        assert (fenced[:16] == 7).all() and (fenced[16 + size :] == 7).all()


@both
def test_a_segment_shorter_than_it_claims_is_refused(kernel):
    with pytest.raises(ValueError, match="do not match"):
        kernel.source([(np.zeros(15, np.uint8), None, 4, 4)], 4)


@pytest.mark.extras
def test_the_kernel_runs_clean_under_address_sanitizer(tmp_path):
    sources = Path(twin.__file__).with_name("native").glob("*.c")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    build = ["gcc", "-shared", "-fPIC", "-g", "-O1", "-Wall", "-Werror", *flags, *sources]
    include = sysconfig.get_paths()["include"]
    subprocess.run([*build, "-I", include, "-o", tmp_path / "_kernel.so"], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        **os.environ,
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": str(tmp_path),
        "KERNEL_MODULE": "_kernel",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-s", "-m", "not extras", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
