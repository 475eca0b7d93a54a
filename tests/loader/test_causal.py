"""`CausalLM`: its arrays, and the loss that real models get from them."""

import functools
import pickle

import numpy as np
import pytest

import shardloader as sl

LENGTHS = [5, 1, 12, 0, 7, 2, 16, 3, 9, 4, 11]
LEFT = {
    "input_ids": sl.Field("ids", pad_side="left", pad=1, mask="attention_mask"),
    "loss_mask": sl.Field(pad_side="left"),
}
CASES = {
    "rows": (sl.Rows(4, last="pad"), None),
    "left": (sl.Rows(6), LEFT),
    "buckets": (sl.Buckets(6, widths=[4, 16]), None),
    "budget": (sl.Budget(64, round_to=4), None),
    "packed": (sl.Packed(16, 3), None),
    "concat": (sl.Concat(10, 4), None),
    "overlap": (sl.Concat(10, 4, overlap=1), None),
}


@pytest.fixture(scope="module")
def documents():
    rng = np.random.default_rng(0)
    return [(rng.integers(2, 50, n, np.uint16), rng.random(n) < 0.7) for n in LENGTHS]


@pytest.fixture(scope="module")
def chats(tmp_path_factory, documents):
    folder = tmp_path_factory.mktemp("chats")
    ids, masks = zip(*documents, strict=True)
    with sl.ShardWriter(folder, ragged=["ids", "loss_mask"]) as writer:
        writer.write_batch({"ids": [*ids], "loss_mask": [*masks], "text": ["a"] * len(ids)})
    return folder


def first(source, recipe, *arguments, fields=None, **options):
    causal = sl.CausalLM(*arguments, **options)
    return next(iter(sl.load(source, recipe, fields=fields, batch_transform=causal)))


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    columns = {"ids": [[1, 2, 3], [], [4, 5]], "answer": [[0, 0, 1], [], [1, 1]], "text": [*"abc"]}
    with sl.ShardWriter(folder) as writer:
        writer.write_batch(columns)
    return folder


def test_a_batch_has_the_arguments_of_a_model_and_no_others(short, plain):
    assert plain(first(short, sl.Packed(6, 1), loss_mask="answer")) == {
        "input_ids": [[1, 2, 3, 4, 5, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 0]],
        "labels": [[-100, -100, 3, -100, 5, -100]],
        "use_cache": False,
    }
    assert plain(first(short, 3, "ids")) == {
        "input_ids": [[1, 2, 3], [0, 0, 0], [4, 5, 0]],
        "position_ids": [[0, 1, 2], [0, 0, 0], [0, 1, 0]],
        "attention_mask": [[1, 1, 1], [0, 0, 0], [1, 1, 0]],
        "labels": [[-100, 2, 3], [-100] * 3, [-100, 5, -100]],
        "use_cache": False,
    }
    assert plain(flat := first(short, 3, "ids", flatten=True)) == {
        "input_ids": [[1, 2, 3, 4, 5]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "labels": [[-100, 2, 3, -100, 5]],
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], [0, 3, 5]),  # noqa: RUF024
        **dict.fromkeys(["max_length_q", "max_length_k"], 3),
        "use_cache": False,
    }
    assert (flat["labels"].dtype, flat["cu_seq_lens_k"].dtype) == (np.int64, np.int32)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_on_threads_gives_what_calling_it_on_a_batch_does(chats, plain, case, flatten):
    (recipe, fields), causal = CASES[case], sl.CausalLM(flatten=flatten)
    load = functools.partial(sl.load, chats, recipe, fields=fields, shuffle=True, index=True)
    batches = plain(loader := load(batch_transform=causal))
    assert (loader.stats().executor, loader.stats().kernel_batches) == ("threads", len(batches))
    assert batches == plain([causal(batch) for batch in load(workers=0)])
    assert batches == plain(load(batch_transform=causal, transform=dict, workers=0))
    assert all("_index" in batch for batch in batches)


