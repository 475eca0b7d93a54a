"""--prompt and --completion, and --eos."""

import json

import pytest

from shardloader import ConfigError, DataError, prepare
from shardloader.cli import main

PAIRS = "id,Q,A\n1,ab,c\n2,,de\n3,fghij,klm\n"
BYTES = {"prompt": "q", "completion": "a", "tokenizer": "bytes"}


def test_only_the_completion_counts(rows_of):
    assert rows_of("a.csv", PAIRS, **BYTES) == {
        "ids": [list(b"abc"), list(b"de"), list(b"fghijklm")],
        "loss_mask": [[0, 0, 1], [1, 1], [0, 0, 0, 0, 0, 1, 1, 1]],
        "id": [1, 2, 3],
    }


def test_a_pair_of_completions_is_left_out_if_either_is_cut_off(write, tmp_path, stored):
    source = write("a.csv", "q,good,bad\nab,cd,cef\nab,c,\nabcd,e,f\n")
    flags = ["--prompt", "q", "--completion", "good,bad", "--tokenizer", "bytes", "--max-length=4"]
    assert main(["prep", str(source), "--out", str(tmp_path / "out"), *flags]) == 0
    assert stored(tmp_path / "out") == {
        "good_ids": [list(b"abcd")],
        "good_loss_mask": [[0, 0, 1, 1]],
        "bad_ids": [list(b"abce")],
        "bad_loss_mask": [[0, 0, 1, 1]],
    }


def test_without_a_prompt_what_the_completions_share_does_not_count(rows_of):
    rows = rows_of("a.csv", "a,b\nQ:no,Q:yes\n", completion=["a", "b"], tokenizer="bytes", eos=0)
    assert rows["a_loss_mask"] + rows["b_loss_mask"] == [[0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]]


def test_a_prompt_alone_is_never_cut_or_ended(write, tmp_path, stored):
    source = write("a.csv", PAIRS)
    train = prepare(source, tmp_path / "train", **BYTES, eos=True, max_length=4)
    asked = prepare(source, tmp_path / "asked", like=train, prompt="q", fields="id")
    assert stored(asked) == {"ids": [list(b"ab"), []], "id": [1, 2]}
    assert asked.unanswered == 1


def test_a_completion_that_is_json_is_still_text(rows_of):
    answer = '[{"name": "add", "role": "tool"}]'
    rows = rows_of("a.jsonl", json.dumps({"q": "x", "a": answer, "tools": "saw"}), **BYTES)
    assert (rows["ids"], rows["tools"]) == ([list(f"x{answer}".encode())], ["saw"])


def test_messages_are_never_tokenized_as_text(rows_of):
    asked = json.dumps({"q": [{"role": "user", "content": "x"}], "a": "y"})
    with pytest.raises(ConfigError, match="needs a tokenizer with a chat template"):
        rows_of("a.jsonl", asked, **BYTES)
    with pytest.raises(DataError, match="line 2: field 'q': it holds messages"):
        rows_of("a.jsonl", '{"q": "x", "a": "y"}\n' + asked, **BYTES)


def test_the_words_of_both_fields_and_the_end_token_are_in_the_vocabulary(write, tmp_path, stored):
    source = write("a.jsonl", '{"q": "Two and two", "a": "four"}\n')
    corpus = prepare(source, tmp_path / "out", prompt="q", completion="a", eos=True, keep_text=True)
    words, rows = json.loads((corpus.folder / "vocab.json").read_text())["tokens"], stored(corpus)
    assert [words[token] for token in rows["ids"][0]] == ["two", "and", "two", "four", "<eos>"]
    assert (rows["loss_mask"], rows["q"], rows["a"]) == (
        [[0, 0, 0, 1, 1]],
        ["Two and two"],
        ["four"],
    )
    assert corpus.vocab_size == len(words) == 6


@pytest.mark.parametrize(("flag", "end"), [([], 256), (["0"], 0), (["1"], 1), (["."], ord("."))])
def test_the_end_token_is_appended_and_outlasts_the_cut(write, tmp_path, stored, flag, end):
    source, out = write("a.txt", "a.\nabcdef\n"), tmp_path / "out"
    flags = ["--tokenize", "text", "--tokenizer", "bytes", "--max-length", "4", "--eos", *flag]
    assert main(["prep", str(source), "--out", str(out), *flags]) == 0
    assert stored(out) == {"text": [[*b"a.", end], [*b"abc", end]]}


