import pickle
import struct
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.cli import main
from shardloader.errors import CheckpointError, ConfigError, DataError
from shardloader.formats import documents, info
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.memory.mapping import file_origin
from shardloader.sources import documents as source

DOCUMENTS = [[1, 2, 9], [3, 9], [9], [4, 5, 6, 9]]
FLAT = np.concatenate(DOCUMENTS).astype("<u2")


def write_pair(prefix, sequences=DOCUMENTS, bounds=None):
    lengths = np.array(list(map(len, sequences)), "<i4")
    bounds = np.array(range(len(lengths) + 1) if bounds is None else bounds, "<i8")
    starts = (2 * (lengths.cumsum() - lengths)).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(bounds))
    prefix.with_suffix(".idx").write_bytes(b"".join([header, lengths, starts, bounds]))
    np.concatenate(sequences).astype("<u2").tofile(prefix.with_suffix(".bin"))
    return prefix


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")
def test_what_megatron_writes_is_read_as_its_documents(tmp_path, loaded):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    random = np.random.default_rng(0)
    for dtype in (
        np.uint8,
        np.int8,
        np.int16,
        np.uint16,
        np.int32,
        np.int64,
        np.float32,
        np.float64,
    ):
        for multimodal in (False, True):
            prefix = tmp_path / f"{dtype.__name__}_{multimodal}_text_document"
            builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
            written = []
            for _ in range(50):
                lengths = random.integers(1, 900, random.integers(1, 4)).tolist()
                written.append(random.integers(0, 100, sum(lengths)).tolist())
                builder.add_document(written[-1], lengths, [0] * len(lengths))
            builder.finalize(f"{prefix}.idx")
            assert loaded(prefix, window=7) == {"tokens": written}
            assert describe(f"{prefix}.bin", ReadOptions()).schema["tokens"].dtype == dtype
    merged = IndexedDatasetBuilder(str(tmp_path / "merged.bin"), np.uint16)
    for _ in range(2):
        merged.add_index(str(tmp_path / "uint16_False_text_document"))
    merged.finalize(str(tmp_path / "merged.idx"))
    theirs = IndexedDataset(str(tmp_path / "merged"))
    bounds = theirs.document_indices.tolist()
    expected = [np.concatenate(theirs[a:b]).tolist() for a, b in pairwise(bounds)]
    assert loaded(tmp_path / "merged.idx") == {"tokens": expected}


@pytest.mark.parametrize("name", ["", "a", "a.bin", "a.idx", "a.*", "*", "*.idx", "*.bin"])
def test_a_pair_is_named_by_either_file_or_their_prefix(tmp_path, loaded, caplog, name):
    write_pair(tmp_path / "a")
    assert loaded(tmp_path / name) == {"tokens": DOCUMENTS}
    assert not caplog.messages


def test_a_pair_counts_once_in_a_list_and_is_not_passed_over(tmp_path, loaded, write):
    write_pair(tmp_path / "a", [[19280, 1], [20115]])  # These begin as a zip and an .npy file do.
    assert loaded(sorted(tmp_path.iterdir())) == {"tokens": [[19280, 1], [20115]]}
    write("b.parquet", x=[1])
    for path in tmp_path, tmp_path / "*":
        with pytest.raises(sl.ShardloaderError, match="would pass over 'a.bin'"):
            loaded(path)


def test_a_document_may_be_several_sequences_or_none(tmp_path, loaded):
    prefix = write_pair(tmp_path / "a", bounds=[0, 2, 2, 4])
    assert loaded(prefix) == {"tokens": [[1, 2, 9, 3, 9], [], [9, 4, 5, 6, 9]]}
    assert loaded(write_pair(prefix, bounds=[0])) == {"tokens": DOCUMENTS}


