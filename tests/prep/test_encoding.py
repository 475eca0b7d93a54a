import json
import unicodedata

import pytest

from shardloader import prepare
from shardloader.errors import ConfigError, DataError
from shardloader.prep.encode import words

TRAIN = "text,label,zip\nThe cat sat.,pet,007\nthe the bank,money,12\n"


def vocabulary(corpus):
    return json.loads((corpus.folder / "vocab.json").read_text("utf-8"))["tokens"]


def test_words_are_lower_case_with_marks_apart(write, tmp_path, stored):
    decomposed = unicodedata.normalize("NFD", "CAFÉ")
    source = write("a.txt", f" Don't,\u00a0café {decomposed}! \n \n猫がいる x_1 हिन्दी\n")
    corpus = prepare(source, tmp_path / "out", tokenize="text:ids", keep_blank=True)
    tokens = vocabulary(corpus)
    assert [[tokens[i] for i in row] for row in stored(corpus)["ids"]] == [
        ["don", "'", "t", ",", "café", "café", "!"],
        [],
        ["猫", "が", "い", "る", "x_1", "हिन्दी"],
    ]
    assert tokens[:3] == ["<pad>", "<unk>", "café"]
    assert (corpus.fields, corpus.vocab_size) == ({"ids": "int32[*]"}, len(tokens))


def test_the_commonest_words_survive_a_flood_of_rare_ones(
    write, tmp_path, stored, small_chunks, monkeypatch
):
    monkeypatch.setattr(words, "_TRACKED", 20)
    source = write("a.txt", "".join(f"a a b rare{n}\n" for n in range(400)))
    corpus = prepare(source, tmp_path / "out", tokenize="text", vocab_size=4)
    assert vocabulary(corpus) == ["<pad>", "<unk>", "a", "b"]
    assert stored(corpus) == {"text": [[2, 2, 3, 1]] * 400}


def test_bytes_are_those_of_utf8_and_the_text_can_stay(rows_of):
    options = {
        "tokenize": {"text": "ids"},
        "tokenizer": "bytes",
        "keep_text": True,
        "max_length": 3,
    }
    assert rows_of("a.txt", "é\nabcd\n", **options) == {
        "text": ["é", "abcd"],
        "ids": [[195, 169], [97, 98, 99]],
    }


def test_classes_are_sorted_and_saved(write, tmp_path, stored):
    rows = [{"a": " dog", "n": 10, "tags": ["O", "B"]}, {"a": "cat", "n": 9, "tags": []}]
    corpus = prepare(
        write("a.json", json.dumps(rows)), tmp_path / "out", classes=["a", "n", "tags"]
    )
    assert stored(corpus) == {"a": [1, 0], "n": [1, 0], "tags": [[1, 0], []]}
    assert corpus.fields == {"a": "int64", "n": "int64", "tags": "int64[*]"}
    saved = json.loads((corpus.folder / "classes.json").read_text())
    assert saved["classes"] == {"a": ["cat", "dog"], "n": ["9", "10"], "tags": ["B", "O"]}


def test_a_blank_class_is_an_error_unless_filled(rows_of):
    with pytest.raises(DataError, match="line 3: field 'c': the value is missing"):
        rows_of("a.csv", "t,c\na,x\nb, \n", classes="c")
    assert rows_of("a.csv", "t,c\na,x\nb, \n", classes="c", fill={"c": "none"})["c"] == [1, 0]


@pytest.fixture
def train(write, tmp_path):
    options = {"tokenize": "text:ids", "classes": "label", "max_length": 3}
    return prepare(write("train.csv", TRAIN), tmp_path / "train", split={"all": 1}, **options)


@pytest.mark.parametrize("inside", ["", "all"])
def test_like_gives_a_test_set_the_same_ids_labels_and_types(train, rows_of, inside):
    cat, the = (vocabulary(train).index(word) for word in ("cat", "the"))
    found = rows_of(
        "test.csv", "Zip,LABEL,Text\n5,Pet,cat dog the end\n", like=train.folder / inside
    )
    assert found == {"ids": [[cat, 1, the]], "label": [1], "zip": ["5"]}


def test_like_takes_a_test_set_without_labels(train, rows_of):
    assert list(rows_of("test.txt", "cat\n", like=train)) == ["ids"]


def test_like_refuses_a_new_class_and_another_tokenizer(train, rows_of):
    with pytest.raises(DataError, match="line 3: field 'label': 'fish' is not among"):
        rows_of("test.csv", "text,label\na,pet\nb,fish\nc,bird\n", like=train)
    with pytest.raises(ConfigError, match="leave out --tokenizer"):
        rows_of("test.csv", TRAIN, like=train, tokenizer="bytes")