def test_rows_whose_answer_is_cut_off_are_left_out_and_counted(write, tmp_path, stored):
    corpus = prepare(write("a.csv", PAIRS), tmp_path / "out", **BYTES, eos=0, max_length=4)
    assert stored(corpus)["ids"] == [[*b"abc", 0], [*b"de", 0]]
    assert stored(corpus)["loss_mask"] == [[0, 0, 1, 1], [1, 1, 1]]
    assert (corpus.rows, corpus.unanswered, corpus.truncated) == (2, 1, {})


def test_an_empty_answer_is_kept_only_if_an_end_token_counts(rows_of):
    assert rows_of("a.csv", "q,a\nx,\ny,z\n", **BYTES)["loss_mask"] == [[0, 1]]
    assert rows_of("a.csv", "q,a\nx,\n", **BYTES, eos=0)["loss_mask"] == [[0, 1]]
    with pytest.raises(DataError, match="1 of the 1 rows have no answer"):
        rows_of("a.csv", "q,a\nx,\n", **BYTES)


def test_like_repeats_the_fields_and_the_end_token(write, tmp_path, rows_of):
    train = prepare(write("a.csv", PAIRS), tmp_path / "train", **BYTES, eos=True)
    assert train.vocab_size == 257
    found = rows_of("b.jsonl", '{"a": "y", "q": "x"}', like=train)
    assert found == {"ids": [[*b"xy", 256]], "loss_mask": [[0, 1, 1]]}
    with pytest.raises(ConfigError, match="there is no field 'a'"):
        rows_of("c.jsonl", '{"q": "x"}', like=train)


def test_only_new_settings_need_the_new_version_of_the_record(write, tmp_path):
    def record(name, **options):
        corpus = prepare(write("a.csv", PAIRS), tmp_path / name, tokenize="q", **options)
        return json.loads((corpus.folder / "prep.json").read_text())

    old, new = record("old"), record("new", eos=True)
    assert (old["version"], new["version"]) == (1, 2)
    assert new["encoding"].keys() - old["encoding"].keys() == {"eos"}


def test_a_missing_completion_is_an_error_with_its_line(rows_of):
    with pytest.raises(DataError, match="a.jsonl: line 2: field 'a': the value is missing"):
        rows_of("a.jsonl", '{"q": "x", "a": "y"}\n{"q": "x"}\n', **BYTES)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"completion": "a"}, "needs --prompt"),
        ({"completion": "a,A"}, "names a field twice"),
        ({"prompt": "q", "eos": True}, "would end each prompt"),
        ({"prompt": ["q"], "completion": "a"}, "one field"),
        (BYTES | {"chat": "q"}, "choose one"),
        (BYTES | {"classes": "a"}, "choose one"),
        (BYTES | {"tokenize": "id:ids"}, "two fields would be named 'ids'"),
        (BYTES | {"eos": "</s>"}, "has no token '</s>'"),
        (BYTES | {"eos": -1}, "0 or more"),
        (BYTES | {"eos": 0, "max_length": 1}, "no room"),
        ({"eos": True}, "do nothing alone"),
        ({"chat": "q"}, "needs a tokenizer with a chat template"),
    ],
)
def test_settings_that_cannot_work_say_why(rows_of, options, cause):
    with pytest.raises(ConfigError, match=cause):
        rows_of("a.csv", PAIRS, **options)


@pytest.mark.extras
def test_special_tokens_go_round_the_pair_and_the_end_token_comes_once(rows_of):
    name = "google-bert/bert-base-uncased"
    options = {"prompt": "q", "completion": "a", "tokenizer": name}
    ids = [101, 2204, 2154, 102]  # [CLS] good day [SEP]
    expected = {"ids": [ids], "loss_mask": [[0, 0, 1, 1]]}
    assert rows_of("a.jsonl", '{"q": "good", "a": " day"}', **options, eos="[SEP]") == expected
    with pytest.raises(ConfigError, match="names no end token"):
        rows_of("a.jsonl", '{"q": "good", "a": "day"}', **options, eos=True)


@pytest.mark.extras
def test_a_hub_tokenizer_knows_its_end_token(rows_of):
    rows = rows_of("a.txt", "Hello", tokenize="text", tokenizer="openai-community/gpt2", eos=True)
    assert rows == {"text": [[15496, 50256]]}
