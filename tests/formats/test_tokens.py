import gzip
import struct

import numpy as np
import pytest

import shardloader as sl
from shardloader.errors import ConfigError, DataError
from shardloader.formats.tokens import describe_tokens, read_tokens
from shardloader.memory.mapping import file_origin

TOKENS = np.arange(60_000, dtype="u2")


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS)
    np.save(tmp_path / "rows.npy", TOKENS.reshape(2, -1))
    (tmp_path / "a.bin").write_bytes(b"head!" + TOKENS.tobytes())
    (tmp_path / "big.bin").write_bytes(TOKENS.astype(">u2").tobytes())
    return tmp_path


@pytest.mark.parametrize(
    ("name", "dtype", "header"), [("a.npy", None, 0), ("a.bin", "u2", 5), ("big.bin", ">u2", 0)]
)
def test_tokens_are_counted_and_read_by_range(files, name, dtype, header):
    path = str(files / name)
    assert describe_tokens(path, dtype, header) == (60_000, "u2", (files / name).stat().st_size)
    tokens = read_tokens(path, 7, 50_000, dtype, header)
    assert tokens.dtype == np.uint16
    np.testing.assert_array_equal(tokens, TOKENS[7:50_000])
    assert bool(file_origin(tokens)) == (name != "big.bin")


@pytest.mark.parametrize(
    ("name", "dtype", "header", "error", "message"),
    [
        ("a.bin", None, 0, ConfigError, "needs a numeric dtype"),
        ("a.bin", "u2", 0, DataError, "120,005 bytes are not a whole number of uint16"),
        ("a.bin", "u2", 10**6, DataError, "header is cut short"),
        ("a.npy", "i4", 0, ConfigError, "holds uint16, not int32"),
        ("rows.npy", None, 0, DataError, "1-D"),
    ],
)
def test_mistakes_are_named(files, name, dtype, header, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        describe_tokens(str(files / name), dtype, header)


EIGHT = np.arange(8, dtype="<u2")
TWO_ROWS = {"tokens": [[0, 1, 2, 3], [4, 5, 6, 7]]}


def test_raw_tokens_may_be_named_npy(tmp_path, loaded):
    EIGHT.tofile(tmp_path / "a.npy")
    assert loaded(sl.Tokens(tmp_path, 4, dtype="uint16")) == TWO_ROWS
    with pytest.raises(ConfigError, match=r"a\.npy: it has no .npy header.*dtype"):
        loaded(sl.Tokens(tmp_path, 4))
    (tmp_path / "a.npy").write_bytes(b"\x93NUM")
    with pytest.raises(DataError, match="cut short"):
        loaded(sl.Tokens(tmp_path, 1, dtype="uint16"))


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "u2"), (20240801, 7, "u4")])
def test_the_header_of_llm_c_is_read_as_one(tmp_path, loaded, magic, version, dtype):
    path = tmp_path / "a.bin"
    data = struct.pack("<3i1012x", magic, version, 8) + EIGHT.astype(dtype).tobytes()
    path.write_bytes(data)
    for told in ({}, {"dtype": dtype}, {"dtype": dtype, "header_bytes": 1024}):
        assert loaded(sl.Tokens(path, 4, **told)) == TWO_ROWS
    with pytest.raises(ConfigError, match="llm.c header says that it holds uint.., not uint8"):
        loaded(sl.Tokens(path, 4, dtype="u1"))
    path.write_bytes(data[:-8])
    with pytest.raises(DataError, match="cut short"):
        loaded(sl.Tokens(path, 4))


def test_a_megatron_index_is_no_tokens_and_knows_their_dtype(tmp_path, loaded):
    EIGHT.tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(
        b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, 8, 0, 0, 1)
    )
    assert loaded(sl.Tokens(tmp_path / "a.*", 4, dtype="u2")) == TWO_ROWS
    with pytest.raises(DataError, match=r"a\.idx: it is a Megatron index"):
        loaded(sl.Tokens(tmp_path / "a.idx", 4, dtype="u2"))
    with pytest.raises(ConfigError, match=r"a\.idx says that it holds uint16, not int32"):
        loaded(sl.Tokens(tmp_path, 4, dtype="i4"))


def test_files_of_other_kinds_are_not_taken_for_tokens(tmp_path, write, loaded):
    np.savez(tmp_path / "a.npz", tokens=EIGHT)
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(EIGHT.tobytes()))
    (tmp_path / "lfs.npy").write_text("version https://git-lfs.github.com/spec/v1\n ")
    (tmp_path / "a.ds.index").write_bytes(bytes(16))
    (tmp_path / "a.txt").write_text("abcdefgh")
    write("table.bin", x=[1])
    for name in ("a.arrow", "a.arrows"):
        write(name, x=[1])
    for path in tmp_path.iterdir():
        with pytest.raises(DataError, match=f"{path.name}: it is .*not a run of tokens"):
            loaded(sl.Tokens(path, 4, dtype="u2"))
    assert bytes(loaded(sl.Tokens(tmp_path / "a.txt", 8, dtype="u1"))["tokens"][0]) == b"abcdefgh"


@pytest.mark.parametrize(("kind", "argument"), [(sl.Tokens, 8), (sl.Documents, int(EIGHT[-1]))])
def test_several_arrays_in_one_file_are_refused(tmp_path, loaded, kind, argument):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, EIGHT)
        np.save(file, EIGHT)
    with pytest.raises(DataError, match=r"a\.npy: 144 bytes after the end.*\{a\.npy\}"):
        loaded(kind(tmp_path, argument), on_error="skip")
    assert loaded(kind(tmp_path / "{a.npy}", argument)) == {"tokens": [EIGHT.tolist()]}


def write_runs(folder, counts):
    for number, count in enumerate(counts):
        np.save(folder / f"{number}.npy", np.arange(1, count + 1))


def test_short_files_are_refused_if_they_hold_many_of_the_tokens(tmp_path, loaded):
    write_runs(tmp_path, [4, 3, 3, 3, 3])
    with pytest.raises(DataError, match=r"1\.npy: its 3 tokens are too few.*75% of all") as caught:
        loaded(sl.Tokens(tmp_path, 4), on_error="skip")
    with pytest.raises(DataError, match="75% of all"):
        loaded(sl.Tokens(tmp_path.glob("*.npy"), 4))
    advised = str(caught.value).split("'")[-2]
    joined = sl.load(sl.Documents(tmp_path, 3), sl.Concat(4, 1), workers=0)
    assert sum(batch["tokens"].size for batch in joined) == 16
    with sl.load(sl.Tokens(advised, 4), 9, workers=0) as loader:
        assert [batch["tokens"].tolist() for batch in loader] == [[[1, 2, 3, 4]]]
        assert loader.stats().unused_tokens == 12


@pytest.mark.parametrize(
    ("counts", "stride", "unused"), [([9, 3], 4, 4), ([1002, 3, 3, 0], 4, 8), ([9, 8], 3, 3)]
)
def test_the_ends_of_files_are_counted(tmp_path, caplog, counts, stride, unused):
    write_runs(tmp_path, counts)
    with sl.load(sl.Tokens(tmp_path, 4, stride), 999, workers=0) as loader:
        list(loader)
        assert loader.stats().unused_tokens == unused
        assert f"{unused} tokens" in str(loader.stats())
    assert not caplog.messages
