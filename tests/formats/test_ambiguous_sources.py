"""A folder or glob with several readings is refused, and the sources that it offers work."""

import ast
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.formats.storage import file_systems
from shardloader.formats.storage.listing import list_shards


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names, folder="d"):
    """Files with one row each, which is the file's number."""
    for number, name in enumerate(names.split()):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, [number])
        elif path.suffix in (".csv", ".1", ".txt"):
            path.write_text(f"data\n{number}\n" if path.suffix == ".csv" else f"{number}\n")
        else:
            pq.write_table(pa.table({"data": [number]}), path)


def offers(function, source, cause):
    with pytest.raises(sl.ConfigError, match=re.escape(cause)) as refusal:
        function(source)
    codes = re.findall(r"give ('[^']*'|\['.*?'\]|\{'.*?'\})(?=[;.]|$)", str(refusal.value))
    return list(map(ast.literal_eval, codes))


AMBIGUOUS = [
    # The files, the source, the cause, and the rows of each source that is offered.
    ("test-0.pq train-0.pq train-1.pq", "d", "splits", [[1, 2], [0], [0, 1, 2]]),
    ("a-test.pq a-train.pq b-train.pq", "d/*", "splits", [[1, 2], [0], [0, 1, 2]]),
    ("TestSet.pq TrainSet.pq extra.pq", "d", "splits", [[1], [0], [0, 1, 2]]),
    ("train/a.pq validation/b.pq", "d/**/*.pq", "splits", [[0], [1], [0, 1]]),
    ("a/dev/0.pq a/train/0.pq b/train/0.pq", "d/*/*", "splits", [[1, 2], [0], [0, 1, 2]]),
    ("split=test/0.pq split=train/0.pq", "d", "sl.Select", [[1], [0], [0, 1]]),
    ("a-0-of-3.pq a-2-of-3.pq", "d/*.pq", "lacks 'a-1-of-3.pq'", [[0, 1]]),
    ("a-0-of-1.pq a-0-of-2.pq a-1-of-2.pq", "d", "exports", [[0], [1, 2], [0, 1, 2]]),
    (f"a-0-of-1-{'a' * 16}.pq a-0-of-1-{'b' * 16}.pq", "d", "exports", [[0, 1]]),
    ("0.npy 0.pq 1.npy 1.pq", "d", "exports", [[0, 2], [1, 3], [0, 1, 2, 3]]),
    ("a.pq more/deep/b.pq", "d", "pass over 'more/'", [[1], [0, 1], [0], [0]]),
    ("a.pq b.pq/part-0.pq", "d/*.pq", "pass over 'b.pq/'", [[1], [0, 1], [0], [0]]),
    ("k=1/a.pq old/b.pq", "d", "pass over 'old/'", [[1], [0, 1], [0]]),
    ("a.pq b.parquet.gzip", "d/*", "'b.parquet.gzip'", [[1], [0, 1], [0], [0]]),
    ("part-0.pq part-1", "d", "pass over 'part-1'", [[1], [0, 1], [0], [0]]),
    ("a.pq .hoodie/x", "d", "Hudi", [[0]]),
    ("k=1/a.pq .hoodie/x", "d/k=1", "Hudi", [[0]]),
    ("data/a.pq metadata/v1.metadata.json", "d/data", "Iceberg", [[0]]),
    ("data/a.pq metadata/v1.metadata.json", "d", "Iceberg", []),
    ("data/0.lance _versions/1.manifest", "d", "Lance", []),
]


@pytest.mark.parametrize(("names", "source", "cause", "rows"), AMBIGUOUS)
def test_each_reading_has_a_source(loaded, names, source, cause, rows):
    make(names)
    found = offers(loaded, source, cause)
    assert [loaded(each, fields=["data"])["data"] for each in found] == rows
    assert offers(loaded, [source], cause) == found


