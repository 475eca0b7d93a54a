"""`inspect`, `index` and `verify` on every kind of source."""

import io
import json
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.errors import DataError
from shardloader.formats.files import saved
from shardloader.formats.tar import reader
from shardloader.prep import inspection

TOKENS = np.array([1, 2, 9, 3, 9, 4, 9, 9], "<u2")
PHOTOS = {"cat/1.jpg": b"one", "cat/2.JPG": b"two", "dog/3.jpg": b"three"}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        return main([*line.split(), *more]), *capsys.readouterr()

    return run


def write_files(root, files):
    for name, data in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)


def tar_of(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def suggested_batches(out):
    names = {"VALUE": 0}  # what the user is asked to choose
    exec(out[out.index("import shardloader") :], names)
    with names["loader"] as loader:
        return list(loader)


INDEX = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 5, 0, 6, 0, 1, 2)
TAR = tar_of({"a.jpg": b"A", "a.cls": b"1", "b.jpg": b"B", "b.json": b"[]"})
LLM_C = struct.pack("<3i1012x", 20240520, 1, 8) + TOKENS.tobytes()
KINDS = {
    "Megatron": ({"a.idx": INDEX, "a.bin": TOKENS.tobytes()}, "", "2 rows in 1 shard", 8),
    "tar": ({"a.tar": TAR}, "", "2 rows in 1 shard", 2),
    "llm.c": ({"a.bin": LLM_C}, "", "8 rows in 1 shard", 1),
    "llm.c documents": ({"a.bin": LLM_C}, "--eos 9", "4 rows in 1 shard", 8),
    "raw": ({"a.npy": TOKENS.tobytes()}, "--eos 9 --dtype uint16", "4 rows in 1 shard", 8),
    "photos": (PHOTOS, "", "3 files", 3),
    "texts": ({"a.txt": b"a", "b.txt": b"b"}, "--files", "2 files", 2),
}


@pytest.mark.parametrize(("files", "flags", "totals", "lines"), KINDS.values(), ids=KINDS)
def test_each_kind_is_inspected_indexed_and_verified(run, files, flags, totals, lines):
    write_files("data", files)
    before = run(f"inspect data {flags}")[1]
    assert run("verify data")[0] == 1
    assert f"data: indexed {totals}" in run(f"index data {flags}")[1]
    after = run("inspect data")[1]
    assert " (no " in before
    assert " (no " not in after
    assert before.splitlines()[1:] == after.splitlines()[1:]
    assert after.startswith(totals)
    assert sum(len(next(iter(batch.values()))) for batch in suggested_batches(after)) == lines
    assert run("verify data")[1].endswith("checked: all good\n")
    for name, data in files.items():
        write_files("data", {name: data[:-1] + b"?"})
        assert f"{name}: does not match its checksum" in run("verify data")[1]
        Path("data", name).unlink()
        assert f"{name}: " in run("verify data")[1]
        write_files("data", {name: data})
    write_files("data", {name.replace("a", "new", 1): data for name, data in files.items()})
    status, out, _ = run("verify data")
    assert status == 1
    assert "has no checksum" in out


def test_splits_of_files_are_not_taken_for_classes(run, loaded, caplog):
    for split in ("val", "train"):
        write_files(f"data/{split}", PHOTOS)
    assert run("index data")[1] == "data/train: indexed 3 files\ndata/val: indexed 3 files\n"
    assert run("verify data")[1] == "6 files checked: all good\n"
    (batch,) = suggested_batches(run("inspect data --fields label")[1])
    assert {name: sorted(values) for name, values in batch.items()} == {"label": [0, 0, 1]}
    assert not caplog.messages
    with pytest.raises(sl.ConfigError, match="different splits"):
        loaded(sl.Files("data", label="folder"))


def test_mistakes_name_the_flags(run):
    write_files("data", {"a.bin": TOKENS.tobytes()})
    assert "--dtype and --eos" in run("inspect data")[2]
    assert "--dtype uint16" in run("index data --eos 9")[2]
    assert "--files takes each file" in run("index data --eos 9 --files")[2]
    assert "--eos must be" in run("index data --eos -1")[2]