def test_tokens_are_mapped(tmp_path):
    path = str(write_pair(tmp_path / "a", [[7] * 40_000 + [9]] * 3).with_suffix(".bin"))
    (shard,) = sl.Documents(path, 9, dtype="uint16")._contents(ReadOptions()).shards
    options = ReadOptions()
    for columns in (read(path, 1, 2, options), shard.described(options).read(1, 2, options)):
        stamp, offset = file_origin(columns["tokens"].values)
        assert (stamp.path, offset) == (path, 80_002)


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        (".bin", lambda data: data[:-2], r"a\.bin: the file is cut short.* a\.idx describes 20"),
        (".bin", lambda data: data * 2, r"a\.bin: .*has 40 bytes, and a\.idx describes 20"),
        (".idx", lambda data: data[:-1], r"a\.idx is cut short"),
        (".idx", lambda data: data[:5], r"a\.idx is cut short"),
        (".idx", lambda data: data + b"x", r"a\.idx has 1 bytes more"),
        (".idx", lambda data: data[:9] + b"\2" + data[10:], r"a\.idx has format version 2"),
        (".idx", lambda data: data[:38] + b"\7" + data[39:], r"a\.idx, the length of sequence 1"),
        (".idx", lambda data: data[:-24] + b"\4" + data[-23:], r"a\.idx are out of order"),
        (".idx", lambda data: data[:-8] + b"\3" + data[-7:], r"a\.idx cover sequences 0 to 3 of 4"),
        (".idx", None, r"a\.bin: .*Megatron \.bin with its \.idx"),
        (".bin", None, r"a\.idx: .*the \.bin of that name is missing"),
    ],
)
def test_a_pair_that_does_not_agree_is_named(tmp_path, loaded, suffix, spoil, message):
    write_pair(tmp_path / "b")
    path = write_pair(tmp_path / "a").with_suffix(suffix)
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(DataError, match=message):
        loaded(tmp_path)
    assert loaded(tmp_path, on_error="skip") == {"tokens": DOCUMENTS}


@settings(max_examples=30)
@given(tokens=st.lists(st.integers(0, 2), min_size=1, max_size=40), data=st.data())
def test_any_documents_are_the_tokens_cut_after_each_end(tmp_path_factory, tokens, data):
    path = tmp_path_factory.mktemp("flat") / "a.bin"
    np.array(tokens, "u1").tofile(path)
    expected = [[]]
    for token in tokens:
        expected[-1].append(token)
        expected += [[]] * (token == 0)
    expected = list(filter(None, expected))
    start = data.draw(st.integers(0, len(expected)))
    stop = data.draw(st.integers(start, len(expected)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(info, "BLOCK_ROWS", 3)
        patch.setattr(documents, "_READ_TOKENS", 7)
        patch.setattr(documents, "_SEARCHED_TOKENS", 2)
        (shard,) = (
            sl.Documents(path.with_name("{a.bin}"), 0, dtype="u1")._contents(ReadOptions()).shards
        )
        shard = shard.described(ReadOptions())
        found = shard.read(start, stop, ReadOptions())["tokens"]
    assert shard.info.rows == len(expected)
    assert [row.tolist() for row in found] == expected[start:stop]


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.npy", None, {}),
        ("a.npy", FLAT.tobytes(), {"dtype": "uint16"}),
        ("a.bin", b"abc" + FLAT.astype(">u4").tobytes(), {"dtype": ">u4", "header_bytes": 3}),
        ("a.bin", struct.pack("<3i1012x", 20240520, 1, 10) + FLAT.tobytes(), {}),
        ("a.bin", struct.pack("<3i1012x", 20240801, 7, 10) + FLAT.astype("<u4").tobytes(), {}),
    ],
    ids=["npy", "OLMo", "raw", "llm.c", "llm.c 32"],
)
def test_documents_come_from_any_flat_file_and_an_index_saves_the_scan(
    tmp_path, loaded, monkeypatch, name, content, told
):
    (tmp_path / name).write_bytes(content) if content else np.save(tmp_path / name, FLAT)
    assert loaded(sl.Documents(tmp_path, 9, **told)) == {"tokens": DOCUMENTS}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in told.items()]
    assert main(["index", str(tmp_path), "--eos=9", *flags]) == 0
    assert loaded(sl.Documents(tmp_path, 3, **told))["tokens"] == [[1, 2, 9, 3], [9, 9, 4, 5, 6, 9]]
    assert loaded(sl.Tokens(tmp_path, 10, **told)) == {"tokens": [FLAT.tolist()]}
    monkeypatch.setattr(source, "describe_flat", None)
    assert loaded(sl.Documents(tmp_path, 9, **told)) == {"tokens": DOCUMENTS}
    if content is None:
        assert loaded(tmp_path) == {"data": FLAT.tolist()}


