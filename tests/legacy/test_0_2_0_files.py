"""The manifests, indexes and prepared folders that release 0.2.0 wrote are still used."""

import json
import os
import shutil
import tarfile

import cases_0_2_0 as cases
import numpy as np
import pytest

import shardloader as sl
from shardloader.cli import main as command

INDEXED = ["shards", "prepared", "documents", "indexed megatron", "indexed tars", "indexed texts"]


@pytest.fixture
def copy(released_0_2_0, tmp_path):
    return lambda name: shutil.copytree(released_0_2_0.folder / name, tmp_path / name)


def column(source, name):
    with sl.load(source, 1000, fields=[name], workers=0, ranks=None) as loader:
        (batch,) = loader
    return batch[name]


@pytest.mark.parametrize("name", INDEXED)
def test_the_files_agree_with_their_saved_checksums(released_0_2_0, name):
    assert command(["verify", str(released_0_2_0.folder / name)]) == 0


@pytest.mark.parametrize("name", ["shards", "documents", "indexed megatron", "indexed tars"])
def test_a_manifest_counts_batches_with_no_shard_opened(copy, name):
    def count():
        source = sl.Documents(folder, 0, dtype="uint16") if name == "documents" else folder
        by = {"shards": "ids", "indexed tars": "npy"}.get(name, "tokens")
        with sl.load(source, sl.Budget(32, by=by), workers=0, ranks=None) as loader:
            return len(loader)

    folder = copy(name)
    expected = count()
    for entry in json.loads((folder / "manifest.json").read_text())["shards"]:
        (folder / entry["name"]).write_bytes(bytes(entry["file_bytes"]))
    assert count() == expected > 1


def test_a_saved_tar_index_spares_the_scan_of_headers(copy):
    folder = copy("indexed tars")
    with tarfile.open(folder / "1.tar") as archive:
        offset = archive.getmember("20.raw").offset
    with open(folder / "1.tar", "r+b") as file:
        file.seek(offset)
        file.write(b"damaged")
    assert column(folder, "cls").tolist() == list(range(42))
    shutil.rmtree(folder / ".shardloader")
    with pytest.raises(sl.DataError, match="1.tar"):
        column(folder, "cls")


def test_a_saved_listing_spares_the_walk_while_its_folders_keep_their_times(copy):
    folder = copy("indexed texts")
    listed = column(sl.Files(folder), "path")
    (folder / "a/new.txt").write_text("new")
    with np.load(folder / ".shardloader/files.npz") as saved:
        header = json.loads(saved["header"].tobytes())
    for name, time in zip(header["folders"], header["times"], strict=True):
        os.utime(folder / name, ns=(time, time))
    assert column(sl.Files(folder), "path") == listed
    os.utime(folder / "a", (0, 0))
    assert set(column(sl.Files(folder), "path")) == {*listed, "a/new.txt"}


def test_a_saved_listing_still_checks_sizes_after_a_copy(copy):
    folder = copy("indexed texts")
    (folder / "a/0.txt").write_text("another size")
    with pytest.raises(sl.DataError, match="0.txt"):
        column(sl.Files(folder), "data")


def test_prepare_repeats_the_settings_of_a_prepared_folder(released_0_2_0, tmp_path):
    folder = released_0_2_0.folder
    assert json.loads((folder / "prepared/prep.json").read_text())["version"] == 2
    assert cases.prepared_like(folder, tmp_path / "out") == released_0_2_0.expected["prepared"]