@pytest.mark.parametrize(
    ("names", "source", "rows"),
    [
        ("test-0.pq train-0.pq", "d/train-*", [1]),
        ("test-0.pq train-0.pq", ["d/train-0.pq", "d/test*"], [1, 0]),
        ("test/0.pq train/0.pq", "d/{train,test}", [1, 0]),
        ("interval.pq latest.pq train.pq", "d", [0, 1, 2]),
        ("bus.npy test_tube.npy train.npy", "d", [0, 1, 2]),
        ("cat.npy dog.npy mask.npy", "d", [0, 1, 2]),
        ("a-0-of-3.pq a-1-of-3.pq", "d/a-[01]-*", [0, 1]),
        ("a-0-of-3.pq a-2-of-3.pq", "d/a-{0..2..2}-of-3.pq", [0, 1]),
        ("a-1-of-2.pq a-2-of-2.pq b-0-of-1.pq", "d", [0, 1, 2]),
        ("s0.pq s0.csv s1.jpg s0.pq.md5 s0.pq.bak README.md plots/loss.png", "d", [0]),
        ("a.pq _temporary/0/b.pq @eaDir/a.pq/c.pq Thumbs.db _SUCCESS", "d/*", [0]),
        ("a1.pq b.pq c.pq", "d/{{c,b},a{1..1}}.pq", [2, 1, 0]),
        ("{a}/x1.pq {a}/x2.pq", "d/{a}/x{2,1}.pq", [1, 0]),
    ],
)
def test_ordinary_sources_load_without_a_word(loaded, caplog, names, source, rows):
    make(names)
    assert loaded(source)["data"] == rows
    assert not caplog.messages


def test_a_folder_with_a_comma_can_be_taken_as_it_is(loaded):
    make("test.pq train.pq", "a,b")
    assert loaded(offers(loaded, "a,b", "splits")[-1])["data"] == [0, 1]


def test_a_server_gets_the_same_offers(web, loaded):
    make("test-0.pq train-0.pq train-1.pq", "www/d")
    found = offers(loaded, f"{web.url}/d/", "splits")
    assert [loaded(each)["data"] for each in found] == [[1, 2], [0], [0, 1, 2]]
    assert sl.prepare(found[0], "out").rows == 2


def test_tars_beside_other_shards_are_not_passed_over():
    make("0.pq 0.tar 1.pq 1.tar")
    tars, _, tables, _ = offers(list_shards, "d", "pass over '0.tar', '1.tar'")
    assert (tars, tables) == (os.path.abspath("d/*.tar"), os.path.abspath("d/*.pq"))


def test_a_partition_that_may_not_be_read_is_refused(loaded, monkeypatch):
    def entries(self, folder, entries=file_systems.LocalFileSystem.entries):
        if folder.endswith(("k=2", "lost+found")):  # The owner, or root, can read any folder.
            raise PermissionError(folder)
        return entries(self, folder)

    make("k=1/a.pq k=2/a.pq lost+found/a.pq")
    monkeypatch.setattr(file_systems.LocalFileSystem, "entries", entries)
    (as_is,) = offers(loaded, "d/*/*.pq", "k=2 may not be read")
    assert loaded(as_is) == {"data": [0]}


def test_select_chooses_among_splits_that_are_partitions(loaded):
    make("split=test/0.pq split=train/0.pq")
    assert loaded(sl.Select("d", lambda c: c["split"] == "train"))["data"] == [1]


@pytest.mark.parametrize(
    ("names", "source", "paired"),
    [
        ("X_0.npy X_1.npy y_0.npy y_1.npy", "d", {"x": [0, 1], "y": [2, 3]}),
        ("input_ids.npy attention_mask.npy", "d", {"input_ids": [0], "attention_mask": [1]}),
        ("scans/a.npy labels/a.npy", "d/*/*.npy", {"scans": [0], "labels": [1]}),
    ],
)
def test_arrays_that_are_fields_are_to_be_paired(loaded, names, source, paired):
    make(names)
    assert loaded(offers(loaded, source, "fields of the same rows")[0]) == paired


def test_arrays_of_unequal_length_are_no_fields(loaded):
    make("x.npy")
    np.save("d/y.npy", [1, 2])
    assert loaded("d") == {"data": [0, 1, 2]}


