"""Folders of image and sound files."""

import shutil
import wave

import fsspec
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.prep.read import media

pytestmark = pytest.mark.extras

PATHS = ["10/a.JPG", "10/deep/b.png", "2/c.jpg", "2/d.webp"]


@pytest.fixture
def photos(tmp_path):
    import PIL.Image

    for shade, path in enumerate(tmp_path / "photos" / name for name in PATHS):
        path.parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (20, 12), (60 * shade, 0, 0)).save(path)
    (tmp_path / "photos" / "1-empty").mkdir()
    return tmp_path / "photos"


def write_sound(path, frames):
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))


@pytest.mark.parametrize("format", ["npz", "parquet"])
def test_the_shards_give_the_batches_of_the_folder(photos, tmp_path, format):
    files = sl.Files(photos, label="folder")
    corpus = sl.prepare(photos, tmp_path / "out", format=format)
    assert corpus.classes == {"label": files.classes} == {"label": ["1-empty", "10", "2"]}
    fields = {"image": sl.Image("data", size=8), "label": "label", "data": "data", "path": "path"}
    batches = [next(iter(sl.load(s, 4, fields=fields, workers=0))) for s in (corpus, files)]
    assert repr(batches[0]) == repr(batches[1])
    assert list(batches[0]["data"]) == [(photos / name).read_bytes() for name in PATHS]


def test_sound_gets_its_duration_and_each_file_is_read_once(tmp_path, stored, monkeypatch):
    write_sound(tmp_path / "clips" / "a.wav", 4000)
    write_sound(tmp_path / "clips" / "b.wav", 10_000)
    read, fetch = [], media.fetch
    monkeypatch.setattr(media, "fetch", lambda files, rows: read.extend(rows) or fetch(files, rows))
    assert main(["prep", str(tmp_path / "clips"), "--out", str(tmp_path / "out")]) == 0
    rows = stored(tmp_path / "out")
    assert (list(rows), rows["seconds"], read) == (["data", "path", "seconds"], [0.5, 1.25], [0, 1])


def test_globs_lists_urls_and_files_name_the_same_rows(photos, tmp_path, stored):
    store = fsspec.filesystem("memory")
    store.pipe({f"/{tmp_path.name}/{name}": (photos / name).read_bytes() for name in PATHS})
    forms = [
        f"{photos}/*",
        f"{photos}/**/*",
        [photos / n for n in PATHS],
        f"memory://{tmp_path.name}",
    ]
    for number, form in enumerate(forms):
        rows = stored(sl.prepare(form, tmp_path / f"out{number}"))
        assert (rows["path"], rows["label"]) == (PATHS, [0, 0, 1, 1])
    assert stored(sl.prepare(f"{photos}/*/*.jpg", tmp_path / "jpeg"))["path"] == PATHS[::2]
    assert list(sl.prepare(sl.Files(photos), tmp_path / "bare").fields) == ["data", "path"]


def test_like_numbers_the_classes_as_before(photos, tmp_path, stored):
    train = sl.prepare(photos, tmp_path / "train")
    assert stored(sl.prepare(f"{photos}/2*/*", tmp_path / "test", like=train))["label"] == [2, 2]


def test_shards_inside_the_folder_are_no_class(photos):
    first = sl.prepare(photos, photos / "0-shards")
    assert sl.prepare(photos, photos / "0-shards", overwrite=True).classes == first.classes


def test_a_transform_can_add_a_caption(photos, tmp_path, stored):
    def caption(record):
        return {"data": record["data"], "text": record["path"]} if record["label"] == "2" else None

    corpus = sl.prepare(photos, tmp_path / "out", transform=caption, tokenize="text:ids")
    assert (corpus.rows, list(corpus.fields), corpus.classes) == (2, ["data", "ids"], {})


def test_a_data_file_beside_images_is_refused(photos, tmp_path, stored):
    (photos / "labels.csv").write_text("name,label\na,1\n")
    with pytest.raises(sl.ConfigError, match=r"give '.*/\*\.csv'.*--input-format files"):
        sl.prepare(photos, tmp_path / "out")
    assert sl.prepare(photos / "*.csv", tmp_path / "table").rows == 1
    assert stored(sl.prepare(photos, tmp_path / "images", input_format="files"))["path"] == PATHS


def test_one_image_outside_the_folders_is_passed_over(photos, tmp_path, stored):
    (photos / "cover.jpg").write_bytes((photos / "2/c.jpg").read_bytes())
    (photos / "2/Thumbs.db").touch()
    rows = stored(sl.prepare(photos, tmp_path / "out"))
    assert (rows["path"], rows["label"]) == (PATHS, [1, 1, 2, 2])
    (photos / "2/e.heic").touch()
    with pytest.raises(sl.ConfigError, match=r"'2/e\.heic', whose format is not decoded"):
        sl.prepare(photos, tmp_path / "again")


def test_splits_of_images_keep_apart_and_keep_their_labels(photos, tmp_path, stored):
    train, val = tmp_path / "d/train", tmp_path / "d/val"
    shutil.copytree(photos, train)
    shutil.copytree(photos / "2", val / "2")
    with pytest.raises(sl.ConfigError, match="different splits"):
        sl.prepare(tmp_path / "d", tmp_path / "out")
    with pytest.raises(sl.ConfigError, match="other classes .* --like"):
        sl.prepare(val, tmp_path / "out")
    first = sl.prepare(train, tmp_path / "first")
    assert stored(sl.prepare(val, tmp_path / "like", like=first))["label"] == [2, 2]
    files = sl.Files(val, label="folder", classes=["x", "2"])
    assert stored(sl.prepare(files, tmp_path / "given"))["label"] == [1, 1]


def test_a_damaged_file_and_a_mix_of_kinds_are_errors_that_name_a_file(photos, tmp_path):
    (photos / "2" / "c.jpg").write_text("<html>")
    with pytest.raises(sl.DataError, match=r"2/c\.jpg: .*damaged header.*remove it"):
        sl.prepare(photos, tmp_path / "out")
    write_sound(photos / "2" / "e.wav", 1)
    with pytest.raises(sl.ConfigError, match=r"both images .*e\.wav"):
        sl.prepare(photos, tmp_path / "out")
    assert not (tmp_path / "out").exists()
