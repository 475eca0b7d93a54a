import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest

from shardloader import prepare
from shardloader.errors import ConfigError, DataError, ShardloaderError
from shardloader.formats.storage.listing import list_shards

LINES = [f"line {n}" for n in range(100)]
OPTIONS = {"tokenize": "text:ids", "keep_text": True, "shard_size": 30}
KILLED_AT_THIRD_SHARD = f"""
import os, signal, sys
from shardloader import prepare

def kill(event, args):
    if event == "os.rename" and os.fspath(args[1]).endswith("shard-00002.npz"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
prepare(sys.argv[1], sys.argv[2], split={{"a": 0.9, "b": 0.1}}, **{OPTIONS})
"""


@pytest.fixture
def source(write):
    return write("a.txt", "\n".join(LINES))


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_after_a_kill_nothing_loads_and_the_same_call_finishes_the_job(source, tmp_path):
    out, options = tmp_path / "out", {**OPTIONS, "split": {"a": 0.9, "b": 0.1}}
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THIRD_SHARD, source, out])
    assert killed.returncode == -signal.SIGKILL
    for place in (out, out / "a", out / "*", out / "**" / "*.npz"):
        with pytest.raises(ShardloaderError):
            list_shards(place)
    first = next(out.rglob("a/shard-00000.npz")).stat()

    prepare(source, out, **options)
    assert files_of(out) == files_of(prepare(source, tmp_path / "whole", **options).folder)
    assert (out / "a" / "shard-00000.npz").stat().st_mtime_ns == first.st_mtime_ns


def fail_at(step, patch):
    """The step-th change to the file system, and all after it, fail as on a full disk."""
    left = [step]

    def failing(real):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **kwargs)

        return call

    for owner, name in [(os, "replace"), (os, "unlink"), (shutil, "move")]:
        patch.setattr(owner, name, failing(getattr(owner, name)))


def test_whenever_an_overwrite_stops_the_corpus_is_old_new_or_refused(
    source, write, tmp_path, stored
):
    old = prepare(write("old.txt", "x\n" * 3), tmp_path / "old", shard_size=1, classes="text")
    options = {"shard_size": 50, "overwrite": True}
    new = prepare(source, tmp_path / "new", **options)
    seen = []
    for step in range(100):
        out = shutil.copytree(old.folder, tmp_path / str(step))
        with pytest.MonkeyPatch.context() as patch:
            fail_at(step, patch)
            try:
                prepare(source, out, **options)
                break
            except OSError:
                pass
        try:
            seen.append(["old", "new"][[stored(old), stored(new)].index(stored(out))])
        except DataError:
            seen.append("refused")
        prepare(source, out, **options)
        assert files_of(out) == files_of(new.folder)
    assert list(dict.fromkeys(seen)) == ["old", "refused", "new"]
    assert seen == sorted(seen, key=["old", "refused", "new"].index)


def test_shards_of_an_interrupted_run_are_not_kept_for_other_input(source, tmp_path, stored):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        fail_at(9, patch)
        prepare(source, tmp_path / "out", shard_size=10)
    assert list((tmp_path / "out").rglob("shard-00000.npz"))
    source.write_text("other\n" * 50)
    assert stored(prepare(source, tmp_path / "out", shard_size=10)) == {"text": ["other"] * 50}


def test_a_corpus_is_not_replaced_without_overwrite_or_by_bad_input(source, write, tmp_path):
    out = prepare(source, tmp_path / "out", **OPTIONS).folder
    before = files_of(out)
    with pytest.raises(ConfigError, match="--overwrite"):
        prepare(source, out)
    with pytest.raises(DataError, match="line 1"):
        prepare(write("bad.jsonl", "{"), out, overwrite=True)
    assert files_of(out) == before


def test_overwrite_removes_the_old_corpus_and_nothing_else(source, tmp_path):
    prepare(source, tmp_path, split={"train": 0.5, "val": 0.5}, **OPTIONS)
    (tmp_path / "val" / "notes.md").write_text("mine")
    prepare(source, tmp_path, overwrite=True)
    assert sorted(files_of(tmp_path)) == [
        "a.txt",
        "manifest.json",
        "prep.json",
        "shard-00000.npz",
        "val/notes.md",
    ]
    assert not (tmp_path / "train").exists()


def test_an_input_is_never_overwritten(source, tmp_path):
    out = prepare(source, tmp_path / "out").folder
    with pytest.raises(ConfigError, match="is an input"):
        prepare(out, out, overwrite=True)


def test_a_run_that_must_start_over_does_so_after_a_stop_in_its_last_step(source, tmp_path, stored):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(shutil, "move", full_disk)
        prepare(source, tmp_path / "out", transform=dict)
    assert stored(prepare(source, tmp_path / "out", transform=dict)) == {"text": LINES}
    with pytest.raises(ConfigError, match="--overwrite"):
        prepare(source, tmp_path / "out", transform=dict)