@pytest.mark.parametrize(
    ("x", "y", "odd"),
    [
        ("x_0 x_1 x_3", "y_0 y_1 y_2", "x_3"),
        ("x/ant x/bee x/cat", "y/ant_seg y/bee_seg y/dog_seg", "cat"),
        ("x224_8 x224_9 x224_10", "y_008_v2 y_009_v2 y_010_v2", None),
        ("x/a/img_1 x/b/img_1", "y/a/seg_1 y/b/seg_1", None),
        ("xa xb", "ya yb", None),
        ("x_224", "y_1", None),
    ],
)
def test_paired_files_must_match(loaded, x, y, odd):
    lists = {"x": [f"{n}.npy" for n in x.split()], "y": [f"{n}.npy" for n in y.split()]}
    for names in lists.values():
        make(" ".join(names), ".")
    source = {name: f"{name}/**/*.npy" if "/" in x else f"{name}*" for name in lists}
    if odd:
        with pytest.raises(sl.ConfigError, match="would be paired"):
            sl.prepare(source, "out")
        (source,) = offers(loaded, source, f"{odd}.npy: it would be paired")
    rows = list(range(len(lists["x"])))
    assert loaded(source) == loaded(lists) == {"x": rows, "y": rows}


def test_a_position_outlasts_the_refusal_of_its_folder():
    make("train/0.pq train/1.pq train/2.pq val/0.pq")
    os.rename("d/val", "d/more")
    with sl.load("d/*", 1, shuffle=True, workers=0) as loader:
        pickled, rows = pickle.dumps(loader), [batch["data"].item() for batch in loader]
    make("a.pq", "d/test")
    with pickle.loads(pickled) as loader:
        assert [batch["data"].item() for batch in loader] == rows


def test_braces_leave_the_names_that_a_state_records():
    make("k=1/a.pq k=1/b.pq")
    state = sl.load("d", 1, workers=0).state_dict()
    make("old/a.pq")
    with sl.load(offers(list_shards, "d", "pass over")[-1], 1, workers=0) as loader:
        loader.load_state_dict(state)
        assert [batch["k"].item() for batch in loader] == [1, 1]


def test_tokens_and_index_refuse_splits_too(capsys):
    make("train.npy val.npy")
    with pytest.raises(sl.ConfigError, match="splits"):
        sl.load(sl.Tokens("d", 1), 1)
    assert main(["index", "d"]) and "splits" in capsys.readouterr().err
    assert not main(["index", "{d}"]) and not main(["verify", "d"])
    with pytest.raises(sl.ConfigError, match="splits"):
        sl.load("d", 1)


def test_index_does_not_forget_a_missing_shard(capsys):
    make("0.npy 1.npy")
    assert not main(["index", "d"])
    os.remove("d/1.npy")
    assert main(["index", "d"]) and "it lacks '1.npy'" in capsys.readouterr().err
    os.remove("d/manifest.json")
    assert not main(["index", "d"])


@pytest.mark.parametrize(
    ("names", "source", "cause", "rows"),
    [
        ("test.csv train.csv", "d", "splits", [[1], [0], [0, 1]]),
        ("a-0-of-2.csv", "d/*.csv", "lacks 'a-1-of-2.csv'", [[0]]),
        ("a.csv more/b.csv", "d", "pass over 'more/'", [[1], [0, 1], [0], [0]]),
        ("a.pq .hoodie/x", "d", "Hudi", [[0]]),
    ],
)
def test_prepare_refuses_the_same(loaded, names, source, cause, rows):
    make(names)
    found = offers(lambda inputs: sl.prepare(inputs, "out"), source, cause)
    assert [loaded(sl.prepare(own, f"out{n}"))["data"] for n, own in enumerate(found)] == rows


def test_prepare_passes_over_only_what_is_no_data(loaded):
    make("_a.txt license_plates.txt LICENSE.txt readme.txt plot.png Thumbs.db")
    assert loaded(sl.prepare("d", "d/out")) == {"text": ["0", "1"]}
    assert loaded(sl.prepare("d/*.txt", "again")) == loaded(sl.prepare("d", "third"))
    make("_a.txt.1 wiki_07")
    assert offers(lambda inputs: sl.prepare(inputs, "out"), "d", "'_a.txt.1', 'wiki_07'")


def test_prepare_keeps_the_partitions_of_a_table(loaded):
    make("k=1/lang=de/a.pq k=2/lang=en/a.pq")
    assert loaded(sl.prepare("d", "out")) == loaded("d")


def paths_and_labels(source, **options):
    files = sl.Files(source, label="folder", **options)
    with sl.load(files, 99, fields=["path", "label"], workers=0) as loader:
        (batch,) = loader
    return dict(zip(batch["path"], batch["label"].tolist(), strict=True))


