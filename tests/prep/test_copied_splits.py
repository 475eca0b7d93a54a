"""A split's folder is a whole corpus, wherever it is copied."""

import shutil

import pytest

import shardloader as sl

HALVES = {"train": 0.5, "val": 0.5}


@pytest.mark.extras
def test_a_copied_split_is_padded_with_the_tokenizers_pad_id(write, tmp_path):
    import tokenizers

    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "<pad>": 1, "a": 2}, "<s>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.save(str(tmp_path / "tokenizer.json"))
    source = write("a.txt", "a\na a\na a a\na a a a\n")
    sl.prepare(source, tmp_path / "all", tokenize="text", tokenizer=tmp_path, split=HALVES)
    (batch,) = sl.load(shutil.copytree(tmp_path / "all/val", tmp_path / "copy"), 2, workers=0)
    assert set(batch["text"].flat) == {1, 2}


def test_a_copied_split_keeps_its_classes_and_is_no_series(write, tmp_path, rows_of):
    source = write("a.csv", "n,c\n1,cat\n2,dog\n3,emu\n4,fox\n")
    sl.prepare(source, tmp_path / "all", classes="c", split=HALVES)
    copy = shutil.copytree(tmp_path / "all/val", tmp_path / "copy")
    assert rows_of("b.csv", "n,c\n5,fox\n", like=copy)["c"] == [3]
    with pytest.raises(sl.ConfigError, match="split at random"):
        sl.load(sl.Sliding(copy, 2), 1)

    sl.prepare(source, tmp_path / "all", overwrite=True)
    assert not (tmp_path / "all/val").exists()