def test_it_works_in_processes_and_after_pickling(chats, plain):
    load = functools.partial(sl.load, chats, sl.Packed(16, 2, by="ids"))
    causal = sl.CausalLM(flatten=True)
    with pickle.loads(pickle.dumps(load(batch_transform=causal, workers=(0, 1)))) as loader:
        assert plain(loader) == plain(load(batch_transform=causal))


@pytest.mark.parametrize(
    "fields", [["ids"], {"x": "ids"}, {"x": "ids", "y": "ids", "m": "loss_mask"}]
)
def test_the_sources_loss_mask_is_used_whatever_fields_names(chats, plain, fields):
    masked = first(chats, sl.Packed(16, 9))
    assert plain(first(chats, sl.Packed(16, 9), fields=fields)) == plain(masked)
    whole = first(chats, sl.Packed(16, 9), fields=fields, loss_mask=False)
    assert (masked["labels"] >= 0).sum() < (whole["labels"] >= 0).sum() == sum(LENGTHS) - 10


@pytest.mark.parametrize("items", [False, True])
def test_a_loss_mask_that_fields_keep_from_a_transform_is_refused(chats, items):
    source = sl.Items([{"ids": [4, 5, 6], "loss_mask": [0, 0, 1]}]) if items else chats

    def counted(fields, **options):
        causal = sl.CausalLM("ids", **options)
        given = {"transform": dict, "batch_transform": causal, "workers": 0}
        return (next(iter(sl.load(source, 16, fields=fields, **given)))["labels"] >= 0).sum()

    with pytest.raises(sl.ConfigError, match="add 'loss_mask' to `fields`"):
        counted(["ids"])
    assert counted(["ids", "loss_mask"]) < counted(["ids"], loss_mask=False)


def test_it_takes_lines_of_a_token_file_and_tokens_that_a_transform_makes(tmp_path, short, plain):
    np.save(tmp_path / "tokens.npy", np.arange(1, 6, dtype=np.uint16))
    source = sl.Tokens(tmp_path / "tokens.npy", 3, stride=2)
    labels = first(source, sl.Rows(3, last="pad"))["labels"].tolist()
    assert labels == [[-100, 2, 3], [-100, 4, 5], [-100] * 3]
    assert plain(sl.CausalLM()(next(iter(sl.load(source, 2))))) == plain(first(source, 2))
    assert first({"x": np.array([[1, 2]]), "y": [0]}, 1)["labels"].tolist() == [[-100, 2]]

    def tokenize(row):
        return {"tokens": [0, ord(row["text"])]}

    options = {"transform": tokenize, "batch_transform": sl.CausalLM(), "workers": 0}
    (batch,) = sl.load(short, 3, fields=["text"], **options)
    assert batch["labels"].tolist() == [[-100, 97], [-100, 98], [-100, 99]]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (2, {}, "which of the fields 'ids', 'answer' has the tokens"),
        (2, {"field": "words"}, "needs the field 'words'"),
        (2, {"field": "ids", "loss_mask": "m"}, "needs the field 'm'"),
        (2, {"field": "text"}, "field 'text' is text; tokenize it"),
        (sl.Packed(4, 1, by="answer"), {"field": "ids"}, "give the recipe by='ids'"),
        (2, {"loss_mask": True}, "loss_mask must be"),
    ],
)
def test_fields_that_it_cannot_use_are_refused_by_load(short, recipe, options, message):
    with pytest.raises(sl.ConfigError, match=message):
        sl.load(short, recipe, batch_transform=sl.CausalLM(**options))


def test_a_mask_that_is_not_of_0_and_1_is_an_error_that_names_its_row(short):
    with pytest.raises(sl.DataError, match=r"npz, row 0: field 'ids' holds 2, but a loss mask"):
        first(short, 3, "answer", loss_mask="ids")


