"""Stored labels and masks, and the other fields that have a value for each token."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl

X = -100
IDS = [[5, 6, 7, 8], [5, 9], [5, 3, 4]]
ANSWERS = [[0, 0, 1, 1], [0, 1], [0, 0, 1]]
LABELS = [[X, X, 7, 8], [X, 9], [X, X, 4]]
RECIPES = [2, sl.Buckets(2, round_to=8), sl.Packed(9, 1), sl.Concat(9, 1)]


def as_items(columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    name, tokens = next(iter(columns.items()))
    return sl.Items(rows, **{f"{name}_length": list(map(len, tokens))})


def written(folder, columns):
    with sl.ShardWriter(folder) as writer:
        writer.write_batch(columns)
    return folder


def load(source, recipe, causal=None, **options):
    return sl.load(source, recipe, batch_transform=causal or sl.CausalLM(), workers=0, **options)


def learnt(loader):
    return sorted(x for batch in loader for x in batch["labels"].ravel().tolist() if x != X)


@pytest.mark.parametrize("kind", [dict, as_items])
@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_stored_labels_and_masks_are_heeded_whatever_fields_names(kind, recipe):
    for name in ("labels", "completion_mask", "assistant_masks"):
        source = kind({"input_ids": IDS, name: LABELS if name == "labels" else ANSWERS})
        for options in ({}, {"fields": ["input_ids"]}, {"transform": dict}):
            assert learnt(load(source, recipe, **options)) == [4, 7, 8, 9], (name, options)
        assert len(learnt(load(source, recipe, sl.CausalLM(loss_mask=False)))) == 6
        with pytest.raises(sl.ConfigError, match=f"add '{name}' to `fields`"):
            list(load(source, recipe, fields=["input_ids"], transform=dict))


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_a_token_counts_only_if_no_field_excludes_it(recipe):
    first, second = [[1, 1, 0, 1], [1, 1], [1, 1, 1]], [[1, 1, 1, 1], [1, 0], [1, 1, 1]]
    source = {"ids": IDS, "labels": LABELS, "loss_mask": first, "completion_mask": second}
    assert learnt(load(source, recipe)) == [4, 8]
    assert learnt(map(sl.CausalLM(), sl.load(source, recipe, workers=0))) == [4, 8]


@pytest.mark.parametrize("kind", [dict, as_items])
@pytest.mark.parametrize("name", ["labels", "loss_mask", "completion_mask"])
def test_a_transform_must_return_the_masks_or_replace_them(kind, name):
    source = kind({"ids": IDS, name: LABELS if name == "labels" else ANSWERS})

    def bare(row):
        return {"x": row["ids"]}

    def replaced(row):
        return {"x": row["ids"], "assistant_masks": np.array(row.pop(name)) > 0}

    for causal in (sl.CausalLM(), sl.CausalLM("x")):
        with pytest.raises(sl.ConfigError, match=f"does not return the source's '{name}'"):
            list(load(source, 2, causal, transform=bare, on_error="skip"))
        assert learnt(load(source, 2, causal, transform=replaced)) == [4, 7, 8, 9]
    assert len(learnt(load(source, 2, sl.CausalLM(loss_mask=False), transform=bare))) == 6


def test_a_transform_may_drop_a_mask_only_with_what_it_marks():
    def only(*names):
        return {"transform": lambda row: {name: row[name] for name in names}}

    def unpadded(row):
        return {"ids": row["ids"][row["attention_mask"] == 1]}

    padded = {"ids": [[5, 6, 1, 1, 1]], "attention_mask": [[1, 1, 0, 0, 0]]}
    with pytest.raises(sl.ConfigError, match="'attention_mask', so padding would count"):
        list(load(padded, 1, **only("ids")))
    assert learnt(load(padded, 1, transform=unpadded)) == [6]
    assert learnt(load({"ids": [[5, 6]], "attention_mask": [[1, 1]]}, 1, **only("ids"))) == [6]
    pairs = {"a_ids": IDS, "a_loss_mask": ANSWERS, "b_ids": IDS, "b_loss_mask": ANSWERS}
    assert learnt(load(pairs, 2, **only("a_ids", "a_loss_mask"))) == [4, 7, 8, 9]
    with pytest.raises(sl.ConfigError, match="source's 'labels'"):
        list(load(pairs | {"labels": LABELS}, 2, **only("a_ids", "a_loss_mask")))


def test_fields_can_give_labels_and_masks_their_usual_names():
    source = {"a": IDS, "b": LABELS, "c": ANSWERS}
    for more in ({"labels": "b"}, {"completion_mask": "c", "labels": "a"}):
        assert learnt(load(source, sl.Packed(9, 1), fields={"x": "a", **more})) == [4, 7, 8, 9]


def test_each_answer_of_a_pair_has_its_own_mask():
    ones = [[1] * len(row) for row in IDS]
    pairs = {"chosen_ids": IDS, "chosen_loss_mask": ANSWERS}
    pairs |= {"rejected_ids": IDS, "rejected_loss_mask": ones}
    for fields in (None, {"x": "chosen_ids"}):
        assert learnt(load(pairs, 2, sl.CausalLM("chosen_ids"), fields=fields)) == [4, 7, 8, 9]
    pairs |= {
        "rejected_ids": [[1], [2], [3, 4, 5, 6, 7]],
        "rejected_loss_mask": [[1], [1], [1] * 5],
    }
    (batch,) = sl.load(pairs, sl.Buckets(3, 1, by=("chosen_ids", "rejected_ids"), round_to=4))
    assert [batch[name].shape[1] for name in pairs] == [4, 4, 8, 8]


@pytest.mark.parametrize("kind", [list, np.array])
def test_rows_that_were_stored_padded_lose_their_padding(kind, plain):
    ids, mask = [[5, 6, 1, 1], [1, 5, 9, 4]], [[1, 1, 0, 0], [0, 1, 1, 1]]
    padded, bare = (
        {"input_ids": kind(ids), "attention_mask": kind(mask)},
        {"x": [[5, 6], [5, 9, 4]]},
    )
    flat = sl.CausalLM(flatten=True)
    assert plain(load(padded, 2, flat, fields=["input_ids"])) == plain(load(bare, 2, flat))
    assert plain(map(flat, sl.load(padded, 2))) == plain(load(bare, 2, flat))
    if kind is list:
        assert plain(load(padded, sl.Concat(8, 1))) == plain(load(bare, sl.Concat(8, 1)))
    else:  # rows of one length keep it
        assert plain(load(padded, 2)) == plain(load(bare, sl.Buckets(2, widths=[4])))
    with pytest.raises(sl.ConfigError, match="add 'attention_mask' to `fields`"):
        load(padded, 2, fields=["input_ids"], transform=dict)


@pytest.mark.parametrize("kind", [dict, as_items])
@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(
    "recipe", [3, sl.Packed(9, 1, by="input_ids"), sl.Concat(9, 1, by="input_ids")], ids=repr
)
def test_rows_that_are_already_packed_are_refused(kind, called, recipe):
    def count(name, values, **options):
        lm = sl.CausalLM("input_ids")
        source = kind({"input_ids": IDS, name: values})
        return len(learnt(load(source, recipe, lm.__call__ if called else lm, **options)))

    restarting = [[0, 1, 0, 1], [0, 1], [0, 1, 2]]
    for name, values in (("position_ids", restarting), ("seq_lengths", [[2, 2], [2], [3]])):
        with pytest.raises(sl.ConfigError, match=f"already packed.*leave '{name}' out"):
            count(name, values)
        assert count(name, values, fields=["input_ids"]) == 6
    assert count("position_ids", [[0, 1, 2, 3], [0, 1], [0, 1, 2]]) == 6
    assert count("position_ids", [[1, 1, 0, 1], [0, 1], [0, 1, 0]]) == 6  # as padded rows have
    assert count("seq_lengths", [4, 2, 3]) == 6


@pytest.mark.parametrize(
    "recipe",
    [
        sl.Packed(4, 3, too_long="truncate"),
        sl.Budget(4, too_long="truncate"),
        sl.Buckets(3, widths=[4], too_long="truncate"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("kind", [dict, as_items])
def test_a_row_that_is_too_long_loses_its_padding_before_any_token(kind, recipe, plain):
    ids = [[0, 0, 0, 0, 5, 6], [0, 1, 2, 3, 4, 9], [0, 7, 8]]
    source = {"ids": ids, "attention_mask": [[min(token, 1) for token in row] for row in ids]}
    assert learnt(loader := load(kind(source), recipe, transform=dict)) == [2, 3, 4, 6, 8]
    assert plain(loader) == plain(load(source, recipe))


def test_an_attention_mask_that_numbers_documents_is_refused_with_advice_that_works():
    def flagged(row):
        return {**row, "attention_mask": row["attention_mask"] > 0}

    source = {"ids": [[5, 6, 7, 8, 0]], "attention_mask": [[1, 1, 2, 2, 0]]}
    with pytest.raises(sl.DataError, match=r"returns row\['attention_mask'\] > 0"):
        list(load(source, 1))
    assert learnt(load(source, 1, transform=flagged)) == [6, 7, 8]


PADDED = {"input_ids": [[5, 6, 7, 0, 0, 0, 0, 0]], "attention_mask": [[1, 1, 1, 0, 0, 0, 0, 0]]}


def test_a_transform_that_cuts_a_padded_row_must_return_its_mask():
    with pytest.raises(sl.ConfigError, match="padding would count"):
        list(load(PADDED, 1, transform=lambda row: {"input_ids": row["input_ids"][:7]}))


def test_a_transform_may_drop_a_mask_that_it_has_applied_or_that_excludes_nothing():
    def labelled(row):
        ids = row["input_ids"]
        return {"input_ids": ids, "labels": np.where(row["attention_mask"], ids, X)}

    def prompted(row):
        return {"input_ids": np.append([1] * 6, row["input_ids"][:3])}

    def tokenized(row):
        return {"input_ids": np.frombuffer(row["text"].encode(), np.uint8).astype(int)}

    assert learnt(load(PADDED, 1, transform=labelled)) == [6, 7]
    assert learnt(load(PADDED, 1, transform=prompted)) == [1] * 5 + [5, 6, 7]
    tagged = {"text": ["ab", "cd"], "labels": [[27], [2, 4]]}
    assert learnt(load(tagged, 2, transform=tokenized)) == [98, 100]


@pytest.mark.parametrize("more", [{"position_ids": [[0, 1, 50, 51]]}, {"seq_lengths": [[4]]}])
def test_a_row_of_one_document_is_not_taken_for_packed(more):
    assert learnt(load({"input_ids": [[5, 6, 7, 8]], **more}, 1)) == [6, 7, 8]


def test_a_function_may_change_the_number_of_lines_before_it_calls_causal_lm():
    def halved(batch):
        return sl.CausalLM("input_ids")({**batch, "input_ids": batch["input_ids"].reshape(-1, 2)})

    source = {"input_ids": np.arange(8).reshape(2, 4)}
    assert learnt(load(source, 2, halved, index=True)) == [1, 3, 5, 7]


def test_fields_that_only_have_a_usual_name_are_passed_over():
    ones = [[1] * len(row) for row in IDS]
    source = {"input_ids": IDS, "labels": [0, None, 1], "attention_mask": ones}
    for options in ({}, {"transform": dict}):
        assert len(learnt(load(source, 2, fields=["input_ids"], **options))) == 6


@pytest.mark.parametrize("kind", [dict, as_items])
@pytest.mark.parametrize(
    ("labels", "message"),
    [([[*row[1:], X] for row in IDS], "shift it once more"), ([[1], [2], [3]], "'labels'")],
)
def test_labels_that_a_causal_model_cannot_take_are_refused(kind, labels, message):
    source = kind({"input_ids": IDS, "labels": labels})
    with pytest.raises(sl.DataError, match=message):
        list(load(source, 3))
    assert len(learnt(load(source, 3, sl.CausalLM(loss_mask=False)))) == 6


@pytest.mark.parametrize("kind", ["memory", "shards", "parquet", "items"])
def test_in_a_mix_a_source_without_a_mask_counts_every_token(tmp_path, kind):
    def source(name, **columns):
        if kind == "parquet":
            pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
            return tmp_path / f"{name}.parquet"
        if kind == "shards":
            return written(tmp_path / name, columns)
        return as_items(columns) if kind == "items" else columns

    web, chats = source("web", ids=[[1, 2]] * 3), source("chats", ids=IDS, loss_mask=ANSWERS)
    tuned, expected = source("tuned", ids=IDS, labels=LABELS), [2, 2, 2, 4, 4, 7, 7, 8, 8, 9, 9]
    for order in ([web, chats, tuned], [tuned, web, chats]):
        mix = sl.Mix([(each, 1) for each in order])
        for options in ({}, {"fields": ["ids"]}, {"transform": dict, "shuffle": True}):
            loader = load(mix, sl.Packed(9, 2), **options)
            assert learnt(pickle.loads(pickle.dumps(loader))) == expected, options
    if kind in ("shards", "parquet"):
        assert learnt(load([web, chats, tuned], 4, fields=["ids"])) == expected
    if kind != "items":
        (batch,) = sl.load(sl.Mix([(web, 1), (chats, 1)]), sl.Packed(16, 1))
        assert sorted(batch["ids"][batch["loss_mask"] == 1]) == [1, 1, 1, 2, 2, 2, 4, 7, 8, 9]


def test_a_mask_that_is_asked_for_must_be_in_some_source():
    mix = sl.Mix([({"ids": IDS}, 1), ({"ids": IDS}, 1)])
    for options in ({}, {"batch_transform": sl.CausalLM()}):
        with pytest.raises(sl.ConfigError, match="no field 'loss_mask'"):
            sl.load(mix, 2, fields=["ids", "loss_mask"], **options)


def test_a_mask_that_only_a_late_shard_has_is_not_passed_over(tmp_path):
    for number in range(70):
        masks = {"loss_mask": np.array([[0, 0, 1]])} if number == 69 else {}
        np.savez(tmp_path / f"{number:02}.npz", ids=np.array([[1, 2, 3]]), **masks)
    with pytest.raises(sl.DataError, match=r"69\.npz: it has the field 'loss_mask'"):
        list(load(tmp_path, 8, fields=["ids"], on_error="skip"))


@pytest.mark.parametrize("kind", [dict, as_items])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "recipe", [3, sl.Packed(5, 2, by="ids"), sl.Concat(4, 3, by="ids")], ids=repr
)
def test_the_fields_that_are_named_stay_beside_the_tokens(kind, flatten, recipe):
    weights = [[10 * token for token in row] for row in IDS]
    source = kind({"ids": IDS, "weight": weights, "task": [1, 2, 3], "other": [0, 0, 0]})
    causal = sl.CausalLM("ids", flatten=flatten)
    (batch,) = load(source, recipe, causal, fields=["ids", "weight", "task"])
    assert np.array_equal(batch["weight"], 10 * batch["input_ids"])
    assert {*batch["task"].ravel()} >= {1, 2, 3} and "other" not in batch and "ids" not in batch
    assert not {"weight", "task"} & next(iter(load(source, recipe, causal))).keys()


@pytest.mark.parametrize("kind", [dict, as_items])
@pytest.mark.parametrize(
    "recipe",
    [
        sl.Buckets(3, 1, by="ids", round_to=8),
        sl.Buckets(3, by="ids", widths=[3], too_long="truncate"),
        sl.Budget(3, by="ids", too_long="truncate"),
        sl.Packed(5, 2, by="ids"),
    ],
    ids=repr,
)
def test_a_field_with_a_value_for_each_token_is_laid_out_as_they_are(kind, recipe):
    tags = [[-token for token in row] for row in IDS]
    source = kind({"ids": IDS, "tags": tags, "labels": [[1, 2, 3, 4, 5], [1], [1, 2]]})
    batches = list(sl.load(source, recipe, workers=0))
    assert all(np.array_equal(batch["tags"], -batch["ids"]) for batch in batches)
    assert max(batch["labels"].shape[-1] for batch in batches) == 5  # as in a translation


@pytest.mark.parametrize("kind", [dict, as_items])
def test_labels_are_padded_on_the_side_of_their_tokens(kind):
    fields = {"ids": sl.Field(pad_side="left"), "labels": "labels"}
    (batch,) = sl.load(kind({"ids": IDS, "labels": IDS}), 3, fields=fields, workers=0)
    assert batch["labels"].tolist() == batch["ids"].tolist() and batch["ids"][1, 0] == 0


def test_like_settles_what_the_first_rows_cannot():
    def shape(rows, like):
        fields = {"ids": "ids", "tags": sl.Field(like=like)}
        (batch,) = sl.load({"ids": rows, "tags": rows}, sl.Packed(9, 1, by="ids"), fields=fields)
        return batch["tags"].shape

    same = [[1, 2]] * 3
    assert [shape(same, None), shape(same, "ids")] == [(1, 3, 2), (1, 9)]
    assert [shape(IDS, None), shape(IDS, False)] == [(1, 9), (1, 3, 4)]
    with pytest.raises(sl.ConfigError, match="like='idz'"):
        shape(IDS, "idz")


def test_by_passes_over_labels_only_if_they_follow_the_tokens():
    (batch,) = sl.load({"labels": LABELS, "input_ids": IDS}, sl.Packed(9, 1))
    assert batch["labels"].shape == batch["input_ids"].shape
    with pytest.raises(sl.ConfigError, match="say which count"):
        sl.load({"input_ids": IDS, "labels": [[1], [2], [3]]}, sl.Budget(9))


@pytest.mark.parametrize("files", [1, 2])
def test_a_field_follows_the_tokens_though_the_first_block_has_one_row(tmp_path, files):
    table = pa.table({"ids": IDS * 4, "tags": IDS * 4})
    for number, part in enumerate([table] if files == 1 else [table[:1], table[1:]]):
        pq.write_table(part, tmp_path / f"part-{number}.parquet", row_group_size=1)
    batch = next(iter(sl.load(tmp_path, sl.Packed(9, 1, by="ids"))))
    assert batch["tags"].tolist() == batch["ids"].tolist()
