import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardloader import prepare
from shardloader.cli import main
from shardloader.formats.manifest import read_manifest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "prepare_shards.py"
LENGTHS = [1 + n * n % 50 for n in range(500)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("".join("word " * length + "\n" for length in LENGTHS))
    Path("a.csv").write_text("text,label,n\nhi there,x,1\nho,y,\n")


@pytest.fixture
def run(capsys):
    def run(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def shards():
    return prepare("a.txt", "shards", tokenize="text:ids", shard_size=100).folder


def test_every_command_has_help_with_an_example(run):
    status, overview, _ = run("--help")
    assert status == 0
    commands = [line.split()[0] for line in overview.splitlines() if line[:5].count(" ") == 4]
    assert {"prep", "inspect", "verify", "index"} <= set(commands)
    for command in commands:
        status, text, _ = run(f"{command} --help")
        assert status == 0
        assert f"shardloader {command} " in text.lower().partition("example")[2]


def test_help_and_the_library_import_nothing_heavy():
    code = (
        "import sys, shardloader.prep.api, shardloader.cli as cli; cli.main(['prep', '--help']);"
        "assert not {'pyarrow', 'tqdm', 'fsspec', 'tokenizers', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_the_command_the_script_and_the_function_write_the_same_files(run):
    flags = "--tokenize text:ids --classes label --fill n=0 --type n=int32 --shuffle"
    status, out, _ = run(f"prep a.csv --out command {flags}")
    assert status == 0
    assert "2 rows in 1 shard" in out
    assert "2 classes" in out
    subprocess.run(
        [sys.executable, SCRIPT, "-", "--input-format", "csv", "--out", "script", *flags.split()],
        input=Path("a.csv").read_bytes(),
        check=True,
    )
    options = {"fill": {"n": 0}, "types": {"n": np.int32}, "shuffle": True}
    prepare("a.csv", "function", tokenize="text:ids", classes="label", **options)
    for name in ("shard-00000.npz", "vocab.json", "manifest.json"):
        assert len({Path(way, name).read_bytes() for way in ("command", "script", "function")}) == 1


def test_inputs_are_paired_by_name_unless_the_name_is_a_file(run):
    assert run("prep src=a.txt tgt=a.txt --out pairs --split train=0.9,val=0.1 -q") == (0, "", "")
    info = read_manifest("pairs/val")["shard-00000.npz"]
    assert (list(info.schema), info.rows) == (["src", "tgt"], 50)
    Path("lang=en.txt").write_text("one\n")
    assert "1 row in 1 shard" in run("prep lang=en.txt --out odd")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("perp", "invalid choice"),
        ("prep a.txt", "--out"),
        ("prep a.txt --out o --bogus", "--bogus"),
        ("prep a.txt --out o --split 0.9", "train=0.9,val=0.1"),
        ("prep a.txt --out o --max-length many", "--max-length"),
        ("prep missing.txt --out o", "missing.txt: no such file"),
        ("prep a.txt --out a.csv", "is a file"),
        ("prep a.txt --out a.csv/o", "Not a directory"),
        ("prep a.txt --out s3://bucket/o", "local folder"),
        ("prep src=a.txt a.txt --out o", "NAME=FILE"),
        ("prep a.csv --out o", "a.csv: line 3: field 'n'"),
        ("prep pickled.npy --out o", "pass --allow-pickle"),
        ("inspect missing", "no such file"),
        ("inspect a.txt", "shardloader prep"),
        ("inspect a.txt --batch-size 0", "1 or more"),
        ("verify a.txt", "shardloader index"),
        ("index a.txt", "not a local folder"),
        ("index .", "no files match"),
    ],
)
def test_a_mistake_gives_one_line(run, line, cause):
    if "pickled" in line:
        np.save("pickled.npy", np.array([None]))
    status, out, err = run(line)
    assert status in (1, 2)
    assert not out
    assert err.count("\n") == 1
    assert cause in err


@pytest.mark.extras
def test_a_disk_that_takes_no_more_gives_one_line_and_a_second_run_finishes(run):
    line = "prep a.txt --out out --tokenize text"
    done = subprocess.run(
        [sys.executable, "-B", "-m", "shardloader", *line.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert "interrupted" in run("verify out")[2]
    assert run(line)[0] == run("verify out")[0] == 0


@pytest.mark.extras
def test_progress_is_drawn_on_a_terminal():
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "shardloader", "prep", "a.txt", "--out", "out"]
    subprocess.run(
        command,
        stderr=terminal,
        check=True,
        env=os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"},
    )
    drawn = os.read(controller, 10_000)
    os.close(terminal)
    os.close(controller)
    assert b"writing:" in drawn


def test_inspect_reports_the_same_with_and_without_a_manifest(run, shards):
    report = json.loads(run("inspect shards --json")[1])
    assert (report["rows"], report["shards"]) == (500, 5)
    ids = report["fields"]["ids"]
    assert ids["type"] == "int32[*]"
    assert np.repeat(ids["lengths"]["values"], ids["lengths"]["counts"]).tolist() == sorted(LENGTHS)
    assert list(ids["padding"]) == ["Rows(64)", "Buckets(64)", "Budget(4096)", "Packed(512, 8)"]
    assert ids["padding"]["Rows(64)"] == pytest.approx(1 - np.mean(LENGTHS) / 50, abs=0.02)
    assert ids["padding"]["Buckets(64)"] < ids["padding"]["Rows(64)"] / 3
    (shards / "manifest.json").unlink()
    assert json.loads(run("inspect shards --json")[1]) == report | {"manifest": False}


def test_inspect_draws_every_row_in_its_histogram(run, shards):
    out = run("inspect shards --length 16")[1]
    assert sum(int(line.split()[1]) for line in out.splitlines() if "#" in line) == 500
    assert 'Packed(16, 8, too_long="truncate")' in out


def test_a_field_name_cannot_steer_the_terminal(run):
    pq.write_table(pa.table({"a\x1b[2J": [1]}), "odd.parquet")
    assert "a\\x1b[2J" in run("inspect odd.parquet")[1]


def test_verify_names_each_bad_shard(run, shards):
    assert run("verify shards")[:2] == (0, "5 shards checked: all good\n")
    data = bytearray((shards / "shard-00001.npz").read_bytes())
    data[500] ^= 1
    (shards / "shard-00001.npz").write_bytes(data)
    (shards / "shard-00002.npz").write_bytes(data[:100])
    (shards / "shard-00003.npz").rename(shards / "stray.npz")
    status, out, _ = run("verify shards")
    assert status == 1
    assert [line.rpartition("/")[2][:30] for line in out.splitlines()] == [
        "shard-00001.npz: does not matc",
        "shard-00002.npz: has 100 bytes",
        "shard-00003.npz: is missing",
        "stray.npz: has no checksum in ",
        "6 shards checked: 4 bad",
    ]


def test_verify_reads_a_url(run, shards):
    (shards / "shard-00001.npz").write_bytes(b"x")
    status, out, _ = run(f"verify file://{shards.resolve()}")
    assert status == 1
    assert "shard-00001.npz: has 1 bytes" in out


def test_verify_covers_all_splits(run):
    prepare("a.txt", "out", split={"train": 0.9, "val": 0.1})
    assert run("verify out")[1] == "2 shards checked: all good\n"


def test_index_writes_the_manifest_that_prep_would(run, shards):
    manifest = shards / "manifest.json"
    original = manifest.read_bytes()
    manifest.write_text('{"format": "shardloader-manifest"}')
    assert run("index shards")[0] == 0
    assert manifest.read_bytes() == original
    (shards / "shard-00004.npz").unlink()
    assert "shard-00004.npz" in run("index shards")[2]
    manifest.unlink()
    assert "400 rows in 4 shards" in run("index shards")[1]


def test_index_takes_files_made_elsewhere_and_spares_a_foreign_manifest(run):
    pq.write_table(pa.table({"ids": [[1], [2, 3]]}), "a.parquet")
    np.save("b.npy", np.arange(3))
    Path("manifest.json").write_text('{"name": "my app"}')
    assert "another program" in run("index .")[2]
    Path("manifest.json").unlink()
    assert "5 rows in 2 shards" in run("index .")[1]
    assert run("verify .")[0] == 0


def test_index_spares_the_manifest_of_a_newer_release(run, tmp_path):
    folder = tmp_path / "damaged"  # a word of the other message, which must not decide anything
    prepare("a.txt", folder)
    newer = '{"format": "shardloader-manifest", "version": 99}'
    (folder / "manifest.json").write_text(newer)
    status, _, error = run(f"index {folder}")
    assert status == 1
    assert "upgrade shardloader" in error
    assert (folder / "manifest.json").read_text() == newer


def test_index_never_writes_a_manifest_that_would_hide_fields(run):
    np.savez("a.npz", train=np.arange(3), test=np.arange(2))
    assert run("index . --fields train")[0] == 2
    status, _, error = run("index .")
    assert status == 1
    assert error.endswith("a manifest describes all fields, so load this folder without one\n")
    assert not Path("manifest.json").exists()


def test_odd_values_of_flags_give_no_traceback(run, shards):
    assert "below 2**31" in run(f"inspect shards --batch-size {10**20}")[2]
    assert "no prep.json" in run("prep a.txt --out out --like ~no-such-user/train")[2]
    assert "not a local folder" in run("index ~no-such-user")[2]
