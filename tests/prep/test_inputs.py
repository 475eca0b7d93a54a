import shutil

import pytest

from shardloader import prepare
from shardloader.errors import ConfigError, DataError
from shardloader.formats.storage.listing import INCOMPLETE

LINES = ["a", "b", "c", "d"]


@pytest.fixture
def corpus(tmp_path, write):
    lines = write("a.txt", "\n".join(LINES))
    options = {"tokenize": "text:ids", "keep_text": True, "split": {"train": 0.5, "val": 0.5}}
    return prepare(lines, tmp_path / "corpus", **options).folder


@pytest.mark.parametrize("pattern", ["{*}", "*/{*}", "**/{*}", "*/{*.npz}"])
def test_a_glob_over_a_corpus_takes_its_shards_only(tmp_path, corpus, stored, pattern):
    assert sorted(stored(prepare(corpus / pattern, tmp_path / "out"))["text"]) == LINES
    (corpus / "val" / INCOMPLETE).touch()
    with pytest.raises(DataError, match="still being written"):
        prepare(corpus / pattern, tmp_path / "again")


def test_a_folder_of_splits_is_an_error_that_names_them(tmp_path, corpus):
    with pytest.raises(ConfigError, match="'train', 'val'"):
        prepare(corpus, tmp_path / "out")


@pytest.mark.parametrize(("inside", "rows"), [("val", 2), ("val/", 2), ("*/{*}", 4)])
def test_a_url_may_be_a_folder_or_a_glob(tmp_path, corpus, monkeypatch, inside, rows):
    monkeypatch.setenv("SHARDLOADER_CACHE", str(tmp_path / "cache"))
    archive = shutil.make_archive(str(corpus), "zip", corpus)
    assert prepare(f"zip://{inside}::file://{archive}", tmp_path / "out").rows == rows


def test_a_folder_says_which_files_it_passes_over(tmp_path, write, stored, caplog):
    (tmp_path / "in").mkdir()
    for name in ("a.txt", "paper.pdf", "README.md"):
        write(f"in/{name}", name)
    write("in/manifest.json", '{"made by": "another program"}')
    assert stored(prepare(tmp_path / "in", tmp_path / "out")) == {"text": ["a.txt"]}
    assert "passing over 'paper.pdf', of no known format" in caplog.text


@pytest.mark.parametrize("scheme", ["", "file://", "zip://"])
@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        ("**/*.txt", ["a2/a/x", "a10/x", "x"]),
        ("**/a*/**/*.txt", ["a2/a/x", "a10/x"]),
        ("*/a/*", ["a2/a/x"]),
        (".*/*", [".old/x"]),
    ],
)
def test_a_glob_gives_each_file_once_in_natural_order(tmp_path, stored, scheme, pattern, texts):
    root = tmp_path / "in [1]"
    for name in ("x", "a10/x", "a2/a/x", "a2/.x", ".old/x"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.txt").write_text(name)
    source = f"{scheme}{root}/{pattern}"
    if scheme == "zip://":
        source = f"zip://{pattern}::file://{shutil.make_archive(tmp_path / 'in', 'zip', root)}"
    assert stored(prepare(source, tmp_path / "out")) == {"text": texts}