@pytest.mark.parametrize(
    ("names", "source", "train"),
    [
        ("seg_test/cat/1 seg_train/cat/2", "d", {"cat/2": 0}),
        ("train/cat/1.jpg train/dog/1.png val/cat/2.jpg", "d/*/*/*.{jpg,png}", None),
        ("bed/test/1 bed/train/2 cup/train/3", "d", {"bed/train/2": 0, "cup/train/3": 1}),
    ],
)
def test_files_of_several_splits_are_refused(names, source, train):
    make(names)
    first, *_, everything = offers(paths_and_labels, source, "splits")
    assert paths_and_labels(first) == (train or {"cat/1.jpg": 0, "dog/1.png": 1})
    assert list(paths_and_labels(everything)) == names.split()


def test_junk_is_neither_a_class_nor_a_row(caplog):
    make("@eaDir/1 README.md bus/1 bus/Thumbs.db bus/@eaDir/1/x train/1 train/desktop.ini")
    for source in ("d", "d/*", "d/*/*"):
        assert paths_and_labels(source) == {"bus/1": 0, "train/1": 1}
    assert not main(["index", "d", "--files"]) and not main(["verify", "d"])
    assert paths_and_labels("d") == {"bus/1": 0, "train/1": 1}
    assert paths_and_labels("{d}")["bus/Thumbs.db"] == 1
    assert not caplog.messages


def test_many_files_with_no_label_are_refused():
    make("1.jpg 2.jpg cat/3.jpg")
    found = offers(paths_and_labels, "d", "are in no folder")
    assert list(map(paths_and_labels, found)) == [{"cat/3.jpg": 0}] * 2


def test_a_list_of_files_that_lacks_a_class_needs_the_classes():
    make("cat/1 dog/1 fox/1", "d/train")
    make("cat/1 fox/1", "d/val")
    for folder in ("d/train", "d/val"):
        files = [f"{folder}/cat/1", f"{folder}/fox/1"]
        with pytest.raises(sl.ConfigError, match="'fox' here and 'dog' there; pass classes="):
            paths_and_labels(files)
        assert paths_and_labels(files, classes=["cat", "fox"]) == {"cat/1": 0, "fox/1": 1}
    assert paths_and_labels(["d/train/cat/1", "d/train/dog/1"]) == {"cat/1": 0, "dog/1": 1}
    make("boxes/1.xml cat/1.jpg dog/1.jpg", "e")
    assert paths_and_labels(["e/cat/1.jpg", "e/dog/1.jpg"]) == {"cat/1.jpg": 0, "dog/1.jpg": 1}


@pytest.mark.parametrize("inside", ["", "/images"])
def test_a_split_that_lacks_a_class_needs_the_classes(inside):
    make("cat/1 dog/1 fox/1", f"d/train{inside}")
    make("cat/1 fox/1", f"d/val{inside}")
    make("cat/1 dog/1", f"d/test{inside}")
    train, val = sl.Files(f"d/train{inside}", label="folder"), f"d/val{inside}"
    with pytest.raises(sl.ConfigError, match="'fox' here and 'dog' there; pass classes="):
        paths_and_labels(val)
    assert paths_and_labels(val, classes=train.classes) == {"cat/1": 0, "fox/1": 2}
    assert paths_and_labels("d/val/{images}" if inside else "d/{val}") == {"cat/1": 0, "fox/1": 1}
    assert paths_and_labels(f"d/test{inside}") == {"cat/1": 0, "dog/1": 1}
    with pytest.raises(sl.ConfigError, match="'fox' are not among the classes"):
        paths_and_labels(val, classes=["cat"])
    copy = pickle.loads(pickle.dumps(sl.Files(val, label="folder", classes=["fox", "cat"])))
    assert copy.classes == ["fox", "cat"]


@pytest.mark.parametrize(
    "options",
    [
        {"label": np.array([4, 7])},
        {"classes": ["a"]},
        *({"label": "folder", "classes": own} for own in ("ab", [], ["a", "a"], [1], {"a"})),
    ],
)
def test_bad_labels_and_classes_are_refused(options):
    with pytest.raises(sl.ConfigError, match="label|classes"):
        sl.Files("d", **options)
