import gzip
import io
import json
import os
import pickle
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.formats.tar import members, reader


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def write_tar(path, files, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def picture(number):
    return b"%d," % number * 1000


def samples(numbers):
    return {
        name: data
        for n in numbers
        for name, data in [(f"{n:03}.jpg", picture(n)), (f"{n:03}.cls", b"%d\n" % n)]
    }


def expected(numbers):
    keys, pictures = [f"{n:03}" for n in numbers], list(map(picture, numbers))
    return {"__key__": keys, "cls": list(numbers), "jpg": pictures}


@pytest.fixture
def shards(tmp_path):
    for number in range(3):
        write_tar(
            tmp_path / f"tars/s-{number:03}.tar", samples(range(30 * number, 30 * number + 30))
        )
    return tmp_path / "tars"


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz", "zstd"])
def test_each_extension_is_a_field_of_its_type(tmp_path, loaded, mode):
    long = "PK/" + "é" * 120 + "/b"
    files = {}
    for key, n in [("PK.v1/a", 1), (long, 2)]:
        files |= {
            f"{key}.cls": b"%d" % n,
            f"{key}.txt": f"é{n}".encode(),
            f"{key}.JPG": b"\xff" * n,
        }
        files |= {f"{key}.json": json.dumps({"n": [n]}).encode(), f"{key}.pkl": pickle.dumps(n)}
        files |= {
            f"{key}.left.npy": npy(np.asfortranarray(np.arange(2 * n, dtype=">i2").reshape(n, 2)))
        }
    path = write_tar(tmp_path / "a.tar", files, mode.replace("zstd", "w"))
    if mode == "zstd":
        path.write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    assert loaded(path) == {
        "__key__": ["PK.v1/a", long],
        "cls": [1, 2],
        "jpg": [b"\xff", b"\xff\xff"],
        "json": [{"n": [1]}, {"n": [2]}],
        "left.npy": [[[0, 1]], [[0, 1], [2, 3]]],
        "pkl": [pickle.dumps(1), pickle.dumps(2)],
        "txt": ["é1", "é2"],
    }


@pytest.mark.parametrize("pattern", ["", "*", "*.tar", "s-{000..002}.tar", "s-00{0,1,2}.t*"])
def test_folders_globs_and_brace_lists_name_tars(shards, loaded, pattern):
    (shards / "sizes.json").write_text("{}")
    assert loaded(shards / pattern) == expected(range(90))


def test_brace_lists_keep_their_order_and_yield_to_real_names(shards, loaded):
    assert loaded(shards / "s-{002..001}.tar")["cls"] == [*range(60, 90), *range(30, 60)]
    with pytest.raises(ConfigError, match=r"s-003\.tar: there is no such file"):
        loaded(shards / "s-{000..003}.tar")
    with pytest.raises(ConfigError, match="limit is 1,000,000"):
        loaded(shards / "s-{0..99999999999}.tar")
    write_tar(shards / "{a,b}/x.tar", samples([7]))
    assert loaded(shards / "{a,b}/*.tar") == expected([7])


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("name", ["a.parquet", "day=1/a.parquet"])
def test_tars_beside_other_shards_are_not_passed_over(shards, write, loaded, pattern, name):
    write(f"tars/{name}", x=[5])
    with pytest.raises(sl.ShardloaderError, match="would pass over 's-000.tar'"):
        loaded(shards / pattern, fields=["x"])


@pytest.mark.parametrize("workers", ["auto", pytest.param((1, 1), marks=pytest.mark.extras)])
def test_tars_are_shuffled_and_resumed_exactly(shards, workers):
    with sl.load(shards, 10, shuffle=True, workers=0) as loader:
        batches = iter(loader)
        first = [next(batches) for _ in range(4)]
        state = loader.state_dict()
        rest = [batch["jpg"] for batch in batches]
    assert len(set(first[0]["cls"] // 30)) > 1
    assert first[0]["jpg"] == list(map(picture, first[0]["cls"]))
    with sl.load(shards, 10, shuffle=True, workers=workers) as loader:
        loader.load_state_dict(state)
        assert [batch["jpg"] for batch in loader] == rest


def test_a_tar_is_scanned_once_and_bytes_are_read_batch_by_batch(shards, monkeypatch, loaded):
    assert loaded(shards, fields=["cls"])["cls"] == list(range(90))
    reader._recent_indexes.clear()
    monkeypatch.setattr(reader, "scan", None)
    read, parsed = [], members.MemberColumn.parsed
    monkeypatch.setattr(members.MemberColumn, "parsed", lambda *a: read.append(a) or parsed(*a))
    with sl.load(shards, 5, fields=["jpg"], shuffle=True, workers=0) as loader:
        next(iter(loader))
    assert len(read) == 5


def test_tars_as_people_make_them_load_like_clean_ones(tmp_path, loaded, caplog):
    files = samples(range(3))
    apart = {name: files[name] for name in sorted(files, key=lambda name: name[4:])}
    litter = {"._000.jpg": b"x", "__MACOSX/0.jpg": b"x", ".DS_Store": b"x", "LICENSE": b"x"}
    first = write_tar(tmp_path / "a", litter | apart, format=tarfile.GNU_FORMAT)
    second = write_tar(tmp_path / "b", {"003.jpg": picture(3), "003.cls": b"\xef\xbb\xbf3\r\n"})
    with tarfile.open(second, "a") as archive:
        archive.add(tmp_path, "folder.d", recursive=False)
        for extension in ("jpg", "cls"):
            link = tarfile.TarInfo(f"004.{extension}")
            link.type, link.linkname = tarfile.LNKTYPE, f"003.{extension}"
            archive.addfile(link)
    (tmp_path / "joined.tar").write_bytes(first.read_bytes() + second.read_bytes())
    write_tar(tmp_path / "empty.tar", {})
    found = loaded(tmp_path)
    assert found == expected([0, 1, 2, 3, 3]) | {"__key__": ["000", "001", "002", "003", "004"]}
    assert not caplog.messages


@pytest.mark.parametrize("lacking", ["jpg", "cls"])
def test_a_key_that_lacks_a_chosen_member_is_named(tmp_path, loaded, lacking):
    files = samples(range(3))
    del files[f"001.{lacking}"]
    path = write_tar(tmp_path / "a.tar", files)
    with pytest.raises(DataError, match=rf"a\.tar.*key '001' has no member '{lacking}'"):
        loaded(path)
    assert loaded(path, fields=["__key__"]) == {"__key__": ["000", "001", "002"]}
    fill = {"jpg": b"", "cls": -1}[lacking]
    assert loaded(path, fields={lacking: sl.Field(fill=fill)})[lacking][1] == fill
    assert loaded(path, on_error="skip") == expected([0, 2])


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("indexed", [False, True])
def test_each_lacking_or_bad_member_costs_one_row(tmp_path, mode, indexed):
    good = {"txt": b"x", "cls": b"1", "npy": npy(np.arange(3)), "json": b"1"}
    odd = [{"txt": None}, {"cls": b"cat"}, {"npy": b"junk"}, {"json": b"{"}, {"npy": None}]
    tars = [[odd[4]], [{}, *odd, {}], [odd[2]], [odd[0]]]
    for n, rows in enumerate(tars):
        files = {
            f"{n}{r}.{e}": d for r, row in enumerate(rows) for e, d in (good | row).items() if d
        }
        write_tar(tmp_path / f"{n}.tar", files, mode)
    if indexed:
        main(["index", str(tmp_path)])
    fields = ["__key__", *good]
    with sl.load(tmp_path, sl.Budget(99), fields=fields, on_error="skip", workers=0) as loader:
        assert sorted(key for batch in loader for key in batch["__key__"]) == ["10", "16"]
        assert (loader.stats().skipped_rows, loader.stats().skipped_shards) == (8, 0)


@pytest.mark.parametrize("indexed", [False, True])
def test_fill_serves_tars_that_have_no_such_member_at_all(tmp_path, loaded, indexed):
    write_tar(tmp_path / "0.tar", {"a.txt": b"a"})
    write_tar(tmp_path / "1.tar", {"b.txt": b"b", "b.cls": b"1", "b.npy": npy(np.ones(2, "u1"))})
    write_tar(tmp_path / "2.tar", {"c.txt": b"c"})
    if indexed:
        main(["index", str(tmp_path)])
    fields = {"cls": sl.Field(fill=-1), "npy": sl.Field(fill=0)}
    assert loaded(tmp_path, fields=fields) == {"cls": [-1, 1, -1], "npy": [[], [1, 1], []]}
    with pytest.raises(ConfigError, match="there is no field 'clss'"):
        loaded(tmp_path, fields={"clss": sl.Field(fill=-1)}, on_error="skip")
    with pytest.raises(ConfigError, match="there is no field 'cls'"):
        loaded(tmp_path, fields=["cls"])


@pytest.mark.parametrize("indexed", [False, True])
def test_a_field_of_several_extensions_takes_the_first_that_a_row_has(tmp_path, loaded, indexed):
    write_tar(tmp_path / "0.tar", {"a.png": b"a"})
    write_tar(tmp_path / "1.tar", {"b.jpg": b"b", "c.png": b"no", "c.jpg": b"c", "d.png": b"d"})
    write_tar(tmp_path / "2.tar", {"e.jpg": b"e", "e.txt": b"e"}, "w:gz")
    if indexed:
        main(["index", str(tmp_path)])
    assert loaded(tmp_path, fields={"x": "jpg;png"}) == {"x": [b"a", b"b", b"c", b"d", b"e"]}
    with pytest.raises(ConfigError, match="'jpg;txt' are .* separate fields"):
        loaded(tmp_path / "2.tar", fields={"x": "jpg;txt"})


def test_a_file_in_another_format_is_not_skipped_as_lacking(tmp_path, loaded):
    for n, files in enumerate(
        [["a.jpg"], ["b.png"], ["c.jpg", "d.png"], ["e.jpg", "e.png", "f.png"]]
    ):
        write_tar(tmp_path / f"{n}.tar", dict.fromkeys(files, b"x"))
    settings = {"fields": ["jpg"], "on_error": "skip"}
    for source in "{0,1}.tar", "2.tar":
        with pytest.raises(DataError, match="no member 'jpg', but has 'png'.*\"jpg;png\""):
            loaded(tmp_path / source, **settings)
    assert loaded(tmp_path / "3.tar", **settings) == {"jpg": [b"x"]}


def test_a_key_that_comes_again_is_a_new_row_with_all_its_members(tmp_path, loaded):
    files = [("0.txt", b"a"), ("1.txt", b"b"), ("0.cls", b"7"), ("0.txt", b"c")]
    found = loaded(
        write_tar(tmp_path / "a.tar", files), fields={"txt": "txt", "cls": sl.Field(fill=-1)}
    )
    assert found == {"txt": ["a", "b", "c"], "cls": [-1, -1, 7]}


@pytest.mark.parametrize("top", ["", "./", "../data/", "home/.cache/data/"])
def test_hidden_folders_are_ignored_unless_all_members_are_in_them(tmp_path, loaded, top):
    names = ["a", "sub/b", ".ipynb_checkpoints/a", "sub/.git/c", *["__meta__/d"] * (len(top) < 3)]
    path = write_tar(tmp_path / "a.tar", {f"{top}{name}.txt": b"x" for name in names})
    assert loaded(path)["__key__"] == [f"{top}a", f"{top}sub/b"]
    with sl.load(tmp_path / "{a.tar}", 9, workers=0) as as_before:
        (batch,) = pickle.loads(pickle.dumps(as_before))
    assert batch["__key__"][:4] == [top + name for name in names[:4]]


@pytest.mark.parametrize(
    "bare", [{"b": b"\xff\xd8\xff\xe0\0"}, {"a": b"text"}, {str(n): b"text" for n in range(11)}]
)
def test_data_with_no_extension_is_refused(tmp_path, loaded, bare):
    with pytest.raises(DataError, match="looks like data, but a member with no extension"):
        loaded(write_tar(tmp_path / "a.tar", {"a.cls": b"1"} | bare), on_error="skip")
    assert loaded(tmp_path / "{a.tar}")["cls"] == [1]


def test_the_labels_and_listings_of_gnu_tar_are_no_members(tmp_path, loaded):
    (tmp_path / "d").mkdir()
    for number, (name, data) in enumerate(samples(range(2)).items()):
        (tmp_path / "d" / name).write_bytes(data)
        os.utime(tmp_path / "d" / name, (10**9 + number, 10**9))
    command = ["tar", "--format=gnu", "--label=v1.0", "-g", "snapshot", "-cf", "a.tar", "d"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert loaded(tmp_path / "a.tar") == expected(range(2)) | {"__key__": ["d/000", "d/001"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.cls": b"cat"}, "'a.cls' is not a whole number"),
        ({"a.txt": b"\xff"}, "'a.txt' is not UTF-8"),
        ({"a.json": b"{"}, "'a.json' is not JSON"),
        ({"a.npy": npy(np.array([{}]), allow_pickle=True)}, "'a.npy' .*pickled"),
        ({"a.npy": npy(np.arange(9))[:-8]}, "'a.npy' .*cut short"),
        ({"a.npy": b"\x93"}, "'a.npy' is not a plain NumPy array"),
        ([("a.jpg", b"1"), ("a.jpg", b"2")], "'a.jpg' twice"),
        ({f"a.{n}.jpg": b"" for n in range(1001)}, "a key ends at its first dot"),
    ],
)
def test_bad_members_are_named(tmp_path, loaded, files, message):
    with pytest.raises(DataError, match=rf"x\.tar.*{message}"):
        loaded(write_tar(tmp_path / "x.tar", files), allow_pickle=True)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_that_is_cut_anywhere_or_damaged_is_an_error(tmp_path, loaded, mode):
    data = write_tar(tmp_path / "x.tar", samples(range(2)), mode).read_bytes()
    cuts = [300, 512, 1000, 2560, 2600, 3584, 7168] if mode == "w" else [20, len(data) - 9]
    bad = [data[:cut] for cut in cuts] + [data[:3584] + b"x" * 9 + data[3593:]] * (mode == "w")
    for content in bad:
        (tmp_path / "x.tar").write_bytes(content)
        with pytest.raises(DataError, match=r"x\.tar: .*(cut short|damaged)"):
            loaded(tmp_path)


def test_a_tar_that_is_rewritten_while_in_use_gives_no_other_rows(tmp_path):
    path = write_tar(tmp_path / "a.tar", samples(range(10, 40)))
    with sl.load(path, 1, fields=["jpg"], workers=0) as loader:
        batches = iter(loader)
        next(batches)
        write_tar(path, samples(range(50, 80)))
        with pytest.raises(DataError, match=r"a\.tar.*(changed|overwritten)"):
            list(batches)


def test_a_compressed_tar_is_decoded_only_within_the_budget(tmp_path, loaded):
    path = write_tar(tmp_path / "a.tgz", {"a.bin": bytes(3 << 20)}, "w:gz")
    with pytest.raises(RefusedError, match=r"a\.tgz: .*memory budget.*decompress"):
        loaded(path, memory_budget=2 << 20, on_error="skip")


def test_a_compressed_tar_whose_bytes_add_up_like_a_header_is_decoded(tmp_path, loaded):
    path = write_tar(tmp_path / "a.tgz", {"a.txt": b"text"})
    # A gzip header with an extra field of 512 bytes, which brings tar's signed checksum to 0.
    start = b"\x1f\x8b\x08\x04\0\0\0\0\0\x03\0\x02" + b"\x80\xc5".ljust(512, b"\0")
    assert tarfile.TarInfo.frombuf(start[:512], "utf-8", "surrogateescape").chksum == 0
    path.write_bytes(start + gzip.compress(path.read_bytes())[10:])
    assert loaded(path)["txt"] == ["text"]


def test_arrays_are_batched_by_length_and_cast(tmp_path):
    path = write_tar(tmp_path / "a.tar", {f"{n}.npy": npy(np.ones(n, "u1")) for n in (9, 1, 8, 2)})
    fields = {"ids": sl.Field("npy", dtype="int32")}
    with sl.load(path, sl.Budget(18), fields=fields, workers=0) as loader:
        found = sorted((batch["ids"].shape, batch["ids"].dtype) for batch in loader)
    assert found == [((2, 2), "int32"), ((2, 9), "int32")]


@pytest.mark.parametrize("capacity", ["1G", pytest.param("100K", marks=pytest.mark.extras)])
def test_remote_tars_give_the_rows_of_local_ones(web, loaded, monkeypatch, capacity):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", capacity)
    for number in range(2):
        write_tar(web.root / f"s-{number}.tar", samples(range(30 * number, 30 * number + 30)))
    assert loaded(f"{web.url}/s-{{0..1}}.tar") == expected(range(60))
    assert capacity == "100K" or len(web.served) == 2


@pytest.mark.extras
def test_what_webdataset_writes_is_read_as_it_reads_it(tmp_path, loaded):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "s-%03d.tar"), maxcount=2, verbose=0) as writer:
        for n in range(5):
            row = {"cls": n, "txt": "é" * n, "json": {"n": n}, "npy": np.arange(n), "bin": bytes(n)}
            writer.write({"__key__": f"dir/{n}", **row})
    # Its own opener leaves files open.
    streams = [
        {"url": "", "stream": io.BytesIO(p.read_bytes())} for p in sorted(tmp_path.iterdir())
    ]
    grouped = webdataset.tariterators.group_by_keys(
        webdataset.tariterators.tar_file_expander(streams)
    )
    theirs, ours = list(map(webdataset.Decoder([]), grouped)), loaded(tmp_path / "s-{000..002}.tar")
    assert len(ours) == 6
    for name, values in ours.items():
        assert values == [row[name].tolist() if name == "npy" else row[name] for row in theirs]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_row_that_is_left_out_may_lack_members_or_have_bad_ones(tmp_path, mode):
    files = {"a.cls": b"?", "b.cls": b"2", "b.txt": b"two", "b.npy": npy([2, 2]), "b.jpg": b"2"}
    path = write_tar(tmp_path / "s.tar", files, mode)
    (batch,) = sl.load(sl.Select(path, [1]), sl.Budget(4), workers=0)
    assert (batch["cls"].tolist(), batch["txt"], batch["jpg"]) == ([2], ["two"], [b"2"])
    assert batch["npy"].tolist() == [[2, 2]]
    with pytest.raises(DataError, match=r"a\.cls"):
        list(sl.load(sl.Select(path, [0]), 1, workers=0))