def test_called_on_a_batch_it_refuses_a_layout_that_it_cannot_tell(chats):
    (batch,) = sl.load(chats, 11, fields={"ids": sl.Field(pad_side="left")})
    with pytest.raises(sl.ConfigError, match="not padded on the right"):
        sl.CausalLM()(batch)
    fields = {"ids": "ids", "loss_mask": sl.Field(like=False)}
    (batch,) = sl.load(chats, sl.Packed(16, 9, by="ids"), fields=fields)
    with pytest.raises(sl.ConfigError, match=r"by=\('ids', 'loss_mask'\)"):
        sl.CausalLM()(batch)


ONE_SHORT = {"ids": [[1, 2, 3, 4], [7, 8, 9]], "loss_mask": [[1, 1, 0, 1], [1, 0, 1]]}
DENSE = {"tokens": np.arange(1, 13).reshape(3, 4)}


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(
    ("source", "recipe", "options"),
    [
        (DENSE, sl.Rows(2, last="pad"), {}),
        (DENSE, sl.Rows(3, last="drop"), {"index": True, "ranks": sl.Ranks(1, 2, "split")}),
        (DENSE, 1, {"index": True, "ranks": sl.Ranks(1, 2, "repeat")}),
        (ONE_SHORT, 2, {"fields": {"ids": sl.Field(mask="mask"), "loss_mask": "loss_mask"}}),
        (ONE_SHORT, 2, {"fields": {"ids": sl.Field(pad_side="left"), "loss_mask": "loss_mask"}}),
    ],
)
def test_a_function_that_calls_it_gets_the_same_batches(source, recipe, options, transform, plain):
    causal = sl.CausalLM()
    load = functools.partial(sl.load, source, recipe, transform=transform, workers=0, **options)
    wanted = plain(load(batch_transform=causal))
    assert wanted and plain(load(batch_transform=lambda batch: causal(batch))) == wanted


def test_called_after_the_loader_it_refuses_a_mask_of_another_name():
    (batch,) = sl.load(ONE_SHORT, 2, fields={"input_ids": sl.Field("ids", mask="mask")})
    with pytest.raises(sl.ConfigError, match="'mask' seems to mark the padding"):
        sl.CausalLM()(batch)


def parts_of(documents, recipe):
    """What counts as a document: all of one, or for `Concat` its part of a line."""
    if not isinstance(recipe, sl.Concat):
        return documents
    ids, mask = map(np.concatenate, zip(*documents, strict=True))
    ends, parts = np.cumsum(LENGTHS), []
    for start in range(0, len(ids) - recipe.overlap, recipe.length - recipe.overlap):
        line, inner = slice(start, start + recipe.length), ends[ends > start] - start
        parts += zip(np.split(ids[line], inner), np.split(mask[line], inner), strict=True)
    return parts


@pytest.mark.extras
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_loss_is_that_of_the_documents_one_by_one(chats, documents, architecture, attention):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    # With large weights, attending to another document changes the loss by much.
    others = {"initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        architecture, intermediate_size=32, **sizes, **others
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.eval().requires_grad_(False)

    def one_by_one(parts, masked):
        losses = []
        for ids, mask in (part for part in parts if len(part[0]) > 1):
            ids = torch.tensor(ids.astype(np.int64))
            logits = model(ids[None]).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
            losses += loss[torch.tensor(mask[1:]) | (not masked)].tolist()
        return np.mean(losses)

    def mean_loss(batches):
        counted = [(batch, int((batch["labels"] != -100).sum())) for batch in batches]
        total = sum(float(model(**batch).loss) * count for batch, count in counted if count)
        return total / sum(count for _, count in counted)

    for name, (recipe, fields) in CASES.items():
        for masked in (True, False):
            expected = one_by_one(parts_of(documents, recipe), masked)
            for flatten in (False, True):
                causal = sl.CausalLM(loss_mask=None if masked else False, flatten=flatten)
                loader = sl.load(
                    chats, recipe, fields=fields, batch_transform=causal, output="torch"
                )
                assert mean_loss(loader) == pytest.approx(expected, abs=1e-4), (name, causal)
    # The same lines without their positions give another loss, so the comparison can fail.
    joined = [{key: batch[key] for key in ("input_ids", "labels")} for batch in loader]
    assert abs(mean_loss(joined) - expected) > 1e-2