@pytest.mark.parametrize("name", ["prep.json", "vocab.json", "classes.json"])
def test_saved_files_that_are_newer_or_damaged_are_refused(train, rows_of, name):
    path = train.folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 9}))
    with pytest.raises(DataError, match="format version 9.*upgrade"):
        rows_of("test.csv", TRAIN, like=train)
    path.write_text("{")
    with pytest.raises(DataError, match="damaged"):
        rows_of("test.csv", TRAIN, like=train)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenize": "text:label"}, "two fields would be named 'label'"),
        ({"tokenize": "text", "classes": "Text"}, "choose one"),
        ({"tokenize": "text:"}, "FIELD:OUT"),
        ({"tokenizer": "bytes"}, "say which field"),
        ({"tokenize": "text", "tokenizer": "missing.json"}, "no file missing.json"),
        ({"tokenize": "text", "max_length": 0}, "1 or more"),
        ({"max_length": 5}, "there are none"),
        ({"types": {"zip": "date"}}, "use text, bool"),
        ({"split": {"a": 0.5, "b": 0.4}}, "add up to 0.9"),
        ({"split": {"../a": 1}}, "names a folder"),
        ({"split": {"a": 0.99, "b": 0.01}}, "'b' would get none of the 2 rows"),
        ({"shard_size": "big"}, "number of rows"),
        ({"shard_size": 0}, "number of rows"),
        ({"format": "csv"}, "'npz', 'parquet'"),
        ({"encoding": "klingon"}, "unknown"),
        ({"workers": 0}, "1 or more"),
        ({"like": "nowhere"}, "no prep.json"),
    ],
)
def test_settings_that_cannot_work_say_why(write, tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        prepare(write("a.csv", TRAIN), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "closing"),
    [
        ("google-bert/bert-base-uncased", 1),
        ("openai-community/gpt2", 0),
        ("sentence-transformers/all-MiniLM-L6-v2", 1),  # its file asks for padding to 128
    ],
)
def test_a_hub_tokenizer_gives_its_own_ids(write, tmp_path, stored, rows_of, name, closing):
    import tokenizers

    lines = ["Hello, wörld!", "A long line. " * 80]
    settings = json.loads(tokenizers.Tokenizer.from_pretrained(name).to_str())
    file = write("tokenizer.json", json.dumps(settings | {"padding": None, "truncation": None}))
    own = tokenizers.Tokenizer.from_file(str(file))
    own = own.compile() if hasattr(own, "compile") else own
    short, long = (own.encode(line).ids for line in lines)

    corpus = prepare(
        write("a.txt", "\n".join(lines)), tmp_path / "out", tokenize="text", tokenizer=name
    )
    assert stored(corpus) == {"text": [short, long]}
    assert rows_of("b.txt", lines[0], like=corpus) == {"text": [short]}
    cut = rows_of("b.txt", "\n".join(lines), tokenize="text", tokenizer=file, max_length=16)
    assert cut == {"text": [short, long[: 16 - closing] + long[len(long) - closing :]]}


def test_saved_files_of_version_1_still_open(write, tmp_path, rows_of):
    write(
        "prep.json",
        """{"format": "shardloader-prep", "version": 1, "splits": [],
        "files": ["vocab.json", "classes.json"],
        "encoding": {"tokenize": {"t": "ids"}, "tokenizer": "words", "vocab_size": null,
          "keep_text": false, "classes": ["c"], "max_length": 2,
          "types": {"t": "text", "n": "int64"}, "fill": {"n": "-1"}}}""",
    )
    head = '{"format": "shardloader-%s", "version": 1, '
    write("vocab.json", head % "vocab" + '"tokens": ["<pad>", "<unk>", "hi"]}')
    write("classes.json", head % "classes" + '"classes": {"c": ["x", "y"]}}')
    found = rows_of("a.csv", "t,c,n\nHi there you,y,NA\n", like=tmp_path)
    assert found == {"ids": [[2, 1]], "c": [1], "n": [-1]}


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({"tokenize": "q"}, 1),
        ({"tokenize": "q", "eos": 0}, 2),
        ({"prompt": "q", "completion": "a"}, 2),
        ({"prompt": "q"}, 3),
        ({"prompt": "q", "completion": "a,b"}, 3),
    ],
)
def test_the_settings_are_saved_in_the_first_version_that_holds_them(
    write, tmp_path, options, version
):
    source = write("a.csv", "q,a,b\nx,y,z\n")
    corpus = prepare(source, tmp_path / "out", **options)
    record = json.loads((corpus.folder / "prep.json").read_text())
    assert record["version"] == version
    assert ("eos" in record["encoding"]) == ("eos" in options or version == 3)
    assert prepare(source, tmp_path / "again", like=corpus).fields == corpus.fields