def test_one_file_that_has_eos_is_enough(tmp_path, loaded, caplog):
    for name, tokens in {"a": [1, 2], "b": [3, 9]}.items():
        np.save(tmp_path / f"{name}.npy", np.array(tokens))
    assert loaded(sl.Documents(tmp_path, 9)) == {"tokens": [[1, 2], [3, 9]]}
    assert not caplog.messages


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (9, "<u4"), (6, "<f4")])
def test_each_sequence_of_a_fairseq_pair_is_a_row(tmp_path, loaded, code, dtype):
    np.arange(5, dtype=dtype).tofile(tmp_path / "a.bin")
    starts = 0, 2 * np.dtype(dtype).itemsize
    index = struct.pack("<9sQBQ2i2q", b"MMIDIDX\0\0", 1, code, 2, 2, 3, *starts)
    (tmp_path / "a.idx").write_bytes(index)
    assert loaded(tmp_path) == {"tokens": [[0, 1], [2, 3, 4]]}


def test_mistakes_with_documents_are_named(tmp_path, loaded):
    FLAT.tofile(tmp_path / "a.bin")
    with pytest.raises(ConfigError, match="eos must be"):
        sl.Documents(tmp_path, "</s>")
    with pytest.raises(ConfigError, match=r"a\.bin: .*uint16, which cannot hold eos=100257"):
        loaded(sl.Documents(tmp_path, 100257, dtype="uint16"))
    with pytest.raises(ConfigError, match="eos=8 is in no file"):
        loaded(sl.Documents(tmp_path, 8, dtype="uint16"), on_error="skip")
    whole = sl.Documents(tmp_path / "{a.bin}", 8, dtype="uint16")
    assert loaded(whole) == {"tokens": [FLAT.tolist()]}
    main(["index", str(tmp_path), "--eos=9", "--dtype=uint16"])
    np.maximum(FLAT, 9).tofile(tmp_path / "a.bin")
    with pytest.raises(DataError, match=r"a\.bin: its documents are not where they were"):
        loaded(sl.Documents(tmp_path, 9, dtype="uint16"))
    FLAT[:5].tofile(tmp_path / "a.bin")
    with pytest.raises(DataError, match=r"a\.bin: the file (is|was) cut short"):
        loaded(sl.Documents(tmp_path, 9, dtype="uint16"))


@pytest.mark.extras
def test_pairs_and_documents_mix_and_resume_on_processes(tmp_path):
    write_pair(tmp_path / "a", DOCUMENTS * 9)
    np.tile(FLAT, 9).astype("u4").tofile(tmp_path / "flat.bin")

    def load(eos, workers):
        mix = sl.Mix(
            [(tmp_path / "a", 1), (sl.Documents(tmp_path / "flat.bin", eos, dtype="u4"), 1)]
        )
        fields = {"tokens": sl.Field(dtype="int64")}
        return sl.load(mix, sl.Budget(16), fields=fields, shuffle=True, workers=workers)

    with load(9, 0) as loader:
        batches = iter(loader)
        next(batches)
        state, copy = loader.state_dict(), pickle.dumps(loader)
        rest = [batch["tokens"].tolist() for batch in batches]
    with load(9, (1, 1)) as loader, pickle.loads(copy) as unpickled:
        loader.load_state_dict(state)
        for each in (loader, unpickled):
            assert [batch["tokens"].tolist() for batch in each] == rest
    with load(3, 0) as loader, pytest.raises(CheckpointError):
        loader.load_state_dict(state)


@pytest.mark.extras
@pytest.mark.parametrize("capacity", ["1G", "1K"])
@pytest.mark.parametrize("indexed", [False, True])
def test_remote_token_files_give_the_rows_of_local_ones(
    web, loaded, monkeypatch, capacity, indexed
):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", capacity)
    write_pair(web.root / "a", DOCUMENTS * 200)
    expected = {"tokens": DOCUMENTS * 200}
    assert not indexed or main(["index", str(web.root)]) == 0
    for name in ("", "a", "a.idx", "a.bin?token=1"):
        assert loaded(f"{web.url}/{name}") == expected
    assert not indexed or main(["index", str(web.root), "--eos=9", "--dtype=u2"]) == 0
    assert loaded(sl.Documents(f"{web.url}/", 9, dtype="u2")) == expected
