from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
RECIPES, ALL = ("rows", "buckets", "budget"), list(range(200))


def flat(lists):
    return list(chain.from_iterable(lists))


@pytest.fixture(scope="module")
def runs(launch):
    return launch("huggingface_job.py")


@pytest.fixture
def first(runs):
    return runs["first"]


def test_accelerate_gathers_each_row_once_and_syncs_at_each_epochs_end(first):
    for rank in first:
        for recipe in RECIPES:
            planned, run = rank[recipe]["planned"], rank[recipe]["accelerate"]
            assert run["trained"] == flat(planned)
            lengths = list(map(len, planned))
            assert run["synced"] == [s % 4 == 0 or s == n for n in lengths for s in range(1, n + 1)]
            assert sorted(run["gathered"]) == ALL and run["objects"] == run["gathered"]
            assert run["torch"] == ALL[:21]
        assert [sorted(flat(rows)) for rows in rank["corners"]["rows"].values()] == [ALL] * 3
        assert "pad_across_processes" in rank["corners"]["widths"]


def test_the_trainer_trains_whole_epochs_and_evaluates_each_row_once(first):
    for rank in first:
        for recipe in RECIPES:
            planned, run = rank[recipe]["planned"], rank[recipe]["trainer"]
            assert run["trained"] == flat(planned) and run["epoch"] == 3
            assert run["updates"] == [sum(-(-len(epoch) // 2) for epoch in planned)] * 2
            assert sorted(run["predicted"]) == ALL and run["evaluated"] == [200] * 3
            true_loss = np.mean((run["weight"] - np.arange(200) / 100) ** 2)
            assert run["metrics"]["test_loss"] == pytest.approx(true_loss, rel=1e-5)


def test_two_killed_ranks_resume_to_the_unbroken_runs_weights(runs):
    for before, after in zip(runs["first"], runs["second"], strict=True):
        for recipe in RECIPES:
            unbroken, resumed = before[recipe]["accelerate"], after[recipe]["accelerate"]
            assert resumed["trained"] == unbroken["trained"][unbroken["saved at"] :]
            assert resumed["weight"] == unbroken["weight"]
            unbroken = before[recipe]["trainer"]
            for steps, resumed in after[recipe]["trainer"].items():
                assert resumed["trained"] == unbroken["trained"][int(steps) :]
                assert resumed["weight"] == unbroken["weight"]


@pytest.fixture
def job(folder, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import huggingface_job

    return huggingface_job


def test_a_checkpoint_of_two_ranks_is_finished_by_one(first, job):
    resumed = job.train("buckets", "alone", "buckets/checkpoint-1", save_strategy="no")
    before = flat(flat(rank["buckets"]["trainer"]["trained"][:2] for rank in first))
    assert sorted(before + flat(resumed["trained"])) == sorted(ALL * 3)


def test_max_steps_and_parts_of_epochs_count_each_epochs_own_batches(job, tmp_path):
    planned, once = job.planned("buckets"), {"gradient_accumulation_steps": 1, "save_steps": 20}
    assert job.train("buckets", tmp_path, max_steps=40, **once)["trained"] == flat(planned)[:40]
    half = planned[1][: -(-len(planned[1]) // 2)]
    assert (
        job.train("buckets", tmp_path, num_train_epochs=1.5, **once)["trained"] == planned[0] + half
    )


def test_a_checkpoint_without_a_position_is_refused_unless_data_may_repeat(job, tmp_path):
    planned = job.planned("rows")
    job.train("rows", tmp_path, max_steps=8, save_steps=8)
    again = {"resume": str(tmp_path / "checkpoint-8"), "max_steps": 10, "save_strategy": "no"}
    assert job.train("rows", tmp_path, ignore_data_skip=True, **again)["trained"] == planned[1][:4]
    with pytest.raises(sl.CheckpointError, match="other settings"):
        job.train("budget", tmp_path, **again)
    (tmp_path / "checkpoint-8" / "shardloader_state.json").unlink()
    with pytest.raises(sl.CheckpointError, match="ignore_data_skip"):
        job.train("rows", tmp_path, **again)


def test_ordinary_datasets_work_as_before(job, tmp_path):
    rows = [{"row": row, "labels": row} for row in range(20)]
    args = job.transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    results = []
    for kind in (job.Trainer, job.transformers.Trainer):
        (trainer := kind(job.Model(), args, train_dataset=rows, eval_dataset=rows)).train()
        results.append((trainer.model.trained, trainer.evaluate()["eval_loss"]))
    assert results[0] == results[1]


def test_a_language_models_loss_is_its_own_weighted_by_tokens(job, tmp_path):
    transformers = job.transformers
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=30, **sizes)).eval()
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    fields = {"input_ids": "ids", "labels": sl.Field("ids", dtype="int64", pad=-100)}
    with job.load("budget", fields=fields, output="torch") as loader:
        loss = job.Trainer(model, args).evaluate(loader)["eval_loss"]
        inputs = [{key: batch[key] for key in fields} for batch in loader]
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in inputs]
    losses = [model(**batch).loss.item() for batch in inputs]
    assert loss == pytest.approx(np.nansum(np.multiply(losses, counts)) / sum(counts), rel=1e-5)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("extra", [1, 3])
def test_the_last_batch_of_concat_counts_for_its_labels(job, tmp_path, extra, flatten):
    transformers = job.transformers
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=30, **sizes)).eval()
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    source, lm = {"tokens": [np.arange(2), np.arange(22 + extra)]}, sl.CausalLM(flatten=flatten)
    with sl.load(source, sl.Concat(6, 2), batch_transform=lm, output="torch") as loader:
        loss = job.Trainer(model, args).evaluate(loader)["eval_loss"]
        losses = [model(**batch).loss.item() for batch in loader]
    # One token alone has no label, and its loss is NaN.
    weights = [9, 10] if extra == 1 else [9, 10, 2]
    assert loss == pytest.approx(np.average(losses[: len(weights)], weights=weights), rel=1e-5)


def test_filling_is_not_guessed_in_what_is_made_of_a_flat_field(job, tmp_path):
    source, recipe = {"ids": [np.arange(1)] * 4 + [np.arange(4)]}, sl.Rows(4, last="pad")
    options = {"fields": {"ids": sl.Field(flat=True)}, "workers": 0}
    accelerator = job.Accelerator(cpu=True)
    for batch in job.prepare(accelerator, sl.load(source, recipe, **options)):
        with pytest.raises(sl.ConfigError, match="flat field 'ids'"):
            accelerator.gather_for_metrics(batch["ids"])
    renamed = sl.load(source, recipe, batch_transform=lambda b: {"row": b["ids"]}, **options)
    args = job.transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    with pytest.raises(sl.ConfigError, match="flat field 'ids'"):
        job.Trainer(job.Model(), args).evaluate(renamed)


def test_the_mixin_lets_a_seq2seq_trainer_generate(job, tmp_path):
    from shardloader.huggingface import TrainerMixin

    transformers = job.transformers

    class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    generate = {"predict_with_generate": True, "generation_max_length": 3}
    args = transformers.Seq2SeqTrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, report_to="none", **generate
    )
    fields = {
        "input_ids": sl.Field("ids", mask="attention_mask"),
        "labels": sl.Field("ids", pad=-100),
        "row": "row",
    }
    with job.load(sl.Buckets(64, 2), fields=fields, window=None) as loader:
        trainer = Seq2Seq(transformers.T5ForConditionalGeneration(config), args, None, loader)
        trainer.train()
        assert len(trainer.predict(loader).predictions) == 200
    with pytest.raises(sl.ConfigError, match="must come first"):
        type("Backwards", (transformers.Seq2SeqTrainer, TrainerMixin), {})


def test_a_version_without_the_private_names_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.delattr(job.transformers.Trainer, "_run_epoch")
    with pytest.raises(sl.ConfigError, match=r"transformers 5\S+ lacks _run_epoch"):
        job.train("rows", tmp_path)
    accelerator = job.Accelerator(cpu=True)
    monkeypatch.delattr(type(accelerator.gradient_state), "_add_dataloader")
    with job.load("rows") as loader, pytest.raises(sl.ConfigError, match="lacks _add_dataloader"):
        job.prepare(accelerator, loader)


def test_the_public_names_are_these(job):
    assert sl.huggingface.__all__ == ["Trainer", "TrainerMixin", "check_packing", "prepare"]
