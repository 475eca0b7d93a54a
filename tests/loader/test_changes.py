"""Shards that are touched, copied, cut, replaced or overwritten while a loader reads them."""

import os
import shutil

import numpy as np
import pytest

import shardloader as sl
from shardloader.memory import stamps

FORMS = ["inline", "threads", "processes", "transform", "full inline"]
FORMS += [pytest.param("full processes", marks=pytest.mark.extras)]
ROWS, WIDTH = 256, 256


def write(folder, first, manifest):
    """Two shards, each of whose rows is one number over and over."""
    rows = np.arange(first, first + 2 * ROWS, dtype=np.int32)
    with sl.ShardWriter(folder, shard_rows=ROWS) as writer:
        writer.write_batch({"x": np.repeat(rows[:, None], WIDTH, axis=1)})
    if not manifest:
        (folder / "manifest.json").unlink()
    return sorted(folder.glob("*.npz"))


def make(folder, form, **settings):
    # A budget that keeps workers only a few batches ahead.
    settings["memory_budget"] = 1 << 20
    if "full" in form:
        count = int(form == "full processes")
        arguments = [0, 1], None, sl.Rows(8), None, None, None, count, count
        return sl.DatasetLoader(f"{folder}/*.npz", *arguments, **settings)
    workers = {"threads": "auto", "processes": (1, 1)}.get(form, 0)
    transform = dict if form == "transform" else None
    return sl.load(folder, 8, workers=workers, transform=transform, **settings)


def rows(batches):
    for batch in batches:
        x = batch["x"] if isinstance(batch, dict) else np.reshape(batch, (-1, WIDTH))
        assert (x == x[:, :1]).all(), "a row is torn"
        yield from x[:, 0].tolist()


def replace(path, source):
    os.replace(shutil.copy(source, path.with_suffix(".tmp")), path)


def overwrite(path, source):
    with open(path, "r+b") as file:
        file.write(source.read_bytes())


def overwrite_keeping_times(path, source):
    status = os.stat(path)
    overwrite(path, source)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_one_value(path, source):
    with open(path, "r+b") as file:
        file.seek(200_000)
        file.write(b"\xff")


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_touching_and_copying_are_harmless(tmp_path, caplog, form, manifest):
    (shard, _), (copy, _) = (write(tmp_path / name, 0, manifest) for name in "ab")

    def spoil_and_put_back():
        change_one_value(shard, None)
        replace(shard, copy)

    changes = [shard.touch, lambda: shard.chmod(0o600), lambda: overwrite(shard, copy)]
    changes += [lambda: replace(shard, copy)]
    changes += [spoil_and_put_back] * (form in ("inline", "transform", "full inline"))
    with make(tmp_path / "a", form) as loader:
        stream = rows(loader)
        seen = [(change(), next(stream))[1] for change in changes for _ in range(9)]
        assert [*seen, *stream] == list(rows(loader)) == list(range(2 * ROWS))
    assert not caplog.records


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_other_content_is_an_error_until_the_file_is_put_back(tmp_path, form, manifest):
    (shard, _), (copy, _) = (write(tmp_path / name, 0, manifest) for name in "ab")
    other, _ = write(tmp_path / "c", 7000, manifest)
    with make(tmp_path / "a", form) as loader:
        for change in (overwrite, overwrite_keeping_times, replace, change_one_value):
            loader.set_epoch(0)
            batches = iter(loader)
            seen = list(rows([next(batches)]))
            change(shard, other)
            with pytest.raises(sl.DataError, match=r"00000\.npz: .*overwritten or replaced"):
                seen.extend(rows(batches))
            replace(shard, copy)
            assert [*seen, *rows(batches)] == list(range(2 * ROWS))


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("few", [True, False])
def test_a_shard_that_is_replaced_before_its_turn_is_refused_or_skipped(
    tmp_path, monkeypatch, manifest, few
):
    monkeypatch.setattr("shardloader.loader.cache._STAMPED_AT_ONCE", 2 * few)
    (_, shard), (_, other) = write(tmp_path / "a", 0, manifest), write(tmp_path / "b", 7, manifest)
    loaders = [make(tmp_path / "a", "inline", window=ROWS, on_error=on) for on in ("raise", "skip")]
    raising, skipping = streams = [rows(loader) for loader in loaders]
    assert [next(stream) for stream in streams] == [0, 0]
    replace(shard, other)
    with pytest.raises(sl.DataError, match=r"00001\.npz: .*overwritten or replaced"):
        list(raising)
    assert list(skipping) == list(range(1, ROWS)) and loaders[1].stats().skipped_rows == ROWS


@pytest.mark.parametrize("form", FORMS)
def test_a_shard_that_is_cut_and_put_back_gives_its_old_rows(tmp_path, form):
    (shard, _), (copy, _) = (write(tmp_path / name, 0, True) for name in "ab")
    with make(tmp_path / "a", form) as loader:
        batches = iter(loader)
        seen = list(rows([next(batches)]))
        os.truncate(shard, 10_000)
        replace(shard, copy)
        try:
            seen.extend(rows(batches))
        except sl.DataError as error:
            assert "00000.npz: the file was cut short" in str(error)
        assert [*seen, *rows(batches)] == list(range(2 * ROWS))


def test_a_large_shard_without_a_manifest_is_checked_by_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "WHOLE_BYTES", 0)
    (shard, _), (other, _) = write(tmp_path / "a", 0, False), write(tmp_path / "b", 7, False)
    batches = iter(make(tmp_path / "a", "transform"))
    next(batches), shard.touch(), next(batches)
    overwrite_keeping_times(shard, other)
    with pytest.raises(sl.DataError, match="checksum differs"):
        next(batches)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_write_between_the_samples_is_an_error(tmp_path, monkeypatch, in_place):
    monkeypatch.setattr(stamps, "WHOLE_BYTES", 0)
    shard, _ = write(tmp_path / "a", 0, False)
    os.utime(shard, (1, 1))
    kept = shutil.copy2(shard, tmp_path / "kept")
    batches = iter(make(tmp_path / "a", "transform"))
    seen = list(rows([next(batches)]))
    written = shard if in_place else shutil.copy2(shard, tmp_path / "new")
    os.utime(written, (1, 1))  # as it was read long ago
    change_one_value(written, None)
    os.replace(written, shard)
    with pytest.raises(sl.DataError, match="overwritten.*shardloader index"):
        next(batches)
    os.replace(kept, shard)
    assert [*seen, *rows(batches)] == list(range(2 * ROWS))


def test_a_memmap_that_dataset_fn_returns_is_watched_too(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((64, 1024)))
    functions = lambda p: np.load(p[0], mmap_mode="r"), sl.Rows(8)
    batches = iter(sl.DatasetLoader(path, [0], *functions, batch_prefetch=0))
    next(batches), path.touch(), next(batches)
    np.save(path, np.ones((64, 1024)))
    with pytest.raises(sl.DataError, match=r"a\.npy: .*overwritten"):
        next(batches)


def test_the_kernel_and_python_agree_on_a_files_version(tmp_path, monkeypatch):
    """Otherwise every run would look at its files again from Python."""
    write(tmp_path / "a", 0, True)
    batches = iter(make(tmp_path / "a", "inline"))
    next(batches)
    monkeypatch.setattr(stamps, "verify", None)
    assert list(rows(next(batches) for _ in range(40))) == list(range(8, 328))
