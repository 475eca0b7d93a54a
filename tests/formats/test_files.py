import os
import pickle

import numpy as np
import pytest

import shardloader as sl
from shardloader.errors import CheckpointError, ConfigError, DataError, RefusedError
from shardloader.formats.files import contents

NAMES = ["cat/1.jpg", "cat/2.JPG", "cat/old/3.jpg", "cat-2/é 4%.png", "dog/10.jpg", "dog/9.jpg"]


def write_tree(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def rows(names, **more):
    return {"data": list(map(os.fsencode, names)), "path": names, **more}


@pytest.fixture
def photos(tmp_path):
    hidden = [".DS_Store", "cat/._1.jpg", ".git/a.jpg", "__MACOSX/cat/._1.jpg"]
    return write_tree(tmp_path / "photos", NAMES + hidden)


def test_a_folder_is_every_file_that_is_not_hidden(photos, loaded):
    files = sl.Files(photos, label="folder")
    assert files.classes == ["cat", "cat-2", "dog"]
    assert loaded(files) == rows(NAMES, label=[0, 0, 0, 1, 2, 2])
    assert loaded(sl.Files(photos / "dog")) == rows(["10.jpg", "9.jpg"]) | {
        "data": rows(NAMES[4:])["data"]
    }


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("*/*.jpg", [0, 1, 4, 5]),
        ("**/*.JPG", [0, 1, 2, 4, 5]),
        ("*/*.{png,jpg}", [0, 1, 3, 4, 5]),
        ("c*/**", [0, 1, 2, 3]),
        ("*/old/?.jpg", [2]),
        ("d*", [4, 5]),
    ],
)
def test_a_glob_matches_its_suffix_in_any_case(photos, loaded, pattern, chosen):
    assert loaded(sl.Files(photos / pattern)) == rows([NAMES[n] for n in chosen])


def test_a_stray_file_does_not_hide_the_matching_folders(photos, loaded):
    write_tree(photos, ["README.md"])
    assert loaded(sl.Files(photos / "*")) == rows(NAMES)
    assert loaded(sl.Files(photos / "{*}")) == rows(["README.md"])
    write_tree(photos, ["cover.jpg"])
    with pytest.raises(sl.ConfigError, match=r"such as 'cover.jpg'.*/\*/\*\*/\*'"):
        loaded(sl.Files(photos / "*"))
    assert loaded(sl.Files(photos / "*/**/*")) == rows(NAMES)


def test_classes_are_numbered_across_folders_and_include_empty_ones(photos, loaded, caplog):
    more = write_tree(photos.parent / "more", ["README.md", "dog/\udcff.jpg"])
    (more / "ant").mkdir()
    files = sl.Files([photos, more], label="folder")
    assert files.classes == ["ant", "cat", "cat-2", "dog"]
    assert loaded(files) == rows([*NAMES, "dog/\udcff.jpg"], label=[1, 1, 1, 2, 3, 3, 3])
    assert not caplog.text


@pytest.mark.parametrize(
    ("pattern", "label", "message"),
    [
        ("nowhere", None, "no such file or folder"),
        ("nowhere/*.jpg", None, "no files match"),
        ("*/*.gif", None, "no files match"),
        ("dog", "folder", "needs a folder for each class"),
        ("", "name", 'label must be "folder" or None'),
    ],
)
def test_mistakes_are_named(photos, loaded, pattern, label, message):
    with pytest.raises(ConfigError, match=message):
        loaded(sl.Files(photos / pattern, label=label))


def test_a_folder_of_images_is_pointed_to_files(photos, loaded):
    for source in (photos, photos / "dog", photos / "dog/*.jpg"):
        with pytest.raises((ConfigError, DataError), match=r"sl\.Files"):
            loaded(source)


def test_links_are_followed_unless_they_lead_in_a_circle(photos, loaded):
    (photos / "elk").symlink_to(photos / "dog")
    assert loaded(sl.Files(photos))["path"][-2:] == ["elk/10.jpg", "elk/9.jpg"]
    (photos / "cat/up").symlink_to(photos)
    with pytest.raises(DataError, match="up: it is a link to"):
        loaded(sl.Files(photos))


def test_only_the_files_of_a_batch_are_read(photos, monkeypatch, loaded):
    read = []
    monkeypatch.setattr(contents, "read_file", lambda path, _: read.append(path) or b"")
    assert loaded(sl.Files(photos, label="folder"), fields=["path", "label"])["path"] == NAMES
    assert not read
    with sl.load(sl.Files(photos), 2, shuffle=True, workers=0) as loader:
        batch = next(iter(loader))
    assert read == [str(photos / path) for path in batch["path"]]


def test_a_file_that_has_gone_is_named_or_skipped(photos, loaded):
    files = sl.Files(photos)
    loaded(files)
    (photos / NAMES[1]).unlink()
    with pytest.raises(DataError, match=r"cat/2\.JPG: the file is missing"):
        loaded(files)
    assert loaded(files, on_error="skip") == rows(NAMES[:1] + NAMES[2:])


def test_a_file_beyond_the_budget_is_refused(photos, loaded):
    os.truncate(photos / NAMES[0], 1 << 40)
    with pytest.raises(RefusedError, match=r"1\.jpg: .*memory budget"):
        loaded(sl.Files(photos))


@pytest.mark.extras
def test_classes_are_mixed_and_a_checkpoint_follows_the_names(tmp_path):
    root = write_tree(tmp_path / "a", [f"{n // 20}/{n}" for n in range(200)])
    with sl.load(sl.Files(root, label="folder"), 20, shuffle=True, workers=0) as loader:
        batches = iter(loader)
        assert len(np.unique(next(batches)["label"])) > 5
        state, copy = loader.state_dict(), pickle.dumps(loader)
        rest = [batch["data"] for batch in batches]
    with pickle.loads(copy) as loader:
        assert [batch["data"] for batch in loader] == rest
    root = root.rename(tmp_path / "b")
    with sl.load(sl.Files(root, label="folder"), 20, shuffle=True, workers=(1, 1)) as loader:
        loader.load_state_dict(state)
        assert [batch["data"] for batch in loader] == rest
    (root / "0/0").rename(root / "0/x")
    loader = sl.load(sl.Files(root, label="folder"), 20, shuffle=True, workers=0)
    with loader, pytest.raises(CheckpointError):
        loader.load_state_dict(state)


def test_remote_files_give_the_rows_of_local_ones(web, loaded):
    write_tree(web.root / "photos", NAMES)
    assert loaded(sl.Files(f"{web.url}/photos/", label="folder")) == rows(
        NAMES, label=[0, 0, 0, 1, 2, 2]
    )
    web.faults.append(503)
    assert loaded(sl.Files(f"{web.url}/photos/*/*.png")) == rows(NAMES[3:4])
    assert loaded(sl.Files([f"{web.url}/photos/{NAMES[n]}" for n in (4, 0)])) == rows(
        [NAMES[4], NAMES[0]]
    )
