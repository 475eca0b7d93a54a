"""A number means one thing in a loader: labels, token ids, padding, and the rows of tables."""

import json
import pickle

import numpy as np
import pytest

import shardloader as sl


def batch_of(source, **options):
    with sl.load(source, 99, workers=0, **options) as loader:
        (batch,) = loader
    return {
        key: value.tolist() if hasattr(value, "dtype") else value for key, value in batch.items()
    }


@pytest.fixture
def prepare(tmp_path):
    def prepare(name, *rows, **options):
        records = [{"text": text, "label": text.split()[0]} for text in rows]
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        if "like" not in options:
            options = {"tokenize": "text:ids", "classes": "label", **options}
        return sl.prepare(path, tmp_path / name, progress=False, **options)

    return prepare


@pytest.fixture
def tokenizer(tmp_path):
    def tokenizer(name, *tokens, pad=None):
        import tokenizers

        vocabulary = {token: number for number, token in enumerate(tokens)}
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=tokens[0]))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        made.add_special_tokens([token for token in tokens if token[0] == "<"])
        (folder := tmp_path / name).mkdir()
        made.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": pad}))
        return folder

    return tokenizer


@pytest.mark.parametrize("join", [list, lambda both: sl.Mix([(one, 1) for one in both])])
def test_corpora_are_joined_only_if_their_numbers_agree(prepare, join):
    first, second = prepare("a", "cat", "dog"), prepare("b", "dog", "dog")
    for field, kind in [("label", "classes"), ("ids", "vocabularies")]:
        with pytest.raises(sl.ConfigError, match=f"other {kind}.*'cat'.*'dog'.*--like"):
            batch_of(join([first, second]), fields=[field], on_error="skip")
    as_stored = batch_of(join([first, second]), fields={"label": sl.Field(classes=False)})
    assert sorted(as_stored["label"]) == [0, 0, 0, 1]
    alike = batch_of(join([first, prepare("c", "dog", "dog", like=first)]))
    assert sorted(zip(alike["label"], alike["ids"], strict=True)) == [(0, [2]), *[(1, [3])] * 3]


def test_a_corpus_may_have_more_classes_than_another_and_splits_are_checked(prepare):
    split = prepare("a", "cat", "dog", "cat", "dog", split={"x": 0.5, "y": 0.5}).folder
    assert len(batch_of([split / "x", split / "y", prepare("b", "cat")])["label"]) == 5
    with pytest.raises(sl.ConfigError, match="other vocabularies"):
        batch_of([split / "x", prepare("c", "cat", tokenizer="bytes")])