def test_an_indexed_tar_is_not_scanned_on_another_host(run, web, loaded, monkeypatch):
    write_files(web.root, {"a.tar": tar_of({"a.jpg": b"old"})})
    run("index www")
    write_files(web.root, {"a.tar": TAR})
    run("index www")
    assert len(list(web.root.glob(".shardloader/*"))) == 1
    monkeypatch.setattr(reader, "scan", None)
    for source in ("www", f"{web.url}/"):
        assert loaded(source, fields=["jpg"]) == {"jpg": [b"A", b"B"]}


def test_a_saved_listing_spares_the_walk_until_a_folder_changes(run, web, loaded, caplog):
    write_files(web.root, PHOTOS)
    expected = loaded(sl.Files("www", label="folder"))
    run("index www")
    web.index_pages = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved, "walk_tree", None)
        patch.setenv("SHARDLOADER_TRUST_LISTING", "1")  # or the URL would be listed
        for source in ("www", "www/*/*.jpg", f"{web.url}/"):
            assert loaded(sl.Files(source, label="folder")) == expected
        assert loaded(sl.Files("www/*/[13].jpg"))["data"] == [b"one", b"three"]
    assert run(f"verify {web.url}/")[1] == "3 files checked: all good\n"
    shutil.copytree("www", "copy", copy_function=shutil.copy)
    Path("copy/cat/1.jpg").write_bytes(b"o")
    with pytest.raises(DataError, match=r"1\.jpg: the file has 1 bytes where .* says 3"):
        loaded(sl.Files("copy"))
    assert not caplog.messages
    write_files("www", {"elk/4.jpg": b"four"})
    assert loaded(sl.Files("www", label="folder"))["label"] == [0, 0, 1, 2]
    assert "since it was indexed" in caplog.text


def test_a_listing_that_is_damaged_or_newer_is_refused(run, loaded):
    write_files("data", PHOTOS)
    run("index data")
    path = Path("data/.shardloader/files.npz")
    np.savez(path, header=np.frombuffer(b'{"version": 2}', "u1"))
    with pytest.raises(DataError, match=r"files\.npz: .*version 2.*upgrade"):
        loaded(sl.Files("data"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"files\.npz: this index is damaged"):
        loaded(sl.Files("data"))
    assert run("index data")[0] == 0


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_nulls_are_counted_and_the_suggested_call_fills_them(run, write, suffix):
    odd = "x'\"]}); raise SystemExit\n\x1b#"
    folder = "it's {a,b} \n[1]"
    columns = {
        "ids": [[1, None], None, []],
        "ids_length": [2, None, 0],
        "more": [[1], [2], [3]],
        odd: ["a", None, "c"],
        "meta": [
            {"at": np.datetime64(1, "us").item(), "ok": True},
            None,
            {"at": None, "ok": False},
        ],
        "tags": [["a"], None, []],
    }
    write(f"{folder}/b.{suffix}", **columns)
    write(
        f"{folder}/a.{suffix}",
        **{name: rows[:1] for name, rows in columns.items()} | {odd: pa.nulls(1)},
    )
    fields = json.loads(run("inspect --json", folder)[1])["fields"]
    counts = {"ids": 3, "ids_length": 1, "more": 0, odd: 2, "meta.at": 2, "meta.ok": 1, "tags": 1}
    assert {name: field["nulls"] for name, field in fields.items()} == counts
    out = run("inspect", folder)[1]
    assert "int64[*], null in 3 rows" in out
    assert "\x1b" not in out
    assert "'ids': sl.Field(fill=VALUE)" in out
    assert sorted(text for batch in suggested_batches(out) for text in batch[odd]) == [
        "",
        "",
        "a",
        "c",
    ]


def test_a_large_corpus_is_searched_for_nulls_in_part_and_says_so(run, write, monkeypatch):
    monkeypatch.setattr(inspection, "NULLS_SEARCHED_BYTES", 1)
    write("data/a.parquet", x=[1])
    write("data/b.parquet", x=[1, None], extra=[1, 2])
    assert "Nulls were not counted in 1 shard" in run("inspect data")[1]
    assert sorted(suggested_batches(run("inspect data --all")[1])[0]["x"]) == [0, 1, 1]


@pytest.mark.extras
def test_the_suggested_call_works_for_every_public_parquet_file(run, public_data):
    for path in sorted(public_data.glob("parquet/*.parquet")):
        status, out, _ = run("inspect", str(path))
        assert (status == 0 and suggested_batches(out)) or "int96" in path.name