def test_folders_of_files_are_mixed_only_with_one_list_of_classes(tmp_path):
    for name in ("a/ant", "a/bee", "b/bee"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.txt").write_text(name)

    def mix(**options):
        pairs = [("a", 2), ("b", 1)]
        return sl.Mix([(sl.Files(tmp_path / n, label="folder", **options), w) for n, w in pairs])

    with pytest.raises(sl.ConfigError, match=r"'ant'.*'bee'.*sl.Files\(classes="):
        batch_of(mix())
    assert sorted(batch_of(mix(classes=["ant", "bee"]))["label"]) == [0, 1, 1]


@pytest.mark.extras
def test_hugging_face_labels_must_agree_in_memory_and_in_files(tmp_path):
    import datasets

    from shardloader.cli import main

    def labelled(*names):
        features = datasets.Features({"label": datasets.ClassLabel(names=list(names))})
        return datasets.Dataset.from_dict({"label": ["pos"]}, features)

    first, second = labelled("neg", "pos"), labelled("pos", "neg")
    first.to_parquet(tmp_path / "a/0.parquet")
    second.to_parquet(tmp_path / "b/0.parquet")
    main(["index", str(tmp_path / "b")])
    for source in (sl.Mix([(first, 1), (second, 1)]), [tmp_path / "a", tmp_path / "b"]):
        with pytest.raises(sl.ConfigError, match="'neg'.*'pos'.*align_labels_with_mapping"):
            batch_of(source)
    aligned = second.align_labels_with_mapping({"neg": 0, "pos": 1}, "label")
    assert batch_of(sl.Mix([(first, 1), (aligned, 1)]))["label"] == [1, 1]


@pytest.mark.extras
def test_tokens_are_padded_with_the_tokenizers_pad_id(prepare, tokenizer):
    folder = tokenizer("t", "<s>", "<end>", "a", pad="<end>")
    corpus = prepare("a", "a a", "a", tokenizer=folder)
    assert batch_of(corpus)["ids"] == [[2, 2], [2, 1]]
    assert batch_of(corpus, fields={"x": "ids"}, transform=dict)["x"] == [[2, 2], [2, 1]]
    assert batch_of(corpus, batch_transform=sl.CausalLM())["input_ids"] == [[2, 2], [2, 1]]
    assert batch_of(corpus, fields={"ids": sl.Field(pad=0)})["ids"] == [[2, 2], [2, 0]]
    assert batch_of({"ids": corpus.folder})["ids"] == [[2, 2], [2, 1]]
    (folder / "tokenizer_config.json").unlink()
    assert batch_of(prepare("b", "a a", "a", like=corpus))["ids"] == [[2, 2], [2, 1]]


@pytest.mark.extras
def test_tokenizers_must_agree_on_their_ids_and_their_padding(prepare, tokenizer):
    def corpus(name, *tokens, pad="<p>"):
        return prepare(name, "a", tokenizer=tokenizer(f"for {name}", *tokens, pad=pad))

    first = corpus("a", "<s>", "<p>", "a")
    assert batch_of([first, corpus("b", "<s>", "<p>", "a", "more")])["ids"] == [[2], [2]]
    with pytest.raises(sl.ConfigError, match="2 means 'a' in .* and 'b' in"):
        batch_of([first, corpus("c", "<s>", "<p>", "b", "a")])
    both = [first, corpus("d", "<s>", "<p>", "a", pad="<s>")]
    with pytest.raises(sl.ConfigError, match="pad="):
        batch_of(both)
    assert batch_of(both, fields={"ids": sl.Field(pad=1)})["ids"] == [[2], [2]]


@pytest.mark.extras
def test_a_corpus_and_a_pickle_from_before_pad_ids_were_recorded(prepare, tokenizer):
    corpus = prepare("a", "a a", "a", tokenizer=tokenizer("t", "<s>", "<pad>", "a"))
    record = json.loads((path := corpus.folder / "prep.json").read_text())
    assert record.pop("pad") == 1 and record.pop("tokenizer_digest")
    path.write_text(json.dumps(record))
    assert batch_of(corpus)["ids"] == [[2, 2], [2, 1]]

    state = sl.load(corpus, 2, fields={"ids": sl.Field(pad=0)}, workers=0).__getstate__()
    state["record"] = pickle.dumps(pickle.loads(state["record"]) | {"version": 2})
    old = sl.DatasetLoader.__new__(sl.DatasetLoader)
    old.__setstate__(pickle.loads(pickle.dumps(state)))
    assert next(iter(old))["ids"].tolist() == [[2, 2], [2, 1]]


@pytest.mark.extras
def test_the_dtype_of_a_hugging_face_format_is_applied_to_its_columns():
    import datasets
    import torch

    data = datasets.Dataset.from_dict({"x": [[0.1]], "n": [3], "other": [0.1], "text": ["a"]})
    for kind, dtype in [("numpy", np.float16), ("torch", torch.float16)]:
        shown = data.with_format(kind, ["x", "n", "text"], output_all_columns=True, dtype=dtype)
        (batch,) = sl.load(shown, 1, workers=0)
        assert [batch[name].dtype for name in ("x", "n", "other")] == ["f2", "f2", "f8"]
        assert batch["x"].tolist() == [shown[0]["x"].tolist()] and batch["text"] == ["a"]


@pytest.mark.extras
def test_series_are_not_paired_against_their_index():
    import pandas as pd

    x = pd.Series([1, 2], name="x")
    y = (10 * x).rename("y").sort_values(ascending=False)
    with pytest.raises(sl.ConfigError, match="index of 'x' differs from that of 'y'"):
        batch_of({"x": x, "y": y})
    assert batch_of(pd.concat([x, y], axis=1)) == {"x": [1, 2], "y": [10, 20]}
    for by_position in (y.to_numpy(), y.set_axis([7, 8])):
        assert batch_of({"x": x, "y": by_position}) == {"x": [1, 2], "y": [20, 10]}


@pytest.mark.extras
def test_pandas_and_polars_columns_whose_types_numpy_or_arrow_lacks():
    import pandas as pd
    import polars as pl

    columns = [
        pd.Series(["a", "b"]).array,
        pd.Index(["a", "b"]),
        pd.array([3, 2**62 + 1], "Int64"),
        pd.Categorical([3, 4]),
        pl.Series([{"a": 1}, {2}], dtype=pl.Object),
        pl.Series([1, 2], dtype=pl.Int128),
        pl.Series([1, 2**100], dtype=pl.Int128),
    ]
    for values in columns:
        assert batch_of({"n": [1, 2], "v": values})["v"] == list(values)
        if isinstance(values, pl.Series):
            assert batch_of(pl.DataFrame({"v": values, "n": [1, 2]}))["v"] == list(values)


def test_an_array_on_disk_needs_no_length_and_a_nested_dict_names_no_files():
    class Stored:
        shape, dtype = (3, 2), np.dtype(np.int64)

        def __getitem__(self, rows):
            return np.arange(6).reshape(3, 2)[rows]

        def __array__(self):
            return self[:]

    expected = [[0, 1], [2, 3], [4, 5]]
    assert batch_of(Stored()) == {"data": expected}
    assert batch_of({"demo": {"x": Stored()}}) == {"demo.x": expected}


@pytest.mark.parametrize("steps", [None, sl.Steps(1)])
def test_a_checkpoint_notices_any_change_of_small_data(steps):
    def loader(*lengths):
        ids = [[1] * length for length in (2, *lengths, *[2] * 997)]
        return sl.load({"ids": ids}, 10, steps=steps, workers=0)

    state = loader(1, 3).state_dict()
    loader(1, 3).load_state_dict(state)
    with pytest.raises(sl.CheckpointError, match="allow_changes"):
        loader(3, 1).load_state_dict(state)
    loader(3, 1).load_state_dict(state, allow_changes=True)
